"""What the back ends share: their options, the row checksum, waiting for the lock, and the wording of refusals."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from typing import Final, get_args
from zlib import crc32

from .errors import StorageCorrupt, StorageError, StorageFormatError, StorageLocked, StorageRejected
from .forks import FORK_REMEDY
from .protocol import Durability, Storage

FORMAT: Final = 2
"""Of every back end, and of exports."""

_LOCK_POLL_SECONDS = 0.05


def checksum(key: str, body: bytes) -> int:
    """Covers the key too, so that a sound body under the wrong key is damage."""
    return crc32(body, crc32(key.encode()))


def foreign(name: str) -> StorageFormatError:
    return StorageFormatError(
        f"{name} is not a Repertory store, or its header is damaged. It was left untouched. "
        "Check the address, or give a new one."
    )


def require_known_format(name: str, found: int) -> None:
    if found > FORMAT:
        raise StorageFormatError(
            f"{name} has format {found}, and this version of Repertory reads up to {FORMAT}. "
            "It was left untouched. Upgrade Repertory."
        )


class Backend(Storage):
    """The options of a store. `name` says where it is, and is safe to show."""

    def __init__(self, name: str, durability: Durability, lock_timeout: float, read_only: bool) -> None:
        if durability not in get_args(Durability):
            raise ValueError(f'durability must be "process" or "power", not {durability!r}.')
        if not lock_timeout >= 0:
            raise ValueError(f"lock_timeout must be zero or more seconds, not {lock_timeout!r}.")
        self.name = name
        self.durability = durability
        self.lock_timeout = lock_timeout
        self.read_only = read_only
        self._open_in: int | None = None
        """The id of the process that opened it, for as long as it is open."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    async def _wait_for_lock(self, try_lock: Callable[[], Awaitable[bool]]) -> None:
        deadline = time.monotonic() + self.lock_timeout
        while not await try_lock():
            if (left := deadline - time.monotonic()) <= 0:
                raise self._locked()
            await asyncio.sleep(min(left, _LOCK_POLL_SECONDS))

    def _locked(self) -> StorageLocked:
        return StorageLocked(
            f"Another writer has {self.name} open, and a store has one at a time. "
            "Give a web server one worker (gunicorn -w 1), or run `repertory serve` once and give each a Client. "
            "Otherwise close the other, wait for it with lock_timeout=SECONDS, or open with read_only=True."
        )

    @property
    def _is_open(self) -> bool:
        return self._open_in == os.getpid()

    def _require_closed(self) -> None:
        if self._open_in is not None:
            raise self._locked() if self._is_open else self._not_open()

    def _require_open(self) -> None:
        if not self._is_open:
            raise self._not_open()

    def _not_open(self) -> StorageError:
        if self._open_in is not None:
            return StorageError(f"{self.name} was open when the process forked, and stays the parent's. {FORK_REMEDY}")
        return StorageError(f"{self.name} is not open. Call open() first.")

    def _missing(self) -> StorageError:
        return StorageError(f"There is no store at {self.name}. Check the address: opening to read creates none.")

    def _require_writer(self) -> None:
        if self.read_only:
            raise StorageRejected(f"{self.name} was opened with read_only=True. Open it without, to write.")

    def _foreign(self) -> StorageFormatError:
        return foreign(self.name)

    def _replaced_by_old(self) -> StorageFormatError:
        return StorageFormatError(f"{self.name} was replaced by a store of format 1. Close it, and open it again.")

    def _checked(self, key: object, body: object, stored_checksum: object) -> bytes:
        if not isinstance(key, str):
            raise StorageCorrupt(f"A key of {self.name} is damaged. Run `repertory verify`, and restore from a backup.")
        if isinstance(body, bytes) and checksum(key, body) == stored_checksum:
            return body
        raise StorageCorrupt(
            f"The row {key} of {self.name} does not match its checksum. "
            "Run `repertory verify`, and restore from a backup.",
            key,
        )
