"""Typed state that changes in the same commits as entries and tasks."""

from collections.abc import Callable
from typing import Final, Generic, Literal, TypeVar, get_args

from ...storage import Json, NotStorable, keys
from ...storage.records import DocumentRecord, ForkPolicy
from ...storage.values import thaw
from ..errors import DefinitionError, InvalidInput
from ..ledger.documents import read_document, read_document_as_of, write_document
from ..ledger.draft import Draft
from .checks import require_number
from .typed import Codec

Value = TypeVar("Value")
DocumentScope = Literal["harness", "conversation", "task"]

HARNESS: Final = "harness"


class Document(Generic[Value]):
    """The definition of a document. Each owner in its scope has one, which starts as `initial()`.

    `fork` says what a fork starts with: the value `as_of` its last inherited entry, the `current` one, or the `initial`
    one. `history` keeps past values, as "as_of" does. `migrate(data, version)` gives today's data for an older one's.
    """

    def __init__(
        self,
        name: str,
        type: type[Value],
        *,
        scope: DocumentScope = "conversation",
        fork: ForkPolicy = "current",
        history: bool = False,
        initial: Callable[[], Value] | None = None,
        version: int = 1,
        migrate: Callable[[Json, int], Json] | None = None,
    ) -> None:
        if not isinstance(name, str) or not name.isprintable() or not name or name.startswith("repertory."):
            raise DefinitionError(f'A document needs a name that does not start with "repertory.", not {name!r}.')
        for option, value, allowed in (("scope", scope, DocumentScope), ("fork", fork, ForkPolicy)):
            if value not in get_args(allowed):
                raise DefinitionError(f"Document {name}: {option} is {' or '.join(get_args(allowed))}, not {value!r}.")
        require_number(f"Document {name}: version", version, 1, whole=True)
        self.name, self.scope, self.fork, self.version = name, scope, fork, version
        self.history = history or fork == "as_of"
        self._migrate = migrate
        self._initial: Callable[[], Value] = initial or type
        self._codec: Codec[Value] = Codec(type, f"The document {name}")
        if not all(each is None or callable(each) for each in (initial, migrate)):
            raise DefinitionError(f"Document {name}: initial and migrate take functions, as in initial=lambda: [].")
        try:
            self._codec.dump(self._initial())
        except (TypeError, ValueError, NotStorable) as error:
            raise DefinitionError(
                f"Document {name} has no initial value to store. Give every field a default, or pass initial=. {error}"
            ) from None

    def _owner(self, tx: Draft, conversation_id: str | None, task_id: str | None) -> str:
        if self.scope == "harness":
            if tx.partition is not None:
                raise InvalidInput(
                    f"The document {self.name} is harness-wide, and no commit spans a cluster's partitions. "
                    "Give it to a conversation, or keep the value in your own database."
                )
            return HARNESS
        if self.scope == "conversation" and conversation_id is not None:
            return tx.conversation(conversation_id).id
        if self.scope == "task" and task_id is not None:
            tx.conversation(keys.conversation_of(task_id))  # A deleted one's tasks may not be swept yet.
            return tx.task(task_id).id
        raise InvalidInput(f"The document {self.name} belongs to a {self.scope}. Name one, or reach it through one.")

    def _read(self, tx: Draft, owner: str, seq: int | None = None) -> Value:
        if seq is not None and not self.history:
            raise InvalidInput(f"The document {self.name} keeps no past values. Define it with history=True.")
        stored = read_document(tx, owner, self.name) if seq is None else read_document_as_of(tx, owner, self.name, seq)
        if stored is None:
            return self._codec.load(self._codec.dump(self._initial()))
        if stored.version == self.version:
            return self._codec.load(stored.value)
        if stored.version > self.version or self._migrate is None:
            raise self._other_version(stored.version)
        return self._codec.load(self._codec.dump(self._migrate(thaw(stored.value), stored.version)))

    def _require_readable(self, tx: Draft, owner: str) -> None:
        """Replacing the value would destroy fields that today's type does not know of."""
        stored = read_document(tx, owner, self.name)
        if stored is not None and stored.version == self.version:
            self._codec.load(stored.value)

    def _write(self, tx: Draft, owner: str, value: Value) -> None:
        data = self._codec.dump(value)
        stored = read_document(tx, owner, self.name)
        if stored is not None and stored.version > self.version:
            raise self._other_version(stored.version)
        if stored is None and data == self._codec.dump(self._initial()):
            return
        document = DocumentRecord(owner, self.name, self.version, self.fork, self.history, value=data)
        if write_document(tx, document) and self.scope == "conversation":
            tx.edit_conversation(owner).updated = tx.now  # Or pruning would take a conversation that only has these.

    def _other_version(self, stored: int) -> DefinitionError:
        remedy = "Use the newer definition" if stored > self.version else "Give the definition migrate="
        return DefinitionError(
            f"The document {self.name} is stored as version {stored}, and defined as {self.version}. "
            f"It is intact. {remedy}."
        )
