import dataclasses
import enum
import functools
import socket
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field
from typing_extensions import Doc, TypeAliasType

from repertory.actors import Call, DefinitionError, Extension, RepertoryError, Tool, ToolContext, tool
from support.conversations import Model, in_turn


class Cabin(enum.Enum):
    ECONOMY = "economy"
    FIRST = "first"


class Traveller(BaseModel):
    name: str
    age: int = Field(ge=0)


@dataclasses.dataclass
class Leg:
    origin: str
    target: str


async def answer_to(defined, arguments):
    async with (model := Model(in_turn(Call(defined.name, arguments), "ok"))).harness(tools=[defined]) as harness:
        await (await harness.root()).ask("go")
    return model.saw()[-1]


async def test_the_schema_comes_from_hints_and_docstring_and_arguments_arrive_typed():
    @tool
    def book(ctx: ToolContext, who: Traveller, legs: list[Leg], cabin: Cabin = Cabin.ECONOMY, *, bags: int = 1) -> str:
        """Book a flight.

        It cannot be undone.

        Args:
            who: The passenger.
            bags: Checked bags.
        """
        return f"{who!r} {legs[0].target} {cabin} {bags}"

    schema = book.parameters
    assert book.description == "Book a flight.\n\nIt cannot be undone."
    assert (list(schema["properties"]), schema["required"]) == (["who", "legs", "cabin", "bags"], ["who", "legs"])
    assert schema["properties"]["bags"] == {"type": "integer", "default": 1, "description": "Checked bags."}
    assert schema["$defs"]["Cabin"]["enum"] == ["economy", "first"]
    given = {"who": {"name": "Ada", "age": 36}, "legs": [{"origin": "LIS", "target": "OSL"}], "cabin": "first"}
    assert await answer_to(book, given) == "Traveller(name='Ada', age=36) OSL Cabin.FIRST 1"
    assert "who.age: Input should be greater" in await answer_to(book, given | {"who": {"name": "Ada", "age": -1}})


@pytest.mark.parametrize(
    "docstring",
    [
        "Find it.\n\nArgs:\n    city (str): Where.",
        "Find it.\n\n:param city: Where.",
        "Find it.\n\nParameters\n----------\ncity : str\n    Where.",
    ],
)
def test_each_common_docstring_style_is_read(docstring):
    def find(city: str) -> str: ...

    find.__doc__ = docstring
    assert (tool(find).description, tool(find).parameters["properties"]["city"]["description"]) == (
        "Find it.",
        "Where.",
    )


@pytest.mark.parametrize(
    ("before", "about_city", "after"),
    [
        ("Find it.\n\nNote:\n    city: is a word.", "Args:\n    city: Where.\n        Or: near.", "Note: only once."),
        ("Find it.", "Args:\n    city:\n        Where.\n        Or: near.", "Returns:\n    city: Its name."),
        ("Find it.", "Parameters\n---\ncity : str\n    Where.\n    Or: near.", "Returns\n---\ncity\n    Its name."),
        ("Find it.", ":param str city: Where.\n    Or: near.", ":returns: A place.\n\nNever twice."),
    ],
)
def test_all_of_a_docstring_reaches_the_model(before, about_city, after):
    def find(city: str) -> str: ...

    find.__doc__ = f"{before}\n\n{about_city}\n\n{after}"
    assert tool(find).description == f"{before}\n\n{after}"
    assert tool(find).parameters["properties"]["city"]["description"] == "Where.\nOr: near."


def test_words_about_no_parameter_stay_in_the_description():
    def find(city: str) -> str:
        """Find it.

        Args:
            city: Where.
            town: An old name for it.
        """

    assert tool(find).description == "Find it.\n\nArgs:\n    town: An old name for it."


