import asyncio
from dataclasses import replace

import pytest

from repertory.actors import (
    Agent,
    Block,
    Call,
    DefinitionError,
    Extension,
    File,
    Harness,
    Image,
    InputRefused,
    Message,
    RepertoryError,
    RequestConflict,
    Response,
    RunEnded,
    TextDelta,
    ToolContext,
    tool,
)
from repertory.extensions import Guard, Subagents
from support.agents import make_harness, transcript
from support.servers import serving

CARD = "4111-1111"


def refuse(ctx, text):
    return Block("No cards, please.") if CARD in text else None


async def hide(ctx, text):
    return text.replace(CARD, "[card]")


def all_it_saw(request):
    return " ".join(each.text + "".join(file.data.decode() for file in each.files) for each in request.messages)


WAYS_IN = {
    "submit": lambda chat: chat.submit(CARD),
    "steer": lambda chat: chat.submit(CARD, when_busy="steer"),
    "text file": lambda chat: chat.submit(["Read this.", File(CARD.encode(), "text/csv")]),
    "write": lambda chat: chat.write(CARD, kind="user"),
    "reset": lambda chat: chat.reset(CARD),
}


@pytest.mark.parametrize("send", WAYS_IN.values(), ids=WAYS_IN)
async def test_a_refused_input_is_not_stored_and_never_reaches_the_model(send, tmp_path):
    async with make_harness(f"jsonl:{tmp_path}", all_it_saw, extensions=[Guard(input=refuse)]) as harness:
        chat = await harness.conversation(agent=Agent(extensions=[]))
        with pytest.raises(InputRefused, match="No cards, please"):
            await send(chat)
        assert (await chat.ask("Hello.")).text == "Hello."
    assert not any(CARD.encode() in each.read_bytes() for each in tmp_path.rglob("*") if each.is_file())


@pytest.mark.parametrize("send", WAYS_IN.values(), ids=WAYS_IN)
async def test_an_input_is_stored_as_the_guard_left_it(send):
    async with make_harness(reply=all_it_saw, extensions=[Guard(input=hide)]) as harness:
        chat = await harness.conversation()
        await (await send(chat)).wait()
        seen = (await chat.ask("Hello.")).text
        assert "[card]" in seen and CARD not in seen


async def test_a_repeat_of_what_is_stored_is_not_refused():
    seen = []

    async def only_once(ctx, text):
        seen.append(text)
        return Block("Too often.") if seen.count(text) > 1 else None

    async with make_harness(extensions=[Guard(input=only_once)]) as harness:
        chat = await harness.root()
        assert await chat.submit("Hello.", request_id="1") == await chat.submit("Hello.", request_id="1")
        with pytest.raises(RequestConflict):
            await chat.submit("Other.", request_id="1")

    def delegating(request):
        last = request.messages[-1]
        return Call("delegate", {"job": "Count."}) if last.text == "Go." else f"re: {last.text}"

    async with make_harness(reply=delegating, extensions=[Subagents(), Guard(input=only_once)]) as harness:
        assert (await (await harness.root()).ask("Go.")).text == "re: re: Count."
    assert seen == ["Hello.", "Other.", "Go.", "Count."]


async def test_a_commit_and_a_context_cannot_go_around_the_guard():
    @tool
    async def forward(ctx: ToolContext) -> None:
        await ctx.submit("other", CARD)

    async with make_harness(tools=[forward], extensions=[Guard(input=hide)]) as harness:
        other = await harness.conversation("other")
        with pytest.raises(DefinitionError, match=r"chat\.screen"):
            await other.commit(lambda tx: tx.submit(CARD))
        await (await harness.root()).ask("forward")
        await other.idle()
        content = await other.screen(f"{CARD}!")
        await other.commit(lambda tx: tx.submit(content, screened=True))
        assert [text for kind, text in await transcript(other) if kind == "user"] == ["[card]", "[card]!"]


@pytest.mark.parametrize("check", [lambda ctx, text: {}["sk-secret"], lambda ctx, text: False])
async def test_an_input_guard_that_fails_admits_nothing(check):
    reports = []
    async with make_harness(extensions=[Guard(input=check)], on_report=reports.append) as harness:
        chat = await harness.root()
        with pytest.raises(RepertoryError, match="Nothing was stored") as raised:
            await chat.submit("Hello.")
        assert "sk-secret" not in str(raised.value)
        assert (await transcript(chat), [each.kind for each in reports]) == ([], ["hook"])


