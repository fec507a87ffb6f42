"""The people outside. Like real clients they outlive the harness, and repeat a request that got no reply."""

import asyncio
import contextlib

from repertory.actors import (
    Agent,
    Budget,
    ConversationBusy,
    HandlerFailed,
    InboxStalled,
    InvalidInput,
    NotFound,
    RepertoryError,
    RequestConflict,
    StorageRejected,
)
from repertory.extensions import Approvals
from support.internals import actor_cells

from .audit import PERMANENT_ACTORS, records
from .bank import KEYS, Account, random_message
from .schedules import SCHEDULE
from .screens import Screen
from .supervisors import SUPERVISORS, random_crew
from .trees import Planned, deliver, node, random_tree
from .workflows import FLOWS, random_program
from .world import SIGNAL, STARTED, tally


class Client:
    def __init__(self, world):
        self.world = world
        self.patience = world.luck.choice((0.2, 1))
        weights = {name: weight * world.luck.choice((0, 1, 1, 3)) for name, weight in ACTIONS.items()} | {"submit": 8}
        weights |= {name: 0 for name in ("pause", "ring") if not world.timekeeper.wanted}
        self.messages = {}
        self.script = [self._plan(world.pick(weights)) for _ in range(world.luck.randint(2, 10))]

    def _plan(self, action):
        """All that must stay the same when the request is repeated."""
        return action, self.world.unique(action), self.world.luck.randrange(1000)

    async def act(self, harness):
        """Goes on from where it was, until its script ends or it closes the harness."""
        world = self.world
        while self.script and harness.is_open:
            action, tag, number = self.script[0]
            if world.chance(self.patience):
                await world.dawdle()
            if action == "close":
                del self.script[0]
                world.exercised["action: close"] += 1
                await harness.close(grace=(0, 0.05, 5)[number % 3])
                return
            try:
                chat = await self._chat(harness, number)
                await getattr(self, action)(harness, chat, tag, number // 7)
            except StorageRejected:
                continue
            except NotFound:
                if not (world.condemned or world.pruned_tasks):
                    raise
            except RepertoryError as error:
                if "Try again" not in str(error):
                    raise
                continue
            world.exercised[f"action: {action}"] += 1
            del self.script[0]

    async def _chat(self, harness, number):
        name = ("a", "a", "a", "b", "b", "fork", "thrifty")[number % 7]
        if name == "fork":
            source = await self._chat(harness, 0)
            entries = [each async for each in source.entries()]
            try:
                chat = await harness.conversation(name, fork=source, at=self.world.luck.choice([None, *entries]))
            except InvalidInput:  # It is a fork of an earlier conversation of that name, which was deleted.
                chat = await harness.conversation(name, create=False)
            self.world.forks.add(chat.id)
        else:
            chat = await harness.conversation(name, agent=Agent(budget=Budget(turns=3)) if name == "thrifty" else None)
        if name == "thrifty":
            self.world.budgets[chat.id] = 3
        if name not in self.world.names:
            self.world.names.append(name)
        return chat

    async def _some_task(self, harness):
        nodes = [each.task for each in await harness.inspect() if each.task.kind not in (deliver.name, SCHEDULE)]
        return self.world.luck.choice(nodes) if nodes else None

    def _some_submission(self, chat):
        own = [item for item in self.world.acknowledged.items() if item[1][0] == chat.id]
        return self.world.luck.choice(own) if own else (None, (None, None))

    async def submit(self, harness, chat, tag, number):
        when_busy, delivered = ("follow_up", "follow_up", "steer", "steer", "reject")[number % 5], number % 3 == 0
        with contextlib.suppress(ConversationBusy):
            sent = await chat.submit(tag, request_id=tag, when_busy=when_busy, deliver=deliver if delivered else None)
            self.world.acknowledged[tag] = (chat.id, sent.id)
            if delivered:
                self.world.deliveries.add(sent.id)

    async def resend(self, harness, chat, tag, number):
        text, (_, submission_id) = self._some_submission(chat)
        if text is not None and text.startswith("submit"):
            again = await asyncio.gather(*(chat.submit(text, request_id=text, when_busy="reject") for _ in range(2)))
            assert {each.id for each in again} == {submission_id}
            with contextlib.suppress(RequestConflict):
                await chat.submit("other content", request_id=text)
                raise AssertionError(f"The request id {text} took other content")

    async def wait(self, harness, chat, tag, number):
        if submission_id := self._some_submission(chat)[1][1]:
            with contextlib.suppress(TimeoutError, InboxStalled):
                answer = await (await harness.submission(submission_id)).wait(timeout=20)
                assert self.world.rows[f"submission/{submission_id}"]["status"] == answer.status

    async def watch(self, harness, chat, tag, number):
        self.world.screens.append(Screen(self.world, harness, chat))

    async def withdraw(self, harness, chat, tag, number):
        await self.submit(harness, chat, tag, 1)  # Or there would seldom be anything to withdraw.
        if queued := await chat.inbox():
            chosen = self.world.luck.choice(queued)
            if await chosen.withdraw():
                answer = await chosen.info()
                assert (answer.status, answer.reason, answer.input_id) == ("unanswered", "aborted", None)
                self.world.exercised["withdrawn"] += 1

    async def write(self, harness, chat, tag, number):
        sent = await chat.write(tag, kind=("user", "note")[number % 2], request_id=tag)
        self.world.acknowledged[tag] = (chat.id, sent.id)

    async def reset(self, harness, chat, tag, number):
        self.world.acknowledged[tag] = (chat.id, (await chat.reset(tag, request_id=tag)).id)

    async def retry(self, harness, chat, tag, number):
        with contextlib.suppress(ConversationBusy):
            await chat.retry(request_id=tag)

    async def compact(self, harness, chat, tag, number):
        await chat.compact()

    async def configure(self, harness, chat, tag, number):
        await chat.configure(instructions=(tag, None)[number % 2], max_turns=(None, None, 2)[number % 3])

    async def edit(self, harness, chat, tag, number):
        self.world.marks.append((await self._once(chat, tag, lambda tx: tally(tx, tag)), tag))

    async def start(self, harness, chat, tag, number):
        tree = random_tree(self.world)
        await self._once(chat, tag, lambda tx: tx.start(node, tree, background=tree["background"]))

    async def start_flow(self, harness, chat, tag, number):
        program, kind = random_program(self.world), list(FLOWS)[number % 2]
        await self._once(chat, tag, lambda tx: tx.start(kind, program, background=number % 5 == 0))

    async def supervise(self, harness, chat, tag, number):
        crew = random_crew(self.world)
        await self._once(chat, tag, lambda tx: tx.start(crew["strategy"], crew))

    async def retry_task(self, harness, chat, tag, number):
        await asyncio.sleep(number % 3 * 5)
        rows = [row for row in records(self.world, "task/") if row.get("outcome") == "faulted" and "ended" in row]
        unsupervised = [row for row in rows if row.get("owner") not in self.world.foreman.crews]
        if faulted := [row["id"] for row in unsupervised if row["kind"] in FLOWS | SUPERVISORS]:
            with contextlib.suppress(InvalidInput):  # Another client was first.
                await (await harness.task(self.world.luck.choice(faulted))).retry()
                self.world.exercised["retried by hand"] += 1

    async def tell(self, harness, chat, tag, number):
        message = self.messages.setdefault(tag, random_message(self.world))
        account = harness.actor(Account, message["to"])
        for _ in range(1 + number % 2):
            await account.tell(Account.act, message, request_id=tag, delay=message["delay"])
        self.world.bookkeeper.acknowledged.add(message["tag"])

    async def ask(self, harness, chat, tag, number):
        message = self.messages.setdefault(tag, random_message(self.world))
        with contextlib.suppress(HandlerFailed, TimeoutError):
            reply = await harness.actor(Account, message["to"]).ask(Account.act, message, request_id=tag, timeout=20)
            assert reply[-1] == message["tag"]
        self.world.bookkeeper.acknowledged.add(message["tag"])

    async def dead_letter(self, harness, chat, tag, number):
        await asyncio.sleep(number % 3 * 5)
        for letter in [each async for each in harness.dead_letters()]:
            with contextlib.suppress(InvalidInput):  # Another client was first.
                await (harness.drop(letter) if number % 4 == 0 else harness.resend(letter))
                self.world.exercised["dead letter: " + ("dropped" if number % 4 == 0 else "resent")] += 1

    async def delete_actor(self, harness, chat, tag, number):
        self.world.condemn_unnamed(tag)
        with contextlib.suppress(HandlerFailed, TimeoutError):
            await asyncio.wait_for(harness.actor(Account, KEYS[number % 3]).delete(), 20)

    async def pause(self, harness, chat, tag, number):
        for name in self.world.timekeeper.schedules:
            await (harness.schedule(name).pause() if number % 3 else harness.schedule(name).resume())

    async def ring(self, harness, chat, tag, number):
        for name in self.world.timekeeper.schedules:
            rounds = [await harness.schedule(name).ring(request_id=tag) for _ in range(2)]
            assert rounds[0].id == rounds[1].id

    async def approve(self, harness, chat, tag, number):
        for approval in await Approvals.pending(harness):
            await answer_approval(self.world, harness, approval, allow=number % 3 > 0)

    async def prune(self, harness, chat, tag, number):
        conversations = (None, None, None, 0, 5)[number % 5]
        if conversations is not None:
            self.world.condemn_unnamed(tag)
            self.world.pruned_conversations = True
        pruned = await harness.prune(tasks=(0, 1, 10)[number % 3], conversations=conversations)
        self.world.exercised.update({"pruned: tasks": pruned.tasks, "pruned: conversations": pruned.conversations})

    async def _once(self, chat, tag, change):
        """Returns the conversation that took the change. Since then, its name may have passed to another."""

        def first_time(tx):
            if tag not in tx.document(STARTED):
                change(tx)
                tx.document(STARTED)[tag] = chat.id
            return tx.document(STARTED)[tag]

        return await chat.commit(first_time)

    async def delete(self, harness, chat, tag, number):
        world, erase = self.world, number % 4 == 0
        chosen = world.luck.choice([chat, *[each async for each in harness.conversations()]])
        doomed = await harness.conversation(world.condemned.setdefault(tag, chosen.id), create=False)
        world.erased |= erase
        await doomed.delete(erase=erase)
        assert world.is_deleted(doomed.id)
        left = [key for key in world.rows if f"{doomed.id[1:]}_" in key and not key.startswith(("entry/", "name/"))]
        assert not left, f"{doomed.id} was deleted, and these rows are left: {left}"

    async def crash(self, harness, chat, tag, number):
        """Unlike the others, this crash falls between commits."""
        del self.script[0]
        self.world.exercised["action: crash"] += 1
        self.world.trial.crash()
        await asyncio.Event().wait()

    async def break_actor(self, harness, chat, tag, number):
        """As if a bug made a conversation's or a task's handler raise."""
        if cells := [each for each in actor_cells(harness) if type(each.actor).__name__ not in PERMANENT_ACTORS]:
            cell = self.world.luck.choice(cells)
            cell.base._fail(cell, None, Planned())

    async def abort(self, harness, chat, tag, number):
        await chat.abort(wait=number % 2 == 0)

    async def abort_task(self, harness, chat, tag, number):
        if task := await self._some_task(harness):
            await (await harness.task(task.id)).abort()

    async def signal(self, harness, chat, tag, number):
        if task := await self._some_task(harness):
            value = self.world.unique("signal")
            results = [await send_signal(self.world, harness, task.id, value) for _ in range(1 + number % 2)]
            assert results[1:] in ([], ["duplicate"]) or results[0] == "late"


ACTIONS = {"resend": 1, "wait": 2, "withdraw": 1.5, "write": 1.5, "reset": 0.7, "retry": 0.7, "compact": 1}
ACTIONS |= {"configure": 0.5, "edit": 1, "start": 3, "abort": 1.5, "abort_task": 2, "signal": 3, "close": 1}
ACTIONS |= {"delete": 0.7, "crash": 0.5, "break_actor": 1.5, "watch": 2, "prune": 1.5, "approve": 1}
ACTIONS |= {"start_flow": 5, "retry_task": 2, "tell": 3, "ask": 2, "dead_letter": 1.5, "delete_actor": 0.7}
ACTIONS |= {"pause": 1.5, "ring": 1.5, "supervise": 1.5}


async def answer_approval(world, harness, approval, *, allow):
    receipt = await (Approvals.allow if allow else Approvals.deny)(harness, approval)
    world.exercised[f"approval: {receipt.status}"] += 1
    if receipt.status == "accepted":
        assert world.verdicts[approval.id] == ("allowed" if allow else "denied")


async def send_signal(world, harness, task_id, value):
    world.signals_sent.add((task_id, value))
    result = await harness.signal(task_id, SIGNAL, value, request_id=value)
    world.exercised[f"signal: {result}"] += 1
    if result == "delivered":
        world.signals_delivered.add((task_id, value))
    return result
