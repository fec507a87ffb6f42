"""What a server adds of its own, and changes of tools, through a harness."""

import pytest

from repertory.actors import Agent, Extension, Harness, tool
from repertory.extensions import Price
from support.fake_models import Raw, Reply, anthropic_blocks, ask, error, sse

SEARCH = {"type": "server_tool_use", "id": "srv_1", "name": "web_search", "input": {"query": "tides"}}
STREAMED_SEARCH = [SEARCH | {"input": {}}, {"type": "input_json_delta", "partial_json": '{"query": "tides"}'}]
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srv_1", "content": []}
CITATION = {"type": "web_search_result_location", "url": "https://example.com", "cited_text": "At six"}
CITED = {"type": "text", "text": "At six.", "citations": [CITATION]}
STREAMED_CITED = [
    {"type": "text", "text": ""},
    {"type": "citations_delta", "citation": CITATION},
    {"type": "text_delta", "text": "At six."},
]
FALLBACK = {"type": "fallback", "from": {"model": "asked"}, "to": {"model": "spare"}}


def pay_block(cents):
    return {"type": "tool_use", "id": f"toolu_{cents}", "name": "pay", "input": {"cents": cents}}


def claude(*blocks, **ending):
    return Raw([anthropic_blocks(*blocks, **ending)])


@pytest.fixture
def paid():
    return []


@pytest.fixture
def harness_for(server, tmp_path, paid):
    @tool
    async def pay(cents: int) -> str:
        """Pays."""
        paid.append(cents)
        return "paid"

    @tool
    async def refund() -> str:
        """Refunds."""
        return "refunded"

    def build(protocol="anthropic", model="asked", **options):
        providers = {"p": server.provider(protocol, **options), "other": server.provider("chat")}
        extensions = [Extension("test", tools=[pay, refund])]
        return Harness(tmp_path / "agents.db", providers=providers, extensions=extensions, agent=Agent(f"p/{model}"))

    return build


def said_by_model(server):
    return [block for turn in server.last["messages"] if turn["role"] == "assistant" for block in turn["content"]]


async def test_a_paused_turn_goes_on_and_its_parts_go_back_whole(server, harness_for):
    server.replies += [claude(STREAMED_SEARCH, stop="pause_turn"), claude(FOUND, STREAMED_CITED)]
    async with harness_for() as harness:
        answer = await (await harness.root()).ask("When is the tide?")
        assert (answer.text, answer.truncated) == ("At six.", False)
        assert server.last["messages"][-1] == {"role": "assistant", "content": [SEARCH]}
    async with harness_for() as harness:
        chat = await harness.root()
        await chat.ask("Thanks.")
        assert said_by_model(server) == [SEARCH, FOUND, CITED]
        await chat.configure(model="other/m")
        await chat.ask("And you?")
        assert "srv_1" not in str(server.last)
    assert server.refusals == []


@pytest.mark.parametrize("models", [["p/asked"], ["p/asked", "other/m"]])
async def test_a_pause_that_is_never_resumed_fails_no_later_request(server, harness_for, models):
    server.replies += [claude(SEARCH, stop="pause_turn"), error(401, "No.")]
    async with harness_for() as harness:
        chat = await harness.root()
        await chat.configure(model=models)
        assert (await (await chat.submit("When?")).wait()).status == ("done" if models[1:] else "unanswered")
        assert (await chat.ask("Hello?")).text == "ok"
    assert server.refusals == []


async def test_parts_that_the_server_no_longer_takes_cost_one_refusal(server, harness_for):
    summary = [{"type": "compaction", "content": None}, {"type": "compaction_delta", "content": "So far"}]
    server.replies.append(claude(summary))
    server.default = lambda request: error(400, "Huh?") if "So far" in str(request.body) else Reply("ok")
    async with harness_for() as harness:
        chat = await harness.root()
        assert [(await chat.ask(text)).text for text in ("One", "Two", "Three")] == ["", "ok", "ok"]
    assert ["So far" in str(each.body) for each in server.requests] == [False, True, False, False]


