"""A watcher that looks at a status page each hour, for good. It is upgraded between two looks.

    python examples/watcher.py

Version 1 tells the agent of every change. Version 2 also counts the outages, and so has another state. A fake clock
lets the hours pass; without `clock=`, this is the real thing.
"""

import asyncio
import tempfile
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from repertory.actors import Actor, Agent, Extension, Harness, Schedule, TaskContext, handler, task
from repertory.extensions import Scripted
from repertory.extensions.testing import FakeClock

HOUR, SHOP = timedelta(hours=1), "shop.example"


@task
async def look(ctx: TaskContext, site: str) -> None:
    await ctx.actor("Site", site).tell("saw", await ctx.step(ctx.deps.get, site))  # `deps` stands in for the web.


class SiteV1(Actor[str], name="Site"):
    @handler
    async def saw(self, status: str) -> None:
        if status != self.state:
            self.state = status
            await self.ctx.submit("on-call", f"{self.key} is {status}.")  # Once, whenever the process dies.


@dataclass
class Seen:
    status: str = ""
    outages: int = 0


class SiteV2(Actor[Seen], name="Site", version=2, migrate=lambda old, _: Seen(old, int(old == "down"))):
    @handler
    async def saw(self, status: str) -> None:
        if status != self.state.status:
            self.state = Seen(status, self.state.outages + (status == "down"))
            await self.ctx.submit("on-call", f"{self.key} is {status}. Outages: {self.state.outages}.")


async def deploy(store: Path, site: type[Actor], clock: FakeClock, statuses: list[str]) -> list[str]:
    """Runs one version, while the page shows each of the statuses for an hour. Returns all that the agent has said."""
    async with Harness(
        store,
        providers={"demo": Scripted(lambda request: f"Heads up: {request.messages[-1].text}")},
        extensions=[Extension("monitoring", actors=[site], schedules=[Schedule("shop", HOUR, look, SHOP)])],
        agent=Agent(model="demo/on-call"),
        deps={SHOP: "up"},
        clock=clock,
    ) as harness:
        chat = await harness.conversation("on-call")
        await harness.schedule("shop").ring(request_id="first look")  # The rest follow each hour.
        for status in statuses:
            harness.deps[SHOP] = status
            await clock.elapse(harness, HOUR)
        print(f"The state of {SHOP} is {await harness.actor(site, SHOP).state()!r}.")
        return [entry.text async for entry in chat.entries() if entry.kind == "assistant"]


async def main(folder: Path) -> None:
    await deploy(folder / "watch.db", SiteV1, clock := FakeClock(), ["up", "down"])
    print("Deploying version 2.")
    print(*await deploy(folder / "watch.db", SiteV2, clock, ["down", "up", "down"]), sep="\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        asyncio.run(main(Path(temporary)))
