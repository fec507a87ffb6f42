"""The machine that the harness runs on."""

import asyncio
import errno
import io
import os
import secrets
import shutil
import stat
from collections.abc import AsyncGenerator, Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from ...actors import Environment
from .commands import run_command
from .shell import CHUNK, failure, quote
from .variables import checked_names, child_variables


class LocalEnvironment(Environment):
    """Files and commands of this machine, with all the rights of this process. It is no sandbox.

    Commands inherit only harmless variables, such as `PATH`, and those named in `inherit`, with `variables` on top.
    """

    machine = "local"

    def __init__(
        self,
        directory: str | os.PathLike[str] | None = None,
        *,
        inherit: Collection[str] = (),
        variables: Mapping[str, str] | None = None,
    ) -> None:
        self._directory = _expand_home(os.fspath(directory or ".")).absolute()
        self._inherit, self._variables = checked_names(inherit), variables

    def _locate(self, path: str) -> Path:
        return self._directory / _expand_home(path)

    async def resolve(self, path: str) -> str:
        return await asyncio.to_thread(_resolve, self._locate(path))

    async def read(self, path: str) -> AsyncGenerator[bytes, None]:
        with await asyncio.to_thread(_open_regular, self._locate(path)) as file:
            while chunk := await asyncio.to_thread(file.read, CHUNK):
                yield chunk

    async def write(self, path: str, content: bytes | BinaryIO) -> None:
        source = io.BytesIO(content) if isinstance(content, bytes) else content
        writing = asyncio.get_running_loop().run_in_executor(None, _replace, self._locate(path), source)
        try:
            await asyncio.shield(writing)
        except asyncio.CancelledError:
            # A thread cannot be stopped, and its write must not land on top of a later one.
            with suppress(OSError):
                await writing
            raise

    async def run(self, command: str, output: Callable[[bytes], None]) -> int:
        directory, variables = str(self._directory), child_variables(self._inherit, self._variables)
        return await run_command((), directory, quote(directory), command, output, variables)


def _expand_home(path: str) -> Path:
    return Path(path).expanduser() if path.partition("/")[0] == "~" else Path(path)


def _resolve(path: Path) -> str:
    resolved = os.path.realpath(path)
    if os.path.realpath(resolved) != resolved:  # After a loop, as in `loop/../link`, it follows no more links.
        raise failure(errno.ELOOP, str(path))
    return resolved


def _require_regular(path: Path) -> os.stat_result:
    """Opening a pipe or a device could block for ever, and replacing one would break it."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise failure(errno.EISDIR if stat.S_ISDIR(status.st_mode) else errno.EINVAL, str(path))
    return status


def _open_regular(path: Path) -> BinaryIO:
    _require_regular(path)
    return path.open("rb")


def _replace(path: Path, source: BinaryIO) -> None:
    target = Path(_resolve(path))
    try:
        old = _require_regular(target)
    except FileNotFoundError:
        old = None
        target.parent.mkdir(parents=True, exist_ok=True)
    if old and not os.access(target, os.W_OK):
        raise failure(errno.EACCES, str(path))
    draft = target.with_name(f".repertory-{secrets.token_hex(8)}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if old else 0o666), "wb") as file:
            shutil.copyfileobj(source, file)
            file.flush()
            if old:
                with suppress(OSError):  # Only root may give a file away, and only to a user that it knows.
                    os.fchown(file.fileno(), old.st_uid, old.st_gid)
                os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
            os.fsync(file.fileno())
        draft.replace(target)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
