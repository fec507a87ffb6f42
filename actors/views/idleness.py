"""Waiting until no work can go on, for a host that may then be stopped."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime
from typing import Final

from ...storage import keys
from ..engine import Engine
from .listing import tasks_under

_PAUSE: Final = 0.02
"""Between two looks. A task becomes blocked without a commit, so there is nothing to wait on."""
_LAST_DATE: Final = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


async def until_idle(engine: Engine, timeout: float | None) -> datetime | None:
    ledger = engine.ledger
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            while True:
                # The indexes are read one after the other, which counts only if no commit came in the meantime.
                seq = ledger.seq
                await asyncio.sleep(_PAUSE)
                if seq != ledger.seq or await _has_work(engine):
                    continue
                sleeper = await anext(tasks_under(ledger, keys.TIMERS), None)
                due = sleeper.sleep.get("until") if sleeper and sleeper.sleep else None
                if await ledger.commit(lambda tx: tx.seq - 1) == seq and (due is None or due > ledger.clock.now()):
                    return None if due is None else datetime.fromtimestamp(min(due, _LAST_DATE), UTC)
    return datetime.fromtimestamp(ledger.clock.now(), UTC)


async def _has_work(engine: Engine) -> bool:
    """Code that only waits for other work has none of its own."""
    async for task in tasks_under(engine.ledger, keys.READY):
        stuck = task.id in engine.holds.blocked or task.conversation in engine.damage or task.id in engine.damage
        if not (stuck or task.inline_waits):
            return True
    return False
