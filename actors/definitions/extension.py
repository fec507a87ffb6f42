"""What plugs into a conversation: extensions, their tools, and what hooks and tools return."""

import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any, Final, Literal, TypeAlias, TypeVar

from ...storage import Json
from ...storage.values import freeze, thaw
from ..errors import DefinitionError, InvalidInput
from .actors import Actor
from .checks import listed, require_number
from .model import File, Image, Message
from .retries import RetryPolicy, checked_policy
from .schedules import Schedule
from .schemas import schema_checker
from .tasks import Task

Item = TypeVar("Item")
Replay: TypeAlias = Literal["safe", "unsafe"]
Hook: TypeAlias = Callable[..., Any]
Hooks: TypeAlias = Hook | Iterable[Hook] | Mapping[str, Hook]

HOOKS: Final = (
    "before_input",
    "before_request",
    "after_response",
    "on_yield",
    "before_tool",
    "after_tool",
    "before_compaction",
    "wrap_request",
)


class InvalidArguments(InvalidInput):
    """A call's arguments do not fit its tool."""


@dataclass(frozen=True, slots=True)
class ToolResult:
    """All that a tool can return. The model sees `text`, `images` and `files`; `details` are for user interfaces."""

    text: str | None = None
    """By default, what the tool printed."""
    _: KW_ONLY
    details: Json = None
    images: Sequence[Image] = ()
    files: Sequence[File] = ()
    error: str | None = None
    """An error code, such as "tool_error"."""
    message: str | None = None
    """What went wrong. The model sees it after `text`."""
    terminate: bool = False
    """End the run with no further request, if every result of the round asks to."""
    handoff: str | None = None
    """Start a new context from this note. The run goes on there."""


@dataclass(frozen=True, slots=True)
class Block:
    """From `before_tool`: do not run the call, and tell the model why. From `before_compaction`: decline.

    From `before_input`: store nothing, and tell the sender why.
    """

    reason: str = ""


@dataclass(frozen=True, slots=True)
class Compacting:
    """What `before_compaction` is asked about."""

    messages: Sequence[Message]
    """Those that the summary will stand for."""
    reason: Literal["manual", "background", "blocking", "overflow"]
    instructions: str | None


@dataclass(frozen=True, eq=False)
class Tool:
    """Made by `@tool` or `Tool.from_schema`."""

    name: str
    description: str
    parameters: Mapping[str, Json] = field(repr=False)
    function: Callable[..., Any] = field(repr=False)
    bind: Callable[[Any, Mapping[str, Json]], Mapping[str, Any]] = field(repr=False)
    """Turns a context and a call's arguments into the function's keywords, or raises `InvalidArguments`."""
    _: KW_ONLY
    replay: Replay = "unsafe"
    timeout: float | None = None
    retry: RetryPolicy | None = None
    """For a replay-safe tool: how a call that raises or times out is tried again before the model is told."""
    max_concurrent: int | None = None
    in_order: bool = False
    """Calls of such tools in one response run one at a time, in the order in which the model made them."""
    isolation: Literal["process"] | None = None
    memory_limit: int | None = None
    """In bytes, for an isolated tool."""
    requires: Sequence[str] = ()
    """Capabilities that an isolated tool's worker must have."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", self.name):
            raise DefinitionError(
                f"Providers refuse the tool name {self.name!r}. Pass name= with 1 to 64 of A-Z, a-z, 0-9, _ and -."
            )
        if self.replay not in ("safe", "unsafe"):
            raise DefinitionError(f'Tool {self.name}: replay is "safe" or "unsafe", not {self.replay!r}.')
        if (policy := checked_policy(f"Tool {self.name}", self.retry)) is not None:
            if self.replay != "safe":
                raise DefinitionError(f'Tool {self.name}: a retry could repeat its effect, and needs replay="safe".')
            object.__setattr__(self, "timeout", self.timeout or policy.timeout)
        if self.isolation not in (None, "process"):
            raise DefinitionError(f'Tool {self.name}: isolation is "process" or None, not {self.isolation!r}.')
        if self.isolation is None and (self.requires or self.memory_limit is not None):
            raise DefinitionError(f'Tool {self.name}: requires and memory_limit need isolation="process".')
        if isinstance(self.requires, str):
            raise DefinitionError(f"Tool {self.name}: requires is a list. Write requires=[{self.requires!r}].")
        require_number(f"Tool {self.name}: timeout", self.timeout, 0.001, optional=True)
        require_number(f"Tool {self.name}: max_concurrent", self.max_concurrent, 1, whole=True, optional=True)
        require_number(f"Tool {self.name}: memory_limit", self.memory_limit, 1, whole=True, optional=True)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the plain function, with nothing durable about it."""
        return self.function(*args, **kwargs)

    @classmethod
    def from_schema(
        cls,
        name: str,
        description: str,
        parameters: Mapping[str, Json],
        function: Callable[[Any, dict[str, Json]], Awaitable[Any]],
        **options: Any,
    ) -> "Tool":
        """A tool whose arguments a JSON Schema describes. `function` gets the context and the checked arguments."""
        schema = freeze(parameters, f"The schema of tool {name}")
        problems_in = schema_checker(schema, f"The schema of tool {name}")

        def bind(ctx: Any, arguments: Mapping[str, Json]) -> Mapping[str, Any]:
            if problems := problems_in(arguments):
                raise InvalidArguments(problems)
            return {"ctx": ctx, "arguments": thaw(arguments)}

        async def run(ctx: Any, arguments: dict[str, Json]) -> Any:
            return await function(ctx, arguments)

        return cls(name, description, schema, run, bind, **options)


