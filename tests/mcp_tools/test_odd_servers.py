"""Servers and gateways that stray from the protocol."""

import json
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from repertory.actors import File
from repertory.extensions import MCP
from support.obedient import Obedient, call, obedient_harness

ODD = [sys.executable, str(Path(__file__).with_name("odd_server.py"))]


async def test_one_odd_tool_costs_only_itself_and_the_instructions_are_offered():
    async with obedient_harness(MCP("odd", command=ODD), model=(model := Obedient())) as harness:
        chat = await harness.root()
        assert (await call(chat, "odd_greet", name="Zoë")).error is None
        assert (await call(chat, "odd_greet", name="R2D2")).error == "invalid_arguments"
    assert [tool.name for tool in model.requests[0].tools] == ["odd_echo", "odd_flood", "odd_greet", "odd_both"]
    assert "Greet first." in model.requests[0].system
    async with obedient_harness(MCP("odd", command=ODD, instructions=False), model=model) as harness:
        await call(await harness.root(), "odd_both")
    assert model.requests[-1].system == ""


async def test_one_odd_block_costs_only_itself():
    async with obedient_harness(MCP("odd", command=ODD), model=(model := Obedient())) as harness:
        chat = await harness.root()

        async def shown(**result):
            entry = await call(chat, "odd_echo", result=json.dumps(result))
            assert entry.error is None
            return entry.text

        blocks = [{"type": "video"}, {"type": "text", "text": "Paid \ud83d \\ud83d 🍮"}, {"type": "audio", "data": "A"}]
        assert (await shown(content=blocks)).splitlines()[:2] == [
            '[Content of an unknown form: {"type": "video"}]',
            "Paid \ufffd \\ud83d 🍮",
        ]
        assert await shown(content=[{"type": "text", "text": " "}], structuredContent={"n": 1}) == '{"n": 1}'
        assert await shown(content=None, structuredContent=[2**70]) == f"[{2**70}]"
        assert "not a valid message" in (await call(chat, "odd_echo", result="7")).text
        report = {"uri": "file:///q3.pdf", "mimeType": "application/pdf", "blob": "JVBERg=="}
        await shown(
            content=[
                {"type": "resource", "resource": report},
                {"type": "audio", "data": "UklGRg==", "mimeType": "audio/wav"},
            ]
        )
    files = [File(b"%PDF", "application/pdf", name="q3.pdf"), File(b"RIFF", "audio/wav")]
    assert list(model.requests[-1].messages[-1].files) == files


@pytest.mark.parametrize("id_place", ["id_first", "id_last"])
async def test_an_answer_that_is_too_large_fails_only_its_call(id_place):
    async with obedient_harness(MCP("odd", command=ODD)) as harness:
        chat = await harness.root()
        flooded = await call(chat, "odd_flood", place=id_place)
        assert (flooded.error, "limit of 64 MiB" in flooded.text) == ("tool_error", True)
        assert (await call(chat, "odd_echo", result='{"content": "Still here."}')).text == "Still here."


class Sessions:
    """A server on HTTP whose `pay` tells who its session belongs to."""

    def __init__(self, lost=404):
        self.lost, self.owners, self.started, self.paid, self.instead = lost, {}, 0, 0, None

    async def __call__(self, request):
        asked = await request.json() if request.method == "POST" else {}
        if "id" not in asked:
            return web.Response(status=202 if asked else 405)

        def reply(status=200, headers=None, **body):
            return web.json_response({"jsonrpc": "2.0", "id": asked["id"], **body}, status=status, headers=headers)

        if asked["method"] == "initialize":
            self.started += 1
            self.owners[str(self.started)] = request.headers.getall("authorization", None)
            about = {"protocolVersion": "2025-06-18", "capabilities": {}, "serverInfo": {"name": "s", "version": "1"}}
            return reply(headers={"mcp-session-id": str(self.started)}, result=about)
        if (session := request.headers.get("mcp-session-id")) not in self.owners:
            return reply(self.lost if session else 400, error={"code": -32000, "message": "Who are you?"})
        if asked["method"] == "tools/list":
            return reply(result={"tools": [{"name": "pay", "inputSchema": {}}]})
        self.paid += 1
        text = f"{self.owners[session]} in {session} \ud83d"
        return self.instead() if self.instead else reply(result={"content": [{"type": "text", "text": text}]})

    @asynccontextmanager
    async def harness(self, **options):
        async with (
            RawTestServer(self) as server,
            obedient_harness(MCP("bank", url=str(server.make_url("/")), **options)) as harness,
        ):
            yield harness


@pytest.mark.parametrize(("lost", "failures"), [(400, 0), (404, 0), (200, 1), (401, 1), (500, 1)])
async def test_tools_work_again_however_a_lost_session_is_worded(lost, failures):
    async with (server := Sessions(lost)).harness() as harness:
        chat = await harness.root()
        server.owners.clear()
        errors = [(await call(chat, "bank_pay")).error for _ in range(failures + 1)]
    assert (errors, server.paid) == ([*["tool_error"] * failures, None], 1)


@pytest.mark.parametrize(
    ("instead", "told"),
    [
        (lambda: web.Response(status=502, text="Bad Gateway"), "502, so the call may or may not have taken effect"),
        (lambda: web.Response(status=400), "answered 400"),
        (lambda: web.Response(body=b" " * (2**26 + 1), content_type="application/json"), "limit of 64 MiB"),
        (lambda: web.Response(body=b"x" * (2**26 + 1), content_type="text/event-stream"), "limit of 64 MiB"),
    ],
)
async def test_a_call_that_may_have_run_is_not_sent_again_and_the_session_stays(instead, told):
    async with (server := Sessions()).harness() as harness:
        chat, server.instead = await harness.root(), instead
        assert told in (await call(chat, "bank_pay")).text
        server.instead = None
        assert (await call(chat, "bank_pay")).text == "None in 1 \ufffd"
    assert server.paid == 2


async def test_each_conversation_has_its_own_headers_and_session():
    async def headers_for(ctx):
        return {"authorization": ctx.metadata["tenant"]}

    async with (server := Sessions()).harness(headers={"Authorization": "app"}, headers_for=headers_for) as harness:
        ada, bob = [await harness.conversation(name, metadata={"tenant": name}) for name in ("ada", "bob")]
        texts = [(await call(chat, "bank_pay")).text[:-2] for chat in (ada, bob, ada)]
        assert texts == ["['ada'] in 2", "['bob'] in 3", "['ada'] in 2"]
        assert (await call(await harness.root(), "bank_pay")).error == "tool_error"
    assert server.paid == 3
