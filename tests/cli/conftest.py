import asyncio
import sys

import pytest
from typer.testing import CliRunner

from repertory.hosts.cli import app
from support.porter import write_app
from support.servers import TOKEN
from support.terminals import Terminal


@pytest.fixture
def repertory(tmp_path, monkeypatch):
    """Runs a command in a thread, in a folder that has app.py."""
    write_app(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REPERTORY_TOKEN", TOKEN)
    monkeypatch.setattr(sys, "path", list(sys.path))

    async def invoke(*arguments, status=0, **options):
        try:
            result = await asyncio.to_thread(CliRunner().invoke, app, arguments, catch_exceptions=False, **options)
        finally:
            sys.modules.pop("app", None)
        assert result.exit_code == status, result.output
        return result

    return invoke


@pytest.fixture
def terminal(tmp_path):
    write_app(tmp_path)
    opened = []

    def start(*arguments, folder=tmp_path):
        opened.append(Terminal(folder, *arguments))
        return opened[-1]

    yield start
    for each in opened:
        each.child.close(force=True)
