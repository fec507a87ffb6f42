import asyncio
import contextlib
import math
import random
from dataclasses import dataclass, field

import pytest

from repertory.actors import (
    Agent,
    ConversationDeleted,
    Document,
    Extension,
    HarnessClosed,
    HarnessPoisoned,
    NotFound,
    Sleep,
    StorageRejected,
    Task,
    ToolContext,
    Unanswered,
    task,
    tool,
)
from repertory.extensions.testing import crash_everywhere
from repertory.storage import MemoryStorage, StorageCorrupt, storage_for, verify
from support.agents import Gate, transcript
from support.conversations import Model, RecordingStorage, deletable_rows, rows_of


@dataclass
class Notes:
    lines: list[str] = field(default_factory=list)


PAST = Document("past", Notes, fork="as_of")
PRESENT = Document("present", Notes)
SCRATCH = Document("scratch", Notes, scope="task")


@tool(replay="safe")
async def delegate(ctx: ToolContext) -> str:
    await ctx.memo("note", "kept with the call")
    await ctx.commit(lambda tx: tx.document(SCRATCH).lines.append("scratch"), key="scratch")
    await (await ctx.conversation(key="aside", background=True)).ask("aside", request_id="1")
    return (await (await ctx.conversation()).ask("job", request_id="1")).text


async def note(chat, text):
    def change(tx):
        tx.document(PAST).lines.append(text)
        tx.document(PRESENT).lines.append(text)
        return tx.append(text)

    return await chat.commit(change)


async def names(harness, **filters):
    return [each.name async for each in harness.conversations(**filters)]


async def test_deleting_leaves_no_row_of_a_conversation_or_its_subagents():
    store = MemoryStorage()
    async with Model().harness(store, tools=[delegate]) as harness:
        await (await harness.conversation("other", metadata={"tenant": "a"})).ask("delegate")
        before = await deletable_rows(store)
        chat = await harness.conversation("doomed", metadata={"tenant": "a"}, agent=Agent(instructions="Be brief."))
        await chat.ask("delegate", request_id="first")
        await note(chat, "private")
        events = []
        harness.subscribe(events.append)
        await chat.delete()
        after = await deletable_rows(store)
        assert after == before | {"clock": after["clock"]}
        assert [type(each) for each in events] == [ConversationDeleted] * 3
        assert await names(harness, metadata={"tenant": "a"}) == ["other", None, None]


async def test_a_deleted_conversation_frees_its_name_and_its_handles_say_so():
    async with Model().harness() as harness:
        chat = await harness.conversation("trip")
        submission = await chat.submit("one", request_id="1")
        await submission.wait()
        await chat.delete()
        await chat.delete()
        uses = (chat.info(), chat.submit("two"), submission.wait(), chat.fork(), chat.submission("1"), transcript(chat))
        for use in uses:
            with pytest.raises(NotFound, match="deleted"):
                await use
        again = await harness.conversation("trip")
        await again.ask("other content", request_id="1")
        assert await transcript(again) == [("user", "other content"), ("assistant", "re: other content")]


async def test_a_tombstone_keeps_just_what_forks_reach_and_goes_with_the_last():
    store, model = MemoryStorage(), Model()
    async with model.harness(store) as harness:
        chat = await harness.conversation("NAME", metadata={"owner": "TAG"})
        await chat.ask("early")
        first = await note(chat, "first")
        second = await note(chat, "MIDDLE")
        await note(chat, "LATE")
        await chat.commit(lambda tx: tx.set_document(PRESENT, Notes()))
        near = await chat.fork(at=first, metadata={"owner": None})
        far = await chat.fork(at=second, metadata={"owner": None})

        async def left():
            assert await verify(store) == []
            everything = repr(await deletable_rows(store))
            return [word for word in ("NAME", "TAG", "MIDDLE", "LATE") if word in everything]

        await chat.delete()
        assert await left() == ["MIDDLE"]
        assert await far.document(PAST, as_of=first) == Notes(["first"])
        await far.delete()
        assert await left() == []
        twig = await near.fork(at=first)
        await near.delete()
    async with model.harness(store) as harness:
        twig = await harness.conversation(twig.id)
        assert await twig.document(PAST) == Notes(["first"])
        await twig.ask("go on")
        assert model.saw() == ["early", "re: early", "go on"]
        await twig.delete()
        assert list(await deletable_rows(store)) == ["clock"]


