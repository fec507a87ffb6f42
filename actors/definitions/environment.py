"""Where tools act: the files and commands of one machine, seen from one directory."""

from collections.abc import AsyncGenerator, Callable
from typing import BinaryIO, Protocol, TypeAlias


class Environment(Protocol):
    """Files and commands. One is built for each tool call, so building one must do no I/O.

    A relative path starts at the environment's directory, and a leading `~/` at that machine's home. Nothing else in
    a path is special. Failures are the usual kinds of `OSError`, with `ConnectionError` for a machine out of reach.
    """

    @property
    def machine(self) -> str:
        """Equal for environments that share their files."""

    async def resolve(self, path: str) -> str:
        """The absolute path with every link followed. The file need not exist. File tools are confined by this."""

    def read(self, path: str) -> AsyncGenerator[bytes, None]:
        """A regular file's content, in chunks of bounded size. Close the generator to stop early."""

    async def write(self, path: str, content: bytes | BinaryIO) -> None:
        """Replaces a file all at once or not at all. Follows links, keeps the mode, and makes missing folders."""

    async def run(self, command: str, output: Callable[[bytes], None]) -> int:
        """Runs a shell command with no input, and returns its exit status (128 + N after signal N).

        Standard output and error go to `output`, in order, as they arrive. The command's process group ends when the
        command does, when this call is cancelled (which is how to time it out), and when the host process dies.
        """


EnvironmentFactory: TypeAlias = Callable[[str | None], Environment]
"""Builds the environment for an agent's `directory`."""
