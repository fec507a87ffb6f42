"""A run as a task. Each attempt asks the model once, and the steps of that stand below in their order.

run ─ _reason_to_stop ─ _ask ─┬─ _responded ─┬─ _answered ─ decided
 ▲                            │              └─ start_round ─ (the calls) ─ woke ─┐
 └─ a summary or a backoff ───┴─ _request_failed                                  │
 └────────────────────────────────────────────────────────────────────────────────┘
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final

from msgspec.structs import replace

from ...storage import Json, RepertoryError, keys
from ...storage.records import RUN, TaskRecord
from ...storage.values import EMPTY, FrozenDict, clean_text, freeze
from ..conversations.context import ModelContext
from ..conversations.events import RunEnded
from ..conversations.progress import clear_streamed, streamed
from ..conversations.records import append_entry, usage_data
from ..conversations.states import Asking, Calling, Run, inputs_of
from ..definitions.answers import problems_with
from ..definitions.model import Deferred, ModelError, Request, Response, UnknownModel, Usage
from ..engine import Attempt, Decision, TaskKind
from ..ledger.draft import Draft
from ..tasks.lifecycle import Claim
from ..tasks.waits import sleep
from .compaction import COMPACTED, start_automatic_compaction
from .exchanges import Exchange
from .fallback import Choice, choose_model, falls_back
from .hooks import HookFailed, ask_hook, why_no_model
from .request import (
    Allowance,
    Unpriced,
    build_request,
    cancel_deferred,
    charged,
    defer,
    load_with_budgets,
    record_prompt,
    retry_wait,
    rewrite_request,
    rewrite_response,
    send,
)
from .rounds import start_round
from .shedding import may_shed
from .streaming import PartialAnswer

MAX_OUTPUT_CORRECTIONS: Final = 3
MAX_TURNS: Final = 500
MAX_FAILED_REPEATS: Final = 10


class Runs(TaskKind):
    name = RUN
    only_asks_model = True

    def claims(self, task: TaskRecord) -> Sequence[Claim]:
        return () if task.abort else self.engine.run_claims(task.id)

    def needs(self, task: TaskRecord) -> Sequence[str]:
        return [*map(keys.submission, inputs_of(task)), *self.engine.meter.needs(task)]

    async def run(self, attempt: Attempt) -> Decision:
        run = Run.of(attempt.task)
        assert isinstance(run.phase, Asking)
        # After a crash, this also lets an owner that it ended abort the run before another request is paid for.
        if attempt.task.pieces or attempt.task.interrupted:
            await attempt.update(_keep_partial)
        allowance = await load_with_budgets(attempt)
        if stop := _reason_to_stop(attempt, run, run.phase, allowance):
            return self._give_up(*stop)
        try:
            context = await self.engine.model_contexts.get(attempt.conversation.id)
            if attempt.code.sections or context.sections:
                await record_prompt(attempt, context.sections)
                context = await self.engine.model_contexts.get(attempt.conversation.id)
            return await self._ask(attempt, run, run.phase, allowance, context)
        except HookFailed as error:
            return self._hook_failed(error)

    async def _ask(
        self, attempt: Attempt, run: Run, asking: Asking, allowance: Allowance, context: ModelContext
    ) -> Decision:
        if not context.awaits_answer():
            return self._give_up("nothing_to_answer", "The transcript does not end on an input. Submit one.")
        choice = choose_model(attempt, asking, run.answered_by)
        deferred = asking.handle_for(choice.model)
        request = build_request(attempt, choice, context, run, deferred)
        exchange, partial = Exchange(attempt, request, context.messages()), PartialAnswer(attempt)
        if attempt.code.hooks["after_response"]:  # No text is shown before the hooks have passed it.
            partial.close()
        try:
            if deferred is None and (waiting := await self._make_room(attempt, run, asking, request, choice.window)):
                return waiting
            exchange.request = await rewrite_request(attempt, request)
            reply = await send(attempt, allowance, asking, choice, exchange, partial.emit)
        except ModelError as error:
            return self._request_failed(run, asking, choice, exchange, error)
        finally:
            partial.close()
        spent = reply.usage if isinstance(reply, Response) else Usage()
        try:
            if isinstance(reply, Deferred):
                defer(asking, choice, reply, exchange.model)
                return self._pause(run, reply.poll_after)
            answered = replace(run, answered_by=choice.place) if choice.place != run.answered_by else run
            return await self._responded(attempt, answered, await rewrite_response(attempt, reply), exchange)
        except HookFailed as error:
            return charged(exchange, spent, self._hook_failed(error))
        except RepertoryError as error:
            attempt.reraise_if_stopped(error)
            unfit = ModelError(f"The response cannot be stored: {error}", usage=spent)
            return self._request_failed(run, asking, choice, exchange, unfit)

    async def _make_room(
        self, attempt: Attempt, run: Run, asking: Asking, request: Request, window: int | None
    ) -> Decision | None:
        policy, tokens = self.engine.config.compaction, request.estimated_tokens
        if window is None or not policy.automatic or asking.compacted:
            return None
        if tokens > min(window * policy.blocking_at, window - min(request.max_tokens or 0, window // 2)):
            return self._await_summary(run, asking, "blocking", window)
        # Only on the first try, or an outage would multiply the summary's retries by ours.
        first_try = not (asking.failures or asking.passed_over)
        if tokens > window * policy.background_at and attempt.conversation.compaction is None and first_try:
            await attempt.update(
                lambda tx, task: start_automatic_compaction(self.engine, tx, task, "background", window)
            )
        return None

    def _await_summary(self, run: Run, asking: Asking, reason: str, window: int) -> Decision:
        def decide(tx: Draft, task: TaskRecord) -> None:
            # A summary that is already being written may be enough. If it is not, the next look starts another.
            started = start_automatic_compaction(self.engine, tx, task, reason, window)
            overflowed = asking.overflowed or (started and reason == "overflow")
            replace(run, phase=replace(asking, compacted=asking.compacted or started, overflowed=overflowed)).save(task)
            sleep(self.tree, tx, task, {"signal": COMPACTED})

        return decide

    def _request_failed(
        self, run: Run, asking: Asking, choice: Choice, exchange: Exchange, error: ModelError
    ) -> Decision:
        config, request, message = self.engine.config, exchange.built, clean_text(str(error)[:10_000])
        cannot_be_asked = isinstance(error, UnknownModel | Unpriced)
        if error.overflow and config.compaction.automatic and not asking.overflowed:
            then = self._await_summary(run, replace(asking, deferred=()), "overflow", request.estimated_tokens)
        elif not (error.retryable or cannot_be_asked) and may_shed(request.messages, error):
            then = self._ask_again(replace(run, halvings=run.halvings + 1))
        elif falls_back(choice, asking, error):
            then = self._ask_again(replace(run, halvings=0))
        elif (seconds := retry_wait(config, asking, error)) is not None:
            then = self._pause(run, seconds)
        elif error.status == 500 and may_shed(request.messages, error):  # Some servers crash on what they cannot read.
            then = self._ask_again(replace(run, halvings=run.halvings + 1))
        elif cannot_be_asked:
            return self._give_up("no_model" if isinstance(error, UnknownModel) else "no_price", message)
        else:
            then = self._give_up("model_error", message)

        def decide(tx: Draft, task: TaskRecord) -> None:
            clear_streamed(tx, task)
            exchange.record(tx, task, message, "model_error", data)
            then(tx, task)

        data: dict[str, Json] = {"model": exchange.model}
        if spent := usage_data(error.usage):
            data["usage"] = spent
        return charged(exchange, error.usage, decide)

    async def _responded(self, attempt: Attempt, before: Run, response: Response, exchange: Exchange) -> Decision:
        model = exchange.model
        text, usage = freeze(response.text, "The answer"), usage_data(response.usage, turns=1)
        data: dict[str, Json] = {"model": model, "usage": usage}
        data |= {flag: True for flag in ("truncated", "paused", "keep") if getattr(response, flag)}
        if response.fell_back and response.model:
            data |= {"model": clean_text(f"{model.partition('/')[0]}/{response.model}"), "asked": model}
        if response.context_tokens is not None:
            data["context_tokens"] = int(response.context_tokens)
        if response.thinking:
            data["thinking"] = freeze(response.thinking, "The thinking")
        if response.native is not None:
            data["native"] = freeze(response.native, "The provider's own data")

        def record(tx: Draft, task: TaskRecord, **more: Json) -> tuple[Run, str]:
            clear_streamed(tx, task)
            self.engine.meter.spend(tx, task, data["model"], usage)
            task.input = {"extensions": attempt.code.extensions}
            run = replace(before, turns=before.turns + 1, phase=Asking())
            return run, exchange.record(tx, task, text, None, data | more)

        if response.calls:
            return start_round(attempt, response, record)
        if response.paused:
            return lambda tx, task: self._ask_again(record(tx, task)[0])(tx, task)
        problems, continuation = await _judge_answer(attempt, response)
        return lambda tx, task: self._answered(tx, task, *record(tx, task), problems, continuation)

    def _answered(
        self, tx: Draft, task: TaskRecord, run: Run, answer: str, problems: str | None, more: str | None
    ) -> None:
        conversation = tx.edit_conversation(task.conversation)
        reset = self.engine.inbox.place_writes(tx, conversation, task)
        run.corrections += problems is not None
        run.save(task)
        if problems is not None:
            if reset or run.corrections > MAX_OUTPUT_CORRECTIONS:
                self.tree.decide(tx, task, "failed", "reset" if reset else "invalid_output", problems)
                return
            more = f"Your answer does not fit the required schema. {problems}\nAnswer again, with only the JSON."
        elif more is None or reset or conversation.inbox:  # What a person sent comes before a hook's wish to go on.
            self.tree.decide(tx, task, "completed", answer)
            return
        append_entry(tx, task.conversation, "user", more)
        self.tree.advance(task)

    def woke(self, tx: Draft, task: TaskRecord) -> None:
        """After a round of calls, this is the boundary at which what is queued joins the run."""
        run, inbox, task.wake = Run.of(task), self.engine.inbox, None
        if not isinstance(calling := run.phase, Calling):
            return
        conversation = tx.edit_conversation(task.conversation)
        run.phase, run.repeats = Asking(), run.repeats + 1 if calling.failing == calling.count else 0
        if calling.handoff:
            append_entry(tx, task.conversation, "reset", calling.handoff[1])
        if calling.terminating == calling.count:
            self.tree.decide(tx, task, "completed", calling.calls)
        elif inbox.place_writes(tx, conversation, task):
            self.tree.decide(tx, task, "failed", "reset", "The conversation was reset.")
        else:
            if steer := inbox.place_steer(tx, conversation):
                run.inputs, run.repeats, task.metadata = [*run.inputs, steer.id], 0, steer.metadata
            run.save(task)

    def decided(self, tx: Draft, task: TaskRecord) -> None:
        _keep_partial(tx, task)
        inbox, inputs = self.engine.inbox, inputs_of(task)
        answer = task.result if task.outcome == "completed" else None
        reason = None if answer else task.result or task.outcome
        conversation = tx.edit_conversation(task.conversation)
        conversation.run = None
        if reason != "reset":
            conversation.unanswered = inputs if reason else ()
            conversation.stopped = reason and FrozenDict(run_id=task.id, reason=reason, detail=(task.error or "")[:500])
        for submission_id in inputs:
            inbox.settle(tx, tx.edit_submission(submission_id), answer, reason, task.error)
        self.engine.meter.count_run(tx, task)
        tx.events.append(RunEnded(conversation.id, task.id, reason))
        if not conversation.inbox:
            return
        # An abort withdrew the inputs, so any that are queued now came after it.
        asked_again = reason == "aborted" and any(lane != "write" for lane in conversation.inbox)
        if reason in (None, "reset") or asked_again or self.engine.config.continue_after_failure:
            inbox.go_on(tx, conversation)
        else:
            inbox.stall(tx, conversation)

    def marked(self, tx: Draft, task: TaskRecord) -> None:
        if task.outcome is None:
            self.engine.inbox.withdraw_inputs(tx, task.conversation)

    async def abort(self, attempt: Attempt) -> None:
        if isinstance(phase := Run.of(attempt.task).phase, Asking):
            await cancel_deferred(attempt, phase)

    def _ask_again(self, run: Run) -> Decision:
        def decide(tx: Draft, task: TaskRecord) -> None:
            run.save(task)
            self.tree.advance(task)

        return decide

    def _pause(self, run: Run, seconds: float) -> Decision:
        def decide(tx: Draft, task: TaskRecord) -> None:
            clear_streamed(tx, task)
            run.save(task)
            sleep(self.tree, tx, task, {"until": tx.now + seconds})

        return decide

    def _hook_failed(self, error: HookFailed) -> Decision:
        return self._give_up("hook_error", f"{str(error).rstrip('.')}. Remove the cause, then call retry().")

    def _give_up(self, reason: str, detail: str) -> Decision:
        return lambda tx, task: self.tree.decide(tx, task, "failed", reason, clean_text(detail))


def _reason_to_stop(attempt: Attempt, run: Run, asking: Asking, allowance: Allowance) -> tuple[str, str] | None:
    if problem := why_no_model(attempt):
        return "no_model", problem
    if allowance.exhausted and not asking.deferred:
        return "budget_exceeded", allowance.exhausted
    if run.turns >= (limit := attempt.code.agent.max_turns or MAX_TURNS):
        return "turn_limit", f"The run reached max_turns ({limit}). Call retry() to let it go on."
    if run.repeats >= MAX_FAILED_REPEATS:
        return "repeated_failure", f"The model made one failing call {run.repeats} times. Call retry() to let it go on."
    return None


async def _judge_answer(attempt: Attempt, response: Response) -> tuple[str | None, str | None]:
    """What is wrong with a final answer's type, or else what a hook wants the model to go on with."""
    schema = attempt.code.output_schema
    if schema is not None and (problems := problems_with(response.text, schema)):
        return clean_text(problems), None
    for label, hook in attempt.code.hooks["on_yield"].items():
        more = await ask_hook(attempt, f"on_yield {label}", hook, response, expect=(str,))
        if more and more.strip():
            return None, freeze(more, "The continuation")
    return None, None


def _keep_partial(tx: Draft, task: TaskRecord) -> None:
    """What was shown of a cut-off answer stays in the transcript, where the model never sees it."""
    if task.pieces:
        partial = streamed(tx, task)
        data = FrozenDict(thinking=partial["thinking"]) if "thinking" in partial else EMPTY
        clear_streamed(tx, task)
        append_entry(tx, task.conversation, "assistant", partial.get("text", ""), "aborted", data)
