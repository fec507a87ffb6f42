"""The client, which stands where a `Harness` would."""

import json
import os
from collections.abc import AsyncGenerator, Mapping
from typing import Any, Self

from ...actors import (
    Agent,
    ConversationInfo,
    Document,
    Frame,
    Inspection,
    InvalidInput,
    Json,
    TaskNode,
    Watch,
)
from ...actors.hosting import ROOT, HasId, SignalResult, checked_id, checked_metadata, id_of, require_number
from ...extensions.approvals import Approval, Receipt
from ...storage import keys
from ..wire import PORT
from .conversation import RemoteConversation, document_path, find_or_create, read_document
from .handles import RemoteSubmission, RemoteTask
from .link import Link, parse, segment


class Client:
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
        self._link = Link(self.url, token, patience)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._link.close()

    @property
    def is_reconnecting(self) -> bool:
        """Whether the latest try of a call or a watch found the server away."""
        return self._link.away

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
            info = await self._link.call("GET", _path_of(name or ""))
            if not (metadata or fork or at):
                return RemoteConversation(self._link, info["id"], info["name"])
            name = info["id"]
        if fork is None and at is None:
            return await find_or_create(self._link, "/v1/conversations", name, agent, metadata)
        entry_id = None if at is None else checked_id(at, "e")
        source = keys.conversation_of(entry_id or "") if fork is None else fork
        return await find_or_create(self._link, f"{_path_of(source)}/fork", name, agent, metadata, at=entry_id)

    async def root(self) -> RemoteConversation:
        return await self.conversation(ROOT)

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
        return self._link.items(
            ConversationInfo, "/v1/conversations", "after", metadata=tags, parent=parent, after=after, reverse=reverse
        )

    async def submission(self, submission_id: str) -> RemoteSubmission:
        found = RemoteSubmission(self._link, checked_id(submission_id, "s"))
        await found.info()
        return found

    async def task(self, task_id: str) -> RemoteTask:
        found = RemoteTask(self._link, checked_id(task_id, "t"))
        await found.info()
        return found

    async def signal(
        self, task: HasId | str, name: str, value: Json = None, *, request_id: str | None = None
    ) -> SignalResult:
        return await RemoteTask(self._link, checked_id(task, "t")).signal(name, value, request_id=request_id)

    async def inspect(self, below: HasId | str | None = None) -> Inspection:
        path = f"{_path_of(below)}/tasks"
        return Inspection([node async for node in self._link.items(TaskNode, path, "after")])

    async def document(self, document: Document[Any] | str) -> Any:
        return await read_document(self._link, "/v1", document)

    def watch_document(self, document: Document[Any] | str) -> Watch[Frame]:
        return self._link.frames(f"{document_path('/v1', document)}/watch")

    def watch_tasks(self) -> Watch[Frame]:
        return self._link.frames("/v1/tasks/watch")

    async def approvals(self, below: HasId | str | None = None) -> list[Approval]:
        """As `Approvals.pending`."""
        return [each async for each in self._link.items(Approval, f"{_path_of(below)}/approvals", "after")]

    async def allow(
        self, approval: HasId | str, *, arguments: Mapping[str, Json] | None = None, reason: str = ""
    ) -> Receipt:
        """As `Approvals.allow`, by the token's caller."""
        return await self._answer(approval, {"allow": True, "arguments": arguments, "reason": reason})

    async def deny(self, approval: HasId | str, *, reason: str = "") -> Receipt:
        return await self._answer(approval, {"allow": False, "reason": reason})

    async def _answer(self, approval: HasId | str, verdict: Mapping[str, Json]) -> Receipt:
        return parse(Receipt, await self._link.call("POST", f"/v1/approvals/{checked_id(approval, 't')}", verdict))


def _path_of(conversation: HasId | str | None) -> str:
    if conversation is None:
        return "/v1"
    return "/v1/conversations/" + segment(id_of(conversation), "A conversation's name")
