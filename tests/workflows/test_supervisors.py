"""Supervisors over tasks."""

import asyncio
from contextlib import asynccontextmanager, suppress

import pytest

from repertory.actors import Agent, DefinitionError, Extension, Fail, Faulted, InvalidInput, RetryPolicy, task
from repertory.extensions import Child, RestartPolicy, Supervisor
from repertory.extensions.testing import FakeClock, crash_everywhere
from repertory.storage import storage_for
from support.agents import Gate, make_harness
from support.conversations import rows_of
from support.programs import run_program
from support.workflows import started

AT_ONCE = RestartPolicy(delay=0)


@task
async def worker(ctx, name: str):
    await ctx.step(ctx.deps.append, f"start {name}")
    match await ctx.receive("order"):
        case "raise":
            raise ConnectionError
        case "fail":
            return Fail("out of stock")
    return name.upper()


@worker.on_abort
async def stop_worker(ctx):
    await ctx.step(ctx.deps.append, f"stopping {ctx.input}")
    await ctx.commit(lambda tx: tx.append())  # A handler that began too soon would now overtake this one.
    await ctx.step(ctx.deps.append, f"stopped {ctx.input}")


def workers(names, **options):
    return [Child(worker, name, name=name, **options) for name in names]


def stops(names):
    return [f"{event} {name}" for name in names for event in ("stopping", "stopped")]


async def stored_rows(path):
    await (storage := storage_for(str(path))).open()
    rows = await rows_of(storage)
    await storage.close()
    return rows


class Running:
    def __init__(self, harness, handle, clock, reports):
        self.harness, self.handle, self.clock, self.reports = harness, handle, clock, reports

    async def events(self, after=0):
        """What the workers did since the last call."""
        self.clock.advance(after)
        await self.harness.run_until_idle()
        events, self.harness.deps[:] = list(self.harness.deps), []
        return events

    async def child(self, *path):
        handle = self.handle
        for name in path:
            (found,) = [each for each in await Supervisor.children(handle) if each.name == name]
            handle = await self.harness.task(found.task_id)
        return handle

    async def order(self, path, what):
        await (await self.child(*path.split("/"))).signal("order", what)
        return await self.events()

    async def statuses(self):
        return {each.name: (each.status, each.restarts) for each in await Supervisor.children(self.handle)}


@asynccontextmanager
async def running(supervisor, store="memory:", clock=None, input=None):
    clock, reports = clock or FakeClock(), []
    tasks = [supervisor, worker]
    async with make_harness(store, tasks=tasks, clock=clock, deps=[], on_report=reports.append) as harness:
        run = Running(harness, await started(harness, supervisor, input, key="top"), clock, reports)
        run.first = await run.events()
        yield run


@pytest.mark.parametrize(
    ("strategy", "stopped", "restarted"),
    [("one_for_one", "", "b"), ("rest_for_one", "dc", "bcd"), ("one_for_all", "dca", "abcd")],
)
async def test_a_strategy_stops_siblings_in_reverse_and_starts_them_after_the_backoff(strategy, stopped, restarted):
    async with running(Supervisor("top", workers("abcd"), strategy=strategy)) as run:
        assert run.first == [f"start {name}" for name in "abcd"]
        assert await run.order("b", "raise") == stops(stopped)
        assert [name for name, each in (await run.statuses()).items() if each[0] == "restarting"] == list(restarted)
        assert await run.events(after=1) == [f"start {name}" for name in restarted]
        assert await run.statuses() == {name: ("running", int(name in restarted)) for name in "abcd"}
        assert [each.kind for each in run.reports] == ["faulted", "restarted"]
        assert "'b' in 1 s. It failed with ConnectionError" in run.reports[1].message


@pytest.mark.parametrize(
    ("restart", "restarted_after"),
    [("permanent", ["finish", "raise", "fail", "abort"]), ("transient", ["raise", "fail"]), ("temporary", [])],
)
async def test_which_ends_lead_to_a_restart(restart, restarted_after):
    ends = ["finish", "raise", "fail", "abort"]
    async with running(Supervisor("top", workers(ends, restart=restart), policy=AT_ONCE)) as run:
        for each in ends[:3]:
            await run.order(each, each)
        await (await run.child("abort")).abort()
        await run.events()
        assert [name for name, each in (await run.statuses()).items() if each[0] == "running"] == restarted_after


async def test_it_completes_with_its_childrens_results_and_repeats_no_finished_or_temporary_one():
    children = [*workers("ab"), *workers("t", restart="temporary")]
    async with running(Supervisor("top", children, strategy="one_for_all", policy=AT_ONCE)) as run:
        await run.order("a", "finish")
        assert await run.order("b", "fail") == [*stops("t"), "start b"]
        await run.order("b", "finish")
        assert (await run.handle.wait()).result == {"a": "A", "b": "B"}


