"""The base error, and the errors of storage."""


class RepertoryError(Exception):
    """The base of every error that Repertory raises."""


class LimitExceeded(RepertoryError):
    """A value or a queue is past a stated limit. Nothing was stored."""


class NotStorable(RepertoryError, TypeError):
    """A value is not JSON data. Nothing was stored."""


class StorageError(RepertoryError):
    """A store cannot be opened, read or written. From a commit, it means that the outcome is uncertain."""


class StorageRejected(StorageError):
    """A commit was refused and surely had no durable effect."""


class StorageLocked(StorageError):
    """Another writer owns the store."""


class StorageFormatError(StorageError):
    """The store is not Repertory's, or has a newer format. It was left untouched."""


class StorageCorrupt(StorageError):
    """Stored data is damaged. `key` names the row, where the damage is confined to one."""

    def __init__(self, message: str, key: str | None = None) -> None:
        super().__init__(message)
        self.key = key
