"""Who is in a cluster, and who holds which partition, as PostgreSQL sees it.

A member is alive while its row's lease runs, by the server's clock, and the connection that wrote the row lasts. A
partition's holder is whoever has its advisory lock. All of a member's connections carry its name, by which they are
ended once it is not alive. None of this guards the data: the lock and the epoch do.
"""

import hashlib
import secrets
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any, Final

from .. import keys
from ..errors import StorageError
from .link import Link
from .migration import prepare
from .poolers import require_own_sessions
from .schema import UNIQUE_NAMES, named_errors
from .store import PostgresStorage

_MEMBER: Final = "repertory member "
_IS_NAME: Final = "key >= 'name/' AND key < 'name0'"
_FORM: Final = f"""
CREATE TABLE {{schema}}.cluster (partitions integer NOT NULL);
CREATE UNLOGGED TABLE {{schema}}.members (
    name text PRIMARY KEY, url text NOT NULL, pid integer NOT NULL, joined timestamptz NOT NULL,
    expires timestamptz NOT NULL, draining boolean NOT NULL
);
CREATE UNIQUE INDEX {UNIQUE_NAMES} ON {{schema}}.rows (key) WHERE {_IS_NAME}
"""
_ALIVE: Final = """(
    expires > now() AND EXISTS (SELECT FROM pg_stat_activity WHERE pid = members.pid AND application_name = name)
)"""
_JOIN: Final = """
INSERT INTO {schema}.members VALUES ($1, $2, pg_backend_pid(), now(), now() + $3::float8 * interval '1 second', false)
"""
_RENEW: Final = """
UPDATE {schema}.members SET expires = now() + $2::float8 * interval '1 second', draining = $3
WHERE name = $1 AND pid = pg_backend_pid() RETURNING true
"""
_MEMBERS: Final = f"SELECT name, url, draining, {_ALIVE} FROM {{schema}}.members ORDER BY joined, name"
_LOCKS: Final = """
SELECT classid::bigint << 32 | objid::bigint, application_name, pid FROM pg_locks JOIN pg_stat_activity USING (pid)
WHERE locktype = 'advisory' AND granted AND objsubid = 1 AND datname = current_database()
"""
_STRIKE: Final = f"DELETE FROM {{schema}}.members WHERE name = $1 AND NOT {_ALIVE}"
_DISCONNECT: Final = """
SELECT pg_terminate_backend(pid) FROM pg_stat_activity
WHERE application_name = $1 AND pid <> pg_backend_pid() AND NOT EXISTS (SELECT FROM {schema}.members WHERE name = $1)
"""
_FIND: Final = f"SELECT partition FROM {{schema}}.rows WHERE key = $1 AND {_IS_NAME}"
_PINNED: Final = """
SELECT key, partition FROM unnest($1::text[]) WITH ORDINALITY AS wanted (prefix, place) JOIN {schema}.rows
ON partition = place - 1 AND key > prefix COLLATE "C" AND key < (prefix || chr(127)) COLLATE "C"
"""


@dataclass(frozen=True, slots=True)
class Peer:
    name: str
    url: str
    draining: bool
    """It wants no share."""


@dataclass(frozen=True, slots=True)
class Survey:
    members: Mapping[str, Peer]
    """Those alive, by name, from the oldest on."""
    holders: Mapping[int, str]
    """The name of each partition's holder, which may be a writer from outside the cluster."""


def member_name(secret: str) -> str:
    return _MEMBER + hashlib.sha256(secret.encode()).hexdigest()[:40]


