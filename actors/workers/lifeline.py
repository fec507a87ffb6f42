"""Ties a process group to another process: when that one ends, however it does, the group is killed."""

import contextlib
import fcntl
import os
import select
import signal
import sys
import threading

_held: set["Lifeline"] = set()


class Lifeline:
    """A pipe that nothing is written to. Its maker holds one end, and the dependent calls `tie` with the other."""

    def __init__(self) -> None:
        self.far_end, self._near_end = os.pipe()
        _held.add(self)

    def cut(self) -> None:
        if self in _held:
            _held.remove(self)
            os.close(self._near_end)


def tie(far_end: int) -> None:
    """Call it in the leader of a new process group."""
    os.set_inheritable(far_end, False)
    if sys.platform == "linux":
        # The kernel sends the signal, so it reaches even code that never lets go of the interpreter's lock.
        fcntl.fcntl(far_end, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(far_end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(far_end, fcntl.F_SETFL, os.O_ASYNC)
        watch = select.poll()
        watch.register(far_end)
        if watch.poll(0):
            kill_group(os.getpid())
    else:
        threading.Thread(target=_end_with, args=(far_end,), daemon=True).start()


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _end_with(far_end: int) -> None:
    os.read(far_end, 1)
    kill_group(os.getpid())


def _leave_to_parent() -> None:
    # A fork that kept these ends would keep the dependents alive after their holder.
    for lifeline in list(_held):
        lifeline.cut()


os.register_at_fork(after_in_child=_leave_to_parent)
