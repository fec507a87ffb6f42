import asyncio

from repertory.actors import Sleep, task
from repertory.extensions.testing import FakeClock
from support.agents import make_harness


@task
async def nap(ctx):
    return "rested" if ctx.wake else Sleep(60)


async def asleep(handle):
    while (await handle.info()).status != "sleeping":
        await asyncio.sleep(0)


async def test_before_resume_a_new_sleep_ends_and_an_old_one_waits(tmp_path):
    clock = FakeClock()
    harness = make_harness(tmp_path / "store.db", tasks=[nap], clock=clock, resume=False)
    async with harness:
        old = await (await harness.root()).start(nap)
        await asleep(old)
    async with harness:
        new = await (await harness.root()).start(nap)
        await asleep(new)
        clock.advance(60)
        assert (await new.wait()).result == "rested"
        assert (await old.info()).status == "sleeping"
        harness.resume()
        assert (await old.wait()).result == "rested"
