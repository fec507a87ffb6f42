import asyncio

import pytest

from repertory.actors import HarnessPoisoned, StorageLocked
from repertory.hosts.reopening import keep_open
from support.clinic import clinic


async def test_a_harness_comes_back_with_its_handles_when_its_database_does(postgres_server, postgres_url):
    reopened = asyncio.Event()
    async with keep_open(clinic(postgres_url), on_reopen=reopened.set) as harness:
        chat = await harness.conversation("chat")
        await asyncio.to_thread(postgres_server.stop)
        with pytest.raises(HarnessPoisoned):
            await chat.submit("hello", request_id="first")
        await asyncio.to_thread(postgres_server.start)
        await reopened.wait()
        assert (await chat.ask("hello", request_id="first")).text == "hello: heard"
    assert not harness.is_open


async def test_a_failure_of_the_first_opening_is_raised(tmp_path):
    async with clinic(tmp_path / "agents.db"):
        with pytest.raises(StorageLocked):
            async with keep_open(clinic(tmp_path / "agents.db")):
                pass
