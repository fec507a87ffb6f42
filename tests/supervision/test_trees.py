"""Children, wait policies, aborts, and what a reopening finds."""

import asyncio

import pytest

from repertory.actors import Done, Fail, Sleep, Superseded, Task, ToolContext, Wait, task, tool
from repertory.extensions.testing import FaultyStorage
from repertory.storage import storage_for
from support.agents import Gate, make_harness, transcript
from support.watching import in_status, sleepers

node = Task("node")
"""Its input is a dict: a `name`, and any of `children`, `policy`, `background` and `then`. A leaf awaits a signal."""


@node.phase
async def begin(ctx):
    given = ctx.input
    if "children" not in given:
        return Sleep(signal="go", details=given["name"], then=end)
    started = [await ctx.start(node, each, background="background" in each) for each in given["children"]]
    if "then" in given:
        return Done("early") if given["then"] == "done" else Fail("early")
    awaited = [handle for handle, each in zip(started, given["children"], strict=True) if "background" not in each]
    return Wait(awaited, given.get("policy", "all_settled"), then=end)


@node.phase
async def end(ctx):
    if ctx.wake.reason == "tasks":
        return Done([each.outcome for each in ctx.wake.value])
    return Done() if ctx.wake.value else Fail("told to")


@node.on_abort
async def clean_up(ctx):
    if gate := ctx.deps.gates.get(ctx.input["name"]):
        await gate.wait()
    ctx.deps.cleaned.append(ctx.input["name"])


class World:
    def __init__(self, *gated):
        self.gates = {name: Gate() for name in gated}
        self.cleaned = []


def tree(name, *children, **options):
    below = [{"name": each} if isinstance(each, str) else each for each in children]
    return {"name": name, "children": below, **options}


def forest(store="memory:", *gated, **options):
    return make_harness(store, tasks=[node], deps=World(*gated), **options)


async def plant(harness, shape, leaves):
    root = await (await harness.root()).start(node, shape)
    parked = await sleepers(harness, "go", leaves)
    return root, {each.sleep["details"]: await harness.task(each.id) for each in parked}


@pytest.mark.parametrize(
    ("policy", "endings", "outcomes"),
    [
        ("all_settled", {"b": False, "c": True, "a": True}, ["completed", "failed", "completed"]),
        ("fail_fast", {"c": True, "b": False}, ["aborted", "failed", "completed"]),
        ("fail_fast", {"c": True, "b": True, "a": True}, ["completed"] * 3),
        ("any", {"a": False, "c": True}, ["failed", "aborted", "completed"]),
        ("any", {"a": False, "b": False, "c": False}, ["failed"] * 3),
    ],
)
async def test_a_wait_follows_its_policy_with_a_restart_before_each_ending(tmp_path, policy, endings, outcomes):
    async with forest(tmp_path / "a.db") as harness:
        root, leaves = await plant(harness, tree("root", "a", "b", "c", policy=policy), 3)
        await in_status(harness, root, "waiting")
    for name, succeeds in endings.items():
        async with harness:
            assert (await root.info()).status == "waiting"
            await leaves[name].signal("go", succeeds)
            await leaves[name].wait()
    async with harness:
        assert (await root.wait()).result == outcomes
    assert set(harness.deps.cleaned) == {name for name in "abc" if name not in endings}


@pytest.mark.parametrize(("policy", "step"), [("fail_fast", Fail("no")), ("any", Done())])
async def test_a_child_that_ended_before_the_wait_counts(policy, step):
    quick = task(lambda ctx: step, name="quick")

    @task
    async def parent(ctx):
        if ctx.wake:
            return ctx.wake.value[0].outcome
        slow, first = await ctx.start(node, {"name": "slow"}), await ctx.start(quick)
        await first.wait()
        return Wait([slow, first], policy)

    async with make_harness(tasks=[node, quick, parent], deps=World()) as harness:
        assert (await (await (await harness.root()).start(parent)).wait()).result == "aborted"


@pytest.mark.parametrize("ending", ["signal", "abort"])
async def test_a_task_that_is_done_stays_completing_until_its_children_end(tmp_path, ending):
    async with forest(tmp_path / "a.db") as harness:
        root, leaves = await plant(harness, tree("root", tree("middle", "a", then="done"), then="done"), 1)
        await in_status(harness, root, "completing")
    async with harness:
        assert (await harness.inspect())[0].activity == "completed, once the 1 that it owns have ended"
        await (leaves["a"].signal("go", True) if ending == "signal" else root.abort())
        ended = await root.wait()
        assert (ended.outcome, ended.result) == ("completed", "early")
        assert (await leaves["a"].info()).outcome == ("completed" if ending == "signal" else "aborted")
        assert "root" not in harness.deps.cleaned


