"""Stores that earlier code wrote open whole, and their unfinished work finishes."""

import json
import shutil

import pytest

from repertory.actors import Harness, Image, NotFound, RequestConflict, StorageError
from repertory.extensions import Approvals
from repertory.extensions.testing import FakeClock
from repertory.storage import import_store, opened, search_entries, storage_for, verify
from support.agents import transcript
from support.clusters import member
from support.conversations import rows_of
from support.postgres import run_sql
from support.watching import Reports, at_rest

from .app import CALENDAR, DAY, ODD_NAME, PLAN, TAGS, Till, World, open_app, order
from .make import SETS
from .reading import as_far_as, read_everything

pytestmark = pytest.mark.parametrize("kept", SETS, ids=lambda folder: folder.name)

PHOTO = Image(b"\x89PNG\x00\xff")
GOT_IT = ("assistant", "got it")
ENDINGS = {
    "safe tool": [("tool_result", "first counted"), GOT_IT],
    "stream": [("assistant", "Once upon", "aborted"), ("assistant", "Once upon a time.")],
    "backoff": [("assistant", "re: overloaded")],
    "deferred": [("assistant", "job 7")],
    "stalled": [("assistant", "re: refused"), ("user", "behind it"), ("assistant", "re: behind it")],
    "inbox": [
        *(("assistant", "re: hang"), ("user", "a fact"), ("compaction", "the summary")),
        *(("user", "follow-up"), ("user", "steer"), ("assistant", "re: steer")),
    ],
    "queued reset": [("assistant", "re: hang"), ("reset", "anew")],
    "overfull": [("compaction", "the summary"), ("assistant", "re: " + "b" * 20)],
    "unsafe tool": [("tool_result", "packing", "interrupted"), GOT_IT],
    "capped tool": [("tool_result", "", "interrupted"), ("tool_result", "welded"), GOT_IT],
    "no worker": [("tool_result", "rendered"), GOT_IT],
    "sleeping tool": [("tool_result", "Friday"), GOT_IT],
    "refused call": [("tool_result", "", "tool_unavailable"), GOT_IT],
    "handoff": [("tool_result", "packing", "interrupted"), ("reset", "the brief"), ("assistant", "re: the brief")],
    "pending approval": [("approval_decision", "allowed"), ("tool_result", "paid 500"), GOT_IT],
    "edited approval": [("tool_result", "paid 50"), GOT_IT],
    "aborted run": [("tool_result", "", "aborted")],
    "inline subagent": [("tool_result", "re: hang"), GOT_IT],
    "delegation": [("tool_result", "re: hang"), GOT_IT],
    "background subagent": [("user", "re: hang"), ("assistant", "re: hang")],
}
"""The entries that each conversation gains: the kind, a part of the text, and any error. The others gain none."""

TASK_ENDINGS = {
    "sleeping task": ("completed", ["renewal", "early"]),
    "waiting parent": ("completed", ["completed"] * 3),
    "completing": ("completed", "hasty"),
    "abort": ("aborted", None),
    "woken by a signal": ("completed", {"by": "u3"}),
    "woken by its child": ("completed", ["failed"]),
}


@pytest.fixture(params=["sqlite", "jsonl", "postgres", "export"])
async def store(request, kept, tmp_path):
    """The address of a copy."""
    match request.param:
        case "sqlite":
            return shutil.copy(kept / "store.sqlite", tmp_path)
        case "jsonl":
            return f"jsonl:{shutil.copytree(kept / 'jsonl', tmp_path / 'store')}"
        case "postgres":
            return request.getfixturevalue("restored")("postgres.sql")
    async with opened(storage_for(tmp_path / "imported.db")) as target:
        await import_store(kept / "export.jsonl", target)
    return tmp_path / "imported.db"


@pytest.fixture
def restored(kept, postgres_url):
    def restore(name):
        run_sql(postgres_url, (kept / name).read_text())
        return postgres_url

    return restore


@pytest.fixture
def expected(kept):
    return json.loads((kept / "expected.json").read_text())


async def problems_in(store):
    async with opened(storage_for(store)) as storage:
        return await verify(storage)


