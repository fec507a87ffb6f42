"""A tool call as a task: `_check` it and commit its intent, `_execute` it, `_review` its result, and hand that in."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Final

from msgspec import structs

from ...storage import RepertoryError
from ...storage.records import TOOL_CALL, TaskRecord
from ...storage.values import freeze
from ..api.contexts import ToolContext
from ..api.transaction import after_change
from ..conversations.attachments import hold_attachments
from ..conversations.progress import clear_streamed, streamed
from ..conversations.states import CallState, call_in, depth_of, is_nested, run_of
from ..definitions.config import Report
from ..definitions.extension import Block, InvalidArguments, ToolResult
from ..definitions.model import Call
from ..definitions.registry import AgentCode
from ..definitions.screen import Screen
from ..definitions.transitions import KEEP, Sleep
from ..engine import Attempt, Blocked, Decision, EffectLost, Engine, TaskKind
from ..errors import ToolError
from ..ledger.draft import Draft
from ..supervision.recovery import RESTART_LIMIT
from ..tasks.lifecycle import Claim
from ..tasks.waits import sleep
from ..views.infos import wake_of
from .hooks import HookFailed, ask_hook, hook_failure, require_extensions, why_no_model
from .invocation import Invoker, TimedOut
from .rounds import hand_in, record_intent, refusal
from .streaming import ToolOutput, keep_tail
from .tool_results import failure, result_data, storable

_MAY_HAVE_RUN: Final = "It may have run in part or in full, and may still take effect."


class ToolCalls(TaskKind):
    name = TOOL_CALL
    graceful = True

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self.invoker = Invoker(engine.config.workers)
        self._checked_by: dict[str, AgentCode] = {}
        """For calls whose intent is being committed: the code that checked them, which is the code that runs them."""

    def claims(self, task: TaskRecord) -> Sequence[Claim]:
        if task.abort:
            return ()
        claims, name = self.engine.run_claims(run_of(task)), task.input["name"]
        if task.phase == "execute" and (cap := self.engine.config.registry.tool_caps.get(name)):
            # The tool's place comes first. Holding a run's while queuing for it could starve the subagent of the call
            # that has it.
            return (Claim(f"calls of {name}", cap, task.id, kept_while_waiting=True, depth=depth_of(task)), *claims)
        return claims

    async def run(self, attempt: Attempt) -> Decision:
        task, call, state = attempt.task, call_in(attempt.task), CallState.of(attempt.task)
        await attempt.load()
        attempt.code = self._checked_by.pop(task.id, attempt.code)
        require_extensions(attempt)
        if call.name not in attempt.code.tools:
            why_no_model(attempt)  # A harness that lacks the model too is not the one that the call was made in.
        output = ToolOutput(attempt, whole=is_nested(task))
        try:
            if task.phase == "refused":
                outcome: Decision | ToolResult = failure(state.error, state.message)
            else:
                outcome = await (self._execute if task.phase == "execute" else self._check)(
                    attempt, call, state, output
                )
            if isinstance(outcome, ToolResult):
                return self._finish(await _review(attempt, call, output, outcome))
            return outcome
        finally:
            output.close()

    async def _check(self, attempt: Attempt, call: Call, state: CallState, output: ToolOutput) -> Decision | ToolResult:
        hooks, passed, parked = attempt.code.hooks["before_tool"], list(state.passed), state.parked
        if refused := _refusal_without_hook(attempt, parked) or refusal(attempt, call):
            return refused
        # The hook that parked the call hears of its wake first, before a new one could park it again.
        labels = sorted((each for each in hooks if each not in passed), key=lambda each: each != parked)
        for label in labels:
            ctx, what = await _context(attempt, output, label), f"before_tool {label}"
            ctx.wake = None if label in passed else ctx.wake
            try:
                answer = await ask_hook(attempt, what, hooks[label], call, expect=(Block, Sleep, Mapping), ctx=ctx)
                if label in passed:  # It is asked about edited arguments, and can only refuse them.
                    answer = (
                        Block("A later hook changed its arguments, which need another review.")
                        if isinstance(answer, Sleep)
                        else answer
                    )
                elif isinstance(answer, Sleep):
                    return self._sleep(attempt, answer, call, CallState(passed or (), label))
                elif isinstance(answer, Mapping):
                    if (
                        answer != call.arguments
                    ):  # A guard must see what will run, and a person's edit passes all hooks.
                        labels += [
                            each for each in passed if each in (hooks if label == parked else attempt.code.guards)
                        ]
                    call = replace(call, arguments=freeze(answer, "The new arguments"))
            except (HookFailed, RepertoryError) as error:
                answer = Block(str(error if isinstance(error, HookFailed) else hook_failure(attempt, what, error)))
            if isinstance(answer, Block):
                return failure("blocked", f"The call was blocked. {answer.reason}".strip())
            if answer is not None and (refused := refusal(attempt, call)):
                return refused
            passed.append(label)

        def commit_intent(tx: Draft, task: TaskRecord) -> None:
            task.input = {**task.input, "arguments": call.arguments}
            clear_streamed(tx, task)
            record_intent(tx, task, attempt.code.tools[call.name])
            self.tree.advance(task)

        if attempt.code.tools[call.name].max_concurrent is None:  # Else it may queue for long, and is looked at again.
            self._checked_by[attempt.task.id] = attempt.code
        return commit_intent

    async def _execute(
        self, attempt: Attempt, call: Call, state: CallState, output: ToolOutput
    ) -> Decision | ToolResult:
        task, tool = attempt.task, attempt.code.tools.get(call.name)
        safe = tool is not None and tool.replay == "safe" == state.replay
        if not safe and not state.queued and (task.interrupted or (task.wake and tool)):
            # Either way it is read in a commit, so that calls which one crash cut off end in their order.
            if not attempt.code.hooks["after_tool"]:
                return lambda tx, task: self._finish(_interrupted(tx, task))(tx, task)
            return await attempt.commit(lambda tx: _interrupted(tx, task))
        if tool is None:
            return refusal(attempt, call) or ToolResult()
        if task.pieces:
            await attempt.update(clear_streamed)
        try:
            returned = await self.invoker.invoke(attempt, tool, await _context(attempt, output, None), call, state)
            if not isinstance(returned, Sleep):
                return storable(call, returned, output.text(), whole=is_nested(task))
            if not safe:
                raise ToolError(f'The tool {call.name} returned Sleep, which needs @tool(replay="safe").')
            return self._sleep(attempt, returned, call, state)
        except EffectLost as lost:
            if safe:
                raise
            code, message = (
                "interrupted",
                f"The tool {call.name} was interrupted, and may have run in part or in full. {lost}.",
            )
            self.engine.config.report(Report("interrupted", f"Task {task.id}: {message}", task.id, lost))
        except TimedOut as error:
            if safe and (again := attempt.retry_after(error, tool.retry)):
                return again
            code, message = "timeout", f"The tool {call.name} timed out after {tool.timeout:g} s. {_MAY_HAVE_RUN}"
        except InvalidArguments as error:
            return failure("invalid_arguments", f"Invalid arguments for {call.name}: {error}")
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if safe and (again := attempt.retry_after(error, tool.retry)):
                return again
            shown = attempt.reported("tool", f"tool {call.name}", error)
            code, message = (
                "tool_error",
                str(error) if isinstance(error, ToolError) else f"The tool {call.name} raised {shown}",
            )
        return failure(code, message, output.text())

    def _sleep(self, attempt: Attempt, wish: Sleep, call: Call, state: CallState) -> Decision:
        if wish.then is not None or wish.state is not KEEP:
            raise ToolError("Sleep's then and state are for tasks. In a tool or a hook, use ctx.memo.")
        wanted = wish._stored(self.engine.config.clock.now())

        def park(tx: Draft, task: TaskRecord) -> None:
            before, task.input = task.state, {**task.input, "arguments": call.arguments}
            state.save(task)
            task.checkpoints += 1
            sleep(self.tree, tx, task, wanted, again=before == task.state)

        return after_change(attempt, wish.commit, park)

    def _finish(self, result: ToolResult) -> Decision:
        data = result_data(result)
        if result.error is None:
            return lambda tx, task: self.tree.decide(tx, task, "completed", data)
        return lambda tx, task: self.tree.decide(tx, task, "failed", data, data["error"])

    def decided(self, tx: Draft, task: TaskRecord) -> None:
        if task.outcome in ("completed", "failed"):
            result = task.result
        elif task.outcome == "aborted":
            result = CallState.of(task).reviewed or result_data(_aborted(tx, task))
        elif task.outcome == "orphaned":  # No hook has passed its output.
            result = result_data(replace(_aborted(tx, task), text=""))
        else:
            code = RESTART_LIMIT if task.result == RESTART_LIMIT else "tool_error"
            output = "" if self.engine.code_of(tx, task.conversation).hooks["after_tool"] else _output_of(tx, task)
            result = result_data(failure(code, f"The tool {task.input['name']} failed. {task.error}", output))
        clear_streamed(tx, task)
        task.call = task.input["id"], task.input["name"]
        if is_nested(task):
            task.result = hold_attachments(tx, task.id, result)
        else:
            task.result = task.result if task.outcome == "faulted" else None
            hand_in(self.tree, tx, task, result)

    def marked(self, tx: Draft, task: TaskRecord) -> None:
        if task.phase == "execute":
            state = CallState.of(task)
            state.interrupted = task.interrupted and state.replay == "unsafe" and not state.queued
            state.queued |= not task.attempt
            state.save(task)

    async def abort(self, attempt: Attempt) -> None:
        self._checked_by.pop(attempt.task.id, None)
        await attempt.load()
        require_extensions(attempt)
        if attempt.code.hooks["after_tool"]:
            output = ToolOutput(attempt, whole=False)
            output.close()
            result = await attempt.commit(lambda tx: _aborted(tx, attempt.task))
            reviewed = result_data(await _review(attempt, call_in(attempt.task), output, result))
            await attempt.update(lambda tx, task: structs.replace(CallState.of(task), reviewed=reviewed).save(task))


async def _context(attempt: Attempt, output: ToolOutput, hook: str | None) -> ToolContext[Any]:
    task, wake, stage = attempt.task, None, hook or "tool"
    if task.wake is not None and hook == CallState.of(task).parked:  # A wake is only for the code that slept.
        wake = await attempt.engine.ledger.read(lambda tx: wake_of(tx, attempt.engine, task))
    if task.abort:
        stage = "abort" if attempt.began_with is None else f"abort {hook}"
    return ToolContext(attempt.part(stage, (hook or "").removeprefix("after ")), wake, output.print)


def _refusal_without_hook(attempt: Attempt, parked: str | None) -> ToolResult | None:
    """If the hook that parked the call is gone, its answer may have been a denial."""
    if parked is None or parked in attempt.code.hooks["before_tool"]:
        return None
    if attempt.engine.config.registry.awaits_hook(parked):
        raise Blocked(
            f"It was parked by the hook {parked}, which is not installed. Install it, or if it is gone for good, "
            f"pass retired=[{parked!r}] to the harness, which refuses the call."
        )
    return failure("blocked", f"The call was held by the hook {parked}, which is now gone.")


async def _review(attempt: Attempt, call: Call, output: ToolOutput, result: ToolResult) -> ToolResult:
    for label, hook in attempt.code.hooks["after_tool"].items():
        ctx = await _context(attempt, output, f"after {label}")
        try:
            answer = await ask_hook(
                attempt, f"after_tool {label}", hook, call, result, expect=(ToolResult, str), ctx=ctx
            )
        except HookFailed as error:
            withheld = f"The tool {call.name} may have taken effect, but its result is withheld. {error}"
            answer = failure("tool_error", withheld)
        if answer is not None:
            changed = replace(result, text=answer) if isinstance(answer, str) else answer
            result = storable(call, changed, result.text or "", whole=is_nested(attempt.task))
    return result


def _interrupted(tx: Draft, task: TaskRecord) -> ToolResult:
    message = f"The tool {task.input['name']} was interrupted, and may have run in part or in full."
    return failure("interrupted", message, _output_of(tx, task))


def _aborted(tx: Draft, task: TaskRecord) -> ToolResult:
    if (state := CallState.of(task)).interrupted:
        return _interrupted(tx, task)
    began = task.phase == "execute" and not state.queued
    message = f"The tool {task.input['name']} was aborted. {_MAY_HAVE_RUN if began else ''}".strip()
    return failure("aborted", message, _output_of(tx, task))


def _output_of(tx: Draft, task: TaskRecord) -> str:
    screen = Screen()
    return keep_tail(screen.write(streamed(tx, task).get("output", "")) + screen.text)
