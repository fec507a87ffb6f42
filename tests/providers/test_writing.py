"""What is sent, and how a refused request is put right."""

import json
from dataclasses import replace

import pytest

from repertory.actors import Call, Image, Message, ModelError, ToolSpec
from support.fake_models import HELLO, Reply, after, ask, error

TOOLS = [ToolSpec("look", "Looks.", {"type": "object", "properties": {}})]
PNG = Image(b"picture")
ROUND = [
    *HELLO,
    Message("assistant", calls=[Call("look", {}, "c1"), Call("made up!", {}, "c2")]),
    Message("tool", "A chart", [PNG], call_id="c1", name="look"),
    Message("tool", "No such tool", [PNG], call_id="c2", name="made up!", error="tool_unavailable"),
    Message("user", "Also this", [PNG, Image(b"other", "image/tiff")]),
    Message("user", "And half a pair: \ud83d"),
]
MODELS = [
    *(
        ("chat", model)
        for model in ("m", "gpt-5", "mistral-small", "deepseek-chat", "gemini-3-pro", "anthropic/claude")
    ),
    ("responses", "gpt-6-sol"),
    ("anthropic", "claude-haiku-4-5"),
    ("anthropic", "claude-opus-5-5"),
]


@pytest.mark.parametrize(("protocol", "model"), MODELS)
async def test_an_awkward_round_is_accepted_at_the_first_try(server, protocol, model):
    await ask(
        server.provider(protocol), ROUND, model=model, system="Be brief", tools=TOOLS, thinking="high", max_tokens=2000
    )
    assert len(server.requests) == 1
    sent = json.dumps(server.last, ensure_ascii=False)
    assert sent.count("cGljdHVyZQ==") == 3
    assert all(
        text in sent for text in ("Be brief", "A chart", "Also this", "pair: \ufffd", "image is left out", "2000")
    )


@pytest.mark.parametrize(("first_protocol", "first_model"), MODELS)
async def test_any_model_can_take_over_mid_round_and_sees_no_foreign_reasoning(server, first_protocol, first_model):
    server.replies.append(Reply("Looking", [("look", {})], thinking="Private"))
    history = after(await ask(server.provider(first_protocol), model=first_model), model=first_model)
    for protocol, model in MODELS:
        await ask(server.provider(protocol), history, model=model, thinking="low")
        assert ("Private" in json.dumps(server.last)) == (model == first_model)
    assert server.refusals == []


async def test_a_reply_that_a_hook_rewrote_is_sent_as_rewritten(server, protocol):
    server.replies.append(Reply("Secret plan", [("look", {}), ("look", {})], thinking="Hm"))
    question, said, result, _ = after(await ask(server.provider(protocol)))
    await ask(server.provider(protocol), [question, replace(said, text="Plan", calls=said.calls[:1]), result])
    assert "Secret" not in json.dumps(server.last)
    assert "Plan" in json.dumps(server.last)
    assert server.refusals == []


@pytest.mark.parametrize(("model", "field"), [("gpt-5", "max_completion_tokens"), ("qwen3", "max_tokens")])
async def test_the_output_limit_goes_in_the_field_that_the_server_reads(server, model, field):
    await ask(server.provider("chat"), model=model, max_tokens=50)
    assert {key: value for key, value in server.last.items() if key.startswith("max_")} == {field: 50}


@pytest.mark.parametrize(
    ("protocol", "model", "options", "role"),
    [
        ("anthropic", "claude-opus-5-5", {}, "system"),
        ("responses", "gpt-6-sol", {}, "developer"),
        ("chat", "gpt-5", {"system_updates": True}, "system"),
        ("anthropic", "claude-haiku-4-5", {}, None),
        ("anthropic", "claude-haiku-4-5", {"system_updates": True}, None),
        ("responses", "qwen3", {}, None),
        ("chat", "qwen3", {}, None),
    ],
)
async def test_a_changed_prompt_is_appended_only_where_the_model_allows(server, protocol, model, options, role):
    history = [(0, "First"), (2, "Second"), (3, "Third")]
    await ask(server.provider(protocol, **options), ROUND, model=model, system="Whole", system_history=history)
    sent, last = json.dumps(server.last), (server.last.get("messages") or server.last["input"])[-1]
    assert ("First" in sent, "Whole" in sent) == (bool(role), not role)
    assert last["role"] == (role or "user")
    assert (r"Second\n\nThird" in json.dumps(last)) == bool(role)


