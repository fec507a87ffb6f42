"""A stored value comes back equal and of the same types, or is refused. Stored state is read whole, or not at all."""

import html
import random
from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass, field, make_dataclass
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum, IntEnum, StrEnum
from functools import cached_property
from typing import Annotated, Any, Generic, Literal, TypeVar
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import pytest
from pydantic import AfterValidator, AliasChoices, BaseModel, ConfigDict, Field, PrivateAttr

from repertory.actors import (
    DefinitionError,
    Document,
    Extension,
    Harness,
    InvalidInput,
    NotStorable,
    Sleep,
    task,
)

BERLIN = ZoneInfo("Europe/Berlin")
Escaped = Annotated[str, AfterValidator(lambda text: html.escape(text))]
Item = TypeVar("Item")


@dataclass(frozen=True)
class Credit:
    amount: int = 0


@dataclass(frozen=True)
class Debit:
    amount: int = 0


@dataclass
class Refund:
    amount: int = 0
    kind: Literal["refund"] = "refund"


class Payment(BaseModel):
    amount: int = 0


class Card(Payment):
    last4: str = ""


class Comment(BaseModel):
    text: Escaped = ""


class Hidden(BaseModel):
    skipped: int = Field(0, exclude=True)
    _private: int = PrivateAttr(0)

    @cached_property
    def double(self):
        return 2 * self.skipped


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")


class Box(BaseModel, Generic[Item]):
    item: Item


class Color(StrEnum):
    RED = "red"


class Size(IntEnum):
    SMALL = 1


class Mood(Enum):
    GLAD = "glad"


@dataclass
class Order:
    lines: list[Credit] = field(default_factory=list)
    due: datetime | None = None
    total: Decimal = 0
    id: UUID = field(default_factory=uuid4)


def changed(value, **attributes):
    for name, each in attributes.items():
        setattr(value, name, each)
    return value


@pytest.fixture
async def chat():
    async with Harness("memory:") as harness:
        yield await harness.root()


def document_of(kind, name=None, **options):
    return Document(name or str(uuid4()), kind | None if kind is not Any else Any, initial=lambda: None, **options)


async def through(chat, kind, value):
    document = document_of(kind)
    await chat.commit(lambda tx: tx.set_document(document, value))
    return await chat.document(document)


@pytest.mark.parametrize(
    ("kind", "value", "message"),
    [
        (list[Credit | Debit], [Credit(1), Debit(5)], "at 1 is of type Debit.*as Credit.*Literal"),
        (Box[list[Payment]], Box(item=[Card(last4="4242")]), "at item.0 is of type Card"),
        (Comment, Comment(text="a&b"), "at text would come back changed.*validators"),
        (list[Escaped], ["a&b"], "at 0 would come back changed"),
        (Any, {"price": Decimal("1.10")}, "Decimal at price.*declare its type"),
        (dict[str, Any], {"price": Decimal("1.10")}, "at price is of type Decimal.*as str"),
        (Order, Order(due=datetime(2030, 1, 1, 9, tzinfo=BERLIN)), "at due is a time in a named zone.*ZoneInfo"),
        (Order, {"due": datetime(2030, 1, 1, 9, tzinfo=BERLIN)}, "at due is a time in a named zone"),
        (Any, {"a": [(1, 2)]}, "tuple at a.0"),
        (dict[str, list[Decimal]], {"a": (Decimal(1),)}, "at a is of type tuple"),
        (dict[int | str, str], {7: "seven"}, "has a key that is of type int"),
        (list[str], [Color.RED], "at 0 is of type Color"),
        (list[set[int] | list[int]], [{1}, [1]], "is of type (set|list)"),
        (Hidden, Hidden(skipped=1), "at skipped would come back changed"),
        (Hidden, changed(Hidden(), _private=1), "at _private would come back changed"),
        (Order, changed(Order(), totl=1), "at totl is no field"),
        (Open, Open(tags={"a"}), "at tags is of type set"),
        (list[str], ["\udc80"], "surrogate|changed"),
        (dict[str, set[int]], {"a": iter([1])}, "an iterator at a"),
    ],
)
async def test_a_value_that_would_change_is_refused_with_its_place(chat, kind, value, message):
    with pytest.raises(NotStorable, match=message):
        await through(chat, kind, value)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Credit | Refund, Refund(5)),
        (list[Payment | Card], [Card(last4="4242")]),
        (Comment, Comment(text="plain")),
        (dict[int, tuple[Decimal, frozenset[Mood]]], {7: (Decimal("1.10"), frozenset({Mood.GLAD}))}),
        (tuple[datetime, ZoneInfo], (datetime(2030, 1, 1, 9), BERLIN)),
        (datetime, datetime(2030, 1, 1, tzinfo=ZoneInfo("UTC"))),
        (Order, Order([Credit(1)])),
        (Open, Open(more=[1])),
        (Box[int], Box(item=1)),
        (Hidden, changed(Hidden(), double=0)),
        (list[float], [0, 1.5]),
    ],
)
async def test_a_value_that_survives_is_kept(chat, kind, value):
    assert await through(chat, kind, value) == value


