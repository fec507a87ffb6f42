"""The command that serves a harness."""

import asyncio
import importlib
import logging
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from ...actors import Harness, InvalidInput, RepertoryError
from ..wire import PORT


def register(app: typer.Typer) -> None:
    app.command("serve")(serve_command)


def serve_command(
    target: Annotated[
        str, typer.Argument(help="A Harness or a Server, as module:name or file.py:name.", show_default=False)
    ],
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = PORT,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    allow_host: Annotated[list[str] | None, typer.Option(help="A host name to answer to. Repeatable.")] = None,
    allow_origin: Annotated[list[str] | None, typer.Option(help="A site whose pages may call. Repeatable.")] = None,
    max_body_bytes: Annotated[int | None, typer.Option(min=1, show_default="8 MiB")] = None,
    max_watchers: Annotated[int | None, typer.Option(min=0, show_default="1000")] = None,
) -> None:
    """Serve a harness over HTTP, with its console. The token is REPERTORY_TOKEN, or is made and printed."""
    given = {
        "allowed_hosts": allow_host or None,
        "allowed_origins": allow_origin or None,
        "max_body_bytes": max_body_bytes,
        "max_watchers": max_watchers,
    }
    options: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    try:
        from ..server import Server, serve
    except ImportError as error:
        raise _failure(error) from error
    try:
        found = load(target)
        if not isinstance(found, Harness | Server):
            raise InvalidInput(f"{target} is a {type(found).__name__}. Name a Harness or a Server.")
        if isinstance(found, Server) and options:
            raise InvalidInput(f"{target} is a Server, which has its own settings. Pass it {', '.join(options)} there.")
        server = found if isinstance(found, Server) else Server(found, **options)
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")

        def announce(url: str) -> None:
            if server.token_is_generated:
                typer.echo(f"The console: {url}/#token={server.token}", err=True)
            typer.echo(f"Serving {target} at {url}")

        asyncio.run(serve(server, host=host, port=port, on_ready=announce))
    except RepertoryError as error:
        raise _failure(error) from error


def load(target: str) -> object:
    """The object that `module:name` or `file.py:name` stands for. Without a name, it is `harness`."""
    source, _, name = target.rpartition(":") if ":" in target else (target, "", "harness")
    file = Path(source)
    folder, module_name = (file.parent, file.stem) if file.suffix == ".py" else (Path(), source)
    if not module_name or module_name.startswith("."):
        raise InvalidInput(f"{target!r} names no module. Write it as app:harness, or as folder/app.py:harness.")
    sys.path.insert(0, str(folder.resolve()))
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # The app's own import failed, and its traceback says where.
        raise InvalidInput(
            f"There is no module {module_name!r} in {folder.resolve()}. Write app:harness for `harness` in app.py."
        ) from None
    if not hasattr(module, name):
        known = ", ".join(each for each, value in vars(module).items() if isinstance(value, Harness)) or "none"
        raise InvalidInput(f"{source} has no {name!r}. The harnesses that it has: {known}.")
    return getattr(module, name)


def _failure(error: Exception) -> typer.Exit:
    typer.echo(str(error), err=True)
    return typer.Exit(2)
