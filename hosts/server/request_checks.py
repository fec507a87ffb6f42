"""The checks that every request passes before any route sees it."""

import ipaddress
import re
from collections.abc import Iterable
from typing import Final
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import Message, Receive, Scope

from ..wire import BodyTooLarge, Forbidden

_HOST: Final = re.compile(r"\[(?P<v6>[0-9a-f:.]+)\](?::\d+)?|(?P<name>[^:/@\s]+?)\.?(?::\d+)?")


class AllowedSites:
    """Keeps other sites' pages out, also those whose name has been pointed at this machine."""

    def __init__(self, hosts: Iterable[str], origins: Iterable[str]) -> None:
        self._hosts = {"localhost", *(_host_name(each) for each in _listed(hosts))}
        self.origins = [each.lower().rstrip("/") for each in _listed(origins)]

    def check(self, headers: Headers) -> None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        name = _host_name(host)
        if not (name in self._hosts or "*" in self._hosts or _is_address(name)):
            raise Forbidden(
                f"The server does not answer to the host {name!r:.100}. Add it with --allow-host or allowed_hosts=."
            )
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}", *self.origins):
            raise Forbidden(
                f"Pages from {origin!r:.100} may not call this server. Add it with --allow-origin or allowed_origins=."
            )


def _listed(values: Iterable[str]) -> Iterable[str]:
    return [values] if isinstance(values, str) else values


def _host_name(host: str) -> str:
    match = _HOST.fullmatch(host.lower())
    return (match["v6"] or match["name"]) if match else host


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def route_of(scope: Scope) -> str:
    """The path below the mount point, still percent-encoded, so that a name may hold a slash.

    `quote` leaves slashes alone and some proxies decode them, so a bare one counts too where no other route is meant.
    """
    root: str = scope.get("root_path", "")
    raw: str = scope["raw_path"].decode(errors="replace") if scope.get("raw_path") else quote(scope["path"])
    mounted = root.count("/") if (scope["path"] + "/").startswith(root + "/") else 0
    match segments := raw.partition("?")[0].split("/")[1 + mounted :]:
        case ["v1", "conversations", _, "tasks", "watch"]:
            pass
        case ["v1", "conversations", _, "documents", _] | ["v1", "conversations", _, "documents", _, "watch"]:
            pass
        case ["v1", "conversations", *name, "submissions" | "entries" | "watch" as last] if name:
            segments = ["v1", "conversations", "%2F".join(name), last]
    return "/" + "/".join(segments)


async def read_body(scope: Scope, receive: Receive, limit: int) -> Receive:
    """Reads no more than the limit, whatever the request declares. Returns a `receive` that gives the body again."""
    body = bytearray()
    async for chunk in Request(scope, receive).stream():
        body += chunk
        if len(body) > limit:
            raise BodyTooLarge(f"The body is over the server's limit of {limit:,} bytes. Nothing was stored.")
    unread: list[Message] = [{"type": "http.request", "body": bytes(body)}]

    async def again() -> Message:
        return unread.pop() if unread else await receive()

    return again
