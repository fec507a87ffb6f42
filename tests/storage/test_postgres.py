import asyncio
import math
import traceback
from contextlib import asynccontextmanager, suppress

import pytest

from repertory.actors import Harness, tool
from repertory.storage import (
    PostgresStorage,
    StorageCorrupt,
    StorageError,
    StorageFormatError,
    StorageLocked,
    StorageRejected,
    opened,
)
from repertory.storage.postgres import writer as postgres_writer
from repertory.storage.values import pack
from support.agents import make_harness
from support.clusters import until
from support.postgres import PASSWORD, pgbouncer, run_sql

ONE, TWO = pack(1), pack(2)


class Network:
    """Carries connections to the server, counts what the client sends, and can fall silent."""

    def __init__(self):
        self.sends = 0
        self.silent = False
        self.loses_next_answer = False
        self._lines = []

    def cut(self):
        while self._lines:
            self._lines.pop().close()

    @asynccontextmanager
    async def between(self, server, url):
        async def carry(reader, writer, from_client):
            with suppress(ConnectionError):
                while data := await reader.read(1 << 20):
                    self.sends += from_client
                    if self.loses_next_answer and not from_client:
                        self.loses_next_answer = False
                        self.cut()
                    elif not self.silent:
                        writer.write(data)
            writer.close()

        async def serve(reader, writer):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", server.port)
            self._lines += [writer, far_writer]
            await asyncio.gather(carry(reader, far_writer, True), carry(far_reader, writer, False))

        async with await asyncio.start_server(serve, "127.0.0.1", 0) as proxy:
            yield url.replace(f":{server.port}/", f":{proxy.sockets[0].getsockname()[1]}/")


async def test_partitions_and_schemas_have_their_own_writers_and_rows(postgres_url):
    stores = [
        PostgresStorage(postgres_url),
        PostgresStorage(postgres_url, partition=7),
        PostgresStorage(postgres_url + "?schema=Other&application_name=mine"),
    ]
    await asyncio.gather(*(store.open() for store in stores))
    for number, store in enumerate(stores):
        await store.commit({"a": pack(number), "b": ONE})
    await stores[0].commit({"b": None})
    assert [await store.get(["a", "b"]) for store in stores] == [[pack(0), None], [ONE, ONE], [TWO, ONE]]
    async with opened(PostgresStorage(postgres_url, partition=7, read_only=True)) as reader:
        assert await reader.scan("a", "z", 9) == [("a", ONE), ("b", ONE)]
        assert await reader.partitions() == [0, 7]
    await asyncio.gather(*(store.close() for store in stores))


async def test_a_former_writer_that_is_still_connected_commits_nothing(postgres_url):
    async with opened(PostgresStorage(postgres_url)) as former:
        await former.commit({"a": ONE})
        await former._writer.link.run("SELECT pg_advisory_unlock_all()")  # As a connection pooler might.
        async with opened(PostgresStorage(postgres_url)) as owner:
            with pytest.raises(StorageLocked, match="taken"):
                await former.commit({"a": None, "b": TWO})
            assert await owner.scan("a", "z", 9) == [("a", ONE)]


async def test_a_commit_is_one_round_trip(postgres_server, postgres_url):
    network = Network()
    async with network.between(postgres_server, postgres_url) as url, opened(PostgresStorage(url)) as store:
        for _ in range(10):  # Past the one that prepares the statement.
            await store.commit({"a": ONE})
        before = network.sends
        await store.commit({f"row/{number}": ONE for number in range(100)} | {"a": None})
        assert network.sends - before == 1


async def test_a_commit_on_a_dead_network_ends_as_uncertain(postgres_server, postgres_url):
    network = Network()
    async with (
        network.between(postgres_server, postgres_url) as url,
        opened(PostgresStorage(url, timeout=1.5)) as store,
    ):
        network.silent = True
        with pytest.raises(StorageError, match=r"no answer in 1\.5 seconds") as raised:
            await store.commit({"a": ONE})
        assert type(raised.value) is StorageError


