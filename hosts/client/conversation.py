"""The handle of a conversation on a server. See `Conversation` for what each method does."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...actors import (
    Agent,
    ConversationEvent,
    ConversationInfo,
    ConversationLike,
    DefinitionError,
    Document,
    Entry,
    File,
    Frame,
    Image,
    InvalidInput,
    Json,
    Message,
    Watch,
)
from ...actors.hosting import (
    WINDOW,
    Content,
    HasId,
    WhenBusy,
    agent_data,
    checked_history,
    checked_id,
    checked_metadata,
    files_in,
    images_in,
    input_content,
)
from ...storage.values import freeze_exact
from ..wire import Transcript
from .connection import ServerConnection, parse, segment
from .handles import RemoteHandle, RemoteSubmission, RemoteTask, or_new


@dataclass(frozen=True, slots=True)
class RemoteConversation(RemoteHandle, ConversationLike):
    """A conversation on a server, used like a local `Conversation`. Get one from `Client.conversation`."""

    name: str | None = None

    async def submit(
        self,
        content: Content,
        *,
        request_id: str | None = None,
        when_busy: WhenBusy = "follow_up",
        metadata: Mapping[str, Json] | None = None,
    ) -> RemoteSubmission:
        checked = input_content(content)
        sent = [checked["text"], *(each for kind in checked.get("data", {}).values() for each in kind)]
        return await self._admit("submissions", request_id, metadata, content=sent, when_busy=when_busy)

    async def write(
        self,
        text: str = "",
        *,
        kind: str = "note",
        data: Mapping[str, Json] | None = None,
        request_id: str | None = None,
        metadata: Mapping[str, Json] | None = None,
    ) -> RemoteSubmission:
        data = freeze_exact(dict(data) if isinstance(data, Mapping) else data, "The entry's data")
        return await self._admit("entries", request_id, metadata, text=text, kind=kind, data=data)

    async def reset(
        self, text: str = "", *, request_id: str | None = None, metadata: Mapping[str, Json] | None = None
    ) -> RemoteSubmission:
        return await self._admit("reset", request_id, metadata, text=text)

    async def retry(
        self, *, request_id: str | None = None, metadata: Mapping[str, Json] | None = None
    ) -> RemoteSubmission:
        return await self._admit("retry", request_id, metadata)

    async def abort(self, *, wait: bool = True) -> None:
        await self._server.call("POST", f"{self._path}/abort", wait=wait, repeatable=False)

    async def delete(self, *, erase: bool = False) -> None:
        await self._server.call("DELETE", self._path, erase=erase, repeatable=False)

    async def idle(self, timeout: float | None = None) -> None:
        await self._server.poll(f"{self._path}/idle", lambda state: state["idle"], timeout)

    async def compact(self, instructions: str | None = None) -> RemoteTask:
        task = await self._server.call(
            "POST", f"{self._path}/compact", {"instructions": instructions}, repeatable=False
        )
        return RemoteTask(self._server, task["id"])

    async def fork(
        self,
        name: str | None = None,
        *,
        at: HasId | str | None = None,
        agent: Agent | None = None,
        metadata: Mapping[str, Json] | None = None,
    ) -> "RemoteConversation":
        return await find_or_create(self._server, f"{self._path}/fork", name, agent, metadata, at=_entry_id(at))

    async def rewind(self, before: HasId | str) -> "RemoteConversation":
        info = await self._server.call("POST", f"{self._path}/rewind", {"before": _entry_id(before)}, repeatable=False)
        return RemoteConversation(self._server, info["id"], info["name"])

    async def import_messages(self, messages: Sequence[Message]) -> None:
        checked_history(messages)
        await self._server.call("POST", f"{self._path}/messages", Transcript(messages=messages).model_dump(mode="json"))

    async def messages(self) -> list[Message]:
        return list(parse(Transcript, await self._server.call("GET", f"{self._path}/messages")).messages)

    async def configure(self, **changes: Any) -> None:
        try:
            data = replace(Agent(), **changes).to_data()
        except TypeError as error:
            raise InvalidInput(f"The agent cannot be configured so: {error}") from None
        await self._server.call("PATCH", f"{self._path}/agent", {name: data.get(name) for name in changes})

    async def info(self) -> ConversationInfo:
        return parse(ConversationInfo, await self._server.call("GET", self._path))

    async def agent(self) -> Agent:
        return Agent.from_data(await self._server.call("GET", f"{self._path}/agent"))

    async def document(self, document: Document[Any] | str) -> Any:
        """A document's value: typed for a `Document`, and as it is stored for a name."""
        return await read_document(self._server, self._path, document)

    async def inbox(self) -> list[RemoteSubmission]:
        return [RemoteSubmission(self._server, each["id"]) for each in (await self.view(window=0))["inbox"]]

    async def submission(self, request_id: str) -> RemoteSubmission:
        found = await self._server.call("GET", f"{self._path}/submissions", request_id=request_id)
        return RemoteSubmission(self._server, found["id"])

    def entries(
        self, *, after: HasId | str | None = None, before: HasId | str | None = None, reverse: bool = False
    ) -> AsyncGenerator[Entry, None]:
        bounds = {"after": _entry_id(after), "before": _entry_id(before), "reverse": reverse}
        return self._server.items(Entry, f"{self._path}/entries", "before" if reverse else "after", **bounds)

    async def attachments(self, entry: HasId | str) -> list[Image | File]:
        found = await self._server.call("GET", f"{self._path}/entries/{checked_id(entry, 'e')}/attachments")
        return [*images_in(found), *files_in(found)]

    def search(self, query: str, *, before: HasId | str | None = None) -> AsyncGenerator[Entry, None]:
        return self._server.items(Entry, f"{self._path}/search", "before", query=query, before=_entry_id(before))

    async def view(self, *, window: int = WINDOW) -> Json:
        return await self._server.call("GET", f"{self._path}/view", window=window)

    def watch(self, *, window: int = WINDOW) -> Watch[Frame]:
        return self._server.frames(f"{self._path}/watch", window=window)

    def events(self, *, window: int = WINDOW) -> Watch[ConversationEvent]:
        return self._server.events(f"{self._path}/events", window=window)

    def watch_document(self, document: Document[Any] | str) -> Watch[Frame]:
        return self._server.frames(f"{document_path(self._path, document)}/watch")

    def watch_tasks(self) -> Watch[Frame]:
        return self._server.frames(f"{self._path}/tasks/watch")

    @property
    def _path(self) -> str:
        return f"/v1/conversations/{self.id}"

    async def _admit(
        self, route: str, request_id: str | None, metadata: Mapping[str, Json] | None, **body: Json
    ) -> RemoteSubmission:
        body |= {"request_id": or_new(request_id), "metadata": checked_metadata(metadata)}
        admitted = await self._server.call("POST", f"{self._path}/{route}", body)
        return RemoteSubmission(self._server, admitted["id"])


