import re

import pytest

from repertory.actors import Agent, Block, Call, CompactionPolicy, Extension, ModelError, ToolResult, tool
from repertory.extensions import HistorySearch
from repertory.extensions.testing import FaultyStorage
from repertory.storage import MemoryStorage, verify
from support.agents import Gate, transcript
from support.conversations import Model, held_by, in_turn
from support.watching import until

KEEP_LITTLE = CompactionPolicy(keep_tokens=0)


def ok(request):
    return "ok"


async def kinds(chat):
    return [row[0] for row in await transcript(chat)]


def summaries_in(texts):
    return [index for index, text in enumerate(texts) if "SUMMARY" in text]


async def test_near_the_limit_a_summary_is_written_while_the_conversation_goes_on():
    gate = Gate()
    model = Model(ok, summarize=held_by(gate, "SUMMARY"), context_window=1000)
    async with model.harness() as harness:
        chat = await harness.root()
        for _ in range(7):
            await chat.ask("x" * 400)
        await gate.reached.wait()
        assert (await chat.ask("meanwhile")).text == "ok"
        gate.open()
        await until(harness, lambda: is_compacted(chat))
        await chat.ask("after")
        assert (summaries_in(model.saw()), model.saw()[-3:], len(model.summaries)) == (
            [0],
            ["meanwhile", "ok", "after"],
            1,
        )
        assert (await kinds(chat)).count("user") == 9


async def is_compacted(chat):
    return "compaction" in await kinds(chat)


async def test_a_request_that_would_not_fit_waits_for_a_summary_across_a_crash():
    gate, store = Gate(), FaultyStorage()
    model = Model(ok, summarize=held_by(gate, "SUMMARY"), context_window=1000)
    async with model.harness(store) as harness:
        await (chat := await harness.root()).ask("a" * 2400)
        await chat.submit("b" * 1800)
        await gate.reached.wait()
        assert len(model.requests) == 1
        store.kill()
    gate.open()
    async with model.harness(store) as harness:
        await (await harness.root()).idle()
    assert (summaries_in(model.saw()), model.saw()[-1]) == ([0], "b" * 1800)


@pytest.mark.parametrize(("overflows", "reason"), [(1, None), (2, "model_error")])
async def test_an_overflow_error_leads_to_one_more_compaction_and_no_more(overflows, reason):
    model = Model(in_turn("ok", *[ModelError("Too long.", overflow=True)] * overflows, "ok", "ok"))
    async with model.harness() as harness:
        await (chat := await harness.root()).ask("a" * 4000)
        assert ((await (await chat.submit("next")).wait()).reason, len(model.summaries)) == (reason, 1)
        assert (await chat.ask("later")).text == "ok"


async def test_a_summary_by_hand_follows_instructions_and_counts_as_usage():
    async with (model := Model(ok)).harness(compaction=KEEP_LITTLE) as harness:
        chat = await harness.root()
        assert (await (await chat.compact()).wait()).result is None
        for text in ("Lisbon", "Oslo"):
            await chat.ask(text)
        before = (await chat.info()).usage
        assert (await (await chat.compact("Keep the cities.")).wait()).result == "SUMMARY"
        asked = model.summaries[0].messages[0].text
        assert "Lisbon" in asked and "Keep the cities." in asked
        assert (await chat.info()).usage.tokens > before.tokens


@pytest.mark.parametrize(("answer", "start"), [(Block(), "one"), ("The hook's own.", "The hook's own.")])
async def test_a_hook_declines_a_compaction_or_writes_its_summary(answer, start):
    extension = Extension("memory", before_compaction=lambda ctx, compacting: answer)
    async with (model := Model(ok)).harness(extensions=[extension], compaction=KEEP_LITTLE) as harness:
        await (chat := await harness.root()).ask("one")
        await chat.ask("two")
        await (await chat.compact()).wait()
        await chat.ask("three")
    assert (model.saw()[0].endswith(start), model.summaries) == (True, [])


@pytest.mark.parametrize("failure", [ModelError("Down."), ModelError("Busy.", retryable=True), ""])
async def test_a_failed_summary_loses_nothing(failure):
    model = Model(ok, summarize=lambda request: in_turn(failure)(request))
    async with model.harness(compaction=KEEP_LITTLE) as harness:
        await (chat := await harness.root()).ask("one")
        await chat.ask("two")
        assert (await (await chat.compact()).wait()).outcome == "failed"
        await chat.ask("three")
    assert (model.saw()[::2], len(model.summaries) <= 4) == (["one", "two", "three"], True)


