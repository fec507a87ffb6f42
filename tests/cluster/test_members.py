"""Members in one loop, on loopback and a real PostgreSQL."""

import asyncio
import signal
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import get_args

import pytest

from repertory.actors import (
    Document,
    Extension,
    InvalidInput,
    NotFound,
    RunEnded,
    StorageRejected,
    ToolContext,
    task,
    tool,
)
from repertory.extensions import Child, Supervisor
from repertory.extensions.approvals import Approvals
from repertory.hosts.client import Client
from repertory.hosts.cluster import Member
from repertory.hosts.server import Caller, Right
from repertory.storage import StorageError, keys
from repertory.storage.postgres.store import PostgresStorage
from support.agents import make_harness
from support.clinic import APP, clinic, starts_in
from support.clusters import is_even, member, one_in_each_partition, until
from support.postgres import run_sql
from support.routes import OF_NO_CONVERSATION, every_request, statuses
from support.servers import TOKEN, ServerProcess, bearer, http_client, pages_of


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@asynccontextmanager
async def pair(url, *extensions, **options):
    async with AsyncExitStack() as stack:
        joining = [stack.enter_async_context(member(clinic(url, *extensions), **options)) for _ in range(2)]
        both = await asyncio.gather(*joining)
        for each in both:
            await until(lambda each=each: is_even(each.http, 2))
        yield both


async def test_a_supervisor_in_a_partition_takes_up_a_deploy(postgres_url):
    def deploy(names):
        heard = asyncio.Queue()

        @task
        async def greet(ctx, name: str):
            await ctx.step(heard.put, name)
            await ctx.receive("never")

        top = Supervisor("top", [Child(greet, each) for each in names])

        @tool
        async def begin(ctx: ToolContext) -> None:
            await ctx.start(top, background=True)

        return heard, make_harness(postgres_url, tools=[begin], tasks=[top])

    heard, harness = deploy("a")
    async with member(harness) as served:
        await (await served.client.conversation("ops")).ask("begin")
        assert await heard.get() == "a"
        await until(lambda: all_asleep(served.client))
    heard, harness = deploy("ab")
    async with member(harness):
        assert await heard.get() == "b"


async def all_asleep(client):
    return all(each.task.status == "sleeping" for each in await client.inspect())


async def held_by(served):
    members = (await served.http.get("/v1/cluster")).json()["members"]
    return next(each["partitions"] for each in members if each["url"] == served.url)


async def test_any_host_takes_any_request_as_its_caller(postgres_url):
    tokens = {"adas": Caller("ada", metadata={"tenant": "acme"}, rights=["approve"])}
    async with pair(postgres_url, Approvals(["charge"]), tokens=tokens) as (one, two):
        chats = await one_in_each_partition(one.client)
        for chat in chats:
            found = await two.client.conversation(chat.name, create=False)
            assert (found.id, (await found.ask("hello")).text) == (chat.id, "hello: heard")
            for host in (one, two):
                assert (await host.http.get(f"/v1/conversations/{chat.id}", headers=bearer("adas"))).status_code == 403

        async with Client(two.url, token="adas") as ada:
            own = [await ada.conversation(f"ada-{number}") for number in range(6)]
            waiting = [await chat.submit(f"charge {chat.name}") for chat in own]
            assert [each.id async for each in ada.conversations()] == [chat.id for chat in own]

            async def all_are_held():
                return len(await Approvals.pending(ada)) == 6

            await until(all_are_held)
            assert {node.task.conversation_id for node in await one.client.inspect()} == {chat.id for chat in own}
            for path, count in (("/v1/approvals", 6), ("/v1/tasks", 12)):
                pages = await pages_of(two.http, path, 2)
                assert (max(map(len, pages)), len({str(item) for page in pages for item in page})) == (2, count)
                assert sum(map(len, pages)) == count
            for approval in await Approvals.pending(one.client):
                assert (await Approvals.allow(ada, approval)).decision.by == "ada"
            assert [(await each.wait()).text for each in waiting] == [f"charge {chat.name}: ok" for chat in own]

        for path in ("submissions/s9_11_12", "tasks/nonsense", "conversations/c9_11", "conversations/none", "nothing"):
            assert (await one.http.get(f"/v1/{path}")).status_code == 404
        for path in (
            "conversations?limit=x",
            "conversations?after=c0_11",
            "tasks?partition=4",
            "documents/x",
            "tasks?after=9",
            "tasks?limit=0",
        ):
            assert (await one.http.get(f"/v1/{path}")).status_code == 422
        for body in (b"{", b'{"name": 3}', b'{"name": ""}', b"[]"):
            assert (await one.http.post("/v1/conversations", content=body)).status_code == 422
        assert "?partition=N" in (await one.http.get("/v1/tasks/watch")).text
        assert "repertory_open_harnesses 2.0" in (await one.http.get("/metrics")).text


