"""What a rerun sees of an earlier failure, and what a retry does again."""

import asyncio
import errno
import itertools
from dataclasses import dataclass

import pytest
from pydantic import BaseModel, ValidationError

from repertory.actors import (
    Actor,
    Agent,
    Extension,
    HandlerFailed,
    ModelError,
    RetryPolicy,
    SelfWait,
    handler,
    task,
)
from repertory.extensions import Scripted
from repertory.extensions.testing import crash_everywhere, crash_randomly
from support.workflows import started

DAY = 86400


def play(app, *tasks, actors=(), reply=None):
    """Runs the app on a clock that skips every wait. Its one crash comes before anything is stored."""
    results = []

    async def scenario(trial):
        options = {"providers": {"test": Scripted(reply)}, "agent": Agent("test/model")} if reply else {}
        results.append(await trial.run(app, extensions=[Extension("test", tasks=tasks, actors=actors)], **options))

    crash_everywhere(scenario, only="before:1")
    return results[0]


def end_of(flow, *others, retries_by_hand=0, **options):
    async def app(harness):
        handle = await started(harness, flow, key="once")
        for _ in range(retries_by_hand):
            assert (await handle.wait()).outcome == "faulted"
            await handle.retry()
        return await handle.wait()

    return play(app, flow, *others, **options)


class Service:
    """Fails the first calls with each argument."""

    def __init__(self, failures=1):
        self.failures, self.calls = failures, []

    async def call(self, argument):
        self.calls.append(argument)
        if self.calls.count(argument) <= self.failures:
            raise ConnectionError(argument)
        return argument


class Refusing(Actor):
    @handler
    async def refuse(self) -> None:
        raise ConnectionError(self.ctx.task_id)


def test_one_retry_does_again_all_the_steps_that_failed_side_by_side():
    service = Service()

    @task
    async def flow(ctx) -> list[int]:
        results = await asyncio.gather(*(ctx.step(service.call, each) for each in range(5)), return_exceptions=True)
        if failed := [each for each in results if isinstance(each, Exception)]:
            raise RuntimeError(f"{len(failed)} failed")
        return results

    assert (end_of(flow, retries_by_hand=1).result, len(service.calls)) == ([0, 1, 2, 3, 4], 10)


def test_a_retry_need_not_take_the_steps_that_its_failure_led_to():
    service, logged = Service(), []

    async def log(text):
        logged.append(text)

    @task(retry=RetryPolicy(retries=1))
    async def flow(ctx) -> None:
        try:
            await ctx.step(service.call, "charge")
        except ConnectionError:
            await ctx.step(log, "failed")
            raise
        await ctx.step(log, "paid")

    assert (end_of(flow).outcome, logged) == ("completed", ["failed", "paid"])


def test_a_retry_that_skips_such_steps_waits_for_a_slow_store():
    async def log(text): ...

    async def pause(seconds):
        await asyncio.sleep(seconds)

    async def scenario(trial):
        service = Service()

        @task(retry=RetryPolicy(retries=1))
        async def flow(ctx) -> None:
            try:
                await asyncio.gather(ctx.step(service.call, "charge"))
                await asyncio.gather(*(ctx.step(pause, each / 1000) for each in range(8)), ctx.sleep(1))
            except ConnectionError:
                await asyncio.gather(ctx.step(log, "failed"))
                raise

        async def app(harness):
            return await (await started(harness, flow, key="once")).wait()

        assert (await trial.run(app, extensions=[Extension("test", tasks=[flow])])).outcome == "completed"

    crash_randomly(scenario, seeds=range(10), rate=0.01, timeout=10)


class Expired(Exception):
    def __init__(self):
        self.card = b"4242"

    def __str__(self):
        return f"The card {self.card} has expired"


@pytest.mark.parametrize(
    ("fail", "kind"),
    [
        (lambda: b"\xff".decode(), UnicodeDecodeError),
        (lambda: {}[(1, 2)], KeyError),
        (lambda: Strict(number="one"), ValidationError),
        (lambda: (_ for _ in ()).throw(Expired()), Expired),
    ],
)
def test_an_error_has_the_same_text_in_a_rerun(fail, kind):
    texts = []

    async def call():
        fail()

    @task
    async def flow(ctx) -> None:
        try:
            await ctx.step(call)
        except kind as error:
            texts.append(f"{type(error).__name__}: {error}")
        await ctx.sleep(DAY)

    assert end_of(flow).outcome == "completed"
    assert texts == [texts[0]] * 2


