"""A reply that the provider works on by itself."""

import asyncio

import pytest

from repertory.actors import CompactionPolicy, Deferred, ModelError
from repertory.extensions import Scripted
from support.agents import make_harness
from support.conversations import in_skipped_time


class Jobs(Scripted):
    def __init__(self, failure):
        super().__init__(lambda request: Deferred({"job": 7}, poll_after=3600))
        self.failure, self.cancelled = failure, []

    async def cancel(self, handle):
        self.cancelled.append(handle)
        if self.failure == "raises":
            raise ModelError("The server is down.")
        if self.failure == "hangs":
            await asyncio.Event().wait()


@pytest.mark.parametrize("failure", [None, "raises", "hangs"])
@in_skipped_time
async def test_an_abort_cancels_the_job_at_the_provider_that_has_it(failure):
    jobs, reports = Jobs(failure), []
    async with make_harness(providers={"test": jobs}, on_report=reports.append) as harness:
        chat = await harness.root()
        submission = await chat.submit("think for long")
        await asyncio.sleep(1)
        await chat.configure(model="other/model")
    async with harness:
        assert jobs.cancelled == []
        await chat.abort()
        assert (await submission.wait()).reason == "aborted"
    assert jobs.cancelled == [{"job": 7}]
    assert len(reports) == (failure is not None)


@in_skipped_time
async def test_an_abort_cancels_the_job_of_a_summary():
    jobs = Jobs(None)
    async with make_harness(providers={"test": jobs}, compaction=CompactionPolicy(keep_tokens=0)) as harness:
        chat = await harness.root()
        for text in ("one", "two", "three"):
            await chat.write(text, kind="user")
        await chat.compact()
        await asyncio.sleep(1)
        await chat.configure(model="other/model")
        await chat.abort()
    assert jobs.cancelled == [{"job": 7}]
