import pytest

from repertory.storage import storage_for


@pytest.fixture(params=["sqlite", "jsonl", "postgres"])
def store(request, tmp_path):
    if request.param == "postgres":
        return storage_for(request.getfixturevalue("postgres_url"))
    return storage_for(f"{'jsonl:' if request.param == 'jsonl' else ''}{tmp_path}/store")
