"""Takes commits to the views that somebody watches. A harness with no watcher has no hub, and pays nothing.

All watchers of a view share one projection and one backlog of frames, and each holds only its place in that backlog.
So a commit costs the Ledger the same for one watcher as for thousands, and a stalled one holds no memory.
"""

import asyncio
import contextvars
from collections import deque
from collections.abc import Hashable
from typing import Final

from ...storage import keys
from ..errors import NotFound
from ..ledger.feed import Publication, log
from ..ledger.ledger import Ledger
from .frames import Frame
from .projection import EVERYTHING, Projection

BACKLOG: Final = 100

_LEDGER_ENDED: Final = ("views",)
"""Topics that no commit announces. Only the end of the Ledger wakes their waiters."""

_hubs: dict[Ledger, "Hub"] = {}


class Channel:
    """One view, and its latest frames."""

    def __init__(self, hub: "Hub", projection: Projection) -> None:
        self.projection = projection
        self.subjects: set[str] = set()
        self.watchers = 0
        self.count = 0
        """Frames so far."""
        self.error: Exception | None = None
        self._hub = hub
        self._frames: deque[Frame] = deque(maxlen=BACKLOG)
        self._whole: Frame | None = None
        self._seq = 0
        self.changed = asyncio.Event()
        self._loading = hub.ledger.loop.create_task(self._load(), context=contextvars.Context())

    async def _load(self) -> None:
        missed: list[Publication] = []
        unsubscribe = self._hub.ledger.feed.subscribe(missed.append)
        try:
            self._seq = await self.projection.load()
            for commit in missed:
                if commit.seq > self._seq:
                    self.projection.apply(commit)
                    self._seq = commit.seq
            self._whole = Frame(self._seq, self.projection.frame(self._seq).view)
            self._hub.take_subjects(self)
            self._wake()
        except Exception as error:
            self.end(error)
        finally:
            unsubscribe()

    def follow(self, commit: Publication) -> None:
        projection = self.projection
        projection.apply(commit)
        self._hub.take_subjects(self)
        if projection.ops or projection.events:
            self._frames.append(projection.frame(commit.seq))
            self.count += 1
            self._wake()

    def frame_after(self, seen: int | None) -> tuple[int, Frame] | None:
        """The next frame for a watcher that has had `seen` of them, and its new count. If none, wait for `changed`."""
        if self._whole is None or seen == self.count:
            if self.error is not None:
                raise type(self.error)(*self.error.args) from self.error
            return None
        if seen is not None and self.count - seen <= len(self._frames):
            return seen + 1, self._frames[seen - self.count]
        if self._frames and self._whole.seq != self._frames[-1].seq:
            self._whole = Frame(self._frames[-1].seq, self._frames[-1].view)
        return self.count, self._whole

    def end(self, error: Exception) -> None:
        if self.error is None:
            self.error = error
            self._hub.remove(self)
            self._wake()

    def leave(self) -> None:
        self.watchers -= 1
        if not self.watchers:
            self._loading.cancel()
            self.end(NotFound("Nobody watches this view."))

    def _wake(self) -> None:
        # Waking takes time for each watcher, so it is done off the Ledger.
        changed, self.changed = self.changed, asyncio.Event()
        self._hub.ledger.loop.call_soon(changed.set)


class Hub:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.channels: dict[Hashable, Channel] = {}
        self._followers: dict[str, set[Channel]] = {}
        self._unsubscribe = ledger.feed.subscribe(self._publish)
        self._await_end()

    def take_subjects(self, channel: Channel) -> None:
        while channel.projection.new_subjects and channel.error is None:
            subject = channel.projection.new_subjects.pop()
            channel.subjects.add(subject)
            self._followers.setdefault(subject, set()).add(channel)

    def remove(self, channel: Channel) -> None:
        del self.channels[channel.projection.key]
        for subject in channel.subjects:
            self._followers[subject].remove(channel)
            if not self._followers[subject]:
                del self._followers[subject]
        if not self.channels:
            self._unsubscribe()
            self.ledger.feed.unwatch(_LEDGER_ENDED, self._announced)
            del _hubs[self.ledger]

    def _publish(self, commit: Publication) -> None:
        subjects = {EVERYTHING, *map(_subject, commit.writes)}
        for channel in {each for subject in subjects for each in self._followers.get(subject, ())}:
            try:
                channel.follow(commit)
            except Exception as error:  # Its watchers must not go on with a view that has missed a commit.
                if not isinstance(error, NotFound):
                    log.exception("A view failed at commit %d", commit.seq)
                channel.end(error)

    def _await_end(self) -> None:
        def announced(_: object) -> None:
            if self.ledger.error is not None:
                for channel in list(self.channels.values()):
                    channel.end(self.ledger.failure())
            elif self.channels:
                self._await_end()

        self._announced: asyncio.Future[None] = self.ledger.loop.create_future()
        self._announced.add_done_callback(announced)
        self.ledger.feed.watch(_LEDGER_ENDED, self._announced)


def join(projection: Projection) -> Channel:
    """The channel of this view, with one more watcher, who must `leave` it."""
    ledger = projection.engine.ledger
    ledger.check()
    hub = _hubs.get(ledger) or _hubs.setdefault(ledger, Hub(ledger))
    if projection.key not in hub.channels:
        hub.channels[projection.key] = Channel(hub, projection)
    channel = hub.channels[projection.key]
    channel.watchers += 1
    return channel


def _subject(key: str) -> str:
    family, _, rest = key.partition("/")
    if family in ("task", "submission"):
        return keys.conversation_of(rest)
    if family in ("conversation", "child") or key.startswith("document/c"):
        return rest.partition("/")[0]
    return key
