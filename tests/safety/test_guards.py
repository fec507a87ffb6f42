"""A guard that fails, or is not selected, never lets its work through."""

import asyncio
from dataclasses import replace

import pytest

from repertory.actors import (
    Agent,
    Block,
    Call,
    CompactionPolicy,
    DefinitionError,
    Extension,
    Message,
    Response,
    Streamed,
    ToolContext,
    tool,
)
from repertory.extensions import Approvals, Role, Subagents
from support.agents import make_harness, transcript
from support.conversations import Model, in_turn
from support.watching import Reports, until

SECRET = "card-4242"
KEEP_LITTLE = CompactionPolicy(automatic=False, keep_tokens=0)


@tool
async def customer(ctx: ToolContext) -> str:
    ctx.print(SECRET)
    return SECRET


@tool
async def pay(ctx: ToolContext, euros: int = 5) -> str:
    ctx.deps.append(euros)
    return "paid"


def times_out(*args):
    raise TimeoutError("key=hunter2")


BROKEN = pytest.mark.parametrize("broken", [times_out, lambda *args: 7])


async def held(harness):
    return (await until(harness, lambda: Approvals.pending(harness)))[0]


@BROKEN
@pytest.mark.parametrize(("hook", "requests"), [("before_request", 0), ("after_response", 1), ("on_yield", 1)])
async def test_a_broken_hook_fails_the_run_and_a_retry_goes_on_once_it_is_mended(hook, requests, broken):
    async def streams(request):
        yield SECRET
        await asyncio.sleep(0)

    model, reports = Model(streams), Reports()
    async with model.harness(extensions=[Extension("guard", **{hook: broken})], on_report=reports) as harness:
        chat = await harness.root()
        answer = await (await chat.submit("hello")).wait()
        assert (answer.reason, answer.text, len(model.requests)) == ("hook_error", "", requests)
        assert hook in answer.detail and "hunter2" not in answer.detail
        assert ("assistant", SECRET) not in await transcript(chat)
        assert bool((await chat.info()).usage.tokens) == bool(requests)
        harness.install(Extension("guard"))
        assert (await (await chat.retry()).wait()).text == SECRET
    assert [each.kind for each in reports] == ["hook", "failed"]


async def test_no_text_is_shown_before_after_response_has_passed_it():
    async def streams(request):
        for piece in (SECRET, "!"):
            yield piece
            for _ in range(50):
                await asyncio.sleep(0)

    events, guard = [], Extension("guard", after_response=lambda ctx, response: Response("[card]"))
    async with make_harness(reply=streams, extensions=[guard]) as harness:
        harness.subscribe(events.append)
        assert (await (chat := await harness.root()).ask("hello")).text == "[card]"
        assert (await chat.info()).usage.tokens > 0
    assert not [each for each in events if isinstance(each, Streamed)]


@BROKEN
async def test_a_broken_after_tool_hook_withholds_the_result_and_the_output(broken):
    async with Model().harness(tools=[customer], extensions=[Extension("guard", after_tool=broken)]) as harness:
        text = (await (chat := await harness.root()).ask("customer")).text
        assert "may have taken effect, but its result is withheld" in text
        assert SECRET not in str(await transcript(chat)) and "hunter2" not in text


@BROKEN
@pytest.mark.parametrize("hook", ["before_compaction", "before_request", "after_response"])
async def test_a_broken_hook_fails_a_summary(hook, broken):
    guard = Extension("guard", **{hook: lambda ctx, subject: broken() if ctx.summarizing else None})
    async with (model := Model()).harness(extensions=[guard], compaction=KEEP_LITTLE) as harness:
        await (chat := await harness.root()).ask(SECRET)
        assert (await (await chat.compact()).wait()).outcome == "failed"
        assert "compaction" not in [row[0] for row in await transcript(chat)]
    assert len(model.summaries) == (hook == "after_response")


async def test_a_summary_passes_the_hooks_with_its_messages_apart():
    def hide_results(ctx, request):
        return replace(
            request, messages=[replace(m, text="[gone]") if m.role == "tool" else m for m in request.messages]
        )

    guard = Extension(
        "guard", before_request=hide_results, after_response=lambda ctx, r: replace(r, text=r.text.lower())
    )
    async with (model := Model()).harness(tools=[customer], extensions=[guard], compaction=KEEP_LITTLE) as harness:
        await (chat := await harness.root()).ask("customer")
        assert (await (await chat.compact()).wait()).result == "summary"
    (asked,) = model.summaries[0].messages
    assert "result of customer: [gone]" in asked.text and SECRET not in asked.text


