"""Users' own actors."""

import asyncio
from dataclasses import dataclass, field

import pytest

from repertory.actors import (
    Actor,
    DefinitionError,
    Extension,
    HandlerFailed,
    InvalidInput,
    LimitExceeded,
    RequestConflict,
    RetryPolicy,
    ToolContext,
    handler,
    task,
    tool,
)
from repertory.extensions.testing import FakeClock, FaultyStorage
from repertory.storage import MemoryStorage, verify
from support.agents import Gate, make_harness
from support.internals import messages
from support.workflows import run_through, started


@dataclass
class Balance:
    cents: int = 0
    log: list[int] = field(default_factory=list)


class Account(Actor[Balance]):
    @handler
    async def deposit(self, cents: int) -> int:
        self.state.cents += cents
        self.state.log.append(cents)
        return self.state.cents

    @handler
    async def send(self, to: str, cents: int) -> None:
        self.state.cents -= cents
        await self.ctx.actor(Account, to).tell(Account.deposit, cents)
        if self.state.cents < 0:
            raise ValueError("too little")

    @handler
    async def statement(self) -> Balance:
        return self.state

    @handler
    async def relay(self, path: list[str]) -> int:
        if self.ctx.deps:
            await self.ctx.deps.wait()
        return await self.ctx.actor(Account, path[0]).ask(Account.relay, path[1:]) + 1 if path else 0

    @handler
    async def chat(self, words: str) -> str:
        return (await (await self.ctx.conversation()).ask(words)).text


def bank(store="memory:", *actors, **options):
    return make_harness(store, extensions=[Extension("bank", actors=[Account, *actors])], **options)


async def test_state_replies_and_request_ids_outlast_the_process_and_pruning(store):
    clock = FakeClock()
    async with bank(store, clock=clock) as harness:
        ada = harness.actor(Account, "ada")
        assert await ada.state() == Balance()
        assert [await ada.ask(Account.deposit, 500, request_id="p-1") for _ in range(2)] == [500, 500]
        await ada.tell(Account.send, "bob", 200, delay=60)
        with pytest.raises(RequestConflict):
            await ada.ask(Account.deposit, 501, request_id="p-1")
    async with bank(store, clock=clock) as harness:
        ada, bob = harness.actor(Account, "ada"), harness.actor("Account", "bob")
        assert await ada.ask(Account.statement) == Balance(500, [500])
        clock.advance(60)
        await harness.run_until_idle()
        clock.advance(1)
        await harness.prune(tasks=0, conversations=0)
        await ada.tell(Account.deposit, 1, request_id="p-2")
        assert ((await ada.ask(Account.statement)).cents, (await bob.state()).cents) == (301, 200)
        assert [each.key async for each in harness.actors(Account)] == ["ada", "bob"]
        assert [each async for each in harness.conversations()] == []
        assert await verify(store) == []


