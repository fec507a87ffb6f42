"""TLS, proxies, broken connections and other event loops."""

import asyncio
import shutil
import socket
import ssl
import subprocess
import sys
from contextlib import closing

import pytest
import uvloop

from repertory.actors import Agent, Harness, Message, ModelError, Request
from repertory.extensions import OpenAIChat
from support.fake_models import FakeModels, Raw, Reply, ask, sse


@pytest.fixture
async def secure_server(tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("openssl is needed to make a certificate")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem"
    names = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(f"{command} {names}".split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    async with FakeModels(ssl=context) as server:
        yield server


@pytest.mark.parametrize(("drop_reused", "connections"), [(False, 1), (True, 2)])
async def test_large_requests_and_replies_pass_over_tls(secure_server, tmp_path, monkeypatch, drop_reused, connections):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
    text, provider = "long " * 200_000, secure_server.provider("chat")
    secure_server.default, secure_server.drop_reused = Reply(text), drop_reused
    for _ in range(2):
        assert (await provider.generate(Request("m", [Message("user", text)]), lambda *_: None)).text == text
    await provider.close()
    assert secure_server.connections == connections


@pytest.mark.parametrize(("host", "trusted"), [("127.0.0.1", False), ("localhost", True)])
async def test_a_wrong_certificate_gets_no_request(secure_server, tmp_path, monkeypatch, host, trusted):
    if trusted:
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
    with pytest.raises(ModelError, match="CERTIFICATE_VERIFY_FAILED"):
        await ask(OpenAIChat(secure_server.url.replace("127.0.0.1", host) + "/v1", "key"))
    assert secure_server.requests == []


async def test_the_proxy_variables_are_followed(server, monkeypatch):
    monkeypatch.setenv("no_proxy", "<-loopback>")
    monkeypatch.setenv("http_proxy", server.url.replace("//", "//me:p%40ss@"))
    with socket.socket() as unreachable:
        unreachable.bind(("127.0.0.1", 0))
        assert (await ask(OpenAIChat(f"http://127.0.0.1:{unreachable.getsockname()[1]}/v1"))).text == "ok"
    assert server.requests[0].headers["proxy-authorization"] == "Basic bWU6cEBzcw=="


@pytest.mark.parametrize("scheme", ["http", "socks5"])
async def test_tls_passes_through_a_proxys_tunnel(secure_server, tmp_path, monkeypatch, scheme):
    greetings = []
    monkeypatch.setenv("no_proxy", "<-loopback>")

    async def relay(reader, writer):
        with closing(writer):
            while data := await reader.read(65536):
                writer.write(data)

    async def tunnel(reader, writer):
        answers = [b"HTTP/1.1 200 OK\r\n\r\n"] if scheme == "http" else [b"\5\0", b"\5\0\0\1" + bytes(6)]
        for answer in answers:
            greetings.append(await reader.read(4096))
            writer.write(answer)
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", secure_server.url.rpartition(":")[2])
        await asyncio.gather(relay(reader, far_writer), relay(far_reader, writer), return_exceptions=True)

    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
    async with await asyncio.start_server(tunnel, "127.0.0.1", 0) as proxy:
        monkeypatch.setenv("https_proxy", f"{scheme}://127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
        assert (await ask(secure_server.provider("chat"))).text == "ok"
    assert greetings
    assert b"test-key" not in b"".join(greetings)


@pytest.mark.parametrize(("scheme", "remedy"), [("socks5", "pip install socksio"), ("ftp", "must be an http")])
async def test_a_proxy_that_cannot_be_used_is_named(server, monkeypatch, scheme, remedy):
    monkeypatch.setitem(sys.modules, "socksio", None)
    monkeypatch.setenv("no_proxy", "<-loopback>")
    monkeypatch.setenv("all_proxy", server.url.replace("http://", f"{scheme}://me:hush@"))
    with pytest.raises(ModelError, match=f"ALL_PROXY.*{remedy}") as raised:
        await ask(server.provider("chat"))
    assert (raised.value.retryable, "hush" in str(raised.value), server.requests) == (False, False, [])


async def test_a_model_on_this_machine_is_reached_past_the_proxy(server, monkeypatch):
    async with FakeModels() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        await ask(server.provider("chat"))
    assert (len(proxy.requests), len(server.requests)) == (0, 1)


async def test_the_systems_certificates_are_trusted(secure_server, tmp_path, monkeypatch):
    def system_store(context):
        context.load_verify_locations(tmp_path / "cert.pem")

    monkeypatch.setattr(ssl.SSLContext, "set_default_verify_paths", system_store)
    monkeypatch.setenv("SSL_CERT_FILE", "")  # As good as unset, but no earlier test's context is reused.
    monkeypatch.delenv("SSL_CERT_DIR", raising=False)
    assert (await ask(secure_server.provider("chat"))).text == "ok"


async def test_a_host_in_no_proxy_is_reached_directly(server, monkeypatch):
    async with FakeModels() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "<-loopback>,localhost,127.0.0.1")
        await ask(server.provider("chat"))
    assert (len(proxy.requests), len(server.requests)) == (0, 1)


@pytest.mark.parametrize("drop_reused", [False, True])
@pytest.mark.parametrize("tls", [False, True])
async def test_runs_are_answered_under_uvloop(server, secure_server, tmp_path, monkeypatch, protocol, tls, drop_reused):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
    server = secure_server if tls else server
    server.default, server.drop_reused = Reply(["Hel", "lo"]), drop_reused

    async def converse():
        async with Harness("memory:", providers={"p": server.provider(protocol)}, agent=Agent("p/m")) as harness:
            chat = await harness.root()
            return [(await chat.ask("Hi")).text for _ in range(2)]

    assert await asyncio.to_thread(uvloop.run, converse()) == ["Hello"] * 2
    assert server.connections == 1 + drop_reused


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
async def test_a_whole_reply_stands_though_its_connection_is_cut(server, run):
    piece = {"choices": [{"delta": {"content": "word "}}]}
    server.default = Raw([sse(*[piece] * 20_000, "[DONE]")], cut=True)
    assert (await asyncio.to_thread(run, ask(server.provider("chat")))).text == "word " * 20_000


@pytest.mark.parametrize(
    "answer", [b"", b"SSH-2.0\r\n\r\n", b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n"]
)
async def test_an_answer_that_is_not_http_is_left_to_the_kernel_to_retry(answer):
    requests = []

    async def serve(reader, writer):
        requests.append(await reader.readuntil(b"include_usage"))
        writer.write(answer)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as listener:
        with pytest.raises(ModelError, match="The connection failed") as raised:
            await ask(OpenAIChat(f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}/v1"))
    assert (raised.value.retryable, len(requests)) == (True, 1)
