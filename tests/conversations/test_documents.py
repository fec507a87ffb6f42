import datetime
import decimal
from dataclasses import dataclass, field

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, SecretStr

from repertory.actors import (
    DefinitionError,
    Document,
    DocumentChanged,
    InvalidInput,
    NotFound,
    NotStorable,
    task,
)
from repertory.storage import MemoryStorage, verify
from support.conversations import Model, RecordingStorage, in_skipped_time, rows_of


@dataclass
class Plan:
    title: str = ""
    steps: list[str] = field(default_factory=list)


PLAN = Document("plan", Plan)


def add(document, step):
    def change(tx):
        tx.document(document).steps.append(step)
        return tx.append(step)

    return change


async def test_each_owner_in_a_scope_has_its_own_value():
    shared, private = Document("plan", Plan, scope="harness"), Document("plan", Plan, scope="task")

    @task
    async def work(ctx, step: str):
        await ctx.commit(lambda tx: [tx.document(each).steps.append(step) for each in (shared, PLAN, private)])

    store = MemoryStorage()
    async with Model().harness(store, tasks=[work]) as harness:
        for name, step in (("a", "1"), ("a", "2"), ("b", "3")):
            last = await (await (await harness.conversation(name)).start(work, step)).wait()
    async with Model().harness(store) as harness:
        assert (await harness.document(shared)).steps == ["1", "2", "3"]
        assert (await (await harness.conversation("a")).document(PLAN)).steps == ["1", "2"]
        assert (await (await harness.task(last.id)).document(private)).steps == ["3"]
        with pytest.raises(InvalidInput, match="belongs to a conversation"):
            await harness.document(PLAN)


async def test_a_value_that_was_read_is_a_private_copy_and_reading_stores_nothing():
    store = RecordingStorage()
    async with Model().harness(store) as harness:
        chat = await harness.root()
        await chat.commit(add(PLAN, "one"))
        mark = store.commits
        (await chat.document(PLAN)).steps.append("outside")
        (await chat.commit(lambda tx: tx.document(PLAN))).steps.append("too late")
        assert (await chat.document(PLAN), store.commits) == (Plan(steps=["one"]), mark)


@pytest.mark.parametrize(("policy", "steps"), [("as_of", ["one"]), ("current", ["one", "two"]), ("initial", [])])
async def test_a_fork_starts_from_the_value_that_its_policy_says(policy, steps):
    document = Document("plan", Plan, fork=policy)
    async with Model().harness() as harness:
        chat = await harness.root()
        first = await chat.commit(add(document, "one"))
        await chat.commit(add(document, "two"))
        fork = await chat.fork(at=first)
        await chat.commit(add(document, "parent's"))
        await fork.commit(add(document, "fork's"))
        assert (await fork.document(document)).steps == [*steps, "fork's"]
        assert (await chat.document(document)).steps == ["one", "two", "parent's"]


async def test_past_values_are_kept_where_asked_for_and_only_within_the_transcript():
    document = Document("kept", Plan, history=True)
    async with Model().harness() as harness:
        chat = await harness.root()
        before = await chat.commit(lambda tx: tx.append("before"))
        entries = [await chat.commit(add(document, str(number))) for number in range(40)]
        assert [len((await chat.document(document, as_of=each)).steps) for each in (before, *entries)] == [*range(41)]
        fork = await chat.fork(at=entries[5])
        assert len((await fork.document(document, as_of=entries[2])).steps) == 3
        with pytest.raises(NotFound):
            await fork.document(document, as_of=entries[6])
        with pytest.raises(InvalidInput, match="history=True"):
            await chat.document(PLAN, as_of=before)


def insert_text(plan):
    plan.title = f"{plan.title[:50_000]}new{plan.title[50_000:]}"


@pytest.mark.parametrize(
    "edit",
    [
        insert_text,
        lambda plan: setattr(plan, "title", plan.title + "more"),
        lambda plan: plan.steps.append("last"),
        lambda plan: plan.steps.insert(2500, "middle"),
        lambda plan: plan.steps.append(plan.steps.pop(0)),
    ],
)
async def test_a_small_edit_to_a_large_document_is_stored_and_published_small(edit):
    store, events = RecordingStorage(), []
    plan = Plan("/a//b/./" * 12_500, [f"step {number}" for number in range(5000)])
    async with Model().harness(store) as harness:
        chat = await harness.root()
        await chat.commit(lambda tx: tx.set_document(PLAN, plan))
        mark = len(store.batches)
        harness.subscribe(events.append)
        await chat.commit(lambda tx: edit(tx.document(PLAN)))
        (changed,) = events
        assert store.bytes_since(mark) < 500
        assert isinstance(changed, DocumentChanged) and len(repr(changed.changes)) < 200
    edit(plan)
    async with Model().harness(store) as harness:
        assert await (await harness.root()).document(PLAN) == plan


