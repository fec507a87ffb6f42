"""A coding agent with a reviewer: a cheaper model, with read-only tools, in a checkout of its own.

It needs git. Both models are scripted; for real ones, install `provider_for(MODEL)` for each and change the two names.
"""

import asyncio
import shlex
import tempfile
from pathlib import Path

from repertory.actors import Agent, Call, Environment, Extension, Harness, ToolContext, ToolError, tool
from repertory.extensions import LocalEnvironment, Scripted
from repertory.extensions.coding import Coding

CODER, REVIEWER = "large/coder", "small/reviewer"

# Copies the working tree as it is now and prints its changes, through an index of its own.
SNAPSHOT = """
set -e
rm -rf {checkout} {checkout}.index
mkdir -p {checkout}
export GIT_INDEX_FILE={checkout}.index
git read-tree HEAD
git add --all
git checkout-index --all --prefix={checkout}/
git diff --cached HEAD
"""


async def run(environment: Environment, command: str) -> str:
    output = bytearray()
    status = await environment.run(command, output.extend)
    if status:
        raise ToolError(output.decode(errors="replace"))
    return output.decode(errors="replace")


@tool(replay="safe")
async def review(ctx: ToolContext) -> str:
    """Have your uncommitted changes reviewed."""
    git_directory = (await run(ctx.environment, "git rev-parse --absolute-git-dir")).rstrip("\n")
    checkout = f"{git_directory}/reviews/{ctx.idempotency_key}"
    quoted = shlex.quote(checkout)
    # After a crash, the memo makes the rerun find the same checkout and ask the same question.
    diff = await ctx.memo("diff")
    if diff is None:
        diff = await ctx.memo("diff", await run(ctx.environment, SNAPSHOT.format(checkout=quoted)))
    reviewer = await ctx.conversation(
        agent=Agent(REVIEWER, "Find the mistakes in a change. Be brief.", extensions=["reading"], directory=checkout)
    )
    answer = await reviewer.ask(f"Review this change:\n{diff}", request_id=ctx.idempotency_key)
    await run(ctx.environment, f"rm -rf {quoted} {quoted}.index")
    return answer.text


def scripted_coder(request):
    last = request.messages[-1]
    if last.role == "user":
        return Call("write", {"path": "mean.py", "content": "def mean(xs):\n    return sum(xs) / len(xs)\n"})
    return Call("review") if last.name == "write" else f"I added mean.py. The reviewer says: {last.text}"


def scripted_reviewer(request):
    last = request.messages[-1]
    if last.role == "user":
        return Call("grep", {"pattern": "/ len"})
    return f"This fails on an empty list: {last.text.strip()}"


async def main(project: Path, store: Path):
    author = "-c user.name=Example -c user.email=example@example.invalid -c commit.gpgsign=false"
    await run(LocalEnvironment(project), f"git init -q && git {author} commit -q --allow-empty -m Start")
    async with Harness(
        store,
        providers={"large": Scripted(scripted_coder), "small": Scripted(scripted_reviewer)},
        extensions=[Coding(), Coding(read_only=True), Extension("reviews", tools=[review])],
        agent=Agent(CODER, "Call review before you finish.", extensions=["coding", "reviews"], directory=str(project)),
        environment=LocalEnvironment,
    ) as harness:
        chat = await harness.conversation("statistics")
        print((await chat.ask("Add a function for the mean.")).text)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as project, tempfile.TemporaryDirectory() as elsewhere:
        asyncio.run(main(Path(project), Path(elsewhere, "agents.db")))
