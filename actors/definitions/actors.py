"""Definitions of users' own actors."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, ClassVar, Generic, get_args, get_origin, get_type_hints, overload

from typing_extensions import TypeVar

from ...storage import Json
from ..errors import DefinitionError, InvalidInput
from .documents import Document
from .retries import RetryPolicy, checked_policy
from .typed import Codec, ResultCodec

State = TypeVar("State", default=dict[str, Any])
Method = TypeVar("Method", bound=Callable[..., Any])


@overload
def handler(method: Method, /) -> Method: ...
@overload
def handler(*, retry: RetryPolicy | None = None) -> Callable[[Method], Method]: ...
def handler(method: Any = None, /, *, retry: RetryPolicy | None = None) -> Any:
    """Makes a method of an `Actor` one that takes messages. Its type hints say how arguments and replies are stored."""

    def mark(method: Any) -> Any:
        if not inspect.isfunction(method):
            raise DefinitionError("@handler goes on a method, with options by keyword, as in @handler(retry=...).")
        vars(method)["_handler_retry"] = checked_policy(f"Handler {method.__name__}", retry)
        return method

    return mark if method is None else mark(method)


def is_handler(member: object) -> bool:
    return inspect.isfunction(member) and "_handler_retry" in vars(member)


class Handler:
    """A handler's method, and how its arguments and its reply are stored."""

    def __init__(self, actor: type["Actor[Any]"], name: str, method: Callable[..., Any]) -> None:
        self.name, self.method, self._what = name, method, f"{actor._name}.{name}"
        self.retry: RetryPolicy | None = vars(method)["_handler_retry"] or actor._retry
        try:
            self.hints = get_type_hints(method, localns={actor.__name__: actor}, include_extras=True)
        except (NameError, TypeError) as error:
            raise DefinitionError(f"The type hints of {self._what} cannot be read ({error}).") from None
        parameters = list(inspect.signature(method).parameters.values())[1:]
        if any(each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY) for each in parameters):
            raise DefinitionError(f"{self._what}: arguments are stored by name, so each parameter must be a named one.")
        self.signature = inspect.Signature(parameters)
        self._codecs: dict[str, Codec[Any]] = {
            each.name: Codec(self.hints.get(each.name, Any), f"The argument {each.name} of {self._what}")
            for each in parameters
        }
        self.reply = ResultCodec(self.hints.get("return", Any), f"The reply of {self._what}")

    def dump(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Json]:
        try:
            names = _filled_parameters(self, len(args), *kwargs)
        except TypeError as error:
            raise InvalidInput(f"{self._what}{self.signature} cannot take these arguments: {error}.") from None
        given = dict(zip(names, args, strict=False), **kwargs)
        return {name: self._codecs[name].dump(given[name]) for name in names}

    def load(self, arguments: Mapping[str, Json]) -> dict[str, Any]:
        try:
            _filled_parameters(self, 0, *arguments)
        except TypeError as error:
            raise DefinitionError(f"{self._what} no longer takes the message's arguments: {error}.") from None
        return {name: self._codecs[name].load(value) for name, value in arguments.items()}


@lru_cache(1024)
def _filled_parameters(handler: Handler, positional: int, *named: str) -> Sequence[str]:
    """The parameters that a call of this shape fills, in their order."""
    return tuple(handler.signature.bind(*range(positional), **dict.fromkeys(named)).arguments)


class Actor(Generic[State]):
    """Subclass this for an object with stored state, of which there is one for each key.

    It handles one message at a time. A handler's new state, its reply and the messages that it tells are one commit,
    and a handler that raises leaves none of them.

        class Account(Actor[Balance]):
            @handler
            async def deposit(self, cents: int) -> int:
                self.state.cents += cents
                return self.state.cents

    Options follow the base class, as in `class Account(Actor[Balance], version=2, migrate=from_one)`:

        name: What the store calls it. By default, the class's name.
        initial: Gives the first state. By default, the state's type called with no arguments.
        version, migrate: As for a `Document`. `migrate(data, version)` gives today's data for an older version's.
        retry: The `RetryPolicy` of the handlers that have none of their own.
    """

    state: State
    """A private copy, to change in place or to replace."""
    key: str
    ctx: Any
    """The handler's `TaskContext`."""

    _name: ClassVar[str]
    _type: ClassVar[Any] = dict[str, Any]
    _retry: ClassVar[RetryPolicy | None] = None
    _document: ClassVar[Document[Any]]
    _handlers: ClassVar[Mapping[str, Handler]]

    def __init_subclass__(
        cls,
        *,
        name: str | None = None,
        initial: Callable[[], Any] | None = None,
        version: int = 1,
        migrate: Callable[[Json, int], Json] | None = None,
        retry: RetryPolicy | None = None,
    ) -> None:
        super().__init_subclass__()
        cls._name = cls.__name__ if name is None else name
        if not (isinstance(cls._name, str) and cls._name.isidentifier()):
            raise DefinitionError(f"An actor's name is written as a class's is, and not as {name!r}.")
        for base in vars(cls).get("__orig_bases__", ()):
            if get_origin(base) is Actor:
                (cls._type,) = get_args(base)
        cls._retry = checked_policy(f"Actor {cls._name}", retry) or cls._retry
        cls._document = Document(cls._name, cls._type, scope="task", initial=initial, version=version, migrate=migrate)
        cls._handlers = {each: Handler(cls, each, method) for each, method in inspect.getmembers(cls, is_handler)}

    @classmethod
    def _handler(cls, wanted: Callable[..., Any] | str) -> Handler:
        name = wanted if isinstance(wanted, str) else getattr(wanted, "__name__", "")
        if name not in cls._handlers or not (isinstance(wanted, str) or cls._inherits(wanted)):
            offered = ", ".join(cls._handlers) or "none"
            raise InvalidInput(
                f"{wanted!r:.80} is no handler of {cls._name}. Its methods with @handler are: {offered}."
            )
        return cls._handlers[name]

    @classmethod
    def _inherits(cls, method: Callable[..., Any]) -> bool:
        return any(vars(each).get(method.__name__) is method for each in cls.__mro__)
