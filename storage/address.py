"""From a store's address to its back end."""

import os
import re

from .jsonl.store import JsonlStorage
from .memory import MemoryStorage
from .protocol import Durability, Storage
from .sqlite.store import SqliteStorage

_SCHEME = re.compile(r"\s*([A-Za-z][A-Za-z0-9+]+):")  # One letter is a Windows drive.
_UNUSABLE = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")  # The other surrogates stand for a file name's raw bytes.
_FORMS = 'Give a SQLite file\'s path, "memory:", "jsonl:DIRECTORY", "postgresql://…" or a Storage.'


def storage_for(
    store: str | os.PathLike[str] | Storage,
    *,
    durability: Durability | None = None,
    lock_timeout: float = 0,
    read_only: bool = False,
    partition: int | None = None,
) -> Storage:
    """The back end for an address, not yet opened. A Storage is handed back as it is.

    Unless it is given, `durability` is "power" for every store that outlasts its process.
    """
    if not isinstance(store, str | os.PathLike):
        return _as_given(store, durability=durability, lock_timeout=lock_timeout, read_only=read_only)
    address = os.fspath(store)
    if not address.strip():
        raise ValueError(f"The store's address is empty. {_FORMS}")
    if _UNUSABLE.search(address):
        raise ValueError("The store's address holds a NUL or half a surrogate pair. Check where it was read from.")
    if address == ":memory:":
        raise ValueError('A store in memory is written "memory:".')
    found = _SCHEME.match(address) if isinstance(store, str) else None
    scheme, rest = (found[1].lower(), address[found.end() :]) if found else (None, address)

    if durability is None:
        durability = "process" if scheme == "memory" else "power"

    if scheme in ("postgresql", "postgres"):
        from .postgres.store import PostgresStorage

        return PostgresStorage(
            f"{scheme}:{rest.rstrip()}",
            durability=durability,
            lock_timeout=lock_timeout,
            read_only=read_only,
            partition=partition,
        )
    if partition:
        raise ValueError(f"Only PostgreSQL holds several partitions. Drop partition={partition!r}, or use PostgreSQL.")
    if isinstance(store, str) and address.endswith(("\r", "\n")):  # It would name a new, empty store.
        raise ValueError("The store's address ends with a line break, as a line of a file does. Strip that.")
    if scheme is None:
        if re.search(r"(^|\s)(host|dbname|password)\s*=", address):
            raise ValueError('Write a PostgreSQL address as a URL: "postgresql://USER@HOST/DATABASE".')
        return SqliteStorage(address, durability=durability, lock_timeout=lock_timeout, read_only=read_only)
    if scheme == "jsonl":
        if not rest:
            raise ValueError('"jsonl:" needs a directory, as in "jsonl:agents".')
        return JsonlStorage(rest, durability=durability, lock_timeout=lock_timeout, read_only=read_only)
    if scheme == "memory":
        if rest:
            raise ValueError('"memory:" takes no name. To open one store again, keep a MemoryStorage and pass that.')
        if durability != "process" or read_only:
            option = "read_only=True" if read_only else f"durability={durability!r}"
            raise ValueError(f'{option} cannot apply to "memory:", which starts empty and ends with the process.')
        return MemoryStorage(lock_timeout=lock_timeout)
    # The rest of the address may hold a password.
    raise ValueError(f'No back end has the scheme "{scheme}:". {_FORMS} Put "./" before a path that holds a colon.')


def _as_given(store: object, **options: object) -> Storage:
    if not isinstance(store, Storage) or isinstance(store, type):
        raise TypeError(f"A value of type {type(store).__name__} is not a store. {_FORMS}")
    for option, value in options.items():
        if value and value != "process" and getattr(store, option, None) != value:
            raise ValueError(
                f"{option}={value!r} cannot apply to a {type(store).__name__} that is already made. "
                "Give the option to the back end itself, or give an address."
            )
    return store
