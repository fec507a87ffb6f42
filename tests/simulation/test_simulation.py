"""A short run of the simulation, and proof that it can fail."""

import logging

import pytest
from msgspec import structs

from repertory.extensions.testing import BrokenPromise, TrialFailed, crash_everywhere, crash_randomly
from support.internals import CallState, Feed, Lines, ToolCalls, Tree, group

from .bank import Account
from .clients import ACTIONS
from .scenario import EXERCISED, RATES, simulation
from .workflows import PARTS

MUST_BE_REACHED = {
    *(f"action: {each}" for each in ACTIONS),
    *(f"wake: {each}" for each in ("signal", "deadline", "submission", "tasks")),
    *(f"signal: {each}" for each in ("delivered", "stored", "duplicate", "late")),
    *(f"task: node {each}" for each in ("completed", "failed", "aborted", "faulted")),
    *(f"entry: tool_result {each}" for each in ("aborted", "blocked", "interrupted", "timeout", "tool_error")),
    *(f"entry: {each}" for each in ("assistant aborted", "compaction", "reset", "delivered")),
    *(f"submission: {each}" for each in ("done", "aborted", "model_error", "budget_exceeded", "restart_limit")),
    *(f"part: {each}" for each in PARTS),
    *(f"message: {each}" for each in ("completed", "faulted", "aborted")),
    *(f"round: {each}" for each in ("rang", "overlap", "paused")),
    *(f"supervisor: {each}" for each in ("completed", "faulted")),
    *(f"tool: {each}" for each in ("delegate", "spawn_subagent", "bank")),
    *(f"verdict: {each}" for each in ("allowed", "denied")),
    "ask in a handler: SelfWait",
    "dead letter: resent",
    "deletion: completed",
    "pruned: tasks",
    "retried by hand",
    "subagent's report",
    "at rest",
    "screen compared",
    "withdrawn",
}


@pytest.fixture(autouse=True)
def without_logs_of_planned_faults(caplog):
    caplog.set_level(logging.CRITICAL, "repertory")


def test_no_promise_is_broken_under_crash_upon_crash():
    EXERCISED.clear()
    covered = [crash_randomly(simulation, seeds=[seed], rate=RATES[seed % len(RATES)]) for seed in range(75)]
    assert sum(each.crashes for each in covered) > 500
    assert MUST_BE_REACHED - set(+EXERCISED) == set()


@pytest.mark.parametrize(
    ("seed", "rate"),
    [
        pytest.param(11099, 0.5, id="a request id comes again in the batch in which a deletion forgets it"),
        pytest.param(11434, 0.25, id="an actor's agent asks that actor"),
        pytest.param(11484, 0.02, id="a retry sends the input that a fault aborted"),
    ],
)
def test_rare_histories_that_break_no_promise_pass(seed, rate):
    assert crash_randomly(simulation, seeds=[seed], rate=rate).crashes > 0


def test_no_promise_is_broken_by_a_crash_at_any_commit():
    assert crash_everywhere(simulation, seed=2, slow=True).crashes > 30


def test_a_seed_repeats_exactly():
    def history(seed):
        seen = []

        async def recorded(trial):
            await simulation(trial)
            rows = trial._witness.rows
            seen.extend([trial.crashes, {key: row for key, row in rows.items() if key.startswith("entry/")}])

        crash_randomly(recorded, seeds=[seed])
        return seen

    assert history(5) == history(5) != history(6)


def effect_before_intent(monkeypatch):
    check = ToolCalls._check

    async def check_and_run(self, attempt, call, state, output):
        decision = await check(self, attempt, call, state, output)
        if decision.__name__ != "commit_intent":
            return decision
        attempt.task = structs.replace(attempt.task, interrupted=False, wake=None)
        return await self._execute(attempt, call, CallState(replay=attempt.code.tools[call.name].replay), output)

    monkeypatch.setattr(ToolCalls, "_check", check_and_run)


def publish_before_store(monkeypatch):
    run, publish = group._run, Feed.publish

    def run_and_publish(line, *arguments):
        verdict = run(line, *arguments)
        if getattr(verdict, "draft", None) is not None:
            publish(line.feed, verdict.draft)
        return verdict

    monkeypatch.setattr(group, "_run", run_and_publish)
    monkeypatch.setattr(Feed, "publish", lambda *arguments: None)


def parent_handler_first(monkeypatch):
    begin = Tree._begin_abort_handler

    def begin_regardless(self, tx, task):
        live, task.live = task.live, 0
        begin(self, tx, task)
        task.live = live

    monkeypatch.setattr(Tree, "_begin_abort_handler", begin_regardless)


def state_before_reply(monkeypatch):
    """The actor's state is stored as its handler returns, in a commit of its own."""
    handler = Account._handlers["act"]

    async def act_and_store(actor, message):
        reply, actor_id = await Account.act(actor, message), actor.ctx.actor(Account, actor.key).id
        await actor.ctx._attempt.commit(lambda tx: Account._document._write(tx, actor_id, actor.state))
        return reply

    monkeypatch.setattr(handler, "method", act_and_store)


def last_line_unread(monkeypatch):
    """A rerun reads its journal one line short."""
    load = Lines.__init__
    monkeypatch.setattr(Lines, "__init__", lambda self, rows: load(self, rows[:-1]))


@pytest.mark.parametrize(
    ("plant", "complaint"),
    [
        (effect_before_intent, "started before its intent was stored"),
        (publish_before_store, "Published before it was stored"),
        (parent_handler_first, "began before its child .* had ended"),
        (state_before_reply, "changed in a commit that stores no reply"),
        (last_line_unread, "again, though it was in the journal"),
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, plant, complaint):
    plant(monkeypatch)
    with pytest.raises(TrialFailed, match=complaint) as failed:
        crash_randomly(simulation, seeds=range(50))
    assert isinstance(failed.value.__cause__, BrokenPromise)
