"""The UI message stream of Vercel's AI SDK, as `useChat` speaks it."""

import json
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any, Final, Literal

from fastapi import APIRouter
from pydantic import Field
from starlette.responses import Response

from ....actors import Entry, File, InvalidInput, Json, RequestConflict, Retracted
from ....storage import keys
from ..access import Access, Name, RequestAccess
from .chats import Chat, Id, Intent, Posted, stream
from .parked import APPROVAL_SIGNAL, Parked, open_calls
from .turns import Began, Channel, Delta, Ended, Event, Reply, Turn, with_files

_PART_TYPES: Final = {"thinking": "reasoning", "text": "text"}
_MOST_REMEMBERED: Final = 10_000

router = APIRouter(prefix="/v1/ui/vercel", tags=["front ends"])


class VercelApproval(Posted):
    id: str
    approved: bool | None = Field(default=None, strict=True)
    reason: str | None = None


class VercelPart(Posted):
    type: str
    text: str = ""
    url: str = ""
    filename: str | None = None
    tool_call_id: str | None = None
    state: str | None = None
    output: Any = None
    error_text: str | None = None
    approval: VercelApproval | None = None


class VercelMessage(Posted):
    id: Id
    role: str
    parts: list[VercelPart]


class VercelRequest(Posted):
    id: Id
    messages: list[VercelMessage] = Field(min_length=1, description="Only the last one is read.")
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str | None = None


@router.post("")
async def send_vercel_message(access: RequestAccess, body: VercelRequest) -> Response:
    """Takes a message, an edit, a regenerate, or the answers to parked calls, and streams the reply."""
    last = body.messages[-1]
    if last.role == "assistant":
        return _stream(access, await _go_on(access, body.id, last.parts), _asked_apart(last.parts))
    if last.role != "user":
        raise InvalidInput(f"The last message must be the user's, and has the role {last.role!r:.80}.")
    parts: list[str | File] = [
        each.text if each.type == "text" else File.from_data_url(each.url, name=each.filename)
        for each in last.parts
        if each.type in ("text", "file")
    ]
    intent: Intent = (
        "regenerate" if body.trigger == "regenerate-message" else "edit" if body.message_id == last.id else "send"
    )
    return _stream(access, await Chat.send(access, body.id, last.id, parts, intent))


@router.get("/{id}/stream")
async def resume_vercel_stream(access: RequestAccess, id: Name) -> Response:
    """The newest reply from its start, or 204 if it has ended and a client has been given that end."""
    chat = await Chat.open(access, id)
    turn = chat.turns[-1] if chat and chat.turns else None
    if chat is None or turn is None or turn.submission_id is None or turn.submission_id in access.streams.delivered:
        return Response(status_code=204)
    return _stream(access, await chat.reply_to(turn))


@router.get("/{id}/messages")
async def read_vercel_messages(access: RequestAccess, id: Name) -> list[dict[str, Any]]:
    """The history, for `useChat({messages})`. A chat that does not exist yet has none."""
    if (chat := await Chat.open(access, id)) is None or not chat.turns:
        return []
    view, last = await chat.conversation.view(window=1), chat.turns[-1]
    if view["conversation"]["run_id"] is None and view["entries"][-1]["id"] == last.last and last.submission_id:
        _note_delivery(access, last.submission_id)
    parked, turns = await chat.parked(), await with_files(chat.conversation, chat.turns)
    apart = _needs_own_step(parked, len(open_calls(view)))
    messages = [message for turn in turns for message in _messages(turn, () if apart else parked)]
    if apart:
        messages[-1]["parts"] += [{"type": "step-start"}, *(_waiting_part(_by_task(each)) for each in parked)]
    return [each for each in messages if each["parts"]]


async def _go_on(access: Access, chat_id: str, parts: Sequence[VercelPart]) -> Reply:
    """The client adds to the message that it has, so the reply goes on from the last of its calls."""
    chat, calls = await Chat.open(access, chat_id, to_write=True), {each.tool_call_id for each in parts}
    steps = chat.turns[-1].steps if chat and chat.turns else []
    known = [step for step in steps if any(each["id"] in calls for each in step.data.get("calls", ()))]
    if chat is None or not known:
        raise RequestConflict("The last message answers no call of the newest reply. Load the history again.")
    results = {}
    for part in parts:
        if part.state == "approval-responded" and part.approval:
            await chat.approve(part.approval.id, part.approval.approved is True, part.approval.reason or "")
        elif part.state == "output-available":
            text = part.output if isinstance(part.output, str) else json.dumps(part.output, ensure_ascii=False)
            results[str(part.tool_call_id)] = (text, False)
        elif part.state == "output-error":
            results[str(part.tool_call_id)] = (part.error_text or "It failed.", True)
    await chat.hand_in(results)
    return await chat.reply_to(chat.turns[-1], after=known[-1].id)


