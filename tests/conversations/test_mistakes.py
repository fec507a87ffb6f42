"""A mistake is refused where it is made, with its remedy."""

import pytest

from repertory.actors import Agent, DefinitionError, Extension, Harness, InvalidInput, NotFound, Tool, tool
from repertory.extensions import Scripted
from support.agents import make_harness


@tool
def lone() -> str:
    return ""


async def never_awaited(event):
    pass


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"extensions": Extension("one")}, r"Write \[<Extension 'one'>\]"),
        ({"providers": Scripted(str)}, '{"local": '),
        ({"providers": {1: Scripted(str)}}, "maps names"),
        ({"retry": 3}, r"RetryPolicy\("),
        ({"compaction": False}, r"CompactionPolicy\(automatic=False\)"),
        ({"environment": "a/folder"}, "plain function"),
        ({"on_report": never_awaited}, "never awaited"),
        ({"lock_timeout": "5"}, "number"),
    ],
)
def test_a_harness_checks_its_options(options, remedy):
    with pytest.raises((InvalidInput, DefinitionError), match=remedy):
        Harness("memory:", **options)


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"tools": lone}, "takes a list"),
        ({"sections": ["hi"]}, "dict by name"),
        ({"sections": {1: "hi"}}, "dict by name"),
        ({"wrap_tool": never_awaited}, r'\{"\*": wrapper\}'),
    ],
)
def test_an_extension_checks_its_parts(options, remedy):
    with pytest.raises(DefinitionError, match=remedy):
        Extension("mine", **options)


async def test_an_open_harness_outlives_bad_arguments():
    async with make_harness() as harness:
        with pytest.raises(InvalidInput, match="grace"):
            await harness.close("5")
        with pytest.raises(InvalidInput, match="never awaited"):
            harness.subscribe(never_awaited)
        with pytest.raises(NotFound, match="named like an id"):
            await harness.conversation("c3_12")
        assert (await (await harness.root()).ask("hi")).text == "re: hi"


@pytest.mark.parametrize("target", ["#/$defs/Gone", "#gone", "other.json"])
def test_a_dangling_reference_fails_at_definition(target):
    schema = {"type": "object", "properties": {"items": {"type": "array", "items": {"$ref": target}}}}
    with pytest.raises(DefinitionError, match="does not hold"):
        Harness("memory:", agent=Agent(output=schema))
    with pytest.raises(DefinitionError, match="does not hold"):
        Tool.from_schema("mine", "", schema, never_awaited)


@pytest.mark.parametrize("dialect", [{}, {"$schema": "http://json-schema.org/draft-07/schema#"}])
def test_sound_references_and_data_that_looks_like_one_pass(dialect):
    properties = {"tree": {"$ref": "#"}, "leaf": {"$ref": "#/definitions/Leaf"}, "$ref": {"const": {"$ref": "data"}}}
    schema = {**dialect, "properties": properties, "definitions": {"Leaf": True}, "additionalProperties": False}
    assert Tool.from_schema("mine", "", schema, never_awaited).bind(None, {"tree": {"leaf": 1}})


async def test_a_fork_is_found_again_but_takes_no_other_conversation_for_itself():
    async with make_harness() as harness:
        await harness.conversation("older")
        chat = await harness.conversation("source")
        of_nothing = await chat.fork("of-nothing")
        first = await chat.ask("one")
        await harness.conversation("empty")
        await (await harness.conversation("stranger")).ask("hello")
        await (await harness.conversation("stranger")).fork("strangers-fork")
        fork = await chat.fork("fork")
        await chat.ask("two")

        assert await chat.fork("fork") == await chat.fork("fork", at=first.entry_id) == fork
        assert await chat.fork("of-nothing") == of_nothing
        for name in ("source", "older", "empty", "stranger", "strangers-fork"):
            with pytest.raises(InvalidInput, match="no fork of this one"):
                await chat.fork(name)
