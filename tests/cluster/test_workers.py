"""Isolated tools in a member, whose partitions share one pool."""

import asyncio
import ctypes
import os
import subprocess
import sys

import pytest

from repertory.actors import Extension, InvalidInput, ToolContext, Workers, tool
from support.clinic import clinic
from support.clusters import database_on, is_even, member, one_in_each_partition, until
from support.isolation import Printed, descriptors, parent_of
from support.namespaces import Network
from support.postgres import run_sql
from support.process_groups import until_ended

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="These tests read /proc.")


async def isolated_clinic(store, *, requires=(), **options):
    @tool(isolation="process", requires=requires)
    async def wreck(ctx: ToolContext, what: str) -> str:
        if what == "segfault":
            ctypes.string_at(0)
        if what == "hang":
            ctx.print(os.getpid())
            sum(range(10**18))
        return await ctx.memo("what", what)

    harness = clinic(store, **options)
    await harness.install(Extension("clinic", tools=[wreck]))
    return harness


async def test_a_lost_partition_kills_its_own_isolated_call_and_no_other(postgres_url):
    harness = await isolated_clinic(postgres_url)
    printed = Printed(harness)
    async with member(harness) as host:
        chats = await one_in_each_partition(host.client)
        said = ["wreck segfault", "wreck nothing"] * 2
        answers = await asyncio.gather(*(chat.ask(text) for chat, text in zip(chats, said, strict=True)))
        assert [each.text for each in answers] == ["wreck segfault: cut off", "wreck nothing: ok"] * 2

        lost, lost_pid = await chats[0].submit("wreck hang"), await printed.pid()
        kept, kept_pid = await chats[1].submit("wreck hang"), await printed.pid()
        assert parent_of(parent_of(lost_pid)) == parent_of(parent_of(kept_pid))
        sockets = {each for each in descriptors(os.getpid())[3:] if each.startswith("socket:")}
        assert sockets and sockets.isdisjoint(descriptors(kept_pid) + descriptors(parent_of(kept_pid)))

        key = host.server._ownership.roster._schema.lock_key(0)
        run_sql(
            postgres_url,
            f"SELECT pg_terminate_backend(pid) FROM pg_locks WHERE classid::bigint << 32 | objid::bigint = {key}",
        )
        assert (await lost.wait()).text == "wreck hang: cut off"
        await until_ended([lost_pid])
        assert (await host.http.get(f"/v1/submissions/{kept.id}")).json()["status"] == "placed"
        await chats[1].abort()
        await until_ended([kept_pid])


async def test_calls_that_only_wait_for_a_worker_do_not_keep_their_partitions_from_a_newcomer(postgres_url):
    without = await isolated_clinic(postgres_url, requires=["gpu"])
    fitting = await isolated_clinic(postgres_url, requires=["gpu"], workers=Workers(capabilities=["gpu"]))
    async with member(without) as first:
        waiting = [await chat.submit("wreck nothing") for chat in await one_in_each_partition(first.client)]

        async def all_wait():
            return (await first.http.get("/v1/tasks")).text.count("pending. It waits for a worker with gpu") == 4

        await until(all_wait)
        async with member(fitting) as second:
            await until(lambda: is_even(second.http, 2))
            assert [(await each.wait()).text for each in waiting[2:]] == ["wreck nothing: ok"] * 2


async def test_a_member_without_the_workers_secret_does_not_start(postgres_url, monkeypatch):
    monkeypatch.delenv("REPERTORY_WORKER_SECRET", raising=False)
    with pytest.raises(InvalidInput, match="set REPERTORY_WORKER_SECRET"):
        async with member(clinic(postgres_url, workers=Workers(listen="127.0.0.1:7420"))):
            pass


@pytest.mark.usefixtures("postgres_server")  # It skips where there is none.
async def test_a_worker_serves_every_partition_and_stays_joined_when_the_database_restarts(monkeypatch):
    monkeypatch.setenv("REPERTORY_WORKER_SECRET", "a secret for tests alone")
    with Network() as network, (home := network.machine()).entered(), database_on(home) as database:
        workers = Workers(listen=f"{home.address}:7420")
        async with member(await isolated_clinic(database.url(), requires=["gpu"], workers=workers)) as host:
            command = (sys.executable, "-m", "repertory.hosts.cli", "worker", workers.listen, "--capability=gpu")
            worker = network.machine().start(*command, stderr=subprocess.PIPE, text=True)
            chats = await one_in_each_partition(host.client)
            assert (await chats[0].ask("wreck before")).text == "wreck before: ok"
            await asyncio.to_thread(database.restart)
            assert [(await chat.ask("wreck after")).text for chat in chats] == ["wreck after: ok"] * 4
            worker.kill()
            assert worker.stderr.read() == f"Joined the host at {workers.listen}.\n"
