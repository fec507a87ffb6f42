"""The listings that span partitions."""

import asyncio
import heapq
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, Final

from ...actors import InvalidInput
from ...actors.hosting import activity_cursor
from ...storage import keys

Page = dict[str, Any]
Fetch = Callable[[int, Mapping[str, str]], Awaitable[Page]]
"""Gets a partition's page, with these parameters over the request's own."""

_CURSOR: Final = "from."
_NOT_A_CURSOR: Final = "In a cluster, a listing goes on only from a page's `next`. Pass that as `after`."


async def in_turn(fetch: Fetch, partitions: int, after: str | None, limit: int) -> Page:
    """One partition's items after another's. The cursor is a partition, and the `next` of its last page."""
    number, _, position = ("0" if after is None else after).partition("-")
    if number not in map(str, range(partitions)):
        raise InvalidInput(_NOT_A_CURSOR)
    items: list[Page] = []
    for partition in range(int(number), partitions):
        if len(items) == limit:
            return {"items": items, "next": str(partition)}
        page = await fetch(partition, {"limit": str(limit - len(items))} | ({"after": position} if position else {}))
        items, position = items + page["items"], ""
        if page["next"]:
            return {"items": items, "next": f"{partition}-{page['next']}"}
    return {"items": items, "next": None}


async def conversations(fetch: Fetch, partitions: int, after: str | None, limit: int, *, reverse: bool) -> Page:
    """Merged by the time of creation. The cursor holds the last id that was passed in each partition."""
    passed = _positions(after, partitions)
    pages = await all_of([fetch(each, {"after": passed[each]} if passed[each] else {}) for each in range(partitions)])
    left = [len(page["items"]) for page in pages]
    items: list[Page] = []
    for item in heapq.merge(*(page["items"] for page in pages), key=lambda item: item["created"], reverse=reverse):
        # What a partition has beyond its page may come before this item.
        if len(items) == limit or any(page["next"] and not count for page, count in zip(pages, left, strict=True)):
            break
        items.append(item)
        passed[partition := keys.partition_of(item["id"])] = item["id"]
        left[partition] -= 1
    for partition, page in enumerate(pages):
        if page["next"] and not left[partition]:
            passed[partition] = page["next"]
    more = any(left) or any(page["next"] for page in pages)
    return {"items": items, "next": _CURSOR + ".".join(filter(None, passed)) if more else None}


async def by_activity(fetch: Fetch, partitions: int, after: str | None, limit: int) -> Page:
    """One cursor is a place in every partition."""
    pages = await all_of([fetch(each, {} if after is None else {"after": after}) for each in range(partitions)])
    return merged(pages, limit, lambda item: activity_cursor(item["active"], item["id"]), reverse=True)


def merged(pages: Sequence[Page], limit: int, cursor_of: Callable[[Page], str], *, reverse: bool) -> Page:
    """For listings in which one cursor is a place in every partition."""
    found = {cursor_of(item): item for page in pages for item in page["items"]}
    # Beyond it, some partition has not been read.
    horizon = (max if reverse else min)((page["next"] for page in pages if page["next"]), default=None)
    known = sorted(found, reverse=reverse)
    if horizon is not None:
        known = [cursor for cursor in known if (cursor >= horizon if reverse else cursor <= horizon)]
    following = known[limit - 1] if len(known) > limit else horizon
    return {"items": [found[cursor] for cursor in known[:limit]], "next": following}


async def summed_approvals(fetches: Iterable[Awaitable[Page]]) -> Page:
    counts = await all_of(list(fetches))
    return {
        "count": sum(each["count"] for each in counts),
        "more": any(each["more"] for each in counts),
        "conversations": dict(item for each in counts for item in each["conversations"].items()),
    }


def _positions(after: str | None, partitions: int) -> list[str]:
    ids = [each for each in (after or "").removeprefix(_CURSOR).split(".") if each]
    if after is not None and not (after.startswith(_CURSOR) and all(keys.is_id(each, "c") for each in ids)):
        raise InvalidInput(_NOT_A_CURSOR)
    known = {keys.partition_of(each): each for each in ids}
    return [known.get(partition, "") for partition in range(partitions)]


async def all_of(fetches: list[Awaitable[Page]]) -> list[Page]:
    tasks = list(map(asyncio.ensure_future, fetches))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
