"""Records, the Storage protocol, and its back ends."""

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
from .protocol import Batch, Durability, Row, Storage
from .records import Entry
from .values import Json

__all__ = [
    "Batch",
    "Durability",
    "Entry",
    "Json",
    "LimitExceeded",
    "NotStorable",
    "RepertoryError",
    "Row",
    "Storage",
    "StorageCorrupt",
    "StorageError",
    "StorageFormatError",
    "StorageLocked",
    "StorageRejected",
]