async def test_each_childs_backoff_doubles_holds_up_no_other_and_is_forgotten_with_the_window():
    policy = RestartPolicy(restarts=9, within=100, delay=4, max_delay=10)
    async with running(Supervisor("top", workers("ab"), policy=policy)) as run:
        for wait in (4, 8):
            await run.order("a", "raise")
            assert (await run.events(after=wait - 0.5), await run.events(after=0.5)) == ([], ["start a"])
        await run.order("a", "raise")
        await run.order("b", "raise")
        assert [await run.events(after=each) for each in (4, 5, 1)] == [["start b"], [], ["start a"]]
        await run.events(after=100)
        await run.order("a", "raise")
        assert await run.events(after=4) == ["start a"]


async def test_counts_outlast_the_process_and_past_the_limit_it_faults_until_it_is_retried(store):
    top, clock = Supervisor("top", workers("abc"), policy=RestartPolicy(restarts=2, delay=0)), FakeClock()
    for name in "ab":
        async with running(top, store, clock) as run:
            assert await run.order(name, "raise") == [f"start {name}"]
    async with running(top, store, clock) as run:
        assert await run.order("b", "fail") == stops("ca")
        error = "It reached its limit of 2 restarts in 3600 s, and its child 'b' failed with out of stock"
        assert (await run.handle.wait()).error == error
        assert (run.reports[-1].kind, run.reports[-1].task_id) == ("faulted", run.handle.id)
        with pytest.raises(Faulted, match="out of stock"):
            await started(run.harness, top, key="top")
        await run.handle.retry()
        assert await run.events() == ["start a", "start b", "start c"]
        assert await run.order("b", "fail") == ["start b"]


def nested():
    inner = Supervisor("inner", workers("xy"), policy=RestartPolicy(restarts=1, delay=0))
    return Supervisor("top", [*workers("a"), inner, *workers("z")], strategy="rest_for_one", policy=AT_ONCE)


async def test_a_nested_supervisor_escalates_and_begins_again_with_fresh_counts():
    async with running(nested()) as run:
        for _ in range(2):
            assert await run.order("inner/x", "raise") == ["start x"]
            events = await run.order("inner/x", "raise")
            assert (events[:4], sorted(events[4:])) == (stops("yz"), ["start x", "start y", "start z"])


async def test_an_abort_from_above_stops_the_tree_in_reverse_order_leaves_first():
    async with running(nested()) as run:
        await (await run.harness.root()).abort()
        assert await run.events() == stops("zyxa")
        assert (await run.handle.info()).outcome == "aborted"
        assert await run.harness.inspect() == []


async def test_an_abort_ends_the_children_of_a_supervisor_whose_code_is_gone(tmp_path):
    async with running(nested(), tmp_path / "a.db"):
        pass
    async with make_harness(tmp_path / "a.db", tasks=[worker], deps=[]) as harness:
        await (await harness.root()).abort()
        assert sorted(harness.deps) == sorted(stops("axyz"))


async def test_a_child_that_will_not_stop_does_not_keep_the_others_running(monkeypatch):
    monkeypatch.setattr("repertory.extensions.supervisors.supervisor._PATIENCE_SECONDS", 0.01)
    gate = Gate()

    @task
    async def stubborn(ctx):
        await ctx.receive("never")

    @stubborn.on_abort
    async def linger(ctx):
        await gate.wait()

    async with running(Supervisor("top", [*workers("a"), stubborn])) as run:
        await run.handle.abort()
        await gate.reached.wait()
        assert (await (await run.child("a")).wait()).outcome == "aborted"
        assert (await run.handle.info()).status != "terminal"
        gate.open()
        assert (await run.handle.wait()).outcome == "aborted"


async def test_a_deploy_adds_and_removes_children_and_leaves_the_rest_alone(tmp_path):
    async with running(Supervisor("top", workers("abc")), tmp_path / "a.db"):
        pass
    async with running(Supervisor("top", workers("bd")), tmp_path / "a.db") as run:
        assert run.first == [*stops("ca"), "start d"]
        assert await run.statuses() == {"b": ("running", 0), "d": ("running", 0)}
    before = await stored_rows(tmp_path / "a.db")
    async with running(Supervisor("top", workers("bd")), tmp_path / "a.db"):
        pass
    assert await stored_rows(tmp_path / "a.db") == before


async def test_children_can_come_from_the_input_and_a_broken_function_loses_none(tmp_path):
    pool = Supervisor("top", lambda names: [Child(worker, each) for each in names], uses=[worker])
    async with running(pool, tmp_path / "a.db", input=["a", "b"]) as run:
        assert list(await run.statuses()) == ["worker a", "worker b"]
    async with make_harness(
        tmp_path / "a.db", tasks=[Supervisor("top", lambda names: 1 / 0), worker], deps=[]
    ) as harness:
        assert "ZeroDivisionError" in (await (await harness.task(run.handle.id)).wait()).error
    async with make_harness(tmp_path / "a.db", tasks=[pool], deps=[]) as harness:
        await (await harness.task(run.handle.id)).retry()
        await harness.run_until_idle()
        assert harness.deps == ["start a", "start b"]


