"""The writer's lock on a store in files."""

from pathlib import Path

from filelock import FileLock, Timeout


class WriterLock:
    """Held on a file of its own, since closing any descriptor of a database drops SQLite's locks on it.

    The system releases it when the process dies, and child processes do not inherit it.
    """

    def __init__(self, path: Path) -> None:
        self._lock = FileLock(path, mode=0o600, thread_local=False)

    async def try_acquire(self) -> bool:
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            return False
        return True

    def release(self) -> None:
        self._lock.release()
