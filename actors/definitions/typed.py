"""Users' typed values to stored data and back. A value comes back as it was given, or is refused when it is stored."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from functools import lru_cache
from typing import Any, Final, Generic, TypeVar, get_args

from pydantic import BaseModel, PydanticUserError, Secret, SecretBytes, SecretStr, TypeAdapter, ValidationError
from pydantic_core import to_json
from pydantic_core.core_schema import ErrorType

from ...storage import Json, NotStorable
from ...storage.values import JSON_TYPES, MAX_NESTING, freeze, freeze_exact, place, thaw
from ..errors import DefinitionError, InvalidInput
from .comparing import change_between, keeps_instances, unread
from .schemas import explain

Value = TypeVar("Value")

_NOT_PLAIN: Final = object()
_PYDANTIC_ERRORS: Final = frozenset(get_args(ErrorType))


class Codec(Generic[Value]):
    def __init__(self, annotation: Any, what: str) -> None:
        self._what = what
        self._untyped = annotation is Any
        try:
            self._adapter: TypeAdapter[Value] = TypeAdapter(annotation)
        except PydanticUserError as error:
            raise DefinitionError(
                f"{what} has a type that cannot be stored. Use a pydantic model, a dataclass or JSON types. {error}"
            ) from None

    def dump(self, value: object) -> Json:
        """Takes a value of the type, or data that describes one, such as a dict for a dataclass."""
        if self._untyped:
            try:
                return freeze_exact(value, self._what)
            except NotStorable as error:
                raise NotStorable(f"{error} Or declare its type.") from None
        try:
            plain = self._plain(value)
            if plain is not _NOT_PLAIN:
                return plain if self._validate(plain) == plain else self._dump_data(value, plain)
            return self._dump_mixed(value) if type(value) in (dict, list) else self._round_trip(value)
        except ValidationError as error:
            raise InvalidInput(f"{self._what} does not fit its type: {explain(error)}") from None

    def load(self, data: Json) -> Value:
        """A private copy. Raises `DefinitionError` unless today's type reads all of the data."""
        if self._untyped:
            copy: Value = thaw(data)
            return copy
        cause = None
        try:
            value, problem = self._read(data)
            if problem is None:
                return value
        except ValidationError as error:
            problem = _without_values(error)
        except Exception as error:
            problem, cause = f"a validator raised {type(error).__name__}", error
        raise DefinitionError(
            f"{self._what} is stored in a form that its type cannot read whole: {problem}. It is intact. "
            "Restore the type, or raise the version and give it migrate=."
        ) from cause

    def _plain(self, value: object) -> Json:
        if type(value) not in JSON_TYPES:
            return _NOT_PLAIN
        try:
            return freeze_exact(value, self._what)
        except NotStorable:
            return _NOT_PLAIN

    def _validate(self, data: Json) -> Value:
        return self._adapter.validate_json(to_json(data), by_name=True)

    def _serialize(self, value: Any, mode: Any = "json") -> Any:
        # By field name, since the alias that a field is written under need not be one that it is read by.
        return self._adapter.dump_python(value, mode=mode, by_alias=False, round_trip=True, warnings=False)

    def _read(self, data: Json) -> tuple[Value, str | None]:
        """The value, and what of the data it leaves out."""
        value = self._validate(data)
        lost = [] if value == data else list(unread(data, self._serialize(value)))
        if lost and all(is_field for _, is_field in lost):
            with suppress(ValidationError):  # An alias or a validator may have read them under other names.
                return self._adapter.validate_json(to_json(data), by_name=True, extra="forbid"), None
        problems = [f"it {'has no field' if is_field else 'drops items'}{place(path)}" for path, is_field in lost[:20]]
        return value, "; ".join(problems) or None

    def _round_trip(self, value: object) -> Json:
        try:
            data = freeze(self._serialize(value), self._what)
        except ValueError as error:
            raise NotStorable(
                f"{self._what} cannot be stored as JSON data: {error}. Convert that part, or give it a serializer."
            ) from None
        try:
            change = change_between(value, self._validate(data))
        except ValidationError:
            self._refuse_masked(self._parts_of(value))
            raise
        if change is None:
            return data
        self._refuse_masked(self._parts_of(value))
        raise NotStorable(f"{self._what}{place(change.path)} {change.problem}")

    def _dump_data(self, value: object, plain: Json) -> Json:
        """Stores the value that plain data describes, so that a default such as a random id is drawn only once."""
        described, problem = self._read(plain)
        if problem is not None:
            raise InvalidInput(f"{self._what} does not fit its type: {problem}.")
        with suppress(ValidationError):  # In a union of list and set, only Python's types tell which one is meant.
            described = self._adapter.validate_python(value, by_name=True)
        if self._plain(described) is not _NOT_PLAIN:
            return self._round_trip(value)  # It describes nothing richer, so it must come back as it is.
        try:
            return self._round_trip(described)
        except (NotStorable, ValidationError):
            return plain  # Its validators then apply once at each reading, to the data as it was given.

    def _dump_mixed(self, value: object) -> Json:
        """A dict or a list may be of the type, or describe a value and hold some of its parts ready made."""
        try:
            return self._round_trip(value)
        except NotStorable:
            self._refuse_masked(value)
            described = _NOT_PLAIN
            with suppress(ValidationError):
                described = self._adapter.validate_python(value, by_name=True)
            if not keeps_instances(value, described):
                raise
        return self._round_trip(described)

    def _parts_of(self, value: object) -> object:
        try:
            return self._serialize(value, "python")
        except (TypeError, ValueError):  # A set of dataclasses has no such form.
            return value

    def _refuse_masked(self, value: object, path: tuple[object, ...] = ()) -> None:
        """pydantic writes these as asterisks, as null, or only once, which would make for a puzzling message."""
        if isinstance(value, dict | list | tuple | set | frozenset | deque) and len(path) < MAX_NESTING:
            for step, item in value.items() if isinstance(value, dict) else enumerate(value):
                self._refuse_masked(item, (*path, step))
            return
        if isinstance(value, Secret | SecretStr | SecretBytes):
            found, remedy = "a secret", "Stores are not encrypted. Pass secrets as ctx.deps."
        elif isinstance(value, float) and not math.isfinite(value):
            found, remedy = str(value), "Store None or a string instead."
        elif isinstance(value, Iterator):
            found, remedy = "an iterator", "Make a list of it."
        else:
            return
        raise NotStorable(f"{self._what} holds {found}{place(path)}. {remedy}") from None


