"""What only the server adds: refusals, tenants, /health and /metrics, and a cluster."""

import pytest

from repertory.extensions.testing import FakeClock
from repertory.hosts.client import Client, Forbidden
from repertory.hosts.server import Caller
from repertory.storage import keys
from support.clusters import is_even, member, one_in_each_partition, until
from support.night import ACME, BETA, SECRET, Printer, listed, night_harness, ran, ship
from support.servers import bearer, http_client, pages_of, serving
from support.watching import sleepers

USERS = {
    "ada": Caller("ada", metadata=ACME),
    "max": Caller("max", metadata=ACME, rights=["operate"]),
    "bo": Caller("bo", metadata=BETA, rights=["operate", "abort_task"]),
}


async def test_what_is_not_understood_is_refused():
    async with serving(night_harness()) as served:
        for url, message in {
            "/v1/tasks?outcome=faulted": "/v1/tasks/history",
            "/v1/tasks/history?outcome=faulted": "no parameter 'outcome'",
            "/v1/runs?tenant=acme": "takes after, limit, status",
            "/v1/runs?status=failed&status=done": "given 2 times",
            "/v1/runs?status=": "no status",
            "/v1/runs?since=yesterday": "is no time",
            "/v1/runs?metadata=acme": "JSON object",
            "/v1/actors?reason=faulted": "no parameter 'reason'",
            "/v1/usage?by=tenant": "metadata.tenant",
        }.items():
            response = await served.http.get(url)
            assert (response.status_code, message in response.text) == (422, True), response.text
        for body in ({}, {"ids": [], "filter": {}}, {"filter": {"tenant": "acme"}}, {"filter": {"status": None}}):
            assert (await served.http.post("/v1/runs/abort", json=body)).status_code == 422
        for since in ("2027-01-15", "2027-01-15T09:30+01:00", "2027-01-15T09:30Z", "90m", "1800000000.5"):
            assert (await served.http.get(f"/v1/runs?since={since}")).json() == {"items": [], "next": None}


async def test_a_tenant_finds_and_retries_only_its_own_and_sees_no_traceback():
    async with serving(night_harness(), tokens=USERS) as served:
        ada, boss, bo = (Client(served.url, token=name) for name in USERS)
        async with ada, boss, bo:
            await ran(ada, "crashed", "crash")
            await ran(ada, "hers", "fail")
            await ran(bo, "his", "fail")
            await (broken := await (await served.harness.conversation("hers")).start(ship)).wait()
            await served.harness.actor(Printer, "hall").tell(Printer.print, "one", metadata=ACME)
            await served.harness.run_until_idle()
            hers, crashed = [each async for each in ada.runs()]
            assert (await listed(bo.runs()), await listed(bo.runs(metadata=ACME))) == (["his"], [])
            assert (await listed(ada.tasks(), "id"), await listed(bo.tasks())) == ([broken.id], [])
            assert [each.usage.cost for each in await bo.usage()] == [0.001]
            assert await bo.usage(metadata=ACME) == []
            assert SECRET in repr(await served.client.timeline(crashed))
            timeline = await ada.timeline(crashed)
            assert SECRET not in repr([timeline, [each async for each in ada.tasks()]])
            [letter] = [each async for each in served.client.dead_letters()]
            for refused in (
                ada.sent_request(crashed, timeline.steps[1]),
                (await ada.task(broken.id)).traceback(),
                ada.tasks().retry(),
                boss.resend(letter),
                bo.timeline(hers),
                bo.retry(hers),
                anext(bo.runs(conversation="hers")),
            ):
                with pytest.raises(Forbidden):
                    await refused
            for route in ("tasks/history/retry", "tasks/history/abort"):
                response = await served.http.post(f"/v1/{route}", json={"ids": [letter.id]}, headers=bearer("bo"))
                assert response.status_code == 403
            everything = await served.http.post("/v1/runs/retry", json={"filter": {}}, headers=bearer("ada"))
            assert everything.json() == {"changed": [hers.id], "skipped": {}, "dry_run": False}
            assert (await boss.tasks().retry()).changed == [broken.id]


async def test_health_names_trouble_to_anybody_and_counts_it_for_operators():
    harness = night_harness(clock=(clock := FakeClock()))
    async with serving(harness, tokens=USERS) as served, http_client(served.url, None) as anybody:
        assert (await anybody.get("/health")).json() == {"status": "ok"}
        await ran(harness, "a", "fail")
        await (await harness.conversation("b")).submit("pay")
        await harness.actor(Printer, "hall").tell(Printer.print, "one")
        await sleepers(harness, "approval")
        await harness.run_until_idle()
        clock.advance(90)
        told = {"status": "ok", "attention": ["failed_runs", "dead_letters"]}
        for headers in ({}, bearer("ada"), bearer("wrong")):
            response = await anybody.get("/health", headers=headers)
            assert (response.status_code, response.json()) == (200, told)
        assert (await served.http.get("/health")).json()["work"] == (await served.http.get("/v1/health")).json()
        metrics = (await served.http.get("/metrics")).text.splitlines()
        counts = {"failed_runs": 1, "dead_letters": 1, "blocked": 0, "stalled": 0, "oldest_approval_seconds": 90}
        assert {f"repertory_{name} {count}.0" for name, count in counts.items()} <= set(metrics)


