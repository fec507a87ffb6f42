"""The stored side of users' actors. Each message is a task, and an actor's mailbox lets one of them run at a time.

A message's phase is "delayed" until it is due, "queued" while others are ahead of it, and then None. One that
another partition sent and this one could not admit is "refused".
"""

import hashlib
import secrets
from collections.abc import Mapping
from typing import Final

from msgspec import Struct
from msgspec.structs import asdict, replace

from ...storage import Json, LimitExceeded, keys
from ...storage.records import MESSAGE, ActorRecord, ConversationRecord, TaskRecord
from ..errors import HandlerFailed, NotFound, RequestConflict
from ..ledger.draft import Draft
from ..system.clock import LONGEST_WAIT
from . import mail
from .lifecycle import move
from .tree import Tree

DELETE: Final = ""
"""In place of a handler's name: the message that deletes its actor, after those before it."""
MAX_QUEUED_MESSAGES: Final = 10_000
MADE_UP: Final = "repertory.retry."
"""Starts the request id of a call that was given none. It serves only that call's retries, and so can be pruned."""

_MAILBOX: Final = "messages"


class Letter(Struct, frozen=True, gc=False):
    """A message's content, which is also the input of its task."""

    actor: str
    key: str
    handler: str
    arguments: Mapping[str, Json]
    told: bool
    """Nobody waits for its reply, so a failure makes it a dead letter."""

    @property
    def actor_id(self) -> str:
        return keys.actor_id(self.actor, self.key)

    def to_data(self) -> dict[str, Json]:
        return asdict(self)


def home(tx: Draft) -> str:
    """The id that stands in for the conversation of tasks that have none."""
    home_id = keys.home_id(tx.partition)
    if tx.get(keys.conversation(home_id)) is None:
        tx.put(keys.conversation(home_id), ConversationRecord(home_id, tx.now))
    return home_id


def mend_home(tx: Draft) -> None:
    """Every actor and schedule needs its row, which holds nothing that they could not do without."""
    if tx.view.is_damaged(keys.conversation(home_id := keys.home_id(tx.partition))):
        tx.put(keys.conversation(home_id), ConversationRecord(home_id, tx.now))


def send(
    tree: Tree,
    tx: Draft,
    letter: Letter,
    metadata: Mapping[str, Json],
    delay: float | None = None,
    request: tuple[str, str] | None = None,
) -> str:
    """Returns the id of the message's task. `request` is a request id, and a digest of the content."""
    receipt = request and receipt_key(tx.partition, letter, request[0])
    if request and receipt and (earlier := tx.get(receipt)) is not None:
        if earlier["target"] != request[1]:
            raise RequestConflict(
                f"The request id {request[0]!r} already stands for another message to this {letter.actor}. "
                "Give new content a new id."
            )
        return str(earlier["value"])
    actor = _edit_actor(tx, letter)
    if actor.queued >= MAX_QUEUED_MESSAGES and letter.handler != DELETE:
        raise LimitExceeded(
            f"The mailbox of {letter.actor} {letter.key!r} is full, with {MAX_QUEUED_MESSAGES:,} messages, and nothing "
            "was stored. Send it again later, or spread the work over more keys."
        )
    pin = keys.pinned_actors(tx.partition) + keys.segment(letter.actor)
    if tree.placement is None and tx.get_unless_damaged(pin) is None:
        tx.put(pin, {"value": None})
    task = _new_message(tx, letter, metadata)
    if delay:
        move(task, "sleep")
        task.phase, task.sleep = "delayed", {"until": tx.now + min(delay, LONGEST_WAIT)}
    else:
        enqueue(tx, task)
    if request and receipt:
        tx.put(receipt, {"value": task.id, "target": request[1], "time": tx.now})
    return tree.create(tx, task).id


def turn_away(
    tree: Tree, tx: Draft, letter: Letter, metadata: Mapping[str, Json], request: tuple[str, str] | None, error: str
) -> TaskRecord:
    """Keeps a told message as a dead letter, where its sender can no longer be refused."""
    task = tx.add_task(_new_message(tx, letter, metadata))
    task.phase, task.attempt = "refused", 1
    if request and tx.get_unless_damaged(receipt := receipt_key(tx.partition, letter, request[0])) is None:
        tx.put(receipt, {"value": task.id, "target": request[1], "time": tx.now})
    tree.fault(tx, task, error)
    return task