async def test_data_stands_for_the_value_that_it_describes(chat):
    document, due = document_of(Order), datetime(2030, 1, 1, tzinfo=UTC)
    for data in ({"lines": [{"amount": 1}], "due": due.isoformat()}, {"lines": [{"amount": 1}], "due": due}):
        await chat.commit(lambda tx, data=data: tx.set_document(document, data))
        first = await chat.document(document)
        assert (first.lines, first.due) == ([Credit(1)], due)
        assert first == await chat.document(document)
    assert await through(chat, list[Credit], [Credit(1), {"amount": 2}]) == [Credit(1), Credit(2)]
    assert await through(chat, Comment, {"text": "a&b"}) == Comment(text="a&b")
    with pytest.raises(InvalidInput, match=r"no field at lines\.0\.amuont"):
        await through(chat, Order, {"lines": [{"amuont": 1}]})
    with pytest.raises(NotStorable):
        await through(chat, Order, {"deu": due})


LEAVES = [
    *[(type(each), each) for each in (1, -2.5, True, "a", "1", "red", b"a", Decimal("1.10"), UUID(int=1))],
    *[(type(each), each) for each in (Color.RED, Size.SMALL, Mood.GLAD, date(2030, 1, 1), timedelta(1))],
    *[(datetime, datetime(2030, 1, 1, tzinfo=zone)) for zone in (None, UTC, BERLIN, timezone(timedelta(hours=2)))],
    *[(type(each), each) for each in (Credit(1), Debit(1))],
]


def made_up(dice, depth):
    """A type and a value of it. The type is often wider than the value's own."""
    kind, value = dice.choice(LEAVES)
    if depth and dice.random() < 0.8:
        inner, item = made_up(dice, depth - 1)
        holder = make_dataclass("Holder", [("part", inner)])
        kind, value = dice.choice(
            [
                (list[inner], [item]),
                (tuple[inner, kind], (item, value)),
                (deque[inner], deque([item])),
                (set[kind], {value}),
                (dict[str, inner], {"key": item}),
                (dict[str, inner], defaultdict(list, key=item)),
                (OrderedDict[str, inner], OrderedDict(key=item)),
                (dict[dice.choice([int, Any]), inner], {7: item}),
                (holder, holder(item)),
                (Payment, dice.choice([Payment(amount=1), Card(amount=1)])),
            ]
        )
    other = dice.choice(LEAVES)[0]
    return dice.choice([kind, kind, kind, kind, other | kind if kind is not Any else Any, Any]), value


def shape(value):
    """Its text names each type, and fixed offsets have several classes."""
    return repr(value).replace("datetime.timezone.utc", "TzInfo(0)").replace(repr(LEAVES[-3][1].tzinfo), "TzInfo(7200)")


async def test_any_value_comes_back_the_same_or_is_refused(chat):
    dice, kept = random.Random(13), 0
    for _ in range(400):
        kind, value = made_up(dice, 3)
        try:
            back = await through(chat, kind, value)
        except NotStorable:
            continue
        kept += 1
        assert (back, shape(back)) == (value, shape(value)), kind
    assert 120 < kept < 360


@task
async def give(ctx, what: str):
    return {"instances": {"all": [Credit(1)]}, "one": Card(last4="1"), "lossy": Comment(text="&"), "loose": {1}}[what]


