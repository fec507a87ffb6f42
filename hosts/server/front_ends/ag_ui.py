"""The AG-UI protocol. Each of its runs ends with a snapshot of the messages, which sets the client's own right."""

import base64
import json
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from functools import cache
from typing import Any, Final, Literal

from fastapi import APIRouter
from pydantic import Field
from starlette.responses import Response

from ....actors import Entry, File, InvalidInput, Json, Retracted
from ....extensions.browser import Page, PageContext
from ..access import Access, Name, RequestAccess
from ..errors import log
from .chats import Chat, Id, Intent, Posted, stream
from .parked import APPROVAL_SIGNAL, Parked
from .turns import Began, Channel, Delta, Ended, Reply, Turn, read_turns, with_files

_ANSWERED: Final = "repertory.answered"
"""In the metadata of a user's message. A client that posts one last has seen its reply and dropped it: a regenerate."""
_APPROVAL_SCHEMA: Final = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
}

router = APIRouter(prefix="/v1/ui/ag-ui", tags=["front ends"])


class AgUiSource(Posted):
    type: str
    value: str
    mime_type: str = "application/octet-stream"


class AgUiPart(Posted):
    text: str = ""
    source: AgUiSource | None = None
    metadata: Any = None

    def content(self) -> str | File:
        if self.source is None:
            return self.text
        name = self.metadata.get("filename") if isinstance(self.metadata, dict) else None
        inline = f"data:{self.source.mime_type};base64," if self.source.type == "data" else ""
        return File.from_data_url(inline + self.source.value, name=name)


class AgUiMessage(Posted):
    id: Id
    role: str
    content: str | list[AgUiPart] | dict[str, Any] | None = None
    tool_call_id: str = ""
    error: str | None = None
    metadata: dict[str, Any] | None = None

    def parts(self) -> list[str | File]:
        if isinstance(self.content, list):
            return [each.content() for each in self.content]
        return [self.content if isinstance(self.content, str) else ""]


class AgUiResume(Posted):
    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: Any = None

    def verdict(self) -> tuple[bool, str]:
        match self.status, self.payload:
            case "cancelled", _:
                return False, ""
            case _, {"approved": bool(approved), **rest} if rest.keys() <= {"reason"}:
                return approved, str(rest.get("reason") or "")
        raise InvalidInput('The payload of an approval is {"approved": true or false}, and may have a "reason".')


class AgUiContext(Posted):
    description: str
    value: Any


class AgUiTool(Posted):
    name: str


class AgUiRequest(Posted):
    thread_id: Id
    run_id: str
    messages: Sequence[AgUiMessage] = ()
    resume: list[AgUiResume] | None = None
    forwarded_props: Any = None
    tools: list[AgUiTool] | None = Field(default=None, description="Only those that the server declares are offered.")
    context: list[AgUiContext] | None = None
    state: Any = None


@router.post("")
async def run_ag_ui_agent(access: RequestAccess, body: AgUiRequest) -> Response:
    """Takes a message, or the answers to parked calls, and streams the reply. With neither, it loads and resumes."""
    last = next((each for each in reversed(body.messages) if each.role in ("user", "assistant", "tool")), None)
    chat = None
    if last is not None and last.role == "user":
        asked = isinstance(body.forwarded_props, dict) and body.forwarded_props.get("regenerate") is True
        intent: Intent = "regenerate" if asked or _ANSWERED in (last.metadata or {}) else "send or edit"
        reply: Reply | None = await Chat.send(
            access, body.thread_id, last.id, last.parts(), intent, _page(access, body)
        )
    else:
        chat = await Chat.open(access, body.thread_id)
        reply = await _go_on(access, chat, body) if chat and chat.turns and chat.turns[-1].submission_id else None
    conversation = reply.chat if reply else chat.conversation if chat else None
    return stream(access, conversation, _Run(body, await _turns_of(chat)).events(reply), _error)


@router.get("/{id}/messages")
async def read_ag_ui_messages(access: RequestAccess, id: Name) -> list[dict[str, Any]]:
    """The history, for `initialMessages`. A thread that does not exist yet has none."""
    return _messages(await _turns_of(await Chat.open(access, id)))


