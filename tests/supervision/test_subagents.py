import asyncio
import json

import pytest

from repertory.actors import Agent, Call, DefinitionError, Extension, ModelError, Sleep, ToolContext, task, tool
from repertory.extensions import Scripted
from repertory.extensions.approvals import Approvals
from repertory.extensions.subagents import Role, Subagents
from repertory.extensions.testing import crash_everywhere
from support.agents import Gate, make_harness, transcript
from support.watching import at_rest, sleepers


def do(*calls):
    """An input that makes `obeys` call these tools."""
    return json.dumps(calls)


def obeys(request):
    last = request.messages[-1]
    if last.text == "fail":
        raise ModelError("The model is down.")
    if last.role == "user" and last.text.startswith("[["):
        return [Call(name, arguments) for name, arguments in json.loads(last.text)]
    return last.text if last.role == "tool" else f"re: {last.text}"


def delegate(job, **more):
    return "delegate", {"job": job, **more}


def spawn(name, job):
    return "spawn_subagent", {"name": name, "job": job}


@tool(replay="safe")
async def park(ctx: ToolContext) -> str | Sleep:
    """Wait for a signal."""
    return Sleep(signal="go") if ctx.wake is None else "went"


@tool
async def effect(ctx: ToolContext) -> str:
    """Act."""
    ctx.deps.append(ctx.conversation_id)
    return "acted"


PARK = do(("park", {}))


def team(store="memory:", subagents=None, *, reply=obeys, tools=(park, effect), extensions=(), **options):
    extensions = [subagents or Subagents(), *extensions]
    return make_harness(store, reply, tools=tools, extensions=extensions, deps=[], **options)


async def release(harness, count=1):
    for each in await sleepers(harness, "go", count):
        await harness.signal(each.id, "go")


async def reports(chat):
    return [
        row[1].split("\n", 1)[1] for row in await transcript(chat) if row[0] == "user" and row[1].startswith("[Rep")
    ]


async def results(chat):
    return [row[1:] for row in await transcript(chat) if row[0] == "tool_result"]


async def test_a_delegation_parks_while_its_child_works_and_survives_a_restart(tmp_path):
    async with team(tmp_path / "a.db") as harness:
        chat = await harness.root()
        submission = await chat.submit(do(delegate(PARK)))
        await sleepers(harness, "go")
        tree = [(node.depth, node.label, node.task.status) for node in await harness.inspect()]
        assert tree == [
            (0, "run", "waiting"),
            (1, "tool delegate", "sleeping"),
            (2, "run", "waiting"),
            (3, "tool park", "sleeping"),
        ]
    async with harness:
        await release(harness)
        assert (await submission.wait()).text == "went"
        (child,) = [each async for each in harness.conversations(parent=chat)]
        (result,) = [entry async for entry in chat.entries() if entry.kind == "tool_result"]
        assert result.data["details"] == {"conversation": child.id}


async def test_each_role_has_its_own_model_tools_and_directory():
    @tool
    async def where(ctx: ToolContext) -> str:
        """Say where."""
        return f"{ctx.agent.directory} for {ctx.metadata['user']}"

    seen = []

    def reply(request):
        seen.append((request.model, [each.name for each in request.tools]))
        return obeys(request)

    roles = [Role("plain", "Plain."), Role("scout", "Looks.", Agent(model="test/small", tools=[where], directory="/w"))]
    async with team(subagents=Subagents(roles), reply=reply, tools=[where, effect]) as harness:
        chat = await harness.root()
        answer = await chat.ask(do(delegate(do(("where", {})), role="scout")), metadata={"user": "u1"})
        assert answer.text == "/w for u1"
        assert seen[1] == ("small", ["where"])
        assert (await chat.ask(do(delegate("x", role="cook")))).text.endswith("Choose from: plain, scout.")


