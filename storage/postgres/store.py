"""A store in PostgreSQL: one schema, with the rows of any number of partitions."""

import asyncio
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, Final

from ..backend import FORMAT, Backend, require_known_format
from ..errors import StorageError
from ..protocol import Batch, Durability, Reader, Reclaims, Row, Snapshots
from ..sqlite.migration import readable_copy
from ..sqlite.rows import SqliteReader
from .link import DatabaseError, Link
from .migration import old_store, prepare
from .poolers import require_own_sessions
from .rows import PostgresReader
from .schema import Schema, named_errors
from .writer import Writer

_SNAPSHOT: Final = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SELECT 1"


class PostgresStorage(Backend, Snapshots, Reclaims):
    """`schema` may also be given in the URL, as `?schema=NAME`. `timeout` bounds each wait for the server.

    With no `partition` it is partition 0, which it refuses to write if the store is a cluster's.
    """

    def __init__(
        self,
        url: str,
        *,
        schema: str = "repertory",
        partition: int | None = None,
        durability: Durability = "power",
        lock_timeout: float = 0,
        read_only: bool = False,
        timeout: float = 30,
    ) -> None:
        if partition is not None and not (isinstance(partition, int) and 0 <= partition < 100_000):
            raise ValueError(f"partition must be a whole number from 0 to 99,999, not {partition!r}.")
        self._url = url
        self.schema = Schema.at(url, schema, timeout)
        super().__init__(self.schema.address(partition or None), durability, lock_timeout, read_only)
        self.partition = partition or 0
        self.timeout = timeout
        self._whole = partition is None
        self._rows = PostgresReader(self.schema, self.partition, self._read, self._checked)
        self._copy: SqliteReader | None = None
        """What a reader sees while the store has format 1."""

    def sibling(self, partition: int, *, holder: str, timeout: float) -> "PostgresStorage":
        """A partition of the same store, not yet open. Its connections show `holder` as their application's name."""
        other = PostgresStorage(
            self._url, schema=self.schema.name, partition=partition, durability=self.durability, timeout=timeout
        )
        other.name, other.schema = self.schema.address(partition), self.schema.held_by(holder, timeout)
        return other

    async def open(self) -> None:
        self._require_closed()
        with named_errors(self.name):
            await require_own_sessions(self.schema)
            async with AsyncExitStack() as resources:
                self._reconnecting = asyncio.Lock()
                self._reading = await self.schema.connect()
                resources.push_async_callback(self._close_reading)
                if self.read_only:
                    self._copy = await self._copy_if_old(resources)
                else:
                    self._writer = await self._become_writer(resources)
                self._resources, self._open_in = resources.pop_all(), os.getpid()

    async def close(self) -> None:
        if self._is_open:
            self._open_in = None
            await asyncio.shield(self._resources.aclose())

    def cut(self) -> None:
        """Drops a writer's connections without waiting for the server, which may be out of reach."""
        if self._is_open:
            self._writer.link.cut()
            self._reading.cut()

    async def commit(self, batch: Batch) -> None:
        self._require_open()
        self._require_writer()
        await self._writer.commit(batch)

    async def get(self, keys: Sequence[str]) -> Sequence[bytes | None]:
        return await (await self._standing_copy() or self._rows).get(keys)

    async def scan(self, start: str, stop: str, limit: int, *, reverse: bool = False) -> Sequence[Row]:
        return await (await self._standing_copy() or self._rows).scan(start, stop, limit, reverse=reverse)

    async def partitions(self) -> list[int]:
        """The partitions of this schema that have ever had a writer."""
        found = await self._read(self.schema.sql("SELECT partition FROM {schema}.writers ORDER BY partition"), ())
        return [partition for (partition,) in found]

    @asynccontextmanager
    async def snapshot(self) -> AsyncIterator[Reader]:
        if copy := await self._standing_copy():
            yield copy
            return
        async with self._extra_link() as link:

            async def query(sql: str, parameters: Sequence[Any] | None) -> list[Any]:
                with named_errors(self.name):
                    return await link.run(sql, parameters, patient=True)

            await query(_SNAPSHOT, None)
            yield PostgresReader(self.schema, self.partition, query, self._checked)

    async def reclaim(self) -> None:
        """Frees space for reuse. Shrinking the files takes VACUUM FULL, which would stop every partition."""
        self._require_writer()
        async with self._extra_link() as link:
            with named_errors(self.name):
                await link.run(self.schema.sql("VACUUM {schema}.rows"), patient=True)

    @asynccontextmanager
    async def _extra_link(self) -> AsyncIterator[Link]:
        self._require_open()
        with named_errors(self.name):
            link = await self.schema.connect()
        try:
            yield link
        finally:
            await link.close()

    async def _copy_if_old(self, resources: AsyncExitStack) -> SqliteReader | None:
        await self._reading.run(_SNAPSHOT)
        if not (found := await self.schema.format(self._reading)):
            raise self._missing()
        require_known_format(self.name, found)
        copy = None
        if found < FORMAT:
            copy = await readable_copy(await old_store(self.schema, self._reading, self.partition), self._checked)
            resources.callback(copy.connection.close)
        await self._reading.run("COMMIT")
        return copy

    async def _standing_copy(self) -> SqliteReader | None:
        if self._copy and await self._read(self.schema.sql("TABLE {schema}.repertory_format"), ()) == [(FORMAT,)]:
            self._copy = None
        return self._copy

    async def _become_writer(self, resources: AsyncExitStack) -> Writer:
        link = await self.schema.connect()
        writer = Writer(self.name, self.schema, self.partition, link, reconnects=self._whole)
        resources.push_async_callback(writer.close)
        if self.durability == "power" and await link.run("SHOW fsync") != [("on",)]:
            raise StorageError(
                f"{self.name} runs with fsync off, so a power cut could lose what was acknowledged. "
                'Turn fsync on, or accept that with durability="process".'
            )
        await self._check_partition(link)  # Before the wait too, since a cluster never lets go.
        await self._wait_for_lock(writer.try_lock)
        await prepare(self.schema, link)
        await self._check_partition(link)
        await writer.claim()
        return writer

    async def _check_partition(self, link: Link) -> None:
        if not await self.schema.is_cluster(link):
            return
        [(count,)] = await link.run(self.schema.sql("SELECT partitions FROM {schema}.cluster"))
        if self._whole:
            raise StorageError(
                f"{self.name} is a cluster's store, with {count} partitions, and one harness would see only a part. "
                f"Start a member with `repertory serve --partitions {count}`, or reach one through a Client."
            )
        if self.partition >= count:
            raise StorageError(
                f"{self.schema.address()} has no partition {self.partition}. Give one from 0 to {count - 1}."
            )

    async def _read(self, sql: str, parameters: Sequence[Any]) -> list[Any]:
        """Reads hold no lock and have no effect, so they outlive their connection."""
        self._require_open()
        with named_errors(self.name):
            link = self._reading
            try:
                return await link.run(sql, parameters)
            except DatabaseError:
                if not link.lost:
                    raise
            async with self._reconnecting:
                self._require_open()
                if self._reading.lost:
                    self._reading = await self.schema.connect()
            return await self._reading.run(sql, parameters)

    async def _close_reading(self) -> None:
        async with self._reconnecting:
            await self._reading.close()
