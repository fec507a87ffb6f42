"""Actors across partitions, with members in one loop."""

import asyncio
import itertools
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from repertory.actors import Call, Extension, HandlerFailed, HarnessClosed, InvalidInput, RequestConflict, task
from repertory.hosts.client import Client, Forbidden
from repertory.hosts.cluster.exchange import Exchange
from repertory.hosts.server import Caller, Grant
from repertory.storage import keys, storage_for, verify
from support.agents import Gate
from support.bank import Account, Balance, bank, settled
from support.clusters import is_even, member, one_in_each_partition, until
from support.internals import messages
from support.postgres import run_sql
from support.servers import bearer

ONE_IN_EACH = A, B, C, D = "key-0", "key-2", "key-1", "key-4"
BESIDE_B = "key-7"


@asynccontextmanager
async def pair(url, tokens=None, **options):
    async with AsyncExitStack() as stack:
        both = await asyncio.gather(
            *(stack.enter_async_context(member(bank(url, **options), tokens=tokens)) for _ in range(2))
        )
        for each in both:
            await until(lambda each=each: is_even(each.http, 2))
            await until(lambda each=each: has_opened_its_half(each))
        yield both
    for partition in range(4):
        await (store := storage_for(url, read_only=True, partition=partition)).open()
        try:
            assert await verify(store) == []
        finally:
            await store.close()


async def has_opened_its_half(served):
    return len(partitions_in(served)) == 2


async def partition_of(served, key):
    told = await served.http.post(f"/v1/actors/Account/{key}/ask/sender")
    return keys.partition_of(told.json()["id"])


def partitions_in(*hosts):
    return [each for host in hosts for each in host.server._ownership.harnesses if each.is_open]


async def test_any_host_reaches_any_actor_as_its_caller(postgres_url):
    tokens = {"adas": Caller("ada", actors=[Grant(Account, A, handlers=["deposit"])])}
    async with pair(postgres_url, tokens) as (one, two):
        assert [await partition_of(one, key) for key in ONE_IN_EACH] == [0, 1, 2, 3]
        for key in (*ONE_IN_EACH, "a/b ü"):
            async with two.client.actor(Account, key).watch() as frames:
                await anext(frames)
                for host in (one, two):
                    assert await host.client.actor(Account, key).ask(Account.deposit, 5, request_id="1") == 5
                assert (await anext(frames)).view["cents"] == 5
        for host in (one, two):
            async with Client(host.url, token="adas") as ada:
                await ada.actor(Account, A).tell(Account.deposit, 1)
                with pytest.raises(Forbidden):
                    await ada.actor(Account, B).tell(Account.deposit, 1)
            misrouted = await host.http.post(f"/v1/actors/Account/{A}/ask/sender", headers={"repertory-partition": "1"})
            assert misrouted.status_code in (421, 422)
            for headers, status in (({}, 404), (bearer("adas"), 404), ({"Authorization": "Member guess"}, 401)):
                headers = headers | {"repertory-partition": "0"} if status == 401 else headers
                assert (await host.http.post("/v1/cluster/exchange", headers=headers)).status_code == status


