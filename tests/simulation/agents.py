"""A model that does anything at random, and the tools and hooks that it meets."""

import asyncio
import contextlib
from dataclasses import replace

from repertory.actors import (
    Block,
    Call,
    Deferred,
    Extension,
    HandlerFailed,
    ModelError,
    NotFound,
    Response,
    SelfWait,
    Sleep,
    ToolContext,
    ToolResult,
    tool,
)
from repertory.extensions import Approvals, RestartPolicy, Role, Scripted, Subagents

from .audit import check_request
from .bank import Account, random_message
from .supervisors import SUPERVISORS, worker
from .trees import Planned, deliver, node, random_tree
from .workflows import FLOWS
from .world import SIGNAL, tally

TOOLS = {"look": 3, "charge": 4, "stall": 1, "hand_over": 3, "ask_person": 2, "nest": 2, "grow": 1, "mark": 2}
TOOLS |= {"message": 1, "stop": 1, "unknown": 0.3, "bank": 1.5}
SUBAGENT_TOOLS = {"delegate": 3, "spawn_subagent": 3, "message_subagent": 2, "list_subagents": 0.5, "stop_subagent": 1}


def random_call(world):
    name = world.pick(TOOLS | SUBAGENT_TOOLS if world.has_subagents else TOOLS)
    if name in SUBAGENT_TOOLS:
        who, job = {"name": world.luck.choice(("x", "x", "y"))}, world.unique("job")
        arguments = {"delegate": {"job": job}, "list_subagents": {}, "stop_subagent": who}
        return Call(name, arguments.get(name, {**who, "job" if name == "spawn_subagent" else "message": job}))
    gate = world.pick({"open": 8, "block": 1, "park": 2, "rewrite": 1})
    return Call(name, {"plan": {"gate": gate, "way": world.luck.randrange(4), "tag": world.unique("call")}})


def model(world):
    async def stream(request, tag):
        with world.occupying("active runs", request.conversation_id, world.run_cap):
            for piece in (tag, " and", " so on" * world.luck.choice((1, 1, 60)))[: world.luck.randrange(4)]:
                yield piece
                await world.dawdle()
            await world.dawdle()
        if world.chance(0.1):
            world.failed_streams.add(tag)
            failure = world.pick({"retryable": 4, "overflow": 1, "fatal": 2})
            raise ModelError(failure, retryable=failure == "retryable", overflow=failure == "overflow")
        if world.fuel > 0 and world.chance(0.65):
            calls = [random_call(world) for _ in range(world.luck.choice((1, 1, 2, 3)))]
            world.fuel -= len(calls)
            yield [replace(each, arguments='{"plan": {') if world.chance(0.03) else each for each in calls]

    async def summary():
        await world.dawdle()
        if world.chance(0.2):
            raise ModelError("No summary.", retryable=world.chance(0.5))
        return "In short."

    def reply(request):
        if world.chance(0.04):
            return Deferred("later", poll_after=1)
        if not request.tools:
            return summary()
        return Response(thinking="Hm.") if world.chance(0.03) else stream(request, world.unique("answer"))

    return Scripted(reply, context_window=world.window)


@tool(replay="safe")
async def look(ctx: ToolContext, plan: dict) -> str:
    """."""
    ctx.print("looking\n")
    await ctx.deps.dawdle()
    if plan["way"] == 0:
        raise Planned
    return ("", "seen", "much " * 400)[plan["way"] - 1]


async def charge(ctx: ToolContext, plan: dict) -> str:
    """."""
    world = ctx.deps
    world.charges[plan["tag"]] += 1
    if world.has_approvals:
        verdict = world.verdicts.get(ctx.task_id)
        world.expect(verdict == "allowed", f"{ctx.task_id} charged, and the stored verdict is {verdict}")
    with world.occupying("charges", ctx.task_id, world.charge_cap):
        ctx.print("charging\n")
        await world.dawdle()
    return f"charged {plan['tag']}"


@tool(timeout=0.1)
async def stall(ctx: ToolContext, plan: dict) -> str:
    """."""
    try:
        await asyncio.sleep(3600)
    finally:
        if plan["way"] == 0:
            await ctx.commit(lambda tx: tally(tx, f"finally of {plan['tag']}"))
    return "never"


@tool(replay="safe")
async def hand_over(ctx: ToolContext, plan: dict) -> str | Sleep:
    """."""
    if ctx.wake is not None:
        ctx.deps.woke(ctx, "hand_over")
        return ctx.wake.value.text
    child, job = await ctx.conversation(background=plan["way"] == 0), f"job of {ctx.task_id}"
    if plan["way"] == 1:
        return (await child.ask(job, request_id=ctx.idempotency_key)).text
    submission = await ctx.submit(child, job)
    return Sleep(submission=submission) if plan["way"] == 2 else "handed over"


