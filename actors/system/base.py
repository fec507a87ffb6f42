"""A Thespian system base that runs every actor on the caller's event loop."""

import asyncio
import contextvars
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Final

import thespian.actors
from thespian.actors import ActorAddress, ActorExitRequest, ChildActorExited, WakeupMessage

MESSAGES_PER_SLICE: Final = 2000
"""After this many deliveries, the event loop gets a turn."""

EXIT: Final = ActorExitRequest()
RETIRE: Final = ActorExitRequest()
"""An exit that the parent asks for, and so need not be told of."""


class KernelActor(thespian.actors.Actor):  # type: ignore[misc]
    """Thespian's actor, under a name that the type checker can see through."""


class ChildActorFailed(ChildActorExited):  # type: ignore[misc]
    """The child's handler raised. Its message is not delivered again."""

    def __init__(self, address: ActorAddress, error: Exception) -> None:
        super().__init__(address)
        self.error = error


class _Cell:
    """One actor's place in the system: what Thespian's `Actor` knows as `_myRef`, and what its address points to."""

    __slots__ = ("actor", "address", "base", "children", "parent", "timers")

    def __init__(self, base: "AsyncioBase", parent: "_Cell | None", actor: KernelActor | None) -> None:
        self.base = base
        self.parent = parent
        self.actor = actor
        self.address = ActorAddress(self)
        self.children: dict[_Cell, None] = {}
        self.timers: dict[asyncio.TimerHandle, None] = {}
        if actor is not None:
            actor._myRef = self

    def createActor(self, actor_class: Callable[[], KernelActor], *_placement: object) -> ActorAddress:
        child = _Cell(self.base, self, actor_class())
        self.children[child] = None
        return child.address

    def actor_send(self, target: ActorAddress, message: object) -> None:
        base = self.base
        cell = target._aaddr  # What `addressDetails` gives, without a call for every message.
        if type(cell) is not _Cell or cell.actor is None:
            base.on_dead_letter(message)
            return
        base.mail.append((cell, message, self.address))
        if not base.scheduled:
            base.schedule()

    def deliver_to_self(self, message: object) -> None:
        """For the last act of an effect. Delivering at once, where no other mail is due, spares a turn of the loop."""
        base = self.base
        if base.scheduled or self.actor is None:
            self.actor_send(self.address, message)
        else:
            base.mail.append((self, message, self.address))
            base.scheduled = True
            base.context.run(base.deliver)

    def wakeupAfter(self, period: timedelta | float, payload: object = None) -> None:
        def wake() -> None:
            del self.timers[timer]
            self.actor_send(self.address, WakeupMessage(period, payload))

        seconds = period.total_seconds() if isinstance(period, timedelta) else period
        timer = self.base.loop.call_later(seconds, wake)
        self.timers[timer] = None


class AsyncioBase:
    """Use as `ActorSystem(AsyncioBase(...), transientUnique=True)`, inside a running loop.

    All mailboxes share one queue, which keeps every sender's order and costs nothing for an actor without mail.
    `on_failure` gets the error of a top-level actor. `on_dead_letter` gets each message that no handler finished.
    """

    def __init__(self, on_failure: Callable[[Exception], None], on_dead_letter: Callable[[object], None]) -> None:
        self.loop = asyncio.get_running_loop()
        self._on_failure = on_failure
        self.on_dead_letter = on_dead_letter
        self.mail: deque[tuple[_Cell, object, ActorAddress]] = deque()
        self.scheduled = False
        self._top_level: list[_Cell] = []
        self._outside = _Cell(self, None, None)
        # Handlers must not run in the context of whichever caller happened to send first.
        self.context = contextvars.Context()

    def newPrimaryActor(self, actor_class: Callable[[], KernelActor], *_placement: object) -> ActorAddress:
        cell = _Cell(self, None, actor_class())
        self._top_level.append(cell)
        return cell.address

    def tell(self, target: ActorAddress, message: object) -> None:
        self._outside.actor_send(target, message)

    def shutdown(self) -> None:
        for cell in self._top_level:
            self._stop(cell)
        self._top_level.clear()
        while self.mail:
            self.on_dead_letter(self.mail.popleft()[1])

    def schedule(self) -> None:
        self.scheduled = True
        self.loop.call_soon(self.deliver, context=self.context)

    def deliver(self) -> None:
        mail = self.mail
        try:
            for _ in range(MESSAGES_PER_SLICE):
                if not mail:
                    break
                cell, message, sender = mail.popleft()
                if cell.actor is None:
                    self.on_dead_letter(message)
                elif type(message) is ActorExitRequest:
                    address = cell.address  # Stopping takes it from the cell.
                    self._stop(cell)
                    if cell.parent is not None and message is not RETIRE:
                        mail.append((cell.parent, ChildActorExited(address), address))
                else:
                    try:
                        cell.actor.receiveMessage(message, sender)
                    except Exception as error:
                        self._fail(cell, message, error)
        finally:
            self.scheduled = False
            if mail:
                self.schedule()

    def _fail(self, cell: _Cell, message: object, error: Exception) -> None:
        address = cell.address
        self._stop(cell)
        if cell.parent is None:
            self._on_failure(error)
        else:
            self.tell(cell.parent.address, ChildActorFailed(address, error))
        self.on_dead_letter(message)

    def _stop(self, cell: _Cell) -> None:
        """Ends an actor and all below it. Each sees an `ActorExitRequest` as its last message."""
        if cell.parent is not None:
            cell.parent.children.pop(cell, None)
        stopping = [cell]
        for each in stopping:
            actor, each.actor = each.actor, None
            if actor is None:
                continue
            try:
                actor.receiveMessage(EXIT, each.address)
            except Exception as error:
                self._on_failure(error)
            for timer in each.timers:
                timer.cancel()
            stopping.extend(each.children)
            each.children.clear()
            # Without this link, reference counting frees the actor and the collector has nothing to do.
            each.address = self._outside.address
