"""What a user sees of `crash_everywhere` and `crash_randomly`, above all when a scenario is wrong."""

import asyncio
import contextlib
import logging
import random
import threading
import time
from dataclasses import replace

import pytest
from msgspec import structs

from repertory.actors import (
    Actor,
    Agent,
    Call,
    DefinitionError,
    Done,
    Extension,
    InvalidInput,
    Message,
    RepertoryError,
    Request,
    Sleep,
    Task,
    ToolContext,
    handler,
    task,
    tool,
)
from repertory.extensions import Scripted
from repertory.extensions.testing import BrokenPromise, Hang, TrialFailed, crash_everywhere, crash_randomly
from repertory.extensions.testing.requests import request_problems
from support.agents import calls_named_tools
from support.internals import Draft, ToolCalls


def setup(**extension):
    return {
        "providers": {"test": Scripted(calls_named_tools)},
        "agent": Agent(model="test/model", extensions=["test"]),
        "extensions": [Extension("test", **extension)],
    }


def asks(text):
    async def app(harness):
        return (await (await harness.root()).ask(text, request_id="1")).text

    return app


async def chatting(trial):
    assert await trial.run(asks("Hello"), **setup()) == "re: Hello"


async def double_charge(trial):
    charges = []

    @tool(replay="safe")
    async def charge() -> str:
        """Is not as safe as it says."""
        charges.append(10)
        return "paid"

    await trial.run(asks("charge"), **setup(tools=[charge]))
    assert charges == [10], f"charged {len(charges)} times"


def test_every_commit_is_crashed_in_three_ways_and_quietly(caplog):
    struck = []

    async def scenario(trial):
        await chatting(trial)
        struck.extend(each.split()[0] for each in trial.crashes)

    covered = crash_everywhere(scenario)
    assert struck == [f"{fault}:{commit}" for commit in (1, 2, 3) for fault in ("before", "after", "ack_lost")]
    assert str(covered).startswith("9 crashes in 10 trials")
    assert caplog.records == []
    assert logging.getLogger("repertory").filters == []


@pytest.mark.parametrize("crash", [crash_everywhere, crash_randomly])
def test_a_failure_names_its_crash_point_and_the_call_that_replays_it(crash):
    with pytest.raises(TrialFailed, match=r"after a crash (before|after|ack_lost):\d+ \(.*task/") as first:
        crash(double_charge)
    assert "charged 2 times" in str(first.value.__cause__)
    with pytest.raises(TrialFailed) as again:
        eval(str(first.value).partition("Replay it with: ")[2])
    assert str(again.value) == str(first.value)


def test_an_app_that_resends_without_a_request_id_is_found_out():
    async def app(harness):
        chat = await harness.root()
        await chat.ask("Hello")
        return [each.kind async for each in chat.entries()].count("user")

    async def scenario(trial):
        assert await trial.run(app, **setup()) == 1

    with pytest.raises(TrialFailed, match="after:2"):
        crash_everywhere(scenario)


def test_nothing_of_a_dead_harness_reaches_the_store():
    stubborn, last_words = Task("stubborn"), []

    async def scenario(trial):
        async def speak(chat):
            await asyncio.sleep(60)  # By now the next harness has the store open.
            last_words.append(trial.seed)
            with contextlib.suppress(RepertoryError):
                await chat.write("from beyond")

        @tool
        async def die(ctx: ToolContext) -> None:
            """Kills its process."""
            try:
                await ctx.start(stubborn)
                trial.crash()
                await asyncio.Event().wait()
            finally:
                with contextlib.suppress(RepertoryError):
                    await ctx.commit(lambda tx: tx.append("from beyond"))
                await speak(ctx.chat)

        async def app(harness):
            answer = await asks("die")(harness)
            await asyncio.sleep(120)
            return answer, [each.text async for each in (await harness.root()).entries()]

        answer, texts = await trial.run(app, **setup(tools=[die], tasks=[stubborn]))
        assert "interrupted" in answer and "from beyond" not in texts
        assert texts.count("cleaned up") <= 1

    @stubborn.phase
    async def rest(ctx):
        return Sleep(signal="never")

    @stubborn.on_abort
    async def clean_up(ctx):
        await ctx.commit(lambda tx: tx.append("cleaned up"), key="once")

    crash_everywhere(scenario)
    assert last_words


