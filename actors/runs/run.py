"""A run as a task: ask the model, wait for the tools that it calls, and ask again until it answers.

Its state holds the `inputs` that it will settle, and its `turns` so far. Between two responses it also holds the
`failures` of the request, its `deferred` handle, whether it has `compacted` or `overflowed`, and of a tool round its
`calls` entry, their `count`, how many are `terminating` or `failing`, a `handoff`, and the calls that run `in_order`.
`repeats` is a digest of the last round's calls, and in how many rounds in a row those very calls have all failed.
"""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Final

from ...storage import Json, RepertoryError, keys
from ...storage.records import TaskRecord
from ...storage.values import EMPTY, FrozenDict, FrozenList, clean_text, freeze, pack
from ..ledger.draft import Draft
from ..supervision.kinds import Claim, Decision, TaskKind
from ..supervision.turn import Turn
from ..supervision.waits import sleep
from .answers import problems_with
from .compaction import COMPACTED, start_automatic_compaction
from .context import ModelContext
from .conversations import add_usage, append_entry, usage_data
from .events import RunEnded
from .inbox import RUN
from .kernel import HookFailed, Kernel, Scope, scope_keys
from .model import Call, Deferred, ModelError, Provider, Request, Response, UnknownModel
from .progress import PartialAnswer, clear_streamed, streamed
from .request import (
    Allowance,
    Unpriced,
    ask,
    build_request,
    cancel_deferred,
    charged,
    deferral,
    enter,
    parse_arguments,
    record_prompt,
    rewrite_request,
    rewrite_response,
    send,
)
from .tool_call import refusal, start_call
from .tool_results import append_result, result_data

MAX_OUTPUT_CORRECTIONS: Final = 3
MAX_TURNS: Final = 500
MAX_FAILED_REPEATS: Final = 10

_LASTING: Final = ("inputs", "turns", "corrections", "no_images", "repeats")


