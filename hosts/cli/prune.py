"""The command that removes old tasks and conversations from a store."""

from datetime import timedelta
from typing import Annotated

import typer

from ...actors import Pruned
from ...storage.transfer import Progress
from ..wire import age_in
from .addresses import Partition, Store, offline
from .terminal import counted, run_with_progress, say


def register(app: typer.Typer) -> None:
    app.command("prune")(prune_command)


def _age(text: str) -> timedelta:
    if (age := age_in(text)) is None:
        raise typer.BadParameter("Give a number and a unit (s, m for minutes, h, d or w), as in 30d.")
    return age


def prune_command(
    store: Store,
    tasks: Annotated[
        timedelta | None,
        typer.Option(parser=_age, metavar="AGE", help="Remove tasks that ended longer ago than this, as in 7d."),
    ] = None,
    conversations: Annotated[
        timedelta | None,
        typer.Option(parser=_age, metavar="AGE", help="Delete conversations idle for longer than this, as in 90d."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count. The store may be in use.")] = False,
    partition: Partition = None,
) -> None:
    """Remove old tasks and conversations from a store that is not in use, and give the space back."""
    if tasks is None and conversations is None:
        raise typer.BadParameter("Say what to prune, as in --tasks 7d or --conversations 90d.")

    async def work(progress: Progress) -> Pruned:
        async with offline(store, partition, "read" if dry_run else "edit") as harness:
            return await harness.prune(tasks=tasks, conversations=conversations, dry_run=dry_run, progress=progress)

    pruned = run_with_progress("Pruning", work)
    what = f"{counted(pruned.tasks, 'finished task')} and {counted(pruned.conversations, 'conversation')}"
    say(f"Would remove {what}." if dry_run else f"Removed {what}.")
