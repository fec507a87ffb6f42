"""What the kernel asks of a model provider, and the messages that pass between them."""

import base64
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, Self, TypeAlias, TypeVar

from ...storage import Json, RepertoryError
from ..errors import InvalidInput

ThinkingLevel: TypeAlias = Literal["off", "minimal", "low", "medium", "high"]
Form = TypeVar("Form")
Part = TypeVar("Part", bound="Formable")


@dataclass(frozen=True, slots=True)
class Image:
    """A picture for the model, as the bytes of its file."""

    data: bytes = field(repr=False)
    media_type: str = "image/png"


@dataclass(frozen=True, slots=True)
class File:
    """A document for the model, such as a PDF, a text or a recording. One that holds an image goes as an `Image`."""

    data: bytes = field(repr=False)
    media_type: str
    _: KW_ONLY
    name: str | None = None

    @classmethod
    def from_data_url(cls, url: str, *, name: str | None = None) -> Self:
        """From "data:TYPE;base64,DATA", as browsers and APIs write a file."""
        if found := re.fullmatch(r"data:([^;,]*)[^,]*;base64,(.*)", url, re.DOTALL):
            with suppress(ValueError):
                data = base64.b64decode("".join(found[2].split()), validate=True)
                return cls(data, found[1].lower() or "text/plain", name=name)
        raise InvalidInput(f'Give the file itself, as "data:TYPE;base64,DATA", not {url!r:.60}. Nothing is fetched.')

    def data_url(self) -> str:
        """The reverse of `from_data_url`."""
        return f"data:{self.media_type};base64,{base64.b64encode(self.data).decode()}"


@dataclass(frozen=True, slots=True)
class Call:
    """A model's request to run a tool."""

    name: str
    arguments: Mapping[str, Json] | str = field(default_factory=dict)
    """A provider may give the JSON text as it came. In a request's messages it is always a mapping."""
    id: str = ""
    """Set by the kernel, whatever the provider gave: unique in the store, at most 40 of `[A-Za-z0-9_]`."""


class Formable:
    """A part of a request that comes again in the next."""

    __slots__ = ("_forms",)

    def form(self, make: Callable[..., Form], *given: object) -> Form:
        """`make(self, *given)`, such as a provider's encoding of this. Do not change what it returns.

        For the harness's own messages and tools, the last result of each function is kept while `given` stays equal,
        so pass a module's function and not a new lambda. For those that a hook has made, it is made each time.
        """
        forms: dict[object, tuple[object, Form]] | None = getattr(self, "_forms", None)
        if forms is None:
            return make(self, *given)
        if (known := forms.get(make)) is None or known[0] != given:
            known = given, make(self, *given)
            if all(map(_is_settled, given)):
                forms[make] = known
                if isinstance(known[1], Formable) and not _is_settled(known[1]):
                    keeping_forms(known[1])
        return known[1]


def _is_settled(value: object) -> bool:
    return not isinstance(value, Formable) or hasattr(value, "_forms")


def keeping_forms(part: Part) -> Part:
    """Marks a message or a tool of which nothing can change."""
    object.__setattr__(part, "_forms", {})
    return part


@dataclass(frozen=True, slots=True)
class Message(Formable):
    """One message of a model's context."""

    role: Literal["user", "assistant", "tool"]
    text: str = ""
    images: Sequence[Image] = ()
    calls: Sequence[Call] = ()
    thinking: str = ""
    model: str | None = None
    """Of an assistant message: the "provider/model" that wrote it."""
    native: Json = None
    """Of an assistant message: its `Response.native`."""
    call_id: str | None = None
    name: str | None = None
    """Of a tool message: the tool's name."""
    error: str | None = None
    """Of a tool message: the error code, if the call failed."""
    files: Sequence[File] = ()


@dataclass(frozen=True, slots=True)
class ToolSpec(Formable):
    """A tool as a model is told of it."""

    name: str
    description: str
    parameters: Mapping[str, Json]
    """A JSON Schema."""


