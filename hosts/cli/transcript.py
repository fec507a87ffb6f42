"""A transcript as lines for a terminal: whole, or as it grows."""

import json
from collections.abc import Callable, Mapping
from typing import Final

from ...actors import ConversationLike, Entry, Json
from .terminal import QUIET, harmless, one_line, spelled_out, styled

_RESULT_LINES: Final = 6
_LINE: Final = 200
_LONGEST_UNFINISHED: Final = 600


def call_text(name: str, arguments: Mapping[str, Json]) -> str:
    """Invisible characters are spelled out, so that whoever approves a call reads it as it will run."""
    given = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in arguments.items())
    return spelled_out(f"{name}({', '.join(given)})")


def _attachments(entry: Entry) -> str:
    files = [f" [{each.get('name') or each['media_type']}]" for each in entry.data.get("files", ())]
    return " [image]" * len(entry.data.get("images", ())) + "".join(files)


def lines_of(entry: Entry, *, full: bool = False, answer: list[str] | None = None) -> list[str]:
    """`answer` stands for an assistant's text. Without `full`, calls, results and summaries are cut short."""
    attached = _attachments(entry) if entry.kind in ("user", "tool_result") else ""
    match entry.kind:
        case "user":
            return ["", *(styled(f"> {line}", "cyan", bold=True) for line in _split(entry.text + attached))]
        case "assistant" if entry.error == "model_error":
            return [styled(f"[the request failed] {entry.text}", "red")]
        case "assistant":
            thinking = _split(entry.data.get("thinking", "")) if full else []
            calls = [call_text(each["name"], each["arguments"]) for each in entry.data.get("calls", ())]
            return [
                *(styled(line, QUIET) for line in thinking),
                *(_split(entry.text) if answer is None else answer),
                *(styled(f"● {each if full else one_line(each, _LINE)}", "yellow") for each in calls),
                *([styled("[cut off]", QUIET)] if entry.error else []),
            ]
        case "tool_result":
            label = entry.data["name"] + (f" [{entry.error}]" if entry.error else "")
            return _indented(
                f"└ {label}: {entry.text if full else _gist(entry)}{attached}", "red" if entry.error else QUIET, full
            )
        case "approval_request" | "approval_decision":
            reason = f" ({entry.data['reason']})" if entry.data.get("reason") else ""
            return _indented(entry.text + reason, "magenta", full)
        case "system":
            sections = entry.data.get("sections", {}).items() if full else ()
            return [styled(f"[system: {name}] {'(gone)' if text is None else text}", QUIET) for name, text in sections]
    return _indented(f"[{entry.kind}] {entry.text}", "magenta", full)


def _gist(result: Entry) -> str:
    """Where only a few lines are shown, a command's are its last and an edit's are those that changed."""
    lines = result.text.rstrip("\n").split("\n")
    if result.data["name"] == "bash" and len(lines) > _RESULT_LINES:
        return "\n".join([f"… {len(lines) - _RESULT_LINES + 1:,} earlier", *lines[1 - _RESULT_LINES :]])
    if result.data["name"] == "edit" and result.text.startswith("--- "):
        return "\n".join([lines[0].removeprefix("--- "), *(each for each in lines[2:] if each.startswith(("+", "-")))])
    return result.text


def _split(text: str) -> list[str]:
    return harmless(text).rstrip("\n").split("\n") if text else []


def _indented(text: str, color: str, full: bool) -> list[str]:
    lines = _split(text)
    if not full:
        more = len(lines) - _RESULT_LINES
        lines = [each[:_LINE] + "…" * (len(each) > _LINE) for each in lines[:_RESULT_LINES]]
        lines += [f"… {more:,} more"] * (more > 0)
    return [styled(("    " if number else "  ") + line, color) for number, line in enumerate(lines)]


class Follower:
    """Prints what each view adds to the last, so missed frames and reconnections neither lose nor repeat a line."""

    def __init__(self, chat: ConversationLike, print_line: Callable[[str], None], after: str | None = None) -> None:
        self._chat, self._print, self._last = chat, print_line, after
        self._printed = ""
        """The settled part of the streaming answer."""
        self.unfinished = ""
        """The rest of it, made harmless."""

    async def show(self, view: Json) -> None:
        fresh = [Entry(**each) for each in view["entries"] if self._last is None or each["id"] > self._last]
        if self._last and view["earlier"] and fresh and len(fresh) == len(view["entries"]):
            fresh[:0] = [each async for each in self._chat.entries(after=self._last, before=fresh[0].id)]
        for entry in fresh:
            answer = None
            if entry.kind == "assistant":
                answer, self._printed = self._answer_lines(self._unprinted(entry.text)), ""
            for line in lines_of(entry, answer=answer):
                self._print(line)
            self._last = entry.id
        rest = self._unprinted(view["streaming"]["text"] if view["streaming"] else "")
        if end := self._settled(rest):
            self._print("\n".join(self._answer_lines(rest[:end])))
        self._printed, self.unfinished = self._printed + rest[:end], harmless(rest[end:])

    def _settled(self, text: str) -> int:
        """How much of this unfinished text can be printed for good."""
        end = text.rfind("\n") + 1
        return (text.rfind(" ", end) + 1 or len(text)) if len(text) - end > _LONGEST_UNFINISHED else end

    def _answer_lines(self, text: str) -> list[str]:
        return harmless(text).removesuffix("\n").split("\n") if text else []

    def _unprinted(self, text: str) -> str:
        if not text.startswith(self._printed):
            self._print(styled("[withdrawn]", QUIET))
            self._printed = ""
        return text[len(self._printed) :]
