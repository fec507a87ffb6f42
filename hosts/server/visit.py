"""One request's way to the harness. Routes reach conversations only through here, so none can skip authorization."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import unquote

from fastapi import Depends, Path, Request
from fastapi.security import HTTPBearer
from pydantic import AfterValidator

from ...actors import Conversation, ConversationInfo, Harness, Json, NotFound, Submission, TaskHandle
from ..wire import Forbidden
from .callers import Action, Attempt, Authorize, Caller, resolved
from .streams import Streams


@dataclass(frozen=True, slots=True)
class Visit:
    harness: Harness[Any]
    caller: Caller
    authorize: Authorize | None
    streams: Streams

    async def may(self, action: Action, conversation: ConversationInfo | None, name: str | None = None) -> bool:
        if self.caller.read_only and action != "read":
            return False
        return self.authorize is None or bool(
            await resolved(self.authorize(Attempt(self.caller, action, conversation, name)))
        )

    async def require(self, action: Action, chat: Conversation | None = None, name: str | None = None) -> None:
        if self.caller.read_only and action != "read":
            raise Forbidden(f"This token is read-only, and may not {action}.")
        if self.authorize is not None and not await self.may(action, await chat.info() if chat else None, name):
            where = "this conversation" if chat else "the whole store" if action == "read" else "a new conversation"
            raise Forbidden(f'The app does not allow {self.caller.name} the action "{action}" on {where}.')

    async def conversation(self, name: str, action: Action = "read") -> Conversation:
        chat = await self.harness.conversation(name, create=False)
        await self.require(action, chat)
        return chat

    async def find_or_create(self, name: str | None, action: Action, **options: Any) -> Conversation:
        return await self._find(name, action) or await self._create(self.harness.conversation, name, action, options)

    async def fork(self, source: Conversation, name: str | None, **options: Any) -> Conversation:
        await self._find(name, "read")
        return await self._create(source.fork, name, "read", options)

    async def _find(self, name: str | None, action: Action) -> Conversation | None:
        """If there is none, the caller must be allowed to create it."""
        if name is not None:
            with suppress(NotFound):
                return await self.conversation(name, action)
        await self.require("create", name=name)
        return None

    async def _create(
        self, make: Callable[..., Awaitable[Conversation]], name: str | None, action: Action, options: Mapping[str, Any]
    ) -> Conversation:
        chat = await make(name, **{**options, "metadata": {**options.get("metadata", {}), **self.caller.metadata}})
        await self.require(action, chat)  # Somebody else may have made it meanwhile.
        return chat

    async def submission(self, submission_id: str, action: Action = "read") -> Submission:
        found = await self.harness.submission(submission_id)
        await self.conversation(found.conversation_id, action)
        return found

    async def task(self, task_id: str, action: Action = "read") -> TaskHandle:
        found = await self.harness.task(task_id)
        await self.conversation(found.conversation_id, action)
        return found

    def signed(self, metadata: Mapping[str, Json]) -> Mapping[str, Json]:
        return {**metadata, **self.caller.metadata, "sender": self.caller.name}


async def _visit(request: Request, _: Annotated[object, Depends(HTTPBearer(auto_error=False))]) -> Visit:
    # The token was checked before routing. The bearer scheme is here for the OpenAPI document.
    visit: Visit = request.scope["repertory.visit"]
    return visit


def _decoded(segment: str) -> str:
    return unquote(segment, errors="strict")  # Or names that differ only in such bytes would be one conversation.


Visiting = Annotated[Visit, Depends(_visit)]
Name = Annotated[str, Path(description="A name, percent-encoded, or an id."), AfterValidator(_decoded)]
