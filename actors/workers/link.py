"""A connection between a host and a worker. Each frame is signed for its link, its direction and its place in order."""

import asyncio
import hmac
import json
import secrets
import socket
import struct
import sys
from enum import IntEnum, auto
from itertools import count
from typing import Any, Final, Self

from ...storage import RepertoryError
from ..definitions.workers import SECRET_VARIABLE

HEADER: Final = struct.Struct("!BI")
"""A frame's kind and length."""
MAX_FRAME: Final = 128 * 1024 * 1024
VERSION: Final = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor} with worker protocol 2"
"""Pickled code runs only on the Python that it came from."""

_GREETING: Final = b"repertory workers\n"
_MAX_HELLO: Final = 4096
_DIGEST: Final = 32


class Kind(IntEnum):
    HELLO = auto()
    WELCOME = auto()
    REFUSED = auto()
    # Between a host and `repertory worker`.
    JOINED = auto()
    DRAIN = auto()
    # From a host to a worker and its runner.
    RENEW = auto()
    CALL = auto()
    ANSWER = auto()
    KILL = auto()
    # And back.
    PRINT = auto()
    ASK = auto()
    FORGET = auto()
    DONE = auto()
    DIED = auto()
    KILLED = auto()


class Refused(RepertoryError):
    """The two ends will never agree, so trying again is of no use."""


class BadSignature(ConnectionError):
    pass


class Link:
    """Whatever goes wrong with one raises an `OSError`."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._sent, self._received = count(), count()
        self._send_key = self._receive_key = b""

    @classmethod
    async def connect(cls, address: str | tuple[str, int], secret: str, hello: dict[str, Any]) -> tuple[Self, Any]:
        """Returns the link, and what the host said in welcome. `address` is a Unix socket's, or a host and a port."""
        if isinstance(address, str):
            link = cls(*await asyncio.open_unix_connection(address))
        else:
            link = cls(*await asyncio.open_connection(*address, family=socket.AF_INET))
        try:
            await link.greet(secret, as_host=False)
            link.send_json(Kind.HELLO, {**hello, "version": VERSION})
            try:
                kind, answer = await link.receive_json()
            except BadSignature:
                raise Refused(f"The host has another secret. Set {SECRET_VARIABLE} to the same on both.") from None
            if kind == Kind.REFUSED:
                raise Refused(answer)
        except BaseException:
            link.abort()
            raise
        return link, answer

    async def greet(self, secret: str, *, as_host: bool) -> None:
        """Makes the keys from both ends' random numbers, so that no recording of another link is accepted."""
        ours = secrets.token_bytes(_DIGEST)
        self._writer.write(_GREETING + ours)
        if await self._read(len(_GREETING)) != _GREETING:
            raise Refused("Something else listens there. Give the address in the host's Workers(listen=).")
        theirs = await self._read(_DIGEST)
        numbers = ours + theirs if as_host else theirs + ours
        down, up = (derive(secret, direction + numbers) for direction in (b"down", b"up"))
        self._send_key, self._receive_key = (down, up) if as_host else (up, down)

    def give_up_after(self, seconds: int) -> None:
        """Ends the link when the other machine is out of reach. Its kernel answers for it, however busy it is."""
        connection = self._writer.get_extra_info("socket")
        if connection.family == socket.AF_INET:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            options = {"KEEPIDLE": 1, "KEEPINTVL": 1, "KEEPCNT": seconds, "USER_TIMEOUT": seconds * 1000}
            for name, value in options.items():
                if hasattr(socket, f"TCP_{name}"):
                    connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, f"TCP_{name}"), value)

    @property
    def own_address(self) -> str:
        return str(self._writer.get_extra_info("sockname")[0])

    def send(self, kind: Kind, body: bytes = b"") -> None:
        if not self._writer.is_closing():
            header = HEADER.pack(kind, len(body))
            self._writer.write(header + _signature(self._send_key, next(self._sent), header, body) + body)

    def send_json(self, kind: Kind, value: object) -> None:
        self.send(kind, json.dumps(value).encode())

    async def drain(self) -> None:
        await self._writer.drain()

    async def receive(self, limit: int = MAX_FRAME) -> tuple[Kind, bytes]:
        header = await self._read(HEADER.size)
        kind, length = HEADER.unpack(header)
        if length > limit:
            raise ConnectionError("A frame is too long.")
        signature, body = await self._read(_DIGEST), await self._read(length)
        if not hmac.compare_digest(signature, _signature(self._receive_key, next(self._received), header, body)):
            raise BadSignature("A frame was not signed with the secret.")
        return Kind(kind), body

    async def receive_json(self) -> tuple[Kind, Any]:
        kind, body = await self.receive(_MAX_HELLO)
        return kind, json.loads(body)

    def abort(self) -> None:
        self._writer.transport.abort()

    async def _read(self, length: int) -> bytes:
        try:
            return await self._reader.readexactly(length)
        except asyncio.IncompleteReadError:
            raise ConnectionResetError("The connection was closed.") from None


def derive(secret: str, purpose: bytes) -> bytes:
    return hmac.digest(secret.encode(errors="surrogateescape"), purpose, "sha256")


def _signature(key: bytes, number: int, header: bytes, body: bytes) -> bytes:
    signed = hmac.new(key, number.to_bytes(8) + header, "sha256")
    signed.update(body)
    return signed.digest()
