"""What one odd client can make the server do or hold."""

import asyncio
import json
import signal
import socket
import tracemalloc
from contextlib import ExitStack

import pytest
import uvicorn
from fastapi import FastAPI
from httpx_sse import aconnect_sse

from repertory.actors import tool
from repertory.extensions import Approvals
from repertory.hosts.client import client
from repertory.hosts.server import Server, streams, waiting
from support.agents import Gate, make_harness
from support.servers import TOKEN, http_client, pages_of, serving


def held_harness(gate):
    async def reply(request):
        await gate.wait()
        return "done"

    return make_harness(reply=reply)


def send_get(stack, port, path):
    """A client that never reads."""
    line = stack.enter_context(socket.socket())
    line.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    line.connect(("127.0.0.1", port))
    line.sendall(f"GET {path} HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {TOKEN}\r\n\r\n".encode())
    line.setblocking(False)
    return line


async def until_waiting(count):
    while sum(each.get_coro().__name__ == "unwanted" for each in asyncio.all_tasks()) != count:
        await asyncio.sleep(0.01)


async def test_a_wait_ends_when_its_client_leaves():
    async with serving(held_harness(Gate())) as served:
        submission = await (await served.harness.root()).submit("hello")
        [run] = await served.harness.inspect()
        with ExitStack() as clients:
            for path in (f"submissions/{submission.id}", f"tasks/{run.task.id}", "conversations/root/idle"):
                send_get(clients, served.port, f"/v1/{path}?wait=3600")
            await until_waiting(3)
        await until_waiting(0)


@pytest.mark.parametrize("route", ["watch", "events"])
async def test_a_stalled_watcher_holds_no_copy_of_the_view(route):
    async with serving(make_harness()) as served:
        chat = await served.harness.root()
        await chat.write("x" * 8_000_000)
        async with chat.watch():
            tracemalloc.start()
            with ExitStack() as clients:
                clients.callback(tracemalloc.stop)
                for _ in range(4):
                    await chat.write("So that each starts from a view of its own.")
                    line, begun = send_get(clients, served.port, f"/v1/conversations/root/{route}"), b""
                    while b"xxxx" not in begun:
                        begun += await asyncio.get_running_loop().sock_recv(line, 1000)
                assert tracemalloc.get_traced_memory()[0] < 4_000_000


async def test_a_large_view_arrives_whole_between_heartbeats(monkeypatch):
    monkeypatch.setattr(streams, "HEARTBEAT", 0)
    async with serving(make_harness()) as served:
        chat = await served.harness.root()
        await chat.write('é"\n😀' * 40_000, data={"rows": [{"n": n, "é": None} for n in range(20_000)]})
        async with aconnect_sse(served.http, "GET", "/v1/conversations/root/watch") as source:
            assert (await anext(source.aiter_sse())).json()["view"] == await chat.view()


async def test_a_name_of_many_slashes_is_refused():
    async with serving(make_harness()) as served:
        assert (await served.http.get("/v1/conversations/" + "a/" * 20_000)).status_code == 404
        assert (await served.http.get("/v1/conversations/" + "a/" * 20_000 + "entries")).status_code == 422


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ({"content": [1] * 20_000}, "body.content is a string"),
        ({"content": "hi", **{f"k{n}": 1 for n in range(20_000)}}, "body.k0"),
        ({"content": "hi", "metadata": {"rows": [{}] * 100_000}}, "65,536 bytes"),
    ],
    ids=["items", "fields", "metadata"],
)
async def test_a_flood_of_mistakes_is_refused_without_looking_at_each(body, said):
    text = json.dumps(body)
    async with serving(make_harness()) as served:
        await served.http.post("/v1/conversations/a/submissions", content="{}")
        with ExitStack() as tracing:
            tracemalloc.start()
            tracing.callback(tracemalloc.stop)
            json.loads(text)
            parsing = tracemalloc.get_traced_memory()[1]
            response = await served.http.post("/v1/conversations/a/submissions", content=text)
            assert tracemalloc.get_traced_memory()[1] < parsing + 4_000_000
    assert (response.status_code, said in response.json()["error"]["message"]) == (422, True)


async def test_streams_and_waits_let_a_mounting_uvicorn_stop(monkeypatch):
    monkeypatch.setattr(waiting, "_LOOK_EVERY", 0.01)
    server = Server(held_harness(Gate()), token=TOKEN)
    app = FastAPI(lifespan=server.lifespan)
    app.mount("/agents", server)
    web = uvicorn.Server(uvicorn.Config(app, log_config=None))
    before = signal.signal(signal.SIGTERM, lambda *_: None)  # Once it has stopped, uvicorn raises the signal again.
    with ExitStack() as stack, socket.create_server(("127.0.0.1", 0)) as listener:
        stack.callback(signal.signal, signal.SIGTERM, before)
        running = asyncio.create_task(web.serve([listener]))
        async with http_client(f"http://127.0.0.1:{listener.getsockname()[1]}/agents/v1/conversations/a") as http:
            await http.post("submissions", json={"content": "hello"})
            requests = asyncio.gather(http.get("watch"), http.get("idle?wait=3600"))
            await until_waiting(2)
            signal.raise_signal(signal.SIGTERM)
            stream, wait = await requests
        await running
    assert ("event: view" in stream.text, wait.json()) == (True, {"idle": False})


async def test_tasks_and_approvals_come_by_the_page_and_a_client_joins_them(monkeypatch):
    @tool
    async def pay() -> str: ...

    async with serving(make_harness(tools=[pay], extensions=[Approvals([pay])])) as served:
        for _ in range(5):
            await (await served.harness.conversation()).submit("pay")
        while len(waiting_calls := await Approvals.pending(served.harness)) < 5:
            await asyncio.sleep(0.01)
        assert [len(page) for page in await pages_of(served.http, "/v1/approvals", 2)] == [2, 2, 1]
        assert [len(page) for page in await pages_of(served.http, "/v1/tasks", 3)] == [3, 3, 3, 1]

        first = await served.client.inspect(limit=7)
        assert (len(first), len(await served.client.inspect(after=first.next, limit=7))) == (7, 3)

        monkeypatch.setattr(client, "LARGEST_PAGE", 3)
        assert await Approvals.pending(served.client) == waiting_calls
        assert await served.client.inspect() == await served.harness.inspect()
