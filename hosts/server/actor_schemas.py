"""The routes of the installed actors in OpenAPI: one for each handler, with the types of its arguments and reply."""

from collections.abc import Iterable
from copy import deepcopy
from inspect import getdoc
from typing import Any, Final

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode, JsonSchemaValue

from ...actors import Actor

Schema = dict[str, Any]

_ANY_ACTOR: Final = "/v1/actors/{actor}/{key}"


class _Lenient(GenerateJsonSchema):
    """One type that JSON Schema cannot describe must not take the whole document with it."""

    def handle_invalid_for_json_schema(self, schema: object, error_info: str) -> JsonSchemaValue:
        return {}


def with_actors(general: Schema, actors: Iterable[type[Actor[Any]]]) -> Schema:
    """The routes for any actor answer these requests, and serve as their patterns."""
    document = deepcopy(general)
    for actor in actors:
        _add_actor(document, actor)
    return document


def _add_actor(document: Schema, actor: type[Actor[Any]]) -> None:
    paths, named, own = document["paths"], document["components"]["schemas"], f"/v1/actors/{actor._name}/{{key}}"
    types = _types_of(actor, named)

    def typed(pattern: str, name: str, field: str, schema: Schema, *, required: bool = False) -> Schema:
        named[name] = made = deepcopy(named[pattern]) | {"title": name}
        made["properties"][field] = schema
        if required:
            made["required"] = [field]
        return {"application/json": {"schema": {"$ref": f"#/components/schemas/{name}"}}}

    def add(ending: str, method: str, name: str, handler: str = "") -> Schema:
        operation: Schema = deepcopy(paths[_ANY_ACTOR + ending][method])
        operation |= {
            "operationId": f"{actor._name}_{name}",
            "summary": f"{actor._name}: {name}",
            "tags": [actor._name],
        }
        operation["parameters"] = [each for each in operation["parameters"] if each["name"] not in ("actor", "handler")]
        paths.setdefault(own + ending.replace("{handler}", handler), {})[method] = operation
        return operation

    state = typed("ActorState", f"{actor._name}-state", "state", types[()])
    add("", "get", "read")["responses"]["200"]["content"] = state
    add("", "delete", "delete")
    add("/watch", "get", "watch")
    for name, handler in actor._handlers.items():
        parameters = handler.signature.parameters
        required = [each for each, parameter in parameters.items() if parameter.default is parameter.empty]
        properties = {each: types[name, each] for each in parameters}
        arguments = {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
        for verb in ("ask", "tell"):
            operation = add(f"/{verb}/{{handler}}", "post", f"{verb}_{name}", name)
            body = typed(verb.title(), f"{actor._name}-{name}-{verb}", "arguments", arguments, required=bool(required))
            operation["requestBody"] = {"content": body, "required": bool(required)}
            operation["description"] = getdoc(handler.method) or operation["description"]
            if verb == "ask":
                reply = {"anyOf": [types[name,], {"type": "null"}]}
                operation["responses"]["200"]["content"] = typed("Reply", f"{actor._name}-{name}-reply", "reply", reply)


def _types_of(actor: type[Actor[Any]], named: Schema) -> dict[tuple[str, ...], Schema]:
    """The schemas of its state, of each reply and of each argument. Those with a name are added to `named`."""
    wanted: list[tuple[tuple[str, ...], JsonSchemaMode, TypeAdapter[Any]]] = [
        ((), "serialization", actor._document._codec._adapter)
    ]
    for name, handler in actor._handlers.items():
        wanted.append(((name,), "serialization", handler.reply._adapter))
        wanted += [((name, each), "validation", codec._adapter) for each, codec in handler._codecs.items()]
    schemas, shared = TypeAdapter.json_schemas(
        wanted, by_alias=False, ref_template=f"#/components/schemas/{actor._name}.{{model}}", schema_generator=_Lenient
    )
    named |= {f"{actor._name}.{name}": schema for name, schema in shared.get("$defs", {}).items()}
    return {place: schema for (place, _), schema in schemas.items()}
