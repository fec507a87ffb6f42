"""What an unexpected exception tells a caller, and what it tells the operator."""

import re
from typing import Annotated

import pytest
from httpx_sse import aconnect_sse
from pydantic import AfterValidator

from repertory.actors import Agent, Call, Conversation, Extension, Harness, InvalidInput, NotFound, tool
from repertory.extensions.approvals import Approvals
from repertory.hosts.client import Forbidden
from repertory.hosts.server import Caller, streams
from repertory.storage import MemoryStorage
from support.agents import make_harness
from support.servers import bearer, serving
from support.watching import until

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


async def test_the_errors_that_the_app_lists_are_shown_in_responses_and_streams(caplog, monkeypatch):
    monkeypatch.setattr(streams, "event_parts", raising(KeyError))
    async with serving(make_harness(shown_errors=[LookupError]), authenticate=raising(KeyError)) as served:
        await served.harness.conversation("a")
        failed = await served.http.get("/v1/me", headers=bearer("acme"))
        assert failed.status_code == 500 and SECRET in failed.json()["error"]["message"]
        async with aconnect_sse(served.http, "GET", "/v1/conversations/a/events") as source:
            [event] = [each async for each in source.aiter_sse()]
        assert SECRET in event.json()["error"]["message"]
        monkeypatch.setattr(Conversation, "agent", raising(OSError))
        check_hidden((await served.http.get("/v1/conversations/a/agent")).json(), "OSError", caplog)


@pytest.mark.parametrize("mandatory", [False, True])
async def test_an_approver_learns_only_why_edited_arguments_do_not_fit(caplog, mandatory):
    @tool
    def pay(amount: Annotated[int, AfterValidator(lambda n: n or raising(OSError)())]) -> str:
        """Pay."""
        return "paid"

    extensions = [Extension("bank", tools=[pay], mandatory=mandatory), Approvals([pay])]
    harness = make_harness("memory:", lambda request: [Call("pay", {"amount": 1})], extensions=extensions)
    async with serving(harness) as served:
        chat = await harness.conversation(agent=Agent(extensions=["approvals" if mandatory else "bank"]))
        await chat.submit("Pay")
        (held,) = await until(harness, lambda: Approvals.pending(harness))
        unfit, failed = [
            await served.http.post(f"/v1/approvals/{held.id}", json={"allow": True, "arguments": {"amount": amount}})
            for amount in ("all", 0)
        ]
        assert (unfit.status_code, failed.status_code) == (422, 500)
        assert "amount" in unfit.json()["error"]["message"]
        check_hidden(failed.json(), "OSError", caplog)
        assert await Approvals.pending(harness) == [held]
