"""A small app for storage tests: the message "TOOL ARGUMENT" calls that tool, and the answer repeats its result."""

import asyncio

from repertory.actors import Agent, Call, Extension, Harness, Sleep, ToolContext, tool
from repertory.extensions import Scripted
from repertory.storage.protocol import pages


@tool(replay="safe")
async def approve(ctx: ToolContext, text: str) -> str | Sleep:
    """Ask a person."""
    if ctx.wake is None:
        ctx.deps.put_nowait(ctx.task_id)
        return Sleep(signal="reply")
    return f"{text}: {ctx.wake.value}"


@tool(replay="safe")
async def delegate(ctx: ToolContext, text: str) -> str:
    """Hand a job to a subagent."""
    child = await ctx.conversation()
    return (await child.ask(text, request_id=ctx.idempotency_key)).text


def reply(request):
    last = request.messages[-1]
    name, _, text = last.text.partition(" ")
    if last.role == "user" and any(spec.name == name for spec in request.tools):
        return Call(name, {"text": text})
    return last.text


def office(store, *tools, asked=None, **options):
    """The id of each task that waits for a person is put on the queue `asked`."""
    return Harness(
        store,
        providers={"fake": Scripted(reply)},
        extensions=[Extension("office", tools=[approve, delegate, *tools])],
        agent=Agent(model="fake/model"),
        deps=asked or asyncio.Queue(),
        **options,
    )


async def parked(store, task_id):
    """Returns once the task's sleep is stored."""
    while not (await store.get([f"signal/reply/{task_id}"]))[0]:
        await asyncio.sleep(0.002)


async def rows_of(store):
    return {key: body async for page in pages(store, "") for key, body in page}
