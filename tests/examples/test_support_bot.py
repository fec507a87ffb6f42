import runpy
from contextlib import asynccontextmanager
from pathlib import Path

import httpx
import pytest

from support.watching import sleepers

STAFF = {"Authorization": "Bearer a-token-for-the-staff"}


@pytest.fixture
def deploy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REPERTORY_TOKEN", STAFF["Authorization"].split()[1])
    monkeypatch.delenv("SUPPORT_MODEL", raising=False)

    @asynccontextmanager
    async def running():
        example = runpy.run_path(Path(__file__).parents[2] / "examples" / "support_bot.py")
        app = example["app"]
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1")
        async with app.router.lifespan_context(app), client:
            yield client, example["harness"]

    return running


async def send(client, path, message_id, text, **query):
    body = {"id": message_id, "text": text}
    return (await client.post(f"/customers/{path}/messages", json=body, params={"wait": 60, **query})).json()


async def test_a_refund_in_a_thread_waits_for_the_staff_over_a_restart(deploy):
    async with deploy() as (client, harness):
        first = await send(client, "ada", "m1", "Where is A-17?")
        assert first["text"] == "A-17 is lost in the post."
        assert (await send(client, "ada", "m2", "And B-2?"))["text"] == "You have no order B-2."
        held = await send(client, "ada/threads/t", "m3", "Refund it.", at=first["entry_id"], wait=0)
        assert held["status"] == "placed"
        await sleepers(harness, "approval")
        assert (await send(client, "ada", "m4", "Where is A-17?"))["text"] == "A-17 is lost in the post."

    async with deploy() as (client, harness):
        assert (await client.get("/staff/v1/approvals")).status_code == 401
        (approval,) = (await client.get("/staff/v1/approvals", headers=STAFF)).json()["items"]
        assert approval["arguments"] == {"order": "A-17"}
        await client.post(f"/staff/v1/approvals/{approval['id']}", json={"allow": True}, headers=STAFF)
        assert (await send(client, "ada/threads/t", "m3", "Refund it."))["text"] == "Refunded 40 euros for A-17."
        assert (await send(client, "ada", "m5", "Where is A-17?"))["text"] == "A-17 is refunded."


async def test_a_customers_mistake_is_explained(deploy):
    async with deploy() as (client, _):
        theirs = await send(client, "bo", "m1", "Where is B-2?")
        assert "blank" in (await send(client, "ada", "m1", " "))["detail"]
        assert "m1" in (await send(client, "bo", "m1", "Something else."))["detail"]
        refused = await send(client, "ada/threads/t", "m1", "Hi.", at=theirs["entry_id"])
        assert "not in the transcript" in refused["detail"]
        refused = await send(client, "ada/threads/t", "m1", "Hi.", at="7")
        assert refused["detail"] == "'7' is not the id of any entry. Those look like e0_11_12."
