"""A conversation as a chat shows it: turns, each a user's message and the steps of the reply."""

import asyncio
from collections.abc import AsyncGenerator, Collection, Iterator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Final, Literal, TypeAlias

from ....actors import Answer, Conversation, Entry, File, Frame, Json, Retracted, Submission
from ....actors.hosting import submissions_of
from ..access import Access
from .parked import Parked, inner_calls, open_calls, parked_calls, signal_of

Channel: TypeAlias = Literal["thinking", "text"]

_SILENCE: Final[Mapping[Channel, str]] = {"thinking": "", "text": ""}


@dataclass(slots=True)
class Turn:
    id: str
    """The id that the client gave the message, or else its entry's."""
    entry: Entry
    submission_id: str | None
    """An imported message has none."""
    steps: list[Entry] = field(default_factory=list)
    """The model's responses."""
    results: dict[str, Entry] = field(default_factory=dict)
    decisions: dict[str, Entry] = field(default_factory=dict)
    """Like `results`, by the id of the call."""
    last: str = ""
    """The id of its newest entry."""
    files: dict[str, Sequence[File]] = field(default_factory=dict)
    """By the id of the entry, after `load_files`."""

    def add(self, entry: Entry) -> None:
        self.last = entry.id
        if entry.kind == "assistant":
            if self.steps and self.steps[-1].error:  # A crash cut it off, and this one takes its place.
                self.steps.pop()
            if entry.error in (None, "aborted"):
                self.steps.append(entry)
        elif entry.kind == "tool_result":
            self.results[entry.data["call"]] = entry
        elif entry.kind == "approval_decision":
            self.decisions[entry.data["call"]] = entry

    async def load_files(self, chat: Conversation) -> None:
        for entry in (self.entry, *self.results.values()):
            if entry.id not in self.files:
                found = await chat.attachments(entry) if entry.data.keys() & {"images", "files"} else []
                self.files[entry.id] = [it if isinstance(it, File) else File(it.data, it.media_type) for it in found]


async def read_turns(chat: Conversation, through: str | None = None) -> list[Turn]:
    submissions = {each.entry: (each.id, each.request_id) for each in await submissions_of(chat)}
    turns: list[Turn] = []
    async with aclosing(chat.entries()) as entries:
        async for entry in entries:
            if through is not None and entry.id > through:
                break
            # The harness speaks as the user too, as when it asks for a correction. That starts no turn.
            if entry.kind == "user" and (entry.id in submissions or not turns or not turns[-1].submission_id):
                submission_id, request_id = submissions.get(entry.id, (None, None))
                turns.append(Turn(request_id or entry.id, entry, submission_id))
            if turns:
                turns[-1].add(entry)
    return turns


async def with_files(chat: Conversation, turns: Sequence[Turn]) -> Sequence[Turn]:
    for each in turns:
        await each.load_files(chat)
    return turns


@dataclass(frozen=True, slots=True)
class Began:
    pass


@dataclass(frozen=True, slots=True)
class Delta:
    channel: Channel
    text: str


@dataclass(frozen=True, slots=True)
class Ended:
    """There is no more to show for now."""

    answer: Answer
    parked: Sequence[Parked] = ()
    open_calls: int = 0
    """Of the last step, those with no result yet."""

    @property
    def error(self) -> str | None:
        if self.answer.status == "queued":
            return "The message is kept, and waits behind a run that failed. Send another to go on."
        if self.answer.reason in (None, "aborted"):
            return None
        return self.answer.detail or f"There is no answer ({self.answer.reason})."


Event: TypeAlias = Began | Delta | Retracted | Entry | Ended


