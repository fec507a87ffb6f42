import asyncio
import contextvars
import dataclasses
import datetime
import enum
import io
import itertools
import json
import threading

import pytest

from repertory.actors import (
    Block,
    Call,
    Entry,
    Extension,
    Image,
    Sleep,
    Streamed,
    ToolContext,
    ToolError,
    ToolResult,
    tool,
)
from repertory.extensions.testing import FaultyStorage
from support.agents import Gate, calls_named_tools, transcript
from support.conversations import Model, RecordingStorage, in_skipped_time, in_turn
from support.watching import until


async def result_of(function, call=None, **options):
    """The result entry of one call, after which the run must go on."""
    model = Model(in_turn(call or Call("subject"), "ok"))
    async with model.harness(tools=[tool(function, name="subject", **options)]) as harness:
        chat = await harness.root()
        assert (await chat.ask("go")).text == "ok"
        (result,) = [each async for each in chat.entries() if each.kind == "tool_result"]
        return result


async def counts(number: int) -> int:
    return number + 1


async def test_an_unknown_tool_and_wrong_arguments_are_explained_to_the_model():
    missing = await result_of(counts, Call("other"))
    assert (missing.error, "Available tools: subject" in missing.text) == ("tool_unavailable", True)
    wrong = await result_of(counts, Call("subject", {"numbr": 1}))
    assert (wrong.error, "number: Field required" in wrong.text, "numbr" in wrong.text) == ("invalid_arguments", 1, 1)


@pytest.mark.parametrize(
    ("error", "told"),
    [
        (KeyError("card"), "The tool subject raised KeyError (reference t0_"),
        (ToolError("No such card."), "No such card."),
        (SystemExit(2), "raised SystemExit (reference"),
        (asyncio.CancelledError(), "CancelledError"),
        (TimeoutError("its own"), "raised TimeoutError (reference"),
        (StopIteration(), "raised RuntimeError (reference"),
    ],
)
@pytest.mark.parametrize("timeout", [None, 60])
async def test_a_tool_that_acts_and_then_raises_is_not_repeated(error, told, timeout):
    effects = []

    def charge(ctx: ToolContext) -> None:
        effects.append("charged")
        ctx.print("charging\n")
        raise error

    result = await result_of(charge, replay="safe", timeout=timeout)
    assert (effects, result.error) == (["charged"], "tool_error")
    assert result.text.startswith("charging\n") and told in result.text


@in_skipped_time
async def test_a_timeout_keeps_the_output_so_far():
    async def hangs(ctx: ToolContext) -> None:
        ctx.print("step 1")
        await asyncio.sleep(3600)

    result = await result_of(hangs, timeout=5)
    assert (result.error, result.text.startswith("step 1\nThe tool subject timed out after 5 s")) == ("timeout", True)


async def test_an_abort_gives_each_call_one_result():
    gate = Gate()

    @tool
    async def quick() -> str:
        return "quick result"

    @tool
    async def stubborn() -> str:
        try:
            await gate.wait()
        except asyncio.CancelledError:
            return "late result"

    async with (model := Model()).harness(tools=[quick, stubborn]) as harness:
        await (chat := await harness.root()).submit("stubborn quick")
        await until(harness, lambda: has_results(chat, 1))
        await chat.abort()
        await chat.ask("next")
    assert [(each.text, each.error) for each in model.requests[-1].messages[2:4]] == [
        ("The tool stubborn was aborted. It may have run in part or in full, and may still take effect.", "aborted"),
        ("quick result", None),
    ]


async def has_results(chat, count):
    return sum(row[0] == "tool_result" for row in await transcript(chat)) == count