async def test_a_child_whose_input_does_not_fit_is_named():
    async with running(Supervisor("top", [worker]), input=7) as run:
        assert "'worker' cannot be started. The input of task worker does not fit" in (await run.handle.wait()).error


async def test_a_child_cannot_be_retried_behind_its_supervisors_back():
    async with running(Supervisor("top", workers("a"), policy=AT_ONCE)) as run:
        first = await run.child("a")
        await run.order("a", "raise")
        assert "ConnectionError" in await first.traceback()
        with pytest.raises(InvalidInput, match="belongs to the supervisor top"):
            await first.retry()


async def test_with_pruning_the_store_does_not_grow_however_often_it_restarts(tmp_path):
    @task
    async def often(ctx):
        ctx.deps.append(ctx.task_id)
        return Fail("down") if len(ctx.deps) < 200 else await ctx.receive("never")

    top = Supervisor("top", [often], policy=RestartPolicy(restarts=1, within=0, delay=0))
    async with running(top, tmp_path / "a.db") as run:
        assert await run.statuses() == {"often": ("running", 199)}
        run.clock.advance(1)
        await run.harness.prune(tasks=0)
    assert len(await stored_rows(tmp_path / "a.db")) < 100


@task
async def steady(ctx, name: str):
    await ctx.receive("never")


@steady.on_abort
async def note_stop(ctx):
    await ctx.chat.write(ctx.input)


@task
async def flaky(ctx):
    await ctx.chat.write("!")
    return Fail("down")


def test_no_crash_loses_or_adds_a_restart_or_an_escalation():
    inner = Supervisor("inner", [flaky], policy=RestartPolicy(restarts=0))
    top = Supervisor("top", [Child(steady, "a"), inner], strategy="one_for_all", policy=RestartPolicy(restarts=1))

    async def app(harness):
        chat = await harness.root()
        with suppress(Faulted):
            await (await chat.start(top, key="top")).wait()
        return "".join([each.text async for each in chat.entries()])

    async def scenario(trial):
        assert await trial.run(app, extensions=[Extension("test", tasks=[top])]) == "!a!a"

    assert crash_everywhere(scenario).crashes > 50


def test_no_crash_changes_the_order_of_stopping():
    top = Supervisor("top", [Child(steady, "p"), Supervisor("inner", [Child(steady, "q")]), Child(steady, "r")])

    async def app(harness):
        handle = await (chat := await harness.root()).start(top, key="top")
        await asyncio.sleep(1)  # The test kit moves time on only when all work has parked.
        await handle.abort()
        await handle.wait()
        return "".join([each.text async for each in chat.entries()])

    async def scenario(trial):
        assert await trial.run(app, extensions=[Extension("test", tasks=[top])]) == "rqp"

    assert crash_everywhere(scenario).crashes > 50


KILLED_AT_EACH_RESTART = """
import asyncio, os, pathlib
from repertory.actors import Extension, Fail, Harness, task
from repertory.extensions import RestartPolicy, Supervisor

@task
async def doomed(ctx):
    if not (mark := pathlib.Path(f"{ctx.task_id}.began")).exists():
        mark.touch()
        os.kill(os.getpid(), 9)
    return Fail("down")

async def main():
    top = Supervisor("top", [doomed], policy=RestartPolicy(restarts=2, delay=0))
    async with Harness("a.db", extensions=[Extension("test", tasks=[top])]) as harness:
        print((await (await (await harness.root()).start(top, key="top")).wait()).error)

asyncio.run(main())
"""


def test_counts_survive_real_kills(tmp_path):
    (program := tmp_path / "program.py").write_text(KILLED_AT_EACH_RESTART)
    assert [run_program(program) for _ in range(4)] == [-9, -9, -9, 0]
    assert "reached its limit of 2 restarts" in (tmp_path / "program.out").read_text()


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: Supervisor("top", []), "no children"),
        (lambda: Supervisor("top", worker), "list of children"),
        (lambda: Supervisor("top", workers(map(str, range(501)))), "limit is 500"),
        (lambda: Supervisor("top", [print]), "@task"),
        (lambda: Supervisor("top", [worker, worker]), "name="),
        (lambda: Supervisor("top", [worker], strategy="all"), "one_for_all"),
        (lambda: Supervisor("top", [worker], policy=RetryPolicy()), "RestartPolicy"),
        (lambda: Child(worker, restart="always"), "permanent"),
        (lambda: Child(Agent(), " "), "job"),
        (lambda: RestartPolicy(restarts=-1), "whole number"),
        (lambda: RestartPolicy(within="1h"), "seconds"),
    ],
)
def test_a_bad_definition_is_refused(define, message):
    with pytest.raises(DefinitionError, match=message):
        define()