def test_a_deadlock_fails_at_once_with_the_task_tree():
    @tool(replay="safe")
    async def approve() -> Sleep:
        """Waits for a person who never comes."""
        return Sleep(signal="verdict")

    async def scenario(trial):
        await trial.run(asks("approve"), **setup(tools=[approve]))

    tree = r"(?s)Nothing is left.*test_crashes.py:\d+ in app.*run \(t.*\n  tool approve .* signal verdict"
    with pytest.raises(TrialFailed, match=tree) as failed:
        crash_everywhere(scenario, timeout=3600)
    assert isinstance(failed.value.__cause__, Hang)


@pytest.mark.parametrize("pause", [0, 1])
def test_an_endless_loop_fails_at_the_timeout_even_if_it_ignores_cancellation(pause):
    async def app(harness):
        await harness.root()
        while True:
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(pause)

    with pytest.raises(TrialFailed, match="Hang: It was still going"):
        crash_everywhere(lambda trial: trial.run(app), timeout=0.2)


def test_work_that_outlasts_the_app_is_finished_and_work_that_never_ends_is_a_hang():
    finished = []

    @task
    async def chore(ctx, seconds: float | None):
        await (asyncio.Event().wait() if seconds is None else asyncio.sleep(seconds))
        finished.append(seconds)

    def leaving(seconds):
        async def app(harness):
            await (await harness.root()).start(chore, seconds, background=True)

        return lambda trial: trial.run(app, **setup(tasks=[chore]))

    assert crash_everywhere(leaving(3600)).trials <= len(finished)
    with pytest.raises(TrialFailed, match=r"(?s)neither ends nor parks.*chore \(t.*running"):
        crash_everywhere(leaving(None))


def test_a_year_of_durable_sleep_is_skipped_and_runs_share_the_store():
    @task
    async def hibernate(ctx):
        return Done(ctx.now()) if ctx.wake else Sleep(365 * 86400)

    async def scenario(trial):
        async def begin(harness):
            return (await (await harness.root()).start(hibernate)).id

        async def finish(harness):
            return (await (await harness.task(task_id)).wait()).result

        started = trial.clock.now()
        task_id = await trial.run(begin, **setup(tasks=[hibernate]))
        assert await trial.run(finish, **setup(tasks=[hibernate])) - started == pytest.approx(365 * 86400, abs=60)

    assert crash_everywhere(scenario).crashes >= 12


def test_threads_and_sockets_get_real_time():
    @tool(replay="safe", timeout=60)
    def blocking() -> str:
        """Would time out if its wait were skipped."""
        time.sleep(0.005)
        return threading.current_thread().name

    @tool(replay="safe", timeout=60)
    async def pooled() -> str:
        """The same in a pool."""
        await asyncio.to_thread(time.sleep, 0.005)
        return "pooled"

    @tool(replay="safe", timeout=60)
    async def piped() -> str:
        """The same in another process."""
        process = await asyncio.create_subprocess_exec("echo", "piped", stdout=asyncio.subprocess.PIPE)
        return (await process.communicate())[0].decode().strip()

    for each, result in ((blocking, "repertory"), (pooled, "pooled"), (piped, "piped")):

        async def scenario(trial, each=each, result=result):
            assert await trial.run(asks(each.name), **setup(tools=[each])) == f"got: {result}"

        assert crash_everywhere(scenario, only="before:4").crashes == 1


def test_a_kernel_that_reruns_an_unsafe_tool_is_caught_with_no_assertion_of_the_users(monkeypatch):
    execute = ToolCalls._execute

    def forgetful(self, attempt, *arguments):
        attempt.task = structs.replace(attempt.task, interrupted=False)
        return execute(self, attempt, *arguments)

    @tool
    async def charge() -> str:
        """Charges."""
        return "paid"

    monkeypatch.setattr(ToolCalls, "_execute", forgetful)
    with pytest.raises(TrialFailed, match="is not replay-safe, and started twice"):
        crash_everywhere(lambda trial: trial.run(asks("charge"), **setup(tools=[charge])))