def receipt_key(partition: int | None, letter: Letter, request_id: str) -> str:
    """Those of deletions and of retries must outlast the actor, and so do not name it."""
    if not (made_up := request_id.startswith(MADE_UP)) and letter.handler != DELETE:
        return keys.memo(letter.actor_id, "request", request_id)
    hashed = hashlib.blake2b(f"{letter.actor_id} {request_id}".encode(), digest_size=16)
    return keys.memo(keys.home_id(partition), "retry" if made_up else "deletion", hashed.hexdigest())


def or_made_up(request_id: str | None) -> str:
    return MADE_UP + secrets.token_hex(16) if request_id is None else request_id


def handler_failed(actor: str, key: str, handler: str, task_id: str, error: str | None) -> HandlerFailed:
    what = f"{actor}.{handler or 'delete'} of {key!r}"
    return HandlerFailed(f"{what} failed with {error}" if error else f"{what} was aborted.", task_id)


def reply_pruned(task_id: str) -> NotFound:
    return NotFound(f"The message {task_id} was handled, and its reply has since been pruned.")


def enqueue(tx: Draft, task: TaskRecord) -> None:
    """A pending message stays so if its actor is free, and otherwise sleeps behind the others."""
    letter = Letter(**task.input)
    actor = _edit_actor(tx, letter)
    if actor.task is None:
        actor.task, task.phase = task.id, None
        return
    mail.post(tx, letter.actor_id, _MAILBOX, task.id)
    actor.queued += 1
    move(task, "sleep")
    task.phase, task.sleep = "queued", {"after": actor.task}


def ahead_of(tx: Draft, task: TaskRecord) -> list[str]:
    """For a queued message, the one that its actor is handling."""
    if task.kind != MESSAGE or task.phase != "queued":
        return []
    return [tx.get(keys.ACTORS + Letter(**task.input).actor_id).task]


def is_for_deleted_actor(tx: Draft, task: TaskRecord) -> bool:
    actor: ActorRecord | None = tx.get(keys.ACTORS + Letter(**task.input).actor_id)
    return actor is None or task.id < actor.since


def keys_to_dequeue(task: TaskRecord) -> list[str]:
    actor_id = Letter(**task.input).actor_id
    return [keys.ACTORS + actor_id, mail.ends_key(actor_id, _MAILBOX)]


def dequeue(tree: Tree, tx: Draft, task: TaskRecord) -> None:
    """The message has its outcome. If it was being handled, the next one is."""
    if task.phase in ("delayed", "refused"):
        return
    letter = Letter(**task.input)
    actor = _edit_actor(tx, letter)
    if task.phase == "queued":  # It was aborted there. Its row in the mailbox is skipped when it comes up.
        actor.queued -= 1
        task.phase = None
        return
    actor.task = None
    while actor.task is None and (following := mail.take(tx, letter.actor_id, _MAILBOX)) is not None:
        if (found := tx.get(keys.task(following))) is not None and found.phase == "queued":
            actor.task, actor.queued = following, actor.queued - 1
            (found := tx.edit_task(following)).phase = None
            if found.status == "sleeping":
                tree.wake(tx, found, None)
    if letter.handler == DELETE and task.outcome == "completed":
        actor.since = task.id
        if actor.task is None and not tx.scan(keys.memos(letter.actor_id)):
            tx.delete(keys.ACTORS + letter.actor_id)


def _new_message(tx: Draft, letter: Letter, metadata: Mapping[str, Json]) -> TaskRecord:
    task = TaskRecord(tx.new_id("t", home(tx)), MESSAGE, "pending", background=True, input=letter.to_data())
    task.key, task.metadata = secrets.token_hex(16), metadata
    return task


def _edit_actor(tx: Draft, letter: Letter) -> ActorRecord:
    """An actor exists from its first message."""
    key = keys.ACTORS + letter.actor_id
    actor: ActorRecord | None = tx.writes.get(key)
    if actor is None:
        found = tx.get(key)
        actor = replace(found) if found else ActorRecord(letter.actor, letter.key, tx.new_id("t", home(tx)))
        tx.put(key, actor)
    return actor