class Roster:
    """One member's place in the cluster of `store`."""

    def __init__(self, store: PostgresStorage, partitions: int, lease: float) -> None:
        self.secret = secrets.token_urlsafe(24)
        """Proves to the others that it is a member. The database has only its hash, which is the member's name."""
        self.name = member_name(self.secret)
        self._unnamed, self._schema = replace(store.schema, timeout=lease), store.schema.held_by(self.name, lease)
        self._partitions, self._lease = partitions, lease
        self._by_lock = {store.schema.lock_key(partition): partition for partition in range(partitions)}
        self._link: Link | None = None
        self._finding: Link | None = None

    @asynccontextmanager
    async def joined(self, url: str) -> AsyncIterator[None]:
        """Forms the cluster, if this is its first member."""
        links: list[Link] = []
        try:
            with named_errors(self._schema.address()):
                await require_own_sessions(self._unnamed)
                self._link = link = await self._schema.connect()
                links.append(link)
                await prepare(self._schema, link)
                await self._form(link)
                # What is left of this member's last stay would hold its locks.
                await self._run("DELETE FROM {schema}.members WHERE name = $1", self.name)
                await self._run(_DISCONNECT, self.name)
                await self._run(_JOIN, self.name, url, self._lease)
                self._finding = await self._schema.connect()  # Its own, so that no burst of requests delays the lease.
                links.append(self._finding)
            yield
        finally:
            self._link = self._finding = None
            for link in links:
                link.cut()
                await link.close()

    async def renew(self, *, draining: bool) -> None:
        if not await self._run(_RENEW, self.name, self._lease, draining):
            raise StorageError(f"The lease of {self._lease:g} s ran out, and the other members took over.")
        if self._finding is not None and self._finding.lost:
            raise StorageError(f"A connection to {self._schema.address()} was lost.")

    async def survey(self) -> Survey:
        """Also evicts the members that are not alive, which frees their partitions."""
        locks = await self._run(_LOCKS)
        holders = {self._by_lock[lock]: name for lock, name, _ in locks if lock in self._by_lock}
        rows = await self._run(_MEMBERS)
        members = {name: Peer(name, url, draining) for name, url, draining, alive in rows if alive}
        for name in {*(row[0] for row in rows), *holders.values()} - members.keys():
            if name.startswith(_MEMBER):
                await self._run(_STRIKE, name)
                await self._run(_DISCONNECT, name)
        return Survey(members, holders)

    async def unlock(self, partition: int) -> None:
        """Ends a connection of this member's that it has given up, and the server has not."""
        sql = (
            f"SELECT pg_terminate_backend(pid) FROM ({_LOCKS}) AS held (lock, name, pid) WHERE lock = $1 AND name = $2"
        )
        await self._run(sql, self._schema.lock_key(partition), self.name)

    async def find(self, name: str) -> int | None:
        """The partition of the conversation with this name."""
        found = await self._run(_FIND, keys.name(name), finding=True)
        return int(found[0][0]) if found else None

    async def pinned_actors(self) -> dict[str, int]:
        """The partition of each class that had actors before the cluster was formed."""
        prefixes = "{" + ",".join(map(keys.pinned_actors, range(self._partitions))) + "}"
        pinned: dict[str, int] = {}
        for key, partition in await self._run(_PINNED, prefixes):
            if pinned.setdefault(name := keys.last_part(key), partition) != partition:
                raise StorageError(
                    f"Partitions {pinned[name]} and {partition} were used apart, and each has had actors of the class "
                    f"{name}. A cluster would find only those of one. Form it on a store with one of the two."
                )
        return pinned

    async def _form(self, link: Link) -> None:
        schema = self._schema
        if not await schema.is_cluster(link):
            await schema.begin_change(link)
            if not await schema.is_cluster(link):
                [(used,)] = await self._run("SELECT coalesce(max(partition), 0) FROM {schema}.writers")
                if used >= self._partitions:
                    raise StorageError(f"{schema.address()} has a partition {used}. Give --partitions a higher number.")
                await link.run(schema.sql(_FORM), patient=True)
                await self._run("INSERT INTO {schema}.cluster VALUES ($1)", self._partitions)
            await link.run("COMMIT")
        [(stored,)] = await self._run("SELECT partitions FROM {schema}.cluster")
        if stored != self._partitions:
            raise StorageError(
                f"{schema.address()} has {stored} partitions, not {self._partitions}, and the number is fixed. "
                f"Start every member with --partitions {stored}."
            )

    async def _run(self, sql: str, *parameters: object, finding: bool = False) -> Sequence[Any]:
        if (link := self._finding if finding else self._link) is None:
            raise StorageError(f"This member is not connected to {self._schema.address()}.")
        with named_errors(self._schema.address()):
            return await link.run(self._schema.sql(sql), parameters)
