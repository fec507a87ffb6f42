import re

import pytest

from repertory.actors import InvalidInput
from repertory.extensions.approvals import Approvals
from repertory.hosts.client import BodyTooLarge, TooManyWatchers
from repertory.hosts.server import Server
from support.agents import make_harness
from support.internals import engine_of
from support.routes import every_request, guarded_harness, statuses
from support.servers import TOKEN, bearer, serving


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
        seq = engine_of(served.harness).ledger.seq
        found = await statuses(served, requests, bearer("reading"))
        expected = {name: 200 if request["method"] == "get" else 403 for name, request in requests}
        assert found == expected | {"render_markdown": 200}  # A POST only for the size of its texts.
        assert engine_of(served.harness).ledger.seq == seq


async def test_a_signal_does_not_stand_for_an_answer_to_an_approval():
    async with serving(guarded_harness()) as served:
        await every_request(served)
        [waiting] = await Approvals.pending(served.client)
        with pytest.raises(InvalidInput, match="/v1/approvals"):
            await served.client.signal(waiting.id, "approval")
        assert await Approvals.pending(served.client) == [waiting]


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
