"""A research tree: a lead asks two analysts, who each ask two readers. It is restarted while the readers work.

python examples/research_tree.py
"""

import asyncio
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from repertory.actors import Agent, Call, Extension, Harness, Request, ToolContext, tool
from repertory.extensions import Role, Scripted, Subagents

NOTES = {
    "solar cost": "panels are cheap",
    "solar land": "it fits on roofs",
    "wind cost": "turbines last long",
    "wind land": "fields stay in use",
}


@dataclass
class Library:
    """Stands in for a search service. While it is `slow`, no search comes back."""

    slow: bool = False
    asked: asyncio.Queue[str] = field(default_factory=asyncio.Queue)


@tool(replay="safe")
async def search(ctx: ToolContext[Library], query: str) -> str:
    """Look a topic up."""
    ctx.deps.asked.put_nowait(query)
    if ctx.deps.slow:
        await asyncio.Event().wait()
    return NOTES[query]


def model(request: Request) -> str | Call | list[Call]:
    """Plays all three models, so that this runs offline."""
    job = request.messages[0].text
    if results := [each.text for each in request.messages if each.role == "tool"]:
        return {"lead": "\n".join(results), "analyst": f"{job}: {', and '.join(results)}"}.get(
            request.model, results[0]
        )
    if request.model == "lead":
        return [Call("delegate", {"role": "analyst", "job": topic}) for topic in ("solar", "wind")]
    if request.model == "analyst":
        return [Call("delegate", {"role": "reader", "job": f"{job} {side}"}) for side in ("cost", "land")]
    return Call("search", {"query": job})


ROLES = [
    Role("analyst", "Splits a topic up, and sums up what is found.", Agent(model="demo/analyst", tools=["delegate"])),
    Role("reader", "Answers one narrow question.", Agent(model="demo/reader", tools=[search])),
]


def research_team(store: Path, library: Library) -> Harness[Library]:
    return Harness(
        store,
        providers={"demo": Scripted(model)},
        extensions=[Subagents(ROLES, max_depth=2, max_children=4), Extension("library", tools=[search])],
        agent=Agent(model="demo/lead", tools=["delegate"]),
        deps=library,
        close_grace=0,
    )


async def main(folder: Path) -> None:
    question = "Compare solar and wind."
    async with research_team(folder / "research.db", Library(slow=True)) as harness:
        await (await harness.root()).submit(question, request_id="q1")
        for _ in NOTES:
            await harness.deps.asked.get()
        print(await harness.inspect())
    print("Restarting.")

    async with research_team(folder / "research.db", Library()) as harness:
        chat = await harness.root()
        print((await chat.ask(question, request_id="q1")).text)
        print(f"Model responses in the whole tree: {(await chat.info()).tree_usage.turns}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        asyncio.run(main(Path(temporary)))
