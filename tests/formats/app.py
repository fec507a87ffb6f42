"""The app that wrote the kept stores, and that finishes their work.

Every kept store needs its names and behaviour, so add to it and change nothing.
"""

import asyncio
from dataclasses import dataclass, field, replace

from repertory.actors import (
    Actor,
    Agent,
    Call,
    CompactionPolicy,
    Deferred,
    Document,
    Done,
    Extension,
    Fail,
    Goto,
    Harness,
    ModelError,
    Response,
    RetryPolicy,
    Schedule,
    Sleep,
    Task,
    ToolContext,
    ToolResult,
    Usage,
    Wait,
    handler,
    task,
    tool,
)
from repertory.extensions import Approvals, Child, RestartPolicy, Scripted, Subagents, Supervisor
from repertory.extensions.testing import FakeClock

DAY = 86_400
ODD_NAME = "Zoë / 東京 " + "x" * 200  # Percent-encoded, and too long to stand in a key.
TAGS = {"tenant": "a/b", "plan": {"seats": 3, "paid": True}}


@dataclass
class World:
    """What is outside the store. While a store is being written, `pause` never returns."""

    writing: bool
    paused: list[str] = field(default_factory=list)
    effects: list[str] = field(default_factory=list)
    keys: dict[str, str] = field(default_factory=dict)
    requests: dict = field(default_factory=dict)

    async def pause(self, place):
        if self.writing:
            self.paused.append(place)
            await asyncio.Event().wait()


@dataclass
class Plan:
    title: str = "A title so long that an edit is stored as a change. " * 5
    steps: list[str] = field(default_factory=list)
    costs: dict[str, float] = field(default_factory=dict)


PLAN = Document("plan", Plan, fork="as_of", version=2, migrate=lambda data, version: data)
TALLY = Document("tally", int)
DRAFT = Document("draft ü", list[str], fork="initial")
SETTINGS = Document("settings", dict[str, object], scope="harness")
SCRATCH = Document("scratch", list[str], scope="task")


@tool
async def echo() -> ToolResult:
    return ToolResult("echoed", details={"rows": [1, 2.5, None]})


@tool
async def ship(ctx: ToolContext) -> str:
    ctx.deps.effects.append("shipped")
    ctx.print("packing")
    await ctx.deps.pause("ship")
    return "shipped"


@tool(replay="safe")
async def search(ctx: ToolContext) -> str:
    """Does one of each thing that a rerun must not repeat."""
    ctx.deps.keys["search"] = ctx.idempotency_key
    first = await ctx.memo("attempt", "first" if ctx.deps.writing else "later")
    await ctx.commit(lambda tx: tx.append("searching"), key="note")
    await (await ctx.start(stamp)).wait()
    await (await ctx.submit("mailbox", "posted")).wait()
    nested = await ctx.call("count")
    ctx.print("half of the hits")
    await ctx.deps.pause("search")
    return f"{first} {nested.text}"


@tool
async def count(ctx: ToolContext) -> str:
    ctx.deps.effects.append("counted")
    return "counted"


@tool
async def stall(ctx: ToolContext) -> None:
    await ctx.deps.pause("stall")


@tool(max_concurrent=1)
async def weld(ctx: ToolContext) -> str:
    ctx.deps.effects.append("welded")
    await ctx.deps.pause("weld")
    return "welded"


async def render(ctx: ToolContext) -> str:
    ctx.deps.effects.append("rendered")
    return "rendered"


@tool(replay="safe")
async def pay(ctx: ToolContext, euros: int) -> str:
    await ctx.deps.pause("pay")
    return f"paid {euros}"


@tool(replay="safe")
async def consult(ctx: ToolContext) -> str:
    return (await (await ctx.conversation()).ask("hang", request_id=ctx.idempotency_key)).text


@tool
async def hire(ctx: ToolContext) -> str:
    await ctx.conversation(metadata={"hired": True})
    return "hired"


@tool
async def hand_over() -> ToolResult:
    return ToolResult("handing over", handoff="the brief")


@tool(replay="safe")
async def question(ctx: ToolContext) -> str | Sleep:
    return ctx.wake.value if ctx.wake else Sleep(signal="reply", details={"asks": "Which day?"})


@task
async def stamp(ctx):
    ctx.deps.effects.append("stamped")
    return {"stamped": True}


@task
async def post(ctx, channel: str):
    ctx.deps.effects.append(f"posted to {channel}: {ctx.wake.value.text}")


reminder = Task("reminder", version=2)


@reminder.phase
async def prepare(ctx):
    return Goto(doze, {"about": ctx.input}, commit=lambda tx: tx.document(SCRATCH).append("prepared"))


@reminder.phase
async def doze(ctx):
    return Sleep(30 * DAY, then=ring)


@reminder.phase
async def ring(ctx):
    if ctx.wake.reason == "deadline":
        return Sleep(signal="snooze")
    return Done([ctx.state["about"], ctx.wake.value])


node = Task("node")
"""Its input is `[name, *children]`. A leaf acts as its name says."""


@node.phase
async def begin(ctx):
    name, *children = ctx.input
    started = [await ctx.start(node, each) for each in children]
    if name == "hasty":
        return Done("hasty")
    if name == "failing":
        return Fail("No stock.")
    if name == "faulty":
        raise KeyError("bug")
    return Wait(started, "fail_fast", then=end) if started else Sleep(signal="go", then=end)