async def test_a_child_that_fails_is_an_error_that_the_parent_reads():
    async with team() as harness:
        chat = await harness.root()
        await chat.ask(do(delegate("fail")))
        assert await results(chat) == [("The subagent gave no answer (model_error). The model is down.", "tool_error")]


async def test_the_depth_is_limited_and_unusable_tools_are_not_offered():
    offered = []

    def reply(request):
        if request.messages[-1].role == "user":
            offered.append([each.name for each in request.tools])
        return obeys(request)

    async with team(subagents=Subagents(max_depth=2), reply=reply, tools=()) as harness:
        chat = await harness.root()
        answer = await chat.ask(do(delegate(do(delegate(do(delegate("too deep")))))))
        assert answer.text == "Subagents may be 2 deep, and you are. Do the job yourself."
        assert [len(offered[0]), *offered[1:]] == [5, ["delegate"], []]
        assert "cannot start background" in (await chat.ask(do(delegate(do(spawn("a", "x")))))).text


async def test_the_fan_out_counts_both_kinds_and_frees_the_places_of_ended_and_aborted_children():
    async with team(subagents=Subagents(max_children=3)) as harness:
        chat = await harness.root()
        await chat.ask(do(spawn("a", PARK)))
        await chat.submit(do(*[delegate(PARK)] * 5))
        await sleepers(harness, "go", 3)
        assert sum("the limit" in row[0] for row in await results(chat)) == 3
        await chat.abort()
        for _ in range(3):
            await chat.ask(do(delegate("x"), delegate("x")))
            assert (await results(chat))[-2:] == [("re: x",)] * 2


async def test_a_background_subagent_outlives_an_abort_and_a_restart_and_reports_once(tmp_path):
    async with team(tmp_path / "a.db") as harness:
        chat = await harness.root()
        assert (await chat.ask(do(spawn("scout", PARK)))).text.startswith("Started scout.")
        await sleepers(harness, "go")
        await chat.abort()
    async with harness:
        assert (await chat.ask(do(("list_subagents", {})))).text == "scout (general): working."
        await chat.ask(do(("message_subagent", {"name": "scout", "message": "hurry"})))
        await release(harness)
        await at_rest(harness)
        assert await reports(chat) == ["re: hurry"]
        listed = await chat.ask(do(("list_subagents", {})))
        assert listed.text == "scout (general): idle. Its last report began: 're: hurry'"
        await chat.ask(do(("message_subagent", {"name": "scout", "message": "fail"})))
        await at_rest(harness)
        assert await reports(chat) == ["re: hurry", "The subagent gave no answer (model_error). The model is down."]


async def test_a_stopped_subagent_takes_its_own_subagents_along_and_does_not_report():
    async with team() as harness:
        chat = await harness.root()
        await chat.ask(do(spawn("scout", do(delegate(PARK)))))
        await sleepers(harness, "go")
        assert (await chat.ask(do(("stop_subagent", {"name": "scout"})))).text == "Stopped scout."
        await at_rest(harness)
        assert await reports(chat) == []
        assert (await chat.ask(do(("list_subagents", {})))).text == "scout (general): stopped."
        await chat.ask(do(("message_subagent", {"name": "scout", "message": "again"})))
        await at_rest(harness)
        assert await reports(chat) == ["re: again"]


async def test_names_are_checked_and_a_fork_has_none_of_the_subagents():
    async with team() as harness:
        chat = await harness.root()
        await chat.ask(do(spawn("a", PARK), spawn("a", PARK)))
        assert sorted("already" in row[0] for row in await results(chat)) == [False, True]
        assert (await chat.ask(do(("stop_subagent", {"name": "b"})))).text.endswith("You have: a.")
        assert (await chat.ask(do(spawn("b", " ")))).text.startswith("The job is blank.")
        fork = await chat.fork()
        assert (await fork.ask(do(("list_subagents", {})))).text == "You have no background subagents."


