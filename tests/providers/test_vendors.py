"""Gemini's own API and Bedrock through Pydantic AI, with the vendors' real clients on a loopback server."""

import json
import struct
import zlib

import pytest

from repertory.actors import Agent, Extension, File, Harness, ModelError, RetryPolicy, UnknownModel, tool
from repertory.extensions import Price, PydanticAI, provider_for
from support.fake_models import Raw, ask, error, sse

KEY = "AIza-secret-0123456789"


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("PYDANTIC_AI_NO_VERSION_CHECK", "1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@tool
async def look(word: str) -> str:
    """Looks a word up."""
    return f"{word} is found"


def gemini(server):
    from pydantic_ai.models.google import GoogleModel
    from pydantic_ai.providers.google import GoogleProvider

    def model(name):
        return GoogleModel(name, provider=GoogleProvider(api_key=KEY, base_url=server.url))

    return PydanticAI(model, prices=Price(0, 1000))


def candidate(*parts, finish="STOP"):
    usage = {"promptTokenCount": 20, "candidatesTokenCount": 4, "thoughtsTokenCount": 6}
    content = {"role": "model", "parts": parts}
    return Raw([sse({"candidates": [{"content": content, "finishReason": finish}], "usageMetadata": usage})])


def converse(*events):
    """Amazon's binary framing of a stream."""
    frames = []
    for kind, body in events:
        named = {":event-type": kind, ":message-type": "event", ":content-type": "application/json"}
        headers = b"".join(
            bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
            for name, value in named.items()
        )
        payload = json.dumps(body).encode()
        lengths = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
        frame = lengths + struct.pack(">I", zlib.crc32(lengths)) + headers + payload
        frames.append(frame + struct.pack(">I", zlib.crc32(frame)))
    return Raw(frames, headers={"content-type": "application/vnd.amazon.eventstream"})


def harness_of(path, provider, model):
    agent = Agent(f"p/{model}", instructions="Be brief.", temperature=0.5)
    extensions = [Extension("test", tools=[look])]
    return Harness(path, providers={"p": provider}, extensions=extensions, agent=agent, retry=RetryPolicy(delay=0))


async def test_gemini_calls_a_tool_and_gets_its_signature_back_after_a_restart(server, tmp_path):
    call = {"functionCall": {"name": "look", "args": {"word": "tide"}}, "thoughtSignature": "c2lnbmVk"}
    server.replies += [error(503, "Overloaded.", code=503), candidate(call), candidate({"text": "Cut"}, finish=None)]
    server.replies.append(Raw(["<html>Bad gateway</html>"]))
    server.default = candidate({"text": "At six."})
    for content in (["When?", File(b"%PDF-1.7", "application/pdf")], "Sure?"):
        async with harness_of(tmp_path / "agents.db", gemini(server), "gemini-test") as harness:
            chat = await harness.root()
            assert (await chat.ask(content)).text == "At six."
            usage = (await chat.info()).usage
    assert (len(server.requests), usage.output_tokens, usage.cost) == (6, 40, pytest.approx(0.04))
    question, called, result, *_ = (each["parts"] for each in server.last["contents"])
    assert ("JVBERi0xLjc=" in str(question), called[0]["thoughtSignature"]) == (True, "c2lnbmVk")
    assert "tide is found" in str(result[0]["functionResponse"])
    assert (server.last["generationConfig"]["temperature"], "Be brief." in str(server.last)) == (0.5, True)


async def test_bedrock_is_a_preset_that_takes_awss_own_variables(server, tmp_path, monkeypatch):
    settings = {
        "ENDPOINT_URL": server.url,
        "DEFAULT_REGION": "us-east-1",
        "ACCESS_KEY_ID": "a",
        "SECRET_ACCESS_KEY": "b",
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    usage = ("metadata", {"usage": {"inputTokens": 20, "outputTokens": 10, "totalTokens": 30}})
    server.replies += [
        converse(
            ("contentBlockStart", {"contentBlockIndex": 0, "start": {"toolUse": {"toolUseId": "t", "name": "look"}}}),
            ("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"toolUse": {"input": '{"word": "tide"}'}}}),
            ("messageStop", {"stopReason": "tool_use"}),
            usage,
        ),
        converse(("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": "Cut"}})),
        converse(
            ("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": "At six."}}),
            ("messageStop", {"stopReason": "end_turn"}),
            usage,
        ),
    ]
    model = "us.amazon.nova-pro-v1:0"
    async with harness_of(tmp_path / "agents.db", provider_for(f"bedrock/{model}"), model) as harness:
        assert (await (await harness.root()).ask("When?")).text == "At six."
    _, called, result = (each["content"][0] for each in server.last["messages"])
    assert called["toolUse"]["toolUseId"] == result["toolResult"]["toolUseId"]


@pytest.mark.parametrize(
    ("status", "said", "expected"),
    [
        (429, "Please retry in 48s.", (True, False, ModelError)),
        (400, "The input token count exceeds the maximum number of tokens allowed.", (False, True, ModelError)),
        (401, f"The key {KEY} is wrong.", (False, False, ModelError)),
        (404, "models/gemini-test is not found for API version v1beta", (False, False, UnknownModel)),
    ],
)
async def test_a_vendors_error_keeps_its_meaning_and_loses_the_key(server, status, said, expected):
    server.default = error(status, said, code=status)
    with pytest.raises(ModelError) as raised:
        await ask(gemini(server), model="gemini-test")
    assert (raised.value.retryable, raised.value.overflow, raised.type) == expected
    assert (KEY in str(raised.value), raised.value.status, len(server.requests)) == (False, status, 1)