async def test_all_that_was_stored_is_read_back(store, expected):
    assert await problems_in(store) == []
    contents, world = expected["contents"], World(writing=False)
    async with open_app(store, world, resume=False) as harness:
        found = await read_everything(harness, contents["submissions"], contents["tasks"])
        assert as_far_as(contents, found) == contents

        for field, value in TAGS.items():
            assert [each.name async for each in harness.conversations(metadata={field: value})] == [ODD_NAME]
        for name in ("erased", "deleted source"):
            with pytest.raises(NotFound):
                await harness.conversation(name, create=False)
        chat = await harness.conversation(ODD_NAME)
        assert [each.kind async for each in chat.search("cafe")] == ["audit"]
        assert (await chat.ask(["think", PHOTO], request_id="message/1 é")).text == '"thought"'
        with pytest.raises(RequestConflict):
            await chat.submit("think", request_id="message/1 é")
        assert world.requests == {}


async def test_conversations_go_on_from_their_history(store):
    async with open_app(store, world := World(writing=False), resume=False) as harness:
        chat, compacted = [await harness.conversation(name) for name in (ODD_NAME, "compacted")]
        for each in (chat, compacted):
            await each.ask("again")
        sent = world.requests[chat.id]
        asked, thought, _, calling, result, *_ = sent.messages
        assert (sent.model, sent.system, sent.thinking) == ("org/model", "Be kind.\n\nBe thorough.", "high")
        assert (asked.images, thought.thinking, thought.native) == ((PHOTO,), "Hm.", {"signature": "c2ln"})
        assert (result.text, result.call_id) == ("echoed", calling.calls[0].id)
        summary, *rest = [each.text for each in world.requests[compacted.id].messages]
        assert ("the summary" in summary, rest) == (True, ["re: two", "again"])

        fork = await harness.conversation("fork")
        early = await fork.fork(at=await anext(fork.entries()))
        await early.commit(lambda tx: tx.document(PLAN).steps.append("hike"))
        assert (await early.document(PLAN)).steps == ["pack", "hike"]


async def test_unfinished_work_finishes(store, expected):
    world, clock, reports = World(writing=False), FakeClock(), Reports()
    async with open_app(store, world, clock, resume=False, on_report=reports, retired=["calendar"]) as harness:
        chats = {each.name: await harness.conversation(each.id) async for each in harness.conversations() if each.name}
        before = {name: len(await transcript(chat)) for name, chat in chats.items()}
        tops = {name: await harness.task((await harness.inspect(chats[name]))[0].task.id) for name in TASK_ENDINGS}
        assert await tops["sleeping task"].signal("snooze", "twice", request_id="signal-1") == "duplicate"
        await chats["stray"].abort(wait=False)
        harness.resume()

        (held,) = await Approvals.pending(harness)
        await Approvals.allow(harness, held)
        for name, value in (("go", None), ("reply", "Friday"), ("closed", None), ("packed", None)):
            for sleeper in [each async for each in harness.sleeping(name)]:
                await harness.signal(sleeper, name, value)
        await chats["stalled"].retry()
        clock.advance(31 * DAY)
        await at_rest(harness)

        for name, chat in chats.items():
            gained, wanted = (await transcript(chat))[before[name] :], ENDINGS.get(name, [])
            assert [(row[0], *row[2:]) for row in gained] == [(row[0], *row[2:]) for row in wanted], name
            assert all(part[1] in row[1] for row, part in zip(gained, wanted, strict=True)), (name, gained)
        ended = {name: await each.info() for name, each in tops.items()}
        assert {name: (each.outcome, each.result) for name, each in ended.items()} == TASK_ENDINGS
        stray = await anext(harness.conversations(parent=chats["stray"]))
        assert (await transcript(await harness.conversation(stray.id)))[-1] == ("user", "hang")
        for each in expected["contents"]["submissions"]:
            assert (await (await harness.submission(each)).info()).status in ("done", "unanswered")

    assert (world.keys, reports) == (expected["keys"], [])
    assert [each for each in world.effects if "undid" in each] == ["undid slow to undo", "undid top"]
    others = sorted(each for each in world.effects if "undid" not in each)
    assert others == ["posted to #news: Once upon a time.", "rendered", "welded"]
    assert await problems_in(store) == []


