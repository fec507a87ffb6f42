"""Compaction as a task: a summary takes the place of older messages in the model's context. All entries stay.

Its input is the `reason`, the `window` that the context must fit, any `instructions`, and its `extensions`. Its
state is the last entry that the summary will stand for (`through`), the `failures` of the summary's request, how often
that was `shortened` after an overflow, and the model and handle of a `deferred` one.
"""

import json
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from typing import Final

from ...storage import Json
from ...storage.records import TaskRecord
from ...storage.values import EMPTY, FrozenDict, clean_text, freeze
from ..ledger.draft import Draft
from ..supervision.kinds import Decision, TaskKind
from ..supervision.turn import Turn
from ..supervision.waits import sleep
from .context import CHARACTERS_PER_TOKEN, estimate_tokens
from .conversations import add_usage, append_entry, stored_agent, usage_data
from .extension import Block, Compacting
from .inbox import is_stale
from .kernel import HookFailed, Kernel, Scope
from .model import Deferred, Message, ModelError, Request, Usage
from .request import Allowance, ask, cancel_deferred, charged, deferral, enter, rewrite_request, rewrite_response, send

COMPACTION: Final = "repertory.compaction"
COMPACTED: Final = "repertory.compacted"
"""The signal that a run sleeps on while it needs a summary."""

MAX_SHORTENINGS: Final = 10
"""Each takes a quarter off the text of a summary's request that overflowed."""

_PROMPT: Final = (
    "You write the summary that replaces the start of a conversation, so that the assistant can go on without it. "
    "Keep the user's goals and constraints, what was decided and done, what tools found, exact names, paths and "
    "numbers, and what is still open. Do not continue the conversation. Reply with the summary alone."
)


def start_compaction(
    kernel: Kernel, tx: Draft, conversation_id: str, reason: str, window: int | None, instructions: str | None = None
) -> str:
    task = TaskRecord(tx.new_id("t", conversation_id), COMPACTION, "pending", background=reason == "background")
    task.input = {"reason": reason, "window": window, "instructions": instructions}
    task.input["extensions"] = kernel.registry.setup(stored_agent(tx, conversation_id)).extensions
    return kernel.tree.create(tx, task).id


def start_automatic_compaction(kernel: Kernel, tx: Draft, conversation_id: str, reason: str, window: int) -> bool:
    """Returns False if one is under way already."""
    if tx.conversation(conversation_id).compaction is not None:
        return False
    tx.edit_conversation(conversation_id).compaction = start_compaction(kernel, tx, conversation_id, reason, window)
    return True


