"""The command that lends this machine to a host's isolated tools."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from ...storage import RepertoryError

if TYPE_CHECKING:
    from ...actors.hosting import WorkerService


def register(app: typer.Typer) -> None:
    app.command("worker")(worker_command)


def worker_command(
    host: Annotated[str, typer.Argument(help="ADDRESS:PORT, as in the host's Workers(listen=).", show_default=False)],
    capability: Annotated[
        list[str] | None, typer.Option(help="What this machine offers to a tool's requires=. Repeat it for several.")
    ] = None,
    processes: Annotated[int, typer.Option(min=1, help="The calls that run at once.")] = os.cpu_count() or 1,
    name: Annotated[str | None, typer.Option(help="Its name in messages. By default, the machine's.")] = None,
    grace: Annotated[float, typer.Option(min=0, help="Seconds that running calls get after SIGTERM or Ctrl-C.")] = 30,
) -> None:
    """Run a host's isolated tools here, with the secret in REPERTORY_WORKER_SECRET. For private networks only."""
    from ...actors.hosting import WorkerService

    sys.path.insert(0, os.getcwd())  # Tools import the app's modules from here.
    capabilities = [each.strip() for given in capability or () for each in given.split(",")]
    try:
        service = WorkerService(
            host, name=name or socket.gethostname(), capabilities=capabilities, processes=processes, say=_say
        )
        asyncio.run(_serve(service, grace))
    except (RepertoryError, OSError) as error:
        _say(str(error) or repr(error))
        raise typer.Exit(2) from None


async def _serve(service: "WorkerService", grace: float) -> None:
    loop, serving = asyncio.get_running_loop(), asyncio.create_task(service.run())

    def on_signal(handler: Callable[[], object]) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, handler)

    def leave() -> None:
        _say(f"Leaving once the running calls are done, or in {grace:g} s. A second signal ends them now.")
        service.leave()
        loop.call_later(grace, serving.cancel)
        on_signal(serving.cancel)

    on_signal(leave)
    with contextlib.suppress(asyncio.CancelledError):
        await serving


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
