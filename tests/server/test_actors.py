"""Actors through the client and plain HTTP, and who may reach them."""

import asyncio
from datetime import date

import httpx
import jsonschema_rs
import pytest

from repertory.actors import DefinitionError, HandlerFailed, InvalidInput, RequestConflict, ToolContext, tool
from repertory.extensions.testing import FakeClock
from repertory.hosts.client import Client, Forbidden
from repertory.hosts.server import Caller, Grant, Right
from repertory.storage import storage_for
from support.agents import Gate
from support.bank import Account, Balance, Slip, bank
from support.conversations import rows_of
from support.servers import TOKEN, bearer, serving

ADAS = Grant(
    Account, prefix="acme/", handlers=[Account.deposit, "collect", "sender", "leak", "withdraw", "chat"], read=True
)
TOKENS = {
    "adas": Caller("ada", metadata={"tenant": "acme"}, actors=[ADAS]),
    "maxs": Caller("max", metadata={"tenant": "acme"}, actors=[Grant("Account", "acme/1", handlers=["sender"])]),
    "bos": Caller("bo", metadata={"tenant": "beta"}, rights=set(Right.__args__) - {"oversee"}),
    "guests": Caller("guest"),
    "readers": Caller("reader", read_only=True, rights=["oversee", "operate"]),
    "operators": Caller("operator", rights=["oversee", "operate"]),
    "auditors": Caller("auditor", rights=["oversee"]),
}


@pytest.mark.parametrize("way", ["harness", "client"])
async def test_a_client_and_a_harness_give_the_same_values_and_errors(way):
    async with serving(bank(clock=(clock := FakeClock()))) as served:
        ada = getattr(served, way).actor(Account, "a/../ä ?%2F")
        assert await ada.state() == Balance()
        async with ada.watch() as frames:
            assert (await anext(frames)).view == {"cents": 0, "log": []}
            assert [await ada.ask(Account.deposit, 5, request_id="p") for _ in range(2)] == [5, 5]
            assert (await anext(frames)).view["cents"] == 5
        assert await ada.ask(Account.book, Slip(date(2026, 1, 2), 2)) == Slip(date(2026, 1, 2), 7)
        await ada.tell(Account.deposit, 100, delay=60)
        await ada.tell(Account.deposit, 1000, delay=1e308)
        await ada.tell("deposit", cents=1)
        with pytest.raises(
            HandlerFailed, match=r"Account\.withdraw of .* failed with ToolError: The balance"
        ) as raised:
            await ada.ask(Account.withdraw, 9)
        assert (await (await served.harness.task(raised.value.task_id)).info()).outcome == "faulted"
        with pytest.raises(RequestConflict, match="'p'"):
            await ada.ask(Account.deposit, 6, request_id="p")
        with pytest.raises(InvalidInput, match="argument cents"):
            await ada.ask(Account.deposit, "many")
        with pytest.raises(DefinitionError, match="no installed actor"):
            await getattr(served, way).actor("Nobody", "x").state()
        clock.advance(60)
        await served.harness.run_until_idle()
        assert await served.harness.actor(Account, ada.key).state() == await ada.state() == Balance(108)
        await ada.delete(request_id="gone")
        assert [each async for each in served.harness.actors()] == []
        await ada.ask(Account.deposit, 3)
        await ada.delete(request_id="gone")
        assert await ada.state() == Balance(3)


async def test_a_client_without_the_class_gets_json():
    async with serving(bank()) as served:
        ada = served.client.actor("Account", "ada")
        assert await ada.ask("book", slip={"day": "2026-01-02", "cents": 2}) == {"day": "2026-01-02", "cents": 2}
        assert await ada.state() == {"cents": 2, "log": []}
        with pytest.raises(InvalidInput, match="name the handler and its arguments"):
            await ada.ask("deposit", 5)


