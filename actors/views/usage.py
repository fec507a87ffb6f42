"""What was used, grouped from the sums that `conversations/metering.py` keeps."""

import json
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import Any, Final

from ...storage import Json, keys
from ..conversations.metering import DAY, HOUR, period
from ..conversations.records import sum_usage
from ..definitions.checks import checked_metadata
from ..definitions.model import Usage
from ..errors import InvalidInput
from ..ledger.ledger import Ledger
from ..ledger.paging import rows_between
from .filters import has_metadata, seconds_at

_METADATA: Final = "metadata."


@dataclass(frozen=True, slots=True, kw_only=True)
class UsageSum:
    """What one group used."""

    group: Mapping[str, Json]
    """Its value for each name in `by`. None stands for unset or unknown."""
    usage: Usage
    runs: int = 0
    """The runs that ended. They are not counted by model."""
    failed: int = 0


@dataclass(frozen=True, slots=True)
class UsageQuery:
    by: Sequence[str]
    since: float | None
    until: float | None
    metadata: Mapping[str, Json]

    @classmethod
    def of(
        cls, now: float, by: str | Iterable[str], since: object, until: object, metadata: Mapping[str, Json] | None
    ) -> "UsageQuery":
        """Checks a caller's arguments."""
        names = list(by) if isinstance(by, Iterable) and not isinstance(by, str) else [by]
        for name in names:
            if name not in ("hour", "day", "model") and not (isinstance(name, str) and _key_in(name)):
                raise InvalidInput(
                    f'Usage is grouped by "hour", "day", "model" or a key such as "metadata.tenant", not {name!r:.80}.'
                )
        times = seconds_at("since", since, now), seconds_at("until", until, now)
        query = cls(list(dict.fromkeys(names)), *times, checked_metadata(metadata))
        if query.metadata_keys and "hour" in names:
            raise InvalidInput('Usage by metadata, as a tenant\'s is, is kept by the day. Group it by "day".')
        return query

    @property
    def metadata_keys(self) -> list[str]:
        return [*self.metadata, *filter(None, map(_key_in, self.by))]


def _key_in(name: str) -> str:
    return name.removeprefix(_METADATA) if name.startswith(_METADATA) else ""


class Sums:
    """Adds up parts, which may be those of several partitions."""

    def __init__(self) -> None:
        self._groups: dict[str, tuple[Mapping[str, Json], Mapping[str, Any]]] = {}

    def add(self, group: Mapping[str, Json], amounts: Mapping[str, float]) -> None:
        key = json.dumps([[value is not None, value] for value in group.values()], sort_keys=True)
        self._groups[key] = group, sum_usage(self._groups.get(key, (group, {}))[1], amounts)

    def add_sum(self, part: UsageSum) -> None:
        self.add(part.group, {**asdict(part.usage), "runs": part.runs, "failed": part.failed})

    def in_order(self) -> list[UsageSum]:
        sums = []
        for _, (group, amounts) in sorted(self._groups.items()):
            rest = dict(amounts)
            sums.append(
                UsageSum(group=group, runs=rest.pop("runs", 0), failed=rest.pop("failed", 0), usage=Usage(**rest))
            )
        return sums


async def usage_of(ledger: Ledger, query: UsageQuery, kept_keys: Sequence[str] | None) -> list[UsageSum]:
    for key in query.metadata_keys:
        if kept_keys is not None and key not in kept_keys:  # Its sums would be empty, as if nothing had been used.
            raise InvalidInput(f"Usage is not summed by the metadata {key!r:.80}. Add it to Harness(usage_by=).")
    sums = Sums()
    async for start, row in _rows(ledger, query):
        if not has_metadata(metadata := row.get("metadata", {}), query.metadata):
            continue
        for model, usage in row["models"].items():
            sums.add(_group(query.by, start, model or None, metadata), usage)
        if "model" not in query.by and "runs" in row:
            sums.add(_group(query.by, start, None, metadata), {name: row.get(name, 0) for name in ("runs", "failed")})
    return sums.in_order()


async def _rows(ledger: Ledger, query: UsageQuery) -> AsyncIterator[tuple[datetime | None, Mapping[str, Json]]]:
    """Each with the start of its period. `since` and `until` widen to whole periods, which must be alike for all."""
    whole = DAY if query.metadata_keys else HOUR
    tagged = (keys.usage("by"), DAY) if query.metadata_keys else (keys.usage("tagged"), HOUR)
    for prefix, seconds in ((keys.usage("plain"), HOUR), tagged):
        start = prefix + period((query.since or 0) // whole * whole, seconds)
        stop = (
            keys.end_of(prefix) if query.until is None else prefix + period(-(-query.until // whole) * whole, seconds)
        )
        async for key, row in rows_between(ledger, start, stop):
            if row is not None:
                yield datetime.fromtimestamp(keys.from_ordinal(key.split("/")[2]) * seconds, UTC), row
    if query.since is None:
        async for _, row in rows_between(ledger, prefix := keys.usage("undated"), keys.end_of(prefix)):
            if row is not None:
                yield None, row


def _group(
    by: Sequence[str], start: datetime | None, model: str | None, metadata: Mapping[str, Json]
) -> dict[str, Json]:
    def value_of(name: str) -> Json:
        if name in ("hour", "day"):
            return start and start.strftime("%Y-%m-%d" if name == "day" else "%Y-%m-%dT%H:00Z")
        return model if name == "model" else metadata.get(_key_in(name))

    return {name: value_of(name) for name in by}
