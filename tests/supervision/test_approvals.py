import asyncio

import pytest

from repertory.actors import Agent, Call, DefinitionError, Extension, InvalidInput, NotFound, ToolContext, task, tool
from repertory.extensions.approvals import Approval, Approvals, Decision, Receipt
from repertory.extensions.testing import FakeClock
from support.agents import make_harness, transcript
from support.watching import until


@tool
async def pay(ctx: ToolContext, amount: int) -> str:
    """Pay."""
    ctx.deps.append(amount)
    return f"paid {amount}"


def pays_each_number(request):
    last = request.messages[-1]
    if last.role == "tool":
        return " | ".join(each.text for each in request.messages if each.role == "tool")
    return [Call("pay", {"amount": int(word)}) for word in last.text.split() if word.isdigit()] or f"re: {last.text}"


def bank(store="memory:", approvals=None, *, tools=(pay,), **options):
    extensions = [approvals or Approvals([pay])]
    return make_harness(store, pays_each_number, tools=tools, extensions=extensions, deps=[], **options)


async def waiting(harness, count=1):
    async def look():
        found = await Approvals.pending(harness)
        return found if len(found) == count else None

    return await until(harness, look)


async def test_an_allowed_call_runs_and_the_transcript_says_who_decided():
    async with bank() as harness:
        chat = await harness.root()
        submission = await chat.submit("5")
        (held,) = await waiting(harness)
        assert (held.tool, held.arguments, held.conversation_id, harness.deps) == ("pay", {"amount": 5}, chat.id, [])
        assert await Approvals.allow(harness, held, by="ops") == Receipt("accepted", Decision("allowed", "ops"))
        assert (await submission.wait()).text == "paid 5"
        (record,) = [entry async for entry in chat.entries() if entry.kind == "approval_decision"]
        assert (record.text, record.data["by"], record.data["call"]) == ("pay: allowed by ops", "ops", held.call_id)
        assert await Approvals.pending(harness) == []


async def test_three_approvals_answered_out_of_order_across_a_restart_each_affect_their_own_call(tmp_path):
    async with bank(tmp_path / "a.db") as harness:
        submission = await (await harness.root()).submit("1 2 3")
        one, two, three = sorted(await waiting(harness, 3), key=lambda each: each.arguments["amount"])
        await Approvals.deny(harness, three, reason="Too much.")
    async with harness:
        assert {each.id for each in await Approvals.pending(harness)} == {one.id, two.id}
        assert (await Approvals.allow(harness, two.id, arguments={"amount": 20})).status == "accepted"
        assert (await Approvals.allow(harness, two.id, arguments={"amount": 20})).status == "duplicate"
        assert await Approvals.allow(harness, three) == Receipt("conflict", Decision("denied", reason="Too much."))
        assert await Approvals.pending(harness) == [one]
        await Approvals.allow(harness, one)
        assert (await submission.wait()).text.split(" | ") == [
            "paid 1",
            '[A person changed the arguments to {"amount": 20}.]\npaid 20',
            "The call was blocked. A person denied it. Too much.",
        ]
        assert sorted(harness.deps) == [1, 20]


async def test_of_answers_that_race_exactly_one_counts():
    async with bank() as harness:
        submission = await (await harness.root()).submit("5")
        (held,) = await waiting(harness)
        receipts = await asyncio.gather(*(Approvals.allow(harness, held, arguments={"amount": n}) for n in range(10)))
        await submission.wait()
        assert sorted(each.status for each in receipts) == ["accepted"] + ["conflict"] * 9
        assert {each.decision.arguments["amount"] for each in receipts} == set(harness.deps)
        assert len(harness.deps) == 1


async def test_after_an_abort_the_next_message_is_served_and_a_late_approval_runs_nothing():
    async with bank() as harness:
        chat = await harness.root()
        await chat.submit("5")
        (held,) = await waiting(harness)
        await chat.abort()
        assert (await chat.ask("hello")).text == "re: hello"
        assert await Approvals.allow(harness, held) == Receipt("late", None)
        assert harness.deps == await Approvals.pending(harness) == await harness.inspect() == []
        assert ("tool_result", "The tool pay was aborted.", "aborted") in await transcript(chat)


async def test_a_deadline_that_passes_while_the_process_is_down_blocks_the_call(tmp_path):
    clock = FakeClock()
    async with bank(tmp_path / "a.db", Approvals([pay], timeout=3600), clock=clock) as harness:
        submission = await (await harness.root()).submit("5")
        (held,) = await waiting(harness)
        assert held.deadline == held.requested + 3600
    clock.advance(3601)
    async with bank(tmp_path / "a.db", clock=clock, resume=False) as harness:
        assert (await Approvals.allow(harness, held)).status == "late"
        harness.resume()
        answer = await (await harness.submission(submission.id)).wait()
        assert answer.text == "The call was blocked. Nobody approved it in time."
        assert await Approvals.allow(harness, held) == Receipt("late", Decision("expired"))
        assert harness.deps == []


