"""Plan mode: the agent can only read until a person accepts its plan.

The mode is the conversation's stored agent, and the plan is a document, so both survive a restart. The model is
scripted; for a real one, pass `providers={"ollama": provider_for("ollama/qwen3")}` and that model's name.
"""

import asyncio
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from repertory.actors import Agent, Call, Document, Extension, Harness, ToolContext, ToolResult, tool
from repertory.extensions import Scripted
from repertory.extensions.coding import Coding


@dataclass
class Plan:
    steps: list[str] = field(default_factory=list)


PLAN = Document("plan", Plan)


@tool(replay="safe")
async def propose(ctx: ToolContext, steps: list[str]) -> ToolResult:
    """Put your plan to the person, and stop."""
    await ctx.commit(lambda tx: tx.set_document(PLAN, Plan(steps)))
    return ToolResult("The plan awaits a decision.", terminate=True)


planning = Extension(
    "planning", tools=[propose], sections={"mode": "You cannot change anything yet. Study the code, then call propose."}
)
PLANNING = Agent(extensions=["reading", "planning"])


def accept(tx):
    """One commit: no crash can leave the agent free to write with no order to, or the other way round."""
    steps = "\n".join(f"- {step}" for step in tx.document(PLAN).steps)
    tx.configure(extensions=["coding"])
    return tx.submit(f"The plan is accepted. Carry it out:\n{steps}")


def scripted(request):
    last = request.messages[-1]
    change = Call("edit", {"path": "settings.ini", "old_text": "retries = 0", "new_text": "retries = 3"})
    if last.role == "user":
        return change  # While it plans, this is refused.
    if last.error:
        return Call("read", {"path": "settings.ini"})
    return Call("propose", {"steps": ["Set retries to 3 in settings.ini."]}) if last.name == "read" else "It is done."


async def main(project: Path, store: Path):
    settings = project / "settings.ini"
    settings.write_text("retries = 0\n")
    harness = Harness(
        store,
        providers={"scripted": Scripted(scripted)},
        extensions=[Coding(), Coding(read_only=True), planning],
        agent=Agent("scripted/planner", directory=str(project)),
    )

    async with harness:
        chat = await harness.conversation("retries", agent=PLANNING)
        await chat.ask("Requests fail too easily.")
        print("Proposed:", *(await chat.document(PLAN)).steps)
        print("The file:", settings.read_text(), end="")

    async with harness:  # The decision may come days later, to another process.
        chat = await harness.conversation("retries")
        submission = await harness.submission(await chat.commit(accept))
        print("Accepted:", (await submission.wait()).text)
        print("The file:", settings.read_text(), end="")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as project, tempfile.TemporaryDirectory() as elsewhere:
        asyncio.run(main(Path(project), Path(elsewhere, "agents.db")))
