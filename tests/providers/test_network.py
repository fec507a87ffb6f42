"""TLS and proxies."""

import shutil
import socket
import ssl
import subprocess
import sys

import pytest

from repertory.actors import Message, ModelError, Request
from repertory.extensions import OpenAIChat
from support.fake_models import FakeModels, Reply, ask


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
    monkeypatch.setenv("http_proxy", server.url.replace("//", "//me:p%40ss@"))
    with socket.socket() as unreachable:
        unreachable.bind(("127.0.0.1", 0))
        assert (await ask(OpenAIChat(f"http://127.0.0.1:{unreachable.getsockname()[1]}/v1"))).text == "ok"
    assert server.requests[0].headers["proxy-authorization"] == "Basic bWU6cEBzcw=="


@pytest.mark.parametrize(("scheme", "remedy"), [("socks5", "pip install socksio"), ("ftp", "must be an http")])
async def test_a_proxy_that_cannot_be_used_is_named(server, monkeypatch, scheme, remedy):
    monkeypatch.setitem(sys.modules, "socksio", None)
    monkeypatch.setenv("all_proxy", server.url.replace("http://", f"{scheme}://me:hush@"))
    with pytest.raises(ModelError, match=f"ALL_PROXY.*{remedy}") as raised:
        await ask(server.provider("chat"))
    assert (raised.value.retryable, "hush" in str(raised.value), server.requests) == (False, False, [])


async def test_a_host_in_no_proxy_is_reached_directly(server, monkeypatch):
    async with FakeModels() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "localhost,127.0.0.1")
        await ask(server.provider("chat"))
    assert (len(proxy.requests), len(server.requests)) == (0, 1)
