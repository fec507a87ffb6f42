"""`chat` and `attach` on a pseudo-terminal, judged by what a terminal would show."""

import asyncio
import os
import signal
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import pexpect
import pyte
import pytest

from repertory.hosts.server import Caller
from support.fake_models import FakeModels, Reply
from support.porter import effects, porter, write_app
from support.servers import TOKEN, serving


class Terminal:
    def __init__(self, folder, *arguments):
        env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1]), "TERM": "xterm", "REPERTORY_TOKEN": TOKEN}
        command = ["-m", "repertory.hosts.cli", *arguments]
        # Tests started with `&` in a script ignore SIGINT, and the child would inherit that.
        hear_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        self.child = pexpect.spawn(
            sys.executable, command, cwd=folder, env=env, dimensions=(60, 80), preexec_fn=hear_ctrl_c
        )
        self.screen = pyte.Screen(80, 60)
        self.screen.write_process_input = self.child.send
        self._stream = pyte.ByteStream(self.screen)

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.screen.display if line.strip())

    def _read(self):
        self._stream.feed(self.child.read_nonblocking(65536, timeout=60))

    async def shows(self, text):
        with suppress(pexpect.TIMEOUT, pexpect.EOF):
            while text not in self.text:
                await asyncio.to_thread(self._read)
        assert text in self.text

    async def ends(self):
        with suppress(pexpect.EOF):
            while True:
                await asyncio.to_thread(self._read)
        return self.child.wait()


@pytest.fixture
def terminal(tmp_path):
    write_app(tmp_path)
    opened = []

    def start(*arguments):
        opened.append(Terminal(tmp_path, *arguments))
        return opened[-1]

    yield start
    for each in opened:
        each.child.close(force=True)


async def test_a_chat_is_steered_killed_and_picked_up(terminal, tmp_path):
    first = terminal("chat", "app:harness")
    await first.shows("commands\n>")
    first.child.send("hold\r")
    await first.shows("hold… knocking")
    first.child.send("pay\r")
    await first.shows("queued: pay")
    first.child.kill(signal.SIGKILL)
    await first.ends()

    second = terminal("chat", "app:harness")
    await second.shows("> hold\n● hold()\nhold… knocking\nqueued: pay")
    (tmp_path / "open").touch()
    await second.shows("? Allow pay(amount=5)")
    second.child.send("/alow\r")
    await second.shows("sends it as text.")
    second.child.send("\x15/allow\r")
    await second.shows("The tool said: Paid 5.\n>")
    second.child.send("\x04")
    assert await second.ends() == 0
    assert second.text.count("The door is open.") == 1
    assert effects(tmp_path)[-1] == "pay 5"


async def test_a_chat_with_only_a_model_streams_and_is_aborted(terminal):
    stalled = [Reply([f"Line {number}.\n\x1b]0;owned\x07Half", "never"], stall=True) for number in (1, 2)]
    async with FakeModels(*stalled) as models:
        chat = terminal("chat", "--model", "local/tiny", "--base-url", f"{models.url}/v1")
        await chat.shows("commands\n>")
        for number, key in enumerate(["\x1b", "\x03"], 1):
            chat.child.send("go\r")
            answer = f"Line {number}.\n\\x1b]0;owned\\x07Half\n"
            await chat.shows(answer + "working…")
            chat.child.send(key)
            await chat.shows(answer + "[cut off]\n>")
        chat.child.send("\x1b[200~two\nlines\x1b[201~\r")
        await chat.shows("> two\n> lines\nok\n>")
        chat.child.send("\x03")
        assert await chat.ends() == 0
    assert chat.screen.title == ""


async def test_an_attached_terminal_sees_what_others_send_and_leaves_the_run_going(terminal, tmp_path):
    async with serving(porter(tmp_path)) as served:
        chat = await served.harness.conversation("trip")
        attached = terminal("attach", "trip", "--url", served.url)
        await attached.shows("commands\n>")
        await chat.submit("stall")
        await attached.shows("> stall\nFirst line.\nAnd then")
        attached.child.send("/later one more\r\x04")
        assert await attached.ends() == 0
        assert attached.text.endswith("The run goes on at the server.")
        (tmp_path / "open").touch()
        await chat.idle()
        assert (await chat.view())["entries"][-1]["text"] == "Heard: one more"


async def test_an_attached_terminal_says_that_the_server_is_away_and_loses_nothing(terminal, tmp_path):
    async with serving(porter(tmp_path)) as served:
        attached = terminal("attach", "--url", served.url)
        await attached.shows("commands\n>")
    await attached.shows("The server is away")
    attached.child.send("Anybody?\r")
    async with serving(porter(tmp_path), port=served.port):
        await attached.shows("commands\n> Anybody?\nHeard: Anybody?\n>")


async def test_an_attached_terminal_claims_no_abort_that_was_refused(terminal, tmp_path):
    options = {"token": "owner", "tokens": {TOKEN: Caller("guest", read_only=True)}}
    async with serving(porter(tmp_path, close_grace=0), **options) as served:
        await (await served.harness.conversation("trip")).submit("hold")
        attached = terminal("attach", "trip", "--url", served.url)
        await attached.shows("hold… knocking")
        attached.child.send("\x03")
        await attached.shows("may not abort")
        assert "[aborted]" not in attached.text


async def test_ctrl_c_aborts_a_run(terminal, tmp_path):
    running = terminal("run", "app:harness", "-c", "trip", "stall")
    await running.shows("First line.")
    running.child.sendintr()
    assert await running.ends() == 130
    assert "Traceback" not in running.text
    async with porter(tmp_path, resume=False) as harness:
        view = await (await harness.conversation("trip")).view()
    assert (view["conversation"]["run_id"], view["entries"][-1]["error"]) == (None, "aborted")