async def test_anthropic_caches_the_prompt_and_the_last_two_requests(server):
    history = [*ROUND, Message("assistant", "Seen"), Message("user", "Next")]
    await ask(server.provider("anthropic"), history, system="Be brief", tools=TOOLS)
    turns = [server.last["system"], *(message["content"] for message in server.last["messages"])]
    assert ["cache_control" in blocks[-1] for blocks in turns] == [True, False, False, True, False, True]


async def test_responses_are_not_stored_and_share_a_cache_key_within_a_conversation(server):
    for conversation in "aab":
        await ask(server.provider("responses"), conversation_id=conversation)
    first, second, other = (request.body["prompt_cache_key"] for request in server.requests)
    assert first == second != other
    assert server.last["store"] is False


@pytest.mark.parametrize(
    ("model", "level", "thinking", "temperature"),
    [
        ("claude-haiku-4-5-20251001", None, None, 0.2),
        ("claude-haiku-4-5", "low", "enabled", None),
        ("claude-sonnet-4-6", "high", "adaptive", None),
        ("claude-opus-4-7", None, None, None),
        ("claude-opus-5", "off", "disabled", None),
    ],
)
async def test_anthropic_settings_suit_the_model(server, model, level, thinking, temperature):
    await ask(server.provider("anthropic", extra_body={"temperature": 0.2}), model=model, thinking=level)
    assert (server.last.get("thinking", {}).get("type"), server.last.get("temperature")) == (thinking, temperature)


@pytest.mark.parametrize("level", [None, "high", "off"])
async def test_thinking_bound_to_an_old_prompt_costs_one_refusal_even_across_restarts(server, level):
    server.default, model, history = Reply("Hi", thinking="Hm"), "claude-haiku-5-5", HELLO
    for system in ("One", "One", "Two", "Two", "Three"):
        provider = server.provider("anthropic", headers={"Anthropic-Beta": "mine"})
        history = after(await ask(provider, history, model=model, system=system, thinking=level), history, model=model)
    assert len(server.refusals) == 1
    assert "mine" in server.requests[-1].headers["anthropic-beta"]


@pytest.mark.parametrize(
    ("protocol", "said"),
    [
        ("chat", "Corrupted thought signature."),
        ("responses", "The encrypted content for item rs_1 could not be verified."),
        ("anthropic", "messages.1.content.0: Invalid `signature` in `thinking` block"),
    ],
)
async def test_reasoning_that_is_refused_is_left_out_from_then_on(server, protocol, said):
    server.replies += [Reply("A", thinking="Old"), error(400, said), Reply("B", thinking="New")]
    history = HELLO
    for _ in range(3):
        history = after(await ask(server.provider(protocol), history), history)
    assert ("Old" in json.dumps(server.last), "New" in json.dumps(server.last)) == (False, True)
    assert (len(server.requests), server.refusals) == (4, [])


@pytest.mark.parametrize("refusal", [error(400, "Could not process image"), error(500, "image input is not supported")])
async def test_an_image_that_is_refused_does_not_end_the_conversation(server, protocol, refusal):
    server.replies.append(refusal)
    history = [Message("user", "See", [Image(b"broken")])]
    history = after(await ask(server.provider(protocol), history), history)
    await ask(server.provider(protocol), [*history, Message("user", "This one", [PNG])])
    sent = json.dumps(server.last)
    assert ("YnJva2Vu" in sent, "image is left out" in sent, "cGljdHVyZQ==" in sent) == (False, True, True)


