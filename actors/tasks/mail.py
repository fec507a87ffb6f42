"""Mailboxes: queues of rows, so that neither end of a long one rewrites the rest. Their owner is a task or an actor."""

from ...storage import Json, keys
from ..ledger.draft import Draft


def ends_key(owner: str, name: str) -> str:
    return keys.memo(owner, "mailbox", name)


def post(tx: Draft, owner: str, name: str, item: Json) -> None:
    first, end = _ends(tx, owner, name)
    tx.put(keys.memo(owner, "mail", f"{end} {name}"), {"value": item})
    tx.put(ends_key(owner, name), {"value": [first, end + 1]})


def put_back(tx: Draft, owner: str, name: str, item: Json) -> None:
    first, end = _ends(tx, owner, name) if oldest(tx, owner, name) else (1, 1)
    tx.put(keys.memo(owner, "mail", f"{first - 1} {name}"), {"value": item})
    tx.put(ends_key(owner, name), {"value": [first - 1, end]})


def oldest(tx: Draft, owner: str, name: str) -> Json:
    """None if the mailbox is empty."""
    first, end = _ends(tx, owner, name)
    return tx.get(keys.memo(owner, "mail", f"{first} {name}"))["value"] if end else None


def take(tx: Draft, owner: str, name: str) -> Json:
    if (item := oldest(tx, owner, name)) is not None:
        first, end = _ends(tx, owner, name)
        tx.delete(keys.memo(owner, "mail", f"{first} {name}"))
        tx.put(ends_key(owner, name), {"value": [first + 1, end]} if first + 1 < end else None)
    return item


def _ends(tx: Draft, owner: str, name: str) -> tuple[int, int]:
    row = tx.get(ends_key(owner, name))
    return (0, 0) if row is None else tuple(row["value"])
