"""The same small actors behave alike on our base and on Thespian's own."""

import asyncio
import time
from datetime import timedelta

import pytest
from thespian.actors import Actor, ActorExitRequest, ActorSystem, ActorTypeDispatcher, ChildActorExited, WakeupMessage

from support.internals import AsyncioBase

HEARD = []


@pytest.fixture(params=["asyncio", "simpleSystemBase"])
async def system(request):
    HEARD.clear()
    failures = []
    base = AsyncioBase(failures.append, lambda message: None) if request.param == "asyncio" else request.param
    system = ActorSystem(base, logDefs=False, transientUnique=True)
    yield system
    system.shutdown()
    assert not failures


async def heard(system, count):
    """Runs the system until the actors have noted this much."""
    deadline = time.monotonic() + 30
    while len(HEARD) < count and time.monotonic() < deadline:
        if not isinstance(system._systemBase, AsyncioBase):
            system.listen(timedelta(milliseconds=1))  # It only runs inside a call.
        await asyncio.sleep(0)
    return HEARD


class Recorder(Actor):
    def receiveMessage(self, message, sender):
        HEARD.append("exit" if isinstance(message, ActorExitRequest) else message)


class Echo(Actor):
    def receiveMessage(self, message, sender):
        if isinstance(message, int):
            self.send(sender, message + 1)


class Rally(ActorTypeDispatcher):
    def receiveMsg_str(self, message, sender):
        self.partner = self.createActor(Echo)
        self.send(self.partner, 0)

    def receiveMsg_int(self, message, sender):
        HEARD.append((message, sender == self.partner))
        if message < 5:
            self.send(sender, message + 1)


class SelfSender(Actor):
    def receiveMessage(self, message, sender):
        if message == "first":
            self.send(self.myAddress, "second")
        HEARD.append(message)


class Alarm(ActorTypeDispatcher):
    def receiveMsg_list(self, delays, sender):
        self.set_at = time.monotonic()
        for milliseconds in delays:
            self.wakeupAfter(timedelta(milliseconds=milliseconds), payload=milliseconds)

    def receiveMsg_WakeupMessage(self, message: WakeupMessage, sender):
        waited = timedelta(seconds=time.monotonic() - self.set_at + 0.001)
        HEARD.append((message.payload, waited >= message.delayPeriod))


class Parent(Actor):
    def receiveMessage(self, message, sender):
        if message == "have a child":
            self.child = self.createActor(Recorder)
            self.send(self.child, "born")
        elif message == "stop it":
            self.send(self.child, ActorExitRequest())
        elif message == "call it":
            self.send(self.child, "too late")
            self.send(self.myAddress, "called")
        elif isinstance(message, ChildActorExited):
            HEARD.append(("exited", message.childAddress == self.child))
        elif message == "called":
            HEARD.append(message)


async def test_messages_arrive_in_the_order_sent(system):
    recorder = system.createActor(Recorder)
    for number in range(100):
        system.tell(recorder, number)
    assert await heard(system, 100) == list(range(100))


async def test_a_reply_finds_the_sender(system):
    system.tell(system.createActor(Rally), "serve")
    assert await heard(system, 3) == [(1, True), (3, True), (5, True)]


async def test_a_handler_ends_before_the_next_begins(system):
    system.tell(system.createActor(SelfSender), "first")
    assert await heard(system, 2) == ["first", "second"]


async def test_wakeups_carry_their_payload_and_are_never_early(system):
    system.tell(system.createActor(Alarm), [0, 20, 40])
    assert await heard(system, 3) == [(0, True), (20, True), (40, True)]


async def test_a_parent_hears_of_its_childs_exit_and_the_child_hears_no_more(system):
    parent = system.createActor(Parent)
    system.tell(parent, "have a child")
    system.tell(parent, "stop it")
    await heard(system, 3)
    system.tell(parent, "call it")
    assert await heard(system, 4) == ["born", "exit", ("exited", True), "called"]


async def test_a_parents_exit_ends_its_children(system):
    parent = system.createActor(Parent)
    system.tell(parent, "have a child")
    await heard(system, 1)
    system.tell(parent, ActorExitRequest())
    assert (await heard(system, 2))[:2] == ["born", "exit"]
