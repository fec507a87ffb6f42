"""What an error means, and that it never shows the key."""

import asyncio
import json
import logging
import socket
import time
import traceback
from email.utils import formatdate

import pytest

from repertory.actors import ModelError, Request, RetryPolicy, UnknownModel
from repertory.extensions import OpenAIChat
from support.fake_models import HELLO, PROTOCOLS, Raw, Reply, ask, error, sse, streams

KEY = "sk-very/secret+0123456789"


async def failure(server, reply, protocol="chat", **options):
    server.default = reply
    with pytest.raises(ModelError) as raised:
        await ask(server.provider(protocol, **options))
    return raised.value


@pytest.mark.parametrize(
    ("reply", "retryable"),
    [
        *((error(status, "Try later"), True) for status in (408, 409, 429, 500, 503, 529)),
        *((error(status, "No", code=None), False) for status in (400, 401, 402, 403, 404, 422)),
        (error(400, "Failed to call a function. Please adjust your prompt.", code="tool_use_failed"), True),
        (error(400, "max_tokens: 64000 > 8192, which is the maximum allowed number of output tokens"), False),
        (error(429, "Rate limit reached: input tokens per minute exceed the limit"), True),
        (Raw(["<html>Bad gateway</html>"], 502), True),
        (error(500, "No", {"x-should-retry": "false"}), False),
        (error(400, "Yes", {"x-should-retry": "true"}), True),
        (error(402, "Soon", {"retry-after": "1"}), True),
        (error(429, "Check your plan and billing details: insufficient_quota", code=429), True),
        (error(429, "No", type="insufficient_quota"), False),
        (error(429, "No", code="credit_balance_exhausted"), False),
        (error(429, "No", code="project_spend_limit_exceeded"), False),
        (error(429, "No", details={"error_code": "enforced_spend_limit_reached"}), False),
        (Raw([sse({"type": "error", "error": {"type": "overloaded_error", "message": "Busy"}})]), True),
        (Raw([sse({"type": "error", "error": {"type": "invalid_request_error", "message": "No"}})]), False),
        (Raw([sse({"type": "error", "error": {"type": "billing_error", "message": "No"}})]), False),
    ],
)
async def test_only_passing_troubles_are_retryable(server, reply, retryable):
    raised = await failure(server, reply, "anthropic")
    assert (raised.retryable, raised.overflow) == (retryable, False)


@pytest.mark.parametrize(
    ("code", "retryable", "overflow"),
    [
        ("server_error", True, False),
        ("data_residency_mismatch", False, False),
        ("invalid_prompt", False, False),
        ("context_length_exceeded", False, True),
    ],
)
async def test_a_failed_response_goes_by_its_code(server, code, retryable, overflow):
    event = {"type": "response.failed", "response": {"error": {"code": code, "message": "Failed"}}}
    raised = await failure(server, Raw([sse(event)]), "responses")
    assert (raised.retryable, raised.overflow) == (retryable, overflow)


@pytest.mark.parametrize(
    ("reply", "seconds"),
    [
        (error(429, "Wait", {"retry-after-ms": "1500", "retry-after": "9"}), 1.5),
        (error(429, "Wait", {"retry-after": "9"}), 9),
        (Raw([json.dumps([{"error": {"code": 429, "details": [{"retryDelay": "48s"}]}}])], 429), 48),
        (error(429, "Rate limit reached. Please try again in 45s. Visit us."), 45),
        (error(429, "Please try again in 1m30.5s.", {"retry-after": "0"}), 90.5),
        (error(429, "Please retry after 20 seconds"), 20),
        (error(429, "Try again in 250ms"), 0.25),
        *((error(429, "Wait", {"retry-after": odd}), None) for odd in ("soon", "nan", "inf", "-1")),
    ],
)
async def test_the_delay_is_read_from_wherever_it_is_given(server, reply, seconds):
    assert (await failure(server, reply)).retry_after == seconds


async def test_a_delay_of_zero_still_backs_off(server):
    asked = (await failure(server, error(503, "Wait", {"retry-after": "0"}))).retry_after
    assert [RetryPolicy(jitter=0).backoff(failures, asked) for failures in (1, 2, 3)] == [1, 2, 4]


