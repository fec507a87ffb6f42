"""A model that keeps and checks its requests, and a store that keeps its batches."""

import asyncio
import functools

from repertory.actors import Harness
from repertory.extensions import Scripted
from repertory.extensions.testing import FaultyStorage
from repertory.extensions.testing.loop import SkippingLoop
from repertory.extensions.testing.requests import request_problems
from repertory.storage.protocol import pages
from support.agents import calls_named_tools, make_harness


def is_summary(request):
    return "<conversation>" in request.messages[0].text


class Model(Scripted):
    """A request that a strict provider would refuse fails its run. Requests for a summary go to `summarize`."""

    def __init__(self, reply=calls_named_tools, *, summarize=lambda request: "SUMMARY", context_window=None):
        super().__init__(self._route, context_window=context_window)
        self.reply, self.summarize = reply, summarize
        self.requests, self.summaries = [], []

    def _route(self, request):
        assert not list(request_problems(request))
        (self.summaries if is_summary(request) else self.requests).append(request)
        return (self.summarize if is_summary(request) else self.reply)(request)

    def saw(self, index=-1):
        """The texts of a request's messages."""
        return [each.text for each in self.requests[index].messages]

    def harness(self, store="memory:", **options) -> Harness:
        return make_harness(store, providers={"test": self}, **options)


def in_turn(*replies):
    """Gives these replies one after another. An exception is raised, and a function is called."""
    left = list(replies)

    def reply(request):
        step = left.pop(0)
        if isinstance(step, BaseException):
            raise step
        return step(request) if callable(step) else step

    return reply


def held_by(gate, reply):
    """A reply that waits at a gate."""

    async def wait(request):
        await gate.wait()
        return reply

    return wait


class RecordingStorage(FaultyStorage):
    def __init__(self):
        super().__init__()
        self.batches = []

    async def commit(self, batch):
        await super().commit(batch)
        self.batches.append(dict(batch))

    def bytes_since(self, mark=0):
        return sum(len(key) + len(body or b"") for batch in self.batches[mark:] for key, body in batch.items())


async def rows_of(storage):
    return {key: body async for page in pages(storage, "") for key, body in page}


async def deletable_rows(storage):
    """Without the sums of usage and the tools that requests had, which belong to no conversation."""
    return {key: body for key, body in (await rows_of(storage)).items() if not key.startswith(("usage/", "setup/"))}


def in_skipped_time(test):
    """Runs an async test on a loop whose time passes only in waits, and at once."""

    @functools.wraps(test, assigned=("__name__", "__doc__"))
    def run(*args, **kwargs):
        with asyncio.Runner(loop_factory=lambda: SkippingLoop(60)) as runner:
            runner.get_loop().on_stuck = lambda why: runner.get_loop().stop()
            runner.run(test(*args, **kwargs))

    return run
