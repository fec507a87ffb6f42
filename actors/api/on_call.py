"""The history as a harness and a client both offer it. They supply the reading and the acting."""

from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol

from ...storage import Json
from ..definitions.actors import Actor
from ..definitions.checks import HasId, checked_id, checked_request_id
from ..definitions.tasks import Task
from ..views.filters import Filter, Moment, Status
from ..views.health import Health
from ..views.requests import SentRequest
from ..views.rosters import ActorInfo, DeadLetter, ScheduleInfo
from ..views.summaries import RunInfo, TaskSummary
from ..views.timeline import Timeline
from ..views.usage import UsageQuery, UsageSum
from .selections import Acted, DeadLetterSelection, Order, Selection, WorkSelection


class OnCall(Protocol):
    def _now(self) -> float: ...
    def _list(self, wanted: Filter) -> AsyncIterator[Any]: ...
    async def _act(self, order: Order, ids: Sequence[str]) -> Acted: ...
    async def _timeline(self, run_id: str) -> Timeline: ...
    async def _sent_request(self, run_id: str, entry_id: str) -> SentRequest: ...
    async def _usage(self, query: UsageQuery) -> list[UsageSum]: ...

    async def health(self) -> Health:
        """Counts the work that has failed, is blocked or stalled, or waits for a person."""

    def runs(
        self,
        *,
        status: Status | Literal["live"] | None = None,
        reason: str | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
        metadata: Mapping[str, Json] | None = None,
        conversation: HasId | str | None = None,
        after: RunInfo | str | None = None,
    ) -> WorkSelection[RunInfo]:
        """The runs that match, to iterate over, `retry()` or `abort()`: the live ones, and then the newest first.

        `since` and `until` go by a run's end, or by its start while it is live. A `timedelta` is that long ago.
        """
        given = {"status": status, "reason": reason, "since": since, "until": until, "metadata": metadata}
        wanted = Filter.of("runs", self._now(), given | {"conversation": conversation, "after": after})
        return WorkSelection(wanted, self._list, self._act)

    def tasks(
        self,
        kind: Task | str | None = None,
        *,
        status: Status | Literal["live"] | None = None,
        reason: str | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
        metadata: Mapping[str, Json] | None = None,
        conversation: HasId | str | None = None,
        after: TaskSummary | str | None = None,
    ) -> WorkSelection[TaskSummary]:
        """As `runs`, for the app's tasks, for compactions, and for the calls and messages that faulted."""
        given = {"status": status, "reason": reason, "since": since, "until": until, "metadata": metadata}
        name = kind.name if isinstance(kind, Task) else kind
        wanted = Filter.of("tasks", self._now(), given | {"conversation": conversation, "kind": name, "after": after})
        return WorkSelection(wanted, self._list, self._act)

    def actors(
        self,
        actor: type[Actor[Any]] | str | None = None,
        *,
        status: Literal["idle", "busy", "blocked"] | None = None,
        after: ActorInfo | str | None = None,
    ) -> Selection[ActorInfo]:
        """The actors that exist, by class and key."""
        given = {"actor": getattr(actor, "_name", actor), "status": status, "after": after}
        wanted = Filter.of("actors", self._now(), given)
        return Selection(wanted, self._list, self._act)

    def dead_letters(
        self,
        actor: type[Actor[Any]] | str | None = None,
        *,
        key: str | None = None,
        handler: str | None = None,
        reason: str | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
        metadata: Mapping[str, Json] | None = None,
        after: DeadLetter | str | None = None,
    ) -> DeadLetterSelection:
        """The told messages whose handlers failed, oldest first, to iterate over, `resend()` or `drop()`."""
        given = {"key": key, "handler": handler, "reason": reason, "since": since, "until": until, "metadata": metadata}
        wanted = Filter.of(
            "dead_letters", self._now(), given | {"actor": getattr(actor, "_name", actor), "after": after}
        )
        return DeadLetterSelection(wanted, self._list, self._act)

    def schedules(
        self, *, status: Literal["active", "paused", "failed"] | None = None, after: ScheduleInfo | str | None = None
    ) -> Selection[ScheduleInfo]:
        """The stored schedules, by name. One has "failed" if its latest round did."""
        wanted = Filter.of("schedules", self._now(), {"status": status, "after": after})
        return Selection(wanted, self._list, self._act)

    async def retry(self, run: HasId | str, *, request_id: str | None = None) -> Acted:
        """Asks the model again in one failed or aborted run's conversation, unless that has gone on since."""
        return await self._act(
            Order("runs", "retry", request_id=checked_request_id(request_id)), [checked_id(run, "t")]
        )

    async def resend(self, dead_letter: HasId | str) -> Acted:
        """Puts a dead letter at the end of its actor's mailbox. The steps that its handler took are not repeated."""
        return await self._act(Order("dead_letters", "resend"), [checked_id(dead_letter, "t")])

    async def drop(self, dead_letter: HasId | str) -> Acted:
        """Takes a dead letter off the list. It is then pruned like any task that has ended."""
        return await self._act(Order("dead_letters", "drop"), [checked_id(dead_letter, "t")])

    async def timeline(self, run: HasId | str) -> Timeline:
        """Each request, retry, call, approval and subagent of a run, with its times, usage and any traceback."""
        return await self._timeline(checked_id(run, "t"))

    async def sent_request(self, run: HasId | str, step: HasId | str) -> SentRequest:
        """A request of a run's timeline, as the model saw it."""
        return await self._sent_request(checked_id(run, "t"), checked_id(step, "e"))

    async def usage(
        self,
        by: str | Iterable[str] = (),
        *,
        since: Moment | None = None,
        until: Moment | None = None,
        metadata: Mapping[str, Json] | None = None,
    ) -> list[UsageSum]:
        """Tokens and cost by "hour", "day", "model" or "metadata.KEY", with summaries, failures and what was deleted.

        Days are UTC's. `since` and `until` widen to whole hours, or where metadata is asked about, to whole days.
        """
        return await self._usage(UsageQuery.of(self._now(), by, since, until, metadata))
