"""Compaction as a task: a summary takes the place of older messages in the model's context. All entries stay."""

from __future__ import annotations

import json
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from typing import Final

from msgspec import structs

from ...storage.records import COMPACTION, TaskRecord
from ...storage.values import EMPTY, FrozenDict, clean_text, freeze
from ..conversations.context import CHARACTERS_PER_TOKEN, estimate_tokens, text_tokens
from ..conversations.inbox import is_stale
from ..conversations.records import append_entry
from ..conversations.states import Summarizing, new_compaction
from ..definitions.agents import models_in
from ..definitions.extension import Block, Compacting
from ..definitions.model import Deferred, Message, ModelError, Request
from ..engine import Attempt, Decision, Engine, TaskKind
from ..ledger.draft import Draft
from ..tasks.lifecycle import Claim
from ..tasks.waits import sleep
from .exchanges import Exchange
from .fallback import Choice, choose_model, falls_back
from .hooks import HookFailed, ask_hook, why_no_model
from .request import (
    Allowance,
    cancel_deferred,
    charged,
    defer,
    load_with_budgets,
    request_to,
    retry_wait,
    rewrite_request,
    rewrite_response,
    send,
)

COMPACTED: Final = "repertory.compacted"
"""The signal that a run sleeps on while it needs a summary."""

MAX_CUT_OFF: Final = 2
MAX_SHORTENINGS: Final = 10
"""Each takes a quarter off the text of a summary's request that overflowed."""

_WISH: Final = "Summarize this conversation."
_PROMPT: Final = (
    "You write the summary that replaces the start of a conversation, so that the assistant can go on without it. "
    "Keep the user's goals and constraints, what was decided and done, what tools found, exact names, paths and "
    "numbers, and what is still open. Do not continue the conversation. Reply with the summary alone."
)


def start_automatic_compaction(engine: Engine, tx: Draft, run: TaskRecord, reason: str, window: int) -> bool:
    """Returns False if one is under way already."""
    if tx.conversation(run.conversation).compaction is not None:
        return False
    task = new_compaction(tx, run.conversation, engine.code_of(tx, run.conversation), reason, window)
    task.metadata = run.metadata
    tx.edit_conversation(run.conversation).compaction = engine.tree.create(tx, task).id
    return True


