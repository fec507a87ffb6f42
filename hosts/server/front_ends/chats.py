"""What a front end can do. Of all that it posts, only the newest message and answers to parked calls count."""

import json
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal, TypeAlias
from urllib.parse import urlencode

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel
from starlette.responses import Response

from ....actors import Conversation, InputRefused, Json, NotFound, RequestConflict, Transaction, Watch
from ....actors.hosting import Content, checked_name, input_content
from ....extensions.approvals import Approvals
from ....extensions.browser import BROWSER_SIGNAL, PAGE, Page
from ..access import Access, Name, RequestAccess
from ..callers import Caller
from ..errors import status_and_body
from ..pieces import json_pieces
from ..streams import EventStream
from .parked import APPROVAL_SIGNAL, Parked, inner_calls, parked_calls
from .turns import Reply, Turn, read_turns

Id = Annotated[str, Field(min_length=1, max_length=500)]
Intent: TypeAlias = Literal["send", "edit", "send or edit", "regenerate"]

router = APIRouter(prefix="/v1/ui", tags=["front ends"])


@router.post("/vercel/{id}/stop", status_code=204, name="stop_vercel_chat")
@router.post("/ag-ui/{id}/stop", status_code=204, name="stop_ag_ui_thread")
async def stop(access: RequestAccess, id: Name) -> None:
    """Aborts the run. Hanging up does not, since a reload looks just the same."""
    name = name_of(access.caller, id)

    async def abort() -> None:
        with suppress(NotFound):
            await (await access.conversation(name, "abort")).abort()

    is_sending = (sending := access.streams.sending(name)).locked()
    await abort()
    if is_sending:  # The message that is to be stopped may still be with its guard.
        async with sending:
            await abort()


class Posted(BaseModel):
    """Front ends add fields of their own, which are ignored."""

    model_config = ConfigDict(alias_generator=to_camel, allow_inf_nan=False)


def name_of(caller: Caller, chat_id: str) -> str:
    """Names are shared by all tenants, and a browser picks its ids without asking."""
    tenant = urlencode(sorted(caller.metadata.items()))
    return f"{tenant}/{chat_id}" if tenant else chat_id


def chat_id_in(body: bytes, protocol: str) -> str:
    """For a cluster to route by. Any partition can say what is wrong with a body that has none."""
    with suppress(ValueError, RecursionError, LookupError, TypeError):
        return checked_name(json.loads(body)["id" if protocol == "vercel" else "threadId"], "A chat's id")
    return "?"


