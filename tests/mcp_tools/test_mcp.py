import asyncio
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from mcp import Client

from repertory.actors import RepertoryError
from repertory.extensions import MCP
from support.fake_models import FakeModels, Raw
from support.obedient import Obedient, call, obedient_harness, order, results
from support.process_groups import alive, until_ended

SERVER = [sys.executable, str(Path(__file__).with_name("server.py"))]
HEADERS = {"Authorization": "Bearer sesame"}


class HttpServer:
    """The test holds the port, so that the server can come back on it."""

    def __init__(self, orders):
        self.orders = orders
        self.socket = socket.socket()
        self.socket.bind(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.socket.getsockname()[1]}/mcp"
        self.pids = []

    def start(self, era="stateless"):
        self.socket.listen()
        socket.send_fds(self.orders, [era.encode()], [self.socket.fileno()])
        self.pids.append(int(self.orders.recv(100)))


@pytest.fixture(scope="module")
def orders():
    ours, theirs = socket.socketpair()
    with theirs:
        forker = subprocess.Popen([*SERVER, str(theirs.fileno())], pass_fds=[theirs.fileno()])
    with forker, ours:
        yield ours


@pytest.fixture
def http(orders):
    server = HttpServer(orders)
    with server.socket:
        yield server
    for pid in server.pids[-1:]:  # A test starts another only after it has killed the last.
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


async def kill(pid):
    os.kill(pid, signal.SIGKILL)
    await until_ended([pid])


async def start_charge(chat, folder):
    """Returns the submission and the server's pid, once the server is inside the tool."""
    os.mkfifo(folder / "pipe")
    arguments = {"ledger": str(folder / "ledger"), "pipe": str(folder / "pipe")}
    submission = await chat.submit(order(("shop_charge", arguments)))
    return submission, int(await asyncio.to_thread((folder / "pipe").read_text))


async def test_remote_tools_are_ordinary_tools():
    model = Obedient()
    async with obedient_harness(MCP("shop", command=SERVER), model=model) as harness:
        chat = await harness.conversation("chat")
        added = await call(chat, "shop_add", a=2, b=3)
        assert (added.text, added.error, added.data["details"]) == ("5", None, {"result": 5})
        offered = {tool.name: tool for tool in model.requests[0].tools}
        assert offered["shop_add"].description == "Add two numbers."
        assert "shop_malformed" not in offered
        assert (await call(chat, "shop_add", a="two")).error == "invalid_arguments"
        misdeclared = await call(chat, "shop_misdeclared")
        assert (misdeclared.text, misdeclared.error) == ("7", None)
        refused = await call(chat, "shop_refuse")
        assert (refused.error, "Out of stock." in refused.text) == ("tool_error", True)

        [picture] = [name for name in offered if name.startswith("shop_files_picture_")]
        assert "do not take: image/svg+xml" in (await call(chat, picture)).text
        assert [image.media_type for image in model.requests[-1].messages[-1].images] == ["image/png"]

        await call(chat, "shop_grow")
        async with asyncio.timeout(20):
            while (grown := await call(chat, "shop_grown")).error:
                await asyncio.sleep(0.02)
        assert grown.text == "Here."
        pid = int((await call(chat, "shop_pid")).text)
    assert not alive(pid)


@pytest.mark.parametrize("transport", ["stdio", "stateless", "sessions"])
async def test_a_server_killed_mid_call_gives_an_error_and_is_reconnected(transport, http, tmp_path):
    def restart():
        if transport != "stdio":
            http.start(transport)

    restart()
    extension = MCP("shop", command=SERVER) if transport == "stdio" else MCP("shop", url=http.url, headers=HEADERS)
    async with obedient_harness(extension) as harness:
        chat = await harness.conversation("chat")
        submission, first = await start_charge(chat, tmp_path)
        os.kill(first, signal.SIGKILL)
        assert (await submission.wait()).status == "done"
        [result] = await results(chat)
        assert result.error == "tool_error"
        assert "may or may not have taken effect" in result.text

        restart()
        second = int((await call(chat, "shop_pid")).text)
        assert second != first

        # A death between calls costs no call.
        await kill(second)
        restart()
        assert int((await call(chat, "shop_pid")).text) not in (first, second)
    assert len((tmp_path / "ledger").read_text().split()) == 1


