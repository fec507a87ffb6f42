"""What the three protocols' readers share."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Final, Literal

from ...actors import Call, Deferred, Emit, Json, ModelError, Response, Usage
from ...storage import clean_text

Stop = Literal["end", "length", "window", "refusal"]

# One table for all protocols, since gateways pass on the words of whichever vendor is behind them.
_STOPS: Final[dict[Stop, re.Pattern[str]]] = {
    "window": re.compile("model_length|context_(window|length)"),
    "length": re.compile("length|max_.*tokens|token_limit|pause_turn|too_many_tool_calls"),
    "refusal": re.compile("refusal|content.filter|safety|recitation|blocklist|prohibited|spii|sensitive|guardrail"),
}


class Reader(ABC):
    """Builds one reply from its events."""

    closed_by_done = False
    """The protocol has no closing event of its own, so `[DONE]` completes a reply."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self.progress = 0
        """Grows with each event that adds to the reply, and not with keep-alives."""
        self.complete = False
        """The reply is whole, though usage or an error may still follow."""
        self.ended = False
        """Nothing more is to come."""
        self.refused = False
        """The model or a filter declined, whatever text there is."""

    @abstractmethod
    def feed(self, event: Json) -> None: ...

    @abstractmethod
    def reply(self) -> Response | Deferred: ...

    def show(self, kind: Literal["text", "thinking"], text: str | None) -> str:
        if text:
            self.progress += 1
            self._emit(kind, text)
        return text or ""


def stop_for(reason: str) -> Stop:
    """What a server's reason for stopping means."""
    return next((stop for stop, words in _STOPS.items() if words.search(reason.lower())), "end")


def argument_text(arguments: Json) -> str:
    """Some servers send the arguments as an object where the protocol has text."""
    if arguments is None or isinstance(arguments, str):
        return arguments or ""
    return json.dumps(arguments)


def figure(usage: Json, *path: str) -> float:
    """A number in a usage report, or 0. A garbled report must not cost the reply that it came with."""
    for name in path:
        usage = usage.get(name) if isinstance(usage, dict) else None
    try:
        return number if 0 <= (number := float(usage)) < 2**53 else 0.0
    except (TypeError, ValueError, OverflowError):
        return 0.0


def tokens(usage: Json, *path: str) -> int:
    return int(figure(usage, *path))


def reported_cost(usage: Json) -> float:
    """With the customer's own key, OpenRouter's `cost` is only its fee, and the vendor bills the rest."""
    own_key = isinstance(usage, dict) and usage.get("is_byok")
    return figure(usage, "cost") + (figure(usage, "cost_details", "upstream_inference_cost") if own_key else 0)


def refusal(usage: Usage | None, explanation: str = "") -> ModelError:
    said = f"The model or its content filter refused to answer. Reword the request. {explanation}"
    return ModelError(said.strip(), usage=usage)


def response(
    *, text: str, thinking: str, calls: Sequence[Call], usage: Usage, native: Json, stop: Stop, explanation: str = ""
) -> Response:
    if stop == "refusal" and (calls or not text.strip()):
        raise refusal(usage, explanation)
    if stop == "window" and not (calls or text.strip()):
        raise ModelError("The context window was full before the model could answer.", overflow=True)
    whole = [call if str(call.arguments).strip() else replace(call, arguments={}) for call in calls]
    return Response(clean_text(text), whole, clean_text(thinking), usage, native, truncated=stop != "end")
