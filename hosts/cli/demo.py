"""`repertory demo`: agents are killed in mid-turn, and finish."""

import asyncio
import tempfile
import time
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Final

import typer
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from ...actors import Entry, RepertoryError
from ...extensions import provider_for
from ..demo.audit import Audit, Order, audit
from ..demo.shop import STORE, Settings
from ..demo.shop_process import run_shop
from .terminal import explained, one_line

_PLACES: Final = {
    "charge_card": "inside charge_card, which is not safe to repeat",
    "check_stock": "inside check_stock, which is safe to repeat",
    "answer": "halfway through streaming the answer",
    None: "already finished",
}
_MODEL_FAILURES: Final = ("model_error", "no_model", "turn_limit")


def register(app: typer.Typer) -> None:
    app.command("demo")(demo_command)


def demo_command(
    conversations: Annotated[
        int | None, typer.Option(min=1, max=10_000, help="By default 200, or 4 with a real model.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="A real model as PRESET/MODEL, such as ollama/qwen3.")] = None,
    base_url: Annotated[str | None, typer.Option(help="The address of that model's server.")] = None,
    keep: Annotated[Path | None, typer.Option(help="A new folder to leave the store in.")] = None,
) -> None:
    """Kill many agents in mid-turn, and watch them finish. Exits with 1 if a promise is broken, 2 if it cannot run."""
    if base_url and not model:
        raise typer.BadParameter("It needs --model, as in --model llama.cpp/smollm2.", param_hint="--base-url")
    console = Console(markup=False, emoji=False, highlight=False)
    with explained():
        if model:
            provider_for(model, base_url)  # A missing key or preset is better told here than by the child.
        if keep and keep.exists():
            raise typer.BadParameter(f"{keep} exists. Name a new folder.", param_hint="--keep")
        if keep:
            keep.mkdir(parents=True)
        with nullcontext(str(keep)) if keep else tempfile.TemporaryDirectory(prefix="repertory-demo-") as folder:
            found = _perform(console, Settings(folder, conversations or (4 if model else 200), model, base_url))
        for order in found.orders if model else ():
            if order.answer is not None and order.answer.reason in _MODEL_FAILURES:
                raise RepertoryError(f"The model did not finish {order.name}. {order.answer.detail}")
    _show_recovery(console, found)
    _show_promises(console, found)
    if keep:
        console.print(f"\nThe store is {keep / STORE}.", soft_wrap=True)
    if any(found.promises.values()):
        raise typer.Exit(1)


def _perform(console: Console, settings: Settings) -> Audit:
    console.print(f"A shop takes {settings.orders} orders at once, each in a conversation of its own.", style="bold")
    if settings.model:
        console.print(f"The model is {settings.model}.")
    else:
        console.print("The model is scripted: no key, no network. For a real one, pass --model.", style="dim")
    with console.status("The first process is at work"):
        killed = run_shop(settings)
    console.print(Text.assemble("\n", (f"kill -9 {killed.pid}", "bold red"), " found the orders here:"))
    places = Counter(killed.stopped.get(each, (None, ""))[0] for each in killed.submissions)
    _rows(console, [(places[stop], place) for stop, place in _PLACES.items() if places[stop]])
    began = time.monotonic()
    with console.status("The second process is at work"):
        second = run_shop(replace(settings, first_process=False))
    seconds = time.monotonic() - began
    console.print(f"\nProcess {second.pid} opened the same store, and was done {seconds:.1f} s after its start.")
    return asyncio.run(audit(Path(settings.folder), killed))


def _show_recovery(console: Console, found: Audit) -> None:
    errors = Counter((entry.kind, entry.error) for order in found.orders for entry in order.entries)
    rerun = Counter(name for (name, _), count in found.starts.items() if count > 1)
    rows = [
        (sum(order.stop is not None and order.answered_once for order in found.orders), "orders resumed and answered"),
        (errors["tool_result", "interrupted"], "charges reported to the model as interrupted"),
        (rerun["charge_card"], "charges run again"),
        (rerun["check_stock"], "stock checks run again"),
        (errors["assistant", "aborted"], "partial answers kept, and asked for again"),
    ]
    _rows(console, rows)
    first = {order.stop: order for order in reversed(found.orders)}
    for stop in [each for each in ("charge_card", "answer", "check_stock") if each in first][:2]:
        _show_transcript(console, first[stop])


def _show_transcript(console: Console, order: Order) -> None:
    console.print(f"\nFrom the store: {order.name}, killed {_PLACES[order.stop].partition(',')[0]}", style="bold")
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True)
    for entry in order.entries:
        if entry.kind != "system":
            table.add_row("tool" if entry.kind == "tool_result" else entry.kind, _entry_text(entry))
    console.print(Padding.indent(table, 2))


def _entry_text(entry: Entry) -> Text:
    calls = [
        f"{call['name']}({', '.join(f'{name}={value}' for name, value in call['arguments'].items())})"
        for call in entry.data.get("calls", ())
    ]
    error = f"[{entry.error}] " if entry.error else ""
    return Text.assemble((error, "yellow"), one_line(entry.text), (one_line(" ".join(calls)), "cyan"))


def _show_promises(console: Console, found: Audit) -> None:
    console.print("\nPromises", style="bold")
    table = Table.grid(padding=(0, 2))
    for promise, breaches in found.promises.items():
        if breaches:
            example = one_line(f"{promise} {len(breaches)} failed, such as {breaches[0]}")
            table.add_row(Text("BROKEN", "bold red"), Text(example))
        else:
            table.add_row(Text("kept", "green"), Text(promise))
    console.print(Padding.indent(table, 2))


def _rows(console: Console, rows: list[tuple[int, str]]) -> None:
    for count, what in rows:
        console.print(Text.assemble((f"{count:>6}  ", "bold"), what))
