"""All that lies outside the store in one trial: its settings, its luck, and the record of what really happened."""

import asyncio
import itertools
import traceback
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field

import msgpack

from repertory.actors import Document

SIGNAL = "go"


@dataclass
class Tally:
    marks: list[str] = field(default_factory=list)


TALLY = Document("tally", Tally, fork="as_of")
STARTED = Document("started", dict, scope="harness")


def tally(tx, mark):
    """An entry and a document edit that must be stored together, and once."""
    tx.document(TALLY).marks.append(mark)
    tx.append(mark, kind="tally")


class World:
    def __init__(self, trial, exercised):
        luck = self.luck = trial.random
        self.trial = trial
        self.rows = trial._witness.rows
        self.exercised = exercised
        """Counts what happened, over all trials, to show that the simulation reaches it."""
        self.fuel = luck.choice((4, 10, 20))
        """Tool calls and continuations that the model has left."""
        self.window = luck.choice((None, 500, 700, 1200))
        self.run_cap = luck.choice((None, None, 1, 2))
        self.charge_cap = luck.choice((None, 1, 2))
        self.has_subagents, self.has_approvals = self.chance(0.4), self.chance(0.3)
        self.verdicts = {}
        """The stored decision on each call that was held for approval."""
        self.pruned_conversations = False
        self.pruned_tasks = set()
        self.cut_short = set()
        """The submissions that their task's fault aborted. Its retry sends them again."""
        self.faults = []
        self.names = []
        self.budgets = {}
        self.charges = Counter()
        self.streams = {}
        """What subscribers were shown of each streamed answer, by its tag."""
        self.failed_streams = set()
        self.shown = defaultdict(list)
        self.acknowledged = {}
        """Submissions by their unique text."""
        self.deliveries = set()
        self.marks = []
        self.signals_sent = set()
        self.signals_delivered = set()
        self.signals_heard = {}
        self.handled_aborts = set()
        self.condemned = {}
        """The conversation that each deletion is aimed at."""
        self.forks = set()
        self.erased = False
        self.watched = []
        self.screens = []
        self._numbers = itertools.count(1)
        self._busy = defaultdict(Counter)

    def follow_commits(self, observers):
        """Each is called with the rows of every commit that is stored, while `rows` is still as it was before."""
        store = self.trial._store
        commit = store.commit

        async def observed(batch):
            await commit(batch)
            rows = {key: body and msgpack.unpackb(body) for key, body in batch.items()}
            for each in observers:
                try:
                    each(self, rows)
                except Exception:
                    self.faults.append(traceback.format_exc())

        store.commit = observed

    def unique(self, prefix):
        return f"{prefix}{next(self._numbers)}."

    def chance(self, share):
        return self.luck.random() < share

    def pick(self, weights):
        return self.luck.choices(list(weights), list(weights.values()))[0]

    async def dawdle(self):
        """No wait, a few turns of the loop, or some time."""
        if self.chance(0.5):
            await asyncio.sleep(self.luck.choice((0.001, 0.01, 0.15, 0.15, 1, 7)))
        else:
            for _ in range(self.luck.randrange(4)):
                await asyncio.sleep(0)

    def is_deleted(self, any_id):
        conversation_id = any_id if any_id[0] == "c" else "c" + any_id[1:].rpartition("_")[0]
        row = self.rows.get(f"conversation/{conversation_id}")
        return row is None or row.get("deleted", False)

    def condemn_unnamed(self, tag):
        """Conversations may go that no client can name beforehand: an actor's, or those that are idle."""
        self.condemned[tag] = None

    def expect(self, holds, fault):
        """For checks inside tools, hooks and phases, where the harness would catch a failed assertion."""
        if not holds:
            self.faults.append(fault)

    @contextmanager
    def occupying(self, pool, holder, cap):
        busy = self._busy[pool]
        busy[holder] += 1
        self.expect(cap is None or len(busy) <= cap, f"{sorted(busy)} are in {pool} at once, whose cap is {cap}")
        try:
            yield
        finally:
            busy[holder] -= 1
            if not busy[holder]:
                del busy[holder]

    def woke(self, ctx, sleep, until=None):
        wake = ctx.wake
        self.exercised[f"wake: {wake.reason}"] += 1
        if wake.reason == "signal":
            first = self.signals_heard.setdefault(wake.value, (ctx.task_id, sleep))
            self.expect((ctx.task_id, wake.value) in self.signals_sent, f"{ctx.task_id} heard a signal meant for none")
            self.expect(first == (ctx.task_id, sleep), f"the signal {wake.value} ended two sleeps")
        elif wake.reason == "deadline":
            self.expect(until is not None and ctx.now() >= until, f"{ctx.task_id} woke before its deadline")
