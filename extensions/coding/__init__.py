"""Tools for files and commands, which act in the conversation's environment."""

import os
from collections.abc import Iterable, Mapping

from ...actors import Environment, Extension, InvalidInput, Json, tool
from .tools import FileTools, bash

__all__ = ["Coding"]


class Coding(Extension):
    """`read`, `write`, `edit` and `bash`, named "coding". With `read_only`, `read` and `grep`, named "reading".

    The file tools stay inside the agent's directory and the files and folders in `allow_paths`.
    """

    def __init__(self, *, read_only: bool = False, allow_paths: Iterable[str | os.PathLike[str]] = ()) -> None:
        if isinstance(allow_paths, str | os.PathLike):
            raise InvalidInput(f"allow_paths takes a list. Write allow_paths=[{allow_paths!r}].")
        self._files = files = FileTools([os.fspath(path) for path in allow_paths])
        functions = (files.read, files.grep) if read_only else (files.read, files.write, files.edit, bash)
        super().__init__("reading" if read_only else "coding", tools=[tool(each, in_order=True) for each in functions])

    async def preview(self, environment: Environment, name: str, arguments: Mapping[str, Json]) -> str:
        """The diff that a call of `write` or `edit` would make now. Raises `ToolError` if it could not be made."""
        return await self._files.preview(environment, name, arguments)
