"""A tool call as a task: check it, commit the intent, execute, commit the result.

Its input is the call: `id`, `name`, `arguments`, the `run` that it counts under, and `nested` if another tool made it.
Its `depth` is the number of conversations above it, and of calls above it in its own.
In the phase "check", its state is how far the before-tool hooks have come. In "execute", the input holds the final
arguments and the state the replay policy: together, the intent. In "refused", the state is the result.
An unsafe call that needs a worker is `queued` until it has one, and has not started while it is.
"""

import asyncio
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...storage import Json, RepertoryError
from ...storage.records import TaskRecord
from ...storage.values import EMPTY, freeze
from ..errors import ToolError
from ..ledger.draft import Draft
from ..supervision.kinds import Blocked, Claim, Decision, EffectLost, TaskKind
from ..supervision.recovery import RESTART_LIMIT
from ..supervision.runtime import Report
from ..supervision.steps import KEEP, Sleep
from ..supervision.turn import Turn
from ..supervision.waits import sleep
from .conversations import stored_agent
from .events import ToolStarted
from .extension import Block, InvalidArguments, Tool, ToolResult
from .invocation import TimedOut, invoke
from .kernel import TOOL_CALL, HookFailed, Kernel, Scope, run_of, scope_keys
from .model import Call
from .progress import ToolOutput, clear_streamed, keep_tail, streamed
from .registry import Setup
from .tool_results import append_result, failure, result_data, storable

_MAY_HAVE_RUN = "It may have run in part or in full, and may still take effect."


def refusal(scope: Scope, call: Call) -> ToolResult | None:
    """Why a call cannot run as it stands."""
    tool = scope.setup.tools.get(call.name)
    if tool is None:
        offered = ", ".join(scope.setup.tools) or "none"
        return failure("tool_unavailable", f"The tool {call.name} is not available. Available tools: {offered}.")
    if isinstance(call.arguments, str):
        return failure("invalid_arguments", f"The arguments for {call.name} were not used: {call.arguments}")
    try:
        tool.bind(None, call.arguments)
    except Exception as error:
        problems = (
            str(error)
            if isinstance(error, InvalidArguments)
            else scope.reported("tool", f"check of {call.name}'s arguments", error)
        )
        return failure("invalid_arguments", f"Invalid arguments for {call.name}: {problems}")
    return None


def start_call(
    kernel: Kernel,
    tx: Draft,
    owner: TaskRecord,
    setup: Setup,
    call: Call,
    *,
    nested: bool = False,
    refused: Mapping[str, Json] | None = None,
) -> TaskRecord:
    """Creates the task of a call. With no hook to ask, a call that `refusal` has passed has its intent at once."""
    task = TaskRecord(tx.new_id("t", owner.conversation), TOOL_CALL, "pending", "check", owner=owner.id)
    task.input = {"id": call.id or task.id, "name": call.name, "arguments": call.arguments}
    task.key, task.metadata = secrets.token_hex(16), owner.metadata
    depth = [tx.conversation(owner.conversation).depth, _depth_of(owner)[1] + 1 if nested else 0]
    if any(depth):
        task.input["depth"] = depth
    if nested:
        task.input |= {"nested": True, "run": run_of(owner)}
    elif refused:
        task.phase, task.state = "refused", {"error": refused["error"], "message": refused["text"]}
        task.input |= {"arguments": EMPTY} if isinstance(call.arguments, str) else {}
    else:
        tool, ahead = setup.tools[call.name], owner.state.get("in_order", ())
        if tool.in_order:
            owner.state = {**owner.state, "in_order": [*ahead, task.id]}
        if tool.in_order and ahead:
            task.status, task.sleep = "sleeping", {"after": ahead[-1]}
        elif not setup.hooks["before_tool"]:
            _record_intent(tx, task, tool)
    return kernel.tree.create(tx, task)


def _record_intent(tx: Draft, task: TaskRecord, tool: Tool) -> None:
    task.phase, task.state = "execute", {"replay": tool.replay}
    if tool.isolation is not None and tool.replay == "unsafe":
        task.state["queued"] = True
    tx.events.append(ToolStarted(task.conversation, task.id, task.input["id"], tool.name))


