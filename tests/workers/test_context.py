import asyncio
import importlib
import os
import sys
import threading
from dataclasses import dataclass, field

from pydantic import BaseModel

from repertory.actors import (
    Agent,
    Call,
    Conversation,
    Document,
    Extension,
    Image,
    NotFound,
    Sleep,
    Tool,
    ToolContext,
    ToolError,
    ToolResult,
    Workers,
    task,
    tool,
)
from repertory.extensions import LocalEnvironment
from support.agents import make_harness
from support.isolation import last_result, result_of, until_shown


async def test_the_context_gives_the_same_in_a_worker_as_in_the_host(tmp_path):
    @dataclass
    class Notes:
        lines: list[str] = field(default_factory=list)

        def count(self):
            return len(self.lines)

    notes, count = Document("notes", Notes), Notes.count

    @task
    async def double(ctx, number: int):
        return 2 * number

    @tool
    async def helper(word: str) -> str:
        return word.upper()

    async def tour(ctx: ToolContext) -> dict:
        def add(tx):
            tx.document(notes).lines.append("one")
            return tx.append("noted", conversation=ctx.chat).text

        seen = {"metadata": ctx.metadata, "model": ctx.agent.model, "deps": ctx.deps, "wake": ctx.wake}
        seen["ids"] = [ctx.chat.id == ctx.conversation_id, len(ctx.idempotency_key), ctx.now() > 0]
        seen["types"] = [isinstance(ctx, ToolContext), isinstance(ctx.chat, Conversation), ctx.chat == ctx.chat]
        seen["memo"] = [await ctx.memo("k"), await ctx.memo("k", 1), await ctx.memo("k", 2), await ctx.memo("k")]
        seen["commit"] = [await ctx.commit(add, key="add"), await ctx.commit(add, key="add")]
        document = await ctx.document(notes)
        seen["document"] = [type(document) is Notes, document.count()]
        await ctx.commit(lambda tx: tx.set_document(notes, document))
        started = await ctx.start(double, 21)
        seen["task"] = [(await started.wait()).result, (await ctx.task(started.id).info()).outcome]
        child = await ctx.conversation(agent=Agent(instructions="Be brief."))
        async with child.events() as events:
            seen["ask"] = (await child.ask("hello")).text
            seen["event"] = type(await anext(events)).__name__
        seen["submit"] = (await (await ctx.submit(child, "again")).wait()).text
        seen["entries"] = [entry.text async for entry in child.entries() if entry.kind != "system"]
        seen["call"] = (await ctx.call(helper, {"word": "up"})).text
        seen["together"] = await asyncio.gather(*(ctx.memo(str(number), number) for number in range(5)))
        seen["file"] = [chunk.decode() async for chunk in ctx.environment.read("file")]
        try:
            await ctx.find("nobody")
        except NotFound as error:
            seen["missing"] = str(error)
        try:
            await ctx.chat.ask("myself")
        except Exception as error:
            seen["self"] = type(error).__name__
        return seen

    (tmp_path / "file").write_text("content")
    tools = [tool(tour, name="inside"), tool(tour, name="outside", isolation="process"), helper]
    options = {"deps": {"region": "eu"}, "environment": lambda directory: LocalEnvironment(tmp_path)}
    async with make_harness(tools=tools, tasks=[double], **options) as harness:
        results = []
        for name in ("inside", "outside"):
            chat = await harness.conversation(name, metadata={"tenant": "a"})
            await chat.ask(name, timeout=60)
            results.append(await last_result(chat))
            assert await chat.document(notes) == Notes(["one"])
    assert [each.error for each in results] == [None, None], results[1].text
    assert results[1].text == results[0].text
    assert '"task": [42, "completed"]' in results[1].text and '"self": "SelfWait"' in results[1].text
    assert Notes.count is count


