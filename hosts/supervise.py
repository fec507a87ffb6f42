"""A parent process that starts a host again when it crashes or hangs.

The parent imports none of the app. It holds the port, so connections wait out a restart and are not refused.
"""

import asyncio
import faulthandler
import logging
import os
import secrets
import select
import signal
import socket
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Final, Self

from ..actors.hosting import ParentPipe, die_with_parent, kill_group
from .reopening import Backoff

log = logging.getLogger("repertory")

CANNOT_START: Final = 2
"""The exit status of a host whose settings are wrong."""

_HANDOVER: Final = "REPERTORY_SUPERVISOR"
_STOPS: Final = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_OTHERS: Final = (signal.SIGUSR1, signal.SIGUSR2)
_LOOK: Final = 0.05
_BEAT: Final = 0.2
_IMPORT_SECONDS: Final = 60.0
_STACK_DUMP_SECONDS: Final = 2.0


class Supervisor:
    """Runs `command`, which calls `Supervised.find()`, until a signal stops it or it fails too often in a row."""

    def __init__(self, command: Sequence[str], listener: socket.socket, *, hang_timeout: float, max_restarts: int):
        self._command, self._listener = command, listener
        self._hang_timeout, self._max_restarts = hang_timeout, max_restarts
        self._token = secrets.token_urlsafe(24)
        self._host: subprocess.Popen[bytes] | None = None
        self._stopping = False
        self._worked = 0.0
        """The seconds from the latest host's first beat to its last. The time that it hung does not speak for it."""

    def run(self) -> int:
        """Returns the exit status. Call it in the main thread."""
        for number in (*_STOPS, *_OTHERS):
            if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN):  # As under nohup.
                signal.signal(number, self._pass_on)
        backoff = Backoff()
        while not self._stopping:
            status = self._run_host()
            if self._stopping or (status == CANNOT_START and not backoff.failures):
                return status if status >= 0 else 128 - status
            delay = backoff.failed(self._worked)
            how = f"exited with {status}" if status >= 0 else f"was ended by a signal ({signal.strsignal(-status)})"
            if backoff.failures > self._max_restarts:
                log.error(
                    "The host %s. Giving up after %d restarts in a row: mend the cause above. All work is stored.",
                    *(how, self._max_restarts),
                )
                return 1
            log.warning("The host %s. It starts again in %.1f s.", how, delay)
            due = time.monotonic() + delay
            while not self._stopping and time.monotonic() < due:
                time.sleep(_LOOK)
        return 0

    def _pass_on(self, number: int, frame: object) -> None:
        self._stopping |= number in _STOPS
        if self._host is not None:
            self._host.send_signal(number)

    def _run_host(self) -> int:
        parent_pipe, (pulse, heart) = ParentPipe(), os.pipe()
        handed = (self._listener.fileno(), parent_pipe.child_end, heart)
        environment = {**os.environ, _HANDOVER: " ".join([*map(str, handed), self._token])}
        # In a session of its own, it gets a Ctrl-C once, from here, and its group can be ended as a whole.
        self._host = host = subprocess.Popen(self._command, env=environment, pass_fds=handed, start_new_session=True)
        try:
            if self._stopping:
                host.terminate()
            if self._hangs(host, pulse):
                log.error("The host's event loop has stopped answering. Ending it, with its threads' stacks.")
                host.send_signal(signal.SIGABRT)
                with suppress(subprocess.TimeoutExpired):
                    host.wait(_STACK_DUMP_SECONDS)
        finally:
            kill_group(host.pid)
            parent_pipe.close()
            for descriptor in (parent_pipe.child_end, pulse, heart):
                os.close(descriptor)
        return host.wait()

    def _hangs(self, host: "subprocess.Popen[bytes]", pulse: int) -> bool:
        """Returns once it hangs or has ended."""
        # Looks are counted, and not the clock's time, which also passes while the whole machine is suspended.
        left, first_beat, self._worked = max(_IMPORT_SECONDS, self._hang_timeout), None, 0.0
        while host.poll() is None:
            if select.select([pulse], [], [], _LOOK)[0]:
                os.read(pulse, 4096)
                first_beat = first_beat or time.monotonic()
                left, self._worked = self._hang_timeout + _BEAT, time.monotonic() - first_beat
            elif (left := left - _LOOK) <= 0:
                return True
        return False


class Supervised:
    """The host's side. `token` stands in for a generated one, and is the same after each restart."""

    def __init__(self, handover: str) -> None:
        listener, parent_pipe, heart, self.token = handover.split()
        die_with_parent(int(parent_pipe))
        faulthandler.enable()
        self.listener = socket.socket(fileno=int(listener))
        self.listener.set_inheritable(False)
        self._heart = int(heart)
        os.set_inheritable(self._heart, False)
        os.set_blocking(self._heart, False)

    @classmethod
    def find(cls) -> Self | None:
        """None unless a supervisor started this process."""
        handover = os.environ.pop(_HANDOVER, None)
        return None if handover is None else cls(handover)

    def beat(self) -> None:
        """From now on, shows the supervisor that the running event loop turns."""
        with suppress(BlockingIOError):
            os.write(self._heart, b".")
        asyncio.get_running_loop().call_later(_BEAT, self.beat)
