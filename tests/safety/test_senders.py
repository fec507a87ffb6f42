"""Tools act for whoever sent the input, names lead to no one else's conversation, and errors keep their secrets."""

from functools import partial

import pytest

from repertory.actors import (
    Call,
    Extension,
    InvalidInput,
    ModelError,
    ToolContext,
    ToolError,
    task,
    tool,
)
from repertory.extensions import Subagents
from support.agents import Gate, calls_named_tools, make_harness, transcript
from support.conversations import Model, held_by, in_turn
from support.watching import Reports, at_rest

ADMIN, GUEST = {"user": "admin", "may_close": True}, {"user": "guest"}


@tool
async def whoami(ctx: ToolContext) -> str:
    ctx.deps.append(dict(ctx.metadata))
    return "seen"


@task
async def post(ctx, channel: str):
    ctx.deps.append((channel, ctx.wake.value.text or ctx.wake.value.reason))


def first_held(gate, reply):
    return lambda request: held_by(gate, reply)(request) if len(request.messages) == 1 else calls_named_tools(request)


async def test_a_steer_joins_the_run_under_its_own_sender():
    async with make_harness(reply=first_held(gate := Gate(), Call("whoami")), tools=[whoami], deps=[]) as harness:
        first = await (chat := await harness.root()).submit("hello", metadata=ADMIN)
        steer = await chat.submit("whoami", when_busy="steer", metadata=GUEST)
        gate.open()
        assert (await first.wait()).entry_id == (await steer.wait()).entry_id
        assert harness.deps == [ADMIN, GUEST]


@pytest.mark.parametrize(("second", "seen"), [(GUEST, [ADMIN, GUEST]), (ADMIN, [ADMIN])])
async def test_only_the_inputs_of_one_sender_start_a_run_together(second, seen):
    async with make_harness(reply=first_held(gate := Gate(), "hi"), tools=[whoami], deps=[]) as harness:
        await (chat := await harness.root()).submit("hello")
        await chat.submit("whoami", when_busy="steer", metadata=ADMIN)
        await chat.submit("whoami", metadata=second)
        gate.open()
        await chat.idle()
        assert harness.deps == seen


async def test_another_senders_written_message_waits_for_the_end_of_the_run():
    async with make_harness(reply=first_held(gate := Gate(), Call("whoami")), tools=[whoami], deps=[]) as harness:
        await (chat := await harness.root()).submit("hello", metadata=ADMIN)
        await chat.write("whoami", kind="user", metadata=GUEST)
        gate.open()
        await chat.idle()
        assert (await transcript(chat))[-2:] == [("assistant", "got: seen"), ("user", "whoami")]


async def test_a_retry_keeps_the_sender_and_every_delivery_across_a_restart(tmp_path):
    options = {"tools": [whoami], "tasks": [post], "deps": (seen := [])}
    model = Model(in_turn(held_by(gate := Gate(), Call("nothing")), ModelError("No."), ModelError("No.")))
    async with model.harness(tmp_path / "a.db", **options) as harness:
        await (chat := await harness.root()).submit("hello", metadata=ADMIN, deliver=(post, "#a"))
        await chat.submit("whoami", when_busy="steer", metadata=GUEST, deliver=(post, "#b"))
        gate.open()
        await chat.idle()
        await (await chat.retry()).wait()
        await at_rest(harness)
    seen.clear()
    async with make_harness(tmp_path / "a.db", **options) as harness:
        await (await (await harness.root()).retry()).wait()
        await at_rest(harness)
    assert (seen[0], sorted(seen[1:])) == (GUEST, [("#a", "got: seen"), ("#b", "got: seen")])


@pytest.mark.parametrize("how", ["write", "reset"])
async def test_a_retry_does_not_run_a_later_senders_words_as_the_failed_one(how):
    async with Model(in_turn(ModelError("No."), Call("whoami"), "ok")).harness(tools=[whoami], deps=[]) as harness:
        await (await (chat := await harness.root()).submit("hello", metadata=ADMIN)).wait()
        await (chat.reset("x", metadata=GUEST) if how == "reset" else chat.write("x", kind="user", metadata=GUEST))
        await (await chat.retry()).wait()
        assert "may_close" not in harness.deps[0]


async def test_a_subagent_acts_for_each_sender_and_keeps_no_rights_of_the_first():
    def reply(request):
        match request.messages[-1].text:
            case "spawn":
                return Call("spawn_subagent", {"name": "aide", "job": "whoami"})
            case "message":
                return Call("message_subagent", {"name": "aide", "message": "whoami"})
            case "delegate":
                return Call("delegate", {"job": "whoami"})
        return Call("whoami") if request.messages[-1].text == "whoami" else "ok"

    async with make_harness(reply=reply, tools=[whoami], extensions=[Subagents()], deps=[]) as harness:
        chat = await harness.conversation(metadata={"tenant": "acme"})
        for text, sender in (("spawn", ADMIN), ("message", GUEST), ("delegate", GUEST)):
            await chat.ask(text, metadata=sender)
            await at_rest(harness)
        assert harness.deps == [{"tenant": "acme", **each} for each in (ADMIN, GUEST, GUEST)]


