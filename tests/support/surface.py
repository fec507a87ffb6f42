"""All that programs outside can rely on, as a tree of one-line facts.

A fact that starts with "required" is one that a caller or an implementer has to supply.
"""

import ast
import dataclasses
import enum
import importlib
import inspect
import json
import re
import sys
import textwrap
import types
import typing
from abc import ABC
from collections.abc import Mapping
from pathlib import Path

import typer

from repertory.actors import Harness
from repertory.hosts import cli, wire
from repertory.hosts.server import Server

ROOT = Path(__file__).parents[2]
DUNDERS = re.compile(r"__(init|call|await|a?enter|a?exit|a?iter|a?next|len|getitem)__")


def public_modules():
    """Those with an `__all__`. Of the kernel, only its top is public."""
    paths = [ROOT / "actors/__init__.py"]
    for folder in ("storage", "extensions", "hosts"):
        paths += [each for each in (ROOT / folder).rglob("*.py") if re.search(r"^__all__", each.read_text(), re.M)]
    names = [".".join(["repertory", *each.relative_to(ROOT).with_suffix("").parts]) for each in paths]
    return [importlib.import_module(each) for each in sorted(name.removesuffix(".__init__") for name in names)]


def surface():
    server = Server(Harness("memory:"), token="any")
    return {**Names(public_modules()).facts(), "commands": commands(), **http(server)}


def is_ours(kind):
    return inspect.isclass(kind) and kind.__module__.startswith("repertory.")


