"""What every environment must do, as tests. They need pytest, with pytest-asyncio in auto mode.

    class TestMine(EnvironmentConformance):
        @pytest.fixture
        def environment(self):
            return MyEnvironment(an_empty_directory)

They see the machine only through the environment, so it can be anywhere.
"""

from __future__ import annotations

import asyncio
import io
import random
import shlex
import signal
from contextlib import aclosing, suppress
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from ...actors import Environment

__all__ = ["EnvironmentConformance"]

_AWKWARD_NAMES = ["my notes/café 日本.txt", "-rf", "-", 'it\'s "$(touch x)" `a`;*\\n', "line\nbreak\n", "~draft", " "]
# The shell and its child both hold a pipe open.
_START_JOB = "mkfifo held; exec 3<>held; sleep 60 & echo started"


async def _read(environment: Environment, path: str) -> bytes:
    return b"".join([chunk async for chunk in environment.read(path)])


async def _run(environment: Environment, command: str) -> tuple[int, str]:
    output = bytearray()
    return await environment.run(command, output.extend), output.decode()


async def _expect_ended(environment: Environment) -> None:
    """Reading the pipe ends when its last holder has. Process ids would not do, as a sandbox numbers its own."""
    async with asyncio.timeout(10):
        assert await _run(environment, "exec 3<>held 4<held 3>&-; cat <&4") == (0, "")