async def test_calls_before_a_fallback_block_do_not_run(server, harness_for, paid):
    server.replies.append(claude(pay_block(1), SEARCH, FALLBACK, pay_block(2), stop="tool_use"))
    async with harness_for(prices={"asked": Price(0, 0), "spare": Price(0, 1000)}) as harness:
        chat = await harness.root()
        await chat.ask("Pay.")
        first = await anext(each async for each in chat.entries() if each.kind == "assistant")
    assert (paid, first.data["model"], first.data["usage"]["cost"]) == ([2], "p/spare", 0.01)
    assert [block["type"] for block in said_by_model(server)] == ["fallback", "tool_use"]


@pytest.mark.parametrize("itemized", [False, True])
async def test_usage_summed_over_a_servers_loop_is_not_the_contexts_size(server, harness_for, itemized):
    passes = [{"type": "message", "input_tokens": 3000, "output_tokens": 1}] * 10 if itemized else None
    usage = {"input_tokens": 30_000, "output_tokens": 10, "iterations": passes}
    server.replies.append(claude(SEARCH, FOUND, CITED, usage=usage))
    async with harness_for(context_window=10_000) as harness:
        chat = await harness.root()
        await chat.ask("When? " * 4000)
        assert (await chat.info()).usage.input_tokens == 30_000
        await chat.ask("Thanks.")
    assert len(server.requests) == 2


async def test_unknown_items_annotations_and_an_empty_messages_phase_go_back(server, harness_for):
    def message(phase, text, annotations=()):
        content = [{"type": "output_text", "text": text, "annotations": list(annotations)}]
        return {"type": "message", "role": "assistant", "status": "completed", "phase": phase, "content": content}

    search = {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"type": "search"}}
    outputs = [
        [search, message("commentary", "At six.", [{"type": "url_citation"}]), message("final_answer", "")],
        [{"type": "compaction", "id": "cmp_1", "encrypted_content": "sealed"}],
    ]
    server.replies += [Raw([sse({"type": "response.completed", "response": {"output": each}})]) for each in outputs]
    async with harness_for("responses") as harness:
        chat = await harness.root()
        assert [(await chat.ask(text)).text for text in ("One", "Two", "Three")] == ["At six.", "", "ok"]
    assert [item for item in server.last["input"] if item.get("role") != "user"] == [*outputs[0], *outputs[1]]


async def test_a_change_of_tools_leaves_claudes_prefix_as_it_was(server, harness_for):
    server.default = Reply("ok", thinking="Hm")
    for tools in (["pay"], ["pay", "refund"], ["pay", "refund"], ["refund"]):
        async with harness_for(model="claude-opus-5-5") as harness:
            chat = await harness.root()
            await chat.configure(tools=tools)
            await chat.ask("Well?")
    assert [[each["name"] for each in request.body["tools"]] for request in server.requests] == [["pay"]] * 4
    addition, removal = (turn["content"] for turn in server.last["messages"] if turn["role"] == "system")
    assert [block["tool"]["definition"]["name"] for block in addition] == ["refund"]
    assert removal == [{"type": "tool_removal", "tool": {"type": "tool_reference", "name": "pay"}}]
    assert server.refusals == []


async def test_openai_is_told_of_a_new_tool_and_gets_a_new_list_when_one_goes(server, harness_for):
    async with harness_for("responses", "gpt-6-sol") as harness:
        chat = await harness.root()
        for tools in (["pay"], ["pay", "refund"], ["pay", "refund"], ["refund"]):
            await chat.configure(tools=tools)
            await chat.ask("Well?")
    offered = [
        [[each["name"] for each in holder["tools"]] for holder in (body, *body["input"]) if "tools" in holder]
        for body in (each.body for each in server.requests)
    ]
    assert offered == [[["pay"]], [["pay"], ["refund"]], [["pay"], ["refund"]], [["refund"]]]


async def test_a_reply_with_more_calls_than_a_message_may_hold_goes_back_in_rounds(server, harness_for, paid):
    server.replies.append(Reply(calls=[("pay", {"cents": each}) for each in range(129)]))
    async with harness_for("chat") as harness:
        assert (await (await harness.root()).ask("Pay all.")).text == "ok"
    assert [len(each["tool_calls"]) for each in server.last["messages"] if "tool_calls" in each] == [128, 1]
    assert (len(paid), server.refusals) == (129, [])