async def test_actors_workflows_and_schedules_go_on(store, expected):
    if "orders" not in [each["info"]["name"] for each in expected["contents"]["conversations"]]:
        pytest.skip("This release had none.")
    world, clock = World(writing=False), FakeClock()
    async with open_app(store, world, clock) as harness:
        harness.install(CALENDAR)
        till, orders = harness.actor(Till, "front ü"), await harness.conversation("orders")
        await till.ask(Till.add, 1, request_id="sale-1")
        await harness.resend(await anext(harness.dead_letters()))
        for name in ("closed", "packed"):
            await harness.signal(await anext(harness.sleeping(name)), name, name)
        by_hand = await harness.schedule("quarterly").ring(request_id="by hand")
        clock.advance(91 * DAY)
        await harness.run_until_idle()
        assert await till.state() == [1, 2, -1, 3]
        ended = [await (await orders.start(order, item, key=item)).wait() for item in ("lamp", "vase")]
        assert [each.result for each in ended] == ["packed", "vase"]
        assert (await harness.schedule("quarterly").info()).round_id > by_hand.id
    assert [each for each in world.effects if each.startswith(("reserved", "stamped"))] == ["stamped"]


async def test_supervisors_go_on(store, expected):
    if "supervised" not in [each["info"]["name"] for each in expected["contents"]["conversations"]]:
        pytest.skip("This release had none.")
    async with open_app(store, World(writing=False), clock := FakeClock()) as harness:
        chat = await harness.conversation("supervised")
        await harness.signal(await anext(harness.sleeping("packed", below=chat)), "packed", "packed")
        clock.advance(2 * DAY)
        ended = await (await chat.start("foreman", key="foreman")).wait()
        assert ended.result == {"jam": "freed", "gang": {"packing": "packed", "subagent": "re: hello"}}


async def test_an_erasure_that_was_cut_off_finishes(store):
    async def traces():
        async with opened(storage_for(store, read_only=True)) as storage:
            return [each.text async for each in search_entries(storage, "forget")], await rows_of(storage)

    assert await problems_in(store) == []
    assert any(b"forget this" in body for body in (await traces())[1].values())
    async with open_app(store, World(writing=False)) as harness:
        await (await harness.conversation()).delete()  # It returns once all deletions are swept.
    found, rows = await traces()
    assert (found, [key for key, body in rows.items() if b"forget this" in body or key == "reclaim"]) == ([], [])


async def test_an_import_that_was_cut_off_is_refused_until_it_is_run_again(kept, tmp_path):
    store = f"jsonl:{shutil.copytree(kept / 'unfinished-import', tmp_path / 'store')}"
    with pytest.raises(StorageError, match="did not finish"):
        await Harness(store).open()
    async with opened(storage_for(store)) as target:
        await import_store(kept / "export.jsonl", target)
    assert await problems_in(store) == []


async def test_messages_between_partitions_arrive(restored, kept):
    if b"repertory.relay".hex() not in (kept / "cluster.sql").read_text():
        pytest.skip("This release had none.")
    async with member(open_app(restored("cluster.sql"), World(writing=False)), partitions=2) as host:
        (closing,) = [node.task for node in await host.client.inspect() if "closed" in node.activity]
        await host.client.signal(closing, "closed")
        for key, state in (("south", [0]), ("north", [5])):
            async with host.client.actor(Till, key).watch() as frames:
                assert await anext(each.view async for each in frames if each.view) == state


async def test_a_cluster_finishes_the_work_of_each_partition(restored):
    async with member(open_app(restored("cluster.sql"), World(writing=False)), partitions=2) as host:
        for number in range(4):
            chat = await host.client.conversation(f"chat {number}", create=False)
            (call,) = (await chat.view())["tools"]
            await host.client.signal(call["id"], "reply", "Friday")
            await chat.ask("call question", request_id="1")
            assert (await transcript(chat))[2:] == [("tool_result", "Friday"), GOT_IT]
