"""The routes, as a program without the client uses them."""

import asyncio
import json
from urllib.parse import quote

import pytest
from fastapi import FastAPI
from httpx import ASGITransport, AsyncClient
from httpx_sse import aconnect_sse
from prometheus_client.parser import text_string_to_metric_families

from repertory.actors import ModelError
from repertory.hosts.server import Server, app, streams
from support.agents import Gate, make_harness
from support.servers import TOKEN, bearer, serving

NAMES = ["a/b", "a%2Fb", "a/entries", "..", "ü 🌧 ?#&+", "tab\tand\0", "watch"]


def path(name):
    return "/v1/conversations/" + quote(name, safe="").replace(".", "%2E")


def problem(response):
    return response.status_code, response.json()["error"]["type"]


async def test_the_first_submission_creates_and_a_get_never_does():
    gate = Gate()

    async def reply(request):
        await gate.wait()
        return "Rain."

    async with serving(make_harness(reply=reply)) as served:
        http, chat = served.http, "/v1/conversations/trip"
        for route in ("", "/entries", "/watch", "/view"):
            assert problem(await http.get(chat + route)) == (404, "NotFound")
        assert problem(await http.post(f"{chat}/submissions", json={"content": " "})) == (422, "InvalidInput")
        assert (await http.get("/v1/conversations")).json() == {"items": [], "next": None}

        async def submit(content, request_id, when_busy="follow_up"):
            body = {"content": content, "request_id": request_id, "when_busy": when_busy}
            return await http.post(f"{chat}/submissions", json=body)

        first, second = (await submit("Weather?", "1")).json(), (await submit("And then?", "2")).json()
        assert (await submit("Weather?", "1", "reject")).json()["id"] == first["id"]
        assert problem(await submit("Other", "1")) == (409, "RequestConflict")
        assert problem(await submit("Other", "3", "reject")) == (409, "ConversationBusy")
        states = [(await http.get(f"/v1/submissions/{each['id']}?wait=0.01")).json() for each in (first, second)]
        assert [each["status"] for each in states] == ["placed", "queued"]
        gate.open()
        answer = (await http.get(f"/v1/submissions/{second['id']}?wait=30")).json()
        assert (answer["status"], answer["text"], answer["metadata"]) == ("done", "Rain.", {"sender": "owner"})

        page = (await http.get(f"/v1/conversations/{first['conversation_id']}/entries?limit=3")).json()
        rest = (await http.get(f"{chat}/entries?after={page['next']}")).json()
        assert [(each["kind"], each["text"]) for each in page["items"] + rest["items"]] == [
            *(("user", "Weather?"), ("assistant", "Rain."), ("user", "And then?"), ("assistant", "Rain."))
        ]
        assert rest["next"] is None


@pytest.mark.parametrize("prefix", ["", "/my agents/v2"])
async def test_routes_take_any_name_also_when_mounted(prefix):
    server = Server(make_harness(), token=TOKEN)
    outer = FastAPI()
    outer.mount(prefix, server)
    url = "http://localhost" + prefix
    async with server.lifespan(), AsyncClient(transport=ASGITransport(outer), base_url=url, headers=bearer()) as http:
        for name in NAMES:
            assert (await http.post(f"{path(name)}/submissions", json={"content": "Hello"})).status_code == 200
            assert (await http.get(path(name))).json()["name"] == name
        assert [each.name async for each in server.harness.conversations()] == NAMES
        assert (await http.get("/health", headers=bearer("wrong"))).status_code == 200
        assert (await http.get("/v1/me", headers=bearer("wrong"))).status_code == 401
        assert (await http.get("/openapi.json")).json().get("servers") == ([{"url": prefix}] if prefix else None)


