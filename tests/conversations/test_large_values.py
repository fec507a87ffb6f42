"""Nothing large is stored twice, or read or written for the sake of something small."""

import base64
import random
from contextlib import aclosing

import pytest

from repertory.actors import Document, File, Image, NotFound, Sleep, ToolContext, Wait, task, tool
from repertory.storage import MemoryStorage, import_store, opened, verify
from repertory.storage.lines import row_line, seal
from repertory.storage.records import encode
from repertory.storage.values import pack, unpack
from support.agents import Gate, calls_named_tools, make_harness
from support.conversations import Model, deletable_rows, rows_of
from support.watching import Reports, at_rest, in_status

SIZE = 30_000
SCAN = File(random.Random(1).randbytes(SIZE), "application/pdf", name="scan.pdf")
SHOT = Image(random.Random(2).randbytes(SIZE))


class Metered(MemoryStorage):
    read = written = 0

    async def get(self, keys):
        bodies = await super().get(keys)
        self.read += sum(len(body or b"") for body in bodies)
        return bodies

    async def scan(self, *arguments, **options):
        rows = await super().scan(*arguments, **options)
        self.read += sum(len(body) for _, body in rows)
        return rows

    async def commit(self, batch):
        self.written += sum(len(body or b"") for body in batch.values())
        await super().commit(batch)


def shot(number):
    return Image(random.Random(number).randbytes(SIZE))


def attached(request):
    return [each for message in request.messages for each in (*message.images, *message.files)]


async def copies(store, attachment):
    """How often a sound store has these bytes."""
    assert await verify(store) == []
    return sum(body.count(base64.b64encode(attachment.data)) for body in (await rows_of(store)).values())


@tool
def look():
    """Takes a screenshot."""
    return SHOT


@tool
async def peek(ctx: ToolContext):
    """Looks, and shows nothing."""
    return f"same: {(await ctx.call('look')).images == (SHOT,)}"


async def test_a_file_is_stored_once_and_goes_with_the_last_entry_or_fork_that_holds_it():
    async with (model := Model()).harness(store := Metered()) as harness:
        first, second = await harness.conversation(), await harness.conversation()
        await first.ask([SCAN, SCAN])
        fork = await first.fork()
        await first.ask([SHOT, SCAN])
        await second.ask(SCAN)
        assert (await copies(store, SCAN), await copies(store, SHOT)) == (1, 1)
        assert store.written < 3 * SIZE

        await first.delete()
        assert (await copies(store, SCAN), await copies(store, SHOT)) == (1, 0)
        await second.delete()
        await fork.ask("again")
        assert attached(model.requests[-1]) == [SCAN, SCAN]
        await fork.delete()
        assert list(await deletable_rows(store)) == ["clock"]


async def test_a_queued_input_holds_its_files_until_it_is_placed_withdrawn_or_deleted():
    gate = Gate()

    async def reply(request):
        await gate.wait()
        return "seen"

    async with (model := Model(reply)).harness(store := Metered()) as harness:
        chat, doomed = await harness.conversation(), await harness.conversation()
        for each in (chat, doomed):
            await each.submit("wait")
        kept, withdrawn = await chat.submit(SCAN, request_id="1"), await chat.submit([SCAN, SHOT])
        await doomed.submit(shot(3))
        assert await chat.submit(SCAN, request_id="1") == kept
        assert await withdrawn.withdraw()
        await doomed.delete()
        assert [await copies(store, each) for each in (SCAN, SHOT, shot(3))] == [1, 0, 0]
        gate.open()
        await kept.wait()
        assert (attached(model.requests[-1]), await copies(store, SCAN)) == ([SCAN], 1)


@pytest.mark.parametrize("pruned", [True, False])
async def test_the_result_of_a_nested_call_holds_its_images_until_its_task_goes(pruned):
    async with Model().harness(store := Metered(), tools=[look, peek]) as harness:
        chat = await harness.root()
        assert (await chat.ask("peek")).text == "got: same: True"
        assert await copies(store, SHOT) == 1
        await (harness.prune(tasks=0) if pruned else chat.delete())
        assert await copies(store, SHOT) == 0


async def test_erasing_leaves_no_trace_of_a_file(tmp_path):
    async with Model().harness(tmp_path / "a.db") as harness:
        await (chat := await harness.root()).ask(SCAN)
        await chat.delete(erase=True)
        stored = b"".join(each.read_bytes() for each in tmp_path.iterdir())
    content = base64.b64encode(SCAN.data)
    assert not any(content[start : start + 40] in stored for start in range(0, SIZE, 500))


