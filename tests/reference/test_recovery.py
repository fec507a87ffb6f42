"""What a new process finds after a crash, and what it does about it."""

import pytest

from repertory.actors import (
    Agent,
    Call,
    Done,
    Extension,
    Goto,
    HarnessPoisoned,
    Streamed,
    Task,
    ToolContext,
    Wait,
    tool,
)
from repertory.extensions.coding import Coding
from repertory.extensions.testing import FaultyStorage
from support.agents import Gate, make_harness
from support.conversations import Model, held_by, in_turn
from support.watching import at_rest, in_status, until


async def crash_at(gate, harness, store, text="go"):
    """Submits, kills the writer once the gate is reached, and returns the submission's id."""
    async with harness:
        submission = await (await harness.root()).submit(text)
        await gate.reached.wait()
        store.kill()
    return submission.id


async def answer_to(submission_id, harness):
    async with harness:
        return await (await harness.submission(submission_id)).wait()


async def test_interrupted_work_waits_for_resume_while_new_work_runs():
    gate, store, model = Gate(), FaultyStorage(), Model()
    cut_off = await crash_at(gate, Model(held_by(gate, "lost")).harness(store), store, "old")
    async with model.harness(store, resume=False) as harness:
        await (await harness.conversation("other")).ask("new")
        assert [each.messages[-1].text for each in model.requests] == ["new"]
        harness.resume()
        assert (await (await harness.submission(cut_off)).wait()).text == "re: old"


async def test_a_cut_off_run_whose_provider_is_retired_ends_no_model():
    gate, store = Gate(), FaultyStorage()
    cut_off = await crash_at(gate, Model(held_by(gate, "lost")).harness(store), store)
    answer = await answer_to(cut_off, make_harness(store, providers={}, retired=["test"]))
    assert (answer.status, answer.reason) == ("unanswered", "no_model")


@pytest.mark.parametrize(("fault", "error"), [("before", None), ("ack_lost", "interrupted")])
async def test_a_tool_starts_only_once_its_intent_is_known_to_be_stored(fault, error):
    store, starts = FaultyStorage(), []
    faults = [fault]

    @tool
    async def deploy() -> str:
        starts.append("deploy")
        return "deployed"

    async def check(ctx, call):
        if faults:
            store.fail(faults.pop())  # The next commit is the intent.

    options = {"tools": [deploy], "extensions": [Extension("guard", before_tool=check)]}
    async with (model := Model()).harness(store, **options) as harness:
        submission = await (await harness.root()).submit("deploy")
        with pytest.raises(HarnessPoisoned):
            await submission.wait()
    assert starts == []
    await answer_to(submission.id, model.harness(store, **options))
    assert (model.requests[-1].messages[-1].error, starts) == (error, [] if error else ["deploy"])


async def test_a_rerun_takes_the_arguments_of_the_intent_and_asks_no_hook():
    gate, store, cities = Gate(), FaultyStorage(), ["Porto", "Bergen"]

    @tool(replay="safe")
    async def weather(city: str = "Oslo") -> str:
        await gate.wait()
        return city

    reroute = Extension("reroute", before_tool=lambda ctx, call: {"city": cities.pop()})
    harness = make_harness(store, tools=[weather], extensions=[reroute])
    cut_off = await crash_at(gate, harness, store, "weather")
    gate.open()
    assert ((await answer_to(cut_off, harness)).text, cities) == ("got: Bergen", ["Porto"])


async def test_a_safe_call_whose_tool_is_gone_is_interrupted():
    gate, store, model = Gate(), FaultyStorage(), Model()

    @tool(replay="safe")
    async def search() -> None:
        await gate.wait()

    cut_off = await crash_at(gate, model.harness(store, tools=[search]), store, "search")
    await answer_to(cut_off, model.harness(store))
    told = model.requests[-1].messages[-1]
    assert (told.error, "search" in told.text, "may have" in told.text) == ("interrupted", True, True)


async def test_watchers_see_no_output_of_the_attempt_before_a_rerun():
    store, gates, shown = FaultyStorage(), [Gate(), Gate()], []

    @tool(replay="safe")
    async def search(ctx: ToolContext) -> None:
        if not gates[0].reached.is_set():
            ctx.print("half of the hits")
            await gates[0].wait()
        await gates[1].wait()

    async def output(harness):
        return [each["output"] for each in (await (await harness.root()).view())["tools"]]

    async with make_harness(store, tools=[search]) as harness:
        harness.subscribe(lambda event: isinstance(event, Streamed) and shown.append(event))
        await (await harness.root()).submit("search")
        await until(harness, lambda: shown)
        store.kill()
    async with make_harness(store, tools=[search], resume=False) as harness:
        assert await output(harness) == ["half of the hits"]
        harness.resume()
        await gates[1].reached.wait()
        assert await output(harness) == [""]


