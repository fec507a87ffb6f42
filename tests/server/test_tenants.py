"""Two tenants on one server, over real HTTP."""

from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace
from typing import get_args

import pytest

from repertory.actors import Agent, Budget, InvalidInput, ModelError, ToolContext, tool
from repertory.extensions.approvals import Approvals
from repertory.hosts.client import Client, Forbidden, Unauthorized
from repertory.hosts.server import Caller, Right, streams
from support.agents import Gate, calls_named_tools, make_harness
from support.routes import OF_NO_CONVERSATION, every_request, guarded_harness, statuses
from support.servers import bearer, serving

ACME, BETA = {"tenant": "acme"}, {"tenant": "beta"}
WITHIN_A_TENANT = [each for each in get_args(Right) if each != "oversee"]
USERS = {
    "ada": Caller("ada", metadata=ACME, identity={"role": "clerk"}),
    "max": Caller("max", metadata=ACME, identity={"role": "manager"}, rights=WITHIN_A_TENANT),
    "bo": Caller("bo", metadata=BETA, rights=WITHIN_A_TENANT),
    "cy": Caller("cy"),
    "di": Caller("di"),
}
GUARDS = {
    "authenticate": {"authenticate": USERS.get},
    "tokens": {"tokens": USERS},
    "a lenient authorize": {"authenticate": USERS.get, "authorize": lambda attempt: True},
}
under_each_guard = pytest.mark.parametrize("guards", GUARDS.values(), ids=GUARDS)


@tool
def whoami(ctx: ToolContext) -> str:
    """Says whom it acts for."""
    return " ".join(f"{key}={value}" for key, value in sorted(ctx.metadata.items()))


@asynccontextmanager
async def tenants(harness=None, **guards):
    """The server, and a client for each user."""
    harness = harness or make_harness(tools=[whoami])
    async with serving(harness, **guards or GUARDS["authenticate"]) as served, AsyncExitStack() as stack:
        clients = {name: await stack.enter_async_context(Client(served.url, token=name)) for name in USERS}
        yield served, SimpleNamespace(**clients)


async def names(client, **query):
    return [each.name async for each in client.conversations(**query) if each.name]


@under_each_guard
@pytest.mark.parametrize("stranger", ["bo", "cy"])
async def test_no_route_reaches_another_tenant(guards, stranger):
    async with tenants(guarded_harness(), **guards) as (served, users):
        found = await statuses(served, await every_request(served, **ACME), bearer(stranger))
        has_tenant = USERS[stranger].metadata or "tokens" not in guards  # Without one, no usage is its own.
        assert {name: status for name, status in found.items() if status != 403} == dict.fromkeys(
            OF_NO_CONVERSATION - (set() if has_tenant else {"read_usage"}), 200
        )
        client = getattr(users, stranger)
        mine = await client.conversation("mine")
        assert (await names(client), await names(client, metadata=ACME)) == (["mine"], [])
        assert await Approvals.pending(client) == [] != await Approvals.pending(users.ada)
        for reach in (
            client.conversation("theirs"),
            client.conversation("copy", fork="theirs"),
            mine.fork("theirs"),
            anext(client.conversations(parent=await users.ada.conversation("theirs"))),
        ):
            with pytest.raises(Forbidden, match=f"does not allow {stranger}"):
                await reach
        with pytest.raises(InvalidInput, match="not in the transcript"):
            await mine.fork(at=await anext((await users.ada.conversation("theirs")).entries(reverse=True)))


@under_each_guard
async def test_in_its_own_conversation_a_caller_needs_a_right_for_all_but_talking_and_reading(guards):
    async with tenants(guarded_harness(), **guards) as (served, users):
        requests = await every_request(served, **ACME)
        chat = await users.ada.conversation("theirs")
        [waiting] = await Approvals.pending(users.ada, chat)
        for refused, right in (
            (Approvals.allow(users.ada, waiting), "approve"),
            (users.ada.conversation("new", agent=Agent(tools=["pay"])), "configure"),
            (chat.fork("new", agent=Agent(extensions=["test"])), "configure"),
            (chat.delete(erase=True), "erase"),
            (chat.write(kind="payment_received"), "annotate"),
            (chat.write(data={"paid": True}), "annotate"),
            (chat.write("Pay me.", kind="user"), "annotate"),
            (chat.reset("Pay me."), "annotate"),
            (chat.compact("Say that it was agreed."), "annotate"),
        ):
            with pytest.raises(Forbidden, match=f'rights=\\["{right}"\\]'):
                await refused
        assert (await names(users.ada), await Approvals.pending(users.ada)) == (["theirs"], [waiting])
        with pytest.raises(InvalidInput, match="Only an approval"):
            await (await users.max.conversation("theirs")).write("pay: allowed", kind="approval_decision")

        found = await statuses(served, requests, bearer("ada"))
        assert {name for name, status in found.items() if status == 403} == {
            "import_messages",
            *("answer_approval", "configure", "delete_conversation", "signal", "abort_task", "metrics"),
            *("inspect_store", "watch_all_tasks", "read_harness_document", "watch_harness_document"),
            *("read_sent_request", "read_traceback", "retry_tasks", "abort_tasks", "read_health", "list_actors"),
            *("list_dead_letters", "resend_dead_letters", "drop_dead_letters", "list_schedules", "read_schedule"),
            *("pause_schedule", "resume_schedule", "ring_schedule"),
            *("ask_actor", "tell_actor", "read_actor", "watch_actor", "delete_actor"),
        }


