"""Users' typed values to stored data and back."""

import json
import math
from collections import deque
from functools import partial
from typing import Any, Generic, TypeVar

from pydantic import PydanticUserError, Secret, SecretBytes, SecretStr, TypeAdapter, ValidationError

from ...storage import Json, NotStorable
from ...storage.values import freeze, thaw
from ..agent.schemas import explain
from ..errors import DefinitionError, InvalidInput

Value = TypeVar("Value")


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
        """Refuses a value that could not be loaded again."""
        try:
            plain = freeze(value, self._what)
        except NotStorable:
            plain = self._serialize(value)
        self.load(plain)
        return plain

    def load(self, data: Json) -> Value:
        """A private copy."""
        try:
            return thaw(data) if self._untyped else self._adapter.validate_json(json.dumps(data), by_name=True)
        except ValidationError as error:
            raise InvalidInput(f"{self._what} does not fit its type: {explain(error)}") from None

    def _serialize(self, value: Any) -> Json:
        try:
            # By field name, since the alias that a field is written under need not be one that it is read by.
            dump = partial(self._adapter.dump_python, value, by_alias=False, round_trip=True, warnings=False)
            data = dump(mode="json")
            _refuse_losses(dump(mode="python"))
        except ValueError as error:
            raise NotStorable(f"{self._what} cannot be stored as JSON data: {error}") from None
        return freeze(data, self._what)


def _refuse_losses(value: object) -> None:
    """pydantic writes these as asterisks and as null, which would be read back with no error."""
    if isinstance(value, dict | list | tuple | set | frozenset | deque):
        for item in value.values() if isinstance(value, dict) else value:
            if type(item) is not str and type(item) is not int:
                _refuse_losses(item)
    elif isinstance(value, Secret | SecretStr | SecretBytes):
        raise ValueError("it holds a secret, and stores are not encrypted. Pass secrets as ctx.deps.")
    elif isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"it holds {value}. Store None or a string instead.")
