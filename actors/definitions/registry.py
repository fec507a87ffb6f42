"""The installed extensions, and what an agent's names come to under them."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Final

from ...storage import Json
from ...storage.values import pack
from ..errors import DefinitionError
from ..ledger.feed import log
from .actors import Actor
from .agents import Agent
from .answers import instructions_for
from .checks import checked_name, listed
from .extension import HOOKS, Extension, Hook, Tool
from .model import Request, ToolSpec, keeping_forms
from .schedules import Schedule

_CODES_KEPT: Final = 256


@dataclass(frozen=True)
class AgentCode:
    """An agent's code at one moment. An attempt keeps it, so replacing an extension leaves running calls alone."""

    agent: Agent
    extensions: Sequence[str]
    """The selected ones that bear on a run. One with only tasks does not."""
    output_schema: Mapping[str, Json] | None
    tools: Mapping[str, Tool]
    specs: Sequence[ToolSpec]
    spec_characters: int
    sections: Mapping[str, str | Hook]
    hooks: Mapping[str, Mapping[str, Hook]]
    """For each kind of hook, the chain in order, under labels that are the same in every process."""
    guards: Collection[str]
    """The labels of the mandatory extensions' `before_tool` hooks."""
    tool_wrappers: Sequence[tuple[str, Hook]]

    @cached_property
    def setup(self) -> tuple[str, Mapping[str, Json]]:
        """What its requests have besides the transcript, with a digest of that."""
        data = {
            "tools": [spec_data(each) for each in self.specs],
            "sections": list(self.sections),
            "settings": settings_of(self.agent),
        }
        return hashlib.blake2b(pack(data), digest_size=8).hexdigest(), data


def settings_of(source: Agent | Request) -> dict[str, Json]:
    names = ("thinking", "max_tokens", "temperature", "parallel_calls")
    return {name: value for name in names if (value := getattr(source, name)) is not None}


def spec_data(spec: ToolSpec) -> dict[str, Json]:
    return {"name": spec.name, "description": spec.description, "parameters": spec.parameters}


class Registry:
    def __init__(self, default_agent: Agent, retired: Iterable[str]) -> None:
        self.retired = frozenset(checked_name(each, "A retired name") for each in listed("retired=", retired))
        self.default = default_agent.to_data()
        self.extensions: dict[str, Extension] = {}
        self.listeners: list[Callable[[Extension], None]] = []
        """The openings that are told of each installation."""
        self.actors: dict[str, type[Actor[Any]]] = {}
        self.schedules: dict[str, Schedule] = {}
        self.tool_caps: dict[str, int] = {}
        self._codes: dict[tuple[bytes, bool], AgentCode] = {}

    def install(self, extension: Extension) -> None:
        """One of the same name is replaced, and keeps its place in the order."""
        extensions = self.extensions | {extension.name: extension}
        actors = _by_name("actors", [(each._name, each) for one in extensions.values() for each in one.actors])
        self.schedules = _by_name(
            "schedules", [(each.name, each) for one in extensions.values() for each in one.schedules]
        )
        self.extensions, self.actors = extensions, actors
        self._codes.clear()
        tools = [each for installed in self.extensions.values() for each in installed.tools]
        self.tool_caps = {each.name: each.max_concurrent for each in tools if each.max_concurrent}
        for listener in self.listeners:
            listener(extension)

    def in_order(self) -> list[Extension]:
        """The mandatory ones last, so that they open after the tools that they guard, and see what will really run."""
        return sorted(self.extensions.values(), key=lambda each: each.mandatory)

    def missing(self, names: Iterable[str]) -> list[str]:
        """Those of these extensions that work has to wait for."""
        return [name for name in names if name not in self.extensions and name not in self.retired]

    def awaits_hook(self, label: str) -> bool:
        """Whether a call that this `before_tool` hook parked has to wait for it to be installed."""
        if any(label == name or label.startswith((f"{name}.", f"{name}#")) for name in self.retired):
            return False
        return not any(label in _labelled([each], "before_tool", False) for each in self.extensions.values())

    def require_wrapped_tools(self) -> None:
        installed = {each.name for extension in self.extensions.values() for each in extension.tools}
        for extension in self.extensions.values():
            if unknown := extension.wrap_tool.keys() - installed - {"*"}:
                raise DefinitionError(
                    f"Extension {extension.name} wraps the tool {min(unknown)!r}, which is not installed. Correct the "
                    'name, or for a tool that comes later, wrap "*" and look at call.name.'
                )

    def code_for(self, stored: Mapping[str, Json], *, numbered_hooks: bool = False) -> AgentCode:
        """`numbered_hooks` is for work that began in format 1, which knew a hook only by its place."""
        key = (pack(stored) if stored else b"", numbered_hooks)
        code = self._codes.get(key)
        if code is None:
            if len(self._codes) >= _CODES_KEPT:
                del self._codes[next(iter(self._codes))]
            code = self._codes[key] = self._resolve({**self.default, **stored}, numbered_hooks)
        return code

    def _resolve(self, data: Mapping[str, Json], numbered_hooks: bool) -> AgentCode:
        names = dict.fromkeys(data.get("extensions", self.extensions))
        selected = [each for name in names if (each := self.extensions.get(name)) and not each.mandatory]
        selected += [each for each in self.extensions.values() if each.mandatory]
        tools = {each.name: each for extension in selected for each in extension.tools}
        if "tools" in data:
            installed = {each.name for extension in self.extensions.values() for each in extension.tools}
            if unknown := [name for name in data["tools"] if name not in installed]:
                log.warning("An agent selects tools that are not installed, and goes without: %s", ", ".join(unknown))
            tools = {name: each for name, each in tools.items() if name in data["tools"]}
        sections = {name: text for extension in selected for name, text in extension.sections.items()}
        if "instructions" in data:
            sections["instructions"] = data["instructions"]
        if "output" in data:
            sections["output"] = instructions_for(data["output"])
        hooks = {kind: _labelled(selected, kind, numbered_hooks) for kind in HOOKS}
        return AgentCode(
            Agent.from_data(data),
            [
                each.name
                for each in selected
                if each.tools or each.sections or each.wrap_tool or any(each.hooks.values())
            ],
            data.get("output"),
            tools,
            tuple(keeping_forms(ToolSpec(each.name, each.description, each.parameters)) for each in tools.values()),
            sum(len(each.description) + len(str(each.parameters)) for each in tools.values()),
            sections,
            hooks,
            _labelled((each for each in selected if each.mandatory), "before_tool", numbered_hooks),
            [item for extension in selected for item in extension.wrap_tool.items()],
        )


def _by_name(what: str, named: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(named)
    for name, each in named:
        if found[name] is not each:
            raise DefinitionError(f"Two {what} are named {name!r}, and would share what is stored. Rename one.")
    return found


def _labelled(extensions: Iterable[Extension], kind: str, numbered: bool) -> dict[str, Hook]:
    return {
        f"{extension.name}#{number}" if numbered else f"{extension.name}.{name}": hook
        for extension in extensions
        for number, (name, hook) in enumerate(extension.hooks[kind].items())
    }
