"""Knows where in the recording a trial stands, and stops it at the first difference. It outlives the crashes."""

import asyncio
from dataclasses import dataclass
from typing import Any, NoReturn

from ....actors import Conversation, Harness
from ..trial import Trial
from .comparing import Comparison, Mismatch, call_text, excerpt
from .steps import Step
from .tracks import Track


class Difference(AssertionError):
    """Today's code parts from the recording. The message says where first, and what each did there."""


@dataclass(frozen=True, slots=True)
class Located:
    """A call of a model's, and its place in the recording."""

    track: Track
    place: int
    number: int
    task_id: str

    @property
    def recorded(self) -> Step:
        call: Step = self.track.recorded[self.place]["calls"][self.number]
        return call

    def differs(self, recorded: str, today: str) -> Difference:
        what = f"the call {excerpt(call_text(self.recorded), length=120)}"
        return difference(self.track.where(self.place), Mismatch(what, recorded, today))


def difference(where: str, mismatch: Mismatch) -> Difference:
    return Difference("\n".join([f"The replay first differs at {where}, in {mismatch.what}.", *mismatch.lines()]))


class Stage:
    harness: Harness[Any]
    """The one that is open now."""

    def __init__(self, trial: Trial, comparison: Comparison) -> None:
        self.chat_id = ""
        self.tracks: dict[str, Track] = {}
        """By the id of today's conversation."""
        self.stored_calls: set[str] = set()
        """Those that were given their recorded result."""
        self.left_out: dict[str, None] = {}
        """The tools that took effect then, and have not run now."""
        self.stopped: asyncio.Future[Difference | None] = asyncio.get_running_loop().create_future()
        self._trial, self._comparison = trial, comparison

    async def chat(self, conversation_id: str) -> Conversation:
        return await self.harness.conversation(conversation_id, create=False)

    async def stop(self, found: Difference | None) -> NoReturn:
        """The caller goes no further, so that no tool runs once the two have parted."""
        if not self.stopped.done():
            self.stopped.set_result(found)
        while True:
            await asyncio.Future()

    async def compare(self, track: Track, beginning: str | None = None) -> None:
        """All that has happened in a conversation so far. `beginning` is a call that has passed its hooks."""
        newest = len(track.today.steps) - 1
        wanted = [track, *(each for (place, _), each in track.subagents.items() if place >= newest)]
        for conversation_id, each in list(self.tracks.items()):
            if each in wanted:
                await each.today.catch_up(await self.chat(conversation_id))
        for where, mismatch in track.mismatches(self._comparison, self.stored_calls, beginning):
            # A crash rightly cuts off a real tool that is not replay-safe, and nothing after that is recorded.
            await self.stop(None if mismatch.interrupted and self._trial.crashes else difference(where, mismatch))

    async def locate(self, task_id: str | None, beginning: str | None = None) -> Located | None:
        """The model's call that a task is, or works for. All up to it has then been compared."""
        below = None
        while task_id is not None:
            task = await (await self.harness.task(task_id)).info()
            if task.kind == "repertory.run" and below and (track := await self.track_of(task.conversation_id)):
                await self.compare(track, beginning)
                return Located(track, *track.today.calls[below.input["id"]], below.id)
            below, task_id = task, task.owner_id
        return None

    async def track_of(self, conversation_id: str) -> Track | None:
        """None for a conversation that no call waits for."""
        if conversation_id not in self.tracks:
            chat = await self.chat(conversation_id)
            if (call := await self.locate((await chat.info()).owner_id)) is not None:
                job = await anext((each.text async for each in chat.entries() if each.kind == "user"), "")
                if (track := self._claim_subagent(call, job)) is None:
                    await self.stop(call.differs("It starts no such subagent.", f"It asks a subagent: {job}"))
                self.tracks[conversation_id] = track
        return self.tracks.get(conversation_id)

    def _claim_subagent(self, call: Located, job: str) -> Track | None:
        """The recorded one with this job, or else any that is left, whose first step will then differ."""
        parent, masked = call.track, self._comparison.masked
        step = parent.recorded[call.place]
        jobs = [masked(each["runs"][0]["steps"][0].get("user", "")) for each in step.get("subagents", ())]
        alike = [number for number, each in enumerate(jobs) if each == masked(job)]
        # Calls that are the same have their subagents in the same order.
        twins = [call_text(each) for each in step["calls"][: call.number]].count(call_text(call.recorded))
        for number in (*alike[twins:], *alike, *range(len(jobs))):
            if (call.place, number) not in parent.subagents:
                above = f"{parent.where(call.place)}, in the subagent of {call.recorded['name']}, at its "
                return parent.subagents.setdefault((call.place, number), Track(step["subagents"][number], above))
        return None