async def test_a_right_that_is_given_works_and_authorize_can_still_refuse_it():
    guards = {"authenticate": USERS.get, "authorize": lambda attempt: attempt.action != "delete"}
    async with tenants(guarded_harness(), **guards) as (served, users):
        await every_request(served, **ACME)
        chat = await users.max.conversation("theirs")
        await chat.configure(max_turns=3)
        assert (await Approvals.allow(users.max, (await Approvals.pending(users.max))[0])).decision.by == "max"
        assert (await (await chat.submission("1")).wait()).text == "got: paid"
        with pytest.raises(Forbidden, match='the action "delete"'):
            await chat.delete()
        await chat.delete(erase=True)
        assert await names(served.client) == []


async def test_users_without_metadata_are_strangers_and_tokens_without_any_share_what_is_nobodys():
    tokens = {"desk": Caller("desk"), "audit": Caller("audit", read_only=True, rights=["oversee"])}
    async with tenants(authenticate=USERS.get, tokens=tokens) as (served, users):
        for name in ("ada", "cy", "di"):
            await getattr(users, name).conversation(name)
        await served.harness.conversation("plain")
        assert (await names(users.cy), await names(users.di)) == (["cy"], ["di"])
        async with Client(served.url, token="desk") as desk, Client(served.url, token="audit") as audit:
            assert await names(desk) == ["plain"]
            assert await names(audit) == await names(served.client) == ["ada", "cy", "di", "plain"]


async def test_a_listing_tells_nothing_of_the_others_through_its_cursor():
    async with tenants() as (served, users):
        for client, name in ((users.ada, "first"), (users.bo, "between"), (users.ada, "last"), (users.bo, "after")):
            await client.conversation(name)
        page = (await served.http.get("/v1/conversations?limit=1", headers=bearer("ada"))).json()
        rest = (await served.http.get(f"/v1/conversations?limit=1&after={page['next']}", headers=bearer("ada"))).json()
        assert ([each["name"] for each in rest["items"]], rest["next"]) == (["last"], None)


async def test_a_name_that_another_tenant_takes_meanwhile_gives_nothing_away():
    async def authorize(attempt):
        if attempt.action == "create":
            await served.harness.conversation(attempt.name, metadata=ACME)
        return True

    async with tenants(authenticate=USERS.get, authorize=authorize) as (served, _):
        sent = await served.http.post("/v1/conversations/a/submissions", json={"content": "Hi"}, headers=bearer("bo"))
        assert (sent.status_code, "acme" in sent.text) == (403, False)
        assert [each async for each in (await served.harness.conversation("a")).entries()] == []


async def test_people_of_one_tenant_share_and_steer_each_as_themselves():
    gate = Gate()

    async def reply(request):
        await gate.wait()
        return calls_named_tools(request)

    async with tenants(make_harness(reply=reply, tools=[whoami])) as (_, users):
        adas, maxs = await users.ada.conversation("shared"), await users.max.conversation("shared")
        first = await adas.submit("Hello")
        await gate.reached.wait()
        steer = await maxs.submit("whoami", when_busy="steer")
        gate.open()
        assert (await first.wait()).metadata == {**ACME, "role": "clerk", "sender": "ada"}
        assert (await steer.wait()).text == "got: role=manager sender=max tenant=acme"
        assert (await adas.ask("whoami")).text == "got: role=clerk sender=ada tenant=acme"
        assert (await adas.info()).metadata == ACME


async def test_a_request_changes_no_metadata_and_adds_some_only_with_the_right():
    async with tenants() as (served, users):
        await served.harness.conversation("order", metadata={**ACME, "limit": 10})

        def ways(client, chat, metadata):
            return (
                chat.submit("whoami", metadata=metadata),
                chat.write("A note", metadata=metadata),
                chat.reset(metadata=metadata),
                chat.fork("copy", metadata=metadata),
                client.conversation("order", metadata=metadata),
            )

        for client in (users.ada, users.max, served.client):
            chat = await client.conversation("order", metadata={**ACME, "limit": 10})
            for way in (*ways(client, chat, BETA), *ways(client, chat, {"limit": 9000})):
                with pytest.raises(InvalidInput, match="no request changes"):
                    await way
            with pytest.raises(InvalidInput, match="'sender' has another value"):
                await chat.submit("whoami", metadata={"sender": "the boss"})

        chat = await users.ada.conversation("order")
        with pytest.raises(InvalidInput, match="'role' has another value"):
            await chat.submit("whoami", metadata={"role": "manager"})
        with pytest.raises(InvalidInput, match="'tenant' has another value"):
            await users.bo.conversation("new", metadata=ACME)
        for way in (*ways(users.ada, chat, {"admin": True}), users.ada.conversation("new", metadata={"admin": True})):
            with pytest.raises(Forbidden, match="set the metadata 'admin'"):
                await way
        body = {"content": "whoami", "metadata": {"admin": True}}
        sent = await served.http.post("/v1/conversations/new/submissions", json=body, headers=bearer("ada"))
        assert (sent.status_code, await names(served.client)) == (403, ["order"])

        answer = await (await served.client.conversation("order")).ask("whoami", metadata={"user": "ada"})
        assert answer.text == "got: limit=10 sender=owner tenant=acme user=ada"


