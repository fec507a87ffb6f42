"""Whole runs through a harness, against each protocol's strict fake."""

import asyncio
import json

import pytest

from repertory.actors import Agent, CompactionPolicy, Extension, Harness, RetryPolicy, Streamed, tool
from support.fake_models import Reply, error
from support.fake_models.rules import STALE_THINKING

KEY = "sk-secret-0123456789"


@pytest.fixture
def echoed():
    return []


@pytest.fixture
def harness_for(server, tmp_path, echoed):
    @tool
    async def echo(text: str = "") -> str:
        """Says it back."""
        echoed.append(text)
        return text

    @tool
    async def half() -> str:
        """Gives half a surrogate pair."""
        return "half \ud83d"

    def build(protocol, model="m", **options):
        return Harness(
            tmp_path / "agents.db",
            providers={"fake": server.provider(protocol, KEY, **options)},
            extensions=[Extension("test", tools=[echo, half])],
            agent=Agent(model=f"fake/{model}"),
            retry=RetryPolicy(retries=2, delay=0),
            compaction=CompactionPolicy(keep_tokens=20),
        )

    return build


async def entries(chat, kind):
    return [entry async for entry in chat.entries() if entry.kind == kind]


@pytest.mark.parametrize("change", ["compaction", "prompt"])
async def test_signed_thinking_costs_one_refusal_after_its_prefix_changes(server, harness_for, change):
    server.default = Reply("Yes", thinking="Hm")
    async with harness_for("anthropic", "claude-sonnet-5-5") as harness:
        chat = await harness.root()
        await chat.configure(thinking="high", instructions="Be kind.")
        for question in ("A long first question. " * 20, "Second?", "Third?"):
            await chat.ask(question)
        assert server.refusals == []
        if change == "compaction":
            await (await chat.compact()).wait()
        else:
            await chat.configure(instructions="Be brief.")
        assert (await chat.ask("Fourth?")).text == "Yes"
    async with harness_for("anthropic", "claude-sonnet-5-5") as harness:
        chat = await harness.root()
        for instructions in ("Be brief.", "Be exact."):
            await chat.configure(instructions=instructions)
            assert (await chat.ask("More?")).text == "Yes"
        assert [entry.error for entry in await entries(chat, "assistant")] == [None] * 6
    assert server.refusals == [STALE_THINKING]


async def test_a_prompt_appended_as_a_message_keeps_signed_thinking_valid(server, harness_for):
    server.default = Reply("Yes", thinking="Hm")
    async with harness_for("anthropic", "claude-opus-5-5") as harness:
        chat = await harness.root()
        for instructions in ("Be kind.", "Be brief.", "Be brief.", "Be exact."):
            await chat.configure(instructions=instructions)
            await chat.ask("Well?")
    assert server.refusals == []
    assert [message["role"] for message in server.last["messages"]].count("system") == 2


async def test_a_split_surrogate_pair_is_joined_and_a_lone_half_replaced(server, harness_for, protocol):
    server.replies += [Reply(["a\ud83d", "\ude00b"], [("half", {})], pace=0.15), Reply("lone \ud83d")]
    shown = []
    async with harness_for(protocol) as harness:
        harness.subscribe(lambda event: isinstance(event, Streamed) and shown.append(event.text))
        chat = await harness.root()
        assert (await chat.ask("Go")).text == "lone \ufffd"
        await chat.ask("Again")
        assert (await entries(chat, "assistant"))[0].text == "a😀b"
    assert {"a", "a😀b"} & set(shown)
    assert set(shown) <= {"", "a", "😀b", "a😀b", "lone ", "ok"}
    sent = json.dumps(server.last, ensure_ascii=False)
    assert all(text in sent for text in ("a😀b", "half \ufffd", "lone \ufffd"))
    assert server.refusals == []


async def test_bare_thinking_and_an_empty_result_leave_nothing_blank_to_send(server, harness_for, protocol):
    server.replies += [Reply("\n", [("echo", {})], thinking="Hm"), Reply(thinking="Only this")]
    async with harness_for(protocol) as harness:
        chat = await harness.root()
        await (await chat.submit("Go")).wait()
        assert (await chat.ask("Again")).text == "ok"
    assert server.refusals == []


@pytest.mark.parametrize("call_id", ["0", ""])
async def test_calls_with_one_id_or_none_stay_apart(server, harness_for, protocol, echoed, call_id):
    server.replies += [
        Reply(calls=[("echo", {"text": text}) for text in pair], call_id=call_id) for pair in ("ab", "cd")
    ]
    async with harness_for(protocol) as harness:
        chat = await harness.root()
        assert (await chat.ask("Go")).text == "ok"
        assert sorted(entry.text for entry in await entries(chat, "tool_result")) == sorted(echoed) == list("abcd")
    assert server.refusals == []


@pytest.mark.parametrize(("arguments", "truncated"), [('{"text": "a', False), ('{"text": "a', True), ("", True)])
async def test_a_call_that_is_cut_off_does_not_run(server, harness_for, protocol, echoed, arguments, truncated):
    server.replies.append(Reply(calls=[("echo", arguments)], truncated=truncated))
    async with harness_for(protocol) as harness:
        chat = await harness.root()
        assert (await chat.ask("Go")).text == "ok"
        [result] = await entries(chat, "tool_result")
    assert (echoed, result.error, server.refusals) == ([], "invalid_arguments", [])
    assert json.dumps(result.text) in json.dumps(server.last)


async def test_a_stream_of_keep_alives_is_given_up_and_asked_again(server, harness_for, protocol):
    server.replies.append(Reply("Sta", stall=True))
    async with harness_for(protocol, stall_timeout=0.4) as harness:
        chat = await harness.root()
        assert (await chat.ask("Go")).text == "ok"
        failed = (await entries(chat, "assistant"))[0]
    assert (failed.error, "no progress" in failed.text) == ("model_error", True)
    assert server.requests[0].body == server.last


async def test_an_overflow_leads_to_a_summary_and_an_answer(server, harness_for, protocol):
    server.replies += [Reply("Noted"), error(400, "prompt is too long"), Reply("The gist")]
    async with harness_for(protocol) as harness:
        chat = await harness.root()
        await chat.ask("Lengthy. " * 100)
        assert (await chat.ask("And?")).text == "ok"
    assert ("The gist" in json.dumps(server.last), "Lengthy" in json.dumps(server.last)) == (True, False)


async def test_an_unknown_model_ends_the_run_and_an_echoed_key_is_not_stored(server, harness_for, tmp_path):
    server.replies += [error(500, f"Oops: {KEY}"), error(404, f"No model for {KEY}", code="model_not_found")]
    async with harness_for("chat") as harness:
        answer = await (await (await harness.root()).submit("Go")).wait()
    assert answer.reason == "no_model"
    stored = b"".join(file.read_bytes() for file in tmp_path.iterdir() if file.is_file())
    assert b"Oops: [key]" in stored
    assert KEY.encode() not in stored


async def test_a_background_response_is_polled_across_a_restart(server, harness_for, echoed):
    server.replies += [Reply(calls=[("echo", {"text": "a"})], thinking="Hm"), Reply("Done")]
    server.jobs_done = False
    async with harness_for("responses", background=True, poll_interval=0.01) as harness:
        submission = await (await harness.root()).submit("Go")
        await server.received(2)
    server.jobs_done = True
    async with harness_for("responses", background=True, poll_interval=0.01) as harness:
        answer = await asyncio.wait_for((await harness.submission(submission.id)).wait(), 60)
    assert (answer.text, echoed, len(server.jobs), server.refusals) == ("Done", ["a"], 2, [])
