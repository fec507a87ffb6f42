"""What a model is shown of an MCP tool's result. It is read as it came, so that a bad block costs only itself."""

import base64
import json
from collections.abc import Mapping
from typing import Final

from ...actors import File, Image, Json, ToolResult
from ..coding.paging import IMAGE_BYTES, image_type

_ATTACHED_BYTES: Final = 20_000_000
"""In all, which leaves room for the rest in what the kernel stores of one result."""


def tool_result(result: Mapping[str, Json]) -> ToolResult:
    content, structured = result.get("content") or [], result.get("structuredContent")
    blocks = content if isinstance(content, list) else [content]
    texts, images, files, room = [], [], [], _ATTACHED_BYTES
    for part in map(_part, blocks):
        if isinstance(part, str):
            texts.append(part)
        elif len(part.data) > room:
            texts.append(f"[Too large to be shown: {part.media_type}, {len(part.data):,} bytes]")
        else:
            room -= len(part.data)
            images += [part] if isinstance(part, Image) else []
            files += [part] if isinstance(part, File) else []
    if structured is not None and not any(map(_is_prose, blocks)):
        texts = [*filter(str.strip, texts), json.dumps(structured, ensure_ascii=False)]
    error = "tool_error" if result.get("isError") else None
    return ToolResult("\n".join(texts), details=structured, images=images, files=files, error=error)


def _is_prose(block: Json) -> bool:
    match block:
        case {"type": "text", "text": str(text)}:
            return bool(text.strip())
    return False


def _part(block: Json) -> str | Image | File:
    match block:
        case {"type": "text", "text": str(text)} | str(text):
            return text
        case {"type": "image" | "audio", "data": str(data)}:
            return _binary(data, block.get("mimeType"), None)
        case {"type": "resource", "resource": {"text": str(text)} as resource}:
            return f"[{resource.get('uri', 'A resource')}]\n{text}"
        case {"type": "resource", "resource": {"blob": str(data)} as resource}:
            return _binary(data, resource.get("mimeType"), str(resource.get("uri", "")).rpartition("/")[2] or None)
        case {"type": "resource_link", "uri": str(uri)}:
            return f"[{block.get('name', 'A link')}: {uri}]"
    return f"[Content of an unknown form: {json.dumps(block, ensure_ascii=False):.2000}]"


def _binary(encoded: str, declared: Json, name: str | None) -> str | Image | File:
    try:
        data = base64.b64decode(encoded.rpartition(",")[2])  # Some servers send a data URL.
    except ValueError:
        data = b""
    kind = image_type(data)
    media_type = kind or str(declared).partition(";")[0].strip().lower()
    if kind and len(data) <= IMAGE_BYTES:
        return Image(data, kind)
    if media_type.startswith("image/"):
        return f"[An image that models do not take: {media_type}, {len(data):,} bytes]"
    if not data:
        return f"[Content that is empty or damaged: {media_type}]"
    return File(data, media_type if "/" in media_type else "application/octet-stream", name=name)
