"""Images and files, as inputs and as results."""

import pytest

from repertory.actors import File, Image, InvalidInput, NotFound, ToolContext, tool
from repertory.storage import MemoryStorage
from support.agents import calls_named_tools, make_harness
from support.servers import serving

REPORT = File(b"%PDF-1.7 \x00\xff", "application/pdf", name="q3.pdf")
PHOTO = Image(b"\x89PNG\x00\xff")


def recording(store="memory:", **options):
    requests = []

    def reply(request):
        requests.append(request)
        return calls_named_tools(request)

    return make_harness(store, reply, **options), requests


def attached(request):
    return [(*each.images, *each.files) for each in request.messages if each.images or each.files]


@tool
def fetch():
    """Gets the report."""
    return ["Here it is.", REPORT, PHOTO]


@tool
async def relay(ctx: ToolContext):
    """Gets it through another tool."""
    return (await ctx.call("fetch")).files[0]


async def test_files_of_inputs_and_results_reach_the_model_after_a_restart():
    harness, requests = recording(MemoryStorage(), tools=[fetch, relay])
    async with harness:
        await (await harness.root()).ask(["fetch relay", REPORT])
    async with harness:
        await (await harness.root()).ask(File(PHOTO.data, "image/png", name="photo.png"))
    assert attached(requests[-1]) == [(REPORT,), (PHOTO, REPORT), (REPORT,), (PHOTO,)]


async def test_a_client_sends_files_and_gets_them_back():
    harness, requests = recording()
    async with serving(harness) as served:
        chat, large = await served.client.conversation("chat"), File(bytes(10_000), "audio/wav")
        answer = await chat.ask([REPORT, "Sum this up.", large, PHOTO])
        assert await chat.attachments(answer.input_id) == [PHOTO, REPORT, large]
        with pytest.raises(NotFound):
            await (await served.client.conversation("other")).attachments(answer.input_id)
    assert attached(requests[-1]) == [(PHOTO, REPORT, large)]


async def test_a_file_counts_towards_the_estimate_and_a_summary_names_it():
    harness, requests = recording()
    async with harness:
        chat = await harness.root()
        await chat.ask(File(b"word " * 40_000, "text/plain", name="notes.txt"))
        assert 50_000 <= requests[0].estimated_tokens < 51_000
        await chat.ask("And now?")
        await (await chat.compact()).wait()
    assert "user: [file notes.txt]" in requests[-1].messages[0].text


@pytest.mark.parametrize(
    ("file", "remedy"),
    [
        (File("q3.pdf", "application/pdf"), "bytes of the file"),
        (File(b"data", "pdf"), "application/pdf"),
        (File(b"data", "text/plain", name=7), "name is a string"),
    ],
)
async def test_a_wrong_file_is_refused(file, remedy):
    async with make_harness() as harness:
        with pytest.raises(InvalidInput, match=remedy):
            await (await harness.root()).submit(file)
