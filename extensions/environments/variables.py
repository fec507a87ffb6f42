"""The variables that a child process gets. What it prints is stored and sent to a model, so it gets only named ones."""

import os
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Final

from ...actors import InvalidInput

_HARMLESS: Final = (
    *("PATH", "HOME", "USER", "LOGNAME", "SHELL", "TERM", "TMPDIR", "TZ", "LANG", "LANGUAGE", "LC_*"),
    *("VIRTUAL_ENV", "SSL_CERT_FILE", "SSL_CERT_DIR"),
)


def child_variables(inherit: Collection[str], given: Mapping[str, str] | None) -> dict[str, str]:
    """This process's harmless variables and those that `inherit` names, with `given` on top."""
    allowed = (*_HARMLESS, *inherit)
    kept = {name: value for name, value in os.environ.items() if any(fnmatchcase(name, each) for each in allowed)}
    return {**kept, **(given or {})}


def checked_names(inherit: Collection[str]) -> tuple[str, ...]:
    if isinstance(inherit, str):
        raise InvalidInput(f"inherit takes a list of variables' names. Write inherit=[{inherit!r}].")
    return tuple(inherit)
