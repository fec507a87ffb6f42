"""What was used, summed by time, model and metadata in rows that no deletion reaches. `keys.usage` lists them."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Final

from ...storage import Json, keys
from ...storage.records import TaskRecord
from ...storage.values import EMPTY, pack
from ..ledger.draft import Draft
from ..ledger.ledger import Ledger
from ..tasks.tree import tags_of
from .records import add_usage, sum_usage

HOUR: Final = 3600
DAY: Final = 24 * HOUR


def period(when: float, seconds: int) -> str:
    """The number of the hour or the day, as a part of a key."""
    return keys.ordinal(max(0, int(when // seconds)))


class Meter:
    def __init__(self, ledger: Ledger, kept_keys: Sequence[str] | None) -> None:
        self._ledger = ledger
        self._kept_keys = kept_keys

    def spend(self, tx: Draft, task: TaskRecord, model: str, usage: Mapping[str, float]) -> None:
        """Charges a request to its task, to its conversation and those above it, and to the lasting sums."""
        add_usage(tx, task.conversation, usage)
        task.usage = sum_usage(task.usage, usage)
        for key, row in self._rows(tx, task):
            models = row["models"]
            tx.put(key, {**row, "models": {**models, model: sum_usage(models.get(model, EMPTY), usage)}})

    def count_run(self, tx: Draft, run: TaskRecord) -> None:
        """An answer's commit writes these rows anyway."""
        counts = {"runs": 1, "failed": 1} if run.ending == "failed" else {"runs": 1}
        for key, row in self._rows(tx, run):
            tx.put(key, {**row, **{name: row.get(name, 0) + 1 for name in counts}})

    def needs(self, task: TaskRecord) -> Sequence[str]:
        """New metadata has a row of its own. Naming it lets a whole group look for theirs in one trip."""
        conversation = self._ledger.cache.get(keys.conversation(task.conversation))
        tags = conversation and self._kept(tags_of(conversation, task))
        return (daily_key(tags, self._ledger.clock.now()),) if tags else ()

    def _rows(self, tx: Draft, task: TaskRecord) -> list[tuple[str, Mapping[str, Json]]]:
        """A damaged sum is reported and begun again, since it must not fail every later response."""
        tags = self._kept(tags_of(tx.conversation(task.conversation), task))
        hourly = keys.usage("tagged" if tags else "plain") + period(tx.now, HOUR)
        rows = [(hourly, tx.get_unless_damaged(hourly) or {"models": EMPTY})]
        if tags:
            daily = daily_key(tags, tx.now)
            rows.append((daily, tx.get_unless_damaged(daily) or {"metadata": tags, "models": EMPTY}))
        return rows

    def _kept(self, tags: Mapping[str, Json]) -> Mapping[str, Json]:
        return tags if self._kept_keys is None else {name: tags[name] for name in self._kept_keys if name in tags}


def daily_key(tags: Mapping[str, Json], when: float) -> str:
    digest = hashlib.blake2b(pack(sorted(tags.items())), digest_size=12).hexdigest()
    return f"{keys.usage('by')}{period(when, DAY)}/{digest}"
