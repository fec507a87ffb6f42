"""Many changes in one storage transaction, and a store that takes its time over it."""

import asyncio

import pytest

from repertory.actors import Document, Entry, RequestConflict, tool
from repertory.extensions.testing import FaultyStorage
from repertory.storage import SqliteStorage
from support.agents import Gate, make_harness

COUNT = Document("count", int)


def count(tx):
    number = tx.document(COUNT) + 1
    tx.set_document(COUNT, number)
    return tx.append(str(number))


async def turns_of_the_loop():
    """More than any message needs to get through the actors."""
    for _ in range(50):
        await asyncio.sleep(0)


async def test_a_group_is_stored_at_once_and_published_commit_by_commit(storage, harness, chat):
    heard, commits = [], storage.commits
    harness.subscribe(lambda event: isinstance(event, Entry) and heard.append((event, storage.commits)))
    entries = await asyncio.gather(*(chat.commit(count) for _ in range(50)))
    assert [each.text for each in entries] == [str(number) for number in range(1, 51)]
    assert [each.seq - entries[0].seq for each in entries] == list(range(50))
    assert heard == [(each, commits + 1) for each in entries]
    assert storage.commits == commits + 1


async def test_a_failed_change_fails_no_neighbour_and_is_seen_by_none(storage, chat):
    def fails(tx):
        count(tx)
        raise ValueError("mine")

    commits = storage.commits
    first, failed, second = await asyncio.gather(*map(chat.commit, (count, fails, count)), return_exceptions=True)
    assert (first.text, type(failed), second.text) == ("1", ValueError, "2")
    assert storage.commits == commits + 1


async def test_no_reply_or_read_shows_a_group_before_it_is_stored(storage, harness, chat):
    await chat.commit(count)
    heard = []
    harness.subscribe(heard.append)
    calls = [chat.submit(text, request_id="1") for text in ("Hello", "Hello", "Other")]
    calls += [chat.commit(count), chat.commit(lambda tx: tx.document(COUNT))]
    with storage.hold() as reached:
        replies = [asyncio.create_task(each) for each in calls]
        await reached.wait()
        await turns_of_the_loop()
        assert not heard and not any(each.done() for each in replies)
        assert (await chat.document(COUNT), (await chat.info()).run_id) == (1, None)
        assert [each.text async for each in chat.entries()] == ["1"]
    first, duplicate, conflict, _, read = await asyncio.gather(*replies, return_exceptions=True)
    assert (duplicate, type(conflict), read) == (first, RequestConflict, 2)


async def test_a_duplicate_is_not_acknowledged_on_the_strength_of_a_rejected_original(storage, chat):
    storage.fail("reject", times=2)
    sent = (chat.submit("Hello", request_id="1") for _ in range(2))
    original, duplicate = await asyncio.gather(*sent, return_exceptions=True)
    assert isinstance(original, Exception)
    assert (await duplicate.wait()).text == "re: Hello"


async def test_what_arrives_during_a_slow_commit_shares_the_next(storage, chat):
    commits = storage.commits
    with storage.hold() as reached:
        waiting = [asyncio.create_task(chat.commit(count))]
        await reached.wait()
        for _ in range(20):
            waiting.append(asyncio.create_task(chat.commit(count)))
            await turns_of_the_loop()
    await asyncio.gather(*waiting)
    assert storage.commits == commits + 2


async def test_a_subscriber_that_raises_harms_neither_the_commit_nor_other_subscribers(harness, chat):
    heard = []
    harness.subscribe(lambda event: 1 / 0)
    harness.subscribe(heard.append)
    assert await chat.commit(count) in heard


@pytest.mark.parametrize("back_end", ["memory", "sqlite"])
async def test_a_store_that_hangs_stalls_no_timer(tmp_path, back_end):
    running, timed_out = Gate(), asyncio.Event()

    @tool(timeout=0.05)
    async def stall() -> None:
        """Never returns."""
        try:
            await running.wait()
        finally:
            timed_out.set()

    storage = FaultyStorage(SqliteStorage(tmp_path / "store.db") if back_end == "sqlite" else None)
    async with make_harness(storage, tools=[stall]) as harness:
        chat = await harness.root()
        submission = await chat.submit("stall")
        await running.reached.wait()
        with storage.hold() as reached:
            stuck = asyncio.create_task(chat.commit(count))
            await reached.wait()
            await timed_out.wait()
            with pytest.raises(TimeoutError):
                await submission.wait(timeout=0.01)
            assert not stuck.done()
        assert "timed out" in (await submission.wait()).text
