"""The history of a served harness. See `Harness` for what each method does."""

import json
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any, Final

from ...actors import (
    Acted,
    ActorInfo,
    DeadLetter,
    Health,
    RunInfo,
    ScheduleInfo,
    ScheduleLike,
    SentRequest,
    TaskSummary,
    Timeline,
    UsageSum,
)
from ...actors.hosting import Filter, OnCall, Order, UsageQuery
from .connection import ServerConnection, parse, segment
from .handles import RemoteHandle, RemoteTask, or_new

_LISTINGS: Final[Mapping[str, tuple[str, type[Any]]]] = {
    "runs": ("/v1/runs", RunInfo),
    "tasks": ("/v1/tasks/history", TaskSummary),
    "actors": ("/v1/actors", ActorInfo),
    "dead_letters": ("/v1/dead-letters", DeadLetter),
    "schedules": ("/v1/schedules", ScheduleInfo),
}


class RemoteSchedule(RemoteHandle, ScheduleLike):
    """A schedule on a server."""

    async def info(self) -> ScheduleInfo:
        return parse(ScheduleInfo, await self._server.call("GET", self._path))

    async def pause(self) -> None:
        await self._server.call("POST", f"{self._path}/pause")

    async def resume(self) -> None:
        await self._server.call("POST", f"{self._path}/resume")

    async def ring(self, *, request_id: str | None = None) -> RemoteTask:
        rung = await self._server.call("POST", f"{self._path}/ring", {"request_id": or_new(request_id)})
        return RemoteTask(self._server, rung["task_id"])

    @property
    def _path(self) -> str:
        return "/v1/schedules/" + segment(self.id, "A schedule's name")


class RemoteOnCall(OnCall):
    _server: ServerConnection

    def schedule(self, name: str) -> RemoteSchedule:
        """The handle of a schedule. It does no I/O."""
        return RemoteSchedule(self._server, name)

    async def health(self) -> Health:
        """Counts the work that has failed, is blocked or stalled, or waits for a person."""
        return parse(Health, await self._server.call("GET", "/v1/health"))

    def _now(self) -> float:
        return time.time()

    def _list(self, wanted: Filter) -> AsyncIterator[Any]:
        path, kind = _LISTINGS[wanted.subject]
        return self._server.items(kind, path, "after", **wanted.given() | {"metadata": _as_text(wanted.metadata)})

    async def _act(self, order: Order, ids: Sequence[str]) -> Acted:
        body = {"ids": list(ids), "dry_run": order.dry_run, "request_id": or_new(order.request_id)}
        return parse(Acted, await self._server.call("POST", f"{_LISTINGS[order.subject][0]}/{order.verb}", body))

    async def _timeline(self, run_id: str) -> Timeline:
        return parse(Timeline, await self._server.call("GET", f"/v1/runs/{run_id}/timeline"))

    async def _sent_request(self, run_id: str, entry_id: str) -> SentRequest:
        return parse(SentRequest, await self._server.call("GET", f"/v1/runs/{run_id}/requests/{entry_id}"))

    async def _usage(self, query: UsageQuery) -> list[UsageSum]:
        given = {"by": list(query.by), "since": query.since, "until": query.until, "metadata": _as_text(query.metadata)}
        return [each async for each in self._server.items(UsageSum, "/v1/usage", "after", **given)]


def _as_text(metadata: Mapping[str, Any]) -> str | None:
    return json.dumps(metadata) if metadata else None
