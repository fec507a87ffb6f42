"""A message to an actor as a task: its handler runs, and the new state, the reply and what it told are one commit."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Final

from ...storage import keys
from ...storage.records import MESSAGE, TaskRecord, decode
from ..api import removal
from ..api.actors import current_outbox
from ..api.contexts import TaskContext
from ..definitions.actors import Actor
from ..engine import Attempt, Blocked, Decision
from ..errors import DefinitionError
from ..ledger.draft import Draft
from ..system.effects import call_user_code
from ..tasks.crossings import answer_askers
from ..tasks.messages import DELETE, Letter, dequeue, enqueue, is_for_deleted_actor, keys_to_dequeue
from .functions import FunctionKind

_ROWS_PER_COMMIT: Final = 200


class Handlers(FunctionKind):
    name = MESSAGE

    def needs(self, task: TaskRecord) -> Sequence[str]:
        return keys_to_dequeue(task)

    async def run(self, attempt: Attempt) -> Decision:
        letter = Letter(**attempt.task.input)
        if letter.handler == DELETE:
            return await self._delete(attempt, letter)
        actor = self.engine.config.registry.actors.get(letter.actor)
        if actor is None or letter.handler not in actor._handlers:
            raise Blocked(
                f"No installed actor has the handler {letter.actor}.{letter.handler}. The message and those behind it "
                "are intact. Install the handler, or abort the message."
            )
        work = partial(self._handle, actor, letter)
        decision: Decision = await self.run_function(attempt, work, actor._handlers[letter.handler].retry)
        return decision

    async def _handle(self, actor: type[Actor[Any]], letter: Letter, attempt: Attempt) -> Decision:
        handler, document, actor_id = actor._handlers[letter.handler], actor._document, letter.actor_id
        try:
            arguments = handler.load(letter.arguments)
            state = await self.engine.ledger.read(lambda tx: document._read(tx, actor_id))
        except DefinitionError as error:
            raise Blocked(str(error)) from None
        instance = actor()
        instance.state, instance.key, instance.ctx = state, letter.key, TaskContext(attempt, None, arguments, None)
        outbox: list[Callable[[Draft], str]] = []
        current_outbox.set(outbox)
        reply = handler.reply.dump(await call_user_code(handler.method, instance, **arguments))

        def decide(tx: Draft, task: TaskRecord) -> None:
            document._write(tx, actor_id, instance.state)
            for sending in outbox:
                sending(tx)
            self.tree.decide(tx, task, "completed", reply)

        return decide

    async def _delete(self, attempt: Attempt, letter: Letter) -> Decision:
        """Each part can be done again, so a crash in between leaves nothing behind."""
        for purpose in ("conversation", "request"):
            start = prefix = f"{keys.memos(letter.actor_id)}{purpose}/"
            while page := await self.engine.ledger.scan(start, keys.end_of(prefix), _ROWS_PER_COMMIT):
                found, start = {key: decode(key, body)["value"] for key, body in page}, keys.just_after(page[-1][0])
                for each in found.values() if purpose == "conversation" else ():
                    await removal.delete(attempt, each, erase=False)
                # The messages behind this one keep their request ids.
                gone = dict.fromkeys(key for key, each in found.items() if each < attempt.task.id)
                await attempt.commit(lambda tx: tx.writes.update(gone))  # noqa: B023

        def decide(tx: Draft, task: TaskRecord) -> None:
            if tx.get(key := keys.document(letter.actor_id, letter.actor)) is not None:
                tx.writes.update(dict.fromkeys([key, *tx.scan(keys.revisions_of(key))]))
            self.tree.decide(tx, task, "completed")

        return decide

    def woke(self, tx: Draft, task: TaskRecord) -> None:
        if task.phase != "delayed":
            return
        if is_for_deleted_actor(tx, task):
            self.tree.decide(tx, task, "aborted")
        else:
            enqueue(tx, task)

    def retried(self, tx: Draft, task: TaskRecord) -> None:
        task.dead_letter = False
        enqueue(tx, task)

    def decided(self, tx: Draft, task: TaskRecord) -> None:
        task.dead_letter = task.outcome == "faulted" and task.input["told"]
        answer_askers(self.tree, tx, task)
        dequeue(self.tree, tx, task)
