"""JSON Schemas. Each large value here would take minutes with a validator that backtracks or compares all pairs."""

import pytest

from repertory.actors import DefinitionError, Tool, tool
from support.internals import InvalidArguments


async def echo(ctx, arguments):
    return arguments


def problems(defined, value):
    try:
        defined.bind(None, {"x": value})
    except InvalidArguments as error:
        return str(error)
    return None


def taking(schema, **beside):
    return Tool.from_schema("mine", "", {"type": "object", "properties": {"x": schema}, **beside}, echo)


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^\p{L}+$", "Zoë", "Zoë1"),
        (r"^(?<year>\d{4})$", "2031", "31"),
        (r"^(?!\.)(?!.*\.\.)[a-z.]+$", "a.b", "a..b"),
        (r"^(\w+\s?)*$", "Please update", "Please update the billing address " * 100 + "!"),
        (r"^(?!x)(\w+\s?)*\1$", "aa", "Please update the billing address " * 100 + "!"),
    ],
    ids=["letters", "named group", "lookahead", "nested repeats", "backreference"],
)
def test_patterns_are_javascripts_and_end_soon(pattern, good, bad):
    defined = taking({"pattern": pattern})
    assert problems(defined, good) is None
    assert problems(defined, bad).startswith("x: ")


def test_many_objects_are_checked_for_repeats():
    defined, rows = taking({"uniqueItems": True}), [{"id": n} for n in range(30_000)]
    assert problems(defined, rows) is None
    assert problems(defined, [*rows, {"id": 7}]).endswith("has non-unique elements")


def test_a_small_value_has_its_problems_listed_and_a_large_one_its_first():
    defined = taking({"items": {"type": "string"}})
    assert problems(defined, [1, "a", 2]) == 'x.0: 1 is not of type "string"; x.2: 2 is not of type "string"'
    assert problems(defined, ["a", *[1] * 100_000]) == 'x.1: 1 is not of type "string"'


def test_nested_unions_are_not_explained_branch_by_branch():
    branch = {"type": "array", "items": {"$ref": "#/$defs/a~1node"}}
    union = {"anyOf": [branch, {**branch, "minItems": 1}]}
    defined, value = taking({"$ref": "#/$defs/a~1node"}, **{"$defs": {"a/node": union}}), 1
    for _ in range(60):
        value = [value]
    assert problems(defined, value) == "x: it fits none of the schemas in its anyOf"


def test_only_the_unions_that_fail_are_blamed():
    defined = taking({"items": {"oneOf": [{"type": "integer"}, {"type": "number"}]}})
    assert problems(defined, [0.5, 1]) == "x.1: it fits 2 of the schemas in its oneOf"


def test_a_flood_of_wrong_arguments_is_counted():
    @tool
    def total(x: list[int]) -> int: ...

    assert problems(total, ["a"] * 10_000).startswith("10,000 values are wrong.")


def test_an_unknown_dialect_is_read_as_the_newest_and_a_bad_pattern_is_placed():
    assert problems(taking({"type": "string"}, **{"$schema": "urn:mine"}), 1)
    with pytest.raises(DefinitionError, match=r'"\(" is not a "regex"'):
        taking({"pattern": "("})
