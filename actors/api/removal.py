"""Deleting a conversation: its work is aborted, one commit takes it from users, and the sweeper does the rest."""

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Final

from ...storage import keys
from ...storage.records import ConversationRecord
from ..agent.events import ConversationDeleted
from ..agent.inbox import queued
from ..agent.kernel import Kernel
from ..agent.sweeping import ask_for_reclaim, ask_for_sweep
from ..errors import NotFound, SelfWait
from ..ledger.draft import Draft
from .access import Access
from .handles import TaskHandle

PATIENT_ROUNDS: Final = 5
"""How often new work is aborted and waited for. After that it is cut off, or a busy client could stall a deletion."""


async def delete(access: Access, conversation_id: str, *, erase: bool) -> None:
    kernel, caller = access.kernel(), access.waiting_turn()

    def attempt(tx: Draft, patient: bool) -> Sequence[str]:
        """Returns the tasks to wait for. With none, it is deleted."""
        doomed = family_records(tx, conversation_id, with_forks=erase)
        if caller is not None and any(each.id == caller.task.conversation for each in doomed):
            raise SelfWait(
                f"Task {caller.task.id} would be deleted with {conversation_id}, and so cannot wait for that. "
                "Nothing was changed. Delete the conversation from outside it."
            )
        aborted = _abort_all(kernel, tx, doomed)
        if aborted and patient:
            return aborted
        while aborted:
            _cut_off(kernel, tx, aborted)
            aborted = _abort_all(kernel, tx, doomed)  # Settling a submission may have created its delivery.
        entomb(tx, doomed)
        if erase:
            ask_for_reclaim(tx)
        return ()

    for rounds in range(PATIENT_ROUNDS + 1):
        change = partial(attempt, patient=rounds < PATIENT_ROUNDS)
        if not (aborted := await access.commit(change, conversation_id=conversation_id)):
            break
        for task_id in aborted:
            with contextlib.suppress(NotFound):  # Another deletion was quicker.
                await TaskHandle(access, task_id).wait()
    await kernel.sweeper.finish()


def family_records(tx: Draft, conversation_id: str, *, with_forks: bool = False) -> list[ConversationRecord]:
    """A conversation and its subagents, with or without the forks of all these. Deleted ones are left out."""

    def below(tx: Draft, each: str) -> Sequence[str]:
        if tx.get(keys.conversation(each)) is None:
            return ()
        live_task_ids(tx, each)  # Every caller asks next; loading it here spares a rerun each.
        prefixes = [keys.children(each), keys.forks(each)] if with_forks else [keys.children(each)]
        return [keys.last_part(key) for prefix in prefixes for key in tx.scan(prefix)]

    found = tx.get_many([keys.conversation(each) for each in tx.walk([conversation_id], below)])
    return [each for each in found if each is not None and not each.deleted]


def live_task_ids(tx: Draft, conversation_id: str) -> list[str]:
    """All of a conversation's unfinished tasks, in the background too."""
    rows = list(tx.scan(keys.live(conversation_id)))
    if rows:
        rows += tx.scan(keys.members("live", "t", conversation_id))
    return [each for each in map(keys.last_part, rows) if keys.is_id(each, "t")]


def entomb(tx: Draft, conversations: Sequence[ConversationRecord]) -> None:
    """Takes idle conversations from users. A tombstone remembers only what it was forked from."""
    for record in conversations:
        tombstone = ConversationRecord(record.id, record.created, fork=record.fork, deleted=True)
        for key in record.indexes():
            if key not in tombstone.indexes():
                tx.delete(key)
        if record.name is not None:
            tx.delete(keys.name(record.name))
        tx.put(keys.conversation(record.id), tombstone)
        tx.events.append(ConversationDeleted(record.id))
        ask_for_sweep(tx, record.id)


def _abort_all(kernel: Kernel, tx: Draft, conversations: Sequence[ConversationRecord]) -> list[str]:
    """Returns the unfinished tasks, youngest first, and so each before its owner."""
    for each in conversations:
        for submission in queued(tx, each.id):
            kernel.inbox.withdraw(tx, submission.id)
    tasks = [task_id for each in conversations for task_id in live_task_ids(tx, each.id)]
    tasks.sort(key=lambda task_id: task_id.rpartition("_")[2], reverse=True)
    tx.get_many([keys.task(each) for each in tasks])
    kernel.tree.abort(tx, [each for each in tasks if tx.task(each).owner is None])
    return tasks


def _cut_off(kernel: Kernel, tx: Draft, tasks: Sequence[str]) -> None:
    """Ends aborted tasks with no handler. One that still owns work is left for the next call."""
    for task_id in tasks:
        task = tx.edit_task(task_id)
        if task.status in ("pending", "running"):
            kernel.tree.decide(tx, task, "aborted")
        elif task.status == "completing" and not task.live:
            kernel.tree.finish(tx, task)
        elif task.abort is None:
            kernel.tree.abort(tx, [task_id])  # An abort handler's own work, which an abort from above spares.
