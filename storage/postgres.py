"""A store in PostgreSQL: one schema, with the rows of any number of partitions.

A partition's writer holds an advisory lock on its connection, and raises the partition's epoch when it opens. Each
commit is one statement that writes only if that epoch still stands, so a former writer can store nothing.
"""

import asyncio
import copy
import hashlib
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from itertools import accumulate, islice
from typing import Any, Final, Self

from .backend import Backend, checksum
from .errors import StorageError, StorageLocked, StorageRejected
from .postgres_link import DatabaseError, Link, parse_url, surely_rolled_back
from .protocol import Batch, Durability, Reader, Row

MIGRATIONS: Final = [
    """CREATE TABLE {schema}.repertory_format (format integer NOT NULL);
    INSERT INTO {schema}.repertory_format VALUES (0);
    CREATE TABLE {schema}.writers (partition integer PRIMARY KEY, epoch bigint NOT NULL);
    CREATE TABLE {schema}.rows (
        partition integer, key text COLLATE "C", checksum bigint NOT NULL, body bytea NOT NULL,
        PRIMARY KEY (partition, key)
    )"""
]
"""Step n takes a schema from format n to n + 1."""

# The bodies travel as one string of bytes and the rest as text, since adapting arrays costs more than the commit.
# FOR SHARE makes a new writer's epoch wait for a commit that is under way.
_COMMIT: Final = """
WITH owner AS (SELECT FROM {schema}.writers WHERE partition = $1 AND epoch = $2 FOR SHARE),
put AS (
    INSERT INTO {schema}.rows
    SELECT $1, key, checksum, substring($7::bytea FROM start FOR size)
    FROM owner, unnest(string_to_array($3, chr(10)), $4::bigint[], $5::integer[], $6::integer[])
        AS batch (key, checksum, start, size)
    ON CONFLICT (partition, key) DO UPDATE SET checksum = excluded.checksum, body = excluded.body
),
gone AS (
    DELETE FROM {schema}.rows
    WHERE ctid = ANY (ARRAY(
        SELECT (SELECT ctid FROM {schema}.rows WHERE partition = $1 AND key = wanted)
        FROM owner, unnest(string_to_array($8, chr(10))) AS wanted
    ))
)
SELECT count(*) FROM owner
"""
_GET: Final = """
SELECT found.* FROM unnest(string_to_array($2, chr(10))) AS wanted,
LATERAL (SELECT key, body, checksum FROM {schema}.rows WHERE partition = $1 AND key = wanted LIMIT 1) AS found
"""
_SCAN: Final = """
SELECT key, body, checksum FROM {schema}.rows WHERE partition = $1 AND key >= $2 AND key < $3 ORDER BY key {order}
LIMIT $4
"""
_CLAIM: Final = """
INSERT INTO {schema}.writers AS old VALUES ($1, 1) ON CONFLICT (partition) DO UPDATE SET epoch = old.epoch + 1
RETURNING epoch
"""
_TABLES: Final = """
SELECT relname::text FROM pg_namespace LEFT JOIN pg_class ON relnamespace = pg_namespace.oid WHERE nspname = $1
"""

UNIQUE_NAMES: Final = "unique_names"
"""The index that keeps a conversation's name to one partition of a cluster's store."""

Query = Callable[[str, Sequence[Any]], Awaitable[list[Any]]]


