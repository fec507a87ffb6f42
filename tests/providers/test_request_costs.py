"""What a request with a long history costs, counted and not timed."""

import asyncio
import base64
import json
import random
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest

from repertory.actors import Agent, Extension, File, Harness, Image, Message, Provider, Response, Tool, ToolSpec
from repertory.extensions import Scripted
from repertory.extensions.providers import wire
from repertory.storage import MemoryStorage
from support.fake_models import Reply
from support.internals import transcripts

PAGE = "Une ligne déjà lue.\n" * 500


async def read(ctx, arguments):
    return PAGE


TOOLS = [Tool.from_schema(f"read_{n}", "Reads a page. " * 200, {"type": "object"}, read) for n in range(20)]


class CountingStorage(MemoryStorage):
    scanned = 0

    async def scan(self, *args, **options):
        rows = await super().scan(*args, **options)
        self.scanned += sum(len(body) for _, body in rows)
        return rows


@pytest.fixture
def encoded(monkeypatch):
    """The length of each JSON text that a provider writes."""
    lengths = []

    def dumps(*args, **options):
        lengths.append(len(text := json.dumps(*args, **options)))
        return text

    monkeypatch.setattr(wire, "json", SimpleNamespace(dumps=dumps))
    return lengths


def harness_of(provider, model="m", storage="memory:", hooks=None, **options):
    extensions = [Extension("test", tools=TOOLS, **(hooks or {}))]
    agent = Agent(f"p/{model}", instructions="Be brief.")
    return Harness(storage, providers={"p": provider}, extensions=extensions, agent=agent, **options)


@pytest.mark.parametrize(
    ("protocol", "model"),
    [("chat", "m"), ("chat", "anthropic/claude"), ("responses", "gpt-5"), ("anthropic", "claude-opus-5-5")],
)
async def test_only_what_is_new_is_encoded(server, encoded, protocol, model):
    async with harness_of(server.provider(protocol, context_window=10**6), model) as harness:
        chat = await harness.root()
        await chat.write(PAGE, kind="user")
        for _ in range(10):
            server.replies += [Reply(calls=[("read_0", {"page": PAGE})], thinking="Hm."), Reply(PAGE)]
            await chat.ask([PAGE, File(PAGE.encode(), "text/plain"), Image(PAGE.encode())])
        await chat.ask("And now?")
        await chat.ask("And then?")
        encoded.clear()
        await chat.ask("And last?")
    assert int(server.requests[-1].headers["content-length"]) > 700_000
    assert 0 < sum(encoded) < 10_000
    assert server.refusals == []


async def test_a_hook_that_rewrites_old_messages_is_heard_each_time(server, protocol, encoded):
    pictures, words = [], ["first"]
    own, schema = Message("user", "Look.", pictures), {"type": "object", "properties": {}}
    own_tool = ToolSpec("own", "Is made once.", schema)

    async def rewrite(ctx, request):
        first, *rest = request.messages
        tools = [*request.tools[:-1], replace(request.tools[-1], description=words[-1]), own_tool]
        return replace(request, messages=[own, replace(first, text=words[-1]), *rest], tools=tools)

    async with harness_of(server.provider(protocol), hooks={"before_request": rewrite}) as harness:
        chat = await harness.root()
        server.replies.append(Reply(PAGE))
        await chat.ask("A secret.")
        await chat.ask("Go on.")
        words.append("second")
        schema["properties"]["second"] = {"type": "string"}
        pictures.append(Image(b"picture"))
        encoded.clear()
        await chat.ask("Go on.")
    sent = json.dumps(server.last)
    assert (sent.count("second"), "first" in sent, "secret" in sent) == (3, False, False)
    assert base64.b64encode(b"picture").decode() in sent
    assert sum(encoded) < len(PAGE)


@pytest.mark.parametrize("size", [1, 2, 3, 3 * 2**16, 1_000_001])
async def test_a_file_of_any_size_arrives_whole_without_passing_the_json_encoder(server, protocol, encoded, size):
    data = random.Random(size).randbytes(size)
    server.drop_reused = True
    async with Harness("memory:", providers={"p": server.provider(protocol)}, agent=Agent("p/m")) as harness:
        chat = await harness.root()
        await chat.ask("Hello.")
        await chat.ask([Image(data), File(data, "application/pdf")])
    assert json.dumps(server.last).count(f'{base64.b64encode(data).decode()}"') >= 2
    assert sum(encoded) < 3_000


async def test_long_conversations_that_take_turns_are_loaded_once():
    storage, scanned = CountingStorage(), []
    async with harness_of(Scripted(lambda request: "ok"), storage=storage, cache_bytes=2**20) as harness:
        chats = [await harness.conversation() for _ in range(10)]
        for chat in chats:
            await chat.write("word " * 30_000, kind="user")
        for _ in range(3):
            storage.scanned = 0
            for chat in chats:
                await chat.ask("More?")
            scanned.append(storage.scanned)
    assert (scanned[0] > 10**6, scanned[2]) == (True, 0)


async def test_a_long_context_is_let_go_once_it_is_idle(monkeypatch, tmp_path):
    monkeypatch.setattr(transcripts, "_IDLE_SECONDS", 0.01)
    freed = asyncio.Event()

    class Watched(Provider):
        async def generate(self, request, emit):
            weakref.finalize(request.messages[0].form(lambda message: set()), freed.set)
            return Response("ok")

    async with harness_of(Watched(), storage=tmp_path / "agents.db") as harness:
        await (await (await harness.root()).write("word " * 30_000, kind="user")).wait()
    async with harness:
        await (await harness.root()).ask("More?")
        await freed.wait()
