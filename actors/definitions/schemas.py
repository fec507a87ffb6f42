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
    _require_targets(schema, dialect.META_SCHEMA["$schema"], what)
    validator = dialect(schema, registry=referencing.Registry())  # An empty registry fetches no remote `$ref`.
    return lambda value: _listed((each.path, each.message[:300]) for each in validator.iter_errors(value)) or None


def _require_targets(schema: Mapping[str, Json], dialect: str, what: str) -> None:
    """A validator follows a `$ref` only when a value leads it there, which is too late to hear of a dangling one."""
    import referencing.exceptions
    import referencing.jsonschema

    root = referencing.jsonschema.specification_with(dialect).create_resource(schema)
    parts = [(root, referencing.Registry[Json]().resolver_with_root(root))]
    for part, resolver in parts:
        if isinstance(part.contents, Mapping) and isinstance(target := part.contents.get("$ref"), str):
            try:
                if "//json-schema.org/" not in target:  # The validator brings the dialects' own schemas.
                    resolver.lookup(target)
            except referencing.exceptions.Unresolvable:
                raise DefinitionError(f"{what} refers to {target}, which it does not hold. Add it to $defs.") from None
        parts += [(each, resolver.in_subresource(each)) for each in part.subresources()]


def _listed(problems: Iterable[tuple[Iterable[object], str]]) -> str:
    located = ((".".join(map(str, path)), message) for path, message in islice(problems, 20))
    return "; ".join(f"{where}: {message}" if where else message for where, message in located)
