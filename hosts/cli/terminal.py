"""Text on its way to a terminal, and errors on their way out of a command."""

import asyncio
import json
import logging
import re
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from datetime import datetime
from typing import Annotated, Any, Final, TypeVar

import typer
from rich.cells import cell_len
from rich.console import Console
from rich.progress import MofNCompleteColumn
from rich.progress import Progress as ProgressBars

from ...storage import RepertoryError, StorageCorrupt
from ...storage.transfer import Progress

Result = TypeVar("Result")

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, one object a line.")]

QUIET: Final = "bright_black"

# Control characters, what reorders or breaks a line, and lone surrogates. Tabs and newlines stay.
_UNSAFE: Final = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: str) -> str:
    """Whatever would drive the terminal is shown as an escape."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def spelled_out(text: str) -> str:
    """Stricter than `harmless`: all that is invisible is shown as an escape, line breaks too."""
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def when(moment: float | None, *, zoned: bool = False) -> str:
    """In this machine's zone, which `zoned` names."""
    if moment is None:
        return "-"
    local = datetime.fromtimestamp(moment)
    return f"{local:%Y-%m-%d %H:%M:%S}" + (f" {local.astimezone():%Z}" if zoned else "")


def dollars(cost: float) -> str:
    return f"${cost:.4f}" if cost else "-"


def one_line(text: str, most: int | None = None) -> str:
    line = " ".join(harmless(text).split())
    return line if most is None or len(line) <= most else line[: most - 1] + "…"


def styled(text: str, color: str | None = None, *, bold: bool = False) -> str:
    """`typer.echo` drops the style again where the output is no terminal."""
    return typer.style(harmless(text), fg=color, bold=bold or None) if color or bold else harmless(text)


def print_json(value: object) -> None:
    typer.echo(json.dumps(value, default=_as_data))


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = [[one_line(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    for row in table:
        line = "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        typer.echo(styled(line.rstrip(), bold=row is table[0]))


def say(text: str, *, err: bool = False) -> None:
    typer.echo(spelled_out(text), err=err)


def complain(text: str) -> None:
    typer.echo(one_line(text), err=True)


@contextmanager
def explained(*, if_damaged: int = 2) -> Iterator[None]:
    """What the user can mend ends the command with one line, and the status 2."""
    try:
        yield
    except BrokenPipeError:
        raise  # As from `| head`. Typer ends quietly.
    except (RepertoryError, ValueError, ImportError, OSError) as error:
        complain(str(error))
        raise typer.Exit(if_damaged if isinstance(error, StorageCorrupt) else 2) from error


def execute(work: Coroutine[Any, Any, Result]) -> Result:
    if logging.lastResort is not None:  # It is used only if the app has not set up logging itself.
        logging.lastResort.setFormatter(_OneLine())
    with explained():
        return asyncio.run(work)


def run_with_progress(label: str, work: Callable[[Progress], Coroutine[Any, Any, Result]]) -> Result:
    console = Console(stderr=True)
    columns = *ProgressBars.get_default_columns(), MofNCompleteColumn()
    bars = ProgressBars(*columns, console=console, transient=True, disable=not console.is_terminal)
    with explained(if_damaged=1), bars:
        bar = bars.add_task(label, total=None)
        return asyncio.run(work(lambda done, total: bars.update(bar, completed=done, total=total)))


class _OneLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return one_line(record.getMessage())


def _as_data(value: Any) -> dict[str, Any]:
    return {each.name: getattr(value, each.name) for each in fields(value)} if is_dataclass(value) else dict(value)
