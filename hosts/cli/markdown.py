"""Answers as Markdown. A block is printed once the next has begun, since until then more text can change its look."""

import shutil
from collections.abc import Iterable
from itertools import pairwise
from typing import ClassVar, Final

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderResult
from rich.markdown import CodeBlock, Heading, Markdown, TableElement
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from .terminal import harmless
from .transcript import Follower

# What a terminal would not show stays as it was written: HTML such as `List<int>`, images, and references.
_PARSER: Final = MarkdownIt("js-default").disable(["image", "reference"])


class MarkdownFollower(Follower):
    def _settled(self, text: str) -> int:
        whole_lines = text.split("\n")[:-1]
        last_start = max(_block_starts(whole_lines), default=0)
        return sum(len(line) + 1 for line in whole_lines[:last_start])

    def _answer_lines(self, text: str) -> list[str]:
        lines = text.split("\n")
        blocks = ("\n".join(lines[start:end]) for start, end in pairwise([*_block_starts(lines), len(lines)]))
        return [line for block in blocks for line in ("", *_rendered(block))]


def _block_starts(lines: list[str]) -> list[int]:
    return [each.map[0] for each in _PARSER.parse(harmless("\n".join(lines))) if each.level == 0 and each.map]


def _rendered(text: str) -> list[str]:
    console = Console(width=shutil.get_terminal_size().columns, force_terminal=True, color_system="standard")
    answer = _Answer(harmless(text))
    # Parsing decodes entities and addresses, which can spell control characters anew.
    lines = [
        Text.assemble(*((harmless(each.text), each.style or "") for each in line))
        for line in console.render_lines(answer, pad=False)
    ]
    if _letters(line.plain for line in lines) < _letters(token.content for token in answer.leaves):
        lines = [Text(harmless(text))]  # It did not fit, as a table of many columns may not.
    with console.capture() as captured:
        for line in lines:
            line.rstrip()
            console.print(line, soft_wrap=True)
    return captured.get().strip("\n").split("\n")


def _letters(texts: Iterable[str]) -> int:
    return sum(each.isalnum() for text in texts for each in text)


class _Heading(Heading):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield self.text  # Not centred.


class _Code(CodeBlock):
    """With no margin and no background, so that it can be copied."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Syntax(str(self.text).rstrip(), self.lexer_name, theme="ansi_dark", word_wrap=True)


class _Table(TableElement):
    """A word that is too wide for its column is folded, where rich would cut it short."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            for column in table.columns if isinstance(table, Table) else ():
                column.overflow = "fold"
            yield table


class _Answer(Markdown):
    elements: ClassVar = {
        **Markdown.elements,
        "heading_open": _Heading,
        "fence": _Code,
        "code_block": _Code,
        "table_open": _Table,
    }

    def __init__(self, text: str) -> None:
        super().__init__("", hyperlinks=False)  # A link shows its address, and is no escape.
        self.parsed = _PARSER.parse(text)
        self.leaves = list(self._flatten_tokens(self.parsed))
        for token in self.leaves:
            if token.type == "softbreak":  # Models end a line where they mean to.
                token.type = "hardbreak"
            elif token.markup == "__":  # As in __init__.py.
                token.type, token.content = "text", "__"