async def test_the_container_in_which_the_servers_code_waits_is_named_until_the_turn_ends(server, harness_for):
    running = {"type": "server_tool_use", "id": "srv_1", "name": "code_execution", "input": {"code": "pay(5)"}}
    call = pay_block(5) | {"caller": {"type": "code_execution_20260120", "tool_id": "srv_1"}}
    stream = anthropic_blocks(running, call, stop="tool_use")
    server.replies.append(Raw([stream.replace('"stop_reason"', '"container": {"id": "box_1"}, "stop_reason"')]))
    async with harness_for() as harness:
        chat = await harness.root()
        await chat.ask("Pay.")
        assert (server.last["container"], said_by_model(server)[1]["caller"]) == ("box_1", call["caller"])
        await chat.ask("Thanks.")
    assert ("container" in server.last, server.refusals) == (False, [])


@pytest.mark.parametrize("repeated", ["", "Pay it."])
async def test_claudes_signed_thinking_goes_back_through_litellm(server, harness_for, repeated):
    def thought(text, signature=None):
        return {"thinking_blocks": [{"type": "thinking", "thinking": text, "signature": signature}]}

    call = {"tool_calls": [{"index": 0, "id": "a", "function": {"name": "pay", "arguments": '{"cents": 5}'}}]}
    deltas = [thought("Pay"), thought(" it."), thought(repeated, "signed"), call]
    server.replies.append(Raw([sse(*({"choices": [{"delta": each}]} for each in deltas), "[DONE]")]))
    async with harness_for("chat") as harness:
        await (await harness.root()).ask("Pay.")
    assert server.last["messages"][1]["thinking_blocks"] == thought("Pay it.", "signed")["thinking_blocks"]


async def test_the_fee_for_a_servers_searches_is_counted(server):
    usage = {"input_tokens": 20, "output_tokens": 10}
    calls = [{"type": "web_search_call", "id": kind, "action": {"type": kind}} for kind in ("search", "open_page")]
    said = {"type": "message", "content": [{"type": "output_text", "text": "At six."}]}
    server.replies += [
        claude(STREAMED_CITED, usage=usage | {"server_tool_use": {"web_search_requests": count}}) for count in (0, 3)
    ]
    server.replies += [
        Raw([sse({"type": "response.completed", "response": {"output": output, "usage": usage}})])
        for output in ([said], [*calls, said])
    ]
    for protocol, model, fee in (("anthropic", "claude-sonnet-4-5", 0.03), ("responses", "gpt-5", 0.01)):
        plain, searched = [(await ask(server.provider(protocol), model=model)).usage.cost for _ in range(2)]
        assert searched - plain == pytest.approx(fee)


async def test_a_turn_that_paused_with_only_a_compaction_goes_on(server, harness_for):
    summary = {"type": "compaction", "content": "They asked about tides."}
    server.replies.append(claude(summary, stop="compaction"))
    async with harness_for() as harness:
        assert (await (await harness.root()).ask("When is the tide?")).text == "ok"
    assert (said_by_model(server), server.refusals) == ([summary], [])


async def test_what_a_chat_server_adds_is_stored(server, harness_for):
    ran, reference = {"type": "search", "output": "At six"}, {"type": "reference", "reference_ids": [0]}
    deltas = [{"executed_tools": [ran]}, {"content": [{"type": "text", "text": "At six."}, reference]}]
    sources = {"citations": ["https://example.com"]}
    server.replies.append(Raw([sse(*({"choices": [{"delta": each}], **sources} for each in deltas), "[DONE]")]))
    async with harness_for("chat") as harness:
        chat = await harness.root()
        assert (await chat.ask("When is the tide?")).text == "At six."
        (native,) = [entry.data["native"] async for entry in chat.entries() if entry.kind == "assistant"]
    assert native == {"protocol": "chat", "executed_tools": [ran], "other_content": [reference], **sources}
