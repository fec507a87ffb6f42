"""What models and tools really send: none of it may be lost, or make a later request invalid."""

import asyncio
import json

import pytest

from repertory.actors import (
    Call,
    CompactionPolicy,
    Deferred,
    Document,
    Entry,
    Extension,
    Response,
    RetryPolicy,
    Schedule,
    Sleep,
    Streamed,
    ToolContext,
    ToolError,
    ToolResult,
    Usage,
    task,
    tool,
)
from repertory.storage import MemoryStorage, storage_for, verify
from support.agents import transcript
from support.conversations import Model, in_skipped_time, in_turn

NUL = "a\0b"
NOTES = Document("notes", dict[str, str])


@pytest.fixture(params=["memory", "sqlite", "jsonl", "postgres"])
def store(request, tmp_path):
    if request.param == "postgres":
        return storage_for(request.getfixturevalue("postgres_url"))
    scheme = {"sqlite": "", "jsonl": "jsonl:"}.get(request.param)
    return MemoryStorage() if scheme is None else storage_for(f"{scheme}{tmp_path}/store")


async def test_subclasses_of_text_and_numbers_are_stored_as_plain_ones(store):
    """NumPy's scalars and MarkupSafe's text are such."""
    text, whole, real = (type("Sub", (base,), {}) for base in (str, int, float))
    tries = []

    @tool(name=text("classify"), replay=text("safe"))
    async def classify() -> str:
        return text("dog")

    @task(name=text("flaky"), version=whole(2), retry=RetryPolicy(delay=real(0.001)))
    async def flaky(ctx) -> int:
        tries.append(1)
        if len(tries) == 1:
            raise ConnectionError
        return len(tries)

    model = Model(in_turn(Call(text("classify")), "ok"))
    plans = Extension("plans", tasks=[flaky], schedules=[Schedule(text("daily"), real(86400), flaky)])
    async with model.harness(store, tools=[classify], extensions=[plans]) as harness:
        chat = await harness.root()
        await chat.ask("Go.")
        assert model.saw() == ["Go.", "", "dog"]
        assert (await (await chat.start(flaky)).wait()).result == 2


async def test_nul_comes_back_the_same_from_every_back_end(store):
    @tool
    async def echo(value: dict[str, str]) -> ToolResult:
        return ToolResult(value[NUL], details=value)

    @tool
    async def fail() -> None:
        raise ValueError(NUL)

    model = Model(in_turn([Call("echo", {"value": {NUL: NUL}}), Call("fail")], NUL, "ok"))
    async with model.harness(store, tools=[echo, fail], shown_errors=[ValueError]) as harness:
        chat = await harness.conversation(NUL, metadata={NUL: NUL})
        await chat.commit(lambda tx: tx.document(NOTES).update({NUL: NUL}))
        await chat.ask(NUL, request_id=NUL)
    async with model.harness(store, tools=[echo, fail]) as harness:
        assert [each.name async for each in harness.conversations(metadata={NUL: NUL})] == [NUL]
        chat = await harness.conversation(NUL, create=False)
        assert ((await (await chat.submission(NUL)).wait()).text, await chat.document(NOTES)) == (NUL, {NUL: NUL})
        await chat.ask("again")
        assert model.saw() == [NUL, "", NUL, f"The tool fail raised ValueError: {NUL}", NUL, "again"]
        assert model.requests[-1].messages[1].calls[0].arguments == {"value": {NUL: NUL}}
        assert {NUL: NUL} in [each.data.get("details") async for each in chat.entries()]
        await chat.delete(erase=True)
        assert await verify(store) == []


@in_skipped_time
async def test_half_a_surrogate_pair_is_replaced_and_a_split_pair_is_joined():
    @tool
    async def half(ctx: ToolContext, text: str) -> ToolResult:
        ctx.print("\ud83d")
        await asyncio.sleep(1)
        ctx.print("\ude00\udc00")
        await asyncio.sleep(1)
        return ToolResult(f"{text}\ud83d", details={"\udc00": "\ud83d"})

    @tool
    async def fail() -> None:
        raise ToolError("\udcff")

    async def split(request):
        for piece in ("smile \ud83d", "\ude00", "!"):
            yield piece
            await asyncio.sleep(1)

    events, model = [], Model(in_turn([Call("half", '{"text": "\\udc00 "}'), Call("fail")], split))
    async with model.harness(tools=[half, fail]) as harness:
        harness.subscribe(events.append)
        assert (await (await harness.root()).ask("typed \ud83d")).text == "smile 😀!"
    assert model.saw() == ["typed \ufffd", "", "\ufffd \ufffd", "\ufffd"]
    assert "".join(each.text for each in events if isinstance(each, Streamed)) == "😀\ufffdsmile 😀!"
    assert {"\ufffd": "\ufffd"} in [each.data.get("details") for each in events if isinstance(each, Entry)]


