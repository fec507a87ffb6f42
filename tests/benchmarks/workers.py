"""What isolated tools cost, and how soon their failures are noticed. Prints one JSON line.

    python tests/benchmarks/workers.py [--machines]

With --machines it also loses workers in network namespaces, which takes root.
"""

import argparse
import asyncio
import json
import logging
import os
import signal
import statistics
import sys
import time
from pathlib import Path
from subprocess import DEVNULL

sys.path.insert(0, str(Path(__file__).parents[1]))

from repertory.actors import ToolContext, Workers, tool
from support.agents import make_harness
from support.isolation import Printed, marked_processes, result_of
from support.namespaces import Network

SECRET = "a secret for this benchmark"


def nothing() -> str:
    return ""


@tool(isolation="process")
def burn() -> list[float]:
    began, used = time.time(), time.process_time()
    while time.process_time() < used + 1:
        pass
    return [began, time.time()]


def stay(ctx: ToolContext):
    ctx.print(os.getpid())
    time.sleep(600)


async def seconds(work):
    began = time.perf_counter()
    await work
    return time.perf_counter() - began


async def median_ms(times, measure):
    return round(1000 * statistics.median([await measure() for _ in range(times)]), 1)


def megabytes(pids):
    rollups = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    return round(sum(int(text.split("Pss:")[1].split()[0]) for text in rollups) / 1024)


async def locally():
    os.environ["MARK"] = mark = f"benchmark-{os.getpid()}"
    tools = [tool(nothing, name="inside"), tool(nothing, isolation="process"), tool(stay, isolation="process"), burn]
    async with make_harness(tools=tools) as harness:
        printed = Printed(harness)

        async def stop(how):
            chat = await harness.conversation()
            submission = await chat.submit("stay")
            pid = await printed.pid()
            if how == "abort":
                return await seconds(chat.abort())
            os.kill(pid, signal.SIGKILL)
            return await seconds(submission.wait())

        figures = {"first_run_s": round(await seconds(result_of(harness, "nothing")), 2)}
        figures["run_in_process_ms"] = await median_ms(200, lambda: seconds(result_of(harness, "inside")))
        figures["run_isolated_ms"] = await median_ms(200, lambda: seconds(result_of(harness, "nothing")))
        figures["pool_of_one_mb"] = megabytes(marked_processes(mark))
        burnt = await asyncio.gather(result_of(harness, "burn"), result_of(harness, "burn"))
        moments = [moment for each in burnt for moment in json.loads(each.text)]
        figures["cores_of_two_tools"] = round(2 / (max(moments) - min(moments)), 2)
        figures["pool_of_two_mb"] = megabytes(marked_processes(mark))
        figures["abort_ms"] = await median_ms(20, lambda: stop("abort"))
        figures["death_to_answer_ms"] = await median_ms(20, lambda: stop("kill"))
    return figures


async def on_machines(network):
    losses = {
        "killed": lambda machine: machine.signal(signal.SIGKILL),
        "frozen": lambda machine: machine.signal(signal.SIGSTOP),
        "cut": lambda machine: machine.cut(),
    }
    figures = {}
    with network.machine().entered() as home:
        workers = Workers(processes=0, listen=f"{home.address}:7420", secret=SECRET)
        async with make_harness(tools=[tool(stay, isolation="process")], workers=workers) as harness:
            printed = Printed(harness)
            for fate, lose in losses.items():
                machine, variables = network.machine(), {**os.environ, "REPERTORY_WORKER_SECRET": SECRET}
                command = (sys.executable, "-m", "repertory.hosts.cli", "worker", workers.listen)
                machine.start(*command, env=variables, stderr=DEVNULL)
                call = asyncio.create_task(result_of(harness, "stay"))
                await printed.next()
                lose(machine)
                figures[f"{fate}_noticed_s"] = round(await seconds(call), 2)
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--machines", action="store_true")
    arguments = parser.parse_args()
    logging.disable()
    figures = {"load": round(os.getloadavg()[0], 1), **asyncio.run(locally())}
    if arguments.machines:
        with Network() as network:
            figures |= asyncio.run(on_machines(network))
    print(json.dumps(figures))
