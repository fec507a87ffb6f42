"""What a forked child inherits, and must neither use nor tear down."""

import ctypes
import os
import weakref
from typing import Final

FORK_REMEDY: Final = (
    "Open it after the fork, in the one process that uses it: in the app's start-up hook, not on import as under "
    '`gunicorn --preload`. Other processes reach it through a Client. For multiprocessing, use the "spawn" method.'
)


class ProcessBound:
    """If the process forks between `bind` and `unbind`, the child's copy is `inherited`, and is never freed."""

    inherited = False

    def bind(self) -> None:
        _bound.add(self)

    def unbind(self) -> None:
        _bound.discard(self)

    def leave_to_parent(self) -> None:
        """Runs in the child, straight after the fork."""
        self.inherited = True
        # Finalizers, even those at exit, would act on the parent's files, sockets and event loop.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))


_bound: Final[weakref.WeakSet[ProcessBound]] = weakref.WeakSet()


def _leave_all_to_parent() -> None:
    for each in list(_bound):
        each.unbind()
        each.leave_to_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_all_to_parent)
