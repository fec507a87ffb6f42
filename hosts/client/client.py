"""The client, which stands where a `Harness` would."""

import json
import os
from collections.abc import AsyncGenerator, Mapping
from typing import Any, Self

from typing_extensions import TypeVar

from ...actors import (
    Actor,
    Agent,
    ConversationInfo,
    Document,
    Frame,
    HarnessLike,
    Inspection,
    InvalidInput,
    Json,
    TaskNode,
    Watch,
)
from ...actors.hosting import HasId, actor_name, checked_id, checked_metadata, checked_name, id_of, require_number
from ...extensions.approvals import Approval, ApprovalRelay, Decision, Receipt
from ...storage import keys
from ..wire import LARGEST_PAGE, PORT
from .actors import RemoteActor
from .connection import ServerConnection, parse, segment
from .conversation import RemoteConversation, document_path, find_or_create, read_document
from .handles import RemoteSubmission, RemoteTask
from .on_call import RemoteOnCall

State = TypeVar("State", default=Any)


class Client(RemoteOnCall, HarnessLike[RemoteConversation, RemoteSubmission, RemoteTask], ApprovalRelay):
    """Reaches a served harness. Making one does no I/O. See `Harness` for what each method does.

    Args:
        url: With the prefix, if the app is mounted under one. By default REPERTORY_URL, or the local server.
        token: By default REPERTORY_TOKEN.
        patience: The seconds for which a call or a watch keeps trying while the server is away.
    """

    def __init__(self, url: str | None = None, *, token: str | None = None, patience: float = 60) -> None:
        require_number("patience", patience, 0)
        token = (os.environ.get("REPERTORY_TOKEN", "") if token is None else token).strip()
        if not (token and token.isascii() and token.isprintable()):
            raise InvalidInput("The client needs the server's token, in ASCII. Set REPERTORY_TOKEN, or pass token=.")
        self.url = (url or os.environ.get("REPERTORY_URL") or f"http://127.0.0.1:{PORT}").strip()
        self._server = ServerConnection(self.url, token, patience)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._server.close()

    @property
    def is_reconnecting(self) -> bool:
        """Whether the latest try of a call or a watch found the server away."""
        return self._server.away

    async def conversation(
        self,
        name: str | None = None,
        *,
        create: bool = True,
        agent: Agent | None = None,
        metadata: Mapping[str, Json] | None = None,
        fork: HasId | str | None = None,
        at: HasId | str | None = None,
    ) -> RemoteConversation:
        if not create:
            info = await self._server.call("GET", _path_of(name or ""))
            if not (metadata or fork or at):
                return RemoteConversation(self._server, info["id"], info["name"])
            name = info["id"]
        if fork is None and at is None:
            return await find_or_create(self._server, "/v1/conversations", name, agent, metadata)
        entry_id = None if at is None else checked_id(at, "e")
        source = keys.conversation_of(entry_id or "") if fork is None else fork
        return await find_or_create(self._server, f"{_path_of(source)}/fork", name, agent, metadata, at=entry_id)

    def conversations(
        self,
        *,
        metadata: Mapping[str, Json] | None = None,
        parent: HasId | str | None = None,
        after: HasId | str | None = None,
        reverse: bool = False,
    ) -> AsyncGenerator[ConversationInfo, None]:
        parent, after = (None if each is None else checked_id(each, "c") for each in (parent, after))
        tags = json.dumps(checked_metadata(metadata)) if metadata else None
        return self._server.items(
            ConversationInfo, "/v1/conversations", "after", metadata=tags, parent=parent, after=after, reverse=reverse
        )

    async def inspect(
        self, below: HasId | str | None = None, *, after: str | None = None, limit: int | None = None
    ) -> Inspection:
        path = f"{_path_of(below)}/tasks"
        if limit is None:
            nodes = self._server.items(TaskNode, path, "after", after=after, limit=LARGEST_PAGE)
            return Inspection.of([node async for node in nodes])
        require_number("limit", limit, 1, whole=True)
        answer = await self._server.call("GET", path, after=after, limit=min(limit, LARGEST_PAGE))
        page = Inspection(parse(TaskNode, each) for each in answer["items"])
        page.next = answer["next"]
        return page

    def actor(self, actor: type[Actor[State]] | str, key: str) -> RemoteActor[State]:
        """The handle of an actor. With its class, arguments, replies and state are typed as on a harness."""
        typed = None if isinstance(actor, str) else actor
        return RemoteActor(self._server, actor_name(actor), checked_name(key, "An actor's key"), typed)

    async def document(self, document: Document[Any] | str) -> Any:
        return await read_document(self._server, "/v1", document)

    def watch_document(self, document: Document[Any] | str) -> Watch[Frame]:
        return self._server.frames(f"{document_path('/v1', document)}/watch")

    def watch_tasks(self) -> Watch[Frame]:
        return self._server.frames("/v1/tasks/watch")

    def _submission(self, checked: str) -> RemoteSubmission:
        return RemoteSubmission(self._server, checked)

    def _task(self, checked: str) -> RemoteTask:
        return RemoteTask(self._server, checked)

    async def _pending_approvals(self, below: HasId | str | None) -> list[Approval]:
        waiting = self._server.items(Approval, f"{_path_of(below)}/approvals", "after", limit=LARGEST_PAGE)
        return sorted([each async for each in waiting], key=lambda each: each.requested)

    async def _answer_approval(self, approval_id: str, decision: Decision) -> Receipt:
        if decision.by is not None:
            raise InvalidInput("A server records an answer under the name of the token's caller. Leave by= out.")
        body = {"allow": decision.verdict == "allowed", "arguments": decision.arguments, "reason": decision.reason}
        return parse(Receipt, await self._server.call("POST", f"/v1/approvals/{checked_id(approval_id, 't')}", body))


def _path_of(conversation: HasId | str | None) -> str:
    if conversation is None:
        return "/v1"
    return "/v1/conversations/" + segment(id_of(conversation), "A conversation's name")
