"""One page of a file of any size."""

import codecs
import io
import re
from collections.abc import AsyncIterator
from typing import Final

from ...actors import Image, ToolError

# A little under what the kernel keeps of a result, which leaves room for a note on what was left out.
PAGE_LINES: Final = 1990
PAGE_BYTES: Final = 48 * 1024
# In base64 this is 5 MB, the least that the usual providers take. More would make every later request fail.
IMAGE_BYTES: Final = 3_750_000

_IMAGE_SIGNATURES: Final = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a.{0,1000}\0",
    "image/webp": rb"RIFF.{4}WEBPVP8",
}
_HEAD_BYTES: Final = 8192
_NOT_UTF8: Final = re.compile("[\udc80-\udcff]")


async def show(path: str, chunks: AsyncIterator[bytes], offset: int, limit: int, find: str) -> str | Image:
    """An image, or up to `limit` lines from line `offset` on. It reads little more than it shows."""
    head = await take(chunks, _HEAD_BYTES)
    if media_type := image_type(head):
        data = head + await take(chunks, IMAGE_BYTES + 1 - len(head))
        if len(data) > IMAGE_BYTES:
            raise ToolError(f"{path} is an image of over {IMAGE_BYTES:,} bytes. Scale it down to see it.")
        return Image(data, media_type)
    refuse_binary(path, head)
    return await text_page(path, chunks, offset, limit, find, head)


async def text_page(
    path: str, chunks: AsyncIterator[bytes], offset: int, limit: int, find: str, head: bytes = b""
) -> str:
    """With `find`, the page starts at the first line from `offset` on that holds this text."""
    pieces = _from_line(_decode(head, chunks), offset)
    text, note = "", ""
    if find:
        skipped, text = await _seek(pieces, find)
        offset += skipped
        note = f"[Found in line {offset}.]\n"
    while len(text) <= 2 * PAGE_BYTES and (piece := await anext(pieces, None)) is not None:
        text += piece
    page = _cut(text, offset, min(limit, PAGE_LINES)) if text else "[The file is empty.]"
    refuse_undecodable(path, page, offset)
    return note + page


def image_type(data: bytes) -> str | None:
    """The media type, for the kinds of image that models take."""
    return next((name for name, start in _IMAGE_SIGNATURES.items() if re.match(start, data, re.DOTALL)), None)


async def take(chunks: AsyncIterator[bytes], size: int) -> bytes:
    """At least `size` bytes, if there are so many."""
    taken = bytearray()
    while len(taken) < size and (chunk := await anext(chunks, None)) is not None:
        taken += chunk
    return bytes(taken)


def refuse_binary(path: str, content: bytes) -> None:
    if b"\0" in content[:_HEAD_BYTES]:
        raise ToolError(f"{path} is a binary file, or text in an encoding such as UTF-16. Only UTF-8 text is handled.")


def refuse_undecodable(path: str, text: str, first_line: int = 1) -> None:
    """`text` was decoded with "surrogateescape"."""
    if found := _NOT_UTF8.search(text):
        line = first_line + text.count("\n", 0, found.start())
        raise ToolError(
            f"{path} is not UTF-8 text: line {line} has the byte 0x{ord(found[0]) & 0xFF:02x}. "
            "Convert it first, for example with `iconv -f WINDOWS-1252 -t UTF-8`."
        )


async def _decode(head: bytes, chunks: AsyncIterator[bytes]) -> AsyncIterator[str]:
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8")("surrogateescape"), translate=True)
    yield decoder.decode(head.removeprefix(codecs.BOM_UTF8))
    async for chunk in chunks:
        yield decoder.decode(chunk)
    yield decoder.decode(b"", final=True)


async def _from_line(pieces: AsyncIterator[str], offset: int) -> AsyncIterator[str]:
    skipped, mid_line, reached = 0, False, False
    async for piece in pieces:
        to_skip, newlines = offset - 1 - skipped, piece.count("\n")
        skipped += min(newlines, to_skip)
        if newlines < to_skip:
            mid_line = not piece.endswith("\n") if piece else mid_line
            continue
        mid_line = False
        if text := piece.split("\n", to_skip)[-1]:
            reached = True
            yield text
    if not reached and skipped + mid_line:
        raise ToolError(f"The offset {offset} is past the end: the last line is {skipped + mid_line}.")


async def _seek(pieces: AsyncIterator[str], find: str) -> tuple[int, str]:
    """How many lines come before the one that holds `find`, and what has been read from there on."""
    skipped, text = 0, ""
    async for piece in pieces:
        text += piece
        found = text.find(find)
        # Of a very long line, only the part near the text is kept.
        near = found if found >= 0 else max(0, len(text) - len(find))
        start = max(text.rfind("\n", 0, near) + 1, near - PAGE_BYTES // 8)
        skipped += text.count("\n", 0, start)
        text = text[start:]
        if found >= 0:
            return skipped, text
    raise ToolError(f"No line from the offset on holds {find!r}.")


def _cut(text: str, offset: int, limit: int) -> str:
    data = text.encode(errors="surrogateescape")
    if len(data) <= PAGE_BYTES and text.count("\n", 0, -1) < limit:
        return text
    lines = data[:PAGE_BYTES].split(b"\n")[:-1][:limit]
    # A line that no page could hold whole fills the rest of this one.
    following = data.split(b"\n", len(lines) + 1)[len(lines)]
    room = PAGE_BYTES - sum(len(line) + 1 for line in lines)
    if not lines or (len(lines) < limit and len(following) > PAGE_BYTES and room > PAGE_BYTES // 2):
        last = offset + len(lines)
        start = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(data[:PAGE_BYTES])
        return f"{start}\n\n[Line {last} is cut at {room:,} bytes. Any more lines start at offset={last + 1}.]"
    shown = b"\n".join(lines).decode(errors="surrogateescape")
    return f"{shown}\n\n[Lines {offset} to {offset + len(lines) - 1}. Continue with offset={offset + len(lines)}.]"
