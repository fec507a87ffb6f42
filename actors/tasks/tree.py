"""The ownership tree. Every change of a task's state goes through here, inside a commit.

A conversation owns tasks; a task owns tasks and conversations. Each owner counts its live work, so that no step of a
healthy run has to look at its siblings. Methods that take a task want the copy from `Draft.edit_task`.
"""

from collections.abc import Iterator, Mapping, Sequence

from ...storage import Json, keys
from ...storage.records import ConversationRecord, Outcome, SubmissionRecord, TaskRecord
from ...storage.values import EMPTY, clean_text
from ..definitions.cluster import Placement
from ..definitions.transitions import WaitPolicy
from ..errors import InvalidInput
from ..ledger.draft import Draft
from .circles import WaitGraph
from .lifecycle import TaskRules, move


def idle_topic(conversation_id: str) -> str:
    return "idle/" + conversation_id


class Tree:
    def __init__(self, kinds: Mapping[str, TaskRules]) -> None:
        self.kinds = kinds
        self.waits = WaitGraph()
        self.placement: Placement | None = None
        """In a cluster: where actors live."""
        self.starting = False
        """Whether a supervisor is there to run a task that starts."""

    def create(self, tx: Draft, task: TaskRecord) -> TaskRecord:
        """Adds a task. A pending one starts in the same commit if nothing stands in its way."""
        tx.add_task(task)
        if task.started is None:
            task.started = tx.now
        if task.owner is not None:
            tx.edit_task(task.owner).live += 1
        elif not task.background:
            self._conversation_gained(tx, task.conversation)
        if task.status == "pending":
            self._offer(task)
        return task

    def retry(self, tx: Draft, task: TaskRecord) -> None:
        """Sets a faulted task going from where it stopped. If its owner is past caring, it goes on by itself."""
        owner: TaskRecord | None = tx.get(keys.task(task.owner)) if task.owner else None
        if task.owner and (owner is None or owner.outcome or owner.abort):
            task.owner, task.background = None, True
        elif owner is not None and owner.supervises:
            raise InvalidInput(
                f"Task {task.id} belongs to the supervisor {owner.kind} ({owner.id}), which decides whether it runs "
                "again. A retry could make two of it. Start it as a task of its own."
            )
        move(task, "retry")
        task.outcome = task.result = task.error = task.traceback = task.ended = None
        task.crashes = task.failures = 0
        if (kind := self.kinds.get(task.kind)) is not None:
            kind.retried(tx, task)
        self.create(tx, task)

    def start(self, task: TaskRecord) -> None:
        move(task, "start")
        task.attempt += 1
        task.inline_waits = 0

    def advance(self, task: TaskRecord) -> None:
        """The task goes on at once, from the phase and state that the caller has set."""
        self._progress(task)
        move(task, "advance")
        self._offer(task)

    def wait(self, tx: Draft, task: TaskRecord, children: Sequence[str], policy: WaitPolicy) -> None:
        """Parks the task until all of these children have ended. The policy says when to abort the rest."""
        self._progress(task)
        move(task, "wait")
        found: list[TaskRecord] = tx.get_many([keys.task(child) for child in children])
        left = [child.id for child in found if child.status != "terminal"]
        left = [] if policy == "first" and len(left) < len(found) else left
        for child_id in left:
            tx.edit_task(child_id).owner_waits = True
        task.child_wait = {"policy": policy, "left": len(left)}
        if not left:
            self.wake(tx, task, {"reason": "tasks"})
        elif any(_ends_wait(policy, child) for child in found):
            self._abort_awaited(tx, task)

    def sleep(self, task: TaskRecord, sleep: Mapping[str, Json]) -> None:
        self._progress(task)
        move(task, "sleep")
        task.sleep = sleep

    def park(self, task: TaskRecord, sleep: Mapping[str, Json]) -> None:
        """A sleep in the middle of a phase, which afterwards goes on with the same wake and the same journal."""
        move(task, "sleep")
        task.sleep, task.crashes, task.interrupted = {**sleep, "resume": True}, 0, False

    def wake(self, tx: Draft, task: TaskRecord, wake: Mapping[str, Json] | None) -> None:
        move(task, "wake")
        task.wake = task.wake if "resume" in (task.sleep or EMPTY) else wake
        task.child_wait = task.sleep = None
        if (kind := self.kinds.get(task.kind)) is not None:
            kind.woke(tx, task)
        if task.status == "pending":
            self._offer(task)

    def interrupt(self, task: TaskRecord) -> None:
        """The running attempt is gone. A supervisor starts the next."""
        move(task, "interrupt")
        task.interrupted = True
        task.inline_waits = 0

    def set_aside(self, task: TaskRecord) -> None:
        """The running attempt did nothing, since the code that it needs is missing."""
        move(task, "interrupt")

    def decide(
        self, tx: Draft, task: TaskRecord, outcome: Outcome, result: Json = None, error: str | None = None
    ) -> None:
        """Fixes the outcome. The task ends once what it owns has; unless it completed, that work is aborted."""
        move(task, "decide")
        task.outcome, task.result, task.error = outcome, result, error
        if (kind := self.kinds.get(task.kind)) is not None:
            kind.decided(tx, task)
        if not task.live:
            self.finish(tx, task)
        elif outcome in ("failed", "faulted") or (task.supervises and task.abort):
            self.abort(tx, _owned_work(tx, task.id))

    def fault(self, tx: Draft, task: TaskRecord, error: str, cause: str | None = None) -> None:
        """Ends a task whose own code could not. `cause` is a code for it, and becomes the result."""
        self.decide(tx, task, "faulted", cause, clean_text(error))

    def finish(self, tx: Draft, task: TaskRecord) -> None:
        move(task, "finish")
        awaited, task.owner_waits, task.ended, ended = task.owner_waits, False, tx.now, task
        if task.outcome != "faulted":  # A fault keeps all that a retry needs.
            clear_journal(tx, task)
            ended = TaskRecord(task.id, task.kind, task.status, owner=task.owner, background=task.background)
            ended.outcome, ended.result, ended.error, ended.ended = task.outcome, task.result, task.error, tx.now
            ended.started, ended.usage, ended.call, ended.traceback = (
                task.started,
                task.usage,
                task.call,
                task.traceback,
            )
            ended.failures = task.failures
            tx.add_task(ended)
        if task.is_listed and (conversation := tx.get_unless_damaged(keys.conversation(task.conversation))):
            ended.tags = tags_of(conversation, task)
        if task.sleepers:
            self.wake_sleepers(tx, task)
        tx.topics.append(task.id)
        if task.owner is not None:
            owner = tx.edit_task(task.owner)
            owner.live -= 1
            if awaited and owner.child_wait is not None:
                self._awaited_ended(tx, owner, owner.child_wait, ended)
            else:
                self._begin_abort_handler(tx, owner)
        elif not task.background:
            self._conversation_lost(tx, task.conversation)

    def abort(self, tx: Draft, work: Sequence[str]) -> list[str]:
        """Marks these tasks and conversations, and all foreground work below them. Handlers then run leaves first.

        Returns the tasks that it reached, with any that were marked before.
        """
        reached = tx.walk(work, _unmarked_below)
        ordered = _newest_branch_first(tx, reached)
        tasks = [tx.edit_task(each) for each in ordered if each[0] == "t" and _can_mark(tx.task(each))]
        for task in tasks:
            move(task, "abort")
            task.abort = "marked"
            task.child_wait = task.sleep = task.wake = None
            if task.outcome is None:
                clear_journal(tx, task)
        for task in tasks:
            if (kind := self.kinds.get(task.kind)) is not None:
                kind.marked(tx, task)
            task.crashes, task.interrupted = 0, False
        for task in reversed(tasks):
            self._begin_abort_handler(tx, task)
        return [each for each in reached if each[0] == "t"]

    def obstacle(self, task: TaskRecord) -> str | None:
        """Why no installed code can run this task."""
        kind = self.kinds.get(task.kind)
        if kind is None:
            return f"No extension defines the task {task.kind!r}. Its state is intact. Install one, or abort the task."
        if kind.version < task.version:
            return (
                f"The task {task.kind!r} was stored by version {task.version}, and version {kind.version} is "
                "installed. Its state is intact. Install the newer one, or abort the task."
            )
        return kind.obstacle(task) if kind.version == task.version else None

    def wake_sleepers(self, tx: Draft, work: TaskRecord | SubmissionRecord) -> None:
        """The task has ended, or the submission has settled or stalled."""
        sleepers, work.sleepers = work.sleepers, ()
        for task_id in sleepers:
            task: TaskRecord | None = tx.get_unless_damaged(keys.task(task_id))
            if task is not None and work.id in task.awaited_work:
                self.wake(tx, tx.edit_task(task_id), {"reason": "submission", "value": work.id})

    def _offer(self, task: TaskRecord) -> None:
        kind = self.kinds.get(task.kind)
        if not self.starting or kind is None or kind.version != task.version:
            return
        if not kind.claims(task) and not kind.obstacle(task):
            self.start(task)

    def _progress(self, task: TaskRecord) -> None:
        task.crashes, task.failures, task.interrupted, task.wake = 0, 0, False, None

    def _begin_abort_handler(self, tx: Draft, task: TaskRecord) -> None:
        if task.abort == "marked" and task.status == "waiting" and (task.supervises or not task.live):
            move(task, "wake")
            task.abort = "handling"
            self._offer(task)

    def _awaited_ended(self, tx: Draft, owner: TaskRecord, wait: Mapping[str, Json], child: TaskRecord) -> None:
        owner.child_wait = {**wait, "left": wait["left"] - 1}
        if wait["left"] == 1 or wait["policy"] == "first":
            for each in _owned_work(tx, owner.id) if wait["left"] > 1 else ():
                if each[0] == "t":
                    tx.edit_task(each).owner_waits = False
            self.wake(tx, owner, {"reason": "tasks"})
        elif _ends_wait(wait["policy"], child):
            self._abort_awaited(tx, owner)

    def _abort_awaited(self, tx: Draft, owner: TaskRecord) -> None:
        owner.child_wait = {**(owner.child_wait or EMPTY), "policy": "all_settled"}
        self.abort(tx, [each for each in _owned_work(tx, owner.id) if each[0] == "t" and tx.task(each).owner_waits])

    def _conversation_gained(self, tx: Draft, conversation_id: str) -> None:
        conversation = tx.edit_conversation(conversation_id)
        conversation.live += 1
        if conversation.live > 1 or conversation.owner is None:
            return
        if _is_live(tx, conversation.owner):
            conversation.holds_owner = True
            tx.edit_task(conversation.owner).live += 1
            tx.put(keys.live(conversation.owner) + conversation_id, True)
        else:
            for above in _foreground_ancestors(tx, conversation.owner):
                above.busy_subagents = (*above.busy_subagents, conversation_id)

    def _conversation_lost(self, tx: Draft, conversation_id: str) -> None:
        conversation = tx.edit_conversation(conversation_id)
        conversation.live -= 1
        if conversation.live:
            return
        tx.topics.append(idle_topic(conversation_id))
        if conversation.owner is not None and not conversation.holds_owner:
            for above in _foreground_ancestors(tx, conversation.owner):
                above.busy_subagents = tuple(each for each in above.busy_subagents if each != conversation_id)
        elif conversation.owner is not None:
            conversation.holds_owner = False
            tx.delete(keys.live(conversation.owner) + conversation_id)
            owner = tx.edit_task(conversation.owner)
            owner.live -= 1
            self._begin_abort_handler(tx, owner)


