"""Clusters: members in the test's own loop, or three machines and a database in network namespaces."""

import asyncio
import itertools
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import asynccontextmanager, contextmanager, suppress

import httpx

from repertory.hosts.client import Client
from repertory.hosts.cluster import Member
from repertory.hosts.listening import listen, url_of
from repertory.hosts.server import serve
from repertory.storage import keys, storage_for, verify
from support.clinic import APP, starts_in
from support.namespaces import Network
from support.paths import PYTHONPATH
from support.postgres import PostgresServer, find_binaries
from support.servers import TOKEN, Served, http_client


async def until(condition, seconds=60):
    """For what happens in other processes, where there is no event to wait on."""
    async with asyncio.timeout(seconds):
        while not (await found if asyncio.iscoroutine(found := condition()) else found):
            await asyncio.sleep(0.02)


async def is_even(http, members):
    """Whether this host sees so many members, which share all the partitions evenly."""
    with suppress(httpx.TransportError):
        seen = (await http.get("/v1/cluster")).json()
        counts = [len(each["partitions"]) for each in seen["members"]]
        return len(counts) == members and not seen["unowned"] and max(counts) - min(counts) <= 1
    return False


@asynccontextmanager
async def member(harness, **options):
    listener, stop, ready = listen("127.0.0.1", 0), asyncio.Event(), asyncio.get_running_loop().create_future()
    with listener:
        server = Member(harness, **{"partitions": 4, "token": TOKEN, "advertise": url_of(listener)} | options)
        running = asyncio.create_task(serve(server, listener=listener, on_ready=ready.set_result, stop=stop))
        try:
            await asyncio.wait([ready, running], return_when=asyncio.FIRST_COMPLETED)
            if ready.done():
                async with http_client(ready.result()) as http, Client(ready.result(), token=TOKEN) as client:
                    yield Served(server, ready.result(), http, client)
        finally:
            stop.set()
            await running


async def one_in_each_partition(client):
    found = {}
    for number in range(100):
        chat = await client.conversation(f"any/name {number}?")
        found.setdefault(keys.partition_of(chat.id), chat)
        if len(found) == 4:
            break
    return [found[partition] for partition in range(4)]


class Host:
    def __init__(self, machine, folder, store, lease):
        self.machine, self.url = machine, f"http://{machine.address}:8420"
        self._command = [sys.executable, "-m", "repertory.hosts.cli", "serve", "app:harness"]
        self._command += [f"--host={machine.address}", f"--partitions={Site.PARTITIONS}"]
        self._command += [f"--lease={lease}"] if lease else []
        self._folder = folder
        self._env = {**os.environ, "PYTHONPATH": PYTHONPATH, "REPERTORY_TOKEN": TOKEN}
        self._env = {name: value for name, value in self._env.items() if "proxy" not in name.lower()} | {"STORE": store}
        self.http = http_client(self.url)

    def start(self):
        with (self._folder / f"{self.machine.address}.log").open("ab") as log:
            self.process = self.machine.start(
                *self._command, cwd=self._folder, env=self._env, stdout=subprocess.DEVNULL, stderr=log
            )

    async def is_listening(self):
        """It takes its port when it has imported everything, and just before it joins."""
        with suppress(ConnectionRefusedError):
            _, writer = await asyncio.open_connection(self.machine.address, 8420)
            writer.close()
            return True
        return False

    async def kill(self):
        self.process.kill()
        await self.ended()

    async def ended(self):
        await until(lambda: self.process.poll() is not None)
        return self.process.returncode


@contextmanager
def database_on(machine):
    """The caller is on that machine too."""
    server = PostgresServer(find_binaries())
    try:
        server.create()
        with (server._data / "postgresql.conf").open("a") as settings:
            settings.write(f"listen_addresses = '127.0.0.1,{machine.address}'\n")
        with (server._data / "pg_hba.conf").open("a") as access:
            access.write("host all all 10.77.0.0/24 password\n")
        server.start()
        yield server
    finally:
        server.remove()


