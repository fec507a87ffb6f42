"""The same simulation on a bad day. Each of these is a scenario, to pass in place of `simulation`."""

import asyncio
from collections.abc import Mapping
from types import SimpleNamespace

from repertory.actors import Agent, Call, Extension, Inspection, Sleep, task, tool
from repertory.extensions import Scripted
from repertory.storage import MemoryStorage, StorageCorrupt

from .scenario import EXERCISED, simulation
from .world import SIGNAL


async def with_a_tiny_cache(trial):
    """Nearly every read of every change waits for the store."""
    await simulation(Altered(trial, cache_bytes=0))


async def with_a_damaged_row(trial):
    """A bystander has all kinds of work under way, and one of its rows is damaged. The others keep every promise."""
    store = trial._store = DamagedStore()
    await trial.run(start_bystander, providers=PROVIDERS, extensions=[BYSTANDER])
    rows = trial._witness.rows
    number = rows["name/bystander"][1:]
    own = sorted(key for key in rows if number in key)
    family = trial.random.choice([*sorted({key.partition("/")[0] for key in own}), "task", "task", "conversation"])
    store.damaged = trial.random.choice([key for key in own if key.startswith(f"{family}/")])
    EXERCISED[f"damaged: {family}"] += 1
    await simulation(BesideDamage(trial, number))


@task
async def remind(ctx, seconds: float):
    return None if ctx.wake else Sleep(seconds, signal=SIGNAL)


@tool(replay="safe")
async def nap() -> str:
    """Takes a while."""
    await asyncio.sleep(0.5)
    return "rested"


async def model(request):
    await asyncio.sleep(1)
    return "Done." if request.messages[-1].role == "tool" else Call("nap")


PROVIDERS = {"bystander": Scripted(model)}
BYSTANDER = Extension("bystander", tools=[nap], tasks=[remind])


async def start_bystander(harness):
    chat = await harness.conversation("bystander", agent=Agent("bystander/model", extensions=[BYSTANDER]))
    for seconds in (2, 20):
        await chat.start(remind, seconds, key=str(seconds), background=True)
    for text in ("first", "second"):
        await chat.submit(text, request_id=text)
    await asyncio.sleep(1.2)
    await harness.close(0)


class Altered:
    """A trial whose harnesses have other options."""

    def __init__(self, trial, **options):
        self._trial, self._options = trial, options

    def __getattr__(self, name):
        return getattr(self._trial, name)

    async def run(self, app, **options):
        return await self._trial.run(app, **options | self._options)


class BesideDamage(Altered):
    """A trial as the others see it: neither the clients nor the oracle know of the bystander."""

    def __init__(self, trial, number):
        super().__init__(trial)
        self._number = number
        self._witness = SimpleNamespace(rows=RowsWithout(trial._witness.rows, number))
        fail, verify, store = trial._fail, trial._verify, trial._store

        async def verify_as_if_restored():
            damaged, store.damaged = store.damaged, None
            await verify()
            store.damaged = damaged

        async def never(harness):
            return False

        trial._fail = lambda error: None if isinstance(error.__cause__, StorageCorrupt) else fail(error)
        trial._verify = verify_as_if_restored
        trial._is_working = never  # The simulation itself waits for the others' work to end.

    @property
    def reports(self):
        return [each for each in self._trial.reports if self._number not in (each.task_id or "")]

    async def run(self, app, *, providers, extensions, **options):
        async def beside(harness):
            kind, number = type(harness), self._number

            async def inspect():
                return Inspection(each for each in await kind.inspect(harness) if number not in each.task.id)

            harness.inspect = inspect
            harness.conversations = lambda: (
                each async for each in kind.conversations(harness) if number not in each.id
            )
            return await app(harness)

        return await super().run(
            beside, providers=providers | PROVIDERS, extensions=[BYSTANDER, *extensions], **options
        )


class RowsWithout(Mapping):
    def __init__(self, rows, number):
        self._rows, self._number = rows, number

    def __getitem__(self, key):
        if self._number in key:
            raise KeyError(key)
        return self._rows[key]

    def __iter__(self):
        return (key for key in self._rows if self._number not in key)

    def __len__(self):
        return sum(1 for _ in self)


class DamagedStore(MemoryStorage):
    """Reads that reach the damaged row fail, until it is written again."""

    damaged = None

    async def get(self, keys):
        self._check(key for key in keys if key in self._rows)
        return await super().get(keys)

    async def scan(self, start, stop, limit, *, reverse=False):
        rows = await super().scan(start, stop, limit, reverse=reverse)
        self._check(key for key, _ in rows)
        return rows

    async def commit(self, batch):
        await super().commit(batch)
        if self.damaged in batch:
            self.damaged = None

    def _check(self, keys):
        if self.damaged in keys:
            raise StorageCorrupt(f"The row {self.damaged} does not match its checksum.", self.damaged)
