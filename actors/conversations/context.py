"""The one place where a transcript becomes what a model sees. Whatever is stored, the result is a valid request.

A context grows by appending, so a run neither reloads nor rechecks its history.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from sys import getsizeof
from typing import Final, overload

from ...storage import Entry
from ...storage.values import pack
from ..definitions.model import Call, File, Message, keeping_forms
from .attachments import files_in, has_blobs, images_in

NO_RESULT: Final = "This call has no result: the conversation went on without it."
NO_OUTPUT: Final = "(no output)"
NO_TEXT: Final = "(no text)"
SUMMARY_INTRODUCTION: Final = "The earlier part of this conversation was replaced by this summary:\n\n"

CHARACTERS_PER_TOKEN: Final = 4
_TOKENS_PER_IMAGE: Final = 1500
_BYTES_PER_TOKEN: Final = 100
_MOST_TOKENS_PER_FILE: Final = 20_000


def text_tokens(text: str) -> int:
    """Four characters of English make a token, two of Russian or Greek, and one of Chinese, Japanese or Korean."""
    if text.isascii():
        return len(text) // CHARACTERS_PER_TOKEN
    further_bytes = len(text.encode(errors="replace")) - len(text)  # UTF-8 has one for Russian, and two for Chinese.
    return (2 * len(text) + 3 * further_bytes) // 8


def estimate_tokens(message: Message) -> int:
    text = message.text + message.thinking
    for call in message.calls:
        text += str(call.arguments)
    return 4 + text_tokens(text) + (_attachment_tokens(message) if message.images or message.files else 0)


def _attachment_tokens(message: Message) -> int:
    return _TOKENS_PER_IMAGE * len(message.images) + sum(map(_file_tokens, message.files))


def _file_tokens(file: File) -> int:
    """Size says little about a scan or a recording. A guess too high would have it summarized before it is read."""
    if file.media_type.startswith("text/") or file.media_type.endswith(("json", "xml")):
        return len(file.data) // CHARACTERS_PER_TOKEN
    return min(_TOKENS_PER_IMAGE + len(file.data) // _BYTES_PER_TOKEN, _MOST_TOKENS_PER_FILE)


def render_prompt(sections: Mapping[str, str]) -> str:
    return "\n\n".join(sections.values())


def _result(found: Message | Call) -> Message:
    """A call that has no result gets a stand-in."""
    if isinstance(found, Message):
        return found
    return Message("tool", NO_RESULT, call_id=found.id, name=found.name, error="interrupted")


class Messages(Sequence[Message]):
    """A read-only view of the start of a list that only ever grows, then of a few more."""

    __slots__ = ("_count", "_more", "_shared")

    def __init__(self, shared: list[Message], more: Sequence[Message]) -> None:
        self._shared, self._count, self._more = shared, len(shared), more

    def __len__(self) -> int:
        return self._count + len(self._more)

    def __iter__(self) -> Iterator[Message]:
        return chain(islice(self._shared, self._count), self._more)

    def __reversed__(self) -> Iterator[Message]:
        return reversed(list(self))

    @overload
    def __getitem__(self, index: int) -> Message: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Message]: ...
    def __getitem__(self, index: int | slice) -> Message | Sequence[Message]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        position = range(self._count + len(self._more))[index]
        return self._shared[position] if position < self._count else self._more[position - self._count]

    def __repr__(self) -> str:
        return repr(list(self))


class ModelContext:
    __slots__ = (
        "_messages",
        "_round",
        "_unanswered",
        "behind",
        "ends",
        "last",
        "measured",
        "paused",
        "prompt_history",
        "restarted",
        "sections",
        "size",
        "summarized",
        "tokens",
    )

    def __init__(self) -> None:
        self.last = ""
        """The id of the newest entry that it has seen."""
        self.behind = False
        """Whether it has stopped following, at an entry whose images or files are yet to be loaded."""
        self._clear()

    def _clear(self) -> None:
        self._messages: list[Message] = []
        self.ends: list[str] = []
        """For each message, the last entry that a summary must stand for to replace it and all before it."""
        self._round: dict[str, Message | Call] | None = None
        """By call id, the results of the newest assistant message while some are missing, and the calls of those."""
        self._unanswered = 0
        self.sections: Mapping[str, str] = {}
        self.prompt_history: tuple[tuple[int, str], ...] = ()
        self.summarized = False
        """Whether the first message is a summary."""
        self.restarted = False
        """Whether the first message is a reset's text."""
        self.paused = False
        """Whether the newest response broke off to be continued."""
        self.tokens = 0
        self.measured = False
        """Whether `tokens` builds on a provider's count, and so includes the prompt and the tools."""
        self.size = 1000
        """Roughly its bytes in memory."""

    def messages(self) -> Sequence[Message]:
        return Messages(self._messages, tuple(map(_result, self._round.values())) if self._round else ())

    def awaits_answer(self) -> bool:
        return bool(self._round or (self._messages and (self.paused or self._messages[-1].role != "assistant")))

    def follow(self, entry: Entry) -> None:
        self.behind = self.behind or (has_blobs(entry) and entry.id > self.last)
        if not self.behind:
            self.add(entry)

    def add(self, entry: Entry) -> None:
        """The entry's attachments must be inline."""
        if entry.id <= self.last:
            return
        self.last = entry.id
        match entry.kind:
            case "tool_result":
                self._add_result(entry)
            case "assistant" if entry.error is None:
                self._add_response(entry)
            case "user":
                self._add_user(entry.id, Message("user", entry.text, images_in(entry.data), files=files_in(entry.data)))
            case "reset":
                self._clear()
                self._add_user(entry.id, Message("user", entry.text))
                self.restarted = bool(self._messages)
            case "compaction":
                self._compact(entry)
            case "system":
                self._change_prompt(entry.data["sections"])

    def _add_user(self, entry_id: str, message: Message) -> None:
        if message.text.strip() or message.images or message.files:
            self._close_round()
            self._append(entry_id, message)

    def _add_response(self, entry: Entry) -> None:
        data = entry.data
        calls = tuple([Call(call["name"], call["arguments"], call["id"]) for call in data.get("calls", ())])
        text = entry.text if entry.text.strip() else ""
        self.paused = "paused" in data
        if not (text or calls):
            if "keep" not in data:
                return
            text = NO_TEXT  # For any other model. The one that wrote it gets its native parts.
        self._close_round()
        model = data.get("asked") or data.get("model")
        message = Message("assistant", text, (), calls, data.get("thinking", ""), model, data.get("native"))
        self._append(entry.id, message)
        if "context_tokens" in data:
            self.tokens, self.measured = data["context_tokens"], True
        elif (usage := data.get("usage")) and "input_tokens" in usage:
            self.tokens, self.measured = usage["input_tokens"] + usage.get("output_tokens", 0), True
        if calls:
            self._unanswered = len(calls)
            self._round = {call.id: call for call in calls}

    def _add_result(self, entry: Entry) -> None:
        call_id = entry.data["call"]
        if self._round is None or call_id not in self._round:
            return
        text = entry.text if entry.text.strip() else NO_OUTPUT
        images = images_in(entry.data)
        self._round[call_id] = Message(
            "tool",
            text,
            images,
            call_id=call_id,
            name=entry.data["name"],
            error=entry.error,
            files=files_in(entry.data),
        )
        self.ends[-1] = entry.id
        self._unanswered -= 1
        if not self._unanswered:
            self._close_round()

    def _close_round(self) -> None:
        if self._round is not None:
            results, self._round = self._round, None
            for result in results.values():
                self._append(self.ends[-1], _result(result))

    def _append(self, end: str, message: Message) -> None:
        self._messages.append(keeping_forms(message))
        self.ends.append(end)
        tokens = estimate_tokens(message)
        self.tokens += tokens
        # Beside the message itself, its provider keeps the form in which it is sent.
        self.size += 800 + 700 * len(message.calls) + getsizeof(message.text) + CHARACTERS_PER_TOKEN * tokens
        if message.calls or message.native:
            self.size += 2 * len(pack([message.native, *(call.arguments for call in message.calls)]))
        if message.images or message.files:
            self.size += sum(len(each.data) for each in message.images) + sum(len(each.data) for each in message.files)

    def _compact(self, entry: Entry) -> None:
        through = entry.data["through"]
        kept = [(end, message) for end, message in zip(self.ends, self._messages, strict=True) if end > through]
        open_round, unanswered, paused = self._round, self._unanswered, self.paused
        self._clear()
        self._append(through, Message("user", SUMMARY_INTRODUCTION + entry.text))
        self.summarized = True
        for end, message in kept:
            self._append(end, message)
        if kept:
            self._round, self._unanswered, self.paused = open_round, unanswered, paused

    def _change_prompt(self, changes: Mapping[str, str | None]) -> None:
        sections = {name: text for name, text in {**self.sections, **changes}.items() if text is not None}
        if self.prompt_history:
            told = "\n\n".join(
                f"The section {name!r} of your instructions " + (f"is now:\n{text}" if text else "no longer applies.")
                for name, text in changes.items()
            )
            self.prompt_history += ((len(self.messages()), told),)
        else:
            self.prompt_history = ((0, render_prompt(sections)),)
        self.sections = sections
        self.size += 2 * sum(len(text or "") for text in changes.values())