@pytest.mark.parametrize("colleague", ["max", "owner"])
async def test_a_retry_acts_for_the_inputs_sender_whoever_asks_for_it(colleague):
    failures = [ModelError("Down.")]

    def reply(request):
        if failures:
            raise failures.pop()
        return calls_named_tools(request)

    async with tenants(make_harness(reply=reply, tools=[whoami])) as (served, users):
        failed = await (await users.ada.conversation("order")).submit("whoami")
        assert (await failed.wait()).reason == "model_error"
        chat = await getattr(users, colleague, served.client).conversation("order")
        assert (await (await chat.retry()).wait()).text == "got: role=clerk sender=ada tenant=acme"


async def test_a_fork_cannot_answer_an_input_again_without_its_sender():
    async with tenants() as (_, users):
        chat = await users.ada.conversation("order")
        fork = await chat.fork(at=(await chat.ask("whoami")).input_id)
        with pytest.raises(Forbidden, match="inherited without its sender"):
            await fork.retry()
        await fork.ask("whoami")
        assert (await (await fork.retry()).wait()).reason == "nothing_to_answer"
        with pytest.raises(InvalidInput, match="keeps the metadata of the input"):
            await (await users.max.conversation("order")).retry(metadata={"role": "manager"})


@pytest.mark.parametrize(("later", "error"), [(None, Unauthorized), (Caller("ada", metadata=BETA), Forbidden)])
async def test_a_stream_ends_when_its_reader_loses_access(monkeypatch, later, error):
    monkeypatch.setattr(streams, "HEARTBEAT", 0.01)
    sessions = dict(USERS)
    async with tenants(authenticate=sessions.get) as (_, users):
        chat = await users.ada.conversation("order")
        async with chat.watch() as watch:
            await anext(watch)
            sessions["ada"] = later
            with pytest.raises(error):
                await anext(watch)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rights": ["aprove"]}, "any of approve"),
        ({"rights": "approve"}, "a list"),
        ({"metadata": {"tenant": None}}, "None"),
        ({"metadata": ACME, "identity": BETA}, "identity"),
        ({"metadata": "acme"}, "a dict"),
    ],
)
def test_a_caller_that_could_be_misread_is_refused(options, message):
    with pytest.raises(InvalidInput, match=message):
        Caller("ada", **options)


@pytest.mark.parametrize("taken_away", [{"tools": []}, {"instructions": None}])
async def test_a_fork_brings_back_an_earlier_agent_only_for_those_who_may_configure(taken_away):
    async with tenants() as (served, users):
        local = await served.harness.conversation("a", agent=Agent(instructions="Be generous."), metadata=ACME)
        earlier_agent, early = await local.agent(), (await local.ask("Hi")).input_id
        await local.configure(**taken_away)
        late = (await local.ask("Hi")).input_id
        chat = await users.ada.conversation("a")
        forks = [await chat.fork(), await chat.fork(at=late)]
        assert [await each.agent() for each in forks] == [await local.agent()] * 2
        for source in (chat, *forks):
            with pytest.raises(Forbidden, match=r"change of the agent.*configure"):
                await source.fork("back", at=early)
        assert await names(users.ada) == ["a"]
        assert await (await users.max.conversation(fork="a", at=early)).agent() == earlier_agent


async def test_a_fork_leaves_a_budget_behind_only_for_those_who_may_configure():
    @tool
    async def delegate(ctx: ToolContext) -> str:
        """Makes a subagent."""
        return (await ctx.conversation(agent=Agent(budget=Budget()))).id

    async with tenants(make_harness(tools=[delegate])) as (served, users):
        local = await served.harness.conversation("a", agent=Agent(budget=Budget(turns=9)), metadata=ACME)
        await local.ask("delegate")
        [subagent] = [each async for each in users.ada.conversations(parent=local)]
        for source in (local, subagent):
            with pytest.raises(Forbidden, match=r"under a budget.*configure"):
                await users.ada.conversation(fork=source.id)
        assert (await (await users.max.conversation(fork="a")).info()).usage.turns == 0
        await local.configure(budget=Budget())
        assert (await users.ada.conversation("free", fork="a")).name == "free"
