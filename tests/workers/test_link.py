import asyncio
import socket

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