class Compactions(TaskKind):
    name = COMPACTION
    only_asks_model = True

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._tree = kernel.tree

    async def run(self, turn: Turn) -> Decision:
        scope, allowance = await enter(self._kernel, turn)
        given, state = turn.task.input, turn.task.state or EMPTY
        if problem := scope.why_no_model():
            return self._fail(problem)
        provider, _, model = scope.provider()
        window = min(filter(None, (given["window"], provider.describe(model).context_window)), default=None)
        context = await self._kernel.contexts.get(scope.conversation.id)
        messages = context.messages()
        if "through" in state:  # A later try stands for the same messages as the first, whatever has been added.
            through = state["through"]
            cut = bisect_right(context.ends, through)
            cut = len(messages) if cut == len(context.ends) else cut  # With the results of a round that is still open.
            needless = not cut
        else:
            must_fit = given["reason"] in ("blocking", "overflow")
            cut = self._cut(messages, window, must_fit=must_fit)
            # A reset's text that the model has yet to answer stays as it is, unless it is what does not fit.
            fresh = context.restarted and not must_fit and all(each.role == "user" for each in messages[:2])
            needless = cut <= (context.summarized or fresh)
            through = "" if needless else context.ends[min(cut, len(context.ends)) - 1]
        if needless:
            return lambda tx, task: self._tree.decide(tx, task, "completed")
        if "through" not in state:
            await turn.commit(lambda tx: _remember(tx.edit_task(turn.task.id), through=through), kernel=True)
        try:
            return await self._summarize(scope, allowance, messages[:cut], through, window)
        except HookFailed as error:
            return self._fail(f"No summary was written: {error}")

    async def _summarize(
        self, scope: Scope, allowance: Allowance, older: Sequence[Message], through: str, window: int | None
    ) -> Decision:
        given, state = scope.turn.task.input, scope.turn.task.state or EMPTY
        asked_of, handle = state.get("deferred", (None, None))
        handle = handle if asked_of == scope.setup.agent.model else None
        if handle is None:
            answer = await self._ask_hooks(scope, Compacting(older, given["reason"], given["instructions"]))
            if isinstance(answer, Block):
                return lambda tx, task: self._tree.decide(tx, task, "completed")
            if answer is not None:
                return self._place(answer, through, Usage())
            if allowance.exhausted:
                return self._fail(f"No summary was written. {allowance.exhausted}")
        _, provider, model = scope.provider()
        max_tokens = window and max(64, min(window // 5, 8192))
        wishes = ["Summarize this conversation.", given["instructions"]]
        if cut_off := state.get("cut_off", 0):
            wishes.append(f"Use at most {max(20, (max_tokens or 2048) >> (cut_off + 1))} words.")
        asked = Message("user", "\n".join(filter(None, wishes)))
        # Hooks get the messages one by one, as in any other request, and before any is cut.
        request = Request(
            model,
            (*older, asked),
            _PROMPT,
            max_tokens=max_tokens,
            provider=provider,
            conversation_id=scope.conversation.id,
        )
        request = _as_one_message(await rewrite_request(scope, request), window, state.get("shortened", 0))
        try:
            reply, asked_of = await send(
                scope, allowance, replace(request, deferred=handle), lambda channel, text: None
            )
        except ModelError as error:
            return self._request_failed(error, state)
        if isinstance(reply, Deferred):
            return self._pause(reply.poll_after, **deferral(scope, reply, asked_of))
        try:
            reply = await rewrite_response(scope, reply)
        except HookFailed as error:
            return charged(reply.usage, self._fail(f"No summary was written: {error}"))
        if reply.text.strip() and not reply.truncated:
            return self._place(reply.text, through, reply.usage)
        useless = ModelError(f"The model's summary was {'cut off' if reply.truncated else 'empty'}.", retryable=True)
        return charged(
            reply.usage, self._request_failed(useless, state, cut_off=cut_off + reply.truncated, deferred=None)
        )

    async def abort(self, turn: Turn) -> None:
        if "deferred" in (turn.task.state or EMPTY):
            await cancel_deferred(await self._kernel.enter(turn))

    def decided(self, tx: Draft, task: TaskRecord) -> None:
        conversation = tx.edit_conversation(task.conversation)
        if conversation.compaction == task.id:
            conversation.compaction = None
            if conversation.run is not None and _awaits_summary(tx, conversation.run):
                self._tree.wake(tx, tx.edit_task(conversation.run), {"reason": "signal"})

    def _cut(self, messages: Sequence[Message], window: int | None, *, must_fit: bool) -> int:
        """How many messages the summary replaces. A call is never parted from its results."""
        allowance = self._kernel.settings.compaction.keep_tokens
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

    async def _ask_hooks(self, scope: Scope, compacting: Compacting) -> Block | str | None:
        for label, hook in scope.setup.hooks["before_compaction"].items():
            answer = await ask(scope, "before_compaction", label, hook, compacting, expect=(Block, str))
            if isinstance(answer, Block) or (isinstance(answer, str) and answer.strip()):
                return answer
        return None

    def _place(self, summary: str, through: str, usage: Usage) -> Decision:
        text, data = freeze(summary, "The summary"), FrozenDict(through=through)

        def decide(tx: Draft, task: TaskRecord) -> None:
            add_usage(tx, task.conversation, usage_data(usage))
            conversation = tx.conversation(task.conversation)
            queues = not _awaits_summary(tx, conversation.run) if conversation.run else bool(conversation.inbox)
            if queues:
                content = {"kind": "compaction", "text": text, "data": data}
                self._kernel.inbox.admit(tx, task.conversation, content, "write")
            elif not is_stale(conversation, data):
                append_entry(tx, task.conversation, "compaction", text, None, data)
            self._tree.decide(tx, task, "completed", text)

        return decide

    def _request_failed(self, error: ModelError, state: Json, **changes: Json) -> Decision:
        retry, failures = self._kernel.settings.retry, state.get("failures", 0) + 1
        if error.overflow and state.get("shortened", 0) < MAX_SHORTENINGS:
            return self._pause(0, shortened=state.get("shortened", 0) + 1, deferred=None)
        if error.retryable and not error.overflow and failures <= retry.retries:
            return self._pause(retry._wait(failures, error.retry_after), failures=failures, **changes)
        return self._fail(f"No summary was written: {str(error)[:10_000]}")

    def _pause(self, seconds: float, **changes: Json) -> Decision:
        def decide(tx: Draft, task: TaskRecord) -> None:
            _remember(task, **changes)
            sleep(self._tree, tx, task, {"until": tx.now + seconds})

        return decide

    def _fail(self, error: str) -> Decision:
        return lambda tx, task: self._tree.decide(tx, task, "failed", None, clean_text(error))


def _remember(task: TaskRecord, **changes: Json) -> None:
    task.state = {name: value for name, value in {**(task.state or {}), **changes}.items() if value is not None}


def _awaits_summary(tx: Draft, run_id: str) -> bool:
    return (tx.task(run_id).sleep or EMPTY).get("signal") == COMPACTED


def _as_one_message(request: Request, window: int | None, shortened: int) -> Request:
    """The request with its history as quoted text, so that the model describes it and does not go on with it."""
    *older, asked = request.messages
    texts = [_as_text(each) for each in older]
    room = sum(map(len, texts))
    if window is not None:
        rest = len(request.system) + len(asked.text) + 2 * len(texts) + 100
        room = min(room, max(window, (window - (request.max_tokens or 0)) * CHARACTERS_PER_TOKEN - rest))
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
    return " ".join(filter(None, [f"{speaker}:", message.text, *calls, "[image]" * len(message.images)]))


def _clip(text: str, limit: int) -> str:
    half = max(1, limit // 2 - 10)
    return text if len(text) <= limit else f"{text[:half]} [... cut ...] {text[-half:]}"
