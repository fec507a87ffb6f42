"""Schemas for which real servers refuse a whole request."""

import json
import re

from repertory.actors import Agent, Extension, Harness, Tool
from support.fake_models import Reply

NUMBER = {"type": "number"}
ODD = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {
        "$filter": {"type": "object", "properties": {"a b": {"type": "string", "pattern": r"^\p{L}+$"}}},
        "point": {"type": "array", "items": [NUMBER, {"$ref": "#/properties/point/items/0"}]},
        "pair": {"anyOf": [{"type": "array", "prefixItems": [NUMBER, NUMBER]}, {"type": ["array", "null"]}]},
        "城市": True,
        "items": {"type": "string", "pattern": "^[a-z]+$", "default": {"type": "array"}},
    },
    "required": ["$filter"],
}


async def test_an_odd_schema_is_loosened_and_its_calls_come_back_under_their_own_names(server, protocol):
    async def search(ctx, arguments):
        return arguments

    tools = [Extension("test", tools=[Tool.from_schema("search", "", ODD, search)])]
    async with Harness(
        "memory:", providers={"p": server.provider(protocol)}, extensions=tools, agent=Agent("p/m")
    ) as harness:
        server.replies.append(Reply("Hi."))
        await (chat := await harness.root()).ask("Hello")
        [sent] = server.last["tools"]
        schema = sent.get("input_schema") or sent.get("function", sent)["parameters"]
        [outer] = schema["required"]
        [(inner, word)] = schema["properties"][outer]["properties"].items()
        server.replies.extend([Reply(calls=[("search", json.dumps({outer: {inner: "Zoë"}}))]), Reply("Done.")])
        await chat.ask("Search")
        [result] = [entry async for entry in chat.entries() if entry.kind == "tool_result"]
    assert json.loads(result.text) == {"$filter": {"a b": "Zoë"}}
    assert re.fullmatch(r"[\w.-]+", outer + inner)
    assert ("pattern" in word, "p{L}" in word["description"], "a b" in word["description"]) == (False, True, True)
    properties = schema["properties"]
    assert ("城市" in properties) == (protocol != "anthropic")
    first, second = properties["point"]["items"]["anyOf"]
    assert first == schema["$defs"][second["$ref"].removeprefix("#/$defs/")] == NUMBER
    pair, anything = properties["pair"]["anyOf"]
    assert (pair["items"], "prefixItems" in pair, anything["items"]) == (NUMBER, False, {})
    assert properties["items"] == ODD["properties"]["items"]
