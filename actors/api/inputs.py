"""Users' arguments, checked and copied before they go near the commit line."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, Final, Literal, TypeAlias, get_args

from ...storage import Json, LimitExceeded, keys
from ...storage.records import Lane
from ...storage.values import EMPTY, FrozenDict, freeze, freeze_exact, pack
from ..agent.config import Agent
from ..agent.conversations import images_data
from ..agent.kernel import Kernel
from ..agent.model import Image, Provider
from ..errors import DefinitionError, InvalidInput, NotFound
from ..supervision.steps import HasId, id_of
from ..system.effects import is_async
from .tasks import Task

Content: TypeAlias = str | Image | Sequence[str | Image]
WhenBusy: TypeAlias = Literal["follow_up", "steer", "reject"]
Delivery: TypeAlias = Task | tuple[Task, Any]

MAX_NAME_LENGTH: Final = 1000
MAX_METADATA_BYTES: Final = 64 * 1024

_KERNEL_KINDS: Final = ("assistant", "tool_result", "system", "reset", "compaction")
_WHAT: Final = {"c": "conversation", "e": "entry", "s": "submission", "t": "task"}


def checked_id(thing: HasId | str, kind: keys.IdKind) -> str:
    found = id_of(thing)
    if not keys.is_id(found, kind):
        example = "c0_11" if kind == "c" else f"{kind}0_11_12"
        raise NotFound(f"{found!r:.80} is not the id of any {_WHAT[kind]}. Those look like {example}.")
    return found


def checked_name(name: object, what: str) -> str:
    if not isinstance(name, str) or not name:
        raise InvalidInput(f"{what} must be a string that is not empty, and is {name!r:.80}.")
    if len(name) > MAX_NAME_LENGTH:
        raise LimitExceeded(f"{what} has {len(name):,} characters, and the limit is {MAX_NAME_LENGTH:,}.")
    return str(freeze(name))


def checked_request_id(request_id: object) -> str | None:
    return None if request_id is None else checked_name(request_id, "A request id")


def checked_metadata(metadata: Mapping[str, Json] | None) -> Mapping[str, Json]:
    if metadata is None:
        return EMPTY
    if not isinstance(metadata, Mapping):
        raise InvalidInput(f'Metadata is a dict, as in {{"tenant": "acme"}}, not {type(metadata).__name__}.')
    frozen: Mapping[str, Json] = freeze_exact(dict(metadata), "The metadata")
    if (size := len(pack(frozen))) > MAX_METADATA_BYTES:
        raise LimitExceeded(f"The metadata takes {size:,} bytes of at most {MAX_METADATA_BYTES:,}. Use a document.")
    return frozen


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


def require_providers(providers: object) -> None:
    require_type("providers=", providers or {}, Mapping, '{"local": OpenAIChat(...)}')
    for name, provider in providers.items() if isinstance(providers, Mapping) else ():
        if not (isinstance(provider, Provider) and isinstance(name, str) and "/" not in name):
            raise InvalidInput(f'providers= maps names without "/" to Providers, and has {name!r}: {provider!r:.80}.')


def require_type(what: str, value: object, wanted: type, example: str) -> None:
    if not isinstance(value, wanted):
        raise InvalidInput(f"{what} is written as in {example}, not {value!r:.80}.")


def require_plain_function(what: str, function: object) -> None:
    if not callable(function) or is_async(function):
        raise InvalidInput(f"{what} takes a plain function, which is never awaited, and not {function!r:.80}.")


def lane_for(when_busy: WhenBusy) -> Lane:
    if when_busy not in ("follow_up", "steer", "reject"):
        raise InvalidInput(f"when_busy is one of {', '.join(get_args(WhenBusy))}, not {when_busy!r:.80}.")
    return "steer" if when_busy == "steer" else "follow_up"


def input_content(content: Content) -> Mapping[str, Json]:
    if isinstance(content, str) and content.strip():
        return FrozenDict(kind="user", text=freeze(content, "The input"))
    parts = content if isinstance(content, list | tuple) else [content]
    if not all(isinstance(part, str | Image) for part in parts):
        raise InvalidInput(f"An input is a string, an Image, or a list of these, not {content!r:.80}.")
    text = "\n".join(part for part in parts if isinstance(part, str))
    images = images_data([part for part in parts if isinstance(part, Image)])
    for media_type in (each["media_type"] for each in images):
        if not (isinstance(media_type, str) and re.fullmatch(r"image/[a-z0-9.+-]+", media_type)):
            raise InvalidInput(f'An image\'s media type is written as in "image/jpeg", not {media_type!r:.80}.')
    if not text.strip() and not images:
        raise InvalidInput("The input is blank, which no model accepts. To ask again with no new message, use retry().")
    data = {"data": {"images": images}} if images else {}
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


def task_fields(kernel: Kernel, task: Task | str, given: object) -> Mapping[str, Json]:
    """The start of a task's record. A name may be that of a task not yet installed, which is then blocked."""
    if isinstance(task, str):
        if checked_name(task, "A task's name").startswith("repertory."):
            raise InvalidInput(f"Only the harness starts {task} tasks.")
        installed = getattr(kernel.tree.kinds.get(task), "definition", None)
        if installed is None:
            return {"kind": task, "input": freeze_exact(given, f"The input of task {task}")}
        task = installed
    if not isinstance(task, Task):
        raise DefinitionError(f"{task!r:.80} is not a task. Decorate it with @task, or make a Task.")
    if task.name not in kernel.tree.kinds:
        raise DefinitionError(
            f"The task {task.name} is not installed, so it could not resume after a restart. "
            "Add it to an extension: Extension(name, tasks=[...])."
        )
    return {"kind": task.name, "version": task.version, "input": task._input.dump(given)}


def delivery_fields(kernel: Kernel, deliver: Delivery | None) -> Mapping[str, Json] | None:
    if deliver is None:
        return None
    if isinstance(deliver, tuple) and len(deliver) != 2:
        raise InvalidInput(f"deliver= takes a task, or a task and its input, not {len(deliver)} things.")
    return task_fields(kernel, *deliver) if isinstance(deliver, tuple) else task_fields(kernel, deliver, None)