@pytest.mark.parametrize("scheme", ["", "jsonl:"])
async def test_erasing_takes_forks_of_forks_and_leaves_no_trace_in_the_files(scheme, tmp_path):
    store = storage_for(f"{scheme}{tmp_path}/store")
    async with Model().harness(store) as harness:
        chat, other = await harness.conversation("doomed"), await harness.conversation("other")
        await other.ask("harmless")
        await chat.ask("my passport is xylophone42")
        between = await chat.fork("between")
        await between.ask("more")
        await (await between.fork("leaf")).ask("still more")
        assert len([each async for each in chat.search("xylophone42")]) == 2
        await between.delete()

        def traces():
            return [each for each in tmp_path.rglob("*") if each.is_file() and each.name[-4:] not in ("lock", "-shm")]

        await chat.delete(erase=True)
        assert await names(harness) == ["other"]
        assert len([each async for each in other.search("harmless")]) == 2
        assert await verify(store) == []
        # Another process reads them, since closing a descriptor here would drop SQLite's locks.
        for word, status in (("xylophone", 1), ("harmless", 0)):
            grep = await asyncio.create_subprocess_exec("grep", "-q", word, *traces())
            assert await grep.wait() == status


async def test_a_deleted_conversation_can_still_be_erased():
    async with Model().harness() as harness:
        chat = await harness.conversation("doomed")
        await chat.ask("hello")
        await chat.fork("fork")
        await chat.delete()
        assert await names(harness) == ["fork"]
        await chat.delete(erase=True)
        assert await names(harness) == []


async def test_all_live_work_is_aborted_first_and_its_handlers_run():
    gate, handled, store = Gate(), [], MemoryStorage()
    reminder = Task("reminder")

    @reminder.phase
    async def sleep(ctx):
        return Sleep(86_400)

    @reminder.on_abort
    async def tidy(ctx):
        handled.append((await ctx.chat.info()).name)

    @tool
    async def stuck(ctx: ToolContext) -> None:
        await (await ctx.conversation(background=True)).start(reminder, background=True)
        await ctx.start(reminder, background=True)
        await gate.wait()

    async with Model().harness(store, tools=[stuck], tasks=[reminder]) as harness:
        chat = await harness.conversation("busy")
        waits = [asyncio.ensure_future((await chat.submit(text)).wait()) for text in ("stuck", "queued")]
        await gate.reached.wait()
        await chat.write("a queued write", kind="user")
        await chat.delete()
        assert [(await each).reason for each in waits] == ["aborted", "aborted"]
        assert sorted(handled, key=str) == [None, "busy"]
        assert list(await deletable_rows(store)) == ["clock"]


async def test_work_that_keeps_coming_back_cannot_stall_a_deletion():
    hydra, store = Task("hydra"), MemoryStorage()

    @hydra.phase
    async def sleep(ctx):
        await ctx.start("not installed")
        return Sleep(signal="never")

    @hydra.on_abort
    async def grow(ctx):
        await ctx.start(hydra, background=True)

    async def pester(chat):
        while True:
            with contextlib.suppress(Unanswered):
                await chat.ask("again")

    async with Model().harness(store, tasks=[hydra]) as harness:
        chat = await harness.conversation()
        await chat.start(hydra, background=True)
        client = asyncio.ensure_future(pester(chat))
        await asyncio.gather(chat.delete(), chat.delete())
        with pytest.raises(NotFound):
            await client
        assert list(await deletable_rows(store)) == ["clock"]


