"""One reader for Chat Completions, Responses and Anthropic's Messages, whose forms never contradict each other."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Final

from ...actors import Call, File, Image, InvalidInput, Json, Message

_VISIBLE: Final = re.compile(r"\S")
_AUDIO_TYPES: Final = {"mp3": "audio/mpeg"}


def documents_in(text: str) -> dict[int, Json]:
    """The JSON values in a text, by the line on which each starts."""
    documents: dict[int, Json] = {}
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while found := _VISIBLE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        if line in documents:
            raise InvalidInput(f"Line {line} goes on after its JSON. Give each message a line, or put them in [ ].")
        try:
            documents[line], end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InvalidInput(f"It is neither JSON nor JSON Lines. {error}.") from None
    if not documents:
        raise InvalidInput("It is empty.")
    return documents


def read_messages(data: Json, places: Sequence[str] = ()) -> tuple[list[Message], str | None]:
    """The messages, and the system prompt."""
    reader = _Reader()
    if isinstance(data, Mapping) and "role" in data:
        data = [data]
    elif isinstance(data, Mapping):
        if system := data.get("system") or data.get("instructions"):
            reader.add({"role": "system", "content": system}, "The system prompt")
        data = data.get("messages", data.get("input"))
    if not isinstance(data, list | tuple):
        raise InvalidInput('A history is a list of messages, or an object that has one under "messages".')
    for index, item in enumerate(data):
        reader.add(item, places[index] if places else f"Message {index + 1}")
    reader.require_results()
    return reader.messages, "\n\n".join(reader.system) or None


class _Reader:
    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.system: list[str] = []
        self._unanswered: dict[str, tuple[str, str]] = {}
        """By the id of each call, its tool's name and its place."""
        self._place = ""

    def add(self, item: Any, place: str) -> None:
        self._place = place
        try:
            self._add(_plain(item))
        except InvalidInput:
            raise
        except KeyError as error:
            raise self._mistake(f"lacks the field {error}.") from None
        except (TypeError, AttributeError, ValueError) as error:
            raise self._mistake(f"has a form that neither OpenAI nor Anthropic writes ({error}).") from None

    def require_results(self) -> None:
        for call_id, (name, place) in self._unanswered.items():
            raise InvalidInput(
                f"{place} calls {name} with the id {call_id!r:.80}, and no result follows it. "
                "Add the result, or remove the call."
            )

    def _add(self, item: Mapping[str, Any]) -> None:
        if not isinstance(item, Mapping) or "messages" in item:
            raise self._mistake("is no single message. For several conversations, give each to History.parse().")
        match (item.get("role") or item.get("type") or item["role"]).strip().lower():
            case "system" | "developer":
                self.system.append(self._content(item["content"]).text)
            case "user":
                self._add_user(_blocks(item["content"]))
            case "assistant":
                self._add_assistant(item)
            case "tool":
                self._add_result(item["tool_call_id"], item["content"])
            case "function":
                self._add_result(item["name"], item["content"])
            case "function_call":
                self._add_response(Message("assistant", calls=[self._call(item["call_id"], item)]))
            case "function_call_output":
                self._add_result(item["call_id"], item["output"])
            case "reasoning":  # It is encrypted for one account.
                pass
            case kind if not item.get("role"):
                raise self._mistake(f"has no role, and its type {kind!r:.80} cannot be imported. Remove it.")
            case role:
                raise self._mistake(f"has the role {role!r:.80}. Use user, assistant, tool, system or developer.")

    def _add_user(self, blocks: Sequence[Any]) -> None:
        for each in blocks:
            if each["type"] == "tool_result":
                self._add_result(each["tool_use_id"], each.get("content"), failed=each.get("is_error"))
        message = self._content([each for each in blocks if each["type"] != "tool_result"])
        if message.text.strip() or message.images or message.files:
            self.require_results()
            self.messages.append(message)

    def _add_assistant(self, item: Mapping[str, Any]) -> None:
        calls = [self._call(each["id"], each["function"]) for each in item.get("tool_calls") or ()]
        if older := item.get("function_call"):
            calls.append(self._call(older["name"], older))
        thinking, rest = [item.get("reasoning_content") or ""], []
        for each in _blocks(item.get("content") or item.get("refusal")):
            if each["type"] == "tool_use":
                calls.append(self._call(each["id"], {"name": each["name"], "arguments": each["input"]}))
            elif each["type"] in ("thinking", "redacted_thinking"):
                thinking.append(each.get("thinking", ""))
            else:
                rest.append(each)
        content = self._content(rest)
        if content.images or content.files:
            raise self._mistake("is the assistant's, and holds a file. Only a user's message or a result can.")
        self._add_response(Message("assistant", content.text, calls=calls, thinking="".join(thinking)))

    def _add_response(self, message: Message) -> None:
        for call in message.calls:
            if call.id in self._unanswered:
                raise self._mistake(f"has a second call with the id {call.id!r:.80}. Give each its own.")
            self._unanswered[call.id] = (call.name, self._place)
        last = self.messages[-1] if self.messages else None
        # Some logs have a record for each part of a response.
        if not (message.text.strip() or message.calls):  # Neither API takes a blank message back.
            return
        if last and last.role == "assistant" and message.calls and not message.text:
            self.messages[-1] = replace(last, calls=[*last.calls, *message.calls])
        elif len(self._unanswered) > len(message.calls):
            self.require_results()
        else:
            self.messages.append(message)

    def _add_result(self, call_id: str, content: Any, *, failed: object = False) -> None:
        if call_id not in self._unanswered:
            raise self._mistake(f"is a result for {call_id!r:.80}, and no call before it awaits one. Remove it.")
        name, error = self._unanswered.pop(call_id)[0], "tool_error" if failed else None
        if not _is_content(content):  # Many apps keep a tool's data, and write it out only as they send it.
            content = json.dumps(content, ensure_ascii=False)
        self.messages.append(replace(self._content(content), role="tool", call_id=call_id, name=name, error=error))

    def _call(self, call_id: str, function: Mapping[str, Any]) -> Call:
        name, arguments = function["name"], function.get("arguments") or {}
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except ValueError:
            arguments = None
        if not (isinstance(arguments, Mapping) and isinstance(name, str) and isinstance(call_id, str)):
            raise self._mistake(f"has a call of {name!r:.80} that lacks an id, or a JSON object for its arguments.")
        return Call(name, arguments, call_id)

    def _content(self, content: Any) -> Message:
        parts = [self._part(each) for each in _blocks(content)]
        files = [each for each in parts if isinstance(each, File)]
        return Message(
            "user",
            "\n".join(each for each in parts if not isinstance(each, File)),
            [Image(each.data, each.media_type) for each in files if each.media_type.startswith("image/")],
            files=[each for each in files if not each.media_type.startswith("image/")],
        )

    def _part(self, block: Mapping[str, Any]) -> str | File:
        match block:
            case {"type": "text" | "input_text" | "output_text", "text": str(text)} | {"refusal": str(text)}:
                return text
            case {"type": "text" | "input_text" | "output_text"}:
                raise self._mistake('has a text part with no string under "text". Add one, or remove the part.')
            case {"image_url": {"url": str(url)} | str(url)}:
                return self._inline(url, None)
            case {"file": {"file_data": str(url)}} | {"file_data": str(url)}:
                return self._inline(url, block.get("file", block).get("filename"))
            case {"input_audio": {"data": str(data), "format": str(kind)}}:
                return self._inline(f"data:{_AUDIO_TYPES.get(kind, f'audio/{kind}')};base64,{data}", None)
            case {"source": {"type": "base64", "data": str(data), "media_type": str(media_type)}}:
                return self._inline(f"data:{media_type};base64,{data}", block.get("title"))
            case {"source": {"type": "text", "data": str(text)}}:
                return File(text.encode(), "text/plain", name=block.get("title"))
            case {"type": "image" | "document" | "file" | "input_file" | "input_image"}:
                raise self._not_inline()
        raise self._mistake(f"has a part of the type {block['type']!r:.80}, which cannot be imported. Remove it.")

    def _inline(self, url: str, name: str | None) -> File:
        try:
            return File.from_data_url(url, name=name)
        except InvalidInput:
            raise self._not_inline() from None

    def _not_inline(self) -> InvalidInput:
        return self._mistake(
            "does not hold the bytes of its file or image, and nothing is fetched. Add them as base64."
        )

    def _mistake(self, what: str) -> InvalidInput:
        return InvalidInput(f"{self._place} {what}")


def _blocks(content: Any) -> list[Any]:
    blocks = content if isinstance(content, list | tuple) else [] if content is None else [content]
    return [{"type": "text", "text": each} if isinstance(each, str) else _plain(each) for each in blocks]


def _is_content(result: Any) -> bool:
    if isinstance(result, list | tuple) and result:
        return all(isinstance(part := _plain(each), Mapping) and "type" in part for each in result)
    return isinstance(result, str) or result in (None, [], ())


def _plain(item: Any) -> Any:
    """An SDK's own objects stand in many a list of messages."""
    return item.model_dump() if hasattr(item, "model_dump") else item