async def test_a_document_without_history_does_not_grow_with_its_edits():
    store = MemoryStorage()
    async with Model().harness(store) as harness:
        chat = await harness.root()
        for number in range(200):
            await chat.commit(lambda tx, number=number: tx.set_document(PLAN, Plan(f"title {number}", ["x" * 300])))
        assert len(await rows_of(store)) < 12


LONG_TEXTS = st.lists(st.sampled_from(["a" * 40, "/", "./", "é", "😀"]), max_size=8).map("".join)
VALUES = st.recursive(
    st.sampled_from([None, True, 1, 1.0, 0, ""]) | LONG_TEXTS,
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=10,
)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(VALUES, min_size=2, max_size=6))
def test_any_series_of_values_is_read_back_exactly(values):
    document, store = Document("any", list, history=True), MemoryStorage()
    # The padding makes changes cheaper than whole revisions.
    values = [["padding" * 500, each] for each in values]

    @in_skipped_time
    async def check():
        async with Model().harness(store) as harness:
            chat = await harness.root()
            for value in values:
                await chat.commit(lambda tx, value=value: (tx.set_document(document, value), tx.append()))
        async with Model().harness(store) as harness:
            chat = await harness.root()
            assert repr([await chat.document(document, as_of=each) async for each in chat.entries()]) == repr(values)

    check()


async def test_an_old_value_is_migrated_and_a_newer_one_is_never_overwritten():
    old = Document("plan", dict[str, str], fork="as_of")
    new = Document("plan", Plan, fork="as_of", version=2, migrate=lambda data, version: {"title": data["name"]})
    store = MemoryStorage()
    async with Model().harness(store) as harness:
        chat = await harness.root()
        first = await chat.commit(lambda tx: (tx.set_document(old, {"name": "Trip"}), tx.append())[1])
        with pytest.raises(DefinitionError, match="migrate="):
            await chat.document(Document("plan", Plan, version=2))
        await chat.commit(add(new, "pack"))
        assert await (await chat.fork(at=first)).document(new) == Plan("Trip")
        for use in (chat.document(old), chat.commit(lambda tx: tx.set_document(old, {}))):
            with pytest.raises(DefinitionError, match="newer definition"):
                await use
        assert (await chat.document(new), await verify(store)) == (Plan("Trip", ["pack"]), [])


async def test_a_changed_fork_policy_holds_from_the_next_commit_that_uses_the_document():
    private = Document("plan", Plan, fork="initial")
    async with Model().harness() as harness:
        chat = await harness.root()
        await chat.commit(add(PLAN, "one"))
        await chat.commit(lambda tx: tx.document(private))
        assert await (await chat.fork()).document(private) == Plan()


class Account(BaseModel):
    display_name: str = Field("", serialization_alias="displayName")
    user_id: int = Field(0, alias="userId")
    paid: dict[datetime.date, decimal.Decimal] = {}
    roles: set[str] = set()
    score: float | None = None
    token: SecretStr | None = None


ACCOUNT = Document("account", Account)


async def test_aliases_and_rich_types_come_back_as_they_were():
    account = Account(display_name="Ada", userId=7, paid={"2030-01-02": "1.10"}, roles={"admin"})
    async with Model().harness() as harness:
        await (chat := await harness.root()).commit(lambda tx: tx.set_document(ACCOUNT, account))
        assert await chat.document(ACCOUNT) == account


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("user_id", "seven", InvalidInput, "valid integer"),
        ("score", float("nan"), NotStorable, "nan"),
        ("token", SecretStr("hunter2"), NotStorable, "ctx.deps"),
        ("display_name", object(), NotStorable, "account"),
    ],
)
async def test_a_value_that_could_not_be_read_back_fails_its_whole_commit(name, value, error, message):
    store = RecordingStorage()
    async with Model().harness(store) as harness:
        chat, mark = await harness.root(), store.commits
        with pytest.raises(error, match=message):
            await chat.commit(lambda tx: (tx.append("edited"), setattr(tx.document(ACCOUNT), name, value)))
        assert store.commits == mark


@dataclass
class NoDefaults:
    title: str


@pytest.mark.parametrize(
    ("define", "fix"),
    [
        (lambda: Document("plan", NoDefaults), "initial="),
        (lambda: Document("plan", Plan, initial=Plan()), "take functions"),
        (lambda: Document("plan", Plan, initial=list), "initial value"),
        (lambda: Document("plan", MemoryStorage), "pydantic model"),
        (lambda: Document("plan", Plan, fork="copy"), "as_of or current or initial"),
        (lambda: Document(Plan, Plan), "name"),
    ],
)
def test_a_wrong_definition_names_the_fix(define, fix):
    with pytest.raises(DefinitionError, match=fix):
        define()
