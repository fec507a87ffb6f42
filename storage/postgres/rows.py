"""The SQL for the rows of a PostgreSQL store."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import Any, Final

from ..backend import checksum
from ..errors import StorageRejected
from ..protocol import Batch, Row
from .schema import Schema

_LARGEST_COMMIT_BYTES: Final = 1_000_000_000
"""The server hangs up on a message of 1 GiB, which would leave the commit's outcome in doubt."""

# The bodies travel as one string of bytes and the rest as text, since adapting arrays costs more than the commit.
# FOR SHARE makes a new writer's epoch wait for a commit that is under way.
COMMIT: Final = """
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
GET: Final = """
SELECT found.* FROM unnest(string_to_array($2, chr(10))) AS wanted,
LATERAL (SELECT key, body, checksum FROM {schema}.rows WHERE partition = $1 AND key = wanted LIMIT 1) AS found
"""
_SIZES_OF: Final = """
SELECT found.* FROM unnest(string_to_array($2, chr(10))) AS wanted,
LATERAL (SELECT key, length(body) FROM {schema}.rows WHERE partition = $1 AND key = wanted LIMIT 1) AS found
"""
_SIZES_FROM: Final = "SELECT length(body) FROM {schema}.rows WHERE partition = $1 AND key >= $2 ORDER BY key LIMIT $3"
_SCAN: Final = """
SELECT key, body, checksum FROM {schema}.rows WHERE partition = $1 AND key >= $2 AND key < $3 ORDER BY key %s
LIMIT $4
"""


def commit_parameters(partition: int, epoch: int, batch: Batch) -> Sequence[Any]:
    put = {key: body for key, body in batch.items() if body is not None}
    sizes = list(map(len, put.values()))
    if (total := sum(sizes)) > _LARGEST_COMMIT_BYTES:
        raise StorageRejected(f"A commit of {total:,} bytes is too large for PostgreSQL. Store it in several parts.")
    return (
        partition,
        epoch,
        "\n".join(put),
        _array(map(checksum, put, put.values())),
        _array(islice(accumulate(sizes, initial=1), len(sizes))),
        _array(sizes),
        b"".join(put.values()),
        "\n".join([key for key, body in batch.items() if body is None]),
    )


def _array(numbers: Iterable[int]) -> str:
    return "{" + ",".join(map(str, numbers)) + "}"


@dataclass(frozen=True, slots=True)
class PostgresReader:
    """Reads one partition through `query`."""

    schema: Schema
    partition: int
    query: Callable[[str, Sequence[Any]], Awaitable[list[Any]]]
    checked: Callable[[object, object, object], bytes]

    async def get(self, keys: Sequence[str]) -> Sequence[bytes | None]:
        found = await self.query(self.schema.sql(GET), (self.partition, "\n".join(keys)))
        bodies = {row[0]: self.checked(*row) for row in found}
        return list(map(bodies.get, keys))

    async def scan(self, start: str, stop: str, limit: int, *, reverse: bool = False) -> Sequence[Row]:
        sql = self.schema.sql(_SCAN % ("DESC" if reverse else "ASC"))
        return [(row[0], self.checked(*row)) for row in await self.query(sql, (self.partition, start, stop, limit))]

    async def sizes_from(self, start: str, limit: int) -> Sequence[int]:
        return [size for (size,) in await self.query(self.schema.sql(_SIZES_FROM), (self.partition, start, limit))]

    async def sizes_of(self, keys: Sequence[str]) -> Mapping[str, int]:
        return dict(await self.query(self.schema.sql(_SIZES_OF), (self.partition, "\n".join(keys))))

    async def count(self) -> int:
        sql = self.schema.sql("SELECT count(*) FROM {schema}.rows WHERE partition = $1")
        return int((await self.query(sql, [self.partition]))[0][0])
