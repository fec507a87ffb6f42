"""Publication: who hears of a commit once it is stored."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

log = logging.getLogger("repertory")


class Publication(Protocol):
    """One stored commit. Its records belong to the Ledger and must not be changed."""

    @property
    def seq(self) -> int: ...
    @property
    def writes(self) -> Mapping[str, Any]: ...
    @property
    def events(self) -> Sequence[object]: ...
    @property
    def topics(self) -> Sequence[str]: ...


class Feed:
    def __init__(self) -> None:
        self._subscribers: tuple[Callable[[Publication], None], ...] = ()
        self.listeners: dict[str, Callable[[Publication], None]] = {}
        """By topic, what is called for each commit that announces it."""
        self._waiters: dict[str, dict[asyncio.Future[None], None]] = {}

    def subscribe(self, subscriber: Callable[[Publication], None]) -> Callable[[], None]:
        """`subscriber` is called in the Ledger, in commit order, so it must be quick. Returns its undoing."""

        def unsubscribe() -> None:
            self._subscribers = tuple(each for each in self._subscribers if each is not subscriber)

        self._subscribers += (subscriber,)
        return unsubscribe

    def publish(self, commit: Publication) -> None:
        for subscriber in self._subscribers:
            try:
                subscriber(commit)
            except Exception:
                log.exception("A subscriber raised, and missed commit %d", commit.seq)
        for topic in commit.topics:
            if topic in self._waiters:
                self.announce(topic)
            if topic in self.listeners:
                self.listeners[topic](commit)

    def watch(self, topics: Iterable[str], waiter: "asyncio.Future[None]") -> None:
        for topic in topics:
            self._waiters.setdefault(topic, {})[waiter] = None

    def unwatch(self, topics: Iterable[str], waiter: "asyncio.Future[None]") -> None:
        for topic in topics:
            if (waiters := self._waiters.get(topic)) is not None:
                waiters.pop(waiter, None)
                if not waiters:
                    del self._waiters[topic]

    def announce(self, topic: str) -> None:
        for waiter in self._waiters.pop(topic, ()):
            if not waiter.done():
                waiter.set_result(None)

    def announce_all(self) -> None:
        for topic in list(self._waiters):
            self.announce(topic)