async def find_or_create(
    server: ServerConnection,
    path: str,
    name: str | None,
    agent: Agent | None,
    metadata: Mapping[str, Json] | None,
    **more: Json,
) -> RemoteConversation:
    body = {"name": name, "agent": agent_data(agent) or None, "metadata": checked_metadata(metadata), **more}
    info = await server.call("POST", path, body, repeatable=name is not None)
    return RemoteConversation(server, info["id"], info["name"])


def document_path(owner_path: str, document: Document[Any] | str) -> str:
    if isinstance(document, Document):
        owner_path, document = "/v1" if document.scope == "harness" else owner_path, document.name
    return f"{owner_path}/documents/{segment(document, 'The name of a document')}"


async def read_document(server: ServerConnection, owner_path: str, document: Document[Any] | str) -> Any:
    stored = await server.call("GET", document_path(owner_path, document))
    return document_value(document, **stored) if isinstance(document, Document) else stored["value"]


def document_value(document: Document[Any], value: Json, version: int | None) -> Any:
    if version is None:
        return document._initial()
    if version < document.version and document._migrate is not None:
        value = document._codec.dump(document._migrate(value, version))
    elif version != document.version:
        raise DefinitionError(
            f"The document {document.name} is stored as version {version}, and defined here as {document.version}. "
            "Use the server's definition."
        )
    return document._codec.load(value)


def _entry_id(entry: HasId | str | None) -> str | None:
    return None if entry is None else checked_id(entry, "e")
