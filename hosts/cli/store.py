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
    import_store,
    opened,
    storage_for,
    verify,
)
from ...storage.transfer import Progress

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
        async with _source(store, partition) as source:
            return await verify(source, progress=progress)

    problems = _run("Verifying", work)
    for problem in problems:
        _say(str(problem))
    if problems:
        _say(f"The store is damaged: {_counted(len(problems), 'problem')}. Restore it from a backup.")
        raise typer.Exit(1)
    _say("The store is sound.")


def backup_command(
    store: Store, target: Target, partition: Partition = None, skip_damaged: SkipDamaged = False
) -> None:
    """Copy a store, which may be in use, into a new store on any back end."""

    async def work(progress: Progress) -> int:
        async with _source(store, partition) as source, opened(_target(target, partition)) as copy:
            return await backup(source, copy, progress=progress, on_damage=_note_skipped if skip_damaged else None)

    _say(f"Copied {_counted(_run('Copying', work), 'row')}.")


def export_command(
    store: Store,
    file: Annotated[Path, typer.Argument(help="A new file.", show_default=False)],
    partition: Partition = None,
    skip_damaged: SkipDamaged = False,
) -> None:
    """Write a store, which may be in use, to one portable file."""

    async def work(progress: Progress) -> int:
        async with _source(store, partition) as source:
            return await export_store(
                source, file, progress=progress, on_damage=_note_skipped if skip_damaged else None
            )

    _say(f"Exported {_counted(_run('Exporting', work), 'row')} to {file}.")


def import_command(
    file: Annotated[Path, typer.Argument(help="A file from `repertory export`.", exists=True, dir_okay=False)],
    target: Target,
    partition: Partition = None,
) -> None:
    """Fill a new store from an exported file."""

    async def work(progress: Progress) -> int:
        async with opened(_target(target, partition)) as store:
            return await import_store(file, store, progress=progress)

    _say(f"Imported {_counted(_run('Importing', work), 'row')}.")


@asynccontextmanager
async def _source(address: str, partition: int | None) -> AsyncIterator[Storage]:
    async with opened(storage_for(address, read_only=True, partition=partition or 0)) as store:
        found = await store.partitions() if hasattr(store, "partitions") else [0]
        if found != [0] and partition not in found:
            raise ValueError(f"The store has the partitions {found}. Take one at a time, with --partition.")
        if found == [0] and partition:
            raise ValueError("The store has only partition 0. Drop --partition.")
        yield store


def _target(address: str, partition: int | None) -> Storage:
    """A partition goes to its own number in PostgreSQL, and elsewhere to a store of its own."""
    holds_partitions = hasattr(storage_for(address), "partitions")
    return storage_for(address, durability="power", partition=partition if holds_partitions else None)


def _run(label: str, work: Callable[[Progress], Coroutine[None, None, Result]]) -> Result:
    console = Console(stderr=True)
    columns = *ProgressBars.get_default_columns(), MofNCompleteColumn()
    try:
        with ProgressBars(*columns, console=console, transient=True, disable=not console.is_terminal) as bars:
            bar = bars.add_task(label, total=None)
            return asyncio.run(work(lambda done, total: bars.update(bar, completed=done, total=total)))
    except (RepertoryError, ValueError, ImportError) as error:
        _say(str(error), err=True)
        raise typer.Exit(1 if isinstance(error, StorageCorrupt) else 2) from error


def _note_skipped(damage: StorageCorrupt) -> None:
    _say(f"Left out the damaged row {damage.key}.", err=True)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _say(text: str, *, err: bool = False) -> None:
    """Damaged data can hold anything, so control characters are shown as escapes."""
    typer.echo("".join(each if each.isprintable() else ascii(each)[1:-1] for each in text), err=err)