async def test_a_task_elsewhere_that_slept_on_a_submission_learns_of_the_deletion():
    gate, store = Gate(), MemoryStorage()

    @task
    async def follow(ctx, submission: str):
        return Sleep(submission=submission) if ctx.wake is None else ctx.wake.value.reason

    async with Model(lambda request: gate.wait()).harness(store, tasks=[follow]) as harness:
        submission = await (await harness.conversation("doomed")).submit("slow")
        follower = await (await harness.root()).start(follow, submission.id)
        while (await follower.info()).status != "sleeping":
            await asyncio.sleep(0)
    async with Model(lambda request: gate.wait()).harness(store) as harness:
        await (await harness.conversation("doomed")).delete()
        await harness.install(Extension("late", tasks=[follow]))
        assert (await (await harness.task(follower.id)).wait()).result == "deleted"


async def test_a_tool_cannot_delete_its_own_conversation_but_can_its_subagent():
    @tool
    async def tidy(ctx: ToolContext) -> None:
        await (await ctx.conversation()).delete()
        await ctx.chat.delete()

    async with Model().harness(tools=[tidy]) as harness:
        assert "SelfWait" in (await (await harness.root()).ask("tidy")).text
        assert await names(harness) == ["root"]


async def test_a_long_conversation_goes_in_short_commits_and_a_restart_finishes_the_job():
    store = RecordingStorage()
    async with Model().harness(store) as harness:
        chat = await harness.conversation("long")
        submission = await chat.write("first")
        for number in range(450):
            await chat.commit(lambda tx, number=number: tx.set_document(PAST, Notes([str(number)])))
        await chat.commit(lambda tx: [tx.append("line") for _ in range(1000)])
        mark = len(store.batches)
        store.fail("before", skip=1)
        with pytest.raises(HarnessPoisoned):
            await chat.delete()
    async with Model().harness(store, resume=False) as harness:
        assert await names(harness) == []
        with pytest.raises(NotFound):
            await harness.submission(submission.id)
        assert len(await rows_of(store)) > 1450
        await harness.resume()
        while len(await rows_of(store)) > 1:
            assert await verify(store) == []
    assert max(map(len, store.batches[mark:])) <= 201


async def test_a_deletion_that_is_cut_short_is_finished_later(caplog):
    store = RecordingStorage()
    async with Model().harness(store) as harness:
        chats = [await harness.conversation() for _ in range(3)]
        for chat in chats:
            await chat.commit(lambda tx: [tx.append("line") for _ in range(1000)])
        store.fail("reject", times=math.inf, when=lambda batch: any(key.startswith("entry/") for key in batch))
        with pytest.raises(StorageRejected):
            await chats[0].delete()
        store.heal()
        await chats[1].delete()
        assert len(await rows_of(store)) == 1003
        caplog.clear()
        deleted = asyncio.Event()
        harness.subscribe(lambda event: deleted.set())
        deleting = asyncio.ensure_future(chats[2].delete())
        await deleted.wait()
    with pytest.raises(HarnessClosed):
        await deleting
    async with harness:
        await chats[2].delete()
        assert (list(await deletable_rows(store)), caplog.records) == (["clock"], [])


async def test_a_task_does_not_fault_when_the_store_refuses_to_sweep_what_it_deleted():
    @task
    async def tidy(ctx) -> str:
        scratch = await ctx.conversation()
        await scratch.commit(lambda tx: [tx.append("line") for _ in range(1000)])
        store.fail("reject", times=math.inf, when=lambda batch: any(key.startswith("entry/") for key in batch))
        await scratch.delete()
        return "tidy"

    async with Model().harness(store := RecordingStorage(), tasks=[tidy]) as harness:
        assert (await (await (await harness.root()).start(tidy)).wait()).result == "tidy"
        assert await names(harness) == ["root"]
        assert len(await rows_of(store)) > 1000


async def test_work_that_waits_for_resume_or_for_a_place_is_deleted_too():
    gate, store = Gate(), RecordingStorage()
    async with Model(lambda request: gate.wait()).harness(store, max_active_runs=1) as harness:
        for name in ("running", "capped", "held"):
            await (await harness.conversation(name)).submit("hello")
        await gate.reached.wait()
        await (await harness.conversation("capped")).delete()
        store.kill()
    async with (model := Model()).harness(store, resume=False) as harness:
        for name in ("running", "held"):
            await (await harness.conversation(name)).delete()
        await harness.resume()
        assert (list(await deletable_rows(store)), model.requests) == (["clock"], [])


