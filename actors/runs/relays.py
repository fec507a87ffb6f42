"""The tasks that talk to other partitions, and what a partition answers them."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Final

from ...storage import Json, RepertoryError, StorageCorrupt
from ...storage.records import ASK, RELAY, TaskRecord
from ..api.far_states import show_state
from ..definitions.cluster import Partitions
from ..definitions.config import Report
from ..engine import Attempt, Blocked, Decision, Engine, TaskKind
from ..errors import HarnessClosed, InvalidInput, describe
from ..ledger.draft import Draft
from ..tasks import outbox
from ..tasks.crossings import FIRST_PROBE, asks_awaited, receive
from ..tasks.lifecycle import move
from ..tasks.waits import park

_PATIENCE: Final = 60.0
_FIRST_BACKOFF: Final = 0.05
_LONGEST_BACKOFF: Final = 2.0
_LONGEST_PROBE: Final = 300.0


class Relays(TaskKind):
    """Empties one outbox, a batch at a time. An item is discarded only once the receiver has stored it."""

    name = RELAY
    only_asks_model = True  # It runs none of the app's code.

    async def run(self, attempt: Attempt) -> Decision:
        partition, ledger = attempt.task.input["partition"], self.engine.ledger
        first, items = await ledger.read(lambda tx: outbox.oldest(tx, partition))
        request = {"source": ledger.partition, "first": first, "items": items}
        try:
            if items:
                await asyncio.wait_for(_partitions(self.engine).call(partition, request), _PATIENCE)
        except (RepertoryError, TimeoutError) as error:
            attempt.reraise_if_stopped(error)
            if (failures := attempt.task.failures + 1).bit_count() == 1:  # Ever more seldom, in a long outage.
                cause = describe(error).partition(". ")[0]  # The remedy is meant for callers.
                notice = f"Messages for partition {partition} are kept, and sent again ({cause})."
                self.engine.config.report(Report("retried", notice, attempt.task.id))
            return partial(self._back_off, failures)

        def decide(tx: Draft, task: TaskRecord) -> None:
            outbox.discard(tx, partition, len(items))
            if outbox.is_empty(tx, partition):
                self.tree.decide(tx, task, "completed")
            else:
                self.tree.advance(task)

        return decide

    def _back_off(self, failures: int, tx: Draft, task: TaskRecord) -> None:
        task.failures = failures
        park(self.tree, tx, task, {"until": tx.now + min(_FIRST_BACKOFF * 2 ** min(failures, 10), _LONGEST_BACKOFF)})

    def retried(self, tx: Draft, task: TaskRecord) -> None:
        raise InvalidInput("A relay needs no retry: another has taken its place.")

    def decided(self, tx: Draft, task: TaskRecord) -> None:
        """Neither an abort nor a fault strands what is in the outbox."""
        if not outbox.is_empty(tx, partition := task.input["partition"]):
            move(successor := outbox.new_relay(tx, partition), "sleep")
            successor.sleep = {"until": tx.now + _LONGEST_BACKOFF}
            self.tree.create(tx, successor)


class Asks(TaskKind):
    """Stands in for a message in another partition until its reply arrives, and meanwhile looks for a circle.

    No partition sees a whole circle, so it follows the waits from one to the next. Only the youngest ask of a circle
    gives way. Any wait may be the one that closes it, so each looks again whenever it has become twice as old.
    """

    name = ASK
    only_asks_model = True

    async def run(self, attempt: Attempt) -> Decision:
        ask = attempt.task.input
        try:
            in_circle = await asyncio.wait_for(self._is_youngest_in_circle(attempt.task), _PATIENCE)
        except (RepertoryError, TimeoutError) as error:
            attempt.reraise_if_stopped(error)
            in_circle = False

        def decide(tx: Draft, task: TaskRecord) -> None:
            if in_circle:
                outbox.post(self.tree, tx, ask["partition"], {"withdrawal": task.id})
            self.tree.sleep(task, {"until": tx.now + min(max(tx.now - ask["sent"], FIRST_PROBE), _LONGEST_PROBE)})

        return decide

    async def _is_youngest_in_circle(self, task: TaskRecord) -> bool:
        partitions, seen = _partitions(self.engine), set()
        ahead = defaultdict(list, {task.input["partition"]: [task.id]})
        while ahead:
            partition, askers = ahead.popitem()
            for sent, asker, target in await partitions.call(partition, {"askers": askers}):
                if asker == task.id:
                    return True
                if asker not in seen and (sent, asker) < (task.input["sent"], task.id):
                    seen.add(asker)
                    ahead[target].append(asker)
        return False


async def answer_partition(engine: Engine, request: Json) -> Json:
    """The other end of `Partitions.call`."""
    if "items" in request:
        return await _receive(engine, request["source"], request["first"], request["items"])
    if "askers" in request:
        return await engine.ledger.read(lambda tx: asks_awaited(engine.tree, tx, request["askers"]))
    if "actor" in request:
        return await show_state(engine, request)
    raise HarnessClosed("This member does not know the request. It may run another release.")


async def _receive(engine: Engine, source: int, first: int, items: Sequence[Json]) -> None:
    change = partial(receive, engine.tree, source=source, first=first, items=items)
    try:
        refused = await engine.ledger.commit(change)
    except StorageCorrupt as error:
        if len(items) > 1:  # So that damage stops only the message that meets it.
            for number, item in enumerate(items, first):
                await _receive(engine, source, number, [item])
            return
        engine.ledger.report_damage(error)
        refused = await engine.ledger.commit(partial(change, damage=error))
    for task in refused:
        notice = f"The message {task.id} from partition {source} is a dead letter: {task.error}"
        engine.config.report(Report("faulted", notice, task.id))


def _partitions(engine: Engine) -> Partitions:
    if engine.config.partitions is None:
        raise Blocked("It needs another partition, and goes on once a member of the cluster has opened this one.")
    return engine.config.partitions