@pytest.mark.parametrize(
    "call",
    [
        Call("read", {"path": "notes"}),
        Call("write", {"path": "notes", "content": "new"}),
        Call("edit", {"path": "notes", "old_text": "old", "new_text": "new"}),
        Call("bash", {"command": "echo new > notes"}),
    ],
    ids=lambda call: call.name,
)
async def test_no_coding_tool_runs_again(call, tmp_path):
    gate, store, model = Gate(), FaultyStorage(), Model(in_turn(call, "ok"))
    (tmp_path / "notes").write_text("old")

    async def hold(ctx, call, proceed):
        await gate.wait()
        return await proceed(call)

    extensions = [Coding(), Extension("hold", wrap_tool={"*": hold})]
    harness = model.harness(store, extensions=extensions, agent=Agent("test/model", directory=tmp_path))
    cut_off = await crash_at(gate, harness, store)
    gate.open()
    await answer_to(cut_off, harness)
    assert (model.requests[-1].messages[-1].error, (tmp_path / "notes").read_text()) == ("interrupted", "old")


async def test_a_hook_that_keeps_its_decision_in_a_memo_asks_once_across_a_crash():
    gate, store, questions, entered = Gate(), FaultyStorage(), [], []

    @tool
    async def refund(euros: int = 500) -> int:
        return euros

    async def ask_a_person(ctx, call):
        entered.append(call.name)
        if await ctx.memo("euros") is None:
            questions.append(call.name)
            await ctx.memo("euros", 50)
        await gate.wait()
        return {"euros": await ctx.memo("euros", 999)}

    harness = make_harness(store, tools=[refund], extensions=[Extension("limits", before_tool=ask_a_person)])
    cut_off = await crash_at(gate, harness, store, "refund")
    gate.open()
    assert (await answer_to(cut_off, harness)).text == "got: 50"
    assert (len(entered), len(questions)) == (2, 1)


async def test_a_memo_of_a_hook_around_the_model_lasts_for_the_run():
    numbers, kept = iter(range(9)), []

    @tool
    async def ping() -> str:
        return "pong"

    async def remember(ctx, request):
        kept.append(await ctx.memo("number", next(numbers)))

    async with make_harness(tools=[ping], extensions=[Extension("memory", before_request=remember)]) as harness:
        for _ in range(2):
            await (await harness.root()).ask("ping")
    assert kept == [0, 0, 2, 2]


async def test_reopening_keeps_each_tasks_checkpoint_wait_outcome_and_abort():
    gates, store, log = {name: Gate() for name in ("patient", "hasty", "doomed", "undo")}, FaultyStorage(), []
    parent, child = Task("parent"), Task("child")

    @parent.phase
    async def start(ctx):
        started = await ctx.start(child, ctx.input)
        return Done("early") if ctx.input == "hasty" else Wait([started], then=collect)

    @parent.phase
    async def collect(ctx):
        return Done(ctx.wake.value[0].result)

    @child.phase
    async def prepare(ctx):
        log.append("prepare")
        return Goto(work, "prepared")

    @child.phase
    async def work(ctx):
        await gates[ctx.input].wait()
        return Done(ctx.state)

    @child.on_abort
    async def undo(ctx):
        await gates["undo"].wait()
        log.append(f"undo {ctx.input}")

    async with make_harness(store, tasks=[parent, child], resume=False) as harness:
        chat = await harness.root()
        patient, hasty = await chat.start(parent, "patient"), await chat.start(parent, "hasty")
        doomed = await chat.start(child, "doomed")
        await in_status(harness, patient, "waiting")
        await in_status(harness, hasty, "completing")
        for name in ("patient", "hasty", "doomed"):
            await gates[name].reached.wait()
        await doomed.abort()
        await gates["undo"].reached.wait()
        store.kill()
    log.clear()
    async with harness:
        found = {(each.task.kind, each.task.input): each.task for each in await harness.inspect()}
        assert {key: (each.status, each.state, each.aborting) for key, each in found.items()} == {
            ("parent", "patient"): ("waiting", None, False),
            ("child", "patient"): ("pending", "prepared", False),
            ("parent", "hasty"): ("completing", None, False),
            ("child", "hasty"): ("pending", "prepared", False),
            ("child", "doomed"): ("pending", "prepared", True),
        }
        for gate in gates.values():
            gate.open()
        harness.resume()
        await at_rest(harness)
        ended = [await each.info() for each in (patient, hasty, doomed)]
    assert [(each.outcome, each.result) for each in ended] == [
        ("completed", "prepared"),
        ("completed", "early"),
        ("aborted", None),
    ]
    assert log == ["undo doomed"]