async def test_calls_whose_answers_are_lost_take_effect_once(monkeypatch):
    real, answered = httpx.AsyncClient.request, set()

    async def losing_first_answers(http, method, path, **options):
        response = await real(http, method, path, **options)
        if (method, path) not in answered:
            answered.add((method, path))
            if method == "DELETE":
                await served.harness.actor(Account, "ada").ask(Account.deposit, 7)
            raise httpx.ReadError("lost")
        return response

    async with serving(bank()) as served:
        monkeypatch.setattr(httpx.AsyncClient, "request", losing_first_answers)
        await (ada := served.client.actor(Account, "ada")).tell(Account.deposit, 1)
        assert await ada.ask(Account.deposit, 10) == 11
        await ada.delete()
        assert (await ada.state(), len(answered)) == (Balance(7), 4)


@pytest.mark.parametrize("token", [TOKEN, "adas"])
async def test_pruning_takes_the_request_ids_that_nobody_chose_once_no_retry_can_come(token):
    async def rows_after_pruning(seconds):
        clock.advance(seconds)
        await served.harness.prune(tasks=0)
        return sum("/retry/" in key for key in await rows_of(store))

    clock, store = FakeClock(), storage_for("memory:")
    async with serving(bank(store, clock=clock), tokens=TOKENS) as served, Client(served.url, token=token) as client:
        await (ada := client.actor(Account, "acme/1")).ask(Account.deposit, 1)
        await ada.tell(Account.deposit, 10, request_id="chosen")
        await ada.tell(Account.deposit, 100, delay=10 * 86400)
        await served.harness.run_until_idle()
        assert [await rows_after_pruning(each) for each in (3600, 86400)] == [2, 1]
        await ada.tell(Account.deposit, 10, request_id="chosen")
        assert await ada.ask(Account.deposit, 0) == 11


async def test_an_ask_that_outlasts_its_wait_is_found_again_by_its_request_id():
    async with serving(bank(deps=(gate := Gate()))) as served:
        path, body = "/v1/actors/Account/ada/ask/relay", {"arguments": {"path": [], "hold": True}}
        first = (await served.http.post(f"{path}?wait=0", json=body)).json()
        assert first["status"] == "pending"
        with pytest.raises(TimeoutError):
            await served.client.actor(Account, "ada").ask(Account.deposit, 1, timeout=0.01)
        gate.open()
        again = (await served.http.post(path, json=body | {"request_id": first["request_id"]})).json()
        assert again == first | {"status": "done", "reply": 0}
        await served.harness.run_until_idle()
        assert await served.client.actor(Account, "ada").state() == Balance(1, ["relayed"])
        for arguments in ({}, {"cents": "5"}, {"cents": 1, "timeout": 1}, {"cents": 1.5}):
            refused = await served.http.post("/v1/actors/Account/x/tell/deposit", json={"arguments": arguments})
            assert refused.status_code == 422, arguments
        for name in ("__init__", "_handler", "%20"):
            assert (await served.http.post(f"/v1/actors/Account/x/ask/{name}")).status_code == 422
        assert [each.key async for each in served.harness.actors()] == ["ada"]


async def test_a_caller_reaches_only_the_actors_keys_and_handlers_that_it_is_granted():
    requests = {
        "read": ("GET", ""),
        "watch": ("GET", "/watch"),
        "ask": ("POST", "/ask/sender"),
        "tell": ("POST", "/tell/sender"),
        "other": ("POST", "/ask/relay"),
        "delete": ("DELETE", ""),
    }

    async def allowed(token, actor):
        found = set()
        for name, (method, ending) in requests.items():
            async with served.http.stream(method, f"/v1/actors/{actor}{ending}", headers=bearer(token)) as response:
                found |= {name} if response.status_code != 403 else set()
        return found

    async with serving(bank(), tokens=TOKENS) as served:
        assert await allowed("adas", "Account/acme%2F1") == {"read", "watch", "ask", "tell"}
        assert await allowed("maxs", "Account/acme%2F1") == {"ask", "tell"}
        assert await allowed("operators", "Account/acme%2F1") == set(requests) - {"delete"}
        for token in ("readers", "auditors"):
            assert await allowed(token, "Account/acme%2F1") == {"read", "watch"}
        for token, actor in [
            ("maxs", "Account/acme%2F12"),
            ("adas", "Account/acme2"),
            ("adas", "Account/beta%2Facme%2F1"),
            ("adas", "Other/acme%2F1"),
            ("bos", "Account/acme%2F1"),
            ("guests", "Account/acme%2F1"),
        ]:
            assert await allowed(token, actor) == set(), (token, actor)
        assert [each.key async for each in served.harness.actors()] == ["acme/1"]
        me = (await served.http.get("/v1/me", headers=bearer("maxs"))).json()
        assert [(each["actor"], each["key"], each["handlers"]) for each in me["actors"]] == [
            ("Account", "acme/1", ["sender"])
        ]


