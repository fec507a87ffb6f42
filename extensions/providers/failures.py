"""Decides what a server's error means: an overflow, a reason to retry, or a reason to stop."""

import json
import math
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Final

from ...actors import Json, ModelError
from .events import json_or_text

_LONGEST_READ: Final = 4000
_OVERFLOW: Final = re.compile(
    r"context_length_exceeded|exceed_context_size_error|request_too_large|exceeds the context window"
    r"|prompt (is )?too long|input is too long|exceed context limit|max(imum)? context length|maximum prompt length"
    r"|exceeds the available context size|context size has been exceeded|reduce the length of the messages"
    r"|exceeds the maximum number of tokens allowed|greater than the context length|exceeded model token limit"
    r"|request too large for|max_tokens must be at least 1, got -",
    re.IGNORECASE,
)
# Any other server's overflow: a refusal that speaks of the input's size and of an excess, and of nothing else.
_INPUT_SIZE: Final = re.compile(
    r"\b(inputs?|prompt|context|conversation|sequence|messages?|history|text|total)\b.{0,40}\b(length|tokens?|window)"
    r"|(input|prompt|context|conversation|history) (is )?too long"
    r"|\btokens?\b.{0,40}\b(inputs?|prompt|context|request|messages?)\b|\btoken (count|limit)|too many tokens"
    r"|context size|n_ctx|max_(seq|model)_len|上下文|长度|[超过]长",
    re.IGNORECASE,
)
_EXCESS: Final = re.compile(
    r"exceed|too (long|large|many)|(longer|larger|greater|more|less|fewer) than|range of|must be <|at most|overflow"
    r"|limit|maximum|up to \d|\bbut\b.{0,30}context|超|过长",
    re.IGNORECASE,
)
_OTHER_LIMIT: Final = re.compile(r"rate.limit|per (min|day)|quota|budget", re.IGNORECASE)
# A part of the request has limits of its own, but none in tokens. An overflow may name it among what it counted.
_ONE_PART: Final = re.compile(r"image|\bpdf|\btool|array|schema", re.IGNORECASE)
_IN_TOKENS: Final = re.compile(r"\btokens\b|context (length|size|window)", re.IGNORECASE)
_OWN_OUTPUT: Final = re.compile(
    r"tool_use_failed|output_parse_failed|json_validate_failed|failed to call a function|tool call validation failed"
    r"|(parse|parsing) tool call|malformed_function_call|model produced invalid",
    re.IGNORECASE,
)
"""The server refuses what the model wrote, and another try may go better."""
# llama.cpp answers 500 to an image, a file or a turn that the model cannot take.
_UNSUPPORTED: Final = re.compile("not supported|unsupported content|must alternate|after role")
_TRY_AGAIN: Final = re.compile(
    r"(?:try again|retry) (?:in|after) ((?:\d[\d.]{0,9} ?[a-z]{1,12} ?){1,3})", re.IGNORECASE
)
_SECONDS: Final = {"ms": 0.001, "milli": 0.001, "s": 1, "m": 60, "h": 3600}
# Matched against codes only: the text of a passing throttle may speak of billing and quotas too.
_OUT_OF_CREDIT: Final = re.compile(
    r"insufficient_quota|credit_balance_exhausted|\w*spend_limit_exceeded|enforced_spend_limit_reached"
)
_NO_SUCH_MODEL: Final = re.compile(
    r"model_not_found|DeploymentNotFound|not a valid model|(invalid|unknown) model\b|model not exist|^model: "
    r"|\bmodels?[ /]\S+ (is |was )?(not found|does not exist)",
    re.IGNORECASE,
)
_STATUS_OF_CODE: Final = {
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    "data_residency_mismatch": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "too_many_requests": 429,
    "RESOURCE_EXHAUSTED": 429,
}
_REFUSED_CONTENT: Final = re.compile(r"policy|content_filter|image")


class EmptyReply(ModelError):
    def __init__(self) -> None:
        super().__init__("The reply was empty. If it always is, the server may speak another protocol.", retryable=True)


