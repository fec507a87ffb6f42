"""The installed extensions, and what an agent's names come to under them."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Final

from ...storage import Json
from ...storage.values import pack
from .answers import instructions_for
from .config import Agent
from .extension import HOOKS, Extension, Hook, Tool
from .model import ToolSpec

log = logging.getLogger("repertory")

_SETUPS_KEPT: Final = 256


@dataclass(frozen=True, slots=True)
class Setup:
    """An agent's code at one moment. A turn keeps its setup, so replacing an extension leaves running calls alone."""

    agent: Agent
    output_schema: Mapping[str, Json] | None
    tools: Mapping[str, Tool]
    specs: Sequence[ToolSpec]
    spec_characters: int
    sections: Mapping[str, str | Hook]
    hooks: Mapping[str, Mapping[str, Hook]]
    """For each kind of hook, the chain in order, under labels that are the same in every process."""
    tool_wrappers: Sequence[tuple[str, Hook]]


class Registry:
    def __init__(self, default_agent: Agent) -> None:
        self.default = default_agent.to_data()
        self.extensions: dict[str, Extension] = {}
        self.tool_caps: dict[str, int] = {}
        self._setups: dict[bytes, Setup] = {}

    def install(self, extension: Extension) -> None:
        """One of the same name is replaced, and keeps its place in the order."""
        self.extensions[extension.name] = extension
        self._setups.clear()
        tools = [each for installed in self.extensions.values() for each in installed.tools]
        self.tool_caps = {each.name: each.max_concurrent for each in tools if each.max_concurrent}

    def setup(self, stored: Mapping[str, Json]) -> Setup:
        key = pack(stored) if stored else b""
        setup = self._setups.get(key)
        if setup is None:
            if len(self._setups) >= _SETUPS_KEPT:
                del self._setups[next(iter(self._setups))]
            setup = self._setups[key] = self._resolve({**self.default, **stored})
        return setup

    def _resolve(self, data: Mapping[str, Json]) -> Setup:
        names = data.get("extensions", list(self.extensions))
        if missing := [name for name in names if name not in self.extensions]:
            log.warning("An agent selects extensions that are not installed, and goes without: %s", ", ".join(missing))
        selected = [self.extensions[name] for name in dict.fromkeys(names) if name in self.extensions]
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
        hooks = {
            hook: {f"{each.name}#{n}": function for each in selected for n, function in enumerate(each.hooks[hook])}
            for hook in HOOKS
        }
        return Setup(
            Agent.from_data(data),
            data.get("output"),
            tools,
            tuple(ToolSpec(each.name, each.description, each.parameters) for each in tools.values()),
            sum(len(each.description) + len(str(each.parameters)) for each in tools.values()),
            sections,
            hooks,
            [item for extension in selected for item in extension.wrap_tool.items()],
        )
