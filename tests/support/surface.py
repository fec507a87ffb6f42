"""What the user docs show, and programs can so rely on, as a tree of one-line facts.

A fact that starts with "required" is one that a caller or an implementer has to supply. A type that is not exported
is written `_`, so that it can be renamed or moved.
"""

import ast
import dataclasses
import enum
import functools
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


FOR_CONTRIBUTORS = ("architecture.md", "contributing.md")


@functools.cache
def manual():
    """The code in the user docs: their blocks, and their spans."""
    pages = [ROOT / "README.md", *(each for each in (ROOT / "docs").glob("*.md") if each.name not in FOR_CONTRIBUTORS)]
    return "\n".join(code for each in pages for code in re.findall(r"```.*?```|`[^`]+`", each.read_text(), re.S))


@functools.cache
def is_shown(name):
    return re.search(rf"(?<!\w){re.escape(str(name))}(?!\w)", manual()) is not None


def is_constructed(kind):
    """Users only read the other classes."""
    return re.search(rf"\b{kind.__name__}\(", manual()) is not None


@functools.cache
def exported():
    return {id(getattr(module, name)) for module in public_modules() for name in module.__all__}


@functools.cache
def exported_names():
    return {name for module in public_modules() for name in module.__all__}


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

    def facts(self):
        facts, homes = {}, {}
        for module in self.modules:
            below = facts[f"module {module.__name__}"] = {}
            for name in sorted(module.__all__):
                value = getattr(module, name)
                home = homes.setdefault((name, id(value)), module.__name__)
                below |= self.named(name, value, module) if home == module.__name__ else {f"{name}, as in {home}": {}}
        return facts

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
        shown = [each for each in bases if id(each) in exported() or not is_ours(each)]
        facts = {f"base {each.__name__}": {} for each in shown if each not in (BaseException, ABC)}
        if issubclass(kind, enum.Enum):
            return facts | {f"{each.name} = {each.value!r}": {} for each in kind}
        facts |= self.fields(kind)
        members = {}
        seen = {each.name for each in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
        for owner in (kind, *bases):
            for name, member in (attributes(owner) if is_ours(owner) else {}).items():
                if name not in seen and owner not in shown and self.is_promised(kind, name, member):
                    members[name] = self.member(kind, owner, name, member)
                seen.add(name)
        return facts | {fact: below for name in sorted(members) for fact, below in members[name].items()}

    def is_promised(self, kind, name, member):
        required = typing.Protocol in kind.__bases__ or is_abstract(member)
        return DUNDERS.fullmatch(name) or (not name.startswith("_") and (required or is_shown(name)))

    def fields(self, kind):
        if not dataclasses.is_dataclass(kind):
            return {}
        facts, parameters = {}, inspect.signature(kind).parameters
        made_by_users = is_constructed(kind)
        for field in dataclasses.fields(kind):
            if field.name.startswith("_"):
                continue
            label, default = f"field {field.name}", ""
            if made_by_users and field.name in parameters:
                label, default = passed(parameters, field.name, "field")
                if field.default_factory is not dataclasses.MISSING:
                    default = " = {}" if default_of(field) == {} else " = (computed)"
            if label.startswith("required ") or is_shown(field.name):
                facts |= self.typed(label, field.type, namespace_of(kind), default)
        return facts

    def member(self, kind, owner, name, member):
        required = "required " if typing.Protocol in kind.__bases__ or is_abstract(member) else ""
        if name == "__init__" and (dataclasses.is_dataclass(kind) or required or self.takes_internals(member)):
            return {}
        if name == "__init__" and not is_constructed(kind):
            return {}
        if name in ("__aexit__", "__exit__"):  # Python alone calls them.
            return {f"def {name}": {}}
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
            is_ours(each) and id(each) not in exported() and typing.Protocol not in each.__bases__ for each in hints
        )

    def function(self, name, function, prefix=""):
        signature, namespace = inspect.signature(function), inspect.unwrap(function).__globals__
        facts = {}
        for each in signature.parameters.values():
            label, default = passed(signature.parameters, each.name, "parameter")
            hint = resolved(each.annotation, namespace)
            if typing.get_origin(hint) is typing.Unpack:
                for option, kind in typing.get_args(hint)[0].__annotations__.items():
                    facts |= self.typed(f"parameter {option}", kind, namespace) if is_shown(option) else {}
            elif (
                label.startswith("required ")
                or each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
                or is_shown(each.name)
            ):
                facts |= {} if each.name.startswith("_") else self.typed(label, hint, namespace, default)
        if name != "__init__":
            facts |= self.typed("returns", signature.return_annotation, namespace)
        return {f"{prefix}{'async ' if inspect.iscoroutinefunction(function) else ''}def {name}": facts}

    def typed(self, label, hint, namespace, default=""):
        choices = []
        text = type_text(hint, namespace, choices)
        return {f"{label}: {text}{default}": {f"choice {each!r}": {} for each in shown_of(choices)}}


def shown_of(choices):
    return sorted(set(filter(is_shown, choices)), key=repr)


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


