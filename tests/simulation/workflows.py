"""Workflows whose input is a random program. However often one reruns, each of its parts must come out the same."""

import asyncio
from collections import Counter, defaultdict

from repertory.actors import HandlerFailed, InboxStalled, RetryPolicy, Unanswered, task

from .bank import Account, random_message
from .trees import Planned
from .world import SIGNAL

BRIEF = {"step": 6, "flaky": 2, "caught": 2, "twice": 1, "sleep": 3, "receive": 3, "ask": 2, "child": 1, "chat": 0.5}
PARTS = {**BRIEF, "fatal": 1.5, "tell": 1.5, "gather": 2, "group": 1, "limited": 1, "race": 2, "hurry": 1.5}
PARTS |= {"finish line": 1}
_NESTING = ("child", "gather", "group", "limited", "race", "hurry", "finish line")


def random_program(world, depth=0):
    return [random_part(world, PARTS, depth) for _ in range(world.luck.randint(1, (5, 2, 1)[depth]))]


def random_part(world, kinds, depth):
    kind = world.pick({name: weight for name, weight in kinds.items() if depth < 2 or name not in _NESTING})
    part = {"kind": kind, "seconds": world.luck.choice((0, 0.005, 0.2, 2, 86400)), "way": world.luck.randrange(4)}
    if kind in ("ask", "tell"):
        part["message"] = random_message(world)
    elif kind == "child":
        part["program"] = random_program(world, depth + 1)
    elif kind in ("gather", "group", "limited"):
        part["programs"] = [random_program(world, depth + 1) for _ in range(world.luck.randint(2, 3))]
    elif kind in _NESTING:
        part["runners"] = [random_part(world, BRIEF, depth + 1) for _ in range(1 if kind == "hurry" else 3)]
    return part


class Runs:
    """What the workflows really did, by task and by place in the program."""

    def __init__(self):
        self.outcomes = defaultdict(dict)
        self.tries = Counter()
        self.places = {}
        """Of each idempotency key."""
        self.keys = {}
        self.finished = set()
        self.heard = set()
        self.hearers = {}

    def stored(self, world, batch):
        """A workflow that completes has heard each signal that it was sent, or still has it."""
        for row in (row for key, row in batch.items() if key.startswith("task/") and row):
            if row["kind"] in FLOWS and row.get("outcome") == "completed":
                memos = {key: memo for key, memo in (dict(world.rows) | batch).items() if row["id"] in key and memo}
                sent = {key.rpartition("/")[2] for key in memos if "/signal/" in key}
                kept = {memo["value"][1] for key, memo in memos.items() if "/mail/" in key}
                world.expect(sent <= kept | self.heard, f"{row['id']} lost the signals {sent - kept - self.heard}")


async def perform(ctx, program):
    world = ctx.deps
    try:
        await Performance(ctx).program(program, "")
    except Exception:
        # A retry does again what failed or was cut short, and that may then come out otherwise.
        outcomes = world.runs.outcomes[ctx.task_id]
        for place in [place for place, (kind, _) in outcomes.items() if kind not in ("step", "flaky", "twice")]:
            del outcomes[place]
        raise


@task
async def flow(ctx, program: list) -> None:
    await perform(ctx, program)


@task(retry=RetryPolicy(retries=1))
async def stubborn_flow(ctx, program: list) -> None:
    await perform(ctx, program)


FLOWS = {each.name: each for each in (flow, stubborn_flow)}


async def note(place, outcome):
    """With other arguments in a rerun, it blocks its task."""


