"""What a worker does: it passes calls to a fork of itself, kills that when told to, and says how it died.

No tool's code runs here, so the worker always answers, and the host gets only whole frames.
"""

import asyncio
import contextlib
import faulthandler
import gc
import logging
import os
import re
import signal
import socket
import sys
import tempfile
import time
import traceback
from itertools import groupby
from typing import Final, NoReturn

from .link import HEADER, Kind, Link
from .process_groups import ParentPipe, die_with_parent, kill_group
from .runner import serve

OUT_OF_REACH_SECONDS: Final = 4
"""Less than the host waits, so that a call on a machine that is cut off has ended before it runs elsewhere."""

# As they were before Thespian changed them.
_ENVIRONMENT: Final = dict(os.environ)
_LOGGING: Final = (logging.root, logging.Logger.manager)

_MEANINGS: Final = {
    signal.SIGSEGV: "crashed with a segmentation fault (SIGSEGV)",
    signal.SIGKILL: "was killed (SIGKILL), by a person or for lack of memory",
}


async def relay_calls(host: str | tuple[str, int], secret: str, ticket: str) -> None:
    link, _ = await Link.connect(host, secret, {"ticket": ticket})
    link.give_up_after(OUT_OF_REACH_SECONDS)
    runner: _Runner | None = None
    try:
        while True:
            kind, body = await link.receive()
            if runner is not None and (kind in (Kind.KILL, Kind.RENEW) or (kind == Kind.CALL and runner.has_ended())):
                await runner.kill()
                runner = None
            if kind == Kind.KILL:
                link.send(Kind.KILLED)
            elif kind == Kind.CALL and runner is None:
                runner = await _Runner(link).connected()
            if runner is not None:
                runner.send(kind, body)
    finally:
        link.abort()
        if runner is not None:
            await runner.kill()


class _Runner:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._calling = False
        self._spent = False
        self._status = 0
        self._exited = asyncio.Event()
        self._faults = tempfile.TemporaryFile()  # noqa: SIM115
        self._parent_pipe, (self._socket, theirs) = ParentPipe(), socket.socketpair()
        self._pid = os.fork()
        if not self._pid:
            _become_runner(theirs, self._parent_pipe.child_end, self._faults.fileno())
        theirs.close()
        os.close(self._parent_pipe.child_end)

    async def connected(self) -> "_Runner":
        reader, self._writer = await asyncio.open_unix_connection(sock=self._socket)
        self._relay = asyncio.create_task(self._pass_on(reader))
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self.has_ended)
        self.has_ended()
        return self

    def has_ended(self) -> bool:
        if not self._exited.is_set():
            pid, self._status = os.waitpid(self._pid, os.WNOHANG)
            if pid:
                kill_group(self._pid)
                with contextlib.suppress(OSError):  # What it started may have left the group, and hold the socket.
                    self._socket.shutdown(socket.SHUT_RD)
                self._exited.set()
        return self._spent or self._exited.is_set()

    def send(self, kind: Kind, body: bytes) -> None:
        self._calling |= kind == Kind.CALL
        if not self._writer.is_closing():
            self._writer.write(HEADER.pack(kind, len(body)) + body)

    async def kill(self) -> None:
        self._calling = False
        await self._end()
        await self._relay
        self._writer.transport.abort()
        self._parent_pipe.close()
        self._faults.close()

    async def _end(self) -> None:
        self._spent = True
        if not self._exited.is_set():
            os.kill(self._pid, signal.SIGKILL)
        await self._exited.wait()

    async def _pass_on(self, reader: asyncio.StreamReader) -> None:
        unread = bytearray()
        with contextlib.suppress(OSError):
            while chunk := await reader.read(256 * 1024):
                unread += chunk
                for kind, frames in groupby(_whole_frames(unread), lambda frame: frame[0]):
                    bodies = [body for _, body in frames]
                    self._calling &= kind not in (Kind.DONE, Kind.DIED)
                    self._spent |= kind == Kind.DIED
                    for body in [b"".join(bodies)] if kind == Kind.PRINT else bodies:
                        self._link.send(kind, body)
                await self._link.drain()
        await self._end()
        if self._calling:
            self._link.send(Kind.DIED, self._cause().encode())

    def _cause(self) -> str:
        code = os.waitstatus_to_exitcode(self._status)
        if code >= 0:
            return f"exited with status {code}"
        cause = _MEANINGS.get(-code) or f"was ended by signal {-code} ({signal.strsignal(-code)})"  # type: ignore[call-overload]
        trace = os.pread(self._faults.fileno(), 8192, 0).decode(errors="replace")
        place = re.search(r'File "(.*)", line (\d+) in (.*)', trace)
        return f"{cause} in {place[3]}, at {place[1]}:{place[2]}" if place else cause


def _whole_frames(unread: bytearray) -> list[tuple[Kind, bytes]]:
    frames = []
    while len(unread) >= HEADER.size:
        kind, length = HEADER.unpack_from(unread)
        if len(unread) < (end := HEADER.size + length):
            break
        frames.append((Kind(kind), bytes(unread[HEADER.size : end])))
        del unread[:end]
    return frames


def _become_runner(connection: socket.socket, parent_pipe: int, faults: int) -> NoReturn:
    """Leaves behind all that belongs to the worker and to Thespian."""
    try:
        os.setsid()
        die_with_parent(parent_pipe)
        gc.freeze()  # Collecting the worker's objects would close descriptors whose numbers the tool has by then.
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        sys.stdin = open(0, closefd=False)  # noqa: SIM115  Multiprocessing's is among the descriptors that are closed.
        del sys.argv[1:]
        for descriptor in set(map(int, os.listdir("/dev/fd"))) - {0, 1, 2, connection.fileno(), parent_pipe, faults}:
            with contextlib.suppress(OSError):
                os.close(descriptor)
        faulthandler.enable(faults, all_threads=False)
        logging.root, logging.Logger.manager = _LOGGING
        logging.Logger.root = logging.root
        logging.root.handlers.clear()  # With one, basicConfig would do nothing.
        os.environ.clear()
        os.environ.update(_ENVIRONMENT)
        time.tzset()
        serve(connection)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
