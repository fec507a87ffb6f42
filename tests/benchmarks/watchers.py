"""Many watchers on one streaming conversation, one of them stalled: commit-to-client latency and the server's memory.

    python tests/benchmarks/watchers.py [--watchers 500] [--seconds 30]

The server is `repertory serve` on SQLite, in a process of its own. All watchers are loopback sockets of this one.
Latency runs from the publication of a stored commit to the arrival of its frame.
"""

import argparse
import asyncio
import re
import socket
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from repertory.actors import Agent, Harness, Streamed
from repertory.extensions import Scripted
from repertory.hosts.client import Client
from support.servers import TOKEN, ServerProcess, http_client

MARK = re.compile(rb'"#(\d+) ')
PROCESS_SAMPLE = re.compile(r"^process_(resident_memory_bytes|cpu_seconds_total) (\S+)", re.MULTILINE)


async def reply(request):
    """About 50 tokens a second, for as many seconds as the message says."""
    for number in range(int(request.messages[-1].text) * 50):
        yield f"#{number} "
        await asyncio.sleep(0.02)


def note_commit(event):
    if isinstance(event, Streamed) and event.text:
        with open("commits", "a") as log:
            print(event.text.split()[0][1:], time.monotonic(), file=log)


harness = Harness("agents.db", providers={"test": Scripted(reply)}, agent=Agent(model="test/model"))
harness.subscribe(note_commit)

REQUEST = (
    f"GET /v1/conversations/root/watch?window=1 HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}\r\n\r\n"
)


class Watcher(asyncio.Protocol):
    """Notes when each piece arrives, and does no more, so that the readers' own work stays out of the figures."""

    def __init__(self):
        self.attached, self.arrivals = asyncio.Event(), []

    def connection_made(self, transport):
        transport.write(REQUEST.encode())

    def data_received(self, data):
        self.arrivals.append((time.monotonic(), data))
        if b"event: view" in data:
            self.attached.set()


async def usage(http):
    found = dict(PROCESS_SAMPLE.findall((await http.get("/metrics")).text))
    return float(found["resident_memory_bytes"]) / 2**20, float(found["cpu_seconds_total"])


async def measure(folder, count, seconds):
    loop = asyncio.get_running_loop()
    async with (
        ServerProcess(folder, f"--max-watchers={count}", target=f"{__file__}:harness") as server,
        Client(server.url, token=TOKEN) as client,
        http_client(server.url) as http,
    ):
        chat = await client.root()
        stalled = socket.create_connection(("127.0.0.1", server.port))
        stalled.sendall(REQUEST.encode())
        stalled.recv(1)
        for text in [*["x" * 500_000] * 20, "ready"]:  # Fills every buffer on the way to the stalled watcher.
            await chat.write(text)
        before, _ = await usage(http)
        connections = [await loop.create_connection(Watcher, "127.0.0.1", server.port) for _ in range(count - 1)]
        await asyncio.gather(*(watcher.attached.wait() for _, watcher in connections))
        samples = [await usage(http)]
        asking, began = asyncio.create_task(chat.ask(str(seconds))), time.monotonic()
        while not (await asyncio.wait([asking], timeout=seconds / 6))[0]:
            samples.append(await usage(http))
        elapsed, (_, cpu) = time.monotonic() - began, await usage(http)
        await asyncio.sleep(1)
        late = await asyncio.to_thread(catch_up, stalled)
        for transport, _ in connections:
            transport.close()

    commits = {
        number.encode(): float(at) for number, at in map(str.split, Path(folder, "commits").read_text().splitlines())
    }
    delays = sorted(
        1000 * (at - commits[number])
        for _, watcher in connections
        for at, data in watcher.arrivals
        for frame in data.split(b"event: ")
        if b'"append"' in frame
        for number in MARK.findall(frame)
    )
    print(f"{count} watchers, one stalled; {len(commits)} commits in {elapsed:.0f} s")
    print(f"frames delivered: {len(delays):,} of {len(commits) * (count - 1):,}")
    median, p99 = statistics.median(delays), delays[len(delays) * 99 // 100]
    print(f"latency: median {median:.1f} ms, p99 {p99:.1f} ms, max {delays[-1]:.1f} ms")
    print(f"server memory: {before:.0f} MiB before they attach, then", ", ".join(f"{mib:.0f}" for mib, _ in samples))
    print(f"server CPU: {(cpu - samples[0][1]) / elapsed:.0%} of a core")
    buffered, whole = late.count(b"event: ops"), late.count(b"event: view") - 1
    print(f"the stalled watcher then got {buffered} buffered frames and {whole} whole view")


def catch_up(connection):
    received = bytearray()
    with connection:
        connection.settimeout(30)
        while b'"kind":"assistant"' not in received[-1_000_000:] and (data := connection.recv(1 << 18)):
            received += data
    return received


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--watchers", type=int, default=500)
    parser.add_argument("--seconds", type=int, default=30)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(measure(scratch, options.watchers, options.seconds))