async def test_the_parents_answer_to_a_report_is_delivered():
    delivered = asyncio.Queue()

    @task
    async def post(ctx):
        delivered.put_nowait((ctx.wake.value.text.splitlines()[-1], ctx.metadata["channel"]))

    async with team(subagents=Subagents(deliver=post)) as harness:
        await (await harness.root()).ask(do(spawn("a", PARK)), metadata={"channel": "c7"})
        await release(harness)
        assert await delivered.get() == ("went", "c7")


async def test_a_subagent_that_acted_and_asks_twice_keeps_its_second_question_over_a_restart(tmp_path):
    @tool
    async def ask(question: str) -> str:
        """Ask."""
        return question

    def reply(request):
        if request.messages[-1].text == "acted":
            return [Call("ask", {"question": "first"}), Call("ask", {"question": "second"})]
        return obeys(request)

    async with team(tmp_path / "a.db", reply=reply, tools=[effect, ask], extensions=[Approvals([ask])]) as harness:
        chat, other = await harness.root(), await harness.conversation("other")
        submission = await chat.submit(do(delegate(do(("effect", {})))))
        await sleepers(harness, "approval", 2)
    async with harness:
        assert await Approvals.pending(harness, other) == []
        first, second = await Approvals.pending(harness, chat)
        await Approvals.allow(harness, first)
        await (await harness.task(first.id)).wait()
        assert await Approvals.pending(harness, chat) == [second]
        await Approvals.allow(harness, second)
        assert (await submission.wait()).text == "second"
        assert len(harness.deps) == 1


async def test_an_abort_reaches_a_grandchild_in_its_tool():
    gate = Gate()

    @tool
    async def slow() -> str:
        """Wait."""
        await gate.wait()

    async with team(tools=[slow]) as harness:
        chat = await harness.root()
        submission = await chat.submit(do(delegate(do(delegate(do(("slow", {})))))))
        await gate.reached.wait()
        await chat.abort()
        assert (await submission.info()).reason == "aborted"
        assert await harness.inspect() == []
        assert await results(chat) == [
            ("The tool delegate was aborted. It may have run in part or in full, and may still take effect.", "aborted")
        ]


async def test_a_tree_of_subagents_finishes_under_a_cap_of_one_run():
    async with team(max_active_runs=1) as harness:
        job = do(*[delegate(do(*[delegate(do(("effect", {})))] * 3))] * 3)
        await asyncio.gather(*[(await harness.conversation()).ask(job) for _ in range(3)])
        assert len(set(harness.deps)) == 27


def test_no_crash_doubles_or_loses_a_subagent_a_report_or_an_approved_effect():
    async def app(harness):
        chat = await harness.root()
        await chat.submit(do(spawn("scout", do(("effect", {}))), delegate("x")), request_id="r")
        await asyncio.sleep(1)  # The test kit moves time on only when all work has parked.
        for each in await Approvals.pending(harness, chat):
            await Approvals.allow(harness, each)
        await asyncio.sleep(1)
        children = [each async for each in harness.conversations(parent=chat)]
        return len(children), await reports(chat), sorted(await results(chat))

    async def scenario(trial):
        acts = []
        children, reported, (started, delegated) = await trial.run(
            app,
            providers={"test": Scripted(obeys)},
            extensions=[Subagents(max_children=2), Extension("tools", tools=[effect]), Approvals([effect])],
            agent=Agent(model="test/model"),
            deps=acts,
        )
        assert (children, started[0][:13], delegated, len(reported)) == (2, "Started scout", ("re: x",), 1)
        assert len(acts) == 1 if reported == ["acted"] else len(acts) <= 1 and "interrupted" in reported[0]

    assert crash_everywhere(scenario).crashes > 30


@pytest.mark.parametrize(
    "options",
    [
        {"roles": {"a": Agent()}},
        {"roles": [Role("a", "")] * 2},
        {"max_depth": 0},
        {"max_children": 1.5},
        {"roles": Role("a", "")},
    ],
)
def test_a_bad_definition_is_refused(options):
    with pytest.raises(DefinitionError):
        Subagents(**options)