def _depth_of(call: TaskRecord) -> tuple[int, ...]:
    return tuple(call.input.get("depth", (0, 0)))


class ToolCalls(TaskKind):
    name = TOOL_CALL
    graceful = True

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._passed: dict[str, Setup] = {}
        """For calls whose intent is being committed: the code that checked them, which is the code that runs them."""

    def claims(self, task: TaskRecord) -> Sequence[Claim]:
        if task.abort:
            return ()
        claims = self._kernel.run_claims(run_of(task))
        if task.phase == "execute" and (cap := self._kernel.registry.tool_caps.get(task.input["name"])):
            # The tool's place comes first. Holding a run's while queuing for it could starve the subagent of the call
            # that has it.
            pool = f"calls of {task.input['name']}"
            return (Claim(pool, cap, task.id, kept_while_awaiting=True, depth=_depth_of(task)), *claims)
        return claims

    def needs_to_start(self, task: TaskRecord) -> Sequence[str]:
        return scope_keys(task)

    async def run(self, turn: Turn) -> Decision:
        scope = await self._kernel.enter(turn)
        scope.setup = self._passed.pop(turn.task.id, scope.setup)
        given = turn.task.input
        call = Call(given["name"], given["arguments"], given["id"])
        scope.require_extensions()
        if call.name not in scope.setup.tools:
            scope.why_no_model()  # A harness that lacks the model too is not the one that the call was made in.
        output = ToolOutput(turn, whole="nested" in given)
        try:
            if turn.task.phase == "refused":
                outcome: Decision | ToolResult = failure(turn.task.state["error"], turn.task.state["message"])
            else:
                outcome = await (self._execute if turn.task.phase == "execute" else self._check)(scope, call, output)
            if isinstance(outcome, ToolResult):
                return self._finish(await self._after(scope, call, output, outcome))
            return outcome
        finally:
            output.close()

    def marked(self, tx: Draft, task: TaskRecord) -> None:
        if task.interrupted and task.phase == "execute" and task.state == {"replay": "unsafe"}:
            task.state = {**task.state, "interrupted": True}  # A crash ended it, before the abort could.
        elif task.phase == "execute" and not task.turn:
            task.state = {**task.state, "queued": True}

    async def abort(self, turn: Turn) -> None:
        self._passed.pop(turn.task.id, None)
        scope, given = await self._kernel.enter(turn), turn.task.input
        scope.require_extensions()
        if not scope.setup.hooks["after_tool"]:
            return
        call, output = Call(given["name"], given["arguments"], given["id"]), ToolOutput(turn, whole=False)
        output.close()
        result = await turn.commit(lambda tx: _aborted(tx, turn.task), kernel=True)
        reviewed = result_data(await self._after(scope, call, output, result))

        def keep(tx: Draft) -> None:
            tx.edit_task(turn.task.id).state = {**(turn.task.state or EMPTY), "reviewed": reviewed}

        await turn.commit(keep, kernel=True)

    def decided(self, tx: Draft, task: TaskRecord) -> None:
        given = task.input
        if task.outcome in ("completed", "failed"):
            result = task.result
        elif task.outcome == "aborted":
            result = (task.state or EMPTY).get("reviewed") or result_data(_aborted(tx, task))
        elif task.outcome == "orphaned":  # No hook has passed its output.
            result = result_data(replace(_aborted(tx, task), text=""))
        else:
            code = RESTART_LIMIT if task.result == RESTART_LIMIT else "tool_error"
            guarded = self._kernel.registry.setup(stored_agent(tx, task.conversation)).hooks["after_tool"]
            output = "" if guarded else _output_of(tx, task)
            result = result_data(failure(code, f"The tool {given['name']} failed. {task.error}", output))
        clear_streamed(tx, task)
        task.result = result if given.get("nested") else task.result if task.outcome == "faulted" else None
        if given.get("nested") or task.owner is None:
            return
        append_result(tx, task.conversation, given["id"], given["name"], result)
        run = tx.edit_task(task.owner)
        state = run.state = dict(run.state)
        for key, count in (("terminate", "terminating"), ("error", "failing")):
            if key in result:
                state[count] = state.get(count, 0) + 1
        if "handoff" in result and task.id > state.get("handoff", [""])[0]:  # The last call's wins.
            state["handoff"] = [task.id, result["handoff"]]
        if task.id in state.get("in_order", ()):
            state["in_order"] = [each for each in state["in_order"] if each != task.id]
            if state["in_order"] and "after" in (tx.task(state["in_order"][0]).sleep or EMPTY):
                self._kernel.tree.wake(tx, tx.edit_task(state["in_order"][0]), None)

    async def _check(self, scope: Scope, call: Call, output: ToolOutput) -> Decision | ToolResult:
        progress = scope.turn.task.state or EMPTY
        passed, parked = list(progress.get("passed", ())), progress.get("parked")
        hooks = scope.setup.hooks["before_tool"]
        if parked is not None and parked not in hooks and self._kernel.registry.awaits_hook(parked):
            raise Blocked(
                f"It was parked by the hook {parked}, which is not installed. Install it, or if it is gone for good, "
                f"pass retired=[{parked!r}] to the harness, which refuses the call."
            )
        if refused := refusal(scope, call):
            return refused
        if parked is not None and parked not in hooks:
            # Its answer may have been a denial, so the call must not slip through.
            return failure("blocked", f"The call was held by the hook {parked}, which is now gone.")
        # The hook that parked the call hears of its wake first, before a new one could park it again.
        labels = sorted((each for each in hooks if each not in passed), key=lambda each: each != parked)
        for label in labels:
            hook, second_look = hooks[label], label in passed
            ctx = await self._kernel.surface.tool_context(scope, call, output, label)
            try:
                answer = await scope.ask_hook(f"before_tool {label}", hook, ctx, call, expect=(Block, Sleep, Mapping))
                if second_look:
                    answer = Block("Its new arguments need another review.") if isinstance(answer, Sleep) else answer
                    answer = answer if isinstance(answer, Block) else None
                if isinstance(answer, Sleep):
                    return self._sleep(scope, answer, call, {"passed": passed, "parked": label})
                if isinstance(answer, Mapping):
                    if label == parked and answer != call.arguments:
                        # A person may have edited them, so the hooks that passed the old ones can refuse the new.
                        labels += [each for each in passed if each in hooks]
                    call = replace(call, arguments=freeze(answer, "The new arguments"))
            except HookFailed as error:
                answer = Block(str(error))
            except RepertoryError as error:
                answer = Block(
                    f"The hook before_tool {label} failed with {scope.reported('hook', f'hook {label}', error)}"
                )
            if isinstance(answer, Block):
                return failure("blocked", f"The call was blocked. {answer.reason}".strip())
            if answer is not None and (refused := refusal(scope, call)):
                return refused
            passed.append(label)

        def commit_intent(tx: Draft, task: TaskRecord) -> None:
            task.input = {**task.input, "arguments": call.arguments}
            clear_streamed(tx, task)
            _record_intent(tx, task, scope.setup.tools[call.name])
            self._kernel.tree.advance(task)

        if scope.setup.tools[call.name].max_concurrent is None:  # Else it may queue for long, and is looked at again.
            self._passed[scope.turn.task.id] = scope.setup
        return commit_intent

    async def _execute(self, scope: Scope, call: Call, output: ToolOutput) -> Decision | ToolResult:
        task, tool = scope.turn.task, scope.setup.tools.get(call.name)
        safe = tool is not None and tool.replay == "safe" == task.state["replay"]
        if not safe and "queued" not in task.state and (task.interrupted or (task.wake and tool)):
            # Either way it is read on the commit line, so that calls which one crash cut off end in their order.
            if not scope.setup.hooks["after_tool"]:
                return lambda tx, task: self._finish(_interrupted(tx, task))(tx, task)
            return await scope.turn.commit(lambda tx: _interrupted(tx, task), kernel=True)
        if tool is None:
            return refusal(scope, call) or ToolResult()
        if task.pieces:
            await scope.turn.commit(lambda tx: clear_streamed(tx, tx.edit_task(task.id)), kernel=True)
        ctx = await self._kernel.surface.tool_context(scope, call, output, None)
        try:
            returned = await invoke(scope, tool, ctx, call)
            if isinstance(returned, Sleep):
                if not safe:
                    raise ToolError(f'The tool {call.name} returned Sleep, which needs @tool(replay="safe").')
                return self._sleep(scope, returned, call, task.state)
            result = storable(call, returned, output.text(), whole="nested" in task.input)
        except EffectLost as lost:
            if safe:
                raise
            message = f"The tool {call.name} was interrupted, and may have run in part or in full. {lost}."
            self._kernel.runtime.report(Report("interrupted", f"Task {task.id}: {message}", task.id, lost))
            return failure("interrupted", message, output.text())
        except TimedOut:
            message = f"The tool {call.name} timed out after {tool.timeout:g} s. {_MAY_HAVE_RUN}"
            result = failure("timeout", message, output.text())
        except InvalidArguments as error:
            result = failure("invalid_arguments", f"Invalid arguments for {call.name}: {error}")
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            scope.reraise_if_stopped(error)
            message = (
                str(error)
                if isinstance(error, ToolError)
                else f"The tool {call.name} raised {scope.reported('tool', f'tool {call.name}', error)}"
            )
            result = failure("tool_error", message, output.text())
        return result

    async def _after(self, scope: Scope, call: Call, output: ToolOutput, result: ToolResult) -> ToolResult:
        for label, hook in scope.setup.hooks["after_tool"].items():
            ctx = await self._kernel.surface.tool_context(scope, call, output, f"after {label}")
            try:
                answer = await scope.ask_hook(f"after_tool {label}", hook, ctx, call, result, expect=(ToolResult, str))
            except HookFailed as error:
                answer = failure(
                    "tool_error", f"The tool {call.name} may have taken effect, but its result is withheld. {error}"
                )
            if answer is not None:
                changed = replace(result, text=answer) if isinstance(answer, str) else answer
                result = storable(call, changed, result.text or "", whole="nested" in scope.turn.task.input)
        return result

    def _finish(self, result: ToolResult) -> Decision:
        data = result_data(result)
        if result.error is None:
            return lambda tx, task: self._kernel.tree.decide(tx, task, "completed", data)
        return lambda tx, task: self._kernel.tree.decide(tx, task, "failed", data, data["error"])

    def _sleep(self, scope: Scope, step: Sleep, call: Call, state: Json) -> Decision:
        if step.then is not None or step.state is not KEEP:
            raise ToolError("Sleep's then and state are for tasks. In a tool or a hook, use ctx.memo.")
        wanted = step._stored(self._kernel.line.clock.now())
        writes = self._kernel.surface.change(scope, step.commit) if step.commit else None

        def park(tx: Draft, task: TaskRecord) -> None:
            if writes is not None:
                writes(tx)
            if scope.turn.is_current(tx):  # The writes may have aborted this very call.
                again = task.state == state
                task.input, task.state = {**task.input, "arguments": call.arguments}, state
                task.step += 1
                sleep(self._kernel.tree, tx, task, wanted, again=again)

        return park


def _interrupted(tx: Draft, task: TaskRecord) -> ToolResult:
    message = f"The tool {task.input['name']} was interrupted, and may have run in part or in full."
    return failure("interrupted", message, _output_of(tx, task))


def _aborted(tx: Draft, task: TaskRecord) -> ToolResult:
    if "interrupted" in (task.state or EMPTY):
        return _interrupted(tx, task)
    began = task.phase == "execute" and "queued" not in task.state
    message = f"The tool {task.input['name']} was aborted. {_MAY_HAVE_RUN if began else ''}".strip()
    return failure("aborted", message, _output_of(tx, task))


def _output_of(tx: Draft, task: TaskRecord) -> str:
    return keep_tail(streamed(tx, task).get("output", ""))
