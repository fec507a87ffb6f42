"""The client's handles behave as the local ones do."""

import asyncio
import inspect
import socket
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import pytest

from repertory.actors import (
    Agent,
    Budget,
    Conversation,
    ConversationBusy,
    DefinitionError,
    Document,
    Harness,
    Image,
    InvalidInput,
    NotFound,
    RequestConflict,
    RunEnded,
    Sleep,
    Submission,
    TaskHandle,
    ToolContext,
    Unanswered,
    tool,
)
from repertory.extensions import Approvals
from repertory.hosts.client import (
    Client,
    RemoteConversation,
    RemoteSubmission,
    RemoteTask,
    ServerUnreachable,
    Unauthorized,
)
from support.agents import make_harness, transcript
from support.servers import TOKEN, serving


@dataclass
class Plan:
    steps: list[str] = field(default_factory=list)


PLAN = Document("trip/plan", Plan)


@tool(replay="safe")
async def wait(ctx: ToolContext) -> str | Sleep:
    """Waits for a signal."""
    return Sleep(signal="go") if ctx.wake is None else ctx.wake.value


@tool
def pay(amount: int = 100) -> str:
    """Pays."""
    return f"paid {amount}"


async def sleeping_call(chat):
    async with chat.watch() as watch:
        async for frame in watch:
            for call in frame.view["tools"]:
                if call["sleep"]:
                    return call["id"]
    raise AssertionError("The watch ended.")


@pytest.mark.parametrize("remote", [False, True], ids=["local", "remote"])
async def test_one_program_runs_on_a_harness_and_on_a_client(remote):
    async with serving(make_harness(tools=[wait])) as served:
        harness = served.client if remote else served.harness
        with pytest.raises(NotFound, match="no conversation named"):
            await harness.conversation("line\nbreak", create=False)
        chat = await harness.conversation("../a b", agent=Agent(max_turns=9), metadata={"tenant": "acme"})
        assert await harness.conversation("../a b", create=False) == chat

        first = await chat.submit("wait", request_id="1")
        call = await sleeping_call(chat)
        assert await chat.submit("wait", request_id="1") == first == await chat.submission("1")
        with pytest.raises(RequestConflict):
            await chat.submit("other", request_id="1")
        with pytest.raises(ConversationBusy):
            await chat.submit("other", when_busy="reject")
        for waiting in (first.wait(0.01), chat.idle(0), (await harness.task(call)).wait(0)):
            with pytest.raises(TimeoutError):
                await waiting
        steer, regret = await chat.submit("steer", when_busy="steer"), await chat.submit("regret")
        assert await chat.inbox() == [steer, regret]
        assert [await regret.withdraw(), await first.withdraw()] == [True, False]
        assert [node.label for node in await harness.inspect(chat)] == ["run", "tool wait"]
        assert await harness.signal(call, "go", "now") == "delivered"
        assert (await (await harness.submission(first.id)).wait()).text == "re: steer"

        asking = asyncio.create_task(chat.ask("wait"))
        await sleeping_call(chat)
        await chat.abort()
        with pytest.raises(Unanswered) as raised:
            await asking
        assert raised.value.reason == "aborted"
        assert (await (await chat.retry()).wait()).status == "done"

        await chat.configure(max_turns=None, budget=Budget(turns=50), tools=[wait])
        assert await chat.agent() == Agent("test/model", budget=Budget(turns=50), tools=["wait"])
        with pytest.raises(InvalidInput, match="colour"):
            await chat.configure(colour="red")
        if remote:
            slip = Agent("tset/model")
            for each in (chat.configure(model=slip.model), chat.fork(agent=slip), harness.conversation(agent=slip)):
                with pytest.raises(InvalidInput, match="no provider for tset/model"):
                    await each
        fork = await chat.fork("fork", at=(await first.info()).input_id)
        assert await chat.fork("fork") == fork
        with pytest.raises(InvalidInput, match="is no fork of this one"):
            await fork.fork(chat.name)
        with pytest.raises(InvalidInput, match="is no fork of this one"):
            await harness.conversation(chat.name, fork=fork)
        for create in (True, False):
            assert await harness.conversation(chat.name, create=create, metadata={"tenant": "acme"}) == chat
            with pytest.raises(InvalidInput, match="another value"):
                await harness.conversation(chat.name, create=create, metadata={"tenant": "beta"})
        await fork.write("A note", data={"n": 1})
        await fork.reset("Anew")
        await fork.ask(["Look", Image(b"\x89PNG\xff\xfe")])
        assert (await transcript(fork))[:4] == [
            ("user", "wait"),
            ("note", "A note"),
            ("reset", "Anew"),
            ("user", "Look"),
        ]
        assert [each.data async for each in fork.search("look")][-1]["images"][0]["data"] == "iVBOR//+"
        assert (await (await chat.compact("Be brief.")).wait()).status == "terminal"
        assert [each.name async for each in harness.conversations(metadata={"tenant": "acme"})] == ["../a b", "fork"]
        async with fork.watch() as watch:
            await fork.delete()
            with pytest.raises(NotFound, match="deleted"):
                await asyncio.wait_for(_drain(watch), 30)


@pytest.mark.parametrize("remote", [False, True], ids=["local", "remote"])
async def test_a_timeout_on_one_step_of_a_watch_loses_nothing(remote):
    async with serving(make_harness()) as served:
        chat = await (served.client if remote else served.harness).root()
        async with chat.events() as events:
            await anext(events)
            for text in ("one", "two"):
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(anext(events), 0.01)
                await chat.write(text)
                assert (await anext(events)).text == text
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(events), 0.01)


