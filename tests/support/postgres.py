"""A real PostgreSQL server on loopback. Import the fixtures that a test file needs, and `postgres_server` with them."""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

PASSWORD = "s3cret-of-the-tests"


def find_binaries():
    installed = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    initdb = installed[-1] if installed else shutil.which("initdb")
    return initdb and Path(initdb).resolve().parent


def reserve_port():
    """Bound but never listening: a server can take this port at each start, and the system gives it to no other."""
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("", 0))
    return reservation


class PostgresServer:
    def __init__(self, binaries):
        self._binaries = binaries
        self._folder = Path(tempfile.mkdtemp(prefix="repertory-postgres-"))
        self._data = self._folder / "data"
        self._numbers = itertools.count()
        self._user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.
        self.running = False
        self._reservation = reserve_port()
        self.port = self._reservation.getsockname()[1]

    def _run(self, program, *arguments):
        done = subprocess.run(
            [self._binaries / program, "-D", self._data, *arguments],
            user=self._user,
            cwd=self._folder,
            capture_output=True,
            text=True,
        )
        log = self._folder / "log"
        assert done.returncode == 0, done.stderr + (log.read_text()[-2000:] if log.exists() else "")

    def create(self):
        (self._folder / "password").write_text(PASSWORD)
        if self._user:
            shutil.chown(self._folder, self._user)
            shutil.chown(self._folder / "password", self._user)
        self._run(
            "initdb", "-U", "tester", "--pwfile=password", "--auth=password", "--no-sync", "--no-locale", "-EUTF8"
        )
        with (self._data / "postgresql.conf").open("a") as settings:
            settings.write(f"listen_addresses = '127.0.0.1'\nport = {self.port}\nunix_socket_directories = ''\n")
            settings.write("max_connections = 300\ninclude_if_exists = 'starting.conf'\n")

    def start(self):
        if not self.running:
            # With fsync on, recovering from a crash begins by syncing every file of every test's database.
            (self._data / "starting.conf").write_text("fsync = off\n")
            self._run("pg_ctl", "start", "--wait", "--log", self._folder / "log")
            self.running = True
            (self._data / "starting.conf").unlink()
            self.reload(fsync="on")

    def reload(self, fsync):
        """Reads the settings again, and waits until `fsync` is as given."""
        self._run("pg_ctl", "reload")
        while run_sql(self.url(), "SHOW fsync") != [(fsync,)]:
            time.sleep(0.01)

    def stop(self, mode="immediate"):
        """`immediate` is a crash; `fast` is an orderly shutdown."""
        if self.running:
            self._run("pg_ctl", "stop", "--wait", "--mode", mode)
            self.running = False

    def restart(self, mode="immediate"):
        self.stop(mode)
        self.start()

    def remove(self):
        self.stop()
        self._reservation.close()
        shutil.rmtree(self._folder)

    def url(self, database="postgres"):
        return f"postgresql://tester:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        """The URL of an empty database."""
        self.start()
        name = f"test_{next(self._numbers)}"
        run_sql(self.url(), f"CREATE DATABASE {name}")
        return self.url(name)


def run_sql(url, statement, parameters=None):
    import psycopg

    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement, parameters)
        return cursor.fetchall() if cursor.description else None


@contextmanager
def running_server():
    server = PostgresServer(find_binaries())
    try:
        server.create()
        server.start()
        yield server
    finally:
        server.remove()


def _missing(reason):
    (pytest.fail if os.environ.get("REPERTORY_REQUIRE_SERVICES") == "1" else pytest.skip)(reason)


@contextmanager
def pgbouncer(server, url, **settings):
    """The same database's URL, through a PgBouncer with these settings."""
    if not (program := shutil.which("pgbouncer") or shutil.which("/usr/sbin/pgbouncer")):
        _missing("PgBouncer is not installed (apt-get install pgbouncer)")
    reservation = reserve_port()
    port = reservation.getsockname()[1]
    settings |= {"listen_addr": "127.0.0.1", "listen_port": port, "unix_socket_dir": "", "auth_type": "any"}
    target = f"* = host=127.0.0.1 port={server.port} user=tester password={PASSWORD}"
    lines = ["[databases]", target, "[pgbouncer]", *(f"{name} = {value}" for name, value in settings.items())]
    (file := server._folder / "pgbouncer.ini").write_text("\n".join(lines))
    file.chmod(0o644)
    with (
        reservation,
        subprocess.Popen([program, file], user=server._user, stderr=subprocess.PIPE, text=True) as process,
    ):
        try:
            assert any("process up" in line for line in process.stderr)
            yield url.replace(f":{server.port}/", f":{port}/")
        finally:
            process.kill()


_SHARED = pytest.StashKey()


@pytest.fixture
def postgres_server(request):
    """One server for the whole test process, running at the start of each test, which may stop or restart it."""
    if not find_binaries():
        _missing("PostgreSQL's server is not installed (apt-get install postgresql)")
    # Not a session fixture, since each file that imported one would get a server of its own.
    if _SHARED not in request.config.stash:
        lifetime = running_server()
        request.config.stash[_SHARED] = lifetime.__enter__()
        request.config.add_cleanup(lambda: lifetime.__exit__(None, None, None))
    server = request.config.stash[_SHARED]
    server.start()
    return server


@pytest.fixture
def postgres_url(postgres_server):
    """The URL of a fresh database."""
    return postgres_server.new_database()
