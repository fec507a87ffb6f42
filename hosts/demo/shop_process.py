"""Running the shop in a child process, and keeping what it tells."""

import json
import subprocess
import sys
from dataclasses import asdict, dataclass, field

from ...actors import RepertoryError
from .shop import Settings


@dataclass
class ShopProcess:
    """All mappings are by conversation id."""

    pid: int
    names: dict[str, str] = field(default_factory=dict)
    submissions: dict[str, str] = field(default_factory=dict)
    stopped: dict[str, tuple[str, str]] = field(default_factory=dict)
    """The tool and the call's id, or "answer" and the text so far."""
    settled: set[str] = field(default_factory=set)
    entries: set[str] = field(default_factory=set)
    """Those that it has shown."""


def run_shop(settings: Settings) -> ShopProcess:
    """A first process ends by SIGKILL once every order has stopped or is answered. A later one ends by itself."""
    command = [sys.executable, "-P", "-m", __package__, json.dumps(asdict(settings))]
    # A session of its own keeps Ctrl-C from the child, which would answer it with a traceback.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as child:
        assert child.stdout is not None
        process = ShopProcess(child.pid)
        try:
            for line in child.stdout:
                _note(process, *json.loads(line))
                at_rest = len(process.settled) + len(process.stopped)
                if settings.first_process and at_rest == len(process.submissions) == settings.orders:
                    return process
            if child.wait() or settings.first_process:
                raise RepertoryError(f"The shop's process ended early, with the status {child.returncode}.")
            return process
        finally:
            child.kill()


def _note(process: ShopProcess, kind: str, conversation_id: str, first: str = "", second: str = "") -> None:
    match kind:
        case "acknowledged":
            process.names[conversation_id], process.submissions[conversation_id] = first, second
        case "stopped":
            process.stopped[conversation_id] = (first, second)
        case "settled":
            process.settled.add(conversation_id)
        case "entry":
            process.entries.add(first)
