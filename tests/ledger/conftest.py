import pytest

from repertory.extensions.testing import FaultyStorage
from support.agents import make_harness


@pytest.fixture
def storage():
    return FaultyStorage()


@pytest.fixture
async def harness(storage):
    async with make_harness(storage) as harness:
        yield harness


@pytest.fixture
async def chat(harness):
    return await harness.root()
