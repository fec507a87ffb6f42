"""An app for hosts in processes of their own. Its tools note each start in a file, which no crash rolls back."""

import asyncio
import ctypes
import os
import subprocess
import time
from pathlib import Path

from repertory.actors import Agent, Call, Extension, Harness, ToolContext, tool
from repertory.extensions import Scripted


def note(ctx, what):
    with open("starts.log", "a") as starts:
        starts.write(f"{what} {ctx.idempotency_key} {os.getpid()}\n")


def starts_in(folder):
    """Each start's argument, idempotency key and process."""
    file = Path(folder, "starts.log")
    return [line.split() for line in file.read_text().splitlines()] if file.exists() else []


@tool
async def charge(ctx: ToolContext, what: str) -> str:
    """Must not happen twice."""
    note(ctx, what)
    await asyncio.sleep(0.03)
    return what


@tool
def block(ctx: ToolContext, what: str) -> str:
    """Blocks its thread until there is a file of this name."""
    note(ctx, what)
    while not os.path.exists(what):
        time.sleep(0.02)
    return what


@tool
async def linger(ctx: ToolContext, what: str) -> str:
    """Awaits a file of this name."""
    note(ctx, what)
    while not os.path.exists(what):
        await asyncio.sleep(0.02)
    return what


@tool
async def wreck(ctx: ToolContext, what: str) -> str:
    """Leaves a child behind, and then crashes or hangs its host."""
    note(ctx, subprocess.Popen(["sleep", "120"]).pid)
    if what == "segfault":
        ctypes.string_at(0)
    if what == "hang":
        time.sleep(120)
    return what


def reply(request):
    """ "TOOL WHAT" calls a tool. The answer is what was said, and how the call ended."""
    last = request.messages[-1]
    said = next(each.text for each in reversed(request.messages) if each.role == "user")
    if last.role == "tool":
        return f"{said}: {'ok' if last.text == said.split()[1] else 'cut off'}"
    name, _, what = said.partition(" ")
    return Call(name, {"what": what}) if name in ("charge", "block", "linger", "wreck") else f"{said}: heard"


def clinic(store, *extensions, **options):
    return Harness(
        store,
        providers={"test": Scripted(reply)},
        extensions=[Extension("clinic", tools=[charge, block, linger, wreck]), *extensions],
        agent=Agent(model="test/any"),
        **options,
    )


APP = """
import os
from support.clinic import clinic
harness = clinic(os.environ.get("STORE", "agents.db"))
"""
