import asyncio
from datetime import timedelta

import pytest
from typer.testing import CliRunner

from repertory.actors import (
    Document,
    InvalidInput,
    ModelError,
    NotFound,
    Pruned,
    Sleep,
    ToolContext,
    task,
    tool,
)
from repertory.extensions.testing import FakeClock, FaultyStorage
from repertory.hosts.cli import app
from repertory.storage import MemoryStorage, opened, storage_for, verify
from support.agents import Gate, transcript
from support.conversations import Model, deletable_rows, held_by, in_turn, rows_of

DAY = 86_400
LOG = Document("log", list[str], scope="task", history=True)
TODO = Document("todo", list[str])


@task
async def chore(ctx):
    await ctx.memo("note", "a memo")
    for line in ("one", "two"):
        await ctx.commit(lambda tx, line=line: tx.document(LOG).append(line))
    return "done"


@tool(replay="safe")
async def delegate(ctx: ToolContext) -> str:
    return (await (await ctx.conversation()).ask("job")).text


async def names(harness):
    return [each.name async for each in harness.conversations()]


async def asleep(handle):
    while (await handle.info()).status != "sleeping":
        await asyncio.sleep(0)
    return handle


async def test_old_tasks_go_with_their_memos_and_documents_and_the_transcript_stays():
    clock, store = FakeClock(), MemoryStorage()
    async with Model().harness(store, tools=[delegate], tasks=[chore], clock=clock) as harness:
        chat = await harness.root()
        await chat.ask("delegate", request_id="1")
        old = await (await chat.start(chore)).wait()
        clock.advance(8 * DAY)
        young = await (await chat.start(chore)).wait()
        before, said = await rows_of(store), await transcript(chat)
        assert await harness.prune(tasks=timedelta(days=7), dry_run=True) == Pruned(4, 0)
        assert await rows_of(store) == before
        steps = []
        assert await harness.prune(tasks=7 * DAY, progress=lambda *step: steps.append(step)) == Pruned(4, 0)
        assert steps == [(5, 5)]
        of_tasks = [key for key in await rows_of(store) if "/t0_" in key]
        assert of_tasks == [key for key in before if young.id in key]
        with pytest.raises(NotFound, match="pruned"):
            await harness.task(old.id)
        assert (await chat.ask("delegate", request_id="1")).text == "got: re: job"
        assert await transcript(chat) == said
        assert await verify(store) == []


async def test_what_unfinished_work_names_stays():
    @task
    async def patient(ctx):
        child, aside = await ctx.start(chore, key="a"), await ctx.start(chore, key="b", background=True)
        asked = await ctx.submit("advisor", "advice", key="c")
        results = [(await child.wait()).result, (await aside.wait()).result, (await asked.wait()).text]
        return Sleep(signal="go") if ctx.wake is None else results

    clock = FakeClock()
    async with Model().harness(tasks=[patient, chore], clock=clock) as harness:
        await harness.conversation("advisor")
        await harness.conversation("unused")
        handle = await asleep(await (await harness.root()).start(patient, background=True))
        clock.advance(DAY)
        assert await harness.prune(tasks=0, conversations=0) == Pruned(1, 1)
        await handle.signal("go")
        assert (await handle.wait()).result == ["done", "done", "re: advice"]
        clock.advance(DAY)
        assert await harness.prune(tasks=0, conversations=0) == Pruned(3, 2)


async def test_a_conversation_goes_only_when_all_of_it_is_old_and_idle():
    clock, store, model, gate = FakeClock(), MemoryStorage(), Model(), Gate()
    async with model.harness(store, tools=[delegate], tasks=[chore], clock=clock) as harness:
        chats = {name: await harness.conversation(name) for name in ("old", "edited", "worked", "parent", "stalled")}
        for chat in chats.values():
            await chat.ask("delegate")
        fork = await chats["old"].fork("fork")
        usual, model.reply = model.reply, in_turn(held_by(gate, None), ModelError("down"))
        failing = await chats["stalled"].submit("fails")
        await chats["stalled"].submit("stays queued")
        gate.open()
        await failing.wait()
        model.reply = usual
        clock.advance(100 * DAY)
        await fork.ask("recent")
        await chats["edited"].commit(lambda tx: tx.document(TODO).append("recent"))
        await (await chats["worked"].start(chore)).wait()
        child = await anext(harness.conversations(parent=chats["parent"]))
        await (await harness.conversation(child.id)).write("recent")
        assert await harness.prune(conversations=90 * DAY, dry_run=True) == Pruned(0, 2)
        assert await harness.prune(conversations=90 * DAY) == Pruned(0, 2)
        assert list(filter(None, await names(harness))) == ["edited", "worked", "parent", "stalled", "fork"]
        assert len(await transcript(fork)) == 6
        assert await verify(store) == []