async def test_tenants_stay_apart_through_forwarding_and_in_merged_listings(postgres_url):
    rights = [each for each in get_args(Right) if each != "oversee"]
    users = {name: Caller(name, metadata={"tenant": name}, rights=rights) for name in ("acme", "beta")}
    async with pair(postgres_url, Approvals(["charge"]), authenticate=users.get) as hosts:
        theirs = await every_request(hosts[0], "charge it", tenant="acme")
        for host in hosts:  # One of them forwards.
            found = await statuses(host, theirs, bearer("beta"))
            assert {name: status for name, status in found.items() if status != 403} == {
                **dict.fromkeys(OF_NO_CONVERSATION, 200),
                **dict.fromkeys(("watch_all_tasks", "read_harness_document", "watch_harness_document"), 422),
            }
        async with Client(hosts[0].url, token="acme") as acme, Client(hosts[1].url, token="beta") as beta:
            for number in range(8):
                await acme.conversation(f"acme-{number}")
                await beta.conversation(f"beta-{number}")
            own = [each async for each in beta.conversations() if each.name]
            assert [each.name for each in own] == [f"beta-{number}" for number in range(8)]
            assert len({keys.partition_of(each.id) for each in own}) > 1
            assert [each async for each in beta.conversations(metadata={"tenant": "acme"})] == []
            assert (len(await Approvals.pending(acme)), await Approvals.pending(beta)) == (1, [])
        for partition in range(4):
            marked = {**bearer("beta"), "repertory-partition": str(partition)}
            for host in hosts:
                assert (await host.http.get("/v1/conversations/theirs", headers=marked)).status_code in (403, 404, 421)


async def test_activity_search_and_the_count_of_approvals_span_partitions(postgres_url):
    async with pair(postgres_url, Approvals(["charge"])) as (one, two):
        chats = await one_in_each_partition(one.client)
        for chat in chats:
            await chat.submit("charge it")

        async def all_wait():
            return (await two.http.get("/v1/approvals/count")).json()["count"] == len(chats)

        await until(all_wait)
        infos = [await each.info() for each in chats]
        pages = await pages_of(two.http, "/v1/activity", 3)
        assert [len(page) for page in pages] == [3, 1]
        latest_first = sorted(infos, key=lambda each: (int(each.active * 1000), each.id), reverse=True)
        assert [each["id"] for page in pages for each in page] == [each.id for each in latest_first]
        hits = (await two.http.get("/v1/search?query=charge")).json()["items"]
        assert [each["id"] for each in hits] == [each.id for each in sorted(infos, key=lambda each: -each.created)]


async def test_names_are_unique_and_listed_in_order_across_partitions(postgres_url):
    async with pair(postgres_url) as (one, two):
        sources = await one_in_each_partition(one.client)
        forks = [await sources[0].fork(f"fork-{number}") for number in range(8)]
        assert {keys.partition_of(each.id) for each in forks} == {0}
        for fork in forks:
            assert (await two.client.conversation(fork.name)).id == fork.id
        with pytest.raises(InvalidInput, match="is no fork of this one"):
            await sources[1].fork("fork-0")

        for name in ("raced", "contested", "wanted"):
            forking = [one.client.conversation(name, fork=each) for each in sources]
            rivals = await asyncio.gather(*forking, two.client.conversation(name), return_exceptions=True)
            winner = await two.client.conversation(name, create=False)
            assert rivals.pop().id == winner.id
            losers = [each for each in rivals if each != winner]
            assert len(losers) >= len(sources) - 1
            assert all(isinstance(each, InvalidInput) and "is no fork of this one" in str(each) for each in losers)

        await forks[0].delete()
        with pytest.raises(NotFound):
            await two.client.conversation("fork-0", create=False)
        assert keys.partition_of((await sources[2].fork("fork-0")).id) == 2

        everything = [each async for each in one.client.conversations()]
        assert [each.created for each in everything] == sorted(each.created for each in everything)
        assert {each.name for each in everything} >= {each.name for each in (*sources, *forks)}
        for reverse in (False, True):
            paged, query = [], {"limit": 3, "reverse": reverse}
            while query.get("after", "") is not None:
                page = (await two.http.get("/v1/conversations", params=query)).json()
                paged += [each["id"] for each in page["items"]]
                query["after"] = page["next"]
            assert paged == [each.id for each in everything][:: -1 if reverse else 1]

    async with clinic(postgres_url, partition=3) as alone:
        with pytest.raises(StorageRejected, match="another partition has this name"):
            await alone.conversation("fork-1")
        assert (await (await alone.conversation("free")).ask("hello")).text == "hello: heard"


