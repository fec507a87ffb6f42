"""Creating a store's tables, or bringing those of format 1 up to date."""

from collections.abc import AsyncIterator
from typing import Final

from ..backend import FORMAT, require_known_format
from ..migration import PAGE_BYTES, PAGE_ROWS, OldStore, Stored, announce
from .link import Link
from .rows import COMMIT, GET, commit_parameters
from .schema import Schema

_CREATE: Final = f"""
CREATE TABLE {{schema}}.repertory_format (format integer PRIMARY KEY);
INSERT INTO {{schema}}.repertory_format VALUES ({FORMAT});
CREATE TABLE {{schema}}.writers (partition integer PRIMARY KEY, epoch bigint NOT NULL, format integer NOT NULL);
CREATE TABLE {{schema}}.rows (
    partition integer, key text COLLATE "C", checksum bigint NOT NULL, body bytea NOT NULL, PRIMARY KEY (partition, key)
)
"""
# The epoch stops the writers of format 1 that are at work. The column, which they leave out, stops one that is opening.
# A database that publishes its tables updates only those with a primary key.
_FENCE: Final = f"""
ALTER TABLE {{schema}}.writers ADD format integer NOT NULL DEFAULT {FORMAT};
ALTER TABLE {{schema}}.writers ALTER format DROP DEFAULT;
UPDATE {{schema}}.writers SET epoch = epoch + 1;
ALTER TABLE {{schema}}.repertory_format ADD PRIMARY KEY (format);
UPDATE {{schema}}.repertory_format SET format = {FORMAT}
"""
# A cursor does not see the rows that the migration adds.
_OLD_KEYS: Final = """
DECLARE old_keys CURSOR FOR SELECT key, length(body) FROM {schema}.rows WHERE partition = %d ORDER BY key
"""


async def prepare(schema: Schema, link: Link) -> None:
    """One transaction, for all partitions. If it fails, closing the link rolls it back."""
    if await schema.format(link) == FORMAT:
        return  # Without the lock, since a process that froze while holding it would keep every partition shut.
    await schema.begin_change(link)
    require_known_format(schema.address(), found := await schema.format(link))
    if not found:
        await schema.create(link)
        await link.run(schema.sql(_CREATE))
    elif found < FORMAT:
        await _migrate(schema, link)
    await link.run("COMMIT", patient=True)
    if 0 < found < FORMAT:
        announce(schema.address())


async def _migrate(schema: Schema, link: Link) -> None:
    await link.run(schema.sql(_FENCE), patient=True)
    for partition, epoch in await link.run(schema.sql("SELECT partition, epoch FROM {schema}.writers ORDER BY 1")):
        async for page in (await old_store(schema, link, partition)).pages("Migrating it"):
            old = dict(page.old)
            if changes := {key: body for key in {*old, *page.new} if (body := page.new.get(key)) != old.get(key)}:
                await link.run(schema.sql(COMMIT), commit_parameters(partition, epoch, changes), patient=True)


async def old_store(schema: Schema, link: Link, partition: int) -> OldStore:
    """The link must be in a transaction."""

    async def rows() -> AsyncIterator[Stored]:
        await link.run(schema.sql(_OLD_KEYS % partition))
        while sizes := await link.run(f"FETCH {PAGE_ROWS} FROM old_keys"):
            step = max(1, PAGE_BYTES // (1 + max(size for _, size in sizes)))
            for start in range(0, len(sizes), step):
                wanted = "\n".join(key for key, _ in sizes[start : start + step])
                for row in await link.run(schema.sql(GET), [partition, wanted], patient=True):
                    yield row
        await link.run("CLOSE old_keys")

    counting = schema.sql("SELECT count(*) FROM {schema}.rows WHERE partition = $1")
    [(total,)] = await link.run(counting, [partition], patient=True)
    return OldStore(schema.address(partition or None), total, rows)
