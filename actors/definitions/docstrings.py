"""Splits a docstring between a tool's description and those of its parameters, and loses none of it."""

import re
from collections.abc import Collection, Sequence
from itertools import takewhile
from typing import Final

_HEADING: Final = re.compile(r"(keyword |other )?(args|arguments|params|parameters):?", re.IGNORECASE)
_UNDERLINE: Final = re.compile(r"-{3,}")
_GOOGLE: Final = re.compile(r"(?:[-*] )?`*(?P<names>\w+)`* *(?:\(.*?\))? *:(?P<text>.*)")
_NUMPY: Final = re.compile(r"(?P<names>\w+(?:, *\w+)*)(?: *:.*)?(?P<text>)")
_REST: Final = re.compile(r"[:@](?:param|parameter|arg|argument|key|keyword) (?:[^:]* )?(?P<names>\w+):(?P<text>.*)")


def split_docstring(docstring: str, parameters: Collection[str]) -> tuple[str, dict[str, str]]:
    """All that is not about one parameter, and the text about each."""
    lines, rest, described = docstring.splitlines(), list[str](), dict[str, str]()
    style, heading, at = _REST, list[str](), 0
    while at < len(lines):
        line = lines[at].strip()
        underlined = any(_UNDERLINE.fullmatch(each.strip()) for each in lines[at + 1 : at + 2])
        entry = style.fullmatch(line)
        names = re.findall(r"\w+", entry["names"]) if entry else []
        if _HEADING.fullmatch(line) and not (entry and line.rstrip(":") in parameters):
            style, heading = _NUMPY if underlined else _GOOGLE, lines[at : at + 1 + underlined]
            at += len(heading)
        elif entry and all(name in parameters and name not in described for name in names):
            more = _indented_below(lines, at)
            described |= dict.fromkeys(names, "\n".join(each.strip() for each in (entry["text"], *more)).strip())
            at += 1 + len(more)
        else:
            if line and (underlined or not (entry or _indent(lines[at])) or re.fullmatch(r"[A-Z][\w ]*:", line)):
                style, heading = _REST, []
            elif line and (_indent(lines[at]) or style is _NUMPY):  # It stays, and so does the heading above it.
                rest, heading = rest + heading, []
            rest.append(lines[at])
            at += 1
    return re.sub(r"\n{3,}", "\n\n", "\n".join(rest)).strip(), described


def _indented_below(lines: Sequence[str], at: int) -> list[str]:
    below = takewhile(lambda line: not line.strip() or _indent(line) > _indent(lines[at]), lines[at + 1 :])
    return "\n".join(below).rstrip().splitlines()


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
