"""A command's output: the end of it in memory, and all of it on disk."""

import codecs
from collections.abc import Callable
from typing import BinaryIO, Final

from ...actors import Environment
from .paging import PAGE_BYTES, PAGE_LINES

# A command such as `yes` would otherwise fill the disk before it timed out.
SPILL_BYTES: Final = 256 * 1024 * 1024


class Output:
    """Collects output in `spool`, and passes it to `show` as text."""

    def __init__(self, spool: BinaryIO, show: Callable[[str], None]) -> None:
        self._spool = spool
        self._show = show
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._tail = bytearray()
        self._size = 0

    def add(self, chunk: bytes) -> None:
        self._spool.write(chunk[: max(0, SPILL_BYTES - self._size)])
        self._size += len(chunk)
        self._keep(self._decoder.decode(chunk))

    def _keep(self, text: str) -> None:
        if text:
            self._show(text)
            self._tail += text.encode()
            del self._tail[: -PAGE_BYTES - 1]

    async def finish(self, environment: Environment) -> tuple[str, str | None]:
        """The text for the model and, if that is not all of it, the path of a file in `environment` that is."""
        self._keep(self._decoder.decode(b"", final=True))
        text = self._tail.decode(errors="ignore")
        if len(self._tail) <= PAGE_BYTES and text.count("\n") <= PAGE_LINES:
            return text, None
        lines = text.rstrip("\n").split("\n")
        # The first of them is either cut short or one too many.
        text = "\n".join(lines[1:][-PAGE_LINES:] or lines)
        note = f"This is the end of {self._size:,} bytes of output."
        try:
            path = await self._spill(environment)
        except OSError as error:
            return f"{text}\n[{note} The rest could not be saved: {error}]", None
        saved = "All of it is" if self._size <= SPILL_BYTES else f"The first {SPILL_BYTES:,} are"
        return f"{text}\n[{note} {saved} in {path}]", path

    async def _spill(self, environment: Environment) -> str:
        printed = bytearray()
        status = await environment.run('mktemp "${TMPDIR:-/tmp}/repertory-output.XXXXXX"', printed.extend)
        path = printed.decode(errors="replace").strip().rpartition("\n")[2]
        if status:
            raise OSError(path)
        self._spool.seek(0)
        await environment.write(path, self._spool)
        return path
