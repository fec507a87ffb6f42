"""Presets, settings, context windows and prices."""

import subprocess
import sys

import pytest

from repertory.actors import ModelError, UnknownModel
from repertory.extensions import Anthropic, OpenAIChat, OpenAIResponses, Price, provider_for
from support.fake_models import Raw, ask, sse


@pytest.mark.parametrize(
    ("model", "kind", "variable"),
    [
        ("openai/gpt-5.5", OpenAIResponses, "OPENAI_API_KEY"),
        ("anthropic/claude-opus-5", Anthropic, "ANTHROPIC_API_KEY"),
        ("openrouter/qwen/qwen3", OpenAIChat, "OPENROUTER_API_KEY"),
        ("gemini/gemini-3-pro", OpenAIChat, "GEMINI_API_KEY"),
    ],
)
async def test_a_hosted_preset_needs_its_own_key_and_sends_it(server, monkeypatch, model, kind, variable):
    with pytest.raises(ModelError, match=f"^No API key: set the environment variable {variable}"):
        provider_for(model)
    monkeypatch.setenv(variable, "the-right-key")
    assert type(provider_for(model)) is kind
    await ask(provider_for(model, server.url + ("" if kind is Anthropic else "/v1/"), key_variable=variable))
    assert "the-right-key" in str(server.requests[0].headers)


@pytest.mark.parametrize("name", ["ollama", "llama.cpp", "openrouter", "my-host"])
async def test_openais_key_goes_to_no_other_preset(server, monkeypatch, name):
    monkeypatch.setenv("OPENAI_API_KEY", "for-openai-only")
    await ask(provider_for(f"{name}/m", f"{server.url}/v1"))
    assert "authorization" not in server.requests[0].headers


@pytest.mark.parametrize("model", ["gpt-5", "ollama/", "olama/qwen3"])
def test_a_mistyped_model_lists_the_presets(model):
    with pytest.raises(UnknownModel, match=r"openai, anthropic, openrouter, gemini, ollama, llama\.cpp"):
        provider_for(model)


def test_the_vendors_variable_gives_the_address(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "http://127.0.0.1:1/")
    assert Anthropic().base_url == provider_for("anthropic/m").base_url == "http://127.0.0.1:1"


async def test_a_query_in_base_url_is_kept(server):
    await ask(OpenAIChat(f"{server.url}/v1?api-version=7"))
    assert server.requests[0].path == "/v1/chat/completions?api-version=7"


async def test_an_escape_in_base_url_is_kept(server):
    with pytest.raises(ModelError, match="404"):
        await ask(OpenAIChat(f"{server.url}/team%2Fone/v1"))
    assert server.requests[0].path == "/team%2Fone/v1/chat/completions"


@pytest.mark.parametrize(
    "url", ["localhost:8080/v1", "http://", "http://me:hush@127.0.0.1", "http://127.0.0.1?key=hush"]
)
def test_a_bad_base_url_fails_at_once_without_being_quoted(url):
    with pytest.raises(ValueError, match="base_url") as raised:
        OpenAIChat(url)
    assert "hush" not in str(raised.value)


def test_an_unknown_option_points_to_extra_body():
    with pytest.raises(TypeError, match=r"no option 'temperature'.*extra_body"):
        OpenAIChat(temperature=0)


def test_context_windows_come_from_the_catalog_unless_given(monkeypatch):
    assert Anthropic().describe("claude-haiku-4-5").context_window == 200_000
    assert provider_for("openrouter/m", api_key="k").describe("anthropic/claude-haiku-4.5").context_window == 200_000
    assert provider_for("gemini/m", api_key="k").describe("gemini-2.5-pro").context_window >= 1_000_000
    assert OpenAIResponses().describe("gpt-5").context_window == 272_000
    assert Anthropic().describe("claude-unheard-of").context_window is None
    assert Anthropic(context_window={"claude-haiku-4-5": 9}).describe("claude-haiku-4-5").context_window == 9
    assert provider_for("llama.cpp/m").describe("gpt-oss-20b").context_window is None
    assert provider_for("ollama/m").describe("qwen3").context_window == 4096
    monkeypatch.setenv("OLLAMA_CONTEXT_LENGTH", "32768")
    assert provider_for("ollama/m").describe("qwen3").context_window == 32768


