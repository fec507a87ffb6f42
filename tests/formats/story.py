"""What happened to the kept stores: two lives of the app, each ended by a crash with all kinds of work under way."""

import asyncio
import contextlib
from collections import Counter

from repertory.actors import Agent, Budget, File, HarnessPoisoned, Image, Message, Sleep, task
from repertory.extensions import Approvals
from repertory.extensions.browser import PAGE, Page
from repertory.extensions.testing import FakeClock, FaultyStorage
from repertory.storage import keys
from support.clusters import member
from support.conversations import rows_of

from .app import (
    CALENDAR,
    DAY,
    DRAFT,
    FOREMAN,
    ODD_NAME,
    PLAN,
    SETTINGS,
    TAGS,
    TALLY,
    Till,
    World,
    node,
    open_app,
    order,
    post,
    reminder,
)
from .reading import read_everything

PAUSES = Counter(search=2, hang=6, ship=2, stall=1, weld=1, pay=1, stream=1, review=2, summary=1, undo=1, woken=2)


async def tell(storage):
    """Fills an empty store, and returns what its writer knew of it as it died."""
    storage, world, clock = FaultyStorage(storage), World(writing=True), FakeClock()
    retired = task(lambda ctx: Sleep(signal="never"), name="retired")
    async with open_app(storage, world, clock, more_tasks=[retired]) as harness:
        orphan = await (await harness.conversation("ended tasks")).start(retired)
        await harness.conversation("mailbox")
        await submit(harness, "safe tool", "call search")
        await eventually(lambda: world.paused)
        storage.kill()

    async with open_app(storage, world, clock) as harness:
        await (await harness.task(orphan.id)).abort()
        for chapter in (history, documents, runs, calls, subagents, tasks, workflows, on_call, supervisors):
            clock.advance(1.5)
            await chapter(harness)
        await eventually(lambda: Counter(world.paused) == PAUSES)
        await eventually(lambda: all_progress_is_stored(storage))

        rows = await rows_of(storage)
        ids = {
            kind: [keys.last_part(key) for key in rows if keys.family(key) == kind] for kind in ("submission", "task")
        }
        known = {"contents": await read_everything(harness, ids["submission"], ids["task"]), "keys": world.keys}

        secret = await harness.conversation("erased")
        await secret.ask("forget this")
        storage.fail("ack_lost", when=lambda batch: keys.RECLAIM in batch)
        with contextlib.suppress(HarnessPoisoned):
            await secret.delete(erase=True)
    return known


async def on_call(harness):
    chat = await harness.conversation("retried", agent=Agent(budget=Budget(turns=1)), metadata={"quiet": True})
    await chat.ask("hello")
    await (await chat.submit("hello again")).wait()
    await harness.runs(conversation=chat).retry(request_id="incident")
    await chat.idle()


async def tell_in_a_cluster(url):
    async with member(open_app(url, World(writing=True)), partitions=2) as host:
        for number in range(4):
            chat = await host.client.conversation(f"chat {number}")
            await chat.submit("call question", request_id="1")
            async for frame in chat.watch():
                if any(each["sleep"] for each in frame.view["tools"]):
                    break
        await host.client.actor(Till, "east").delete()
        await host.client.actor(Till, "south").tell(Till.close_other, "north")

        async def is_asked():
            return any("closed" in node.activity for node in await host.client.inspect())

        await eventually(is_asked)
    async with open_app(url, World(writing=True), partition=0) as alone:  # What it sends stays in its outbox.
        await alone.actor(Till, "north").tell(Till.add, 5, request_id="far")


async def eventually(condition):
    async with asyncio.timeout(60):
        while not (await found if asyncio.iscoroutine(found := condition()) else found):
            await asyncio.sleep(0.01)


async def all_progress_is_stored(storage):
    """One piece each from the stream, the search and the two shipments."""
    return sum(keys.family(key) == "piece" for key in await rows_of(storage)) == 4


async def submit(harness, name, text, **options):
    return await (await harness.conversation(name)).submit(text, **options)


async def history(harness):
    agent = Agent(
        model="big/org/model",
        instructions="Be brief.",
        thinking="high",
        extensions=["shop", "manners"],
        tools=["echo"],
        directory="/srv/app",
        max_turns=9,
        max_tokens=900,
        budget=Budget(tokens=10**6, cost=5.0, turns=99),
        output={"type": "string"},
    )
    chat = await harness.conversation(ODD_NAME, agent=agent, metadata=TAGS)
    await chat.ask(["think", Image(b"\x89PNG\x00\xff")], request_id="message/1 é", metadata={"user": "u1"})
    await chat.configure(output=None, instructions="Be thorough.")
    await chat.ask("call echo")
    await chat.commit(lambda tx: tx.set_document(PAGE, Page([{"description": "cart", "value": "2"}], {"tab": 3})))
    await chat.write("Café \x00 🙂", kind="audit", data={"big": 2**63 - 1, "nested": [{"a": None}, -1.5]})

    chat = await harness.conversation("compacted")
    await chat.ask(["before the reset", File(bytes(range(256)) * 25, "application/pdf", name="q3.pdf")])
    await chat.reset("a fresh start")
    for text in ("one", "two"):
        await chat.ask(text)
    await (await chat.compact("Keep the numbers.")).wait()

    await (await harness.conversation("paused")).ask("browse")

    chat = await harness.conversation("imported")
    await chat.import_messages([Message("user", "earlier"), Message("assistant", "re: earlier")])
    await chat.rewind(await anext(chat.entries(reverse=True)))