async def test_what_a_tool_submits_to_its_own_conversation_has_its_sender():
    @tool
    async def later(ctx: ToolContext) -> None:
        await ctx.chat.submit("whoami")

    async with make_harness(tools=[later, whoami], deps=[]) as harness:
        chat = await harness.conversation(metadata={"user": "owner"})
        await chat.ask("later", metadata=GUEST)
        await chat.idle()
        assert harness.deps == [GUEST]


async def test_a_name_leads_to_no_conversation_with_other_metadata_or_another_source():
    async with make_harness() as harness:
        template = await harness.conversation("template")
        await template.ask("one")
        acme, beta = [await template.fork(each, metadata={"tenant": each}) for each in ("acme", "beta")]
        assert await harness.conversation("acme", metadata={"tenant": "acme"}, fork=template) == acme
        for attempt in (
            harness.conversation("acme", metadata={"tenant": "beta"}),
            harness.conversation("acme", metadata={"tenant": "beta"}, create=False),
            harness.conversation("acme", fork=beta),
            template.fork("acme", metadata={"tenant": "beta"}),
            beta.fork("acme"),
        ):
            with pytest.raises(InvalidInput, match="'acme' exists"):
                await attempt


def leak(*args):
    raise ConnectionError("https://example.test/?key=hunter2")


@tool
async def fetch(ctx: ToolContext) -> str:
    return leak()


@pytest.mark.parametrize("shown", [False, True])
@pytest.mark.parametrize(
    "hooks",
    [
        {},
        {"before_tool": leak},
        {"after_tool": leak},
        {"wrap_tool": {"*": leak}},
        {"wrap_request": leak},
        {"before_request": leak},
        {"sections": {"date": leak}},
    ],
    ids=lambda hooks: next(iter(hooks), "tool"),
)
async def test_the_text_of_an_error_goes_to_the_operator_alone_unless_its_type_is_named(hooks, shown, caplog):
    options = {"on_report": (reports := Reports()), "shown_errors": [OSError] if shown else []}
    async with make_harness(tools=[fetch], extensions=[Extension("x", **hooks)], **options) as harness:
        answer = await (await (chat := await harness.root()).submit("fetch")).wait()
        public = f"{answer} {await transcript(chat)}"
    assert "ConnectionError" in public and ("hunter2" in public) == shown
    assert shown or f"(reference {reports[-1].task_id})" in public
    assert "hunter2" in reports[0].message and f"Task {reports[-1].task_id}" in caplog.text


async def test_a_faulted_task_keeps_its_secret_and_a_tool_error_still_speaks():
    @tool
    async def refuse() -> None:
        raise ToolError("No such order.")

    async with make_harness(tools=[refuse], tasks=[job := task(lambda ctx: leak(), name="job")]) as harness:
        ended = await (await (chat := await harness.root()).start(job)).wait()
        assert ended.error == f"ConnectionError (reference {ended.id})"
        assert (await chat.ask("refuse")).text == "got: No such order."


@pytest.mark.parametrize("how", ["write", "reset"])
async def test_a_retry_acts_for_the_writer_of_what_it_answers(how):
    async with make_harness(tools=[whoami], deps=[]) as harness:
        chat = await harness.conversation(metadata={"user": "owner"})
        await (chat.reset if how == "reset" else partial(chat.write, kind="user"))("whoami", metadata=GUEST)
        await (await chat.retry()).wait()
        assert harness.deps == [GUEST]


async def test_a_reset_ends_the_run_though_another_senders_message_is_before_it():
    async with make_harness(reply=first_held(gate := Gate(), Call("whoami")), tools=[whoami], deps=[]) as harness:
        first = await (chat := await harness.root()).submit("hello", metadata=ADMIN)
        await chat.write("whoami", kind="user", metadata=GUEST)
        await chat.reset()
        gate.open()
        assert (await first.wait()).reason == "reset"


async def test_a_fork_acts_for_the_sender_and_a_subagent_keeps_what_it_was_given():
    @tool
    async def consult(ctx: ToolContext) -> None:
        await (await ctx.chat.fork()).ask("whoami")
        await (await ctx.conversation(metadata={"role": "viewer"})).ask("whoami")

    async with make_harness(tools=[consult, whoami], deps=[]) as harness:
        await (await harness.conversation(metadata={"role": "viewer"})).ask("consult", metadata={"role": "admin"})
        assert harness.deps == [{"role": "admin"}, {"role": "viewer"}]


async def test_an_automatic_summary_has_the_metadata_of_its_run():
    seen, model = [], Model(lambda request: "ok", context_window=1000)
    router = Extension("router", before_request=lambda ctx, request: seen.append((ctx.summarizing, ctx.metadata)))
    async with model.harness(extensions=[router]) as harness:
        for _ in range(4):
            await (await harness.root()).ask("words " * 200, metadata=GUEST)
        await at_rest(harness)
    assert (True, GUEST) in seen and all(metadata == GUEST for _, metadata in seen)


async def test_a_tool_error_speaks_from_inside_a_task_group():
    @tool
    async def both() -> None:
        raise ExceptionGroup("two", [ToolError("No such order."), KeyError("hunter2")])

    async with make_harness(tools=[both]) as harness:
        text = (await (await harness.root()).ask("both")).text
    assert "No such order." in text and "KeyError (reference" in text and "hunter2" not in text
