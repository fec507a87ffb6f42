"""What a request with a long history and many tools costs, over HTTP on loopback. Prints one JSON line.

    python tests/benchmarks/large_requests.py [--protocol chat] [--conversations 200] [--images 0]

Each conversation has 75 tools and 200 messages of about 100,000 tokens in all, in a SQLite store with default settings.
The model server runs in another process, and all times are this process's CPU time.

    request_ms       One run with a one-piece answer, while the conversations take turns
    cold_request_ms  The same just after a restart, when each history is loaded and encoded
    token_us         Each further piece, while all stream at once at 50 pieces a second
    longest_turn_ms  The event loop's longest turn meanwhile
    growth_mb        The growth of peak memory meanwhile, for each conversation
"""

import argparse
import asyncio
import json
import random
import re
import sys
import tempfile
import time
from pathlib import Path
from subprocess import PIPE

sys.path.insert(0, str(Path(__file__).parents[1]))

from repertory.actors import Agent, Call, Extension, Harness, Image, Tool
from repertory.extensions import Scripted
from support.fake_models import PROTOCOLS, FakeModels, Reply

CHANCE = random.Random(0)
PIECE = " word"


async def serve():
    def reply(request):
        last = (request.body.get("messages") or request.body["input"])[-1]
        pieces = int(re.search(r"Say (\d+) words", json.dumps(last))[1])
        server.requests.clear()
        return Reply([PIECE] * pieces, pace=0.02 * (pieces > 1))

    async with FakeModels(default=reply) as server:
        print(server.url, flush=True)
        await asyncio.to_thread(sys.stdin.read)


def many_tools():
    async def read_report(ctx, arguments):
        return "\n".join(f"Row {row}: a café took {CHANCE.randrange(10**6):06} € on that day." for row in range(160))

    properties = {name: {"type": "string", "description": "Narrows the report down. " * 3} for name in "abcde"}
    schema = {"type": "object", "properties": properties}
    return [Tool.from_schema(f"report_{n}", "Reads one of the reports. " * 12, schema, read_report) for n in range(75)]


def rehearsed(request):
    return "That is all there. " * 30 if request.messages[-1].role == "tool" else Call("report_0", {"a": "May " * 25})


async def long_conversation(harness, images):
    chat = await harness.conversation()
    for turn in range(50):
        pictures = [Image(CHANCE.randbytes(3_000_000))] if turn < images else []
        await chat.ask(["What do the reports say? " * 10, *pictures])
    await chat.configure(model="http/gpt-5")
    return chat


async def say(chat, pieces):
    assert (await chat.ask(f"Say {pieces} words.")).text == PIECE * pieces


def peak_mb():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


async def time_turns(turns):
    while True:
        began = time.thread_time()
        await asyncio.sleep(0.005)
        turns.append(time.thread_time() - began)


async def take_turns(chats):
    began = time.process_time()
    for chat in chats:
        await say(chat, 1)
    return (time.process_time() - began) / len(chats)


async def stream_together(chats, pieces, request):
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    turns, before, began = [], peak_mb(), time.process_time()
    timing = asyncio.create_task(time_turns(turns))
    await asyncio.gather(*(say(chat, pieces) for chat in chats))
    timing.cancel()
    return {
        "token_us": ((time.process_time() - began) / len(chats) - request) / pieces * 1e6,
        "longest_turn_ms": max(turns) * 1e3,
        "growth_mb": (peak_mb() - before) / len(chats),
    }


async def measure(options):
    server = await asyncio.create_subprocess_exec(sys.executable, __file__, "--serve", stdin=PIPE, stdout=PIPE)
    url = (await server.stdout.readline()).decode().strip() + ("" if options.protocol == "anthropic" else "/v1")
    providers = {"http": PROTOCOLS[options.protocol](url, "none", context_window=10**6), "past": Scripted(rehearsed)}
    settings = {"providers": providers, "extensions": [Extension("reports", tools=many_tools())]}
    with tempfile.TemporaryDirectory() as folder:
        harness = Harness(f"{folder}/agents.db", agent=Agent("past/m"), **settings)
        async with harness:
            chats = [await long_conversation(harness, options.images) for _ in range(options.conversations)]
            await take_turns(chats)
        async with harness:
            chats = [await harness.conversation(chat.id, create=False) for chat in chats]
            cold, warm = await take_turns(chats), await take_turns(chats)
            figures = await stream_together(chats, options.pieces, warm)
    server.stdin.close()
    await server.wait()
    figures = {"request_ms": warm * 1e3, "cold_request_ms": cold * 1e3, **figures, "peak_mb": peak_mb()}
    named = {name: getattr(options, name) for name in ("protocol", "conversations", "images")}
    return {"workload": "large_requests", **named} | {name: round(value, 2) for name, value in figures.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--protocol", choices=PROTOCOLS, default="chat")
    parser.add_argument("--conversations", type=int, default=200)
    parser.add_argument("--images", type=int, default=0, help="images of 3 MB in each conversation")
    parser.add_argument("--pieces", type=int, default=250, help="pieces of text in each stream")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        asyncio.run(serve())
    else:
        print(json.dumps(asyncio.run(measure(options))))


if __name__ == "__main__":
    main()