class Rejection(ModelError):
    """An error that the server sent. Its text may hold the key, so it never leaves this package as it is."""

    def __init__(self, body: Json, status: int | None = None, headers: Mapping[str, str] | None = None) -> None:
        """`status` is None for an error inside a stream, whose status is then read from its codes."""
        headers = headers or {}
        errors = list(_nested_errors(body))
        codes = [
            str(error[key]) for error in errors for key in ("code", "error_code", "type", "status") if key in error
        ]
        messages = dict.fromkeys(str(error["message"]) for error in errors if error.get("message"))
        said = ": ".join(messages) or (json.dumps(body, ensure_ascii=False) if body else "No reason given")
        super().__init__(said[:_LONGEST_READ])

        self.status: int = status or _status_of(codes)
        self.evidence = " ".join([str(self), *codes, *(str(error.get("param") or "") for error in errors)])
        self.overflow = self.status == 413 or bool(_OVERFLOW.search(self.evidence))
        self.overflow |= (status is None or self.status in (400, 422, 500)) and _says_too_long(str(self))
        own_output = bool(_OWN_OUTPUT.search(self.evidence))
        self.blames_request = not own_output and (
            self.status in (400, 404, 415, 422) or bool(_UNSUPPORTED.search(self.evidence))
        )
        self.refuses_file = False
        """It is about a file of the input that is being answered."""
        self.no_such_model = self.status in (400, 404) and bool(_NO_SUCH_MODEL.search(self.evidence))
        asked = _delay(headers, errors)
        self.retry_after = asked or _delay_in(str(self)) or asked
        if self.overflow or any(map(_OUT_OF_CREDIT.fullmatch, codes)):
            self.retryable = False
        elif (verdict := headers.get("x-should-retry")) in ("true", "false"):
            self.retryable = verdict == "true"
        elif self.status == 402:
            self.retryable = self.retry_after is not None
        else:
            self.retryable = own_output or self.status in (408, 409, 429) or self.status >= 500


def _says_too_long(said: str) -> bool:
    if _OTHER_LIMIT.search(said) or (_ONE_PART.search(said) and not _IN_TOKENS.search(said)):
        return False
    return bool(_INPUT_SIZE.search(said) and _EXCESS.search(said))


def _delay_in(said: str) -> float | None:
    """As in "try again in 45s", "in 1m30.5s" or "retry after 20 seconds"."""
    found = _TRY_AGAIN.search(said)
    spans = re.findall(r"(\d+(?:\.\d+)?) ?(ms|milli|s|m|h)", found[1].lower()) if found else ()
    return sum(float(number) * _SECONDS[unit] for number, unit in spans) or None


def _nested_errors(body: Json) -> Iterator[Mapping[str, Json]]:
    """The error objects in a body, outermost first. Gateways wrap their upstream's error, as text."""
    if isinstance(body, list):
        for item in body:
            yield from _nested_errors(item)
    elif isinstance(body, dict):
        yield body
        for key in ("error", "details"):
            yield from _nested_errors(body.get(key))
        if isinstance(metadata := body.get("metadata"), dict) and (raw := metadata.get("raw")):
            yield from _nested_errors(json_or_text(raw) if isinstance(raw, str) else raw)
    elif isinstance(body, str):
        yield {"message": body}


def _status_of(codes: list[str]) -> int:
    for code in codes:
        if re.fullmatch(r"[45]\d\d", code):
            return int(code)
        if code in _STATUS_OF_CODE:
            return _STATUS_OF_CODE[code]
        if _REFUSED_CONTENT.search(code):
            return 400
    return 500


def _delay(headers: Mapping[str, str], errors: Iterable[Mapping[str, Json]]) -> float | None:
    after = headers.get("retry-after", "")
    in_body = (str(error["retryDelay"]).removesuffix("s") for error in errors if "retryDelay" in error)
    for text, unit in ((headers.get("retry-after-ms", ""), 0.001), (after, 1), (next(in_body, ""), 1)):
        with suppress(ValueError):
            if 0 <= (seconds := float(text) * unit) < math.inf:
                return seconds
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(after).timestamp() - time.time())
    return None
