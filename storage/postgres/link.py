"""A PostgreSQL address, and a connection to it that never waits for ever."""

import asyncio
import os
import socket
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Final, Self
from urllib.parse import unquote

try:
    import psycopg
    from psycopg.conninfo import conninfo_to_dict
except ImportError as error:
    raise ImportError('PostgreSQL stores need an extra: pip install "repertory[postgres]"') from error

DatabaseError: Final = psycopg.Error

_CLIENT_DEFAULTS: Final = {"keepalives_idle": 10, "keepalives_interval": 5}
_SESSION_SETTINGS: Final = {
    # The server drops a vanished writer, and so frees its lock, in about 25 seconds; a quiet one it keeps.
    "tcp_keepalives_idle": "10",
    "tcp_keepalives_interval": "5",
    "tcp_keepalives_count": "3",
    "tcp_user_timeout": "25000",
    "idle_session_timeout": "0",
    "idle_in_transaction_session_timeout": "0",
    # A backup is one long transaction, and a migration or VACUUM one long statement. `timeout` bounds the rest.
    "transaction_timeout": "0",
    "statement_timeout": "0",
    "default_transaction_isolation": "read committed",
    # Every statement walks the primary key. A plan made while the table was small must not choose otherwise.
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "enable_sort": "off",
    "jit": "off",
    "plan_cache_mode": "force_generic_plan",
}
_CONFIGURE: Final = """
SELECT set_config(name, wanted, false) FROM unnest($1::text[], $2::text[]) AS ours (name, wanted)
WHERE current_setting(name, true) IS NOT NULL
UNION ALL SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'
"""


def parse_url(url: str) -> tuple[dict[str, Any], str | None]:
    """The connection's parameters, and the `schema` option. No error quotes the URL, which may hold a password."""
    invalid = ValueError(
        "The PostgreSQL address is not a valid URL. Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE?OPTION=VALUE, "
        "with libpq's options or `schema`, and percent-encode any of @ / % and space inside a part (@ is %40)."
    )
    credentials, at, place = url.rpartition("@")
    # Otherwise libpq would take a piece of the password for the host, and show it in errors.
    if not url.startswith(("postgresql://", "postgres://")) or "@" in credentials or credentials.count("/") > 2:
        raise invalid
    place, _, query = place.partition("?")
    options = [option for option in query.split("&") if option]
    schemas = [unquote(option.removeprefix("schema=")) for option in options if option.startswith("schema=")]
    others = "&".join(option for option in options if not option.startswith("schema="))
    with suppress(psycopg.Error, UnicodeError):
        return conninfo_to_dict(f"{credentials}{at}{place}?{others}"), schemas[-1] if schemas else None
    raise invalid


def surely_rolled_back(error: psycopg.Error) -> bool:
    """Whether the server itself said that the statement failed, and lived on."""
    return error.diag.severity_nonlocalized == "ERROR" and error.sqlstate != "40003"


class Link:
    """One connection, in autocommit mode, with placeholders written `$1`."""

    def __init__(self, connection: psycopg.AsyncConnection[Any], timeout: float) -> None:
        self._connection = connection
        self._timeout = timeout
        self._one_at_a_time = asyncio.Lock()
        self._timed_out = self._was_cut = False
        _LINKS.add(self)

    @classmethod
    async def connect(cls, parameters: Mapping[str, Any], timeout: float) -> Self:
        link = await cls.plain({"fallback_application_name": "repertory", **parameters}, timeout)
        try:
            await link.run(_CONFIGURE, [list(_SESSION_SETTINGS), list(_SESSION_SETTINGS.values())])
        except BaseException:
            await link.close()
            raise
        return link

    @classmethod
    async def plain(cls, parameters: Mapping[str, Any], timeout: float) -> Self:
        """One that sets nothing in its session."""
        to_connect = os.environ.get("PGCONNECT_TIMEOUT") or max(2, int(min(10, timeout)))
        settings: dict[str, Any] = {**_CLIENT_DEFAULTS, "connect_timeout": to_connect, **parameters}
        settings["client_encoding"] = "UTF8"
        connection = await psycopg.AsyncConnection.connect(
            autocommit=True, cursor_factory=psycopg.AsyncRawCursor, **settings
        )
        return cls(connection, timeout)

    @property
    def announced_pid(self) -> int:
        return self._connection.info.backend_pid

    @property
    def lost(self) -> bool:
        return self._connection.closed

    @property
    def dropped(self) -> bool:
        """Lost by the other end's doing, and not because it was cut or took too long."""
        return self.lost and not self._was_cut

    async def run(self, sql: str, parameters: Sequence[Any] | None = None, *, patient: bool = False) -> list[Any]:
        """One round trip. Unless `patient`, the connection is cut if it takes longer than the timeout."""
        async with self._one_at_a_time:
            # Cancelling would not do: that asks the server, and waits for its answer.
            watchdog = None if patient else asyncio.get_running_loop().call_later(self._timeout, self._time_out)
            try:
                cursor = await self._connection.execute(sql.encode(), parameters, binary=parameters is not None)
                return await cursor.fetchall() if cursor.rownumber is not None else []
            except psycopg.OperationalError:
                if self._timed_out:
                    raise psycopg.OperationalError(f"no answer in {self._timeout:g} seconds") from None
                raise
            finally:
                if watchdog:
                    watchdog.cancel()

    async def close(self) -> None:
        async with self._one_at_a_time:
            await self._connection.close()

    def _time_out(self) -> None:
        self._timed_out = True
        self.cut()

    def cut(self) -> None:
        """Fails the statement under way, and all later ones, at once."""
        self._was_cut = True
        with suppress(OSError, psycopg.Error), socket.socket(fileno=os.dup(self._connection.fileno())) as line:
            line.shutdown(socket.SHUT_RDWR)

    def disown(self) -> None:
        """Lets go of the socket without a word to the server."""
        if not self.lost:
            with open(os.devnull) as nothing:
                os.dup2(nothing.fileno(), self._connection.fileno(), inheritable=False)


_LINKS: Final[weakref.WeakSet[Link]] = weakref.WeakSet()


def _disown_links() -> None:
    for link in _LINKS:
        link.disown()


if hasattr(os, "register_at_fork"):
    # A forked child that kept the socket would keep the writer's lock after its parent's death.
    os.register_at_fork(after_in_child=_disown_links)
