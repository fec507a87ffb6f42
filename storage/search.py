"""Finding entries by their words."""

import asyncio
import re
import unicodedata
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from typing import Final

from . import keys
from .protocol import Range, Reader, Row, WordIndex, pages
from .records import Entry, decode

ENTRIES: Final = keys.entry("")
ALL_ENTRIES: Final[Sequence[Range]] = ((ENTRIES, keys.end_of(ENTRIES)),)

_PAGE: Final = 100
_ACCENTS: Final = re.compile("[\u0300-\u036f]")
# Thai, Lao, Myanmar, Khmer, kana and Han put no spaces between words, so each character counts as one.
_UNSPACED: Final = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30fa\u3400-\u9fff\U00020000-\U0003ffff"
_VOWEL_SIGNS: Final = "\u0900-\u0963\u0966-\u0dff"  # Indic vowel signs are no letters to `re`, yet lie inside words.
_WORD: Final = re.compile(rf"[{_UNSPACED}]|(?:[^\W_{_UNSPACED}]|[{_VOWEL_SIGNS}])+")
_ASCII_WORD: Final = re.compile("[a-z0-9]+")


def words_of(text: str) -> list[str]:
    """The runs of letters and digits in a text, without case or accents."""
    if text.isascii():
        return _ASCII_WORD.findall(text.lower())
    plain = _ACCENTS.sub("", unicodedata.normalize("NFKD", text)).casefold()
    return _WORD.findall(unicodedata.normalize("NFC", plain))


async def search_entries(
    storage: Reader, query: str, ranges: Sequence[Range] = ALL_ENTRIES, *, reverse: bool = False
) -> AsyncGenerator[Entry, None]:
    """The entries whose text has every term of the query, range by range in key order, or all of that backwards.

    Terms are parted by white space. A term of several words, such as `order-1234`, needs them next to each other.
    No character is an operator, and a query without words finds nothing.
    """
    terms = [words for term in query.split() if (words := words_of(term))]
    if not terms:
        return
    phrases = [_spaced(term) for term in terms]
    words = sorted({word for term in terms for word in term})
    ranges = [(max(start, ENTRIES), min(stop, keys.end_of(ENTRIES))) for start, stop in ranges]
    async for page in _rows_to_look_at(storage, words, ranges, reverse):
        for key, body in page:
            entry = decode(key, body)
            text = _spaced(words_of(entry.text))
            if all(phrase in text for phrase in phrases):
                yield entry
        await asyncio.sleep(0)  # A back end may answer without ever yielding to the loop.


def _spaced(words: Sequence[str]) -> str:
    return f" {' '.join(words)} "


async def _rows_to_look_at(
    storage: Reader, words: Sequence[str], ranges: Sequence[Range], reverse: bool
) -> AsyncIterator[Sequence[Row]]:
    order = -1 if reverse else 1
    found = await storage.candidates(words, ranges) if isinstance(storage, WordIndex) else None
    if found is None:
        for start, stop in ranges[::order]:
            async for page in pages(storage, start, stop, reverse=reverse, size=_PAGE):
                yield page
        return
    found = found[::order]
    for first in range(0, len(found), _PAGE):
        wanted = found[first : first + _PAGE]
        yield [(key, body) for key, body in zip(wanted, await storage.get(wanted), strict=True) if body is not None]
