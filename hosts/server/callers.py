"""Who is calling, and what they may do."""

import hashlib
import inspect
import os
import secrets
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal, TypeAlias, TypeVar

from ...actors import ConversationInfo, InvalidInput, Json
from ..wire import Unauthorized

Result = TypeVar("Result")

kept_token: ContextVar[str | None] = ContextVar("kept_token", default=None)
"""Stands in for a generated token. A supervisor keeps it, so that it outlasts a restart."""

Action: TypeAlias = Literal[
    "read",
    "create",
    "submit",
    "withdraw",
    "abort",
    "fork",
    "compact",
    "reset",
    "configure",
    "approve",
    "signal",
    "delete",
    "erase",
]


@dataclass(frozen=True, slots=True)
class Caller:
    name: str
    """Stored as the `sender` in the metadata of its submissions, and with its approvals."""
    read_only: bool = False
    metadata: Mapping[str, Json] = field(default_factory=dict)
    """Stored with every conversation and submission that it makes, over whatever the request says."""


@dataclass(frozen=True, slots=True)
class Attempt:
    """What the `authorize` hook is asked about."""

    caller: Caller
    action: Action
    conversation: ConversationInfo | None
    """None if it is yet to be created, and for a "read" of the whole store: metrics, tasks or its own documents."""
    name: str | None = None
    """Of a conversation that is yet to be created."""


Authenticate: TypeAlias = Callable[[str], Caller | Awaitable[Caller | None] | None]
Authorize: TypeAlias = Callable[[Attempt], bool | Awaitable[bool]]


class Tokens:
    def __init__(self, token: str | None, others: Mapping[str, Caller], authenticate: Authenticate | None) -> None:
        if token is None:
            token = os.environ.get("REPERTORY_TOKEN", "").strip() or None
        self.generated = token is None and not others and authenticate is None
        self.token = (kept_token.get() or secrets.token_urlsafe(24)) if self.generated else token
        callers = dict(others)
        if self.token is not None:
            callers.setdefault(self.token, Caller("owner"))
        if reading := os.environ.get("REPERTORY_READ_TOKEN", "").strip():
            if reading in callers:
                raise InvalidInput("REPERTORY_READ_TOKEN is the same as another token. Give it a value of its own.")
            callers[reading] = Caller("reader", read_only=True)
        for each, caller in callers.items():
            if not (isinstance(each, str) and each and all("!" <= character <= "~" for character in each)):
                raise InvalidInput("A token must be ASCII without spaces, and not empty, since it travels in a header.")
            if not isinstance(caller, Caller):
                raise InvalidInput('tokens= maps each token to a Caller, as in {token: Caller("ada")}.')
        # The time that a look-up by digest takes says nothing of the token.
        self._callers = {_digest(each): caller for each, caller in callers.items()}
        self._authenticate = authenticate

    async def caller(self, authorization: str) -> Caller:
        scheme, _, token = authorization.partition(" ")
        if scheme.lower() != "bearer" or not (token := token.strip()):
            raise Unauthorized('This route needs a token. Send the header "Authorization: Bearer TOKEN".')
        caller = self._callers.get(_digest(token))
        if caller is None and self._authenticate is not None:
            caller = await resolved(self._authenticate(token))
        if not isinstance(caller, Caller):
            raise Unauthorized("The token is wrong. Use the one that the server was given or printed when it started.")
        return caller


async def resolved(answer: Result | Awaitable[Result]) -> Result:
    return await answer if inspect.isawaitable(answer) else answer


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
