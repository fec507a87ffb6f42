"""Definitions of users' own tasks."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, TypedDict, TypeVar, Unpack, get_type_hints, overload

from ...storage import Json
from ..errors import DefinitionError
from ..system.effects import call_user_code
from .checks import listed, require_number
from .retries import RetryPolicy, checked_policy
from .transitions import Done, Transition
from .typed import Codec, ResultCodec

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """What is stored of a live task, as plain data. `migrate` gets an older version's and returns today's."""

    version: int
    phase: str | None
    """None before the first phase has finished."""
    input: Json
    state: Json


class Task:
    """A durable state machine. Each phase gets a `TaskContext`, and returns its next step.

    A phase that is cut off runs again from its last checkpoint. The first one defined is the start. One that
    raises is tried again by the `retry` policy. The tasks that it `uses` are installed with it.
    """

    supervises: ClassVar[bool] = False
    """For a subclass that manages its children's lives. An abort then runs its handler first, to stop them in order."""

    def __init__(
        self,
        name: str,
        *,
        input: Any = Any,
        state: Any = Any,
        result: Any = Any,
        version: int = 1,
        migrate: Callable[[Checkpoint], Checkpoint] | None = None,
        retry: RetryPolicy | None = None,
        uses: Iterable["Task"] = (),
    ) -> None:
        if not isinstance(name, str) or not name.isprintable() or not name or name.startswith("repertory."):
            raise DefinitionError(f'A task needs a name that does not start with "repertory.", not {name!r}.')
        require_number(f"Task {name}: version", version, 1, whole=True)
        self.name, self.version = name, version
        self._migrate = migrate
        self._retry = checked_policy(f"Task {name}", retry)
        self._uses = listed(f"Task {name}: uses", uses)
        self._input: Codec[Any] = Codec(input, f"The input of task {name}")
        self._state: Codec[Any] = Codec(state, f"The state of task {name}")
        self._result: Codec[Any] = ResultCodec(result, f"The result of task {name}")
        self._phases: dict[str, Callable[..., Any]] = {}
        self._on_abort: Callable[..., Any] | None = None

    def phase(self, function: Function) -> Function:
        """Adds a phase under the function's name, which is what a checkpoint stores."""
        _require_parameters(function, 1, "(ctx)")
        if function.__name__ in self._phases:
            raise DefinitionError(f"Task {self.name} has two phases named {function.__name__}. Rename one.")
        self._phases[function.__name__] = function
        return function

    def on_abort(self, function: Function) -> Function:
        """Sets the handler that runs on abort, once all that the task owns has ended. It too may run again."""
        _require_parameters(function, 1, "(ctx)")
        self._on_abort = function
        return function

    async def open(self, harness: Any) -> None:
        """For a subclass: called when a store, or a cluster's partition, is opened to run, before work resumes."""

    def __repr__(self) -> str:
        return f"<Task {self.name!r}>"


class TaskOptions(TypedDict, total=False):
    input: Any
    state: Any
    result: Any
    version: int
    migrate: Callable[[Checkpoint], Checkpoint] | None
    retry: RetryPolicy | None
    uses: Iterable[Task]


@overload
def task(function: Callable[..., Any], /, *, name: str | None = None, **options: Unpack[TaskOptions]) -> Task: ...
@overload
def task(*, name: str | None = None, **options: Unpack[TaskOptions]) -> Callable[[Callable[..., Any]], Task]: ...
def task(
    function: Callable[..., Any] | None = None, /, *, name: str | None = None, **options: Unpack[TaskOptions]
) -> Task | Callable[[Callable[..., Any]], Task]:
    """A task of one phase, from `function(ctx)` or `function(ctx, input)`. What is not a step becomes its result."""
    if unknown := set(options) - set(TaskOptions.__annotations__):
        raise DefinitionError(
            f"@task has no option {min(unknown)}. It has name, {', '.join(TaskOptions.__annotations__)}."
        )

    def define(function: Callable[..., Any]) -> Task:
        if not callable(function):
            raise DefinitionError('@task goes once on a function, with options by keyword, as in @task(name="sync").')
        parameters = list(inspect.signature(function).parameters)
        _require_parameters(function, 2 if len(parameters) > 1 else 1, "(ctx) or (ctx, input)")
        hinted = get_type_hints(function).get(parameters[1], Any) if len(parameters) > 1 else Any
        chosen: TaskOptions = {"input": hinted, **options}
        defined = Task(name or function.__name__, **chosen)

        @defined.phase
        async def run(ctx: Any) -> Transition:
            returned = await call_user_code(function, *(ctx, ctx.input)[: len(parameters)])
            return returned if isinstance(returned, Transition) else Done(returned)

        return defined

    return define if function is None else define(function)


def _require_parameters(function: Callable[..., Any], count: int, shape: str) -> None:
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        raise DefinitionError(f"{getattr(function, '__name__', function)} must be a function of {shape}.") from None