async def test_the_delay_may_be_a_date(server):
    reply = error(503, "Wait", {"retry-after": formatdate(time.time() + 3600, usegmt=True)})
    assert (await failure(server, reply)).retry_after == pytest.approx(3600, abs=60)


@pytest.mark.parametrize(
    "reply",
    [
        error(413, "Too big", type="request_too_large"),
        error(400, "input length and `max_tokens` exceed context limit: 190000 + 32000 > 200000"),
        error(400, "request exceeds the available context size", type="exceed_context_size_error"),
        error(400, "<400> InternalError.Algo.InvalidParameter: Range of input length should be [1, 3000]"),
        error(400, "text too long: max tokens 8192"),
        error(422, "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4096."),
        error(400, "The number of tokens in the prompt is greater than what this deployment allows"),
        error(400, "Prompt 超长"),
        error(400, "The input token count is 40000 but model only supports up to 32768."),
        error(400, "The prompt (length 9000) is longer than the maximum model length. Count the image tokens too."),
        error(400, "Total tokens of image and text exceed max message tokens."),
        error(400, "Context length exceeded: messages and tools take 9000 of 8192"),
        error(400, "Prompt has 5,000 tokens, but the configured context size is 4,096 tokens"),
        error(400, "Input exceeds the model's context size"),
        error(400, "max_tokens must be at least 1, got -523."),
        error(500, "Context size has been exceeded."),
        Raw([json.dumps([{"error": {"message": "The input exceeds the maximum number of tokens allowed"}}])], 400),
        error(400, "Please reduce the length of the messages or completion."),
        Raw([json.dumps({"error": "This model's maximum prompt length is 131072"})], 400),
        error(400, "Provider returned error", metadata={"raw": '{"error": {"message": "prompt is too long"}}'}),
    ],
)
async def test_an_overflow_is_told_from_other_errors(server, reply):
    raised = await failure(server, reply)
    assert (raised.overflow, raised.retryable) == (True, False)


@pytest.mark.parametrize(
    "said",
    [
        "The maximum tokens you requested exceeds the model limit of 4096.",
        "Range of max_tokens should be [1, 8192]",
        "messages: the image's length exceeds the maximum of 5 MB",
        "Invalid 'messages': array length must be at most 2048",
        "The input tokens exceed your quota",
    ],
)
async def test_another_limit_is_no_overflow(server, said):
    assert not (await failure(server, error(400, said))).overflow


@pytest.mark.parametrize(
    "reply",
    [
        error(404, "The model `m` does not exist or you do not have access to it.", code="model_not_found"),
        error(404, "model: m", type="not_found_error"),
        error(404, "model 'm' not found"),
        error(404, "models/m is not found for API version v1main"),
        error(400, "m is not a valid model ID"),
    ],
)
async def test_an_unknown_model_gets_one_line_with_the_fix(server, reply):
    raised = await failure(server, reply)
    assert isinstance(raised, UnknownModel)
    assert "has no model 'm'. Name one that it serves in Agent(model=...)" in str(raised)


async def test_a_wrong_path_is_blamed_on_base_url(server):
    with pytest.raises(ModelError, match=r"Check base_url: requests go to http://127.0.0.1:\d+/chat/completions"):
        await ask(OpenAIChat(server.url))


async def test_a_server_that_is_down_is_named():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}/v1"
        with pytest.raises(ModelError, match=f"{url}: Cannot connect") as raised:
            await ask(OpenAIChat(url))
    assert raised.value.retryable


@pytest.mark.parametrize(
    "reply",
    [
        error(401, f"Incorrect API key:\n\x1b[31m{KEY}, or sk-very****6789. Header: gateway-password"),
        error(404, f"The model m does not exist for {KEY}"),
        error(500, "x" * 590 + KEY),
        Raw([f'{{"detail": "{KEY}'.replace("/", r"\/")], 400),
        Raw([sse({"error": {"message": KEY}})]),
        Raw([f"data: {KEY}\n\n"]),
    ],
)
async def test_a_key_that_the_server_echoes_is_shown_nowhere(server, protocol, reply, caplog):
    caplog.set_level(logging.DEBUG)
    options = {"api_key": KEY, "headers": {"X-Gateway-Auth": "Bearer gateway-password"}}
    raised = await failure(server, reply, protocol, **options)
    assert KEY in str(server.requests[0].headers)
    assert str(raised).isprintable()
    assert raised.__context__ is raised.__cause__ is None
    shown = caplog.text + "".join(traceback.format_exception(raised)) + repr(server.provider(protocol, **options))
    assert not any(piece in shown for piece in ("sk-very", "secret+", "gateway-password"))


