"""The connection of a partition's one writer.

It holds an advisory lock, and raises the partition's epoch when it opens. Each commit is one statement that writes
only if that epoch still stands, so a former writer can store nothing.
"""

import asyncio
import contextvars
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Final

from ..backend import FORMAT
from ..errors import StorageError, StorageLocked
from ..protocol import Batch
from .link import DatabaseError, Link
from .rows import COMMIT, commit_parameters
from .schema import Schema, named_errors

_CLAIM: Final = """
INSERT INTO {schema}.writers AS old VALUES ($1, 1, $2) ON CONFLICT (partition) DO UPDATE SET epoch = old.epoch + 1
RETURNING epoch, tableoid, extract(epoch FROM pg_postmaster_start_time())
"""
# After a failover or a restore, the epoch may stand although commits are gone. The server or the table is then another.
_STANDING: Final = """
SELECT epoch, tableoid, extract(epoch FROM pg_postmaster_start_time()) FROM {schema}.writers WHERE partition = $1
"""

_PING_SECONDS: Final = 10.0
"""A proxy cuts a connection that carries no data, whatever TCP's keep-alives say, and the lock goes with it."""


class Writer:
    """One that `reconnects` outlives a dropped connection. A cluster's does not, since that is how it is evicted."""

    def __init__(self, name: str, schema: Schema, partition: int, link: Link, *, reconnects: bool) -> None:
        self._name, self._schema, self._partition, self._reconnects = name, schema, partition, reconnects
        self.link = link
        self._commit_sql = schema.sql(COMMIT)
        self._one_at_a_time = asyncio.Lock()
        self._pinging: asyncio.Task[None] | None = None

    async def try_lock(self) -> bool:
        return await self._try_lock(self.link)

    async def claim(self) -> None:
        [(self._epoch, *self._place)] = await self.link.run(self._schema.sql(_CLAIM), [self._partition, FORMAT])
        self._pinging = asyncio.create_task(self._ping(), context=contextvars.Context())

    async def commit(self, batch: Batch) -> None:
        [(still_owner,)] = await self._run(self._commit_sql, commit_parameters(self._partition, self._epoch, batch))
        if not still_owner:
            raise StorageLocked(f"Another writer has taken {self._name} over, so nothing was stored. Close this one.")

    async def close(self) -> None:
        async with self._one_at_a_time:
            if self._pinging is not None:
                self._pinging.cancel()
            # The server frees a closed connection's locks only a moment later, too late for an immediate reopening.
            with suppress(DatabaseError):
                await self.link.run("ROLLBACK; SELECT pg_advisory_unlock_all()")
            await self.link.close()

    async def _ping(self) -> None:
        while True:
            await asyncio.sleep(_PING_SECONDS)
            with suppress(StorageError):  # The next commit reports it.
                await self._run("SELECT", None)

    async def _run(self, sql: str, parameters: Sequence[Any] | None) -> list[Any]:
        async with self._one_at_a_time:
            with named_errors(self._name, in_commit=True):
                try:
                    return await self.link.run(sql, parameters)
                except DatabaseError:
                    if not (self._reconnects and self.link.dropped):
                        raise
            # The first try may have been stored. A second leaves the same rows, but its failure rules nothing out.
            with named_errors(self._name):
                await self._reconnect()
                return await self.link.run(sql, parameters)

    async def _reconnect(self) -> None:
        """Once it has the lock again, the old session has ended. If the epoch stands, nobody wrote in between."""
        link, deadline = await self._schema.connect(), time.monotonic() + self._schema.timeout
        try:
            while True:
                locked = await self._try_lock(link)
                found = await link.run(self._schema.sql(_STANDING), [self._partition])
                if [place for _, *place in found] != [self._place]:
                    raise StorageError(f"{self._name} was restarted or restored while it was open. Open it again.")
                if found[0][0] != self._epoch:
                    raise StorageLocked(f"Another writer took {self._name} over while this one was cut off. Close it.")
                if locked:
                    break
                if time.monotonic() > deadline:
                    raise StorageError(f"{self._name} is still locked by a connection that was lost. Open it again.")
                await asyncio.sleep(0.05)
        except BaseException:
            await link.close()
            raise
        self.link = link

    async def _try_lock(self, link: Link) -> bool:
        [(locked,)] = await link.run("SELECT pg_try_advisory_lock($1)", [self._schema.lock_key(self._partition)])
        return bool(locked)
