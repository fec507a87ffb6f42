"""Users' actors: accounts whose messages do anything at random, and a bookkeeper who sees each commit."""

from collections import defaultdict
from dataclasses import dataclass, field

from repertory.actors import Actor, HandlerFailed, InboxStalled, RetryPolicy, SelfWait, Unanswered, handler

from .trees import Planned

KEYS = ("ada", "bob", "cy")
MESSAGE = "repertory.message"


def random_message(world, depth=0):
    def further(share):
        return random_message(world, depth + 1) if depth < 2 and world.chance(share) else None

    return {
        "tag": world.unique("message"),
        "to": world.luck.choice(KEYS),
        "delay": world.luck.choice((None, None, None, 0.01, 3, 86400)),
        "work": world.pick({"none": 4, "step": 2, "nap": 1, "chat": 0.3}),
        "failures": world.pick({0: 8, 1: 1, 2: 1}),
        "asks": further(0.3),
        "tells": [each for each in (further(0.4), further(0.15)) if each],
    }


@dataclass
class Book:
    tags: list[str] = field(default_factory=list)


class Account(Actor[Book], retry=RetryPolicy(retries=1)):
    @handler
    async def act(self, message: dict) -> list[str]:
        ctx, world, tag = self.ctx, self.ctx.deps, message["tag"]
        keeper = world.bookkeeper
        if keeper.is_undecided(world, ctx.task_id):
            expected = keeper.books[self.key]
            world.expect(self.state.tags == expected, f"{self.key} has {self.state.tags}, and handled {expected}")
        self.state.tags.append(tag)
        for each in message["tells"]:
            await ctx.actor(Account, each["to"]).tell(Account.act, each, delay=each["delay"])
        await self._work(message)
        if (asked := message["asks"]) is not None:
            try:
                reply = await ctx.actor(Account, asked["to"]).ask(Account.act, asked)
                world.expect(reply[-1] == asked["tag"], f"{asked['tag']} got the reply {reply}")
            except (SelfWait, HandlerFailed) as error:
                world.exercised[f"ask in a handler: {type(error).__name__}"] += 1
        keeper.tries[tag] += 1
        if keeper.tries[tag] <= message["failures"]:
            raise Planned
        return self.state.tags

    async def _work(self, message):
        ctx, world = self.ctx, self.ctx.deps

        async def pay():
            world.expect(ctx.idempotency_key not in world.runs.finished, f"{ctx.task_id} ran a stored step again")
            await world.dawdle()
            return ctx.idempotency_key

        await world.dawdle()
        if message["work"] == "step":
            world.runs.finished.add(await ctx.step(pay))
        elif message["work"] == "nap":
            await ctx.sleep(2)
        elif message["work"] == "chat":
            try:
                await (await ctx.conversation()).ask(f"job of {ctx.task_id}")
            except (Unanswered, InboxStalled, SelfWait):  # The agent may ask this very account.
                world.exercised["actor's agent: unanswered"] += 1


class Bookkeeper:
    """Works out from the commits alone what each account must hold."""

    def __init__(self):
        self.books = defaultdict(list)
        self.tries = defaultdict(int)
        self.letters = {}
        """By the id of its task, each message that was stored."""
        self.admitted = defaultdict(list)
        """Those ids, by the tag."""
        self.teller = {}
        self.deletions = defaultdict(int)
        self.epochs = {}
        self.acknowledged = set()
        self.dropped = set()

    def is_undecided(self, world, task_id):
        row = world.rows.get(f"task/{task_id}", {"abort": True})
        return "outcome" not in row and "abort" not in row

    def stored(self, world, batch):
        rows = [row for key, row in sorted(batch.items()) if key.startswith("task/") and row and row["kind"] == MESSAGE]
        new = [row for row in rows if row["id"] not in self.letters]
        self.letters |= {row["id"]: row["input"] for row in new}
        due = set()
        for row in rows:
            if "outcome" in row and "outcome" not in world.rows.get(f"task/{row['id']}", ()):
                due |= self._decided(world, row, self.letters[row["id"]])
        for row in new:
            if message := row["input"]["arguments"].get("message"):
                self._admitted(world, row, message, due)
        world.expect(not due, f"{due} did not leave with the commit of the handler that told them")

    def _decided(self, world, row, letter):
        """Returns the tags of the messages that must leave with this commit."""
        key, message = letter["key"], letter["arguments"].get("message")
        world.exercised[f"{'message' if message else 'deletion'}: {row['outcome']}"] += 1
        is_dead = row["outcome"] == "faulted" and letter["told"]
        world.expect(row.get("dead_letter", False) == is_dead, f"{row} is wrongly a dead letter, or none")
        if row["outcome"] != "completed":
            return set()
        if message is None:
            self.books[key] = []
            return set()
        self.books[key].append(message["tag"])
        world.expect(row["result"] == self.books[key], f"{key} replied {row['result']}, and handled {self.books[key]}")
        return {each["tag"] for each in message["tells"]}

    def _admitted(self, world, row, message, due):
        tag = message["tag"]
        self.teller |= dict.fromkeys((each["tag"] for each in message["tells"]), tag)
        if tag in self.teller:
            world.expect(tag in due, f"{tag} left without the commit of the handler that told it")
            due.discard(tag)
        self.admitted[tag].append(row["id"])

    async def check_the_end(self, world, harness):
        for key in KEYS:
            held = (await harness.actor(Account, key).state()).tags
            assert held == self.books[key], f"{key} has {held}, and handled {self.books[key]}"
        assert self.acknowledged <= self.admitted.keys(), f"{self.acknowledged - self.admitted.keys()} were lost"
        assert not [each async for each in harness.actors() if each.task_id or each.queued]
        rows = [row for key, row in sorted(world.rows.items()) if key.startswith("task/") and row["kind"] == MESSAGE]
        dead = [row["id"] for row in rows if row.get("dead_letter")]
        assert [each.id async for each in harness.dead_letters()] == dead
