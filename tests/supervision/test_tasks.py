"""Definitions of tasks: types, phases, faults, versions."""

from dataclasses import dataclass, replace
from datetime import UTC, date, datetime

import pytest
from pydantic import BaseModel

from repertory.actors import (
    DefinitionError,
    Done,
    Extension,
    Fail,
    Goto,
    InvalidInput,
    Sleep,
    Task,
    Wait,
    task,
)
from support.agents import Gate, make_harness, transcript
from support.watching import Reports, in_status


class Order(BaseModel):
    item: str
    due: datetime


@dataclass
class Progress:
    packed: int


def one_phase(function, name="job", **options):
    defined = Task(name, **options)
    defined.phase(function)
    return defined


async def test_input_checkpoint_and_result_keep_their_types_over_a_restart(tmp_path):
    shipping, gate, ran = Task("shipping", input=Order, state=Progress, result=Order), Gate(), []

    @shipping.phase
    def pack(ctx):
        ran.append("pack")
        return Goto(ship, Progress(3), commit=lambda tx: tx.append("packed"))

    @shipping.phase
    async def ship(ctx):
        ran.append((ctx.input, ctx.state, ctx.idempotency_key))
        await gate.wait()
        return Done(ctx.input)

    order = Order(item="tea", due=datetime(2030, 1, 1, tzinfo=UTC))
    async with make_harness(tmp_path / "a.db", tasks=[shipping]) as harness:
        chat = await harness.root()
        with pytest.raises(InvalidInput, match=r"input of task shipping.*due"):
            await chat.start(shipping, {"item": "tea"})
        handle = await chat.start(shipping, order)
        await gate.reached.wait()
    gate.open()
    async with harness:
        assert (await handle.wait()).parse(Order) == order
        assert await transcript(chat) == [("note", "packed")]
    assert ran == ["pack", *[(order, Progress(3), ran[1][2])] * 2]


def raises(ctx):
    raise KeyError("lost")


def exits(ctx):
    raise SystemExit(1)


@pytest.mark.parametrize(
    ("phase", "error"),
    [
        (raises, "KeyError (reference t0_"),
        (exits, "SystemExit"),
        (lambda ctx: None, "made no progress: it returned None"),
        (lambda ctx: Goto("<lambda>"), "made no progress"),
        (lambda ctx: Wait([]), "made no progress"),
        (lambda ctx: Sleep(deadline=1e9), "made no progress"),
        (lambda ctx: Goto("elsewhere"), "has no phase 'elsewhere'"),
        (lambda ctx: Done("seven"), "result of task job does not fit"),
        (lambda ctx: Goto("<lambda>", object()), "is not JSON data"),
        (lambda ctx: Wait([ctx.task_id]), "own foreground children"),
        (lambda ctx: Wait(ctx.task_id), "Wait([child])"),
        (lambda ctx: Done(1, commit=lambda tx: (tx.append("half"), 1 / 0)), "ZeroDivisionError"),
    ],
)
async def test_a_phase_that_raises_or_makes_no_progress_is_faulted_and_reported(phase, error, caplog):
    job, reports = one_phase(phase, result=int), Reports()
    async with make_harness(tasks=[job], on_report=reports) as harness:
        chat = await harness.root()
        ended = await (await chat.start(job)).wait()
        assert ended.outcome == "faulted"
        assert error in ended.error
        assert await transcript(chat) == []
    assert [(each.kind, each.task_id) for each in reports] == [("faulted", ended.id)]
    assert [each.levelname for each in caplog.records if ended.id in each.message] == ["ERROR"]


async def test_a_failure_is_an_outcome_and_no_fault():
    job, reports = one_phase(lambda ctx: Fail("No stock.", commit=lambda tx: tx.append("sorry"))), Reports()
    async with make_harness(tasks=[job], on_report=reports) as harness:
        chat = await harness.root()
        ended = await (await chat.start(job)).wait()
        assert (ended.outcome, ended.error, [each.kind for each in reports]) == ("failed", "No stock.", ["failed"])
        assert await transcript(chat) == [("note", "sorry")]


async def test_a_phase_may_repeat_on_a_past_deadline_while_its_state_moves():
    job = one_phase(lambda ctx: Done(3) if ctx.state == 3 else Sleep(deadline=1e9, state=(ctx.state or 0) + 1))
    async with make_harness(tasks=[job]) as harness:
        assert (await (await (await harness.root()).start(job)).wait()).result == 3