async def test_attachments_are_given_only_for_entries_of_the_transcript():
    async with Model().harness(tools=[look]) as harness:
        chat, other = await harness.conversation(), await harness.conversation()
        await chat.ask([SCAN, "look", Image(b"tiny")])
        await chat.write("mine", data={"images": 5})
        fork = await chat.fork()
        entries = [each async for each in fork.entries()]
        assert [await fork.attachments(each) for each in entries] == [[Image(b"tiny"), SCAN], [], [SHOT], [], []]
        assert entries[0].data["files"][0].items() >= {"name": "scan.pdf", "size": SIZE}.items()
        assert [each.images for each in await fork.messages() if each.role == "tool"] == [(SHOT,)]
        with pytest.raises(NotFound):
            await other.attachments(entries[0])


@pytest.mark.parametrize("count", [3, 30])
async def test_each_image_is_loaded_once_and_only_to_be_sent(count):
    harness = (model := Model()).harness(store := Metered())
    async with harness:
        chat = await harness.root()
        for number in range(count):
            await chat.ask(["screen", shot(number)])
        assert attached(model.requests[-1]) == list(map(shot, range(count)))
        assert store.read < 1.5 * count * SIZE
        await chat.reset("Anew.")
    async with harness:
        chat, store.read = await harness.root(), 0
        assert len([each async for each in chat.entries()]) == len((await chat.view(window=99))["entries"])
        assert len([each async for each in chat.search("screen")]) == 2 * count
        await chat.ask("hello")
        assert store.read < 1500 * count + 2000


@pytest.mark.parametrize("count", [20, 200])
@pytest.mark.parametrize("forked", [False, True])
async def test_the_end_of_a_transcript_is_read_without_the_rest(count, forked):
    harness = (model := Model()).harness(store := Metered())
    async with harness:
        chat = await harness.root()
        for _ in range(count):
            await chat.write("x" * 10_000, kind="user")
        await chat.reset("Anew.")
        name = (await chat.fork() if forked else chat).id
    async with harness:
        chat, store.read = await harness.conversation(name), 0
        async with aclosing(chat.entries(reverse=True)) as entries:
            assert (await anext(entries)).kind == "reset"
        await chat.ask("hello")
        assert model.saw() == ["Anew.", "hello"]
        assert store.read < (40_000 if forked else 2000)  # A fork finds the reset in a page of four.


async def test_a_damaged_file_costs_only_itself():
    reports = Reports()
    harness = (model := Model()).harness(store := Metered(), on_report=reports)
    async with harness:
        await (await harness.root()).ask(["Read this.", SCAN])
        [blob] = [key for key in await rows_of(store) if key.startswith("blob/")]
        await store.commit({blob: None})
    async with harness:
        await (chat := await harness.root()).ask(SHOT)
        assert (attached(model.requests[-1]), "damaged" in model.saw()[0]) == ([SHOT], True)
        assert [each.kind for each in reports] == ["damaged"]
        assert {blob in each.message for each in await verify(store)} == {True}
        await chat.delete()
        assert list(await deletable_rows(store)) == ["clock"]


async def test_verify_finds_a_wrong_count_of_holders():
    async with Model().harness(store := Metered()) as harness:
        await (await harness.root()).ask(SCAN)
        await store.commit({key: pack(2) for key in await rows_of(store) if key.startswith("holders/")})
        assert [each.message for each in await verify(store)] == ["It counts 2 holders, and the store has 1."]


@task
async def measure(ctx, item: str):
    return len(item)


@task
async def batch(ctx, items: list[str]):
    if ctx.wake:
        return [len(items), len(ctx.state)]
    return Wait([await ctx.start(measure, item) for item in items], state=items[::-1])


@pytest.mark.parametrize("count", [20, 200])
async def test_a_parents_input_and_state_are_neither_rewritten_nor_reread_for_each_child(count):
    items = [f"{number:500}" for number in range(count)]
    async with make_harness(store := Metered(), tasks=[measure, batch], cache_bytes=500_000) as harness:
        chat = await harness.root()
        assert (await (await chat.start(batch, items)).wait()).result == [count, count]
        assert (store.written < 3500 * count, store.read < 1000 * count) == (True, True)
        assert await verify(store) == []
        await chat.delete()
        assert list(await deletable_rows(store)) == ["clock"]