@pytest.mark.parametrize(
    ("model", "reported", "prices", "cost"),
    [
        ("claude-haiku-4-5", None, {}, 0.6 * 1 + 0.3 * 0.1 + 0.1 * 1.25 + 0.1 * 5),
        ("claude-haiku-4-5", 7.0, {}, 7.0),
        ("claude-haiku-4-5", 7.0, {"claude-haiku-4-5": Price(2, 10, cache_read=1)}, 0.7 * 2 + 0.3 * 1 + 0.1 * 10),
        ("qwen3", None, {}, 0),
    ],
)
async def test_cost_is_the_given_price_or_the_servers_figure_or_the_catalogs(server, model, reported, prices, cost):
    details = {"cached_tokens": 300_000, "cache_write_tokens": 100_000}
    usage = {"prompt_tokens": 10**6, "completion_tokens": 10**5, "prompt_tokens_details": details, "cost": reported}
    server.default = Raw([sse({"choices": [{"delta": {"content": "Hi"}}], "usage": usage}, "[DONE]")])
    assert (await ask(server.provider("chat", prices=prices), model=model)).usage.cost == pytest.approx(cost)


def test_a_model_is_priced_if_its_cost_can_be_known():
    local = "http://127.0.0.1:1/v1"
    assert Anthropic().describe("claude-haiku-4-5").priced
    assert not Anthropic().describe("claude-unheard-of").priced
    assert provider_for("openrouter/m", api_key="k").describe("unheard/of").priced
    assert not OpenAIChat(local).describe("qwen3").priced
    assert OpenAIChat(local, prices=Price(0, 0)).describe("qwen3").priced
    assert [OpenAIChat(local, prices={"a": Price(0, 0)}).describe(name).priced for name in "ab"] == [True, False]


async def test_a_reply_with_no_usage_is_charged_by_an_estimate(server):
    server.default = Raw([sse({"choices": [{"delta": {"content": "word" * 50}}]}, "[DONE]")])
    usage = (await ask(server.provider("chat", prices=Price(1, 10)), estimated_tokens=1000)).usage
    assert (usage.input_tokens, usage.output_tokens, usage.cost) == (1000, 50, pytest.approx(0.0015))


@pytest.mark.parametrize(("own_key", "cost"), [(False, 1), (True, 21)])
async def test_what_a_vendor_bills_behind_openrouter_is_counted(server, own_key, cost):
    usage = {"cost": 1, "is_byok": own_key, "cost_details": {"upstream_inference_cost": 20}}
    server.default = Raw([sse({"choices": [{"delta": {"content": "Hi"}}], "usage": usage}, "[DONE]")])
    assert (await ask(server.provider("chat"))).usage.cost == cost


async def test_the_catalogs_cost_follows_the_service_tier(server):
    usage = {"prompt_tokens": 10**5, "completion_tokens": 10**4}
    server.default = Raw([sse({"choices": [{"delta": {"content": "Hi"}}], "usage": usage}, "[DONE]")])
    for tier, cost in (("auto", 0.225), ("flex", 0.1125), ("priority", 0.45)):
        provider = server.provider("chat", extra_body={"service_tier": tier})
        assert (await ask(provider, model="gpt-5")).usage.cost == pytest.approx(cost)


def test_providers_work_without_the_price_package():
    program = """
import sys
sys.modules["genai_prices"] = None
from repertory.extensions import Anthropic
print(Anthropic().describe("claude-haiku-4-5").context_window)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "None\n"


def test_the_catalog_is_loaded_before_the_first_request_and_not_for_a_local_server():
    program = """
import sys
from repertory.extensions import Anthropic, provider_for
for make in (lambda: provider_for("ollama/m"), Anthropic):
    make()
    print("genai_prices.data" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\nTrue\n"