class PostgresStorage(Backend):
    """`schema` may also be given in the URL, as `?schema=NAME`. `timeout` bounds each wait for the server.

    With no `partition` it is partition 0, which it refuses to write if the store is a cluster's.
    """

    def __init__(
        self,
        url: str,
        *,
        schema: str = "repertory",
        partition: int | None = None,
        durability: Durability = "process",
        lock_timeout: float = 0,
        read_only: bool = False,
        timeout: float = 30,
    ) -> None:
        self._parameters, schema_in_url = parse_url(url)
        self.schema = schema if schema_in_url is None else schema_in_url
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,63}", self.schema):
            raise ValueError("A schema's name must be 1 to 63 ASCII letters, digits, hyphens or underscores.")
        if partition is not None and not (isinstance(partition, int) and 0 <= partition < 100_000):
            raise ValueError(f"partition must be a whole number from 0 to 99,999, not {partition!r}.")
        if not timeout > 0:
            raise ValueError(f"timeout must be more than zero seconds, not {timeout!r}.")
        host, port, database = (self._parameters.get(part, "") for part in ("host", "port", "dbname"))
        self._address = name = f"postgresql://{host}{port and ':'}{port}/{database}?schema={self.schema}"
        super().__init__(f"{name} (partition {partition})" if partition else name, durability, lock_timeout, read_only)
        self.partition = partition or 0
        self._whole = partition is None
        self.timeout = timeout
        self._commit_sql = self._sql(_COMMIT)
        self._rows = _Rows(self, self._read)
        self._resources: AsyncExitStack | None = None

    def sibling(self, partition: int, *, holder: str, timeout: float) -> Self:
        """A partition of the same store, not yet open. Its connections show `holder` as their application's name."""
        other = copy.copy(self)
        other.name, other.partition, other._whole = f"{self._address} (partition {partition})", partition, False
        other._parameters = {**self._parameters, "application_name": holder}
        other.timeout, other.lock_timeout = timeout, 0
        other._rows, other._resources = _Rows(other, other._read), None
        return other

    async def open(self) -> None:
        if self._resources is not None:
            raise self._locked()
        with self._errors():
            async with AsyncExitStack() as resources:
                self._reconnecting = asyncio.Lock()
                self._reading = await self._connect()
                resources.push_async_callback(self._close_reading)
                if self.read_only:
                    if not (found := await self._format(self._reading)):
                        raise self._missing()
                    self._check_format(found, len(MIGRATIONS))
                else:
                    self._writing = await self._become_writer(resources)
                self._resources = resources.pop_all()

    async def close(self) -> None:
        resources, self._resources = self._resources, None
        if resources is not None:
            await asyncio.shield(resources.aclose())

    def cut(self) -> None:
        """Drops a writer's connections without waiting for the server, which may be out of reach."""
        if self._resources is not None:
            self._writing.cut()
            self._reading.cut()

    async def commit(self, batch: Batch) -> None:
        self._require_open()
        self._require_writer()
        put = {key: body for key, body in batch.items() if body is not None}
        sizes = list(map(len, put.values()))
        parameters = (
            self.partition,
            self._epoch,
            "\n".join(put),
            _array(map(checksum, put, put.values())),
            _array(islice(accumulate(sizes, initial=1), len(sizes))),
            _array(sizes),
            b"".join(put.values()),
            "\n".join([key for key, body in batch.items() if body is None]),
        )
        with self._errors(in_commit=True):
            [(still_owner,)] = await self._writing.run(self._commit_sql, parameters)
        if not still_owner:
            raise StorageLocked(f"Another writer has taken {self.name} over, so nothing was stored. Close this one.")

    async def get(self, keys: Sequence[str]) -> Sequence[bytes | None]:
        return await self._rows.get(keys)

    async def scan(self, start: str, stop: str, limit: int, *, reverse: bool = False) -> Sequence[Row]:
        return await self._rows.scan(start, stop, limit, reverse=reverse)

    async def partitions(self) -> list[int]:
        """The partitions of this schema that have ever had a writer."""
        found = await self._read(self._sql("SELECT partition FROM {schema}.writers ORDER BY partition"), ())
        return [partition for (partition,) in found]

    @asynccontextmanager
    async def snapshot(self) -> AsyncIterator[Reader]:
        async with self._extra_link() as link:

            async def query(sql: str, parameters: Sequence[Any] | None) -> list[Any]:
                with self._errors():
                    return await link.run(sql, parameters, patient=True)

            await query("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SELECT 1", None)
            yield _Rows(self, query)

    async def reclaim(self) -> None:
        """Frees space for reuse. Shrinking the files takes VACUUM FULL, which would stop every partition."""
        self._require_writer()
        async with self._extra_link() as link:
            with self._errors():
                await link.run(self._sql("VACUUM {schema}.rows"), patient=True)

    async def _connect(self) -> Link:
        return await Link.connect(self._parameters, self.timeout)

    @asynccontextmanager
    async def _extra_link(self) -> AsyncIterator[Link]:
        self._require_open()
        with self._errors():
            link = await self._connect()
        try:
            yield link
        finally:
            await link.close()

    async def _become_writer(self, resources: AsyncExitStack) -> Link:
        link = await self._connect()
        resources.push_async_callback(_unlock_and_close, link)
        if self.durability == "power" and await link.run("SHOW fsync") != [("on",)]:
            raise StorageError(f'{self.name} runs with fsync off, so durability="power" cannot hold. Turn fsync on.')

        async def try_lock() -> bool:
            return await link.run("SELECT pg_try_advisory_lock($1)", [self._lock_key(self.partition)]) == [(True,)]

        await self._check_partition(link)  # Before the wait too, since a cluster never lets go.
        await self._wait_for_lock(try_lock)
        await self._migrate(link)
        await self._check_partition(link)
        [(self._epoch,)] = await link.run(self._sql(_CLAIM), [self.partition])
        return link

    async def _is_cluster(self, link: Link) -> bool:
        return {("cluster",), ("repertory_format",)} <= set(await link.run(_TABLES, [self.schema]))

    async def _check_partition(self, link: Link) -> None:
        if not await self._is_cluster(link):
            return
        [(count,)] = await link.run(self._sql("SELECT partitions FROM {schema}.cluster"))
        if self._whole:
            raise StorageError(
                f"{self.name} is a cluster's store, with {count} partitions, and one harness would see only a part. "
                f"Start a member with `repertory serve --partitions {count}`, or reach one through a Client."
            )
        if self.partition >= count:
            raise StorageError(f"{self._address} has no partition {self.partition}. Give one from 0 to {count - 1}.")

    async def _migrate(self, link: Link) -> None:
        """All the steps are one transaction. If it fails, closing the link rolls it back."""
        if await self._format(link) == len(MIGRATIONS):
            return  # Without the lock, since a process that froze while holding it would keep every partition shut.
        await link.run(f"BEGIN; SELECT pg_advisory_xact_lock({self._lock_key('migration')})", patient=True)
        found = await self._format(link)
        self._check_format(found, len(MIGRATIONS))
        if not await link.run(_TABLES, [self.schema]):
            await link.run(self._sql("CREATE SCHEMA {schema}"))
        if steps := MIGRATIONS[found:]:
            # Writers of other partitions know only the old format.
            fence = ["UPDATE {schema}.writers SET epoch = epoch + 1"] if found else []
            stamp = f"UPDATE {{schema}}.repertory_format SET format = {len(MIGRATIONS)}"
            await link.run(self._sql(";".join([*fence, *steps, stamp])), patient=True)
        await link.run("COMMIT")

    async def _format(self, link: Link) -> int:
        tables = {table for (table,) in await link.run(_TABLES, [self.schema]) if table}
        if not tables:
            return 0
        if "repertory_format" in tables:
            for (found,) in await link.run(self._sql("SELECT format FROM {schema}.repertory_format")):
                return int(found)
        raise self._foreign()

    async def _read(self, sql: str, parameters: Sequence[Any]) -> list[Any]:
        """Reads hold no lock and have no effect, so they outlive their connection."""
        self._require_open()
        with self._errors():
            link = self._reading
            try:
                return await link.run(sql, parameters)
            except DatabaseError:
                if not link.lost:
                    raise
            async with self._reconnecting:
                self._require_open()
                if self._reading.lost:
                    self._reading = await self._connect()
            return await self._reading.run(sql, parameters)

    async def _close_reading(self) -> None:
        async with self._reconnecting:
            await self._reading.close()

    def _require_open(self) -> None:
        if self._resources is None:
            raise self._not_open()

    def _sql(self, template: str, order: str = "") -> str:
        return template.format(schema=f'"{self.schema}"', order=order)

    def _lock_key(self, purpose: object) -> int:
        return int.from_bytes(hashlib.sha256(f"repertory/{self.schema}/{purpose}".encode()).digest()[:8], signed=True)

    @contextmanager
    def _errors(self, *, in_commit: bool = False) -> Iterator[None]:
        try:
            yield
        except DatabaseError as error:
            cause = error.diag.message_primary or str(error).strip().partition("\n")[0]
            if in_commit and error.diag.constraint_name == UNIQUE_NAMES:
                raise StorageRejected(
                    "A conversation in another partition has this name, so nothing was stored. "
                    "Look the name up through any host, or choose another."
                ) from error
            if in_commit and surely_rolled_back(error):
                raise StorageRejected(f"{self.name} refused a commit ({cause}), and stored none of it.") from error
            raise StorageError(
                f"{self.name} cannot be used ({cause}). Check the server and the address, then open the store again."
            ) from error


