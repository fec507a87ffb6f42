"""An app for the console's and the command line's tests. What it does depends on the last message.

"hold" calls a tool that ends once the file `open` exists, "pay" one that needs approval, "stall" stops in mid-answer
until that file exists, "fail" fails, and anything else is said back.
"""

import asyncio
from pathlib import Path

from repertory.actors import Agent, Call, Extension, Harness, ModelError, ToolContext, tool
from repertory.extensions import Approvals, Scripted


def porter(folder, store=None, **options):
    folder = Path(folder)

    async def opened():
        while not (folder / "open").exists():
            await asyncio.sleep(0.02)

    def note(line):
        with (folder / "effects").open("a") as effects:
            print(line, file=effects)

    @tool(replay="safe")
    async def hold(ctx: ToolContext) -> str:
        """Wait for the door."""
        note("hold")
        ctx.print("knocking\n")
        await opened()
        return "The door is open."

    @tool
    async def pay(amount: int) -> str:
        """Pay."""
        note(f"pay {amount}")
        return f"Paid {amount}."

    async def reply(request):
        last = request.messages[-1]
        if last.role == "tool":
            yield f"The tool said: {last.text}"
        elif last.text == "hold":
            yield Call("hold")
        elif last.text == "pay":
            yield Call("pay", {"amount": 5})
        elif last.text == "fail":
            raise ModelError("The model is out of order.")
        elif last.text == "stall":
            yield "First line.\nAnd then"
            await opened()
            yield " the rest."
        else:
            yield last.text if last.text.startswith("#") else f"Heard: {last.text}"

    return Harness(
        store or folder / "agents.db",
        providers={"test": Scripted(reply)},
        extensions=[Extension("door", tools=[hold, pay]), Approvals([pay])],
        **{"agent": Agent(model="test/porter")} | options,
    )


def write_app(folder):
    (folder / "app.py").write_text("from support.porter import porter\n\nharness = porter('.')\n")


def effects(folder):
    return (folder / "effects").read_text().splitlines() if (folder / "effects").exists() else []


async def until(chat, condition):
    """The first view that meets the condition."""
    async with chat.watch() as frames:
        async for frame in frames:
            if condition(frame.view):
                return frame.view
    raise AssertionError("The watch ended.")


def is_knocking(view):
    return any(each["output"] for each in view["tools"])


def is_asking(view):
    return any(each["status"] == "sleeping" for each in view["tools"])
