"""The calls that wait for a front end: for an approval, or for the result of a tool that runs in the browser."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Final

from ....actors import Json, NotFound
from ...wire import Forbidden
from ..access import Access

APPROVAL_SIGNAL: Final = "approval"


@dataclass(frozen=True, slots=True)
class Parked:
    signal: str
    task_id: str
    call_id: str
    name: str
    arguments: Json
    inner: bool = False
    """A subagent or another tool made the call, so the chat's transcript does not have it."""


def parked_calls(view: Json, signals: Collection[str]) -> list[Parked]:
    """Those that the chat's own model made."""
    return [
        Parked(each["sleep"]["signal"], each["id"], each["call_id"], each["name"], each["arguments"])
        for each in open_calls(view)
        if signal_of(each) in signals
    ]


def open_calls(view: Json) -> list[Json]:
    return [each for each in view["tools"] if each["owner_id"] == view["conversation"]["run_id"]]


def signal_of(task: Json) -> str | None:
    signal: str | None = (task["sleep"] or {}).get("signal")
    return signal


async def inner_calls(access: Access, view: Json, tree: Json, signals: Collection[str]) -> list[Parked]:
    """Those further down that hold up the run, as far as the caller may answer them. `tree` may be out of date."""
    below, found = {each["id"] for each in open_calls(view)}, []
    for node in tree["tasks"]:  # Each comes after the one above it.
        if node["parent_id"] not in below:
            continue
        below.add(node["id"])
        if node["kind"] == "repertory.tool" and (signal := signal_of(node)) in signals:
            with suppress(NotFound, Forbidden):
                handle = await access.task(node["id"], "approve" if signal == APPROVAL_SIGNAL else "submit")
                if signal and ((task := await handle.info()).sleep or {}).get("signal") == signal:
                    found.append(Parked(signal, task.id, task.id, task.input["name"], task.input["arguments"], True))
    return found
