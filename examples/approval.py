"""A refund waits for a person, who answers after a restart and lowers the amount.

python examples/approval.py
"""

import asyncio
import tempfile
from pathlib import Path

from repertory.actors import Agent, Call, Extension, Harness, Request, TaskContext, task, tool
from repertory.extensions import Approval, Approvals, Scripted


@tool
async def refund(order: str, euros: int) -> str:
    """Refund an order."""
    print(f"Refunding {euros} euros for {order}.")
    return f"Refunded {euros} euros."


@task
async def tell_the_team(ctx: TaskContext[asyncio.Event], held: Approval) -> None:
    """Stands in for a chat message with two buttons."""
    print(f"Please approve: {held.tool} {held.arguments}")
    ctx.deps.set()


def model(request: Request) -> str | Call:
    """Plays the model, so that this runs offline."""
    last = request.messages[-1]
    return last.text.splitlines()[-1] if last.role == "tool" else Call("refund", {"order": "A-17", "euros": 500})


def support_desk(store: Path) -> Harness[asyncio.Event]:
    return Harness(
        store,
        providers={"demo": Scripted(model)},
        extensions=[Extension("billing", tools=[refund]), Approvals([refund], timeout=86_400, notify=tell_the_team)],
        agent=Agent(model="demo/support"),
        deps=asyncio.Event(),
    )


async def main(folder: Path) -> None:
    async with support_desk(folder / "desk.db") as harness:
        chat = await harness.conversation("ticket-7")
        await chat.submit("My parcel never came.", request_id="m1")
        await harness.deps.wait()
    print("Restarting.")

    async with support_desk(folder / "desk.db") as harness:
        (held,) = await Approvals.pending(harness, "ticket-7")
        for click in ("First", "Second"):
            receipt = await Approvals.allow(harness, held, arguments={**held.arguments, "euros": 50}, by="team-lead")
            print(f"{click} click: {receipt.status}")
        chat = await harness.conversation("ticket-7")
        print("Agent:", (await (await chat.submission("m1")).wait()).text)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        asyncio.run(main(Path(temporary)))
