"""The routes that find conversations among all those within a caller's reach."""

import time
import unicodedata
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import partial
from typing import Annotated, Final, Literal

from fastapi import APIRouter, Query

from ...actors import ConversationInfo, NotFound
from ...actors.hosting import activity_cursor, by_activity, newest_matches
from ...extensions.approvals import Approvals
from ...storage.search import words_of
from .access import Access, RequestAccess
from .bodies import Limit, Page
from .paging import page_of

_MOST_COUNTED: Final = 1000
_BATCH: Final = 200
_SEARCH_SECONDS: Final = 1.0
_EXCERPT: Final = 120

router = APIRouter(prefix="/v1", tags=["finding"])


@dataclass(frozen=True, slots=True, kw_only=True)
class Hit(ConversationInfo):
    entry_id: str | None
    """Its newest entry that has the words."""
    excerpt: str


@dataclass(frozen=True, slots=True)
class ApprovalCount:
    count: int
    more: bool
    """Counting stopped at a thousand."""
    conversations: Mapping[str, int]
    """How many wait in each, or in its subagents."""


@router.get("/activity")
async def list_activity(access: RequestAccess, after: str | None = None, limit: Limit = 100) -> Page[ConversationInfo]:
    """The conversations that are no subagents, from the one that was active last. Pass `next` as `after`."""
    found = by_activity(access.harness, access.tenant, after)
    return await page_of(found, limit, lambda info: activity_cursor(info.active, info.id), partial(access.may, "read"))


@router.get("/search")
async def search_store(
    access: RequestAccess,
    query: Annotated[str, Query(min_length=1, max_length=1000)],
    within: Literal["text", "names"] = "text",
    after: str | None = None,
    limit: Limit = 100,
) -> Page[Hit]:
    """Newest first, those with an entry that has all the words, or with the query in their name.

    A page ends after about a second, even if it is empty. Pass `next` as `after` until there is none.
    """
    find = _in_text if within == "text" else _in_names
    items: list[Hit] = []
    deadline = time.monotonic() + _SEARCH_SECONDS
    async for batch in _batches(access.harness.conversations(metadata=access.tenant, after=after, reverse=True)):
        async for hit in find(access, [info for info in batch if await access.may("read", info)], query):
            items.append(hit)
            if len(items) == limit:
                return Page(items=items, next=hit.id)
        if len(batch) == _BATCH and time.monotonic() > deadline:
            return Page(items=items, next=batch[-1].id)
    return Page(items=items)


async def _batches(infos: AsyncIterator[ConversationInfo]) -> AsyncIterator[list[ConversationInfo]]:
    batch: list[ConversationInfo] = []
    async for info in infos:
        batch.append(info)
        if len(batch) == _BATCH:
            yield batch
            batch = []
    yield batch


async def _in_names(access: Access, infos: list[ConversationInfo], query: str) -> AsyncIterator[Hit]:
    wanted = _folded(query)
    for info in infos:
        if wanted in _folded(info.name or "") or query == info.id:
            yield _hit(info, None, "")


async def _in_text(access: Access, infos: list[ConversationInfo], query: str) -> AsyncIterator[Hit]:
    by_id = {info.id: info for info in infos}
    async for entry in newest_matches(access.harness, list(by_id), query):
        yield _hit(by_id[entry.conversation_id], entry.id, _excerpt(entry.text, words_of(query)[0]))


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _hit(info: ConversationInfo, entry_id: str | None, excerpt: str) -> Hit:
    return Hit(**{each.name: getattr(info, each.name) for each in fields(info)}, entry_id=entry_id, excerpt=excerpt)


def _excerpt(text: str, word: str) -> str:
    start = max(0, text.lower().find(word) - _EXCERPT // 5)
    return "…" * (start > 0) + " ".join(text[start : start + _EXCERPT].split()) + "…" * (start + _EXCERPT < len(text))


@router.get("/approvals/count")
async def count_approvals(access: RequestAccess) -> ApprovalCount:
    """Those that wait in conversations which the caller may read."""
    count, below = 0, Counter[str]()
    lines: dict[str, list[str]] = {}
    async for approval in Approvals.each_pending(access.harness, metadata=access.tenant):
        if (home := approval.conversation_id) not in lines:
            lines[home] = await _readable_line(access, home)
        if lines[home] and count == _MOST_COUNTED:
            return ApprovalCount(count, True, below)
        count += bool(lines[home])
        below.update(lines[home])
    return ApprovalCount(count, False, below)


async def _readable_line(access: Access, conversation_id: str | None) -> list[str]:
    """A conversation and those above it, as far as the caller may read them."""
    line = []
    with suppress(NotFound):  # It was deleted meanwhile.
        while conversation_id is not None:
            info = await (await access.harness.conversation(conversation_id, create=False)).info()
            if not await access.may("read", info):
                break
            line.append(info.id)
            conversation_id = info.parent_id
    return line
