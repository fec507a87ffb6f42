"""Each partition of a cluster keeps where actors live, so that it sends messages on even when it is opened alone."""

from ...storage import StorageError, keys
from ..definitions.cluster import Placement
from ..ledger.draft import Draft
from .messages import home


def stored_placement(tx: Draft) -> Placement | None:
    row = None if tx.partition is None else tx.get_unless_damaged(_key(tx))
    return row and Placement(**row["value"])


def store_placement(placement: Placement, tx: Draft) -> None:
    if (stored := stored_placement(tx)) is None:
        home(tx)
        tx.put(_key(tx), {"value": {"partitions": placement.partitions, "pinned": dict(placement.pinned)}})
    elif stored.partitions != placement.partitions:
        raise StorageError(
            f"Partition {tx.partition} comes from a cluster of {stored.partitions} partitions, and its actors would "
            f"not be found among {placement.partitions}. Import it into a new store, with --partitions "
            f"{stored.partitions} on every member."
        )


def _key(tx: Draft) -> str:
    return keys.memo(keys.home_id(tx.partition), "cluster", "placement")
