"""The options that narrow the history."""

import json
from contextlib import suppress
from datetime import timedelta
from typing import Annotated, Any, Final

import typer

from ...actors import InvalidInput
from ..wire import moment_in

_TIME: Final = "An age such as 2h or 7d, or a date such as 2026-03-01T09:30."
_START_OF_1974: Final = 126_230_400

Reason = Annotated[str | None, typer.Option(help="A code, such as model_error or faulted.")]
Since = Annotated[str | None, typer.Option(metavar="TIME", help=f"From then on. {_TIME}")]
Until = Annotated[str | None, typer.Option(metavar="TIME", help="Before then.")]
Metadata = Annotated[
    list[str] | None,
    typer.Option("--metadata", "-m", metavar="KEY=TEXT", help="Only with this text, or with KEY:=JSON, this value."),
]


def narrowing(since: str | None, until: str | None, metadata: list[str] | None) -> dict[str, Any]:
    """As the listings take them."""
    values: dict[str, Any] = {}
    for key, value in map(_pair, metadata or ()):
        if values.setdefault(key, value) != value:
            raise InvalidInput(f"--metadata gives {key!r:.80} two values, and nothing has both. Ask for one at a time.")
    return {"since": _moment(since), "until": _moment(until), "metadata": values or None}


def _moment(text: str | None) -> timedelta | float | None:
    moment = None if text is None else moment_in(text)
    if isinstance(moment, float) and 0 < moment < _START_OF_1974:  # As seconds, `--since 8` would match all there is.
        raise InvalidInput(f"{text!r:.80} is before 1974, and so is hardly what you mean. {_TIME}")
    return moment


def _pair(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if equals and key and not key.endswith(":"):
        return key, value
    with suppress(ValueError):
        return key[:-1], json.loads(value)
    raise InvalidInput(
        f"Write --metadata as tenant=acme, or for what is no text, as seats:=12. {text!r:.80} is neither."
    )
