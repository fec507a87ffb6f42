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

_OVERFLOW: Final = re.compile(
    r"context_length_exceeded|exceed_context_size_error|request_too_large|exceeds the context window"
    r"|prompt (is )?too long|input is too long|exceed context limit|max(imum)? context length|maximum prompt length"
    r"|exceeds the available context size|context size has been exceeded|reduce the length of the messages"
    r"|exceeds the maximum number of tokens allowed|greater than the context length|exceeded model token limit",
    re.IGNORECASE,
)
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
        super().__init__(": ".join(messages) or (json.dumps(body, ensure_ascii=False) if body else "No reason given"))

        self.status: int = status or _status_of(codes)
        self.evidence = " ".join([str(self), *codes, *(str(error.get("param") or "") for error in errors)])
        self.overflow = self.status == 413 or bool(_OVERFLOW.search(self.evidence))
        self.no_such_model = self.status in (400, 404) and bool(_NO_SUCH_MODEL.search(self.evidence))
        self.retry_after = _delay(headers, errors)
        if self.overflow or any(map(_OUT_OF_CREDIT.fullmatch, codes)):
            self.retryable = False
        elif (verdict := headers.get("x-should-retry")) in ("true", "false"):
            self.retryable = verdict == "true"
        elif self.status == 402:
            self.retryable = self.retry_after is not None
        else:
            self.retryable = self.status in (408, 409, 429) or self.status >= 500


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