class Reply:
    """Follows the reply to one message, from its start or `after` an entry, to its end or until it awaits the client.

    It reads only what is stored, so it tells the same after a reload, after a crash, and to any number of clients.
    """

    turn: Turn
    """As far as it has been told. It is set by the time of `Began`."""

    def __init__(
        self, access: Access, chat: Conversation, submission: Submission, signals: Collection[str], after: str | None
    ) -> None:
        self.chat, self.after = chat, after
        self._access, self._submission, self._signals = access, submission, signals
        self._shown = _SILENCE

    async def events(self) -> AsyncGenerator[Event, None]:
        async with aclosing(self._views()) as views:
            async for view, inner in views:
                answer = await self._submission.info()
                if answer.input_id is None:
                    if answer.status == "unanswered" or view["conversation"]["run_id"] is None:
                        yield Ended(answer)
                        return
                    continue
                if not hasattr(self, "turn"):
                    self.turn = await self._turn_so_far(answer, answer.input_id)
                    yield Began()
                newest = view["entries"][-1]["id"]
                if answer.status == "placed" and newest < self.turn.last:  # The frame is older than what was read.
                    continue
                if answer.status != "placed" or newest > self.turn.last:
                    async for event in self._new_entries(answer, newest):
                        yield event
                if answer.status != "placed":
                    yield Ended(answer)
                    return
                for event in self._show(view["streaming"] or _SILENCE):
                    yield event
                parked = parked_calls(view, self._signals)
                if inner or (parked and all(each["sleep"] for each in view["tools"])):
                    yield Ended(answer, [*parked, *inner], len(open_calls(view)))
                    return

    async def _turn_so_far(self, answer: Answer, input_id: str) -> Turn:
        """It is read backwards, so a long chat costs no more."""
        told = []
        async with aclosing(self.chat.entries(reverse=True)) as entries:
            async for entry in entries:
                if entry.id <= (self.after or input_id):
                    told.append(entry)
                if entry.id <= input_id:
                    break
        turn = Turn(answer.request_id or input_id, told[-1], answer.submission_id)
        for entry in reversed(told):
            turn.add(entry)
        return turn

    async def _views(self) -> AsyncGenerator[tuple[Json, Sequence[Parked]], None]:
        """The view at each change. A subagent that parks changes nothing in it, so the task tree is watched too."""
        async with aclosing(self.chat.watch(window=1)) as frames, aclosing(self.chat.watch_tasks()) as trees:
            frame = asyncio.ensure_future(anext(frames))
            tree: asyncio.Future[Frame] | None = None
            try:
                while True:
                    await asyncio.wait(filter(None, (frame, tree)), return_when=asyncio.FIRST_COMPLETED)
                    if frame.done():
                        yield (view := frame.result().view), ()
                        frame = asyncio.ensure_future(anext(frames))
                        if tree is None and view["tools"]:  # Most replies are spared its cost.
                            tree = asyncio.ensure_future(anext(trees))
                    if tree is not None and tree.done():
                        tasks, tree = tree.result().view, asyncio.ensure_future(anext(trees))
                        if any(signal_of(each) in self._signals for each in tasks["tasks"]):
                            view = await self.chat.view(window=1)
                            yield view, await inner_calls(self._access, view, tasks, self._signals)
            finally:
                steps = [each for each in (frame, tree) if each is not None]
                for step in steps:
                    step.cancel()
                await asyncio.gather(*steps, return_exceptions=True)

    async def _new_entries(self, answer: Answer, newest: str) -> AsyncGenerator[Event, None]:
        async with aclosing(self.chat.entries(after=self.turn.last)) as entries:
            async for entry in entries:
                is_next_turn = entry.kind == "user" and entry.id > (answer.entry_id or "")
                if entry.id > newest if answer.status == "placed" else is_next_turn:
                    return
                stands = entry.error is None or entry.error == answer.reason == "aborted"
                if entry.kind == "assistant":
                    whole = {"thinking": entry.data.get("thinking", ""), "text": entry.text}
                    for event in self._show(whole if stands else _SILENCE):
                        yield event
                    self._shown = _SILENCE
                self.turn.add(entry)
                await self.turn.load_files(self.chat)
                if entry.kind == "tool_result" or (entry.kind == "assistant" and stands):
                    yield entry

    def _show(self, now: Mapping[str, str] | Mapping[Channel, str]) -> Iterator[Event]:
        if not all(now[channel].startswith(text) for channel, text in self._shown.items()):
            self._shown = _SILENCE
            yield Retracted("dropped")
        shown, self._shown = self._shown, {channel: now[channel] for channel in _SILENCE}
        for channel, text in self._shown.items():
            if text != shown[channel]:
                yield Delta(channel, text[len(shown[channel]) :])
