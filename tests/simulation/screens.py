"""A watcher that builds its view from frames alone, and must end with what a fresh read gives."""

import asyncio
import contextlib

from repertory.actors import HarnessClosed, HarnessPoisoned, NotFound, apply_ops

WINDOW = 5


class Screen:
    def __init__(self, world, harness, chat):
        self.world, self.id = world, chat.id
        self.view = self.following = None
        self.attach(harness)

    def attach(self, harness):
        if self.following is not None:
            self.following.cancel()
        self.following = asyncio.create_task(self._follow(harness))

    async def _follow(self, harness):
        with contextlib.suppress(HarnessClosed, HarnessPoisoned, NotFound):
            chat = await harness.conversation(self.id, create=False)
            async for frame in chat.watch(window=WINDOW):
                stored = self.world.rows["clock"]["seq"]
                self.world.expect(frame.seq <= stored, f"a watcher saw commit {frame.seq} when {stored} were stored")
                self.view = frame.view if frame.ops is None else apply_ops(self.view, frame.ops)

    async def check(self, harness):
        """Only while nothing is being committed."""
        if not self.world.is_deleted(self.id):
            assert not self.following.done(), f"The watch of {self.id} ended: {self.following.exception()!r}"
            commits = self.world.trial.commits
            fresh = await (await harness.conversation(self.id)).view(window=WINDOW)
            if commits == self.world.trial.commits:
                for name in fresh:
                    assert self.view[name] == fresh[name], f"A watcher has {self.view[name]}, and a read {fresh[name]}"
                self.world.exercised["screen compared"] += 1
