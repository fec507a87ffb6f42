"""Trees whose leaves all park, at any size."""

import asyncio

from repertory.actors import Call, Done, Sleep, Task, ToolContext, Wait, tool
from repertory.extensions import Subagents

from .agents import make_harness

branch = Task("branch", input=list[int], result=int)
"""Its input is the number of children at each level below it, and its result the size of its tree."""


@branch.phase
async def grow(ctx):
    if not ctx.input:
        return Sleep(signal="go", then=count, commit=lambda tx: tx.append(kind="parked"))
    width, *rest = ctx.input
    children = await ctx.commit(lambda tx: [tx.start(branch, rest) for _ in range(width)], key="children")
    return Wait(children, "fail_fast", then=count)


@branch.phase
async def count(ctx):
    return Done(1 + sum(each.result for each in ctx.wake.value or ()))


@branch.on_abort
async def note(ctx):
    ctx.deps.append(len(ctx.input))


@tool(replay="safe")
async def park(ctx: ToolContext) -> str | Sleep:
    """Wait for a signal."""
    return "bottom" if ctx.wake else Sleep(signal="go", commit=lambda tx: tx.append(kind="parked"))


def delegates_down(request):
    last = request.messages[-1]
    if last.role == "tool":
        return last.text
    return Call("delegate", {"job": str(int(last.text) - 1)}) if int(last.text) else Call("park")


def big_harness(store):
    """`deps` gets the height of each task whose abort handler ran. The input "N" makes a chain of N subagents."""
    extensions = [Subagents(max_depth=1000)]
    return make_harness(store, delegates_down, tools=[park], tasks=[branch], extensions=extensions, deps=[])


async def until_parked(harness, leaves, start):
    parked = asyncio.Queue()
    unsubscribe = harness.subscribe(lambda event: getattr(event, "kind", "") == "parked" and parked.put_nowait(event))
    started = await start
    for _ in range(leaves):
        await parked.get()
    unsubscribe()
    return started


async def wake_all(harness):
    parked = [each.id async for each in harness.sleeping("go")]
    await harness.commit(lambda tx: [tx.signal(each, "go") for each in parked])
