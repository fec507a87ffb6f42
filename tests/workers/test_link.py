import asyncio
import socket
import subprocess
import sys

import pytest

from support.internals import BadSignature, Kind, Link


class Tapped:
    """The two ends of a link, and the wire between them."""

    async def open(self):
        self.wires, links = [], []
        for _ in range(2):
            near, far = socket.socketpair()
            links.append(Link(*await asyncio.open_unix_connection(sock=near)))
            self.wires.append(far)
        self.host, self.worker = links
        greetings = asyncio.gather(self.host.greet("secret", as_host=True), self.worker.greet("secret", as_host=False))
        await asyncio.sleep(0)
        for source, target in (self.wires, self.wires[::-1]):
            target.send(source.recv(4096))
        await greetings
        return self

    def recorded_call(self):
        self.host.send(Kind.CALL, b"charge")
        return self.wires[0].recv(4096)

    def close(self):
        self.host.abort()
        self.worker.abort()
        for wire in self.wires:
            wire.close()


@pytest.fixture
async def links():
    made = [await Tapped().open() for _ in range(2)]
    yield made
    for each in made:
        each.close()


async def test_a_recorded_call_is_accepted_once_by_the_worker_that_it_was_for(links):
    ours, other = links
    frame = ours.recorded_call()
    for wire in (*ours.wires, ours.wires[1], other.wires[1]):
        wire.send(frame)
    assert await ours.worker.receive() == (Kind.CALL, b"charge")
    for end in (ours.worker, ours.host, other.worker):
        with pytest.raises(BadSignature):
            await end.receive()


async def test_a_changed_frame_is_refused(links):
    for link, change in zip(links, (lambda frame: frame[:-1] + b"x", lambda frame: b"\1" + frame[1:]), strict=True):
        link.wires[1].send(change(link.recorded_call()))
        with pytest.raises(BadSignature):
            await link.worker.receive()


REPLAYS = """
import socket
from datetime import timedelta
from types import SimpleNamespace
from support.internals import thespian_patches

thespian_patches.disable_log_file()
thespian_patches.patch_tcp_base("127.0.0.1", b"key")
from thespian.system.transport import ExternalInterfaceTransportInit, ReceiveEnvelope
from thespian.system.transport.TCPTransport import TCPTransport

settings = ExternalInterfaceTransportInit(), {"Convention Address.IPv4": ("127.0.0.1", 0)}, None, None
worker, host, other = (TCPTransport(*settings) for _ in range(3))

def frame(message, target):
    return worker.serializer(SimpleNamespace(message=message, targetAddr=target.myAddress))

def taken(target, *frames):
    lines = [socket.create_connection(target.myAddress.addressDetails.sockname) for _ in frames]
    for line, data in zip(lines, frames):
        line.sendall(data)
    messages = []
    for line in lines:
        line.setblocking(False)
        while True:
            if isinstance(arrived := target.run(None, timedelta(seconds=0.01)), ReceiveEnvelope):
                messages.append(arrived.message)
                continue
            try:
                line.recv(1)  # It is acknowledged, so it has been read.
                break
            except BlockingIOError:
                pass
    return sorted(messages)

join, late, leave = (frame(each, host) for each in ("join", "late", "leave"))
print(taken(host, join, leave), taken(host, leave, join, late, late), taken(other, leave, frame("own", other)))
"""


def test_a_recorded_frame_of_thespian_is_taken_once_and_only_by_its_target(request):
    """In a process of its own, since the host stays unpatched."""
    program = [sys.executable, "-c", REPLAYS]
    shown = subprocess.run(program, cwd=request.config.rootpath / "tests", capture_output=True, text=True, timeout=60)
    assert shown.stdout == "['join', 'leave'] ['late'] ['own']\n", shown.stderr
