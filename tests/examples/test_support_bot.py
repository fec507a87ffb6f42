import json
import runpy
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from repertory.actors import File
from support.servers import bearer, serving
from support.watching import sleepers

EXAMPLES = Path(__file__).parents[2] / "examples"
RECEIPT = {"type": "file", "url": File((EXAMPLES / "receipt.pdf").read_bytes(), "application/pdf").data_url()}


@pytest.fixture
def deploy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SUPPORT_MODELS", raising=False)

    @asynccontextmanager
    async def running():
        example = runpy.run_path(EXAMPLES / "support_bot.py")
        async with serving(example["harness"], authenticate=example["SESSIONS"].get) as served:
            yield served

    return running


def request(customer, message_id, part):
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part]
    body = {"id": "help", "messages": [{"id": message_id, "role": "user", "parts": parts}]}
    return {"method": "POST", "url": "/v1/ui/vercel", "json": body, "headers": bearer(customer)}


async def send(served, *message):
    response = await served.http.request(**request(*message))
    if response.is_error:
        return response.json()["error"]["message"]
    chunks = [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]
    return "".join(each.get("delta", "") for each in chunks)


async def test_a_refund_waits_for_the_staff_over_a_restart(deploy):
    async with deploy() as served:
        assert await send(served, "ada", "m1", RECEIPT) == "A-17 is lost in the post."
        async with served.http.stream(**request("ada", "m2", "Refund it.")):
            await sleepers(served.harness, "approval")

    async with deploy() as served:
        (approval,) = (await served.http.get("/v1/approvals", headers=bearer("sam"))).json()["items"]
        allow = {"url": f"/v1/approvals/{approval['id']}", "json": {"allow": True}}
        assert (await served.http.post(**allow, headers=bearer("ada"))).status_code == 403
        await served.http.post(**allow, headers=bearer("sam"))
        assert await send(served, "ada", "m2", "Refund it.") == "Refunded 40 euros for A-17. It goes to [card]."


async def test_customers_are_kept_apart_and_card_numbers_out(deploy):
    async with deploy() as served:
        assert await send(served, "ada", "m1", "Where is A-17?") == "A-17 is lost in the post."
        assert await send(served, "bo", "m1", "Where is it?") == "Which order is it about?"
        assert await send(served, "bo", "m2", "Where is A-17?") == "You have no order A-17."
        assert await send(served, "bo", "m3", "Use 4111 1111 1111 1111.") == "Please do not send card numbers."