def type_text(hint, namespace, choices):
    """Without modules' names, and with aliases spelled out. Fills `choices` with the values of literals."""

    def text(each):
        return type_text(each, namespace, choices)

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
    for value, name in ((None, "None"), (types.NoneType, "None"), (..., "..."), (inspect.Parameter.empty, "Any")):
        if hint is value:
            return name
    if isinstance(hint, str):
        return re.sub(
            r"\b[A-Z]\w*", lambda word: word[0] if word[0] in {"None", "Any", *exported_names()} else "_", hint
        )
    return name_of(hint)


def name_of(thing):
    is_private = getattr(thing, "__module__", "").startswith("repertory.") and id(thing) not in exported()
    return "_" if is_private or isinstance(thing, typing.TypeVar) else thing.__name__


def literal(value):
    """Free of addresses, of the order of sets, and of defaults that stand elsewhere."""
    if inspect.isclass(value) or inspect.isroutine(value):
        return name_of(value)
    if is_ours(type(value)) and id(type(value)) not in exported() and not isinstance(value, dict | list):
        return "_"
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
    named = {
        "repertory": group,
        **{f"repertory {name}": each for name, each in sorted(group.commands.items()) if is_shown(name)},
    }
    return {name: command_facts(each) for name, each in named.items()}


def command_facts(command):
    """Types come from the function, since typer's names for them differ between its versions."""
    parameters, facts, position = inspect.signature(inspect.unwrap(command.callback)).parameters, {}, 0
    for each in command.params:
        choices, declared = [], parameters[each.name]
        kind = type_text(declared.annotation, {}, choices)
        default = "" if each.required else f" = {literal(declared.default)}"
        if each.param_type_name == "argument":
            position += 1
            label, aliases = f"argument #{position}", []
        else:
            label, *aliases = sorted([*each.opts, *each.secondary_opts])
            if not (each.required or any(map(is_shown, [label, *aliases]))):
                continue
        below = [f"also {alias}" for alias in shown_of(aliases)] + [
            f"choice {choice!r}" for choice in shown_of(choices)
        ]
        below += [f"from ${each.envvar}"] if each.envvar else []
        facts[f"{'required ' * each.required}{label}: {kind}{default}"] = {fact: {} for fact in below}
    return facts


def http(server):
    document = server._api.openapi()
    routes = {
        f"{method.upper()} {path}": route_facts(operation, document["components"]["schemas"])
        for path, methods in sorted(document["paths"].items())
        for method, operation in sorted(methods.items())
        if is_shown(re.findall(r"/([\w.-]+)", path)[-1])
    }
    first_with = {}
    for route, facts in routes.items():
        for label, fields in facts.items():
            first = first_with.setdefault(json.dumps(fields), f"{route} {label}")
            if len(fields) > 2 and first != f"{route} {label}":
                facts[label] = {f"as in {first}": {}}
    metrics = [each for each in server._metrics.registry.collect() if each.name.startswith("repertory_")]
    return {
        "routes": routes,
        "stream events": {name: {} for name in shown_of(wire.EVENTS)},
        "metrics": {
            f"{each.name}: {each.type}": {}
            for each in sorted(metrics, key=lambda each: each.name)
            if each.name in manual()
        },
    }


def route_facts(operation, schemas):
    facts = {}
    for each in operation.get("parameters", ()):
        if each["in"] != "path" and (each["required"] or is_shown(each["name"])):
            facts |= schema_fact(f"{'required ' * each['required']}{each['in']} {each['name']}", each["schema"])
    if body := operation.get("requestBody"):
        for content in body["content"].values():
            facts[f"{'required ' * body.get('required', False)}body"] = body_facts(content["schema"], schemas, True)
    for status, response in operation["responses"].items():
        for media_type, content in response.get("content", {"empty": {}}).items():
            if status.isdigit():  # Every route has the same errors.
                facts[f"{status} {media_type}"] = body_facts(content.get("schema", {}), schemas, False)
    return facts


def body_facts(schema, schemas, is_sent):
    """A body's fields stand under its route, since the name of its class is private."""
    facts = {}
    for each in schema.get("anyOf", ()):
        facts |= body_facts(each, schemas, is_sent)
    schema = schemas[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
    for name, each in sorted(schema.get("properties", {}).items()):
        required = is_sent and name in schema.get("required", ())
        if required or is_shown(name):
            facts |= schema_fact(f"{'required ' * required}field {name}", each)
    return facts


def schema_fact(label, schema):
    choices = []
    text = schema_text(schema, choices) + (f" = {json.dumps(schema['default'])}" if "default" in schema else "")
    return {f"{label}: {text}": {f"choice {json.dumps(each)}": {} for each in shown_of(choices)}}


def schema_text(schema, choices):
    choices += schema.get("enum", [schema["const"]] if "const" in schema else [])
    if "$ref" in schema:
        return "object"
    if "anyOf" in schema:
        return " | ".join(schema_text(each, choices) for each in schema["anyOf"])
    inner = schema.get("items", schema.get("additionalProperties"))
    limits = [f"{key} {schema[key]:g}" for key in ("minimum", "maximum", "minLength", "maxLength") if key in schema]
    text = schema.get("type", "any") + (f"[{schema_text(inner, choices)}]" if inner and inner is not True else "")
    return f"{text} ({', '.join(limits)})" if limits else text
