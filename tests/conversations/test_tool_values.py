"""What passes between a model and a tool, where it is not quite what the other side expects."""

import collections
import dataclasses
import decimal
import json
import sqlite3

import psycopg
import pytest
from psycopg.rows import namedtuple_row
from pydantic import BaseModel

from repertory.actors import Block, Extension, Screen, Tool, ToolContext, ToolResult, tool
from support.obedient import call, obedient_harness, order, results


class Guest(BaseModel):
    name: str
    age: int = 30


@tool
async def invite(
    guests: list[Guest], room: int = 1, note: str = "", floor: int | None = 2, tags: str | list[str] = ""
) -> list:
    return [[(each.name, each.age) for each in guests], room, note, floor, tags]


async def result_of(subject, arguments, **hooks):
    async with obedient_harness(Extension("test", tools=[subject], **hooks)) as harness:
        await (chat := await harness.root()).ask(order((subject.name, arguments)))
        return (await results(chat))[-1]


@pytest.mark.parametrize(
    ("arguments", "received"),
    [
        ({"guests": '[{"name": "Ada", "age": null}]', "room": None}, [[["Ada", 30]], 1, "", 2, ""]),
        ({"guests": ['{"name": "[1]"}'], "floor": "null"}, [[["[1]", 30]], 1, "", None, ""]),
        ({"guests": [], "note": "null", "floor": None, "tags": '["a"]'}, [[], 1, "null", None, '["a"]']),
        (json.dumps(json.dumps({"guests": [], "room": 7})), [[], 7, "", 2, ""]),
    ],
)
async def test_arguments_with_one_reading_are_taken(arguments, received):
    assert json.loads((await result_of(invite, arguments)).text) == received


@pytest.mark.parametrize("guests", ['[{"name": "Ada"}', "Ada, Bob", '{"name": "Ada"}', None, [{"name": None}], "[NaN]"])
async def test_arguments_that_need_a_guess_are_refused(guests):
    assert (await result_of(invite, {"guests": guests})).error == "invalid_arguments"


async def test_a_guard_judges_the_arguments_as_the_tool_gets_them():
    async def delete(ctx, arguments):
        return arguments

    def guard(ctx, call):
        return Block() if any(path == "/etc" for path in call.arguments["paths"]) else None

    schema = {"properties": {"paths": {"type": "array"}, "force": {"type": "boolean"}}}
    subject = Tool.from_schema("delete", "", schema, delete)
    assert (await result_of(subject, {"paths": '["/etc"]'}, before_tool=guard)).error == "blocked"
    assert (await result_of(subject, {"paths": '["a"]', "force": None}, before_tool=guard)).text == '{"paths": ["a"]}'


def joined_rows():
    with sqlite3.connect(":memory:") as database:
        database.row_factory = sqlite3.Row
        rows = database.execute("select 1 as id, 2 as id, x'ff00' as photo").fetchall()
    database.close()
    return rows


JOINED = [{"id": 1, "id (2)": 2, "photo": "base64:/wA="}]


class Record:
    def __init__(self):
        self.name, self._session = "Ada", object()


class Broken:
    def __str__(self):
        raise RuntimeError


async def returned(value):
    return await result_of(tool(lambda: value, name="subject"), {})


@pytest.mark.parametrize(
    ("value", "seen"),
    [
        (joined_rows(), JOINED),
        (collections.namedtuple("Point", "x y")(1, decimal.Decimal("0.10")), {"x": 1, "y": "0.10"}),
        ({(1, 2): collections.deque([1]), "v": {"a": 1}.values()}, {"[1, 2]": [1], "v": [1]}),
        ([Record(), range(10**12)], [{"name": "Ada"}, "range(0, 1000000000000)"]),
        ([1, iter([1])], [1, "[left out: a list_iterator, which is read only once]"]),
        ([1, Broken()], [1, "[left out: a Broken that cannot be shown]"]),
        ([10**5000], ["1" + "0" * 5000]),
        (ToolResult({"not": "text"}), {"not": "text"}),
    ],
    ids=range(8),
)
async def test_no_result_is_lost_to_its_encoding(value, seen):
    result = await returned(value)
    assert (json.loads(result.text), result.error) == (seen, None)


