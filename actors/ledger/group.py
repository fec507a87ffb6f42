"""Group commit: many changes, one storage transaction."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Final

from msgspec import Struct, field

from ...storage import NotStorable, StorageCorrupt, StorageRejected, keys
from ...storage.large_fields import set_apart
from ...storage.records import ENCODERS, LARGE_BYTES, MESSAGE, Entry, LargeValue, TaskRecord
from ...storage.values import packers
from .draft import Draft
from .ledger import Ledger
from .messages import Commit
from .view import View, remember

SMALL_GROUP: Final = 64
"""For storage that commits inline. It bounds how long the loop is held, and keeps the work in the processor's cache."""

LARGE_GROUP: Final = 256
"""For storage that is waited for, where each commit costs an fsync or a round trip."""


class Verdict(Struct):
    """What came of one change. `draft` is set if it wrote something."""

    commit: Commit
    result: Any = None
    error: BaseException | None = None
    draft: Draft | None = None


class Group(Struct):
    view: View
    seq: int
    verdicts: list[Verdict] = field(default_factory=list)
    batch: dict[str, bytes | None] = field(default_factory=dict)
    rejection: StorageRejected | None = None
    waited: bool = False
    """Whether the event loop had a turn while it was being stored. Only a large group looks."""

    def adopt(self, ledger: Ledger) -> None:
        """Makes the stored writes the committed state in memory, but for index rows, which are only scanned."""
        cache, batch = ledger.cache, self.batch
        for key, value in self.view.writes.items():
            if value is not None and value is not True and not _seldom_read(value):
                remember(cache, key, value, len(batch[key] or b""))
            elif key in cache:
                cache.discard(key)
        ledger.seq = self.seq


def _seldom_read(value: object) -> bool:
    """Model contexts hold the transcript, and few ask how a finished call ended.

    The pieces of a stream, which are tuples, are read back only after it is cut off.
    """
    if type(value) is Entry:
        return value.kind != "assistant" or "calls" in value.data
    if type(value) is TaskRecord:
        return value.status == "terminal" and value.kind.startswith("repertory.") and value.kind != MESSAGE
    return type(value) is tuple or type(value) is LargeValue


async def store_group(ledger: Ledger, commits: Sequence[Commit], *, wary: bool = False) -> Group:
    """Runs the changes in order, each seeing those before, and stores what they wrote. Raising poisons the Ledger."""
    group = Group(View(ledger.reader, ledger.cache, ledger.report_damage), ledger.seq)
    if missing := group.view.missing([key for commit in commits for key in commit.needs]):
        with contextlib.suppress(StorageCorrupt):  # The change that reads the damaged row will get the error.
            await group.view.load(missing)
    for commit in commits:
        # Most changes find all in memory, so only one that has missed gets a stack of its own.
        if (verdict := _run(ledger, group, commit, wary)) is None:
            try:
                verdict = await group.view.patiently(partial(_run, ledger, group, commit, wary))
            except StorageCorrupt as error:
                verdict = Verdict(commit, error=error)
        assert verdict is not None
        group.verdicts.append(verdict)
    if group.view.writes:
        try:
            group.batch = _encoded(group.view.writes)
        except NotStorable:
            if wary:
                raise
            # Encoding each change by itself costs more, but fails only the one that is to blame.
            return await store_group(ledger, commits, wary=True)
        for key, value in group.view.writes.items():
            if type(value) is TaskRecord and (value.apart or len(group.batch[key] or b"") > LARGE_BYTES):
                group.batch.update(set_apart(value))
        group.batch[keys.CLOCK] = packers.pack({"seq": group.seq, "next": next(ledger.numbers)})
        next_turn = ledger.loop.call_soon(setattr, group, "waited", True) if len(commits) >= SMALL_GROUP else None
        try:
            await ledger.storage.commit(group.batch)
        except StorageRejected as error:
            group.rejection = error
        if next_turn is not None:
            next_turn.cancel()
    return group


def _encoded(writes: Mapping[str, Any]) -> dict[str, bytes | None]:
    pack = packers.pack
    try:
        return {key: None if value is None else ENCODERS.get(type(value), pack)(value) for key, value in writes.items()}
    except (TypeError, ValueError, OverflowError) as error:
        raise NotStorable(f"The change holds a value that is not JSON data, and nothing was stored: {error}") from None


def _run(ledger: Ledger, group: Group, commit: Commit, wary: bool) -> Verdict | None:
    """None if the change missed a row."""
    group.view.missed = False
    draft = Draft(group.view, group.seq + 1, ledger.clock.now(), ledger.partition, ledger.numbers)
    try:
        result = commit.change(draft)
        if draft.tasks:
            draft.index_tasks()
        if wary:
            _encoded(draft.writes)
    except (StopIteration, asyncio.CancelledError, SystemExit, GeneratorExit) as error:
        # A future cannot carry these to the caller as they are.
        wrapped = RuntimeError(f"The change raised {type(error).__name__}")
        wrapped.__cause__ = error
        return None if group.view.missed else Verdict(commit, error=wrapped)
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        return None if group.view.missed else Verdict(commit, error=error)
    if group.view.missed:
        return None
    if not draft.writes:
        return Verdict(commit, result)
    group.view.writes.update(draft.writes)
    group.seq += 1
    return Verdict(commit, result, None, draft)
