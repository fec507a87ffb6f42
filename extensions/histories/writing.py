"""Messages as the two APIs take them. Thinking is left out, since neither accepts it without its signature."""

import base64
import json
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Final

from ...actors import File, Image, Json, Message

_json: Final = partial(json.dumps, ensure_ascii=False)


def as_openai(messages: Sequence[Message]) -> list[Json]:
    written: list[Json] = []
    for role, group in groupby(messages, lambda each: each.role):
        alike = list(group)
        if role == "tool":
            written += [{"role": "tool", "tool_call_id": each.call_id, "content": each.text} for each in alike]
            # A result can hold only text there, so its files follow the round as the user's.
            if attached := [part for each in alike for part in _openai_files(each)]:
                written.append({"role": "user", "content": attached})
        else:
            written += map(_openai_message, alike)
    return written


def _openai_message(message: Message) -> Json:
    if attached := _openai_files(message):
        return {"role": message.role, "content": _text(message) + attached}
    calls = [
        {"id": each.id, "type": "function", "function": {"name": each.name, "arguments": _json(each.arguments)}}
        for each in message.calls
    ]
    return {"role": message.role, "content": message.text or None} | ({"tool_calls": calls} if calls else {})


def _openai_files(message: Message) -> list[Json]:
    images = [File(each.data, each.media_type).data_url() for each in message.images]
    files = [{"filename": each.name or "file", "file_data": each.data_url()} for each in message.files]
    parts: list[Json] = [{"type": "image_url", "image_url": {"url": each}} for each in images]
    return parts + [{"type": "file", "file": each} for each in files]


def as_anthropic(messages: Sequence[Message]) -> list[Json]:
    return [
        {"role": role, "content": [block for each in turn for block in _anthropic_blocks(each)]}
        for role, turn in groupby(messages, lambda each: "assistant" if each.role == "assistant" else "user")
    ]


def _anthropic_blocks(message: Message) -> list[Json]:
    blocks = [*_text(message), *map(_anthropic_file, message.images), *map(_anthropic_file, message.files)]
    if message.role == "tool":
        failed = {"is_error": True} if message.error else {}
        return [{"type": "tool_result", "tool_use_id": message.call_id, "content": blocks, **failed}]
    return blocks + [{"type": "tool_use", "id": c.id, "name": c.name, "input": c.arguments} for c in message.calls]


def _anthropic_file(file: Image | File) -> Json:
    source = {"type": "base64", "media_type": file.media_type, "data": base64.b64encode(file.data).decode()}
    if isinstance(file, Image):
        return {"type": "image", "source": source}
    if file.media_type.startswith("text/"):
        source = {"type": "text", "media_type": "text/plain", "data": file.data.decode(errors="replace")}
    return {"type": "document", "source": source} | ({"title": file.name} if file.name else {})


def _text(message: Message) -> list[Json]:
    return [{"type": "text", "text": message.text}] if message.text.strip() else []
