"""Keeping a replay offline. Python tells an audit hook of each connection and program before it is started."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Final

_EVENTS: Final = {
    **dict.fromkeys(("socket.connect", "socket.sendto", "socket.sendmsg"), "the network"),
    **dict.fromkeys(("socket.getaddrinfo", "socket.gethostbyname"), "the network"),
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.fork"), "another program"),
}


class Offline(RuntimeError):
    """It is no `OSError`, which a client would try again."""


@dataclass(slots=True)
class Reach:
    """Of one tool's call."""

    is_allowed: bool
    wanted: str | None = None
    """What it was kept from."""


reach: ContextVar[Reach | None] = ContextVar("repertory_reach", default=None)
_fences: list[object] = []


@contextmanager
def fenced() -> Iterator[None]:
    """For the whole process, since the harness runs hooks and tasks in contexts of their own."""
    _listen()
    _fences.append(None)
    try:
        yield
    finally:
        _fences.pop()


def reach_for(what: str) -> None:
    """Raises, unless the code that runs may have it."""
    if _fences and not ((call := reach.get()) and call.is_allowed):
        if call:
            call.wanted = what
        raise Offline(f"A replay is offline, and this code reached for {what}. Stub it, or pass offline=False.")


@cache
def _listen() -> None:
    def audit(event: str, arguments: object) -> None:
        if _fences and event in _EVENTS:
            reach_for(_EVENTS[event])

    sys.addaudithook(audit)  # It cannot be taken away again.