@pytest.mark.parametrize(
    ("protocol", "fields", "said", "before", "then"),
    [
        ("chat", {"max_tokens": 9}, "Use 'max_completion_tokens' instead.", '"max_tokens"', '"max_completion_tokens"'),
        ("chat", {}, "stream_options: Extra inputs are not permitted", "stream_options", '"stream"'),
        ("chat", {"messages": ROUND}, "Unexpected role 'user' after role 'tool'", None, "I have the tool results"),
        ("chat", {"messages": ROUND}, "The `reasoning_content` must be passed back", None, '"reasoning_content": ""'),
        ("chat", {"tools": TOOLS}, "Function tools with reasoning_effort are not supported", None, '"none"'),
        ("responses", {"thinking": "minimal"}, "Unsupported value for 'reasoning.effort'", '"minimal"', '"low"'),
        ("responses", {"thinking": "high"}, "Unsupported parameter: 'reasoning.effort'", '"effort"', '"input"'),
        ("responses", {"thinking": "high"}, "You must be verified to generate reasoning summaries", '"auto"', '"high"'),
        ("responses", {}, "Encrypted content is not supported with this model.", '"include"', '"input"'),
        ("anthropic", {"thinking": "off"}, "thinking.type: disabled is not supported", "disabled", '"low"'),
        ("anthropic", {"thinking": "off"}, "thinking.type: use between_tools", "disabled", "between_tools"),
    ],
)
async def test_a_refusal_that_names_its_fix_is_fixed_and_remembered(server, protocol, fields, said, before, then):
    server.replies.append(error(400, said))
    provider = server.provider(protocol)
    for _ in range(2):
        await ask(provider, model="claude-next" if protocol == "anthropic" else "m", **fields)
    refused, fixed, later = (json.dumps(request.body) for request in server.requests)
    assert fixed == later
    assert then in fixed
    assert (before in refused and before not in fixed) if before else then not in refused


async def test_a_model_with_no_tools_on_chat_completions_points_to_responses(server):
    server.default = error(400, "Function tools with reasoning_effort are not supported. Please use /v1/responses.")
    with pytest.raises(ModelError, match="Use OpenAIResponses"):
        await ask(server.provider("chat"), tools=TOOLS)
    assert len(server.requests) == 2


async def test_an_output_limit_that_alone_overflows_is_dropped_for_that_request(server):
    said = "The maximum context length is 4096. You asked for (3000 in the messages, 2000 in the completion)."
    server.replies.append(error(400, said))
    provider = server.provider("chat")
    for _ in range(2):
        await ask(provider, max_tokens=2000)
    assert [request.body.get("max_tokens") for request in server.requests] == [2000, None, 2000]


async def test_a_schema_that_is_no_plain_object_is_made_one(server, protocol):
    by_id = {"properties": {"by": {"const": "id"}, "id": {"type": "integer"}}, "required": ["id"]}
    by_name = {"properties": {"by": {"const": "name"}, "name": {"type": "string"}}, "required": ["name"]}
    either = {"type": "object", "oneOf": [{"$ref": "#/$defs/Id"}, by_name], "$defs": {"Id": by_id}}
    await ask(server.provider(protocol), tools=[ToolSpec("find", "Finds.", either), ToolSpec("ping", "Pings.", {})])
    find, ping = (tool.get("function", tool) for tool in server.last["tools"])
    key = "input_schema" if protocol == "anthropic" else "parameters"
    assert (ping[key], ping["description"]) == ({"type": "object", "properties": {}}, "Pings.")
    assert find[key]["properties"] == {
        "by": {"anyOf": [{"const": "name"}, {"const": "id"}]},
        "id": {"type": "integer"},
        "name": {"type": "string"},
    }
    assert json.dumps(either["oneOf"]) in find["description"]
