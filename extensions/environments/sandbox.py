"""This machine as bubblewrap shows it: one directory to change, the system's programs, and little else."""

import asyncio
import os
import shutil
import stat
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Final

from ...actors import InvalidInput, RepertoryError
from .prefix import PrefixEnvironment
from .variables import child_variables

# Not /run or /var: a read-only mount would still let a command talk to the sockets there.
_SYSTEM: Final = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/opt", "/nix/store")


class Sandbox(PrefixEnvironment):
    """Files and commands under bubblewrap, on Linux. They change only `directory`, and not its `.git`.

    They see the system's programs and the paths in `readable`, but no home folder and no other process. They have no
    network unless `network` is set. `inherit` and `variables` are as for `LocalEnvironment`.
    """

    machine = "local"

    def __init__(
        self,
        directory: str | os.PathLike[str] | None,
        *,
        network: bool = False,
        readable: Iterable[str | os.PathLike[str]] = (),
        inherit: Collection[str] = (),
        variables: Mapping[str, str] | None = None,
    ) -> None:
        if not directory:
            raise InvalidInput("A sandbox needs a directory to work in. Set Agent(directory=...).")
        if isinstance(readable, str | os.PathLike):
            raise InvalidInput(f"readable takes a list. Write readable=[{readable!r}].")
        root = Path(directory).expanduser().resolve()
        if not root.is_dir():
            raise InvalidInput(f"The sandbox's directory {root} does not exist. Make it first.")
        shown = [Path(os.path.abspath(os.path.expanduser(each))) for each in readable]
        if network:
            shown.append(Path("/etc/resolv.conf").resolve())  # It is often a link into /run.
        isolation = ["--unshare-all", *["--share-net"] * network, "--cap-drop", "ALL", "--die-with-parent"]
        prefix = [_bubblewrap(root), *isolation, *_mounts(root, shown), "--remount-ro", "/"]
        super().__init__(prefix, root, inherit=inherit)
        # Unlike other prefixes, it is not told of ssh's agent or of docker.
        self._variables = partial(child_variables, inherit, {"TMPDIR": "/tmp", **(variables or {})})

    async def check(self) -> None:
        """Raises a `RepertoryError` with bubblewrap's reason if this machine does not let it make a sandbox."""
        trial = await asyncio.create_subprocess_exec(
            *self._prefix, "true", env=self._variables(), stdin=DEVNULL, stdout=DEVNULL, stderr=PIPE
        )
        _, complaint = await trial.communicate()
        if trial.returncode:
            reason = complaint.decode(errors="replace").strip()
            raise RepertoryError(f"bubblewrap cannot make a sandbox here ({reason}). It needs user namespaces.")


def _bubblewrap(root: Path) -> str:
    """Never one from the directory, such as in its `.venv/bin`, where a command could have put its own."""
    folders = [each for each in os.get_exec_path() if not Path(each).resolve().is_relative_to(root)]
    if found := shutil.which("bwrap", path=os.pathsep.join(folders)):
        return os.path.abspath(found)
    raise RepertoryError("bubblewrap is not installed. On Debian or Ubuntu: apt install bubblewrap.")


def _mounts(root: Path, shown: Iterable[Path]) -> list[str]:
    mounts: dict[Path, tuple[object, ...]] = {Path("/proc"): ("--proc",), Path("/dev"): ("--dev",)}
    mounts |= dict.fromkeys((Path("/tmp"), Path.home()), ("--tmpfs",))
    if os.geteuid() == 0:  # Root owns the system's secrets, and needs no capability to read them.
        mounts |= {each: ("--tmpfs",) if each.is_dir() else ("--ro-bind", os.devnull) for each in _private("/etc")}
    for each in (*map(Path, _SYSTEM), *shown):
        # What is reached through the directory, a command could replace with a link to anywhere.
        if not any(step.resolve().is_relative_to(root) for step in (each, *each.parents)):
            mounts[each] = ("--ro-bind-try", each)
    mounts[root] = ("--bind", root)
    if not (git := root / ".git").is_symlink():  # Its hooks and settings are run outside the sandbox.
        mounts[git] = ("--ro-bind-try", git)
    # Sorted, a folder is mounted before what lies in it.
    return [str(word) for path in sorted(mounts) for word in (*mounts[path], path)]


def _private(folder: str) -> Iterator[Path]:
    """What lies below a folder, and not everybody may read."""
    for each in list(os.scandir(folder)):
        if not each.stat(follow_symlinks=False).st_mode & stat.S_IROTH:
            yield Path(each)
        elif each.is_dir(follow_symlinks=False):
            yield from _private(each.path)
