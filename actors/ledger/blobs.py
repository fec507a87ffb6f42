"""Large contents, stored once however many entries, submissions and tasks hold them, and deleted with the last."""

import hashlib
from collections import Counter
from collections.abc import Sequence

from ...storage import StorageCorrupt, keys
from ...storage.records import LargeValue, decode
from .draft import Draft
from .ledger import Ledger


def store_blob(tx: Draft, holder: str, content: str) -> str:
    """Returns the blob's id. A damaged copy is replaced, or it would fail everyone who brings the same content."""
    key = keys.blob(blob_id := hashlib.sha256(content.encode()).hexdigest())
    if tx.get_unless_damaged(keys.holders(blob_id)) is None or tx.get_unless_damaged(key) is None:
        tx.put(key, LargeValue(content))
    tx.view.cache.discard(key)
    hold_blob(tx, holder, blob_id)
    return blob_id


def hold_blob(tx: Draft, holder: str, blob_id: str) -> None:
    """A holder takes all its blobs in one commit, so the draft knows which it has."""
    if (hold := keys.holds(holder) + blob_id) not in tx.writes:
        tx.put(hold, True)
        if not tx.view.is_damaged(holders := keys.holders(blob_id)):  # Begun anew, the count would leave others out.
            tx.put(holders, (tx.get(holders) or 0) + 1)


def release_blobs(tx: Draft, holds: Sequence[str]) -> None:
    """Takes the keys of `hold` rows. A blob whose count is damaged stays, since others may need it."""
    tx.writes.update(dict.fromkeys(holds))
    for blob_id, released in Counter(map(keys.last_part, holds)).items():
        if (holders := tx.get_unless_damaged(keys.holders(blob_id))) == released:
            tx.delete(keys.holders(blob_id))
            tx.delete(keys.blob(blob_id))
        elif holders is not None:
            tx.put(keys.holders(blob_id), holders - released)


async def read_blob(ledger: Ledger, blob_id: str) -> str:
    """Straight from storage, so that it neither holds the Ledger nor takes room in its cache."""
    key = keys.blob(blob_id)
    if not (rows := await ledger.scan(key, keys.end_of(key), 1)):
        raise StorageCorrupt(f"The row {key} is missing. Unless it was deleted just now, run `repertory verify`.", key)
    return str(decode(*rows[0]).value)
