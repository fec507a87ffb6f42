"""Where a step of today differs from the recorded one, in words."""

import hashlib
import json
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Final

from ....actors import InvalidInput
from .steps import Step, attachments_of, kind_of

_IDS: Final = r"\b(?:call_|[cest])\d{1,5}(?:_[1-9a-f][0-9a-f]+){1,2}\b"
_SHOWN: Final = 300
_SHOWN_BEFORE: Final = 80
_WORDED_BY_THE_HARNESS: Final = ("invalid_arguments", "tool_unavailable")
_SPEAKERS: Final = {"model": "The model answers", "reset": "The context is reset", "handoff": "The context is reset"}


@dataclass(frozen=True, slots=True)
class Mismatch:
    what: str
    recorded: str
    today: str
    advice: str = ""
    interrupted: bool = False
    """Today's call was cut off."""

    def lines(self) -> list[str]:
        """Long texts are shown from just before the first character that differs."""
        pairs = takewhile(lambda pair: pair[0] == pair[1], zip(self.recorded, self.today, strict=False))
        is_long = max(len(self.recorded), len(self.today)) > _SHOWN
        start = max(0, sum(1 for _ in pairs) - _SHOWN_BEFORE) if is_long else 0
        shown = [f"  Recorded: {excerpt(self.recorded, start)}", f"  Today:    {excerpt(self.today, start)}"]
        return [*shown, *filter(None, [self.advice])]


def excerpt(text: str, start: int = 0, length: int = _SHOWN) -> str:
    """On one line, with nothing that would drive a terminal."""
    part = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text[start : start + length])
    return "…" * (start > 0) + part + "…" * (len(text) > start + length)


def call_text(call: Step) -> str:
    given = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in call["arguments"].items())
    return f"{call['name']}({', '.join(given)})"


def summary(step: Step) -> str:
    kind, calls = kind_of(step), map(call_text, step.get("calls", ()))
    said = " ".join(filter(None, [step[kind], *calls, *_files(step)]))
    return f"{_SPEAKERS.get(kind, 'The model is told')}: {said}"


def is_cut_off(call: Step) -> bool:
    """It never came to an end of its own, so there is nothing to hold today's against."""
    return "result" not in call or call.get("error") == "aborted"


def holding(call: Step) -> str:
    return "It waits for approval." if "approval" in call else "Nobody is asked."


def result_text(call: Step) -> str:
    code = f"[{call['error']}]" if "error" in call else ""
    return " ".join(filter(None, [code, call["result"], *_files(call)]))


def _files(step: Step) -> Iterator[str]:
    for each in attachments_of(step):
        name, digest = getattr(each, "name", None) or "", hashlib.sha256(each.data).hexdigest()[:8]
        yield f"[{name} {each.media_type}, {len(each.data):,} bytes, {digest}]".replace("[ ", "[")


class Comparison:
    """`ignore` has patterns for text that may differ. With None for `loose_sections`, no prompt is compared."""

    def __init__(self, ignore: Iterable[str], loose_sections: Collection[str] | None) -> None:
        try:
            self._patterns = [re.compile(each) for each in (_IDS, *ignore)]
        except re.error as error:
            raise InvalidInput(f"ignore= takes regular expressions, and {error.pattern!r} is none: {error}.") from None
        self._loose_sections = loose_sections

    def masked(self, text: str) -> str:
        for pattern in self._patterns:
            text = pattern.sub("<any>", text)
        return text

    def of_steps(self, recorded: Step, today: Step) -> Iterator[Mismatch]:
        """Up to the calls that a response makes."""
        if self._loose_sections is not None and "model" in recorded and "model" in today:
            then, now = recorded.get("prompt", {}), today.get("prompt", {})
            for name in sorted((then.keys() | now.keys()) - {*self._loose_sections}):
                texts = [each.get(name, "(Not added or changed here.)") or "(Removed.)" for each in (then, now)]
                advice = "If that is meant, pass ignore_prompt=True, or a pattern in ignore= for a part that varies."
                yield from self._of_texts(f"the section {excerpt(name)} of the system prompt", *texts, advice=advice)
        yield from self._of_texts("the next step", summary(recorded), summary(today))
        yield from self._of_texts("the model's thinking", recorded.get("thinking", ""), today.get("thinking", ""))

    def of_calls(self, recorded: Step, today: Step, *, began: bool, is_stored: bool) -> Iterator[Mismatch]:
        """As far as today's call has come. `is_stored` says that it was given the recorded result."""
        if is_cut_off(recorded):
            return
        call = excerpt(call_text(recorded), length=120)
        error = today.get("error")
        if "result" in today and not is_stored and not recorded.get("error") == error in _WORDED_BY_THE_HARNESS:
            ran = error not in ("blocked", *_WORDED_BY_THE_HARNESS)
            advice = f"If its result depends on when or where it runs, pass stored=[{recorded['name']!r}]." * ran
            texts = result_text(recorded), result_text(today)
            for each in self._of_texts(f"the result of {call}", *texts, advice=advice):
                yield replace(each, interrupted=error == "interrupted")
        if began or "result" in today or "approval" in today:
            yield from self._of_texts(f"the call {call}", holding(recorded), holding(today))

    def _of_texts(self, what: str, *texts: str, advice: str = "") -> Iterator[Mismatch]:
        recorded, today = map(self.masked, texts)
        if recorded != today:
            yield Mismatch(what, recorded, today, advice)
