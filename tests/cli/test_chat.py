"""`chat` and `attach` on a pseudo-terminal, judged by what a terminal would show."""

import signal

from repertory.hosts.server import Caller
from support.fake_models import FakeModels, Reply
from support.porter import effects, porter
from support.servers import TOKEN, serving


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


async def test_markdown_loses_no_text_and_drives_no_terminal(terminal):
    columns = [f"c{number}" for number in range(40)]
    pieces = [
        "# Title\n\nA `List<int>` or List<str> in __init__.py, *as* [said](http://a.test).\n\n```py\nif x:\n\n",
        "    y = 2 ** 3 ** 4\n```\n\n<http://a.test/%1B%5D0;owned%07> &#x202e;\n\n",
        "|".join(columns) + "\n" + "-|" * 40,
    ]
    async with FakeModels(Reply(pieces, pace=0.05)) as models:
        chat = terminal("chat", "--model", "local/tiny", "--base-url", f"{models.url}/v1")
        await chat.shows("commands\n>")
        chat.child.send("go\r")
        await chat.shows("-|-|\n>")
    prose = "A List<int> or List<str> in __init__.py, as said (http://a.test)."
    assert f"> go\nTitle\n{prose}\nif x:\n    y = 2 ** 3 ** 4\nhttp://a.test/\\x1b]0;owned" in chat.text
    assert "\\u202e" in chat.text and "|".join(columns) in chat.text.replace("\n", "")
    assert chat.screen.title == ""
