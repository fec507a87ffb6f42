"""Servers that are killed, stopped or poisoned, and watchers that are cut off or stall."""

import asyncio
import signal
import socket
import sys
from pathlib import Path

import pytest
from httpx_sse import aconnect_sse
from typer.testing import CliRunner

from repertory.actors import HarnessPoisoned, RunEnded, RunStarted, Snapshot, TextDelta, ToolContext, apply_ops, tool
from repertory.hosts.cli import app as cli
from repertory.hosts.client import Client
from repertory.storage import MemoryStorage
from support.agents import calls_named_tools, make_harness, transcript
from support.internals import streaming as progress
from support.servers import TOKEN, ServerProcess, http_client, serving

APP = '''
import asyncio
from pathlib import Path

from repertory.actors import Call, ToolContext, tool
from support.agents import make_harness


@tool
async def slow(ctx: ToolContext) -> str:
    """Ends soon after the test has sent its signal."""
    ctx.print("started")
    while not Path("signalled").exists():
        await asyncio.sleep(0.01)
    await asyncio.sleep(0.2)
    return "finished"


async def reply(request):
    last = request.messages[-1]
    with open("requests", "a") as log:
        print(last.role, file=log)
    if last.text == "count" and not Path("counted").exists():
        Path("counted").touch()
        for number in range(5):
            yield f"{number} "
            await asyncio.sleep(0.12)
        await asyncio.Event().wait()
    yield Call("slow") if last.text == "slow" else f"re: {last.text}"


harness = make_harness("agents.db", reply, tools=[slow], close_grace=30)
'''


async def first(watch, wanted):
    async for item in watch:
        if wanted(item):
            return item
    raise AssertionError("The watch ended.")


