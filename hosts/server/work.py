"""The routes of submissions, tasks and approvals."""

from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace

from fastapi import APIRouter, Depends, Request

from ...actors import Inspection, InvalidInput, NotFound, TaskInfo, TaskNode
from ...extensions.approvals import Approval, Approvals, Decision, Receipt
from . import bodies
from .access import Access, Name, RequestAccess
from .bodies import Limit, Page, Seconds, SubmissionState, state_of
from .callers import Caller
from .queries import only_known_parameters
from .waiting import while_wanted

router = APIRouter(prefix="/v1", tags=["work"])


@router.get("/me")
async def read_caller(access: RequestAccess) -> Caller:
    return access.caller


@router.get("/submissions/{id}")
async def read_submission(access: RequestAccess, request: Request, id: str, wait: Seconds = 0) -> SubmissionState:
    """`wait` waits until it is done or unanswered, and then answers however it stands."""
    submission = await access.submission(id)
    if wait:
        await while_wanted(request.receive, submission.wait(wait))
    return await state_of(submission)


@router.post("/submissions/{id}/withdraw")
async def withdraw(access: RequestAccess, id: str) -> dict[str, bool]:
    """`withdrawn` is false if it is no longer queued."""
    return {"withdrawn": await (await access.submission(id, "withdraw")).withdraw()}


@router.get("/tasks", dependencies=[Depends(only_known_parameters)])
async def inspect_store(access: RequestAccess, after: str | None = None, limit: Limit = 100) -> Page[TaskNode]:
    """Pass `next` as `after`."""
    await access.require("read")
    return _in_tree_order(await access.harness.inspect(after=after, limit=limit))


@router.get("/conversations/{name}/tasks", dependencies=[Depends(only_known_parameters)])
async def inspect_conversation(
    access: RequestAccess, name: Name, after: str | None = None, limit: Limit = 100
) -> Page[TaskNode]:
    """Its live tasks and its subagents'. Within a page, each is followed by those below it."""
    return _in_tree_order(await access.harness.inspect(await access.conversation(name), after=after, limit=limit))


def _in_tree_order(page: Inspection) -> Page[TaskNode]:
    parents = {node.task.id: node.parent_id for node in page}  # One may be on another page.
    return Page(items=[replace(node, parent_id=parents[node.task.id]) for node in Inspection.of(page)], next=page.next)


@router.get("/tasks/{id}")
async def read_task(access: RequestAccess, request: Request, id: str, wait: Seconds = 0) -> TaskInfo:
    """`wait` waits until it has ended."""
    task = await access.task(id)
    if wait:
        await while_wanted(request.receive, task.wait(wait))
    return await task.info()


@router.post("/tasks/{id}/abort")
async def abort_task(access: RequestAccess, id: str) -> TaskInfo:
    task = await access.task(id, "abort")
    access.require_right("abort_task", "abort a single task")  # It may be a check, or a bill.
    await task.abort()
    return await task.info()


@router.post("/tasks/{id}/signals")
async def signal(access: RequestAccess, id: str, body: bodies.Signal) -> dict[str, str]:
    """`result` is "delivered", "stored", "duplicate" or "late"."""
    task = await access.task(id, "signal")
    if body.name == "approval":  # It would block the call, with no decision on record and no right to `approve`.
        raise InvalidInput(f"Answer an approval with POST /v1/approvals/{task.id}, not with a signal.")
    return {"result": await task.signal(body.name, body.value, request_id=body.request_id)}


@router.get("/approvals")
async def list_approvals(access: RequestAccess, after: str | None = None, limit: Limit = 100) -> Page[Approval]:
    """Those that wait in conversations which the caller may read, by id. Pass `next` as `after`."""
    return await _readable(access, Approvals.each_pending(access.harness, metadata=access.tenant, after=after), limit)


@router.get("/conversations/{name}/approvals")
async def list_conversation_approvals(
    access: RequestAccess, name: Name, after: str | None = None, limit: Limit = 100
) -> Page[Approval]:
    """Those of its subagents too."""
    chat = await access.conversation(name)
    return await _readable(access, Approvals.each_pending(access.harness, chat, after=after), limit)


async def _readable(access: Access, approvals: AsyncIterator[Approval], limit: int) -> Page[Approval]:
    items: list[Approval] = []
    async for approval in approvals:
        with suppress(NotFound):  # It was deleted meanwhile, and may have been somebody else's.
            chat = await access.harness.conversation(approval.conversation_id, create=False)
            if await access.may("read", await chat.info()):
                if len(items) == limit:
                    return Page(items=items, next=items[-1].id)
                items.append(approval)
    return Page(items=items)


@router.get("/approvals/{id}")
async def read_decision(access: RequestAccess, id: str) -> dict[str, Decision | None]:
    """`decision` is null while the call waits, and if it was aborted first."""
    return {"decision": await Approvals.decision(access.harness, (await access.task(id)).id)}


@router.post("/approvals/{id}")
async def answer_approval(access: RequestAccess, id: str, body: bodies.Verdict) -> Receipt:
    await access.task(id, "approve")
    by = access.caller.name
    if body.allow:
        return await Approvals.allow(access.harness, id, arguments=body.arguments, by=by, reason=body.reason)
    if body.arguments is not None:
        raise InvalidInput("A denied call does not run, so it takes no arguments. Drop them, or allow it.")
    return await Approvals.deny(access.harness, id, by=by, reason=body.reason)
