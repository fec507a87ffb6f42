"""Durable sleep, and what ends it: a signal, a deadline, or a submission."""

import math
from collections.abc import Mapping
from typing import Final, Literal, TypeAlias

from ...storage import Json, LimitExceeded, keys
from ...storage.records import SubmissionRecord, TaskRecord
from ..errors import DefinitionError, SelfWait
from ..ledger.draft import Draft
from . import mail
from .circles import is_endless
from .tree import Tree

MAX_EARLY_SIGNALS: Final = 1000

SignalResult: TypeAlias = Literal["delivered", "stored", "duplicate", "late"]


def sleep(tree: Tree, tx: Draft, task: TaskRecord, wanted: Mapping[str, Json], *, again: bool = False) -> None:
    """Parks the task, unless what it waits for has happened already. `again`: it has not moved on since it woke."""
    last_wake = task.wake if again else None
    submission = tx.submission(wanted["submission"]) if "submission" in wanted else None
    over = submission is not None and (submission.settled or is_stalled(tx, submission))
    if submission is not None and not over:
        refuse_self_wait(tx, task.id, keys.conversation_of(submission.id))
        if is_endless(wanted, submission.id):
            tree.waits.refuse_circle(tx, task.id, submission.id)
    tree.sleep(task, wanted)
    if (early := take_signal(tx, task, wanted["signal"]) if "signal" in wanted else None) is not None:
        tree.wake(tx, task, {"reason": "signal", "signal": wanted["signal"], "value": early[0]})
    elif submission is not None and over:
        _wake_at_once(tree, tx, task, {"reason": "submission", "value": submission.id}, last_wake)
    elif _overdue(tx, task):
        _wake_at_once(tree, tx, task, _deadline_wake(task), last_wake)
    elif submission is not None and task.id not in submission.sleepers:
        tx.edit_submission(submission.id).sleepers = (*submission.sleepers, task.id)


def _wake_at_once(tree: Tree, tx: Draft, task: TaskRecord, wake: Mapping[str, Json], last_wake: object) -> None:
    if wake == last_wake:
        raise DefinitionError(
            f"It made no progress: it slept again on the very {wake['reason']} that had woken it, and so would spin. "
            "Look at ctx.wake before returning Sleep."
        )
    tree.wake(tx, task, wake)


def _deadline_wake(task: TaskRecord) -> Mapping[str, Json]:
    return {"reason": "deadline", "until": (task.sleep or {})["until"]}


def signal(tree: Tree, tx: Draft, task_id: str, name: str, value: Json, request_id: str | None) -> SignalResult:
    receipt = None if request_id is None else keys.memo(task_id, "signal", request_id)
    found = tx.task(task_id)
    if receipt is not None and tx.get(receipt) is not None:
        return "duplicate"
    if found.outcome is not None or found.abort is not None:
        return "late"
    wanted, resumes = name in found.awaited_signals, "resume" in (found.sleep or ())
    if wanted and not resumes and _overdue(tx, found):
        return "late"
    if not wanted and found.early_signals >= MAX_EARLY_SIGNALS:
        raise LimitExceeded(
            f"Task {task_id} already holds {MAX_EARLY_SIGNALS:,} signals that it has not slept on. "
            "Check the signal's name, or send it again later."
        )
    if receipt is not None:
        tx.put(receipt, {"value": None})
    task = tx.edit_task(task_id)
    if resumes or not wanted:  # A parked function takes it when it goes on, in the commit that journals it.
        mail.post(tx, task_id, name, [tx.now, value])
        task.early_signals += 1
        tx.topics.append(mail_topic(task_id))
    if wanted:
        tree.wake(tx, task, {"reason": "signal", "signal": name, "value": value})
    return "delivered" if wanted else "stored"


def mail_topic(task_id: str) -> str:
    return "mail/" + task_id


def take_signal(tx: Draft, task: TaskRecord, name: str, before: float | None = None) -> tuple[Json] | None:
    """The value of the oldest early signal of this name, if it came in time."""
    if not task.early_signals or (found := mail.oldest(tx, task.id, name)) is None or found[0] > (before or math.inf):
        return None
    tx.edit_task(task.id).early_signals -= 1
    return (mail.take(tx, task.id, name)[1],)


def put_back_signal(tx: Draft, task_id: str, name: str, value: Json) -> None:
    """The wait that took it was cancelled before it could return. It is the oldest again."""
    mail.put_back(tx, task_id, name, [0, value])
    tx.edit_task(task_id).early_signals += 1
    tx.topics.append(mail_topic(task_id))


def park(tree: Tree, tx: Draft, task: TaskRecord, wanted: Mapping[str, Json]) -> None:
    """Parks a function in the middle of its phase, and wakes it at once if something that it waits for has happened."""
    tree.park(task, wanted)
    work = tx.get_many([keys.task(each) if each[0] == "t" else keys.submission(each) for each in task.awaited_work])
    signalled = task.early_signals and any(mail.oldest(tx, task.id, name) for name in task.awaited_signals)
    if signalled or _overdue(tx, task) or any(_is_over(tx, each) for each in work):
        tree.wake(tx, task, None)
        return
    for each in work:
        if task.id not in each.sleepers:
            edited = tx.edit_task(each.id) if each.id[0] == "t" else tx.edit_submission(each.id)
            edited.sleepers = (*each.sleepers, task.id)


def _is_over(tx: Draft, work: TaskRecord | SubmissionRecord | None) -> bool:
    if isinstance(work, SubmissionRecord):
        return work.settled or is_stalled(tx, work)
    return work is None or work.status == "terminal"


def wake_if_due(tree: Tree, tx: Draft, task_id: str) -> float | None:
    """Returns the task's deadline if it is still to come."""
    task: TaskRecord | None = tx.get(keys.task(task_id))
    if task is None:  # It was deleted since the index was read.
        return None
    if _overdue(tx, task):
        tree.wake(tx, tx.edit_task(task_id), _deadline_wake(task))
        return None
    return None if task.sleep is None else task.sleep.get("until")


def is_stalled(tx: Draft, submission: SubmissionRecord) -> bool:
    """Only a failed or aborted run leaves submissions queued with no run to place them."""
    return submission.status == "queued" and tx.conversation(keys.conversation_of(submission.id)).run is None


def refuse_self_wait(tx: Draft, task_id: str, conversation_id: str, *, any_task: bool = False) -> None:
    """Raises if the conversation's run, or with `any_task` its foreground work, cannot end before this task does."""
    target = tx.conversation(conversation_id)
    for holder in holders(tx, task_id, target.depth):
        task = tx.task(holder)
        if holder == target.run or (
            any_task and task.conversation == target.id and not (task.owner or task.background)
        ):
            raise SelfWait(
                f"Task {task_id} would wait for the conversation {target.name or target.id}, which waits for this "
                "task. Use submit() without waiting, or ask a conversation of its own: await ctx.conversation()."
            )


def holders(tx: Draft, task_id: str, depth: int) -> list[str]:
    """A task and the tasks above it that cannot end before it does, in conversations at least this deep."""

    def above(tx: Draft, task_id: str) -> list[str]:
        task = tx.task(task_id)
        if task.owner is not None or task.background:
            return [task.owner] if task.owner else []
        home = tx.conversation(task.conversation)
        return [home.owner] if home.owner and home.holds_owner and home.depth > depth else []

    deeper = depth > tx.conversation(keys.conversation_of(task_id)).depth
    return [] if deeper else tx.walk([task_id], above)


def _overdue(tx: Draft, task: TaskRecord) -> bool:
    return task.sleep is not None and task.sleep.get("until", float("inf")) <= tx.now