async def test_a_refused_key_names_its_variable(server, protocol):
    variable = "ANTHROPIC_API_KEY" if protocol == "anthropic" else "OPENAI_API_KEY"
    assert f"Set {variable}" in str(await failure(server, error(401, "Who?"), protocol, key_variable=variable))


async def test_a_key_is_trimmed_and_a_damaged_one_is_not_sent_or_shown(server):
    await ask(server.provider("chat", api_key=f" {KEY}\r\n"))
    assert server.requests[0].headers["authorization"] == f"Bearer {KEY}"
    raised = await failure(server, Reply("ok"), api_key="sk-very\nsecret")
    assert "line break" in str(raised)
    assert "secret" not in str(raised)
    assert len(server.requests) == 1


async def test_a_missing_key_is_named_before_anything_is_sent(server, protocol, monkeypatch):
    monkeypatch.setattr(PROTOCOLS[protocol], "_vendor_url", server.url)
    with pytest.raises(ModelError, match=r"^No API key: set the environment variable \w+_API_KEY, or pass api_key.$"):
        await ask(PROTOCOLS[protocol](server.url))
    assert server.requests == []


async def test_keep_alives_are_not_progress(server, protocol):
    raised = await failure(server, Reply("Hi", stall=True), protocol, stall_timeout=0.1)
    assert raised.retryable
    assert "no progress for 0.1 s" in str(raised)


async def test_a_model_may_think_behind_keep_alives_but_not_for_ever(server, protocol):
    async def thinking(seconds):
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            yield streams.KEEP_ALIVES[protocol]
            await asyncio.sleep(0.005)
        yield sse(*filter(None, getattr(streams, protocol)(Reply("Hi"), server.last, 1)))

    server.default = Raw(thinking(0.7))
    assert (await ask(server.provider(protocol, stall_timeout=0.5))).text == "Hi"
    assert (await failure(server, Raw(thinking(600)), protocol, stall_timeout=0.03)).retryable


@pytest.mark.parametrize(
    ("piece", "status", "said"),
    [
        (sse({"choices": [{"delta": {"content": "and so on " * 10_000}}]}), 200, "4,000,000 characters"),
        ("x" * 100_000, 200, "24 MiB"),
        ("x" * 100_000, 400, "answered 400"),
    ],
    ids=["text", "line", "error"],
)
async def test_an_endless_body_is_refused(server, piece, status, said):
    async def endless():
        for _ in range(500):
            yield piece
        await asyncio.Event().wait()

    raised = await failure(server, Raw(endless(), status))
    assert (said in str(raised), raised.retryable) == (True, False)


async def test_a_server_that_never_answers_meets_the_deadline(server):
    assert "no progress" in str(await failure(server, lambda request: asyncio.Event().wait(), stall_timeout=0.05))


async def test_a_slow_stream_may_outlast_the_deadline(server):
    server.default = Reply(["."] * 60, pace=0.02)
    replies = await asyncio.gather(*(ask(server.provider(name, stall_timeout=1)) for name in PROTOCOLS))
    assert [reply.text for reply in replies] == ["." * 60] * 3


async def test_a_reply_does_not_wait_for_a_body_that_never_ends(server):
    async def chunks():
        yield sse({"choices": [{"delta": {"content": "Hi"}}]}, "[DONE]")
        await asyncio.Event().wait()

    server.default = Raw(chunks())
    assert (await ask(server.provider("chat"))).text == "Hi"


@pytest.mark.parametrize(("drop_reused", "connections"), [(False, 1), (True, 3)])
async def test_connections_are_reused_and_a_dropped_one_costs_no_error(server, protocol, drop_reused, connections):
    server.drop_reused, provider = drop_reused, server.provider(protocol)
    for _ in range(3):
        assert (await provider.generate(Request("m", HELLO), lambda *_: None)).text == "ok"
    await provider.close()
    assert server.connections == connections