async def test_the_hook_narrows_a_grant_and_widens_none():
    def authorize(attempt):
        return (attempt.action, attempt.actor, attempt.key, attempt.handler) != (
            "message",
            "Account",
            "acme/2",
            "deposit",
        )

    async with serving(bank(), tokens=TOKENS, authorize=authorize) as served, Client(served.url, token="adas") as ada:
        assert await ada.actor(Account, "acme/1").ask(Account.deposit, 1) == 1
        for key in ("acme/2", "beta/1"):
            with pytest.raises(Forbidden):
                await ada.actor(Account, key).ask(Account.deposit, 1)


async def test_callers_who_share_an_actor_share_no_request_id_and_cannot_pose_as_each_other():
    async with serving(bank(), tokens=TOKENS) as served:
        for token, name in (("adas", "ada"), ("maxs", "max")):
            async with Client(served.url, token=token) as client:
                shared = client.actor(Account, "acme/1")
                assert await shared.ask(Account.sender, request_id="1") == {"tenant": "acme", "sender": name}
                with pytest.raises(InvalidInput):
                    await shared.ask(Account.sender, metadata={"tenant": "beta"})
                with pytest.raises(Forbidden):
                    await shared.ask(Account.sender, metadata={"role": "manager"})
        for each in (served.harness, served.client):
            assert await each.actor(Account, "acme/1").ask(Account.deposit, 1, request_id="1") == 1


async def test_a_tenant_sees_neither_a_secret_nor_another_actors_failure_in_an_error():
    async with serving(bank(), tokens=TOKENS) as served, Client(served.url, token="adas") as ada:
        for message, shown in [
            ((Account.leak,), r"with ConnectionError \(reference \w+\)$"),
            ((Account.collect, "beta/1", 5), r"with HandlerFailed \(reference \w+\)$"),
            ((Account.withdraw, 5), "The balance is too low"),
        ]:
            with pytest.raises(HandlerFailed, match=shown):
                await ada.actor(Account, "acme/1").ask(*message)
        await ada.actor(Account, "acme/1").tell(Account.collect, "beta/1", 5)
        await ada.actor(Account, "acme/1").ask(Account.chat, "beta/1")
        for path in ("tasks/history", "runs", "dead-letters", "conversations", "activity", "search?query=beta"):
            assert "beta/1" not in (await served.http.get(f"/v1/{path}", headers=bearer("adas"))).text, path
        assert [each async for each in ada.runs()] == [each async for each in ada.tasks()] == []
        with pytest.raises(HandlerFailed, match="withdraw of 'beta/1' failed"):
            await served.client.actor(Account, "acme/1").ask(Account.collect, "beta/1", 5)