async def test_nothing_empty_is_ever_sent():
    @tool
    async def silent() -> str:
        return ""

    model = Model(in_turn(Response(thinking="Hmm."), [" ", Call("silent")], "\n", "ok"))
    async with model.harness(tools=[silent]) as harness:
        chat = await harness.root()
        assert [(await chat.ask(each)).text for each in ("one", "two", "three")] == ["", "\n", "ok"]
    assert model.saw() == ["one", "two", "", "(no output)", "three"]


@pytest.mark.parametrize("given_id", ["", "call_0"])
async def test_calls_that_share_an_id_get_their_own_approvals_and_results(given_id):
    @tool
    async def pay(amount: int) -> str:
        return f"paid {amount}"

    async def approval(ctx, call):
        return Sleep(signal="approval") if ctx.wake is None else {"amount": ctx.wake.value}

    calls = [Call("pay", {"amount": amount}, given_id) for amount in (1, 2)]
    model = Model(in_turn(calls, calls, "done"))
    async with model.harness(tools=[pay], extensions=[Extension("approval", before_tool=approval)]) as harness:
        submission = await (await harness.root()).submit("pay")
        for factor in (10, 100):
            while len(parked := [each async for each in harness.sleeping("approval")]) < 2:
                await asyncio.sleep(0)
            for each in reversed(parked):
                await harness.signal(each, "approval", each.input["arguments"]["amount"] * factor)
        await submission.wait()
    results = [each for each in model.requests[-1].messages if each.role == "tool"]
    assert [each.text for each in results] == ["paid 10", "paid 20", "paid 100", "paid 200"]
    assert len({each.call_id for each in results}) == 4


@pytest.mark.parametrize(
    "response",
    [
        Response(calls=[Call("remove", '{"path": "/tmp/cac')]),
        Response(calls=[Call("remove", '{"path": "/tmp"}')], truncated=True),
        Response(calls=[Call("remove", '["/tmp"]')]),
        Response(calls=[Call("remove", '{"path": NaN}')]),
        Response(calls=[Call("remove", '{"path": ' + "[" * 5000 + "]" * 5000 + "}")]),
        Response(calls=[Call("remove", '{"path": 1' + "0" * 30 + "}")]),
    ],
)
async def test_arguments_that_cannot_be_read_run_nothing_and_leave_valid_json(response):
    removed = []

    @tool
    async def remove(path: str = "/") -> None:
        removed.append(path)

    async with (model := Model(in_turn(response, "sorry"))).harness(tools=[remove]) as harness:
        await (chat := await harness.root()).ask("tidy up")
        assert (removed, (await transcript(chat))[2][2]) == ([], "invalid_arguments")
    assert json.dumps(model.requests[-1].messages[1].calls[0].arguments) == "{}"
    assert "were not used" in model.saw()[-1]


@pytest.mark.parametrize(
    "reply",
    [
        lambda request: Response(None),
        lambda request: Call(None),
        lambda request: Deferred("handle", float("nan")),
        lambda request: "x" * 40_000_000,
    ],
)
async def test_a_reply_that_cannot_be_stored_fails_its_own_run_only(reply):
    async with (model := Model(in_turn(reply, "ok"))).harness() as harness:
        chat = await harness.root()
        assert (await (await chat.submit("one")).wait()).reason == "model_error"
        assert ((await (await chat.fork()).ask("two")).text, model.saw()) == ("ok", ["one", "two"])


@in_skipped_time
async def test_a_reply_of_no_use_still_counts_as_usage():
    paid = Usage(input_tokens=7)
    replies = in_turn(Response("x" * 40_000_000, usage=paid), Response("ok"))
    model = Model(replies, summarize=in_turn(Response(" ", usage=paid), Response("SUMMARY", usage=paid)))
    async with model.harness(compaction=CompactionPolicy(keep_tokens=0)) as harness:
        chat = await harness.root()
        assert (await (await chat.submit("one")).wait()).reason == "model_error"
        assert (await chat.info()).usage.input_tokens == 7
        await chat.write("two", kind="user")
        await (await chat.compact()).wait()
        assert (len(model.summaries), (await chat.info()).usage.input_tokens) == (2, 21)
