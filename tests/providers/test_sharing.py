"""Many conversations on one provider."""

import asyncio
import time

import pytest

from repertory.actors import Message, ModelError, Request
from support.fake_models import Reply, ask, error


class Held:
    """A reply that waits to be let go, and lists who asked."""

    def __init__(self):
        self.asked = asyncio.Queue()
        self.go = asyncio.Semaphore(0)
        self.in_flight = self.most = 0

    async def __call__(self, request):
        self.in_flight += 1
        self.most = max(self.most, self.in_flight)
        self.asked.put_nowait(request.body["messages"][0]["content"])
        await self.go.acquire()
        self.in_flight -= 1
        return Reply("ok")


def start(provider, conversation):
    request = Request("m", [Message("user", conversation)], conversation_id=conversation)
    return asyncio.create_task(provider.generate(request, lambda *_: None))


async def test_a_busy_conversation_does_not_starve_the_others(server):
    server.default = held = Held()
    provider = server.provider("chat", max_concurrency=1)
    tasks = [start(provider, name) for name in "aaaaabbc"]
    order = ""
    for _ in tasks:
        order += await held.asked.get()
        held.go.release()
    await asyncio.gather(*tasks)
    await provider.close()
    assert (order, held.most) == ("aabcabaa", 1)


async def test_cancelled_requests_give_their_places_back(server):
    server.default = held = Held()
    provider = server.provider("chat", max_concurrency=2)
    tasks = [start(provider, name) for name in "abcdef"]
    assert {await held.asked.get(), await held.asked.get()} == {"a", "b"}
    for task in tasks[:4]:
        task.cancel()
    assert {await held.asked.get(), await held.asked.get()} == {"e", "f"}
    await provider.close()
    for _ in range(4):
        held.go.release()
    assert [reply.text for reply in await asyncio.gather(*tasks[4:])] == ["ok", "ok"]


async def test_a_429_holds_back_every_conversation_then_lets_them_in_by_degrees(server):
    server.replies.append(error(429, "Slow down", {"retry-after-ms": "200"}))
    server.default = held = Held()
    provider, began = server.provider("chat"), time.monotonic()
    with pytest.raises(ModelError):
        await start(provider, "first")
    tasks = [start(provider, name) for name in "abcdefg"]
    await held.asked.get()
    assert time.monotonic() - began >= 0.2
    for wave in (1, 2):
        assert held.most == wave
        for _ in range(wave):
            held.go.release()
        for _ in range(wave * 2):
            await held.asked.get()
    assert held.most == 4
    for _ in range(4):
        held.go.release()
    await asyncio.gather(*tasks)
    await provider.close()


async def test_running_out_of_credit_pauses_nobody(server):
    server.replies.append(error(429, "Pay", {"retry-after": "60"}, code="insufficient_quota"))
    provider = server.provider("chat")
    with pytest.raises(ModelError):
        await ask(provider)
    assert (await asyncio.wait_for(ask(provider), 30)).text == "ok"


async def test_a_closed_provider_works_on_another_loop(server):
    provider = server.provider("chat")
    await ask(provider)
    assert (await asyncio.to_thread(asyncio.run, ask(provider))).text == "ok"
