import asyncio
from dataclasses import replace

import pytest

from repertory.actors import Agent, Block, Call, Extension, Message, Response, Sleep, ToolResult, tool
from repertory.storage import MemoryStorage
from support.agents import Gate, transcript
from support.conversations import Model, in_turn


def version(text, gate=None):
    @tool
    async def lookup(city: str = "Oslo") -> str:
        if gate:
            await gate.wait()
        return f"{text} {city}"

    return lookup


def wrapper(mark):
    async def wrap(ctx, call, proceed):
        return f"{mark}({await proceed(call)})"

    return wrap


async def test_a_later_tool_wins_and_wrappers_decorate_the_winner_in_selection_order():
    extensions = [
        Extension("a", tools=[version("first")], wrap_tool={"lookup": wrapper("a")}),
        Extension(
            "b",
            tools=[version("second"), replace(version("other"), name="other")],
            wrap_tool={"*": wrapper("b"), "other": wrapper("never")},
        ),
    ]
    async with Model().harness(extensions=extensions) as harness:
        for chosen, text in ((None, "b(a(second Oslo))"), (["b", "a"], "a(b(first Oslo))"), (["a"], "a(first Oslo)")):
            chat = await harness.conversation(agent=Agent(extensions=chosen))
            assert (await chat.ask("lookup")).text == f"got: {text}"


async def test_a_running_call_finishes_on_the_old_code():
    gate = Gate()
    old = Extension("maps", tools=[version("old", gate)], after_tool=lambda ctx, call, result: f"{result.text}!")
    async with Model().harness(extensions=[old]) as harness:
        running = await (chat := await harness.root()).submit("lookup")
        await gate.reached.wait()
        await harness.install(Extension("maps", tools=[version("new")]))
        gate.open()
        assert [(await running.wait()).text, (await chat.ask("lookup")).text] == ["got: old Oslo!", "got: new Oslo"]


async def test_only_changes_of_the_prompt_are_recorded_and_its_start_stays_the_same():
    state, store, model = {"mood": "Calm."}, MemoryStorage(), Model()
    extension = Extension("persona", sections={"rules": "Be kind.", "mood": lambda ctx: state["mood"]})
    for change in ({}, {}, {"mood": "Cheerful."}, {}, {"mood": None}):
        state |= change
        async with model.harness(store, extensions=[extension]) as harness:
            await (chat := await harness.root()).ask("hello")
            recorded = [each.data["sections"] async for each in chat.entries() if each.kind == "system"]
    assert recorded == [{"rules": "Be kind.", "mood": "Calm."}, {"mood": "Cheerful."}, {"mood": None}]
    prompts = ["Be kind.\n\nCalm."] * 2 + ["Be kind.\n\nCheerful."] * 2 + ["Be kind."]
    assert [each.system for each in model.requests] == prompts
    last = model.requests[-1].system_history
    assert [last[:count] for count in (1, 1, 2, 2, 3)] == [each.system_history for each in model.requests]
    assert "Cheerful." in last[1][1] and "Be kind." not in last[1][1]


async def test_a_section_that_comes_and_goes_keeps_its_place_in_the_prompt():
    texts = iter([None, "First.", None, "First."])
    extension = Extension("prompt", sections={"first": lambda ctx: next(texts), "second": "Second."})
    async with (model := Model()).harness(extensions=[extension]) as harness:
        for _ in range(4):
            await (await harness.root()).ask("hello")
    assert [each.system for each in model.requests] == ["Second.", "First.\n\nSecond."] * 2


async def test_a_section_that_raises_fails_the_run_and_no_stale_text_is_sent():
    texts, reports = ["Today is Monday."], []
    extension = Extension("date", sections={"date": lambda ctx: texts.pop()})
    async with (model := Model()).harness(extensions=[extension], on_report=reports.append) as harness:
        reasons = [(await (await (await harness.root()).submit("hello")).wait()).reason for _ in range(2)]
    assert (reasons, [each.system for each in model.requests]) == ([None, "hook_error"], ["Today is Monday."])
    assert [each.kind for each in reports] == ["hook", "failed"]


def marking(name):
    """An extension that leaves its name on all that passes through it."""

    def before_request(ctx, request):
        return replace(request, messages=[*request.messages, Message("user", name)])

    return Extension(
        name,
        before_request=before_request,
        after_response=lambda ctx, response: replace(response, text=f"{response.text} {name}"),
        before_tool=lambda ctx, call: {"city": f"{call.arguments['city']} {name}"},
        after_tool=lambda ctx, call, result: ToolResult(f"{result.text} {name.upper()}"),
    )


async def test_hooks_are_chained_in_selection_order_and_a_rewritten_request_is_not_stored():
    model = Model(in_turn(Call("lookup", {"city": "Rome"}), "answer"))
    async with model.harness(tools=[version("in")], extensions=[marking("a"), marking("b")]) as harness:
        chat = await harness.conversation(agent=Agent(extensions=["test", "b", "a"]))
        assert (await chat.ask("go")).text == "answer b a"
    assert model.saw() == ["go", " b a", "in Rome b a B A", "b", "a"]


async def test_on_yield_keeps_the_run_going():
    critic = Extension("critic", on_yield=lambda ctx, response: "Check it." if response.text == "draft" else None)
    async with (model := Model(in_turn("draft", "final"))).harness(extensions=[critic]) as harness:
        assert (await (await harness.root()).ask("write")).text == "final"
    assert model.saw() == ["write", "draft", "Check it."]


async def test_a_request_wrapper_can_answer_in_place_of_the_model():
    async def cache(ctx, request, proceed):
        return Response("cached") if request.messages[-1].text == "known" else await proceed(request)

    async with (model := Model()).harness(extensions=[Extension("cache", wrap_request=cache)]) as harness:
        chat = await harness.root()
        assert [(await chat.ask(each)).text for each in ("known", "new")] == ["cached", "re: new"]
        assert len(model.requests) == 1


def raises(*args):
    raise KeyError("bug")


@pytest.mark.parametrize(
    ("hook", "error", "told"),
    [
        (lambda ctx, call: Block("Not on Sundays."), "blocked", "Not on Sundays."),
        (raises, "blocked", "KeyError"),
        (lambda ctx, call: False, "blocked", "returned bool"),
        (lambda ctx, call: {"city": 7}, "invalid_arguments", "city"),
    ],
)
async def test_a_call_does_not_run_unless_every_hook_before_it_passes_it(hook, error, told):
    gate = Gate()
    async with Model().harness(tools=[version("", gate)], extensions=[Extension("guard", before_tool=hook)]) as harness:
        await (chat := await harness.root()).ask("lookup")
        _, text, code = (await transcript(chat))[2]
    assert (code, told in text, gate.reached.is_set()) == (error, True, False)


async def test_a_parked_call_goes_on_after_a_restart_without_asking_earlier_hooks_again():
    asked, store = [], MemoryStorage()

    def first(ctx, call):
        asked.append("first")
        return {"city": "Bergen"}

    def second(ctx, call):
        return Sleep(signal="approval") if ctx.wake is None else None

    options = {"tools": [version("in")], "extensions": [Extension("guard", before_tool=[first, second])]}
    async with Model().harness(store, **options) as harness:
        submission = await (await harness.root()).submit("lookup")
        while not (parked := [each async for each in harness.sleeping("approval")]):
            await asyncio.sleep(0)
    async with Model().harness(store, **options) as harness:
        await harness.signal(parked[0], "approval")
        assert ((await (await harness.submission(submission.id)).wait()).text, asked) == ("got: in Bergen", ["first"])
