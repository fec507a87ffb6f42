"""Whatever happens, a watcher that applies the operations has what a fresh view has."""

import asyncio
import contextlib
import json
from dataclasses import dataclass, field

from hypothesis import given, settings
from hypothesis import strategies as st

from repertory.actors import (
    Call,
    ConversationBusy,
    Document,
    ModelError,
    Sleep,
    ToolContext,
    apply_ops,
    task,
    tool,
)
from repertory.extensions import Approvals
from repertory.storage import MemoryStorage
from support.agents import make_harness
from support.internals import ConversationView, DocumentView, TasksView, engine_of, hub, view_of
from support.internals import streaming as progress


@dataclass
class Plan:
    text: str = ""
    steps: list[int] = field(default_factory=list)


PLAN = Document("plan", Plan)


class SlowStorage(MemoryStorage):
    """Lets other work in during each read and write, as a store on a network does."""

    async def commit(self, batch):
        await asyncio.sleep(0)
        await super().commit(batch)
        await asyncio.sleep(0)

    async def scan(self, *arguments, **options):
        rows = await super().scan(*arguments, **options)
        await turns(3)
        return rows


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


class World:
    """Models and tools that stop half way, until the test lets them go on."""

    def __init__(self):
        self.go = asyncio.Event()

        @tool(replay="safe")
        async def noisy(ctx: ToolContext) -> str:
            """Prints."""
            for text in ("one 🌧\n", "x" * 110_000, "two\n"):
                ctx.print(text)
                await self.go.wait()
            return "done"

        @tool(replay="safe")
        async def delegate(ctx: ToolContext) -> str:
            """Asks a subagent."""
            return (await (await ctx.conversation()).ask("noisy nap", request_id=ctx.idempotency_key)).text

        @tool(replay="safe")
        async def nap(ctx: ToolContext) -> str | Sleep:
            """Sleeps."""
            return Sleep(signal="up") if ctx.wake is None else "rested"

        @tool
        async def pay() -> str:
            """Needs approval."""
            return "paid"

        @task
        async def chore(ctx):
            await self.go.wait()

        self.chore = chore
        self.parts = {"tools": [noisy, delegate, nap, pay], "tasks": [chore], "extensions": [Approvals([pay])]}

    async def reply(self, request):
        last = request.messages[-1]
        for text in ("Let me ", "see 🌦"):
            yield text
            await self.go.wait()
        if last.text == "fail":
            raise ModelError("No.")
        yield [Call(word) for word in last.text.split() if last.role == "user" and word != "plain"] or "."

    def release(self):
        self.go.set()
        self.go.clear()


class Follower:
    """Keeps a view from the frames as they travel: JSON text, applied in order."""

    def __init__(self, watch, fresh):
        self.fresh, self.view, self.seq = fresh, None, -1
        self.reading = asyncio.Event()
        self.reading.set()
        self.task = asyncio.create_task(self._follow(watch))

    async def _follow(self, watch):
        async with watch:
            async for frame in watch:
                if frame.ops is None:
                    self.view = json.loads(json.dumps(frame.view))
                else:
                    self.view = apply_ops(self.view, json.loads(frame._json)["ops"])
                assert self.view == frame.view
                assert frame.seq > self.seq
                self.seq = frame.seq
                await self.reading.wait()


async def settle(harness):
    line, seq = engine_of(harness).ledger, None
    while seq != line.seq:
        seq = line.seq
        await turns(60)


async def play(steps):
    world = World()
    async with make_harness(SlowStorage(), world.reply, **world.parts, cache_bytes=20_000) as harness:
        kernel, chat = engine_of(harness), await harness.conversation("first")
        followers = []

        def attach(chat, window):
            followers.extend(
                [
                    Follower(chat.watch(window=window), lambda: ConversationView(kernel, chat.id, window)),
                    Follower(chat.watch_tasks(), lambda: TasksView(kernel, chat.id)),
                    Follower(harness.watch_tasks(), lambda: TasksView(kernel, None)),
                    Follower(chat.watch_document(PLAN), lambda: DocumentView(kernel, PLAN, chat.id)),
                ]
            )

        async def compare():
            await settle(harness)
            for follower in followers:
                if follower.task.done():
                    follower.task.result()
                if follower.reading.is_set():
                    assert follower.view == await view_of(follower.fresh())

        def edit_plan(tx):
            plan = tx.document(PLAN)
            plan.text, plan.steps = plan.text + "🌧 a longer text " * 3, [*plan.steps[-2:], len(plan.text)]

        attach(chat, 3)
        for step, delay in steps:
            match step:
                case ("submit", text, when_busy):
                    await chat.submit(text, when_busy=when_busy)
                case ("attach", window):
                    world.release()  # So that commits race with the loading.
                    attach(chat, window)
                case "go":
                    world.release()
                case "wake":
                    async for sleeper in harness.sleeping("up"):
                        await harness.signal(sleeper, "up")
                    for approval in await Approvals.pending(harness):
                        await Approvals.allow(harness, approval)
                case "withdraw":
                    for submission in (await chat.inbox())[:1]:
                        await submission.withdraw()
                case "stall":
                    for follower in followers[:2]:
                        follower.reading.clear()
                case "fork":
                    chat = await chat.fork()
                    attach(chat, 4)
                case "subagent":
                    async for info in harness.conversations(parent=chat):
                        attach(await harness.conversation(info.id), 2)
                case "abort":
                    await chat.abort(wait=False)
                case "retry":
                    with contextlib.suppress(ConversationBusy):
                        await chat.retry()
                case "configure":
                    await chat.configure(instructions=f"Be brief, {delay}." if delay else None)
                case "document":
                    await chat.commit(edit_plan)
                case "chore":
                    await chat.start(world.chore, background=bool(delay))
                case "write" | "reset" | "compact":
                    await getattr(chat, step)("some text")
            await (compare() if delay is None else turns(delay))
        for follower in followers:
            follower.reading.set()
        await compare()
        for follower in followers:
            follower.task.cancel()
        await asyncio.wait([each.task for each in followers])
        assert kernel.ledger not in hub._hubs


TEXTS = st.sampled_from(["plain", "fail", "noisy", "delegate", "nap pay", "noisy delegate missing"])
OTHERS = ("wake", "withdraw", "stall", "fork", "subagent", "abort", "retry", "configure", "document", "chore")
STEPS = st.one_of(
    st.tuples(st.just("submit"), TEXTS, st.sampled_from(["follow_up", "steer"])),
    st.tuples(st.just("attach"), st.integers(0, 6)),
    st.just("go"),
    st.sampled_from([*OTHERS, "write", "reset", "compact"]),
)


def test_a_watcher_that_applies_the_operations_equals_a_fresh_view(monkeypatch):
    monkeypatch.setattr(progress, "COMMIT_INTERVAL", 0)
    monkeypatch.setattr(progress, "OUTPUT_BYTES_PER_SECOND", float("inf"))
    monkeypatch.setattr(hub, "BACKLOG", 5)

    @settings(max_examples=25, derandomize=True, deadline=None, database=None)
    @given(st.lists(st.tuples(STEPS, st.none() | st.integers(0, 12)), min_size=15, max_size=40))
    def check(steps):
        asyncio.run(play(steps))

    check()
