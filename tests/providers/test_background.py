"""Responses that the server works on by itself."""

import pytest

from repertory.actors import Agent, Deferred, Harness, ModelError
from support.fake_models import Reply, ask, error, parsed_calls


@pytest.fixture
def provider(server):
    return server.provider("responses", background=True, poll_interval=0.01)


async def test_a_handle_is_polled_until_the_reply_is_ready(server, provider):
    server.default, server.jobs_done = Reply("Looking", [("look", {"at": 1})]), False
    first = await ask(provider)
    second = await ask(provider, deferred=first.handle)
    assert isinstance(second, Deferred)
    assert second.poll_after == 0.01
    server.jobs_done = True
    response = await ask(provider, deferred=second.handle)
    assert (response.text, parsed_calls(response)) == ("Looking", [("look", {"at": 1})])
    assert len(server.jobs) == 1


async def test_a_failed_poll_starts_no_second_job(server, provider):
    deferred = await ask(provider)
    server.jobs["resp_1"] = error(503, "Busy")
    with pytest.raises(ModelError) as raised:
        await ask(provider, deferred=deferred.handle)
    assert (raised.value.retryable, len(server.jobs)) == (True, 1)


async def test_a_job_that_the_server_forgot_is_started_again(server, provider):
    deferred = await ask(provider)
    server.jobs.clear()
    deferred = await ask(provider, deferred=deferred.handle)
    assert (await ask(provider, deferred=deferred.handle)).text == "ok"


async def test_a_job_that_keeps_failing_is_given_up(server, provider):
    async def poll_failing_jobs(deferred):
        for _ in range(10):
            for job in server.jobs.values():
                job.update(status="failed", error={"code": "server_error", "message": "Crashed"})
            deferred = await ask(provider, deferred=deferred.handle)

    with pytest.raises(ModelError, match="Crashed") as raised:
        await poll_failing_jobs(await ask(provider))
    assert (raised.value.retryable, len(server.jobs)) == (False, 3)


async def test_an_abort_cancels_the_servers_job(server, provider):
    server.jobs_done, reports = False, []
    agent = Agent(model="fake/m")
    async with Harness("memory:", providers={"fake": provider}, agent=agent, on_report=reports.append) as harness:
        chat = await harness.root()
        await chat.submit("Think for long.")
        await server.received(2)
        await chat.abort()
    assert (server.jobs["resp_1"]["status"], reports) == ("cancelled", [])


async def test_cancelling_fails_only_if_the_job_may_go_on(server, provider):
    deferred = await ask(provider)
    await provider.cancel(deferred.handle)
    await provider.cancel({"response_id": "forgotten"})
    server.jobs["resp_1"] = error(503, "Busy, test-key")
    with pytest.raises(ModelError, match=r"503: Busy, \[key\]") as raised:
        await provider.cancel(deferred.handle)
    assert raised.value.__context__ is None