async def test_a_summary_that_a_reset_overtook_is_dropped():
    gate = Gate()
    async with (model := Model(ok, summarize=held_by(gate, "SUMMARY"))).harness(compaction=KEEP_LITTLE) as harness:
        await (chat := await harness.root()).ask("one")
        await chat.ask("two")
        compaction = await chat.compact()
        await gate.reached.wait()
        await chat.reset("Anew.")
        gate.open()
        await compaction.wait()
        await chat.ask("three")
    assert model.saw() == ["Anew.", "three"]


@pytest.mark.parametrize("keep_tokens", range(0, 130, 6))
async def test_two_compactions_at_any_cut_leave_one_summary_in_front_and_each_call_by_its_result(keep_tokens):
    gate, store, model = Gate(), MemoryStorage(), Model()

    @tool
    async def quick() -> str:
        return "quick result"

    @tool
    async def slow() -> str:
        await gate.wait()
        return "slow result"

    options = {"tools": [quick, slow], "compaction": CompactionPolicy(keep_tokens=keep_tokens)}
    async with model.harness(store, **options) as harness:
        chat = await harness.root()
        for text in ("long " * 200, "quick quick", "plain", "quick"):
            await chat.ask(text)
        running = await chat.submit("slow quick")
        await gate.reached.wait()
        await (await chat.compact()).wait()
        gate.open()
        assert ((await running.wait()).text, model.saw()[-2:]) == ("got: quick result", ["slow result", "quick result"])
        assert summaries_in(model.saw()) == [0]
        await chat.ask("quick")
        await (await chat.compact()).wait()
        twin = await chat.fork()
        await chat.ask("last")
        await twin.ask("last")  # Its context is built from the store, and not by appending.
        assert (summaries_in(model.saw()), model.saw()) == ([0], model.saw(-2))
        assert await verify(store) == []


@pytest.mark.parametrize("window_is_known", [True, False])
async def test_a_result_twice_the_window_is_clipped_for_the_summary_and_kept_whole(window_is_known):
    huge, window = "start " + "x" * 40_000 + " end", 5000

    @tool
    async def dump() -> str:
        return huge

    def within_window(reply):
        def checked(request):
            if sum(len(each.text) for each in request.messages) > 4 * window:
                raise ModelError("Too long.", overflow=True)
            return reply(request)

        return checked

    reply, summarize = within_window(in_turn(Call("dump"), "ok", "ok")), within_window(lambda request: "SUMMARY")
    model = Model(reply, summarize=summarize, context_window=window if window_is_known else None)
    async with model.harness(tools=[dump]) as harness:
        chat = await harness.root()
        assert [(await chat.ask(text)).text for text in ("go", "and now?")] == ["ok", "ok"]
        assert ("tool_result", huge) in await transcript(chat)
    clipped = model.summaries[-1].messages[0].text
    assert ("start" in clipped, " end" in clipped, len(model.summaries) <= 5) == (True, True, True)


async def test_a_conversation_many_windows_long_never_overflows():
    store, model = MemoryStorage(), Model(ok, context_window=2000)
    async with model.harness(store) as harness:
        chat = await harness.root()
        for number in range(150):
            await chat.ask(f"{number} " * (number * 37 % 700 + 1))
        assert [row for row in await transcript(chat) if len(row) > 2] == []


async def use(model, chat, name, **arguments):
    model.reply = in_turn(Call(name, arguments), "ok")
    await chat.ask("go")
    model.reply = ok
    return model.saw()[-1]


