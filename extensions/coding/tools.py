"""The tools. Their docstrings are what the model reads."""

import asyncio
import shlex
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from typing import Annotated, Any, BinaryIO, Final, cast
from weakref import WeakValueDictionary

from pydantic import Field

from ...actors import Environment, Image, ToolContext, ToolError, ToolResult, tool
from ..environments import LocalEnvironment
from .editing import replace
from .output import Output
from .paging import PAGE_BYTES, PAGE_LINES, show, take

_EDIT_BYTES: Final = 20_000_000
_SEARCH_SECONDS: Final = 60
# BusyBox's grep has no option to pass over a folder.
_GREP: Final = "_skip=--exclude-dir=.git; echo | grep -q $_skip '' 2>/dev/null || _skip=; grep -rnHIE $_skip"

_locks: WeakValueDictionary[tuple[object, ...], asyncio.Lock] = WeakValueDictionary()


def _environment(ctx: ToolContext[Any]) -> Environment:
    return ctx.environment or LocalEnvironment(ctx.agent.directory)


@contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ToolError(f"Cannot {action}: {error.strerror or error}") from error


def _lock(*key: object) -> asyncio.Lock:
    return _locks.setdefault((asyncio.get_running_loop(), *key), asyncio.Lock())


@asynccontextmanager
async def _turn(ctx: ToolContext[Any], environment: Environment, path: str) -> AsyncIterator[str]:
    """Waits for earlier changes by this conversation, then for anyone's to this file under any name. Gives its path."""
    async with _lock(ctx.conversation_id):
        resolved = await environment.resolve(path)
        async with _lock(environment.machine, resolved):
            yield resolved


@tool
async def read(
    ctx: ToolContext[Any],
    path: str,
    offset: Annotated[int, Field(ge=1)] = 1,
    limit: Annotated[int, Field(ge=1)] = PAGE_LINES,
) -> str | ToolResult:
    """Read a text file a page at a time, look at an image (PNG, JPEG, GIF, WebP), or list a directory.

    Args:
        path: Absolute, or relative to the working directory.
        offset: The first line to show, counting from 1.
        limit: The most lines to show.
    """
    environment = _environment(ctx)
    with _explained(f"read {path}"):
        try:
            async with aclosing(environment.read(path)) as chunks:
                shown = await show(path, chunks, offset, limit)
        except IsADirectoryError:
            shown = await show(path, _listing(environment, path), offset, limit)
    return ToolResult(f"[The image {path}]", images=[shown]) if isinstance(shown, Image) else shown


async def _listing(environment: Environment, path: str) -> AsyncIterator[bytes]:
    names = bytearray()
    if await environment.run(f"ls -Ap {shlex.quote(await environment.resolve(path))}", names.extend):
        raise OSError(names.decode(errors="replace"))
    yield names.decode(errors="replace").encode() or b"[The directory is empty.]"


@tool
async def write(ctx: ToolContext[Any], path: str, content: str) -> str:
    """Create a file, or replace the whole of one. Missing folders are made. To change part of a file, use `edit`.

    Args:
        path: Absolute, or relative to the working directory.
        content: The whole text of the file.
    """
    if path.endswith("/"):
        raise ToolError(f"{path} names a folder. Give a file's path; its folders are made with it.")
    environment, data = _environment(ctx), content.encode()
    with _explained(f"write {path}"):
        async with _turn(ctx, environment, path) as resolved:
            await environment.write(resolved, data)
    return f"Wrote {len(data):,} bytes to {path}."


@tool
async def edit(ctx: ToolContext[Any], path: str, old_text: str, new_text: str, replace_all: bool = False) -> ToolResult:
    """Replace some text in a file, and get the diff. The file keeps its line endings.

    Args:
        path: Absolute, or relative to the working directory.
        old_text: The text exactly as `read` shows it. It must occur once, unless replace_all is set.
        new_text: What to put in its place.
        replace_all: Replace every occurrence.
    """
    environment = _environment(ctx)
    with _explained(f"edit {path}"):
        async with _turn(ctx, environment, path) as resolved:
            async with aclosing(environment.read(resolved)) as chunks:
                content = await take(chunks, _EDIT_BYTES + 1)
            if len(content) > _EDIT_BYTES:
                raise ToolError(f"{path} has over {_EDIT_BYTES:,} bytes. Change it with a command such as `sed`.")
            edited = await asyncio.to_thread(replace, path, content, old_text, new_text, every=replace_all)
            await environment.write(resolved, edited.content)
    return ToolResult(edited.diff, details={"path": resolved, "replacements": edited.matches})


@tool
async def bash(ctx: ToolContext[Any], command: str, timeout: Annotated[float, Field(gt=0)] = 120) -> ToolResult:
    """Run a command in a new shell in the working directory, with no input. Its background jobs end when it does.

    Long output is cut to its end, and saved whole to a file that the result names.

    Args:
        command: The shell command.
        timeout: Seconds after which it is stopped.
    """
    return _result(*await _run(ctx, command, timeout), timeout)


@tool
async def grep(ctx: ToolContext[Any], pattern: str, path: str = ".") -> ToolResult:
    """Find the lines that match a pattern, in a file or in all the text files below a directory.

    Args:
        pattern: An extended regular expression.
        path: Absolute, or relative to the working directory.
    """
    with _explained(f"search {path}"):
        target = await _environment(ctx).resolve(path) if path.startswith("~") else path
    command = f"{_GREP} -e {shlex.quote(pattern)} -- {shlex.quote('./-' if target == '-' else target)}"
    status, text, saved = await _run(ctx, command, _SEARCH_SECONDS)
    return ToolResult("[No line matches.]") if status == 1 else _result(status, text, saved, _SEARCH_SECONDS)


async def _run(ctx: ToolContext[Any], command: str, timeout: float) -> tuple[int | None, str, str | None]:
    """The exit status (None after a timeout), the text, and the path of the whole output if the text is only part."""
    environment, status = _environment(ctx), None
    with tempfile.SpooledTemporaryFile(PAGE_BYTES) as spool:
        output = Output(cast(BinaryIO, spool), ctx.print)
        try:
            async with asyncio.timeout(timeout) as deadline:
                status = await environment.run(command, output.add)
        except OSError as error:
            if not deadline.expired():
                raise ToolError(f"The command could not be run to its end: {error}") from error
        return status, *await output.finish(environment)


def _result(status: int | None, text: str, saved: str | None, timeout: float) -> ToolResult:
    details = {"status": status, "output_file": saved}
    if status == 0:
        return ToolResult(text or "[No output.]", details=details)
    note = f"[Stopped after {timeout:g} s.]" if status is None else f"[Exit status {status}.]"
    return ToolResult(text.rstrip(), details=details, error="timeout" if status is None else "tool_error", message=note)
