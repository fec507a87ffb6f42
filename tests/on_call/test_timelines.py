"""What happened in a run, and what the model saw."""

from dataclasses import replace

import pytest

from repertory.actors import (
    Agent,
    Call,
    Extension,
    Image,
    Message,
    ModelError,
    NotFound,
    RetryPolicy,
    ToolSpec,
    Usage,
    tool,
)
from repertory.extensions import Approvals, Scripted, Subagents
from repertory.extensions.testing import FakeClock
from support.agents import calls_named_tools, make_harness
from support.night import SECRET, listed, night_harness, ran
from support.watching import sleepers
from support.workflows import run_through


def outline(timeline):
    return [(each.kind, each.name, each.status) for each in timeline.steps]


async def test_calls_approvals_and_tracebacks_of_one_run_among_several(night):
    host, clock = night.host, night.clock
    chat = await ran(host, "a", "before")
    began, submissions = clock.now(), [await chat.submit(text) for text in ("pay crash", "after")]
    [call] = await sleepers(night.harness, "approval")
    await night.harness.run_until_idle()
    live = await host.timeline(run := await anext(host.runs()))
    assert outline(live)[2:] == [
        ("call", "pay", "waiting"),
        ("call", "crash", "failed"),
        ("approval", "pay", "waiting"),
    ]
    clock.advance(60)
    await Approvals.allow(night.harness, call.id, by="ada")
    await submissions[1].wait()

    timeline = await host.timeline(run)
    given, asked, paid, crashed, approval, answered = timeline.steps
    assert (given.text, asked.data, asked.usage) == (
        "pay crash",
        {"try": 1, "calls": ["pay", "crash"]},
        Usage(10, 5, cost=0.01, turns=1),
    )
    assert (paid.text, paid.started, paid.ended, paid.traceback) == ("paid", began, began + 60, None)
    assert (approval.text, approval.call_id, approval.ended - approval.started) == ("allowed by ada", paid.id, 60)
    assert (SECRET in crashed.traceback, "in crash" in crashed.traceback, SECRET in crashed.text) == (True, True, False)
    assert (answered.kind, timeline.run.usage.turns, timeline.run.usage.cost) == ("request", 2, 0.02)
    assert [each.text for each in (await host.timeline(await anext(host.runs()))).steps] == ["after", "re: after"]
    with pytest.raises(NotFound, match="no run"):
        await host.timeline(call.id)


async def test_retries_and_subagents_have_their_times():
    clock, failures = FakeClock(), [ModelError("Busy.", retryable=True)]

    def reply(request):
        clock.advance(2)
        if failures:
            raise failures.pop()
        return Call("delegate", {"job": "look"}) if request.messages[-1].text == "go" else "seen"

    options = {"providers": {"test": Scripted(reply)}, "retry": RetryPolicy(delay=10, jitter=0), "clock": clock}
    async with night_harness(extensions=[Subagents()], **options) as harness:
        await harness.schedule("daily").pause()
        await run_through(harness, clock, ran(harness, "a", "go"))
        timeline = await harness.timeline(await anext(harness.runs(conversation="a")))
        spans = [(each.kind, each.status, round(each.ended - each.started)) for each in timeline.steps[1:]]
        assert spans == [
            *[("request", "failed", 2), ("retry", "done", 10), ("request", "done", 2)],
            *[("call", "done", 2), ("subagent", "done", 2), ("request", "done", 2)],
        ]
        _, _, _, second, call, subagent, _ = timeline.steps
        assert (second.data["try"], subagent.call_id, subagent.usage.turns) == (2, call.id, 1)
        assert [each.text for each in (await harness.timeline(subagent)).steps] == ["look", "seen"]


async def test_a_hook_that_raised_leaves_its_traceback_with_the_run():
    def guard(ctx, request):
        raise KeyError(SECRET)

    async with night_harness(extensions=[Extension("guard", before_request=guard)]) as harness:
        await ran(harness, "a", "hello")
        timeline = await harness.timeline(await anext(harness.runs(reason="hook_error")))
        assert (SECRET in timeline.traceback, SECRET in repr(timeline.without_tracebacks())) == (True, False)


def redact(ctx, request):
    messages = [replace(each, text=each.text.replace("4111", "****")) for each in request.messages[1:]]
    tools = [*request.tools[1:], ToolSpec("extra", "Added.", {"type": "object"})]
    more = {"system": request.system + " Be kind.", "tools": tools, "temperature": 0.5, "model": "other"}
    return replace(request, messages=[Message("user", "Context."), *messages], **more)


@pytest.mark.parametrize("hooks", [{}, {"before_request": redact}], ids=["plain", "rewritten"])
async def test_each_request_is_shown_as_the_provider_got_it_after_summaries_and_a_deploy(hooks, tmp_path):
    seen = []

    def reply(request):
        if "You write the summary" not in request.system:
            seen.append(request)
        return calls_named_tools(request)

    providers, agent = {"test": Scripted(reply)}, Agent(model="test/model", instructions="Be brief.", max_tokens=50)
    app = {"providers": providers, "agent": agent, "extensions": [Extension("hooks", **hooks)]}
    async with night_harness(tmp_path / "db", **app) as harness:
        chat = await ran(harness, "a", "hello " * 30_000)
        await chat.ask(["my card is 4111", Image(b"x" * 20_000)])
        await (await chat.compact()).wait()
        await chat.configure(instructions="Be slow.", tool_choice="required")
        await chat.ask("crash")
        await chat.reset("Afresh.")
        await chat.ask("bye")
    async with night_harness(tmp_path / "db") as harness:
        shown = []
        for run in reversed(await listed(harness.runs(), "id")):
            steps = [each for each in (await harness.timeline(run)).steps if each.kind == "request"]
            shown += [await harness.sent_request(run, each) for each in steps]
        with pytest.raises(NotFound, match="no request of the run"):
            await harness.sent_request(run, "e0_11_12")
    assert len(shown) == len(seen) == 5
    for mine, real in zip(shown, seen, strict=True):
        assert (mine.exact, mine.model, mine.system) == (True, f"test/{real.model}", real.system)
        assert [(each["role"], each["text"], len(each["attachments"])) for each in mine.messages] == [
            (each.role, each.text, len(each.images)) for each in real.messages
        ]
        assert [ToolSpec(**each) for each in mine.tools] == list(real.tools)
        for name in ("temperature", "max_tokens", "tool_choice"):
            assert mine.settings.get(name) == getattr(real, name)


async def test_a_request_that_hooks_changed_too_much_says_that_it_is_not_exact():
    hook = Extension("hooks", before_request=lambda ctx, request: replace(request, system="x" * 100_000))
    async with night_harness(extensions=[hook]) as harness:
        await ran(harness, "a", "hello")
        timeline = await harness.timeline(await anext(harness.runs()))
        request = await harness.sent_request(timeline.run, timeline.steps[1])
        assert (request.exact, [each["text"] for each in request.messages]) == (False, ["hello"])


async def test_a_call_says_how_often_it_was_retried():
    errors = [ConnectionError(), ConnectionError()]

    @tool(replay="safe", retry=RetryPolicy(delay=0))
    async def look() -> str:
        if errors:
            raise errors.pop()
        return "found"

    async with make_harness(tools=[look]) as harness:
        await ran(harness, "a", "look")
        call = (await harness.timeline(await anext(harness.runs()))).steps[2]
        assert (call.status, call.data["retries"]) == ("done", 2)