@pytest.mark.parametrize("token", ["adas", "bos", "guests"])
async def test_no_other_route_shows_or_changes_an_actors_messages_or_conversations(token):
    async with serving(bank(deps=(gate := Gate())), tokens=TOKENS) as served:
        secret = served.harness.actor(Account, "secret")
        own_chat = await secret.ask(Account.chat, "secret words")
        await secret.tell(Account.leak)
        await secret.tell(Account.relay, [], True)
        await gate.reached.wait()
        (dead,) = [each.id async for each in served.harness.dead_letters()]
        (running,) = [node.task for node in await served.harness.inspect()]
        paths = (await served.http.get("/openapi.json")).json()["paths"]
        body = {"ids": [dead, running.id]}
        for chat, task_id in ((running.conversation_id, running.id), (own_chat, dead)):
            for route, methods in paths.items():
                values = {"name": chat, "id": task_id, "actor": "Account", "key": "secret", "document": "Account"}
                url = route.format_map(_Or(values)) + "?query=secret" * route.endswith("search")
                for method in methods if not route.startswith("/v1/ui") else ():
                    for content in ({}, body, {"name": "x"}, {"content": "x"}) if method == "post" else [None]:
                        async with asyncio.timeout(20):
                            response = await served.http.request(method, url, json=content, headers=bearer(token))
                        if "{" in route:
                            assert response.status_code in (403, 404, 422), (method, url)
                        else:
                            assert not any(each in response.text for each in ("secret", "hunter2", chat)), url
        for query in (f"parent={running.conversation_id}", 'metadata={"actor":"Account/secret"}'):
            assert own_chat not in (await served.http.get(f"/v1/conversations?{query}", headers=bearer(token))).text
        assert [each.id async for each in served.harness.dead_letters()] == [dead]
        assert [node.task for node in await served.harness.inspect()] == [running]
        gate.open()


class _Or(dict):
    def __missing__(self, key):
        return "x"


@pytest.mark.parametrize(
    "wrong",
    [
        {"read": True},
        {"key": "a", "prefix": "a", "read": True},
        {"key": "a"},
        {"key": "", "read": True},
        {"key": "a", "read": "no"},
        {"key": "a", "handlers": "deposit"},
        {"key": "a", "handlers": ["depsoit"]},
    ],
)
def test_an_unclear_grant_is_refused(wrong):
    with pytest.raises(InvalidInput):
        Grant(Account, **wrong)


async def test_openapi_has_each_handlers_types_and_the_routes_keep_to_them():
    async with serving(bank()) as served:
        document = (await served.http.get("/openapi.json")).json()
        names = [each["operationId"] for methods in document["paths"].values() for each in methods.values()]
        assert len(names) == len(set(names))

        def fits(described, value):
            schema = described["content"]["application/json"]["schema"] | {"components": document["components"]}
            return jsonschema_rs.Draft202012Validator(schema).is_valid(value)

        book = document["paths"]["/v1/actors/Account/{key}/ask/book"]["post"]
        good = {"arguments": {"slip": {"day": "2026-01-02", "cents": 2}}}
        assert [fits(book["requestBody"], each) for each in (good, {}, {"arguments": {"slip": {"day": 1}}})] == [
            1,
            0,
            0,
        ]
        answer = (await served.http.post("/v1/actors/Account/ada/ask/book", json=good)).json()
        assert [fits(book["responses"]["200"], each) for each in (answer, answer | {"reply": 2})] == [1, 0]
        read = document["paths"]["/v1/actors/Account/{key}"]["get"]["responses"]["200"]
        state = (await served.http.get("/v1/actors/Account/ada")).json()
        assert [fits(read, each) for each in (state, state | {"state": {"cents": "x"}})] == [1, 0]
        assert (
            document["paths"]["/v1/actors/Account/{key}/tell/deposit"]["post"]["description"] == "Adds to the balance."
        )


async def test_a_tool_in_another_process_reaches_an_actor():
    @tool(isolation="process")
    async def pay(ctx: ToolContext) -> str:
        """Pays."""
        await (ada := ctx.actor(Account, "ada")).tell(Account.deposit, 1)
        return f"{await ada.ask(Account.book, Slip(date(2026, 1, 2), 2))} {await ada.state()}"

    async with bank(tools=[pay]) as harness:
        await (chat := await harness.root()).ask("pay")
        (result,) = [each.text async for each in chat.entries() if each.kind == "tool_result"]
        assert result == f"{Slip(date(2026, 1, 2), 3)} {Balance(3)}"
