"""Where a provider's requests go, and the secrets that go with them."""

import inspect
import ipaddress
import json
import os
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from copy import copy
from functools import lru_cache
from typing import Final, TypeAlias
from urllib.parse import quote

import httpx

from ...actors import InvalidInput, Json, ModelError
from .wire import Body

ApiKey: TypeAlias = str | Callable[[Mapping[str, Json]], str | Awaitable[str]] | None
"""A key, or a function that finds one from a conversation's metadata."""

_SECRET_NAME: Final = re.compile("auth|key|token|secret|cookie", re.IGNORECASE)
_LONGEST_MESSAGE: Final = 600


class Endpoint:
    def __init__(self, base_url: str, api_key: ApiKey, key_variable: str, headers: Mapping[str, str]) -> None:
        """`key_variable` is empty where no variable's key belongs to this address."""
        self.url = _checked_url(base_url)
        self.base_url = _plain(self.url)
        self.is_local = _is_this_machine(self.url.host)
        self.finds_key = api_key if callable(api_key) else None
        self.key_variable = "" if self.finds_key else key_variable
        self.key = (api_key if isinstance(api_key, str) else os.environ.get(self.key_variable, "")).strip()
        self._headers = {name.lower(): value.strip() for name, value in headers.items()}

    async def for_conversation(self, metadata: Mapping[str, Json]) -> "Endpoint":
        found = self.finds_key(metadata) if self.finds_key else self.key
        key = await found if inspect.isawaitable(found) else found
        if not (isinstance(key, str) and key.strip()):
            raise ModelError("The api_key function found no key for this conversation. Store one, then call retry().")
        keyed = copy(self)
        keyed.key = key.strip()
        return keyed

    def check_credentials(self, *, required: bool) -> None:
        if required and not self.key and not self._headers:
            raise missing_key(self.key_variable)
        for name, value in {"The API key": self.key, **self._headers}.items():
            if not (value.isascii() and value.isprintable()):
                raise ModelError(f"{name} holds a line break or a character outside ASCII. Copy its value again.")

    def request(self, path: str, of_protocol: Mapping[str, str], body: Body | None) -> httpx.Request:
        """A POST, or with no body a GET. The user's headers win, but betas add up."""
        headers = {"content-type": "application/json", "accept": "*/*", "user-agent": "repertory", **of_protocol}
        for name, value in self._headers.items():
            headers[name] = f"{headers[name]},{value}" if name == "anthropic-beta" and name in headers else value
        if body is not None:
            headers["content-length"] = str(body.length)
        return httpx.Request("GET" if body is None else "POST", _below(self.url, path), headers=headers, content=body)

    def presentable(self, text: str) -> str:
        in_headers = (value.split(" ")[-1] for name, value in self._headers.items() if _SECRET_NAME.search(name))
        return presentable(text, (self.key, *in_headers))


def presentable(text: str, secrets: Iterable[str]) -> str:
    """A server's words as one short, printable line without the secrets."""
    for secret in secrets:
        if secret not in ("", "none"):
            text = _without(secret, text)
    words = "".join(char if char.isprintable() else " " for char in text[: _LONGEST_MESSAGE * 4]).split()
    # Vendors echo a wrong key with its middle starred out.
    line = " ".join("[key]" if "****" in word else word for word in words)
    return line if len(line) <= _LONGEST_MESSAGE else line[:_LONGEST_MESSAGE] + "…"


def secrets_in_environment() -> list[str]:
    return [value for name, value in os.environ.items() if _SECRET_NAME.search(name) and len(value) >= 12]


def is_among(base_url: str, *addresses: str | None) -> bool:
    return any(_plain(_parsed(each)) == _plain(_parsed(base_url)) for each in addresses if each)


def missing_key(variable: str) -> ModelError:
    return ModelError(f"No API key: set the environment variable {variable}, or pass api_key.")


@lru_cache(maxsize=64)
def _below(url: httpx.URL, path: str) -> httpx.URL:
    prefix, mark, query = url.raw_path.partition(b"?")
    return url.copy_with(raw_path=prefix.rstrip(b"/") + path.encode() + mark + query)


def _is_this_machine(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return f".{host}".endswith(".localhost")
    return address.is_loopback or address.is_unspecified


def _without(secret: str, text: str) -> str:
    spellings = {secret, quote(secret, safe=""), json.dumps(secret)[1:-1], secret.replace("/", r"\/")}
    pattern = "|".join(map(re.escape, spellings))
    # A short placeholder key, such as "x", is hidden only where it stands alone.
    return re.sub(pattern if len(secret) >= 8 else rf"(?<!\w)(?:{pattern})(?!\w)", "[key]", text)


def _parsed(base_url: str) -> httpx.URL:
    try:
        return httpx.URL(base_url.strip())
    except httpx.InvalidURL:
        return httpx.URL()


def _plain(url: httpx.URL) -> str:
    return str(url.copy_with(query=None)).rstrip("/")


def _checked_url(base_url: str) -> httpx.URL:
    url = _parsed(base_url)
    if url.scheme not in ("http", "https") or not url.host:
        raise InvalidInput("base_url must be a whole http:// or https:// address, such as http://127.0.0.1:8080/v1.")
    if url.userinfo or any(map(_SECRET_NAME.search, url.params)):
        raise InvalidInput("base_url holds a credential, and addresses get logged. Pass it in api_key or headers.")
    return url