def tags_of(conversation: ConversationRecord, task: TaskRecord) -> Mapping[str, Json]:
    """The metadata that the task acts under."""
    return {**conversation.metadata, **task.metadata} if task.metadata else conversation.metadata


def clear_journal(tx: Draft, task: TaskRecord) -> None:
    for number in range(task.journal):
        tx.delete(keys.memo(task.id, "step", str(number)))
    task.journal, task.numbered_calls = 0, False


def is_stopping(tx: Draft, task_id: str | None) -> bool:
    """Whether this task only waits for its work to end, after an abort or a failure. Nothing new may start below."""
    task: TaskRecord | None = tx.get(keys.task(task_id)) if task_id else None
    if task is None or task.status == "terminal":
        return False
    return task.abort == "marked" or task.outcome in ("failed", "faulted")


def _is_live(tx: Draft, task_id: str) -> bool:
    task: TaskRecord | None = tx.get(keys.task(task_id))
    return task is not None and task.status != "terminal"


def _foreground_ancestors(tx: Draft, task_id: str) -> Iterator[ConversationRecord]:
    """The conversations above a task, up to the first background boundary, to edit."""
    holder: str | None = task_id
    while holder is not None and (task := tx.get(keys.task(holder))) is not None and not task.background:
        if (holder := task.owner) is None:
            yield (conversation := tx.edit_conversation(task.conversation))
            holder = conversation.owner


