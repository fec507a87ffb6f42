"""Tools with which a model finds what a compaction or a reset took out of its context."""

import json
import re
import unicodedata
from datetime import UTC, datetime
from typing import Annotated, Final

from pydantic import Field

from ..actors import Entry, Extension, NotFound, ToolContext, ToolError, tool

_EXCERPT: Final = 600
_PAGE: Final = 10_000
_SEARCHED: Final = ("user", "assistant", "tool_result", "reset", "compaction")


class HistorySearch(Extension):
    """Gives the model `search_history` and `read_history`, over its own conversation and what that inherited.

    They show only what the model has been shown before: never the app's own entries, nor cut-off answers.
    """

    def __init__(self, name: str = "history") -> None:
        super().__init__(name, tools=[search_history, read_history])


@tool(replay="safe")
async def search_history(
    ctx: ToolContext, query: str, limit: Annotated[int, Field(ge=1, le=50)] = 10, before: str | None = None
) -> str:
    """Search all earlier messages of this conversation, including those that were summarized. Newest first.

    Args:
        query: Words that must all occur in a message. Case and accents do not matter.
        limit: The most messages to show.
        before: A message's id, to see only older ones.
    """
    found: list[Entry] = []
    async for entry in ctx.chat.search(query):
        if not _was_shown(entry) or (before and entry.id >= before):
            continue
        if len(found) == limit:
            return f"{_listing(found, query)}\n\nThere are more. Search again with before={json.dumps(found[-1].id)}."
        found.append(entry)
    return _listing(found, query) or "No message has all of these words. Try fewer, or other ones."


@tool(replay="safe")
async def read_history(ctx: ToolContext, id: str, offset: Annotated[int, Field(ge=0)] = 0) -> str:
    """Read the whole of a message that search_history found.

    Args:
        id: The message's id.
        offset: The character to start at.
    """
    entry = await _in_transcript(ctx, id)
    end = offset + _PAGE
    more = f"\n\nIt goes on. Read again with offset={end}." if end < len(entry.text) else ""
    return f"{_heading(entry)}\n{entry.text[offset:end]}{more}"


async def _in_transcript(ctx: ToolContext, entry_id: str) -> Entry:
    # The id comes from a model, so it is looked for in this transcript and not in the whole store.
    try:
        older = await anext(ctx.chat.entries(before=entry_id, reverse=True), None)
        entry = await anext(ctx.chat.entries(after=older), None)
    except NotFound:
        entry = None
    if entry is None or entry.id != entry_id or not _was_shown(entry):
        raise ToolError(f"This conversation has no message {entry_id[:80]}. Use an id from search_history.")
    return entry


def _was_shown(entry: Entry) -> bool:
    if entry.kind == "tool_result":
        return entry.data["name"] not in (search_history.name, read_history.name)  # Or each search would find the last.
    return entry.kind in _SEARCHED and entry.error is None


def _listing(entries: list[Entry], query: str) -> str:
    return "\n\n".join(f"{_heading(each)}\n{_excerpt(each.text, query)}" for each in entries)


def _heading(entry: Entry) -> str:
    speaker = f"result of {entry.data['name']}" if entry.kind == "tool_result" else entry.kind
    return f"[{entry.id}] {speaker}, {datetime.fromtimestamp(entry.time, UTC):%Y-%m-%d %H:%M} UTC"


def _excerpt(text: str, query: str) -> str:
    """The text around the query's longest word, which is likely its rarest."""
    word = max(re.findall(r"\w+", _without_accents(query)), key=len, default="")
    found = re.search(re.escape(word), _without_accents(text), re.IGNORECASE)
    start = max(0, min((found.start() if found else 0) - _EXCERPT // 3, len(text) - _EXCERPT))
    end = start + _EXCERPT
    return f"{'…' if start else ''}{text[start:end]}{'…' if end < len(text) else ''}"


def _without_accents(text: str) -> str:
    """Of the same length, so that a position in it is one in the text."""
    return re.sub("[\u00c0-\u024f\u1e00-\u1eff]", lambda found: unicodedata.normalize("NFD", found[0])[0], text)