class Extension:
    """A named bundle of prompt sections, tools, tasks, actors, schedules, hooks and wrappers.

    A `mandatory` one applies to every agent, whatever its `extensions`, and its hooks run after the others'.

    Each hook is a function, a list of them or a dict of them by name. It is plain or async, may return None to change
    nothing, and fails its step if it raises:

    - `before_input(ctx, message) -> Block | Message | str`: before it is stored; a string is the new `text`
    - `before_request(ctx, request) -> Request`
    - `after_response(ctx, response) -> Response`
    - `on_yield(ctx, response) -> str`: a user message that keeps the run going
    - `before_tool(ctx, call) -> Block | Sleep | dict`: a dict is the new arguments
    - `after_tool(ctx, call, result) -> ToolResult | str`: of failed calls too; a string is the new `text`
    - `before_compaction(ctx, compacting) -> Block | str`: a string is the summary

    Wrappers are async, and call `proceed` with what they were given or a changed copy: `wrap_request(ctx, request,
    proceed)`, and in `wrap_tool`, under a tool's name or "*", `wrapper(ctx, call, proceed)`.
    A section is a string, or a function of `ctx` that gives a string or None.
    """

    def __init__(
        self,
        name: str,
        *,
        tools: Iterable[Tool] = (),
        sections: Mapping[str, str | Hook] | None = None,
        tasks: Iterable[Task] = (),
        actors: Iterable[type[Actor[Any]]] = (),
        schedules: Iterable[Schedule] = (),
        before_input: Hooks = (),
        before_request: Hooks = (),
        after_response: Hooks = (),
        on_yield: Hooks = (),
        before_tool: Hooks = (),
        after_tool: Hooks = (),
        before_compaction: Hooks = (),
        wrap_request: Hooks = (),
        wrap_tool: Mapping[str, Hook] | None = None,
        mandatory: bool = False,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise DefinitionError(f'An extension needs a name first, as in Extension("travel", ...), not {name!r}.')
        self.name = name
        self.mandatory = mandatory
        self.tools: Sequence[Tool] = listed(f"Extension {name}: tools", tools)
        self.sections = _by_name(f"Extension {name}: sections", sections, '{"tone": "Be brief."}')
        self.actors = listed(f"Extension {name}: actors", actors)
        self.schedules = listed(f"Extension {name}: schedules", schedules)
        self.tasks = list(listed(f"Extension {name}: tasks", tasks))
        self.wrap_tool = _by_name(f"Extension {name}: wrap_tool", wrap_tool, '{"*": wrapper}')
        given = locals()
        self.hooks = {hook: _named_hooks(name, hook, given[hook]) for hook in HOOKS}
        self._check()
        self.tasks += [each.task for each in self.schedules]
        for each in self.tasks:
            self.tasks += [used for used in getattr(each, "_uses", ()) if used not in self.tasks]

    async def open(self, harness: Any) -> None:
        """Called when the harness has opened its store, before any work resumes."""

    async def close(self) -> None:
        """Called when the harness closes."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    def _check(self) -> None:
        names: set[str] = set()
        for each in self.tools:
            if not isinstance(each, Tool):
                raise DefinitionError(f"Extension {self.name}: {each!r} is not a tool. Decorate it with @tool.")
            if each.name in names:
                raise DefinitionError(f"Extension {self.name} has two tools named {each.name}. Rename one.")
            names.add(each.name)
        for hook, functions in (*self.hooks.items(), ("wrap_tool", self.wrap_tool)):
            if not all(map(callable, functions.values())):
                raise DefinitionError(f"Extension {self.name}: {hook} takes functions.")
        if not all(isinstance(each, type) and issubclass(each, Actor) and each is not Actor for each in self.actors):
            raise DefinitionError(f"Extension {self.name}: actors takes subclasses of Actor, as in [Account].")
        if not all(isinstance(each, Schedule) for each in self.schedules):
            raise DefinitionError(f"Extension {self.name}: schedules takes Schedule(name, when, task)s.")
        for section, text in self.sections.items():
            if not (isinstance(text, str) or callable(text)):
                raise DefinitionError(f"Extension {self.name}: the section {section} must be a string or a function.")


def _named_hooks(extension: str, kind: str, given: Hooks) -> dict[str, Hook]:
    what = f"Extension {extension}: {kind}"
    if isinstance(given, Mapping):
        return _by_name(what, given, '{"limit": hook}')
    named: dict[str, Hook] = {}
    for hook in (given,) if callable(given) else listed(what, given):
        function = hook.func if isinstance(hook, partial) else hook
        name = getattr(function, "__name__", type(function).__name__)
        if name in named and kind == "before_tool":
            raise DefinitionError(
                f"{what} has two hooks named {name}, and a parked call remembers its hooks by name. "
                'Name them, as in before_tool={"limit": first, "review": second}.'
            )
        named[f"{name} {len(named)}" if name in named else name] = hook
    return named


def _by_name(what: str, items: Mapping[str, Item] | None, example: str) -> dict[str, Item]:
    if not (isinstance(items, Mapping | None) and all(isinstance(name, str) for name in items or ())):
        raise DefinitionError(f"{what} takes a dict by name, as in {example}, not {items!r:.80}.")
    return dict(items or {})
