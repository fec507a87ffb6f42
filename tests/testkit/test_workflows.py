"""What `crash_everywhere` finds in users' own actors and workflows."""

import asyncio
import itertools

import pytest

from repertory.actors import Actor, Extension, Schedule, handler, task
from repertory.extensions.testing import TrialFailed, crash_everywhere
from support.internals import messages
from support.workflows import started


class Counter(Actor):
    @handler
    async def add(self) -> None:
        self.state["count"] = self.state.get("count", 0) + 1


def counting(ids=False):
    async def app(harness):
        counter = harness.actor(Counter, "a")
        await asyncio.gather(*(counter.ask(Counter.add, request_id=str(each) if ids else None) for each in range(3)))
        return await counter.state()

    async def scenario(trial):
        assert await trial.run(app, extensions=[Extension("test", actors=[Counter])]) == {"count": 3}

    return scenario


def test_it_finds_a_message_that_has_no_request_id():
    assert crash_everywhere(counting(ids=True)).crashes > 6
    with pytest.raises(TrialFailed, match="count"):
        crash_everywhere(counting())


def test_it_sees_an_actor_handle_two_messages_at_once(monkeypatch):
    monkeypatch.setattr(messages, "enqueue", lambda tx, task: None)
    with pytest.raises(TrialFailed, match=r"Counter 'a' handles .*, and has not finished with"):
        crash_everywhere(counting(ids=True))


@pytest.mark.parametrize("with_schedule", [False, True])
def test_it_says_which_step_has_other_arguments_in_a_rerun(with_schedule):
    numbers = itertools.count()

    async def pay(number): ...

    @task
    async def flow(ctx) -> None:
        await ctx.step(pay, next(numbers))

    @task
    async def tick(ctx) -> None: ...

    async def app(harness):
        await (await started(harness, flow, key="once")).wait()

    async def scenario(trial):
        schedules = [Schedule("often", 60, tick)] * with_schedule
        await trial.run(app, extensions=[Extension("test", tasks=[flow, tick], schedules=schedules)])

    with pytest.raises(TrialFailed, match="ran the step pay before with other arguments"):
        crash_everywhere(scenario, timeout=1)
