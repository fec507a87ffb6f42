"""`@tool`: a tool from a function's type hints and docstring."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    NotRequired,
    Required,
    TypedDict,
    Union,
    Unpack,
    get_args,
    get_origin,
    get_type_hints,
    overload,
)

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import to_json

from ...storage import Json
from ...storage.values import freeze
from ..definitions.docstrings import split_docstring
from ..definitions.extension import InvalidArguments, Replay, Tool
from ..definitions.retries import RetryPolicy
from ..definitions.schemas import explain
from ..errors import DefinitionError
from .contexts import Context


class ToolOptions(TypedDict, total=False):
    name: str
    description: str
    replay: Replay
    timeout: float | None
    retry: RetryPolicy | None
    max_concurrent: int | None
    in_order: bool
    isolation: Literal["process"] | None
    memory_limit: int | None
    requires: Sequence[str]


@overload
def tool(function: Callable[..., Any], /, **options: Unpack[ToolOptions]) -> Tool: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(
    function: Callable[..., Any] | None = None, /, **options: Unpack[ToolOptions]
) -> Tool | Callable[[Callable[..., Any]], Tool]:
    """Makes a plain or async function a tool. A parameter of type `ToolContext` gets the context.

    With `replay="safe"`, a call that a crash cut off runs again from the top. Otherwise it starts at most once.
    A plain function runs in a thread, which cannot be killed: its effects may follow a timeout or an abort.
    """
    if unknown := set(options) - set(ToolOptions.__annotations__):
        raise DefinitionError(f"@tool has no option {min(unknown)}. It has {', '.join(ToolOptions.__annotations__)}.")
    # Hints written as strings may name classes that are local to the caller.
    caller = inspect.currentframe()
    names = dict(caller.f_back.f_locals) if caller and caller.f_back else {}
    if function is None:
        return lambda decorated: _define(decorated, options, names)
    return _define(function, options, names)


@dataclass(frozen=True)
class _Binder:
    model: type[BaseModel]
    parameters: Mapping[str, str]
    """The model's field for each of the function's parameters."""
    context: str | None

    def __call__(self, ctx: Any, arguments: Mapping[str, Json]) -> Mapping[str, Any]:
        try:
            values = self.model.__pydantic_validator__.validate_json(to_json(arguments)).__dict__
        except ValidationError as error:
            raise InvalidArguments(explain(error)) from None
        keywords = {parameter: values[field] for parameter, field in self.parameters.items()}
        return keywords if self.context is None else {self.context: ctx, **keywords}


class _SchemaForModels(GenerateJsonSchema):
    """Fields have no titles, and the words in their `Annotated` describe them."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        return _with_notes(super().model_schema(schema), schema["cls"])

    def dataclass_schema(self, schema: Any) -> JsonSchemaValue:
        return _with_notes(super().dataclass_schema(schema), schema["cls"])

    def typed_dict_schema(self, schema: Any) -> JsonSchemaValue:
        return _with_notes(super().typed_dict_schema(schema), schema.get("cls"))


def _with_notes(schema: JsonSchemaValue, record: object) -> JsonSchemaValue:
    with suppress(NameError, TypeError):  # Pydantic can resolve some hints that `typing` cannot.
        for name, hint in get_type_hints(record, include_extras=True).items():
            if name in schema.get("properties", ()) and (notes := _notes(hint)):
                schema["properties"][name].setdefault("description", "\n".join(notes))
    return schema


def _notes(hint: object) -> list[str]:
    """The strings and `Doc`s of a hint that is `Annotated`, or a type alias of one, or a union with one."""
    hint = getattr(hint, "__value__", hint)
    parts = get_args(hint) if get_origin(hint) in (Union, UnionType, Annotated, Required, NotRequired) else ()
    words = (getattr(each, "documentation", each) for each in getattr(hint, "__metadata__", ()))
    return [*(note for each in parts for note in _notes(each)), *(each for each in words if isinstance(each, str))]


