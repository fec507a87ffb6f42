"""The routes of the history: what failed and why, running it again, and what was used."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query

from ...actors import (
    Acted,
    ActorInfo,
    DeadLetter,
    Health,
    NotFound,
    RunInfo,
    ScheduleInfo,
    SentRequest,
    TaskSummary,
    Timeline,
    UsageSum,
)
from ...actors.hosting import Order, act_on, checked_id, checked_metadata, history, ids_in_turn, narrowed, run_info
from ...storage import keys
from ..wire import Forbidden
from . import queries
from .access import Access, Name, RequestAccess
from .bodies import Page
from .callers import Action
from .paging import page_of
from .queries import only_known_parameters

router = APIRouter(prefix="/v1", tags=["history"], dependencies=[Depends(only_known_parameters)])


@router.get("/runs")
async def list_runs(access: RequestAccess, query: Annotated[queries.Runs, Query()]) -> Page[RunInfo]:
    """The live ones, and then the newest first. Pass `next` as `after`."""
    return await _page(access, "runs", query)


@router.get("/runs/{id}")
async def read_run(access: RequestAccess, id: str) -> RunInfo:
    await access.task(id)
    return await run_info(access.harness, id)


@router.get("/runs/{id}/timeline")
async def read_timeline(access: RequestAccess, id: str) -> Timeline:
    """Its tracebacks are null for all but operators."""
    await access.task(id)
    timeline = await access.harness.timeline(id)
    return timeline if await access.oversees() else timeline.without_tracebacks()


@router.get("/runs/{id}/requests/{entry}")
async def read_sent_request(access: RequestAccess, id: str, entry: str) -> SentRequest:
    """As the model saw it. It is for operators, since hooks may have added what is meant for the model alone."""
    await access.require("read")
    await access.task(id)
    return await access.harness.sent_request(id, entry)


@router.post("/runs/retry")
async def retry_runs(access: RequestAccess, body: queries.Targets) -> Acted:
    return await _act(access, Order("runs", "retry", body.dry_run, body.request_id), body, "submit")


@router.post("/runs/abort")
async def abort_runs(access: RequestAccess, body: queries.Targets) -> Acted:
    return await _act(access, Order("runs", "abort", body.dry_run), body, "abort")


@router.get("/tasks/history")
async def list_tasks(access: RequestAccess, query: Annotated[queries.Tasks, Query()]) -> Page[TaskSummary]:
    """The app's tasks, compactions, and the calls and messages that faulted, in the order of runs."""
    return await _page(access, "tasks", query)


@router.get("/tasks/{id}/traceback")
async def read_traceback(access: RequestAccess, id: str) -> dict[str, str | None]:
    await access.require("read")
    return {"traceback": await (await access.task(id)).traceback()}


@router.post("/tasks/history/retry")
async def retry_tasks(access: RequestAccess, body: queries.Targets) -> Acted:
    return await _act(access, Order("tasks", "retry", body.dry_run, body.request_id), body, "operate")


@router.post("/tasks/history/abort")
async def abort_tasks(access: RequestAccess, body: queries.Targets) -> Acted:
    access.require_right("abort_task", "abort single tasks")
    return await _act(access, Order("tasks", "abort", body.dry_run), body, "abort")


@router.get("/actors")
async def list_actors(access: RequestAccess, query: Annotated[queries.Actors, Query()]) -> Page[ActorInfo]:
    return await _page(access, "actors", query)


@router.get("/dead-letters")
async def list_dead_letters(access: RequestAccess, query: Annotated[queries.DeadLetters, Query()]) -> Page[DeadLetter]:
    """Oldest first."""
    return await _page(access, "dead_letters", query)


@router.post("/dead-letters/resend")
async def resend_dead_letters(access: RequestAccess, body: queries.Targets) -> Acted:
    await access.require("read")
    return await _act(access, Order("dead_letters", "resend", body.dry_run, body.request_id), body, "operate")


@router.post("/dead-letters/drop")
async def drop_dead_letters(access: RequestAccess, body: queries.Targets) -> Acted:
    await access.require("read")
    return await _act(access, Order("dead_letters", "drop", body.dry_run), body, "operate")


