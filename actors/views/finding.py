"""Finding conversations: by how lately they were active, and by what was said in them."""

import re
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import aclosing
from typing import Final

from ...storage import Entry, Json, StorageCorrupt, keys
from ...storage.search import search_entries
from ..errors import InvalidInput
from ..ledger.ledger import Ledger
from ..ledger.paging import pages, records
from .infos import ConversationInfo, conversation_info

_CURSOR: Final = re.compile(r"[0-9a-f]{2,16}\.\w{1,64}", re.ASCII)


def activity_cursor(active: float, conversation_id: str) -> str:
    """Cursors sort as their conversations do, across partitions too."""
    return f"{keys.millisecond(active)}.{conversation_id}"


async def by_activity(
    ledger: Ledger, metadata: Mapping[str, Json], after: str | None
) -> AsyncIterator[ConversationInfo]:
    if after is not None and not _CURSOR.fullmatch(after):
        raise InvalidInput(f"`after` takes the `next` of the page before, not {after!r:.80}.")
    prefix = keys.by_activity(*next(iter(metadata.items()), ()))
    async for rows in pages(ledger, prefix, after and prefix + after.replace(".", "/"), reverse=True):
        listed = {key for key, _ in rows}
        for record in await records(ledger, [keys.conversation(keys.last_part(key)) for key, _ in rows]):
            # One that has moved since the index was read would be out of order here.
            if metadata.items() <= record.metadata.items() and not listed.isdisjoint(record.activity_indexes()):
                yield conversation_info(record)


async def newest_matches(ledger: Ledger, conversation_ids: Sequence[str], query: str) -> AsyncIterator[Entry]:
    prefixes = [keys.members("entry", "e", each) for each in sorted(conversation_ids)]
    ranges = [(prefix, keys.end_of(prefix)) for prefix in prefixes]
    while ranges:
        try:
            async with aclosing(search_entries(ledger.reader, query, ranges, reverse=True)) as entries:
                entry = await anext(entries, None)
        except StorageCorrupt as error:
            around = [each for start, stop in ranges for each in _without(start, stop, error.key or "")]
            if around == ranges:
                raise
            ledger.report_damage(error)
            ranges = around
            continue
        if entry is None:
            return
        yield entry
        ranges = [each for each in ranges if each[0] < keys.members("entry", "e", entry.conversation_id)]


def _without(start: str, stop: str, key: str) -> list[tuple[str, str]]:
    return [(start, key), (keys.just_after(key), stop)] if start <= key < stop else [(start, stop)]