def test_an_ask_that_always_fails_uses_up_the_tries():
    logged = []

    async def log(text):
        logged.append(text)

    @task(retry=RetryPolicy(retries=2))
    async def flow(ctx) -> None:
        try:
            await ctx.actor(Refusing, "a").ask(Refusing.refuse)
        except HandlerFailed as error:
            await ctx.step(log, error.task_id)
            raise

    assert (end_of(flow, actors=[Refusing]).outcome, len(set(logged))) == ("faulted", 3)


def test_each_step_gets_all_the_tries_of_its_task():
    service = Service(failures=2)

    @task(retry=RetryPolicy(retries=2))
    async def flow(ctx) -> list[str]:
        return [await ctx.step(service.call, each) for each in "abc"]

    assert end_of(flow).result == ["a", "b", "c"]


def test_a_retry_asks_again_a_subagent_that_gave_no_answer():
    asked = itertools.count()

    def reply(request):
        if next(asked) == 0:
            raise ModelError("down", retryable=False)
        return "up"

    @task(retry=RetryPolicy(retries=1))
    async def flow(ctx) -> str:
        return (await (await ctx.conversation()).ask("Are you there?")).text

    assert end_of(flow, reply=reply).result == "up"


def test_a_retry_starts_anew_the_child_and_the_subagent_that_the_fault_aborted():
    service, begun, noted = Service(), [], []

    async def reply(request):
        await asyncio.sleep(100)
        return "answered"

    @task
    async def child(ctx, seconds: float) -> float:
        await ctx.step(begin, seconds)
        await ctx.sleep(seconds)
        return seconds

    async def begin(seconds):
        begun.append(seconds)

    async def note(child_id):
        noted.append(child_id)

    @task
    async def flow(ctx) -> list[float | str]:
        async def fail_once():
            await ctx.sleep(10)
            await ctx.step(service.call, "a")

        quick, slow = await ctx.start(child, 1), await ctx.start(child, DAY)
        await ctx.step(note, slow.id)
        answer, _ = await asyncio.gather((await ctx.conversation()).ask("Well?"), fail_once())
        return [(await quick.wait()).result, (await slow.wait()).result, answer.text]

    assert end_of(flow, child, retries_by_hand=1, reply=reply).result == [1, DAY, "answered"]
    assert (begun, len(noted)) == ([1, DAY, DAY], 1)


def test_a_retry_never_runs_a_step_beside_its_own_last_try():
    service, running, most = Service(), set(), []

    async def slow():
        running.add(asyncio.current_task())
        most.append(len(running))
        try:
            await asyncio.sleep(100)
        finally:
            running.remove(asyncio.current_task())

    @task(retry=RetryPolicy(retries=1))
    async def flow(ctx) -> None:
        await asyncio.gather(ctx.step(slow), ctx.step(service.call, "a"))

    assert (end_of(flow).outcome, most) == ("completed", [1, 1])


@pytest.mark.parametrize(("by_hand", "calls"), [(True, ["wrong", "right"]), (False, ["wrong"])])
def test_only_a_retry_by_hand_may_give_the_step_that_failed_other_arguments(by_hand, calls):
    made, keys = [], set()

    @task(retry=None if by_hand else RetryPolicy())
    async def flow(ctx) -> None:
        async def pay(account):
            made.append(account)
            keys.add(ctx.idempotency_key)
            assert account == "right"

        await ctx.step(pay, "right" if made else "wrong")
        await ctx.sleep(DAY)

    async def app(harness):
        handle = await started(harness, flow)
        await asyncio.sleep(100)
        await handle.retry()
        await asyncio.sleep(2 * DAY)
        return await handle.info()

    info = play(app, flow)
    assert (made, len(keys), info.outcome == "completed", bool(info.blocked)) == (calls, 1, by_hand, not by_hand)


def test_a_fault_early_in_a_rerun_forgets_no_failure_that_later_steps_rest_on():
    service, runs = Service(), itertools.count()

    @task
    async def flow(ctx) -> str:
        run = next(runs)
        try:
            return await ctx.step(service.call, "primary")
        except ConnectionError:
            assert run != 1
            paid = await ctx.step(str.upper, "fallback")
            await ctx.sleep(DAY)
            return paid

    assert (end_of(flow, retries_by_hand=1).result, service.calls) == ("FALLBACK", ["primary"])


class Declined(Exception):
    def __init__(self, code, connection):
        super().__init__(f"declined: {code}")
        self.code, self.connection = code, connection


def fail(error):
    raise error


class Strict(BaseModel):
    number: int