@router.get("/schedules")
async def list_schedules(access: RequestAccess, query: Annotated[queries.Schedules, Query()]) -> Page[ScheduleInfo]:
    return await _page(access, "schedules", query)


@router.get("/schedules/{name}")
async def read_schedule(access: RequestAccess, name: Name) -> ScheduleInfo:
    await access.require("read")
    return await access.harness.schedule(name).info()


@router.post("/schedules/{name}/pause")
async def pause_schedule(access: RequestAccess, name: Name) -> ScheduleInfo:
    await access.require_on(None, "operate")
    await access.harness.schedule(name).pause()
    return await access.harness.schedule(name).info()


@router.post("/schedules/{name}/resume")
async def resume_schedule(access: RequestAccess, name: Name) -> ScheduleInfo:
    await access.require_on(None, "operate")
    await access.harness.schedule(name).resume()
    return await access.harness.schedule(name).info()


@router.post("/schedules/{name}/ring")
async def ring_schedule(access: RequestAccess, name: Name, body: queries.Ring | None = None) -> dict[str, str]:
    """Starts a round now, and gives its `task_id`."""
    await access.require_on(None, "operate")
    return {"task_id": (await access.harness.schedule(name).ring(request_id=body.request_id if body else None)).id}


@router.get("/usage")
async def read_usage(access: RequestAccess, query: Annotated[queries.Usage, Query()]) -> Page[UsageSum]:
    """A caller who does not oversee the store gets its own tenant's."""
    # The app's hook judges conversations, and a sum cannot leave out those that it would refuse.
    if not access.caller.metadata:
        await access.require("read")
    elif not await access.may("read", None):
        raise Forbidden(f"The app does not allow {access.caller.name} to read sums over many conversations.")
    given = query.filters()
    if (metadata := access.within_reach(checked_metadata(given.pop("metadata", None)))) is None:
        return Page(items=[])
    return Page(items=await access.harness.usage(metadata=metadata, **given))


@router.get("/health")
async def read_health(access: RequestAccess) -> Health:
    """How much work has failed, is blocked or stalled, or waits for a person."""
    await access.require("read")
    return await access.harness.health()


async def _page(access: Access, subject: Any, query: queries.Listing) -> Page[Any]:
    found = _found(access, subject, query.filters())
    return await page_of(found, query.limit, lambda item: item.cursor, partial(_may_see, access, subject))


async def _found(
    access: Access, subject: Any, given: Mapping[str, Any], order: Order | None = None
) -> AsyncIterator[Any]:
    """Each match within the caller's reach, whether or not the app lets the caller read it."""
    wanted = queries.filter_of(access.harness, subject, given)
    if subject not in ("runs", "tasks"):
        await access.require("read")
    elif wanted.conversation is not None:
        await access.conversation(wanted.conversation)
    if (metadata := access.within_reach(checked_metadata(wanted.metadata))) is None:
        return
    wanted = replace(wanted, metadata=metadata)
    async for item in history(access.harness, wanted if order is None else narrowed(wanted, order.verb)):
        yield item


async def _may_see(access: Access, subject: Any, item: Any) -> bool:
    return subject not in ("runs", "tasks") or await _may_read(access, item.conversation_id)


async def _may_read(access: Access, conversation_id: str | None) -> bool:
    if conversation_id is None or (access.authorize is None and "oversee" in access.caller.rights):
        return await access.oversees()
    with suppress(NotFound):
        return await access.may("read", await (await access.harness.conversation(conversation_id, create=False)).info())
    return False


async def _act(access: Access, order: Order, body: queries.Targets, action: Action) -> Acted:
    """One that the caller may not change refuses the whole request, before anything is done."""
    access.require_standing(action)
    ids: Sequence[str] = [checked_id(each, "t") for each in body.ids or ()]
    if body.filter is not None:
        found = _found(access, order.subject, body.filter, order)
        ids = await ids_in_turn(order, (item async for item in found if await _may_see(access, order.subject, item)))
    for conversation_id in dict.fromkeys(map(keys.conversation_of, ids)):
        with suppress(NotFound):  # The action says so.
            await access.require_on(conversation_id, action)
    return await act_on(access.harness, order, ids)
