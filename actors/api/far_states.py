"""Reading and watching the state of an actor in another partition."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any, Final

from ...storage import Json, keys
from ..definitions.actors import Actor
from ..engine import Engine
from ..errors import DefinitionError, HarnessClosed, InvalidInput, NotFound
from ..ledger.draft import Draft
from ..views.document import DocumentView
from ..views.frames import Frame
from ..views.watch import frames_of
from .once import digest

_LONGEST_POLL: Final = 25.0
_PAUSE: Final = 0.2


async def far_frames(engine: Engine, partition: int, actor: type[Actor[Any]], key: str) -> AsyncGenerator[Frame, None]:
    """Each is a whole view. While the partition has no owner, it waits."""
    if (partitions := engine.config.partitions) is None:
        raise InvalidInput(f"{actor._name} {key!r} lives in partition {partition}. Read it through a Client.")
    seen = None
    while True:
        try:
            shown = await partitions.call(partition, {"actor": actor._name, "key": key, "unlike": seen})
        except HarnessClosed:
            engine.ledger.check()
            await asyncio.sleep(_PAUSE)
            continue
        if "error" in shown:
            raise (NotFound if shown["deleted"] else DefinitionError)(shown["error"])
        if seen != (seen := digest(shown["state"])):
            yield Frame(shown["seq"], shown["state"])


async def show_state(engine: Engine, request: Json) -> Json:
    """The state as today's code has it, once it is `unlike` the one with that digest, or after a while."""
    if (actor := engine.config.registry.actors.get(request["actor"])) is None:
        raise HarnessClosed(f"The actor {request['actor']} is not installed on this member.")
    actor_id, document = keys.actor_id(actor._name, request["key"]), actor._document

    def read(tx: Draft) -> Json:
        return {"seq": engine.ledger.seq, "state": document._codec.dump(document._read(tx, actor_id))}

    try:
        if request["unlike"] is not None:
            with suppress(TimeoutError):
                async with (
                    asyncio.timeout(_LONGEST_POLL),
                    frames_of(DocumentView(engine, document, None, actor_id=actor_id)) as frames,
                ):
                    async for frame in frames:
                        if digest(frame.view) != request["unlike"]:
                            return {"seq": frame.seq, "state": frame.view}
        return await engine.ledger.read(read)
    except (NotFound, DefinitionError) as error:
        return {"error": str(error), "deleted": isinstance(error, NotFound)}