class _Rows:
    """Reads one partition through `query`."""

    def __init__(self, store: PostgresStorage, query: Query) -> None:
        self._store = store
        self._query = query

    async def get(self, keys: Sequence[str]) -> Sequence[bytes | None]:
        store = self._store
        found = await self._query(store._sql(_GET), (store.partition, "\n".join(keys)))
        bodies = {row[0]: store._checked(*row) for row in found}
        return list(map(bodies.get, keys))

    async def scan(self, start: str, stop: str, limit: int, *, reverse: bool = False) -> Sequence[Row]:
        store = self._store
        found = await self._query(store._sql(_SCAN, "DESC" if reverse else ""), (store.partition, start, stop, limit))
        return [(row[0], store._checked(*row)) for row in found]

    async def count(self) -> int:
        sql = self._store._sql("SELECT count(*) FROM {schema}.rows WHERE partition = $1")
        return int((await self._query(sql, [self._store.partition]))[0][0])


def _array(numbers: Iterable[int]) -> str:
    return "{" + ",".join(map(str, numbers)) + "}"


async def _unlock_and_close(link: Link) -> None:
    # The server frees a closed connection's locks only a moment later, too late for an immediate reopening.
    with suppress(DatabaseError):
        await link.run("ROLLBACK; SELECT pg_advisory_unlock_all()")
    await link.close()
