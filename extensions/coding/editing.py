"""Replaces text in a file's content, and leaves every other byte as it was."""

import codecs
import difflib
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Final

from ...actors import ToolError
from .paging import refuse_binary, refuse_undecodable

_NEWLINE: Final = re.compile(r"(\r\n|\r(?!\n)|(?<!\r)\n)")
_CONTEXT_LINES: Final = 3
# A diff's cost grows with the number of changes times the size of the file.
_DIFFED_MATCHES: Final = 100


@dataclass(frozen=True, slots=True)
class Edit:
    content: bytes
    diff: str
    matches: int


def replace(path: str, content: bytes, old: str, new: str, *, every: bool) -> Edit:
    """A newline in `old` matches any line ending, since `read` shows them all alike."""
    refuse_binary(path, content)
    bom = codecs.BOM_UTF8 if content.startswith(codecs.BOM_UTF8) else b""
    text = content[len(bom) :].decode(errors="surrogateescape")
    refuse_undecodable(path, text)
    old, new = _with_lf(old), _with_lf(new)
    if not old:
        raise ToolError("old_text is empty. Give the text to replace, or use `write` for a whole file.")
    if old == new:
        raise ToolError("old_text and new_text are the same, so there is nothing to change.")

    pattern = _pattern(old)
    _require_match(path, text, old, pattern, every=every)
    first_ending = _ending_after(text, 0) or "\n"

    def replacement(match: re.Match[str]) -> str:
        # Only in a file of mixed endings do these differ: a line that stays keeps its own, a new one its neighbour's.
        parts = _NEWLINE.split(match[0])
        kept = dict(zip(parts[::2], parts[1::2], strict=False))
        *lines, last = new.split("\n")
        nearest = (lines and _ending_after(text, match.start())) or first_ending
        return "".join(line + kept.get(line, nearest) for line in lines) + last

    edited, matches = pattern.subn(replacement, text)
    if matches <= _DIFFED_MATCHES:
        diff = _diff(path, _with_lf(text), _with_lf(edited))
    else:
        diff = _diff(path, _with_lf(text), _with_lf(pattern.sub(replacement, text, _DIFFED_MATCHES)))
        diff += f"[The diff shows the first {_DIFFED_MATCHES} of {matches} replacements.]\n"
    return Edit(bom + edited.encode(), diff, matches)


def rewriting(path: str, content: bytes, new: str) -> str:
    """The diff of a whole file's replacement, in which line endings count."""
    return _diff(path, content.decode(errors="backslashreplace"), new)


def _with_lf(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _ending_after(text: str, position: int) -> str | None:
    # The search is bounded, as a minified file may have many matches on its one line.
    found = _NEWLINE.search(text, position, position + 4096)
    if found and found[0] == "\r" and text.startswith("\n", found.end()):
        return "\r\n"
    return found[0] if found else None


def _pattern(old: str) -> re.Pattern[str]:
    """An accent may be one character or two, and nobody can see which."""
    spellings = dict.fromkeys([old, unicodedata.normalize("NFC", old), unicodedata.normalize("NFD", old)])
    newline = "(?:" + _NEWLINE.pattern[1:]
    options = "|".join(newline.join(map(re.escape, each.split("\n"))) for each in spellings)
    return re.compile(f"(?:{options})(?![\u0300-\u036f])")  # Or "cafe" would match, and leave an accent behind.


def _require_match(path: str, text: str, old: str, pattern: re.Pattern[str], *, every: bool) -> None:
    first = pattern.search(text)
    if not first:
        near = re.search(r"\s+".join(map(re.escape, old.split())), text) if old.strip() else None
        hint = f" Line {_line_of(text, near)} has it with other whitespace." if near else ""
        raise ToolError(f"old_text is not in {path}.{hint} Read the file, and copy the text exactly.")
    if not every and (second := pattern.search(text, first.start() + 1)):
        raise ToolError(
            f"old_text is in {path} more than once, first at lines {_line_of(text, first)} and "
            f"{_line_of(text, second)}. Add the text around it until it is unique, or set replace_all."
        )


def _line_of(text: str, match: re.Match[str]) -> int:
    return _with_lf(text[: match.start()]).count("\n") + 1


def _lines(text: str) -> list[str]:
    return re.findall(r".*\n|.+", text)


def _shared(before: Sequence[str], after: Sequence[str]) -> int:
    """How many leading lines are the same, and too far from a change to be shown."""
    differing = (index for index, (one, other) in enumerate(zip(before, after, strict=False)) if one != other)
    return max(0, next(differing, min(len(before), len(after))) - _CONTEXT_LINES)


def _diff(path: str, before: str, after: str) -> str:
    old, new = _lines(before), _lines(after)
    start = _shared(old, new)
    end = _shared(old[start + _CONTEXT_LINES :][::-1], new[start + _CONTEXT_LINES :][::-1])
    path = path if path.isprintable() else repr(path)  # Or a name could pass for lines of the diff.
    lines = [f"--- {path}\n", f"+++ {path}\n"]
    changes = difflib.unified_diff(old[start : len(old) - end], new[start : len(new) - end], n=_CONTEXT_LINES)
    for line in islice(changes, 2, None):
        if line.startswith("@@"):
            line = re.sub(r"(?<=[-+])\d+", lambda number: str(int(number[0]) + start), line)
        lines.append(line if line.endswith("\n") else line + "\n\\ No newline at end of file\n")
    return "".join(lines)
