"""Where a harness runs its isolated tools."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Final

from ..errors import InvalidInput
from .checks import require_number

SECRET_VARIABLE: Final = "REPERTORY_WORKER_SECRET"
_SHORTEST_SECRET: Final = 16
_HOST: Final = re.compile(r"[\w-]{1,63}(?:\.[\w-]{1,63})*\.?", re.ASCII)


@dataclass(frozen=True, slots=True, kw_only=True)
class Workers:
    """The workers for tools with `isolation="process"`. Harnesses on one loop with equal settings share them."""

    processes: int = field(default_factory=lambda: max(4, os.cpu_count() or 1))
    """The calls that run at once on this machine. With 0, every call goes to another one."""
    capabilities: Sequence[str] = ()
    """What this machine offers to a tool's `requires`."""
    listen: str | None = None
    """This machine's "ADDRESS:PORT" on a private network, for `repertory worker` to join."""
    secret: str | None = field(default=None, repr=False)
    """What those workers must know. By default, the variable REPERTORY_WORKER_SECRET."""

    def __post_init__(self) -> None:
        require_number("Workers.processes", self.processes, 0, whole=True)
        object.__setattr__(self, "capabilities", checked_capabilities(self.capabilities))
        if self.listen is not None:
            split_address(self.listen)
        elif not self.processes:
            raise InvalidInput("With processes=0, no isolated tool could ever run. Give listen= too.")


def checked_capabilities(names: Iterable[str]) -> tuple[str, ...]:
    if isinstance(names, str):
        raise InvalidInput(f"Capabilities are a list. Write [{names!r}].")
    names = tuple(names)
    for name in names:
        if not isinstance(name, str) or not name.strip() or not name.isprintable():
            raise InvalidInput(f'A capability is a name such as "gpu", not {name!r}.')
    return tuple(sorted(set(names)))


def split_address(address: str) -> tuple[str, int]:
    host, _, port = str(address).strip().rpartition(":")
    if not (_HOST.fullmatch(host) and re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 65536):
        raise InvalidInput(f'Give an IPv4 address or a host name, and a port, as in "10.0.0.5:7420", not {address!r}.')
    if host == "0.0.0.0":
        raise InvalidInput("Workers need the host's own address on the private network, not 0.0.0.0.")
    return host, int(port)


def checked_secret(given: str | None) -> str:
    secret = (os.environ.get(SECRET_VARIABLE, "") if given is None else given).strip()
    if len(secret) < _SHORTEST_SECRET:
        raise InvalidInput(
            f"Workers on other machines need a shared secret of at least {_SHORTEST_SECRET} characters. Make one with "
            f"`openssl rand -hex 32`, and set {SECRET_VARIABLE} to it on the host and on each worker."
        )
    return secret
