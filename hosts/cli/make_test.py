"""The command that turns a stored conversation into a pytest file."""

import ast
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Final

import typer

from ...actors import Conversation, InvalidInput, Json
from ...extensions.testing.replaying import require_tools
from ...extensions.testing.replaying.apps import safe_tools
from ...extensions.testing.replaying.steps import Step
from .addresses import Partition, Store, offline
from .recording import calls_in, record
from .sources import existing, harness_in, is_url
from .terminal import counted, execute, explained, say

_WIDTH: Final = 120
_MANY_STEPS: Final = 50
_FILE: Final = '''\
"""A stored conversation, replayed offline against today's code. `repertory make-test` wrote this file."""

import importlib
from pathlib import Path

import pytest

from repertory.extensions.testing import replay

# Tools in `real` run although they are unsafe or reach outside. Those in `stored` give their recorded results.
OPTIONS = {options}


@pytest.fixture
def app(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent / {folder!r})
    found = getattr(importlib.import_module({module!r}), {name!r})
    return getattr(found, "harness", found)


def test_it_goes_as_it_went(app):
    replay(app, RECORDING, crashes=False, **OPTIONS)


def test_it_does_so_with_a_crash_at_any_commit(app):
    replay(app, RECORDING, **OPTIONS)


RECORDING = {recording}
'''


def register(app: typer.Typer) -> None:
    app.command("make-test")(make_test_command)


def make_test_command(
    store: Store,
    conversation: Annotated[str, typer.Argument(help="A conversation's name or id.", show_default=False)],
    app: Annotated[str, typer.Argument(help="Today's code, as module:name or file.py:name.", show_default=False)],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The file to write.", show_default="test_NAME.py")
    ] = None,
    runs: Annotated[int | None, typer.Option(min=1, help="Only this many of the first runs.")] = None,
    real: Annotated[
        list[str] | None, typer.Option(help="A tool that the test runs, although it is unsafe or reaches outside.")
    ] = None,
    stored: Annotated[list[str] | None, typer.Option(help="A replay-safe tool that the test does not run.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    partition: Partition = None,
) -> None:
    """Write a pytest file that replays a conversation offline against today's code. The store may be in use."""

    async def read() -> Step:
        async with offline(store, partition, "read") as harness:
            chat = await existing(harness, conversation)
            assert isinstance(chat, Conversation)
            return await record(harness, chat)

    with explained():
        if is_url(store):
            raise InvalidInput("make-test reads a store, and not a server. Give the server's store, or a backup of it.")
        require_tools(harness := harness_in(app), real or (), stored or ())
        recording = execute(read())
        if not any("end" in run for run in recording.get("runs", ())):
            raise InvalidInput(f"No model was ever asked in {conversation!r}, so there is nothing to replay.")
        recording["runs"] = recording["runs"][:runs]
        path = output or Path(f"test_{re.sub('[^A-Za-z0-9]+', '_', conversation).strip('_')[:60] or 'replay'}.py")
        _write(path, _source(app, path, recording, {"real": real or [], "stored": stored or []}), force)
    called = {each["name"] for each in calls_in(recording)}
    running = called & ((safe_tools(harness) | {*(real or ())}) - {*(stored or ())})
    say(f"Wrote {path}, with {counted(len(recording['runs']), 'run')}. Run it with pytest.")
    for names, what in ((running, "These tools will run"), (called - running, "These give their recorded results")):
        if names:
            say(f"{what}: {', '.join(sorted(names))}.")
    if (steps := sum(len(each["steps"]) for each in recording["runs"])) > _MANY_STEPS:
        say(f"It has {steps:,} steps, and the time of its crash test grows with their square. --runs takes fewer.")
    say("It holds all that was said, and the files. Read it before you commit it.")


def _source(app: str, path: Path, recording: Step, options: Json) -> str:
    """Whatever was stored goes in as a literal and in no other way, so that none of it can become code."""
    source, _, name = app.rpartition(":") if ":" in app else (app, "", "harness")
    folder, module = (Path(source).parent, Path(source).stem) if source.endswith(".py") else (Path(), source)
    written = _literal(recording, 0, len("RECORDING = "))
    try:
        ast.literal_eval(written)
    except (SyntaxError, RecursionError, MemoryError):
        raise InvalidInput("It is nested too deeply for a Python file. Take one of its subagents.") from None
    there = os.path.relpath(folder.resolve(), path.resolve().parent)
    return _FILE.format(options=repr(options), folder=there, module=module, name=name, recording=written)


def _literal(value: Json, indent: int, taken: int) -> str:
    """`taken` is how much of its line is used before it."""
    if indent + taken + len(flat := repr(value)) < _WIDTH or not (parts := list(_parts(value, indent + 4))):
        return flat
    opening, closing = "{}" if isinstance(value, dict) else "[]" if isinstance(value, list) else "()"
    return "\n".join([opening, *(" " * (indent + 4) + each for each in parts), " " * indent + closing])


def _parts(value: Json, indent: int) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (f"{key!r}: {_literal(each, indent, len(repr(key)) + 2)}," for key, each in value.items())
    elif isinstance(value, list):
        yield from (f"{_literal(each, indent, 0)}," for each in value)
    elif isinstance(value, str) and "\n" in value[:-1]:
        yield from map(repr, value.splitlines(keepends=True))


def _write(path: Path, source: str, force: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("w" if force else "x", encoding="utf-8") as file:
            file.write(source)
    except FileExistsError:
        raise InvalidInput(f"{path} exists. Name another file with --output, or replace it with --force.") from None
