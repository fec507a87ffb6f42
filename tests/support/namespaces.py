"""Small private networks for tests: machines that are network namespaces, on a bridge in a namespace of its own.

The namespaces have no names and no route out. Each is held by a process that ends with the test's, so none is left.
Import the `network` fixture into a test module, or use `with Network() as network:`.
"""

import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

CLONE_NEWNET = 0x40000000


class Namespace:
    def __init__(self):
        self._holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; exec cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._holder.stdout.readline(), "The namespace could not be made."
        self.holder = self._holder.pid
        self._path = f"/proc/{self.holder}/ns/net"
        self._identity = os.readlink(self._path)
        assert self._identity != os.readlink("/proc/thread-self/ns/net")
        self.prefix = ["nsenter", f"--net={self._path}"]
        """Put it before a command to run that here. The command keeps the process id."""
        self._started = []

    def run(self, *command, **options):
        return subprocess.run([*self.prefix, *map(str, command)], **{"check": True, "text": True, **options})

    def start(self, *command, **options):
        self._started.append(subprocess.Popen([*self.prefix, *map(str, command)], **options))
        return self._started[-1]

    def ip(self, *commands):
        self.run("ip", "-batch", "-", input="\n".join(commands))

    @contextlib.contextmanager
    def entered(self):
        """Moves this thread here, with the sockets, threads and processes that it makes meanwhile."""
        with open("/proc/thread-self/ns/net") as home, open(self._path) as here:
            _enter(here)
            try:
                yield self
            finally:
                _enter(home)

    def pids(self):
        """The live processes that were started here, and their descendants."""
        found = []
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(entry / "ns/net") == self._identity:
                    found.append(int(entry.name))
        return [pid for pid in found if pid not in (self.holder, os.getpid())]

    def signal(self, number):
        """As when the whole machine freezes, thaws or dies."""
        for pid in self.pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def close(self):
        self.signal(signal.SIGKILL)
        for process in self._started:
            with process:
                process.kill()
        with self._holder:
            self._holder.kill()


class Machine(Namespace):
    def __init__(self, switch, number):
        super().__init__()
        self.address = f"10.77.0.{number}"
        self._switch, self._port = switch, f"port{number}"
        switch.ip(
            f"link add {self._port} type veth peer name eth0 netns {self.holder}",
            f"link set {self._port} master bridge0 up",
        )
        self.ip("link set lo up", f"address add {self.address}/24 dev eth0", "link set eth0 up")

    def cut(self):
        """Its packets vanish both ways, while its own link stays up."""
        self._switch.ip(f"link set {self._port} nomaster")

    def heal(self):
        self._switch.ip(f"link set {self._port} master bridge0")


class Network:
    def __enter__(self):
        if not all(map(shutil.which, ["unshare", "nsenter", "ip"])):
            pytest.skip("Network namespaces need Linux with unshare, nsenter and ip.")
        probe = "ip link add bridge0 type bridge && ip link add near type veth peer name far"
        tried = subprocess.run(["unshare", "--net", "sh", "-c", probe], capture_output=True, text=True)
        if tried.returncode:
            pytest.skip(f"Network namespaces cannot be made here: {tried.stderr.strip()}")
        self._switch, self._machines = Namespace(), []
        self._switch.ip("link add bridge0 type bridge", "link set bridge0 up")
        return self

    def __exit__(self, *exception):
        for namespace in (*self._machines, self._switch):
            namespace.close()

    def machine(self):
        """A new one, at the next address from 10.77.0.1 on."""
        self._machines.append(Machine(self._switch, len(self._machines) + 1))
        return self._machines[-1]


@pytest.fixture
def network():
    with Network() as made:
        yield made


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")
