"""Kills a child's process group when its parent ends, however that happens."""

import contextlib
import fcntl
import os
import select
import signal
import sys
import threading

_held: set["ParentPipe"] = set()


class ParentPipe:
    """A pipe that nothing is written to. The parent holds one end, and the child gives `die_with_parent` the other."""

    def __init__(self) -> None:
        self.child_end, self._parent_end = os.pipe()
        _held.add(self)

    def close(self) -> None:
        if self in _held:
            _held.remove(self)
            os.close(self._parent_end)


def die_with_parent(child_end: int) -> None:
    """Call it in the first process of a new process group."""
    os.set_inheritable(child_end, False)
    if sys.platform == "linux":
        # The kernel sends the signal, so it reaches even code that never lets go of the interpreter's lock.
        fcntl.fcntl(child_end, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(child_end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(child_end, fcntl.F_SETFL, os.O_ASYNC)
        watch = select.poll()
        watch.register(child_end)
        if watch.poll(0):
            kill_group(os.getpid())
    else:
        threading.Thread(target=_end_with, args=(child_end,), daemon=True).start()


def kill_group(group: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)


def _end_with(child_end: int) -> None:
    os.read(child_end, 1)
    kill_group(os.getpid())


def _leave_to_parent() -> None:
    # A fork that kept these ends would keep the children alive after their parent.
    for pipe in list(_held):
        pipe.close()


os.register_at_fork(after_in_child=_leave_to_parent)
