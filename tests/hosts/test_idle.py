import subprocess
import sys
from datetime import datetime

from repertory.actors import Agent, Sleep, ToolContext, task, tool
from repertory.extensions import Approvals
from repertory.extensions.testing import FakeClock
from support.agents import Gate, make_harness, transcript
from support.paths import PYTHONPATH


@tool(replay="safe")
async def nap(ctx: ToolContext) -> object:
    return "Awake." if ctx.wake else Sleep(3600)


async def test_a_store_is_carried_by_hosts_that_each_stop_when_idle(tmp_path):
    clock = FakeClock()
    began = clock.now()
    async with make_harness(tmp_path / "a.db", tools=[nap], clock=clock) as harness:
        await (await harness.root()).submit("nap")
        assert (await harness.run_until_idle()).timestamp() == began + 3600
    async with make_harness(tmp_path / "a.db", tools=[nap], clock=FakeClock(began + 3600), resume=False) as harness:
        assert await harness.run_until_idle() is None
        assert (await transcript(await harness.root()))[-1] == ("assistant", "got: Awake.")


async def test_what_waits_for_a_person_or_for_code_is_idle():
    @task
    async def await_answer(ctx):
        await (await ctx.conversation()).ask("nap")

    async with make_harness(tools=[nap], tasks=[await_answer], extensions=[Approvals([nap])]) as harness:
        await (await harness.root()).start(await_answer)
        await (await harness.conversation(agent=Agent("missing/model"))).submit("Hello.")
        assert await harness.run_until_idle() is None
        assert len(await Approvals.pending(harness)) == 1


async def test_at_the_timeout_work_is_due_at_once():
    gate, clock = Gate(), FakeClock()
    async with make_harness(reply=lambda request: gate.wait(), clock=clock) as harness:
        await (await harness.root()).submit("Hello.")
        assert (await harness.run_until_idle(timeout=0.05)).timestamp() == clock.now()


APP = """
from repertory.actors import Sleep, task
from support.agents import make_harness

@task
async def later(ctx):
    return Sleep(deadline=4e9)

harness = make_harness("a.db", tasks=[later])
"""


async def test_tick_does_the_due_work_and_prints_the_next_time(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    async with make_harness(tmp_path / "a.db") as harness:
        await (await harness.root()).start("later")
    command = [sys.executable, "-m", "repertory.hosts.cli", "tick", "app:harness"]
    printed = subprocess.check_output(command, cwd=tmp_path, env={"PYTHONPATH": PYTHONPATH})
    assert datetime.fromisoformat(printed.decode().strip()).timestamp() == 4e9
