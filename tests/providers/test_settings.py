"""An agent's settings and its list of models, through a harness."""

from dataclasses import dataclass

import pytest

from repertory.actors import Agent, CompactionPolicy, Extension, Harness, InvalidInput, ModelError, RetryPolicy, tool
from repertory.extensions import Price, Scripted
from support.fake_models import FakeModels, Raw, Reply, error, sse


@tool
async def look(word: str = "") -> str:
    """Looks a word up."""
    return "found"


@dataclass
class City:
    name: str
    river: str | None = None


def harness_of(agent, **providers):
    return Harness(
        "memory:",
        providers=providers,
        extensions=[Extension("test", tools=[look])],
        agent=agent,
        retry=RetryPolicy(retries=1, delay=0),
        compaction=CompactionPolicy(keep_tokens=1),
    )


async def responses_in(chat):
    return [(each.data["model"], each.error) async for each in chat.entries() if each.kind == "assistant"]


async def test_settings_reach_the_server_and_a_forced_call_holds_for_one_response(server, protocol):
    server.replies.append(Reply(calls=[("look", {})]))
    agent = Agent(
        "p/claude-haiku-4-5",
        temperature=0.2,
        tool_choice="look",
        parallel_calls=False,
        vendor_fields={"p": {"top_k": 1, "user": "ada"}, "p/claude-haiku-4-5": {"top_k": 2}, "p/other": {"top_k": 3}},
    )
    async with harness_of(agent, p=server.provider(protocol, extra_body={"temperature": 1})) as harness:
        assert (await (await harness.root()).ask("Hello")).text == "ok"
    first, second = (each.body for each in server.requests)
    assert (first["temperature"], first["top_k"], first["user"]) == (0.2, 2, "ada")
    assert (first["tool_choice"], second.get("tool_choice"), second.get("parallel_tool_calls")) == {
        "chat": ({"type": "function", "function": {"name": "look"}}, None, False),
        "responses": ({"type": "function", "name": "look"}, None, False),
        "anthropic": (
            {"type": "tool", "name": "look", "disable_parallel_tool_use": True},
            {"type": "auto", "disable_parallel_tool_use": True},
            None,
        ),
    }[protocol]


async def test_a_vendors_tools_join_ours(server, protocol):
    provider = server.provider(protocol, extra_body={"tools": [{"type": "web_search"}]})
    async with harness_of(Agent("p/m", vendor_fields={"p": {"tools": [{"type": "code"}]}}), p=provider) as harness:
        await (await harness.root()).ask("Hello")
    ours, *theirs = server.last["tools"]
    assert (ours.get("function", ours)["name"], [each["type"] for each in theirs]) == ("look", ["web_search", "code"])


async def test_an_output_type_goes_as_native_output_until_the_server_refuses_it(server, protocol):
    server.default = Reply('<think>A "city", so {}.</think>\n```json\n{"name": "北京"}\n```')
    server.replies.append(error(400, "Invalid schema for the output format."))
    model = "claude-haiku-4-5" if protocol == "anthropic" else "gpt-4o"
    async with harness_of(Agent(f"p/{model}", output=City), p=server.provider(protocol)) as harness:
        assert (await (await harness.root()).ask("Where?")).parse(City) == City("北京")
    forms = [
        each.body.get("response_format", {}).get("json_schema")
        or (each.body.get("text") or each.body.get("output_config", {})).get("format")
        for each in server.requests
    ]
    assert forms[1] is None
    assert forms[0]["schema"]["additionalProperties"] is False
    assert forms[0]["schema"]["required"] == (["name"] if protocol == "anthropic" else ["name", "river"])


async def test_a_schema_is_shown_in_its_own_script():
    model = Scripted(lambda request: '"北京"' if "城市" in request.system else "{")
    async with harness_of(Agent("p/m", output={"type": "string", "title": "城市"}), p=model) as harness:
        assert (await (await harness.root()).ask("Where?")).text == '"北京"'


REFUSAL = Raw([sse({"choices": [{"delta": {"refusal": "I cannot help."}, "finish_reason": "stop"}]}, "[DONE]")])


@pytest.mark.parametrize(
    "failure", [error(503, "Down"), error(429, "Slow down", {"retry-after": "50"}), error(401, "No"), REFUSAL]
)
async def test_a_run_moves_on_to_the_next_model_and_pays_its_price(server, failure):
    server.default = failure
    async with FakeModels(Reply(calls=[("look", {})])) as spare:
        providers = {"a": server.provider("chat"), "b": spare.provider("anthropic", prices=Price(0, 1000))}
        async with harness_of(Agent(["a/first", "b/second"]), **providers) as harness:
            chat = await harness.root()
            assert [(await chat.ask(text)).text for text in ("One", "Two")] == ["ok", "ok"]
            failed, answered = ("a/first", "model_error"), ("b/second", None)
            assert await responses_in(chat) == [failed, answered, answered, failed, answered]
            assert (await chat.info()).usage.cost == pytest.approx(0.03)


async def test_a_round_of_the_list_is_one_retry_if_any_model_may_recover():
    def fail(request):
        raise ModelError("No.", retryable=request.model == "busy")

    async with harness_of(Agent(["p/busy", "p/gone"]), p=Scripted(fail)) as harness:
        chat = await harness.root()
        assert (await (await chat.submit("Hello")).wait()).reason == "model_error"
        assert [model for model, _ in await responses_in(chat)] == ["p/busy", "p/gone"] * 2


async def test_summaries_have_models_of_their_own():
    def reply(request):
        if request.model == "down":
            raise ModelError("Down.", retryable=True)
        return f"{request.model} at {request.temperature}"

    agent = Agent("p/large", temperature=1, summary_model=["p/down", "p/small"])
    async with harness_of(agent, p=Scripted(reply)) as harness:
        chat = await harness.root()
        assert [(await chat.ask(text)).text for text in ("One", "Two")] == ["large at 1"] * 2
        await (await chat.compact()).wait()
        assert [each.text async for each in chat.entries() if each.kind == "compaction"] == ["small at None"]


@pytest.mark.parametrize(
    "fields",
    [{"model": []}, {"model": ["a/b", "c"]}, {"temperature": -1}, {"tool_choice": 1}, {"vendor_fields": {"top_p": 1}}],
)
def test_a_wrong_setting_is_refused(fields):
    with pytest.raises(InvalidInput):
        Agent(**fields)


@pytest.mark.parametrize("fields", [{"tool_choice": "lok"}, {"vendor_fields": {"lok": {"top_p": 1}}}])
async def test_a_setting_that_names_nothing_is_not_passed_over(fields):
    async with harness_of(Agent("p/m", **fields), p=Scripted(lambda request: "ok")) as harness:
        assert "'lok'" in (await (await (await harness.root()).submit("Hello")).wait()).detail
