"""A transcript as steps: plain data with no ids and no times, which is the same whenever the same happens."""

import asyncio
import json
from typing import Any, Final, TypeAlias

from ....actors import Conversation, Entry, File, Image, Json

Step: TypeAlias = dict[str, Any]

SENT: Final = ("user", "write", "reset")
"""The kinds of step that come from outside. "nudge" and "handoff" are a user's message and a reset by the harness."""


def kind_of(step: Step) -> str:
    return next(each for each in ("model", *SENT, "nudge", "handoff") if each in step)


def plain(value: Json) -> Any:
    """A copy in ordinary dicts and lists."""
    return json.loads(json.dumps(value))


def attachments_of(step: Step) -> list[Image | File]:
    found: list[Image | File] = []
    for each in step.get("files", ()):
        file = File.from_data_url(each.get("image") or each["file"], name=each.get("name"))
        found.append(Image(file.data, file.media_type) if "image" in each else file)
    return found


async def files_in(chat: Conversation, entry: Entry) -> Step:
    if not entry.data.keys() & {"images", "files"}:
        return {}
    return {"files": [_file(each) for each in await chat.attachments(entry)]}


def _file(file: Image | File) -> Step:
    if isinstance(file, Image):
        return {"image": File(file.data, file.media_type).data_url()}
    return {**({"name": file.name} if file.name else {}), "file": file.data_url()}


class Transcript:
    """A call holds its approval and its result. Notes, summaries, failed requests and cut-off text leave no step."""

    def __init__(self, after: str | None = None) -> None:
        self.steps: list[Step] = []
        self.calls: dict[str, tuple[int, int]] = {}
        """By the id of each call, the place of its step, and its own place there."""
        self.last = after
        self._prompt: dict[str, str | None] = {}
        self._prompt_told: dict[str, str | None] = {}
        self._prompt_is_void = False
        self._reading = asyncio.Lock()

    async def catch_up(self, chat: Conversation) -> None:
        async with self._reading:
            async for entry in chat.entries(after=self.last):
                await self.add(chat, entry)

    async def add(self, chat: Conversation, entry: Entry) -> Step | None:
        """Returns the step, if the entry makes a new one."""
        data, step = entry.data, None
        match entry.kind:
            case "user":
                step = {"user": entry.text, **await files_in(chat, entry)}
            case "reset":
                step = {"reset": entry.text}
            case "assistant" if entry.error is None:
                step = self._response(entry)
            case "system":
                self._prompt = ({} if self._prompt_is_void else self._prompt) | dict(data["sections"])
                self._prompt_is_void = False
            case "tool_result" if call := self._call(data):
                call |= {"result": entry.text, **await files_in(chat, entry)}
                call |= {"error": entry.error} if entry.error else {}
                call |= {"details": plain(data["details"])} if "details" in data else {}
            case "approval_request" | "approval_decision" if call := self._call(data):
                answer = {name: data.get(name) for name in ("verdict", "by", "reason", "arguments")}
                given = {name: value for name, value in answer.items() if value not in (None, "")}
                call["approval"] = plain(given) if "verdict" in given else {}
        self._prompt_is_void |= entry.kind in ("reset", "compaction")  # The whole prompt is then stored again.
        self.last = entry.id
        if step is not None:
            self.steps.append(step)
        return step

    def _call(self, data: Json) -> Step | None:
        place = self.calls.get(data.get("call"))
        return place and self.steps[place[0]]["calls"][place[1]]

    def _response(self, entry: Entry) -> Step:
        now, told, calls = self._prompt, self._prompt_told, entry.data.get("calls", ())
        changes = {name: now.get(name) for name in told | now if now.get(name) != told.get(name)}
        self._prompt_told = now
        self.calls |= {each["id"]: (len(self.steps), place) for place, each in enumerate(calls)}
        usage = {name: count for name, count in entry.data.get("usage", {}).items() if name != "turns"}
        rest = {
            "calls": [{"name": each["name"], "arguments": plain(each["arguments"])} for each in calls],
            **{name: entry.data.get(name) for name in ("thinking", "truncated", "paused", "keep")},
            "usage": usage,
        }
        prompt = {"prompt": changes} if changes else {}
        return {**prompt, "model": entry.text, **{name: value for name, value in rest.items() if value}}