@pytest.mark.parametrize("watch", ["watch", "events", "watch_tasks", "watch_document"])
async def test_watchers_learn_of_a_deletion(watch):
    async with Model().harness() as harness:
        await note(chat := await harness.root(), "line")
        frames = aiter(getattr(chat, watch)(*[PAST] * (watch == "watch_document")))
        await anext(frames)
        await chat.delete()
        with pytest.raises(NotFound):
            async for _ in frames:
                pass


async def test_a_damaged_conversation_can_be_deleted():
    store = MemoryStorage()
    async with Model().harness(store, tools=[delegate]) as harness:
        chat = await harness.conversation("damaged")
        for number in range(3):
            await chat.ask("delegate", request_id=str(number))
            await note(chat, "line")
        families = ("entry", "submission", "task", "memo", "revision", "document")
        rows = [key for key in await rows_of(store) if key.startswith(families)]
        await store.commit(dict.fromkeys(rows[::2], b"\xc1"))
    async with Model().harness(store) as harness:
        chat = await harness.conversation("damaged")
        with pytest.raises(StorageCorrupt):
            await transcript(chat)
        await chat.delete()
        assert list(await deletable_rows(store)) == ["clock"]


def test_a_crash_at_any_commit_of_a_deletion_leaves_a_sound_store_and_whole_forks():
    async def scenario(trial):
        model = Model()
        options = {"providers": {"test": model}, "agent": Agent(model="test/model")}

        async def build(harness):
            chat = await harness.conversation("doomed")
            await chat.ask("kept", request_id="1")
            await chat.commit(lambda tx: tx.set_document(PAST, Notes(["early"])))
            await chat.write("mark", request_id="2")
            await chat.fork("fork")
            await chat.commit(lambda tx: tx.set_document(PAST, Notes(["late"])))
            await chat.ask("lost", request_id="3")

        async def delete(harness):
            with contextlib.suppress(NotFound):
                await (await harness.conversation("doomed", create=False)).delete()
            fork = await harness.conversation("fork")
            entries = [each async for each in fork.entries()]
            return [each.text for each in entries], await fork.document(PAST, as_of=entries[-1])

        async def erase(harness):
            await (await harness.conversation("fork")).delete(erase=True)
            return await names(harness)

        await trial.run(build, **options)
        assert await trial.run(delete, **options) == (["kept", "re: kept", "mark"], Notes(["early"]))
        assert await trial.run(erase, **options) == []

    crash_everywhere(scenario)


@pytest.mark.parametrize("seed", range(6))
async def test_whatever_is_forked_and_deleted_the_rest_stays_whole(seed):
    chance, store = random.Random(seed), MemoryStorage()
    async with Model().harness(store, cache_bytes=0) as harness:
        expected = {}
        for step in range(70):
            chat = chance.choice(list(expected)) if expected else await harness.conversation()
            entries, action = expected.setdefault(chat, []), chance.random()
            if action < 0.5 or not entries:
                entries.append(await note(chat, f"note {step}"))
            elif action < 0.8:
                count = chance.randint(1, len(entries))
                expected[await chat.fork(at=entries[count - 1])] = entries[:count]
            else:
                erase = action > 0.96
                await chat.delete(erase=erase)
                del expected[chat]
                for other, shown in list(expected.items()):
                    if erase and any(each.conversation_id == chat.id for each in shown):
                        del expected[other]
                reached = {f"entry/{each.id}" for shown in expected.values() for each in shown}
                assert {key for key in await rows_of(store) if key.startswith("entry/")} == reached
        assert await verify(store) == []
        for chat, entries in expected.items():
            assert [each async for each in chat.entries()] == entries
            for count, entry in enumerate(entries, 1):
                assert (await chat.document(PAST, as_of=entry)).lines == [each.text for each in entries[:count]]
        await asyncio.gather(*(chat.delete() for chat in expected))
        assert list(await deletable_rows(store)) == ["clock"]
