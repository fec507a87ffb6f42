"""Deleting a conversation: its work is aborted, one commit takes it from users, and the sweeper does the rest."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Final

from ...storage import StorageRejected, keys
from ...storage.records import ConversationRecord
from ..conversations.inbox import queued
from ..conversations.sweeping import ask_for_reclaim, entomb, family_records, live_task_ids
from ..engine import Attempt, Engine
from ..errors import NotFound, SelfWait
from ..ledger.draft import Draft
from .handles import Origin, TaskHandle, calling_attempt, commit_from, engine_of

PATIENT_ROUNDS: Final = 5
"""How often new work is aborted and waited for. After that it is cut off, or a busy client could stall a deletion."""


async def delete(origin: Origin, conversation_id: str, *, erase: bool) -> None:
    engine, caller = engine_of(origin), calling_attempt(engine_of(origin))
    entombed: list[str] = []

    def attempt(tx: Draft, patient: bool) -> Sequence[str]:
        """Returns the tasks to wait for. With none, it is deleted."""
        doomed = family_records(tx, conversation_id, with_forks=erase)
        if caller is not None and any(each.id == caller.task.conversation for each in doomed):
            raise SelfWait(
                f"Task {caller.task.id} would be deleted with {conversation_id}, and so cannot wait for that. "
                "Nothing was changed. Delete the conversation from outside it."
            )
        aborted = _abort_all(engine, tx, doomed)
        if aborted and patient:
            return aborted
        while aborted:
            _cut_off(engine, tx, aborted)
            aborted = _abort_all(engine, tx, doomed)  # Settling a submission may have created its delivery.
        entomb(tx, doomed, forget=erase and engine.config.usage_by is None)
        entombed[:] = [each.id for each in doomed]
        if erase:
            ask_for_reclaim(tx)
        return ()

    for rounds in range(PATIENT_ROUNDS + 1):
        change = partial(attempt, patient=rounds < PATIENT_ROUNDS)
        if not (aborted := await commit_from(origin, change, conversation=conversation_id)):
            break
        for task_id in aborted:
            with contextlib.suppress(NotFound):  # Another deletion was quicker.
                await TaskHandle(origin, task_id).wait()
    try:
        await engine.sweeper.finish(entombed)
    except StorageRejected:
        if erase or not isinstance(origin, Attempt):  # No task is to fault on a sweep that will be tried again.
            raise


def _abort_all(engine: Engine, tx: Draft, conversations: Sequence[ConversationRecord]) -> list[str]:
    """Returns the unfinished tasks, youngest first, and so each before its owner."""
    for each in conversations:
        for submission in queued(tx, each.id):
            engine.inbox.withdraw(tx, submission.id)
    tasks = [task_id for each in conversations for task_id in live_task_ids(tx, each.id)]
    tasks.sort(key=keys.number_of, reverse=True)
    engine.tree.abort(tx, [each for each in tasks if tx.task(each).owner is None])
    return tasks


def _cut_off(engine: Engine, tx: Draft, tasks: Sequence[str]) -> None:
    """Ends aborted tasks with no handler. One that still owns work is left for the next call."""
    for task_id in tasks:
        task = tx.edit_task(task_id)
        if task.status in ("pending", "running"):
            engine.tree.decide(tx, task, "aborted")
        elif task.status == "completing" and not task.live:
            engine.tree.finish(tx, task)
        elif task.abort is None:
            engine.tree.abort(tx, [task_id])  # An abort handler's own work, which an abort from above spares.
