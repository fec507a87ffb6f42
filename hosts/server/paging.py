"""A page of a listing, of which the caller may be allowed to see little."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Final

from .bodies import Item, Page

_MOST_EXAMINED: Final = 2000


async def page_of(
    found: AsyncIterator[Item],
    limit: int,
    cursor_of: Callable[[Item], str],
    may_read: Callable[[Item], Awaitable[bool]],
) -> Page[Item]:
    items: list[Item] = []
    examined, last = 0, None
    async for item in found:
        if len(items) == limit or examined == _MOST_EXAMINED:
            return Page(items=items, next=last)
        examined, last = examined + 1, cursor_of(item)
        if await may_read(item):
            items.append(item)
    return Page(items=items)