def _stream(access: Access, reply: Reply, answered: Sequence[VercelPart] = ()) -> Response:
    async def chunks() -> AsyncGenerator[Json, None]:
        writer = _Writer(reply, answered)
        async with aclosing(reply.events()) as events:
            async for event in events:
                for chunk in writer.chunks(event):
                    yield chunk
                if isinstance(event, Ended) and event.answer.status in ("done", "unanswered"):
                    _note_delivery(access, event.answer.submission_id)

    response = stream(access, reply.chat, chunks(), _error, b"data: [DONE]\n\n")
    response.headers["x-vercel-ai-ui-message-stream"] = "v1"
    return response


def _note_delivery(access: Access, submission_id: str) -> None:
    """A reply may end while its client is cut off. What is forgotten here is merely sent again."""
    delivered = access.streams.delivered
    delivered[submission_id] = None
    if len(delivered) > _MOST_REMEMBERED:
        del delivered[next(iter(delivered))]


class _Writer:
    """Calls are marked `providerExecuted`, so that the client runs none until it has passed the hooks and parked."""

    def __init__(self, reply: Reply, answered: Sequence[VercelPart]) -> None:
        self._reply, self._answered = reply, answered
        self._apart = bool(answered)
        """Whether the newest calls are no longer in the client's last step."""
        self._open: list[Channel] = []
        self._in_step = False

    def chunks(self, event: Event) -> Iterator[Json]:
        match event:
            case Began():
                yield {"type": "start", "messageId": _reply_id(self._reply.turn)}
                yield from filter(None, map(_acknowledgement, self._answered))
            case Delta(channel, text):
                yield from self._start_step()
                if channel not in self._open:
                    self._open.append(channel)
                    yield {"type": f"{_PART_TYPES[channel]}-start", "id": channel}
                yield {"type": f"{_PART_TYPES[channel]}-delta", "id": channel, "delta": text}
            case Retracted():  # The protocol cannot take text back.
                yield from self._close_parts(providerMetadata={"repertory": {"retracted": True}})
            case Entry(kind="assistant"):
                yield from (*self._start_step(), *self._close_parts())
                for call in event.data.get("calls", ()):
                    yield _input(call["id"], call["name"], call["arguments"], on_server=True)
                self._in_step = self._apart = False
                yield {"type": "finish-step"}
            case Entry():
                yield from self._result(event)
            case Ended():
                yield from (*self._close_parts(), *self._requests(event), _end(event))

    def _requests(self, ended: Ended) -> Iterator[Json]:
        if not (ended.parked and (self._apart or _needs_own_step(ended.parked, ended.open_calls))):
            yield from map(_request, ended.parked)
            return
        yield {"type": "start-step"}
        for call in map(_by_task, ended.parked):
            if call.signal == APPROVAL_SIGNAL:
                yield _input(call.call_id, call.name, call.arguments, on_server=True)
            yield _request(call)
        yield {"type": "finish-step"}

    def _start_step(self) -> Iterator[Json]:
        if not self._in_step:
            self._in_step = True
            yield {"type": "start-step"}

    def _close_parts(self, **more: Json) -> Iterator[Json]:
        while self._open:
            channel = self._open.pop(0)
            yield {"type": f"{_PART_TYPES[channel]}-end", "id": channel, **more}

    def _result(self, entry: Entry) -> Iterator[Json]:
        turn, call = self._reply.turn, {"toolCallId": entry.data["call"]}
        outcome = _outcome(turn, entry)
        state, approval = outcome.pop("state"), outcome.pop("approval", None)
        if approval and self._apart:  # Another part was denied in its place.
            state, outcome = "output-error", {"errorText": entry.text, "providerExecuted": True}
        elif approval and self._reply.after is None:
            yield {"type": "tool-approval-request", "approvalId": approval["id"], **call}
        yield {"type": f"tool-{state}", **call, **outcome}
        yield from map(_file, turn.files[entry.id])


def _needs_own_step(parked: Sequence[Parked], open_calls: int) -> bool:
    """The SDK posts an approval only once every other call of the last step has ended, and they may wait for it."""
    is_approval = any(each.signal == APPROVAL_SIGNAL for each in parked)
    return any(each.inner for each in parked) or (is_approval and open_calls > len(parked))


def _by_task(call: Parked) -> Parked:
    """In a step of its own, a call goes by the id of its task."""
    return replace(call, call_id=call.task_id)


