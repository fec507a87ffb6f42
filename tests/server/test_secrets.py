"""What an unexpected exception tells a caller, and what it tells the operator."""

import re

import pytest
from httpx_sse import aconnect_sse

from repertory.actors import Conversation, Harness, InvalidInput, NotFound
from repertory.hosts.client import Forbidden
from repertory.hosts.server import Caller, streams
from repertory.storage import MemoryStorage
from support.agents import make_harness
from support.servers import bearer, serving

SECRET = "key-0123456789"
USERS = {name: Caller(name, metadata={"tenant": name}) for name in ("acme", "beta")}


def raising(kind):
    def fail(*arguments):
        raise kind(f"https://service.example/?api_key={SECRET}")

    return fail


def check_hidden(body, kind, caplog):
    assert body["error"]["type"] == kind
    assert SECRET not in str(body)
    reference = re.search(r"reference (\w+)", body["error"]["message"])[1]
    [record] = [each for each in caplog.records if reference in each.getMessage()]
    assert SECRET in caplog.handler.format(record)


@pytest.mark.parametrize("kind", [KeyError, InvalidInput, NotFound])
@pytest.mark.parametrize("hook", ["authenticate", "authorize"])
async def test_a_hook_that_raises_refuses_the_request_and_keeps_its_text(caplog, hook, kind):
    async with serving(make_harness(), **{"authenticate": USERS.get, hook: raising(kind)}) as served:
        sent = await served.http.post("/v1/conversations/a/submissions", json={"content": "Hi"}, headers=bearer("acme"))
        assert sent.status_code == 500
        check_hidden(sent.json(), kind.__name__, caplog)
        assert [each async for each in served.harness.conversations()] == []


async def test_a_hook_can_refuse_in_its_own_words():
    def authenticate(token):
        raise Forbidden("Your trial has ended.")

    async with serving(make_harness(), authenticate=authenticate) as served:
        refused = await served.http.get("/v1/me", headers=bearer("acme"))
        assert (refused.status_code, refused.json()["error"]["message"]) == (403, "Your trial has ended.")


async def test_a_fault_in_a_route_or_in_the_health_check_keeps_its_text(caplog, monkeypatch):
    async with serving(make_harness(), authenticate=USERS.get) as served:
        await served.harness.conversation("a", metadata={"tenant": "acme"})
        with monkeypatch.context() as broken:
            broken.setattr(Conversation, "agent", raising(OSError))
            broken.setattr(Harness, "is_open", property(raising(OSError)))
            for path in ("/v1/conversations/a/agent", "/health"):
                response = await served.http.get(path, headers=bearer("acme"))
                assert response.status_code == 500
                check_hidden(response.json(), "OSError", caplog)


async def test_a_fault_in_a_stream_ends_it_and_keeps_its_text(caplog, monkeypatch):
    monkeypatch.setattr(streams, "event_parts", raising(ValueError))
    async with serving(make_harness(), authenticate=USERS.get) as served:
        await served.harness.conversation("a", metadata={"tenant": "acme"})
        async with aconnect_sse(served.http, "GET", "/v1/conversations/a/events", headers=bearer("acme")) as source:
            [event] = [each async for each in source.aiter_sse()]
        assert event.event == "error"
        check_hidden(event.json(), "ValueError", caplog)


async def test_no_tenant_learns_why_the_harness_was_poisoned(caplog, monkeypatch):
    store = MemoryStorage()
    async with serving(make_harness(store), authenticate=USERS.get) as served:
        await served.harness.conversation("b", metadata={"tenant": "beta"})
        async with aconnect_sse(served.http, "GET", "/v1/conversations/b/watch", headers=bearer("beta")) as source:
            events = source.aiter_sse()
            await anext(events)
            monkeypatch.setattr(store, "commit", raising(OSError))
            failed = await served.http.post("/v1/conversations", json={}, headers=bearer("acme"))
            assert failed.status_code == 503
            for body in (failed.json(), (await anext(events)).json()):
                check_hidden(body, "HarnessPoisoned", caplog)