@pytest.mark.parametrize(
    ("tools", "expected"),
    [([pay], "paid 5"), ([], "The tool pay is not available. Available tools: none.")],
)
async def test_a_parked_call_goes_on_after_the_prompt_and_tools_have_changed(tmp_path, tools, expected):
    async with bank(tmp_path / "a.db") as harness:
        submission = await (await harness.root()).submit("5")
        (held,) = await waiting(harness)
    changed = Agent(model="test/model", instructions="Be brief.")
    async with bank(tmp_path / "a.db", Approvals([]), tools=tools, agent=changed) as harness:
        assert (await Approvals.allow(harness, held)).status == "accepted"
        assert (await (await harness.submission(submission.id)).wait()).text == expected


async def test_a_denial_holds_when_the_extension_is_retired_after_a_restart(tmp_path):
    async with bank(tmp_path / "a.db") as harness:
        submission = await (await harness.root()).submit("5")
        (held,) = await waiting(harness)
    async with bank(tmp_path / "a.db", Extension("nothing"), retired=["approvals"]) as harness:
        await Approvals.deny(harness, held)
        assert "now gone" in (await (await harness.submission(submission.id)).wait()).text
        assert harness.deps == []


async def test_bad_answers_raise_and_leave_the_call_pending():
    async with bank() as harness:
        chat = await harness.root()
        await chat.submit("5")
        (held,) = await waiting(harness)
        with pytest.raises(InvalidInput, match=r"still pending.*amount"):
            await Approvals.allow(harness, held, arguments={"amount": "plenty"})
        with pytest.raises(InvalidInput, match="a dict"):
            await Approvals.allow(harness, held, arguments=[1])
        with pytest.raises(InvalidInput, match="strings"):
            await Approvals.deny(harness, held, by=7)
        for wrong in ("nonsense", (await chat.info()).run_id):
            with pytest.raises(NotFound):
                await Approvals.allow(harness, wrong)
        assert await Approvals.pending(harness) == [held]


async def test_a_notice_goes_out_once_the_call_can_be_answered():
    @task
    async def notify(ctx, held: Approval):
        assert await Approvals.pending(harness) == [held]
        await Approvals.allow(harness, held, by="bot")

    async with bank(approvals=Approvals([pay], notify=notify)) as harness:
        chat = await harness.root()
        assert (await chat.ask("5")).text == "paid 5"
        kinds = [row[0] for row in await transcript(chat)]
        assert kinds == ["user", "assistant", "approval_request", "approval_decision", "tool_result", "assistant"]


async def test_a_bare_signal_approves_nothing():
    async with bank() as harness:
        submission = await (await harness.root()).submit("5")
        (held,) = await waiting(harness)
        await harness.signal(held.id, "approval", {"verdict": "allowed"})
        assert "blocked" in (await submission.wait()).text
        assert harness.deps == []


async def test_a_condition_narrows_what_is_held():
    async with bank(approvals=Approvals("*", when=lambda ctx, call: call.arguments["amount"] > 100)) as harness:
        chat = await harness.root()
        assert (await chat.ask("5")).text == "paid 5"
        await chat.submit("500")
        assert (await waiting(harness))[0].arguments == {"amount": 500}


async def test_pending_is_listed_for_one_conversation_by_name_or_handle():
    async with bank() as harness:
        first, second = await harness.conversation("first"), await harness.conversation("second")
        await first.submit("1")
        await second.submit("2")
        await waiting(harness, 2)
        assert [each.arguments for each in await Approvals.pending(harness, "first")] == [{"amount": 1}]
        assert [each.arguments for each in await Approvals.pending(harness, second)] == [{"amount": 2}]


@pytest.mark.parametrize("options", [{"tools": "pay"}, {"tools": pay}, {"tools": [print]}, {"tools": [], "timeout": 0}])
def test_a_definition_that_would_guard_nothing_is_refused(options):
    with pytest.raises(DefinitionError):
        Approvals(**options)


@pytest.mark.parametrize(("options", "remedy"), [({"when": True}, "lambda ctx, call"), ({"notify": print}, "@task")])
def test_an_option_of_the_wrong_kind_is_refused_with_its_remedy(options, remedy):
    with pytest.raises(DefinitionError, match=remedy):
        Approvals([pay], **options)
