"""The scenarios, with what they assert, are in the scripts beside this file."""

import asyncio
import os
import shutil
from pathlib import Path

import pytest

from support.servers import ServerProcess

HERE = Path(__file__).parent
APP = """
from repertory.hosts.server import Server
from support.assistant import CALLERS, assistant

server = Server(assistant("agents.db"), tokens=CALLERS)
"""
SCENARIOS = [
    "a tool round",
    "reasoning and files",
    "an approval",
    "a denial",
    "a browser tool",
    "a subagent that asks",
    "approvals in order",
    "a regenerate and an edit",
    "errors",
    "a reload and a stop",
    "a kill in mid-stream",
]


@pytest.mark.parametrize("script", ["vercel.mjs", "ag_ui.mjs"])
async def test_the_official_client_drives_the_routes(script, tmp_path):
    if not (shutil.which("node") and (HERE / "node_modules").is_dir()):
        give_up = pytest.fail if os.environ.get("REPERTORY_REQUIRE_SERVICES") else pytest.skip
        give_up("It needs Node 20 and the clients: npm ci --prefix tests/front_ends")
    (tmp_path / "app.py").write_text(APP)
    passed = []
    async with ServerProcess(tmp_path, target="app:server") as server:
        node = await asyncio.create_subprocess_exec("node", HERE / script, server.url, stdin=-1, stdout=-1)
        try:
            while line := (await asyncio.wait_for(node.stdout.readline(), 60)).decode().strip():
                if line == "kill":
                    await server.kill()
                    await server.start()
                    node.stdin.write(b"\n")
                else:
                    passed.append(line)
        finally:
            node.stdin.close()
            if not node.stdout.at_eof():
                node.kill()
            await node.wait()
    assert passed == SCENARIOS, server.errors