def _define(function: Callable[..., Any], options: ToolOptions, local_names: Mapping[str, Any]) -> Tool:
    if not callable(function) or isinstance(function, Tool):
        raise DefinitionError('@tool goes once on a function, with options by keyword, as in @tool(replay="safe").')
    name = options.get("name") or getattr(function, "__name__", "")
    if not all(isinstance(options.get(each, ""), str) for each in ("name", "description")):
        raise DefinitionError(f"Tool {name}: name and description are strings.")
    # Python 3.14 counts a partial as a routine.
    if not inspect.isroutine(function) or isinstance(function, functools.partial):
        raise DefinitionError(f"@tool needs a function or a method, for its hints. Write one that calls {function!r}.")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise DefinitionError(f"Tool {name} is a generator. Stream with ctx.print(), and return the result.")
    try:
        hints = get_type_hints(function, localns=local_names, include_extras=True)
    except (NameError, TypeError) as error:
        raise DefinitionError(f"Tool {name}: its type hints cannot be read ({error}). Define them before it.") from None
    signature = inspect.signature(function)
    description, described = split_docstring(inspect.getdoc(function) or "", signature.parameters)
    context, parameters = None, {}
    fields: dict[str, Any] = {}
    for parameter in signature.parameters.values():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise DefinitionError(f"Tool {name}: a model passes arguments by name, so {parameter} must be a named one.")
        if parameter.name == "self" and "self" not in hints:
            raise DefinitionError(f"Tool {name} is a method. Make the tool from an instance: tool(instance.{name}).")
        if parameter.name not in hints:
            example = "ctx: ToolContext" if parameter.name == "ctx" else f"{parameter.name}: str"
            raise DefinitionError(f"Tool {name}: the parameter {parameter.name} needs a type hint, as in `{example}`.")
        hint = hints[parameter.name]
        if _is_context(hint):
            context = parameter.name
            continue
        # Fields are numbered, since a parameter may be named like an attribute of BaseModel, or start with "_".
        field = parameters[parameter.name] = f"field_{len(fields)}"
        fields[field] = _field(parameter, hint, described.get(parameter.name))
    model, schema = _arguments_model(name, fields)
    rest: dict[str, Any] = {key: value for key, value in options.items() if key not in ("name", "description")}
    description = options.get("description", description)
    return Tool(name, description, schema, function, _Binder(model, parameters, context), **rest)


def _field(parameter: inspect.Parameter, hint: Any, described: str | None) -> Any:
    """The parameter as a field, under its alias or its name, with all that is said of it anywhere."""
    if (default := parameter.default) is not parameter.empty:
        hint = Annotated[hint, default if isinstance(default, FieldInfo) else Field(default)]
    declared = FieldInfo.from_annotation(hint)
    notes = dict.fromkeys(filter(None, (described, declared.description, *_notes(hint))))
    name = declared.validation_alias or parameter.name
    return Annotated[hint, Field(validation_alias=name, description="\n".join(notes) or None)]


def _is_context(hint: object) -> bool:
    origin = get_origin(hint) or hint
    if origin in (Union, UnionType, Annotated):  # As in `ctx: ToolContext | None = None`, for calls from tests.
        return any(map(_is_context, get_args(hint)))
    return inspect.isclass(origin) and issubclass(origin, Context)


def _arguments_model(name: str, fields: Mapping[str, Any]) -> tuple[type[BaseModel], Mapping[str, Json]]:
    try:
        model: type[BaseModel] = create_model("Arguments", __config__=ConfigDict(extra="forbid"), **fields)
        schema = model.model_json_schema(schema_generator=_SchemaForModels)
    except PydanticUserError as error:
        raise DefinitionError(
            f"Tool {name} has a parameter that a model cannot fill in. Use JSON types, enums, dataclasses or pydantic "
            f"models, and pass the app's own objects as ctx.deps. {str(error).splitlines()[0]}"
        ) from None
    del schema["title"]
    return model, freeze(schema, f"The schema of tool {name}")
