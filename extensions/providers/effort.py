"""The reasoning effort to ask for in OpenAI's two protocols, whose models each take a different set."""

import re
from collections.abc import Iterator, Set
from typing import Final

from ...actors import Request
from .failures import Rejection

_NEAREST: Final = {
    None: (),
    "off": ("none", "minimal", "low"),
    "minimal": ("minimal", "low"),
    "low": ("low",),
    "medium": ("medium",),
    "high": ("high",),
}


def effort(request: Request, workarounds: Set[str]) -> str | None:
    """The nearest effort that the model has not refused, or None to leave the choice to it."""
    return next((level for level in _NEAREST[request.thinking] if f"no_effort_{level}" not in workarounds), None)


def effort_remedies(request: Request, rejection: Rejection) -> Iterator[str]:
    if re.search(r"reasoning.effort|does not support thinking", rejection.evidence, re.IGNORECASE):
        yield from (f"no_effort_{level}" for level in _NEAREST[request.thinking])