class Names:
    def __init__(self, modules):
        self.modules = modules
        self.exported = {id(getattr(module, name)) for module in modules for name in module.__all__}
        self.reached = []

    def facts(self):
        facts, homes = {}, {}
        for module in self.modules:
            below = facts[f"module {module.__name__}"] = {}
            for name in sorted(module.__all__):
                value = getattr(module, name)
                home = homes.setdefault((name, id(value)), module.__name__)
                below |= self.named(name, value, module) if home == module.__name__ else {f"{name}, as in {home}": {}}
        reached = {}
        for kind in self.reached:  # It grows meanwhile.
            reached |= self.named(kind.__name__, kind, None)
        return facts | {"types that the names above take or give": dict(sorted(reached.items()))}

    def named(self, name, value, module):
        if inspect.isclass(value) and not typing.get_origin(value) and value is not typing.Any:
            return {f"class {name}": self.members(value)}
        if inspect.isfunction(value):
            return self.function(name, value)
        if typing.get_origin(value) or value is typing.Any:
            return self.typed(f"type {name}", value, vars(module))
        if isinstance(value, list | tuple | set | frozenset | Mapping):
            return {f"constant {name}": {f"holds {each}": {} for each in sorted(map(literal, value))}}
        return {f"constant {name} = {literal(value)}": {}}

    def members(self, kind):
        bases = [each for each in kind.__mro__[1:] if each not in (object, typing.Generic, typing.Protocol)]
        shown = [each for each in bases if id(each) in self.exported or not is_ours(each)]
        facts = {f"base {each.__name__}": {} for each in shown if each not in (BaseException, ABC)}
        if issubclass(kind, enum.Enum):
            return facts | {f"{each.name} = {each.value!r}": {} for each in kind}
        facts |= self.fields(kind)
        members = {}
        seen = {each.name for each in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
        for owner in (kind, *bases):
            for name, member in (attributes(owner) if is_ours(owner) else {}).items():
                if name not in seen and owner not in shown and (DUNDERS.fullmatch(name) or not name.startswith("_")):
                    members[name] = self.member(kind, owner, name, member)
                seen.add(name)
        return facts | {fact: below for name in sorted(members) for fact, below in members[name].items()}

    def fields(self, kind):
        if not dataclasses.is_dataclass(kind):
            return {}
        facts, parameters = {}, inspect.signature(kind).parameters
        # A class with a private field is one that only we construct.
        made_by_users = not any(
            name.startswith("_") and each.default is each.empty for name, each in parameters.items()
        )
        for field in dataclasses.fields(kind):
            if field.name.startswith("_"):
                continue
            label, default = f"field {field.name}", ""
            if made_by_users and field.name in parameters:
                label, default = passed(parameters, field.name, "field")
                if field.default_factory is not dataclasses.MISSING:
                    default = " = {}" if default_of(field) == {} else " = (computed)"
            facts |= self.typed(label, field.type, namespace_of(kind), default)
        return facts

    def member(self, kind, owner, name, member):
        required = "required " if typing.Protocol in kind.__bases__ or is_abstract(member) else ""
        if name == "__init__" and (dataclasses.is_dataclass(kind) or required or self.takes_internals(member)):
            return {}
        if isinstance(member, property):
            label = f"{required}{'settable ' if member.fset else ''}property {name}"
            return self.typed(label, inspect.signature(member.fget).return_annotation, member.fget.__globals__)
        if isinstance(member, staticmethod | classmethod):
            return self.function(name, member.__get__(None, kind), f"{required}static ")
        if inspect.isfunction(member):
            return self.function(name, types.MethodType(member, kind), required)
        if name in (hints := inspect.get_annotations(owner)):
            return self.typed(f"{required}attribute {name}", hints[name], namespace_of(owner))
        return {f"attribute {name}": {}}

    def takes_internals(self, constructor):
        hints = [resolved(each, constructor.__globals__) for each in inspect.get_annotations(constructor).values()]
        return any(
            is_ours(each) and id(each) not in self.exported and typing.Protocol not in each.__bases__ for each in hints
        )

    def function(self, name, function, prefix=""):
        signature, namespace = inspect.signature(function), inspect.unwrap(function).__globals__
        facts = {}
        for each in signature.parameters.values():
            label, default = passed(signature.parameters, each.name, "parameter")
            if not each.name.startswith("_"):
                facts |= self.typed(label, each.annotation, namespace, default)
        if name != "__init__":
            facts |= self.typed("returns", signature.return_annotation, namespace)
        return {f"{prefix}{'async ' if inspect.iscoroutinefunction(function) else ''}def {name}": facts}

    def typed(self, label, hint, namespace, default=""):
        choices = []
        text = type_text(hint, namespace, choices, self.reach)
        return {f"{label}: {text}{default}": {f"choice {each!r}": {} for each in sorted(choices, key=repr)}}

    def reach(self, kind):
        if is_ours(kind) and id(kind) not in self.exported and kind not in self.reached:
            self.reached.append(kind)


def attributes(kind):
    """Those of the class, and those that its methods set on `self`."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(kind)))
    except OSError:
        tree = ast.parse("")
    stored = [each for each in ast.walk(tree) if isinstance(each, ast.Attribute) and isinstance(each.ctx, ast.Store)]
    on_self = [each.attr for each in stored if getattr(each.value, "id", None) == "self"]
    return {**dict.fromkeys([*on_self, *inspect.get_annotations(kind)]), **vars(kind)}


def is_abstract(member):
    return getattr(member, "__isabstractmethod__", False)


def namespace_of(kind):
    return vars(sys.modules[kind.__module__])


def passed(parameters, name, noun):
    """How a parameter is given, and its default."""
    each, position = parameters[name], list(parameters).index(name) + 1
    label = {
        each.POSITIONAL_ONLY: f"{noun} #{position}",
        each.POSITIONAL_OR_KEYWORD: f"{noun} #{position} {name}",
        each.VAR_POSITIONAL: f"{noun} *",
        each.KEYWORD_ONLY: f"{noun} {name}",
        each.VAR_KEYWORD: f"{noun} **",
    }[each.kind]
    if each.default is not each.empty:
        return label, f" = {literal(each.default)}"
    return label if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) else f"required {label}", ""


def resolved(hint, namespace):
    """A hint in quotes stays text if it names what is imported only for the type checker."""
    hint = getattr(hint, "__forward_arg__", hint)
    try:
        return eval(hint, dict(namespace)) if isinstance(hint, str) else hint
    except NameError:
        return hint


def type_text(hint, namespace, choices, reach):
    """Without modules' names, and with aliases spelled out. Fills `choices` with the values of literals."""

    def text(each):
        return type_text(each, namespace, choices, reach)

    hint = resolved(hint, namespace)
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if isinstance(hint, list):
        return f"[{', '.join(map(text, hint))}]"
    if origin is typing.Literal:
        choices += arguments
        return "Literal"
    if origin in (typing.Annotated, typing.Final, typing.ClassVar):
        return text(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return " | ".join(sorted(set(map(text, arguments)), key=lambda each: (each == "None", each)))
    if origin is not None:
        return f"{text(origin)}[{', '.join(map(text, arguments))}]"
    reach(hint)
    for value, name in ((None, "None"), (types.NoneType, "None"), (..., "..."), (inspect.Parameter.empty, "Any")):
        if hint is value:
            return name
    return hint if isinstance(hint, str) else hint.__name__


def literal(value):
    """Free of addresses, of the order of sets, and of defaults that stand elsewhere."""
    if inspect.isclass(value) or inspect.isroutine(value):
        return value.__name__
    if dataclasses.is_dataclass(value):
        usual = {each.name: default_of(each) for each in dataclasses.fields(value)}
        changed = [f"{name}={literal(getattr(value, name))}" for name in usual if getattr(value, name) != usual[name]]
        return f"{type(value).__name__}({', '.join(changed)})"
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(literal, value)))}}}"
    return re.sub(r"<(?:\w+\.)*(\w+) object at \w+>", r"\1()", repr(value))


