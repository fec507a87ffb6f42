"""A bank of actors under real SIGKILLs, on one host and on three. REPERTORY_KILL_SEED chooses other transfers."""

import asyncio
import os
import random
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from repertory.hosts.client import Client
from repertory.storage import opened, storage_for, verify
from support.bank import APP, Account, Tellers, settled
from support.clusters import is_even, until
from support.servers import TOKEN, ServerProcess, http_client

KILLS = int(os.environ.get("REPERTORY_KILLS", "3"))
SEED = os.environ.get("REPERTORY_KILL_SEED", "1")


@asynccontextmanager
async def working(tellers, count=8):
    stop = asyncio.Event()
    await tellers.open()
    async with asyncio.TaskGroup() as group:
        for number in range(count):
            group.create_task(tellers.work(number, random.Random(f"{SEED} {number}"), stop))
        yield
        stop.set()


async def progress(tellers):
    goal = tellers.done + 40
    await until(lambda: tellers.done >= goal)


@pytest.mark.parametrize("back_end", ["sqlite", "jsonl", "postgres"])
async def test_a_bank_keeps_its_total_on_each_back_end(back_end, request, tmp_path):
    files = {"sqlite": str(tmp_path / "store.db"), "jsonl": f"jsonl:{tmp_path / 'store'}"}
    store = files.get(back_end) or request.getfixturevalue("postgres_url")
    (tmp_path / "app.py").write_text(APP)
    async with ServerProcess(tmp_path, env={"STORE": store}) as server, Client(server.url, token=TOKEN) as client:
        async with working(tellers := Tellers([client])):
            for _ in range(KILLS):
                await progress(tellers)
                await server.kill()
                await server.start()
            await progress(tellers)
        await settled(client)
        await tellers.audit(client)
    async with opened(storage_for(store, read_only=True)) as storage:
        assert await verify(storage) == []


@pytest.mark.timeout(300)
async def test_in_a_cluster_a_bank_keeps_its_total_and_a_schedule_rings_once(postgres_url, tmp_path):
    (tmp_path / "app.py").write_text(APP)
    options = {"env": {"STORE": postgres_url, "TICK": "1"}}
    async with AsyncExitStack() as stack:
        hosts = [ServerProcess(tmp_path, "--partitions=6", **options) for _ in range(3)]
        await asyncio.gather(*map(stack.enter_async_context, hosts))
        clients = [await stack.enter_async_context(Client(each.url, token=TOKEN, patience=0)) for each in hosts]
        https = [await stack.enter_async_context(http_client(each.url)) for each in hosts]

        async def owner_of_schedules():
            for http in https:
                await until(lambda http=http: is_even(http, 3))
            members = (await https[0].get("/v1/cluster")).json()["members"]
            return [each.url for each in hosts].index(next(each["url"] for each in members if 0 in each["partitions"]))

        async def rings_again(url):
            async with Client(url, token=TOKEN) as client, client.actor(Account, "clock").watch() as frames:
                before = len((await anext(frames)).view["log"])
                async for frame in frames:
                    if len(frame.view["log"]) > before + 1:
                        return

        async with working(tellers := Tellers(clients)):
            for turn in range(KILLS):
                victim = (await owner_of_schedules() + turn % 2) % 3
                await progress(tellers)
                await hosts[victim].kill()
                await asyncio.gather(progress(tellers), rings_again(hosts[victim - 1].url), hosts[victim].start())
        await owner_of_schedules()
        async with Client(hosts[0].url, token=TOKEN) as client:
            await client.schedule("tick").pause()
            await settled(client)
            await tellers.audit(client)
            rung = [float(each) for each in (await client.actor(Account, "clock").state()).log]
            assert rung == sorted(set(rung))
            assert len(rung) == len([each async for each in client.tasks(kind="tick")]) >= 2 * KILLS
    for partition in range(6):
        async with opened(storage_for(postgres_url, read_only=True, partition=partition)) as storage:
            assert await verify(storage) == []