async def test_arguments_results_and_errors_are_the_same_in_a_worker_as_in_the_host():
    class Place(BaseModel):
        city: str

    class Odd(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    def fail(error):
        raise error

    cases = {
        "model": lambda ctx, place: Place(city=place.city.upper()),
        "rich": lambda ctx, place: ToolResult("x", details={"a": 1}, images=[Image(b"\x89PNG", "image/png")]),
        "printed": lambda ctx, place: [ctx.print(each) for each in ("a\0", "\ud83d", "\ude00", "\ud83d", "!")] and None,
        "flood": lambda ctx, place: ctx.print("é\n" * 200_000),
        "huge": lambda ctx, place: "x" * 5_000_000,
        "plain": lambda ctx, place: fail(ToolError("No such city.")),
        "odd": lambda ctx, place: fail(Odd(1, 2)),
        "locked": lambda ctx, place: fail(
            ValueError(type("Held", (), {"lock": threading.Lock(), "__repr__": lambda _: "h"})())
        ),
        "exit": lambda ctx, place: sys.exit(4),
        "memory": lambda ctx, place: fail(MemoryError()),
        "sleep": lambda ctx, place: Sleep(1),
    }

    def act(ctx: ToolContext, case: str, place: Place):
        return cases[case](ctx, place)

    def reply(request):
        last = request.messages[-1]
        return "done" if last.role == "tool" else Call("act", {"case": last.text, "place": {"city": "Porto"}})

    outcomes = []
    for isolation in (None, "process"):
        options = {"tools": [tool(act, isolation=isolation)], "shown_errors": [BaseException]}
        async with make_harness(reply=reply, **options) as harness:
            results = {case: await result_of(harness, case) for case in cases}
        outcomes.append({case: (each.text, each.error, {**each.data, "call": ""}) for case, each in results.items()})
    assert outcomes[1] == outcomes[0]
    assert outcomes[1]["model"][0] == '{"city": "PORTO"}'
    assert outcomes[1]["odd"][0] == "The tool act raised Odd: 1 and 2"


async def test_what_cannot_be_sent_is_named(tmp_path, monkeypatch):
    lock = threading.Lock()
    (tmp_path / "vanishing.py").write_text("def answer(): return 42")
    monkeypatch.syspath_prepend(tmp_path)
    vanishing = importlib.import_module("vanishing")
    (tmp_path / "vanishing.py").unlink()
    isolated = tool(isolation="process")

    @isolated
    def closure():
        return lock.locked()

    @isolated
    def host():
        return harness.is_open

    @isolated
    def deps(ctx: ToolContext):
        return ctx.deps.locked()

    @isolated
    def result():
        return (line for line in "ab")

    @isolated
    async def change(ctx: ToolContext):
        held = threading.Lock()
        await ctx.commit(lambda tx: held.locked())

    @isolated
    def module():
        return vanishing.answer()

    expected = {
        closure: "did not run, since it cannot be sent to a worker (TypeError: cannot pickle '_thread.lock' object)",
        host: "it holds the harness",
        deps: "ctx.deps cannot be copied to the worker",
        result: "ran, but its result cannot leave its worker",
        change: "What commit() was given cannot be sent to the host",
        module: "No module named 'vanishing'",
    }
    async with make_harness(tools=expected, deps=lock) as harness:
        for each, words in expected.items():
            entry = await result_of(harness, each.name)
            assert entry.error == "tool_error" and words in entry.text


async def test_a_sleeping_tool_gives_up_its_worker_and_is_told_why_it_woke():
    @tool(isolation="process", replay="safe")
    def ask_person(ctx: ToolContext) -> str | Sleep:
        if ctx.wake is None:
            return Sleep(signal="reply", commit=lambda tx: tx.append("asked"))
        return ctx.wake.value

    async def echo(ctx, arguments):
        return "free"

    other = Tool.from_schema("other", "", {"type": "object"}, echo, isolation="process")
    async with make_harness(tools=[ask_person, other], workers=Workers(processes=1)) as harness:
        chat = await harness.root()
        submission = await chat.submit("ask_person")
        await until_shown(harness, "sleeping until signal reply")
        sleepers = [each async for each in harness.sleeping("reply")]
        assert (await result_of(harness, "other")).text == "free"
        await harness.signal(sleepers[0].id, "reply", "yes")
        assert (await submission.wait(60)).text == "got: yes"
        assert "asked" in [entry.text async for entry in chat.entries()]


async def test_a_replaced_tool_runs_with_its_new_code_and_modules(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def version(number):
        (tmp_path / "prices.py").write_text(f"PRICE = {number}")

        @tool(isolation="process")
        def price() -> str:
            return f"{number} {importlib.import_module('prices').PRICE}"

        return Extension("shop", tools=[price])

    async with make_harness(extensions=[version(1)]) as harness:
        assert (await result_of(harness, "price")).text == "1 1"
        harness.install(version(20))
        assert (await result_of(harness, "price")).text == "20 20"


async def test_a_call_has_the_present_directory_and_variables_of_its_host(tmp_path, monkeypatch):
    @tool(isolation="process")
    def look() -> str:
        names = ("COLOUR", "TZ", "REPERTORY_WORKER_SECRET")
        return " ".join([os.getcwd(), *(os.environ.get(name, "-") for name in names)])

    monkeypatch.delenv("TZ", raising=False)
    monkeypatch.setenv("REPERTORY_WORKER_SECRET", "not for tools")
    async with make_harness(tools=[look]) as harness:
        assert (await result_of(harness, "look")).text == f"{os.getcwd()} - - -"
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("COLOUR", "red")
        assert (await result_of(harness, "look")).text == f"{tmp_path} red - -"


async def test_a_thread_that_outlives_its_call_cannot_reach_the_next_one():
    @tool(isolation="process")
    def first(ctx: ToolContext):
        def linger():
            sys.go.wait()
            ctx.print("stale")
            try:
                ctx.blocking(ctx.memo("k", 1))
            except Exception as error:
                sys.outcome = type(error).__name__

        sys.go, sys.thread = threading.Event(), threading.Thread(target=linger)
        sys.thread.start()

    @tool(isolation="process")
    def second(ctx: ToolContext):
        sys.go.set()
        sys.thread.join()
        ctx.print(sys.outcome)

    async with make_harness(tools=[first, second]) as harness:
        await result_of(harness, "first")
        assert (await result_of(harness, "second")).text == "Superseded"
