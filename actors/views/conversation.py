"""The view of a conversation: its newest entries, the answer being streamed, its calls, inbox, agent and documents."""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Final

from ...storage import Entry, Json, keys
from ...storage.records import TOOL_CALL, ConversationRecord, DocumentRecord, SubmissionRecord, TaskRecord, decode
from ...storage.values import EMPTY, FrozenDict, FrozenList
from ..conversations.events import RunEnded, RunStarted, Streamed, ToolStarted
from ..conversations.inbox import queued
from ..conversations.progress import streamed
from ..conversations.records import AGENT, lineage, stored_agent
from ..definitions.checks import require_number
from ..engine import Engine
from ..errors import NotFound
from ..ledger.draft import Draft
from ..ledger.feed import Publication
from .events import Retracted, TextDelta, ThinkingDelta, ToolEnded, ToolPrinted
from .infos import conversation_info
from .projection import Projection, as_data

WINDOW: Final = 100

_SILENCE: Final = FrozenDict(text="", thinking="")
_DELTAS: Final = {"thinking": ThinkingDelta, "text": TextDelta}


class ConversationView(Projection):
    def __init__(self, engine: Engine, conversation_id: str, window: int) -> None:
        require_number("A view's window", window, 0, whole=True)
        super().__init__(engine, (conversation_id, window), conversation_id)
        self._id = conversation_id
        self._window = window
        self._tasks = keys.members("task", "t", conversation_id)
        self._submissions = keys.members("submission", "s", conversation_id)
        self._documents = keys.documents(conversation_id)
        self._withdrawn: Mapping[str, str] | None = None
        """What was streamed, between its clearing and the entry that takes its place in the same commit."""

    async def load(self) -> int:
        ledger = self.engine.ledger
        seq, stretches, rest = await ledger.commit(self._read, needs=[keys.conversation(self._id)])
        # Entries never change, so they are read off the Ledger, up to the ids that the read above saw.
        newest: list[Entry] = []
        for author, last in stretches:
            if (wanted := self._window + 1 - len(newest)) > 0:
                rows = await ledger.scan(
                    keys.members("entry", "e", author), keys.just_after(keys.entry(last)), wanted, reverse=True
                )
                newest += [decode(key, body) for key, body in rows]
        entries = FrozenList(map(as_data, reversed(newest[: self._window])))
        self.value = FrozenDict(rest, entries=entries, earlier=len(newest) > self._window)
        return seq

    def _read(self, tx: Draft) -> tuple[int, Sequence[tuple[str, str]], Mapping[str, Json]]:
        record = tx.conversation(self._id)
        owned = map(keys.last_part, tx.scan(keys.members("live", "t", self._id)))
        calls = filter(_is_open_call, tx.get_many([keys.task(each) for each in sorted(owned) if each[0] == "t"]))
        partial = streamed(tx, tx.task(record.run)) if record.run else None
        documents = sorted(filter(_is_the_apps, tx.scan(self._documents).values()), key=attrgetter("name"))
        view = {
            "conversation": as_data(conversation_info(record)),
            "agent": self._agent(stored_agent(tx, self._id)),
            "streaming": FrozenDict(_SILENCE, task_id=record.run, **partial) if partial else None,
            "tools": FrozenList(FrozenDict(_call(each), output=streamed(tx, each).get("output", "")) for each in calls),
            "inbox": FrozenList(map(_queued, queued(tx, self._id))),
            "documents": FrozenList(map(_document, documents)),
        }
        return tx.seq - 1, list(lineage(tx, record)), view

    def _agent(self, stored: Mapping[str, Json]) -> Mapping[str, Json]:
        return FrozenDict({**self.engine.config.registry.default, **stored})

    def apply(self, commit: Publication) -> None:
        if (key := keys.conversation(self._id)) in commit.writes:
            self._follow_record(commit.writes[key])
        if (agent := commit.writes.get(keys.document(self._id, AGENT))) is not None:
            self.edit("set", ["agent"], self._agent(agent.value))
        for key, record in commit.writes.items():
            if key.startswith(self._tasks):
                self._follow_task(keys.last_part(key), record)
            elif key.startswith(self._submissions):
                waits = record is not None and record.status == "queued"
                self.put("inbox", keys.last_part(key), _queued(record) if waits else None)
            elif key.startswith(self._documents) and record is not None and _is_the_apps(record):
                self.put("documents", record.name, _document(record))
        for event in commit.events:
            if getattr(event, "conversation_id", None) != self._id:
                continue
            if isinstance(event, Entry):
                self._add_entry(event)
            elif isinstance(event, Streamed):
                self._follow_stream(event)
            elif isinstance(event, RunStarted | RunEnded | ToolStarted):
                self.events.append(event)
        self._drop_withdrawn()

    def _follow_record(self, record: ConversationRecord | None) -> None:
        if record is None or record.deleted:
            raise NotFound(f"The conversation {self._id} was deleted.")
        self.update(["conversation"], self.value["conversation"], as_data(conversation_info(record)))

    def _follow_task(self, task_id: str, task: TaskRecord | None) -> None:
        if task is None or not _is_open_call(task):
            self.put("tools", task_id, None)
        else:
            output = (self.find("tools", task_id)[1] or EMPTY).get("output", "")
            self.put("tools", task_id, FrozenDict(_call(task), output=output))

    def _follow_stream(self, piece: Streamed) -> None:
        index, call = self.find("tools", piece.task_id)
        if call is not None and piece.replaces:
            self.edit("set", ["tools", index, "output"], piece.text)
        elif call is not None:
            self.edit("append", ["tools", index, "output"], piece.text)
            self.events.append(ToolPrinted(piece.task_id, call["call_id"], piece.text))
        elif piece.channel != "output":
            if self.value["streaming"] is None:
                self.edit("set", ["streaming"], FrozenDict(_SILENCE, task_id=piece.task_id))
            self.edit("append", ["streaming", piece.channel], piece.text)
            self.events.append(_DELTAS[piece.channel](piece.text))
        elif (shown := self.value["streaming"]) is not None and shown["task_id"] == piece.task_id:
            self._withdrawn = shown
            self.edit("set", ["streaming"], None)

    def _add_entry(self, entry: Entry) -> None:
        self.edit("splice", ["entries"], len(self.value["entries"]), 0, [as_data(entry)])
        if len(self.value["entries"]) > self._window:
            self.edit("splice", ["entries"], 0, 1, [])
            self.update([], self.value, {"earlier": True})
        if entry.kind == "assistant" and entry.error != "model_error":
            self._finish_deltas({"thinking": entry.data.get("thinking", ""), "text": entry.text})
        self._drop_withdrawn()
        self.events.append(entry)
        if entry.kind == "tool_result":
            self.events.append(ToolEnded(entry.data["call"], entry.data["name"], entry.text, entry.error))

    def _finish_deltas(self, whole: Mapping[str, str]) -> None:
        """The end of a stream is stored only as part of its entry."""
        shown, self._withdrawn = self._withdrawn or _SILENCE, None
        if not whole["text"].startswith(shown["text"]):
            self.events.append(Retracted("rewritten"))
            shown = _SILENCE
        for channel, text in whole.items():
            if text != shown[channel] and text.startswith(shown[channel]):
                self.events.append(_DELTAS[channel](text[len(shown[channel]) :]))

    def _drop_withdrawn(self) -> None:
        if self._withdrawn is not None:
            self._withdrawn = None
            self.events.append(Retracted("dropped"))


def _is_open_call(task: TaskRecord) -> bool:
    return task.kind == TOOL_CALL and task.outcome is None


def _call(task: TaskRecord) -> Mapping[str, Json]:
    return {
        "id": task.id,
        "call_id": task.input["id"],
        "name": task.input["name"],
        "arguments": task.input["arguments"],
        "owner_id": task.owner,
        "status": task.status,
        "started": task.phase == "execute",
        "aborting": task.abort is not None,
        "sleep": task.sleep and FrozenDict(task.sleep),
    }


def _is_the_apps(document: DocumentRecord) -> bool:
    return not document.name.startswith("repertory.")


def _document(document: DocumentRecord) -> Mapping[str, Json]:
    return FrozenDict(id=document.name, revision=document.last)


def _queued(submission: SubmissionRecord) -> Mapping[str, Json]:
    content = submission.content or EMPTY
    return FrozenDict(
        id=submission.id,
        lane=submission.lane,
        kind=content.get("kind"),
        text=content.get("text", ""),
        request_id=submission.request_id,
        metadata=submission.metadata,
    )
