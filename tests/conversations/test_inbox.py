import asyncio

import pytest

from repertory.actors import (
    Call,
    ConversationBusy,
    Document,
    Extension,
    Image,
    InboxStalled,
    InvalidInput,
    LimitExceeded,
    ModelError,
    NotStorable,
    RequestConflict,
    RetryPolicy,
    ToolContext,
    Unanswered,
    tool,
)
from repertory.extensions.testing import FakeClock, FaultyStorage
from repertory.storage import MemoryStorage
from support.agents import Gate, calls_named_tools, transcript
from support.conversations import Model, RecordingStorage, held_by, in_turn
from support.watching import until

ORDERS = Document("orders", list[str])


def gated_tool(gate):
    @tool(replay="safe")
    async def slow() -> str:
        await gate.wait()
        return "slow result"

    return slow


async def test_a_request_id_admits_one_submission_and_refuses_other_content():
    store = MemoryStorage()
    async with Model().harness(store) as harness:
        chat = await harness.root()
        modes = ("follow_up", "steer", "reject") * 5
        sent = await asyncio.gather(*(chat.submit("hello", request_id="1", when_busy=mode) for mode in modes))
        await sent[0].wait()
    async with Model().harness(store) as harness:
        chat = await harness.root()
        found = [await chat.submit("hello", request_id="1"), await chat.submission("1")]
        assert {*sent, *found} == {await harness.submission(sent[0].id)}
        for other in (chat.submit("bye", request_id="1"), chat.write("hello", kind="user", request_id="1")):
            with pytest.raises(RequestConflict):
                await other
        assert await transcript(chat) == [("user", "hello"), ("assistant", "re: hello")]
        assert (await (await harness.conversation()).ask("bye", request_id="1")).text == "re: bye"


async def test_a_retry_may_list_the_keys_of_its_data_in_another_order():
    async with Model().harness() as harness:
        chat = await harness.root()
        first = await chat.write("paid", data={"sum": {"euros": 3, "cents": 5}, "by": "card"}, request_id="1")
        assert await chat.write("paid", data={"by": "card", "sum": {"cents": 5, "euros": 3}}, request_id="1") == first
        with pytest.raises(RequestConflict):
            await chat.write("paid", data={"by": "card", "sum": {"cents": 3, "euros": 5}}, request_id="1")


async def test_each_way_into_a_busy_conversation_is_placed_at_its_boundary_even_after_a_crash():
    gate, store, model = Gate(), FaultyStorage(), Model()
    async with model.harness(store, tools=[gated_tool(gate)]) as harness:
        chat = await harness.root()
        await chat.submit("slow")
        await gate.reached.wait()
        later = await chat.submit("later")
        withdrawn = await chat.submit("never mind", when_busy="steer")
        steer = await chat.submit("steer", when_busy="steer")
        write = await chat.write("fact", kind="user")
        with pytest.raises(ConversationBusy):
            await chat.submit("now", when_busy="reject")
        assert await withdrawn.withdraw()
        assert await chat.inbox() == [later, steer, write]
        store.kill()
    gate.open()
    async with model.harness(store, tools=[gated_tool(gate)]) as harness:
        later, steer, withdrawn = [await harness.submission(each.id) for each in (later, steer, withdrawn)]
        assert [(await each.wait()).text for each in (later, steer)] == ["re: later", "re: steer"]
        assert (await withdrawn.wait()).reason == "aborted"
        assert not await later.withdraw()
        assert model.saw() == ["slow", "", "slow result", "fact", "steer", "re: steer", "later"]


async def test_a_write_asks_the_model_nothing_and_only_a_user_entry_is_shown_to_it():
    model = Model()
    async with model.harness() as harness:
        chat = await harness.root()
        await chat.write("for the app", kind="audit", data={"by": "cron"})
        assert (await (await chat.write("for the model", kind="user")).wait()).status == "done"
        assert model.requests == []
        await chat.ask("question")
        assert model.saw() == ["for the model", "question"]
        assert (await anext(chat.entries())).data == {"by": "cron"}


async def failed_with_one_queued(harness, gate):
    chat = await harness.root()
    first, queued = await chat.submit("first"), await chat.submit("queued")
    gate.open()
    assert (await first.wait()).reason == "model_error"
    return chat, queued


def fails_once(gate):
    async def fail(request):
        await gate.wait()
        raise ModelError("Bad request.")

    return Model(in_turn(fail, *[calls_named_tools] * 2))


