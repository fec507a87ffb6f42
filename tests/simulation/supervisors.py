"""Supervisors over random children, and a foreman who sees each commit."""

from collections import Counter, defaultdict

from repertory.actors import Agent, task
from repertory.extensions import Child, RestartPolicy, Supervisor

from .trees import Planned

MOST_RESTARTS = 2
STRATEGIES = ("one_for_one", "one_for_all", "rest_for_one")


def random_crew(world, depth=0):
    def member():
        kind = world.pick({"worker": 6, "agent": 1, "crew": 0 if depth else 1.5})
        return {
            "tag": world.unique(kind),
            "restart": world.pick({"transient": 5, "permanent": 1, "temporary": 1}),
            "failures": world.pick({0: 4, 1: 3, 9: 1}),
            "seconds": world.luck.choice((0, 0.2, 3, 50)),
            "crew": random_crew(world, depth + 1) if kind == "crew" else None,
        }

    members = [member() for _ in range(world.luck.randint(1, 3))]
    return {"strategy": world.luck.choice(STRATEGIES), "members": members}


@task
async def worker(ctx, member: dict) -> str:
    foreman = ctx.deps.foreman
    await ctx.sleep(member["seconds"])
    if foreman.starts[member["tag"]] <= member["failures"]:
        raise Planned
    return member["tag"]


def _children(crew):
    for each in crew["members"]:
        work, given = worker, each
        if each["crew"]:
            work, given = SUPERVISORS[each["crew"]["strategy"]], each["crew"] | {"tag": each["tag"]}
        elif each["tag"].startswith("agent"):
            work, given = Agent(), each["tag"]
        yield Child(work, given, restart=each["restart"], name=each["tag"])


SUPERVISORS = {
    each: Supervisor(each, _children, strategy=each, policy=RestartPolicy(restarts=MOST_RESTARTS, within=1e12))
    for each in STRATEGIES
}


class Foreman:
    def __init__(self):
        self.starts = Counter()
        self.crews = {}
        self.latest = defaultdict(dict)
        """By supervisor and tag, the id of each child's latest task."""
        self.starts_under = defaultdict(Counter)

    def stored(self, world, batch):
        rows = {row["id"]: row for key, row in sorted(batch.items()) if key.startswith("task/") and row}

        def now(task_id):
            return rows.get(task_id) or world.rows.get(f"task/{task_id}", {"status": "terminal"})

        for row in rows.values():
            old = world.rows.get(f"task/{row['id']}")
            if row["kind"] in SUPERVISORS and not old:
                self.crews[row["id"]] = row["input"]
            elif row["kind"] in SUPERVISORS and "outcome" in old and "outcome" not in row:  # It was retried.
                self.starts_under[row["id"]].clear()
            if row.get("owner") in self.crews and not old:
                self._started(world, row, now)
            if row["kind"] in SUPERVISORS and "outcome" in row and "outcome" not in (old or ()):
                self._ended(world, row, now)

    def _started(self, world, row, now):
        owner, tag = row["owner"], row["input"].get("tag") or row["input"]["path"][-1]
        crew, latest, starts = self.crews[owner], self.latest[owner], self.starts_under[owner]
        member = next(each for each in crew["members"] if each["tag"] == tag)
        if tag in latest:
            last = now(latest[tag])
            world.expect(last["status"] == "terminal", f"{owner} started {tag} beside its last task")
            finished = last.get("outcome") == "completed" and member["restart"] != "permanent"
            world.expect(member["restart"] != "temporary" and not finished, f"{owner} wrongly restarted {tag}")
            world.exercised[f"restart: {crew['strategy']}"] += 1
        latest[tag] = row["id"]
        starts[tag] += 1
        self.starts[tag] += 1
        world.expect(starts[tag] <= 1 + MOST_RESTARTS, f"{owner} restarted {tag} past its limit")

    def _ended(self, world, row, now):
        world.exercised[f"supervisor: {row['outcome']}"] += 1
        if row["outcome"] == "completed":
            for member in self.crews[row["id"]]["members"]:
                last = now(self.latest[row["id"]][member["tag"]])
                due = member["restart"] == "transient" and last.get("outcome") in ("failed", "faulted")
                world.expect(member["restart"] != "permanent" and not due, f"{row['id']} let {member['tag']} lie")