async def test_after_a_server_crash_reads_go_on_and_commits_need_a_reopening(postgres_server, postgres_url):
    run_sql(postgres_url, f"ALTER DATABASE {postgres_url.rpartition('/')[2]} SET synchronous_commit = off")
    async with opened(PostgresStorage(postgres_url)) as store:
        assert await store._writer.link.run("SHOW synchronous_commit") == [("on",)]
        await store.commit({"a": ONE})
        postgres_server.restart()
        assert await asyncio.gather(store.get(["a"]), store.get(["a"])) == [[ONE], [ONE]]
        for _ in range(2):
            with pytest.raises(StorageError) as raised:
                await store.commit({"a": TWO})
            assert type(raised.value) is StorageError
    async with opened(store):
        await store.commit({"a": TWO})


async def test_a_statement_that_the_server_refuses_is_a_rejection(postgres_url):
    async with opened(PostgresStorage(postgres_url)) as store:
        await store.commit({"a": ONE})
        run_sql(postgres_url, "ALTER TABLE repertory.rows ADD CHECK (key <> 'refused')")
        with pytest.raises(StorageRejected):
            await store.commit({"a": None, "b": ONE, "refused": ONE})
        await store.commit({"c": ONE})
        assert await store.get(["a", "b", "c"]) == [ONE, None, ONE]


async def test_a_batch_that_the_server_would_hang_up_on_is_a_rejection(postgres_url):
    async with opened(PostgresStorage(postgres_url)) as store:
        with pytest.raises(StorageRejected, match="too large"):
            await store.commit(dict.fromkeys(map(str, range(1100)), pack("x" * 2**20)))
        await store.commit({"a": ONE})


async def test_a_databases_statement_timeout_does_not_end_long_work(postgres_url):
    async with opened(PostgresStorage(postgres_url)) as store:
        run_sql(postgres_url, f"ALTER DATABASE {postgres_url.rpartition('/')[2]} SET statement_timeout = 200")
        await store.commit({"a": ONE})
        async with store.snapshot() as snapshot:
            await snapshot.query("SELECT pg_sleep(0.3)", ())
            assert await snapshot.get(["a"]) == [ONE]


async def test_libpqs_variables_are_followed(postgres_url, monkeypatch):
    monkeypatch.setenv("PGAPPNAME", "billing")
    async with opened(PostgresStorage(postgres_url, timeout=math.inf)):
        holders = "SELECT application_name FROM pg_locks JOIN pg_stat_activity USING (pid) WHERE locktype = 'advisory'"
        assert run_sql(postgres_url, f"{holders} AND datname = current_database()") == [("billing",)]


async def test_a_damaged_row_fails_only_the_reads_that_reach_it(postgres_url):
    async with opened(PostgresStorage(postgres_url)) as store:
        await store.commit({"a": ONE, "b": ONE})
        run_sql(postgres_url, "UPDATE repertory.rows SET body = '2' WHERE key = 'b'")
        assert await store.scan("a", "z", 1) == [("a", ONE)]
        with pytest.raises(StorageCorrupt, match="row b "):
            await store.get(["b"])


async def test_errors_never_show_the_password(postgres_server):
    url = postgres_server.url()
    for wrong in (url.replace(PASSWORD, PASSWORD + "x"), url + "_missing", url.replace(str(postgres_server.port), "1")):
        store = PostgresStorage(wrong)
        with pytest.raises(StorageError) as raised:
            await store.open()
        assert PASSWORD not in "".join(traceback.format_exception(raised.value)) + repr(store)


async def test_what_is_not_ours_to_read_is_refused_untouched(postgres_url):
    run_sql(postgres_url, "CREATE TABLE public.theirs (x int)")
    with pytest.raises(StorageFormatError, match="not a Repertory store"):
        await PostgresStorage(postgres_url, schema="public").open()
    assert run_sql(postgres_url, "SELECT tablename::text FROM pg_tables WHERE schemaname = 'public'") == [("theirs",)]
    async with opened(PostgresStorage(postgres_url)):
        run_sql(postgres_url, "UPDATE repertory.repertory_format SET format = 99")
    with pytest.raises(StorageFormatError, match="format 99"):
        await PostgresStorage(postgres_url).open()
    assert run_sql(postgres_url, "SELECT epoch FROM repertory.writers") == [(1,)]


