"""Messages that cross partitions: what goes into an outbox, and what its arrival does.

An item is a `letter`, the `reply` to one that was asked, or its `withdrawal`. Where an ask was made, a task of the kind
`ASK` stands in for the message, and ends with the reply as its result.
"""

from collections.abc import Mapping, Sequence
from typing import Final

from ...storage import Json, LimitExceeded, RepertoryError, keys
from ...storage.records import ASK, TaskRecord
from ...storage.values import EMPTY
from ..errors import NotFound, RequestConflict, SelfWait, describe
from ..ledger.draft import Draft
from . import outbox
from .circles import circle_through
from .lifecycle import move
from .messages import Letter, home, reply_pruned, send, turn_away
from .tree import Tree

FIRST_PROBE: Final = 0.5
"""The seconds after which an unanswered ask first looks for a circle."""

_REFUSALS: Final = {each.__name__: each for each in (LimitExceeded, RequestConflict, NotFound, SelfWait)}


def send_across(
    tree: Tree,
    tx: Draft,
    partition: int,
    letter: Letter,
    metadata: Mapping[str, Json],
    delay: float | None,
    request: tuple[str, str] | None,
) -> str:
    """Returns the id of the task that stands in for an ask. A tell has none."""
    outbox.require_room(tx, partition)
    asker = ""
    if not letter.told:
        about = {"actor": letter.actor, "key": letter.key, "handler": letter.handler, "partition": partition}
        task = TaskRecord(tx.new_id("t", home(tx)), ASK, "pending", background=True, input=about | {"sent": tx.now})
        move(task, "sleep")
        task.metadata, task.sleep = metadata, {"until": tx.now + FIRST_PROBE}
        asker = tree.create(tx, task).id
    item = {"letter": letter.to_data(), "metadata": metadata, "request": request and list(request), "asker": asker}
    outbox.post(tree, tx, partition, item | {"due": tx.now + delay if delay else 0})
    return asker


def receive(
    tree: Tree, tx: Draft, source: int, first: int, items: Sequence[Json], damage: RepertoryError | None = None
) -> list[TaskRecord]:
    """Acts on the items that are new. Returns the told messages that became dead letters at once.

    With `damage`, which is what acting on them raised, letters are refused and the rest passed over.
    """
    key = keys.memo(home(tx), "received", str(source))
    seen = (tx.get(key) or EMPTY).get("value", 0)
    refused = []
    for item in filter(None, items[max(0, seen - first) :]):
        if "letter" in item:
            refused += _admit(tree, tx, item, damage)
        elif damage is None and "reply" in item:
            _settle(tree, tx, item["asker"], item["reply"])
        elif damage is None:
            _withdraw(tree, tx, item["withdrawal"])
    if first + len(items) > seen:
        tx.put(key, {"value": first + len(items)})
    return refused


def answer_askers(tree: Tree, tx: Draft, message: TaskRecord) -> None:
    """The replies leave with the commit that decides the message."""
    for asker in (message.state or EMPTY).get("askers", ()):
        tx.delete(_asked_key(tx, asker))
        _reply(tree, tx, asker, _ending_of(message))
    message.state = None


def ending_in(reply: Mapping[str, Json]) -> Mapping[str, Json]:
    """The `id`, `outcome`, `result` and `error` of the message. Raises what sending it in one partition would have."""
    if "refusal" in reply:
        raise _REFUSALS.get(reply["refusal"], RepertoryError)(reply["error"])
    return reply


def asks_awaited(tree: Tree, tx: Draft, askers: Sequence[str]) -> list[Json]:
    """The asks to other partitions that the messages of these askers cannot end before."""
    rows = filter(None, tx.get_many([_asked_key(tx, each) for each in askers]))
    reached = {each for row in rows for each in tree.waits.reached(tx, row["value"], endless_only=True)}
    tasks = [tx.get_unless_damaged(keys.task(each)) for each in sorted(reached) if each[0] == "t"]
    return [
        [task.input["sent"], task.id, task.input["partition"]]
        for task in tasks
        if task is not None and task.kind == ASK and task.outcome is None
    ]


def _admit(tree: Tree, tx: Draft, item: Mapping[str, Json], refusal: RepertoryError | None) -> list[TaskRecord]:
    letter, asker, request = Letter(**item["letter"]), item["asker"], item["request"] and tuple(item["request"])
    if refusal is None:
        before = tx.new_id("t", home(tx))
        try:
            task_id = send(tree, tx, letter, item["metadata"], max(0, item["due"] - tx.now), request)
        except (LimitExceeded, RequestConflict) as error:
            refusal = error
        else:
            if asker:
                _await_reply(tree, tx, asker, task_id, is_own=task_id > before)
            return []
    if asker:
        _refuse(tree, tx, asker, refusal)
        return []
    return [turn_away(tree, tx, letter, item["metadata"], request, describe(refusal))]


def _await_reply(tree: Tree, tx: Draft, asker: str, task_id: str, *, is_own: bool) -> None:
    """A request id may have found an earlier message, which is not this asker's own."""
    if (message := tx.get(keys.task(task_id))) is None:
        _refuse(tree, tx, asker, reply_pruned(task_id))
    elif message.outcome is not None:
        _reply(tree, tx, asker, _ending_of(message))
    else:
        tx.edit_task(task_id).state = {"askers": [*(message.state or EMPTY).get("askers", ()), asker]}
        tx.put(_asked_key(tx, asker), {"value": task_id, "own": is_own})


def _withdraw(tree: Tree, tx: Draft, asker: str) -> None:
    """The ask closed a circle. It fails, and as in one partition its message has no effect."""
    if (row := tx.get(_asked_key(tx, asker))) is None:
        return
    message = tx.edit_task(row["value"])
    message.state = {"askers": [each for each in message.state["askers"] if each != asker]}
    tx.delete(_asked_key(tx, asker))
    _refuse(tree, tx, asker, circle_through(message))
    if row["own"]:
        tree.abort(tx, [message.id])


def _settle(tree: Tree, tx: Draft, asker: str, reply: Json) -> None:
    if (found := tx.get(keys.task(asker))) is None or found.outcome is not None or found.abort is not None:
        return
    if (task := tx.edit_task(asker)).status == "sleeping":
        move(task, "wake")
        task.sleep = None
    tree.decide(tx, task, "completed", reply)


def _ending_of(message: TaskRecord) -> Mapping[str, Json]:
    return {"id": message.id, "outcome": message.outcome, "result": message.result, "error": message.error}


def _refuse(tree: Tree, tx: Draft, asker: str, error: RepertoryError) -> None:
    _reply(tree, tx, asker, {"refusal": type(error).__name__, "error": str(error)})


def _reply(tree: Tree, tx: Draft, asker: str, reply: Mapping[str, Json]) -> None:
    outbox.post(tree, tx, keys.partition_of(asker), {"asker": asker, "reply": reply})


def _asked_key(tx: Draft, asker: str) -> str:
    """Holds the id of the message that the asker waits for."""
    return keys.memo(keys.home_id(tx.partition), "asked", asker)