@task
async def hoard(ctx, given: str):
    """Keeps what the signal "keep" brings, until that is "done"."""
    if ctx.wake and ctx.wake.value == "done":
        return given + ctx.state
    return Sleep(signal="keep", state=ctx.wake.value if ctx.wake else "")


async def test_large_fields_come_back_after_a_restart_and_leave_no_rows_behind():
    harness, large = make_harness(store := Metered(), tasks=[hoard]), "x" * SIZE
    async with harness:
        started = await (await harness.root()).start(hoard, large)
        await in_status(harness, started, "sleeping")
    for state, fields in ((large.upper(), ["input", "state"]), ("small", ["input"])):
        async with harness:
            await harness.signal(started, "keep", state)
            await in_status(harness, await harness.task(started.id), "sleeping")
        async with harness:
            info = await (await harness.task(started.id)).info()
            assert (info.input, info.state, await verify(store)) == (large, state, [])
            assert [key.split("/")[2] for key in await rows_of(store) if key.startswith("field/")] == fields
    async with harness:
        await harness.signal(started, "keep", "done")
        await at_rest(harness)
    async with harness:
        assert (await (await harness.task(started.id)).wait()).result == large + "small"
        await harness.prune(tasks=0)
        assert not any(key.startswith("field/") for key in await rows_of(store))


async def test_pruning_keeps_what_a_large_input_names():
    async with make_harness(tasks=[hoard, measure]) as harness:
        chat = await harness.root()
        await (named := await chat.start(measure, "four")).wait()
        await chat.start(hoard, f"{named.id:{SIZE}}")
        await harness.prune(tasks=0)
        assert (await named.info()).result == 4


@pytest.mark.parametrize("edits", [5, 50])
async def test_a_document_larger_than_the_cache_is_loaded_once_and_pushes_out_nothing(edits):
    log = Document("log", dict[str, str])
    harness = make_harness(store := Metered(), cache_bytes=3 * SIZE)

    def append(tx):
        tx.document(log)["text"] += "!"

    async with harness:
        await (await harness.root()).commit(lambda tx: tx.set_document(log, {"text": "x" * SIZE}))
    async with harness:
        chat, neighbour, store.read = await harness.root(), await harness.conversation(), 0
        for _ in range(edits):
            await chat.commit(append)
            await neighbour.write("hello")
        assert store.read < SIZE + 1000
    async with harness:
        assert await (await harness.root()).document(log) == {"text": "x" * SIZE + "!" * edits}


def as_format_1(rows):
    """Each image is in the rows that hold it."""

    def inline(value):
        if isinstance(value, dict) and "blob" in value:
            return {"media_type": value["media_type"], "data": unpack(rows["blob/" + value["blob"]])["value"]}
        if isinstance(value, dict):
            return {name: inline(each) for name, each in value.items()}
        return list(map(inline, value)) if isinstance(value, list) else value

    newer = ("blob/", "hold", "active/")
    return {key: encode(inline(unpack(body))) for key, body in rows.items() if not key.startswith(newer)}


async def test_the_images_of_format_1_move_to_blobs(tmp_path):
    gate = Gate()

    async def reply(request):
        if request.messages[-1].text == "wait":
            await gate.wait()
        return calls_named_tools(request)

    model = Model(reply)
    async with model.harness(old := Metered(), tools=[look, peek]) as harness:
        chat = await harness.root()
        await chat.ask(["look peek", shot(3)])
        await chat.submit("wait")
        await chat.submit(shot(4), request_id="queued")
        rows = as_format_1(await rows_of(old))
    lines = [seal({"repertory": "export", "format": 1}), *(row_line(*row) for row in rows.items())]
    (tmp_path / "old.jsonl").write_bytes(b"".join([*lines, seal({"rows": len(rows)})]))
    async with opened(Metered()) as store:
        await import_store(tmp_path / "old.jsonl", store)
        assert {key[:5] for key, body in (await rows_of(store)).items() if len(body) > SIZE} == {"blob/"}
        assert [await copies(store, each) for each in (shot(3), SHOT, shot(4))] == [1, 2, 1]
    gate.open()
    async with model.harness(store, tools=[look, peek]) as harness:
        await (chat := await harness.root()).ask(shot(4), request_id="queued")
        assert attached(model.requests[-1]) == [shot(3), SHOT, shot(4)]
        await chat.delete()
        assert list(await deletable_rows(store)) == ["clock"]