async def test_power_durability_refuses_a_server_that_does_not_sync(postgres_server, postgres_url):
    try:
        run_sql(postgres_url, "ALTER SYSTEM SET fsync = off")
        postgres_server.reload(fsync="off")
        with pytest.raises(StorageError, match="fsync off"):
            await Harness(postgres_url).open()
        async with Harness(postgres_url, durability="process") as harness:
            assert harness.is_open
    finally:
        run_sql(postgres_url, "ALTER SYSTEM RESET fsync")
        postgres_server.reload(fsync="on")


async def test_a_tools_result_outlives_connections_that_were_cut_while_it_ran(postgres_server, postgres_url):
    network = Network()

    @tool
    async def deploy() -> str:
        network.cut()
        return "deployed"

    async with network.between(postgres_server, postgres_url) as url, make_harness(url, tools=[deploy]) as harness:
        assert "deployed" in (await (await harness.root()).ask("deploy")).text
        with pytest.raises(StorageLocked):
            await PostgresStorage(postgres_url).open()


async def test_a_commit_whose_answer_was_lost_is_never_called_rejected(postgres_server, postgres_url):
    network = Network()
    async with network.between(postgres_server, postgres_url) as url, opened(PostgresStorage(url)) as store:
        await store.commit({"a": ONE})
        network.loses_next_answer = True
        await store.commit({"a": None, "b": TWO})
        assert await store.scan("a", "z", 9) == [("b", TWO)]

        run_sql(postgres_url, "CREATE SEQUENCE tries; ALTER TABLE repertory.rows ADD CHECK (nextval('tries') < 3)")
        network.loses_next_answer = True
        with pytest.raises(StorageError) as raised:
            await store.commit({"c": ONE})
        assert (type(raised.value), await store.get(["c"])) == (StorageError, [ONE])


async def test_a_writer_that_was_cut_off_does_not_come_back_after_another(postgres_server, postgres_url):
    network = Network()
    async with network.between(postgres_server, postgres_url) as url, opened(PostgresStorage(url)) as former:
        network.cut()
        async with opened(PostgresStorage(postgres_url, lock_timeout=30)) as other:
            await other.commit({"a": ONE})
        with pytest.raises(StorageLocked, match="took"):
            await former.commit({"a": TWO})
        async with opened(PostgresStorage(postgres_url, lock_timeout=30)) as other:
            assert await other.get(["a"]) == [ONE]


async def test_an_idle_writer_keeps_its_connection_in_use(postgres_server, postgres_url, monkeypatch):
    monkeypatch.setattr(postgres_writer, "_PING_SECONDS", 0.01)
    network = Network()
    async with network.between(postgres_server, postgres_url) as url, opened(PostgresStorage(url, partition=3)):
        before = network.sends
        await until(lambda: network.sends > before + 2)


@pytest.mark.parametrize("round_robin", [0, 1])
async def test_a_pool_that_shares_sessions_is_refused_and_left_as_it_was(postgres_server, postgres_url, round_robin):
    changed = "SELECT name FROM pg_settings WHERE source = 'session' UNION SELECT name FROM pg_prepared_statements"
    with pgbouncer(
        postgres_server, postgres_url, pool_mode="transaction", server_round_robin=round_robin, min_pool_size=2
    ) as url:
        before = run_sql(url, changed)
        for read_only in (False, True):
            with pytest.raises(StorageError, match="pool in session mode"):
                await PostgresStorage(url, read_only=read_only).open()
        assert [run_sql(url, changed) for _ in range(3)] == [before] * 3


async def test_a_pool_in_session_mode_works(postgres_server, postgres_url):
    with pgbouncer(postgres_server, postgres_url, pool_mode="session") as url:
        async with make_harness(url) as harness:
            assert (await (await harness.root()).ask("hi")).status == "done"
        assert run_sql(url, "SHOW enable_seqscan") == [("on",)]


async def test_a_database_may_publish_all_its_tables(postgres_url):
    run_sql(postgres_url, "CREATE PUBLICATION everything FOR ALL TABLES")
    for _ in range(2):
        async with make_harness(postgres_url) as harness:
            chat = await harness.conversation()
            assert (await chat.ask("hi")).status == "done"
            await chat.delete()