async def test_rows_leave_a_worker():
    @tool(isolation="process")
    def query() -> list:
        database = sqlite3.connect(":memory:")
        database.row_factory = sqlite3.Row
        return database.execute("select 1 as id").fetchall()

    assert (await result_of(query, {})).text == '[{"id": 1}]'


async def test_postgres_rows_keep_their_names(postgres_url):
    with psycopg.connect(postgres_url, row_factory=namedtuple_row) as database:
        rows = database.execute("select 'NaN'::numeric n, int4range(1, 5) r, '1 day'::interval i, 2^70 b").fetchall()
    assert json.loads((await returned(rows)).text) == [{"n": "NaN", "r": "[1, 5)", "i": "P1D", "b": 2.0**70}]


async def test_numpy_and_pandas_values_arrive():
    numpy, pandas = pytest.importorskip("numpy"), pytest.importorskip("pandas")
    frame = pandas.DataFrame({"id": [2**60 + 1, 2], "at": pandas.to_datetime(["2030-01-02", None]), "x": [0.5, 1.5]})
    days = numpy.array(["2030-01-02"], "datetime64[ns]")
    values = [frame, frame.groupby("id")[["x"]].sum(), frame["x"], numpy.eye(2, dtype=int), numpy.bool(1), days]
    assert json.loads((await returned(values)).text) == [
        [{"id": 2**60 + 1, "at": "2030-01-02T00:00:00", "x": 0.5}, {"id": 2, "at": None, "x": 1.5}],
        [{"id": 2, "x": 1.5}, {"id": 2**60 + 1, "x": 0.5}],
        {"0": 0.5, "1": 1.5},
        [[1, 0], [0, 1]],
        True,
        ["2030-01-02T00:00:00.000000000"],
    ]


async def test_friends_of_friends_are_each_shown_once():
    @dataclasses.dataclass
    class Person:
        name: str
        friends: list

    people = [Person(f"person {number}.", []) for number in range(20)]
    for person in people:
        person.friends += people
    text = (await returned(people)).text
    assert [text.count(person.name) for person in people] == [1] * 20


async def test_details_that_a_store_cannot_hold_do_not_cost_the_result():
    odd = await returned(ToolResult("Done.", details=[float("nan"), 2**64, 2**63]))
    assert (odd.text, odd.data["details"]) == ("Done.", ["NaN", str(2**64), 2**63])
    large = await returned(ToolResult("Done.", details="x" * 34_000_000))
    assert (large.text, large.error, "the limit is" in large.data["details"]["left_out"]) == ("Done.", None, True)


@pytest.mark.parametrize(
    ("output", "seen"),
    [
        ("\x1b[1;31mFAILED\x1b(B\x1b[m a\r\nb\n", "FAILED a\nb\n"),
        ("10%\r50%\r100%\ndone", "100%\ndone"),
        ("downloading\r\x1b[Kok\n", "ok\n"),
        ("a: 0\nb: 0\n\x1b[2A\x1b[2Ka: 9\n\x1b[2Kb: 9\n", "a: 9\nb: 9\n"),
        ("\x1b]8;;http://a\x1b\\link\x1b]8;;\x07 |\b/\b-", "link -"),
        ("first\n\x1b[H\x1b[2Jsecond\t\0", "first\nsecond\t\0"),
    ],
)
def test_a_screen_shows_the_same_however_the_output_is_split(output, seen):
    for pieces in ([output], output):
        screen = Screen()
        assert "".join(map(screen.write, pieces)) + screen.text == seen


async def test_a_progress_bar_does_not_push_out_what_was_printed_before():
    @tool
    async def build(ctx: ToolContext) -> None:
        ctx.print("\x1b[33mwarning\x1b[0m\n")
        for number in range(2001):
            ctx.print(f"\r{'#' * 100} {number}")

    async with obedient_harness(Extension("test", tools=[build])) as harness:
        assert (await call(await harness.root(), "build")).text == f"warning\n{'#' * 100} 2000"
