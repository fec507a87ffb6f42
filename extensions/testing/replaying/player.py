"""Plays the users and the model of a recording to one trial."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import fields
from itertools import takewhile
from typing import Any, TypeAlias

from ....actors import (
    Agent,
    Call,
    Context,
    Conversation,
    Emit,
    Extension,
    Harness,
    HarnessClosed,
    HarnessPoisoned,
    ModelError,
    ModelInfo,
    Provider,
    RepertoryError,
    Request,
    Response,
    Submission,
    Usage,
)
from ...histories import History
from .calls import Calls
from .comparing import Mismatch
from .stage import Difference, Stage, difference
from .steps import SENT, Step, attachments_of, kind_of
from .tracks import Track, end_text, was_cut_off

Setup: TypeAlias = Callable[[Conversation], Awaitable[object]]


class Player(Extension, Provider):
    """It is installed last, and stands in for every provider."""

    def __init__(self, recording: Step, stage: Stage, calls: Calls, setup: Setup | None) -> None:
        super().__init__("repertory.replay", wrap_tool={"*": calls.around}, wrap_request=_summary, mandatory=True)
        self._recording, self._stage, self._calls, self._setup = recording, stage, calls, setup
        self._run = 0

    async def open(self, harness: Any) -> None:
        self._stage.harness = harness

    async def play(self, harness: Harness[Any]) -> None:
        """The trial's app. After a crash, it goes on with the run that it had reached."""
        stopped, recording = self._stage.stopped, self._recording
        chat = await harness.conversation(recording.get("name") or "replay", metadata=recording.get("metadata"))
        if chat.id not in self._stage.tracks:
            await self._prepare(chat)
        jobs: list[asyncio.Future[Any]] = [asyncio.create_task(job(chat)) for job in (self._ask, self._calls.approve)]
        try:
            done, _ = await asyncio.wait([*jobs, stopped], return_when=asyncio.FIRST_COMPLETED)
        finally:
            for job in jobs:
                job.cancel()
            await asyncio.gather(*jobs, return_exceptions=True)
        if not stopped.done():
            done.pop().result()
        elif (found := stopped.result()) is not None:
            raise found
        else:
            await chat.abort()

    async def _prepare(self, chat: Conversation) -> None:
        if history := self._recording.get("history"):
            await chat.import_messages(History.parse(history).messages)
        if self._setup is not None:
            await self._setup(chat)
        earlier = [each.id async for each in chat.entries()]
        self._stage.chat_id = chat.id
        self._stage.tracks[chat.id] = Track(self._recording, after=max(earlier, default=None))

    async def _ask(self, chat: Conversation) -> None:
        track = self._stage.tracks[chat.id]
        while self._run < len(track.runs):
            run, stop = track.runs[self._run], track.stops[self._run]
            asked = await self._begin(chat, run, stop - len(run["steps"]))
            answer = await asked.wait() if asked else None
            await self._stage.compare(track)
            reason, place = (answer and answer.reason) or "done", len(track.today.steps)
            if place < stop or (answer and reason != run["end"] and not was_cut_off(run)):
                today = end_text(reason, answer.detail if answer else None)
                await self._stage.stop(_next_differs(track, place, self._run, today))
            self._run += 1

    async def _begin(self, chat: Conversation, run: Step, start: int) -> Submission | None:
        """Each input has a request id, so this can be done again after a crash."""
        if "agent" in run and len(self._stage.tracks[chat.id].today.steps) <= start:  # Later, a tool may change it.
            agent = Agent.from_data(run["agent"])
            await chat.configure(**{each.name: getattr(agent, each.name) for each in fields(agent)})
        opening, asked = list(takewhile(lambda step: kind_of(step) in SENT, run["steps"])), None
        for number, step in enumerate(opening):
            asks = "end" in run and "retry" not in run and step is opening[-1]
            asked = await self._send(chat, start + number, step, asks=asks)
        if "retry" in run:
            return await chat.retry(request_id=f"retry {self._run}", metadata=run["retry"].get("metadata"))
        return asked if "end" in run else None

    async def _send(self, chat: Conversation, place: int, step: Step, *, asks: bool) -> Submission:
        text = step[kind_of(step)]
        options: dict[str, Any] = {"request_id": f"step {place}", "metadata": step.get("metadata")}
        try:
            if asks:
                return await chat.submit([text, *attachments_of(step)], when_busy="steer", **options)
            return await (chat.reset(text, **options) if "reset" in step else chat.write(text, kind="user", **options))
        except (HarnessClosed, HarnessPoisoned):
            raise
        except RepertoryError as error:
            refused = _next_differs(self._stage.tracks[chat.id], place, self._run, f"The input is refused: {error}")
        return await self._stage.stop(refused)

    def describe(self, model: str) -> ModelInfo:
        return ModelInfo(priced=True)

    async def generate(self, request: Request, emit: Emit) -> Response:
        stage, is_top = self._stage, request.conversation_id == self._stage.chat_id
        if (track := await stage.track_of(request.conversation_id)) is None:
            raise ModelError("The recording does not have this conversation.")
        await stage.compare(track)
        chat, place = await stage.chat(request.conversation_id), len(track.today.steps)
        number = self._run if is_top else track.run_at(place - 1)
        run, has_ended = track.runs[number], place >= track.stops[number]
        if not has_ended and "model" in track.recorded[place]:
            for later, step in track.after(place):
                if is_top and kind_of(step) in SENT:  # It came while the run was live, and joins at the next boundary.
                    await self._send(chat, later, step, asks="user" in step)
            return _response(track.recorded[place])
        if has_ended and run.get("end") == "model_error":
            raise ModelError(run.get("detail", "The request failed."))
        if has_ended and "end" in run and was_cut_off(run):
            await chat.abort(wait=False)
            await asyncio.Future()
        return await stage.stop(_next_differs(track, place, number, "The model is asked."))


def _next_differs(track: Track, place: int, run: int, today: str) -> Difference:
    return difference(track.where(place, run), Mismatch("the next step", track.expected(place, run), today))


async def _summary(ctx: Context, request: Request, proceed: Callable[[Request], Awaitable[Any]]) -> Any:
    """For a tool or a hook that asks for one. No recorded response depends on it."""
    return Response("A replay writes no summary.") if ctx.summarizing else await proceed(request)


def _response(step: Step) -> Response:
    def arguments(call: Step) -> Any:
        """What could not be read was stored as none."""
        unread = call.get("error") == "invalid_arguments" and call["result"].startswith("The arguments for ")
        return "{" if unread else call["arguments"]

    flags = {name: step[name] for name in ("thinking", "truncated", "paused", "keep") if name in step}
    calls = [Call(each["name"], arguments(each)) for each in step.get("calls", ())]
    return Response(step["model"], calls, usage=Usage(**step.get("usage", {})), **flags)
