import pytest

from repertory.storage import MemoryStorage, storage_for
from support.disks import JsonlDisk, SqliteDisk
from support.postgres import postgres_server, postgres_url  # noqa: F401


@pytest.fixture
def new_address(request, tmp_path):
    """Gives the address of a store that does not exist yet."""
    numbers = iter(range(10_000))

    def make(backend):
        number = next(numbers)
        if backend == "postgres":
            schema = f"{tmp_path.parent.name}-{tmp_path.name}-{number}"[-63:]
            return f"{request.getfixturevalue('postgres_server').url()}?schema={schema}"
        return {"sqlite": f"{tmp_path}/store-{number}.db", "jsonl": f"jsonl:{tmp_path}/store-{number}"}[backend]

    return make


@pytest.fixture(params=["sqlite", "jsonl", "postgres"])
def address(request, new_address):
    return new_address(request.param)


@pytest.fixture(params=["sqlite", "jsonl"])
def file_address(request, new_address):
    return new_address(request.param)


@pytest.fixture
def new_store(new_address):
    """Gives a function that makes Storage objects for one new store. A back end is named as in "sqlite-power"."""

    def make(variant):
        backend, _, durability = variant.partition("-")
        if backend == "memory":
            store = MemoryStorage()
            return lambda: store
        address = new_address(backend)
        return lambda: storage_for(address, durability=durability or "process")

    return make


@pytest.fixture(params=["sqlite", "jsonl"])
def disk(request, tmp_path, monkeypatch):
    folder = tmp_path / "disk"
    return SqliteDisk(folder) if request.param == "sqlite" else JsonlDisk(folder, monkeypatch)
