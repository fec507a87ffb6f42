"""Records, the Storage protocol, and its back ends."""

from typing import TYPE_CHECKING

from .address import storage_for
from .errors import (
    LimitExceeded,
    NotStorable,
    RepertoryError,
    StorageCorrupt,
    StorageError,
    StorageFormatError,
    StorageLocked,
    StorageRejected,
)
from .jsonl.store import JsonlStorage
from .memory import MemoryStorage
from .protocol import (
    Batch,
    Counts,
    Durability,
    Reader,
    Reclaims,
    Row,
    SelfChecks,
    Sizes,
    Snapshots,
    Storage,
    WordIndex,
    opened,
)
from .records import Entry
from .search import search_entries
from .sqlite.store import SqliteStorage
from .transfer import backup, export_store, import_store
from .values import Json, clean_text
from .verification import Problem, verify

__all__ = [
    "Batch",
    "Counts",
    "Durability",
    "Entry",
    "Json",
    "JsonlStorage",
    "LimitExceeded",
    "MemoryStorage",
    "NotStorable",
    "Problem",
    "Reader",
    "Reclaims",
    "RepertoryError",
    "Row",
    "SelfChecks",
    "Sizes",
    "Snapshots",
    "SqliteStorage",
    "Storage",
    "StorageCorrupt",
    "StorageError",
    "StorageFormatError",
    "StorageLocked",
    "StorageRejected",
    "WordIndex",
    "backup",
    "clean_text",
    "export_store",
    "import_store",
    "opened",
    "search_entries",
    "storage_for",
    "verify",
]


if TYPE_CHECKING:
    from .postgres.store import PostgresStorage as PostgresStorage
else:

    def __getattr__(name):
        if name == "PostgresStorage":  # It needs an extra, so it is imported on first use.
            from .postgres.store import PostgresStorage

            return PostgresStorage
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
