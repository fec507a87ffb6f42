"""Refusing a pooler that passes a session from client to client, with its locks and settings."""

import secrets
from contextlib import AsyncExitStack
from typing import Final

from ..errors import StorageError
from .link import Link
from .schema import Schema

_ROUNDS: Final = 8


async def require_own_sessions(schema: Schema) -> None:
    """Behind such a pooler, two clients soon meet in one session, or one of them finds itself in another."""
    async with AsyncExitStack() as links:
        one = await Link.plain(schema.parameters, schema.timeout)
        links.push_async_callback(one.close)
        if (session := await _session_of(one)) == one.announced_pid:
            return  # Any pooler announces an id of its own.
        other = await Link.plain(schema.parameters, schema.timeout)
        links.push_async_callback(other.close)
        for _ in range(_ROUNDS):
            if await _session_of(other) == session or {await _session_of(one), await _session_of(one)} != {session}:
                raise StorageError(
                    f"{schema.address()} is a pooler in transaction or statement mode, where no connection can hold "
                    "the writer's lock. Give the database's direct address, or that of a pool in session mode."
                )


async def _session_of(link: Link) -> int:
    # psycopg would prepare a statement that it saw often, which leaves that in the session.
    [(pid,)] = await link.run(f"SELECT pg_backend_pid() -- {secrets.token_hex(4)}")
    return int(pid)
