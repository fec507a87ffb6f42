"""The supervisor's task. Each pass waits for something to happen, and acts on it in one commit."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Final, Literal, TypeAlias

from ...actors import (
    Agent,
    DefinitionError,
    Done,
    Fail,
    Goto,
    Harness,
    InvalidInput,
    NotStorable,
    Report,
    Task,
    TaskContext,
    TaskHandle,
    Transaction,
)
from .definitions import Child, RestartPolicy, require_job
from .state import STRATEGIES, SUPERVISION, Slot, Strategy, Supervision
from .subagent import SUBAGENT

Children: TypeAlias = Iterable[Child | Task | Agent]

_DEFAULT_POLICY: Final = RestartPolicy()
_MOST_CHILDREN: Final = 500
"""Each pass looks at all of them."""
_PATIENCE_SECONDS: Final = 30.0
"""How long an aborted supervisor waits for one child to stop, before it also stops the next."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ChildInfo:
    """Where one of a supervisor's children stands."""

    name: str
    status: Literal["running", "stopping", "restarting", "ended"]
    task_id: str | None
    """Its latest task."""
    restarts: int
    error: str | None
    """Of its latest failure."""


class _Happened(Exception):
    """Ends a wait for the first of several things."""


class Supervisor(Task):
    """A task that starts its children, and starts them again when they fail. Install and start it like any other.

    It completes when no child is left to run, with the results of those that completed, by name. Past the limit of its
    `policy` it stops them all and faults, which its owner sees. `retry()` then sets it going again.

    Args:
        children: Tasks, supervisors and agents, each bare or as a `Child`. Or a function that gives them for an input.
        strategy: What is restarted with a child: nothing ("one_for_one"), the children after it ("rest_for_one"),
            or all of them ("one_for_all").
        uses: The tasks that a function for `children` may give, to be installed with this one.
    """

    supervises = True

    def __init__(
        self,
        name: str,
        children: Children | Callable[[Any], Children],
        *,
        strategy: Strategy = "one_for_one",
        policy: RestartPolicy = _DEFAULT_POLICY,
        uses: Iterable[Task] = (),
    ) -> None:
        self.name = name
        if not (isinstance(strategy, str) and strategy in STRATEGIES):
            raise DefinitionError(f"Supervisor {name}: strategy is {', '.join(STRATEGIES)}, not {strategy!r:.80}.")
        if not isinstance(policy, RestartPolicy):
            raise DefinitionError(
                f"Supervisor {name}: policy is written as in RestartPolicy(restarts=3), not {policy!r:.80}."
            )
        fixed = [] if callable(children) else self._checked(children)
        if not (fixed or callable(children)):
            raise DefinitionError(f"Supervisor {name} has no children. Give it some, or a function that gives them.")
        self._children: Callable[[Any], Children] = children if callable(children) else lambda given: fixed
        self._reach, self._policy, self._deployed = STRATEGIES[strategy], policy, f"supervisor {name} changed"
        super().__init__(name, uses=[*dict.fromkeys(map(_task_of, fixed)), *uses, SUBAGENT])
        self.phase(self._supervise)
        self.on_abort(self._stop_children)

    @staticmethod
    async def children(supervisor: TaskHandle) -> list[ChildInfo]:
        """The children of a supervisor that was started, in their order."""
        has_ended = (await supervisor.info()).status == "terminal"
        return [_info(each, has_ended) for each in (await supervisor.document(SUPERVISION)).slots]

    async def open(self, harness: Harness[Any]) -> None:
        """Wakes the running supervisors whose children have changed in the code."""
        async for each in harness.sleeping(self._deployed):
            with suppress(Exception):  # If the app's function raises, that is for the task to meet and to report.
                if each.state == _definition(self._checked(self._children(each.input))):
                    continue
            await harness.signal(each.id, self._deployed)

    async def _supervise(self, ctx: TaskContext[Any, Any, Any]) -> Goto | Done | Fail:
        try:
            children = self._checked(self._children(ctx.input))
        except Exception:  # The fault aborts the children, and a retry is to start them again.
            await ctx.commit(lambda tx: (state := tx.document(SUPERVISION)).restart(state.slots, ctx.now()))
            raise
        state = await ctx.document(SUPERVISION)
        if state.definition == _definition(children):
            if state.next_start is None and not any(each.live for each in state.slots):
                return await self._conclude(ctx, state)
            await self._wait_for_change(ctx, state)
        now = ctx.now()
        state.adopt([_slot_for(each) for each in children], now)
        for slot in [each for each in state.slots if each.live]:
            child = await ctx.task(str(slot.task_id)).info()
            if child.status == "terminal" and (restart := state.ended(slot, child, now, self._reach, self._policy)):
                ctx.report(Report("restarted", f"The supervisor {self.name} ({ctx.task_id}) {restart}", child.id))
        act = partial(self._act, ctx, {each.name: each for each in children}, state, now)
        return Goto(self._supervise, state.definition, commit=act)

    async def _wait_for_change(self, ctx: TaskContext[Any, Any, Any], state: Supervision) -> None:
        async def tell_of(event: Callable[[], Awaitable[object]]) -> None:
            await event()
            raise _Happened

        events: list[Callable[[], Awaitable[object]]] = [partial(ctx.receive, self._deployed)]
        events += [ctx.task(str(each.task_id)).wait for each in state.slots if each.live]
        if state.next_start is not None:
            events.append(partial(ctx.sleep, state.next_start - ctx.now()))
        try:
            async with asyncio.TaskGroup() as group:
                for each in events:
                    group.create_task(tell_of(each))
        except* _Happened:
            pass

    def _act(
        self,
        ctx: TaskContext[Any, Any, Any],
        children: dict[str, Child],
        found: Supervision,
        now: float,
        tx: Transaction,
    ) -> None:
        state = replace(found, slots=[replace(each) for each in found.slots])  # A change may run more than once.
        state.slots = [each for each in state.slots if each.live or not each.removed]
        for slot in state.slots if state.next_start is not None else ():
            if slot.due is not None and slot.due <= now and not state.giving_up:
                try:
                    started = self._start(ctx, tx, state, children[slot.name])
                except (DefinitionError, InvalidInput, NotStorable) as error:
                    state.give_up(f"Its child {slot.name!r} cannot be started. {error}", now)
                else:
                    slot.restarts += slot.task_id is not None
                    slot.task_id, slot.live, slot.due, slot.outcome = started, True, None, None
        if (last := state.next_to_stop) is not None:
            tx.abort(str(last.task_id))
        tx.set_document(SUPERVISION, state)

    def _start(self, ctx: TaskContext[Any, Any, Any], tx: Transaction, state: Supervision, child: Child) -> str:
        given = ctx.input if child.input is None else child.input
        top, path = state.top or ctx.task_id, [*state.path, child.name]
        if isinstance(child.work, Agent):
            return tx.start(
                SUBAGENT, {"agent": child.work.to_data(), "text": require_job(given), "top": top, "path": path}
            )
        started = tx.start(child.work, given)
        if isinstance(child.work, Supervisor):
            tx.set_document(SUPERVISION, Supervision(top=top, path=path), started)
        return started

    async def _conclude(self, ctx: TaskContext[Any, Any, Any], state: Supervision) -> Done | Fail:
        if state.giving_up is not None:
            why, state.giving_up = state.giving_up, None
            return Fail(why, retryable=True, commit=lambda tx: tx.set_document(SUPERVISION, state))
        done = [each for each in state.slots if each.outcome == "completed"]
        return Done({each.name: (await ctx.task(str(each.task_id)).info()).result for each in done})

    async def _stop_children(self, ctx: TaskContext[Any, Any, Any]) -> None:
        for slot in reversed((await ctx.document(SUPERVISION)).slots):
            if slot.live:
                await (child := ctx.task(str(slot.task_id))).abort()
                with suppress(TimeoutError):
                    await child.wait(_PATIENCE_SECONDS)

    def _checked(self, given: Children) -> list[Child]:
        if isinstance(given, str | dict) or not isinstance(given, Iterable):
            raise DefinitionError(f"Supervisor {self.name} takes a list of children, not {given!r:.80}.")
        children = [each if isinstance(each, Child) else Child(each) for each in given]
        if len(children) > _MOST_CHILDREN:
            raise DefinitionError(
                f"Supervisor {self.name} has {len(children):,} children, and the limit is {_MOST_CHILDREN}. Share them "
                "out among nested supervisors, or for a large batch, start tasks that have a RetryPolicy."
            )
        for name, count in Counter(each.name for each in children).items():
            if count > 1:
                raise DefinitionError(
                    f"Supervisor {self.name} has {count} children named {name!r}. Tell them apart: Child(..., name=)."
                )
        return children


def _task_of(child: Child) -> Task:
    return SUBAGENT if isinstance(child.work, Agent) else child.work


def _slot_for(child: Child) -> Slot:
    return Slot(child.name, _task_of(child).name, child.restart)


def _definition(children: Sequence[Child]) -> list[list[str]]:
    return [_slot_for(each).definition for each in children]


def _info(slot: Slot, supervisor_has_ended: bool) -> ChildInfo:
    status: Literal["running", "stopping", "restarting", "ended"] = "ended"
    if not supervisor_has_ended and (slot.live or slot.due is not None):
        status = "stopping" if slot.stopping else "running" if slot.live else "restarting"
    return ChildInfo(name=slot.name, status=status, task_id=slot.task_id, restarts=slot.restarts, error=slot.error)
