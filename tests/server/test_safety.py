import re

import pytest

from repertory.actors import InvalidInput, tool
from repertory.extensions import Approvals
from repertory.hosts.client import BodyTooLarge, Client, Forbidden, TooManyWatchers
from repertory.hosts.server import Caller, Server
from support.agents import make_harness
from support.servers import TOKEN, bearer, serving

BODIES = {"submit": {"content": "x"}, "signal": {"name": "x"}, "answer_approval": {"allow": True}}


@tool
def pay() -> str:
    """Pays."""
    return "paid"


def guarded_harness():
    return make_harness(tools=[pay], extensions=[Approvals([pay])])


async def every_request(served, **metadata):
    """A valid request for each operation, on a conversation with a call that waits for approval."""
    chat = await served.harness.conversation("theirs", metadata=metadata)
    submission = await chat.submit("pay", request_id="1")
    async with chat.watch() as watch:
        async for frame in watch:
            if any(call["sleep"] for call in frame.view["tools"]):
                break
    requests = []
    for route, methods in (await served.http.get("/openapi.json")).json()["paths"].items():
        member = submission.id if route.startswith("/v1/submissions") else frame.view["tools"][0]["id"]
        url = route.format(name="theirs", id=member, document="plan") + "?query=x&request_id=1"
        for method, operation in methods.items():
            body = BODIES.get(operation["operationId"], {})
            requests.append((operation["operationId"], {"method": method, "url": url, "json": body}))
    assert len(requests) > 35
    return requests


async def statuses(served, requests, headers):
    found = {}
    for name, request in requests:
        async with served.http.stream(**request, headers=headers) as response:
            found[name] = response.status_code
    return found


async def test_every_route_but_health_refuses_a_missing_or_wrong_token():
    async with serving(guarded_harness()) as served:
        requests = await every_request(served)
        requests += [
            (url, {"method": "GET", "url": url}) for url in ("/openapi.json", f"/v1/me?token={TOKEN}", "/docs")
        ]
        del served.http.headers["Authorization"]
        for value in (None, "Bearer wrong", "Bearer", f"Basic {TOKEN}", f"Bearer {TOKEN}x", "Bearer ü".encode()):
            found = await statuses(served, requests, {"Authorization": value} if value else {})
            assert {name: status for name, status in found.items() if status != 401} == {"health": 200}


async def test_a_read_only_token_reads_everything_and_changes_nothing(monkeypatch):
    monkeypatch.setenv("REPERTORY_READ_TOKEN", "reading\n")
    async with serving(guarded_harness()) as served:
        requests = await every_request(served)
        seq = served.harness._kernel().line.seq
        found = await statuses(served, requests, bearer("reading"))
        assert found == {name: 200 if request["method"] == "get" else 403 for name, request in requests}
        assert served.harness._kernel().line.seq == seq


async def test_the_apps_hooks_keep_tenants_apart_on_every_route():
    async def authenticate(token):
        return Caller("ada", metadata={"tenant": "acme"}) if token == "adas" else None

    async def authorize(attempt):
        if attempt.caller.name == "owner" or attempt.action == "create":
            return True
        return attempt.conversation and attempt.conversation.metadata["tenant"] == attempt.caller.metadata["tenant"]

    async with serving(guarded_harness(), authenticate=authenticate, authorize=authorize) as served:
        found = await statuses(served, await every_request(served, tenant="other"), bearer("adas"))
        assert {name for name, status in found.items() if status != 403} == {
            *("health", "read_caller", "list_conversations", "find_or_create_conversation", "list_approvals")
        }
        async with Client(served.url, token="adas") as ada:
            mine = await ada.conversation("mine", metadata={"tenant": "other"})
            answer = await mine.ask("Hello", metadata={"tenant": "other", "sender": "owner", "mood": "fine"})
            assert answer.metadata == {"tenant": "acme", "sender": "ada", "mood": "fine"}
            for written in (await mine.write("A note"), await mine.reset(), await mine.retry()):
                assert (await written.info()).metadata == {"tenant": "acme", "sender": "ada"}
            assert [each.name async for each in ada.conversations()] == [None, "mine"]
            assert await ada.approvals() == [] != await served.client.approvals()
            for reach in (ada.conversation("theirs"), mine.fork("theirs"), ada.conversation("copy", fork="theirs")):
                with pytest.raises(Forbidden, match="does not allow ada"):
                    await reach
            with pytest.raises(InvalidInput, match="Only an approval"):
                await mine.write("pay: allowed by owner", kind="approval_decision")