async def _drain(watch):
    async for _ in watch:
        pass


async def test_a_client_reads_the_very_values_that_the_harness_has():
    async with serving(make_harness(tools=[pay])) as served:
        local, remote = await served.harness.root(), await served.client.root()
        assert await remote.document(PLAN) == Plan()
        async with local.events() as here, remote.events() as there, remote.watch_document(PLAN) as plan:
            await local.commit(lambda tx: tx.document(PLAN).steps.append("fly"))
            submission = await remote.submit("pay \u2028 🌧 \0")
            async for event in here:
                assert await anext(there) == event
                if isinstance(event, RunEnded):
                    break
            assert [(await anext(plan)).view for _ in range(2)] == [None, {"steps": ["fly"]}]
        await local.commit(lambda tx: [tx.append(f"note {number}") for number in range(250)])
        for reverse in (False, True):
            assert [e async for e in remote.entries(reverse=reverse)] == [
                e async for e in local.entries(reverse=reverse)
            ]
        assert [each async for each in remote.search("note")] == [each async for each in local.search("note")]
        assert await submission.info() == await (await served.harness.submission(submission.id)).info()
        assert (await remote.info(), await remote.view()) == (await local.info(), await local.view())
        assert await remote.document(PLAN) == Plan(["fly"])
        newer = Document(PLAN.name, list[str], version=2, migrate=lambda data, version: data["steps"])
        assert await remote.document(newer) == await local.document(newer) == ["fly"]
        with pytest.raises(DefinitionError, match="stored as version 1"):
            await remote.document(Document(PLAN.name, Plan, version=2))
        await asyncio.gather(*(served.harness.conversation() for _ in range(200)))
        listed = [each async for each in served.client.conversations(reverse=True)]
        assert listed == [each async for each in served.harness.conversations(reverse=True)]


async def test_an_approval_is_answered_in_the_callers_name():
    async with serving(make_harness(tools=[pay], extensions=[Approvals([pay])])) as served:
        client = served.client
        chat = await client.root()
        submission = await chat.submit("pay")
        await sleeping_call(chat)
        (approval,) = await Approvals.pending(client, chat)
        assert [approval] == await Approvals.pending(served.harness)
        with pytest.raises(InvalidInput, match="still pending"):
            await Approvals.allow(client, approval, arguments={"amount": "all"})
        with pytest.raises(InvalidInput, match="Leave by= out"):
            await Approvals.allow(client, approval, by="somebody else")
        receipt = await Approvals.allow(client, approval, arguments={"amount": 5})
        assert (receipt.status, receipt.decision.by) == ("accepted", "owner")
        assert (await Approvals.deny(client, approval, reason="Too late")).status == "conflict"
        assert (await submission.wait()).text.endswith("paid 5")


@pytest.mark.parametrize(
    ("local", "remote"),
    [(Harness, Client), (Conversation, RemoteConversation), (Submission, RemoteSubmission), (TaskHandle, RemoteTask)],
)
def test_shared_methods_take_the_same_arguments(local, remote):
    for name in {name for name in vars(local) if callable(getattr(remote, name, None)) and name[0] != "_"} - {"close"}:
        here, there = (list(inspect.signature(getattr(each, name)).parameters) for each in (local, remote))
        assert [each for each in here if each not in ("deliver", "as_of")] == there, name


@asynccontextmanager
async def losing_answers(served, lost):
    """A proxy that hangs up in place of the first `lost` answers."""

    async def relay(reader, writer):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", served.port)

        async def forward():
            while data := await reader.read(65536):
                to_server.write(data)
            to_server.close()

        forwarding = asyncio.create_task(forward())
        while (data := await from_server.read(65536)) and not (lost and lost.pop()):
            writer.write(data)
        forwarding.cancel()
        writer.close()
        to_server.close()

    proxy = await asyncio.start_server(relay, "127.0.0.1", 0)
    async with proxy, Client(f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}", token=TOKEN) as client:
        yield client


async def test_a_lost_answer_stores_nothing_twice():
    lost = []
    async with serving(make_harness()) as served, losing_answers(served, lost) as client:
        chat = await client.root()
        lost += [True, True]
        await chat.ask("Once")
        assert not lost and await transcript(chat) == [("user", "Once"), ("assistant", "re: Once")]
        lost.append(True)
        with pytest.raises(ServerUnreachable, match="may or may not"):
            await chat.fork()
        assert len([each async for each in client.conversations()]) == 2


async def test_a_client_says_what_is_wrong_with_its_address_or_token(monkeypatch):
    monkeypatch.delenv("REPERTORY_TOKEN", raising=False)
    with pytest.raises(InvalidInput, match="REPERTORY_TOKEN"):
        Client("http://127.0.0.1:1")
    with pytest.raises(InvalidInput, match="written as http://"):
        Client("localhost:8420", token=TOKEN)
    async with serving(make_harness()) as served, Client(served.url, token="wrong") as client:
        with pytest.raises(Unauthorized, match="token is wrong"):
            await client.root()
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        async with Client(f"http://127.0.0.1:{deaf.getsockname()[1]}", token=TOKEN, patience=0.1) as client:
            for call in (client.root(), anext(client.watch_tasks())):
                with pytest.raises(ServerUnreachable, match=r"has not answered for 0\.1 s"):
                    await call