class Runs(TaskKind):
    name = RUN
    only_asks_model = True

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._tree = kernel.tree
        self._inbox = kernel.inbox

    def claims(self, task: TaskRecord) -> Sequence[Claim]:
        return () if task.abort else self._kernel.run_claims(task.id)

    def needs(self, task: TaskRecord) -> Sequence[str]:
        return [keys.submission(each) for each in task.state["inputs"]]

    def needs_to_start(self, task: TaskRecord) -> Sequence[str]:
        return scope_keys(task)

    async def run(self, turn: Turn) -> Decision:
        kernel, state = self._kernel, turn.task.state
        # After a crash, this also lets an owner that it ended abort the run before another request is paid for.
        if turn.task.pieces or turn.task.interrupted:
            await turn.commit(lambda tx: _keep_partial(tx, tx.edit_task(turn.task.id)), kernel=True)

        scope, allowance = await enter(kernel, turn)
        limit = scope.setup.agent.max_turns or MAX_TURNS
        if problem := scope.why_no_model():
            return self._give_up("no_model", problem)
        if allowance.exhausted and "deferred" not in state:
            return self._give_up("budget_exceeded", allowance.exhausted)
        if state.get("turns", 0) >= limit:
            return self._give_up("turn_limit", f"The run reached max_turns ({limit}). Call retry() to let it go on.")
        if state.get("repeats", ("", 0))[1] >= MAX_FAILED_REPEATS:
            problem = f"The model made the same failing call {MAX_FAILED_REPEATS} times. Call retry() to let it go on."
            return self._give_up("repeated_failure", problem)
        try:
            context = await kernel.contexts.get(scope.conversation.id)
            if scope.setup.sections or context.sections:
                await record_prompt(scope, context.sections)
                context = await kernel.contexts.get(scope.conversation.id)
            return await self._ask(scope, allowance, context)
        except HookFailed as error:
            return self._hook_failed(error)

    async def abort(self, turn: Turn) -> None:
        if "deferred" in turn.task.state:
            await cancel_deferred(await self._kernel.enter(turn))

    async def _ask(self, scope: Scope, allowance: Allowance, context: ModelContext) -> Decision:
        state, hooks = scope.turn.task.state, scope.setup.hooks
        asked_of, handle = state.get("deferred", (None, None))
        deferred = handle if asked_of == scope.setup.agent.model else None
        request = build_request(scope, context, images="no_images" not in state, deferred=deferred)
        has_images, tokens = context.has_images, request.estimated_tokens
        if not context.awaits_answer():
            return self._give_up("nothing_to_answer", "The transcript does not end on an input. Submit one.")
        partial = PartialAnswer(scope.turn)
        if hooks["after_response"]:  # No text is shown before the hooks have passed it.
            partial.close()
        try:
            if deferred is None and (waiting := await self._make_room(scope, scope.provider()[0], request)):
                return waiting
            if hooks["before_request"]:
                request = await rewrite_request(scope, request)
            reply, asked = await send(scope, allowance, request, partial.emit)
        except ModelError as error:
            return self._request_failed(error, tokens, has_images)
        finally:
            partial.close()
        try:
            if isinstance(reply, Deferred):
                return self._pause(reply.poll_after, **deferral(scope, reply, asked))
            if hooks["after_response"]:
                reply = await rewrite_response(scope, reply)
            return await self._responded(scope, reply, asked)
        except HookFailed as error:
            failed = self._hook_failed(error)
        except RepertoryError as error:
            scope.reraise_if_stopped(error)
            failed = self._request_failed(ModelError(f"The response cannot be stored: {error}"), tokens, False)
        return charged(reply.usage, failed) if isinstance(reply, Response) else failed

    def _hook_failed(self, error: HookFailed) -> Decision:
        return self._give_up("hook_error", f"{str(error).rstrip('.')}. Remove the cause, then call retry().")

    async def _make_room(self, scope: Scope, provider: Provider, request: Request) -> Decision | None:
        policy, window = self._kernel.settings.compaction, provider.describe(request.model).context_window
        if window is None or not policy.automatic or "compacted" in scope.turn.task.state:
            return None
        tokens = request.estimated_tokens
        if tokens > min(window * policy.blocking_at, window - min(request.max_tokens or 0, window // 2)):
            return lambda tx, task: self._await_compaction(tx, task, "blocking", window)
        first_try = (
            "failures" not in scope.turn.task.state
        )  # Or an outage would multiply the summary's retries by ours.
        if tokens > window * policy.background_at and scope.conversation.compaction is None and first_try:
            await scope.turn.commit(
                lambda tx: start_automatic_compaction(self._kernel, tx, scope.conversation.id, "background", window),
                kernel=True,
            )
        return None

    def _await_compaction(self, tx: Draft, task: TaskRecord, reason: str, window: int) -> None:
        # A summary that is already being written may be enough. If it is not, the next look starts another.
        if start_automatic_compaction(self._kernel, tx, task.conversation, reason, window):
            task.state = {**task.state, "compacted": True, **({"overflowed": True} if reason == "overflow" else {})}
        sleep(self._tree, tx, task, {"signal": COMPACTED})

    def _request_failed(self, error: ModelError, tokens: int, has_images: bool) -> Decision:
        settings, message = self._kernel.settings, clean_text(str(error)[:10_000])
        if isinstance(error, UnknownModel):
            return self._give_up("no_model", message)
        if isinstance(error, Unpriced):
            return self._give_up("no_price", message)

        def decide(tx: Draft, task: TaskRecord) -> None:
            clear_streamed(tx, task)
            append_entry(tx, task.conversation, "assistant", message, "model_error")
            failures = task.state.get("failures", 0) + 1
            if error.overflow:
                if settings.compaction.automatic and "overflowed" not in task.state:
                    task.state = {name: value for name, value in task.state.items() if name != "deferred"}
                    self._await_compaction(tx, task, "overflow", tokens)
                    return
            elif error.retryable:
                if failures <= settings.retry.retries:
                    self._pause(settings.retry._wait(failures, error.retry_after), failures=failures)(tx, task)
                    return
            elif has_images and "no_images" not in task.state:
                # An image that the provider cannot read would otherwise fail every later request.
                task.state = {**task.state, "no_images": True}
                self._tree.advance(task)
                return
            self._tree.decide(tx, task, "failed", "model_error", message)

        return decide

    def _pause(self, seconds: float, **state: Json) -> Decision:
        def decide(tx: Draft, task: TaskRecord) -> None:
            clear_streamed(tx, task)
            task.state = {**task.state, **state}
            sleep(self._tree, tx, task, {"until": tx.now + seconds})

        return decide

    def _give_up(self, reason: str, detail: str) -> Decision:
        return lambda tx, task: self._tree.decide(tx, task, "failed", reason, clean_text(detail))

    async def _responded(self, scope: Scope, response: Response, model: str) -> Decision:
        text, usage = freeze(response.text, "The answer"), usage_data(response.usage, turns=1)
        data: dict[str, Json] = {"model": model, "usage": usage}
        if response.truncated:
            data["truncated"] = True
        if response.thinking:
            data["thinking"] = freeze(response.thinking, "The thinking")
        if response.native is not None:
            data["native"] = freeze(response.native, "The provider's own data")

        def record(tx: Draft, task: TaskRecord, **more: Json) -> str:
            clear_streamed(tx, task)
            add_usage(tx, task.conversation, usage)
            task.input = {"extensions": scope.setup.extensions}
            lasting = {name: value for name, value in task.state.items() if name in _LASTING}
            task.state = {**lasting, "turns": task.state.get("turns", 0) + 1}
            return append_entry(tx, task.conversation, "assistant", text, None, FrozenDict(data, **more)).id

        if not response.calls:
            problems, continuation = await self._review(scope, response)
            return lambda tx, task: self._answered(tx, task, record(tx, task), problems, continuation)

        last = response.calls[-1]
        calls = [
            Call(clean_text(each.name), parse_arguments(each.arguments, cut_off=response.truncated and each is last))
            for each in response.calls
        ]
        refusals = [result_data(refused) if refused else None for refused in (refusal(scope, each) for each in calls)]
        hooks = scope.setup.hooks
        digest = hashlib.blake2b(pack([(each.name, each.arguments) for each in calls]), digest_size=8).hexdigest()

        def start_round(tx: Draft, task: TaskRecord) -> None:
            named = [Call(each.name, each.arguments, "call_" + tx.new_id("e", task.conversation)[1:]) for each in calls]
            entry_id = record(tx, task, calls=FrozenList(map(_call_data, named)))
            task.state |= {"calls": entry_id, "count": len(named)}
            if task.state.get("repeats", ("", 0))[0] != digest:
                task.state["repeats"] = (digest, 0)
            started = []
            # Refusals, a hook's among them, come before any tool's result, and in the order of the calls.
            pairs = list(zip(named, refusals, strict=True))
            for call, refused in pairs if hooks["before_tool"] else sorted(pairs, key=lambda pair: not pair[1]):
                if refused and not (hooks["before_tool"] or hooks["after_tool"]):
                    append_result(tx, task.conversation, call.id, call.name, refused)
                    task.state["failing"] = task.state.get("failing", 0) + 1
                else:
                    started.append(start_call(self._kernel, tx, task, scope.setup, call, refused=refused).id)
            self._tree.wait(tx, task, started, "all_settled")

        return start_round

    async def _review(self, scope: Scope, response: Response) -> tuple[str | None, str | None]:
        """What is wrong with a final answer's type, or else what a hook wants the model to go on with."""
        schema = scope.setup.output_schema
        if schema is not None and (problems := problems_with(response.text, schema)):
            return clean_text(problems), None
        for label, hook in scope.setup.hooks["on_yield"].items():
            more = await ask(scope, "on_yield", label, hook, response, expect=(str,))
            if more and more.strip():
                return None, freeze(more, "The continuation")
        return None, None

    def _answered(self, tx: Draft, task: TaskRecord, answer: str, problems: str | None, more: str | None) -> None:
        conversation = tx.edit_conversation(task.conversation)
        reset = self._inbox.place_writes(tx, conversation, task)
        if problems is not None:
            task.state["corrections"] = task.state.get("corrections", 0) + 1
            if reset or task.state["corrections"] > MAX_OUTPUT_CORRECTIONS:
                self._tree.decide(tx, task, "failed", "reset" if reset else "invalid_output", problems)
                return
            more = f"Your answer does not fit the required schema. {problems}\nAnswer again, with only the JSON."
        elif more is None or reset or conversation.inbox:  # What a person sent comes before a hook's wish to go on.
            self._tree.decide(tx, task, "completed", answer)
            return
        append_entry(tx, task.conversation, "user", more)
        self._tree.advance(task)

    def woke(self, tx: Draft, task: TaskRecord) -> None:
        state, task.wake = task.state, None
        if "calls" not in state:
            return
        conversation = tx.edit_conversation(task.conversation)
        task.state = {name: value for name, value in state.items() if name in _LASTING}
        digest, repeats = state.get("repeats", ("", 0))
        task.state["repeats"] = (digest, repeats + 1 if state.get("failing") == state["count"] else 0)
        if "handoff" in state:
            append_entry(tx, task.conversation, "reset", state["handoff"][1])
        if state.get("terminating") == state["count"]:
            self._tree.decide(tx, task, "completed", state["calls"])
        elif self._inbox.place_writes(tx, conversation, task):
            self._tree.decide(tx, task, "failed", "reset", "The conversation was reset.")
        elif steer := self._inbox.place_steer(tx, conversation):
            task.state |= {"inputs": [*state["inputs"], steer.id], "repeats": ("", 0)}
            task.metadata = steer.metadata

    def marked(self, tx: Draft, task: TaskRecord) -> None:
        if task.outcome is None:
            self._inbox.withdraw_inputs(tx, task.conversation)

    def decided(self, tx: Draft, task: TaskRecord) -> None:
        _keep_partial(tx, task)
        answer = task.result if task.outcome == "completed" else None
        reason = None if answer else task.result or task.outcome
        conversation = tx.edit_conversation(task.conversation)
        conversation.run = None
        conversation.unanswered = () if reason in (None, "reset") else task.state["inputs"]
        for submission_id in task.state["inputs"]:
            self._inbox.settle(tx, tx.edit_submission(submission_id), answer, reason, task.error)
        tx.events.append(RunEnded(conversation.id, task.id, reason))
        if not conversation.inbox:
            return
        # An abort withdrew the inputs, so any that are queued now came after it.
        asked_again = reason == "aborted" and any(lane != "write" for lane in conversation.inbox)
        if reason in (None, "reset") or asked_again or self._kernel.settings.continue_after_failure:
            self._inbox.go_on(tx, conversation)
        else:
            self._inbox.stall(tx, conversation)


def _keep_partial(tx: Draft, task: TaskRecord) -> None:
    """What was shown of a cut-off answer stays in the transcript, where the model never sees it."""
    if task.pieces:
        partial = streamed(tx, task)
        data = FrozenDict(thinking=partial["thinking"]) if "thinking" in partial else EMPTY
        clear_streamed(tx, task)
        append_entry(tx, task.conversation, "assistant", partial.get("text", ""), "aborted", data)


def _call_data(call: Call) -> Mapping[str, Json]:
    # Arguments that could not be read are stored as none, so that later requests hold valid JSON.
    return FrozenDict(
        id=call.id, name=call.name, arguments=EMPTY if isinstance(call.arguments, str) else call.arguments
    )