@pytest.mark.parametrize("ages", [{}, {"tasks": -1}, {"conversations": "30d"}, {"tasks": timedelta(days=-1)}])
async def test_a_wrong_age_is_refused(ages):
    async with Model().harness() as harness:
        with pytest.raises(InvalidInput, match="prune"):
            await harness.prune(**ages)


async def crashed_store(path):
    """Thirty old conversations, and one whose process died in a tool."""
    gate, store = Gate(), FaultyStorage(storage_for(path))

    @tool(replay="safe")
    async def slow() -> None:
        await gate.wait()

    async with Model().harness(store, tools=[slow], clock=FakeClock(1e9)) as harness:
        for _ in range(30):
            await (await harness.conversation()).ask("filler " * 2000)
        await (await harness.conversation("busy")).submit("slow", request_id="1")
        await gate.reached.wait()
        store.kill()


async def stored_rows(path):
    async with opened(storage_for(path)) as store:
        assert await verify(store) == []
        return await rows_of(store)


@pytest.mark.parametrize("scheme", ["", "jsonl:"])
def test_the_command_gives_space_back_and_leaves_unfinished_work_untouched(scheme, tmp_path):
    def size():
        return sum(each.stat().st_size for each in tmp_path.rglob("*") if each.is_file())

    address = f"{scheme}{tmp_path}/store"
    asyncio.run(crashed_store(address))
    before, large = asyncio.run(stored_rows(address)), size()
    command = ["prune", address, "--tasks", "7d", "--conversations", "12w"]
    dry = CliRunner().invoke(app, [*command, "--dry-run"])
    assert dry.output == "Would remove 30 finished tasks and 30 conversations.\n"
    assert asyncio.run(stored_rows(address)) == before
    assert CliRunner().invoke(app, command).output == "Removed 30 finished tasks and 30 conversations.\n"
    assert size() < large / 5
    after = asyncio.run(stored_rows(address))
    assert [key for key in after if after[key] != before[key]] == ["clock"]
    assert sum(b"running" in body for body in after.values()) == 1


async def test_the_command_only_counts_beside_a_live_harness(tmp_path):
    async with Model().harness(tmp_path / "store.db") as harness:
        await (await harness.root()).ask("hello")
        command = ["prune", str(tmp_path / "store.db"), "--tasks", "0s"]
        dry = await asyncio.to_thread(CliRunner().invoke, app, [*command, "--dry-run"])
        assert dry.output == "Would remove 1 finished task and 0 conversations.\n"
        refused = await asyncio.to_thread(CliRunner().invoke, app, command)
        assert (refused.exit_code, "Another writer" in refused.output) == (2, True)


@pytest.mark.parametrize(
    ("options", "message"), [([], "Say what"), (["--tasks", "7"], "a unit"), (["--tasks", "7d"], "no store")]
)
def test_the_command_explains_a_mistake_and_creates_nothing(options, message, tmp_path):
    result = CliRunner().invoke(app, ["prune", str(tmp_path / "typo.db"), *options])
    assert (result.exit_code, message in result.output, list(tmp_path.iterdir())) == (2, True, [])


async def test_pruning_beside_running_work_disturbs_none_of_it(postgres_url):
    store, reports = storage_for(postgres_url), []
    async with Model().harness(store, tools=[delegate], on_report=reports.append) as harness:

        async def client():
            chat = await harness.conversation()
            return [(await chat.ask("delegate delegate")).text for _ in range(5)]

        clients = asyncio.gather(*(client() for _ in range(4)))
        removed = 0
        while not clients.done():
            removed += (await harness.prune(tasks=0)).tasks
        assert (await clients, reports) == ([["got: re: job"] * 5] * 4, [])
        assert removed + (await harness.prune(tasks=0)).tasks == 4 * 5 * 5
        assert await harness.prune(conversations=0) == Pruned(0, 4 * 11)
        assert list(await deletable_rows(store)) == ["clock"]
