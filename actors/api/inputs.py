"""Users' arguments, checked and copied before they go near the Ledger."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, Final, Literal, TypeAlias, get_args

from ...storage import Json
from ...storage.records import Lane
from ...storage.values import EMPTY, FrozenDict, freeze, freeze_exact
from ..conversations.attachments import attachments_data
from ..definitions.agents import Agent
from ..definitions.checks import checked_name
from ..definitions.model import File, Image
from ..definitions.tasks import Task
from ..engine import Engine
from ..errors import DefinitionError, InvalidInput

Content: TypeAlias = str | Image | File | Sequence[str | Image | File]
WhenBusy: TypeAlias = Literal["follow_up", "steer", "reject"]
Delivery: TypeAlias = Task | tuple[Task, Any]

_KERNEL_KINDS: Final = ("assistant", "tool_result", "system", "reset", "compaction")


def agent_data(agent: Agent | None) -> Mapping[str, Json]:
    if agent is None:
        return EMPTY
    if not isinstance(agent, Agent):
        raise InvalidInput(f'agent= takes an Agent, as in Agent(model="provider/model"), not {agent!r:.80}.')
    return agent.to_data()


def agent_changes(changes: Mapping[str, Any]) -> Mapping[str, Json]:
    """The stored form of those that are not None."""
    known = [each.name for each in fields(Agent)]
    if unknown := set(changes) - set(known):
        raise InvalidInput(f"An agent has no field {min(unknown)!r:.80}. It has {', '.join(known)}.")
    return Agent(**changes).to_data()


def lane_for(when_busy: WhenBusy) -> Lane:
    if when_busy not in ("follow_up", "steer", "reject"):
        raise InvalidInput(f"when_busy is one of {', '.join(get_args(WhenBusy))}, not {when_busy!r:.80}.")
    return "steer" if when_busy == "steer" else "follow_up"


def input_content(content: Content) -> Mapping[str, Json]:
    if isinstance(content, str) and content.strip():
        return FrozenDict(kind="user", text=freeze(content, "The input"))
    parts = content if isinstance(content, list | tuple) else [content]
    if not all(isinstance(part, str | Image | File) for part in parts):
        raise InvalidInput(f"An input is a string, an Image, a File, or a list of these, not {content!r:.80}.")
    text = "\n".join(part for part in parts if isinstance(part, str))
    attached = attachments_data(part for part in parts if isinstance(part, Image | File))
    if not text.strip() and not attached:
        raise InvalidInput("The input is blank, which no model accepts. To ask again with no new message, use retry().")
    data = {"data": attached} if attached else {}
    frozen: Mapping[str, Json] = freeze({"kind": "user", "text": text, **data}, "The input")
    return frozen


def write_content(text: str, kind: str, data: Mapping[str, Json] | None) -> Mapping[str, Json]:
    if checked_name(kind, "An entry's kind") in _KERNEL_KINDS:
        raise InvalidInput(f'Only the harness writes {kind} entries. Use "user", or a kind of your own.')
    if not isinstance(text, str) or not isinstance(data, Mapping | None):
        raise InvalidInput("An entry's text is a string, and its data a dict.")
    if kind == "user" and data:
        raise InvalidInput("A user entry holds no data of the app's. Write a second entry, of a kind of your own.")
    if kind == "user":
        return input_content(text)
    return FrozenDict(
        freeze({"kind": kind, "text": text}, "The entry"), data=freeze_exact(dict(data or {}), "The entry's data")
    )


def task_fields(engine: Engine, task: Task | str, given: object) -> Mapping[str, Json]:
    """The start of a task's record. A name may be that of a task not yet installed, which is then blocked."""
    if isinstance(task, str):
        if checked_name(task, "A task's name").startswith("repertory."):
            raise InvalidInput(f"Only the harness starts {task} tasks.")
        installed = getattr(engine.kinds.get(task), "definition", None)
        if installed is None:
            return {"kind": task, "input": freeze_exact(given, f"The input of task {task}")}
        task = installed
    if not isinstance(task, Task):
        raise DefinitionError(f"{task!r:.80} is not a task. Decorate it with @task, or make a Task.")
    if task.name not in engine.kinds:
        raise DefinitionError(
            f"The task {task.name} is not installed, so it could not resume after a restart. "
            "Add it to an extension: Extension(name, tasks=[...])."
        )
    start = {"kind": task.name, "version": task.version, "input": task._input.dump(given)}
    return {**start, "supervises": True} if task.supervises else start


def delivery_fields(engine: Engine, deliver: Delivery | None) -> Mapping[str, Json] | None:
    if deliver is None:
        return None
    if isinstance(deliver, tuple) and len(deliver) != 2:
        raise InvalidInput(f"deliver= takes a task, or a task and its input, not {len(deliver)} things.")
    return task_fields(engine, *deliver) if isinstance(deliver, tuple) else task_fields(engine, deliver, None)
