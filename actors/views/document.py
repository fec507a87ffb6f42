"""The view of a document: its value as JSON data."""

from typing import Any

from ...storage import keys
from ..definitions.checks import checked_name
from ..definitions.documents import HARNESS, Document
from ..engine import Engine
from ..errors import NotFound
from ..ledger.documents import DocumentChanged, read_document
from ..ledger.draft import Draft
from ..ledger.feed import Publication
from .projection import Projection


class DocumentView(Projection):
    """With only a name to go by, a document is shown as it is stored, and as None until it is first written."""

    def __init__(
        self,
        engine: Engine,
        document: Document[Any] | str,
        conversation_id: str | None,
        task_id: str | None = None,
        *,
        actor_id: str | None = None,
    ) -> None:
        self._definition = document if isinstance(document, Document) else None
        self._name = document.name if isinstance(document, Document) else checked_name(document, "A document's name")
        self._home = conversation_id, task_id
        self._owner = actor_id or task_id or conversation_id or HARNESS
        self._as_stored = False
        super().__init__(engine, (document, self._owner), conversation_id or keys.document(self._owner, self._name))

    async def load(self) -> int:
        seq, self._owner, self._as_stored, self.value = await self.engine.ledger.commit(self._read)
        self.new_subjects.append(keys.document(self._owner, self._name))
        return seq

    def _read(self, tx: Draft) -> tuple[int, str, bool, Any]:
        definition, owner = self._definition, self._owner
        if self._home[0] is not None:
            tx.conversation(self._home[0])
        if definition is not None and not owner.startswith("a."):
            owner = definition._owner(tx, *self._home)
        stored = read_document(tx, owner, self._name)
        if definition is None or (stored is not None and stored.version == definition.version):
            return tx.seq - 1, owner, stored is not None, stored and stored.value
        return tx.seq - 1, owner, False, definition._codec.dump(definition._read(tx, owner))

    def apply(self, commit: Publication) -> None:
        home = self._home[0] and keys.conversation(self._home[0])
        if home and home in commit.writes and (commit.writes[home] is None or commit.writes[home].deleted):
            raise NotFound(f"The conversation {self._home[0]} was deleted.")
        if (key := keys.document(self._owner, self._name)) not in commit.writes:
            return
        if (stored := commit.writes[key]) is None:
            raise NotFound(f"The document {self._name} of {self._owner} was deleted.")
        if self._as_stored:
            for event in commit.events:
                if type(event) is DocumentChanged and (event.owner, event.name) == (self._owner, self._name):
                    self.ops += event.changes
        else:  # The commit's operations start from a value that this view never showed.
            self.ops.append(["set", [], stored.value])
        self.value, self._as_stored = stored.value, True