class Performance:
    def __init__(self, ctx):
        self.ctx, self.world, self.runs = ctx, ctx.deps, ctx.deps.runs

    async def program(self, parts, above):
        for number, part in enumerate(parts):
            place = f"{above}/{number}"
            outcome = await self.part(part, place)
            await self.ctx.step(note, place, outcome)
            _, first = self.runs.outcomes[self.ctx.task_id].setdefault(place, (part["kind"], outcome))
            self.world.expect(first == outcome, f"{self.ctx.task_id}{place} gave {first}, and in a rerun {outcome}")
            self.world.exercised[f"part: {part['kind']}"] += 1

    async def part(self, part, place):
        return await getattr(self, part["kind"].replace(" ", "_"))(part, place)

    def effect(self, place, failures=0):
        ctx, world, runs, where = self.ctx, self.world, self.runs, (self.ctx.task_id, place)

        async def act(label):
            key = ctx.idempotency_key
            world.expect(key not in runs.finished, f"the step at {where} ran again after it was stored")
            world.expect(runs.places.setdefault(key, where) == where, f"the step at {where} has another's key")
            if label is not None:
                world.expect(runs.keys.setdefault(where, key) == key, f"the key of the step at {where} changed")
            runs.tries[where] += 1
            failing = runs.tries[where] <= failures
            await world.dawdle()
            if failing:
                raise Planned(place)
            return key

        return act

    async def step(self, part, place, failures=0, retry=None):
        key = await self.ctx.step(self.effect(place, failures), place, retry=retry)
        self.world.expect(self.runs.places[key] == (self.ctx.task_id, place), f"{place} got another step's result")
        self.runs.finished.add(key)
        return key

    async def flaky(self, part, place):
        return await self.step(part, place, part["way"], RetryPolicy(retries=3))

    async def fatal(self, part, place):
        return await self.step(part, place, 1 + part["way"] // 2)

    async def caught(self, part, place):
        try:
            return await self.step(part, place, 1)
        except Planned as error:
            return f"caught {error}"

    async def twice(self, part, place):
        """Steps that only their number tells apart."""

        async def roll():
            key = self.ctx.idempotency_key
            self.world.expect(key not in self.runs.finished, f"a step at {place} ran again after it was stored")
            await self.world.dawdle()
            return key

        if part["way"] % 2:
            keys = await asyncio.gather(*(self.ctx.step(roll, key=place) for _ in range(2)))
        else:
            keys = [await self.ctx.step(roll, key=place) for _ in range(2)]
        self.runs.finished.update(keys)
        self.world.expect(keys[0] != keys[1], f"two steps at {place} had one idempotency key")
        return keys

    async def sleep(self, part, place):
        began = self.runs.keys.setdefault((self.ctx.task_id, place), self.ctx.now())
        seconds = part["seconds"]
        await self.ctx.sleep(seconds)
        self.world.expect(self.ctx.now() >= began + seconds, f"the sleep at {place} ended early")

    async def receive(self, part, place):
        try:
            value = await self.ctx.receive(SIGNAL, part["seconds"] if part["way"] % 2 else None)
        except TimeoutError:
            return "silence"
        self.runs.heard.add(value)
        hearer = self.runs.hearers.setdefault(value, (self.ctx.task_id, place))
        self.world.expect((self.ctx.task_id, value) in self.world.signals_sent, f"{value} was meant for none")
        self.world.expect(hearer == (self.ctx.task_id, place), f"{value} was received at {hearer} and at {place}")
        return value

    async def ask(self, part, place):
        message = part["message"]
        try:
            return await self.ctx.actor(Account, message["to"]).ask(Account.act, message)
        except HandlerFailed:
            if part["way"] == 0 and place.count("/") == 1:
                raise
            return "refused"

    async def tell(self, part, place):
        message = part["message"]
        await self.ctx.actor(Account, message["to"]).tell(Account.act, message, delay=message["delay"])

    async def child(self, part, place):
        child = await self.ctx.start(list(FLOWS)[part["way"] % 2], part["program"])
        try:
            return [child.id, (await child.wait(2 if part["way"] == 3 else None)).outcome]
        except TimeoutError:
            return [child.id, "late"]

    async def chat(self, part, place):
        try:
            return (await (await self.ctx.conversation(key=place)).ask(f"job at {self.ctx.task_id}{place}")).text
        except (Unanswered, InboxStalled):
            return "no answer"

    def branches(self, part, place):
        return [(each, f"{place}/{number}") for number, each in enumerate(part.get("programs") or part["runners"])]

    async def gather(self, part, place):
        await asyncio.gather(*(self.program(*each) for each in self.branches(part, place)))

    async def group(self, part, place):
        try:
            async with asyncio.TaskGroup() as group:
                for each in self.branches(part, place):
                    group.create_task(self.program(*each))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def limited(self, part, place):
        places = asyncio.Semaphore(1 + part["way"] % 2)

        async def in_turn(program, place):
            async with places:
                await self.program(program, place)

        await asyncio.gather(*(in_turn(*each) for each in self.branches(part, place)))

    async def race(self, part, place):
        runners = [asyncio.create_task(self.part(*each)) for each in self.branches(part, place)]
        try:
            done, _ = await asyncio.wait(runners, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for each in runners:
                each.cancel()
        return [[number, each.result()] for number, each in enumerate(runners) if each in done]

    async def hurry(self, part, place):
        try:
            return await asyncio.wait_for(self.part(*self.branches(part, place)[0]), (0.5, 1.5, 1.5, 8)[part["way"]])
        except TimeoutError:
            return "too slow"

    async def finish_line(self, part, place):
        async def numbered(number, runner):
            return [number, await self.part(*runner)]

        runners = [asyncio.create_task(numbered(*each)) for each in enumerate(self.branches(part, place))]
        for each in runners:
            each.add_done_callback(lambda ended: ended.cancelled() or ended.exception())  # As a crash cuts it off.
        order = []
        for each in asyncio.as_completed(runners):
            order += [await each]
        return order