async def documents(harness):
    def revise(tx, step):
        plan = tx.document(PLAN)
        plan.title += f"{step} "
        plan.steps.append(step)
        plan.costs = {step: len(step) / 2}
        tx.set_document(TALLY, tx.document(TALLY) + 1)
        tx.document(DRAFT).append(step)
        return tx.append(step)

    await harness.commit(lambda tx: tx.document(SETTINGS).update(theme="dark", limits=[1, 2]))
    chat = await harness.conversation("planner")
    entries = [await chat.commit(lambda tx, step=step: revise(tx, step)) for step in ("pack", "fly", "land", "rest")]
    source = await chat.fork("deleted source", at=entries[1])
    await source.commit(lambda tx: revise(tx, "swim"))
    await source.fork("fork")
    await source.delete()


async def runs(harness):
    await (await submit(harness, "imported", "again")).wait()
    await submit(harness, "stream", "stream", deliver=(post, "#news"))
    await submit(harness, "backoff", "overloaded")
    await submit(harness, "deferred", "defer")
    await (await harness.conversation("stalled")).commit(lambda tx: [tx.submit("refused"), tx.submit("behind it")])

    chat = await harness.conversation("inbox")
    await chat.ask("early")
    await chat.submit("hang")
    await chat.submit("follow-up", request_id="queued")
    await chat.submit("steer", when_busy="steer")
    await chat.write("a fact", kind="user")
    await (await chat.submit("withdrawn")).withdraw()
    await (await chat.compact()).wait()
    await chat.write("a note, which overtakes the queued writes")

    chat = await harness.conversation("queued reset")
    await chat.submit("hang")
    await chat.reset("anew")

    chat = await harness.conversation("overfull", agent=Agent(model="small/any", extensions=["memory"]))
    await chat.ask("a" * 220)
    await chat.submit("b" * 140)


async def calls(harness):
    await submit(harness, "unsafe tool", "call ship", metadata={"user": "u2"})
    await submit(harness, "capped tool", "call weld weld")
    await submit(harness, "no worker", "call render")
    await submit(harness, "sleeping tool", "call question")
    await submit(harness, "refused call", "call unknown")
    await submit(harness, "handoff", "call hand_over ship")
    await submit(harness, "pending approval", "call pay")
    await submit(harness, "edited approval", "call pay")
    await eventually(lambda: Approvals.pending(harness, "edited approval"))
    (held,) = await Approvals.pending(harness, "edited approval")
    await Approvals.allow(harness, held, arguments={"euros": 50}, by="finance")
    await submit(harness, "aborted run", "call stall")
    await eventually(lambda: "stall" in harness.deps.paused)
    await (await harness.conversation("aborted run")).abort(wait=False)


async def subagents(harness):
    await submit(harness, "inline subagent", "call consult")
    await submit(harness, "delegation", "call delegate")
    await (await submit(harness, "background subagent", "call spawn_subagent")).wait()
    chat = await harness.conversation("stray")
    await chat.ask("call hire")
    hired = await harness.conversation((await anext(harness.conversations(parent=chat))).id)
    await hired.ask("hello")
    await hired.submit("hang")


async def tasks(harness):
    async def start(name, *tree):
        return await (await harness.conversation(name)).start(node, list(tree))

    async def leaves_sleep():
        return len([each async for each in harness.sleeping("go")]) == 4

    for name in ("failing", "faulty"):
        await (await start("ended tasks", name)).wait()
    await (await start("ended tasks", "parent", ["failing"], ["sibling"])).wait()
    bulky = await start("ended tasks", "bulky")
    await bulky.signal("go", "A result with a row of its own. " * 300)
    await bulky.wait()

    sleeper = await (await harness.conversation("sleeping task")).start(reminder, "renewal", background=True)
    await sleeper.signal("snooze", "early", request_id="signal-1")
    await start("waiting parent", "parent", ["hasty"], ["left"], ["right"])
    await start("completing", "hasty", ["straggler"])
    doomed = await start("abort", "top", ["slow to undo"])
    await eventually(leaves_sleep)
    await doomed.abort()
    await (await start("woken by a signal", "woken")).signal("go", {"by": "u3"})
    await start("woken by its child", "woken", ["failing"])


async def workflows(harness):
    async def are_parked():
        statuses = [each.task.status for each in await harness.inspect(orders)]
        return statuses == ["sleeping"] * 3 and await anext(harness.sleeping("closed"), None)

    till, orders = harness.actor(Till, "front ü"), await harness.conversation("orders")
    await till.tell(Till.add, -1)
    await till.ask(Till.add, 1, request_id="sale-1")
    await till.tell(Till.close)
    await till.tell(Till.add, 2)
    await till.tell(Till.add, 3, delay=DAY)
    for item in ("lamp", "vase"):
        await orders.start(order, item, key=item)
    harness.install(CALENDAR)
    await eventually(are_parked)
    await (await harness.schedule("quarterly").ring(request_id="by hand")).wait()


async def supervisors(harness):
    async def have_settled():
        found = {each.task.kind: each.task for each in await harness.inspect(chat)}
        if found.keys() != {"foreman", "gang", "packing"} or any(each.status != "sleeping" for each in found.values()):
            return False
        answered = [each async for each in harness.conversations(parent=chat)]
        return answered and "until" in found["foreman"].sleep and len(found["gang"].sleep["awaits"]) == 1

    chat = await harness.conversation("supervised")
    await chat.start(FOREMAN, key="foreman", background=True)
    await eventually(have_settled)