def _asked_apart(parts: Sequence[VercelPart]) -> list[VercelPart]:
    last_step = takewhile(lambda each: each.type != "step-start", reversed(parts))
    return [each for each in last_step if keys.is_id(each.tool_call_id, "t")]


def _acknowledgement(part: VercelPart) -> Json:
    """No result will come for a part that was asked apart, and the SDK would post its answer again and again."""
    call = {"toolCallId": part.tool_call_id}
    if part.state == "output-error":
        return {"type": "tool-output-error", **call, "errorText": part.error_text or "", "providerExecuted": True}
    if part.state == "approval-responded" and not (part.approval and part.approval.approved):
        return {"type": "tool-output-denied", **call}
    if part.state in ("approval-responded", "output-available"):
        output = part.output if part.state == "output-available" else "Allowed."
        return {"type": "tool-output-available", **call, "output": output, "providerExecuted": True}
    return None


def _input(call_id: str, name: str, arguments: Json, *, on_server: bool) -> Json:
    call = {"toolCallId": call_id, "toolName": name, "input": arguments}
    return {"type": "tool-input-available", **call, "providerExecuted": on_server}


def _request(call: Parked) -> Json:
    if call.signal == APPROVAL_SIGNAL:
        return {"type": "tool-approval-request", "approvalId": call.task_id, "toolCallId": call.call_id}
    return _input(call.call_id, call.name, call.arguments, on_server=False)


def _end(ended: Ended) -> Json:
    if ended.error is not None:
        return _error(ended.error)
    if ended.answer.reason == "aborted":
        return {"type": "abort"}
    reason = "tool-calls" if ended.parked else "length" if ended.answer.truncated else "stop"
    return {"type": "finish", "finishReason": reason}


def _error(message: str) -> Json:
    return {"type": "error", "errorText": message}


def _reply_id(turn: Turn) -> str:
    return f"{turn.entry.id}-reply"


def _file(file: File) -> Json:
    named = {"filename": file.name} if file.name else {}
    return {"type": "file", "mediaType": file.media_type, "url": file.data_url(), **named}


def _outcome(turn: Turn, result: Entry) -> dict[str, Json]:
    """The fields that a result gives its part."""
    decision = turn.decisions.get(result.data["call"])
    if decision is not None and decision.data["verdict"] == "denied":
        approval = {"id": decision.data["approval"], "approved": False, "reason": decision.data["reason"]}
        return {"state": "output-denied", "approval": approval}
    if result.error:
        return {"state": "output-error", "errorText": result.text, "providerExecuted": True}
    output: Json = result.text
    if result.text.startswith(("{", "[")):  # What a tool returns is stored as the text that the model reads.
        with suppress(ValueError, RecursionError):
            output = json.loads(result.text, parse_constant=str)
    details = {"toolMetadata": {"details": result.data["details"]}} if "details" in result.data else {}
    return {"state": "output-available", "output": output, "providerExecuted": True, **details}


def _messages(turn: Turn, parked: Sequence[Parked]) -> Iterator[Json]:
    text = [{"type": "text", "text": turn.entry.text}] if turn.entry.text else []
    yield {"id": turn.id, "role": "user", "parts": [*map(_file, turn.files[turn.entry.id]), *text]}
    parts = [part for step in turn.steps for part in _parts(turn, step, {each.call_id: each for each in parked})]
    yield {"id": _reply_id(turn), "role": "assistant", "parts": parts}


def _parts(turn: Turn, step: Entry, parked: dict[str, Parked]) -> Iterator[Json]:
    yield {"type": "step-start"}
    for kind, text in (("reasoning", step.data.get("thinking")), ("text", step.text)):
        if text:
            yield {"type": kind, "text": text, "state": "done"}
    for call in step.data.get("calls", ()):
        part = {"type": f"tool-{call['name']}", "toolCallId": call["id"], "input": call["arguments"]}
        part |= {"state": "input-available", "providerExecuted": True}
        if (result := turn.results.get(call["id"])) is not None:
            yield from (part | _outcome(turn, result), *map(_file, turn.files[result.id]))
        else:
            yield _waiting_part(parked[call["id"]]) if call["id"] in parked else part


def _waiting_part(call: Parked) -> Json:
    part = {"type": f"tool-{call.name}", "toolCallId": call.call_id, "input": call.arguments}
    if call.signal == APPROVAL_SIGNAL:
        return part | {"state": "approval-requested", "providerExecuted": True, "approval": {"id": call.task_id}}
    return part | {"state": "input-available", "providerExecuted": False}
