"""The tools. Their docstrings are what the model reads."""

import asyncio
import posixpath
import shlex
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager
from pathlib import PurePosixPath
from typing import Annotated, Any, Final
from weakref import WeakValueDictionary

from pydantic import Field, TypeAdapter

from ...actors import Environment, Image, InvalidInput, Json, ToolContext, ToolError, ToolResult
from ..environments import LocalEnvironment
from .editing import replace, rewriting
from .output import SAVED_PREFIX, Output, saved_output
from .paging import PAGE_LINES, show, take, text_page

_EDIT_BYTES: Final = 20_000_000
_SEARCH_SECONDS: Final = 60
# Not `grep -r`, since BusyBox's follows links to files. Status 1 only means that no line matched.
_SEARCH: Final = (
    """find {target} {skip} -type f -exec sh -c 'grep -nHIE -e "$0" -- "$@"; [ $? -le 1 ]' {pattern} {{}} +"""
)

_locks: WeakValueDictionary[tuple[object, ...], asyncio.Lock] = WeakValueDictionary()


class FileTools:
    def __init__(self, allowed_paths: Sequence[str]) -> None:
        self._allowed_paths = allowed_paths

    async def read(
        self,
        ctx: ToolContext[Any],
        path: str,
        offset: Annotated[int, Field(ge=1)] = 1,
        limit: Annotated[int, Field(ge=1)] = PAGE_LINES,
        find: str = "",
    ) -> str | ToolResult:
        """Read a text file a page at a time, look at an image (PNG, JPEG, GIF, WebP), or list a directory.

        Args:
            path: Absolute, or relative to the working directory.
            offset: The first line to show, counting from 1.
            limit: The most lines to show.
            find: Skip on to the first line that holds exactly this text.
        """
        if path.startswith(SAVED_PREFIX):
            return await text_page(path, saved_output(ctx, path), offset, limit, find)
        environment = _environment(ctx)
        with _explained(f"read {path}"):
            resolved = await self._confined(environment, path)
            try:
                async with aclosing(environment.read(resolved)) as chunks:
                    shown = await show(path, chunks, offset, limit, find)
            except IsADirectoryError:
                shown = await show(path, _listing(environment, resolved), offset, limit, find)
        return ToolResult(f"[The image {path}]", images=[shown]) if isinstance(shown, Image) else shown

    async def write(self, ctx: ToolContext[Any], path: str, content: str) -> str:
        """Create a file, or replace the whole of one. Missing folders are made. To change part of a file, use `edit`.

        Args:
            path: Absolute, or relative to the working directory.
            content: The whole text of the file.
        """
        if path.endswith("/"):
            raise ToolError(f"{path} names a folder. Give a file's path; its folders are made with it.")
        environment, data = _environment(ctx), content.encode()
        with _explained(f"write {path}"):
            resolved = await self._confined(environment, path)
            async with _lock(environment, resolved):
                await environment.write(resolved, data)
        return f"Wrote {len(data):,} bytes to {path}."

    async def edit(
        self, ctx: ToolContext[Any], path: str, old_text: str, new_text: str, replace_all: bool = False
    ) -> ToolResult:
        """Replace some text in a file, and get the diff. The file keeps its line endings.

        Args:
            path: Absolute, or relative to the working directory.
            old_text: The text exactly as `read` shows it. It must occur once, unless replace_all is set.
            new_text: What to put in its place.
            replace_all: Replace every occurrence.
        """
        environment = _environment(ctx)
        with _explained(f"edit {path}"):
            resolved = await self._confined(environment, path)
            async with _lock(environment, resolved):
                content = await _whole(environment, resolved, path)
                edited = await asyncio.to_thread(replace, path, content, old_text, new_text, every=replace_all)
                await environment.write(resolved, edited.content)
        return ToolResult(edited.diff, details={"path": resolved, "replacements": edited.matches})

    async def grep(self, ctx: ToolContext[Any], pattern: str, path: str = ".") -> ToolResult:
        """Find the lines that match a pattern, in a file or in all the text files below a directory.

        Args:
            pattern: An extended regular expression.
            path: Absolute, or relative to the working directory.
        """
        environment = _environment(ctx)
        with _explained(f"search {path}"):
            target, directory = await self._confined(environment, path), await environment.resolve(".")
        if PurePosixPath(target).is_relative_to(directory):
            target = "." if target == directory else f"./{posixpath.relpath(target, directory)}"
        skip = "" if target.endswith("/.git") else "-name .git -prune -o"
        command = _SEARCH.format(target=shlex.quote(target), skip=skip, pattern=shlex.quote(pattern))
        return await _run(ctx, command, _SEARCH_SECONDS, "[No line matches.]")

    async def preview(self, environment: Environment, tool: str, arguments: Mapping[str, Json]) -> str:
        if tool not in ("write", "edit"):
            raise InvalidInput(f"Only a call of write or edit has a diff, and this one is of {tool}.")
        with _explained(f"{tool} {arguments['path']}"):
            resolved = await self._confined(environment, arguments["path"])
            path = posixpath.relpath(
                resolved, await environment.resolve(".")
            )  # The file that changes, not a link to it.
            try:
                content = await _whole(environment, resolved, path)
            except FileNotFoundError:
                if tool == "edit":
                    raise
                content = b""
        if tool == "write":
            return await asyncio.to_thread(rewriting, path, content, arguments["content"])
        # The tool's own validation takes "false" for False.
        every = TypeAdapter(bool).validate_python(arguments.get("replace_all", False))
        old, new = arguments["old_text"], arguments["new_text"]
        return (await asyncio.to_thread(replace, path, content, old, new, every=every)).diff

    async def _confined(self, environment: Environment, path: str) -> str:
        """The path with every link followed, if a file tool may go there."""
        _refuse_nul(path)
        resolved, roots = await environment.resolve(path), []
        for allowed in (".", *self._allowed_paths):
            roots.append(await environment.resolve(allowed))
            if PurePosixPath(resolved).is_relative_to(roots[-1]):
                return resolved
        raise ToolError(f"{path} is out of bounds, or a link leads it there. Stay inside {' or '.join(roots)}.")


