"""Validation failures, worded for a model to act on."""

from collections.abc import Callable, Iterable, Mapping
from itertools import islice

from pydantic import ValidationError

from ...storage import Json
from ..errors import DefinitionError


def explain(error: ValidationError) -> str:
    return _listed((each["loc"], each["msg"]) for each in error.errors(include_input=False))


def schema_checker(schema: Mapping[str, Json], what: str) -> Callable[[Json], str | None]:
    """A function that gives a value's problems under a JSON Schema, or None."""
    # Imported here because it takes a tenth of a second, and most programs have only typed tools.
    import jsonschema
    import referencing

    dialect = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    try:
        dialect.check_schema(dict(schema))
    except jsonschema.SchemaError as error:
        raise DefinitionError(f"{what} is not a valid JSON Schema: {error.message}") from None
    validator = dialect(schema, registry=referencing.Registry())  # An empty registry fetches no remote `$ref`.
    return lambda value: _listed((each.path, each.message[:300]) for each in validator.iter_errors(value)) or None


def _listed(problems: Iterable[tuple[Iterable[object], str]]) -> str:
    located = ((".".join(map(str, path)), message) for path, message in islice(problems, 20))
    return "; ".join(f"{where}: {message}" if where else message for where, message in located)