async def test_twenty_messages_through_two_hosts_have_one_order(postgres_url):
    async with pair(postgres_url) as hosts:
        bodies = [{"content": f"charge {number}", "request_id": str(number)} for number in (*range(20), 7)]
        sending = [
            hosts[turn % 2].http.post("/v1/conversations/shared/submissions", json=body)
            for turn, body in enumerate(bodies)
        ]
        ids = [each.json()["id"] for each in await asyncio.gather(*sending)]
        assert len(set(ids)) == 20 and ids[7] == ids[20]
        chats = [await each.client.conversation("shared") for each in hosts]
        await chats[0].idle()
        first, second = [[each async for each in chat.entries() if each.kind != "system"] for chat in chats]
    assert first == second
    assert [each.kind for each in first] == ["user", "assistant", "tool_result", "assistant"] * 20
    assert sorted(each.text for each in first[::4]) == sorted(each["content"] for each in bodies[:20])
    assert [each.text for each in first[3::4]] == [f"{each.text}: ok" for each in first[::4]]


async def test_a_forwarded_watch_follows_its_partition_when_the_owner_drains(postgres_url):
    async with member(clinic(postgres_url)) as staying, AsyncExitStack() as others:
        leaving = await others.enter_async_context(member(clinic(postgres_url)))
        await until(lambda: is_even(leaving.http, 2))
        chat = (await one_in_each_partition(staying.client))[(await held_by(leaving))[0]]

        async def seen(watch, text):
            async for frame in watch:
                if any(each["text"] == text for each in frame.view["entries"]):
                    return

        async with chat.watch():
            pass

        async def has_no_watchers():
            return "repertory_watchers 0.0" in (await leaving.http.get("/metrics")).text

        await until(has_no_watchers)
        async with chat.watch() as watch:
            await chat.submit("before")
            await seen(watch, "before: heard")
            await others.aclose()
            await chat.submit("after")
            await seen(watch, "after: heard")


async def test_runs_finish_after_the_database_restarts(postgres_server, postgres_url, tmp_path):
    async with pair(postgres_url) as (one, _):
        chats = await one_in_each_partition(one.client)
        running = [await chat.submit(f"linger {number}") for number, chat in enumerate(chats)]
        await until(lambda: len(starts_in(tmp_path)) == 4)
        await asyncio.to_thread(postgres_server.stop)

        async def is_unhealthy():
            return (await one.http.get("/health")).status_code == 503

        await until(is_unhealthy)
        await asyncio.to_thread(postgres_server.start)
        assert [(await each.wait()).text for each in running] == [f"linger {number}: cut off" for number in range(4)]
    assert len(starts_in(tmp_path)) == 4


async def test_a_partition_that_loses_only_its_own_connection_is_opened_again(postgres_url, tmp_path):
    async with member(clinic(postgres_url), partitions=1) as host:
        running = await (await host.client.conversation()).submit("linger for-ever")
        await until(lambda: starts_in(tmp_path))
        run_sql(postgres_url, "SELECT pg_terminate_backend(pid) FROM pg_locks WHERE locktype = 'advisory'")
        assert (await running.wait()).text == "linger for-ever: cut off"


async def test_a_frozen_owner_that_wakes_after_a_takeover_commits_and_starts_nothing(postgres_url, tmp_path):
    (tmp_path / "app.py").write_text(APP)
    async with (
        ServerProcess(tmp_path, "--partitions=1", "--lease=3", env={"STORE": postgres_url}) as old,
        Client(old.url, token=TOKEN) as client,
        http_client(old.url) as http,
    ):
        chat = await client.conversation("chat")
        await chat.submit("linger gate")
        queued = await chat.submit("charge next")
        await until(lambda: starts_in(tmp_path))
        old.process.send_signal(signal.SIGSTOP)
        (tmp_path / "gate").touch()
        async with pair(postgres_url, partitions=1) as (one, _):
            assert (await (await one.client.submission(queued.id)).wait()).text == "charge next: ok"
            before = [each async for each in (await one.client.conversation("chat")).entries()]
            old.process.send_signal(signal.SIGCONT)
            await until(lambda: is_even(http, 3))
            assert [each async for each in chat.entries()] == before
    assert [each.error for each in before if each.kind == "tool_result"] == ["interrupted", None]
    by_old = [(what, int(pid) == old.process.pid) for what, _, pid in starts_in(tmp_path)]
    assert by_old == [("gate", True), ("next", False)]


