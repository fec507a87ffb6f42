"""Conversations whose runs would await each other for ever."""

import contextlib
from collections.abc import Iterator

from ...storage import keys
from ..errors import SelfWait
from ..ledger.draft import Draft
from .waits import holders


class InlineWaits:
    """The submissions that running code awaits with no timeout. It is in memory, as those waits are."""

    def __init__(self) -> None:
        self._by_conversation: dict[str, dict[object, tuple[str, str]]] = {}

    @contextlib.contextmanager
    def recorded(self, task_id: str, submission_id: str) -> Iterator[None]:
        conversation_id, token = keys.conversation_of(task_id), object()
        waits = self._by_conversation.setdefault(conversation_id, {})
        waits[token] = (task_id, submission_id)
        try:
            yield
        finally:
            del waits[token]
            if not waits:
                del self._by_conversation[conversation_id]

    def refuse_circle(self, tx: Draft, task_id: str, conversation_id: str) -> None:
        """Raises if the conversation's run awaits, through others, a run that cannot end before this task does."""
        target = tx.conversation(conversation_id)
        if target.parent == keys.conversation_of(task_id):
            return  # A subagent is asked before it awaits anything, and looking would cost a deep tree its square.
        reached, seen = [conversation_id], {conversation_id}
        for each in reached:
            for awaited in self._awaited_by_run(tx, each):
                if _holds_run(tx, task_id, awaited):
                    raise SelfWait(
                        f"Task {task_id} would wait for the conversation {target.name or target.id}, which is itself "
                        "waiting for this one. The input stays queued. Let one of them submit() without waiting."
                    )
                if awaited not in seen:
                    seen.add(awaited)
                    reached.append(awaited)

    def _awaited_by_run(self, tx: Draft, conversation_id: str) -> Iterator[str]:
        for task_id, submission_id in self._by_conversation.get(conversation_id, {}).values():
            task, submission = tx.get_many([keys.task(task_id), keys.submission(submission_id)])
            # A record outlasts its wait a little, and either side may have been deleted.
            live = task and task.status == "running" and submission and not submission.settled
            if live and _holds_run(tx, task_id, conversation_id):
                yield keys.conversation_of(submission_id)


def _holds_run(tx: Draft, task_id: str, conversation_id: str) -> bool:
    conversation = tx.conversation(conversation_id)
    return conversation.run in holders(tx, task_id, conversation.depth)
