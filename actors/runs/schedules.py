"""A schedule as a task: at each wake, one commit starts a round and sleeps until the next."""

from functools import partial
from typing import Final

from ...storage import keys
from ...storage.records import SCHEDULE, TaskRecord
from ...storage.values import EMPTY
from ..api.schedules import schedule_key, start_round_of, stored_schedules
from ..definitions.schedules import Schedule
from ..engine import Attempt, Blocked, Decision, TaskKind
from ..ledger.draft import Draft
from ..tasks.lifecycle import move
from ..tasks.messages import home

LATE_SECONDS: Final = 60
"""A round that is overdue by more than this was missed."""


class Schedules(TaskKind):
    name = SCHEDULE
    only_asks_model = True  # It runs none of the app's code.
    _known: set[str]
    """The keys of all that are stored, and perhaps more."""

    async def run(self, attempt: Attempt) -> Decision:
        given = attempt.task.input
        if (schedule := self.engine.config.registry.schedules.get(given["name"])) is None:
            raise Blocked(
                f"The schedule {given['name']!r} needs the extension {given['extension']!r}. Install it, or if it is "
                f"gone for good, pass retired=[{given['extension']!r}] to the harness."
            )
        return partial(self._ring, schedule)

    def _ring(self, schedule: Schedule, tx: Draft, task: TaskRecord) -> None:
        due, last_id = task.state["due"], task.state.get("round")
        if (tx.get_unless_damaged(schedule_key(tx, schedule.name)) or EMPTY).get("value", task.id) != task.id:
            self.tree.decide(tx, task, "aborted")  # A copy without a damaged row has made it anew.
            return
        if due <= tx.now:
            last: TaskRecord | None = tx.get_unless_damaged(keys.task(last_id)) if last_id else None
            overlaps = schedule.overlap == "skip" and last is not None and last.status != "terminal"
            missed = schedule.missed == "skip" and tx.now - due > LATE_SECONDS
            if not (overlaps or missed or task.state.get("paused")):
                start_round_of(self.engine, tx, task, due)
            task.state = {**task.state, "due": schedule._next(tx.now, due)}
        self.tree.sleep(task, {"until": task.state["due"]})

    def decided(self, tx: Draft, task: TaskRecord) -> None:
        if (tx.get(key := schedule_key(tx, task.input["name"])) or EMPTY).get("value") == task.id:
            tx.delete(key)

    async def load(self) -> None:
        self._known = set(await stored_schedules(self.engine.ledger))

    def reconcile(self, tx: Draft) -> None:
        """Brings the stored schedules in line with the code. One whose whole extension is missing waits for it."""
        registry = self.engine.config.registry
        wanted = {
            schedule_key(tx, each.name): (each, extension.name)
            for extension in registry.extensions.values()
            for each in extension.schedules
        }
        self._known.update(wanted)
        for key in sorted(self._known):
            # One that is damaged is left alone. Made anew, it might ring twice, or though it was paused.
            if tx.view.is_damaged(key) or ((row := tx.get(key)) and tx.view.is_damaged(keys.task(row["value"]))):
                continue
            task: TaskRecord | None = row and tx.get(keys.task(row["value"]))
            task = task if task and task.abort is None else None
            if key in wanted:
                self._define(tx, task, *wanted[key])
            elif task and not registry.missing([task.input["extension"]]):
                tx.delete(key)
                self.tree.abort(tx, [task.id])

    def _define(self, tx: Draft, stored: TaskRecord | None, schedule: Schedule, extension: str) -> None:
        given = {"name": schedule.name, "when": schedule.when, "zone": schedule.zone, "extension": extension}
        if stored is None:
            task = TaskRecord(tx.new_id("t", home(tx)), SCHEDULE, "pending", background=True, input=given)
            task.state = {"due": schedule._next(tx.now, tx.now)}
            move(task, "sleep")
            task.sleep = {"until": task.state["due"]}
            tx.put(schedule_key(tx, schedule.name), {"value": self.tree.create(tx, task).id})
        elif stored.input != given:
            task = tx.edit_task(stored.id)
            task.input, task.state = given, {**task.state, "due": schedule._next(tx.now, tx.now)}
            task.sleep = task.sleep and {"until": task.state["due"]}