async def test_a_failed_run_stalls_the_inbox_until_a_retry_which_adds_no_message():
    gate = Gate()
    async with (model := fails_once(gate)).harness() as harness:
        chat, queued = await failed_with_one_queued(harness, gate)
        with pytest.raises(InboxStalled, match=r"retry\(\)"):
            await queued.wait()
        assert (await (await chat.retry()).wait()).text == "re: first"
        assert (await queued.wait()).text == "re: queued"
        assert model.saw() == ["first", "re: first", "queued"]
        assert (await (await chat.retry()).wait()).reason == "nothing_to_answer"


async def test_queued_inputs_can_go_on_after_a_failure():
    gate = Gate()
    async with fails_once(gate).harness(continue_after_failure=True) as harness:
        _, queued = await failed_with_one_queued(harness, gate)
        assert (await queued.wait()).text == "re: queued"


async def test_a_wait_that_ends_early_leaves_the_work_alone():
    gate = Gate()
    async with Model(held_by(gate, "answer")).harness() as harness:
        submission = await (await harness.root()).submit("hello")
        with pytest.raises(TimeoutError, match="goes on"):
            await submission.wait(timeout=0.001)
        gate.open()
        assert (await submission.wait()).text == "answer"


async def test_images_reach_the_model_after_a_restart_and_a_refused_one_blocks_nothing():
    def picky(request):
        if any(image.data == b"broken" for each in request.messages for image in each.images):
            raise ModelError("Could not process image.")
        return "seen"

    photo, store, model = Image(b"\x89PNG\x00\xff", "image/png"), MemoryStorage(), Model(picky)
    async with model.harness(store) as harness:
        await (await harness.root()).ask(["What is this?", photo])
    async with model.harness(store) as harness:
        chat = await harness.root()
        await chat.ask(photo)
        assert [each.images for each in model.requests[-1].messages] == [(photo,), (), (photo,)]
        assert [(await chat.ask(each)).text for each in (Image(b"broken"), "and now?")] == ["seen", "seen"]


async def test_a_submission_is_admitted_with_the_apps_own_commit_or_not_at_all():
    def order(tx, fail):
        tx.document(ORDERS).append("tea")
        submission = tx.submit("an order came in")
        if fail:
            raise KeyError("out of stock")
        return submission

    async with Model().harness() as harness:
        chat = await harness.root()
        with pytest.raises(KeyError):
            await chat.commit(lambda tx: order(tx, True))
        assert (await chat.document(ORDERS), await transcript(chat)) == ([], [])
        submission = await harness.submission(await chat.commit(lambda tx: order(tx, False)))
        assert ((await submission.wait()).text, await chat.document(ORDERS)) == ("re: an order came in", ["tea"])


async def steer_twice(chat):
    return [await chat.submit(text, when_busy="steer") for text in ("steer 1", "steer 2")]


async def assert_each_was_seen_once_in_order(model, steers):
    assert [(await each.wait()).status for each in steers] == ["done", "done"]
    assert [text for text in model.saw() if text.startswith("steer")] == ["steer 1", "steer 2"]


async def test_steering_during_a_compaction_that_the_run_waits_for():
    gate = Gate()
    model = Model(lambda request: "ok", summarize=held_by(gate, "SUMMARY"), context_window=1000)
    async with model.harness() as harness:
        chat = await harness.root()
        await chat.ask("a" * 2400)
        await chat.submit("b" * 1400)
        await gate.reached.wait()
        steers = await steer_twice(chat)
        gate.open()
        await assert_each_was_seen_once_in_order(model, steers)


async def test_steering_during_the_backoff_of_a_retry():
    clock, model = FakeClock(), Model(in_turn(ModelError("Busy.", retryable=True), *["ok"] * 3))
    async with model.harness(clock=clock, retry=RetryPolicy(delay=30)) as harness:
        chat = await harness.root()
        await chat.submit("first")
        await until(harness, lambda: model.requests)
        steers = await steer_twice(chat)
        clock.advance(30)
        await assert_each_was_seen_once_in_order(model, steers)


@pytest.mark.parametrize("turns", range(0, 12, 2))
async def test_steering_as_the_answer_commits(turns):
    gate = Gate()
    async with (model := Model(held_by(gate, "ok"))).harness() as harness:
        chat = await harness.root()
        await chat.submit("first")
        await gate.reached.wait()
        gate.open()
        for _ in range(turns):
            await asyncio.sleep(0)
        await assert_each_was_seen_once_in_order(model, await steer_twice(chat))


async def test_an_abort_goes_ahead_of_a_thousand_queued_inputs():
    gate = Gate()
    async with (model := Model()).harness(tools=[gated_tool(gate)]) as harness:
        chat = await harness.root()
        await chat.submit("slow")
        await gate.reached.wait()
        queued = await asyncio.gather(*(chat.submit(f"input {number}") for number in range(1000)))
        await chat.abort()
        assert {(await each.wait()).reason for each in queued} == {"aborted"}
        assert len(model.requests) == 1
        assert (await chat.ask("next")).text == "re: next"