@dataclass(frozen=True, slots=True)
class Request:
    """One request to a model.

    In `messages`, each call is followed by its one result, in call order; no message is blank; and the last is not the
    assistant's, unless this very model `paused` in it. Two messages of the user, or of the assistant, may be
    neighbours, and a user message may follow a result.
    """

    model: str
    """The name that the provider knows, without the "provider/" in front."""
    messages: Sequence[Message]
    system: str = ""
    """The whole system prompt as it stands now."""
    tools: Sequence[ToolSpec] = ()
    thinking: ThinkingLevel | None = None
    max_tokens: int | None = None
    provider: str = ""
    """The name under which the harness knows the provider."""
    conversation_id: str = ""
    system_history: Sequence[tuple[int, str]] = ()
    """The same prompt as it came about, for providers that take system messages mid-conversation.

    Each item is the index of the message that it stands before, and a text: first the whole prompt, then each change.
    When it is empty, use `system`.
    """
    deferred: Json = None
    """The handle of a `Deferred` reply to poll, in place of a new request."""
    estimated_tokens: int = 0
    """The kernel's estimate of the request's size."""
    temperature: float | None = None
    tool_choice: str | None = None
    """ "auto", "none", "required", or the name of one of `tools`."""
    parallel_calls: bool | None = None
    output_schema: Mapping[str, Json] | None = None
    """What a final answer must fit. The prompt says so too, and the kernel checks it."""
    vendor_fields: Mapping[str, Json] = field(default_factory=dict)
    """The agent's further fields for the body of a request to this model."""
    metadata: Mapping[str, Json] = field(default_factory=dict)
    """The conversation's."""
    has_fallback: bool = False
    """Another model is asked if this request fails, so a provider should rather fail than wait or pass on a refusal."""


@dataclass(frozen=True, slots=True)
class Usage:
    """`input_tokens` includes those read from or written to a cache. `cost` is in US dollars, where it is known."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    cost: float = 0.0
    turns: int = 0
    """Model responses, counted by the kernel."""

    @property
    def tokens(self) -> int:
        """The input and output tokens together."""
        return self.input_tokens + self.output_tokens


@dataclass(frozen=True, slots=True)
class Response:
    """A model's reply to one request."""

    text: str = ""
    calls: Sequence[Call] = ()
    thinking: str = ""
    usage: Usage = Usage()
    native: Json = None
    """What the provider needs to send this message back, such as signatures. Stored as it is."""
    truncated: bool = False
    """The model was stopped by the output limit, by a content filter, or for a reason that is not known."""
    paused: bool = False
    """The server broke off a long turn, and the model goes on when it is sent this message back."""
    keep: bool = False
    """`native` has parts that must go back to the model, even if there is no text and no call."""
    context_tokens: int | None = None
    """The size of the context with this reply, where `usage` is a sum over several passes of the model."""
    model: str | None = None
    """The model that answered, as the server names it."""
    id: str | None = None
    """The server's id for the reply."""
    fell_back: bool = False
    """The server had `model` answer in place of the one that was asked."""

    def __post_init__(self) -> None:
        sound_calls = not self.calls or all(
            isinstance(each, Call) and isinstance(each.name, str) for each in self.calls
        )
        if not (isinstance(self.text, str) and isinstance(self.thinking, str) and sound_calls):
            raise TypeError('A Response has strings for text and thinking ("" for none), and a list of named Calls.')


@dataclass(frozen=True, slots=True)
class Deferred:
    """The reply is not ready. The handle is stored, and comes back as `Request.deferred`, across restarts too."""

    handle: Json
    poll_after: float = 2.0

    def __post_init__(self) -> None:
        if not 0 <= self.poll_after < 1e9:
            raise ValueError(f"poll_after is a number of seconds, not {self.poll_after!r}.")


@dataclass(frozen=True, slots=True)
class ModelInfo:
    """What a provider knows of a model before asking it."""

    context_window: int | None = None
    """In tokens. With None, only an overflow error leads to a compaction."""
    priced: bool = False
    """Whether its replies state their cost."""
    address: str | None = None
    """The URL of its server, for telemetry."""


class ModelError(RepertoryError):
    """A request failed. The message is stored and shown, so it must hold no secret.

    `status` is the server's HTTP status, if it gave one. `usage` is what the failed request was billed for.
    """

    def __init__(
        self,
        message: str,
        *,
        retryable: bool = False,
        retry_after: float | None = None,
        overflow: bool = False,
        status: int | None = None,
        usage: Usage | None = None,
    ) -> None:
        super().__init__(message)
        self.retryable = retryable
        self.retry_after = retry_after
        self.overflow = overflow
        self.status = status
        self.usage = usage or Usage()


class UnknownModel(ModelError):
    """The provider has no such model. The run ends `no_model`."""


Emit: TypeAlias = Callable[[Literal["text", "thinking"], str], None]


class Provider(ABC):
    """A source of model replies. The kernel does the retrying, and stores what is streamed."""

    @abstractmethod
    async def generate(self, request: Request, emit: Emit) -> Response | Deferred:
        """Answers one request, passing text to `emit` as it arrives. Raises `ModelError`."""

    def describe(self, model: str) -> ModelInfo:
        """What is known of a model. Called before every request, so it must be quick."""
        return ModelInfo()

    async def cancel(self, handle: Json) -> None:  # noqa: B027
        """Stops the job behind a `Deferred` reply whose run was aborted. After a crash, it may be called again."""

    async def close(self) -> None:  # noqa: B027
        """Frees connections when the harness closes. The provider may be used again afterwards, on another loop."""