def _busy_below(tx: Draft, conversation: ConversationRecord) -> list[str]:
    # One stays listed if the way up from it was pruned while it was busy.
    found = tx.get_many([keys.conversation(each) for each in conversation.busy_subagents])
    return [each.id for each in found if each is not None and each.live]


def _can_mark(task: TaskRecord) -> bool:
    return task.abort is None and task.status != "terminal"


def _ends_wait(policy: str, child: TaskRecord) -> bool:
    if child.status != "terminal" or policy in ("all_settled", "first"):
        return False
    return (child.outcome == "completed") == (policy == "any")


def _owned_work(tx: Draft, owner: str) -> list[str]:
    """The live foreground tasks and busy conversations directly below a task or a conversation."""
    owned = [keys.last_part(key) for key in tx.scan(keys.live(owner))]
    records = tx.get_many([keys.task(each) if each[0] == "t" else keys.conversation(each) for each in owned])
    return [each.id for each in records if not (type(each) is TaskRecord and each.background)]


def _newest_branch_first(tx: Draft, reached: Sequence[str]) -> list[str]:
    """The order in which abort handlers that are free to run begin. Siblings keep the order of their creation."""
    below: dict[str | None, list[str]] = {}
    inside = set(reached)
    for each in reached:
        above = tx.conversation(each).owner if each[0] == "c" else tx.task(each).owner or keys.conversation_of(each)
        below.setdefault(above if above in inside else None, []).append(each)
    ordered: list[str] = []
    branches: list[str | None] = [None]
    while branches:
        children = below.get(branches.pop(), [])
        ordered += children
        branches += children
    return ordered


def _unmarked_below(tx: Draft, node: str) -> Sequence[str]:
    if node[0] == "c":
        conversation = tx.conversation(node)
        return [*(_owned_work(tx, node) if conversation.live else ()), *_busy_below(tx, conversation)]
    task = tx.task(node)
    if task.supervises and task.outcome is None:
        return ()
    # Below a marked task, all is marked already or is the work of its abort handler.
    return _owned_work(tx, node) if task.live and _can_mark(task) else ()
