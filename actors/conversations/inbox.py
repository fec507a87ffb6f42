"""Admission of submissions, and their placement at a run's boundaries.

A boundary places all queued writes. After a tool round it then places one steer. At the end of a run it places one
steer and one follow-up, in the order of their admission, and they start the next run. A run that fails or is aborted
reaches no boundary. What it leaves queued waits for the next submission that has to queue, which is then a boundary.

A run acts under the metadata of its newest input, so no boundary places the words of two senders.
"""

import hashlib
import json
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Final

from ...storage import Json, LimitExceeded, keys
from ...storage.records import RUN, ConversationRecord, Lane, SubmissionRecord, TaskRecord
from ...storage.values import EMPTY
from ..definitions.registry import Registry
from ..errors import ConversationBusy, RequestConflict
from ..ledger.draft import Draft
from ..tasks.tree import Tree, is_stopping
from .attachments import hold_attachments, release_attachments
from .events import RunStarted
from .records import append_entry, stored_agent
from .states import Run

MAX_QUEUED: Final = 10_000

_SEEN_BY_MODEL: Final = ("user", "reset", "compaction")
_canonical: Final = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode
"""A retry may list the keys of its data in another order."""


def stalled_topic(conversation_id: str) -> str:
    return "stalled/" + conversation_id


def queued_count(conversation: ConversationRecord) -> int:
    return sum(filled for _, _, filled in conversation.inbox.values())


def queued(tx: Draft, conversation_id: str) -> list[SubmissionRecord]:
    """All of the inbox, in the order of admission."""
    if not tx.conversation(conversation_id).inbox:
        return []
    return tx.get_many([keys.submission(each) for each in sorted(tx.scan(keys.inbox(conversation_id)).values())])


