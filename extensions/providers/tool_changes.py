"""Sends a change of tools as a message, since the list at the head of a request is the start of the cached prefix.

A reply's native data records what its request offered: `all` the tools, or those `added` and `removed` just before it.
"""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Final

from ...actors import Json, Request, ToolSpec

WHOLE_TOOLS: Final = "whole_tools"


@dataclass(frozen=True, slots=True)
class ToolChange:
    added: Sequence[ToolSpec]
    """One with the name of an earlier tool replaces it."""
    removed: Sequence[str]


@dataclass(frozen=True, slots=True)
class ToolOffer:
    first: Sequence[ToolSpec]
    changes: Mapping[int, ToolChange] = field(default_factory=dict)
    """By the index of the message that each stands before."""
    record: Json = None
    """For the reply to keep."""


def offer_tools(request: Request, workarounds: Set[str], *, additions: bool, removals: bool) -> ToolOffer:
    """`additions` and `removals` say what the model takes. Any other change starts again from a whole list."""
    if not additions or WHOLE_TOOLS in workarounds or not request.tools:
        return ToolOffer(request.tools)
    so_far, wanted = _recorded(request), {tool.name: tool for tool in request.tools}
    # The request's own objects are encoded already.
    so_far = replace(
        so_far, first=[wanted[each.name] if wanted.get(each.name) == each else each for each in so_far.first]
    )
    offered = {tool.name: tool for tool in so_far.first}
    for change in so_far.changes.values():
        offered = {name: tool for name, tool in offered.items() if name not in change.removed}
        offered |= {tool.name: tool for tool in change.added}
    added = [tool for name, tool in wanted.items() if offered.get(name) != tool]
    removed = [name for name in offered if name not in wanted]
    takes_away = bool(removed) or any(tool.name in offered for tool in added)
    forces_late_tool = request.tool_choice in wanted.keys() - {tool.name for tool in so_far.first}
    mid_turn = bool(added or removed) and request.messages[-1].role == "assistant"
    if not so_far.first or forces_late_tool or mid_turn or (takes_away and not removals):
        return ToolOffer(request.tools, record={"all": _stored(request.tools)})
    if not (added or removed):
        return so_far
    changes = {**so_far.changes, len(request.messages): ToolChange(added, removed)}
    return ToolOffer(so_far.first, changes, {"added": _stored(added), "removed": removed})


def _recorded(request: Request) -> ToolOffer:
    first: Sequence[ToolSpec] = ()
    changes: dict[int, ToolChange] = {}
    for index, message in enumerate(request.messages):
        if not (message.native and "tools" in message.native):
            continue
        match message.native["tools"]:
            case {"all": tools}:
                first, changes = [ToolSpec(*each) for each in tools], {}
            case {"added": tools, "removed": names}:
                changes[index] = ToolChange([ToolSpec(*each) for each in tools], names)
    return ToolOffer(first, changes)


def _stored(tools: Sequence[ToolSpec]) -> Json:
    return [[tool.name, tool.description, tool.parameters] for tool in tools]
