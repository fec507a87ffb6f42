"""One seed's whole life: clients act, the harness is restarted under them, and at the end all must be accounted for."""

import asyncio
import contextlib
from collections import Counter
from functools import partial

from repertory.actors import Agent, CompactionPolicy, HarnessClosed, InboxStalled, RetryPolicy
from repertory.extensions import Approvals

from . import audit
from .agents import extensions, model
from .bank import Bookkeeper
from .clients import Client, answer_approval, send_signal
from .schedules import Timekeeper
from .supervisors import Foreman
from .workflows import FLOWS, Runs
from .world import SIGNAL, World

EXERCISED = Counter()

RATES = (0.02, 0.1, 0.25, 0.5)

_MOST_ROUNDS = 100


async def simulation(trial):
    world = World(trial, EXERCISED)
    luck = world.luck
    world.runs, world.bookkeeper, world.timekeeper = Runs(), Bookkeeper(), Timekeeper(world)
    world.foreman = Foreman()
    keepers = (world.runs, world.bookkeeper, world.timekeeper, world.foreman)
    world.follow_commits([*(each.stored for each in keepers), audit.check_commit])
    lasting = extensions(world)
    clients = [Client(world) for _ in range(luck.randint(1, 3))]
    options = {
        "providers": {"random": model(world)},
        "agent": Agent(model="random/model"),
        "deps": world,
        "retry": RetryPolicy(retries=2),
        "compaction": CompactionPolicy(keep_tokens=luck.choice((0, 30, 200))),
        "continue_after_failure": world.chance(0.3),
        "max_active_runs": world.run_cap,
        "restart_limit": luck.choice((2, 5, 1000, 1000)),
        "cache_bytes": luck.choice((0, 20_000, 32 << 20)),
        "resume": False,
    }

    try:
        finished = False
        while not finished:
            deployed = [*lasting, world.timekeeper.extension(world)]
            finished = await trial.run(partial(serve, world, clients), extensions=deployed, **options)
    finally:
        assert not world.faults, world.faults


async def serve(world, clients, harness):
    """Returns False if a client closed the harness before the end."""
    audit.check_acknowledged(world)
    if harness not in world.watched:  # The app also starts again on the same harness, after a rejection.
        world.watched.append(harness)
        audit.watch(world, harness)
        for screen in world.screens:
            screen.attach(harness)
    await world.timekeeper.check_opening(harness)
    await world.dawdle()
    await harness.resume()
    acting = [asyncio.create_task(each.act(harness)) for each in clients]
    try:
        for each in acting:
            with contextlib.suppress(HarnessClosed):
                await each
    finally:
        for each in acting:
            each.cancel()
    if harness.is_open and world.timekeeper.schedules:  # They would ring for ever, so a deploy removes them.
        await asyncio.sleep(world.luck.choice((0, 30, 70)))
        world.timekeeper.wanted = False
        await harness.close(0)
    if not harness.is_open:
        await asyncio.sleep(world.luck.choice((0, 0, 100)))
        return False
    await run_out(world, harness)
    await audit.check_the_end(world, harness)
    return True


async def run_out(world, harness):
    """Gives all remaining work what it waits for. A task that is still there after that would never have ended."""
    for _ in range(_MOST_ROUNDS):
        await asyncio.sleep(world.luck.choice((0.01, 3, 200, 100_000)))
        live = [each for each in await harness.inspect() if each.task.status != "terminal"]
        assert not any(each.task.blocked for each in live), await harness.inspect()
        if await is_at_rest(world):
            audit.check_at_rest(world, harness)
            for screen in world.screens:
                await screen.check(harness)
        for task in (each.task for each in live):
            if task.kind in FLOWS or (task.sleep and task.sleep.get("signal") == SIGNAL):
                await send_signal(world, harness, task.id, world.unique("signal"))
        for approval in await Approvals.pending(harness):
            await answer_approval(world, harness, approval, allow=world.chance(0.7))
        if (
            not live
            and not await free_stalled(world, harness)
            and not any(key.startswith("live/") for key in world.rows)
        ):
            return
    raise AssertionError(f"This work never ends:\n{await harness.inspect()}")


async def is_at_rest(world):
    commits = world.trial.commits
    await asyncio.sleep(6)  # Longer than cancelled code may take.
    return commits == world.trial.commits and not any(key.startswith("ready/") for key in world.rows)


async def free_stalled(world, harness):
    """Inputs that a failed run left queued must say so, and go on when someone acts."""
    stalled = [each async for each in harness.conversations() if each.queued and not each.run_id]
    for info in stalled:
        chat = await harness.conversation(info.id)
        for oldest in (await chat.inbox())[:1]:
            with contextlib.suppress(InboxStalled):
                await oldest.wait()
                continue
            world.exercised["stalled"] += 1
            await (chat.submit(world.unique("again")) if world.chance(0.3) else oldest.withdraw())
    return bool(stalled)
