"""A subagent that fails begins again in a fresh conversation: by its role's policy, or under a supervisor."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

import pytest

from repertory.actors import (
    Agent,
    Budget,
    Call,
    DefinitionError,
    Extension,
    Faulted,
    RetryPolicy,
)
from repertory.extensions import Approvals, Child, RestartPolicy, Role, Scripted, Subagents, Supervisor
from repertory.extensions.testing import FakeClock, crash_everywhere
from support.agents import make_harness, transcript
from support.restarts import AGAIN, DELEGATE, SPAWN, TWICE, do, hand_over, look, model, pay, team
from support.workflows import started

both_kinds = pytest.mark.parametrize("how", [DELEGATE, SPAWN], ids=["foreground", "background"])


async def last_word(harness):
    await harness.run_until_idle()
    return (await transcript(await harness.root()))[-1][1]


async def subagents_of(harness):
    return [each async for each in harness.conversations(parent=await harness.root())]


@both_kinds
async def test_a_failed_job_begins_again_in_a_fresh_conversation_after_a_durable_wait(how, tmp_path):
    clock, reports = FakeClock(), []
    async with team(RestartPolicy(delay=60), store=tmp_path / "a.db", clock=clock, reports=reports) as harness:
        await (await harness.root()).submit(hand_over(how, "count"))
        await harness.run_until_idle()
    async with harness:
        await harness.run_until_idle()
        assert len(await subagents_of(harness)) == 1
        clock.advance(60)
        assert f"1 message: count\n\n[{AGAIN}" in await last_word(harness)
        assert [each.depth for each in await subagents_of(harness)] == [1, 1]
        assert "no answer" not in str(await transcript(await harness.root()))
    assert [each.kind for each in reports] == ["failed", "restarted"]


@both_kinds
async def test_past_the_limit_the_parent_is_told_however_slowly_the_job_failed(how):
    clock = FakeClock()
    async with team(RestartPolicy(restarts=2, delay=50, within=1), clock=clock) as harness:
        await (await harness.root()).submit(hand_over(how, "hopeless"))
        while await harness.run_until_idle() is not None:
            clock.advance(60)
        assert "no answer in 3 tries (model_error)" in await last_word(harness)
        assert len(await subagents_of(harness)) == 3


@both_kinds
async def test_all_tries_share_the_roles_budget(how):
    async with team(RestartPolicy(restarts=9, delay=0), max_turns=2, budget=Budget(turns=5)) as harness:
        await (await harness.root()).submit(hand_over(how, "loop"))
        assert "budget_exceeded" in await last_word(harness)
        assert [each.usage.turns for each in await subagents_of(harness)] == [2, 2, 1]


@both_kinds
async def test_a_restart_asks_again_for_an_approval_and_tells_the_person_and_the_model_of_the_first(how):
    async with team() as harness:
        await (await harness.root()).submit(hand_over(how, "pay"), metadata={"user": "ada"})
        await harness.run_until_idle()
        (first,) = await Approvals.pending(harness)
        await Approvals.allow(harness, first, arguments={"cents": 4})
        await harness.run_until_idle()
        (second,) = await Approvals.pending(harness)
        assert (first.warning, harness.deps) == (None, ["ada"])
        assert (
            second.warning == 'This may be a repeat. Before its subagent was restarted, pay {"cents": 4} was allowed.'
        )
        await Approvals.allow(harness, second)
        assert 'pay {"cents": 4} was allowed' in await last_word(harness)
        assert harness.deps == ["ada", "ada"]


@both_kinds
async def test_an_aborted_subagent_stays_stopped(how):
    async with team() as harness:
        await (await harness.root()).submit(hand_over(how, "pay"))
        await harness.run_until_idle()
        await (await harness.conversation((await subagents_of(harness))[0].id)).abort()
        assert "no answer (aborted)" in await last_word(harness)
        assert len(await subagents_of(harness)) == 1


async def test_a_background_subagent_can_be_messaged_listed_and_stopped_while_it_waits_for_a_restart():
    clock = FakeClock()

    async def ask(text, after=0):
        await (await harness.root()).ask(text)
        await harness.run_until_idle()
        clock.advance(after)
        return await last_word(harness)

    async with team(RestartPolicy(delay=60), clock=clock) as harness:
        assert (await ask(hand_over(SPAWN, "easy"))).endswith("1 message: easy")
        await ask(do("message_subagent", name="sam", message="harder"))
        assert await ask(do("stop_subagent", name="sam"), after=60) == "Stopped sam."
        assert len(await subagents_of(harness)) == 1

        await ask(do("message_subagent", name="sam", message="hardest"))
        assert "about to begin again" in await ask(do("list_subagents"))
        report = await ask(do("message_subagent", name="sam", message="and quickly"), after=60)
        assert "only as background: easy]\n\nhardest\n\nand quickly\n\n[An earlier try" in report


async def test_a_supervisor_restarts_an_agent_and_gives_its_typed_answer():
    @dataclass
    class Count:
        sheep: int

    def reply(request):
        return '{"sheep": 3}' if AGAIN in request.messages[0].text else "Many."

    top = Supervisor("top", [Agent(output=Count)], policy=TWICE)
    async with make_harness(reply=reply, tasks=[top]) as harness:
        assert (await (await started(harness, top, "Count them.")).wait()).parse(dict[str, Count]) == {
            "subagent": Count(3)
        }


async def test_neither_restarting_a_nested_supervisor_nor_a_retry_renews_a_budget():
    spender = Child(Agent("test/sub", max_turns=2, budget=Budget(turns=7)), "loop")
    inner = Supervisor("inner", [spender], policy=RestartPolicy(restarts=1, delay=0))
    async with team(tasks=[top := Supervisor("top", [inner], policy=TWICE)]) as harness:
        handle = await started(harness, top)
        assert "budget_exceeded" in (await handle.wait()).error
        await handle.retry()
        assert "budget_exceeded" in (await handle.wait()).error
        assert (await (await harness.root()).info()).tree_usage.turns == 7


async def test_a_subagent_that_is_restarted_with_its_sibling_carries_what_was_decided_below_it():
    def reply(request):
        if request.model == "boss" and len(request.messages) == 1:
            return Call("delegate", {"job": "pay"})
        return Call("pay", {"cents": 5}) if request.model == "sub" else "ok"

    children = [Child(Agent("test/boss"), "lead", name="boss"), Child(Agent("test/sub"), "x", restart="permanent")]
    top = Supervisor("top", children, strategy="one_for_all", policy=TWICE)
    extensions = [Subagents([Role("payer", "Pays.", Agent("test/sub"))]), Approvals([pay])]
    async with make_harness(reply=reply, tools=[pay], tasks=[top], extensions=extensions) as harness:

        async def waiting():
            await harness.run_until_idle()
            found = [
                (await (await harness.conversation(each.conversation_id)).info(), each)
                for each in await Approvals.pending(harness)
            ]
            return {info.depth: each for info, each in found}

        await started(harness, top)
        await Approvals.deny(harness, (await waiting())[2])
        await (await harness.conversation((await waiting())[1].conversation_id)).abort()
        again = await waiting()
        assert (again[1].warning, again[2].warning[-28:]) == (None, 'pay {"cents": 5} was denied.')


@pytest.mark.parametrize("how", [DELEGATE, SPAWN, None], ids=["foreground", "background", "supervisor"])
def test_no_crash_adds_a_try_or_renews_a_budget(how):
    agent, policy = Agent("test/sub", max_turns=2, budget=Budget(turns=3)), RestartPolicy(restarts=2)
    top = Supervisor("top", [Child(agent, "loop")], policy=RestartPolicy(restarts=1))

    async def app(harness):
        chat = await harness.root()
        if how is None:
            with suppress(Faulted):
                await chat.start(top, key="top")
        else:
            await chat.submit(hand_over(how, "loop"), request_id="r")
        await asyncio.sleep(60)
        return [each.usage.turns for each in await subagents_of(harness)], await harness.inspect()

    async def scenario(trial):
        extensions = [Subagents([Role("helper", "", agent, policy)]), Extension("test", tools=[look], tasks=[top])]
        options = {"providers": {"test": Scripted(model)}, "extensions": extensions, "agent": Agent("test/model")}
        assert await trial.run(app, **options) == ([2, 1], [])

    assert crash_everywhere(scenario).crashes > 30


def test_a_role_refuses_another_kind_of_policy():
    with pytest.raises(DefinitionError, match="RestartPolicy"):
        Role("helper", "Helps.", restart=RetryPolicy())
