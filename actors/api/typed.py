"""Users' typed values to stored data and back."""

import json
from typing import Any, Generic, TypeVar

from pydantic import PydanticUserError, TypeAdapter, ValidationError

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
            return thaw(data) if self._untyped else self._adapter.validate_json(json.dumps(data))
        except ValidationError as error:
            raise InvalidInput(f"{self._what} does not fit its type: {explain(error)}") from None

    def _serialize(self, value: Any) -> Json:
        try:
            data = self._adapter.dump_python(value, mode="json", by_alias=True, round_trip=True, warnings=False)
        except ValueError as error:
            raise NotStorable(f"{self._what} cannot be stored as JSON data: {error}") from None
        return freeze(data, self._what)