class Inbox:
    def __init__(self, tree: Tree, registry: Registry) -> None:
        self._tree = tree
        self._registry = registry

    def admit(
        self,
        tx: Draft,
        conversation_id: str,
        content: Mapping[str, Json] | None,
        lane: Lane,
        *,
        reject: bool = False,
        request_id: str | None = None,
        metadata: Mapping[str, Json] = EMPTY,
        delivery: Mapping[str, Json] | None = None,
    ) -> str:
        """Returns the submission's id. An input without `content` asks the model again as things stand."""
        conversation = tx.conversation(conversation_id)
        digest = None
        if request_id is not None:
            digest = hashlib.blake2b(_canonical([lane == "write", content]).encode(), digest_size=12).hexdigest()
            if (earlier := tx.get(keys.request(conversation_id, request_id))) is not None:
                if tx.submission(earlier).digest != digest:
                    raise RequestConflict(
                        f"The request id {request_id!r} already stands for other content in this conversation "
                        f"(submission {earlier}). Give new content a new id."
                    )
                return str(earlier)
        if reject and conversation.run is not None:
            raise ConversationBusy(
                f"The conversation {conversation.name or conversation.id} is in a run, and nothing was stored. "
                'Try again when it is idle, or queue the input with when_busy="follow_up" or "steer".'
            )
        if conversation.run is not None and queued_count(conversation) >= MAX_QUEUED:
            raise LimitExceeded(
                f"The inbox of {conversation.name or conversation.id} is full, with {MAX_QUEUED:,} submissions, "
                "and nothing was stored. Wait for some to be answered, withdraw some, or abort."
            )
        submission = SubmissionRecord(
            tx.new_id("s", conversation_id), "queued", lane, content, None, request_id, digest
        )
        submission.metadata, submission.delivery = metadata, delivery
        tx.put(keys.submission(submission.id), submission)
        if request_id is not None:
            tx.put(keys.request(conversation_id, request_id), submission.id)
        self._route(tx, tx.edit_conversation(conversation_id), submission)
        return submission.id

    def _route(self, tx: Draft, conversation: ConversationRecord, submission: SubmissionRecord) -> None:
        idle = conversation.run is None
        if submission.lane == "write":
            if (idle and not conversation.inbox) or (_is_note(submission) and not _notes_wait(tx, conversation)):
                self._place(tx, submission)
                return
        elif is_stopping(tx, conversation.owner):
            self.settle(tx, submission, reason="aborted")
            return
        elif idle and (not conversation.inbox or submission.content is None):
            self.place_writes(tx, conversation)
            self._start_run(tx, conversation, [submission] if submission.content else _again(tx, submission))
            return
        self._push(tx, conversation, submission)
        if idle:
            self.go_on(tx, conversation)

    def place_writes(self, tx: Draft, conversation: ConversationRecord, run: TaskRecord | None = None) -> bool:
        """Returns whether one of them was a reset. Another sender's message waits for the end of the `run`."""
        reset = False
        for write in _lane(tx, conversation, "write"):
            kind = (write.content or EMPTY)["kind"]
            foreign = run and kind == "user" and write.metadata and not _same_sender(conversation, write, run)
            if foreign and not (reset or _reset_is_queued(tx, conversation)):  # A reset ends the run anyway.
                break
            reset |= kind == "reset"
            self._place(tx, self._pop(tx, conversation, write))
        return reset

    def place_steer(self, tx: Draft, conversation: ConversationRecord) -> SubmissionRecord | None:
        if (steer := _oldest(tx, conversation, "steer")) is not None:
            self._place(tx, self._pop(tx, conversation, steer))
        return steer

    def go_on(self, tx: Draft, conversation: ConversationRecord) -> None:
        """The boundary between two runs."""
        self.place_writes(tx, conversation)
        if not is_stopping(tx, conversation.owner):
            self.start_next_run(tx, conversation)

    def start_next_run(self, tx: Draft, conversation: ConversationRecord) -> None:
        oldest = [each for lane in ("steer", "follow_up") if (each := _oldest(tx, conversation, lane))]
        if first := [
            self._pop(tx, conversation, each) for each in oldest if _same_sender(conversation, each, oldest[0])
        ]:
            self._start_run(tx, conversation, sorted(first, key=lambda each: each.id))

    def stall(self, tx: Draft, conversation: ConversationRecord) -> None:
        """A failed or aborted run leaves the inbox as it is. All who wait on it are told."""
        for each in queued(tx, conversation.id):
            if each.sleepers:
                self._tree.wake_sleepers(tx, tx.edit_submission(each.id))
        tx.topics.append(stalled_topic(conversation.id))

    def withdraw(self, tx: Draft, submission_id: str) -> bool:
        if tx.submission(submission_id).status != "queued":
            return False
        submission = tx.edit_submission(submission_id)
        self._unqueue(tx, tx.edit_conversation(keys.conversation_of(submission_id)), submission)
        self.settle(tx, submission, reason="aborted")
        return True

    def withdraw_inputs(self, tx: Draft, conversation_id: str) -> None:
        for each in queued(tx, conversation_id):
            if each.lane != "write":
                self.withdraw(tx, each.id)

    def settle(
        self,
        tx: Draft,
        submission: SubmissionRecord,
        answer: str | None = None,
        reason: str | None = None,
        detail: str | None = None,
    ) -> None:
        submission.status = "done" if reason is None else "unanswered"
        submission.answer, submission.reason, submission.detail = answer, reason, detail
        _drop_content(tx, submission)
        tx.topics.append(submission.id)
        if submission.sleepers:
            self._tree.wake_sleepers(tx, submission)
        if (delivery := submission.delivery) is not None:
            submission.delivery = delivery if reason else None
            task = TaskRecord(tx.new_id("t", keys.conversation_of(submission.id)), status="pending", **delivery)
            task.background, task.key, task.metadata = True, secrets.token_hex(16), submission.metadata
            task.wake = {"reason": "submission", "value": submission.id}
            self._tree.create(tx, task)

    def _start_run(self, tx: Draft, conversation: ConversationRecord, inputs: Sequence[SubmissionRecord]) -> None:
        for each in inputs:
            self._place(tx, each)
        run = TaskRecord(tx.new_id("t", conversation.id), RUN, "pending", metadata=inputs[-1].metadata)
        run.input = {"extensions": self._registry.code_for(stored_agent(tx, conversation.id)).extensions}
        Run([each.id for each in inputs]).save(run)
        conversation.run, conversation.unanswered, conversation.stopped = run.id, (), None
        tx.events.append(RunStarted(conversation.id, run.id))
        self._tree.create(tx, run)

    def _place(self, tx: Draft, submission: SubmissionRecord) -> None:
        conversation_id, content = keys.conversation_of(submission.id), submission.content
        if content is not None:
            if content["kind"] == "compaction" and is_stale(tx.conversation(conversation_id), content["data"]):
                self.settle(tx, submission, reason="stale")
                return
            data = content.get("data", EMPTY)
            submission.entry = append_entry(tx, conversation_id, content["kind"], content["text"], None, data).id
            if submission.lane == "write" and content["kind"] in ("user", "reset"):
                _note_writer(tx, tx.edit_conversation(conversation_id), submission, content["kind"] == "reset")
        submission.status = "placed"
        _drop_content(tx, submission)
        if submission.lane == "write":
            self.settle(tx, submission)

    def _push(self, tx: Draft, conversation: ConversationRecord, submission: SubmissionRecord) -> None:
        # Slots are numbered rows, so that neither end of a long queue rewrites the rest.
        first, end, filled = conversation.inbox.get(submission.lane, (0, 0, 0))
        conversation.inbox = {**conversation.inbox, submission.lane: (first, end + 1, filled + 1)}
        submission.slot = end
        if attached := _attachments(submission):
            submission.content = {
                **(submission.content or EMPTY),
                "data": hold_attachments(tx, submission.id, attached),
            }
        tx.put(keys.inbox_slot(conversation.id, submission.lane, end), submission.id)

    def _pop(self, tx: Draft, conversation: ConversationRecord, oldest: SubmissionRecord) -> SubmissionRecord:
        submission, lane = tx.edit_submission(oldest.id), oldest.lane
        _, end, filled = conversation.inbox[lane]
        conversation.inbox = {**conversation.inbox, lane: ((submission.slot or 0) + 1, end, filled)}
        self._unqueue(tx, conversation, submission)
        return submission

    def _unqueue(self, tx: Draft, conversation: ConversationRecord, submission: SubmissionRecord) -> None:
        lanes = dict(conversation.inbox)
        first, end, filled = lanes.pop(submission.lane)
        conversation.inbox = {**lanes, submission.lane: (first, end, filled - 1)} if filled > 1 else lanes
        if "write" not in conversation.inbox:
            conversation.resets_from = 0
        tx.delete(keys.inbox_slot(conversation.id, submission.lane, submission.slot or 0))
        submission.slot = None


