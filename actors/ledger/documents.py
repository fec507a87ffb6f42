"""How documents are stored: a whole revision now and then, and only the changes in between."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Final

from msgspec.structs import replace

from ...storage import Json, keys
from ...storage.records import DocumentRecord, RevisionRecord
from ...storage.values import pack
from .changes import apply_ops, difference
from .draft import Draft

_REVISION_OVERHEAD: Final = 64


@dataclass(frozen=True, slots=True)
class DocumentChanged:
    """Tells a subscriber that a commit has changed a document, and how."""

    owner: str
    """A conversation's id, a task's id, or "harness"."""
    name: str
    changes: Json
    """Operations that turn the value before into the value now."""


def read_document(tx: Draft, owner: str, name: str) -> DocumentRecord | None:
    """The document with its `value` put together, if it has ever been written."""
    document: DocumentRecord | None = tx.get(keys.document(owner, name))
    if document is not None:
        document_value(tx, document)
    return document


def document_value(tx: Draft, document: DocumentRecord) -> Json:
    if document.value is None:
        # Filling this in is no change: it follows from the record's own revisions.
        document.value = _value_at(tx, document, document.base, document.last)
    return document.value


def read_document_as_of(tx: Draft, owner: str, name: str, seq: int) -> DocumentRecord | None:
    """A document with history, as it was just after commit `seq`."""
    document: DocumentRecord | None = tx.get(keys.document(owner, name))
    if document is None:
        return None

    def revision(number: int) -> RevisionRecord | None:
        found: RevisionRecord | None = tx.get(keys.revision(owner, name, number))
        return found

    # Revisions from before the document kept its history are gone, and count as older than any commit.
    number = bisect_right(range(document.last + 1), seq, key=lambda n: ((r := revision(n)) and r.seq) or 0) - 1
    if number < 0 or (found := revision(number)) is None:
        return None
    return replace(document, version=found.version, value=_value_at(tx, document, found.base, number))


def write_document(tx: Draft, document: DocumentRecord) -> bool:
    """Stores a new record's `value`, which must be frozen, with its version and policies. Says if any differed."""
    old = read_document(tx, document.owner, document.name)
    changes = [["set", [], document.value]] if old is None else list(difference(old.value, document.value))
    if old is not None and not changes and _definition(old) == _definition(document):
        return False
    number = 0 if old is None else old.last + 1
    change_bytes = 0 if old is None else old.change_bytes + len(pack(changes)) + _REVISION_OVERHEAD
    # A whole revision is paid for by as many bytes of changes, so both writing and loading stay linear.
    if old is not None and old.version == document.version and change_bytes <= old.base_bytes:
        document.base, document.base_bytes, document.change_bytes = old.base, old.base_bytes, change_bytes
        revision = RevisionRecord(tx.seq, old.base, document.version, changes=changes)
    else:
        document.base, document.base_bytes, document.change_bytes = number, len(pack(document.value)), 0
        revision = RevisionRecord(tx.seq, number, document.version, document.value)
        if old is not None and not (old.history or document.history):
            for superseded in range(old.base, number):
                tx.delete(keys.revision(old.owner, old.name, superseded))
    document.last = number
    tx.put(keys.revision(document.owner, document.name, number), revision)
    tx.put(keys.document(document.owner, document.name), document)
    tx.events.append(DocumentChanged(document.owner, document.name, changes))
    return True


def fork_documents(tx: Draft, fork: str, source: str, author: str, seq: int) -> None:
    """Starts a fork's documents. `author` wrote the fork's last entry in commit `seq`, and may be `source`'s parent."""
    for stored in tx.scan(keys.documents(author)).values():
        if stored.fork == "as_of" and (past := read_document_as_of(tx, author, stored.name, seq)):
            _start_document(tx, replace(past, owner=fork))
    for stored in tx.scan(keys.documents(source)).values():
        if stored.fork == "current" and (present := read_document(tx, source, stored.name)):
            _start_document(tx, replace(present, owner=fork))


def _definition(document: DocumentRecord) -> tuple[int, str, bool]:
    return document.version, document.fork, document.history


def _start_document(tx: Draft, document: DocumentRecord) -> None:
    tx.assume_absent(keys.document(document.owner, document.name))
    write_document(tx, document)


def _value_at(tx: Draft, document: DocumentRecord, base: int, last: int) -> Json:
    whole, *later = tx.get_many([keys.revision(document.owner, document.name, n) for n in range(base, last + 1)])
    return apply_ops(whole.value, [change for each in later for change in each.changes])