async def test_the_slashes_of_a_name_may_stay_bare_where_no_other_route_is_meant():
    async with serving(make_harness()) as served:
        for name in ("user/ada", "a/entries", "a/b/c", "a/"):
            chat = f"/v1/conversations/{name}"
            sent = (await served.http.post(f"{chat}/submissions", json={"content": name})).json()
            assert sent["conversation_id"] == (await served.harness.conversation(name, create=False)).id
            assert (await served.http.get(f"{chat}/entries")).json()["items"][0]["text"] == name
            async with aconnect_sse(served.http, "GET", f"{chat}/watch") as source:
                assert (await anext(source.aiter_sse())).json()["view"]["conversation"]["name"] == name
        await served.harness.conversation("a")
        assert (await served.http.get("/v1/conversations/a/documents/entries")).json()["value"] is None


async def test_a_body_as_people_really_send_it_is_taken():
    text = json.dumps({"content": "Grüße"}, ensure_ascii=False)
    async with serving(make_harness()) as served:
        for body in (text.encode(), text.encode("utf-8-sig") + b"\r\n", text.encode("utf-16")):
            form = {"Content-Type": "application/x-www-form-urlencoded"}  # What `curl -d` says.
            sent = await served.http.post("/v1/conversations/a/submissions", content=body, headers=form)
            assert (await served.http.get(f"/v1/submissions/{sent.json()['id']}?wait=30")).json()["text"] == "re: Grüße"
        half = await served.http.post("/v1/conversations/a/submissions", content=rb'{"content": "a\ud83c"}')
        assert (await served.http.get(f"/v1/submissions/{half.json()['id']}?wait=30")).json()["text"] == "re: a\ufffd"


async def test_bad_input_gets_a_4xx_that_names_the_cause():
    submissions = "/v1/conversations/a/submissions"
    deep = '{"content": "x", "metadata": {"a": %s}}'
    cases = [
        ("POST", submissions, "", "body: Field required"),
        ("POST", submissions, "{'content': 'x'}", "not JSON"),
        ("POST", submissions, '{"content": "Grüße"}'.encode("cp1252"), "UTF-8"),
        ("POST", submissions, '{"text": "x"}', "body.content: Field required"),
        ("POST", submissions, '{"content": "x", "when_busy": "queue"}', "'steer'"),
        ("POST", submissions, '{"content": [{"data": "a"}]}', "Base64"),
        ("POST", submissions, '{"content": "x", "\\ud83c": 1}', "unicode"),
        ("POST", submissions, deep % "NaN", "JSON cannot express"),
        ("POST", submissions, deep % ("9" * 30), "64 bits"),
        ("POST", submissions, deep % ("[" * 200 + "]" * 200), "nested"),
        ("POST", submissions, deep % ("[" * 100_000 + "]" * 100_000), "JSON"),
        ("POST", f"/v1/conversations/{'n' * 1001}/submissions", '{"content": "x"}', "limit is 1,000"),
        ("POST", "/v1/conversations", '{"agent": {"model": "smol"}}', "provider/model"),
        ("POST", "/v1/conversations", '{"agent": {"output": {"type": 5}}}', "Schema"),
        ("GET", "/v1/conversations?metadata=acme", None, "JSON object"),
        ("GET", "/v1/submissions/nonsense", None, "not the id of any submission"),
        ("GET", "/v1/submissions/s0_11_12?wait=nan", None, "query.wait"),
        ("POST", "/v1/conversations/caf%E9/submissions", '{"content": "x"}', "utf-8"),
        ("GET", "/v1/conversations/a/entries?cursor=e0_11_12", None, "Pass `next` as `after`"),
        ("GET", "/v1/nothing", None, "no route GET /v1/nothing"),
        ("PUT", submissions, None, "no route PUT"),
    ]
    async with serving(make_harness()) as served:
        for method, url, body, cause in cases:
            response = await served.http.request(method, url, content=body)
            assert response.is_client_error and cause in response.json()["error"]["message"], response.text
        assert [each async for each in served.harness.conversations()] == []


async def test_a_wait_behind_a_failed_run_says_so():
    gate = Gate()

    async def reply(request):
        await gate.wait()
        raise ModelError("No.")

    async with serving(make_harness(reply=reply)) as served:
        chat = await served.harness.root()
        _, queued = await chat.submit("one"), await chat.submit("two")
        gate.open()
        assert problem(await served.http.get(f"/v1/submissions/{queued.id}?wait=30")) == (409, "InboxStalled")
        assert (await served.http.get(f"/v1/submissions/{queued.id}")).json()["status"] == "queued"


