import asyncio
import inspect
import itertools
import json
import re
import time
from collections import deque
from dataclasses import dataclass, field

from repertory.extensions import Anthropic, OpenAIChat, OpenAIResponses

from . import rules, streams
from .streams import Reply

PROTOCOLS = {"chat": OpenAIChat, "responses": OpenAIResponses, "anthropic": Anthropic}
_PATHS = {"/v1/chat/completions": "chat", "/v1/responses": "responses", "/v1/messages": "anthropic"}


@dataclass
class Raw:
    """A response as given. `chunks` is an iterable, plain or async, of bytes or text; each is one HTTP chunk."""

    chunks: object = ()
    status: int = 200
    headers: dict = field(default_factory=dict)
    cut: bool = False
    """Close the connection without ending the body."""


def error(status, message, headers=None, **fields):
    body = json.dumps({"error": {"message": message, **fields}})
    return Raw([body], status, {"content-type": "application/json", **(headers or {})})


@dataclass
class Received:
    protocol: str | None
    path: str
    headers: dict
    body: dict | None


class FakeModels:
    """Gives `replies` in order, and then `default`. Each is a Reply, a Raw, or a function of the Received request.

    A request that breaks a rule gets a 400, uses up no reply, and is listed in `refusals`.
    """

    def __init__(self, *replies, default=None, ssl=None):
        self._ssl = ssl
        self.replies = deque(replies)
        self.default = default or Reply("ok")
        self.requests = []
        self.refusals = []
        self.connections = 0
        self.drop_reused = False
        """Close a kept-alive connection when its second request arrives."""
        self.jobs = {}
        """Background responses by id. They stay in progress until `jobs_done` is set."""
        self.jobs_done = True
        self._serial = itertools.count(1)
        self._handlers = set()
        self._arrived = asyncio.Event()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=4096, ssl=self._ssl)
        self.url = f"http{'s' if self._ssl else ''}://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for handler in self._handlers:
            handler.cancel()
        await asyncio.gather(*self._handlers)

    def provider(self, protocol, api_key="test-key", **options):
        return PROTOCOLS[protocol](self.url + ("" if protocol == "anthropic" else "/v1"), api_key, **options)

    @property
    def last(self):
        return self.requests[-1].body

    async def received(self, count):
        """Waits until that many requests have come in all."""
        while len(self.requests) < count:
            self._arrived.clear()
            await self._arrived.wait()

    async def _serve(self, reader, writer):
        self._handlers.add(asyncio.current_task())
        self.connections += 1
        try:
            for served in itertools.count():
                start, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
                headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
                content = await reader.readexactly(int(headers.get("content-length", 0)))
                if served and self.drop_reused:
                    return
                path = re.sub(r"^http://[^/]+", "", start.split()[1])  # As a proxy, it is sent whole addresses.
                body = json.loads(content) if content else None
                self.requests.append(Received(_PATHS.get(path.partition("?")[0]), path, headers, body))
                self._arrived.set()
                response = await self._respond(self.requests[-1])
                await _send(response, writer)
                if response.cut:
                    return
        except (asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            pass
        finally:
            self._handlers.discard(asyncio.current_task())
            writer.close()

    async def _respond(self, request):
        if request.protocol is None and request.path.startswith(("/v1beta/models/", "/model/")):  # Gemini, Bedrock.
            return self.replies.popleft() if self.replies else self.default
        if request.protocol is None:
            name, _, action = request.path.removeprefix("/v1/responses/").partition("/")
            if (job := self.jobs.get(name)) is None:
                return error(404, "Not found.")
            if action == "cancel" and request.body is not None and not isinstance(job, Raw):
                if self.jobs_done:
                    return error(400, "Cannot cancel a completed response.")
                job["status"] = "cancelled"
                return _job(job, done=True)
            return job if isinstance(job, Raw) else _job(job, done=self.jobs_done)
        try:
            rules.check(request)
        except rules.Refused as refusal:
            self.refusals.append(str(refusal))
            return error(400, str(refusal), type="invalid_request_error")
        reply = self.replies.popleft() if self.replies else self.default
        if callable(reply):
            reply = reply(request)
        if inspect.isawaitable(reply):
            reply = await reply
        if isinstance(reply, Raw):
            return reply
        serial = next(self._serial)
        if request.body.get("background"):
            job = self.jobs[f"resp_{serial}"] = streams.response_object(reply, request.body, serial)
            return _job(job, done=False)
        return Raw(_paced(getattr(streams, request.protocol)(reply, request.body, serial), reply, request.protocol))


def _job(job, done):
    body = job if done else {**job, "status": "in_progress", "output": [], "usage": None}
    return Raw([json.dumps(body, indent=2)], headers={"content-type": "application/json"})


async def _paced(events, reply, protocol):
    """`events` holds None after each piece of text."""
    due = time.monotonic()
    for event in events:
        if event is not None:
            yield streams.sse(event)
        elif reply.stall:
            while True:
                yield streams.KEEP_ALIVES[protocol]
                await asyncio.sleep(0.01)
        elif reply.pace:
            due += reply.pace
            await asyncio.sleep(due - time.monotonic())


async def _send(response, writer):
    headers = {"content-type": "text/event-stream", "transfer-encoding": "chunked", **response.headers}
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    writer.write(f"HTTP/1.1 {response.status} Status\r\n{head}\r\n".encode())
    if hasattr(response.chunks, "__aiter__"):
        async for chunk in response.chunks:
            writer.write(_framed(chunk))
            await writer.drain()
    else:
        writer.write(b"".join(map(_framed, response.chunks)))
    if not response.cut:
        writer.write(b"0\r\n\r\n")
    await writer.drain()


def _framed(chunk):
    data = chunk.encode() if isinstance(chunk, str) else chunk
    return b"%x\r\n%b\r\n" % (len(data), data) if data else b""
