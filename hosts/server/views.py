"""The routes of views and their streams."""

from typing import Any, Final

from fastapi import APIRouter
from starlette.responses import Response

from ...actors.hosting import WINDOW, stored_document
from .access import Name, RequestAccess
from .bodies import Window

STREAM: Final[dict[str, Any]] = {
    "response_class": Response,
    "responses": {200: {"description": "Server-sent events", "content": {"text/event-stream": {}}}},
    "tags": ["streams"],
}

router = APIRouter(prefix="/v1", tags=["views"])


@router.get("/conversations/{name}/view")
async def read_view(access: RequestAccess, name: Name, window: Window = WINDOW) -> dict[str, Any]:
    view: dict[str, Any] = await (await access.conversation(name)).view(window=window)
    return view


@router.get("/conversations/{name}/watch", **STREAM)
async def watch_conversation(access: RequestAccess, name: Name, window: Window = WINDOW) -> Response:
    chat = await access.conversation(name)
    return access.streams.of_frames(chat.watch(window=window), access.still_reads(chat))


@router.get("/conversations/{name}/events", **STREAM)
async def follow_events(access: RequestAccess, name: Name, window: Window = WINDOW) -> Response:
    chat = await access.conversation(name)
    return access.streams.of_events(chat.events(window=window), access.still_reads(chat))


@router.get("/conversations/{name}/tasks/watch", **STREAM)
async def watch_conversation_tasks(access: RequestAccess, name: Name) -> Response:
    chat = await access.conversation(name)
    return access.streams.of_frames(chat.watch_tasks(), access.still_reads(chat))


@router.get("/tasks/watch", **STREAM)
async def watch_all_tasks(access: RequestAccess) -> Response:
    await access.require("read")
    return access.streams.of_frames(access.harness.watch_tasks(), access.still_reads(None))


@router.get("/conversations/{name}/documents/{document}")
async def read_document(access: RequestAccess, name: Name, document: Name) -> dict[str, Any]:
    """`value` and `version` are as stored, and null until the document is first written."""
    return await stored_document(access.harness, (await access.conversation(name)).id, document)


@router.get("/conversations/{name}/documents/{document}/watch", **STREAM)
async def watch_document(access: RequestAccess, name: Name, document: Name) -> Response:
    chat = await access.conversation(name)
    return access.streams.of_frames(chat.watch_document(document), access.still_reads(chat))


@router.get("/documents/{document}")
async def read_harness_document(access: RequestAccess, document: Name) -> dict[str, Any]:
    await access.require("read")
    return await stored_document(access.harness, None, document)


@router.get("/documents/{document}/watch", **STREAM)
async def watch_harness_document(access: RequestAccess, document: Name) -> Response:
    await access.require("read")
    return access.streams.of_frames(access.harness.watch_document(document), access.still_reads(None))
