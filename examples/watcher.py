"""A watcher that looks at a status page each hour, for good. It is upgraded while it sleeps.

    python examples/watcher.py

Version 1 tells the agent of every change. Version 2 also counts the outages, and so has another state. A fake clock
lets the hours pass; without `clock=`, this is the real thing.
"""

import asyncio
import tempfile
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path

from repertory.actors import Agent, Checkpoint, Extension, Harness, Sleep, Task, TaskContext, TaskHandle, task
from repertory.extensions import Scripted
from repertory.extensions.testing import FakeClock

HOUR = timedelta(hours=1)
Pages = dict[str, str]  # Stands in for the web.


@task(name="watch", state=str)
async def watch_v1(ctx: TaskContext[Pages, str, str], site: str) -> Sleep:
    status = ctx.deps[site]
    news = None if status == ctx.state else lambda tx: tx.submit(f"{site} is {status}.")
    # The news and the new state are one commit, so no crash loses or repeats it.
    return Sleep(HOUR, state=status, commit=news)


@dataclass
class Seen:
    status: str | None = None
    outages: int = 0


def from_v1(old: Checkpoint) -> Checkpoint:
    return replace(old, state={"status": old.state, "outages": int(old.state == "down")})


@task(name="watch", state=Seen, version=2, migrate=from_v1)
async def watch_v2(ctx: TaskContext[Pages, str, Seen], site: str) -> Sleep:
    before, status = ctx.state or Seen(), ctx.deps[site]
    if status == before.status:
        return Sleep(HOUR)
    seen = Seen(status, before.outages + (status == "down"))
    return Sleep(HOUR, state=seen, commit=lambda tx: tx.submit(f"{site} is {status}. Outages: {seen.outages}."))


def deploy(store: Path, watch: Task, pages: Pages, clock: FakeClock) -> Harness[Pages]:
    return Harness(
        store,
        providers={"demo": Scripted(lambda request: f"Heads up: {request.messages[-1].text}")},
        extensions=[Extension("monitoring", tasks=[watch])],
        agent=Agent(model="demo/on-call"),
        deps=pages,
        clock=clock,
    )


async def start_watching(harness: Harness[Pages]) -> TaskHandle:
    """Called at each start-up. The key finds the watcher that is there already."""
    chat = await harness.conversation("on-call")
    return await chat.start("watch", "shop.example", key="shop", background=True)


async def live_through(harness: Harness[Pages], clock: FakeClock, statuses: list[str]) -> None:
    """Plays the world: the page shows each of these for an hour."""
    watcher, chat = await start_watching(harness), await harness.conversation("on-call")
    for status in (None, *statuses):
        if status:
            harness.deps["shop.example"] = status
            clock.advance(HOUR.total_seconds())
        async for frame in chat.watch_tasks():  # Until the agent has answered, and the watcher is asleep again.
            if all((each["sleep"] or {}).get("until", 0) > clock.now() for each in frame.view["tasks"]):
                break
    print(f"Task {watcher.id} sleeps with the state {(await watcher.info()).state!r}.")


async def main(folder: Path) -> None:
    pages, clock = {"shop.example": "up"}, FakeClock()
    async with deploy(folder / "watch.db", watch_v1, pages, clock) as harness:
        await live_through(harness, clock, ["up", "down"])
    print("Deploying version 2.")

    async with deploy(folder / "watch.db", watch_v2, pages, clock) as harness:
        await live_through(harness, clock, ["down", "up", "down"])
        async for entry in (await harness.conversation("on-call")).entries():
            if entry.kind == "assistant":
                print(entry.text)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        asyncio.run(main(Path(temporary)))
