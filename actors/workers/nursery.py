"""The handle of a nursery: a fresh interpreter that holds a Thespian system.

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
from .config import SECRET_VARIABLE
from .lifeline import Lifeline, kill_group

START_SECONDS: Final = 60
_PROGRAM: Final = f"import sys; sys.path[:] = sys.argv[3:]; from {__package__}.foreman import main; main()"


class NurseryFailed(RepertoryError):
    pass


@dataclass(frozen=True, slots=True)
class Plan:
    """What a nursery is told. It goes over a socket, since other users can read a command line."""

    gate: str | tuple[str, int]
    secret: str
    address: tuple[str, int] | None = None
    """In a convention, that of this system's admin. Otherwise it uses no network."""
    leader: tuple[str, int] | None = None
    epoch: str = ""
    """New with each convention, so that the frames of an earlier one are worthless."""
    announces: dict[str, Any] = field(default_factory=dict)


class Nursery:
    def __init__(
        self,
        process: asyncio.subprocess.Process,
        lifeline: Lifeline,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self._process, self._lifeline, self._reader, self._writer = process, lifeline, reader, writer
        self._ending = asyncio.create_task(self._clear_away())

    @classmethod
    async def start(cls, plan: Plan) -> Self:
        lifeline, (control, theirs) = Lifeline(), socket.socketpair()
        descriptors = (lifeline.far_end, theirs.fileno())
        with theirs, ExitStack() as on_failure:
            on_failure.callback(lifeline.cut)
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
                os.close(lifeline.far_end)
            on_failure.pop_all()
        nursery = cls(process, lifeline, reader, writer)
        try:
            nursery._send(asdict(plan))
            async with asyncio.timeout(START_SECONDS):
                ready = await nursery.news()
            if ready is None:
                raise NurseryFailed("The workers' helper process ended as it started. Its error is on stderr.")
        except BaseException:
            await nursery.close()
            raise
        return nursery

    def hire(self, ticket: str, member: str | None) -> None:
        """Has a keeper created, here or on a member of the convention. It comes to the gate with the ticket."""
        self._send({"ticket": ticket, "member": member})

    async def news(self) -> Any:
        """The foreman's next report, or None once the nursery has ended."""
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
            self._lifeline.cut()
            self._writer.close()

    def _send(self, message: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(json.dumps(message).encode() + b"\n")


def free_port(address: str) -> int:
    with socket.create_server((address, 0)) as probe:
        return int(probe.getsockname()[1])
