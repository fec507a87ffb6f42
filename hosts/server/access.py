"""One request's way to the harness. Routes reach conversations only through here, so none can skip authorization."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Annotated, Any
from urllib.parse import unquote

from fastapi import Depends, Path, Request
from fastapi.security import HTTPBearer
from pydantic import AfterValidator

from ...actors import Conversation, ConversationInfo, Harness, InvalidInput, Json, NotFound, Submission, TaskHandle
from ...actors.hosting import checked_metadata
from ...storage import keys
from ..wire import Forbidden
from .callers import RIGHTS, Action, Attempt, Authorize, Caller, Right, ask_hook
from .streams import Check, Streams


@dataclass(frozen=True, slots=True)
class Access:
    harness: Harness[Any]
    caller: Caller
    identify: Callable[[], Awaitable[Caller]]
    """Who the token stands for by now."""
    authorize: Authorize | None
    streams: Streams

    @property
    def tenant(self) -> Mapping[str, Json]:
        """What a listing filters by, so that neither its cost nor its `next` tells of other tenants."""
        return {} if "oversee" in self.caller.rights else self.caller.metadata

    def within_reach(self, metadata: Mapping[str, Json]) -> Mapping[str, Json] | None:
        """A listing's filter, narrowed to the caller's own. None if it asks for somebody else's."""
        own = self.tenant
        return None if any(metadata.get(key, value) != value for key, value in own.items()) else {**own, **metadata}

    async def may(self, action: Action, conversation: ConversationInfo | None, name: str | None = None) -> bool:
        """The caller's reach comes first. The app's hook can only narrow it."""
        if conversation is not None and not self.caller.reaches(conversation.metadata):
            return False
        attempt = Attempt(self.caller, action, conversation, name)
        return self.authorize is None or bool(await ask_hook(self.authorize, attempt))

    async def oversees(self) -> bool:
        """Whether the caller is an operator, who may read the whole store."""
        return "oversee" in self.caller.rights and await self.may("read", None)

    def require_standing(self, action: Action) -> None:
        """What the token must allow, whichever conversation it is about."""
        if self.caller.read_only and action != "read":
            raise Forbidden(f"This token is read-only, and may not {action}.")
        if action in RIGHTS:
            self.require_right(action, action)

    async def require(self, action: Action, chat: Conversation | None = None, name: str | None = None) -> None:
        self.require_standing(action)
        if action == "read" and chat is None:
            self.require_right("oversee", "read the whole store")
        if self.authorize is None and "oversee" in self.caller.rights:
            return
        if not await self.may(action, await chat.info() if chat else None, name):
            where = (
                "this conversation"
                if chat
                else "a new conversation"
                if name or action == "create"
                else "the whole store"
            )
            raise Forbidden(f'The app does not allow {self.caller.name} the action "{action}" on {where}.')

    def require_right(self, right: Right, purpose: str) -> None:
        if right not in self.caller.rights:
            raise Forbidden(
                f'The app does not allow {self.caller.name} to {purpose}. That takes Caller(rights=["{right}"]).'
            )

    def still_reads(self, chat: Conversation | None) -> Check:
        async def check() -> None:
            await replace(self, caller=await self.identify()).require("read", chat)

        return check

    async def conversation(self, name: str, action: Action = "read") -> Conversation:
        chat = await self.harness.conversation(name, create=False)
        await self.require(action, chat)
        return chat

    async def find_or_create(
        self, name: str | None, action: Action, metadata: Mapping[str, Json], **options: Any
    ) -> Conversation:
        if (chat := await self._find(name, action)) is None:
            return await self._create(
                self.harness.conversation, name, action, self._conversation_metadata(metadata, {}), options
            )
        if metadata:
            self._conversation_metadata(metadata, (await chat.info()).metadata)
        return chat

    async def fork(
        self, source: Conversation, name: str | None, metadata: Mapping[str, Json], **options: Any
    ) -> Conversation:
        await self._find(name, "read")
        tags = self._conversation_metadata(metadata, (await source.info()).metadata)
        return await self._create(source.fork, name, "read", tags, options)

    async def _find(self, name: str | None, action: Action) -> Conversation | None:
        """If there is none, the caller must be allowed to create it."""
        if name is not None:
            with suppress(NotFound):
                return await self.conversation(name, action)
        await self.require("create", name=name)
        return None

    async def _create(
        self,
        make: Callable[..., Awaitable[Conversation]],
        name: str | None,
        action: Action,
        metadata: Mapping[str, Json],
        options: Mapping[str, Any],
    ) -> Conversation:
        """Somebody else may make it meanwhile. Then neither it nor an error that describes it is for this caller."""
        try:
            chat = await make(name, metadata=metadata, **options)
        except InvalidInput:
            await self._find(name, action)
            raise
        await self.require(action, chat)
        return chat

    async def submission(self, submission_id: str, action: Action = "read") -> Submission:
        found = await self.harness.submission(submission_id)
        await self.conversation(found.conversation_id, action)
        return found

    async def task(self, task_id: str, action: Action = "read") -> TaskHandle:
        found = await self.harness.task(task_id)
        await self.require_on(found.conversation_id, action)
        return found

    async def require_on(self, conversation_id: str | None, action: Action) -> None:
        """Work that is in no conversation is for those who oversee the store."""
        if conversation_id is None or keys.is_home(conversation_id):
            await self.require("read")
            await self.require(action)
        else:
            await self.conversation(conversation_id, action)

    async def submission_metadata(self, metadata: Mapping[str, Json], chat: Conversation | None) -> Mapping[str, Json]:
        """The metadata of a submission, given that of its request."""
        own = {**self.caller.metadata, **self.caller.identity, "sender": self.caller.name}
        stored = (await chat.info()).metadata if chat and metadata else {}
        self._check_claims(metadata, {**stored, **own})
        return {**metadata, **own}

    def _conversation_metadata(self, metadata: Mapping[str, Json], stored: Mapping[str, Json]) -> Mapping[str, Json]:
        """The metadata of a conversation, given that of its request."""
        self._check_claims(metadata, {**stored, **self.caller.metadata})
        if metadata and not self.caller.reaches(tags := {**metadata, **self.caller.metadata}):
            raise Forbidden(f"With {', '.join(tags):.200}, a conversation would be out of {self.caller.name}'s reach.")
        return {**metadata, **self.caller.metadata}

    def _check_claims(self, claims: Mapping[str, Json], known: Mapping[str, Json]) -> None:
        """Tools trust metadata. So a request changes none, and adds some only if the app trusts its caller as much."""
        for key, value in checked_metadata(claims).items():
            if key not in known:
                self.require_right("annotate", f"set the metadata {key!r:.80}")
            elif value != known[key]:
                raise InvalidInput(
                    f"The metadata {key!r:.80} has another value, which no request changes. Leave it out."
                )


async def _access_of(request: Request, _: Annotated[object, Depends(HTTPBearer(auto_error=False))]) -> Access:
    # The token was checked before routing. The bearer scheme is here for the OpenAPI document.
    access: Access = request.scope["repertory.access"]
    return access


def decoded(segment: str) -> str:
    return unquote(segment, errors="strict")  # Or names that differ only in such bytes would be one conversation.


RequestAccess = Annotated[Access, Depends(_access_of)]
Name = Annotated[str, Path(description="A name, percent-encoded, or an id."), AfterValidator(decoded)]
