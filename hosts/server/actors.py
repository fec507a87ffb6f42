"""The routes of one actor. Each answer is found through the actor and a request id, and never by a task's id."""

import hashlib
import json
import re
from dataclasses import replace
from typing import Annotated, Any, Final, Literal

from fastapi import APIRouter, Path, Query, Request
from pydantic import AfterValidator, BaseModel, Field
from starlette.responses import Response

from ... import actors, storage
from ...actors import ActorHandle, NotFound, RepertoryError, TaskHandle, ToolError
from ...actors.hosting import MADE_UP, message_to, or_made_up, reply_pruned, shown_errors_of, state_data
from ..wire import Forbidden
from .access import Access, RequestAccess, decoded
from .bodies import Body, RequestId, Seconds
from .callers import Action, Attempt, ask_hook
from .views import STREAM
from .waiting import while_wanted

_KERNEL_ERRORS: Final = {
    name: each
    for name, each in (vars(storage) | vars(actors)).items()
    if isinstance(each, type) and issubclass(each, RepertoryError) and each is not ToolError
}
_OPERATORS_RIGHTS: Final = {"read_state": set(), "message": {"operate"}, "delete_actor": {"operate", "delete"}}
"""What one who oversees the store needs besides, to do without a grant."""

ActorName = Annotated[str, Path(description="The name of the actor's class."), AfterValidator(decoded)]
Key = Annotated[str, Path(description="The actor's key, percent-encoded."), AfterValidator(decoded)]
HandlerName = Annotated[str, Path(description="The name of the handler."), AfterValidator(decoded)]

router = APIRouter(prefix="/v1/actors/{actor}/{key}", tags=["actors"])


class Ask(Body):
    arguments: dict[str, Any] = Field(default={}, description="The handler's, by name.")
    request_id: RequestId = None
    metadata: dict[str, Any] = Field(default={}, description="Added to what the handler knows of its caller.")


class Tell(Ask):
    delay: float = Field(default=0, ge=0, description="The seconds after which it joins the mailbox.")


class Told(BaseModel):
    id: str = Field(description="The task of the message.")
    request_id: str = Field(description="The one that was given, or a new one. A request with it is the same message.")


class Reply(Told):
    status: Literal["pending", "done", "failed"] = Field(description="While pending, repeat with the `request_id`.")
    reply: Any = Field(default=None, description="What the handler returned, once it is done.")
    error: str | None = Field(default=None, description="Why it failed. The actor's state is then as it was.")


class ActorState(BaseModel):
    state: Any
    version: int


@router.post("/ask/{handler}")
async def ask_actor(
    access: RequestAccess,
    request: Request,
    actor: ActorName,
    key: Key,
    handler: HandlerName,
    body: Ask | None = None,
    wait: Seconds = 30,
) -> Reply:
    """Stores a message, waits until it is handled, and then answers however it stands."""
    handle, body = await _reach(access, "message", actor, key, handler), body or Ask()
    return await _reply(access, request, *await _send(access, handle, handler, body), wait)


@router.post("/tell/{handler}")
async def tell_actor(
    access: RequestAccess, actor: ActorName, key: Key, handler: HandlerName, body: Tell | None = None
) -> Told:
    """Answers once the message is stored."""
    handle = await _reach(access, "message", actor, key, handler)
    task, request_id = await _send(access, handle, handler, body or Tell())
    return Told(id=task.id, request_id=request_id)


@router.get("")
async def read_actor(access: RequestAccess, actor: ActorName, key: Key) -> ActorState:
    """Its state as last committed. It does not queue behind messages."""
    return ActorState(**await state_data(await _reach(access, "read_state", actor, key)))


@router.get("/watch", **STREAM)
async def watch_actor(access: RequestAccess, actor: ActorName, key: Key) -> Response:
    async def still_reads() -> None:
        await _reach(replace(access, caller=await access.identify()), "read_state", actor, key)

    return access.streams.of_frames((await _reach(access, "read_state", actor, key)).watch(), still_reads)


@router.delete("")
async def delete_actor(
    access: RequestAccess,
    request: Request,
    actor: ActorName,
    key: Key,
    request_id: Annotated[str | None, Query(min_length=1, max_length=1000)] = None,
    wait: Seconds = 30,
) -> Reply:
    """Deletes it after the messages that are queued, and answers as an ask does."""
    handle = await _reach(access, "delete_actor", actor, key)
    return await _reply(access, request, *await _send(access, handle, None, Ask(request_id=request_id)), wait)


async def _reach(access: Access, action: Action, actor: str, key: str, handler: str | None = None) -> ActorHandle[Any]:
    """The only way to a handle. A refusal tells nothing of what exists."""
    caller, reading = access.caller, action == "read_state"
    if caller.read_only and not reading:
        raise Forbidden("This token is read-only, and may not change an actor.")
    granted = any(each.allows(action, actor, key, handler) for each in caller.actors)
    granted = granted or (_OPERATORS_RIGHTS[action] <= set(caller.rights) and await access.oversees())
    attempt = Attempt(caller, action, None, actor=actor, key=key, handler=handler)
    if not granted or (access.authorize is not None and not await ask_hook(access.authorize, attempt)):
        purpose = "read" if reading else "delete" if handler is None else f"send {handler:.80} to"
        remedy = "" if granted else " That takes Caller(actors=[Grant(...)])."
        raise Forbidden(f"The app does not allow {caller.name} to {purpose} {actor:.80} {key!r:.80}.{remedy}")
    return access.harness.actor(actor, key)


async def _send(access: Access, handle: ActorHandle[Any], handler: str | None, body: Ask) -> tuple[TaskHandle, str]:
    """Callers can share an actor. So each has its request ids to itself, and can take none that the app will use."""
    caller = access.caller
    request_id = stored_id = or_made_up(body.request_id)
    if not ("operate" in caller.rights and await access.oversees()):
        whose = json.dumps([caller.name, caller.metadata, request_id], sort_keys=True)
        stored_id = (MADE_UP if request_id.startswith(MADE_UP) else "") + hashlib.sha256(whose.encode()).hexdigest()[
            :40
        ]
    metadata = await access.submission_metadata(body.metadata, None)
    delay = body.delay if isinstance(body, Tell) else None
    try:
        return await message_to(handle, handler, body.arguments, stored_id, metadata, delay), request_id
    except actors.RequestConflict as conflict:
        raise actors.RequestConflict(str(conflict).replace(repr(stored_id), repr(request_id))) from None


async def _reply(access: Access, request: Request, task: TaskHandle, request_id: str, wait: float) -> Reply:
    try:
        if wait:
            await while_wanted(request.receive, task.wait(wait))
        info = await task.info()
    except NotFound:
        raise reply_pruned(task.id) from None
    if info.status != "terminal":
        return Reply(id=task.id, request_id=request_id, status="pending")
    if info.outcome == "completed":
        return Reply(id=task.id, request_id=request_id, status="done", reply=info.result)
    error = info.error if info.error is None or await access.oversees() else _for_tenant(access, info.error, task.id)
    return Reply(id=task.id, request_id=request_id, status="failed", error=error)


def _for_tenant(access: Access, error: str, task_id: str) -> str:
    """The kernel's own errors name whatever the handler went on to use, which may be another tenant's."""
    shown = shown_errors_of(access.harness)
    for name in re.findall(r"(?:^|; )(\w+): ", error):
        if name in _KERNEL_ERRORS and not issubclass(_KERNEL_ERRORS[name], shown):
            return f"{name} (reference {task_id})"
    return error