async def test_messages_are_handled_one_at_a_time_in_each_senders_order():
    async with bank() as harness:
        ada = harness.actor(Account, "ada")

        async def sender(start):
            for number in range(start, start + 50):
                await ada.tell(Account.deposit, number)

        await asyncio.gather(sender(0), sender(100))
        log = (await ada.ask(Account.statement)).log
    assert sorted(log, key=lambda each: each // 100) == [*range(50), *range(100, 150)]


async def test_a_handler_that_raises_leaves_nothing_and_a_told_one_becomes_a_dead_letter():
    async with bank() as harness:
        ada, bob = harness.actor(Account, "ada"), harness.actor(Account, "bob")
        with pytest.raises(HandlerFailed, match="send of 'ada' failed with ValueError"):
            await ada.ask(Account.send, "bob", 5)
        await ada.tell(Account.send, "bob", 7)
        await ada.tell(Account.send, "bob", 900)
        assert await ada.ask(Account.deposit, 10) == 10
        assert await bob.state() == Balance()
        first, second = [each async for each in harness.dead_letters()]
        assert (first.key, first.handler, first.arguments) == ("ada", "send", {"to": "bob", "cents": 7})
        await harness.prune(tasks=0)
        await harness.resend(first)
        await harness.drop(second)
        await harness.run_until_idle()
        assert ((await ada.state()).cents, (await bob.state()).cents) == (3, 7)
        assert [each async for each in harness.dead_letters()] == []


async def test_a_retried_handler_keeps_its_steps_and_its_place_in_the_mailbox():
    calls, clock = [], FakeClock()

    class Mailer(Actor, retry=RetryPolicy(retries=2, delay=30)):
        @handler
        async def mail(self, text: str) -> None:
            await self.ctx.step(calls.append, text)
            self.state["sent"] = [*self.state.get("sent", ()), text]
            if text == "one" and clock.now() < began + 40:
                raise ConnectionError

    began = clock.now()
    async with bank("memory:", Mailer, clock=clock) as harness:
        await (mailer := harness.actor(Mailer, "m")).tell(Mailer.mail, "one")
        await run_through(harness, clock, mailer.ask(Mailer.mail, "two"))
        assert (await mailer.state(), calls) == ({"sent": ["one", "two"]}, ["one", "two"])


async def test_a_full_mailbox_refuses_while_its_state_can_still_be_read(monkeypatch):
    monkeypatch.setattr(messages, "MAX_QUEUED_MESSAGES", 2)
    async with bank(deps=(gate := Gate())) as harness:
        await (ada := harness.actor(Account, "ada")).tell(Account.relay, [])
        await ada.tell(Account.deposit, 1)
        await ada.tell(Account.deposit, 2)
        with pytest.raises(LimitExceeded, match="mailbox of Account 'ada' is full"):
            await ada.tell(Account.deposit, 4)
        assert await ada.state() == Balance()
        assert "Account.deposit of 'ada'" in str(await harness.inspect())
        gate.open()
        await harness.run_until_idle()
        assert (await ada.state()).cents == 3


@pytest.mark.parametrize("path", [["a"], ["b", "a"], ["b", "c", "d", "b"]])
async def test_a_circle_of_asks_is_an_error(path):
    async with bank() as harness:
        assert await harness.actor(Account, "a").ask(Account.relay, ["b", "c"]) == 2
        with pytest.raises(HandlerFailed, match="use tell"):
            await harness.actor(Account, "a").ask(Account.relay, path)


async def test_of_two_actors_that_ask_each_other_at_once_only_one_fails():
    async with bank(deps=(gate := Gate())) as harness:
        asks = [harness.actor(Account, one).ask(Account.relay, [other]) for one, other in ("ab", "ba")]
        both = asyncio.gather(*asks, return_exceptions=True)
        await gate.reached.wait()
        gate.open()
        assert sorted(type(each).__name__ for each in await both) == ["HandlerFailed", "int"]


async def test_an_actors_agent_remembers_and_cannot_hang_on_its_actor():
    @tool
    async def balance(ctx: ToolContext) -> int:
        return await ctx.actor(Account, "ada").ask(Account.deposit, 0)

    reports = []
    async with bank(tools=[balance], on_report=reports.append) as harness:
        await harness.actor(Account, "ada").ask(Account.chat, "hello")
        await harness.actor(Account, "ada").ask(Account.chat, "balance")
        (chat,) = [each async for each in harness.conversations()]
        entries = [each async for each in (await harness.conversation(chat.id)).entries()]
        assert [each.text for each in entries if each.kind == "user"] == ["hello", "balance"]
        assert "use tell" in reports[0].message
        await harness.actor(Account, "ada").delete()
        assert [each async for each in harness.conversations()] == []


async def test_a_tasks_messages_are_sent_once_however_often_it_is_rerun():
    clock = FakeClock()

    @task
    async def pay(ctx) -> list[int]:
        totals = []
        for _ in range(3):
            await ctx.actor(Account, "ada").tell(Account.deposit, 1)
            totals.append(await ctx.actor(Account, "ada").ask(Account.deposit, 10))
            await ctx.sleep(100)
        return totals

    async with bank(tasks=[pay], clock=clock) as harness:
        assert (await run_through(harness, clock, (await started(harness, pay)).wait())).result == [11, 22, 33]


async def test_a_deleted_actor_starts_afresh_and_gets_none_of_its_delayed_messages(store):
    async with bank(store, clock=(clock := FakeClock())) as harness:
        await (ada := harness.actor(Account, "ada")).ask(Account.deposit, 5, request_id="p")
        await ada.tell(Account.deposit, 100, delay=60)
        await ada.delete()
        assert [each async for each in harness.actors()] == []
        assert await ada.ask(Account.deposit, 6, request_id="p") == 6
        clock.advance(60)
        await harness.run_until_idle()
        assert await ada.state() == Balance(6, [6])
        assert await verify(store) == []


async def test_an_actor_is_deleted_though_the_store_refuses_to_clear_its_transcript_away():
    class Diary(Actor):
        @handler
        async def note(self) -> None:
            self.state["used"] = True
            await (await self.ctx.conversation()).write("Dear diary")

    store = FaultyStorage(MemoryStorage())
    async with make_harness(store, extensions=[Extension("diaries", actors=[Diary])]) as harness:
        await (diary := harness.actor(Diary, "ada")).ask(Diary.note)
        store.fail("reject", when=lambda batch: any(key.startswith("entry/") for key in batch))
        await diary.delete()
        assert (await diary.state(), store.attempts - store.commits) == ({}, 1)


async def test_state_is_migrated_and_watched(tmp_path):
    class Wallet(Actor, name="Account", version=2, migrate=lambda data, version: {"euros": data["cents"] / 100}):
        @handler
        def double(self) -> None:
            self.state["euros"] *= 2

    async with bank(tmp_path / "s.db") as harness:
        await harness.actor(Account, "ada").ask(Account.deposit, 250)
    async with bank(tmp_path / "s.db", resume=False) as harness:
        await harness.actor(Account, "bob").tell(Account.deposit, 1)
    async with make_harness(tmp_path / "s.db", extensions=[Extension("bank", actors=[Wallet])]) as harness:
        async with (ada := harness.actor(Wallet, "ada")).watch() as frames:
            await anext(frames)
            await ada.ask(Wallet.double)
            assert "5.0" in repr(await anext(frames))
        assert await ada.state() == {"euros": 5.0}
        await harness.run_until_idle()
        assert "No installed actor has the handler Account.deposit" in str(await harness.inspect())


async def test_bad_messages_are_refused_before_anything_is_stored():
    class Stranger(Actor): ...

    async with bank() as harness:
        ada = harness.actor(Account, "ada")
        with pytest.raises(DefinitionError, match="no installed actor"):
            harness.actor(Stranger, "x")
        with pytest.raises(InvalidInput, match="no handler of Account"):
            await ada.ask("state")
        with pytest.raises(InvalidInput, match="cannot take these arguments"):
            await ada.tell(Account.deposit)
        with pytest.raises(InvalidInput, match="argument cents"):
            await ada.tell(Account.deposit, "many")
        assert [each async for each in harness.actors()] == []


async def test_a_messages_metadata_reaches_the_tools_of_the_actors_own_agents_and_no_others():
    @tool
    async def who(ctx: ToolContext) -> str:
        return ctx.metadata.get("user", "nobody")

    @task
    async def errand(ctx) -> list[str]:
        chats = [await ctx.conversation(key=str(each), background=each) for each in (False, True)]
        return [(await each.ask("who")).text for each in chats]

    class Clerk(Actor):
        @handler
        async def serve(self) -> list[str]:
            chats = [await self.ctx.conversation(), await self.ctx.find("root")]
            below = (await (await self.ctx.start(errand)).wait()).result
            return [*below, *[(await each.ask("who")).text for each in chats]]

    async with make_harness(tools=[who], tasks=[errand], extensions=[Extension("desk", actors=[Clerk])]) as harness:
        await harness.root()
        for user in ("ada", "bob"):
            heard = await harness.actor(Clerk, "c").ask(Clerk.serve, metadata={"user": user})
            assert heard == [f"got: {user}"] * 3 + ["got: nobody"]


async def test_a_task_that_keeps_asking_a_failing_handler_runs_out_of_retries():
    asked = []

    class Broken(Actor):
        @handler
        async def work(self) -> None:
            asked.append(self.key)
            if len(asked) < 10:
                raise ConnectionError

    @task(retry=RetryPolicy(retries=2, delay=0))
    async def insist(ctx) -> None:
        await ctx.actor(Broken, "b").ask(Broken.work)

    async with make_harness(tasks=[insist], extensions=[Extension("broken", actors=[Broken])]) as harness:
        assert ((await (await started(harness, insist)).wait()).outcome, len(asked)) == ("faulted", 3)
