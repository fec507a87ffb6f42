"""The `repertory` command."""

import gc
import sys
from collections.abc import Iterable
from importlib import import_module
from io import TextIOWrapper
from typing import Annotated, Final

import typer

COMMANDS: Final = {
    "demo": ("demo", "Kill many agents in mid-turn, and watch them finish."),
    "run": ("talk", "Send one prompt, and print the answer."),
    "chat": ("talk", "Talk to an agent. Started again, it picks up where it was."),
    "serve": ("serve", "Serve a harness over HTTP, with its console."),
    "tick": ("tick", "Do the work that is due, say when more is, and exit."),
    "attach": ("talk", "Watch and steer a conversation on a server."),
    "ls": ("look", "List conversations."),
    "show": ("look", "Print a conversation's transcript."),
    "tree": ("look", "Draw the live tasks, and name recent failures."),
    "runs": ("history", "List runs by status, reason, time or metadata, and retry or abort them."),
    "tasks": ("history", "The same for tasks."),
    "actors": ("history", "List actors."),
    "dead-letters": ("history", "List the messages that failed, and resend or drop them."),
    "schedules": ("history", "List schedules, or pause, resume or ring one."),
    "timeline": ("reports", "Show what happened in a run, or a request as the model saw it."),
    "traceback": ("reports", "Print the whole error of a task or a dead letter."),
    "usage": ("reports", "Sum up tokens and cost by day, model or metadata."),
    "health": ("reports", "Count the work that has failed, is stuck, or waits for a person."),
    "approve": ("approve", "List the calls that wait for a person, or answer one."),
    "make-test": ("make_test", "Turn a stored conversation into a pytest file."),
    "worker": ("worker", "Run isolated tools for a harness on another machine."),
    "verify": ("store", "Check a store."),
    "backup": ("store", "Copy a store into a new one."),
    "export": ("store", "Write a store to one portable file."),
    "import": ("store", "Fill a new store from an exported file."),
    "prune": ("prune", "Remove old tasks and conversations."),
}
"""Each command's module, which has `register(app)`, and its line in the help."""


def main() -> None:
    """Imports only the module of the command that is named, so that the help comes at once."""
    if isinstance(sys.stdout, TextIOWrapper):  # Stored text can hold what the locale's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    # The process is ours. At the default of 700, collecting takes a tenth of a busy host's time, and of its start.
    gc.set_threshold(20_000)
    command = next((each for each in sys.argv[1:] if not each.startswith("-")), "")
    app = _app_of([COMMANDS[command][0]] if command in COMMANDS else [])
    for name, (_, summary) in () if command in COMMANDS else COMMANDS.items():
        app.command(name, help=summary)(_listed_only)
    app(prog_name="repertory")


def __getattr__(name: str) -> typer.Typer:
    """`app` has all the commands, for a program that runs them in its own process."""
    if name != "app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _app_of(dict.fromkeys(module for module, _ in COMMANDS.values()))


def _app_of(modules: Iterable[str]) -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_options)
    for module in modules:
        import_module(f".{module}", __name__).register(app)
    return app


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"repertory {version('repertory')}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """LLM agents that outlive their process."""


def _listed_only() -> None:
    raise AssertionError("A command that is named has its own module imported.")
