"""The agent that a conversation stores, and when its history is summarized."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any, Protocol, get_args

from ...storage import Json
from ...storage.values import freeze
from ..errors import InvalidInput
from .answers import schema_of
from .checks import require_number, require_share
from .model import ThinkingLevel


class Named(Protocol):
    @property
    def name(self) -> str: ...


@dataclass(frozen=True, slots=True, kw_only=True)
class Budget:
    """What a conversation and its subagents may use over their whole life. It is checked before each request."""

    tokens: int | None = None
    cost: float | None = None
    """In US dollars."""
    turns: int | None = None

    def __post_init__(self) -> None:
        for each in fields(self):
            require_number(f"Budget.{each.name}", getattr(self, each.name), 0, optional=True)


@dataclass(frozen=True, slots=True)
class Agent:
    """What a conversation talks to. Only names are stored. A field left None follows the harness's default agent."""

    model: str | Sequence[str] | None = None
    """ "provider/model", or a list of them: when one fails or refuses, the next is asked."""
    instructions: str | None = None
    thinking: ThinkingLevel | None = None
    extensions: Sequence[str | Named] | None = None
    """In the order of their hooks and sections. By default, all that are installed."""
    tools: Sequence[str | Named] | None = None
    """By default, all that its extensions have."""
    directory: str | None = None
    max_turns: int | None = None
    """Model responses in one run."""
    max_tokens: int | None = None
    """Output tokens in one response."""
    budget: Budget | None = None
    output: type[Any] | Mapping[str, Json] | None = None
    """A pydantic model, a dataclass or a JSON Schema that every final answer must fit."""
    temperature: float | None = None
    tool_choice: str | None = None
    """ "auto", "none", "required" or a tool's name. The last two hold only for a run's first response."""
    parallel_calls: bool | None = None
    """False asks the model for at most one call in a response."""
    vendor_fields: Mapping[str, Mapping[str, Json]] | None = None
    """Further fields of a request's body, by the "provider" or "provider/model" that they are for."""
    summary_model: str | Sequence[str] | None = None
    """What writes the summaries of compactions. By default, `model`."""

    def __post_init__(self) -> None:
        for name in ("model", "summary_model"):
            if (chosen := getattr(self, name)) is not None:
                object.__setattr__(self, name, _checked_models(chosen))
        self._check_settings()
        if self.thinking is not None and self.thinking not in get_args(ThinkingLevel):
            raise InvalidInput(f"{self.thinking!r} is no thinking level. Use {', '.join(get_args(ThinkingLevel))}.")
        if not isinstance(self.instructions, str | None):
            raise InvalidInput(f"Agent.instructions must be a string, not {type(self.instructions).__name__}.")
        if not isinstance(self.budget, Budget | None):
            raise InvalidInput("Agent.budget must be a Budget, as in Budget(tokens=100_000).")
        require_number("Agent.max_turns", self.max_turns, 1, whole=True, optional=True)
        require_number("Agent.max_tokens", self.max_tokens, 1, whole=True, optional=True)
        if not isinstance(self.output, Mapping | None):
            schema_of(self.output)
        if self.directory is not None:
            object.__setattr__(self, "directory", str(self.directory))
        for selection in ("extensions", "tools"):
            if (chosen := getattr(self, selection)) is not None:
                object.__setattr__(self, selection, _names(selection, chosen))

    def _check_settings(self) -> None:
        require_number("Agent.temperature", self.temperature, 0, optional=True)
        if not isinstance(self.tool_choice, str | None) or self.tool_choice == "":
            raise InvalidInput(
                f'Agent.tool_choice is "auto", "none", "required" or a tool\'s name, not {self.tool_choice!r:.80}.'
            )
        if not isinstance(self.parallel_calls, bool | None):
            raise InvalidInput(f"Agent.parallel_calls is True or False, not {self.parallel_calls!r:.80}.")
        given = {} if self.vendor_fields is None else self.vendor_fields
        if not (isinstance(given, Mapping) and all(isinstance(each, Mapping) for each in given.values())):
            raise InvalidInput(
                'Agent.vendor_fields names the provider that its fields are for, as in {"openai": {"top_p": 0.9}}.'
            )

    def to_data(self) -> Mapping[str, Json]:
        """The fields that are set, as they are stored."""
        data = {each.name: value for each in fields(self) if (value := getattr(self, each.name)) is not None}
        if self.budget is not None:
            data["budget"] = asdict(self.budget)
        if self.output is not None:
            data["output"] = schema_of(self.output)
        stored: Mapping[str, Json] = freeze(data, "The agent")
        return stored

    @classmethod
    def from_data(cls, data: Mapping[str, Json]) -> "Agent":
        """Builds an agent from the JSON data that `to_data` returns."""
        return cls(**{**data, "budget": Budget(**data["budget"]) if data.get("budget") else None})


def models_in(choice: str | Sequence[str] | None) -> Sequence[str]:
    return (choice,) if isinstance(choice, str) else choice or ()


def _checked_models(choice: object) -> str | Sequence[str]:
    several = tuple(choice) if isinstance(choice, list | tuple) and choice else (choice,)
    for each in several:
        if not (isinstance(each, str) and all(each.partition("/"))):
            raise InvalidInput(f'A model is named "provider/model", as in "local/smollm2", and not {each!r:.200}.')
    return choice if isinstance(choice, str) else several


def _names(selection: str, chosen: Sequence[str | Named]) -> tuple[str, ...]:
    if isinstance(chosen, str) or not isinstance(chosen, Iterable):
        name = getattr(chosen, "name", chosen)
        raise InvalidInput(f"Agent.{selection} is a list of names. Write {selection}=[{name!r}].")
    names = tuple(getattr(each, "name", each) for each in chosen)
    if not all(isinstance(name, str) for name in names):
        raise InvalidInput(f"Agent.{selection} takes names, or the {selection} themselves, and got {chosen!r}.")
    return tuple(map(str, names))


@dataclass(frozen=True, slots=True, kw_only=True)
class CompactionPolicy:
    """When older messages give way to a summary. Shares are of the model's context window."""

    automatic: bool = True
    background_at: float = 0.7
    """From here, a summary is written while the conversation goes on."""
    blocking_at: float = 0.9
    """From here, the next request waits for one."""
    keep_tokens: int = 20_000
    """Recent messages that stay as they are: at most a quarter of the window, and at least the newest message."""

    def __post_init__(self) -> None:
        require_number("CompactionPolicy.keep_tokens", self.keep_tokens, 0)
        for name in ("background_at", "blocking_at"):
            require_share(f"CompactionPolicy.{name}", getattr(self, name))
