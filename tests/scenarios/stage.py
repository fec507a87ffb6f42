"""A scenario's declarations as a harness: its model, tools, hooks, tasks and documents."""

import asyncio
from collections import defaultdict
from dataclasses import replace

from notation import markers, message_row, parse_call, written_call

from repertory.actors import (
    Agent,
    Block,
    CompactionPolicy,
    Document,
    Done,
    Extension,
    Fail,
    Harness,
    ModelError,
    RetryPolicy,
    Streamed,
    Task,
    ToolContext,
    ToolError,
    ToolResult,
    Wait,
    tool,
)
from repertory.extensions import Scripted
from repertory.storage import storage_for


class Gate:
    def __init__(self):
        self.reached = asyncio.Event()
        self.opened = asyncio.Event()


class Stage:
    def __init__(self, scenario, store, journal, idle):
        self.journal, self.idle = journal, idle
        self.gates = defaultdict(Gate)
        self.documents = {name: Document(name, list[str], fork=fork) for name, fork in scenario.get("docs", {}).items()}
        self._rules = scenario.get("model", {})
        self._hooks = scenario.get("hooks", {})
        self._tasks = scenario.get("tasks", {})
        self._stored = {}
        self._installed = set()
        hooks = {"before_tool": self._before_tool, "after_tool": self._after_tool, "on_yield": self._on_yield}
        tools = [self._tool(name, fields) for name, fields in scenario.get("tools", {}).items()]
        self.harness = Harness(
            # PostgreSQL takes a moment to notice that the last process has died.
            idle.watch(storage_for(store, lock_timeout=30)),
            providers={"scripted": Scripted(self._reply)},
            extensions=[Extension("scenario", tools=tools, **{name: hooks[name] for name in self._hooks})],
            agent=Agent(model="scripted/model"),
            retry=RetryPolicy(retries=3, delay=0.001),
            compaction=CompactionPolicy(automatic=False, keep_tokens=0),
            close_grace=0,
        )
        self.harness.subscribe(self._note_streamed)
        for name in self._tasks:
            if name not in journal.changes.get("missing", ()):
                self.install(name)

    def install(self, name):
        fields, definition = self._tasks[name], Task(name)

        @definition.phase
        async def begin(ctx):
            if not fields.get("children"):
                return await work(ctx)
            children = await ctx.commit(lambda tx: [tx.start(each) for each in fields["children"]], key="children")
            for child, child_id in zip(fields["children"], children, strict=True):
                self.journal.write("label", child, "task", child_id)
            # Children with nothing to wait for would race a failing sibling. Letting them end gives one record.
            for child, child_id in zip(fields["children"], children, strict=True):
                if child in self._installed and not self._tasks[child].keys() & {"gate", "children"}:
                    await ctx.task(child_id).wait()
            return Wait(children, fields.get("policy", "all_settled"), then=work)

        @definition.phase
        async def work(ctx):
            self.journal.write("start", f"task {name}")
            await self._pass(fields.get("gate"))
            if fields.get("fail"):
                return Fail("The scenario says so.")
            return Done([child.outcome for child in ctx.wake.value] if ctx.wake else [])

        @definition.on_abort
        async def undo(ctx):
            self.journal.write("abort", name)
            await self._pass(fields.get("abort_gate"))

        self.harness.install(Extension(f"task {name}", tasks=[definition]))
        self._installed.add(name)

    async def _pass(self, gate):
        if gate is not None:
            self.gates[gate].reached.set()
            await self.gates[gate].opened.wait()

    async def _until_stored(self, streamer):
        """Waits for the commit of what a tool's task, or a conversation's model, has just streamed."""
        self._stored[streamer] = asyncio.Event()
        await self._stored[streamer].wait()

    def _note_streamed(self, event):
        if isinstance(event, Streamed) and event.text:
            streamer = event.task_id if event.channel == "output" else event.conversation_id
            if streamer in self._stored:
                self._stored.pop(streamer).set()

    async def _reply(self, request):
        await self.idle.wait()  # No real model answers before the step after a `submit` is taken.
        everything = markers(" ".join([request.system, *(each.text for each in request.messages)])).split()
        if "@summarize" in everything:
            key, seen = "summary", sorted(set(everything))
        else:
            last = request.messages[-1]
            key = last.name if last.role == "tool" else markers(last.text)
            seen = [message_row(each) for each in request.messages]
        self.journal.write("start", f"model {key}")
        self.journal.write("saw", key, seen)
        rule = self._rules.get(key, {})
        if self.journal.starts[f"model {key}"] <= rule.get("flaky", 0):
            raise ModelError("The model is overloaded.", retryable=True)
        if partial := rule.get("partial", ""):
            yield partial
            if key != "summary":  # That is stored only once it is whole.
                await self._until_stored(request.conversation_id)
        await self._pass(rule.get("gate"))
        if rule.get("fatal"):
            raise ModelError("The model refuses the request.")
        if "calls" in rule:
            yield [parse_call(each) for each in rule["calls"]]
        else:
            yield " " * bool(partial) + rule.get("text", f"@re_{key.replace('@', '')}")

    def _tool(self, name, declared):
        replay = self.journal.changes.get("replay", {}).get(name, declared.get("replay", "unsafe"))

        @tool(name=name, replay=replay)
        async def run(ctx: ToolContext, x: str):
            """Does what the scenario declares."""
            fields = {key: each.replace("$x", x) if isinstance(each, str) else each for key, each in declared.items()}
            self.journal.write("start", f"tool {name}({x})")
            if "add" in fields:
                await ctx.commit(lambda tx: tx.document(self.documents[fields["add"]]).append(f"@{x}"))
            if "spawn" in fields:
                spawned = await ctx.commit(lambda tx: tx.start(fields["spawn"], background=True))
                self.journal.write("label", fields["spawn"], "task", spawned)
            if fields.get("print"):
                ctx.print(fields["print"])
                await self._until_stored(ctx.task_id)
            await self._pass(fields.get("gate"))
            if "raise" in fields:
                raise ToolError(fields["raise"])
            if fields.get("subagent"):
                return await self._delegate(ctx, x)
            return ToolResult(
                fields.get("text"), handoff=fields.get("handoff"), terminate=fields.get("terminate", False)
            )

        return run

    async def _delegate(self, ctx, name):
        child = await ctx.conversation()
        self.journal.write("conversation", name, child.id)
        submission = await child.submit(f"@{name}", request_id=ctx.idempotency_key)
        self.journal.write("label", f"@{name}", "submission", submission.id)
        answer = await submission.wait()
        return markers(answer.text) if answer.status == "done" else "@unanswered"

    async def _before_tool(self, ctx, call):
        written = written_call(call.name, call.arguments)
        if (fields := self._hooks["before_tool"].get(written)) is None:
            return None
        self.journal.write("start", f"hook {written}")
        await self._pass(fields.get("gate"))
        return Block(fields["block"]) if "block" in fields else fields.get("args")

    async def _after_tool(self, ctx, call, result):
        text = self._hooks["after_tool"].get(call.name)
        return None if text is None else replace(result, text=text)

    async def _on_yield(self, ctx, response):
        return self._hooks["on_yield"].get(markers(response.text))
