"""Markdown for the console. It travels as a tree of tags and strings, so that a page never has to parse HTML."""

import asyncio
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Final

from fastapi import APIRouter
from markdown_it import MarkdownIt
from markdown_it.token import Token
from pydantic import Field

from ...actors import LimitExceeded
from .access import RequestAccess
from .bodies import Body, Items

MOST_CHARACTERS: Final = 50_000
_DEEPEST: Final = 40
_LINK: Final = re.compile("https?://|mailto:", re.IGNORECASE)

Node = Any
"""A string, or a list of a tag, its attributes and its children."""

router = APIRouter(prefix="/v1", tags=["views"])


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return _LINK.match(url) is not None


# The parser drops what lies deeper than `maxNesting`, so `tree_of` gives up before that.
_PARSER: Final = _Parser("gfm-like", {"html": False, "maxNesting": _DEEPEST + 5})
assert _PARSER.linkify is not None
_PARSER.linkify.set({"fuzzy_link": False, "fuzzy_email": False})  # Or main.py would be a site in Paraguay.
_THREAD: Final = ThreadPoolExecutor(1, "repertory-markdown")
"""Its own, so that slow texts hold up neither the loop nor the threads of storage and tools."""


class Texts(Body):
    texts: Items[str] = Field(max_length=200)


@router.post("/markdown")
async def render_markdown(access: RequestAccess, body: Texts) -> dict[str, list[Any]]:
    """`trees` has a list of nodes for each text: strings, and `[tag, attributes, children]`. It reads no store."""
    if sum(map(len, body.texts)) > MOST_CHARACTERS:
        raise LimitExceeded(f"A request renders at most {MOST_CHARACTERS:,} characters. Send fewer.")
    return {"trees": await asyncio.wrap_future(_THREAD.submit(lambda: list(map(tree_of, body.texts))))}


def tree_of(text: str) -> list[Node]:
    """CommonMark, with tables, strike-through and bare links. A text that nests too deeply stays as it is."""
    text = text.encode(errors="replace").decode()
    try:
        return _nodes(_PARSER.parse(text), 0)
    except RecursionError:
        return [["pre", {}, [text]]]


def _nodes(tokens: Sequence[Token], depth: int) -> list[Node]:
    stack: list[list[Node]] = [[]]
    for token in tokens:
        if depth + len(stack) > _DEEPEST:
            raise RecursionError
        if token.hidden:
            continue
        if token.nesting > 0:
            children: list[Node] = []
            stack[-1].append([token.tag, _attributes(token), children])
            stack.append(children)
        elif token.nesting == 0:
            stack[-1] += _leaves(token, depth + len(stack))
        else:
            inner = stack.pop()
            if token.markup == "__" and len(inner) == 1 and isinstance(inner[0], str) and inner[0].isidentifier():
                stack[-1][-1] = f"__{inner[0]}__"  # CommonMark would make __init__.py a bold "init".
    return stack[0]


def _attributes(token: Token) -> dict[str, Any]:
    return {name: token.attrs[name] for name in ("href", "start", "style") if name in token.attrs}


def _leaves(token: Token, depth: int) -> list[Node]:
    match token.type:
        case "inline":
            return _nodes(token.children or (), depth)
        case "image":  # Fetching it could carry data out.
            return [["a", {"href": token.attrs["src"]}, [token.content or token.attrs["src"]]]]
        case "fence" | "code_block":
            return [["pre", {}, [token.content]]]
        case "code_inline":
            return [["code", {}, [token.content]]]
        case "softbreak" | "hardbreak" | "hr":
            return [[token.tag, {}, []]]
    return [token.content] if token.content else []