async def test_lost_answers_and_late_repeats_change_neither_the_count_nor_the_order(postgres_url, monkeypatch):
    real, turns, earlier = Exchange.call, itertools.count(), []

    async def unreliable(exchange, partition, request):
        if "items" not in request:
            return await real(exchange, partition, request)
        earlier.append((partition, request))
        if (turn := next(turns)) % 4 == 1:
            raise HarnessClosed("It never arrived.")
        await real(exchange, partition, request)
        await real(exchange, *earlier[turn // 2])
        if turn % 4 == 2:
            raise HarnessClosed("The answer was lost.")
        return None

    monkeypatch.setattr(Exchange, "call", unreliable)
    async with pair(postgres_url) as (one, two):
        await one.client.actor(Account, D).ask(Account.deposit, 100)
        notes = {key: [f"{key} {number}" for number in range(100)] for key in (A, B, C)}
        for start in range(0, 100, 10):
            for key, own in notes.items():
                await one.client.actor(Account, key).tell(Account.spray, D, own[start : start + 10])
                await two.client.actor(Account, key).tell(Account.collect, D, 1)
        await settled(one.client)
        found = await two.client.actor(Account, D).state()
        assert {key: [each for each in found.log if each.startswith(key)] for key in notes} == notes
        assert [(await one.client.actor(Account, key).state()).cents for key in ONE_IN_EACH] == [10, 10, 10, 70]
    assert next(turns) > 20


async def test_tools_and_tasks_reach_every_partition_once_however_often_they_are_rerun(postgres_url):
    @task
    async def tour(ctx) -> list:
        seen = []
        for key in ONE_IN_EACH:
            account = ctx.actor(Account, key)
            await account.tell(Account.deposit, 1)
            await account.tell(Account.deposit, 10, request_id="told")
            await account.ask(Account.deposit, 100)
            seen.append(await account.ask(Account.deposit, 1000, request_id="asked"))
        await ctx.receive("go on")
        for key in ONE_IN_EACH:
            account = ctx.actor(Account, key)
            with pytest.raises(RequestConflict):
                await account.ask(Account.deposit, 7, request_id="asked")
            with pytest.raises(HandlerFailed, match="balance is too low"):
                await account.ask(Account.withdraw, 10**6)
            seen.append(await ctx.step(look, ctx, key))
        await ctx.actor(Account, B).delete()
        await ctx.actor(Account, C).delete()
        return seen

    async def look(ctx, key) -> int:
        async with (account := ctx.actor(Account, key)).watch() as frames:
            before = (await anext(frames)).view["cents"]
            await account.tell(Account.deposit, 1)
            assert (await anext(frames)).view["cents"] == before + 1
        return (await account.state()).cents

    async with pair(postgres_url) as (one, two):
        for host in (one, two):
            await host.harness.install(Extension("tour", tasks=[tour]))
        started = await (await partitions_in(one)[0].conversation()).start(tour)

        async def is_parked():
            return "signals" in ((await started.info()).sleep or ())

        await until(is_parked)
        await started.signal("go on")
        assert (await started.wait()).result == [1111] * 4 + [1112] * 4, await started.traceback()
        assert [(await one.client.actor(Account, key).state()).cents for key in ONE_IN_EACH] == [1112, 0, 0, 1112]


async def test_a_models_tool_asks_an_actor_of_another_partition(postgres_url):

    def reply(request):
        last = request.messages[-1]
        return last.text if last.role == "tool" else [Call("credit", {"key": A})]

    async with pair(postgres_url, reply=reply) as (one, _):
        assert [(await chat.ask("go")).text for chat in await one_in_each_partition(one.client)] == list("1234")


@pytest.mark.parametrize("path", [[B, A], [B, C, D, B], [B, BESIDE_B, A]])
async def test_a_circle_of_asks_across_partitions_is_an_error_and_leaves_nothing(postgres_url, path):
    async with pair(postgres_url) as (one, _):
        with pytest.raises(HandlerFailed, match="use tell"):
            await one.client.actor(Account, A).ask(Account.relay, path)
        await settled(one.client)
        assert [await one.client.actor(Account, key).state() for key in (A, *path)] == [Balance()] * (len(path) + 1)
        assert await one.client.actor(Account, A).ask(Account.relay, [B, C, D]) == 3


async def test_of_actors_that_ask_round_in_a_circle_at_once_only_one_fails(postgres_url):
    async with pair(postgres_url, deps=(gate := Gate())) as (one, _):
        ring = zip(ONE_IN_EACH, (B, C, D, A), strict=True)
        asks = [one.client.actor(Account, key).ask(Account.relay, [after], True) for key, after in ring]
        ended = asyncio.gather(*asks, return_exceptions=True)

        async def all_are_held():
            return len(await one.client.inspect()) == 4

        await until(all_are_held)
        gate.open()
        assert sorted(type(each).__name__ for each in await ended) == ["HandlerFailed", "int", "int", "int"]


async def test_a_long_wait_is_no_circle_and_a_full_mailbox_holds_up_no_other(postgres_url, monkeypatch):
    monkeypatch.setattr(messages, "MAX_QUEUED_MESSAGES", 1)
    reports = []
    async with pair(postgres_url, deps=(gate := Gate()), on_report=reports.append) as (one, two):
        actor = one.client.actor
        await actor(Account, B).tell(Account.relay, [], True)
        waiting = asyncio.ensure_future(actor(Account, C).ask(Account.relay, [B]))

        async def has_looked_twice():
            asks = [node.task for node in await one.client.inspect() if node.task.kind == "repertory.ask"]
            return any(each.sleep and each.sleep["until"] - each.input["sent"] > 1.5 for each in asks)

        await until(has_looked_twice)
        assert "waiting for the reply from partition 1" in str(await one.client.inspect())
        await actor(Account, A).ask(Account.send, B, 5)
        with pytest.raises(HandlerFailed, match=r"mailbox of Account .* is full"):
            await actor(Account, A).ask(Account.relay, [B])
        assert await actor(Account, A).ask(Account.relay, [BESIDE_B]) == 1
        gate.open()
        assert await waiting == 1
        ((harness, letter),) = [(own, each) for own in partitions_in(one, two) async for each in own.dead_letters()]
        assert (letter.key, "is full" in letter.error) == (B, True)
        assert any(each.task_id == letter.id for each in reports)
        await harness.resend(letter)
        await settled(one.client)
        assert (await actor(Account, B).state()).cents == 5


async def test_a_damaged_actor_holds_up_no_other(postgres_url):
    async with pair(postgres_url) as (one, _):
        await one.client.actor(Account, B).ask(Account.deposit, 1)
    damage = f"UPDATE repertory.rows SET checksum = checksum + {{}} WHERE key = 'actor/a.Account.{B}'"
    await asyncio.to_thread(run_sql, postgres_url, damage.format(1))
    async with pair(postgres_url) as (one, _):
        await one.client.actor(Account, A).ask(Account.send, B, 5)
        with pytest.raises(HandlerFailed, match="repertory verify"):
            await one.client.actor(Account, A).ask(Account.relay, [B])
        assert await one.client.actor(Account, A).ask(Account.relay, [BESIDE_B]) == 1
        await asyncio.to_thread(run_sql, postgres_url, damage.format(-1))


async def test_what_a_partition_sends_while_it_is_opened_alone_arrives_later_even_if_its_relay_is_aborted(postgres_url):
    async with pair(postgres_url):
        pass
    async with bank(postgres_url, partition=0) as alone:
        await alone.actor(Account, A).ask(Account.send, B, 5, "delayed", 0.01)
        await alone.run_until_idle()
        (relay,) = await alone.inspect()
        assert "relay to partition 1" in str(await alone.inspect())
        await (aborted := await alone.task(relay.task.id)).abort()
        await aborted.wait()
        await alone.actor(Account, B).tell(Account.deposit, 1, "direct")
        with pytest.raises(InvalidInput, match="lives in partition 1"):
            await alone.actor(Account, B).state()
    async with pair(postgres_url) as (one, _):
        await settled(one.client)
        assert await one.client.actor(Account, B).state() == Balance(6, ["delayed", "direct"])


async def test_a_single_hosts_actors_keep_their_state_when_its_store_becomes_a_clusters(postgres_url):
    async with bank(postgres_url) as single:
        for key in ONE_IN_EACH:
            await single.actor(Account, key).ask(Account.deposit, 5)
    async with pair(postgres_url) as (one, two):
        assert await one.client.actor(Account, A).ask(Account.collect, D, 5) == 10
        assert [(await two.client.actor(Account, key).state()).cents for key in ONE_IN_EACH] == [10, 5, 5, 0]
