"""What comes of a change, whatever goes wrong with it or with the store."""

import asyncio
from dataclasses import dataclass, field

import pytest

from repertory.actors import (
    DefinitionError,
    Document,
    HarnessPoisoned,
    ReadAfterWrite,
    StorageError,
    StorageRejected,
    tool,
)
from repertory.extensions.testing import FaultyStorage
from support.agents import Gate, make_harness, transcript
from support.internals import Group
from support.internals import ledger_actor as ledger


@dataclass
class Basket:
    items: list[str] = field(default_factory=list)


BASKET = Document("basket", Basket)


def add(item):
    def change(tx):
        tx.document(BASKET).items.append(item)
        return tx.append(item)

    return change


def holding(text):
    return lambda batch: any(text.encode() in (body or b"") for body in batch.values())


async def contents(chat):
    """The basket, which must agree with the entries that were committed with it."""
    items = (await chat.document(BASKET)).items
    assert [each.text async for each in chat.entries() if each.kind == "note"] == items
    return items


@pytest.mark.parametrize("error", [KeyError("mine"), StopIteration(), SystemExit(), asyncio.CancelledError()])
async def test_a_change_that_raises_leaves_no_trace(storage, harness, chat, error):
    def change(tx):
        add("tea")(tx)
        tx.submit("Hello", request_id="1")
        raise error

    heard, commits = [], storage.commits
    harness.subscribe(heard.append)
    with pytest.raises((KeyError, RuntimeError)) as raised:
        await chat.commit(change)
    assert error in (raised.value, raised.value.__cause__)
    assert (await contents(chat), heard, storage.commits) == ([], [], commits)
    assert (await chat.ask("Other", request_id="1")).text == "re: Other"


@pytest.mark.parametrize("table", ["conversation", "entry", "submission", "task"])
async def test_a_table_cannot_be_read_after_a_table_is_written(chat, table):
    submission, task = await chat.write("first", kind="other"), await chat.compact()
    await task.wait()
    ids = {"conversation": chat, "entry": (await submission.wait()).input_id, "submission": submission, "task": task}

    def read(tx):
        return getattr(tx, table)(ids[table])

    with pytest.raises(ReadAfterWrite):
        await chat.commit(lambda tx: (add("tea")(tx), read(tx)))
    await chat.commit(lambda tx: (read(tx), add("milk")(tx)))
    assert await contents(chat) == ["milk"]


async def test_documents_stay_editable_throughout(chat):
    def change(tx):
        tx.document(BASKET).items.append("tea")
        tx.conversation()
        tx.append("tea")
        add("milk")(tx)
        return len(tx.document(BASKET).items)

    assert await chat.commit(change) == 2
    assert await contents(chat) == ["tea", "milk"]


async def test_a_change_that_writes_nothing_makes_no_commit(storage, harness, chat):
    await chat.commit(add("tea"))
    heard, attempts = [], storage.attempts
    harness.subscribe(heard.append)
    assert await chat.commit(lambda tx: tx.conversation().name) == "root"
    await chat.commit(lambda tx: tx.set_document(BASKET, Basket(["tea"])))
    assert (heard, storage.attempts) == ([], attempts)


async def test_a_change_cannot_hold_the_line_across_an_await(chat):
    async def waits(tx):
        add("tea")(tx)

    for change in (waits, lambda tx: (add("milk")(tx), waits(tx))[1]):
        with pytest.raises(DefinitionError, match="plain function"):
            await chat.commit(change)
    kept = await chat.commit(lambda tx: tx)
    with pytest.raises(DefinitionError, match="transaction is over"):
        kept.append("late")
    assert await contents(chat) == []


async def test_committed_values_cannot_be_changed_behind_the_ledgers_back(chat):
    data, basket = {"sizes": [1]}, Basket(["tea"])
    entry = await chat.commit(lambda tx: (tx.set_document(BASKET, basket), tx.append("tea", data=data))[1])
    data["sizes"].append(2)
    basket.items.append("given")
    (await chat.document(BASKET)).items.append("read")
    with pytest.raises(TypeError):
        entry.data["sizes"].append(3)
    assert (await chat.commit(lambda tx: tx.entry(entry.id))).data == {"sizes": [1]}
    assert await contents(chat) == ["tea"]


async def test_a_rejection_fails_only_the_rejected_change_of_a_group(storage, harness, chat):
    heard = []
    harness.subscribe(lambda event: heard.append(getattr(event, "text", None)))
    storage.fail("reject", times=2, when=holding("poison"))
    commits = (chat.commit(add(each)) for each in ("tea", "poison", "milk"))
    tea, poison, milk = await asyncio.gather(*commits, return_exceptions=True)
    assert isinstance(poison, StorageRejected)
    assert milk.seq == tea.seq + 1
    assert await contents(chat) == list(filter(None, heard)) == ["tea", "milk"]
    assert (await chat.ask("Still there?")).text == "re: Still there?"


