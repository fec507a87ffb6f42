"""The commands that check and copy a store."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, TypeVar

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn
from rich.progress import Progress as ProgressBars

from ...storage import (
    Problem,
    RepertoryError,
    Storage,
    StorageCorrupt,
    backup,
    export_store,
    opened,
    storage_for,
    verify,
)
from ...storage.transfer import Progress, exported_rows, fill, require_complete

_ADDRESS = 'A SQLite file, "jsonl:DIRECTORY" or "postgresql://…".'

Store = Annotated[str, typer.Argument(help=_ADDRESS, show_default=False)]
Target = Annotated[str, typer.Argument(help=f"A new or empty store. {_ADDRESS}", show_default=False)]
Partition = Annotated[int | None, typer.Option(min=0, help="The partition, of a PostgreSQL store that has several.")]
SkipDamaged = Annotated[bool, typer.Option("--skip-damaged", help="Leave damaged rows out, and list them.")]

Result = TypeVar("Result")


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
        restoring = _holds_partitions(target) and not _holds_partitions(store)
        async with open_to_read(store, None if restoring else partition) as source:
            await require_complete(source)  # Before the target is made, which would pass for a sound, empty store.
            async with opened(_target(target, partition)) as copy:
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
            async with opened(_target(target, partition)) as store:
                return await fill(store, rows)

    say(f"Imported {counted(run_with_progress('Importing', work), 'row')}.")


@asynccontextmanager
async def open_to_read(address: str, partition: int | None) -> AsyncIterator[Storage]:
    _refuse_memory(address)
    async with opened(storage_for(address, read_only=True, partition=partition or 0)) as store:
        found = await store.partitions() if hasattr(store, "partitions") else [0]
        if found != [0] and partition not in found:
            raise ValueError(f"The store has the partitions {found}. Take one at a time, with --partition.")
        if found == [0] and partition:
            raise ValueError("The store has only partition 0. Drop --partition.")
        yield store


def _target(address: str, partition: int | None) -> Storage:
    """A partition goes to its own number in PostgreSQL, and elsewhere to a store of its own."""
    _refuse_memory(address)
    return storage_for(address, durability="power", partition=partition if _holds_partitions(address) else None)


def _holds_partitions(address: str) -> bool:
    return hasattr(storage_for(address), "partitions")


def _refuse_memory(address: str) -> None:
    if address.strip().lower() in ("memory:", ":memory:"):
        raise ValueError("A store in memory ends with its process, so a command cannot use it. Give a lasting one.")


def run_with_progress(label: str, work: Callable[[Progress], Coroutine[None, None, Result]]) -> Result:
    console = Console(stderr=True)
    columns = *ProgressBars.get_default_columns(), MofNCompleteColumn()
    try:
        with ProgressBars(*columns, console=console, transient=True, disable=not console.is_terminal) as bars:
            bar = bars.add_task(label, total=None)
            return asyncio.run(work(lambda done, total: bars.update(bar, completed=done, total=total)))
    except (RepertoryError, ValueError, ImportError) as error:
        say(str(error), err=True)
        raise typer.Exit(1 if isinstance(error, StorageCorrupt) else 2) from error


def _note_skipped(damage: StorageCorrupt) -> None:
    say(f"Left out the damaged row {damage.key}.", err=True)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def say(text: str, *, err: bool = False) -> None:
    """Damaged data can hold anything, so control characters are shown as escapes."""
    typer.echo("".join(each if each.isprintable() else ascii(each)[1:-1] for each in text), err=err)