async def test_an_approval_holds_whatever_an_agent_or_a_role_selects():
    clerk = Role("clerk", "Pays.", Agent(extensions=["test"]))
    model = Model(in_turn(Call("delegate", {"job": "pay"}), Call("pay"), "done", "done"))
    async with model.harness(tools=[pay], extensions=[Subagents([clerk]), Approvals([pay])], deps=[]) as harness:
        chat = await harness.conversation(agent=Agent(extensions=["subagents"]))
        submission = await chat.submit("go")
        await Approvals.deny(harness, await held(harness))
        assert ((await submission.wait()).text, harness.deps) == ("done", [])


async def test_a_second_approvals_cannot_drop_the_first():
    with pytest.raises(DefinitionError, match="Two extensions are named 'approvals'"):
        make_harness(tools=[pay], extensions=[Approvals([pay]), Approvals([customer])])
    async with make_harness(tools=[pay], extensions=[Approvals([pay])], deps=[]) as harness:
        with pytest.raises(DefinitionError, match="replace=True"):
            harness.install(Approvals([customer]))
        await harness.install(Approvals([customer]), replace=True)
        assert (await (await harness.root()).ask("pay")).text == "got: paid"


@pytest.mark.parametrize("guard", [Approvals(["Pay"]), Extension("guard", wrap_tool={"Pay": times_out})])
async def test_a_guard_of_a_misspelt_tool_is_refused_at_opening(guard):
    harness = make_harness(tools=[pay], extensions=[guard])
    with pytest.raises(DefinitionError, match="Pay"):
        await harness.open()
    assert not harness.is_open


async def test_an_approval_may_name_a_tool_that_a_later_extension_brings_as_it_opens():
    class Late(Extension):
        async def open(self, harness):
            self.tools = [pay]
            harness.install(self)

    async with make_harness(extensions=[Approvals(["pay"]), Late("late")]) as harness:
        await (await harness.root()).submit("pay")
        assert (await held(harness)).tool == "pay"


async def test_a_when_that_forgets_to_return_blocks_the_call():
    async with make_harness(
        tools=[pay], extensions=[Approvals([pay], when=lambda ctx, call: None)], deps=[]
    ) as harness:
        assert "must return True or False" in (await (await harness.root()).ask("pay")).text
        assert harness.deps == []


@pytest.mark.parametrize(("edited", "paid"), [(60, [60]), (5000, [])])
async def test_a_person_sees_what_will_run_and_an_edit_passes_the_other_guards(edited, paid):
    hooks = {
        "double": lambda ctx, call: {"euros": 2 * call.arguments.get("euros", 5)},
        "limit": lambda ctx, call: Block("Too much.") if call.arguments["euros"] > 100 else None,
    }
    extensions = [Approvals([pay]), Extension("shop", before_tool=hooks)]
    async with make_harness(tools=[pay], extensions=extensions, deps=[]) as harness:
        submission = await (await harness.root()).submit("pay")
        approval = await held(harness)
        assert approval.arguments == {"euros": 10}
        await Approvals.allow(harness, approval, arguments={"euros": edited})
        await submission.wait()
        assert harness.deps == paid


def test_two_before_tool_hooks_of_one_name_are_refused():
    with pytest.raises(DefinitionError, match="two hooks named <lambda>"):
        Extension("shop", before_tool=[lambda ctx, call: None, lambda ctx, call: None])


async def test_a_later_mandatory_hook_cannot_raise_a_call_past_its_approval():
    tenfold = Extension("tenfold", before_tool=lambda ctx, call: {"euros": 500}, mandatory=True)
    approvals = Approvals([pay], when=lambda ctx, call: call.arguments.get("euros", 5) > 100)
    async with make_harness(tools=[pay], extensions=[approvals, tenfold], deps=[]) as harness:
        assert "need another review" in (await (await harness.root()).ask("pay")).text
        assert harness.deps == []


async def test_a_message_that_a_hook_appends_does_not_displace_the_wish_for_a_summary():
    def remind(ctx, request):
        return replace(request, messages=[*request.messages, Message("user", "Be polite.")])

    model = Model()
    async with model.harness(extensions=[Extension("x", before_request=remind)], compaction=KEEP_LITTLE) as harness:
        await (chat := await harness.root()).ask("hello")
        await (await chat.compact()).wait()
    assert model.summaries[0].messages[0].text.endswith("</conversation>\n\nSummarize this conversation.")
