"""Joining the partitions' answers about the history."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

from ...actors import Health, UsageSum
from ...actors.hosting import GONE, Sums, as_data
from ..client.connection import parse
from .listings import Page, merged

Join = Callable[[Sequence[Page], int], Any]
"""Takes each partition's answer, and the request's limit."""


def _newest_first(pages: Sequence[Page], limit: int) -> Page:
    return merged(pages, limit, lambda item: item["cursor"], reverse=True)


def _in_order(pages: Sequence[Page], limit: int) -> Page:
    return merged(pages, limit, lambda item: item["cursor"], reverse=False)


def _usage(pages: Sequence[Page], limit: int) -> Page:
    sums = Sums()
    for page in pages:
        for item in page["items"]:
            sums.add_sum(parse(UsageSum, item))
    return {"items": [as_data(each) for each in sums.in_order()], "next": None}


def _health(parts: Sequence[Page], limit: int) -> Any:
    return as_data(sum((Health(**each) for each in parts), Health()))


def _acted(parts: Sequence[Page], limit: int) -> Page:
    """Each partition was given all the ids, and knows only its own."""
    changed = [each for part in parts for each in part["changed"]]
    reasons = sorted((item for part in parts for item in part["skipped"].items()), key=lambda item: item[1] != GONE)
    skipped = dict(reasons)
    for each in changed:
        skipped.pop(each, None)
    return {"changed": changed, "skipped": skipped, "dry_run": parts[0]["dry_run"]}


JOINS: Final[Mapping[tuple[str, str], Join]] = {
    ("GET", "/v1/runs"): _newest_first,
    ("GET", "/v1/tasks/history"): _newest_first,
    ("GET", "/v1/actors"): _in_order,
    ("GET", "/v1/dead-letters"): _in_order,
    ("GET", "/v1/usage"): _usage,
    ("GET", "/v1/health"): _health,
    **{("POST", f"/v1/{what}/{verb}"): _acted for what in ("runs", "tasks/history") for verb in ("retry", "abort")},
    **{("POST", f"/v1/dead-letters/{verb}"): _acted for verb in ("resend", "drop")},
}
"""The routes that every partition answers, by method and path."""
