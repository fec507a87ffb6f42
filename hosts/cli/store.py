"""The commands that check and copy a store."""

from pathlib import Path
from typing import Annotated

import typer

from ...storage import Problem, StorageCorrupt, backup, export_store, opened, verify
from ...storage.transfer import Progress, exported_rows, fill, require_complete
from .addresses import Partition, Store, Target, holds_partitions, open_to_read, target_at
from .terminal import counted, run_with_progress, say

SkipDamaged = Annotated[bool, typer.Option("--skip-damaged", help="Leave damaged rows out, and list them.")]


def register(app: typer.Typer) -> None:
    app.command("verify")(verify_command)
    app.command("backup")(backup_command)
    app.command("export")(export_command)
    app.command("import")(import_command)


def verify_command(store: Store, partition: Partition = None) -> None:
    """Check a store, which may be in use. Exits with 1 if it is damaged, and with 2 if it cannot be checked."""

    async def work(progress: Progress) -> list[Problem]:
        async with open_to_read(store, partition) as source:
            return await verify(source, progress=progress)

    problems = run_with_progress("Verifying", work)
    for problem in problems:
        say(str(problem))
    if problems:
        say(f"The store is damaged: {counted(len(problems), 'problem')}. Restore it from a backup.")
        raise typer.Exit(1)
    say("The store is sound.")


def backup_command(
    store: Store, target: Target, partition: Partition = None, skip_damaged: SkipDamaged = False
) -> None:
    """Copy a store, which may be in use, into a new store on any back end."""

    async def work(progress: Progress) -> int:
        restoring = holds_partitions(target) and not holds_partitions(store)
        async with open_to_read(store, None if restoring else partition) as source:
            await require_complete(source)  # Before the target is made, which would pass for a sound, empty store.
            async with opened(target_at(target, partition)) as copy:
                return await backup(source, copy, progress=progress, on_damage=_note_skipped if skip_damaged else None)

    say(f"Copied {counted(run_with_progress('Copying', work), 'row')}.")


def export_command(
    store: Store,
    file: Annotated[Path, typer.Argument(help="A new file.", show_default=False)],
    partition: Partition = None,
    skip_damaged: SkipDamaged = False,
) -> None:
    """Write a store, which may be in use, to one portable file."""

    async def work(progress: Progress) -> int:
        async with open_to_read(store, partition) as source:
            return await export_store(
                source, file, progress=progress, on_damage=_note_skipped if skip_damaged else None
            )

    say(f"Exported {counted(run_with_progress('Exporting', work), 'row')} to {file}.")


def import_command(
    file: Annotated[Path, typer.Argument(help="A file from `repertory export`.", exists=True, dir_okay=False)],
    target: Target,
    partition: Partition = None,
) -> None:
    """Fill a new store from an exported file."""

    async def work(progress: Progress) -> int:
        with exported_rows(file, progress) as rows:  # A wrong file is refused before the target is made.
            async with opened(target_at(target, partition)) as store:
                return await fill(store, rows)

    say(f"Imported {counted(run_with_progress('Importing', work), 'row')}.")


def _note_skipped(damage: StorageCorrupt) -> None:
    say(f"Left out the damaged row {damage.key}.", err=True)