async def test_closing_just_as_the_tools_have_been_listed_again_stops_the_server(monkeypatch):
    extension = MCP("shop", command=SERVER)
    closing, list_tools = asyncio.Queue(), Client.list_tools

    async def list_then_close(client):
        page = await list_tools(client)
        if any(tool.name == "grown" for tool in page.tools):
            closing.put_nowait(asyncio.create_task(extension.close()))
        return page

    monkeypatch.setattr(Client, "list_tools", list_then_close)
    async with obedient_harness(extension) as harness:
        chat = await harness.conversation("chat")
        pid = int((await call(chat, "shop_pid")).text)
        await call(chat, "shop_grow")
        async with asyncio.timeout(20):
            await (await closing.get())
        assert not alive(pid)


async def test_closing_while_a_silent_server_is_being_stopped_still_stops_it(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    # It never answers, tells when its input has ended, and stays until it is signalled.
    script = "trap 'touch signalled; exit' TERM; cat >/dev/null; echo $$ >pipe; sleep 20 & wait"
    harness = obedient_harness(MCP("shop", command=["sh", "-c", script], directory=tmp_path, connect_timeout=0.5))
    opening = asyncio.create_task(harness.__aenter__())
    pid = int(await asyncio.to_thread((tmp_path / "pipe").read_text))
    opening.cancel()
    await asyncio.gather(opening, return_exceptions=True)
    assert (tmp_path / "signalled").exists()
    assert not alive(pid)


async def test_a_large_image_comes_over_http(http):
    http.start()
    model = Obedient()
    async with obedient_harness(MCP("shop", url=http.url, headers=HEADERS), model=model) as harness:
        assert (await call(await harness.conversation("chat"), "shop_screenshot")).error is None
    assert len(model.requests[-1].messages[-1].images[0].data) > 2_000_000


async def test_changes_are_still_heard_of_after_a_stateless_server_restarts(http):
    http.start()
    async with obedient_harness(MCP("shop", url=http.url, headers=HEADERS)) as harness:
        chat = await harness.conversation("chat")
        first = int((await call(chat, "shop_pid")).text)
        await kill(first)
        http.start()
        assert (await call(chat, "shop_grow")).text == "Grown."
        async with asyncio.timeout(20):
            while (await call(chat, "shop_grown")).error:
                await asyncio.sleep(0.05)


@pytest.mark.parametrize("era", ["stateless", "sessions"])
async def test_a_new_tool_is_found_after_a_lost_connection_though_no_old_one_is_called(era, http, tmp_path):
    http.start(era)
    async with obedient_harness(MCP("shop", url=http.url, headers=HEADERS)) as harness:
        chat = await harness.conversation("chat")
        submission, first = await start_charge(chat, tmp_path)
        await kill(first)
        await submission.wait()
        http.start(era)
        async with obedient_harness(MCP("shop", url=http.url, headers=HEADERS)) as other:
            assert (await call(await other.root(), "shop_grow")).text == "Grown."
        async with asyncio.timeout(20):
            while (await call(chat, "shop_grown")).error:
                await asyncio.sleep(0.05)


@pytest.mark.parametrize(("safe", "error", "starts"), [([], "interrupted", 1), (["charge"], None, 2)])
async def test_after_a_restart_only_a_call_declared_safe_runs_again(safe, error, starts, http, tmp_path):
    http.start()
    extension = MCP("shop", url=http.url, headers=HEADERS, safe=safe)
    harness = obedient_harness(extension, store=str(tmp_path / "agents.db"), close_grace=0)
    async with harness:
        await start_charge(await harness.conversation("chat"), tmp_path)
    async with harness:
        chat = await harness.conversation("chat")
        await chat.ask(order(("shop_add", {"a": 1, "b": 1})))
        assert [result.error for result in await results(chat)] == [error, None]
    keys = (tmp_path / "ledger").read_text().split()
    assert (len(keys), len(set(keys))) == (starts, 1)


async def test_an_optional_server_joins_late_and_a_slow_call_times_out(http, tmp_path):
    model = Obedient()
    extension = MCP("shop", url=http.url, headers=HEADERS, only=["add", "charge"], timeout=2, required=False)
    async with obedient_harness(extension, model=model) as harness:
        chat = await harness.conversation("chat")
        assert (await call(chat, "shop_add", a=1, b=1)).error == "tool_unavailable"
        http.start()
        async with asyncio.timeout(60):
            while (await call(chat, "shop_add", a=1, b=1)).error:
                await asyncio.sleep(0.1)
        assert [tool.name for tool in model.requests[-1].tools] == ["shop_add", "shop_charge"]
        submission, _ = await start_charge(chat, tmp_path)
        await submission.wait()
        result = (await results(chat))[-1]
        assert (result.error, "Charging." in result.text) == ("timeout", True)
        assert (await call(chat, "shop_add", a=1, b=1)).text == "2"


async def test_a_required_server_that_fails_says_why_without_its_secrets(http, caplog):
    async def failure(**server):
        with pytest.raises(RepertoryError, match="Cannot connect to the MCP server 'shop'") as raised:
            async with obedient_harness(MCP("shop", **server)):
                pass
        return str(raised.value)

    assert "/no/such/server" in await failure(command="/no/such/server --flag")
    assert "no answer in 0.1 s" in await failure(command=["sh", "-c", "cat >/dev/null"], connect_timeout=0.1)
    assert "ConnectError" in await failure(url=http.url)
    http.start()
    assert "hunter2" not in await failure(url=http.url, headers={"Authorization": "Bearer hunter2\n"})
    assert "hunter2" not in await failure(url=http.url, headers={"Authorization": "Bearer hunter2"})
    assert "answered 401" in caplog.text
    assert "hunter2" not in caplog.text


async def test_a_stdio_server_inherits_only_harmless_and_named_variables(monkeypatch):
    for name in ("GITHUB_TOKEN", "SHOP_TOKEN", "TZ"):
        monkeypatch.setenv(name, "UTC")
    async with obedient_harness(MCP("shop", command=SERVER, inherit=["SHOP_*"], variables={"A": "b"})) as harness:
        pid = (await call(await harness.root(), "shop_pid")).text
        variables = Path(f"/proc/{pid}/environ").read_text().split("\0")
    assert {"SHOP_TOKEN=UTC", "TZ=UTC", "A=b"} <= set(variables)
    assert "GITHUB_TOKEN=UTC" not in variables


async def test_why_a_server_cannot_be_restarted_goes_to_the_log_and_not_the_model(tmp_path, caplog):
    (directory := tmp_path / "hunter2").mkdir()
    async with obedient_harness(MCP("shop", command=SERVER, directory=directory)) as harness:
        chat = await harness.root()
        await kill(int((await call(chat, "shop_pid")).text))
        directory.rmdir()
        await call(chat, "shop_pid")  # This one may still find the old connection.
        result = await call(chat, "shop_pid")
    assert result.text.endswith("Cannot connect to the MCP server 'shop', so the call did not run.")
    assert "hunter2" in caplog.text


async def test_headers_do_not_follow_a_redirect_to_another_server():
    async with FakeModels() as first, FakeModels() as other:
        first.jobs["moved"] = Raw(status=307, headers={"location": f"{other.url}/mcp"})
        with pytest.raises(RepertoryError, match="Redirect"):
            async with obedient_harness(MCP("shop", url=f"{first.url}/v1/responses/moved", headers=HEADERS)):
                pass
    assert (first.requests[0].headers["authorization"], other.connections) == (HEADERS["Authorization"], 0)


@pytest.mark.parametrize("options", [{}, {"command": "a", "url": "b"}, {"command": "a", "safe": "search"}])
def test_a_mistake_in_the_arguments_fails_at_once(options):
    with pytest.raises(TypeError):
        MCP("shop", **options)