async def test_annotations_and_aliases_reach_the_model():
    @dataclasses.dataclass
    class Stop:
        hours: Annotated[int, "How long."]

    @tool
    def fly(
        origin: Annotated[str, Field(alias="from", description="An airport."), "Three letters."],
        stop: Stop | None = None,
        seat: Annotated[str, Doc("As 12A.")] | None = None,
        kind: TypeAliasType("Kind", Annotated[str, "The cabin."]) = Field("first", alias="class"),  # noqa: B008
    ) -> str:
        """Args:
        origin: Where it starts.
        """
        return f"{origin} {kind}"

    assert {name: each.get("description") for name, each in fly.parameters["properties"].items()} == {
        "from": "Where it starts.\nAn airport.\nThree letters.",
        "stop": None,
        "seat": "As 12A.",
        "class": "The cabin.",
    }
    assert fly.parameters["$defs"]["Stop"]["properties"]["hours"]["description"] == "How long."
    assert await answer_to(fly, {"from": "LIS", "class": "economy"}) == "LIS economy"


async def test_awkward_but_sound_signatures_work():
    class Local(BaseModel):
        value: int

    @tool
    async def odd(
        schema: "Local",
        model_config: Literal["a", "b"],
        _hidden: Annotated[int, Field(gt=0)] = 1,
        json: list[int] = [],  # noqa: B006
        size: int = Field(3, le=5, description="How many."),
        ctx: ToolContext | None = None,
    ) -> list:
        json.append(1)
        return [schema.value, model_config, _hidden, json, size, ctx is not None]

    for _ in range(2):
        assert await answer_to(odd, {"schema": {"value": 7}, "model_config": "a"}) == '[7, "a", 1, [1], 3, true]'
    assert odd.parameters["properties"]["size"]["description"] == "How many."


async def test_a_bound_method_and_a_decorated_function_can_be_tools():
    def logged(function):
        return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))

    class Shop:
        stock = 4

        @logged
        async def count(self, extra: int) -> int:
            return self.stock + extra

    assert await answer_to(tool(Shop().count), {"extra": 1}) == "5"


async def test_a_tool_from_a_json_schema_has_its_arguments_checked():
    async def double(ctx, arguments):
        return arguments["n"] * 2

    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    defined = Tool.from_schema("double", "Doubles.", schema, double)
    assert await answer_to(defined, {"n": 2}) == "4"
    assert 'n: "two" is not of type "integer"' in await answer_to(defined, {"n": "two"})


def sound(city: str) -> str: ...
def unhinted(city) -> str: ...
def unhinted_context(ctx) -> str: ...
def variadic(*cities: str) -> str: ...
def unfillable(connection: socket.socket) -> str: ...
def undefined(city: "Nowhere") -> str: ...  # noqa: F821
def method(self, city: str) -> str: ...
async def generator(city: str):
    yield city


@pytest.mark.parametrize(
    ("define", "fix"),
    [
        (lambda: tool(unhinted), "`city: str`"),
        (lambda: tool(unhinted_context), "`ctx: ToolContext`"),
        (lambda: tool(variadic), "by name"),
        (lambda: tool(unfillable), "ctx.deps"),
        (lambda: tool(undefined), "Nowhere"),
        (lambda: tool(method), r"tool\(instance.method\)"),
        (lambda: tool(generator), "ctx.print"),
        (lambda: tool(lambda: None), "name="),
        (lambda: tool(functools.partial(sound, "Oslo")), "Write one that calls"),
        (lambda: tool("safe"), "by keyword"),
        (lambda: tool(tool(sound)), "once"),
        (lambda: tool(sound, replay=True), '"safe" or "unsafe"'),
        (lambda: tool(sound, retries=3), "no option retries"),
        (lambda: tool(sound, timeout="5s"), "number"),
        (lambda: tool(sound, name="two words"), "A-Z"),
        (lambda: tool(sound, description=["Finds."]), "strings"),
        (lambda: Tool.from_schema("bad", "", {"type": "dict"}, sound), "JSON Schema"),
        (lambda: Extension("travel", tools=[sound]), "@tool"),
        (lambda: Extension("travel", tools=[tool(sound), tool(sound)]), "Rename"),
    ],
)
def test_a_mistake_fails_at_definition_and_names_the_fix(define, fix):
    with pytest.raises(RepertoryError, match=fix) as raised:
        define()
    assert isinstance(raised.value, DefinitionError | ValueError)
