"""Compaction as a task: a summary takes the place of older messages in the model's context. All entries stay.

Its input is the `reason`, the `window` that the context must fit, and any `instructions`. Its state is the last
entry that the summary will stand for (`through`), the `failures` of the summary's request, how often that was `halved`
after an overflow, and the model and handle of a `deferred` one.
"""

import json
from bisect import bisect_right
from collections.abc import Sequence
from typing import Final

from ...storage import Json
from ...storage.records import TaskRecord
from ...storage.values import EMPTY, FrozenDict, clean_text, freeze
from ..ledger.draft import Draft
from ..supervision.kinds import Decision, TaskKind
from ..supervision.tree import Tree
from ..supervision.turn import Turn
from ..supervision.waits import sleep
from .context import estimate_tokens
from .conversations import add_usage, append_entry, usage_data
from .extension import Block, Compacting
from .inbox import is_stale
from .kernel import Kernel, Scope
from .model import Deferred, Message, ModelError, Request, Usage
from .request import cancel_deferred, charged, send

COMPACTION: Final = "repertory.compaction"
COMPACTED: Final = "repertory.compacted"
"""The signal that a run sleeps on while it needs a summary."""

MAX_HALVINGS: Final = 4

_PROMPT: Final = (
    "You write the summary that replaces the start of a conversation, so that the assistant can go on without it. "
    "Keep the user's goals and constraints, what was decided and done, what tools found, exact names, paths and "
    "numbers, and what is still open. Do not continue the conversation. Reply with the summary alone."
)


def start_compaction(
    tree: Tree, tx: Draft, conversation_id: str, reason: str, window: int | None, instructions: str | None = None
) -> str:
    task = TaskRecord(tx.new_id("t", conversation_id), COMPACTION, "pending", background=reason == "background")
    task.input = {"reason": reason, "window": window, "instructions": instructions}
    return tree.create(tx, task).id


def start_automatic_compaction(tree: Tree, tx: Draft, conversation_id: str, reason: str, window: int) -> bool:
    """Returns False if one is under way already."""
    if tx.conversation(conversation_id).compaction is not None:
        return False
    tx.edit_conversation(conversation_id).compaction = start_compaction(tree, tx, conversation_id, reason, window)
    return True


class Compactions(TaskKind):
    name = COMPACTION
    only_asks_model = True

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._tree = kernel.tree

    async def run(self, turn: Turn) -> Decision:
        scope = await self._kernel.enter(turn)
        given, state = turn.task.input, turn.task.state or EMPTY
        provider, provider_name, model = scope.provider()
        if provider is None:
            return self._fail(scope.why_no_model())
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
        older, (asked_of, handle) = messages[:cut], state.get("deferred", (None, None))
        handle = handle if asked_of == scope.setup.agent.model else None
        if "through" not in state:
            await turn.commit(lambda tx: _remember(tx.edit_task(turn.task.id), through=through), kernel=True)
        if handle is None:
            answer = await self._ask_hooks(scope, Compacting(older, given["reason"], given["instructions"]))
            if isinstance(answer, Block):
                return lambda tx, task: self._tree.decide(tx, task, "completed")
            if answer is not None:
                return self._place(answer, through, Usage())
        # Two characters a token is cautious, and leaves half the window for the summary in all but the densest text.
        room = 2 * window if window else sum(map(estimate_tokens, older)) * 8
        if halved := state.get("halved", 0):
            room = min(room, sum(len(_as_text(each)) for each in older)) >> halved
        text = f"<conversation>\n{_render(older, room)}\n</conversation>\n\nSummarize this conversation."
        asked = Message("user", f"{text}\n{given['instructions']}" if given["instructions"] else text)
        request = Request(
            model,
            (asked,),
            _PROMPT,
            provider=provider_name,
            conversation_id=scope.conversation.id,
            max_tokens=window and max(64, min(window // 5, 8192)),
            deferred=handle,
            estimated_tokens=estimate_tokens(asked),
        )
        try:
            reply = await send(scope, provider, request, lambda channel, text: None)
        except ModelError as error:
            return self._request_failed(error, state)
        if isinstance(reply, Deferred):
            return self._pause(reply.poll_after, deferred=(scope.setup.agent.model, freeze(reply.handle)))
        if not reply.text.strip():
            empty = ModelError("The model wrote an empty summary.", retryable=True)
            return charged(reply.usage, self._request_failed(empty, state))
        return self._place(reply.text, through, reply.usage)

    async def abort(self, turn: Turn) -> None:
        if deferred := (turn.task.state or EMPTY).get("deferred"):
            await cancel_deferred(await self._kernel.enter(turn), *deferred)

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
            ctx = self._kernel.surface.context(scope)
            answer = await scope.ask_hook(f"before_compaction {label}", hook, ctx, compacting, expect=(Block, str))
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

    def _request_failed(self, error: ModelError, state: Json) -> Decision:
        retry, failures, halved = self._kernel.settings.retry, state.get("failures", 0) + 1, state.get("halved", 0) + 1
        if error.overflow and halved <= MAX_HALVINGS:
            return self._pause(0, halved=halved, deferred=None)
        if error.retryable and not error.overflow and failures <= retry.retries:
            return self._pause(retry._wait(failures, error.retry_after), failures=failures)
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


def _render(messages: Sequence[Message], room: int) -> str:
    """The messages as text of at most about `room` characters. The longest lose their middles first."""
    texts = [_as_text(each) for each in messages]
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
