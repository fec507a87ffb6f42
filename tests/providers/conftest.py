import os

import pytest

from support.fake_models import PROTOCOLS, FakeModels


@pytest.fixture(autouse=True)
def no_real_accounts(monkeypatch):
    for name in list(os.environ):
        if name.upper().endswith(("_API_KEY", "_BASE_URL", "_PROXY")) or name == "OLLAMA_CONTEXT_LENGTH":
            monkeypatch.delenv(name)


@pytest.fixture
async def server():
    async with FakeModels() as fake:
        yield fake


@pytest.fixture(params=PROTOCOLS)
def protocol(request):
    return request.param