async def test_a_tool_that_waits_for_its_own_conversation_is_told_so():
    @tool
    async def asks(ctx: ToolContext) -> None:
        await ctx.chat.ask("me")

    @tool
    async def idles(ctx: ToolContext) -> None:
        await ctx.chat.idle()

    @tool(replay="safe")
    async def through_a_subagent(ctx: ToolContext) -> str:
        return (await (await ctx.conversation()).ask("asks_root")).text

    @tool
    async def asks_root(ctx: ToolContext) -> None:
        await (await ctx.find("root")).ask("me")

    async with Model().harness(tools=[asks, idles, through_a_subagent, asks_root]) as harness:
        chat = await harness.root()
        for name in ("asks", "idles", "through_a_subagent"):
            assert "SelfWait" in (await chat.ask(name)).text
        assert ("user", "me") not in await transcript(chat)


async def test_a_full_inbox_refuses_clearly_and_can_still_be_aborted():
    gate = Gate()
    async with Model(held_by(gate, "ok")).harness() as harness:
        chat = await harness.root()
        await chat.commit(lambda tx: [tx.submit("input") for _ in range(10_001)])
        with pytest.raises(LimitExceeded, match="10,000"):
            await chat.submit("one more")
        assert (await chat.info()).queued == 10_000
        await chat.abort()
        assert (await chat.info()).queued == 0


def nested(depth):
    return {"in": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("error", "misuse"),
    [
        (LimitExceeded, lambda chat: chat.submit("x" * (32 * 1024 * 1024 + 1))),
        (LimitExceeded, lambda chat: chat.write(data=nested(101))),
        (LimitExceeded, lambda chat: chat.submit("hi", metadata={"big": "x" * 70_000})),
        (LimitExceeded, lambda chat: chat.submit("hi", request_id="x" * 1001)),
        (NotStorable, lambda chat: chat.write(data={"when": object()})),
        (InvalidInput, lambda chat: chat.submit(" \n")),
        (InvalidInput, lambda chat: chat.ask("hi", timeout="5")),
        (InvalidInput, lambda chat: chat.submit({"role": "user"})),
        (InvalidInput, lambda chat: chat.submit("hi", when_busy="queue")),
        (InvalidInput, lambda chat: chat.submit("hi", request_id=7)),
        (InvalidInput, lambda chat: chat.submit("hi", deliver=())),
        (InvalidInput, lambda chat: chat.submit(Image("photo.png"))),
        (InvalidInput, lambda chat: chat.submit(Image(b"data", "png"))),
        (InvalidInput, lambda chat: chat.write("forged", kind="assistant")),
        (InvalidInput, lambda chat: chat.configure(modle="test/model")),
        (InvalidInput, lambda chat: chat.configure(model="gpt")),
    ],
)
async def test_bad_input_is_refused_and_nothing_is_stored(error, misuse):
    store = RecordingStorage()
    async with Model().harness(store) as harness:
        chat, mark = await harness.root(), store.commits
        with pytest.raises(error):
            await misuse(chat)
        assert store.commits == mark


async def test_a_reset_starts_a_new_context_and_ends_a_live_run_at_its_boundary():
    gate, model = Gate(), Model(in_turn(Call("slow"), "ok"))
    async with model.harness(extensions=[Extension("slow", tools=[gated_tool(gate)])]) as harness:
        chat = await harness.root()
        asking = asyncio.ensure_future(chat.ask("old"))
        await gate.reached.wait()
        await chat.reset("A fresh start.")
        gate.open()
        with pytest.raises(Unanswered) as raised:
            await asking
        await chat.ask("new")
        assert (raised.value.reason, model.saw()) == ("reset", ["A fresh start.", "new"])
        assert (await transcript(chat))[0] == ("user", "old")


async def test_a_stalled_inbox_shows_in_inspect_until_it_is_retried():
    def reply(request):
        if not mended:
            raise ModelError("The key is wrong.")
        return "fine"

    mended = False
    async with Model(reply).harness() as harness:
        chats = [await harness.conversation(name) for name in ("a", "b", "c")]
        for chat in chats:
            await chat.commit(lambda tx: [tx.submit("first"), tx.submit("behind it")])
        await harness.run_until_idle()
        first = await harness.inspect(limit=2)
        nodes = [*first, *await harness.inspect(limit=2, after=first.next)]
        assert [each.task.conversation_id for each in nodes] == [chat.id for chat in chats]
        assert "the inbox of b is stalled with 1 queued" in str(await harness.inspect("b"))
        mended = True
        await chats[1].retry()
        await harness.run_until_idle()
        assert (len(await harness.inspect()), await harness.inspect("b")) == (2, [])