def test_a_kernel_that_forgets_an_actors_request_ids_is_caught(monkeypatch):
    class Bell(Actor):
        @handler
        async def ring(self) -> None:
            pass

    async def app(harness):
        for _ in range(2):
            await harness.actor(Bell, "door").ask(Bell.ring, request_id="once")

    get = Draft.get
    monkeypatch.setattr(Draft, "get", lambda tx, key: None if key.endswith("/request/once") else get(tx, key))
    with pytest.raises(TrialFailed, match="One request id admitted both"):
        crash_everywhere(lambda trial: trial.run(app, **setup(actors=[Bell])))


def test_a_hook_that_spoils_the_request_is_caught():
    @tool
    async def look() -> str:
        """Looks."""
        return "seen"

    async def keep_last(ctx, request):
        return replace(request, messages=request.messages[-1:])

    with pytest.raises(TrialFailed, match=r"(?s)no crash at all.*request of c\S+ is invalid") as failed:
        crash_everywhere(lambda trial: trial.run(asks("look"), **setup(tools=[look], before_request=keep_last)))
    assert isinstance(failed.value.__cause__, BrokenPromise)


def test_rows_that_disagree_are_caught():
    async def scenario(trial):
        async def app(harness):
            await asks("Hello")(harness)
            await trial._store.commit({"ready/t0_11_299": b"\xc3"})

        await trial.run(app, **setup())

    with pytest.raises(TrialFailed, match=r"rows disagree:\nready/t0_11_299"):
        crash_everywhere(scenario)


USER, ASKING = Message("user", "Hi"), Message("assistant", calls=[Call("a", {}, "1"), Call("b", {}, "2")])
FIRST, SECOND = (Message("tool", "ok", call_id=each) for each in "12")


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        ([], "no messages"),
        ([Message("user", " ")], "blank"),
        ([USER, Message("assistant", "Hello")], "ends on the assistant's"),
        ([USER, ASKING, FIRST], "call 2 has no result"),
        ([USER, ASKING, FIRST, USER], "call 2 has no result before"),
        ([USER, ASKING, SECOND, FIRST], "not due"),
        ([USER, ASKING, FIRST, SECOND] * 2, "used twice"),
        ([USER, Message("assistant", calls=[Call("a", "{", "1")]), FIRST], "no JSON object"),
    ],
)
def test_each_kind_of_invalid_request(messages, problem):
    assert problem in " ".join(request_problems(Request("model", messages)))


def test_the_callers_random_state_is_left_alone():
    before = random.getstate()
    crash_randomly(chatting, seeds=range(3), rate=0.5)
    assert random.getstate() == before


def test_mistakes_name_their_remedy():
    async def idle(trial):
        pass

    async def inside_a_loop():
        crash_everywhere(chatting)

    with pytest.raises(DefinitionError, match=r"committed nothing.*trial\.run"):
        crash_everywhere(idle)
    with pytest.raises(DefinitionError, match="plain `def`"):
        asyncio.run(inside_a_loop())
    with pytest.raises(DefinitionError, match="async def"):
        crash_everywhere(lambda trial: None)
    with pytest.raises(InvalidInput, match="before:7"):
        crash_everywhere(chatting, only="during:1")
    with pytest.raises(InvalidInput, match="never reaches after:99"):
        crash_everywhere(chatting, only="after:99")
    with pytest.raises(InvalidInput, match="share of commits"):
        crash_randomly(chatting, rate=10)
    with pytest.raises(InvalidInput, match="seeds=range"):
        crash_randomly(chatting, seeds=[])
    with pytest.raises(TrialFailed, match="its own clock"):
        crash_everywhere(lambda trial: trial.run(asks("Hello"), clock=None))