@pytest.mark.parametrize(("before", "after"), list(itertools.product(["safe", "unsafe"], repeat=2)))
async def test_after_a_crash_only_the_unfinished_call_is_recovered_and_results_keep_call_order(before, after):
    started, keys, shown, store = [], set(), [], FaultyStorage()
    gates = {name: Gate() for name in "abc"}

    async def work(ctx: ToolContext, name: str) -> None:
        started.append(name)
        keys.add(ctx.idempotency_key)
        ctx.print(f"{name} try {started.count(name)}")
        await gates[name].wait()

    model = Model(in_turn([Call("work", {"name": name}) for name in "abc"], "ok"))
    async with model.harness(store, tools=[tool(work, replay=before)]) as harness:
        harness.subscribe(lambda event: isinstance(event, Streamed) and shown.append(event.text))
        await (chat := await harness.root()).submit("go")
        await until(harness, lambda: "b try 1" in shown)
        for count, name in enumerate("ca", 1):
            gates[name].open()
            await until(harness, lambda count=count: has_results(chat, count))
        store.kill()
    gates["b"].open()
    async with model.harness(store, tools=[tool(work, replay=after)]) as harness:
        await (await harness.root()).idle()
    a, b, c = model.requests[-1].messages[2:]
    assert (a.text, c.text, len(keys)) == ("a try 1", "c try 1", 3)
    if before == after == "safe":
        assert (started, b.text, b.error) == (list("abcb"), "b try 2", None)
    else:
        assert (started, b.text.splitlines()[0], b.error) == (list("abc"), "b try 1", "interrupted")


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("line\n" * 2000, "line\n" * 2000),
        ("line\n" * 2001, "\n".join(["line"] * 2000)),
        ("x" * 51_200, "x" * 51_200),
        ("x" * 50_000_000, "x" * 51_200),
        ("€" * 20_000, "€" * 17_066),
    ],
    ids=["2000 lines", "2001 lines", "50 KiB", "50 MB", "wide characters"],
)
async def test_a_result_is_cut_at_2000_lines_or_50_kib(text, kept):
    async def returns() -> str:
        return text

    notice = "" if text == kept else "\n[Output cut: only its first 2,000 lines or 50 KiB are kept.]"
    assert (await result_of(returns)).text == kept + notice


async def test_printed_output_keeps_its_end():
    def prints(ctx: ToolContext) -> None:
        for number in range(50_000):
            ctx.print(f"{number}\n")

    notice, *lines = (await result_of(prints)).text.splitlines()
    assert ("last 2,000 lines" in notice, lines) == (True, [str(number) for number in range(48_000, 50_000)])


@pytest.mark.parametrize(("line_bytes", "fewest", "most"), [(10, 90, 101), (100_000, 8, 21)])
@in_skipped_time
async def test_output_commits_are_spaced_by_time_and_by_size(line_bytes, fewest, most):
    @tool
    async def noisy(ctx: ToolContext) -> str:
        for _ in range(1000):
            ctx.print("x" * line_bytes)
            await asyncio.sleep(0.01)
        return "done"

    store = RecordingStorage()
    async with Model().harness(store, tools=[noisy]) as harness:
        await (await harness.root()).ask("noisy")
    pieces = [body for batch in store.batches for key, body in batch.items() if key.startswith("piece/") and body]
    assert fewest <= len(pieces) <= most
    assert sum(map(len, pieces)) <= 11 * 100 * 1024


class Size(enum.Enum):
    SMALL = "small"


@dataclasses.dataclass
class Parcel:
    size: Size
    sent: datetime.date


DAY = datetime.date(2030, 1, 2)


@pytest.mark.parametrize(
    ("value", "seen"),
    [
        (0, 0),
        (False, False),
        ({"é": [1.5, None]}, {"é": [1.5, None]}),
        ([Parcel(Size.SMALL, DAY)], [{"size": "small", "sent": "2030-01-02"}]),
        ({DAY: 1, Size.SMALL: 2}, {"2030-01-02": 1, "small": 2}),
        ({"terminate": True, "error": "aborted", "text": "x"}, {"terminate": True, "error": "aborted", "text": "x"}),
    ],
)
async def test_a_value_reaches_the_model_as_json(value, seen):
    async def returns() -> object:
        return value

    result = await result_of(returns)
    assert (json.loads(result.text), result.error) == (seen, None)


@pytest.mark.parametrize("make", [lambda: iter([1]), io.StringIO, lambda: ToolResult("x", images=["photo.png"])])
async def test_a_result_that_cannot_be_stored_is_an_error_that_names_the_tool(make):
    async def returns() -> object:
        return make()

    result = await result_of(returns)
    assert (result.error, result.text.startswith("The tool subject ran, but")) == ("tool_error", True)


async def test_an_error_that_is_no_code_becomes_the_message_of_a_tool_error():
    async def returns() -> ToolResult:
        return ToolResult("Searched.", error="No such file.")

    result = await result_of(returns)
    assert (result.error, result.text) == ("tool_error", "Searched.\nNo such file.")


async def test_only_a_replay_safe_tool_may_sleep():
    async def sleeps() -> Sleep:
        return Sleep(60)

    assert 'needs @tool(replay="safe")' in (await result_of(sleeps)).text


async def test_images_are_for_the_model_and_details_are_not():
    chart = Image(b"\x89PNG")

    @tool
    async def plot() -> ToolResult:
        return ToolResult("A chart.", details=Parcel(Size.SMALL, DAY), images=[chart])

    @tool
    async def photo() -> list:
        return ["A photo.", chart]

    async with (model := Model()).harness(tools=[plot, photo]) as harness:
        await (chat := await harness.root()).ask("plot photo")
        assert {"size": "small", "sent": "2030-01-02"} in [each.data.get("details") async for each in chat.entries()]
    results = model.requests[-1].messages[2:]
    assert [(each.text, each.images) for each in results] == [("A chart.", (chart,)), ("A photo.", (chart,))]


