"""Where a handle comes from, and so how it commits and waits."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias, TypeVar

from ...storage import Json
from ..definitions.checks import require_number
from ..engine import Attempt, Engine, current_attempt
from ..ledger.draft import Draft
from .once import once_by_content

Result = TypeVar("Result")

Origin: TypeAlias = Attempt | Callable[[], Engine]
"""A context's handles end with its attempt. A harness's ask it for its engine, and so follow it when it reopens."""


@dataclass(frozen=True, slots=True)
class Handle:
    """It holds only an id, so it is cheap and never stale."""

    _origin: Origin = field(repr=False, compare=False)
    id: str

    @property
    def _engine(self) -> Engine:
        return engine_of(self._origin)

    @property
    def _sender(self) -> str | None:
        return self._origin.task.id if isinstance(self._origin, Attempt) else None

    def _once(self, change: Callable[[Draft], Result], target: str, content: Json = None) -> Callable[[Draft], Result]:
        """From a context, the change as one that a rerun does not repeat. Its result must be JSON data."""
        return once_by_content(self._origin, target, content, change) if isinstance(self._origin, Attempt) else change

    async def _wait(
        self,
        conversation_id: str,
        topics: Sequence[str],
        query: Callable[[Draft], Result | None],
        timeout: float | None,
        refuse_cycle: Callable[[Draft, str], None],
    ) -> Result:
        """Waits until `query` has an answer. `refuse_cycle` gets the id of the task that is about to wait."""
        require_number("A timeout", timeout, 0, optional=True)
        ledger, caller = (engine := self._engine).ledger, calling_attempt(engine)

        def look(tx: Draft) -> Result | None:
            answer = query(tx)
            if answer is None and (damage := engine.damage.get(conversation_id)):
                raise type(damage)(*damage.args)
            return answer

        if timeout is None and caller is None:
            return await ledger.until(topics, look)
        if (answer := await ledger.read(look)) is not None:
            return answer
        try:
            async with asyncio.timeout(timeout) as limit:
                if caller is None:
                    return await ledger.until(topics, look)
                async with caller.waiting_inline(lambda tx: None if look(tx) else refuse_cycle(tx, caller.task.id)):
                    return await ledger.until(topics, look)
        except TimeoutError:
            if not limit.expired():
                raise
            raise TimeoutError(f"The wait ended after {timeout:g} s. The work goes on; wait again for it.") from None


def engine_of(origin: Origin) -> Engine:
    return origin.engine if isinstance(origin, Attempt) else origin()


def commit_from(
    origin: Origin,
    change: Callable[[Draft], Result],
    *,
    needs: Sequence[str] = (),
    new_work: bool = False,
    conversation: str | None = None,
    refusable: bool = False,
) -> "asyncio.Future[Result]":
    if isinstance(origin, Attempt):
        return origin.commit(change, needs=needs, conversation=conversation, refusable=refusable)
    return origin().ledger.commit(change, needs=needs, new_work=new_work, conversation=conversation)


def calling_attempt(engine: Engine) -> Attempt | None:
    """The attempt whose code is calling, through whichever handle."""
    attempt = current_attempt.get()
    return None if attempt is None or attempt.ended or attempt.engine is not engine else attempt
