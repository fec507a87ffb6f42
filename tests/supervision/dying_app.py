"""Runs the inputs in its arguments, each in a conversation, and restarts whenever a tool kills it. Prints a summary."""

import asyncio
import json
import os
import signal
import sys
from collections import Counter
from pathlib import Path

from repertory.actors import Agent, Call, Extension, Harness, ToolContext, tool
from repertory.extensions import Scripted
from support.internals import recovery

LOG = Path("starts.log")
MOST_LIVES = 40


def started(name):
    with LOG.open("a") as log:
        print(name, file=log)


async def die(name):
    started(name)
    await asyncio.sleep(0.01)
    os.kill(os.getpid(), signal.SIGKILL)


@tool(replay="safe")
async def killer() -> str:
    """Kills the process each time that it is rerun."""
    await die("killer")


@tool
async def unsafe_killer() -> str:
    """Kills the process, and the model calls it again."""
    await die("unsafe_killer")


@tool(replay="safe")
async def slow() -> str:
    """Takes longer than a killer does."""
    await asyncio.sleep(0.1)
    return "fine"


@tool(replay="safe")
async def patient(ctx: ToolContext) -> str:
    """Ends only when the killers have."""
    await ctx.deps.wait()
    return "fine"


@tool(replay="safe")
async def inline(ctx: ToolContext) -> str:
    """Awaits a subagent that calls the killer."""
    return (await (await ctx.conversation()).ask("killer", request_id="job")).text


def reply(request):
    if request.messages[-1].role == "user":
        return [Call(name) for name in request.messages[-1].text.split()]
    results = [each.text for each in request.messages if each.role == "tool"]
    return Call("unsafe_killer") if "interrupted" in results[-1] and len(results) < 7 else " | ".join(results)


async def live(inputs):
    harness = Harness(
        "app.db",
        providers={"test": Scripted(reply)},
        extensions=[Extension("app", tools=[killer, unsafe_killer, slow, patient, inline])],
        agent=Agent(model="test/model"),
        deps=asyncio.Event(),
        on_report=lambda report: started(f"report {report.kind}"),
    )
    async with harness:
        chats = [await harness.conversation(str(number)) for number in range(len(inputs))]
        pairs = list(zip(chats, inputs, strict=True))
        await harness.commit(lambda tx: [tx.submit(text, conversation=chat, request_id="r") for chat, text in pairs])
        await asyncio.gather(*(chat.idle() for chat, text in pairs if "patient" not in text))
        harness.deps.set()
        await asyncio.gather(*(chat.idle() for chat in chats))
        results = [[e.error or e.text async for e in chat.entries() if e.kind == "tool_result"] for chat in chats]
    print(json.dumps({"results": results, "starts": Counter(LOG.read_text().splitlines())}), flush=True)


if __name__ == "__main__":
    recovery.PROBATION_SECONDS = float(sys.argv[1])
    for _ in range(MOST_LIVES):
        if (child := os.fork()) == 0:
            signal.alarm(60)
            asyncio.run(live(sys.argv[2:]))
            sys.exit()
        if (code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
            sys.exit(code)
    sys.exit(f"Still dying after {MOST_LIVES} lives.")