async def test_a_task_that_fails_aborts_its_children_and_ends_after_them():
    async with forest("memory:", "a") as harness:
        root = await (await harness.root()).start(node, tree("root", "a", then="fail"))
        await harness.deps.gates["a"].reached.wait()
        assert (await root.info()).status == "completing"
        harness.deps.gates["a"].open()
        assert (await root.wait()).outcome == "failed"
        assert harness.deps.cleaned == ["a"]


async def test_abort_handlers_run_leaves_first_across_a_restart(tmp_path):
    async with forest(tmp_path / "a.db", "a") as harness:
        root, leaves = await plant(harness, tree("root", tree("left", "a"), "b"), 2)
        await root.abort()
        await harness.deps.gates["a"].reached.wait()
        await leaves["b"].wait()
        assert [(each.depth, each.activity) for each in await harness.inspect()] == [
            (0, "aborting, after the 1 that it owns"),
            (1, "aborting, after the 1 that it owns"),
            (2, "running its abort handler"),
        ]
    harness.deps.gates["a"].open()
    async with harness:
        await root.abort()
        assert (await root.wait()).outcome == "aborted"
    assert harness.deps.cleaned == ["b", "a", "left", "root"]


async def test_a_background_task_is_a_boundary_for_aborts_and_for_idleness():
    async with forest() as harness:
        _, leaves = await plant(harness, tree("root", "a", tree("apart", "b", background=True)), 2)
        chat = await harness.root()
        await chat.abort()
        await chat.idle()
        assert harness.deps.cleaned == ["a", "root"]
        apart = await harness.task((await leaves["b"].info()).owner_id)
        await apart.abort()
        await apart.wait()
        assert harness.deps.cleaned[2:] == ["b", "apart"]


async def test_an_abort_handler_can_start_and_await_work_and_its_fault_does_not_stop_the_parents():
    undo, saga = task(lambda ctx: "undone", name="undo"), Task("saga")

    @saga.phase
    async def step(ctx):
        return Wait([await ctx.start(saga, ctx.input - 1)]) if ctx.input else Sleep(signal="go")

    @saga.on_abort
    async def compensate(ctx):
        result = (await (await ctx.start(undo)).wait()).result
        await ctx.commit(lambda tx: tx.append(f"{result} {1 // ctx.input}"), key="note")

    async with make_harness(tasks=[undo, saga]) as harness:
        chat = await harness.root()
        root = await chat.start(saga, 1)
        (leaf,) = await sleepers(harness, "go")
        await chat.abort()
        assert [(await each.info()).outcome for each in (root, await harness.task(leaf.id))] == ["aborted", "faulted"]
        assert await transcript(chat) == [("note", "undone 1")]


async def test_after_a_kill_just_behind_the_abort_mark_no_descendant_starts_anything(tmp_path):
    gate, started, storage = Gate(), [], FaultyStorage(storage_for(tmp_path / "a.db"))

    @tool(replay="safe")
    async def descend(ctx: ToolContext) -> str:
        """Go down."""
        started.append(depth := (await ctx.chat.info()).depth)
        if depth == 2:
            await gate.wait()
        return (await (await ctx.conversation()).ask("descend", request_id="r")).text

    async with make_harness(storage, tools=[descend]) as harness:
        chat = await harness.root()
        submission = await chat.submit("descend")
        await gate.reached.wait()
        harness.subscribe(started.append)
        storage.fail("ack_lost")
        await asyncio.gather(chat.abort(), harness.wait_closed(), return_exceptions=True)
    assert started == [0, 1, 2]
    async with make_harness(tmp_path / "a.db", started.append, tools=[descend]) as harness:
        assert (await (await harness.submission(submission.id)).wait()).reason == "aborted"
        assert await harness.inspect() == []
    assert started == [0, 1, 2]


async def test_code_that_swallows_its_abort_can_start_nothing():
    gate, refused = Gate(), []

    @task
    async def stubborn(ctx):
        child = await ctx.conversation()
        try:
            await gate.wait()
        except asyncio.CancelledError:
            attempts = ctx.start(stubborn), ctx.memo("k", 1), child.submit("hi"), ctx.commit(lambda tx: tx.append("x"))
            refused.extend(await asyncio.gather(*attempts, return_exceptions=True))
        return "finished"

    async with make_harness(tasks=[stubborn]) as harness:
        handle = await (await harness.root()).start(stubborn)
        await gate.reached.wait()
        await handle.abort()
        assert (await handle.wait()).outcome == "aborted"
        assert [type(each) for each in refused] == [Superseded] * 4


async def test_inspect_draws_the_tree_of_one_conversation_or_of_all():
    async with forest() as harness:
        root, leaves = await plant(harness, tree("root", "a", policy="any"), 1)
        await in_status(harness, root, "waiting")
        other = await harness.conversation("other")
        assert str(await harness.inspect(other)) == "No live tasks."
        assert await harness.inspect(root.conversation_id) == await harness.inspect()
        assert str(await harness.inspect()).splitlines() == [
            f"node ({root.id}): waiting for 1 of its tasks (any)",
            f"  node ({leaves['a'].id}): sleeping until signal go",
        ]
