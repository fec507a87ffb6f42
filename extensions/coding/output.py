"""A command's output: the end of it for the model, and all of it in a document of the call's task.

In the store it is as private as the transcript, and whatever removes the conversation removes it too.
"""

import asyncio
import base64
import codecs
import zlib
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any, Final

from ...actors import Document, InvalidInput, NotFound, Screen, ToolContext, ToolError
from .paging import PAGE_BYTES, PAGE_LINES

SAVED_PREFIX: Final = "output:"

# A command such as `yes` would otherwise fill the store before it timed out.
_MOST_BYTES: Final = 256 * 1024 * 1024
_MOST_COMPRESSED_BYTES: Final = 4 * 1024 * 1024
_SAVED: Final = Document("coding.output", str, scope="task")
"""UTF-8 text, compressed with zlib, in base64."""


class Output:
    """Collects a command's output, and streams it to watchers."""

    def __init__(self, ctx: ToolContext[Any]) -> None:
        self._ctx = ctx
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._screen = Screen()
        self._compressor = zlib.compressobj(1)
        self._compressed = bytearray()
        self._tail = bytearray()
        self._size = self._saved_size = 0

    def add(self, chunk: bytes, *, final: bool = False) -> None:
        self._ctx.print(text := self._decoder.decode(chunk, final))
        data = (self._screen.write(text) + (self._screen.text if final else "")).encode()
        self._size += len(data)
        if self._saved_size < _MOST_BYTES and len(self._compressed) < _MOST_COMPRESSED_BYTES:
            self._compressed += self._compressor.compress(data)
            self._saved_size = self._size
        self._tail += data
        del self._tail[: -PAGE_BYTES - 1]

    async def finish(self) -> tuple[str, str | None]:
        """The text for the model and, if that is not all of it, the path under which `read` finds the rest."""
        self.add(b"", final=True)
        text = self._tail.decode(errors="ignore")
        if len(self._tail) <= PAGE_BYTES and text.count("\n") <= PAGE_LINES:
            return text, None
        lines = text.rstrip("\n").split("\n")
        # The first may be cut short. It stays only if the page would be much the poorer without it.
        text = "\n".join(lines[len(lines[0]) < len(text) // 8 :][-PAGE_LINES:])
        whole = base64.b64encode(self._compressed + self._compressor.flush()).decode()
        await self._ctx.commit(lambda tx: tx.set_document(_SAVED, whole))
        path = SAVED_PREFIX + self._ctx.task_id
        saved = "all of it" if self._saved_size == self._size else f"the first {self._saved_size:,}"
        return f"{text}\n[This is the end of {self._size:,} bytes of output. `read` shows {saved} at {path}]", path


async def saved_output(ctx: ToolContext[Any], path: str) -> AsyncIterator[bytes]:
    stored = ""
    with suppress(InvalidInput, NotFound):
        call = ctx.task(path.removeprefix(SAVED_PREFIX))
        if call.conversation_id == ctx.conversation_id:
            stored = await call.document(_SAVED)
    if not stored:
        raise ToolError(f"This conversation has no saved output {path}. For a file of that name, read ./{path}.")
    rest, decompressor = base64.b64decode(stored), zlib.decompressobj()
    while chunk := decompressor.decompress(rest, 256 * 1024):
        yield chunk
        rest = decompressor.unconsumed_tail
        await asyncio.sleep(0)  # Hundreds of megabytes must not hold up the loop.
