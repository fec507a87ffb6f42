"""Another machine, or a container, reached by putting some words in front of a command."""

import io
import os
import posixpath
import secrets
import shlex
from collections.abc import AsyncGenerator, Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import PurePosixPath
from typing import BinaryIO, Final

from ...actors import Environment, InvalidInput
from .commands import run_command
from .shell import CHUNK, Shell, quote
from .variables import checked_names, child_variables

# These say which machine a prefix reaches. Without them, it could reach another in silence.
_ROUTING: Final = (
    *("SSH_AUTH_SOCK", "KUBECONFIG", "CONTAINER_HOST", "CONTAINER_CONNECTION", "XDG_RUNTIME_DIR"),
    *("DOCKER_HOST", "DOCKER_CONTEXT", "DOCKER_CONFIG", "DOCKER_CERT_PATH", "DOCKER_TLS_VERIFY"),
)

# Walks up to the nearest folder that exists, following links. `realpath -m` would do, but only GNU has it.
# It leaves the answer in $target, and sets $blocked if a file stands where a folder should.
# A `..` cannot lead out of a missing folder, or the links after it would go unseen.
_RESOLVE: Final = """
rest= hops=0 blocked=
until [ -d "$target/" ]; do
    if [ -L "$target" ]; then
        [ $((hops += 1)) -le 40 ] || finish ELOOP
        link=$(readlink "$target"; echo .)
        link=${link%?.}
        case $link in /*) target=$link ;; *) target=${target%/*}/$link ;; esac
    else
        [ "${target##*/}" = .. ] && finish ENOENT
        [ -n "$rest" ] && [ -e "$target" ] && blocked=yes
        rest=/${target##*/}$rest
        target=${target%/*}
    fi
done
cd -P "$target/" || finish EACCES
target=${PWD%/}$rest
"""

_REQUIRE_REGULAR: Final = """
[ -n "$blocked" ] && finish ENOTDIR
[ -d "$target/" ] && finish EISDIR
[ -e "$target" ] && [ ! -f "$target" ] && finish EINVAL
"""

_READ: Final = """
[ -e "$target" ] || finish ENOENT
[ -r "$target" ] || finish EACCES
cat "$target" || finish EIO
"""

# The draft starts as a copy, which is the portable way to give it the file's mode and owner. A lost connection looks
# like the end of the content, so the size is checked.
_WRITE: Final = """
folder=${target%/*}/
[ -w "$PWD" ] || finish EACCES
[ -e "$target" ] && [ ! -w "$target" ] && finish EACCES
mkdir -p "$folder" || finish EIO
draft=$folder$draft
trap 'rm -f "$draft"' EXIT
trap exit HUP PIPE TERM
if [ -e "$target" ]; then cp -p "$target" "$draft" || finish EIO; fi
cat >"$draft" && [ $(wc -c <"$draft") -eq "$size" ] && mv -f "$draft" "$target" || finish EIO
"""


class PrefixEnvironment(Environment):
    """Does everything through a command prefix, such as `ssh build-host` or `docker exec -i box`.

    The far side needs `sh`, the basic file utilities, and `setsid` or `bash`. With no directory, or a relative one,
    paths start where the prefix does. The prefix gets the same variables as a local command, since one such as `bwrap`
    hands them on, and those that tell `ssh`, `docker`, `podman` and `kubectl` where to connect.
    """

    def __init__(
        self,
        prefix: str | Sequence[str],
        directory: str | os.PathLike[str] | None = None,
        *,
        inherit: Collection[str] = (),
        variables: Mapping[str, str] | None = None,
    ) -> None:
        self._prefix = shlex.split(prefix) if isinstance(prefix, str) else list(prefix)
        if not self._prefix:
            raise InvalidInput('The prefix is empty. Give one such as "ssh build-host", or use LocalEnvironment.')
        self._directory = os.fspath(directory or ".")
        self._variables = partial(child_variables, (*_ROUTING, *checked_names(inherit)), variables)

    @property
    def machine(self) -> str:
        return shlex.join(self._prefix)

    def _shell(self, script: str, path: str, *, cleans_up: bool = True) -> AbstractAsyncContextManager[Shell]:
        return Shell.start(self._prefix, script, path, variables=self._variables(), cleans_up=cleans_up)

    def _word(self, path: str) -> str:
        """The shell word for the absolute form of a path."""
        if path.partition("/")[0] != "~":
            path = posixpath.join(self._directory, path)
        first, _, rest = path.partition("/")
        start = {"~": '"$HOME"', "": ""}.get(first, '"$PWD"')
        return start + quote(str(PurePosixPath("/", (rest if first == "~" else path).lstrip("/"))))

    async def resolve(self, path: str) -> str:
        script = f'target={self._word(path)}{_RESOLVE}printf %s "${{target:-/}}"'
        async with self._shell(script, path) as shell:
            return posixpath.normpath(os.fsdecode(b"".join([chunk async for chunk in shell.output()])))

    async def read(self, path: str) -> AsyncGenerator[bytes, None]:
        script = f"target={self._word(path)}{_RESOLVE}{_REQUIRE_REGULAR}{_READ}"
        async with self._shell(script, path, cleans_up=False) as shell:
            async for chunk in shell.output():
                yield chunk

    async def write(self, path: str, content: bytes | BinaryIO) -> None:
        source = io.BytesIO(content) if isinstance(content, bytes) else content
        start = source.tell()
        size = source.seek(0, os.SEEK_END) - start
        source.seek(start)
        settings = f"target={self._word(path)} size={size} draft=.repertory-{secrets.token_hex(8)}"
        async with self._shell(settings + _RESOLVE + _REQUIRE_REGULAR + _WRITE, path) as shell:
            while (chunk := source.read(CHUNK)) and await shell.send(chunk):
                pass
            shell.end_input()
            async for _ in shell.output():
                pass

    async def run(self, command: str, output: Callable[[bytes], None]) -> int:
        return await run_command(self._prefix, self._directory, self._word("."), command, output, self._variables())
