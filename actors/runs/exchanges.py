"""One request to a model, and what is kept of it so that `views/requests.py` can show it as the model saw it.

The transcript holds its messages, and a shared row its tools and settings. Only what hooks changed takes more room.
"""

from collections.abc import Mapping, Sequence
from typing import Final

from ...storage import Json, RepertoryError, keys
from ...storage.records import TaskRecord
from ...storage.values import EMPTY, FrozenDict, freeze, takes_more_than
from ..conversations.records import append_entry
from ..definitions.model import Message, Request
from ..definitions.registry import settings_of, spec_data
from ..engine import Attempt
from ..ledger.draft import Draft
from ..views.requests import changes_key, message_data

MOST_CHANGE_BYTES: Final = 64 * 1024


class Exchange:
    __slots__ = ("_stored", "attempt", "built", "request", "sent")

    def __init__(self, attempt: Attempt, request: Request, stored: Sequence[Message] = ()) -> None:
        self.attempt = attempt
        self.built = request
        """As it was before the hooks."""
        self.request = request
        """As the provider got it."""
        self.sent: float | None = None
        """None for a poll."""
        self._stored = stored

    @property
    def model(self) -> str:
        return f"{self.request.provider}/{self.request.model}"

    def record(self, tx: Draft, run: TaskRecord, text: str, error: str | None, data: Mapping[str, Json]) -> str:
        """Appends the response or the failure. Returns the entry's id."""
        digest, setup = self.attempt.code.setup
        if tx.get_unless_damaged(keys.setup(digest)) is None:
            tx.put(keys.setup(digest), setup)
        data = FrozenDict(data, setup=digest, sent=self.sent)
        entry_id = append_entry(tx, run.conversation, "assistant", text, error, data).id
        if changes := self._changes():
            tx.put(changes_key(run.id, entry_id), {"value": changes})
        return entry_id

    def _changes(self) -> Mapping[str, Json]:
        """How the request differs from the transcript and the setup."""
        request, built = self.request, self.built
        if request is built and type(request.messages) is type(self._stored) and request.tool_choice is None:
            return EMPTY
        changes: dict[str, Json] = {}
        try:
            if (parts := _edited(self._stored, request.messages)) != [[0, len(self._stored)]]:
                changes["messages"] = parts
            if request.system != built.system:
                shared = len(built.system) if request.system.startswith(built.system) else 0
                changes["system"] = [shared, request.system[shared:]]
            if request.tools is not built.tools:
                changes["tools"] = [each.name if each in built.tools else spec_data(each) for each in request.tools]
            if request.tool_choice is not None or settings_of(request) != settings_of(built):
                changes["settings"] = {**settings_of(request), "tool_choice": request.tool_choice}
            if not takes_more_than(changes, MOST_CHANGE_BYTES):
                frozen: Mapping[str, Json] = freeze(changes)
                return frozen
        except (RepertoryError, AttributeError, TypeError):  # A hook's odd value must not cost a paid response.
            pass
        return {"lost": True}


def _edited(stored: Sequence[Message], sent: Sequence[Message]) -> list[Json]:
    """The sent messages, as `[start, stop]` for each stretch of stored ones, and as data for the others."""
    if type(sent) is type(stored) and len(sent) == len(stored):
        return [[0, len(stored)]]
    known = list(stored)
    places = {id(each): place for place, each in enumerate(known)}
    parts: list[Json] = []
    for number, message in enumerate(sent):
        place = places.get(id(message), number if known[number : number + 1] == [message] else None)
        if place is None:
            parts.append(message_data(message))
        elif parts and isinstance(parts[-1], list) and parts[-1][1] == place:
            parts[-1][1] += 1
        else:
            parts.append([place, place + 1])
    return parts