async def test_a_nested_call_is_durable_passes_the_hooks_and_stays_out_of_the_transcript():
    gate, store, charged = Gate(), FaultyStorage(), []

    @tool
    async def charge(amount: int) -> ToolResult:
        charged.append(amount)
        return ToolResult("charged", details={"amount": amount})

    @tool(replay="safe")
    async def order(ctx: ToolContext) -> list:
        calls = [("charge", {"amount": 5}), ("charge", {"amount": 500}), ("charge", {}), ("missing", {})]
        results = [await ctx.call(*each) for each in calls]
        await gate.wait()
        return [each.error or each.details for each in results]

    limit = Extension("limit", before_tool=lambda ctx, call: Block() if call.arguments.get("amount") == 500 else None)
    async with Model().harness(store, tools=[charge, order], extensions=[limit]) as harness:
        await (await harness.root()).submit("order")
        await gate.reached.wait()
        store.kill()
    gate.open()
    async with Model().harness(store, tools=[charge, order], extensions=[limit]) as harness:
        await (chat := await harness.root()).idle()
        (result,) = [row[1] for row in await transcript(chat) if row[0] == "tool_result"]
    assert (json.loads(result), charged) == ([{"amount": 5}, "blocked", "invalid_arguments", "tool_unavailable"], [5])


async def test_a_round_ends_the_run_only_if_every_result_asks_to():
    @tool
    async def finish() -> ToolResult:
        return ToolResult("finished", terminate=True)

    @tool
    async def other() -> str:
        return "other result"

    async with (model := Model()).harness(tools=[finish, other]) as harness:
        chat = await harness.root()
        assert ((await chat.ask("finish")).status, len(model.requests)) == ("done", 1)
        assert (await chat.ask("finish other")).text == "got: other result"


async def test_a_handoff_goes_on_in_a_new_context():
    @tool
    async def hand_off() -> ToolResult:
        return ToolResult("Handing off.", handoff="Plan: book the train.")

    async with (model := Model()).harness(tools=[hand_off]) as harness:
        await (chat := await harness.root()).ask("hand_off")
        await chat.idle()
        assert model.saw() == ["Plan: book the train."]
        assert (await transcript(chat))[0] == ("user", "hand_off")


async def test_deps_and_metadata_reach_tools_and_subagents():
    @tool(replay="safe")
    async def delegate(ctx: ToolContext) -> str:
        return (await (await ctx.conversation(metadata={"role": "helper"})).ask("who")).text

    @tool
    def who(ctx: ToolContext) -> None:
        ctx.deps.append(dict(ctx.metadata))

    harness = Model().harness(tools=[delegate, who])
    harness.deps = seen = []
    async with harness:
        chat = await harness.conversation(metadata={"tenant": "acme", "user": "nobody"})
        await chat.ask("delegate", metadata={"user": "ada"})
        await chat.ask("who")
    assert seen == [{"tenant": "acme", "user": "ada", "role": "helper"}, {"tenant": "acme", "user": "nobody"}]


async def test_a_hundred_blocking_tools_run_at_once_and_the_loop_goes_on():
    everyone = threading.Barrier(101)

    @tool
    def blocks() -> str:
        everyone.wait(timeout=60)
        return "through"

    async with Model().harness(tools=[blocks]) as harness:
        blocked = await (await harness.conversation()).submit("blocks " * 100)
        assert (await (await harness.conversation()).ask("hello")).text == "re: hello"
        await asyncio.to_thread(everyone.wait, 60)
        assert (await blocked.wait()).text == "got: through"


async def test_no_context_variable_crosses_between_conversations():
    user, seen = contextvars.ContextVar("user", default=None), []

    def look(who):
        seen.append(user.get())
        user.set(who)

    @tool
    async def in_loop(ctx: ToolContext) -> None:
        look(ctx.conversation_id)
        await ctx.memo("commit", 1)
        assert user.get() == ctx.conversation_id

    @tool
    def in_thread(ctx: ToolContext) -> None:
        look(ctx.conversation_id)

    def reply(request):
        look(request.conversation_id)
        return calls_named_tools(request)

    async def client(harness, name):
        user.set(name)
        chat = await harness.conversation(name)
        await chat.ask("in_loop in_thread")
        assert (user.get(), [row for row in await transcript(chat) if len(row) > 2]) == (name, [])

    user.set("whoever opened the harness")
    async with Model(reply).harness(tools=[in_loop, in_thread]) as harness:
        harness.subscribe(lambda event: isinstance(event, Entry) and user.set(event.conversation_id))
        await asyncio.gather(*(client(harness, f"user {number}") for number in range(20)))
    assert seen == [None] * 80