async def test_a_cluster_answers_for_all_its_partitions(postgres_url):
    clock = FakeClock()
    async with (
        member(night_harness(postgres_url, clock=clock)) as one,
        member(night_harness(postgres_url, clock=clock)) as two,
    ):
        for each in (one, two):
            await until(lambda each=each: is_even(each.http, 2))
        chats, expected = await one_in_each_partition(one.client), []
        for text in ("hello", "fail"):
            for chat in (chats[2], chats[0], chats[3], chats[1]):
                clock.advance(1)
                await (await chat.submit(text)).wait()
                expected.insert(0, chat.name)
        pages = await pages_of(two.http, "/v1/runs", 3)
        assert [each["conversation_name"] for page in pages for each in page] == expected
        assert await listed(two.client.runs(conversation=chats[3].name), "status") == ["failed", "done"]
        failed = await listed(two.client.runs(status="failed"), "id")
        assert sorted(map(keys.partition_of, failed)) == [0, 1, 2, 3]
        assert [(await two.client.timeline(each)).run.id for each in failed] == failed
        [total] = await one.client.usage("day")
        assert (total.runs, total.failed, total.usage.turns, (await one.client.health()).failed_runs) == (8, 4, 4, 4)
        assert (await two.http.get("/health")).json()["work"]["failed_runs"] == 2

        await (await two.client.schedule("daily").ring()).wait()
        assert (
            await listed(one.client.schedules(), "status") == await listed(one.client.tasks(), "status") == ["failed"]
        )
        one.harness.deps.mended = two.harness.deps.mended = True
        first = await one.http.post("/v1/runs/retry", json={"filter": {"conversation": chats[1].name}})
        rest = await two.client.runs(status="failed").retry()
        assert (first.json()["changed"], sorted(rest.changed)) == (failed[:1], sorted(failed[1:]))
        assert rest.skipped == {failed[0]: "It was retried, or its conversation has gone on since."}
        assert (await two.http.get("/v1/runs?outcome=failed")).status_code == 422


async def test_a_refusal_in_one_partition_leaves_the_others_unchanged(postgres_url):
    async with member(night_harness(postgres_url), tokens=USERS) as one:
        await until(lambda: is_even(one.http, 1))
        chats = {}
        for number in range(40):
            chat = await one.client.conversation(f"chat-{number}", metadata=(ACME, BETA)[number % 2])
            chats[keys.partition_of(chat.id), number % 2] = chat
        for chat in (chats[0, 0], chats[1, 1]):
            await (await chat.submit("fail")).wait()
        ids = await listed(one.client.runs(), "id")
        refused = await one.http.post("/v1/runs/retry", json={"ids": ids}, headers=bearer("ada"))
        assert (refused.status_code, await listed(one.client.runs(), "id")) == (403, ids)


async def test_an_abort_that_names_its_run_spares_the_next():
    async with serving(night_harness()) as served:
        chat = await ran(served.client, "a", "hello")
        paying = await chat.submit("pay")
        await sleepers(served.harness, "approval")
        live, ended = await listed(served.client.runs(), "id")
        for run, status in ((ended, "waiting"), (live, "aborted")):
            assert (await served.http.post("/v1/conversations/a/abort", params={"run": run})).status_code == 200
            assert (await listed(served.client.runs(), "status"))[0] == status
        assert (await paying.wait()).reason == "aborted"


async def test_a_cluster_lists_its_actors_and_resends_their_dead_letters(postgres_url):
    async with member(night_harness(postgres_url)) as one:
        await until(lambda: is_even(one.http, 1))
        names = [f"room-{number}" for number in range(9)]
        for name in names:
            await one.client.actor(Printer, name).tell(Printer.print, name)
            assert await one.client.actor(Printer, name).ask(Printer.printed) == []
        for route in ("/v1/actors", "/v1/dead-letters"):
            assert sorted(each["key"] for page in await pages_of(one.http, route, 2) for each in page) == names
        one.harness.deps.mended = True
        assert len(set(map(keys.partition_of, (await one.client.dead_letters().resend()).changed))) > 1
        assert [await one.client.actor(Printer, name).ask(Printer.printed) for name in names] == [[it] for it in names]
        assert (await one.client.health()).dead_letters == 0

        for name in names:
            await one.client.actor(Printer, name).ask(Printer.pass_on, "hall")
        assert (await one.client.tasks("repertory.relay").abort()).changed == []

        async def all_arrived():
            return sorted(await one.client.actor(Printer, "hall").ask(Printer.printed)) == names

        await until(all_arrived)
        assert await listed(one.client.tasks()) == []
