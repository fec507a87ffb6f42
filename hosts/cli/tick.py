"""The command that does a store's due work and exits, for cron and its like."""

from datetime import datetime
from typing import Annotated

import typer

from .sources import harness_in
from .terminal import execute


def register(app: typer.Typer) -> None:
    app.command("tick")(tick_command)


def tick_command(
    target: Annotated[str, typer.Argument(help="A Harness, as module:name or file.py:name.", show_default=False)],
    timeout: Annotated[
        float | None, typer.Option(min=0, help="Stop after so many seconds, even with work left.")
    ] = None,
) -> None:
    """Do the work that is due, and exit. Prints the time at which more is due, or nothing if none is."""

    async def work() -> datetime | None:
        async with harness_in(target) as harness:
            return await harness.run_until_idle(timeout)

    if (due := execute(work())) is not None:
        typer.echo(due.isoformat())
