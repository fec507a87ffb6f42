"""Runs one script in a POSIX shell, here or behind a command prefix.

The only argument that follows the prefix is `sh`, and the script goes to its standard input. So it makes no difference
whether the prefix parses its arguments again (`ssh`) or not (`docker exec`). The script frames its output with a random
marker, which tells it from a login banner, and tells its own status from that of the prefix.

Standard input then stays open as a lifeline: however the host dies, the far end reads an end of file.
"""

import asyncio
import errno
import os
import secrets
import shlex
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from socket import socket
from typing import IO, Final, cast

CHUNK: Final = 256 * 1024
CONNECT_SECONDS: Final = 30
STOP_SECONDS: Final = 3
_STATUS_WIDTH: Final = 8

# The braces make the shell read the whole script before it runs any of it.
_FRAME: Final = """{{
[ -t 0 ] && exit
finish() {{ printf '\\036%s%-{width}s' {token} "$1"; exit; }}
printf '\\036%s' {token}
{script}
finish 0
}}
"""

_lifelines: set[IO[bytes] | socket] = set()


def _drop_lifelines() -> None:
    """A forked child must not keep its parent's commands alive."""
    with open(os.devnull, "wb") as nowhere:
        for pipe in _lifelines:
            with suppress(ValueError, OSError):  # It is closed already.
                os.dup2(nowhere.fileno(), pipe.fileno(), inheritable=False)
    _lifelines.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_lifelines)


def quote(text: str) -> str:
    if "\0" in text:
        raise ValueError("A path or a command cannot hold a NUL character.")
    return shlex.quote(text)


def failure(code: int, path: str) -> OSError:
    return OSError(code, "Not a regular file" if code == errno.EINVAL else os.strerror(code), path)


class Shell(asyncio.SubprocessProtocol):
    """A running script. It ends with `finish STATUS`, where the status is a number or the name of an errno."""

    def __init__(self, prefix: Sequence[str], subject: str) -> None:
        self.status = 0
        self._prefix = prefix
        self._subject = subject
        self._token = secrets.token_hex(12)
        self._marker = b"\x1e" + self._token.encode()
        self._stdout = asyncio.StreamReader(CHUNK)
        self._unread = b""
        self._stderr = b""
        self._stderr_closed = asyncio.Event()
        self._writable = asyncio.Event()
        self._writable.set()
        self._stopping = False
        self._exited = asyncio.Event()

    @classmethod
    @asynccontextmanager
    async def start(
        cls,
        prefix: Sequence[str],
        script: str,
        subject: str,
        *,
        variables: Mapping[str, str],
        cleans_up: bool = True,
    ) -> AsyncIterator["Shell"]:
        """Starts a script, whose errors are about the path `subject`. Leaving waits for one that `cleans_up`."""
        self = cls(prefix, subject)
        try:
            # In a session of its own, a Ctrl-C meant for the host cannot kill the script before it has cleaned up.
            await asyncio.get_running_loop().subprocess_exec(
                lambda: self, *prefix, "sh", env=variables, start_new_session=True
            )
        except (FileNotFoundError, PermissionError) as error:
            raise ConnectionError(f"Cannot start `{error.filename}`: {error.strerror}.") from None
        lifeline = self._stdin.get_extra_info("pipe") or self._stdin.get_extra_info("socket")
        _lifelines.add(lifeline)
        try:
            await self._begin(script)
            try:
                yield self
            finally:
                if cleans_up:
                    await self._stop()
        finally:
            _lifelines.discard(lifeline)
            self._process.close()
            await _wait_at_most(STOP_SECONDS, self._exited)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._process = cast(asyncio.SubprocessTransport, transport)
        self._stdin = cast(asyncio.WriteTransport, self._process.get_pipe_transport(0))
        self._stdout_pipe = cast(asyncio.ReadTransport, self._process.get_pipe_transport(1))
        self._stdout.set_transport(self._stdout_pipe)

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == 2:
            self._stderr = (self._stderr + data)[-2000:]
        elif not self._stopping:
            self._stdout.feed_data(data)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        (self._writable.set, self._stdout.feed_eof, self._stderr_closed.set)[fd]()

    def process_exited(self) -> None:
        self._exited.set()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    async def send(self, data: bytes) -> bool:
        """Writes to the script's input. False if it no longer reads."""
        if self._stdin.is_closing():
            return False
        self._stdin.write(data)
        await self._writable.wait()
        return True

    def end_input(self) -> None:
        self._stdin.close()

    async def output(self) -> AsyncGenerator[bytes, None]:
        """What the script prints. Afterwards `status` is set, or the script's failure is raised."""
        async for chunk in self._until_marker():
            yield chunk
        while len(self._unread) < _STATUS_WIDTH:
            await self._receive()
        status = self._unread[:_STATUS_WIDTH].decode().strip()
        if status == "EIO":
            raise OSError(errno.EIO, await self._complaint(), self._subject)
        if not status.isdigit():
            raise failure(getattr(errno, status), self._subject)
        self.status = int(status)

    async def _until_marker(self) -> AsyncGenerator[bytes, None]:
        while True:
            before, found, after = self._unread.partition(self._marker)
            if not found:
                # Only what may be the start of a marker is held back, so that output streams.
                start = before.rfind(self._marker[:1], -len(self._marker))
                if start >= 0 and self._marker.startswith(before[start:]):
                    before, after = before[:start], before[start:]
            self._unread = after
            if before:
                yield before
            if found:
                return
            await self._receive()

    async def _receive(self) -> None:
        chunk = await self._stdout.read(CHUNK)
        if not chunk:
            raise ConnectionError(f"{self._name} ended early: {await self._complaint()}")
        self._unread += chunk

    @property
    def _name(self) -> str:
        # The prefix's other words may hold a password.
        return f"The shell behind `{self._prefix[0]}`" if self._prefix else "The shell"

    async def _complaint(self) -> str:
        await _wait_at_most(1, self._stderr_closed)
        return self._stderr.decode(errors="replace").strip() or "it gave no reason."

    async def _begin(self, script: str) -> None:
        framed = _FRAME.format(token=self._token, width=_STATUS_WIDTH, script=script)
        advice = "A prefix must run a command with no prompt and no terminal, and pass its input on (docker exec -i)."
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                await self.send(framed.encode(errors="surrogateescape"))
                async for _banner in self._until_marker():
                    pass
        except TimeoutError:
            raise ConnectionError(f"{self._name} did not answer in {CONNECT_SECONDS} s. {advice}") from None
        except ConnectionError as error:
            raise ConnectionError(f"{error}\n{advice}") from None

    async def _stop(self) -> None:
        """Cuts the lifeline, and lets the script clean up. What it still prints is dropped."""
        self._stopping = True
        self._stdout_pipe.resume_reading()
        self.end_input()
        await _wait_at_most(STOP_SECONDS, self._exited)


async def _wait_at_most(seconds: float, event: asyncio.Event) -> None:
    # On Python 3.11, `wait_for` drops a cancellation that comes together with the event.
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