async def bash(ctx: ToolContext[Any], command: str, timeout: Annotated[float, Field(gt=0)] = 120) -> ToolResult:
    """Run a command in a new shell in the working directory, with no input. Its background jobs end when it does.

    Long output is cut to its end, and saved for `read` under a path that the result names.

    Args:
        command: The shell command.
        timeout: Seconds after which it is stopped.
    """
    return await _run(ctx, command, timeout, "[No output.]")


def _environment(ctx: ToolContext[Any]) -> Environment:
    # The process's own directory is no safe default: the store and the app's secrets are often there.
    if not ctx.agent.directory:
        raise ToolError(
            "This agent has no working directory for files and commands. The app must set Agent(directory=...)."
        )
    return ctx.environment or LocalEnvironment(ctx.agent.directory)


@contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ToolError(f"Cannot {action}: {error.strerror or error}") from error


def _refuse_nul(text: str) -> None:
    if "\0" in text:
        raise ToolError("A path, a pattern or a command cannot hold a NUL character.")


def _lock(environment: Environment, resolved: str) -> asyncio.Lock:
    """Conversations take turns at changing a file, whatever name they use for it."""
    return _locks.setdefault((asyncio.get_running_loop(), environment.machine, resolved), asyncio.Lock())


async def _whole(environment: Environment, resolved: str, path: str) -> bytes:
    async with aclosing(environment.read(resolved)) as chunks:
        content = await take(chunks, _EDIT_BYTES + 1)
    if len(content) > _EDIT_BYTES:
        raise ToolError(f"{path} has over {_EDIT_BYTES:,} bytes. Change it with a command such as `sed`.")
    return content


async def _listing(environment: Environment, path: str) -> AsyncIterator[bytes]:
    names = bytearray()
    if await environment.run(f"ls -Ap {shlex.quote(path)}", names.extend):
        raise OSError(names.decode(errors="replace"))
    yield names.decode(errors="replace").encode() or b"[The directory is empty.]"


async def _run(ctx: ToolContext[Any], command: str, timeout: float, if_silent: str) -> ToolResult:
    _refuse_nul(command)
    environment, output, status = _environment(ctx), Output(ctx), None
    try:
        async with asyncio.timeout(timeout) as deadline:
            status = await environment.run(command, output.add)
    except OSError as error:
        if not deadline.expired():
            raise ToolError(f"The command could not be run to its end: {error}") from error
    text, saved = await output.finish()
    details = {"status": status, "output_file": saved}
    if status == 0:
        return ToolResult(text or if_silent, details=details)
    note = f"[Stopped after {timeout:g} s.]" if status is None else f"[Exit status {status}.]"
    return ToolResult(text.rstrip(), details=details, error="timeout" if status is None else "tool_error", message=note)
