"""The `repertory` command."""

import typer

from . import prune, serve, store

app = typer.Typer(
    help="LLM agents that outlive their process.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
serve.register(app)
store.register(app)
prune.register(app)


def main() -> None:
    app(prog_name="repertory")
