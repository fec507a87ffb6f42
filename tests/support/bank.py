"""A bank of actors, for servers and clusters, in the test's process or in others that can be killed."""

import asyncio
import os
from dataclasses import dataclass, field
from datetime import date

from repertory.actors import Actor, Extension, Schedule, ToolContext, ToolError, handler, task, tool
from support.agents import make_harness

APP = "from support.bank import served\nharness = served()\n"


@dataclass
class Balance:
    cents: int = 0
    log: list[str] = field(default_factory=list)


@dataclass
class Slip:
    day: date
    cents: int


class Account(Actor[Balance]):
    @handler
    async def deposit(self, cents: int, note: str = "") -> int:
        """Adds to the balance."""
        self.state.cents += cents
        self.state.log += [note] if note else []
        return self.state.cents

    @handler
    async def book(self, slip: Slip) -> Slip:
        return Slip(slip.day, await self.deposit(slip.cents))

    @handler
    async def send(self, to: str, cents: int, note: str = "", after: float = 0) -> None:
        self.state.cents -= cents
        await self.ctx.actor(Account, to).tell(Account.deposit, cents, note, delay=after)

    @handler
    async def withdraw(self, cents: int) -> int:
        if cents > self.state.cents:
            raise ToolError("The balance is too low.")
        self.state.cents -= cents
        return cents

    @handler
    async def collect(self, source: str, cents: int, note: str = "") -> int:
        return await self.deposit(await self.ctx.actor(Account, source).ask(Account.withdraw, cents), note)

    @handler
    async def spray(self, to: str, notes: list[str]) -> None:
        for note in notes:
            await self.ctx.actor(Account, to).tell(Account.deposit, 0, note)

    @handler
    async def relay(self, path: list[str], hold: bool = False) -> int:
        if hold:
            await self.ctx.deps.wait()
        self.state.log.append("relayed")
        return await self.ctx.actor(Account, path[0]).ask(Account.relay, path[1:]) + 1 if path else 0

    @handler
    async def leak(self) -> None:
        raise ConnectionError("password=hunter2")

    @handler
    async def sender(self) -> dict:
        return dict(self.ctx.metadata)

    @handler
    async def chat(self, words: str) -> str:
        chat = await self.ctx.conversation()
        await chat.ask(words)
        return chat.id


@tool(replay="safe")
async def credit(ctx: ToolContext, key: str) -> int:
    """Pays a cent in."""
    return await ctx.actor(Account, key).ask(Account.deposit, 1)


@task
async def tick(ctx) -> None:
    await ctx.actor(Account, "clock").tell(Account.deposit, 0, repr(ctx.wake.value))


def bank(store="memory:", *, schedules=(), tools=(), **options):
    extension = Extension("bank", actors=[Account], tasks=[tick], schedules=schedules)
    return make_harness(store, extensions=[extension], tools=[credit, *tools], **options)


def served():
    every = os.environ.get("TICK")
    return bank(os.environ["STORE"], lock_timeout=30, schedules=[Schedule("tick", float(every), tick)] if every else ())


async def settled(client):
    """Partitions are listed one after another, so a message on its way can slip past a single look."""
    quiet = 0
    async with asyncio.timeout(60):
        while quiet < 3:
            quiet = (
                0
                if any(node.task.kind != "repertory.schedule" for node in await client.inspect(limit=2))
                else quiet + 1
            )
            await asyncio.sleep(0.02)


class Tellers:
    """Move money about through whichever client answers, and note what each account is then due."""

    def __init__(self, clients, accounts=12, opening=1_000_000):
        self.clients, self.opening, self.done = clients, opening, 0
        self.keys = [f"account-{number}" for number in range(accounts)]
        self.due = {key: Balance(opening) for key in self.keys}

    async def call(self, turn, key, verb, *arguments, request_id):
        for number in range(turn, turn + 10_000):
            account = self.clients[number % len(self.clients)].actor(Account, key)
            try:
                return await getattr(account, verb)(*arguments, request_id=request_id)
            except ConnectionError:
                await asyncio.sleep(0.05)
        raise AssertionError

    async def open(self):
        for key in self.keys:
            await self.call(0, key, "ask", Account.deposit, self.opening, request_id="opening")

    async def work(self, teller, random, stop):
        """Asks go only to later accounts, so that they form no circle."""
        turn = 0
        while not stop.is_set():
            turn, cents = turn + 1, random.randint(1, 99)
            note, (first, second) = f"{teller} {turn}", sorted(random.sample(self.keys, 2))
            if random.random() < 0.3:
                source, target = second, first
                await self.call(turn, target, "ask", Account.collect, source, cents, note, request_id=note)
            else:
                source, target = random.sample([first, second], 2)
                await self.call(turn, source, "tell", Account.send, target, cents, note, request_id=note)
            self.due[source].cents -= cents
            self.due[target].cents += cents
            self.due[target].log.append(note)
            self.done += 1
            await asyncio.sleep(0.005)

    async def audit(self, client):
        """Once nothing is under way: each transfer has arrived once."""
        found = {key: await client.actor(Account, key).state() for key in self.keys}
        assert sum(each.cents for each in found.values()) == self.opening * len(self.keys), "The total has changed."
        for key, due in self.due.items():
            assert (found[key].cents, sorted(found[key].log)) == (due.cents, sorted(due.log)), key