def default_of(field):
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def commands():
    group = typer.main.get_command(cli.app)
    named = {"repertory": group, **{f"repertory {name}": each for name, each in sorted(group.commands.items())}}
    return {name: command_facts(each) for name, each in named.items()}


def command_facts(command):
    """Types come from the function, since typer's names for them differ between its versions."""
    parameters, facts, position = inspect.signature(inspect.unwrap(command.callback)).parameters, {}, 0
    for each in command.params:
        choices, declared = [], parameters[each.name]
        kind = type_text(declared.annotation, {}, choices, lambda kind: None)
        default = "" if each.required else f" = {literal(declared.default)}"
        if each.param_type_name == "argument":
            position += 1
            label, aliases = f"argument #{position}", []
        else:
            label, *aliases = sorted([*each.opts, *each.secondary_opts])
        below = [f"also {alias}" for alias in aliases] + [f"choice {choice!r}" for choice in choices]
        below += [f"from ${each.envvar}"] if each.envvar else []
        facts[f"{'required ' * each.required}{label}: {kind}{default}"] = {fact: {} for fact in below}
    return facts


def http(server):
    document = server._api.openapi()
    routes = {
        f"{method.upper()} {path}": route_facts(operation)
        for path, methods in sorted(document["paths"].items())
        for method, operation in sorted(methods.items())
    }
    schemas = document["components"]["schemas"]
    sent = schemas_below(
        [each.get("requestBody") for path in document["paths"].values() for each in path.values()], schemas
    )
    metrics = [each for each in server._metrics.registry.collect() if each.name.startswith("repertory_")]
    return {
        "routes": routes,
        "bodies": {name: body_facts(each, name in sent) for name, each in sorted(schemas.items())},
        "stream events": {f"{name}: {kind.__name__}": {} for name, kind in sorted(wire.EVENTS.items())},
        "metrics": {f"{each.name}: {each.type}": {} for each in sorted(metrics, key=lambda each: each.name)},
    }


def schemas_below(part, schemas):
    names = set(re.findall(r"#/components/schemas/([^\"]+)", json.dumps(part)))
    return names.union(*(schemas_below(schemas[each], schemas) for each in names))


def route_facts(operation):
    facts = {f"operation {operation['operationId']}": {}}
    for each in operation.get("parameters", ()):
        facts |= schema_fact(f"{'required ' * each['required']}{each['in']} {each['name']}", each["schema"])
    if body := operation.get("requestBody"):
        facts |= schema_fact(
            f"{'required ' * body.get('required', False)}body", body["content"]["application/json"]["schema"]
        )
    for status, response in operation["responses"].items():
        for media_type, content in response.get("content", {"empty": {}}).items():
            if status.isdigit():  # Every route has the same errors.
                facts |= schema_fact(f"{status} {media_type}", content.get("schema", {}))
    return facts


def body_facts(schema, is_sent):
    facts = {}
    for name, each in sorted(schema.get("properties", {}).items()):
        facts |= schema_fact(f"{'required ' * (is_sent and name in schema.get('required', ()))}field {name}", each)
    return facts


def schema_fact(label, schema):
    choices = []
    text = schema_text(schema, choices) + (f" = {json.dumps(schema['default'])}" if "default" in schema else "")
    return {f"{label}: {text}": {f"choice {json.dumps(each)}": {} for each in sorted(choices)}}


def schema_text(schema, choices):
    choices += schema.get("enum", [schema["const"]] if "const" in schema else [])
    if "$ref" in schema:
        return schema["$ref"].rpartition("/")[2]
    if "anyOf" in schema:
        return " | ".join(schema_text(each, choices) for each in schema["anyOf"])
    inner = schema.get("items", schema.get("additionalProperties"))
    limits = [f"{key} {schema[key]:g}" for key in ("minimum", "maximum", "minLength", "maxLength") if key in schema]
    text = schema.get("type", "any") + (f"[{schema_text(inner, choices)}]" if inner and inner is not True else "")
    return f"{text} ({', '.join(limits)})" if limits else text