async def test_a_signal_does_not_stand_for_an_answer_to_an_approval():
    async with serving(guarded_harness()) as served:
        await every_request(served)
        [waiting] = await served.client.approvals()
        with pytest.raises(InvalidInput, match="/v1/approvals"):
            await served.client.signal(waiting.id, "approval")
        assert await served.client.approvals() == [waiting]


async def test_other_hosts_and_origins_are_refused():
    options = {"allowed_hosts": ["Agents.example:443"], "allowed_origins": ["https://app.example/"]}
    async with serving(make_harness(), **options) as served:
        assert served.url.startswith("http://127.0.0.1:")
        expected = {
            ("Host", "localhost:1"): 200,
            ("Host", "[::1]:1"): 200,
            ("Host", "agents.example"): 200,
            ("Host", "rebound.example"): 403,
            ("Host", "localhost.rebound.example"): 403,
            ("Host", "127.0.0.1.rebound.example"): 403,
            ("Origin", served.url): 200,
            ("Origin", "https://app.example"): 200,
            ("Origin", "http://127.0.0.1:1"): 403,
            ("Origin", "null"): 403,
        }
        assert {each: (await served.http.get("/v1/me", headers=[each])).status_code for each in expected} == expected
        for origin, allowed in (("https://app.example", "https://app.example"), ("https://other.example", None)):
            asking = {"Origin": origin, "Access-Control-Request-Method": "POST"}
            preflight = await served.http.options("/v1/conversations", headers=asking)
            assert preflight.headers.get("Access-Control-Allow-Origin") == allowed


async def test_bodies_and_watchers_are_limited():
    async def undeclared():
        for _ in range(20):
            yield b" " * 100

    async with serving(make_harness(), max_body_bytes=1000, max_watchers=2) as served:
        chat = await served.client.root()
        with pytest.raises(BodyTooLarge, match="1,000 bytes"):
            await chat.submit("x" * 1000)
        assert (await served.http.post("/v1/conversations", content=undeclared())).status_code == 413
        async with chat.watch(), chat.events():
            with pytest.raises(TooManyWatchers, match="limit of 2"):
                await anext(chat.watch_tasks())
        while "repertory_watchers 0" not in (await served.http.get("/metrics")).text:
            pass  # Until the server has seen them hang up.
        async with chat.watch() as watch:
            assert (await anext(watch)).view["entries"] == []


@pytest.mark.parametrize("unset", [None, "", " \n"])
def test_with_no_token_one_is_made_and_printed(monkeypatch, capsys, unset):
    monkeypatch.delenv("REPERTORY_TOKEN", raising=False)
    if unset is not None:
        monkeypatch.setenv("REPERTORY_TOKEN", unset)
    first, second = Server(make_harness()), Server(make_harness())
    assert re.fullmatch(r"[\w-]{32}", first.token) and first.token != second.token
    assert first.token in capsys.readouterr().err


def test_a_given_token_is_never_printed_and_an_unusable_one_is_refused(monkeypatch, capsys):
    monkeypatch.setenv("REPERTORY_TOKEN", "from-a-file\r\n")
    assert Server(make_harness()).token == "from-a-file"
    assert capsys.readouterr() == ("", "")
    for token in ("", "two words", "ü"):
        with pytest.raises(InvalidInput, match="token must be ASCII"):
            Server(make_harness(), token=token)
