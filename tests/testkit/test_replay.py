"""`repertory make-test` records a conversation, and `replay` plays it to today's code."""

import asyncio
import random
import runpy
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from typer.testing import CliRunner

from repertory.actors import (
    Agent,
    Block,
    Budget,
    CompactionPolicy,
    ConversationBusy,
    Document,
    Extension,
    File,
    Image,
    InvalidInput,
    Message,
    Schedule,
    task,
)
from repertory.extensions import MCP, Approvals, Guard
from repertory.extensions.testing import Difference, FakeClock, TrialFailed, replay
from repertory.hosts.cli import app
from support.bakery import World, bakery
from support.porter import effects, porter, write_app
from support.watching import sleepers, until

TESTS = Path(__file__).parents[1]

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "app", raising=False)
    yield tmp_path
    sys.modules.pop("app", None)


def make_test(*arguments, status=0):
    result = CliRunner().invoke(app, ["make-test", *arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def recorded(story, name="chat", world=None, **options):
    """`story` is what to say, or a function of the harness and the conversation."""

    async def happen():
        async with bakery("shop.db", world, **options) as harness:
            chat = await harness.conversation("chat", metadata={"shop": "north"})
            await (say(chat, story) if isinstance(story, str) else story(harness, chat))

    asyncio.run(happen())
    make_test("shop.db", name, "support.bakery:harness", "-o", "test_it.py", "--force")
    return runpy.run_path("test_it.py")["RECORDING"]


async def say(chat, text, **options):
    return await (await chat.submit(text, **options)).wait()


async def held(harness):
    return (await until(harness, lambda: Approvals.pending(harness)))[0]


async def with_files(harness, chat):
    await say(chat, ["price() bake() nothing()", Image(b"jpg", "image/jpeg"), File(b"a,b", "text/csv", name="a.csv")])
    await say(chat, "price()", metadata={"user": "ada"})


async def with_approvals(harness, chat):
    for answer, options in ((Approvals.allow, {"arguments": {"cents": 3}}), (Approvals.deny, {"reason": "No."})):
        asked = await chat.submit("refund()")
        await answer(harness, await held(harness), by="sam", **options)
        await asked.wait()


async def with_subagents(harness, chat):
    asked = await chat.submit('delegate(job="refund()") delegate(job="refund()") delegate(job="fail")')

    async def both():
        return len(pending := await Approvals.pending(harness)) == 2 and pending

    for approval, answer in zip(await until(harness, both), (Approvals.deny, Approvals.allow), strict=True):
        await answer(harness, approval)
    await asked.wait()


async def with_a_background_subagent(harness, chat):
    await say(chat, 'spawn_subagent(name="ann", job="prove()")')
    harness.deps.baked.set()

    async def reported():
        return [each async for each in chat.entries() if each.text.startswith("re: [Report")]

    await until(harness, reported)


async def with_a_failure_and_a_retry(harness, chat):
    await say(chat, "fail")
    await (await chat.retry()).wait()
    harness.deps.down = False
    await (await chat.retry()).wait()


async def with_limits(harness, chat):
    await chat.configure(max_turns=1, instructions="Be brief.")
    assert (await say(chat, "price()")).reason == "turn_limit"
    await chat.configure(max_turns=None, budget=Budget(turns=2))
    await (await chat.retry()).wait()
    assert (await say(chat, "more")).reason == "budget_exceeded"


async def with_a_steer(harness, chat):
    asked = await chat.submit("prove()")
    await harness.deps.baking.wait()
    await chat.write("By the way.", kind="user")
    await chat.submit("Hurry.", when_busy="steer")
    later = await chat.submit("And then?")
    harness.deps.baked.set()
    await asked.wait(), await later.wait()


async def with_aborts(harness, chat):
    await chat.submit('delegate(job="prove()") price() refund()')
    await harness.deps.baking.wait(), await held(harness)
    await chat.submit("Never placed.")
    await chat.abort()
    await say(chat, "Hello.")


async def with_a_summary_and_a_reset(harness, chat):
    await say(chat, "one"), await say(chat, "price()")
    assert (await (await chat.compact()).wait()).result
    await say(chat, "two")
    await chat.reset("Anew.")
    await chat.write("A note.")
    await say(chat, "three")
    await chat.write("Unanswered.", kind="user")


async def with_a_reset_in_mid_run(harness, chat):
    asked = await chat.submit("prove()")
    await harness.deps.baking.wait()
    await chat.reset("Anew.")
    harness.deps.baked.set()
    assert (await asked.wait()).reason == "reset"


async def with_an_import(harness, chat):
    await chat.import_messages([Message("user", "one"), Message("assistant", "Old."), Message("user", "price()")])
    await (await chat.retry()).wait()


async def with_a_browser(harness, chat):
    asked = await chat.submit("locate()")
    await harness.signal((await sleepers(harness, "browser"))[0], "browser", {"output": "Porto"})
    await asked.wait()


async def with_odd_ends(harness, chat):
    for text in ("close()", "hand_over()", "garble"):
        await say(chat, text)


async def with_a_rewind(harness, chat):
    await say(chat, 'delegate(job="price()")')
    dropped = await say(chat, "dropped")
    await say(await chat.rewind(dropped.input_id), "kept")


async def left_waiting(harness, chat):
    await chat.submit("price() refund()")
    await held(harness)


STORIES = {
    with_files: ["done", "done"],
    with_approvals: ["done", "done"],
    with_subagents: ["done"],
    with_a_background_subagent: ["done", "done"],
    with_a_failure_and_a_retry: ["model_error", "done"],
    with_limits: ["turn_limit", "done", "budget_exceeded"],
    with_a_steer: ["done", "done"],
    with_aborts: ["aborted", "done"],
    with_a_summary_and_a_reset: ["done", "done", "done", "done", None],
    with_a_reset_in_mid_run: ["reset"],
    with_an_import: ["done"],
    with_a_browser: ["done"],
    with_odd_ends: ["done", "done", "done"],
    with_a_rewind: ["done", "done"],
    left_waiting: ["unfinished"],
}
UNDER_CRASHES = (with_subagents, with_a_failure_and_a_retry, with_a_steer, with_an_import, left_waiting)


@pytest.mark.parametrize("story", STORIES)
def test_unchanged_code_goes_as_it_went_and_runs_no_unsafe_tool(story):
    recording, world = recorded(story, compaction=CompactionPolicy(keep_tokens=0)), World()
    assert [each.get("end") for each in recording["runs"]] == STORIES[story]
    covered = replay(bakery(world=world), recording, crashes=story in UNDER_CRASHES)
    assert (world.effects, world.baking.is_set(), covered.crashes > 0) == ([], False, story in UNDER_CRASHES)


def test_an_approval_that_expired_expires_again():
    clock = FakeClock()

    async def story(harness, chat):
        asked = await chat.submit("refund()")
        await held(harness)
        clock.advance(3601)
        await asked.wait()

    recording = recorded(story, clock=clock)
    assert recording["runs"][0]["steps"][1]["calls"][0]["approval"] == {"verdict": "expired"}
    replay(bakery(), recording, crashes=False)


def hooked(**hooks):
    return {"extensions": [Extension("new", **hooks)]}


def guarded(**checks):
    return {"extensions": [Guard(**checks)]}


CHANGES = {
    "a result": (
        {"world": World(cents=130)},
        'run 1 \\("price.*, step 2, in the result of price.*\n  Recorded: .* 120 .*\n  Today: .* 130 ',
    ),
    "a prompt": (hooked(sections={"tone": "Be curt."}), "section tone .*\n.*Be kind.\n.*Be curt."),
    "a new approval": ({"held": ["bake"]}, "the call bake.*\n.*Nobody is asked.\n.*It waits for approval."),
    "a new block": (
        hooked(before_tool=lambda ctx, call: Block("No oven.") if call.name == "bake" else None),
        "result of bake.*\n.*Baked.*\n.*blocked. No oven.",
    ),
    "an input guard": (guarded(input=lambda ctx, text: Block("No.")), "step 1.*\n.*\n.*The input is refused: No."),
    "an output guard": (
        guarded(output=lambda ctx, text: text.replace("got", "***")),
        "step 3.*\n.*got: .*\n.*\\*\\*\\*: ",
    ),
    "a redacted result": (
        hooked(after_tool=lambda ctx, call, result: result.text.replace("Baked", "Burnt")),
        "result of bake.*\n.*Baked.*\n.*Burnt",
    ),
    "a limit": ({"agent": Agent("test/model", max_turns=1)}, "step 3.*\n.*The model answers.*\n.*ends as turn_limit"),
    "a nudge": (hooked(on_yield=lambda ctx, response: "More."), "step 4.*\n.*The run is answered.\n.*told: More."),
    "a broken hook": (hooked(before_request=lambda ctx, request: {}["key"]), "hook_error(.|\n)*KeyError: 'key'"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_it_says_where_changed_code_first_differs(change):
    options, message = CHANGES[change]
    with pytest.raises(Difference, match=message):
        replay(bakery(**options), recorded("price() bake()"))


def test_a_difference_in_a_subagent_is_found_there():
    with pytest.raises(Difference, match=r'step 2, in the subagent of delegate, at its run 1 \("price\(\)"\), step 2'):
        replay(bakery(world=World(cents=1)), recorded('delegate(job="price()")'))


def test_a_difference_names_the_tools_whose_effects_are_missing():
    async def story(harness, chat):
        await say(chat, "bake()"), await say(chat, "count()")

    recording = recorded(story)
    with pytest.raises(Difference, match="what they change is missing: bake"):
        replay(bakery, recording)
    replay(bakery, recording, real=["bake"], crashes=False)


def test_a_real_tool_does_not_run_once_its_approval_is_gone():
    recording, world = recorded(with_approvals), World()
    with pytest.raises(Difference, match=r"It waits for approval.\n.*Nobody is asked."):
        replay(bakery(world=world, held=[]), recording, real=["refund"])
    assert world.effects == []
    replay(bakery(world=world), recording, real=["refund"], crashes=False)
    assert world.effects == ["refunded 3"]


def test_a_call_that_was_blocked_is_not_let_through():
    recording, world = recorded("bake()", **hooked(before_tool=lambda ctx, call: Block("No."))), World()
    with pytest.raises(Difference, match="It is let through"):
        replay(bakery(world=world), recording, real=["bake"])
    assert world.effects == []


def test_a_real_unsafe_tool_may_be_cut_off_by_a_crash_and_a_safe_one_must_survive_it():
    worlds = []
    covered = replay(lambda: worlds.append(World()) or bakery(world=worlds[-1]), recorded("bake()"), real=["bake"])
    assert covered.crashes and {len(each.effects) for each in worlds} == {0, 1}
    recording = recorded("count()")
    with pytest.raises(TrialFailed, match=r'Recorded: 1\n  Today:    2(.|\n)*replay\(\.\.\., crashes="') as failure:
        replay(bakery, recording)
    with pytest.raises(TrialFailed, match="Today:    2"):
        replay(bakery, recording, crashes=str(failure.value).split('"')[-2])


def test_what_may_differ_can_be_named():
    recording = recorded("price()")
    dearer = bakery(world=World(cents=130), **hooked(sections={"tone": "Be curt."}))
    replay(dearer, recording, ignore=[r"\d+ cents", "kind|curt"], crashes=False)
    replay(dearer, recording, stored=["price"], ignore_prompt=True, crashes=False)
    for options, advice in [
        ({"stored": ["prise"]}, "no tool 'prise'"),
        ({"real": "bake"}, "takes a list"),
        ({"ignore": ["("]}, "is none"),
    ]:
        with pytest.raises(InvalidInput, match=advice):
            replay(dearer, recording, **options)


def test_hooks_that_add_to_what_they_get_do_not_add_twice():
    footers = hooked(
        before_input=lambda ctx, message: f"{message.text} ",
        after_response=lambda ctx, response: replace(response, text=f"{response.text} Bye."),
        after_tool=lambda ctx, call, result: f"<{result.text}>",
    )
    replay(bakery(held=[], **footers), recorded("price() refund()", held=[], **footers), crashes=False)


def test_a_safe_tool_that_reaches_outside_gives_its_recorded_result():
    with socket.create_server(("127.0.0.1", 0)) as mill:
        world = World(port=mill.getsockname()[1])
        recording = recorded("order() stock() batch()", world=world)
        mill.accept()[0].close()
        mill.setblocking(False)
        with pytest.warns(UserWarning) as told:
            replay(bakery(world=world), recording, crashes=False)
        reached = sorted(str(each.message).partition(",")[0] for each in told)
        assert reached == [
            "The tool batch reached for the tool bake",
            "The tool order reached for the network",
            "The tool stock reached for its environment",
        ]
        with pytest.raises(BlockingIOError):
            mill.accept()
        assert world.effects == ["baked"]
        replay(bakery(world=world), recording, real=["order"], stored=["stock", "batch"], crashes=False)
        mill.accept()[0].close()


def test_a_replay_starts_no_schedule_no_mcp_server_and_pages_nobody(folder):
    @task
    async def morning(ctx):
        ctx.deps.effects.append("morning")

    recording, world = recorded("bake()"), World()
    recording["runs"][0]["steps"][1]["calls"][0]["name"] = "oven_heat"
    recording["runs"][0]["steps"][1]["prompt"]["mcp_oven"] = "Mind the heat."
    extensions = [
        Extension("days", schedules=[Schedule("morning", "* * * * *", morning)]),
        MCP("oven", command=["touch", "started"]),
    ]
    replay(bakery("live.db", world, extensions=extensions, on_report=world.effects.append), recording, crashes=False)
    assert (world.effects, [*folder.glob("live.db*")], (folder / "started").exists()) == ([], [], False)


def test_setup_writes_what_the_recording_lacks():
    name = Document("name", str)

    async def greet(ctx):
        return await ctx.document(name)

    def setup(chat):
        return chat.commit(lambda tx: tx.set_document(name, "Ada"))

    async def story(harness, chat):
        await setup(chat), await say(chat, "one")

    recording = recorded(story, **(options := hooked(sections={"who": greet})))
    with pytest.raises(Difference, match="section who"):
        replay(bakery(**options), recording)
    replay(bakery(**options), recording, setup=setup)


HOSTILE = "\"\"\"''' {0} \\\n);import os;os.mkdir('run')#\r\x00\x1b[2J\u2028\u202e \U0001f600 \\N{x} " * 4


def test_the_file_runs_under_pytest_and_stored_text_stays_text(folder):
    name = '../"""; import os #'

    async def happen():
        async with porter(folder) as harness:
            chat = await harness.conversation(name, metadata={"'}": "{x}"})
            await say(chat, HOSTILE)
            asked = await chat.submit("pay")
            await Approvals.allow(harness, await held(harness), by=HOSTILE)
            await asked.wait()

    asyncio.run(happen())
    write_app(folder)
    told = make_test("agents.db", name, "app.py", "-o", "tests/test_it.py")
    assert "2 runs" in told and "These give their recorded results: pay." in told
    written = folder / "tests/test_it.py"
    assert all(line.isprintable() for line in written.read_text().split("\n"))
    assert runpy.run_path(written)["RECORDING"]["runs"][0]["steps"][0] == {"user": HOSTILE}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-o", f"pythonpath={TESTS}", written]
    assert "2 passed" in subprocess.run(command, capture_output=True, text=True, cwd=folder / "tests").stdout
    assert (effects(folder), [*folder.rglob("run")], [*folder.rglob("effects")]) == (
        ["pay 5"],
        [],
        [folder / "effects"],
    )
    assert "test_import_os.py, with 1 run" in make_test("agents.db", name, "app.py", "--runs", "1")


def test_mistakes_are_explained(folder):
    async def story(harness, chat):
        await say(chat, "one")
        await (await harness.conversation("quiet")).write("Only this.", kind="user")

    recorded(story)
    before, code = (folder / "test_it.py").read_text(), "support.bakery:harness"
    for arguments, advice in [
        (["shop.db", "chat", code, "-o", "test_it.py"], "--force"),
        (["shop.db", "other", code], "repertory ls"),
        (["shop.db", "quiet", code], "nothing to replay"),
        (["shop.db", "chat", "nowhere:harness"], "no module"),
        (["shop.db", "chat", code, "--real", "bakke"], "no tool 'bakke'"),
        (["http://127.0.0.1", "chat", code], "not a server"),
    ]:
        assert advice in make_test(*arguments, status=2)
    assert [each.read_text() for each in folder.glob("*.py")] == [before]


SAID = ["hi", "price()", "refund()", "fail", 'delegate(job="refund()")', "close()", "hand_over()", "garble"]


@pytest.mark.parametrize("seed", range(12))
def test_whatever_users_do_in_whatever_order_goes_as_it_went(seed):
    luck = random.Random(seed)

    async def story(harness, chat):
        async def decide(answer):
            for each in await Approvals.pending(harness):
                await answer(harness, each)

        async def limit():
            if (await chat.info()).run_id is None:
                await chat.configure(max_turns=luck.choice([1, None]))

        sends = [chat.submit, partial(chat.submit, when_busy="steer")] * 3 + [
            partial(chat.write, kind="user"),
            chat.reset,
        ]
        others = [
            chat.abort,
            chat.retry,
            chat.compact,
            limit,
            partial(decide, Approvals.allow),
            partial(decide, Approvals.deny),
        ]
        await chat.submit("hi")
        for _ in range(16):
            with suppress(ConversationBusy):
                await (luck.choice(sends)(luck.choice(SAID)) if luck.random() < 0.55 else luck.choice(others)())
            if luck.random() < 0.5:
                await harness.run_until_idle()

    replay(bakery, recorded(story, compaction=CompactionPolicy(keep_tokens=0)), crashes=False)
