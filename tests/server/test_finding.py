import asyncio

import pytest

from repertory.actors import Agent, Budget, ModelError, RetryPolicy
from repertory.extensions.testing import FakeClock
from repertory.hosts.server import Caller
from repertory.storage import MemoryStorage, keys
from support.agents import make_harness
from support.porter import is_asking, porter, until
from support.servers import bearer, serving

TOKENS = {"ada": Caller("ada", metadata={"tenant": "acme"}), "guest": Caller("guest")}


async def every(served, route, token="test-token", **query):
    items = []
    while True:
        page = (await served.http.get(route, params=query, headers=bearer(token))).raise_for_status().json()
        items += page["items"]
        if (after := page["next"]) is None:
            return items
        query["after"] = after


def names(items):
    return [each["name"] for each in items]


async def test_conversations_are_ordered_by_activity_within_each_callers_reach(tmp_path):
    clock = FakeClock()
    async with serving(porter(tmp_path, clock=clock), tokens=TOKENS) as served:
        chats = {}
        for name, tags in {"a": {"tenant": "acme"}, "b": {"tenant": "beta"}, "c": {"tenant": "acme"}, "d": {}}.items():
            chats[name] = await served.harness.conversation(name, metadata=tags)
        for name in "ba":
            clock.advance(1)
            await chats[name].ask("Hello.")
        assert names(await every(served, "/v1/activity", limit=1)) == list("abdc")
        assert names(await every(served, "/v1/activity", "ada", limit=1)) == list("ac")
        assert names(await every(served, "/v1/activity", "guest")) == ["d"]
        clock.advance(60)
        await chats["c"].write("A note.")
        await chats["a"].delete()
        assert names(await every(served, "/v1/activity")) == list("cbd")
        assert (await served.http.get("/v1/activity?after=c0_11")).status_code == 422


@pytest.mark.parametrize("store", [None, "memory:"])
async def test_search_covers_the_store_and_keeps_to_a_tenant(tmp_path, store):
    async with serving(porter(tmp_path, store), tokens=TOKENS) as served:
        chats = await asyncio.gather(
            *(
                served.harness.conversation(f"Ticket-{number}", metadata={"tenant": ("acme", "beta")[number % 2]})
                for number in range(450)
            )
        )
        for number in (2, 3, 440):
            await chats[number].ask("x " * 200 + "The Café is shut.")
        hits = await every(served, "/v1/search", query="cafe SHUT", limit=2)
        assert names(hits) == ["Ticket-440", "Ticket-3", "Ticket-2"]
        assert hits[0]["entry_id"] == [each.id async for each in chats[440].entries()][-1]
        assert (await every(served, "/v1/search", query="shut"))[0]["excerpt"].endswith("x The Café is shut.")
        assert names(await every(served, "/v1/search", "ada", query="shut")) == ["Ticket-440", "Ticket-2"]
        assert await every(served, "/v1/search", "guest", query="shut") == []
        assert await every(served, "/v1/search", query='" * (') == []
        by_name = await every(served, "/v1/search", "ada", query="ticket-42", within="names", limit=2)
        assert names(by_name) == [f"Ticket-{number}" for number in (428, 426, 424, 422, 420, 42)]


async def test_a_damaged_entry_does_not_stop_a_search():
    async with serving(make_harness(store := MemoryStorage())) as served:
        for name in ("sound", "damaged"):
            answer = await (await served.harness.conversation(name)).ask("needle")
        await store.commit({keys.entry(answer.entry_id): b"\xc1"})
        assert names(await every(served, "/v1/search", query="needle")) == ["damaged", "sound"]


async def test_approvals_are_counted_and_their_decisions_kept(tmp_path):
    async with serving(porter(tmp_path, "memory:"), tokens=TOKENS) as served:
        for tenant in ("beta", "acme"):
            chat = await served.harness.conversation(metadata={"tenant": tenant})
            submission = await chat.submit("pay")
            held = (await until(chat, is_asking))["tools"][0]["id"]
        assert (await served.http.get("/v1/approvals/count")).json()["count"] == 2
        own = await served.http.get("/v1/approvals/count", headers=bearer("ada"))
        assert own.json() == {"count": 1, "more": False, "conversations": {chat.id: 1}}
        assert (await served.http.get(f"/v1/approvals/{held}")).json() == {"decision": None}
        await served.http.post(f"/v1/approvals/{held}", json={"allow": True, "arguments": {"amount": 2}})
        await submission.wait()
        decision = (await served.http.get(f"/v1/approvals/{held}")).json()["decision"]
        assert decision == {"verdict": "allowed", "by": "owner", "reason": "", "arguments": {"amount": 2}}
        (record,) = [each.data async for each in chat.entries() if each.kind == "approval_decision"]
        assert (record["asked"], record["arguments"]) == ({"amount": 5}, {"amount": 2})


async def test_the_reason_for_a_stop_lasts_until_the_next_run_or_a_reset(tmp_path):
    async with porter(tmp_path) as harness:
        chat = await harness.conversation("spent", agent=Agent(budget=Budget(turns=0)))
        answer = await (await chat.submit("Hello?")).wait()
    async with porter(tmp_path) as harness:
        chat = await harness.conversation("spent")
        stopped = (await chat.info()).stopped
        assert (stopped["reason"], stopped["detail"]) == ("budget_exceeded", answer.detail)
        await chat.reset()
        assert (await chat.info()).stopped is None
        await (await chat.submit("Hello?")).wait()
        await chat.configure(budget=None)
        await (await chat.retry()).wait()
        assert (await chat.info()).stopped is None


async def test_a_pause_between_requests_can_be_cut_short():
    failures = [ModelError("429", retryable=True)]

    def reply(request):
        if failures:
            raise failures.pop()
        return "At last."

    async with serving(make_harness(reply=reply, retry=RetryPolicy(delay=50), clock=FakeClock())) as served:
        chat = await served.harness.conversation("slow")
        submission = await chat.submit("Hello?")
        await until(chat, lambda view: view["entries"][-1]["error"])
        assert (await served.http.post("/v1/conversations/slow/hurry")).json() == {"hurried": True}
        assert (await submission.wait()).text == "At last."
        assert (await served.http.post("/v1/conversations/slow/hurry")).json() == {"hurried": False}


async def test_markdown_refuses_much_and_loses_nothing_of_what_nests_deeply():
    async with serving(make_harness()) as served:
        for opening in ("> ", "- ", "*a ", "[", "`a``", "[a](", "_a ", "http://(", "![", "\ud83d"):
            body = b'{"texts": ["%s end"]}' % (opening * 1000).encode("unicode_escape")
            assert "end" in (await served.http.post("/v1/markdown", content=body)).raise_for_status().text
        assert (await served.http.post("/v1/markdown", json={"texts": ["x" * 50_001]})).status_code == 422