async def test_a_rejected_kernel_commit_keeps_its_outcome_and_is_tried_again(storage):
    calls = []

    @tool
    async def charge() -> str:
        """Charges."""
        calls.append(asyncio.get_running_loop().time())
        return "receipt"

    storage.fail("reject", times=3, when=holding("receipt"))
    async with make_harness(storage, tools=[charge]) as harness:
        assert (await (await harness.root()).ask("charge")).text == "got: receipt"
    assert (len(calls), storage.attempts - storage.commits) == (1, 3)
    assert asyncio.get_running_loop().time() - calls[0] >= sum(ledger.RETRY_DELAYS[:3])


async def test_a_kernel_commit_that_is_always_rejected_poisons(monkeypatch, storage, harness, chat):
    monkeypatch.setattr(ledger, "RETRY_DELAYS", (0, 0, 0))
    storage.fail("reject", times=100, when=holding("re: Hello"))
    with pytest.raises(HarnessPoisoned, match="StorageRejected"):
        await chat.ask("Hello", request_id="1")
    assert storage.attempts - storage.commits == 4
    storage.heal()
    await harness.open()
    assert (await chat.ask("Hello", request_id="1")).text == "re: Hello"


@pytest.mark.parametrize(("fault", "kept"), [("before", []), ("ack_lost", ["tea"])])
async def test_an_uncertain_write_fails_every_call_and_waiter_until_a_reopen(storage, fault, kept):
    model, reports, heard = Gate(), [], []

    async def reply(request):
        await model.wait()
        return "Answer."

    async with make_harness(storage, reply, on_report=reports.append) as harness:
        chat = await harness.root()
        submission = await chat.submit("Hello")
        waiters = [asyncio.create_task(each) for each in (submission.wait(), chat.idle(), harness.wait_closed())]
        await model.reached.wait()
        unsubscribe = harness.subscribe(heard.append)
        storage.fail(fault)
        with storage.hold() as reached:
            waiters.append(asyncio.create_task(chat.commit(add("tea"))))
            await reached.wait()
            waiters.append(asyncio.create_task(chat.commit(add("behind it"))))
            await asyncio.sleep(0)
        errors = await asyncio.gather(*waiters, return_exceptions=True)
        later = (chat.submit("More"), chat.info(), harness.conversation("new"), harness.inspect(), submission.info())
        errors += await asyncio.gather(*later, return_exceptions=True)
        assert {(type(each), type(each.__cause__)) for each in errors} == {(HarnessPoisoned, StorageError)}
        assert (heard, [each.kind for each in reports]) == ([], ["poisoned"])
        unsubscribe()
        model.open()
        await harness.open()
        assert (await submission.wait()).text == "Answer."
        assert await contents(chat) == kept


async def test_the_ledger_writes_nothing_more_after_an_uncertain_write():
    class FailsOnce(FaultyStorage):
        failing = False

        async def commit(self, batch):
            if self.failing:
                self.failing = False
                raise OSError("The disk did not answer.")
            await super().commit(batch)

    storage = FailsOnce()
    async with make_harness(storage) as harness:
        chat = await harness.root()
        storage.failing, commits = True, storage.commits
        outcomes = await asyncio.gather(*(chat.commit(add("tea")) for _ in range(1000)), return_exceptions=True)
    assert {type(each) for each in outcomes} == {HarnessPoisoned}
    assert storage.commits == commits


async def test_a_failed_adoption_poisons_and_the_commit_is_there_after_a_reopen(monkeypatch, harness, chat):
    with monkeypatch.context() as patch:
        patch.setattr(Group, "adopt", lambda *arguments: 1 / 0)
        with pytest.raises(HarnessPoisoned, match="ZeroDivisionError"):
            await chat.commit(add("tea"))
    await harness.open()
    assert await contents(chat) == ["tea"]


async def test_a_commit_settles_although_its_caller_is_cancelled(storage, chat):
    with storage.hold() as reached:
        storing = asyncio.create_task(chat.commit(add("tea")))
        await reached.wait()
        queued = asyncio.create_task(chat.submit("Hello", request_id="1"))
        await asyncio.sleep(0)
        storing.cancel()
        queued.cancel()
    await chat.commit(lambda tx: None)
    await (await chat.submission("1")).wait()
    assert storing.cancelled() and queued.cancelled()
    assert await transcript(chat) == [("note", "tea"), ("user", "Hello"), ("assistant", "re: Hello")]


async def test_a_change_that_misses_the_cache_runs_again_and_counts_once(storage):
    runs = []

    def change(tx):
        runs.append(len(runs))
        try:
            return add("milk")(tx)
        except Exception:
            return None

    async with make_harness(storage) as harness:
        await (await harness.root()).commit(add("tea"))
    async with make_harness(storage) as harness:
        chat = await harness.root()
        await chat.commit(change)
        assert len(runs) > 1
        assert await contents(chat) == ["tea", "milk"]
