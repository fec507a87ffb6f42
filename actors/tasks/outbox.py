"""What a partition has to say to another. No commit spans two, so it is stored here and relayed in order.

Each destination has one outbox, whose items are numbered for good, so that the receiver can drop repeats by one number.
While an outbox is not empty, it has a live relay.
"""

from collections.abc import Mapping
from typing import Final

from ...storage import Json, LimitExceeded, keys
from ...storage.records import RELAY, TaskRecord
from ...storage.values import pack
from ..ledger.draft import Draft
from .tree import Tree

MAX_OUTGOING_MESSAGES: Final = 100_000

_BATCH_ITEMS: Final = 200
_BATCH_BYTES: Final = 1024 * 1024


def require_room(tx: Draft, partition: int) -> None:
    first, end = _ends(tx, partition)
    if end - first >= MAX_OUTGOING_MESSAGES:
        raise LimitExceeded(
            f"{MAX_OUTGOING_MESSAGES:,} messages are on their way to partition {partition}, which is the limit, and "
            "this one was not stored. See that a member owns that partition, and send it again later."
        )


def post(tree: Tree, tx: Draft, partition: int, item: Mapping[str, Json]) -> None:
    first, end = _ends(tx, partition)
    tx.put(_item_key(tx, partition, end), {"value": item})
    tx.put(_ends_key(tx, partition), {"value": [first, end + 1]})
    if first == end:
        tree.create(tx, new_relay(tx, partition))


def new_relay(tx: Draft, partition: int) -> TaskRecord:
    task_id = tx.new_id("t", keys.home_id(tx.partition))
    return TaskRecord(task_id, RELAY, "pending", background=True, input={"partition": partition})


def oldest(tx: Draft, partition: int) -> tuple[int, list[Json]]:
    """The number of the oldest item, and a batch from there on. A damaged item is reported, and given as None."""
    first, end = _ends(tx, partition)
    items, size = [], 0
    for number in range(first, min(end, first + _BATCH_ITEMS)):
        row = tx.get_unless_damaged(_item_key(tx, partition, number))
        items.append(row and row["value"])
        if (size := size + len(pack(row))) > _BATCH_BYTES:
            break
    return first, items


def discard(tx: Draft, partition: int, count: int) -> None:
    """The receiver has stored this many of the oldest."""
    first, end = _ends(tx, partition)
    for number in range(first, first + count):
        tx.delete(_item_key(tx, partition, number))
    tx.put(_ends_key(tx, partition), {"value": [first + count, end]})


def is_empty(tx: Draft, partition: int) -> bool:
    first, end = _ends(tx, partition)
    return first == end


def _ends(tx: Draft, partition: int) -> tuple[int, int]:
    row = tx.get(_ends_key(tx, partition))
    return (0, 0) if row is None else tuple(row["value"])


def _ends_key(tx: Draft, partition: int) -> str:
    return keys.memo(keys.home_id(tx.partition), "outbox", str(partition))


def _item_key(tx: Draft, partition: int, number: int) -> str:
    return keys.memo(keys.home_id(tx.partition), "outgoing", f"{partition}.{number}")