class Compactions(TaskKind):
    name = COMPACTION
    only_asks_model = True

    def claims(self, task: TaskRecord) -> Sequence[Claim]:
        """Those that were asked for take turns, so that each sees what the one before has spent and summarized."""
        takes_turns = task.input["reason"] == "manual" and not task.abort
        return (Claim(f"compactions of {task.conversation}", 1, task.id),) if takes_turns else ()

    async def run(self, attempt: Attempt) -> Decision:
        allowance, given, state = await load_with_budgets(attempt), attempt.task.input, Summarizing.of(attempt.task)
        if problem := why_no_model(attempt):
            return self._fail(problem)
        choice, window = choose_model(attempt, state), _window_to_fit(attempt)
        context = await self.engine.model_contexts.get(attempt.conversation.id)
        messages, first_try = context.messages(), not state.through
        if first_try:
            must_fit = given["reason"] in ("blocking", "overflow")
            cut = self._cut(messages, window, must_fit=must_fit)
            # A reset's text that the model has yet to answer stays as it is, unless it is what does not fit.
            fresh = context.restarted and not must_fit and all(each.role == "user" for each in messages[:2])
            if cut <= (context.summarized or fresh):
                return self._needless
            state.through = context.ends[min(cut, len(context.ends)) - 1]
            await attempt.update(lambda tx, task: state.save(task))
        else:  # A later try stands for the same messages as the first, whatever has been added.
            cut = bisect_right(context.ends, state.through)
            cut = len(messages) if cut == len(context.ends) else cut  # With the results of a round that is still open.
        try:
            return await self._summarize(attempt, allowance, state, choice, messages[:cut]) if cut else self._needless
        except HookFailed as error:
            return self._fail(error)

    def _cut(self, messages: Sequence[Message], window: int | None, *, must_fit: bool) -> int:
        """How many messages the summary replaces. A call is never parted from its results."""
        allowance = self.engine.config.compaction.keep_tokens
        allowance = allowance if window is None else min(allowance, window // 4)
        cut, kept = len(messages), 0
        for index in reversed(range(len(messages))):
            kept += estimate_tokens(messages[index])
            if messages[index].role == "tool":
                continue
            if kept > allowance and cut < len(messages):
                break
            if must_fit and window is not None and kept > window * 0.6 and (index or kept > window):
                break  # Even the newest round is too large to stay.
            cut = index
        return cut

    async def _summarize(
        self, attempt: Attempt, allowance: Allowance, state: Summarizing, choice: Choice, older: Sequence[Message]
    ) -> Decision:
        given, handle = attempt.task.input, state.handle_for(choice.model)
        if handle is None:
            compacting = Compacting(older, given["reason"], given["instructions"])
            for label, hook in attempt.code.hooks["before_compaction"].items():
                answer = await ask_hook(attempt, f"before_compaction {label}", hook, compacting, expect=(Block, str))
                if isinstance(answer, Block):
                    return self._needless
                if answer and answer.strip():
                    return self._place(answer, state.through)
            if allowance.exhausted:
                return self._fail(allowance.exhausted)
        # What the summary's own model can read may be more, or less, than what the conversation must fit.
        own_model = attempt.code.agent.summary_model is not None
        window = choice.window if own_model and choice.window else _least(given["window"], choice.window)
        # Hooks get the messages one by one, as in any other request, and before any is cut.
        request = await rewrite_request(attempt, _request_for(attempt, state, choice, older))
        exchange = Exchange(attempt, replace(_as_one_message(request, window, state.shortened), deferred=handle))
        try:
            reply = await send(attempt, allowance, state, choice, exchange, lambda channel, text: None)
        except ModelError as error:
            return charged(exchange, error.usage, self._request_failed(state, choice, error))
        if isinstance(reply, Deferred):
            defer(state, choice, reply, exchange.model)
            return self._pause(state, reply.poll_after)
        try:
            reply = await rewrite_response(attempt, reply)
        except HookFailed as error:
            return charged(exchange, reply.usage, self._fail(error))
        if reply.text.strip() and not reply.truncated:
            return charged(exchange, reply.usage, self._place(reply.text, state.through))
        state.cut_off, state.deferred = state.cut_off + reply.truncated, ()
        useless = ModelError(
            f"The model's summary was {'cut off' if reply.truncated else 'empty'}.",
            retryable=state.cut_off <= MAX_CUT_OFF,
        )
        return charged(exchange, reply.usage, self._request_failed(state, choice, useless))

    def _place(self, summary: str, through: str) -> Decision:
        text, data = freeze(summary, "The summary"), FrozenDict(through=through)

        def decide(tx: Draft, task: TaskRecord) -> None:
            conversation = tx.conversation(task.conversation)
            queues = not _awaits_summary(tx, conversation.run) if conversation.run else bool(conversation.inbox)
            if queues:
                content = {"kind": "compaction", "text": text, "data": data}
                self.engine.inbox.admit(tx, task.conversation, content, "write")
            elif not is_stale(conversation, data):
                append_entry(tx, task.conversation, "compaction", text, None, data)
            self.tree.decide(tx, task, "completed", text)

        return decide

    def _request_failed(self, state: Summarizing, choice: Choice, error: ModelError) -> Decision:
        if error.overflow and state.shortened < MAX_SHORTENINGS:
            return self._pause(structs.replace(state, shortened=state.shortened + 1, deferred=()), 0)
        seconds = 0 if falls_back(choice, state, error) else retry_wait(self.engine.config, state, error)
        return self._fail(error) if seconds is None else self._pause(state, seconds)

    def _pause(self, state: Summarizing, seconds: float) -> Decision:
        def decide(tx: Draft, task: TaskRecord) -> None:
            state.save(task)
            sleep(self.tree, tx, task, {"until": tx.now + seconds})

        return decide

    def _needless(self, tx: Draft, task: TaskRecord) -> None:
        self.tree.decide(tx, task, "completed")

    def _fail(self, cause: object) -> Decision:
        error = clean_text(f"No summary was written: {str(cause)[:10_000]}")
        return lambda tx, task: self.tree.decide(tx, task, "failed", None, error)

    def decided(self, tx: Draft, task: TaskRecord) -> None:
        conversation = tx.edit_conversation(task.conversation)
        if conversation.compaction == task.id:
            conversation.compaction = None
            if conversation.run is not None and _awaits_summary(tx, conversation.run):
                self.tree.wake(tx, tx.edit_task(conversation.run), {"reason": "signal"})

    async def abort(self, attempt: Attempt) -> None:
        await cancel_deferred(attempt, Summarizing.of(attempt.task))


def _least(*windows: int | None) -> int | None:
    return min(filter(None, windows), default=None)


def _window_to_fit(attempt: Attempt) -> int | None:
    """That of the agent's first model, or less if the run which asked for the compaction has less."""
    name, _, model = next(iter(models_in(attempt.code.agent.model)), "").partition("/")
    provider = attempt.engine.config.providers.get(name)
    return _least(attempt.task.input["window"], provider.describe(model).context_window if provider else None)


def _request_for(attempt: Attempt, state: Summarizing, choice: Choice, older: Sequence[Message]) -> Request:
    window = _least(_window_to_fit(attempt), choice.window)
    max_tokens = window and max(64, min(window // 5, 8192))
    wishes = [_WISH, attempt.task.input["instructions"]]
    if state.cut_off:
        wishes.append(f"Use at most {max(20, (max_tokens or 2048) >> (state.cut_off + 1))} words.")
    messages = (*older, Message("user", "\n".join(filter(None, wishes))))
    return request_to(attempt, choice, messages, _PROMPT, max_tokens=max_tokens)


def _awaits_summary(tx: Draft, run_id: str) -> bool:
    return (tx.task(run_id).sleep or EMPTY).get("signal") == COMPACTED


def _as_one_message(request: Request, window: int | None, shortened: int) -> Request:
    """The request with its history as quoted text, so that the model describes it and does not go on with it."""
    # A hook may have added messages after the wish, or dropped it.
    asked = next((each for each in reversed(request.messages) if _WISH in each.text), Message("user", _WISH))
    texts = [_as_text(each) for each in request.messages if each is not asked]
    room = sum(map(len, texts))
    if window is not None:
        rest = len(request.system) + len(asked.text) + 2 * len(texts) + 100
        characters_per_token = min(CHARACTERS_PER_TOKEN, room / max(1, sum(map(text_tokens, texts))))
        left = int((window - (request.max_tokens or 0)) * characters_per_token) - rest
        room = min(room, max(int(window * characters_per_token) // CHARACTERS_PER_TOKEN, left))
    quoted = Message(
        "user", f"<conversation>\n{_render(texts, int(room * 0.75**shortened))}\n</conversation>\n\n{asked.text}"
    )
    return replace(request, messages=(quoted,), estimated_tokens=estimate_tokens(quoted))


def _render(texts: Sequence[str], room: int) -> str:
    """The texts in at most about `room` characters. The longest lose their middles first."""
    left, cap = room, room
    for count, length in enumerate(sorted(map(len, texts))):
        cap = left // (len(texts) - count)
        if length > cap:
            break
        left -= length
    return _clip("\n\n".join(_clip(text, max(cap, 200)) for text in texts), room + 2 * len(texts))


def _as_text(message: Message) -> str:
    speaker = f"result of {message.name}" if message.role == "tool" else message.role
    calls = [f"[calls {each.name} with {json.dumps(each.arguments, ensure_ascii=False)}]" for each in message.calls]
    files = [f"[file {each.name or each.media_type}]" for each in message.files]
    return " ".join(filter(None, [f"{speaker}:", message.text, *calls, "[image]" * len(message.images), *files]))


def _clip(text: str, limit: int) -> str:
    half = max(1, limit // 2 - 10)
    return text if len(text) <= limit else f"{text[:half]} [... cut ...] {text[-half:]}"
