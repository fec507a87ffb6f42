"""The view of the live task tree: of a conversation and its subagents, or of the whole store."""

from collections.abc import Mapping
from dataclasses import replace

from msgspec import structs

from ...storage import Json, keys
from ...storage.records import ConversationRecord, TaskRecord
from ...storage.values import FrozenDict, FrozenList
from ..engine import Engine
from ..errors import NotFound
from ..ledger.feed import Publication
from . import listing
from .infos import task_info
from .projection import EVERYTHING, Projection


class TasksView(Projection):
    """Its tasks are in the order of their ids, which puts each after the one above it."""

    def __init__(self, engine: Engine, conversation_id: str | None) -> None:
        super().__init__(engine, ("tasks", conversation_id), conversation_id or EVERYTHING)
        self._root = conversation_id
        self._family: set[str] = set()

    async def load(self) -> int:
        # A tree can be too large to read in the Ledger. Commits hold whole task records, so applying all that came
        # during the read makes up for whatever it saw too early.
        ledger, root = self.engine.ledger, self._root
        seq = ledger.seq
        if root is not None:
            await ledger.read(lambda tx: tx.conversation(root))
            self._family = set(await listing.family(ledger, root))
            self.new_subjects += self._family
        tasks = await listing.live_tasks(ledger, None if root is None else self._family)
        tasks.sort(key=lambda each: each[0].id)
        self.value = FrozenDict(tasks=FrozenList(self._node(task, parent) for task, parent in tasks))
        return seq

    def apply(self, commit: Publication) -> None:
        for key, record in commit.writes.items():
            if key == keys.conversation(self._root or "") and (record is None or record.deleted):
                raise NotFound(f"The conversation {self._root} was deleted.")
            if type(record) is ConversationRecord and record.parent in self._family and record.id not in self._family:
                self._family.add(record.id)
                self.new_subjects.append(record.id)
        for key, task in commit.writes.items():
            if not key.startswith(keys.TASKS):
                continue
            task_id = keys.last_part(key)
            if task is None or task.status == "terminal":
                self.put("tasks", task_id, None)
            elif self._root is None or task.conversation in self._family:
                # The commit that creates a conversation's own foreground task also counts it in that conversation.
                home, known = commit.writes.get(keys.conversation(task.conversation)), self.find("tasks", task_id)[1]
                parent = listing.parent_of(task, home.owner if home else known and known["parent_id"])
                self.put("tasks", task_id, self._node(task, parent))

    def _node(self, task: TaskRecord, parent: str | None) -> Mapping[str, Json]:
        # Why a supervisor holds a task back is not committed state, so only `inspect` tells it.
        blocked = None if task.outcome else self.engine.tree.obstacle(task)
        bare = structs.replace(task, input=None, state=None)
        info = replace(task_info(self.engine, bare), held=None, blocked=blocked)
        return FrozenDict(
            id=task.id,
            conversation_id=task.conversation,
            parent_id=parent,
            kind=task.kind,
            label=listing.label_of(task),
            status=task.status,
            activity=listing.activity_of(task, info),
            phase=task.phase,
            background=task.background,
            aborting=info.aborting,
            crashes=task.crashes,
            sleep=info.sleep,
        )
