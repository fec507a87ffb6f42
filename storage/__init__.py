"""Records, the Storage protocol, and its back ends."""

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
from .memory import MemoryStorage
from .protocol import Batch, Durability, Reader, Reclaims, Row, SelfChecks, Snapshots, Storage, WordIndex
from .records import Entry
from .sqlite import SqliteStorage
from .values import Json

__all__ = [
    "Batch",
    "Durability",
    "Entry",
    "Json",
    "LimitExceeded",
    "MemoryStorage",
    "NotStorable",
    "Reader",
    "Reclaims",
    "RepertoryError",
    "Row",
    "SelfChecks",
    "Snapshots",
    "SqliteStorage",
    "Storage",
    "StorageCorrupt",
    "StorageError",
    "StorageFormatError",
    "StorageLocked",
    "StorageRejected",
    "WordIndex",
    "storage_for",
]
