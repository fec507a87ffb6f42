"""Replies that no protocol describes."""

import gzip

import pytest

from repertory.actors import ModelError
from support.fake_models import Raw, Reply, ask, sse, streams


def chunk(**choice):
    return {"choices": [choice]}


def reply_with(protocol, count):
    usage = dict.fromkeys(["prompt_tokens", "completion_tokens", "input_tokens", "output_tokens", "cost"], count)
    text = [{"type": "text", "text": "Hi"}]
    return {
        "chat": chunk(delta={"content": "Hi"}, finish_reason="stop"),
        "anthropic": {"type": "message", "content": text},
        "responses": {"object": "response", "status": "completed", "output": [{"type": "message", "content": text}]},
    }[protocol] | {"usage": usage}


@pytest.mark.parametrize(("count", "taken"), [("12", 12), (12.0, 12), (-1, 0), (float("nan"), 0), ([1], 0), (2**99, 0)])
async def test_a_garbled_usage_report_does_not_cost_the_reply(server, protocol, count, taken):
    server.default = Raw([sse(reply_with(protocol, count))])
    response = await ask(server.provider(protocol), model="gpt-4o")
    assert (response.text, response.usage.input_tokens, response.usage.output_tokens) == ("Hi", taken, taken)


async def test_a_whole_message_after_its_pieces_is_not_added_again(server):
    last = chunk(delta={}, message={"content": "Hi"}, finish_reason="stop")
    server.default = Raw([sse(chunk(delta={"content": "Hi"}), last, "[DONE]")])
    assert (await ask(server.provider("chat"))).text == "Hi"


@pytest.mark.parametrize(
    ("protocol", "event", "message"),
    [
        ("chat", chunk(delta={"content": "Half an ans"}, finish_reason="abort"), "stopped with abort"),
        ("chat", chunk(delta={}, finish_reason="tool_calls"), "sent no call"),
        ("chat", chunk(delta={}, finish_reason="something_new"), "unknown reason"),
        ("chat", "[" * 5000, "not in the chat protocol"),
        ("responses", {"object": "response", "status": "completed", "output": [1]}, "not in the responses protocol"),
        ("anthropic", {"type": "message", "stop_reason": "schema_enforcement_failed"}, "schema_enforcement_failed"),
        ("anthropic", chunk(delta={"content": "Hi"}), "another protocol"),
    ],
    ids=["aborted", "no-call", "unknown", "nested", "odd-item", "off-schema", "other-protocol"],
)
async def test_what_is_no_answer_is_asked_for_again(server, protocol, event, message):
    server.default = Raw([sse(event)])
    with pytest.raises(ModelError, match=message) as raised:
        await ask(server.provider(protocol))
    assert raised.value.retryable


async def test_a_body_that_is_compressed_unasked_is_read(server):
    body = gzip.compress(sse(chunk(delta={"content": "Hi"}), "[DONE]").encode())
    server.default = Raw([body], headers={"content-encoding": "gzip"})
    assert (await ask(server.provider("chat"))).text == "Hi"


async def test_a_paused_turn_is_not_taken_for_a_whole_answer(server):
    server.default = Raw([sse(reply_with("anthropic", 1) | {"stop_reason": "pause_turn"})])
    assert (await ask(server.provider("anthropic"))).paused


@pytest.mark.parametrize(
    ("reason", "truncated"),
    [
        *((cut, True) for cut in ("length", "max_tokens", "max_output_tokens", "MAX_TOKENS", "model_length")),
        *((cut, True) for cut in ("content_filter", "refusal", "SAFETY", "RECITATION", "guardrail_intervened")),
        *((unknown, True) for unknown in ("server_timeout", "something_new", "stopped_by_timeout", "tool_limit")),
        *((whole, False) for whole in ("stop", "end_turn", "stop_sequence", "eos", "eos_token", "tool_use")),
    ],
)
async def test_a_reply_that_a_limit_or_a_filter_cut_is_marked(server, protocol, reason, truncated):
    ending = {
        "chat": chunk(delta={"content": "Hi"}, finish_reason=reason),
        "anthropic": {"stop_reason": reason},
        "responses": {"status": "incomplete", "incomplete_details": {"reason": reason}} if truncated else {},
    }[protocol]
    server.default = Raw([sse(reply_with(protocol, 1) | ending)])
    response = await ask(server.provider(protocol))
    assert (response.text, response.truncated) == ("Hi", truncated)