def _page(access: Access, body: AgUiRequest) -> Page | None:
    """What the app takes of the rest of a request. Its developer is told once of what it does not."""
    installed = access.harness.extensions.values()
    if {each.name for each in body.tools or ()} - {tool.name for each in installed for tool in each.tools}:
        _warn_once("offers tools that the app lacks, so the model does not get them. Declare each with in_browser().")
    page = Page([each.model_dump() for each in body.context or ()], None if body.state == {} else body.state)
    if any(isinstance(each, PageContext) for each in installed):
        return page
    if page != Page():
        _warn_once("sends a context or a state, which the agent does not see. To show it, install PageContext().")
    return None


@cache
def _warn_once(what: str) -> None:
    log.warning("An AG-UI client %s", what)


async def _turns_of(chat: Chat | None) -> Sequence[Turn]:
    return await with_files(chat.conversation, chat.turns) if chat else []


async def _go_on(access: Access, chat: Chat, body: AgUiRequest) -> Reply:
    for each in body.resume or ():
        await chat.approve(each.interrupt_id, *each.verdict())
    parked, results = {each.call_id for each in await chat.parked()}, {}
    for message in body.messages:
        if message.role == "tool" and message.tool_call_id in parked:
            await access.require("submit", chat.conversation)
            if not all(isinstance(each, str) for each in message.parts()):
                raise InvalidInput("The result of a browser's tool is text. Send a file in a message of its own.")
            results[message.tool_call_id] = (message.error or "\n".join(map(str, message.parts())), bool(message.error))
    await chat.hand_in(results, _page(access, body))
    return await chat.reply_to(chat.turns[-1], after=chat.turns[-1].last)


class _Run:
    def __init__(self, body: AgUiRequest, turns: Sequence[Turn]) -> None:
        self._ids, self._turns = {"threadId": body.thread_id, "runId": body.run_id}, turns
        self._client_has = {each.id for each in body.messages}
        self._open: dict[Channel, str] = {}

    async def events(self, reply: Reply | None) -> AsyncGenerator[Json, None]:
        yield {"type": "RUN_STARTED", **self._ids}
        if reply is None or reply.after is not None:
            for event in self._snapshot(self._turns, live=reply is not None):
                yield event
        if reply is None:
            yield {"type": "RUN_FINISHED", **self._ids}
            return
        async with aclosing(reply.events()) as events:
            async for happened in events:
                for event in await self._tell(reply, happened):
                    yield event

    async def _tell(self, reply: Reply, happened: Began | Delta | Retracted | Entry | Ended) -> list[Json]:
        match happened:
            case Delta(channel, text):
                return list(self._delta(channel, text, _step_id(reply.turn)))
            case Retracted():
                turns = await with_files(reply.chat, await read_turns(reply.chat, reply.turn.last))
                return [*self._close(), *self._snapshot(turns, live=True)]
            case Entry(kind="assistant"):
                return [*self._close(), *_calls(happened.data.get("calls", ()), _step_id(reply.turn, happened))]
            case Entry():
                result = _result(reply.turn, happened)
                fields = {"messageId": result["id"], "toolCallId": result["toolCallId"], "content": result["content"]}
                return [{"type": "TOOL_CALL_RESULT", **fields}]
            case Ended():
                turns = await with_files(reply.chat, await read_turns(reply.chat))
                inner = [
                    {"id": each.call_id, "name": each.name, "arguments": each.arguments}
                    for each in happened.parked
                    if each.inner
                ]  # They stand in a message of their own, which the next snapshot drops.
                asked = _calls(inner, f"{reply.turn.entry.id}-inner")
                return [*self._close(), *self._snapshot(turns), *asked, self._end(happened)]
        return []

    def _delta(self, channel: Channel, text: str, step_id: str) -> Iterator[Json]:
        is_new, message_id = channel not in self._open, step_id + ("-thinking" if channel == "thinking" else "")
        self._open[channel] = message_id
        if is_new and channel == "thinking":
            yield {"type": "REASONING_START", "messageId": message_id}
        kind, role = ("REASONING", "reasoning") if channel == "thinking" else ("TEXT", "assistant")
        if is_new:
            yield {"type": f"{kind}_MESSAGE_START", "messageId": message_id, "role": role}
        yield {"type": f"{kind}_MESSAGE_CONTENT", "messageId": message_id, "delta": text}

    def _close(self) -> Iterator[Json]:
        still_open, self._open = self._open, {}
        for channel, message_id in still_open.items():
            ends = ("REASONING_MESSAGE_END", "REASONING_END") if channel == "thinking" else ("TEXT_MESSAGE_END",)
            yield from ({"type": each, "messageId": message_id} for each in ends)

    def _snapshot(self, turns: Sequence[Turn], *, live: bool = False) -> Iterator[Json]:
        # A client adds the messages that it lacks at the end, wherever they belong.
        if self._client_has and any(each.id not in self._client_has for each in turns):
            yield {"type": "MESSAGES_SNAPSHOT", "messages": []}
        self._client_has = {each.id for each in turns}
        yield {"type": "MESSAGES_SNAPSHOT", "messages": _messages(turns, live=live)}

    def _end(self, ended: Ended) -> Json:
        if ended.error is not None:
            return _error(ended.error) | {"code": ended.answer.reason or "stalled"}
        outcome: Json = {"type": "success", "pendingToolCallIds": [each.call_id for each in ended.parked]}
        if interrupts := [_interrupt(each) for each in ended.parked if each.signal == APPROVAL_SIGNAL]:
            outcome = {"type": "interrupt", "interrupts": interrupts}
        elif ended.answer.reason == "aborted":
            outcome = {"type": "cancelled"}
        return {"type": "RUN_FINISHED", **self._ids, "outcome": outcome}


