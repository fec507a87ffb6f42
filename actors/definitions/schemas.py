"""Validation failures, worded for a model to act on. No value, however wrong, holds the event loop for long."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, Final

import jsonschema_rs
from pydantic import ValidationError
from pydantic_core import from_json, to_json

from ...storage import Json
from ...storage.values import thaw
from ..errors import DefinitionError

_MOST_ERRORS: Final = 5000
"""pydantic words all of its errors or none."""

_SMALL_BYTES: Final = 16 * 1024
"""The validator finds a value's first problem or all of them, and only a small value is searched for all."""

_OPTIONS: Final[Mapping[str, Any]] = {
    "offline": True,
    "validate_formats": False,
    # A pattern is matched in linear time, but for its lookarounds and backreferences.
    "pattern_options": jsonschema_rs.FancyRegexOptions(backtrack_limit=100_000),
}


def explain(error: ValidationError) -> str:
    if error.error_count() > _MOST_ERRORS:
        return f"{error.error_count():,} values are wrong. Compare the items of each list with the schema."
    return _listed((each["loc"], each["msg"]) for each in error.errors(include_input=False, include_url=False))


def schema_checker(schema: Mapping[str, Json], what: str) -> Callable[[Json], str | None]:
    """A function that gives a value's problems under a JSON Schema, or None."""
    plain = thaw(dict(schema))
    if "//json-schema.org/" not in str(plain.get("$schema")):
        plain.pop("$schema", None)  # A dialect of somebody's own is read as the newest.
    try:
        validator = jsonschema_rs.validator_for(plain, **_OPTIONS)
    except jsonschema_rs.ValidationError as error:
        if isinstance(error.kind, jsonschema_rs.ValidationErrorKind.Referencing):
            raise DefinitionError(f"{what} refers to what it does not hold. Add it to $defs. {error.message}") from None
        raise DefinitionError(f"{what} is not a valid JSON Schema: {_listed([_located(error)])}") from None
    except ValueError as error:
        raise DefinitionError(f"{what} is not a valid JSON Schema: {error}") from None

    def problems_in(value: Json) -> str | None:
        text = to_json(value)
        copy = from_json(text, allow_inf_nan=False)  # The validator takes no subclass of list.
        if validator.is_valid(copy):
            return None
        explainer = _explainer(plain)
        try:
            if len(text) <= _SMALL_BYTES:
                return _listed(map(_located, explainer.iter_errors(copy))) or "It does not fit the schema."
            explainer.validate(copy)
        except jsonschema_rs.ValidationError as error:
            return _listed([_located(error)])
        return "It does not fit the schema."

    return problems_in


def _explainer(schema: dict[str, Json]) -> jsonschema_rs.Validator:
    """Says only that a union fails. To say why each branch does takes exponential time if they nest."""
    parts = jsonschema_rs.validator_map_for(schema, **_OPTIONS)

    class Union:
        def __init__(self, parent: Json, branches: Sequence[Json], path: Sequence[str | int]) -> None:
            pointer = "/".join(str(step).replace("~", "~0").replace("/", "~1") for step in path)
            self._branches = [parts.get(f"#/{pointer}/{number}") for number in range(len(branches))]
            self._keyword = path[-1]

        def validate(self, value: Json) -> None:
            fitting = sum(branch is not None and branch.is_valid(value) for branch in self._branches)
            if not fitting or (fitting > 1 and self._keyword == "oneOf"):
                raise ValueError(f"it fits {fitting or 'none'} of the schemas in its {self._keyword}")

    return jsonschema_rs.validator_for(schema, keywords={"anyOf": Union, "oneOf": Union}, **_OPTIONS)


def _located(error: jsonschema_rs.ValidationError) -> tuple[Iterable[object], str]:
    message = error.message  # It quotes the value first, and gives the reason last.
    return error.instance_path, message if len(message) <= 300 else f"{message[:100]}…{message[-200:]}"


def _listed(problems: Iterable[tuple[Iterable[object], str]]) -> str:
    located = ((".".join(map(str, path)), message) for path, message in islice(problems, 20))
    return "; ".join(f"{where}: {message}" if where else message for where, message in located)