@pytest.mark.parametrize(
    ("protocol", "ending"),
    [
        ("chat", chunk(delta={"content": "Hi"}, finish_reason="stop", native_finish_reason="PROHIBITED_CONTENT")),
        ("responses", {"status": "incomplete"}),
        ("responses", {"output": [{"type": "message", "status": "incomplete", "content": [{"text": "Hi"}]}]}),
    ],
)
async def test_a_cut_that_a_gateway_half_hides_is_marked(server, protocol, ending):
    server.default = Raw([sse(reply_with(protocol, 1) | ending)])
    assert (await ask(server.provider(protocol))).truncated


async def test_a_refusal_gives_the_servers_explanation(server):
    delta = {"stop_reason": "refusal", "stop_details": {"type": "refusal", "explanation": "It is about locks."}}
    server.default = Raw([sse({"type": "message_delta", "delta": delta}, {"type": "message_stop"})])
    with pytest.raises(ModelError, match=r"refused.*It is about locks"):
        await ask(server.provider("anthropic"))


async def test_a_signature_that_comes_twice_is_kept_once(server):
    block = {"type": "thinking", "thinking": "Hm", "signature": "signed"}
    start = {"type": "content_block_start", "index": 0, "content_block": block}
    delta = {"type": "content_block_delta", "index": 0, "delta": {"type": "signature_delta", "signature": "signed"}}
    server.default = Raw([sse(start, delta, {"type": "message_stop"})])
    assert (await ask(server.provider("anthropic"))).native["parts"] == [block]


async def test_a_second_reply_spliced_into_a_stream_is_asked_for_again(server, protocol):
    def opening(serial):
        if protocol == "chat":
            deltas = [{"role": "assistant"}, {"content": "Hi"}]
            return [chunk(delta=delta) | {"id": f"chat{serial}"} for delta in deltas]
        return list(filter(None, getattr(streams, protocol)(Reply("Hi"), {"model": "m"}, serial)))[:3]

    server.default = Raw([sse(*opening(1), *opening(2))])
    with pytest.raises(ModelError, match="second reply") as raised:
        await ask(server.provider(protocol))
    assert raised.value.retryable


async def test_chunks_that_each_have_their_own_id_are_one_reply(server):
    chunks = [chunk(delta={"role": "assistant", "content": each}) | {"id": each} for each in "abcd"]
    server.default = Raw([sse(*chunks, "[DONE]")])
    assert (await ask(server.provider("chat"))).text == "abcd"


async def test_a_whole_json_reply_needs_no_finish_reason(server):
    server.default = Raw(['{"id": "r1", "model": "m-1", "choices": [{"message": {"content": "Hi"}}]}'])
    response = await ask(server.provider("chat"))
    assert (response.text, response.truncated, response.id, response.model) == ("Hi", False, "r1", "m-1")


@pytest.mark.parametrize(
    ("more", "counted"),
    [
        ({"total_tokens": 510}, (100, 410, 0)),
        ({"total_tokens": 140, "cache_read_input_tokens": 30}, (130, 10, 30)),
        ({"num_cached_tokens": 30}, (100, 10, 30)),
        ({"prompt_token_details": {"cached_tokens": 30}}, (100, 10, 30)),
    ],
)
async def test_usage_is_counted_wherever_it_is_reported(server, more, counted):
    usage = {"prompt_tokens": 100, "completion_tokens": 10, **more}
    server.default = Raw([sse(reply_with("chat", 1) | {"usage": usage})])
    read = (await ask(server.provider("chat"))).usage
    assert (read.input_tokens, read.output_tokens, read.cache_read_tokens) == counted