class Site:
    """Three hosts, and callers who keep them busy through all of them."""

    PARTITIONS = 6

    def __init__(self, folder, database, store, hosts):
        self.folder, self.database, self.store, self.hosts = folder, database, store, hosts
        self.acknowledged = {}
        self._numbers = itertools.count()
        self._calling = asyncio.Event()
        self._calling.set()

    async def even(self, hosts=None):
        hosts = hosts or self.hosts
        for host in hosts:
            await until(lambda host=host: is_even(host.http, len(hosts)))

    async def partitions_of(self, host, seen_by=None):
        members = (await (seen_by or host).http.get("/v1/cluster")).json()["members"]
        return [partition for each in members if each["url"] == host.url for partition in each["partitions"]]

    async def _call(self, method, path, *, through=None, **options):
        """As a caller behind a balancer would: the same request to one host after another, until it is answered."""
        hosts, timeout = ([through], 60) if through else (self.hosts, 1.5)
        for host in itertools.islice(itertools.cycle(hosts), next(self._numbers) % 3, None):
            with suppress(httpx.TransportError):
                response = await host.http.request(method, path, timeout=timeout, **options)
                if response.status_code != 503:
                    assert response.status_code == 200, response.text
                    return response.json()
            await asyncio.sleep(0.05)
        raise AssertionError

    async def ask(self, name, content):
        stored = await self._call(
            "POST", f"/v1/conversations/{name}/submissions", json={"content": content, "request_id": content}
        )
        self.acknowledged[content] = (name, stored["id"])
        while stored["status"] in ("queued", "placed"):
            stored = await self._call("GET", f"/v1/submissions/{stored['id']}?wait=1")
        return stored

    @asynccontextmanager
    async def under_load(self, callers=12, most=2000):
        stopping = False

        async def keep_asking(caller):
            for turn in range(most):
                await self._calling.wait()
                if stopping:
                    return
                answer = await self.ask(f"caller-{caller}-{turn // 5}", f"charge {caller}.{turn}")
                assert answer["status"] == "done", answer
                await asyncio.sleep(0.1)

        async with asyncio.TaskGroup() as group:
            for caller in range(callers):
                group.create_task(keep_asking(caller))
            yield
            stopping = True

    async def takeover(self, victim, fault):
        """The seconds from a fault until another host has had a new run answered in each of the victim's partitions."""
        await self.even()
        other = next(each for each in self.hosts if each is not victim)
        wanted, chats = set(await self.partitions_of(victim)), []
        while wanted:
            chat = (await self._call("POST", "/v1/conversations", json={}))["id"]
            if (partition := int(chat[1 : chat.index("_")])) in wanted:
                wanted.remove(partition)
                chats.append(chat)

        async def answered(chat):
            body = {"content": "hello", "request_id": "probe"}
            stored = await self._call("POST", f"/v1/conversations/{chat}/submissions", through=other, json=body)
            answer = await self._call("GET", f"/v1/submissions/{stored['id']}?wait=30", through=other)
            assert answer["text"] == "hello: heard"

        began = time.monotonic()
        if asyncio.iscoroutine(happening := fault()):
            await happening
        await asyncio.gather(*map(answered, chats))
        return time.monotonic() - began

    async def _drain(self, host):
        """Returns once it has let go, so that it answers no probe itself."""
        other = next(each for each in self.hosts if each is not host)

        async def has_let_go():
            return not await self.partitions_of(host, seen_by=other)

        host.process.terminate()
        await until(has_let_go)

    async def _start_again(self, host):
        """The callers rest while it imports. On few cores they would starve it, and they are back when it joins."""
        self._calling.clear()
        host.start()
        await until(host.is_listening)
        self._calling.set()

    async def through_faults(self):
        """Yields each fault's name, with the seconds that the takeover needed."""
        first, second, third = self.hosts
        yield "SIGKILL", await self.takeover(first, first.kill)
        await self._start_again(first)
        yield "SIGSTOP", await self.takeover(second, lambda: second.machine.signal(signal.SIGSTOP))
        second.machine.signal(signal.SIGCONT)
        yield "network cut", await self.takeover(third, third.machine.cut)
        third.machine.heal()
        for host in self.hosts:
            yield "SIGTERM", await self.takeover(host, lambda host=host: self._drain(host))
            assert await host.ended() == 0
            await self._start_again(host)
        yield "database crash and restart", await self.takeover(first, lambda: asyncio.to_thread(self.database.restart))
        await self.even()

    async def audit(self):
        """Every acknowledged submission is stored once and answered once, and no call has started twice."""
        said, answers = Counter(), Counter()
        for name in {name for name, _ in self.acknowledged.values()}:
            for entry in (await self._call("GET", f"/v1/conversations/{name}/entries?limit=1000"))["items"]:
                if entry["kind"] == "user":
                    said[entry["text"]] += 1
                elif entry["kind"] == "assistant" and entry["text"] and not entry["error"]:
                    answers[tuple(entry["text"].split(": "))] += 1
        once = dict.fromkeys(self.acknowledged, 1)
        assert said == once
        assert Counter(content for content, _ in answers.elements()) == once
        starts = Counter(what for what, _, _ in starts_in(self.folder))
        assert set(starts.values()) == {1}
        assert all(content.split()[1] in starts for content, ending in answers if ending == "ok")
        for partition in range(self.PARTITIONS):
            store = storage_for(self.store, read_only=True, partition=partition)
            await store.open()
            try:
                assert await verify(store) == []
            finally:
                await store.close()
        return Counter(ending for _, ending in answers.elements())


@asynccontextmanager
async def site(folder, leases=(None, None, None)):
    (folder / "app.py").write_text(APP)
    with Network() as network, (home := network.machine()).entered(), database_on(home) as database:
        store = database.url().replace("127.0.0.1", home.address)
        hosts = [Host(network.machine(), folder, store, lease) for lease in leases]
        try:
            for host in hosts:
                host.start()
            made = Site(folder, database, store, hosts)
            await made.even()
            yield made
        finally:
            for host in hosts:
                await host.http.aclose()