@dataclass(frozen=True, slots=True)
class Chat:
    access: Access
    conversation: Conversation
    turns: Sequence[Turn]
    """As they were when it was opened."""
    signals: Sequence[str]
    """What this caller can give a parked call."""

    @classmethod
    async def open(cls, access: Access, chat_id: str, *, to_write: bool = False) -> "Chat | None":
        try:
            found = await access.conversation(name_of(access.caller, chat_id))
        except NotFound:
            return None
        if to_write:
            await access.require("submit", found)
        approves = "approve" in access.caller.rights and await access.may("approve", await found.info())
        signals = [] if access.caller.read_only else [BROWSER_SIGNAL, *([APPROVAL_SIGNAL] if approves else [])]
        return cls(access, found, await read_turns(found), signals)

    @classmethod
    async def send(
        cls, access: Access, chat_id: str, message_id: str, parts: Content, intent: Intent, page: Page | None = None
    ) -> Reply:
        """Stores a message once. An edit or a regenerate first rewinds the chat to where the message stood."""
        input_content(parts)  # What will be refused must not leave an empty conversation behind.
        checked_name(message_id, "A message's id")
        async with access.streams.sending(name := name_of(access.caller, chat_id)):
            await access.find_or_create(name, "submit", {})
            if (chat := await cls.open(access, chat_id, to_write=True)) is None:
                raise NotFound(f"The chat {chat_id!r} has just been deleted.")
            return await chat._send(message_id, parts, intent, page)

    async def _send(self, message_id: str, parts: Content, intent: Intent, page: Page | None) -> Reply:
        access, conversation = self.access, self.conversation
        metadata = await access.submission_metadata({}, conversation)
        known = next((each for each in self.turns if each.id == message_id), None)
        if known and await self._repeats(known, parts, intent):
            return await self.reply_to(known)
        content = await conversation.screen(parts, metadata=metadata)
        if known and await self._repeats(known, content, intent):
            return await self.reply_to(known)
        if known and intent == "send":
            raise RequestConflict(f"The message {message_id!r} is stored with other content. Give this a new id.")
        page = await self._screened(page)
        # A user who writes on has no mind to answer what is parked, and the message would wait behind it for ever.
        if known is not None or await self.parked():
            await access.require("abort", conversation)
            if known is not None:
                await access.require("fork", conversation)
            await conversation.abort()
        if known is not None:
            conversation = await conversation.rewind(known.entry)

        def admit(tx: Transaction) -> str:
            if page is not None:
                tx.set_document(PAGE, page)
            return tx.submit(content, request_id=message_id, metadata=metadata, screened=True)

        admitted = await access.harness.submission(await conversation.commit(admit))
        return Reply(access, conversation, admitted, self.signals, None)

    async def _screened(self, page: Page | None) -> Page | None:
        if page is None or page == Page():
            return page
        metadata = await self.access.submission_metadata({}, self.conversation)
        passed = await self.conversation.screen(json.dumps(asdict(page), ensure_ascii=False), metadata=metadata)
        try:
            return Page(**json.loads(input_content(passed)["text"]))
        except (ValueError, TypeError):
            raise InputRefused("A guard changed the page's context or state into what is no longer JSON.") from None

    async def _repeats(self, known: Turn, content: Content, intent: Intent) -> bool:
        # An edit that changes nothing still drops what came after the message.
        if intent == "regenerate" or (intent == "edit" and known is not self.turns[-1]):
            return False
        stored = [known.entry.text, *await self.conversation.attachments(known.entry)]
        return input_content(stored) == input_content(content)

    async def reply_to(self, turn: Turn, after: str | None = None) -> Reply:
        if turn.submission_id is None:
            raise RequestConflict(f"The message {turn.id!r} was imported, and has no run. Send one, or regenerate it.")
        submission = await self.access.harness.submission(turn.submission_id)
        return Reply(self.access, self.conversation, submission, self.signals, after)

    async def parked(self) -> list[Parked]:
        if not (view := await self.conversation.view(window=0))["tools"]:
            return []
        async with self.conversation.watch_tasks() as trees:
            tree = (await anext(trees)).view
        return parked_calls(view, self.signals) + await inner_calls(self.access, view, tree, self.signals)

    async def approve(self, approval_id: str, allow: bool, reason: str) -> None:
        """An answer that comes again, or late, changes nothing."""
        await self.access.require("approve", self.conversation)
        for call in await self.parked():
            if (call.signal, call.task_id) == (APPROVAL_SIGNAL, approval_id):
                answer = Approvals.allow if allow else Approvals.deny
                await answer(self.access.harness, approval_id, by=self.access.caller.name, reason=reason)

    async def hand_in(self, results: Mapping[str, tuple[str, bool]], page: Page | None = None) -> None:
        """Takes each text, and whether it is an error's, by its call or its task. Only a browser's tool gets one."""
        if results and (passed := await self._screened(page)) is not None:  # The tool may have changed the page.
            await self.conversation.commit(lambda tx: tx.set_document(PAGE, passed))
        metadata = await self.access.submission_metadata({}, self.conversation)
        for call in await self.parked():
            if call.signal == BROWSER_SIGNAL and (result := results.get(call.task_id) or results.get(call.call_id)):
                text, failed = result
                try:
                    if text.strip():
                        text = input_content(await self.conversation.screen(text, metadata=metadata))["text"]
                except InputRefused as refusal:
                    text, failed = f"The result was refused. {refusal}", True
                value = {"error" if failed else "output": text}
                await self.access.harness.signal(call.task_id, BROWSER_SIGNAL, value, request_id=BROWSER_SIGNAL)


def stream(
    access: Access,
    conversation: Conversation | None,
    items: AsyncGenerator[Json, None],
    failure: Callable[[str], Json],
    last_line: bytes = b"",
) -> Response:
    """Server-sent events. `failure` puts an error's message as the protocol has it."""

    async def events() -> AsyncGenerator[Any, None]:
        yield b"\n"  # The response starts now, though the message may wait its turn.
        try:
            async with aclosing(items):
                async for item in items:
                    yield item
        except Exception as error:
            yield failure(json.loads(status_and_body(access.harness, error)[1])["error"]["message"])
        yield last_line

    return EventStream(access.streams, Watch(events()), _encode, access.still_reads(conversation))


def _encode(item: bytes | Json) -> Iterator[bytes]:
    if isinstance(item, bytes):
        yield item
    else:
        yield from (b"data: ", *json_pieces(item), b"\n\n")