async def test_the_hook_knows_the_sender_and_can_drop_an_image_over_http():
    def no_images(ctx, message):
        if not message.images:
            return Block(f"Send a picture, {ctx.metadata['sender']}.")
        return replace(message, images=())

    harness = make_harness(
        reply=lambda request: str(len(request.messages[-1].images)), extensions=[Extension("x", before_input=no_images)]
    )
    async with serving(harness) as served:
        chat = await served.client.root()
        with pytest.raises(InputRefused, match="Send a picture, owner"):
            await chat.submit("Hello.")
        assert (await chat.ask(["Look.", Image(b"png")])).text == "0"


async def test_no_watcher_sees_what_the_output_guard_takes_out():
    @tool
    async def note(text: str) -> str:
        return text

    async def streamed():
        yield f"It is {CARD}"
        await asyncio.sleep(0.01)
        yield "."

    def reply(request):
        if request.messages[-1].role == "tool":
            return streamed()
        return Response(CARD, [Call("note", '{"text": "\\u0034111-1111"}')], thinking=CARD, native=CARD)

    async with make_harness(reply=reply, tools=[note], extensions=[Guard(output=hide)]) as harness:
        chat, seen = await harness.root(), []
        async with chat.events() as events:
            await chat.submit("Which card?")
            while not isinstance(event := await anext(events), RunEnded):
                seen.append(event)
        assert CARD not in repr(seen)
        assert [each.text for each in seen if isinstance(each, TextDelta)] == ["[card]", "It is [card]."]


async def test_a_blocked_response_is_replaced_and_its_calls_do_not_run():
    async with make_harness(reply=lambda _: [CARD, Call("pay")], extensions=[Guard(output=refuse)]) as harness:
        chat = await harness.root()
        await chat.ask("Pay.")
        assert await transcript(chat) == [("user", "Pay."), ("assistant", "No cards, please.")]


UNGUARDED_WAYS_IN = WAYS_IN | {
    "screen": lambda chat: chat.screen(CARD),
    "commit": lambda chat: chat.commit(lambda tx: tx.submit(CARD)),
    "import": lambda chat: chat.import_messages([Message("user", CARD)]),
}


@pytest.mark.parametrize("way", UNGUARDED_WAYS_IN)
async def test_a_script_that_lacks_the_apps_guard_cannot_store_an_input(way, tmp_path):
    async with make_harness(tmp_path / "a.db", extensions=[Guard("cards", input=refuse)]):
        pass
    async with Harness(tmp_path / "a.db") as script:
        chat = await script.conversation("new", agent=Agent("test/model"))
        with pytest.raises(DefinitionError, match=r"Nothing was stored.*retired=\['cards'\]"):
            await UNGUARDED_WAYS_IN[way](chat)
        await chat.write("A note is not for the model.")
        assert await transcript(chat) == [("note", "A note is not for the model.")]


async def test_an_input_is_refused_until_the_extension_that_its_agent_selects_is_installed():
    async with make_harness() as harness:
        chat = await harness.conversation(agent=Agent(extensions=["cards"]))
        with pytest.raises(DefinitionError, match="'cards' is not installed"):
            await chat.submit(CARD)
        harness.install(Guard("cards", input=hide))
        assert (await chat.ask(CARD)).text == "re: [card]"


async def test_a_guard_that_was_installed_late_is_missed_until_it_is_retired(tmp_path):
    async with make_harness(tmp_path / "a.db") as harness:
        harness.install(Guard("cards", input=refuse))
        first = await (await harness.root()).ask("one", request_id="1")
    async with make_harness(tmp_path / "a.db") as harness:
        assert await (await harness.root()).ask("one", request_id="1") == first
        with pytest.raises(DefinitionError, match="'cards' is not installed"):
            await (await harness.root()).ask("two")
    for retired in (["cards"], []):
        async with make_harness(tmp_path / "a.db", retired=retired) as harness:
            assert (await (await harness.root()).ask(CARD)).text == f"re: {CARD}"
