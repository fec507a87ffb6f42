import json
from dataclasses import replace

import pytest

from repertory.actors import Block, Call, File, Image, InputRefused, InvalidInput, Message, RequestConflict
from repertory.extensions import Guard, History
from repertory.hosts.client import Client, Forbidden
from repertory.hosts.server import Caller
from repertory.storage import MemoryStorage, verify
from support.agents import make_harness, transcript
from support.servers import serving

CALL = {"id": "c.1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Évora"}'}}
OPENAI = [
    {"role": "system", "content": "Be brief."},
    {
        "role": "user",
        "content": [
            {"type": "text", "text": "Here?"},
            {"type": "image_url", "image_url": {"url": "data:image/png;base64,+/8="}},
            {"type": "file", "file": {"filename": "a.pdf", "file_data": "data:application/pdf;base64,cGRm"}},
        ],
    },
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c.1", "content": "Sun."},
    {"role": "assistant", "content": "It is sunny."},
]
PDF = {"type": "base64", "media_type": "application/pdf", "data": "cGRm"}
ANTHROPIC = {
    "system": "Be brief.",
    "messages": [
        {
            "role": "user",
            "content": [
                {"type": "text", "text": "Here?"},
                {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "+/8="}},
                {"type": "document", "source": PDF, "title": "a.pdf"},
            ],
        },
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "c.1", "name": "weather", "input": {"city": "Évora"}}],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "c.1", "content": [{"type": "text", "text": "Sun."}]}],
        },
        {"role": "assistant", "content": [{"type": "text", "text": "It is sunny."}]},
    ],
}
RESPONSES = {
    "instructions": "Be brief.",
    "input": [
        {
            "role": "user",
            "content": [
                {"type": "input_text", "text": "Here?"},
                {"type": "input_image", "image_url": "data:image/png;base64,+/8="},
                {"type": "input_file", "filename": "a.pdf", "file_data": "data:application/pdf;base64,cGRm"},
            ],
        },
        {"type": "reasoning", "summary": []},
        {"type": "function_call", "call_id": "c.1", **CALL["function"]},
        {"type": "function_call_output", "call_id": "c.1", "output": "Sun."},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "It is sunny."}]},
    ],
}


@pytest.mark.parametrize("saved", [OPENAI, ANTHROPIC, RESPONSES])
def test_each_format_is_written_as_the_others(saved):
    history = History.parse(saved)
    assert (history.to_openai()["messages"], history.to_anthropic()) == (OPENAI, ANTHROPIC)


def test_a_failed_result_with_an_image_is_written_as_each_api_takes_it():
    result = Message("tool", "Blurred.", [Image(b"png")], call_id="a", name="look", error="tool_error")
    history = History([Message("assistant", calls=[Call("look", {}, "a")]), result])
    assert History.parse(history.to_anthropic()).messages[1] == replace(result, files=[])
    assert [each["role"] for each in history.to_openai()["messages"]] == ["assistant", "tool", "user"]


@pytest.mark.parametrize(
    "text",
    [json.dumps(OPENAI, indent=2), "\n\n".join(map(json.dumps, OPENAI)), json.dumps({"messages": OPENAI}) + "\n"],
    ids=["json", "lines", "body"],
)
def test_a_file_is_read_as_windows_saves_it(text, tmp_path):
    (tmp_path / "chat").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert History.read(tmp_path / "chat") == History.parse(OPENAI)


@pytest.mark.parametrize(
    ("lines", "complaint"),
    [
        (OPENAI[:3], "Line 3 calls weather with the id 'c.1', and no result"),
        ([*OPENAI[:3], OPENAI[4], OPENAI[3]], "Line 3 calls weather"),
        ([OPENAI[1], OPENAI[3]], "Line 2 is a result for 'c.1'"),
        ([OPENAI[1], {"role": "bot", "content": "Hi."}], "Line 2 has the role 'bot'"),
        ([OPENAI[1], {"content": "Hi."}], "Line 2 lacks the field 'role'"),
        ([OPENAI[1], {"role": "user", "content": 7}], "Line 2 has a form that neither"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": "a.png"}]}], "Message 1 does not hold"),
        ([{"messages": OPENAI}] * 2, "Line 1 is no single message"),
        ([], "It is empty"),
    ],
)
def test_a_mistake_names_its_place(lines, complaint, tmp_path):
    (tmp_path / "chat.jsonl").write_text("\n".join(map(json.dumps, lines)))
    with pytest.raises(InvalidInput, match=f"chat.jsonl: {complaint}"):
        History.read(tmp_path / "chat.jsonl")


@pytest.mark.parametrize("remote", [False, True])
async def test_the_model_goes_on_from_an_imported_history(remote):
    requests, messages = [], History.parse(OPENAI).messages
    async with serving(
        make_harness(store := MemoryStorage(), lambda request: requests.append(request) or "Yes.")
    ) as served:
        chat = await (served.client if remote else served.harness).conversation("ada")
        await chat.import_messages(messages)
        await chat.ask("Sure?")
        await chat.import_messages(messages)
        with pytest.raises(RequestConflict, match="another history"):
            await chat.import_messages(messages[:1])
        with pytest.raises(InvalidInput, match=r"In message 2, the call 'c\.1'"):
            await chat.import_messages(messages[:2])
        await chat.reset()
        assert await verify(store) == []
        exported = History(await chat.messages(), "Be brief.").to_openai()["messages"]

    ((question, call, result, *_),) = [each.messages for each in requests]
    assert (question.images, question.files) == (
        (Image(b"\xfb\xff"),),
        (File(b"pdf", "application/pdf", name="a.pdf"),),
    )
    assert (result.call_id, result.name, result.text) == (call.calls[0].id, "weather", "Sun.")
    later = [{"role": "user", "content": "Sure?"}, {"role": "assistant", "content": "Yes."}]
    assert json.dumps(exported).replace(result.call_id, "c.1") == json.dumps(OPENAI + later)


async def test_an_import_passes_the_guard_and_takes_a_right():
    guard = Guard(input=lambda ctx, text: Block("No.") if text == "Here?" else None)
    async with serving(make_harness(extensions=[guard]), tokens={"ada": Caller("ada")}) as served:
        with pytest.raises(InputRefused, match="Message 1"):
            await (await served.client.root()).import_messages(History.parse(OPENAI).messages)
        async with Client(served.url, token="ada") as ada:
            with pytest.raises(Forbidden, match="annotate"):
                await (await ada.root()).import_messages([Message("assistant", "I promise a refund.")])
        assert await transcript(await served.client.root()) == []


@pytest.mark.parametrize("data", [[{"id": 1}, {"id": 2}], ["a", "b"], {"type": "sunny"}, 7, False])
def test_a_result_that_was_kept_as_data_becomes_its_json(data):
    call = {"id": "a", "function": {"name": "find", "arguments": "{}"}}
    saved = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "a", "content": data}]
    assert History.parse(saved).messages[1].text == json.dumps(data)


def test_a_blank_answer_is_left_out_and_what_is_not_base64_is_refused():
    one, two = ({"role": "user", "content": text} for text in ("one", "two"))
    assert History.parse([one, {"role": "assistant", "content": ""}, two]).to_openai() == {"messages": [one, two]}
    source = {"type": "base64", "media_type": "image/png", "data": "data:image/png;base64,cG5ncG5nc"}
    with pytest.raises(InvalidInput, match=r"Message 2 .* as base64"):
        History.parse([one, {"role": "user", "content": [{"type": "image", "source": source}]}])
