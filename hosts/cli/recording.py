"""A stored conversation as a recording: its steps, parted into runs, with the subagents that each step started."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, takewhile
from typing import Any

from ...actors import Conversation, Entry, Harness, NotFound
from ...actors.hosting import agent_as_of, submissions_of
from ...extensions.histories import History
from ...extensions.testing.replaying.steps import Step, Transcript, plain
from ...storage import keys
from ...storage.records import SubmissionRecord


async def record(harness: Harness[Any], chat: Conversation) -> Step:
    info = await chat.info()
    recording = {"name": info.name, "metadata": plain(info.metadata), **await _Recorder(harness, chat).read()}
    return {name: value for name, value in recording.items() if value}


def calls_in(recording: Step) -> Iterator[Step]:
    for step in (step for run in recording["runs"] for step in run["steps"]):
        yield from step.get("calls", ())
        yield from (call for each in step.get("subagents", ()) for call in calls_in(each))


class _Recorder:
    def __init__(self, harness: Harness[Any], chat: Conversation) -> None:
        self._harness, self._chat = harness, chat
        self._runs: list[Step] = []
        self._live: SubmissionRecord | None = None
        """What began the newest run, unless something has been written after its end."""
        self._boundary = 0
        """The commit of its newest entry. What joins a run is placed in the commit that begins it or ends a round."""
        self._entries: set[str] = set()

    async def read(self) -> Step:
        chat, transcript = self._chat, Transcript()
        entries, submissions = [each async for each in chat.entries()], await submissions_of(chat)
        inputs = {each.entry: each for each in submissions if each.entry}
        imported = self._imported(entries, inputs)
        retries = await self._retries(submissions, entries, inputs)
        self._entries = {each.id for each in entries}
        responses: dict[str, Step] = {}
        for entry in entries[len(imported) :]:
            while retries and retries[-1][0] < keys.number_of(entry.id):
                self._retry(retries.pop()[1])
            if (step := await transcript.add(chat, entry)) is not None:
                self._place(entry, step, inputs.get(entry.id))
                if "calls" in step:
                    responses[entry.id] = step
            if entry.kind in ("assistant", "tool_result"):
                self._boundary = entry.seq
            if self._live is not None and "agent" not in self._runs[-1]:
                self._runs[-1]["agent"] = plain(await agent_as_of(chat, entry))
        for _, each in reversed(retries):
            self._retry(each)
        await self._add_subagents(responses)
        history = History((await chat.messages())[: len(imported)]).to_anthropic()["messages"] if imported else None
        return {**({"history": history} if history else {}), "runs": list(self._tidy_runs())}

    def _imported(self, entries: list[Entry], inputs: dict[str, SubmissionRecord]) -> list[Entry]:
        """An import is one commit into an empty conversation, with no submission."""
        if not entries or entries[0].id in inputs or entries[0].kind not in ("user", "assistant"):
            return []
        return [each for each in entries if each.seq == entries[0].seq]

    async def _retries(
        self, submissions: list[SubmissionRecord], entries: list[Entry], inputs: dict[str, SubmissionRecord]
    ) -> list[tuple[str, SubmissionRecord]]:
        """Newest first, each with the number of its run. That follows those of the queued writes, which go first."""
        ends = {each.conversation_id: keys.number_of(each.id) for each in entries} | {self._chat.id: keys.end_of("")}
        written, found = {keys.number_of(entry) for entry, each in inputs.items() if each.lane == "write"}, []
        for each in submissions:
            home, number = keys.conversation_of(each.id), keys.number_of(each.id)
            if each.entry or each.lane == "write" or each.status == "queued" or number > ends.get(home, ""):
                continue
            run = next(n for n in count(keys.from_ordinal(number) + 1) if keys.ordinal(n) not in written)
            # An input that was withdrawn looks like a retry that was aborted, but began no run.
            if each.reason != "aborted" or await self._is_run(keys.member_id("t", home, run)):
                found.append((keys.ordinal(run), each))
        return sorted(found, key=lambda each: each[0], reverse=True)

    async def _is_run(self, task_id: str) -> bool:
        with suppress(NotFound):
            return (await (await self._harness.task(task_id)).info()).kind == "repertory.run"
        return False

    def _retry(self, submission: SubmissionRecord) -> None:
        if self._runs and "retry" in self._runs[-1] and not self._runs[-1]["steps"]:
            self._runs.pop()  # It left no step, so the next says as much.
        self._begin(submission)["retry"] = {"metadata": plain(submission.metadata)} if submission.metadata else {}

    def _place(self, entry: Entry, step: Step, sent: SubmissionRecord | None) -> None:
        if sent is None:
            _rename(step, {"user": "nudge", "reset": "handoff"})
        else:
            step |= {"metadata": plain(sent.metadata)} if sent.metadata else {}
            _rename(step, {"user": "write"} if sent.lane == "write" else {})
            if not self._joins(entry, sent):
                self._begin(None if sent.lane == "write" else sent)
                self._boundary = entry.seq
        (self._runs[-1] if self._runs else self._begin(None))["steps"].append(step)

    def _joins(self, entry: Entry, sent: SubmissionRecord) -> bool:
        """Whether it was placed in the newest run. The commit that ends a run may also begin the next."""
        if (live := self._live) is None or entry.seq != self._boundary:
            return False
        if live.answer in self._entries and str(live.answer) < entry.id:
            return False
        same_end = (sent.answer, sent.reason, sent.status) == (live.answer, live.reason, live.status)
        latest = takewhile(lambda step: "model" not in step, reversed(self._runs[-1]["steps"]))
        is_reset = any("model" in step for step in self._runs[-1]["steps"]) and any("reset" in step for step in latest)
        return sent.lane == "write" or (same_end and not is_reset)

    def _begin(self, submission: SubmissionRecord | None) -> Step:
        """What is written between runs belongs to the next. With none to come, it is a run with no end."""
        if not self._runs or "end" in self._runs[-1]:
            self._runs.append({"steps": []})
        self._live, run = submission, self._runs[-1]
        if submission is not None:
            is_answered = submission.answer in self._entries  # A fork may have been made before that.
            run["end"] = submission.reason or ("done" if is_answered else "unfinished")
            run |= {"detail": submission.detail} if submission.detail else {}
        return run

    def _tidy_runs(self) -> Iterator[Step]:
        """An agent is given where it changes."""
        agent: Step = {}
        for run in self._runs:
            if run.setdefault("agent", agent) == agent:
                del run["agent"]
            agent = run.get("agent", agent)
            yield {name: run[name] for name in ("agent", "retry", "steps", "end", "detail") if name in run}

    async def _add_subagents(self, responses: dict[str, Step]) -> None:
        """Each belongs to the last response before the task that made it. A fork inherits those of its source."""
        for author in dict.fromkeys(map(keys.conversation_of, responses)):
            ids = [each for each in responses if keys.conversation_of(each) == author]
            numbers = list(map(keys.number_of, ids))
            found = []
            with suppress(NotFound):  # The source of a fork was deleted, and its subagents with it.
                found = [each async for each in self._harness.conversations(parent=author) if each.owner_id]
            for info in sorted(found, key=lambda each: (each.owner_id, each.id)):
                if (place := bisect_left(numbers, keys.number_of(str(info.owner_id)))) > 0:
                    subagent = await self._harness.conversation(info.id, create=False)
                    if (recorded := await _Recorder(self._harness, subagent).read())["runs"]:
                        responses[ids[place - 1]].setdefault("subagents", []).append(recorded)


def _rename(step: Step, names: dict[str, str]) -> None:
    renamed = {names.get(name, name): value for name, value in step.items()}
    step.clear()
    step |= renamed