async def test_a_stream_sends_the_view_then_operations_then_why_it_ends(monkeypatch):
    monkeypatch.setattr(streams, "HEARTBEAT", 0.01)
    async with serving(make_harness()) as served:
        chat = await served.harness.root()
        async with served.http.stream("GET", "/v1/conversations/root/watch") as response:
            assert ":" in [line async for line in _lines_until(response, ":")]
        async with aconnect_sse(served.http, "GET", "/v1/conversations/root/watch") as source:
            events = source.aiter_sse()
            first = await anext(events)
            assert (first.event, first.json()) == ("view", {"seq": int(first.id), "view": await chat.view()})
            await chat.configure(instructions="Be brief.")
            second = await anext(events)
            assert (second.event, second.json()["ops"]) == ("ops", [["set", ["agent"], (await chat.view())["agent"]]])
            await served.harness.close()
            assert [(each.event, each.json()["error"]["type"]) async for each in events] == [("error", "HarnessClosed")]
        assert (await served.http.get("/health")).status_code == 503
        for route in ("", "/watch"):
            refused = await served.http.get(f"/v1/conversations/root{route}")
            assert (problem(refused), refused.headers["connection"]) == ((503, "HarnessClosed"), "close")


async def _lines_until(response, last):
    async for line in response.aiter_lines():
        yield line
        if line == last:
            return


async def test_the_console_is_served_without_a_token_and_nothing_beside_it(monkeypatch, tmp_path):
    (tmp_path / "console").mkdir()
    (tmp_path / "console" / "index.html").write_text("<p>Console")
    (tmp_path / "secret.js").write_text("secret")
    monkeypatch.setattr(app, "CONSOLE", tmp_path / "console")
    async with serving(make_harness()) as served:
        del served.http.headers["Authorization"]
        page = await served.http.get("/")
        assert page.text == "<p>Console"
        assert "default-src 'none'; script-src 'self';" in page.headers["Content-Security-Policy"]
        statuses = [(await served.http.get(each)).status_code for each in ("/secret.js", "/%2E%2E%2Fsecret.js")]
        assert statuses == [404, 401]


async def test_metrics_count_runs_tokens_watchers_and_requests():
    async with serving(make_harness()) as served:
        chat = await served.client.conversation("a private name")
        await chat.ask("Hello")
        async with chat.watch():
            text = (await served.http.get("/metrics")).text
        found = {
            (sample.name.removeprefix("repertory_"), *sample.labels.values()): sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
        }
        assert found["runs_ended_total", "done"] == found["http_requests_total", "submit", "200"] == 1
        assert found["watchers",] == found["open_harnesses",] == 1
        assert found["tokens_total", "input"] == (await chat.info()).usage.input_tokens
        assert "private" not in text


async def test_the_app_opens_and_closes_its_harness_under_any_asgi_server():
    server, inbound, outbound = Server(make_harness(), token=TOKEN), asyncio.Queue(), asyncio.Queue()
    running = asyncio.create_task(server({"type": "lifespan"}, inbound.get, outbound.put))
    for phase, is_open in (("startup", True), ("shutdown", False)):
        inbound.put_nowait({"type": f"lifespan.{phase}"})
        assert await outbound.get() == {"type": f"lifespan.{phase}.complete"}
        assert server.harness.is_open == is_open
    await running


@pytest.mark.parametrize("content", [5, [{"type": "text", "text": "Hello."}], {"role": "user"}])
async def test_content_of_the_wrong_shape_is_told_the_right_one_once(content):
    async with serving(make_harness()) as served:
        response = await served.http.post("/v1/conversations/trip/submissions", json={"content": content})
    assert problem(response) == (422, "InvalidInput")
    assert response.json()["error"]["message"] == (
        'body.content is a string, or a list of strings and files, each {"data": BASE64, "media_type": TYPE}.'
    )
