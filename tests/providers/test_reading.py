"""The many ways in which servers stream a reply."""

import json

import pytest

from repertory.actors import ModelError, Usage
from support.fake_models import Raw, Reply, after, ask, parsed_calls, sse, streams
from support.fake_models.rules import signature


def chunk(finish=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish}]}


def call(name=None, arguments=None, **fields):
    return chunk(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


async def read(server, *events, protocol="chat", **fields):
    server.replies.append(Raw([sse(*events)]))
    return await ask(server.provider(protocol), **fields)


def events_of(protocol, reply):
    return list(filter(None, getattr(streams, protocol)(reply, {"model": "m", "messages": []}, 1)))


async def test_text_thinking_and_calls_are_streamed_and_returned(server, protocol):
    server.replies.append(Reply(["One ", "moment"], [("a", {"x": 1}), ("b", "")], thinking="Hm"))
    shown = []
    response = await ask(server.provider(protocol), shown=shown)
    assert shown == [("thinking", "Hm"), ("text", "One "), ("text", "moment")]
    assert (response.text, response.thinking, response.usage.output_tokens) == ("One moment", "Hm", 10)
    assert parsed_calls(response) == [("a", {"x": 1}), ("b", {})]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
async def test_only_cr_and_lf_end_a_line_even_one_byte_at_a_time(server, protocol, newline):
    text = "a\u2028b\x85c\x0bé😀"
    lines = [
        f"data: {event if isinstance(event, str) else json.dumps(event, ensure_ascii=False)}"
        for event in events_of(protocol, Reply(text))
    ]
    body = ("\ufeff" + (newline * 2).join(lines)).encode()
    server.replies.append(Raw([bytes([byte]) for byte in body]))
    assert (await ask(server.provider(protocol))).text == text


async def test_a_stream_that_ends_early_is_retryable_wherever_it_ends(server, protocol):
    events = [event for event in events_of(protocol, Reply("Hi", [("a", {"x": 1})])) if event != "[DONE]"]
    body = sse(*events)
    for end in range(0, len(body) - 3, 23):
        server.replies.append(Raw([body[:end]], cut=bool(end % 2)))
        with pytest.raises(ModelError) as raised:
            await ask(server.provider(protocol))
        assert raised.value.retryable


async def test_arguments_cut_by_the_output_limit_are_passed_on_as_they_came(server, protocol):
    arguments = '{"path": "/tm'
    server.replies.append(Reply(calls=[("remove", arguments)], truncated=True))
    response = await ask(server.provider(protocol))
    assert response.truncated
    assert response.calls[0].arguments == arguments


TWO = [("a", {"x": 1}), ("a", {"x": 2})]


@pytest.mark.parametrize(
    "events",
    [
        pytest.param(
            [call("a", '{"x":', id="1"), call("a", '{"x":', id="2"), call(None, "1}", id="1"), call(None, "2}")],
            id="no index",
        ),
        pytest.param(
            [call("a", '{"x":1}', id="1", index=0), call("a", '{"x":2}', id="2", index=0)], id="index always 0"
        ),
        pytest.param(
            [
                call("a", "", index=1),
                call("a", "", index=2),
                call(None, '{"x":2}', index=2),
                call(None, '{"x":1}', index=1),
            ],
            id="from 1, interleaved",
        ),
        pytest.param([call("a", '{"x":1}', id=""), call("a", '{"x":2}', id="")], id="neither id nor index"),
        pytest.param([call("a", '{"x":1}', id="0", index=0), call("a", '{"x":2}', id="0", index=1)], id="one id"),
        pytest.param(
            [call("a", '{"x":1}', id="0", index=0), call("a", "", id="0", index=0), call(None, '{"x":2}', index=0)],
            id="one id and one index",
        ),
        pytest.param(
            [
                call("a", '{"x"', id="1", index=0),
                call("a", ":1}", id="1", index=0),
                call("a", {"x": 2}, id="2", index=1),
            ],
            id="name repeated, object arguments",
        ),
        pytest.param(
            [
                call("a", '{"x"', id="1", index=0),
                call("", ":1}", id="9", index=0),
                call("a", '{"x":2}', id="2", index=1),
            ],
            id="a new id on each piece",
        ),
    ],
)
async def test_two_calls_stay_two_however_they_are_numbered(server, events):
    assert parsed_calls(await read(server, *events, chunk("stop"), "[DONE]")) == TWO


async def test_a_nested_object_is_not_taken_for_a_second_call(server):
    pieces = [call("a", text, id="0", index=0) for text in ('{"x":', '{"y":1}', "}")]
    assert parsed_calls(await read(server, *pieces, "[DONE]")) == [("a", {"x": {"y": 1}})]


async def test_odd_but_harmless_chunks_are_read(server):
    usage = {"prompt_tokens": 9, "completion_tokens": 2, "prompt_cache_hit_tokens": 4}
    response = await read(
        server,
        {"choices": None, "usage": {"prompt_tokens": 9, "completion_tokens": 1}, "error": None},
        {"choices": [{"delta": None}]},
        chunk(reasoning="Hm", reasoning_content="Hm"),
        chunk(content=[{"type": "text", "text": "I "}]),
        chunk(refusal="cannot"),
        chunk("length"),
        {"choices": [{"finish_reason": "stop", "usage": usage}]},
    )
    assert (response.text, response.thinking, response.truncated) == ("I cannot", "Hm", True)
    assert response.usage == Usage(9, 2, cache_read_tokens=4)


@pytest.mark.parametrize(
    "ending",
    [
        sse(chunk("stop"), {"error": {"message": "boom", "code": 502}}, "[DONE]"),
        sse({"choices": [{"error": {"message": "boom"}, "finish_reason": "error"}]}, "[DONE]"),
        sse({"error": "boom"}),
        'event: error\ndata: {"message": "boom"}\n\n',
        'error: {"code": 500, "message": "boom"}\n\n' + sse("[DONE]"),
    ],
)
async def test_an_error_inside_a_stream_wins(server, ending):
    server.replies.append(Raw([sse(chunk(content="Hi")), ending]))
    with pytest.raises(ModelError, match="boom") as raised:
        await ask(server.provider("chat"))
    assert raised.value.retryable


@pytest.mark.parametrize(
    "events",
    [
        [chunk(content="Hi"), chunk("error")],
        [{"choices": [{"finish_reason": "stop", "native_finish_reason": "MALFORMED_FUNCTION_CALL"}]}],
        [],
    ],
)
async def test_a_failed_or_empty_generation_is_retryable(server, events):
    with pytest.raises(ModelError) as raised:
        await read(server, *events, "[DONE]")
    assert raised.value.retryable


@pytest.mark.parametrize(
    ("events", "estimate"),
    [(["[DONE]"], 5000), ([chunk("stop")], 5000), ([{**chunk("stop"), "usage": {"prompt_tokens": 5000}}], 10)],
)
async def test_an_empty_reply_to_a_long_prompt_is_an_overflow_on_a_local_server(server, events, estimate):
    with pytest.raises(ModelError) as raised:
        await read(server, *events, estimated_tokens=estimate)
    assert raised.value.overflow


async def test_an_empty_reply_to_a_prompt_that_fits_is_just_empty(server):
    server.default = Reply()
    assert (await ask(server.provider("chat", context_window=8000), estimated_tokens=5000)).text == ""


async def test_no_room_for_a_single_token_is_an_overflow(server):
    with pytest.raises(ModelError) as raised:
        await read(server, chunk("length"), "[DONE]")
    assert raised.value.overflow


@pytest.mark.parametrize(
    ("protocol", "body"),
    [
        ("chat", {"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]}),
        ("responses", streams.response_object(Reply("Hi"), {}, 1)),
        ("anthropic", {"type": "message", "content": [{"type": "text", "text": "Hi"}], "stop_reason": "end_turn"}),
    ],
)
async def test_a_server_that_does_not_stream_is_read_too(server, protocol, body):
    server.replies.append(Raw([json.dumps(body, indent=1)], headers={"content-type": "application/json"}))
    assert (await ask(server.provider(protocol))).text == "Hi"


@pytest.mark.parametrize("body", ["<html>Sign in</html>", "data: 7\n\n", "data: {oops\n\n"])
async def test_another_kind_of_server_is_named_as_such(server, protocol, body):
    server.replies.append(Raw([body]))
    with pytest.raises(ModelError, match=f"not in the {protocol} protocol"):
        await ask(server.provider(protocol))


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
async def test_reasoning_goes_back_in_the_field_it_came_in(server, field):
    response = await read(server, chunk(**{field: "Hm"}), call("a", "{}"), "[DONE]")
    await ask(server.provider("chat"), after(response))
    assert {key: value for key, value in server.last["messages"][1].items() if "reason" in key} == {field: "Hm"}


async def test_reasoning_details_are_joined_and_encrypted_ones_keep_their_call(server):
    sealed = {"type": "reasoning.encrypted", "data": "opaque", "id": "tool_a_1", "index": 0}
    pieces = [{"text": "H"}, {"text": "m"}, {"signature": "sig"}]
    response = await read(
        server,
        *(chunk(reasoning_details=[{"type": "reasoning.text", "index": 0, **piece}]) for piece in pieces),
        chunk(reasoning_details=[sealed]),
        call("a", "{}", id="tool_a_1", index=0),
        "[DONE]",
    )
    assert response.thinking == "Hm"
    await ask(server.provider("chat"), after(response, after(response)))
    turn = server.last["messages"][1]
    assert turn["reasoning_details"] == [
        {"type": "reasoning.text", "index": 0, "text": "Hm", "signature": "sig"},
        sealed,
    ]
    assert turn["tool_calls"][0]["id"] == "tool_a_1"


@pytest.mark.parametrize("index", [{}, {"index": 0}, {"index": 1}])
@pytest.mark.parametrize("order", [1, -1])
async def test_a_gemini_signature_that_comes_alone_stays_with_its_call(server, index, order):
    extra = {"google": {"thought_signature": "opaque"}}
    events = [call("a", "{}", index=0), chunk(tool_calls=[{"extra_content": extra, **index}])][::order]
    response = await read(server, *events, "[DONE]")
    assert parsed_calls(response) == [("a", {})]
    assert response.native["extra_content"] == {"0": extra}


async def test_anthropic_usage_counts_the_cache_and_takes_the_latest_figures(server):
    first = {"input_tokens": 5, "cache_read_input_tokens": 100, "cache_creation_input_tokens": 20, "output_tokens": 1}
    response = await read(
        server,
        {"type": "message_start", "message": {"usage": first}},
        {"type": "message_delta", "delta": {}, "usage": {"input_tokens": None, "output_tokens": 7}},
        {"type": "message_stop"},
        protocol="anthropic",
    )
    assert response.usage == Usage(125, 7, cache_read_tokens=100, cache_write_tokens=20)


async def test_anthropic_blocks_go_back_in_order_without_unsigned_or_blank_ones(server):
    signed = {"type": "thinking", "thinking": "", "signature": signature("m", "")}
    redacted = {"type": "redacted_thinking", "data": "opaque"}
    text = {"type": "text", "text": "Looking"}
    blocks = [signed, text, {"type": "thinking", "thinking": "unsigned"}, redacted, {"type": "text", "text": "\n"}]
    blocks.append({"type": "tool_use", "id": "t", "name": "a", "input": {"x": 1}})
    starts = [{"type": "content_block_start", "index": at, "content_block": block} for at, block in enumerate(blocks)]
    response = await read(server, *starts, {"type": "message_stop"}, protocol="anthropic")
    await ask(server.provider("anthropic"), after(response))
    assert server.last["messages"][1]["content"] == [signed, text, redacted, {**blocks[-1], "id": "call_1_0"}]


@pytest.mark.parametrize(("reason", "overflow"), [("refusal", False), ("model_context_window_exceeded", True)])
async def test_an_anthropic_stop_with_nothing_said_is_an_error(server, reason, overflow):
    stop = {"type": "message_delta", "delta": {"stop_reason": reason}}
    with pytest.raises(ModelError) as raised:
        await read(server, stop, {"type": "message_stop"}, protocol="anthropic")
    assert (raised.value.retryable, raised.value.overflow) == (False, overflow)


@pytest.mark.parametrize("where", ["item", "final", "no final output"])
async def test_encrypted_reasoning_is_found_in_either_event(server, where):
    whole = streams.response_object(
        Reply("Hi", thinking="Hm"), {"model": "m", "include": ["reasoning.encrypted_content"]}, 1
    )
    reasoning, message = whole["output"]
    bare = {**reasoning, "encrypted_content": None}
    output = {"item": [bare, message], "final": [reasoning, message], "no final output": []}[where]
    response = await read(
        server,
        {"type": "response.output_item.done", "item": bare if where == "final" else reasoning},
        {"type": "response.output_item.done", "item": message},
        {"type": "response.completed", "response": {**whole, "output": output}},
        protocol="responses",
    )
    await ask(server.provider("responses"), after(response))
    assert server.last["input"][1] == reasoning
    assert server.last["input"][2]["phase"] == "final_answer"
