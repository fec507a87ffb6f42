"""Who is calling, and what they may do."""

import hashlib
import inspect
import os
import secrets
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Annotated, Final, Literal, TypeAlias, TypeVar, get_args

from pydantic import GetPydanticSchema

from ...actors import ConversationInfo, InvalidInput, Json
from ...actors.hosting import checked_metadata
from ..wire import Forbidden, Unauthorized
from .errors import HookFailed
from .grants import Grant

Question = TypeVar("Question")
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
    "operate",
    "message",
    "read_state",
    "delete_actor",
]

Right: TypeAlias = Literal[
    "approve", "configure", "delete", "erase", "signal", "abort_task", "annotate", "oversee", "operate"
]
RIGHTS: Final[tuple[Right, ...]] = get_args(Right)


@dataclass(frozen=True, slots=True)
class Caller:
    """Who sent a request to the server, and what they may reach and do."""

    name: str
    """Stored as the `sender` in the metadata of its submissions, and with its approvals."""
    read_only: bool = False
    metadata: Mapping[str, Json] = field(default_factory=dict)
    """Its tenant. It reaches the conversations that have these values, and they are stored with all that it makes."""
    _: KW_ONLY
    identity: Mapping[str, Json] = field(default_factory=dict)
    """What tools should know of this one person, such as a role. It is stored only with its submissions."""
    rights: Annotated[Collection[Right], GetPydanticSchema(lambda _, schema: schema(tuple[Right, ...]))] = ()
    """What it may do besides talking and reading."""
    actors: Annotated[Collection[Grant], GetPydanticSchema(lambda _, schema: schema(tuple[Grant, ...]))] = ()
    """The actors that it reaches. By default, none."""

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name):
            raise InvalidInput(f"A Caller's name is a string that is not empty, and not {self.name!r:.80}.")
        if not isinstance(self.rights, Collection) or any(each not in RIGHTS for each in self.rights):
            raise InvalidInput(f"A Caller's rights are a list of any of {', '.join(RIGHTS)}, not {self.rights!r:.80}.")
        if not isinstance(self.actors, Collection) or not all(isinstance(each, Grant) for each in self.actors):
            raise InvalidInput(f"A Caller's actors are a list of Grants, not {self.actors!r:.80}.")
        object.__setattr__(self, "actors", tuple(self.actors))
        object.__setattr__(self, "rights", tuple(each for each in RIGHTS if each in self.rights))
        object.__setattr__(self, "metadata", checked_metadata(self.metadata))
        object.__setattr__(self, "identity", checked_metadata(self.identity))
        for key, value in self.metadata.items():
            if value is None or key in self.identity:
                raise InvalidInput(
                    f"A Caller's metadata says whose conversations it reaches, so {key!r} can neither be None there "
                    "nor stand in its identity too."
                )

    def reaches(self, metadata: Mapping[str, Json]) -> bool:
        """Whether a conversation with this metadata is within its reach. Having none is no key to every tenant."""
        if "oversee" in self.rights:
            return True
        return self.metadata.items() <= metadata.items() if self.metadata else not metadata


@dataclass(frozen=True, slots=True)
class Attempt:
    """What the `authorize` hook is asked about."""

    caller: Caller
    action: Action
    conversation: ConversationInfo | None
    """None if it is yet to be created, and for a "read" of the whole store: metrics, tasks or its own documents."""
    name: str | None = None
    """Of a conversation that is yet to be created."""
    _: KW_ONLY
    actor: str | None = None
    """For "message", "read_state" and "delete_actor": the name of the actor's class. There is then no conversation."""
    key: str | None = None
    handler: str | None = None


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
            callers.setdefault(self.token, Caller("owner", rights=RIGHTS))
        if reading := os.environ.get("REPERTORY_READ_TOKEN", "").strip():
            if reading in callers:
                raise InvalidInput("REPERTORY_READ_TOKEN is the same as another token. Give it a value of its own.")
            callers[reading] = Caller("reader", read_only=True, rights=["oversee"])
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
        if (caller := self._callers.get(_digest(token))) is not None:
            return caller
        caller = self._authenticate and await ask_hook(self._authenticate, token)
        if not isinstance(caller, Caller):
            raise Unauthorized("The token is wrong. Use the one that the server was given or printed when it started.")
        # An app's users are strangers to each other until it says that they share a tenant.
        is_placed = caller.metadata or "oversee" in caller.rights
        return caller if is_placed else replace(caller, metadata={"caller": caller.name})


async def ask_hook(hook: Callable[[Question], Result | Awaitable[Result]], question: Question) -> Result:
    """Only a refusal is meant for the caller. Any other error is the app's own, whatever its type."""
    try:
        answer = hook(question)
        return await answer if inspect.isawaitable(answer) else answer
    except (Unauthorized, Forbidden):
        raise
    except Exception as error:
        raise HookFailed from error


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
