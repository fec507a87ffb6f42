import asyncio
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from repertory.actors import InvalidInput, RepertoryError
from repertory.extensions import Sandbox
from repertory.extensions.environments.conformance import EnvironmentConformance
from support.sandboxes import require_bubblewrap


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A directory in a home folder that has a secret."""
    require_bubblewrap()
    (project := tmp_path / "home/it's a $project").mkdir(parents=True)
    (tmp_path / "home/secret").write_text("hidden")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return project


async def run(environment, command):
    output = bytearray()
    return await environment.run(command, output.extend), output.decode()


class TestSandbox(EnvironmentConformance):
    @pytest.fixture
    def environment(self, project):
        return Sandbox(project)


async def test_only_the_directory_keeps_what_is_written(project, tmp_path):
    (project / ".git").mkdir()
    (shared := tmp_path / "shared").mkdir()
    (shared / "tool").write_text("shown\n")
    sandbox = Sandbox(project, readable=[shared])
    assert await run(sandbox, f"touch kept ~/lost {tmp_path}/lost && cat {shared}/tool") == (0, "shown\n")
    for folder in (".git", shared):
        assert "Read-only file system" in (await run(sandbox, f"touch {folder}/new"))[1]
    assert await run(sandbox, "test -w /usr || test -w /etc || test -w /") == (1, "")
    assert {each.name for each in tmp_path.rglob("*") if each.is_file()} == {"kept", "secret", "tool"}


async def test_the_home_folder_the_host_and_its_variables_are_out_of_sight(project, monkeypatch):
    for name in ("SSH_AUTH_SOCK", "OPENAI_API_KEY"):
        monkeypatch.setenv(name, "hidden")
    sandbox = Sandbox(project, variables={"CI": "1"})
    assert await run(sandbox, "ls -A ~; echo $SSH_AUTH_SOCK$OPENAI_API_KEY$CI") == (0, f"{project.name}\n1\n")
    assert (await run(sandbox, "readlink /proc/self/ns/pid"))[1].strip() != os.readlink("/proc/self/ns/pid")
    assert await run(sandbox, "find /etc -type f ! -perm -o=r -readable 2>/dev/null | wc -l") == (0, "0\n")
    assert await run(sandbox, "grep -c 'CapEff:.0*$' /proc/self/status") == (0, "1\n")


@pytest.mark.parametrize("name", ["link", ".git", ".venv"])
async def test_a_link_in_the_directory_shows_nothing_more(project, name):
    (project / name).symlink_to("..")
    sandbox = Sandbox(project, readable=[project / ".venv"])
    with pytest.raises(FileNotFoundError):
        await anext(sandbox.read(f"{name}/secret"))


async def test_there_is_no_network_unless_it_is_asked_for(project):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"echo >/dev/tcp/127.0.0.1/{server.getsockname()[1]}"
        assert "refused" in (await run(Sandbox(project), connect))[1]
        assert await run(Sandbox(project, network=True), connect) == (0, "")


async def test_a_killed_host_takes_even_a_daemon_with_it(project):
    program = (
        "import asyncio, os, sys; from repertory.extensions import Sandbox\n"
        "asyncio.run(Sandbox(sys.argv[1]).run(sys.argv[2], lambda output: os.write(1, output)))"
    )
    command = "mkfifo held; exec 3<>held; setsid sh -c 'echo started; sleep 60' & wait"
    with subprocess.Popen([sys.executable, "-c", program, project, command], stdout=subprocess.PIPE) as host:
        assert host.stdout.readline() == b"started\n"
        with open(project / "held") as held:
            host.kill()
            assert await asyncio.wait_for(asyncio.to_thread(held.read), 20) == ""


async def test_a_bubblewrap_in_the_directory_is_never_run(project, monkeypatch):
    (project / "bwrap").symlink_to("/bin/false")
    monkeypatch.setenv("PATH", f"{project}:{os.environ['PATH']}")
    await Sandbox(project).check()
    monkeypatch.setenv("PATH", str(project))
    with pytest.raises(RepertoryError, match="apt install bubblewrap"):
        Sandbox(project)


def test_bad_arguments_are_explained(tmp_path):
    for arguments, advice in [
        ({"directory": None}, "Set Agent"),
        ({"directory": tmp_path / "gone"}, "Make it first"),
        ({"directory": tmp_path, "readable": Path("/srv")}, "takes a list"),
    ]:
        with pytest.raises(InvalidInput, match=advice):
            Sandbox(**arguments)
