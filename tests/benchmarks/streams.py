"""Many conversations at once, each with two slow streams over real HTTP. Prints one JSON line.

    python tests/benchmarks/streams.py [--conversations 1000] [--protocol chat]

Each conversation streams text and a tool call, runs the tool, and streams its answer, into a SQLite store.
The model server runs in another process.
"""

import argparse
import asyncio
import json
import resource
import sys
import tempfile
import time
from pathlib import Path
from subprocess import PIPE

sys.path.insert(0, str(Path(__file__).parents[1]))

from repertory.actors import Agent, Extension, Harness, tool
from support.fake_models import PROTOCOLS, FakeModels, Reply

STREAM_SECONDS = 5
TARGET_SECONDS = 15
RESULT = "17 C, light rain"


@tool(replay="safe")
async def weather(city: str) -> str:
    """Current weather in a city."""
    return RESULT


async def serve(pieces):
    def reply(request):
        calls = [] if RESULT in json.dumps(request.body) else [("weather", {"city": "Lisbon"})]
        return Reply(["word "] * pieces, calls, pace=STREAM_SECONDS / pieces)

    async with FakeModels(default=reply) as server:
        print(server.url, flush=True)
        await asyncio.to_thread(sys.stdin.read)
        print(len(server.requests), flush=True)


async def measure(options):
    command = [sys.executable, __file__, "--serve", "--pieces", str(options.pieces)]
    server = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE)
    url = (await server.stdout.readline()).decode().strip()
    provider = PROTOCOLS[options.protocol](url + ("" if options.protocol == "anthropic" else "/v1"), "none")

    async def converse(harness, number):
        chat = await harness.conversation(f"chat-{number}")
        return (await chat.ask("Rain in Lisbon?")).text

    with tempfile.TemporaryDirectory() as folder:
        async with Harness(
            f"{folder}/agents.db",
            providers={"fake": provider},
            extensions=[Extension("travel", tools=[weather])],
            agent=Agent(model="fake/m"),
        ) as harness:
            began, cpu = time.perf_counter(), time.process_time()
            answers = await asyncio.gather(*(converse(harness, number) for number in range(options.conversations)))
            seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
    server.stdin.close()
    requests = int((await server.communicate())[0])
    return {
        "workload": "streams",
        "protocol": options.protocol,
        "conversations": options.conversations,
        "pieces_per_stream": options.pieces,
        "answered": answers.count("word " * options.pieces),
        "requests": requests,
        "seconds": round(seconds, 2),
        "cpu_seconds": round(cpu, 2),
        "target_seconds": TARGET_SECONDS,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--conversations", type=int, default=1000)
    parser.add_argument("--pieces", type=int, default=25, help="pieces of text in each stream")
    parser.add_argument("--protocol", choices=PROTOCOLS, default="chat")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))
    if options.serve:
        return asyncio.run(serve(options.pieces))
    result = asyncio.run(measure(options))
    print(json.dumps(result))
    if result["answered"] != options.conversations:
        return "Some conversations got a wrong answer."
    return None


if __name__ == "__main__":
    sys.exit(main())
