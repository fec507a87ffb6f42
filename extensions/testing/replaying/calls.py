"""The calls of a replay: which run, which get their recorded results, and what the approvers say."""

from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Final

from ....actors import Call, Conversation, File, InvalidInput, Sleep, ToolContext, ToolResult
from ...approvals import Approval, Approvals
from .comparing import is_cut_off, result_text
from .outside import Reach, reach
from .stage import Located, Stage
from .steps import attachments_of

_NEVER_RAN: Final = ("blocked", "invalid_arguments", "tool_unavailable")
_BAD_LUCK: Final = ("interrupted", "timeout", "restart_limit")


@dataclass(frozen=True, slots=True)
class Tools:
    safe: Collection[str]
    """They run, unless they reach outside. Any tool that is neither here nor `real` does not."""
    real: Collection[str]
    kept_offline: dict[str, str] = field(default_factory=dict)
    """What each tool reached for, whose recorded result was then used."""


class _NotReplayable(Exception):
    """With what the tool was kept from, or nothing if it waits for a signal, which no recording has."""


class Calls:
    def __init__(self, stage: Stage, tools: Tools) -> None:
        self._stage, self._tools = stage, tools
        self._held_back: dict[str, _NotReplayable] = {}
        """By the task of a model's call, why a call that its tool made was not made."""

    async def around(self, ctx: ToolContext, call: Call, proceed: Callable[[Call], Awaitable[Any]]) -> Any:
        """The outermost wrapper of every tool."""
        top = await self._stage.locate(ctx.task_id, beginning=call.id)
        if top is None or top.task_id != ctx.task_id:  # No result is recorded for a call that a tool makes.
            try:
                return await self._run(ctx, call, proceed)
            except _NotReplayable as why:
                self._held_back[top.task_id if top else ""] = why
                return ToolResult("A replay does not make this call.", error="blocked")
        recorded = top.recorded
        never_ran = recorded.get("error") in _NEVER_RAN
        if not (is_cut_off(recorded) or recorded.get("error") in _BAD_LUCK) and (
            call.name in self._tools.safe or (call.name in self._tools.real and not never_ran)
        ):
            try:
                return await self._run(ctx, call, proceed)
            except _NotReplayable as why:
                self._tools.kept_offline.update({call.name: str(why)} if why.args else {})
        if never_ran:
            await self._stage.stop(top.differs(result_text(recorded), "It is let through."))
        self._stage.stored_calls.add(call.id)
        if "error" not in recorded and call.name not in self._tools.safe:
            self._stage.left_out[call.name] = None
        return _recorded_result(top)

    async def _run(self, ctx: ToolContext, call: Call, proceed: Callable[[Call], Awaitable[Any]]) -> Any:
        its = Reach(call.name in self._tools.real)
        if not (its.is_allowed or call.name in self._tools.safe):
            raise _NotReplayable(f"the tool {call.name}")
        token = reach.set(its)
        try:
            returned = await proceed(call)
        except Exception:
            self._require_whole(ctx, its)
            raise
        finally:
            reach.reset(token)
        self._require_whole(ctx, its)
        if isinstance(returned, Sleep) and returned.signal is not None:
            raise _NotReplayable
        return returned

    def _require_whole(self, ctx: ToolContext, its: Reach) -> None:
        """The tool may have caught the error, and what it made of that is no result of today's code."""
        if its.wanted is not None:
            raise _NotReplayable(its.wanted)
        if ctx.task_id in self._held_back:
            raise self._held_back[ctx.task_id]

    async def approve(self, chat: Conversation) -> None:
        """Answers as it was answered, until it is cancelled."""
        answered = set()
        async with chat.watch_tasks() as trees:
            async for tree in trees:
                if any((each["sleep"] or {}).get("signal") == "approval" for each in tree.view["tasks"]):
                    for approval in await Approvals.pending(self._stage.harness, chat):
                        if approval.id not in answered:
                            answered.add(approval.id)
                            await self._decide(approval)

    async def _decide(self, approval: Approval) -> None:
        harness, call = self._stage.harness, await self._stage.locate(approval.id)
        if call is None or call.task_id != approval.id:
            self._held_back[call.task_id if call else ""] = _NotReplayable(f"an approval of {approval.tool}")
            await Approvals.deny(harness, approval)
            return
        answer = call.recorded.get("approval", {})
        given = {"by": answer.get("by"), "reason": answer.get("reason", "")}
        if answer.get("verdict") == "denied":
            await Approvals.deny(harness, approval, **given)
        elif answer.get("verdict") != "expired":  # With no verdict, it was cut off and will not run.
            try:
                await Approvals.allow(harness, approval, arguments=answer.get("arguments"), **given)
            except InvalidInput as error:
                await self._stage.stop(call.differs("It is allowed with edited arguments.", str(error)))
        elif approval.deadline is None:
            await self._stage.stop(call.differs("Its approval expires.", "It waits for ever."))


def _recorded_result(call: Located) -> ToolResult:
    track, recorded = call.track, call.recorded
    if is_cut_off(recorded):
        return ToolResult("It was cut off.", error="aborted")
    run, attached = track.run_at(call.place), attachments_of(recorded)
    is_last = not any("model" in each for each in track.recorded[call.place + 1 : track.stops[run]])
    return ToolResult(
        recorded["result"],
        details=recorded.get("details"),
        images=[each for each in attached if not isinstance(each, File)],
        files=[each for each in attached if isinstance(each, File)],
        error=recorded.get("error"),
        terminate=is_last and track.runs[run].get("end") == "done",
        handoff=next((step["handoff"] for _, step in track.after(call.place) if "handoff" in step), None),
    )
