"""The PostgreSQL schema that holds a store: how it is reached, its format, and what its errors mean to a caller."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Final, Self

from ..backend import foreign
from ..errors import StorageError, StorageRejected
from .link import DatabaseError, Link, parse_url, surely_rolled_back

UNIQUE_NAMES: Final = "unique_names"
"""The index that keeps a conversation's name to one partition of a cluster's store."""

_TABLES: Final = """
SELECT relname::text FROM pg_namespace LEFT JOIN pg_class ON relnamespace = pg_namespace.oid WHERE nspname = $1
"""


@dataclass(frozen=True, slots=True)
class Schema:
    name: str
    timeout: float
    parameters: Mapping[str, Any] = field(repr=False)

    @classmethod
    def at(cls, url: str, name: str, timeout: float) -> Self:
        """A name in the URL wins."""
        parameters, name_in_url = parse_url(url)
        name = name if name_in_url is None else name_in_url
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,63}", name):
            raise ValueError("A schema's name must be 1 to 63 ASCII letters, digits, hyphens or underscores.")
        if not timeout > 0:
            raise ValueError(f"timeout must be more than zero seconds, not {timeout!r}.")
        return cls(name, timeout, parameters)

    def held_by(self, holder: str, timeout: float) -> Self:
        """The same schema, whose connections show `holder` as their application's name."""
        return replace(self, timeout=timeout, parameters={**self.parameters, "application_name": holder})

    def address(self, partition: int | None = None) -> str:
        """Safe to show."""
        host, port, database = (self.parameters.get(part, "") for part in ("host", "port", "dbname"))
        address = f"postgresql://{host}{port and ':'}{port}/{database}?schema={self.name}"
        return address if partition is None else f"{address} (partition {partition})"

    async def connect(self) -> Link:
        return await Link.connect(self.parameters, self.timeout)

    def sql(self, template: str) -> str:
        return template.format(schema=f'"{self.name}"')

    def lock_key(self, purpose: object) -> int:
        return int.from_bytes(hashlib.sha256(f"repertory/{self.name}/{purpose}".encode()).digest()[:8], signed=True)

    async def format(self, link: Link) -> int:
        """Zero if the schema is missing or empty."""
        tables = {table for (table,) in await link.run(_TABLES, [self.name]) if table}
        if not tables:
            return 0
        if "repertory_format" in tables:
            for (found,) in await link.run(self.sql("SELECT format FROM {schema}.repertory_format")):
                return int(found)
        raise foreign(self.address())

    async def create(self, link: Link) -> None:
        """With IF NOT EXISTS, it would take the right to create schemas even where one was made for us."""
        if not await link.run(_TABLES, [self.name]):
            await link.run(self.sql("CREATE SCHEMA {schema}"))

    async def begin_change(self, link: Link) -> None:
        """Begins a transaction in which no other changes the schema's tables."""
        await link.run(f"BEGIN; SELECT pg_advisory_xact_lock({self.lock_key('migration')})", patient=True)

    async def is_cluster(self, link: Link) -> bool:
        return {("cluster",), ("repertory_format",)} <= set(await link.run(_TABLES, [self.name]))


@contextmanager
def named_errors(name: str, *, in_commit: bool = False) -> Iterator[None]:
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
            raise StorageRejected(f"{name} refused a commit ({cause}), and stored none of it.") from error
        raise StorageError(
            f"{name} cannot be used ({cause}). Check the server and the address, then open the store again."
        ) from error
