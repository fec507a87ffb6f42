"""Starts and controls the helper process: a fresh interpreter that holds a Thespian system.

A fork of the host would inherit its store's lock, and multiprocessing's spawn would run the user's script again.
"""

import asyncio
import json
import os
import socket
import sys
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from typing import Any, Final, Self

from ...storage import RepertoryError
from ..definitions.workers import SECRET_VARIABLE
from .process_groups import ParentPipe, kill_group

START_SECONDS: Final = 60
_PROGRAM: Final = f"import sys; sys.path[:] = sys.argv[3:]; from {__package__}.helper_main import main; main()"


class HelperFailed(RepertoryError):
    pass


@dataclass(frozen=True, slots=True)
class HelperSettings:
    """What the helper process is told. It goes over a socket, since other users can read a command line."""

    host: str | tuple[str, int]
    """Where workers connect to."""
    secret: str
    admin: tuple[str, int] | None = None
    """Where this Thespian system listens for those of other machines. With None, it uses no network."""
    host_admin: tuple[str, int] | None = None
    epoch: str = ""
    """New with each helper process of the host, so that the frames of an earlier one are worthless."""
    announcement: dict[str, Any] = field(default_factory=dict)


class HelperProcess:
    def __init__(
        self,
        process: asyncio.subprocess.Process,
        parent_pipe: ParentPipe,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self._process, self._parent_pipe, self._reader, self._writer = process, parent_pipe, reader, writer
        self._ending = asyncio.create_task(self._clear_away())

    @classmethod
    async def start(cls, settings: HelperSettings) -> Self:
        parent_pipe, (control, theirs) = ParentPipe(), socket.socketpair()
        descriptors = (parent_pipe.child_end, theirs.fileno())
        with theirs, ExitStack() as on_failure:
            on_failure.callback(parent_pipe.close)
            try:
                reader, writer = await asyncio.open_unix_connection(sock=control)
                # Closing `control` itself would leave the loop watching a descriptor that the next socket reuses.
                on_failure.callback(writer.close)
                process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-c", _PROGRAM, *map(str, descriptors), *map(str, sys.path)),
                    stdin=asyncio.subprocess.DEVNULL,
                    env={name: value for name, value in os.environ.items() if name != SECRET_VARIABLE},
                    pass_fds=descriptors,
                    start_new_session=True,
                )
            finally:
                os.close(parent_pipe.child_end)
            on_failure.pop_all()
        helper = cls(process, parent_pipe, reader, writer)
        try:
            helper._send(asdict(settings))
            async with asyncio.timeout(START_SECONDS):
                ready = await helper.next_report()
            if ready is None:
                raise HelperFailed("The workers' helper process ended as it started. Its error is on stderr.")
        except BaseException:
            await helper.close()
            raise
        return helper

    def start_worker(self, ticket: str, machine: str | None) -> None:
        """Has a worker created, here or on a remote machine. It connects to the host with the ticket."""
        self._send({"ticket": ticket, "machine": machine})

    async def next_report(self) -> Any:
        """The spawner's next report, or None once the helper has ended."""
        try:
            return json.loads(await self._reader.readline() or "null")
        except OSError:
            return None

    async def close(self) -> None:
        if self._process.returncode is None:
            kill_group(self._process.pid)
        await asyncio.shield(self._ending)

    async def _clear_away(self) -> None:
        try:
            await self._process.wait()
        finally:
            self._parent_pipe.close()
            self._writer.close()

    def _send(self, message: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(json.dumps(message).encode() + b"\n")


def free_port(address: str) -> int:
    with socket.create_server((address, 0)) as probe:
        return int(probe.getsockname()[1])
