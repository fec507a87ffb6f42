"""The handle of one of the users' actors."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, TypeAlias

from typing_extensions import TypeVar

from ...storage import Json, RepertoryError, keys
from ...storage.records import ASK
from ..definitions.actors import Actor
from ..definitions.checks import checked_metadata, checked_name, checked_request_id, require_number, seconds_in
from ..definitions.documents import Document
from ..definitions.registry import Registry
from ..engine import Attempt
from ..errors import DefinitionError, InvalidInput, NotFound
from ..ledger.draft import Draft
from ..tasks.circles import InlineWait
from ..tasks.crossings import ending_in, send_across
from ..tasks.messages import DELETE, Letter, handler_failed, receipt_key, reply_pruned, send
from ..views.document import DocumentView
from ..views.frames import Frame
from ..views.watch import Watch, frames_of, pausing
from .far_states import far_frames
from .handles import Handle, Origin, TaskHandle, calling_attempt, commit_from, commit_once, journal_of
from .once import digest
from .protocols import ActorLike

State = TypeVar("State", default=Any)
Reply = TypeVar("Reply")

Send: TypeAlias = Callable[[Draft], str]

current_outbox: ContextVar[list[Send] | None] = ContextVar("repertory_outbox", default=None)
"""In a handler: the messages that it has told, which leave with its commit."""


@dataclass(frozen=True, slots=True)
class ActorHandle(Handle, ActorLike[State]):
    """One actor, by its class and key. Making a handle does no I/O, and the actor exists from its first message."""

    key: str = field()
    _class: type[Actor[State]] = field(repr=False, compare=False)

    async def ask(
        self,
        handler: Callable[..., Awaitable[Reply]] | Callable[..., Reply] | str,
        /,
        *args: Any,
        request_id: str | None = None,
        timeout: float | None = None,
        metadata: Mapping[str, Json] | None = None,
        **kwargs: Any,
    ) -> Reply:
        require_number("A timeout", timeout, 0, optional=True)
        chosen = self._class._handler(handler)
        letter = Letter(self._class._name, self.key, chosen.name, chosen.dump(args, kwargs), told=False)
        reply: Reply = chosen.reply.load(await self._reply_to(letter, request_id, timeout, metadata))
        return reply

    async def tell(
        self,
        handler: Callable[..., Any] | str,
        /,
        *args: Any,
        request_id: str | None = None,
        delay: float | timedelta | None = None,
        metadata: Mapping[str, Json] | None = None,
        **kwargs: Any,
    ) -> None:
        chosen = self._class._handler(handler)
        letter = Letter(self._class._name, self.key, chosen.name, chosen.dump(args, kwargs), told=True)
        sending = self._sending(letter, request_id, metadata, seconds_in("A delay", delay))
        if journal_of(calling_attempt(self._engine)) is not None and (outbox := current_outbox.get()) is not None:
            outbox.append(sending)
        else:
            await self._commit(letter, sending, request_id)

    async def state(self) -> State:
        document: Document[State] = self._class._document
        if (partition := self._elsewhere) is None:
            return await self._engine.ledger.read(lambda tx: document._read(tx, self.id))
        async with aclosing(far_frames(self._engine, partition, self._class, self.key)) as frames:
            return document._codec.load((await anext(frames)).view)

    def watch(self) -> Watch[Frame]:
        if (partition := self._elsewhere) is not None:
            return Watch(pausing(far_frames(self._engine, partition, self._class, self.key)))
        return frames_of(DocumentView(self._engine, self._class._document, None, actor_id=self.id))

    async def delete(self, *, request_id: str | None = None) -> None:
        await self._reply_to(Letter(self._class._name, self.key, DELETE, {}, told=False), request_id, None, None)

    @property
    def _elsewhere(self) -> int | None:
        """Its partition, if that is another than this one."""
        if (placement := (engine := self._engine).tree.placement) is None:
            return None
        partition = placement.partition_of(self._class._name, self.key)
        return None if partition == engine.ledger.partition else partition

    async def _reply_to(
        self, letter: Letter, request_id: str | None, timeout: float | None, metadata: Mapping[str, Json] | None
    ) -> Json:
        sending, caller = self._sending(letter, request_id, metadata, None), calling_attempt(self._engine)
        waits, wait = self._engine.tree.waits, InlineWait("", endless=timeout is None)

        def send_unless_circle(tx: Draft) -> str:
            wait.awaited = sending(tx)
            if caller is not None and tx.get(keys.task(wait.awaited)) is not None:
                waits.refuse_circle(tx, caller.task.id, wait.awaited)
                wait.begun = True
            return wait.awaited

        with nullcontext() if caller is None else waits.recorded(caller.task.id, wait):
            task_id = await self._commit(letter, send_unless_circle, request_id)
            try:
                ended = await TaskHandle(self._origin, task_id).wait(timeout)
            except NotFound:
                raise reply_pruned(task_id) from None
        try:
            if ended.kind == ASK and ended.outcome == "completed":
                ended = replace(ended, **ending_in(ended.result))
            if ended.outcome != "completed":
                raise handler_failed(letter.actor, letter.key, letter.handler, ended.id, ended.error)
        except RepertoryError as error:
            if (journal := journal_of(caller)) is not None:
                journal.failed_asks.append((error, task_id))
            raise
        return ended.result

    def _sending(
        self, letter: Letter, request_id: str | None, metadata: Mapping[str, Json] | None, delay: float | None
    ) -> Send:
        origin, tree, tags = self._origin, self._engine.tree, checked_metadata(metadata)
        if isinstance(origin, Attempt):
            tags = {**origin.conversation.metadata, **origin.task.metadata, **tags}
        checked = checked_request_id(request_id)
        request = None if checked is None else (checked, digest([letter.handler, letter.arguments]))
        if (partition := self._elsewhere) is not None:
            return lambda tx: send_across(tree, tx, partition, letter, tags, delay, request)
        return lambda tx: send(tree, tx, letter, tags, delay, request)

    async def _commit(self, letter: Letter, change: Send, request_id: str | None) -> str:
        target = f"{letter.actor}.{letter.handler} of {letter.key!r}"
        if self._elsewhere is not None:  # The request id is known only there, so a rerun must know what it has sent.
            target += "" if request_id is None else f" as {digest([request_id, letter.arguments])}"
            return await commit_once(self._origin, change, target, [letter.arguments])
        needs = [keys.ACTORS + self.id, keys.document(self.id, self._class._name)]
        if request_id is not None:
            needs.append(receipt_key(self._engine.ledger.partition, letter, request_id))
        if request_id is not None or self._sender is None:
            return await commit_from(self._origin, change, needs=needs, new_work=True)
        return await commit_once(self._origin, change, target, [letter.arguments], needs=needs)


async def message_to(
    actor: ActorHandle[Any],
    handler: str | None,
    arguments: Mapping[str, Json],
    request_id: str,
    metadata: Mapping[str, Json],
    delay: float | None,
) -> TaskHandle:
    """For a server, whose arguments are data of any name. With a `delay` it is told. With no handler, it deletes."""
    if (partition := actor._elsewhere) is not None:
        raise InvalidInput(f"This actor lives in partition {partition}. Let a member of the cluster route the request.")
    dumped = {} if handler is None else actor._class._handler(handler).dump((), arguments)
    letter = Letter(actor._class._name, actor.key, handler or DELETE, dumped, told=delay is not None)
    sending = actor._sending(letter, request_id, metadata, delay)
    return TaskHandle(actor._origin, await actor._commit(letter, sending, request_id))


async def state_data(actor: ActorHandle[Any]) -> dict[str, Json]:
    """For a server: the state as today's code has it."""
    document = actor._class._document
    return {"state": document._codec.dump(await actor.state()), "version": document.version}


def actor_name(actor: type[Actor[Any]] | str) -> str:
    if isinstance(actor, type) and issubclass(actor, Actor) and actor is not Actor:
        return actor._name
    if not (isinstance(actor, str) and actor.isidentifier()):
        raise DefinitionError(f"{actor!r:.80} is no actor. Give a subclass of Actor, or its name.")
    return actor


def actor_handle(origin: Origin, registry: Registry, actor: type[Actor[State]] | str, key: str) -> ActorHandle[State]:
    name = actor if isinstance(actor, str) else getattr(actor, "_name", None)
    if name not in registry.actors:
        raise DefinitionError(
            f"{actor!r:.80} is no installed actor, so nothing could handle its messages. "
            "Add its class to an extension: Extension(name, actors=[...])."
        )
    key = checked_name(key, "An actor's key")
    return ActorHandle(
        origin, keys.actor_id(name, key), key, registry.actors[name] if isinstance(actor, str) else actor
    )