@pytest.mark.parametrize(
    ("failing", "kind", "read"),
    [
        (lambda: open("/no/such/file"), OSError, lambda error: [error.errno == errno.ENOENT, str(error)]),  # noqa: SIM115
        (lambda: fail(Declined(51, object())), Declined, lambda error: [error.code, str(error)]),
        (lambda: Strict(number="x"), ValidationError, lambda error: [error.title, error.errors()[0]["loc"]]),
        (lambda: fail(ExceptionGroup("all", [KeyError(1)])), ExceptionGroup, lambda error: repr(error.exceptions)),
        (lambda: b"\xff".decode(), UnicodeDecodeError, lambda error: error.reason),
    ],
)
def test_a_rerun_can_read_a_stored_error_as_the_first_run_did(failing, kind, read):
    seen = []

    @task
    async def flow(ctx) -> None:
        try:
            await ctx.step(failing)
        except kind as error:
            seen.append(read(error))
        await ctx.sleep(DAY)

    assert end_of(flow).outcome == "completed"
    assert len(seen) == 2
    assert seen[0] == seen[1]


def test_a_refusal_that_was_handled_stands_when_its_cause_has_passed():
    class Member(Actor):
        @handler
        async def lead(self) -> None:
            await self.ctx.actor(Member, "b").tell(Member.follow)
            await self.ctx.actor(Member, "b").ask(Member.follow)

        @handler
        async def follow(self) -> None:
            try:
                await self.ctx.actor(Member, "a").ask(Member.answer)
                self.state.setdefault("paths", []).append("answered")
            except SelfWait:
                self.state.setdefault("paths", []).append("refused")
            await self.ctx.sleep(DAY)

        @handler
        async def answer(self) -> None: ...

    async def app(harness):
        with pytest.raises(TimeoutError):
            await harness.actor(Member, "a").ask(Member.lead, timeout=10)
        (lead,) = [each.task_id async for each in harness.actors() if each.key == "a"]
        await (await harness.task(lead)).abort()
        await asyncio.sleep(2 * DAY)
        return await harness.actor(Member, "b").state()

    assert play(app, actors=[Member]) == {"paths": ["refused"]}


def test_a_childs_fault_that_was_handled_stands_when_the_child_is_retried():
    service, children = Service(), []

    @task
    async def child(ctx) -> str:
        children.append(ctx.task_id)
        return await ctx.step(service.call, "a")

    @task
    async def flow(ctx) -> str:
        ended = await (await ctx.start(child)).wait()
        await ctx.sleep(DAY)
        return ended.outcome

    async def app(harness):
        handle = await started(harness, flow)
        await asyncio.sleep(100)
        await (await harness.task(children[0])).retry()
        return (await handle.wait()).result, (await (await harness.task(children[0])).info()).outcome

    assert play(app, flow, child) == ("faulted", "completed")


def test_pruning_keeps_the_replies_that_a_retry_will_read_again():
    service = Service()

    class Counter(Actor):
        @handler
        async def count(self) -> int:
            self.state["count"] = self.state.get("count", 0) + 1
            return self.state["count"]

    @task
    async def flow(ctx) -> int:
        count = await ctx.actor(Counter, "a").ask(Counter.count)
        await ctx.sleep(10 * DAY)
        await ctx.step(service.call, "a")
        return count

    async def app(harness):
        await (handle := await started(harness, flow)).wait()
        await harness.prune(tasks=DAY)
        await handle.retry()
        return await handle.wait()

    assert play(app, flow, actors=[Counter]).result == 1


def test_an_ask_through_the_harnesss_own_handle_is_not_sent_again_at_each_wake():
    harnesses, asked = [], []

    async def reply(request):
        asked.append(request.messages[-1].text)
        await asyncio.sleep(100 if len(asked) < 3 else 0)
        return "Yes."

    @task
    async def flow(ctx) -> str:
        return (await (await harnesses[-1].conversation("other")).ask("Well?")).text

    async def app(harness):
        harnesses.append(harness)
        return await (await started(harness, flow)).wait()

    assert (play(app, flow, reply=reply).result, asked) == ("Yes.", ["Well?"])


def test_a_step_takes_a_class_and_an_argument_that_has_no_truth_value():
    @dataclass
    class Account:
        name: str

    class Table:
        def __bool__(self):
            raise ValueError("ambiguous")

    async def load(table, kind):
        return kind.__name__

    @task
    async def flow(ctx) -> str:
        return await ctx.step(load, Table(), Account)

    assert end_of(flow).result == "Account"
