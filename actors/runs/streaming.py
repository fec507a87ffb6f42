"""Streamed progress: a model's partial answer and a tool's output, committed as appended pieces."""

from __future__ import annotations

import asyncio
import io
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Final, Literal, TypeAlias

from ...storage import keys
from ...storage.values import MAX_VALUE_BYTES, clean_text
from ..conversations.events import Streamed
from ..conversations.progress import Channel, clear_streamed
from ..definitions.screen import Screen
from ..engine import Attempt
from ..ledger.draft import Draft

Piece: TypeAlias = tuple[Channel, str]

MAX_OUTPUT_LINES: Final = 2000
MAX_OUTPUT_BYTES: Final = 50 * 1024
COMMIT_INTERVAL: Final = 0.1
OUTPUT_BYTES_PER_SECOND: Final = 100 * 1024

_LIMITS: Final = f"{MAX_OUTPUT_LINES:,} lines or {MAX_OUTPUT_BYTES // 1024} KiB"


def keep_head(text: str) -> str:
    """Clean text within the limits of a tool's result."""
    if len(text) < MAX_OUTPUT_LINES:
        return clean_text(text)
    whole = clean_text(text[: MAX_OUTPUT_BYTES + 1])
    kept = whole.encode()[:MAX_OUTPUT_BYTES].decode(errors="ignore")
    if kept.count("\n", 0, -1) >= MAX_OUTPUT_LINES:
        kept = "\n".join(kept.split("\n")[:MAX_OUTPUT_LINES])
    uncut = kept == whole and len(text) <= MAX_OUTPUT_BYTES + 1
    return kept if uncut else f"{kept}\n[Output cut: only its first {_LIMITS} are kept.]"


def keep_tail(text: str) -> str:
    whole = clean_text(text[-MAX_OUTPUT_BYTES - 1 :])
    kept = whole.encode()[-MAX_OUTPUT_BYTES:].decode(errors="ignore")
    if kept.count("\n", 0, -1) >= MAX_OUTPUT_LINES:
        kept = "\n".join(kept.split("\n")[-MAX_OUTPUT_LINES - kept.endswith("\n") :])
    return kept if kept == whole else f"[Output cut: only its last {_LIMITS} are kept.]\n{kept}"


class _Streamer(ABC):
    """Commits what has come in, with one commit in flight and a pause after each."""

    __slots__ = ("_attempt", "_busy", "_closed", "_half")

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._busy = False
        self._closed = False
        self._half = ""

    def close(self) -> None:
        """What is not yet committed is left to the step's own commit."""
        self._closed = True

    @abstractmethod
    def _take(self) -> tuple[Sequence[Piece], bool, float]:
        """The pieces, whether they replace the stored ones, and the pause to follow. With none, clears `_busy`."""

    def _whole_characters(self, text: str) -> str:
        """Holds back the first half of a surrogate pair until the second comes."""
        text, self._half = self._half + text, ""
        if "\ud800" <= text[-1:] <= "\udbff":
            text, self._half = text[:-1], text[-1]
        return clean_text(text)

    def _flush(self) -> None:
        attempt, ledger = self._attempt, self._attempt.engine.ledger
        if self._closed or attempt.ended or ledger.error is not None:
            return
        pieces, replaces, pause = self._take()
        if not pieces:
            return

        def store(tx: Draft) -> None:
            if self._closed or not attempt.is_current(tx):
                return
            task = tx.edit_task(attempt.task.id)
            if replaces:
                clear_streamed(tx, task)
            for channel, text in pieces:
                tx.put(keys.piece(task.id, task.pieces), (channel, text))
                tx.events.append(Streamed(task.conversation, task.id, channel, text))
                task.pieces += 1

        def stored(future: asyncio.Future[None]) -> None:
            if future.exception() is None:
                ledger.loop.call_later(pause, self._flush)

        ledger.commit(store, needs=[keys.task(attempt.task.id)], insistent=True).add_done_callback(stored)


class PartialAnswer(_Streamer):
    __slots__ = ("_room", "_unsent")

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._unsent: dict[Channel, list[str]] = {}
        self._room = MAX_VALUE_BYTES // 4
        """In characters. An abort stores what was shown as one entry."""

    def emit(self, channel: Literal["text", "thinking"], text: str) -> None:
        self._room -= len(text)
        if not self._closed and self._room > 0 and (text := self._whole_characters(text)):
            self._unsent.setdefault(channel, []).append(text)
            if not self._busy:
                self._busy = True
                self._attempt.engine.ledger.loop.call_soon(self._flush)

    def _take(self) -> tuple[Sequence[Piece], bool, float]:
        unsent, self._unsent = self._unsent, {}
        self._busy = bool(unsent)
        return [(channel, "".join(texts)) for channel, texts in unsent.items()], False, COMMIT_INTERVAL


class ToolOutput(_Streamer):
    """Keeps the end of what is printed, as a person would see it, unless code wants the `whole` of it as it came.

    Watchers get it as it came. Any thread may print.
    """

    __slots__ = ("_cut", "_length", "_lock", "_parts", "_screen", "_scrolled", "_sent", "_whole")

    def __init__(self, attempt: Attempt, *, whole: bool) -> None:
        super().__init__(attempt)
        self._whole = io.StringIO() if whole else None
        self._lock = threading.Lock()
        self._parts: list[str] = []
        self._length = 0
        self._sent = 0
        self._cut = False
        self._screen = Screen()
        self._scrolled = ""

    def print(self, text: str) -> None:
        with self._lock:
            if self._closed or self._attempt.ended or not (text := self._whole_characters(text)):
                return
            if self._whole is not None and self._whole.tell() <= MAX_VALUE_BYTES:  # Past that, it is refused.
                self._whole.write(text)
            if scrolled := self._screen.write(text):
                self._scrolled = (self._scrolled + scrolled)[-MAX_OUTPUT_BYTES - 1 :]
            self._parts.append(text)
            self._length += len(text)
            if self._length > 2 * MAX_OUTPUT_BYTES:
                # One character more than fits, so that `keep_tail` sees that there was more.
                tail = "".join(self._parts)[-MAX_OUTPUT_BYTES - 1 :]
                self._parts, self._length, self._sent, self._cut = [tail], len(tail), 0, True
            if not self._busy:
                self._busy = True
                self._attempt.engine.ledger.loop.call_soon_threadsafe(self._flush)

    def text(self) -> str:
        with self._lock:
            if self._whole is not None:
                return self._whole.getvalue() + clean_text(self._half)
            return keep_tail(self._scrolled + self._screen.text + self._half) if self._parts or self._half else ""

    def _take(self) -> tuple[Sequence[Piece], bool, float]:
        with self._lock:
            text, replaces = "".join(self._parts[self._sent :]), self._cut
            self._sent, self._cut, self._busy = len(self._parts), False, bool(text)
        pause = max(COMMIT_INTERVAL, len(text.encode()) / OUTPUT_BYTES_PER_SECOND)
        return [("output", text)] if text else [], replaces, pause
