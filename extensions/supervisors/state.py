"""What a supervisor stores, and how that changes when a child ends. Nothing here waits or starts anything."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Final, Literal, NamedTuple, TypeAlias

from ...actors import Document, TaskInfo
from .definitions import Restart, RestartPolicy, seconds

Strategy: TypeAlias = Literal["one_for_one", "one_for_all", "rest_for_one"]


class Reach(NamedTuple):
    """Which of a failed child's siblings are restarted with it."""

    earlier: bool
    later: bool


STRATEGIES: Final[dict[Strategy, Reach]] = {
    "one_for_one": Reach(earlier=False, later=False),
    "rest_for_one": Reach(earlier=False, later=True),
    "one_for_all": Reach(earlier=True, later=True),
}

_LONGEST_ERROR: Final = 1000


@dataclass
class Slot:
    """One child, through all of its restarts."""

    name: str
    kind: str
    """The name of its task."""
    restart: Restart
    due: float | None = None
    """It is to be started, at this time or once its siblings have stopped."""
    task_id: str | None = None
    """Its latest task."""
    live: bool = False
    stopping: bool = False
    """The supervisor wants it to end, so its end is no failure."""
    removed: bool = False
    outcome: str | None = None
    restarts: int = 0
    error: str | None = None
    """Of its latest failure."""

    @property
    def definition(self) -> list[str]:
        return [self.name, self.kind, self.restart]


@dataclass
class Supervision:
    slots: list[Slot] = field(default_factory=list)
    """In the order of starting."""
    recent: list[tuple[float, str]] = field(default_factory=list)
    """The time and the child of each restart in the window."""
    giving_up: str | None = None
    top: str | None = None
    """Of a nested supervisor: the task of the outermost one."""
    path: list[str] = field(default_factory=list)
    """The names that lead from there to this one."""

    @property
    def definition(self) -> list[list[str]]:
        return [each.definition for each in self.slots if not each.removed]

    @property
    def next_to_stop(self) -> Slot | None:
        return next((each for each in reversed(self.slots) if each.stopping), None)

    @property
    def next_start(self) -> float | None:
        if self.giving_up or self.next_to_stop:
            return None
        return min((each.due for each in self.slots if each.due is not None), default=None)

    def adopt(self, wanted: Sequence[Slot], now: float) -> None:
        """Brings the children in line with the code."""
        stored = {(each.name, each.kind): each for each in self.slots if not each.removed}
        kept = []
        for each in wanted:
            each.due = now
            kept.append(slot := stored.pop((each.name, each.kind), each))
            slot.restart = each.restart
        for each in stored.values():
            each.removed, each.stopping, each.due = True, each.live, None
        self.slots = [*kept, *(each for each in self.slots if each.removed and each.live)]

    def ended(self, slot: Slot, task: TaskInfo, now: float, reach: Reach, policy: RestartPolicy) -> str | None:
        """Takes note of a child's end. If that leads to a restart, returns a sentence that says so."""
        was_stopped, slot.live, slot.stopping, slot.outcome = slot.stopping, False, False, task.outcome
        if has_failed := task.outcome in ("failed", "faulted"):
            slot.error = (task.error or "")[:_LONGEST_ERROR]
        if was_stopped:
            if task.outcome == "completed" and slot.restart != "permanent":  # Its work is done, and is not repeated.
                slot.due = None
            return None
        if slot.restart == "temporary" or (slot.restart == "transient" and not has_failed):
            return None
        cause = f"failed with {slot.error}" if has_failed else f"ended as {task.outcome}"
        self.recent = [each for each in self.recent if each[0] > now - seconds(policy.within)]
        if len(self.recent) >= policy.restarts:
            limit = f"{policy.restarts} restarts in {seconds(policy.within):g} s"
            self.give_up(f"It reached its limit of {limit}, and its child {slot.name!r} {cause}", now)
            slot.due = now
            return None
        self.recent.append((now, slot.name))
        wait = policy.backoff(sum(name == slot.name for _, name in self.recent))
        place = self.slots.index(slot)
        siblings = self.slots[:place] * reach.earlier + self.slots[place + 1 :] * reach.later
        self.restart(siblings, now + wait)
        slot.due = now + wait
        return f"restarts its child {slot.name!r} in {wait:g} s. It {cause}"

    def restart(self, slots: Sequence[Slot], due: float) -> None:
        """A child that has finished stays so, and a temporary one is only stopped."""
        for each in slots:
            if each.due is not None or (each.live and each.restart != "temporary" and not each.removed):
                each.due = max(due, each.due or due)
            each.stopping = each.live

    def give_up(self, why: str, now: float) -> None:
        """The children are left as due, which is where a `retry()` goes on."""
        self.giving_up, self.recent = why, []
        self.restart(self.slots, now)


SUPERVISION: Final = Document("supervisors.state", Supervision, scope="task")
