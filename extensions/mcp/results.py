"""What a model is shown of an MCP tool's result."""

import base64
import json

from mcp import types

from ...actors import Image, ToolResult
from ..coding.paging import IMAGE_BYTES, image_type


def tool_result(result: types.CallToolResult) -> ToolResult:
    texts, images = [], []
    for block in result.content:
        match block:
            case types.TextContent(text=text):
                texts.append(text)
            case types.ImageContent():
                data = _decoded(block.data)
                if (media_type := image_type(data)) and len(data) <= IMAGE_BYTES:
                    images.append(Image(data, media_type))
                else:
                    texts.append(f"[An image that models do not take: {block.mime_type}, {len(data):,} bytes]")
            case types.EmbeddedResource(resource=types.TextResourceContents(uri=uri, text=text)):
                texts.append(f"[{uri}]\n{text}")
            case types.EmbeddedResource(resource=resource):
                texts.append(f"[A binary resource, not shown: {resource.uri}]")
            case types.ResourceLink(name=name, uri=uri):
                texts.append(f"[{name}: {uri}]")
            case _:
                texts.append(f"[Content of the type {block.type}, not shown]")
    if not texts and result.structured_content is not None:
        texts.append(json.dumps(result.structured_content, ensure_ascii=False))
    error = "tool_error" if result.is_error else None
    return ToolResult("\n".join(texts), details=result.structured_content, images=images, error=error)


def _decoded(data: str) -> bytes:
    """A damaged image must not cost the result of a call that took effect."""
    try:
        return base64.b64decode(data)
    except ValueError:
        return b""
