"""Servers on loopback: in the test's own loop, or as `repertory serve` in a process that can be killed."""

import asyncio
import os
import signal
import sys
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from repertory.hosts.client import Client
from repertory.hosts.server import Server, serve
from support.paths import PYTHONPATH

TOKEN = "test-token"


def bearer(token=TOKEN):
    return {"Authorization": f"Bearer {token}"}


def http_client(url, token=TOKEN):
    """Plain HTTP. It loads no certificates, which would take longer than most tests."""
    headers = bearer(token) if token else {}
    return httpx.AsyncClient(base_url=url, headers=headers, trust_env=False, verify=False, timeout=60)


async def pages_of(http, path, limit):
    """The items of each page of a listing."""
    pages, query = [], {"limit": limit}
    while query.get("after", "") is not None:
        page = (await http.get(path, params=query)).raise_for_status().json()
        pages.append(page["items"])
        query["after"] = page["next"]
    return pages


@dataclass
class Served:
    server: Server
    url: str
    http: httpx.AsyncClient
    client: Client

    @property
    def harness(self):
        return self.server.harness

    @property
    def port(self):
        return httpx.URL(self.url).port


@asynccontextmanager
async def serving(harness, *, port=0, **options):
    """Opens the harness and serves it, with the token TOKEN."""
    server, stop = Server(harness, **{"token": TOKEN} | options), asyncio.Event()
    ready = asyncio.get_running_loop().create_future()
    running = asyncio.create_task(serve(server, port=port, on_ready=ready.set_result, stop=stop))
    try:
        await asyncio.wait([ready, running], return_when=asyncio.FIRST_COMPLETED)
        if ready.done():
            url = ready.result()
            async with http_client(url) as http, Client(url, token=TOKEN) as client:
                yield Served(server, url, http, client)
    finally:
        stop.set()
        await running


class ServerProcess:
    """`repertory serve app:harness` in `folder`. Started again, it takes the same port."""

    def __init__(self, folder, *arguments, target="app:harness", env=None):
        self.folder, self.port, self.url, self.process = Path(folder), 0, None, None
        self._command = [sys.executable, "-m", "repertory.hosts.cli", "serve", target, *arguments]
        self._env = {**os.environ, "PYTHONPATH": PYTHONPATH, "REPERTORY_TOKEN": TOKEN, **(env or {})}

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, *exception):
        await self.kill()

    @property
    def errors(self):
        return (self.folder / "server.log").read_text()

    async def start(self):
        with (self.folder / "server.log").open("ab") as log:
            self.process = await asyncio.create_subprocess_exec(
                *self._command, f"--port={self.port}", cwd=self.folder, env=self._env, stdout=-1, stderr=log
            )
        line = (await self.process.stdout.readline()).decode()
        assert line.startswith("Serving"), self.errors
        self.url = line.split()[-1]
        self.port = httpx.URL(self.url).port

    async def kill(self, number=signal.SIGKILL):
        """Returns its exit code."""
        if self.process.returncode is None:
            self.process.send_signal(number)
        return await self.process.wait()
