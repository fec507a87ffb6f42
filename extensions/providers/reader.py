"""What the three protocols' readers share."""

import json
import re
import sys
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Final, Literal

from ...actors import Deferred, Emit, Json, ModelError, Request, Response, Usage
from ...storage import clean_text

Stop = Literal["end", "pause", "length", "window", "refusal", "unknown"]

MAX_REPLY_CHARACTERS: Final = 4_000_000
"""Of text, thinking and arguments together. That is about a million tokens."""

# One table for all protocols, since gateways pass on the words of whichever vendor is behind them.
_STOPS: Final[dict[Stop, re.Pattern[str]]] = {
    "window": re.compile("model_length|context_(window|length)"),
    "length": re.compile("length|max_.*tokens|token_limit|too_many_tool_calls"),
    "refusal": re.compile("refusal|content.filter|safety|recitation|blocklist|prohibited|spii|sensitive|guardrail"),
    "pause": re.compile("^(pause_turn|compaction)$"),
    "end": re.compile(
        r"^(finish_reason_)?(stop(ped|_?(sequence|string|word|token)s?)?|end(ed|_?(of_?)?(turn|text|sequence))?"
        r"|eos(_?token)?|completed?|finish(ed)?|(tool|function)(_?(call|use))?s?|done|normal|null|none|)$"
    ),
}
_BYTES_PER_TOKEN: Final = 4
_USAGE_GROUPS: Final = ("prompt_tokens_details", "prompt_token_details", "input_tokens_details")
_CACHE_READS: Final = (
    "cached_tokens",
    "cache_read_input_tokens",
    "cache_read_tokens",
    "prompt_cache_hit_tokens",
    "num_cached_tokens",
    "cached_prompt_tokens",
    "cached_content_token_count",
)
_CACHE_WRITES: Final = ("cache_write_tokens", "cache_creation_input_tokens", "cache_creation_tokens")


class Reader(ABC):
    """Builds one reply from its events."""

    closed_by_done = False
    """The protocol has no closing event of its own, so `[DONE]` completes a reply."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self.progress = 0
        """Grows with what is added to the reply, by its characters, and not with keep-alives."""
        self.mid_text = False
        """The last thing added was text. A model may fall silent to think anywhere but there."""
        self.complete = False
        """The reply is whole, though usage or an error may still follow."""
        self.ended = False
        """Nothing more is to come."""
        self.refused = False
        """The model or a filter declined, whatever text there is."""
        self.looped = False
        """The server ran tools of its own, so the usage is a sum over several passes."""

    @abstractmethod
    def feed(self, event: Json) -> None: ...

    @abstractmethod
    def reply(self) -> Response | Deferred: ...

    def advance(self, characters: int = 1) -> None:
        self.progress, self.mid_text = self.progress + characters, False
        if self.progress > MAX_REPLY_CHARACTERS:
            raise too_large(f"The reply has more than {MAX_REPLY_CHARACTERS:,} characters")

    def show(self, kind: Literal["text", "thinking"], text: str | None) -> str:
        if text:
            self.advance(len(text))
            self.mid_text = kind == "text" and not text.isspace()
            self._emit(kind, text)
        return text or ""

    def finished(self, reply: Response, stop: Stop, explanation: str = "") -> Response:
        """The reply as its reason for stopping leaves it."""
        self.refused = self.refused or stop == "refusal"
        said = bool(reply.text.strip())
        if stop == "refusal" and (reply.calls or not said):
            raise refusal(reply.usage, explanation)
        if stop == "window" and not (reply.calls or said):
            raise ModelError("The context window was full before the model could answer.", overflow=True)
        if stop == "unknown" and not (reply.calls or said or reply.keep):
            raise ModelError(
                "The model stopped for an unknown reason, with no answer.", retryable=True, usage=reply.usage
            )
        return replace(
            reply,
            text=clean_text(reply.text),
            thinking=clean_text(reply.thinking),
            calls=[call if str(call.arguments).strip() else replace(call, arguments={}) for call in reply.calls],
            native={**reply.native, "vendor_parts": True, "textless": not said} if reply.keep else reply.native,
            truncated=stop not in ("end", "pause"),
            paused=stop == "pause",
        )


def stop_for(reason: str) -> Stop:
    """What a server's reason for stopping means."""
    return next((stop for stop, words in _STOPS.items() if words.search(reason.lower())), "unknown")


def too_large(what: str) -> ModelError:
    return ModelError(f"{what}, which is past the limit. Check that the server follows max_tokens.")


def spliced() -> ModelError:
    return ModelError("The server began a second reply in the middle of the first.", retryable=True)


def refusal(usage: Usage | None, explanation: str = "") -> ModelError:
    said = f"The model or its content filter refused to answer. Reword the request. {explanation}"
    return ModelError(said.strip(), usage=usage)


def name_in(event: Json, field: str) -> str | None:
    return value[:200] if isinstance(value := event.get(field), str) and value else None


def argument_text(arguments: Json) -> str:
    """Some servers send the arguments as an object where the protocol has text."""
    if arguments is None or isinstance(arguments, str):
        return arguments or ""
    return json.dumps(arguments)


def figure(usage: Json, *path: str) -> float:
    """A number in a usage report, or 0. A garbled report must not cost the reply that it came with."""
    for name in path:
        if not isinstance(usage, dict) or (usage := usage.get(name)) is None:
            return 0.0
    try:
        return number if 0 <= (number := float(usage)) < 2**53 else 0.0
    except (TypeError, ValueError, OverflowError):
        return 0.0


def tokens(usage: Json, *path: str) -> int:
    return int(figure(usage, *path))


def reported_or_estimated(reply: Response, request: Request) -> Usage:
    """No budget would ever stop a server that reports no usage."""
    if reply.usage.tokens or not request.estimated_tokens:
        return reply.usage
    written = "".join([reply.text, reply.thinking, *(str(call.arguments) for call in reply.calls)]).encode(
        errors="replace"
    )
    return replace(reply.usage, input_tokens=request.estimated_tokens, output_tokens=len(written) // _BYTES_PER_TOKEN)


def context_after(request: Request, reply: Response) -> int:
    """An estimate, for a reply whose usage counts the context once for each pass."""
    added = reply.usage.output_tokens + len(str(reply.native.get("parts", ""))) // _BYTES_PER_TOKEN
    return min(request.estimated_tokens + added, reply.usage.tokens or sys.maxsize)


def reported_cost(usage: Json) -> float:
    """With the customer's own key, OpenRouter's `cost` is only its fee, and the vendor bills the rest."""
    own_key = isinstance(usage, dict) and usage.get("is_byok")
    return figure(usage, "cost") + (figure(usage, "cost_details", "upstream_inference_cost") if own_key else 0)


def openai_usage(usage: Json) -> Usage:
    """Both of OpenAI's protocols, in the spellings of their many servers."""
    fields = usage if isinstance(usage, dict) else {}
    groups = [each for each in (fields, *map(fields.get, _USAGE_GROUPS)) if isinstance(each, dict)]
    read, written = (
        max((tokens(group, name) for group in groups for name in names if name in group), default=0)
        for names in (_CACHE_READS, _CACHE_WRITES)
    )
    given = tokens(usage, "prompt_tokens") or tokens(usage, "input_tokens")
    output = tokens(usage, "completion_tokens") or tokens(usage, "output_tokens")
    # Some servers count reasoning, and some gateways cached input, only in the total.
    rest = max(0, tokens(usage, "total_tokens") - given - output)
    if rest == read + written or not given:
        return Usage(given + rest, output, read, written, reported_cost(usage))
    return Usage(given, output + rest, read, written, reported_cost(usage))