@task
async def attempt(ctx, what):
    calls = {
        "memo": lambda: ctx.memo("key", (1, 2)),
        "commit": lambda: ctx.commit(lambda tx: (1, 2), key="key"),
        "input": lambda: ctx.start(attempt, Credit(1)),
        "unknown task": lambda: ctx.start("later", (1, 2)),
        "signal": lambda: ctx.commit(lambda tx: tx.signal(ctx.task_id, "go", Size.SMALL)),
        "metadata": lambda: ctx.conversation(metadata={"color": Color.RED}),
        "entry": lambda: ctx.commit(lambda tx: tx.append(data={"pair": (1, 2)})),
    }
    if what in calls:
        await calls[what]()
    return Sleep(0, state=(1, 2)) if what == "state" else Sleep(0, details=(1, 2)) if what == "details" else None


@pytest.mark.parametrize(
    "what", ["memo", "commit", "input", "unknown task", "signal", "metadata", "entry", "state", "details"]
)
async def test_untyped_places_take_only_json_data(what):
    async with Harness("memory:", extensions=[Extension("test", tasks=[attempt])]) as harness:
        info = await (await (await harness.root()).start(attempt, what)).wait()
    assert (info.outcome, "not JSON data" in info.error) == ("faulted", True)


async def test_an_untyped_result_may_hold_instances_that_parse_gives_back():
    async with Harness("memory:", extensions=[Extension("test", tasks=[give])]) as harness:
        chat = await harness.root()
        many, one, lossy, loose = [
            await (await chat.start(give, each)).wait() for each in ("instances", "one", "lossy", "loose")
        ]
    assert (many.result, many.parse(dict[str, list[Credit]])) == ({"all": [{"amount": 1}]}, {"all": [Credit(1)]})
    assert one.parse(Card) == Card(last4="1")
    assert ("at text would come back changed" in lossy.error, "declare its type" in loose.error) == (True, True)


def refuse_loudly(text):
    raise ValueError(f"{text} is bad")


def account(*fields):
    return dict[str, list[make_dataclass("Account", fields)]]


OLD = account(("owner", str, ""), ("tags", list[str], None))
STORED = {"all": [{"owner": "s3cret", "tags": ["s3cret", "s3cret"]}]}


@pytest.mark.parametrize(
    ("today", "place"),
    [
        (account(("holder", str, ""), ("tags", list[str], None)), "all.0.owner"),
        (account(("owner", str, "")), "all.0.tags"),
        (account(("owner", int, 0), ("tags", list[str], None)), "all.0.owner"),
        (account(("owner", str, ""), ("tags", set[str], None)), "all.0.tags"),
        (account(("added", int), ("owner", str, ""), ("tags", list[str], None)), "all.0.added"),
        (account(("owner", Annotated[str, AfterValidator(refuse_loudly)]), ("tags", list[str])), "all.0.owner"),
    ],
)
async def test_state_that_the_class_cannot_read_whole_is_refused_and_stays_intact(chat, today, place):
    old, new = document_of(OLD, "accounts"), document_of(today, "accounts")
    await chat.commit(lambda tx: tx.set_document(old, STORED))
    before = await chat.document(old)
    for use in (
        lambda: chat.document(new),
        lambda: chat.commit(lambda tx: tx.document(new).clear()),
        lambda: chat.commit(lambda tx: tx.set_document(new, {})),
    ):
        with pytest.raises(DefinitionError, match=f"{place}.*intact.*migrate") as refusal:
            await use()
        assert "s3cret" not in str(refusal.value)
    assert await chat.document(old) == before


async def test_a_class_that_reads_all_of_the_state_may_change(chat):
    class Renamed(BaseModel):
        holder: str = Field("", validation_alias=AliasChoices("holder", "owner"))
        tags: list[str] = []
        added: int = 3

    await chat.commit(lambda tx: tx.set_document(document_of(OLD, "accounts"), STORED))
    (read,) = (await chat.document(document_of(dict[str, list[Renamed]], "accounts")))["all"]
    assert (read.holder, read.added) == ("s3cret", 3)
    moved = document_of(list[Credit], "accounts", version=2, migrate=lambda data, version: [{"amount": len(data)}])
    assert await chat.document(moved) == [Credit(1)]
