"""Small harnesses for tests."""

import asyncio

from repertory.actors import Agent, Call, Extension, Harness, RetryPolicy
from repertory.extensions import Scripted


def calls_named_tools(request):
    """Answers "a b" by calling the tools a and b, a result by repeating it, and anything else with "re: ..."."""
    last = request.messages[-1]
    if last.role == "tool":
        return f"got: {last.text}"
    offered = {each.name for each in request.tools}
    return [Call(word) for word in last.text.split() if word in offered] or f"re: {last.text}"


def make_harness(store="memory:", reply=calls_named_tools, *, tools=(), tasks=(), extensions=(), **options):
    """A harness on the scripted model "test/model", with no waits between retries or at close."""
    defaults = {
        "providers": {"test": Scripted(reply)},
        "agent": Agent(model="test/model"),
        "retry": RetryPolicy(retries=3, delay=0),
        "close_grace": 0,
    }
    bundle = Extension("test", tools=tools, tasks=tasks)
    return Harness(store, extensions=[bundle, *extensions], **(defaults | options))


async def transcript(chat):
    """Each entry but the system's, as (kind, text) or (kind, text, error)."""
    rows = [(entry.kind, entry.text, entry.error) async for entry in chat.entries() if entry.kind != "system"]
    return [row if row[2] else row[:2] for row in rows]


class Gate:
    """A place where code waits until the test lets it go on."""

    def __init__(self):
        self.reached = asyncio.Event()
        self.opened = asyncio.Event()

    async def wait(self):
        self.reached.set()
        await self.opened.wait()

    def open(self):
        self.opened.set()
