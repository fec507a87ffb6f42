import asyncio
import os
import signal
import subprocess
import sys

import pytest

from repertory.actors import InvalidInput
from repertory.extensions.environments import LocalEnvironment, PrefixEnvironment
from support.paths import PYTHONPATH
from support.prefixes import FACTORIES
from support.process_groups import alive, until_ended

every_kind = pytest.mark.parametrize("kind", FACTORIES)

HOST = """
import asyncio, os, sys
from support.prefixes import FACTORIES

def started(pids):
    # A forked child that outlives the host, as a worker process may.
    if os.fork() == 0:
        sys.stdin.read()
        os._exit(0)
    print(pids.decode(), end="", flush=True)

asyncio.run(FACTORIES[sys.argv[1]](None).run("sleep 60 & echo $$ $!; wait", started))
"""


async def run(environment, command):
    output = bytearray()
    return await environment.run(command, output.extend), output.decode()


@every_kind
async def test_a_killed_host_takes_its_commands_with_it(kind):
    variables = {**os.environ, "PYTHONPATH": PYTHONPATH}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOST, kind], env=variables, **pipes) as host:
        pids = host.stdout.readline().split()
        assert [alive(int(pid)) for pid in pids] == [True, True]
        host.kill()
        await until_ended(pids)


@every_kind
async def test_a_cancelled_command_may_clean_up_first(kind, tmp_path):
    started = asyncio.Event()
    command = "trap 'echo bye; touch cleaned; exit' TERM; sleep 60 & echo; wait"
    running = asyncio.create_task(FACTORIES[kind](str(tmp_path)).run(command, lambda _: started.set()))
    await started.wait()
    running.cancel()
    await asyncio.wait([running])
    assert (tmp_path / "cleaned").exists()


async def test_a_daemon_that_left_the_group_does_not_hold_up_the_result(tmp_path):
    command = "mkfifo ready; setsid sh -c 'echo $$ >ready; exec sleep 60' & cat ready"
    status, pid = await run(LocalEnvironment(tmp_path), command)
    assert status == 0
    assert alive(int(pid))
    os.kill(int(pid), signal.SIGKILL)


@every_kind
async def test_a_missing_directory_runs_nothing(kind, tmp_path):
    with pytest.raises(FileNotFoundError, match="gone"):
        await run(FACTORIES[kind](str(tmp_path / "gone")), f"touch {tmp_path}/ran")
    assert not (tmp_path / "ran").exists()


@every_kind
async def test_a_command_that_cannot_start_says_why(kind, tmp_path):
    environment = FACTORIES[kind](str(tmp_path))
    with pytest.raises(OSError, match="too long"):
        await run(environment, "#" * 2_200_000)
    with pytest.raises(ValueError, match="NUL"):
        await run(environment, "echo \0")


@pytest.mark.parametrize("kind", ["local", "like-docker"])
async def test_secrets_stay_out_of_commands_unless_passed(kind, tmp_path, monkeypatch):
    names = ["OPENAI_API_KEY", "PGPASSWORD", "REPERTORY_TOKEN", "GITHUB_TOKEN", "DATABASE_URL", "AWS_SECRET_ACCESS_KEY"]
    for name in names:
        monkeypatch.setenv(name, "secret")
    monkeypatch.setenv("LC_PAPER", "C")
    command = f'echo "${"$".join(names)},$LC_PAPER"'
    assert await run(FACTORIES[kind](tmp_path), command) == (0, ",C\n")
    assert await run(FACTORIES[kind](tmp_path, variables={"OPENAI_API_KEY": "given"}), command) == (0, "given,C\n")
    assert await run(FACTORIES[kind](tmp_path, inherit=["AWS_*", "UNSET"]), command) == (0, "secret,C\n")
    with pytest.raises(InvalidInput, match="takes a list"):
        FACTORIES[kind](tmp_path, inherit="AWS_*")


async def test_a_prefix_is_still_told_which_machine_to_reach(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", "staging")
    assert await run(FACTORIES["like-docker"](tmp_path), "echo $KUBECONFIG") == (0, "staging\n")
    assert await run(LocalEnvironment(tmp_path), "echo $KUBECONFIG") == (0, "\n")


def test_extensions_import_on_a_system_without_fork():
    program = "import os; del os.fork, os.register_at_fork; import repertory.extensions"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize(
    ("prefix", "message"),
    [
        (["sh", "-c", "echo Connection refused >&2; exit 255"], "Connection refused"),
        (["sh", "-c", '"$0" </dev/null'], "docker exec -i"),
        (["/no/such/program"], "Cannot start `/no/such/program`"),
    ],
)
async def test_a_prefix_that_fails_is_no_exit_status(prefix, message):
    with pytest.raises(ConnectionError, match=message):
        await run(PrefixEnvironment(prefix), "true")


async def test_a_connection_lost_mid_write_leaves_the_file(tmp_path):
    (tmp_path / "file").write_text("old")
    passes_only_a_little = ["sh", "-c", 'dd bs=65536 count=3 2>/dev/null | "$0"']
    with pytest.raises(OSError, match="file"):
        await PrefixEnvironment(passes_only_a_little, tmp_path).write("file", b"n" * 1_000_000)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "old")]


async def test_a_relative_directory_starts_where_the_prefix_does(tmp_path):
    (tmp_path / "project").mkdir()
    environment = PrefixEnvironment(["sh", "-c", 'cd "$0" && "$1"', str(tmp_path)], "project")
    await environment.write("file", b"here")
    assert await run(environment, "cat file") == (0, "here")
    assert (tmp_path / "project/file").read_text() == "here"
