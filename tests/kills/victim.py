"""Runs 200 conversations in a process that is killed again and again: `victim.py STORE LOG SEED`.

LOG is outside the store. It gets a line for everything that the process does or is told.
"""

import asyncio
import json
import multiprocessing
import os
import random
import signal
import sys
import time

from repertory.actors import Agent, Call, Document, Entry, Extension, Harness, ToolContext, tool
from repertory.extensions import Scripted

CONVERSATIONS = 200
INPUTS = 2
KILLS = 16
TALLY = Document("tally", list[str])


def note(*fact):
    os.write(log, json.dumps(fact).encode() + b"\n")


def pause():
    """Some pauses last until the kill, so that however slow the store, kills find every kind of work stored."""
    return asyncio.sleep(60 if is_doomed() and random.random() < 0.08 else random.uniform(0, 0.03))


@tool
async def charge(ctx: ToolContext, text: str) -> str:
    note("charge", text)
    ctx.print("charging")
    await pause()
    return "charged"


@tool(replay="safe")
async def count(ctx: ToolContext, text: str) -> str:
    note("count", text, ctx.idempotency_key)
    await ctx.commit(lambda tx: tx.document(TALLY).append(text), key="tally")
    await pause()
    return "counted"


@tool(replay="safe")
async def delegate(ctx: ToolContext, text: str) -> str:
    child = await ctx.conversation()
    return (await child.ask(f"below {text}", request_id=ctx.idempotency_key)).text


async def reply(request):
    text = next(each.text for each in reversed(request.messages) if each.role == "user")
    if request.messages[-1].role == "user":
        await pause()
        delegates = text.endswith("0/0") and not text.startswith("below")
        yield [Call(name, {"text": text}) for name in ("charge", "count", "delegate")[: 2 + delegates]]
    else:
        yield "answer to "
        await pause()
        yield text


async def converse(harness, number):
    chat = await harness.conversation(str(number))
    for text in (f"{number}/{index}" for index in range(INPUTS)):
        submission = await chat.submit(text, request_id=text)
        note("acknowledged", text, submission.id)
    answer = await submission.wait()
    note("answered", text, answer.entry_id)


async def serve(store, conversations):
    harness = Harness(
        store,
        providers={"test": Scripted(reply)},
        extensions=[Extension("test", tools=[charge, count, delegate])],
        agent=Agent(model="test/model"),
        restart_limit=KILLS + 1,  # These kills are no task's fault.
        lock_timeout=60,
    )
    harness.subscribe(lambda event: isinstance(event, Entry) and note("shown", event.id, event.text))
    async with harness, asyncio.TaskGroup() as clients:
        # Each life takes new conversations, and a client of any earlier one may not have heard, and sends again.
        for number in conversations:
            clients.create_task(converse(harness, number))
            await asyncio.sleep(0.001)


def main(store, seed):
    chance = random.Random(seed)
    if store.startswith("postgres"):
        import psycopg  # noqa: F401  (once here, rather than in every life)
    for life in range(KILLS + 1):
        newest = min(CONVERSATIONS, (life + 2) * CONVERSATIONS // KILLS)
        numbers = range(newest - 1, max(0, newest - 40) - 1 if life < KILLS else -1, -1)
        size = os.fstat(log).st_size
        process = multiprocessing.get_context("fork").Process(target=live, args=(store, numbers))
        process.name = "doomed" if life < KILLS else "last"
        process.start()
        if life < KILLS:
            # Counting the work done, rather than the time, keeps the kills in mid-turn on a machine of any speed.
            # Every fourth comes while the store is being opened, or soon after.
            work = 0 if life % 4 == 3 else chance.randrange(1000, 12_000)
            deadline = time.monotonic() + 5
            while os.fstat(log).st_size < size + work and time.monotonic() < deadline:
                time.sleep(0.001)
            time.sleep(chance.uniform(0, 0.005 if work else 0.05))
            process.kill()
        process.join()
        if process.exitcode != (-signal.SIGKILL if life < KILLS else 0):
            sys.exit(f"Life {life} ended with the status {process.exitcode}.")
        os.write(log, b"\n")  # A kill can tear a line.


def is_doomed():
    return multiprocessing.current_process().name == "doomed"


def live(store, numbers):
    asyncio.run(serve(store, numbers))
    if is_doomed():
        time.sleep(60)


if __name__ == "__main__":
    log = os.open(sys.argv[2], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    main(sys.argv[1], sys.argv[3])