class ResultCodec(Codec[Any]):
    """The reader of a result names its type, in `TaskInfo.parse`. So one with no declared type may hold instances."""

    def dump(self, value: object) -> Json:
        if self._untyped and (plain := self._plain(value)) is not _NOT_PLAIN:
            return plain
        return super().dump(self._instances_as_data(value, 0) if self._untyped else value)

    def _instances_as_data(self, value: object, depth: int) -> object:
        kind: type = type(value)
        if isinstance(value, BaseModel) or is_dataclass(kind):
            return _codec_of(kind, self._what).dump(value)
        if type(value) is list and depth < MAX_NESTING:
            return [self._instances_as_data(item, depth + 1) for item in value]
        if type(value) is dict and depth < MAX_NESTING:
            return {key: self._instances_as_data(item, depth + 1) for key, item in value.items()}
        return value


@lru_cache(256)
def _codec_of(kind: type, what: str) -> Codec[Any]:
    return Codec(kind, f"{what}, a {kind.__name__},")


def _without_values(error: ValidationError) -> str:
    """A validator's own words, and a parser's, may quote the value."""
    problems = []
    for each in error.errors(include_input=False)[:20]:
        quotes = each["type"] not in _PYDANTIC_ERRORS or {"error", "tag"} & each.get("ctx", {}).keys()
        problems.append(f"{each['type'] if quotes else each['msg']}{place(each['loc'])}")
    return "; ".join(problems)
