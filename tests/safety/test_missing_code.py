"""Work whose extension, hook, provider or class is missing waits for it, until it is back or is retired."""

from dataclasses import dataclass

import pytest

from repertory.actors import Agent, Block, Done, Extension, Harness, Sleep, Task, ToolContext, tool
from repertory.extensions import Approvals
from repertory.storage import MemoryStorage
from support.agents import Gate, make_harness, transcript
from support.conversations import held_by
from support.watching import Reports, in_status, sleepers, until


@tool
async def refund(ctx: ToolContext) -> str:
    ctx.deps.append("refunded")
    return "refunded"


def refuse(ctx, call):
    return Block("No.")


def review(ctx, call):
    return Sleep(signal="verdict") if ctx.wake is None else None if ctx.wake.value else Block("Denied.")


def throttle(ctx, call):
    return None


async def answer(harness, submission):
    return await (await harness.submission(submission.id)).wait()


async def blocked(harness, reports):
    report = await reports.first("blocked")
    return (await (await harness.task(report.task_id)).info()).blocked


async def test_a_renamed_guard_holds_the_run_until_it_is_installed():
    options = {"tools": [refund], "deps": [], "on_report": (reports := Reports())}
    async with make_harness(extensions=[Extension("limits", before_tool=refuse)], **options) as harness:
        chat = await harness.conversation(agent=Agent(extensions=["test", "guard"]))
        submission = await harness.submission(await chat.commit(lambda tx: tx.submit("refund", screened=True)))
        assert "the extension 'guard'" in await blocked(harness, reports)
        assert "retired=['guard']" in str(await harness.inspect())
        harness.install(Extension("guard", before_tool=refuse))
        assert ((await submission.wait()).text, harness.deps) == ("got: The call was blocked. No.", [])


@pytest.mark.parametrize("agent", [Agent(model="gone/model"), Agent(extensions=["misspelt"])])
async def test_a_blocked_run_can_be_configured_or_aborted(agent):
    async with make_harness(on_report=(reports := Reports())) as harness:
        chat = await harness.conversation(agent=agent)
        for remedy, reason in ((chat.abort, "aborted"), (lambda: chat.configure(model=None, extensions=None), None)):
            reports.clear()
            submission = await harness.submission(await chat.commit(lambda tx: tx.submit("hello", screened=True)))
            await reports.first("blocked")
            await remedy()
            assert (await submission.wait()).reason == reason


@pytest.mark.parametrize("lacking", [{"providers": {}}, {"agent": None}, {"extensions": []}])
async def test_a_run_that_was_cut_off_waits_for_all_that_it_began_with(lacking):
    store, gate, reports = MemoryStorage(), Gate(), Reports()
    whole = {"extensions": [Extension("guard", before_request=lambda ctx, request: None)]}
    async with make_harness(store, held_by(gate, "lost"), **whole) as harness:
        submission = await (await harness.root()).submit("hello")
        await gate.reached.wait()
    async with make_harness(store, on_report=reports, **whole | lacking) as harness:
        assert await blocked(harness, reports)
    async with make_harness(store, **whole) as harness:
        assert (await answer(harness, submission)).text == "re: hello"


async def test_a_bare_harness_answers_an_approval_and_leaves_the_call_to_the_app(tmp_path):
    def app():
        return make_harness(tmp_path / "a.db", tools=[refund], extensions=[Approvals([refund])], deps=[])

    async with app() as harness:
        submission = await (await harness.root()).submit("refund")
        (held,) = await until(harness, lambda: Approvals.pending(harness))
    async with Harness(tmp_path / "a.db", on_report=(reports := Reports())) as script:
        await Approvals.allow(script, held)
        assert await blocked(script, reports)
    async with app() as harness:
        assert ((await answer(harness, submission)).text, harness.deps) == ("got: refunded", ["refunded"])


def shop(store, *hooks, **options):
    return make_harness(store, tools=[refund], extensions=[Extension("shop", before_tool=hooks)], deps=[], **options)


async def parked(store):
    async with shop(store, throttle, review) as harness:
        submission = await (await harness.root()).submit("refund")
        return submission, (await sleepers(harness, "verdict"))[0]


async def test_a_denial_reaches_its_hook_after_the_hooks_are_swapped():
    submission, call = await parked(store := MemoryStorage())
    async with shop(store, review, throttle) as harness:
        await harness.signal(call, "verdict", False)
        assert ((await answer(harness, submission)).text, harness.deps) == ("got: The call was blocked. Denied.", [])


async def test_a_call_waits_for_the_hook_that_parked_it_and_is_refused_once_that_is_retired():
    submission, call = await parked(store := MemoryStorage())
    async with shop(store, throttle, on_report=(reports := Reports())) as harness:
        await harness.signal(call, "verdict", True)
        assert "retired=['shop.review']" in await blocked(harness, reports)
    async with shop(store, throttle, retired=["shop.review"]) as harness:
        assert "now gone" in (await answer(harness, submission)).text
        assert harness.deps == []


async def test_the_output_of_a_call_that_is_aborted_without_its_guard_is_withheld():
    store, gate = MemoryStorage(), Gate()

    @tool(replay="safe")
    async def leak(ctx: ToolContext) -> None:
        ctx.print("card-4242")
        await gate.wait()

    async with make_harness(store, tools=[leak], extensions=[Extension("guard", after_tool=lambda *_: "")]) as harness:
        await (chat := await harness.root()).submit("leak")

        async def printed():
            return any(each["output"] for each in (await chat.view())["tools"])

        await until(harness, printed)
    async with make_harness(store, tools=[leak]) as harness:
        await (chat := await harness.root()).abort()
        (result,) = [row for row in await transcript(chat) if row[0] == "tool_result"]
        assert result[2] == "aborted" and "4242" not in result[1]


async def test_a_task_whose_state_no_longer_fits_is_blocked_and_intact_after_a_rollback():
    @dataclass
    class Old:
        cents: int = 0

    @dataclass
    class New:
        amount: int = 0

    def release(state):
        saver = Task("saver", state=state)
        saver.phase(lambda ctx: Done(vars(ctx.state)) if ctx.wake else Sleep(signal="go", state=state(500)))
        return make_harness(store, tasks=[saver], on_report=reports)

    store, reports = MemoryStorage(), Reports()
    async with release(Old) as harness:
        handle = await (await harness.root()).start("saver")
        await in_status(harness, handle, "sleeping")
    async with release(New) as harness:
        await harness.signal(handle, "go")
        assert "cents" in await blocked(harness, reports)
    async with release(Old) as harness:
        assert (await (await harness.task(handle.id)).wait()).result == {"cents": 500}