async def test_a_client_rides_out_a_kill_and_a_graceful_stop(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    async with ServerProcess(tmp_path) as server, Client(server.url, token=TOKEN) as client:
        chat = await client.root()
        async with chat.watch() as watch:
            asking = asyncio.create_task(chat.ask("count"))
            await first(watch, lambda frame: (frame.view["streaming"] or {}).get("text") == "0 1 2 3 4 ")
            await server.kill()
            sent_meanwhile = asyncio.create_task(chat.ask("anyone?"))
            await server.start()
            assert [(await each).text for each in (asking, sent_meanwhile)] == ["re: count", "re: anyone?"]
            assert await transcript(chat) == [
                *(("user", "count"), ("assistant", "0 1 2 3 4 ", "aborted"), ("assistant", "re: count")),
                *(("user", "anyone?"), ("assistant", "re: anyone?")),
            ]

            asking = asyncio.create_task(chat.ask("slow"))
            await first(watch, lambda frame: any(call["output"] for call in frame.view["tools"]))
            server.process.send_signal(signal.SIGTERM)
            (tmp_path / "signalled").touch()
            assert await server.process.wait() == 0
            await server.start()
            assert (await asking).text == "re: finished"
            view = await chat.view()
            await first(watch, lambda frame: frame.view == view)
    assert "assistant" not in (tmp_path / "requests").read_text()
    assert server.errors == ""


async def test_twenty_messages_at_once_are_stored_once_and_seen_in_one_order():
    async def reply(request):
        await asyncio.sleep(0.005)
        return calls_named_tools(request)

    async def story(events):
        told = []
        async for event in events:
            told.append(event)
            if sum(isinstance(each, RunEnded) for each in told) == 20:
                return told
        raise AssertionError("The watch ended.")

    async with serving(make_harness(reply=reply)) as served, Client(served.url, token=TOKEN) as other:
        chats = [await served.client.root(), await other.root()]
        async with chats[0].events() as left, chats[1].events() as right:
            numbers = [*range(20), 7]
            sent = [chats[turn % 2].submit(f"m{n}", request_id=str(n)) for turn, n in enumerate(numbers)]
            submissions = await asyncio.gather(*sent)
            stories = await asyncio.gather(story(left), story(right))
        assert submissions[7] == submissions[20] and len(set(submissions)) == 20
        assert stories[0] == stories[1]
        assert [type(each) for each in stories[0] if isinstance(each, RunStarted | RunEnded)] == [
            RunStarted,
            RunEnded,
        ] * 20
        admitted = [n for _, n in sorted({(each.id, n) for each, n in zip(submissions, numbers, strict=True)})]
        assert await transcript(chats[0]) == [
            row for n in admitted for row in (("user", f"m{n}"), ("assistant", f"re: m{n}"))
        ]


async def test_a_watcher_dropped_after_any_event_ends_with_the_view_of_an_unbroken_one(monkeypatch):
    monkeypatch.setattr(progress, "COMMIT_INTERVAL", 0)

    @tool
    async def look(ctx: ToolContext) -> str:
        """Looks."""
        ctx.print("looking")
        await asyncio.sleep(0.02)
        return "rain"

    async def reply(request):
        for word in ("One ", "moment. "):
            yield word
            await asyncio.sleep(0.02)
        yield calls_named_tools(request)

    async def follow(attached, drop_after):
        """Returns the last view, and the events that it took."""
        view, count = None, 0
        while True:
            async with aconnect_sse(served.http, "GET", "/v1/conversations/root/watch") as source:
                async for event in source.aiter_sse():
                    attached.set()
                    data, count = event.json(), count + 1
                    view = apply_ops(view, data["ops"]) if event.event == "ops" else data["view"]
                    if view["entries"] and view["entries"][-1]["text"] == "The end":
                        return view, count
                    if count == drop_after:
                        break

    async with serving(make_harness(reply=reply, tools=[look])) as served:
        chat = await served.harness.root()
        attached = [asyncio.Event() for _ in range(16)]
        followers = [asyncio.create_task(follow(each, number)) for number, each in enumerate(attached)]
        await asyncio.gather(*(each.wait() for each in attached))
        await chat.ask("look")
        await chat.write("The end")
        (unbroken, events), *dropped = await asyncio.gather(*followers)
        assert 5 < events <= len(dropped)
        assert [view for view, _ in dropped] == [unbroken] * len(dropped) == [await chat.view()] * len(dropped)


async def test_a_reader_that_stalls_holds_up_nobody_and_is_caught_up_by_one_view():
    async with serving(make_harness()) as served:
        chat, remote = await served.harness.root(), await served.client.root()
        async with remote.watch(window=1) as stalled:
            await anext(stalled)
            for _ in range(20):  # More than the sockets between the two can hold.
                await chat.write("x" * 1_000_000)
            for number in range(200):
                await chat.write(str(number))
            frames = [await anext(stalled)]
            while frames[-1].view["entries"][0]["text"] != "199":
                frames.append(await anext(stalled))
        assert len(frames) < 25 and frames[-1].ops is None


class Failing(MemoryStorage):
    failing_commits = failing_opens = 0

    async def open(self):
        if self.failing_opens:
            self.failing_opens -= 1
            raise OSError("The disk is still away.")
        await super().open()

    async def commit(self, batch):
        await super().commit(batch)
        if self.failing_commits:
            self.failing_commits -= 1
            raise OSError("Stored, but the caller cannot know.")


async def test_a_poisoned_harness_is_opened_again_and_its_clients_go_on():
    storage = Failing()
    async with serving(make_harness(storage)) as served:
        chat = await served.client.root()
        async with chat.events() as events:
            await anext(events)
            storage.failing_commits = storage.failing_opens = 1
            poisoning = asyncio.create_task(served.harness.wait_closed())
            assert (await chat.ask("Once")).text == "re: Once"
            assert isinstance(poisoning.exception(), HarnessPoisoned)
            assert isinstance(await anext(events), Snapshot)
            await chat.submit("Twice")
            await first(events, lambda event: event == TextDelta("re: Twice"))
        assert [text for kind, text in await transcript(chat) if kind == "user"] == ["Once", "Twice"]
        assert "repertory_reopenings_total 1.0" in (await served.http.get("/metrics")).text


async def test_web_workers_share_one_conversation_through_the_server(tmp_path, monkeypatch):
    examples = Path(__file__).parents[2] / "examples"
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(examples)
    from web_workers import harness

    async with serving(harness) as served:
        monkeypatch.setenv("REPERTORY_URL", served.url)
        monkeypatch.setenv("REPERTORY_TOKEN", TOKEN)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            web = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "uvicorn", "web_workers:app", f"--app-dir={examples}", "--workers=2"),
                *(f"--fd={listener.fileno()}", "--timeout-worker-healthcheck=120", "--no-access-log"),
                pass_fds=[listener.fileno()],
                stderr=asyncio.subprocess.PIPE,
            )
            try:
                for _ in range(2):
                    await web.stderr.readuntil(b"startup complete")
                async with http_client(f"http://127.0.0.1:{listener.getsockname()[1]}", token=None) as browser:

                    async def send(number):
                        body = {"id": str(number), "text": f"m{number}"}
                        return (await browser.post("/chats/ada", json=body, headers={"Connection": "close"})).json()

                    workers = set()
                    while len(workers) < 2:  # The same messages again, until both workers have had some.
                        answers = await asyncio.gather(*map(send, range(10)))
                        assert [each["text"] for each in answers] == [f"You said: m{n}" for n in range(10)]
                        workers |= {each["worker"] for each in answers}
            finally:
                web.terminate()
                await web.wait()
        assert len(await transcript(await harness.conversation("user/ada"))) == 20


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent:harness"], "no module 'absent'"),
        (["served_app:harnes"], "The harnesses that it has: harness"),
        (["served_app.py:number"], "Name a Harness or a Server"),
        (["served_app:server", "--max-watchers=1"], "Pass it max_watchers there"),
        (["served_app", "--port={taken}"], "Choose another --port"),
    ],
)
def test_serve_says_why_it_cannot_start(arguments, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "served_app.py").write_text(
        "from repertory.actors import Harness\nfrom repertory.hosts.server import Server\n"
        "harness, number = Harness('agents.db'), 1\nserver = Server(harness)\n"
    )
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = CliRunner().invoke(cli, ["serve", *(each.format(taken=taken.getsockname()[1]) for each in arguments)])
    assert (result.exit_code, cause in result.output) == (2, True), result.output
    assert not (tmp_path / "agents.db").exists()