def _error(message: str) -> Json:
    return {"type": "RUN_ERROR", "message": message}


def _interrupt(call: Parked) -> Json:
    about = {"reason": "tool_call", "message": f"Allow {call.name}?", "responseSchema": _APPROVAL_SCHEMA}
    return {"id": call.task_id, "toolCallId": call.call_id, **about}


def _step_id(turn: Turn, step: Entry | None = None) -> str:
    """Of a step, or of the one that is being streamed, which has no entry yet."""
    before = [each for each in turn.steps if not each.error and (step is None or each.id < step.id)]
    return f"{turn.entry.id}-{len(before)}"


def _calls(calls: Sequence[Json], step_id: str) -> Iterator[Json]:
    for call in calls:
        yield {
            "type": "TOOL_CALL_START",
            "toolCallId": call["id"],
            "toolCallName": call["name"],
            "parentMessageId": step_id,
        }
        yield {"type": "TOOL_CALL_ARGS", "toolCallId": call["id"], "delta": json.dumps(call["arguments"])}
        yield {"type": "TOOL_CALL_END", "toolCallId": call["id"]}


def _messages(turns: Sequence[Turn], *, live: bool = False) -> list[Json]:
    """While the last turn is `live`, a client that is cut off may post its message again, and must not regenerate."""
    messages = []
    for turn in turns:
        mark = {} if live and turn is turns[-1] else {"metadata": {_ANSWERED: True}}
        messages.append({"id": turn.id, "role": "user", "content": _content(turn, turn.entry), **mark})
        for step in turn.steps:
            if not (step.error and live and turn is turns[-1]):
                messages += _step_messages(turn, step)
    return messages


def _step_messages(turn: Turn, step: Entry) -> Iterator[Json]:
    step_id, calls = _step_id(turn, step), step.data.get("calls", ())
    if thinking := step.data.get("thinking"):
        yield {"id": f"{step_id}-thinking", "role": "reasoning", "content": thinking}
    written = [
        {
            "id": each["id"],
            "type": "function",
            "function": {"name": each["name"], "arguments": json.dumps(each["arguments"])},
        }
        for each in calls
    ]
    yield {"id": step_id, "role": "assistant", "content": step.text} | ({"toolCalls": written} if written else {})
    yield from (_result(turn, turn.results[each["id"]]) for each in calls if each["id"] in turn.results)


def _result(turn: Turn, entry: Entry) -> Json:
    message = {"id": entry.id, "role": "tool", "toolCallId": entry.data["call"], "content": _content(turn, entry)}
    return message | ({"error": entry.error} if entry.error else {})


def _content(turn: Turn, entry: Entry) -> Json:
    files = [_file(each) for each in turn.files[entry.id]]
    return [{"type": "text", "text": entry.text}, *files] if files else entry.text


def _file(file: File) -> Json:
    kind = file.media_type.partition("/")[0]
    source = {"type": "data", "value": base64.b64encode(file.data).decode(), "mimeType": file.media_type}
    named = {"metadata": {"filename": file.name}} if file.name else {}
    return {"type": kind if kind in ("image", "audio", "video") else "document", "source": source, **named}
