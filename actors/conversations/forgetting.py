"""An erasure takes out of the sums of usage the metadata that only the erased conversations had. The amounts stay."""

from collections.abc import AsyncIterator, Mapping
from functools import partial

from ...storage import Json, keys
from ..ledger.draft import Draft
from ..ledger.ledger import Ledger
from ..ledger.paging import indexed, records, rows_between
from .metering import DAY, daily_key
from .records import sum_usage


async def forget_metadata(ledger: Ledger, conversation_id: str, metadata: Mapping[str, Json]) -> None:
    """It must come before the conversation's submissions go, and can be done again."""
    used = {keys.tagged(*item) for item in metadata.items()}
    for prefix in (keys.members("submission", "s", conversation_id), keys.members("task", "t", conversation_id)):
        async for _, record in _under(ledger, prefix):
            tags = record and (getattr(record, "tags", None) or record.metadata)
            used.update(keys.tagged(*item) for item in (tags or {}).items())
    if not (doomed := {tag for tag in used if not await _others_have(ledger, tag)}):
        return
    for prefix in (keys.usage("by"), keys.usage("undated")):
        async for key, row in _under(ledger, prefix):
            if row and any(keys.tagged(*item) in doomed for item in row["metadata"].items()):
                await ledger.commit(partial(_file_again, key=key, doomed=doomed), new_work=True)


def _under(ledger: Ledger, prefix: str) -> AsyncIterator[tuple[str, Json]]:
    return rows_between(ledger, prefix, keys.end_of(prefix))


async def _others_have(ledger: Ledger, tag: str) -> bool:
    """Whether a conversation that is still there has the value, or one of its runs."""
    for prefix in (tag, *(keys.ended("run", status, tag) for status in ("done", "failed", "aborted"))):
        async for ids in indexed(ledger, prefix):
            homes = {keys.conversation(each if each[0] == "c" else keys.conversation_of(each)) for each in ids}
            if any(not each.deleted for each in await records(ledger, list(homes))):
                return True
    return False


def _file_again(tx: Draft, key: str, doomed: set[str]) -> None:
    row = tx.get(key)
    tags = {name: value for name, value in row["metadata"].items() if keys.tagged(name, value) not in doomed}
    if key.startswith(keys.usage("undated")):
        tx.put(key, {**row, "metadata": tags})
        return
    tx.delete(key)  # Its digest would confirm a guess.
    key = daily_key(tags, keys.from_ordinal(key.split("/")[2]) * DAY)
    other = tx.get_unless_damaged(key) or {"models": {}}
    models = {name: sum_usage(other["models"].get(name, {}), usage) for name, usage in row["models"].items()}
    counts = {name: row.get(name, 0) + other.get(name, 0) for name in ("runs", "failed")}
    tx.put(key, {"metadata": tags, "models": {**other["models"], **models}, **counts})
