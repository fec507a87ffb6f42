"""Reads that span conversations. They go a page at a time, and report a damaged row rather than stop at it."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from typing import Any, Final

from ...storage import StorageCorrupt, keys
from ...storage.records import decode
from .ledger import Ledger

PAGE: Final = 200
_FIRST_PAGE: Final = 8


async def page(ledger: Ledger, prefix: str, after: str | None, *, reverse: bool = False) -> list[tuple[str, Any]]:
    """The next keys and values under a prefix, beyond the key `after`. The value of a damaged row is None."""
    start, stop = prefix, keys.end_of(prefix)
    if after:
        start, stop = (start, min(stop, after)) if reverse else (max(start, keys.just_after(after)), stop)
    return await _rows(ledger, start, stop, PAGE, reverse)


async def pages(
    ledger: Ledger, prefix: str, after: str | None = None, *, reverse: bool = False
) -> AsyncIterator[list[tuple[str, Any]]]:
    while rows := await page(ledger, prefix, after, reverse=reverse):
        yield rows
        if len(rows) < PAGE:
            return
        after = rows[-1][0]
        await asyncio.sleep(0)  # A back end may answer without ever yielding to the loop.


async def rows_between(
    ledger: Ledger, start: str, stop: str, *, reverse: bool = False
) -> AsyncGenerator[tuple[str, Any], None]:
    """Each key and value of a range. Pages grow, so a caller who stops early pays for little more than it took."""
    size = _FIRST_PAGE
    while rows := await _rows(ledger, start, stop, size, reverse):
        for row in rows:
            yield row
        if len(rows) < size:
            return
        start, stop = (start, rows[-1][0]) if reverse else (keys.just_after(rows[-1][0]), stop)
        size = min(4 * size, PAGE)
        await asyncio.sleep(0)


async def indexed(
    ledger: Ledger, prefix: str, after: str | None = None, *, reverse: bool = False
) -> AsyncIterator[list[str]]:
    """The ids at the ends of the keys under a prefix. The key is all that an index holds, so a damaged row counts."""
    async for rows in pages(ledger, prefix, after, reverse=reverse):
        yield [keys.last_part(key) for key, _ in rows]


async def records(ledger: Ledger, wanted: Sequence[str]) -> list[Any]:
    """Those of these rows that exist and are sound."""
    return await ledger.read(lambda tx: list(filter(None, map(tx.get_unless_damaged, wanted))), wanted)


async def _rows(ledger: Ledger, start: str, stop: str, limit: int, reverse: bool) -> list[tuple[str, Any]]:
    if start >= stop or limit <= 0:
        return []
    try:
        return [(key, decode(key, body)) for key, body in await ledger.scan(start, stop, limit, reverse=reverse)]
    except StorageCorrupt as error:
        if (damaged := error.key) is None or not start <= damaged < stop:
            raise
        ledger.report_damage(error)
    near, far = ((start, damaged), (keys.just_after(damaged), stop))[:: -1 if reverse else 1]
    rows = [*await _rows(ledger, *near, limit, reverse), (damaged, None)]
    return rows[:limit] + await _rows(ledger, *far, limit - len(rows), reverse)
