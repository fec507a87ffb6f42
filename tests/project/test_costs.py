"""What a run costs, counted and not timed."""

import asyncio
from collections import deque

import apsw

from repertory.actors import Actor, Extension, handler, task, tool
from repertory.storage import SqliteStorage
from support.agents import make_harness
from support.internals import actor_cells


@tool(replay="safe")
async def lookup() -> str:
    return "found"


class Tally(Actor):
    @handler
    async def add(self) -> None:
        self.state["count"] = self.state.get("count", 0) + 1


async def double(number: int) -> int:
    return 2 * number


@task
async def doubling(ctx, steps: int) -> None:
    for number in range(steps):
        await ctx.step(double, number)


class CountingSqlite(SqliteStorage):
    commits = rows = reads = encoded = 0

    async def commit(self, batch):
        self.commits += 1
        self.rows += len(batch)
        self.encoded += sum(len(body or b"") for body in batch.values())
        await super().commit(batch)

    async def get(self, keys):
        self.reads += 1
        return await super().get(keys)

    async def scan(self, *args, **options):
        self.reads += 1
        return await super().scan(*args, **options)


async def run(harness, name):
    assert (await (await harness.conversation(name)).ask("lookup")).text == "got: found"


async def cost_of(path, work):
    storage = CountingSqlite(path / "store.db")
    counting = Extension("counting", actors=[Tally], tasks=[doubling])
    async with make_harness(storage, tools=[lookup], extensions=[counting]) as harness:
        await run(harness, "first")
        storage.commits = storage.rows = storage.reads = 0
        statements = []
        for connection in apsw.connections():
            connection.trace_v2(apsw.SQLITE_TRACE_STMT, lambda event: statements.append(event["sql"]))
        await work(harness)
        return storage.commits, storage.rows, storage.reads, len(statements)


async def test_a_run_with_a_tool_call_in_a_new_conversation(tmp_path):
    commits, rows, reads, sql = await cost_of(tmp_path, lambda harness: run(harness, "second"))
    assert (commits, reads) == (5, 1)
    assert rows <= 39
    assert 5 < sql <= 19


async def test_the_messages_and_the_encoded_bytes_of_a_run(tmp_path):
    class Mail(deque):
        sent = 0

        def append(self, letter):
            self.sent += 1
            super().append(letter)

    async with make_harness(storage := CountingSqlite(tmp_path / "store.db"), tools=[lookup]) as harness:
        await run(harness, "first")
        system = actor_cells(harness)[0].base
        system.mail, storage.encoded = Mail(system.mail), 0
        await run(harness, "second")
        assert 10 < system.mail.sent <= 35
        assert 1000 < storage.encoded <= 2700


async def test_a_late_run_of_a_conversation_reads_nothing(tmp_path):
    async def work(harness):
        chat = await harness.conversation("first")
        for _ in range(50):
            await chat.ask("lookup")

    commits, _, reads, _ = await cost_of(tmp_path, work)
    assert (commits, reads) == (4 * 50, 0)


async def test_parallel_runs_share_their_commits(tmp_path):
    async def work(harness):
        await asyncio.gather(*(run(harness, f"chat-{number}") for number in range(500)))

    commits, _, reads, sql = await cost_of(tmp_path, work)
    assert commits <= 50
    assert reads <= 25
    assert sql <= 2 * 500


async def test_first_messages_to_many_actors_share_their_reads(tmp_path):
    async def work(harness):
        await asyncio.gather(*(harness.actor(Tally, str(number)).ask(Tally.add) for number in range(500)))

    commits, _, reads, _ = await cost_of(tmp_path, work)
    assert commits <= 25
    assert reads <= 25


async def test_a_step_is_two_commits_of_which_one_rewrites_its_task(tmp_path):
    async def work(harness):
        await (await (await harness.conversation("first")).start(doubling, 100)).wait()

    commits, rows, _, _ = await cost_of(tmp_path, work)
    assert 2 * 100 < commits <= 2 * 100 + 3
    assert rows <= 6 * 100 + 20  # Its line twice, the clock twice, the task, and the line's deletion at the end.
