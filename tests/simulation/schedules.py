"""Schedules that a deploy changes or removes, and a timekeeper who sees each commit."""

from repertory.actors import Extension, Schedule, task

from .trees import Planned

NAMES = ("often", "rarely")
SCHEDULE = "repertory.schedule"
_LATE_SECONDS = 60


@task
async def chore(ctx, name: str) -> None:
    world = ctx.deps
    await ctx.sleep(await ctx.step(_choose, world))
    if world.chance(0.2):
        raise Planned


async def _choose(world):
    return world.luck.choice((0, 1, 25))


class Timekeeper:
    def __init__(self, world):
        self.wanted = world.chance(0.3)
        self.schedules = {}
        self.rounds = set()
        self.rung_by_hand = {}

    def extension(self, world):
        """Each opening may be a deploy."""
        luck = world.luck
        self.schedules = {
            name: Schedule(
                name,
                luck.choice(times),
                chore,
                name,
                missed=luck.choice(("once", "skip")),
                overlap=luck.choice(("skip", "allow")),
            )
            for name, times in zip(NAMES, ((10, 10, 20), ("* * * * *", 45)), strict=True)
            if self.wanted and world.chance(0.8)
        }
        return Extension("chores", tasks=[chore], schedules=self.schedules.values())

    def stored(self, world, batch):
        rows = [row for key, row in batch.items() if key.startswith("task/") and row]
        started = [row for row in rows if row["kind"] == chore.name and f"task/{row['id']}" not in world.rows]
        by_hand = {
            memo["value"] for key, memo in batch.items() if key.startswith("memo/t") and "/request/" in key and memo
        }
        rounds = [(row["input"], row["wake"]["value"]) for row in started if row["id"] not in by_hand]
        for each in rounds:
            world.expect(each not in self.rounds, f"the round {each} rang twice")
            world.expect(each[1] <= world.trial.clock.now(), f"the round {each} rang early")
            self.rounds.add(each)
        for row in rows:
            old = world.rows.get(f"task/{row['id']}")
            is_unchanged = row["kind"] == SCHEDULE and old and "input" in row and row["input"] == old["input"]
            if is_unchanged and row["state"]["due"] != old["state"]["due"] and len(rows) == 1 + len(rounds):
                self._check_ring(world, old, row, (row["input"]["name"], old["state"]["due"]) in rounds)

    def _check_ring(self, world, old, new, rang):
        """Only for a commit that holds nothing else, which might have come before it or after."""
        schedule, state = self.schedules[new["input"]["name"]], old["state"]
        if state.get("paused") != new["state"].get("paused"):
            return
        last = world.rows.get(f"task/{state.get('round')}", {"status": "terminal"})
        reasons = {
            "paused": state.get("paused"),
            "overlap": schedule.overlap == "skip" and last["status"] != "terminal",
            "missed": schedule.missed == "skip" and world.trial.clock.now() - state["due"] > _LATE_SECONDS,
        }
        reason = next((name for name, holds in reasons.items() if holds), "rang")
        world.expect(rang == (reason == "rang"), f"{old} is {reason}, and a round {'began' if rang else 'did not'}")
        world.exercised[f"round: {reason}"] += 1

    async def check_opening(self, harness):
        listed = {each.name: each.when async for each in harness.schedules()}
        assert listed == {name: each.when for name, each in self.schedules.items()}, f"The schedules are {listed}"
