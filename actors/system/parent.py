"""Children that exist only while they have work."""

from collections.abc import Callable
from functools import partial

from msgspec import Struct
from thespian.actors import ActorAddress

from .base import RETIRE, ChildActorFailed, KernelActor


class Idle(Struct):
    """A child has nothing to do, after this many messages from its parent."""

    name: str
    received: int


class _Child(Struct):
    address: ActorAddress
    sent: int = 0


class Children:
    """A parent's children by name. A message to an absent one creates it.

    A child never exits by itself. It reports `Idle`, and is retired only if nothing is on its way to it, so no
    message can meet an exiting actor.
    """

    __slots__ = ("_by_name",)

    def __init__(self) -> None:
        self._by_name: dict[str, _Child] = {}

    def __len__(self) -> int:
        return len(self._by_name)

    def send(self, parent: KernelActor, name: str, message: object, create: Callable[[str], KernelActor]) -> None:
        child = self._by_name.get(name)
        if child is None:
            child = self._by_name[name] = _Child(parent.createActor(partial(create, name)))
        child.sent += 1
        parent.send(child.address, message)

    def retire(self, parent: KernelActor, idle: Idle) -> None:
        child = self._by_name.get(idle.name)
        if child is not None and child.sent == idle.received:
            del self._by_name[idle.name]
            parent.send(child.address, RETIRE)

    def forget(self, failed: ChildActorFailed) -> str | None:
        """The name of a child that failed, unless it was retired already."""
        name = next((name for name, child in self._by_name.items() if child.address == failed.childAddress), None)
        if name is not None:
            del self._by_name[name]
        return name