def _lane(tx: Draft, conversation: ConversationRecord, lane: str, start: int = 0) -> Iterator[SubmissionRecord]:
    """Oldest first, from the slot `start` on. Each load is twice the last, so few are wasted and few are needed."""
    first, end, _ = conversation.inbox.get(lane, (0, 0, 0))
    start, count = max(start, first), 1
    while slots := range(start, min(start + count, end)):
        ids = tx.get_many([keys.inbox_slot(conversation.id, lane, slot) for slot in slots])
        yield from tx.get_many([keys.submission(each) for each in ids if each is not None])  # Others were withdrawn.
        start, count = slots.stop, 2 * count


def _oldest(tx: Draft, conversation: ConversationRecord, lane: str) -> SubmissionRecord | None:
    return next(_lane(tx, conversation, lane), None) if lane in conversation.inbox else None


def _attachments(submission: SubmissionRecord) -> Mapping[str, Json] | None:
    content = submission.content
    return content.get("data") if content and content["kind"] == "user" else None


def _drop_content(tx: Draft, submission: SubmissionRecord) -> None:
    if attached := _attachments(submission):
        release_attachments(tx, submission.id, attached)
    submission.content = None


def _same_sender(conversation: ConversationRecord, one: SubmissionRecord, other: SubmissionRecord | TaskRecord) -> bool:
    return {**conversation.metadata, **one.metadata} == {**conversation.metadata, **other.metadata}


def _note_writer(tx: Draft, conversation: ConversationRecord, write: SubmissionRecord, reset: bool) -> None:
    """A `retry()` would now answer these words, so it must act for whoever wrote them."""
    if reset or write.metadata:
        earlier = tx.get_many([keys.submission(each) for each in (() if reset else conversation.unanswered)])
        conversation.unanswered = (*(each.id for each in earlier if each.lane != "write"), write.id)


def _again(tx: Draft, retry: SubmissionRecord) -> list[SubmissionRecord]:
    """The inputs of a retry's run. Unless it has its own, it takes the unanswered ones' metadata and deliveries."""
    conversation = tx.conversation(keys.conversation_of(retry.id))
    earlier: list[SubmissionRecord] = tx.get_many([keys.submission(each) for each in conversation.unanswered])
    if not earlier:
        return [retry]
    retry.metadata = retry.metadata or earlier[-1].metadata
    if retry.delivery is not None:
        return [retry]
    retry.delivery = earlier[-1].delivery
    others = [
        SubmissionRecord(tx.new_id("s", conversation.id), "queued", metadata=each.metadata, delivery=each.delivery)
        for each in earlier[:-1]
        if each.delivery is not None
    ]
    for each in others:
        tx.put(keys.submission(each.id), each)
    return [*others, retry]


def _is_note(write: SubmissionRecord) -> bool:
    return (write.content or EMPTY)["kind"] not in _SEEN_BY_MODEL


def _notes_wait(tx: Draft, conversation: ConversationRecord) -> bool:
    """A note waits behind a reset, so that it ends up on the side where it was written, and behind another note."""
    if "write" not in conversation.inbox:
        return False
    newest = _lane(tx, conversation, "write", conversation.inbox["write"][1] - 1)
    return any(map(_is_note, newest)) or _reset_is_queued(tx, conversation)


def _reset_is_queued(tx: Draft, conversation: ConversationRecord) -> bool:
    """It notes how far it has looked, and so reads each write once."""
    for write in _lane(tx, conversation, "write", conversation.resets_from):
        conversation.resets_from = write.slot or 0
        if (write.content or EMPTY)["kind"] == "reset":
            return True
    return False


def is_stale(conversation: ConversationRecord, compaction: Mapping[str, Json]) -> bool:
    """A reset or another summary has since taken away what this summary stands for."""
    return conversation.floor is not None and bool(compaction["through"] < conversation.floor)