async def parked_at_version_one(store):
    def count(ctx):
        return Sleep(signal="go", state=7)

    async with make_harness(store, tasks=[one_phase(count)]) as harness:
        handle = await (await harness.root()).start("job", "in")
        await in_status(harness, handle, "sleeping")
    return handle.id


def total(ctx):
    return Done([ctx.input, ctx.state.packed, ctx.wake.value])


def to_two(old):
    assert (old.version, old.phase) == (1, "count")
    return replace(old, phase="total", input=old.input.upper(), state={"packed": old.state})


def version_two(migrate=to_two):
    return one_phase(total, state=Progress, version=2, migrate=migrate)


@pytest.mark.parametrize(
    ("installed", "reason"),
    [
        ([], "No extension defines the task 'job'"),
        ([one_phase(total)], "stopped in the phase 'count'"),
        ([version_two(None)], "no migrate="),
        ([version_two(lambda old: 1 / 0)], "ZeroDivisionError"),
        ([version_two(lambda old: replace(old, phase="total"))], "state of task job does not fit"),
    ],
)
async def test_a_task_that_no_code_can_run_is_blocked_until_some_is_installed(tmp_path, installed, reason):
    task_id, reports = await parked_at_version_one(tmp_path / "a.db"), Reports()
    async with make_harness(tmp_path / "a.db", tasks=installed, on_report=reports) as harness:
        handle = await harness.task(task_id)
        await handle.signal("go", "now")
        assert reason in (await reports.first("blocked")).message
        (node,) = await harness.inspect()
        assert reason in node.task.blocked
        assert (node.activity, node.task.state) == (f"blocked. {node.task.blocked}", 7)
        harness.install(Extension("test", tasks=[version_two()]))
        assert (await handle.wait()).result == ["IN", 7, "now"]


async def test_a_checkpoint_is_migrated_once_and_older_code_then_leaves_it_alone(tmp_path):
    task_id, gate, migrated = await parked_at_version_one(tmp_path / "a.db"), Gate(), []
    newer = Task("job", version=2, migrate=lambda old: migrated.append(old) or replace(old, phase="slow"))

    @newer.phase
    async def slow(ctx):
        await gate.wait()
        return Done(ctx.state)

    async with make_harness(tmp_path / "a.db", tasks=[newer]) as harness:
        await harness.signal(task_id, "go")
        await gate.reached.wait()
    async with make_harness(tmp_path / "a.db", tasks=[one_phase(slow)]) as older:
        assert "stored by version 2" in (await (await older.task(task_id)).info()).blocked
    gate.open()
    async with harness:
        assert (await (await harness.task(task_id)).wait()).result == 7
    assert len(migrated) == 1


@pytest.mark.parametrize("installed", [[], [version_two(None)]])
async def test_aborting_a_blocked_task_orphans_it(tmp_path, installed):
    task_id = await parked_at_version_one(tmp_path / "a.db")
    async with make_harness(tmp_path / "a.db", tasks=installed) as harness:
        await (await harness.root()).abort()
        ended = await (await harness.task(task_id)).info()
        assert ended.outcome == "orphaned"
        assert "no abort handler ran" in ended.error


async def test_a_task_that_is_not_installed_cannot_be_started():
    async with make_harness() as harness:
        with pytest.raises(DefinitionError, match="not installed"):
            await (await harness.root()).start(one_phase(total))


@pytest.mark.parametrize(
    "define",
    [
        lambda: task("name"),
        lambda: task(lambda: None),
        lambda: Task("repertory.mine"),
        lambda: Task("job", state=Gate),
        lambda: one_phase(total).phase(total),
        lambda: make_harness(tasks=[Task("empty")]),
    ],
)
def test_a_bad_definition_is_refused(define):
    with pytest.raises(DefinitionError):
        define()


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({}, "could never end"),
        ({"seconds": "5"}, "number or a timedelta"),
        ({"deadline": 60}, "seconds=60"),
        ({"deadline": 1_800_000_000_000}, "not milliseconds"),
        ({"deadline": datetime(2030, 1, 1)}, "time zone"),
        ({"deadline": date(2030, 1, 1)}, "a datetime"),
        ({"signal": ""}, "not empty"),
        ({"submission": "msg-1"}, "not a submission"),
    ],
)
def test_a_sleep_that_is_surely_a_mistake_is_refused(options, remedy):
    with pytest.raises(InvalidInput, match=remedy):
        Sleep(**options)
