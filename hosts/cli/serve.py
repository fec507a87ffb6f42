"""The command that serves a harness."""

import asyncio
import importlib
import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ...actors import Harness, InvalidInput, RepertoryError
from ..listening import listen, url_of
from ..wire import PORT

if TYPE_CHECKING:
    from ..server import Server
    from ..supervise import Supervised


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
    supervise: Annotated[bool, typer.Option("--supervise", help="Start it again when it crashes or hangs.")] = False,
    hang_timeout: Annotated[
        float | None, typer.Option(min=0.5, show_default="30", help="Seconds that the event loop may be silent for.")
    ] = None,
    max_restarts: Annotated[
        int | None, typer.Option(min=0, show_default="10", help="Quick failures in a row before giving up.")
    ] = None,
    partitions: Annotated[
        int | None, typer.Option(min=1, help="Be a member of a cluster, whose store has this many partitions.")
    ] = None,
    advertise: Annotated[
        str | None, typer.Option(show_default="--host and --port", help="The URL that other members reach it at.")
    ] = None,
    lease: Annotated[
        float | None, typer.Option(min=1, show_default="10", help="Seconds of silence before other members take over.")
    ] = None,
) -> None:
    """Serve a harness over HTTP, with its console. The token is REPERTORY_TOKEN, or is made and printed."""
    given = {
        "allowed_hosts": allow_host or None,
        "allowed_origins": allow_origin or None,
        "max_body_bytes": max_body_bytes,
        "max_watchers": max_watchers,
        "partitions": partitions,
        "lease": lease,
    }
    options: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    try:
        if not supervise and (hang_timeout, max_restarts) != (None, None):
            raise InvalidInput("--hang-timeout and --max-restarts are a supervisor's. Add --supervise.")
        supervised = _under_supervisor(host, port, hang_timeout, max_restarts) if supervise else None
        try:
            from ..server import serve
            from ..server.callers import kept_token
        except ImportError as error:
            raise _failure(error) from error
        kept_token.set(None if supervised is None else supervised.token)
        server = _server_of(target, options)
        _log_to_stderr()

        def announce(url: str) -> None:
            if server._token_is_generated:
                typer.echo(f"The console: {url}/#token={server.token}", err=True)
            typer.echo(f"Serving {target} at {url}")

        async def run() -> None:
            if supervised is not None:
                supervised.beat()
            await serve(server, listener=listener, on_ready=announce)

        with listen(host, port) if supervised is None else supervised.listener as listener:
            if hasattr(server, "advertise"):
                server.advertise = advertise or server.advertise or url_of(listener)
            elif advertise is not None:
                raise InvalidInput("--advertise is for a member of a cluster. Add --partitions.")
            asyncio.run(run())
    except RepertoryError as error:
        raise _failure(error) from error


def _under_supervisor(host: str, port: int, hang_timeout: float | None, max_restarts: int | None) -> "Supervised":
    """Returns only in the host. The process that was started first supervises the same command, and exits here."""
    if sys.platform == "win32":
        raise InvalidInput("--supervise needs Linux or macOS. Run the command as a Windows service instead.")
    from ..supervise import Supervised, Supervisor

    if (supervised := Supervised.find()) is not None:
        return supervised
    _log_to_stderr()
    command, restarts = [sys.executable, *sys.orig_argv[1:]], 10 if max_restarts is None else max_restarts
    with listen(host, port) as listener:
        raise typer.Exit(Supervisor(command, listener, hang_timeout=hang_timeout or 30, max_restarts=restarts).run())


def _server_of(target: str, options: dict[str, Any]) -> "Server":
    from ..server import Server

    found = load(target)
    if not isinstance(found, Harness | Server):
        raise InvalidInput(f"{target} is a {type(found).__name__}. Name a Harness or a Server.")
    if isinstance(found, Server):
        if options:
            member = " In a cluster, make it a repertory.hosts.cluster.Member." if "partitions" in options else ""
            raise InvalidInput(
                f"{target} is a Server, which has its own settings. Pass it {', '.join(options)} there.{member}"
            )
        return found
    if "partitions" not in options:
        if "lease" in options:
            raise InvalidInput("--lease is for a member of a cluster. Add --partitions.")
        return Server(found, **options)
    try:
        from ..cluster import Member
    except ImportError as error:
        raise _failure(error) from error
    return Member(found, **options)


def _log_to_stderr() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")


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
