"""How a handle reaches the kernel."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from ...storage import Json
from ..agent.config import require_number
from ..agent.kernel import Kernel
from ..ledger.draft import Draft
from ..ledger.messages import Commit
from ..supervision.root import ToConversation
from ..supervision.turn import Turn, current_turn
from .once import Once

Result = TypeVar("Result")


class Access:
    """A harness's handles follow it when it is opened again. Those from a context end with its turn."""

    __slots__ = ("kernel", "memory", "turn")

    def __init__(self, kernel: Callable[[], Kernel], turn: Turn | None = None, memory: Once | None = None) -> None:
        self.kernel = kernel
        self.turn = turn
        self.memory = memory

    @property
    def task_id(self) -> str | None:
        return None if self.turn is None else self.turn.task.id

    def once(self, change: Callable[[Draft], Result], target: str, content: Json = None) -> Callable[[Draft], Result]:
        """From a context, the change as one that a rerun does not repeat. Its result must be JSON data."""
        return change if self.memory is None else self.memory.by_content(target, content, change)

    def commit(
        self,
        change: Callable[[Draft], Result],
        *,
        needs: Sequence[str] = (),
        new_work: bool = False,
        conversation_id: str | None = None,
        refusable: bool = False,
    ) -> "asyncio.Future[Result]":
        """With a `conversation_id`, the change goes through that conversation's mailbox, which keeps its order.

        If storage rejects a turn's change, it is tried again, unless it is `refusable`.
        """
        kernel, turn = self.kernel(), self.turn

        return kernel.line.commit(
            change if turn is None else partial(_fenced, turn, change),
            needs=needs,
            kernel=turn is not None and not refusable,
            new_work=new_work and turn is None,
            via=partial(_post, kernel, conversation_id) if conversation_id else None,
        )

    def waiting_turn(self) -> Turn | None:
        """The turn whose code is calling, if any."""
        turn = current_turn.get()
        return None if turn is None or turn.over or turn.runtime is not self.kernel().runtime else turn

    async def wait(
        self,
        conversation_id: str,
        topics: Sequence[str],
        query: Callable[[Draft], Result | None],
        timeout: float | None,
        refuse_cycle: Callable[[Draft, str], None],
    ) -> Result:
        """Waits until `query` has an answer. `refuse_cycle` gets the id of the task that is about to wait."""
        require_number("A timeout", timeout, 0, optional=True)
        kernel, turn = self.kernel(), self.waiting_turn()

        def look(tx: Draft) -> Result | None:
            answer = query(tx)
            if answer is None and (damage := kernel.runtime.damage.get(conversation_id)):
                raise type(damage)(*damage.args)
            return answer

        if timeout is None and turn is None:
            return await kernel.line.until(topics, look)
        if (answer := await kernel.line.read(look)) is not None:
            return answer
        try:
            async with asyncio.timeout(timeout) as limit:
                if turn is None:
                    return await kernel.line.until(topics, look)
                async with turn.awaiting(lambda tx: None if look(tx) else refuse_cycle(tx, turn.task.id)):
                    return await kernel.line.until(topics, look)
        except TimeoutError:
            if not limit.expired():
                raise
            raise TimeoutError(f"The wait ended after {timeout:g} s. The work goes on; wait again for it.") from None


def _fenced(turn: Turn, change: Callable[[Draft], Result], tx: Draft) -> Result:
    turn.check(tx)
    return change(tx)


def _post(kernel: Kernel, conversation_id: str, commit: Commit) -> None:
    kernel.line.system.tell(kernel.runtime.supervisor, ToConversation(conversation_id, commit))
