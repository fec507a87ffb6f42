"""What our base promises beyond Thespian's."""

import asyncio
import contextvars
import gc
import subprocess
import sys
import weakref
from functools import partial
from types import SimpleNamespace

import pytest
from thespian.actors import ActorExitRequest, ActorSystem, ChildActorExited, WakeupMessage

from support.internals import MESSAGES_PER_SLICE, AsyncioBase, ChildActorFailed, Children, Effect, EffectEnded, Idle
from support.internals import KernelActor as Actor

USER = contextvars.ContextVar("user", default=None)


class Puppet(Actor):
    """Calls each function that it is sent, and puts all else in a queue."""

    def __init__(self, heard):
        self.heard = heard

    def receiveMessage(self, message, sender):
        if callable(message):
            message(self)
        else:
            self.heard.put_nowait(message)


@pytest.fixture
async def stage():
    stage = SimpleNamespace(failures=[], dead_letters=[], heard=asyncio.Queue())
    stage.system = ActorSystem(AsyncioBase(stage.failures.append, stage.dead_letters.append), transientUnique=True)
    stage.tell = partial(stage.system.tell, stage.system.createActor(partial(Puppet, stage.heard)))
    yield stage
    stage.system.shutdown()


def new_child(actor, heard=None):
    return actor.createActor(partial(Puppet, heard or asyncio.Queue()))


async def test_a_message_whose_handler_raised_is_never_delivered_again(stage):
    deliveries = []

    def explode(actor):
        deliveries.append(actor.myAddress)
        raise ValueError("mine")

    def begin(parent):
        doomed, sibling = new_child(parent), new_child(parent, stage.heard)
        for target, message in ((doomed, explode), (doomed, "behind it"), (sibling, "unharmed")):
            parent.send(target, message)

    stage.tell(begin)
    assert await stage.heard.get() == "unharmed"
    failed = await stage.heard.get()
    assert isinstance(failed, ChildActorFailed) and str(failed.error) == "mine"
    assert deliveries == [failed.childAddress]
    assert (stage.dead_letters, stage.failures) == ([explode, "behind it"], [])


async def test_the_failure_of_a_top_level_actor_goes_to_the_host(stage):
    stage.tell(lambda actor: 1 / 0)
    assert isinstance(await stage.heard.get(), ActorExitRequest)
    assert [type(each) for each in stage.failures] == [ZeroDivisionError]


async def test_it_yields_to_the_loop_under_endless_load(stage):
    handled = 0

    def again(actor):
        nonlocal handled
        handled += 1
        if handled < 10 * MESSAGES_PER_SLICE:
            actor.send(actor.myAddress, again)

    stage.tell(again)
    seen = [0]
    while handled < 10 * MESSAGES_PER_SLICE:
        await asyncio.sleep(0)
        assert handled - seen[-1] <= MESSAGES_PER_SLICE
        seen.append(handled)


def test_it_leaves_logging_alone():
    program = """
import asyncio, logging
def state():
    root = logging.getLogger()
    return root.level, list(root.handlers), list(root.filters), logging.getLoggerClass(), logging.root.manager.disable
before = state()
from repertory.actors import Harness
async def main():
    async with Harness("memory:") as harness:
        await harness.root()
        print(state() == before)
asyncio.run(main())
print(state() == before)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert (done.stdout.split(), done.stderr) == (["True", "True"], "")


async def test_an_actor_that_exited_is_freed_with_its_timers_though_its_address_is_kept(stage):
    kept = SimpleNamespace()

    def live_briefly(child):
        kept.address, kept.actor = child.myAddress, weakref.ref(child)
        child.wakeupAfter(0, "never")
        child.wakeupAfter(3600)
        child.send(child.myAddress, ActorExitRequest())

    gc.disable()
    try:
        stage.tell(lambda parent: parent.send(new_child(parent), live_briefly))
        assert isinstance(await stage.heard.get(), ChildActorExited)
        assert kept.actor() is None
    finally:
        gc.enable()
    stage.tell(lambda parent: parent.wakeupAfter(0.001))
    assert isinstance(await stage.heard.get(), WakeupMessage)
    stage.system.tell(kept.address, "late")
    assert stage.dead_letters == ["late"]


async def test_a_chain_of_ten_thousand_actors_stops_without_recursion(stage):
    exits = asyncio.Queue()

    def grow(actor, left):
        if left:
            actor.send(new_child(actor, exits), partial(grow, left=left - 1))
        else:
            stage.tell(ActorExitRequest())

    stage.tell(partial(grow, left=10_000))
    await stage.heard.get()
    assert (exits.qsize(), stage.failures) == (10_000, [])


async def test_shutdown_hands_over_all_undelivered_mail(stage):
    stage.tell("unread")
    stage.system.shutdown()
    assert "unread" in stage.dead_letters


async def test_no_context_variable_passes_from_a_sender_to_a_handler_or_between_effects(stage):
    async def work(name):
        before = USER.get()
        USER.set(name)
        await asyncio.sleep(0)
        return before, USER.get()

    def begin(actor):
        stage.heard.put_nowait(USER.get())
        for name in ("ada", "bo"):
            Effect(actor, partial(work, name))

    USER.set("the sender")
    stage.tell(begin)
    assert await stage.heard.get() is None
    assert [(await stage.heard.get()).result for _ in range(2)] == [(None, "ada"), (None, "bo")]


@pytest.mark.parametrize("turns", range(4))
async def test_an_effect_reports_exactly_once_whenever_it_is_cancelled(stage, turns):
    effects = []
    stage.tell(lambda actor: effects.append(Effect(actor, asyncio.Event().wait)))
    for _ in range(1 + turns):
        await asyncio.sleep(0)
    effects[0].cancel()
    effects[0].cancel()
    ended = await stage.heard.get()
    assert isinstance(ended, EffectEnded) and ended.effect.cancelled
    stage.tell("next")
    assert await stage.heard.get() == "next"


async def test_a_child_is_not_retired_while_a_message_is_on_its_way_and_comes_back_once_it_is(stage):
    children, created = Children(), []

    def create(name):
        created.append(name)
        return Puppet(stage.heard)

    def play(parent):
        children.send(parent, "child", "first", create)
        children.send(parent, "child", "second", create)
        children.retire(parent, Idle("child", received=1))
        children.send(parent, "child", "third", create)
        children.retire(parent, Idle("child", received=3))
        children.send(parent, "child", "fourth", create)

    stage.tell(play)
    heard = [await stage.heard.get() for _ in range(5)]
    assert [each if isinstance(each, str) else "exit" for each in heard] == [
        "first",
        "second",
        "third",
        "exit",
        "fourth",
    ]
    assert (created, stage.dead_letters) == (["child", "child"], [])
