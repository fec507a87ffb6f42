"""Whatever happened to a conversation, every protocol's server accepts it."""

import asyncio
import tempfile
from collections import deque

from hypothesis import given, settings
from hypothesis import strategies as st

from repertory.actors import Agent, CompactionPolicy, Extension, Harness, Image, RetryPolicy, ToolResult, tool
from support.fake_models import PROTOCOLS, FakeModels, Reply, error
from support.fake_models.rules import STALE_THINKING

MODELS = [
    "chat/qwen3",
    "chat/mistral-small",
    "chat/deepseek-chat",
    "chat/gemini-3-pro",
    "responses/gpt-6-sol",
    "responses/grok-4",
    "anthropic/claude-haiku-4-5",
    "anthropic/claude-opus-5-5",
]
PICTURE = Image(b"picture")

texts = st.sampled_from(["Hello", "", " \n", "nul \0 and half \ud83d", "long " * 60])
calls = st.sampled_from(
    [("say", {"text": ""}), ("say", '{"text": "cu'), ("say", "[]"), ("show", {}), ("fail", {}), ("no such!", {})]
)
replies = st.builds(
    Reply,
    text=texts,
    calls=st.lists(calls, min_size=1, max_size=3),
    thinking=st.sampled_from(["", "Hm"]),
    call_id=st.sampled_from([None, "0", ""]),
    truncated=st.booleans(),
) | st.just(error(400, "prompt is too long"))
changes = st.lists(
    st.one_of(
        st.fixed_dictionaries({"model": st.sampled_from(MODELS)}),
        st.fixed_dictionaries({"instructions": st.sampled_from([None, "Be kind.", "Be brief."])}),
        st.fixed_dictionaries({"thinking": st.sampled_from([None, "off", "high"])}),
        st.sampled_from(["compact", "steer", "picture"]),
    ),
    max_size=3,
)
runs = st.fixed_dictionaries(
    {
        "model": st.sampled_from(MODELS),
        "rounds": st.lists(replies, max_size=2),
        "text": texts,
        "stuck_in": st.sampled_from(["tool", "stream", None]),
        "changes": changes,
        "ending": st.sampled_from(["go on", "abort", "crash", "fork"]),
    }
)


class World:
    def __init__(self, server, folder):
        self.server, self.script = server, deque()
        self.stuck, self.released = asyncio.Event(), asyncio.Event()
        server.default = self.reply

        @tool
        async def say(text: str) -> str:
            """Says it back."""
            return text

        @tool
        async def show() -> ToolResult:
            """Shows a picture."""
            return ToolResult("", images=[PICTURE])

        @tool
        async def fail() -> str:
            """Fails."""
            raise RuntimeError

        @tool
        async def hang() -> str:
            """Waits."""
            self.stuck.set()
            await self.released.wait()
            return "At last"

        self.harness = Harness(
            f"{folder}/agents.db",
            providers={protocol: server.provider(protocol, context_window=10**6) for protocol in PROTOCOLS},
            extensions=[Extension("test", tools=[say, show, fail, hang])],
            agent=Agent(model=MODELS[0]),
            retry=RetryPolicy(delay=0),
            compaction=CompactionPolicy(keep_tokens=40),
            close_grace=0,
        )

    def reply(self, request):
        if "tools" not in request.body or not self.script:
            return Reply("Fine", thinking="Hm")
        reply = self.script.popleft()
        if getattr(reply, "stall", False):
            self.stuck.set()
        return reply

    async def run(self, chat, model, rounds, text, stuck_in, changes, ending):
        """Returns the conversation to go on with."""
        last = {
            "tool": Reply(text, [("say", {"text": "Quick"}), ("hang", {}), ("show", {})], thinking="Hm"),
            "stream": Reply("Part", stall=True),
            None: Reply(text, thinking="Hm"),
        }
        self.script = deque([*rounds, last[stuck_in]])
        self.stuck.clear()
        self.released.clear()
        await chat.configure(model=model)
        submission = await chat.submit("Question")
        waits = [asyncio.create_task(each) for each in (submission.wait(), self.stuck.wait())]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for wait in waits:
            wait.cancel()
        self.script.clear()

        for change in changes:
            if change == "compact":
                await (await chat.compact()).wait()
            elif change in ("steer", "picture"):
                await chat.submit("Also" if change == "steer" else [PICTURE], when_busy="steer")
            else:
                await chat.configure(**change)

        original = chat
        if ending == "crash":
            await self.harness.close()
            await self.harness.open()
        elif ending == "fork":
            chat = await chat.fork()
        if ending in ("abort", "fork") or (ending, stuck_in) == ("go on", "stream"):
            await original.abort()
        self.released.set()
        await chat.idle(60)
        return chat


async def live_through(history):
    with tempfile.TemporaryDirectory() as folder:
        async with FakeModels() as server, (world := World(server, folder)).harness as harness:
            chat = await harness.root()
            for run in history:
                chat = await world.run(chat, **run)
            for model in MODELS:
                fork = await chat.fork()
                await fork.configure(model=model)
                assert (await fork.ask("And now?", timeout=60)).text == "Fine"
    # Only the server can tell that thinking is stale, and the request that follows such a refusal is accepted.
    assert set(server.refusals) <= {STALE_THINKING}


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(runs, min_size=1, max_size=4))
def test_every_protocol_accepts_any_history(history):
    asyncio.run(live_through(history))