@tool(replay="safe")
async def ask_person(ctx: ToolContext, plan: dict) -> str | Sleep:
    """."""
    until = await ctx.memo("until", ctx.now() + 5) if plan["way"] % 2 else None
    if ctx.wake is None:
        return Sleep(signal=SIGNAL, deadline=until)
    ctx.deps.woke(ctx, "tool", until)
    await ctx.deps.dawdle()
    return ctx.wake.reason


@tool(replay="safe")
async def nest(ctx: ToolContext, plan: dict) -> str:
    """."""
    names = (["charge"], ["charge", "look"], ["hand_over", "charge"], ["ask_person", "mark"])[plan["way"]]
    calls = [ctx.call(name, {"plan": {**plan, "way": 1, "tag": f"{plan['tag']}{name}"}}) for name in names]
    return " ".join(each.error or "fine" for each in await asyncio.gather(*calls))


@tool(replay="safe")
async def grow(ctx: ToolContext, plan: dict) -> str:
    """."""
    child = await ctx.start(node, random_tree(ctx.deps, depth=1), background=plan["way"] == 0)
    return (await child.wait()).outcome if plan["way"] > 1 else "started"


@tool(replay="safe")
async def mark(ctx: ToolContext, plan: dict) -> str:
    """."""
    await ctx.commit(lambda tx: tally(tx, plan["tag"]), key="mark")
    ctx.deps.marks.append((ctx.conversation_id, plan["tag"]))
    await ctx.deps.dawdle()
    return "marked"


@tool(replay="safe")
async def message(ctx: ToolContext, plan: dict) -> str:
    """."""
    names = ctx.deps.names
    target = await ctx.memo("target", names[plan["way"] % len(names)])
    with contextlib.suppress(NotFound):
        await ctx.submit(target, f"word from {ctx.task_id}", when_busy="steer" if plan["way"] > 1 else "follow_up")
    await ctx.deps.dawdle()
    return "sent"


@tool(replay="safe")
async def stop(ctx: ToolContext, plan: dict) -> ToolResult:
    """."""
    return ToolResult("over", terminate=plan["way"] < 2, handoff=f"note {plan['tag']}" if plan["way"] % 2 else None)


@tool(replay="safe")
async def bank(ctx: ToolContext, plan: dict) -> str:
    """."""
    sent = await ctx.memo("message", random_message(ctx.deps))
    account = ctx.actor(Account, sent["to"])
    if plan["way"] % 2:
        await account.tell(Account.act, sent, delay=sent["delay"])
        return "told"
    try:
        return (await account.ask(Account.act, sent))[-1]
    except (HandlerFailed, SelfWait):
        return "refused"


async def gate(ctx, call):
    plan = call.arguments.get("plan", {"gate": "open"})
    if plan["gate"] == "park":
        if ctx.wake is None:
            return Sleep(signal=SIGNAL)
        ctx.deps.woke(ctx, "gate")
    await ctx.deps.dawdle()
    if plan["gate"] == "rewrite":
        return {"plan": {**plan, "gate": "open"}}
    return Block("No.") if plan["gate"] == "block" else None


async def obeys_gate(ctx, call, proceed):
    plan = call.arguments.get("plan", {"gate": "open"})
    ctx.deps.expect(plan["gate"] in ("open", "park"), f"{ctx.task_id} slipped past its hook")
    return await proceed(call)


async def go_on(ctx, response):
    world = ctx.deps
    if world.fuel > 0 and world.chance(0.1):
        world.fuel -= 1
        return world.unique("more")
    return None


async def before_compaction(ctx, compacting):
    ctx.deps.exercised[f"compaction: {compacting.reason}"] += 1
    return ctx.deps.luck.choice((None, None, None, None, "By the hook.", Block()))


async def weather(ctx):
    return ctx.deps.luck.choice(("Rain.",) * 8 + ("Sun.", None))


def extensions(world):
    capped = tool(max_concurrent=world.charge_cap)(charge)
    tools = [look, capped, stall, hand_over, ask_person, nest, grow, mark, message, stop, bank]
    optional = (
        Extension("gate", before_tool=gate, wrap_tool={"*": obeys_gate}),
        Extension("chatty", on_yield=go_on, before_compaction=before_compaction, sections={"weather": weather}),
    )
    chosen = [each for each in optional if world.chance(0.5)]
    if world.has_subagents:
        role = Role("helper", ".", restart=world.luck.choice((None, RestartPolicy(restarts=1))))
        chosen.append(Subagents([role], max_depth=2, max_children=world.luck.choice((1, 8))))
    if world.has_approvals:
        chosen.append(Approvals([capped], timeout=world.luck.choice((None, 5))))
    tasks = [node, deliver, worker, *FLOWS.values(), *SUPERVISORS.values()]
    return [Extension("world", tools=tools, tasks=tasks, actors=[Account], before_request=check_request), *chosen]
