"""A real model. Set REPERTORY_LOCAL_MODEL to the address of a llama.cpp server with a small context, without /v1."""

import asyncio
import os
import signal
import sys
from subprocess import PIPE

import pytest

from repertory.actors import Agent, Extension, Harness, tool
from support.fake_models import PROTOCOLS

SERVER = os.environ.get("REPERTORY_LOCAL_MODEL", "").rstrip("/").removesuffix("/v1")
pytestmark = [
    pytest.mark.skipif(not SERVER, reason="REPERTORY_LOCAL_MODEL does not hold the address of a llama.cpp server"),
    pytest.mark.timeout(900),
]
INSTRUCTIONS = "Use the weather tool to answer questions about the weather."

# Prints a line and then stands still at the moment named in its second argument, for the test to kill it there.
TRAVEL_APP = f"""
import asyncio, sys, time
from repertory.actors import Agent, Extension, Harness, Streamed, tool
from repertory.extensions import OpenAIChat

def reached(moment):
    if moment == sys.argv[2]:
        print(moment, flush=True)
        time.sleep(600)

@tool(replay="safe")
async def weather(city: str) -> str:
    '''Current weather in a city.'''
    reached("tool")
    return "17 C, light rain"

async def main():
    harness = Harness(
        sys.argv[1],
        providers={{"local": OpenAIChat(base_url="{SERVER}/v1", api_key="none")}},
        extensions=[Extension("travel", tools=[weather])],
        agent=Agent(model="local/smollm2", instructions={INSTRUCTIONS!r}, max_tokens=60),
    )
    harness.subscribe(lambda event: isinstance(event, Streamed) and event.text and reached("stream"))
    async with harness:
        chat = await harness.conversation("trip-42")
        print((await chat.ask("Rain in Lisbon?", request_id="msg-1")).text)

asyncio.run(main())
"""


@tool(replay="safe")
async def weather(city: str) -> str:
    """Current weather in a city."""
    return "17 C, light rain"


def local(protocol):
    return {
        "local": PROTOCOLS[protocol](SERVER + ("" if protocol == "anthropic" else "/v1"), "none", stall_timeout=900)
    }


async def transcript(chat):
    entries = [entry async for entry in chat.entries() if entry.kind != "system"]
    print(*((entry.kind, entry.error, entry.text[:200]) for entry in entries), sep="\n")
    return [(entry.kind, entry.error) for entry in entries]


async def test_a_tool_round_finishes(protocol):
    agent = Agent(model="local/smollm2", instructions=INSTRUCTIONS, max_tokens=60)
    travel = Extension("travel", tools=[weather])
    async with Harness("memory:", providers=local(protocol), extensions=[travel], agent=agent) as harness:
        chat = await harness.conversation("trip-42")
        answer = await chat.ask("Rain in Lisbon?")
        assert await transcript(chat) == [(kind, None) for kind in ("user", "assistant", "tool_result", "assistant")]
        assert "rain" in answer.text.lower()


async def test_a_real_overflow_leads_to_a_compaction_and_an_answer():
    async with Harness(
        "memory:", providers=local("chat"), agent=Agent(model="local/smollm2", max_tokens=30)
    ) as harness:
        chat = await harness.root()
        # Each digit is a token, so this overflows with few characters, and its summary is quick to read.
        await (await chat.write("My lucky number is " + "31415926" * 550, kind="user")).wait()
        answer = await chat.ask("What is the capital of Portugal?")
        expected = [
            ("user", None),
            ("user", None),
            ("assistant", "model_error"),
            ("compaction", None),
            ("assistant", None),
        ]
        assert await transcript(chat) == expected
        assert "Lisbon" in answer.text


async def test_a_run_killed_mid_tool_and_mid_stream_finishes(tmp_path):
    store = tmp_path / "agents.db"
    for moment in ("tool", "stream", "never"):
        app = await asyncio.create_subprocess_exec(sys.executable, "-c", TRAVEL_APP, store, moment, stdout=PIPE)
        line = (await app.stdout.readline()).decode().strip()
        if moment != "never":
            assert line == moment
            app.kill()
        assert await app.wait() == (0 if moment == "never" else -signal.SIGKILL)
    assert "rain" in line.lower()
    async with Harness(store, resume=False) as harness:
        assert await transcript(await harness.conversation("trip-42", create=False)) == [
            ("user", None),
            ("assistant", None),
            ("tool_result", None),
            ("assistant", "aborted"),
            ("assistant", None),
        ]
