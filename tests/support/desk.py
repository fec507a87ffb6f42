"""A support desk for the console's tests, in which all that can go wrong has a word that makes it."""

import asyncio
from dataclasses import dataclass, field, replace

from repertory.actors import (
    Actor,
    Agent,
    Call,
    Extension,
    Harness,
    ModelError,
    Response,
    RetryPolicy,
    Schedule,
    ToolContext,
    Usage,
    handler,
    task,
    tool,
)
from repertory.extensions import Approvals, Scripted, Subagents

USAGE = Usage(input_tokens=1200, output_tokens=300, cost=0.25)


@dataclass
class World:
    mended: bool = False
    paid: list = field(default_factory=list)


@tool
async def pay(ctx: ToolContext, amount: int) -> str:
    """Pays."""
    ctx.deps.paid.append(amount)
    return f"Paid {amount}."


@tool
async def look_up(ctx: ToolContext, order: int) -> str:
    """Finds an order."""
    if order == 13 and not ctx.deps.mended:
        raise ConnectionError("The orders database is unreachable.")
    return f"Order {order} has shipped."


@dataclass
class Balance:
    cents: int = 0


class Account(Actor[Balance]):
    @handler
    async def deposit(self, cents: int) -> int:
        if cents == 13 and not self.ctx.deps.mended:
            raise ValueError("The ledger is closed.")
        self.state.cents += cents
        return self.state.cents


@task
async def digest(ctx) -> str:
    if not ctx.deps.mended:
        raise ConnectionError("The mail server is unreachable.")
    return "sent"


def desk(store="memory:", world=None, **options):
    world = world or World()

    async def reply(request):
        last = request.messages[-1]
        word, _, rest = last.text.partition(" ")
        match "result" if last.role == "tool" else word:
            case "pay":
                response = Response(calls=[Call("pay", {"amount": int(each)}) for each in rest.split()])
            case "order":
                response = Response(calls=[Call("look_up", {"order": int(rest)})])
            case "delegate":
                response = Response(calls=[Call("delegate", {"job": rest})])
            case "fail" if not world.mended:
                raise ModelError("The model is out of order.")
            case "throttle" if not world.mended:
                raise ModelError("429: too many requests.", retryable=True, retry_after=1800)
            case "hang":
                await asyncio.Future()
            case "ramble":
                response = Response("It began when", truncated=True)
            case "say":
                response = Response(rest)
            case _:
                response = Response(f"Heard: {last.text}")
        return replace(response, usage=USAGE)

    schedules = [Schedule("morning", "0 9 * * 1-5", digest, zone="Europe/Berlin")]
    own = Extension("desk", tools=[pay, look_up], actors=[Account], tasks=[digest], schedules=schedules)
    return Harness(
        store,
        providers={"test": Scripted(reply)},
        extensions=[own, Subagents(), Approvals([pay])],
        deps=world,
        retired=["gone"],
        **{"agent": Agent(model="test/desk"), "close_grace": 0, "retry": RetryPolicy(delay=0)} | options,
    )
