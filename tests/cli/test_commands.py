import json
import re
import subprocess
import sys

import pytest

from repertory.actors import Extension, Sleep, task
from repertory.extensions import Approvals
from repertory.hosts import cli
from repertory.hosts.cli.transcript import Follower, call_text
from support.fake_models import FakeModels, Reply
from support.porter import effects, is_asking, is_knocking, porter, until
from support.restarts import DELEGATE, hand_over, team
from support.servers import serving

ESCAPES = "\x1b]0;title\x07\x1b[2J\x9b31m\u202e\r[bold]x[/oops]"
SPELLED = r"\x1b]0;title\x07\x1b[2J\x9b31m\u202e\r[bold]x[/oops]"


def objects(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_the_help_lists_every_command_and_imports_no_kernel():
    command = [sys.executable, "-X", "importtime", "-m", "repertory.hosts.cli", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    registered = {each.name for each in cli.app.registered_commands}
    assert registered == set(cli.COMMANDS)
    assert all(re.search(rf"\b{name}  ", done.stdout) for name in registered)
    assert "typer" in done.stderr
    assert "repertory.actors" not in done.stderr


async def test_version(repertory):
    assert re.fullmatch(r"repertory \d+\.\d+\S*\n", (await repertory("--version")).stdout)


async def test_run_needs_only_a_model_and_keeps_nothing_unless_asked(repertory, tmp_path):
    async with FakeModels(default=Reply(["Rain, ", "then sun."])) as models:
        model = "--model", "local/tiny", "--base-url", f"{models.url}/v1"
        assert (await repertory("run", *model, "--instructions", "Be brief.", "Weather?")).stdout == "Rain, then sun.\n"
        assert "Be brief." in models.last["messages"][0]["content"]
        assert not list(tmp_path.glob("*.db"))

        kept = *model, "-c", "trip", "--request-id", "one", "--json", "-"
        [first] = objects(await repertory("run", *kept, input="\ufeffcafé\r\nau lait\r\n".encode()))
        assert (first["status"], first["text"]) == ("done", "Rain, then sun.")
        assert objects(await repertory("run", *kept, input="café\nau lait")) == [first]
        assert len(models.requests) == 2
    assert "> café\n> au lait\nRain, then sun.\n" in (await repertory("show", "repertory.db", "trip")).stdout


async def test_a_run_with_no_answer_says_why(repertory):
    failed = await repertory("run", "app:harness", "fail", status=1)
    assert (failed.stdout, failed.stderr) == ("", "No answer (model_error). The model is out of order.\n")


async def test_a_run_that_needs_approval_stops_and_goes_on_once_it_is_given(repertory, tmp_path):
    command = "run", "app:harness", "-c", "shop", "--request-id", "1", "pay"
    held = await repertory(*command, status=3)
    [approval] = objects(await repertory("approve", "agents.db", "--json"))
    assert f"repertory approve SOURCE {approval['id']}" in held.stderr
    assert re.search(r"shop +pay\(amount=5\)", (await repertory("approve", "agents.db")).stdout)
    allow = "approve", "agents.db", approval["id"], "--arguments", '{"amount": 2}'
    assert (await repertory(*allow)).stdout.startswith("Allowed.")
    assert "allowed before" in (await repertory("approve", "agents.db", approval["id"], "--deny", status=1)).stderr
    assert effects(tmp_path) == []
    assert (await repertory(*command)).stdout.endswith("Paid 2.\n")
    assert effects(tmp_path) == ["pay 2"]


async def test_a_store_that_is_in_use_points_to_attach(repertory, tmp_path):
    async with porter(tmp_path):
        assert "repertory attach" in (await repertory("run", "app:harness", "hello", status=2)).stderr


async def test_a_piped_chat_takes_a_message_a_line(repertory):
    talk = await repertory("chat", "app:harness", input="one\r\n\r\ntwo")
    assert talk.stdout == "\n> one\nHeard: one\n\n> two\nHeard: two\n"


@pytest.mark.parametrize("store", ["agents.db", "jsonl:agents", "postgres"])
async def test_reading_a_store_in_use_disturbs_nothing(repertory, tmp_path, store, request):
    store = request.getfixturevalue("postgres_url") if store == "postgres" else store

    @task
    async def remind(ctx):
        return Sleep(signal="bell")

    async with porter(tmp_path, store, close_grace=0) as harness:
        await harness.install(Extension("reminders", tasks=[remind]))
        chat = await harness.conversation("trip")
        await chat.start(remind, background=True)
        await chat.submit("hold")
        await until(chat, is_knocking)
        await chat.submit("And then?")
        assert re.search(r"trip +busy, 1 queued", (await repertory("ls", store)).stdout)
        assert (await repertory("show", store, "trip")).stdout == "\n> hold\n● hold()\n[queued] And then?\n"
        drawn = (await repertory("tree", store, "trip")).stdout
        assert "remind in trip  sleeping until signal bell" in drawn
        assert "└─ hold()  running" in drawn
        nodes = objects(await repertory("tree", store, "--json"))
        assert [(each["task"]["status"], each["task"]["crashes"]) for each in nodes] == [
            (each.task.status, 0) for each in await harness.inspect()
        ]
        assert "only its owner" in (await repertory("approve", store, nodes[-1]["task"]["id"], status=2)).stderr
    assert effects(tmp_path) == ["hold"]


async def test_the_commands_work_on_a_server(repertory, tmp_path):
    async with serving(porter(tmp_path)) as served:
        chat = await served.harness.conversation("shop")
        await chat.submit("pay")
        await until(chat, is_asking)
        for command, *more in (["ls"], ["show", "shop"], ["tree"], ["approve"]):
            remote, local = [await repertory(command, source, *more) for source in (served.url, "agents.db")]
            assert remote.stdout == local.stdout
        [approval] = objects(await repertory("approve", served.url, "--json"))
        denied = await repertory("approve", served.url, approval["id"], "--deny", "--reason", "Too dear.")
        assert denied.stdout == "Denied.\n"
        await chat.idle()
        assert (await repertory("show", served.url, "shop", "--last", "1")).stdout.endswith("Too dear.\n")
        for name in ("shop", "new"):
            mistyped = await repertory("run", served.url, "-c", name, "--model", "tset/porter", "hi", status=2)
            assert "one that it has: test" in mistyped.stderr
        assert [each.name async for each in served.harness.conversations()] == ["shop"]
        assert (await repertory("run", served.url, "hi")).stdout == "Heard: hi\n"
        assert (await repertory("attach", "shop", "--url", served.url, input="ho")).stdout == "\n> ho\nHeard: ho\n"
        assert "token" in (await repertory("ls", served.url, env={"REPERTORY_TOKEN": "wrong"}, status=2)).stderr


async def test_stored_text_cannot_drive_the_terminal(repertory, tmp_path):
    async with porter(tmp_path) as harness:
        chat = await harness.conversation("[bold]x[/oops]")
        await chat.write(ESCAPES, data={"images": 5})
    assert (await repertory("run", "app:harness", "-c", chat.id, ESCAPES, color=True)).stdout == f"Heard: {SPELLED}\n"
    for options in ([], ["--full"]):
        assert (await repertory("show", "agents.db", chat.id, *options, color=True)).stdout.count(SPELLED) == 3
    assert "[bold]x[/oops]" in (await repertory("ls", "agents.db")).stdout
    exact = await repertory("show", "agents.db", chat.id, "--json", color=True)
    assert exact.stdout.isascii()
    assert objects(exact)[0]["text"] == ESCAPES


def test_a_call_is_shown_with_nothing_hidden():
    arguments = {"to": "zoë\u200b@example.org\U000e0041", "a\n? Allow b": "x\u00a0y"}
    assert call_text("send", arguments) == r'send(to="zoë\u200b@example.org\U000e0041", a\n? Allow b="x\xa0y")'


async def test_a_follower_that_missed_frames_prints_each_line_once(tmp_path):
    async with porter(tmp_path, "memory:") as harness:
        chat, lines = await harness.root(), []
        follower = Follower(chat, lines.append)
        await chat.submit("stall")
        await follower.show(await until(chat, lambda view: view["streaming"]))
        assert (lines[-1], follower.unfinished) == ("First line.", "And then")
        (tmp_path / "open").touch()
        for number in range(3):
            await chat.ask(str(number))
        for _ in range(2):
            await follower.show(await chat.view(window=2))
    answers = [line for line in lines if line and ">" not in line]
    assert answers == ["First line.", "And then the rest.", "Heard: 0", "Heard: 1", "Heard: 2"]


@pytest.mark.parametrize(
    ("command", "remedy"),
    [
        ("run hello", "--model"),
        ("chat", "--model"),
        ("run --model tiny hello", "PRESET/MODEL"),
        ("run --model nobody/tiny hello", "base URL"),
        ("run app:harness hello there", "quotes"),
        ("run missing:harness hello", "no module"),
        ("run app:porter hello", "Name a Harness"),
        ("run broken:harness hello", "broken.py, line 1"),
        ("run app:harness --store x.db hello", "Drop"),
        ("run app:harness --request-id 1 hello", "--conversation"),
        ("run app:harness --model tset/porter hello", "one that it has: test"),
        ("run app:harness -", "blank"),
        ("attach http://127.0.0.1:1", "--url"),
        ("ls missing.db", "Check the address"),
        ("ls app.py", "app.py"),
        ("ls redis://x", "SQLite file"),
        ("show agents.db nobody", "repertory ls"),
        ("approve missing.db t0_11_12", "Check the address"),
        ("approve agents.db --deny", "Name the call"),
        ("approve agents.db t0_11_12 --arguments [1]", "JSON object"),
    ],
)
async def test_a_mistake_gets_one_line_that_names_the_remedy(repertory, tmp_path, command, remedy):
    (tmp_path / "broken.py").write_text("1 / 0\n")
    async with porter(tmp_path):
        pass
    [line] = (await repertory(*command.split(), status=2)).stderr.splitlines()
    assert remedy in line
    assert not (tmp_path / "missing.db").exists()


async def test_approve_says_when_a_call_may_be_a_repeat(repertory):
    async with team(store="team.db") as harness:
        await (await harness.root()).submit(hand_over(DELEGATE, "pay"))
        await harness.run_until_idle()
        await Approvals.allow(harness, (await Approvals.pending(harness))[0])
        await harness.run_until_idle()
    assert "This may be a repeat" in (await repertory("approve", "team.db")).stdout
