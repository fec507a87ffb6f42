"""A team whose subagents fail at their first try."""

import json

from repertory.actors import (
    Agent,
    Call,
    ModelError,
    ToolContext,
    tool,
)
from repertory.extensions import Approvals, RestartPolicy, Role, Subagents
from repertory.extensions.testing import FakeClock
from support.agents import make_harness

AGAIN = "An earlier try at this job did not finish"
TWICE = RestartPolicy(restarts=2, delay=0)
DELEGATE, SPAWN = ("delegate", {}), ("spawn_subagent", {"name": "sam"})


def hand_over(how, job):
    return do(how[0], job=job, **how[1])


def do(tool_name, **arguments):
    return json.dumps([tool_name, arguments])


def model(request):
    """The parent makes the call that it is sent. A subagent behaves as the first word of its job says."""
    first, last = request.messages[0], request.messages[-1]
    if request.model != "sub":
        return Call(*json.loads(last.text)) if last.role == "user" and last.text.startswith('["') else last.text
    if first.text.startswith("loop"):
        return Call("look")
    if first.text.startswith("pay") and last.role == "user":
        return Call("pay", {"cents": 5})
    if first.text.startswith("hopeless") or (AGAIN not in first.text and not last.text.startswith("easy")):
        raise ModelError("The model is down.")
    return f"{len(request.messages)} message: {first.text}"


@tool(replay="safe")
async def look(ctx: ToolContext) -> str:
    """Look."""
    return "nothing"


@tool
async def pay(ctx: ToolContext, cents: int) -> str:
    """Pay."""
    ctx.deps.append(ctx.metadata.get("user"))
    return "paid"


def team(policy=TWICE, *, store="memory:", tasks=(), clock=None, reports=None, **agent):
    subagents = Subagents([Role("helper", "Helps.", Agent("test/sub", **agent), restart=policy)])
    options = {"tools": [look, pay], "tasks": tasks, "extensions": [subagents, Approvals([pay])], "deps": []}
    reported = [] if reports is None else reports
    return make_harness(store, model, clock=clock or FakeClock(), on_report=reported.append, **options)