@node.phase
async def end(ctx):
    if ctx.input[0] == "woken":
        await ctx.deps.pause("woken")
    return Done([each.outcome for each in ctx.wake.value] if ctx.wake.reason == "tasks" else ctx.wake.value)


@node.on_abort
async def undo(ctx):
    if ctx.input[0] == "slow to undo":
        await ctx.deps.pause("undo")
    ctx.deps.effects.append(f"undid {ctx.input[0]}")


class Till(Actor[list[int]]):
    @handler
    async def add(self, cents: int) -> None:
        if cents < 0 and self.ctx.deps.writing:
            raise ValueError("The till is stuck.")
        self.state.append(cents)

    @handler
    async def close(self) -> None:
        await self.ctx.conversation()
        await self.ctx.receive("closed")

    @handler
    async def close_other(self, key: str) -> None:
        await self.ctx.actor(Till, key).ask(Till.close)
        self.state.append(0)


@task(retry=RetryPolicy(retries=1, delay=DAY))
async def order(ctx, item: str):
    """A lamp waits for its child, and a vase for its next try."""
    await ctx.step(ctx.deps.effects.append, f"reserved {item}")
    if item == "vase" and ctx.deps.writing:
        raise ConnectionError
    return (await (await ctx.start(packing)).wait()).result if item == "lamp" else item


@task
async def packing(ctx):
    return await ctx.receive("packed")


def whisper(ctx, request):
    return replace(request, system=f"{request.system} Whisper.") if "quiet" in ctx.metadata else None


@task
async def jam(ctx):
    return Fail("It is jammed.") if ctx.deps.writing else "freed"


FOREMAN = Supervisor(
    "foreman", [jam, Supervisor("gang", [packing, Child(Agent(), "hello")])], policy=RestartPolicy(delay=DAY)
)
"""One child waits for its restart, one runs, and a subagent has finished."""

CALENDAR = Extension("calendar", schedules=[Schedule("quarterly", 90 * DAY, stamp)])
"""Stores of format 1 have no schedule, so only some openings install it."""


async def review(ctx, call, result):
    if result.error in ("tool_unavailable", "aborted"):
        await ctx.deps.pause("review")


async def summarize(ctx, compacting):
    if compacting.reason != "manual":
        await ctx.deps.pause("summary")
    return "the summary"


ARGUMENTS = {"pay": {"euros": 500}, "delegate": {"job": "hang"}, "spawn_subagent": {"name": "scout", "job": "hang"}}


def model(world):
    async def stream():
        yield "Once upon"
        await world.pause("stream")
        yield " a time."

    async def hang():
        await world.pause("hang")
        return "re: hang"

    def reply(request):
        world.requests[request.conversation_id] = request
        last = request.messages[-1]
        match ["result"] if last.role == "tool" else last.text.split():
            case ["result"]:
                return "got it"
            case ["call", *names]:
                return [Call(name, ARGUMENTS.get(name, {})) for name in names]
            case ["stream"]:
                return stream()
            case ["hang"]:
                return hang()
            case ["think"]:
                usage = Usage(100, 10, cache_read_tokens=60, cache_write_tokens=20, cost=0.25)
                return Response('"thought"', thinking="Hm.", native={"signature": "c2ln"}, usage=usage)
            case ["browse"]:
                return Response(native={"parts": ["browsing"]}, paused=True, keep=True, context_tokens=40)
            case _ if last.role == "assistant":
                return Response("browsed", model="spare", fell_back=True, truncated=True)
            case ["overloaded" | "refused" as how] if world.writing:
                raise ModelError(f"The request was {how}.", retryable=how == "overloaded")
            case ["defer"]:
                return f"job {request.deferred['job']}" if request.deferred else Deferred({"job": 7}, poll_after=DAY)
        return f"re: {last.text[-20:]}"

    return reply


def open_app(store, world, clock=None, *, more_tasks=(), **options):
    # While the store is written, no machine has what `render` requires, so its call waits for a worker.
    renders = tool(render, isolation="process", requires=["gpu"]) if world.writing else tool(render)
    tools = [echo, ship, search, count, stall, weld, renders, pay, consult, hire, hand_over, question]
    return Harness(
        store,
        providers={"big": Scripted(model(world)), "small": Scripted(model(world), context_window=100)},
        extensions=[
            Extension("shop", tools=tools, tasks=[stamp, post, reminder, node, *more_tasks], after_tool=review),
            Extension("tills", actors=[Till], tasks=[order, packing, FOREMAN]),
            Extension("memory", before_compaction=summarize),
            Extension("manners", sections={"manners": "Be kind."}, before_request=whisper),
            Extension("doorman", before_input=lambda ctx, message: None),
            Subagents(),
            Approvals([pay], timeout=365 * DAY),
        ],
        agent=Agent(model="big/any", extensions=["shop", "memory", "subagents", "approvals"]),
        deps=world,
        clock=clock or FakeClock(),
        retry=RetryPolicy(delay=DAY, max_delay=DAY, jitter=0),
        compaction=CompactionPolicy(keep_tokens=0),
        close_grace=0,
        **options,
    )