@pytest.mark.parametrize("back_end", ["memory", "sqlite"])
async def test_history_search_finds_what_left_the_context_and_reads_it_whole(back_end, tmp_path):
    long = f"{'before ' * 1500}the Café code is 4711 {'after ' * 1500}"
    store = "memory:" if back_end == "memory" else tmp_path / "store.db"
    async with (model := Model(ok)).harness(store, extensions=[HistorySearch()]) as harness:
        await (parent := await harness.root()).ask(long)
        await parent.write("the cafe code, for the app alone")
        await parent.reset("Anew.")
        chat = await parent.fork()
        for _ in range(2):
            found = await use(model, chat, "search_history", query='CAFE "code')
            (entry_id,) = re.findall(r"\[(e\w+)\] user", found)
            assert ("4711" in found, len(found) < 800, "app alone" in found) == (True, True, False)
        pages = [await use(model, chat, "read_history", id=entry_id, offset=each) for each in (0, 10_000)]
        assert pages[0].endswith("offset=10000.")
        assert "".join(page.splitlines()[1] for page in pages) == long
        assert "No message" in await use(model, chat, "search_history", query="* OR NEAR(")


async def test_history_search_pages_and_stays_inside_its_conversation():
    async with (model := Model(ok)).harness(extensions=[HistorySearch()]) as harness:
        chat, other = await harness.conversation(), await harness.conversation()
        await chat.ask("item 1")
        foreign = await other.ask("item of another tenant")
        await chat.ask("item 2")
        hidden = await chat.commit(lambda tx: tx.append("item of the app"))
        first = await use(model, chat, "search_history", query="item", limit=1)
        second = await use(model, chat, "search_history", query="item", before=first.split('"')[1])
        assert [re.findall("item .*", each) for each in (first, second)] == [["item 2"], ["item 1"]]
        for wrong in (foreign.input_id, hidden.id, "nonsense"):
            assert "has no message" in await use(model, chat, "read_history", id=wrong)


async def test_history_search_reaches_what_came_before_a_handoff():
    @tool
    async def hand_over() -> ToolResult:
        return ToolResult("", handoff="Open the door.")

    model = Model(in_turn(Call("hand_over"), Call("search_history", {"query": "code"}), "ok"))
    async with model.harness(tools=[hand_over], extensions=[HistorySearch()]) as harness:
        await (await harness.root()).ask("The code is 4711.")
    assert (model.saw(1), "4711" in model.saw()[-1]) == (["Open the door."], True)


async def test_with_automatic_compaction_off_only_a_manual_one_is_made():
    model = Model(in_turn("ok", "ok", ModelError("Too long.", overflow=True)), context_window=1000)
    async with model.harness(compaction=CompactionPolicy(automatic=False)) as harness:
        chat = await harness.root()
        reasons = [(await (await chat.submit(text)).wait()).reason for text in ("a" * 3700, "b", "c")]
        assert (reasons, model.summaries) == ([None, None, "model_error"], [])
        assert (await (await chat.compact()).wait()).result == "SUMMARY"


@pytest.mark.parametrize(("max_tokens", "summaries"), [(None, []), (500, [0])])
async def test_a_request_waits_for_a_summary_if_its_answer_would_not_fit(max_tokens, summaries):
    async with (model := Model(ok, context_window=1000)).harness() as harness:
        chat = await harness.conversation(agent=Agent(max_tokens=max_tokens))
        for text in ("a" * 1600, "b" * 800):
            await chat.ask(text)
    assert summaries_in(model.saw()) == summaries


async def test_a_run_whose_summary_fails_sends_its_request_as_it_is():
    model = Model(ok, summarize=in_turn(ModelError("Down.")), context_window=1000)
    async with model.harness() as harness:
        chat = await harness.root()
        for text in ("a" * 2400, "b" * 1300):
            await chat.ask(text)
    assert (len(model.summaries), model.saw()) == (1, ["a" * 2400, "ok", "b" * 1300])


@pytest.mark.parametrize("window", [None, 1_000_000])
@pytest.mark.parametrize(("overflows", "outcome"), [(10, "completed"), (11, "failed")])
async def test_a_request_for_a_summary_that_overflows_loses_a_quarter_up_to_ten_times(overflows, outcome, window):
    summarize = in_turn(*[ModelError("Too long.", overflow=True)] * overflows, "SUMMARY")
    model = Model(ok, summarize=summarize, context_window=window)
    async with model.harness(compaction=KEEP_LITTLE) as harness:
        await (chat := await harness.root()).ask("a" * 100_000)
        assert (await (await chat.compact()).wait()).outcome == outcome
    sizes = [len(each.messages[0].text) for each in model.summaries]
    assert sizes == pytest.approx([100_000 * 0.75**times for times in range(11)], rel=0.05)
