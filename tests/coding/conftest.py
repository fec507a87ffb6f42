import pytest

from repertory.extensions.coding import Coding
from support.obedient import Obedient, obedient_harness
from support.prefixes import FACTORIES


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    (tmp_path / "my project").mkdir()
    return tmp_path / "my project"


@pytest.fixture
def kind():
    """Tests that depend on the environment parametrize this."""
    return "local"


@pytest.fixture
def model():
    return Obedient()


@pytest.fixture
async def harness(folder, kind, model):
    async with obedient_harness(Coding(), directory=folder, environment=FACTORIES[kind], model=model) as harness:
        yield harness


@pytest.fixture
async def chat(harness):
    return await harness.conversation("chat")