async def test_neither_the_lease_nor_a_newcomer_cuts_a_long_tool_off(postgres_url, tmp_path):
    async with member(clinic(postgres_url), lease=3) as first:
        chats = await one_in_each_partition(first.client)
        said = [f"{name} gate" for name in ("block", "linger", "block", "linger")]
        running = [await chat.submit(text) for chat, text in zip(chats, said, strict=True)]
        await until(lambda: len(starts_in(tmp_path)) == 4)
        async with member(clinic(postgres_url), lease=3) as second:
            await asyncio.sleep(3.5)  # Longer than the lease.
            (tmp_path / "gate").touch()
            assert [(await each.wait()).text for each in running] == [f"{text}: ok" for text in said]
            await until(lambda: is_even(second.http, 2))
    assert len(starts_in(tmp_path)) == 4


async def test_a_member_that_can_open_nothing_leaves_its_share_to_the_others(postgres_url):
    class Failing(PostgresStorage):
        async def open(self):
            raise StorageError("This host has no descriptors left.")

    async with member(clinic(Failing(postgres_url))) as unfit, member(clinic(postgres_url)):
        for chat in await one_in_each_partition(unfit.client):
            assert (await chat.ask("hello")).text == "hello: heard"


async def test_partitions_share_one_opening_of_the_apps_extensions(postgres_url):
    calls, ended = [], []

    class Counted(Extension):
        async def open(self, harness):
            calls.append(harness)

        async def close(self):
            calls.append("closed")

    @tool
    def charge(what: str) -> str:
        """Replaces the first."""
        calls.append(what)
        return what

    harness = clinic(postgres_url, Counted("counted"))
    harness.subscribe(lambda event: isinstance(event, RunEnded) and ended.append(event.conversation_id))
    async with member(harness) as host:
        chats = await one_in_each_partition(host.client)
        await harness.install(Extension("clinic", tools=[charge]))
        for chat in chats:
            await chat.ask("charge anew")
        with pytest.raises(InvalidInput, match="through a Client"):
            await harness.conversation("any")
    assert calls == [harness, *["anew"] * 4, "closed"]
    assert ended == [chat.id for chat in chats]


async def test_a_single_hosts_store_becomes_a_clusters_for_good(postgres_url):
    @dataclass
    class Tally:
        count: int = 0

    async with clinic(postgres_url) as alone:
        ids = [(await alone.conversation(f"old-{number}")).id for number in range(6)]
    async with member(clinic(postgres_url)) as host:
        assert [(await host.client.conversation(f"old-{number}")).id for number in range(6)] == ids
        with pytest.raises(StorageError, match="a cluster's store, with 4 partitions"):
            await clinic(postgres_url).open()
    with pytest.raises(StorageError, match=r"has 4 partitions, not 8.*--partitions 4"):
        async with member(clinic(postgres_url), partitions=8):
            pass
    with pytest.raises(StorageError, match="from 0 to 3"):
        await clinic(postgres_url, partition=4).open()
    async with clinic(postgres_url, partition=0) as part:
        with pytest.raises(InvalidInput, match="no commit spans"):
            await part.document(Document("tally", Tally, scope="harness"))


@pytest.mark.parametrize(
    ("store", "options", "remedy"),
    [
        ("agents.db", {}, "needs PostgreSQL"),
        (None, {"token": None}, "Set REPERTORY_TOKEN"),
        (None, {"partitions": 0}, "partitions"),
        (None, {"partitions": 1000}, "at most 256"),
        (None, {"advertise": "http://0.0.0.0:8420"}, "--advertise"),
        (None, {"advertise": "127.0.0.1:8420"}, "--advertise"),
    ],
)
async def test_wrong_settings_name_their_remedy(store, options, remedy, postgres_server, monkeypatch):
    monkeypatch.delenv("REPERTORY_TOKEN", raising=False)
    with pytest.raises(InvalidInput, match=remedy):
        settings = {"partitions": 4, "token": TOKEN} | options
        async with Member(clinic(store or postgres_server.url()), **settings).lifespan():
            pass
