"""Files, and more images than a server takes, through a harness."""

import base64
import json

import pytest

from repertory.actors import Agent, Extension, File, Harness, Image, ModelError, RetryPolicy, ToolResult, tool
from repertory.extensions import Scripted
from support.fake_models import Reply, error

PDF = File(b"%PDF-1.7 report", "application/pdf", name="q3.pdf")
VIDEO = File(b"frames", "video/mp4", name="talk.mp4")


@tool
async def fetch() -> ToolResult:
    """Gives two files."""
    return ToolResult("Here.", files=[File(b"%PDF-1.7 fetched", "application/pdf"), VIDEO])


def harness_of(provider):
    extensions, retry = [Extension("test", tools=[fetch])], RetryPolicy(retries=1, delay=0)
    return Harness("memory:", providers={"p": provider}, extensions=extensions, agent=Agent("p/m"), retry=retry)


def holds(body, data):
    return base64.b64encode(data).decode() in json.dumps(body)


async def test_files_of_inputs_and_results_reach_the_model(server, protocol):
    server.replies.append(Reply(calls=[("fetch", {})]))
    table = File("name\nZoë".encode("utf-16"), "text/csv", name="staff.csv")
    async with harness_of(server.provider(protocol)) as harness:
        assert (await (await harness.root()).ask(["Sum these up.", PDF, table])).text == "ok"
    assert (holds(server.last, PDF.data), holds(server.last, b"%PDF-1.7 fetched")) == (True, True)
    assert all(text in str(server.last) for text in ("q3.pdf", "staff.csv", "Zoë", "talk.mp4 is left out"))
    assert server.refusals == []


async def test_a_recording_goes_as_audio(server):
    async with harness_of(server.provider("chat")) as harness:
        await (await harness.root()).ask([File(b"sound", "audio/mpeg")])
    audio = {"type": "input_audio", "input_audio": {"data": "c291bmQ=", "format": "mp3"}}
    assert server.last["messages"][-1]["content"] == [audio]


async def test_a_file_that_the_protocol_lacks_fails_only_its_own_input(server, protocol):
    async with harness_of(server.provider(protocol)) as harness:
        chat = await harness.root()
        assert "cannot take the file talk.mp4" in (await (await chat.submit(["Watch.", VIDEO])).wait()).detail
        assert (await chat.ask("Never mind.")).text == "ok"
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("refusal", "explained"),
    [
        (error(400, "The PDF specified was not valid."), True),
        (error(500, "unsupported content[].type"), True),
        (error(400, "Bad request."), False),
        (error(500, "Oops."), False),
    ],
)
async def test_a_file_that_the_server_refuses_fails_only_its_own_input(server, protocol, refusal, explained):
    server.default = lambda request: refusal if holds(request.body, PDF.data) else Reply("ok")
    good = File(b"%PDF-1.7 good", "application/pdf")
    async with harness_of(server.provider(protocol)) as harness:
        chat = await harness.root()
        failed = await (await chat.submit(["Read.", PDF])).wait()
        assert (failed.reason, "cannot take the input's file" in failed.detail) == ("model_error", explained)
        for content in (["Try this one.", good], "And?"):
            assert (await chat.ask(content)).text == "ok"
            assert holds(server.last, good.data)


@pytest.mark.parametrize(
    "said",
    [
        "At most 4 image(s) may be provided in one request.",
        "A maximum of 4 input images is allowed.",
        "Images per request exceed the limit of 4.",
    ],
)
async def test_too_many_images_cost_the_oldest(server, protocol, said):
    images = [Image(b"picture %d" % number) for number in range(6)]

    def reply(request):
        sent = sum(holds(request.body, each.data) for each in images)
        return error(400, said) if sent > 4 else Reply("ok")

    server.default = reply
    async with harness_of(server.provider(protocol)) as harness:
        chat = await harness.root()
        for each in images:
            assert (await chat.ask(["Look.", each])).text == "ok"
    assert [holds(server.last, each.data) for each in images] == [False] * 3 + [True] * 3


async def test_chinese_text_is_compacted_before_it_overflows():
    def reply(request):
        if sum(len(each.text) for each in request.messages) > 3000:
            raise ModelError("Too long.")
        return "好"

    async with harness_of(Scripted(reply, context_window=3000)) as harness:
        chat = await harness.root()
        assert [(await chat.ask("天气很好" * 150)).text for _ in range(8)] == ["好"] * 8