class EnvironmentConformance:
    """Subclass it, and add a fixture `environment` that gives one in an empty directory."""

    @pytest.mark.parametrize("size", [0, 1, 1_000_003])
    async def test_any_bytes_come_back(self, environment: Environment, size: int) -> None:
        """`write` makes missing folders, and `read` returns binary content exactly, be it empty or large."""
        content = random.Random(size).randbytes(size)
        await environment.write("new/folder/file", content)
        assert await _read(environment, "new/folder/file") == content

    async def test_a_write_takes_an_open_file_and_leaves_no_draft(self, environment: Environment) -> None:
        """`write` accepts a binary file object, drops all of the old content, and leaves no temporary file."""
        await environment.write("file", b"the longer, older content")
        await environment.write("file", io.BytesIO(b"new"))
        assert await _run(environment, "ls -A; cat file") == (0, "file\nnew")

    async def test_paths_stay_text(self, environment: Environment) -> None:
        """No character of a file's name is read as shell syntax."""
        here = await environment.resolve(".")
        for name in _AWKWARD_NAMES:
            await environment.write(name, name.encode())
            assert await environment.resolve(name) == f"{here}/{name}"
            assert await _read(environment, f"{here}/{name}") == name.encode()
            assert await _run(environment, f"cat ./{shlex.quote(name)}") == (0, name)
        with pytest.raises(FileNotFoundError):
            await _read(environment, "x")

    async def test_a_tilde_is_the_home_directory(self, environment: Environment) -> None:
        """`resolve` expands a leading `~/` to the home on the environment's machine."""
        _, home = await _run(environment, "cd && pwd -P")
        assert await environment.resolve("~/no such file") == f"{home.rstrip().rstrip('/')}/no such file"

    async def test_a_write_keeps_the_mode_and_follows_links(self, environment: Environment) -> None:
        """Writing to a link replaces its target, which keeps its permissions. The link stays a link."""
        await _run(environment, "mkdir sub; echo old >sub/real; chmod 751 sub/real; ln -s sub/real link")
        await environment.write("link", b"new")
        assert await environment.resolve("link") == await environment.resolve("sub/../sub/real")
        assert await _run(environment, "test -L link && cat sub/real") == (0, "new")
        assert (await _run(environment, "ls -l sub/real"))[1].startswith("-rwxr-x--x")

    @pytest.mark.parametrize("detour", ["missing", "loop", "file"])
    async def test_no_link_is_left_in_a_resolved_path(self, environment: Environment, detour: str) -> None:
        """A `..` after a bad part of a path must not hide a link, since file tools are confined by `resolve`."""
        await _run(environment, "touch file real; ln -s real link; ln -s loop loop")
        real = await environment.resolve("real")
        with suppress(OSError):  # Refusing the path is as good.
            assert await environment.resolve(f"{detour}/../link") == real

    async def test_a_reader_sees_the_old_file_or_the_new(self, environment: Environment) -> None:
        """A `read` that has begun goes on with the old content when the file is replaced."""
        old, new = b"o" * 2_000_000, b"n" * 2_000_000
        await environment.write("file", old)
        async with aclosing(environment.read("file")) as chunks:
            first = await anext(chunks)
            await environment.write("file", new)
            assert first + b"".join([chunk async for chunk in chunks]) == old

    async def test_a_write_that_fails_halfway_changes_nothing(self, environment: Environment) -> None:
        """If the source raises, `write` passes the error on, and leaves the old file and no other."""

        class Failing(io.BytesIO):
            def read(self, size: int | None = -1) -> bytes:
                if self.tell():
                    raise OSError("The source broke.")
                return super().read(10)

        await environment.write("file", b"old")
        with pytest.raises(OSError, match="source broke"):
            await environment.write("file", Failing(b"n" * 100))
        assert await _run(environment, "ls -A; cat file") == (0, "file\nold")

    async def test_failures_are_the_usual_errors(self, environment: Environment) -> None:
        """A missing file, a folder, a pipe and a loop of links each raise the fitting `OSError`."""
        await _run(environment, "mkdir folder; touch file; mkfifo pipe; ln -s loop loop")
        with pytest.raises(FileNotFoundError):
            await _read(environment, "missing/file")
        cases = [("folder", "directory"), ("file/below", "Not a directory"), ("pipe", "regular"), ("loop", "link")]
        for path, message in cases:
            with pytest.raises(OSError, match=message) as reading:
                await _read(environment, path)
            with pytest.raises(OSError, match=message) as writing:
                await environment.write(path, b"x" * 1_000_000)
            assert isinstance(reading.value, IsADirectoryError) == (path == "folder")
            assert isinstance(writing.value, IsADirectoryError) == (path == "folder")

    async def test_a_command_runs_in_the_directory_with_no_input(self, environment: Environment) -> None:
        """`run` starts in the environment's directory, and a command that reads its input does not hang."""
        assert await _run(environment, "cat; pwd -P") == (0, await environment.resolve(".") + "\n")

    async def test_output_and_errors_come_in_order(self, environment: Environment) -> None:
        """Standard output and error reach the callback as one stream, with control characters intact."""
        assert await _run(environment, "echo 1; echo 2 >&2; printf '3\\036'") == (0, "1\n2\n3\x1e")

    async def test_a_command_stays_text(self, environment: Environment) -> None:
        """A command reaches the shell unchanged, whatever quotes and escapes it holds."""
        text = 'it\'s "$HOME" `id` \\n é  {0} %s !\n'
        assert await _run(environment, f"cat <<'END'\n{text}END") == (0, text)

    async def test_the_status_is_the_commands_own(self, environment: Environment) -> None:
        """`run` returns any exit status without raising, and 128 + N after signal N."""
        for command, status in [("exit 1", 1), ("exit 255", 255), ("kill -KILL $$", 137)]:
            assert await _run(environment, command) == (status, "")

    async def test_a_command_can_be_interrupted(self, environment: Environment) -> None:
        """A command does not ignore SIGINT, and signalling its process group does not reach the caller."""
        if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
            pytest.skip("the tests were started with SIGINT ignored, as by `&` in a script, and commands inherit that")
        assert await _run(environment, "kill -INT 0") == (130, "")

    async def test_background_jobs_end_with_their_command(self, environment: Environment) -> None:
        """`run` returns when the command exits, and ends the jobs that it left running."""
        async with asyncio.timeout(20):
            assert await _run(environment, _START_JOB) == (0, "started\n")
        await _expect_ended(environment)

    async def test_output_streams_and_cancelling_ends_the_group(self, environment: Environment) -> None:
        """Output arrives while the command runs, and cancelling `run` ends even processes that ignore SIGTERM."""
        output: asyncio.Queue[bytes] = asyncio.Queue()
        running = asyncio.create_task(environment.run(f"trap '' TERM; {_START_JOB}; wait", output.put_nowait))
        await asyncio.wait_for(output.get(), 20)
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running
        await _expect_ended(environment)
