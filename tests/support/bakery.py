"""An app to record and replay. A message is the calls to make, as in "price(item='bun') bake", or something to do."""

import ast
import asyncio
import socket
from dataclasses import dataclass, field

from repertory.actors import Agent, Call, Extension, File, Image, ModelError, Response, ToolContext, ToolResult, tool
from repertory.extensions import Approvals, LocalEnvironment, Subagents, in_browser
from support.agents import make_harness


@dataclass
class World:
    cents: int = 120
    port: int = 0
    effects: list = field(default_factory=list)
    baking: asyncio.Event = field(default_factory=asyncio.Event)
    baked: asyncio.Event = field(default_factory=asyncio.Event)
    down: bool = True


@tool(replay="safe")
async def price(ctx: ToolContext, item: str = "bun") -> str:
    return f"A {item} costs {ctx.deps.cents} cents for {ctx.metadata.get('user', 'all')}."


@tool
async def bake(ctx: ToolContext) -> list:
    ctx.deps.effects.append("baked")
    return ["Baked.\n" * 3000, Image(b"png"), File(b"pdf" * 5000, "application/pdf", name="bill.pdf")]


@tool
async def refund(ctx: ToolContext, cents: int = 5) -> str:
    ctx.deps.effects.append(f"refunded {cents}")
    return f"Refunded {cents}."


@tool
async def prove(ctx: ToolContext) -> str:
    ctx.deps.baking.set()
    await ctx.deps.baked.wait()
    return "Risen."


@tool(replay="safe")
def order(ctx: ToolContext) -> str:
    try:
        socket.create_connection(("127.0.0.1", ctx.deps.port)).close()
    except Exception:
        return "The mill is closed."
    return "Ordered."


@tool(replay="safe")
async def stock(ctx: ToolContext) -> str:
    return (await ctx.environment.resolve("flour")).rpartition("/")[2]


@tool(replay="safe")
async def batch(ctx: ToolContext) -> str:
    return (await ctx.call("bake")).text[:6]


@tool(replay="safe")
async def count(ctx: ToolContext) -> str:
    """It is wrongly called replay-safe."""
    ctx.deps.effects.append("counted")
    return str(len(ctx.deps.effects))


@tool(replay="safe")
async def locate(ctx: ToolContext) -> object:
    return in_browser(ctx)


@tool
async def close() -> ToolResult:
    return ToolResult("Closed.", terminate=True)


@tool
async def hand_over() -> ToolResult:
    return ToolResult("Handed over.", handoff="A fresh start.")


TOOLS = [price, bake, refund, prove, order, stock, batch, count, locate, close, hand_over]


def calls_in(text):
    try:
        nodes = [each.value for each in ast.parse(text.replace(") ", ");")).body]
        return [Call(it.func.id, {each.arg: each.value.value for each in it.keywords}) for it in nodes]
    except (SyntaxError, ValueError, AttributeError):
        return []


def bakery(store="memory:", world=None, *, extensions=(), held=(refund,), **options):
    world = world or World()

    def reply(request):
        last = request.messages[-1]
        if last.role == "tool":
            return Response(f"got: {last.text[:60]}", thinking="Hmm.")
        if last.text == "fail" and world.down:
            raise ModelError("The model is down.")
        if last.text == "garble":
            return Call("price", "{broken")
        return calls_in(last.text) or f"re: {last.text}"

    bundled = [Extension("manners", sections={"tone": "Be kind."}), Subagents(), Approvals(held, timeout=3600)]
    defaults = {"deps": world, "agent": Agent("test/model", directory="."), "environment": LocalEnvironment}
    return make_harness(store, reply, tools=TOOLS, extensions=[*bundled, *extensions], **defaults | options)


harness = bakery()
