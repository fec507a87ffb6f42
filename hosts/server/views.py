"""The routes of views and their streams."""

from typing import Any, Final

from fastapi import APIRouter
from starlette.responses import Response

from ...actors.hosting import WINDOW, stored_document
from .bodies import Window
from .visit import Name, Visiting

_STREAM: Final[dict[str, Any]] = {
    "response_class": Response,
    "responses": {200: {"description": "Server-sent events", "content": {"text/event-stream": {}}}},
    "tags": ["streams"],
}

router = APIRouter(prefix="/v1", tags=["views"])


@router.get("/conversations/{name}/view")
async def read_view(visit: Visiting, name: Name, window: Window = WINDOW) -> dict[str, Any]:
    view: dict[str, Any] = await (await visit.conversation(name)).view(window=window)
    return view


@router.get("/conversations/{name}/watch", **_STREAM)
async def watch_conversation(visit: Visiting, name: Name, window: Window = WINDOW) -> Response:
    chat = await visit.conversation(name)
    return visit.streams.of_frames(chat.watch(window=window), visit.still_reads(chat))


@router.get("/conversations/{name}/events", **_STREAM)
async def follow_events(visit: Visiting, name: Name, window: Window = WINDOW) -> Response:
    chat = await visit.conversation(name)
    return visit.streams.of_events(chat.events(window=window), visit.still_reads(chat))


@router.get("/conversations/{name}/tasks/watch", **_STREAM)
async def watch_conversation_tasks(visit: Visiting, name: Name) -> Response:
    chat = await visit.conversation(name)
    return visit.streams.of_frames(chat.watch_tasks(), visit.still_reads(chat))


@router.get("/tasks/watch", **_STREAM)
async def watch_all_tasks(visit: Visiting) -> Response:
    await visit.require("read")
    return visit.streams.of_frames(visit.harness.watch_tasks(), visit.still_reads(None))


@router.get("/conversations/{name}/documents/{document}")
async def read_document(visit: Visiting, name: Name, document: Name) -> dict[str, Any]:
    """`value` and `version` are as stored, and null until the document is first written."""
    return await stored_document(visit.harness, (await visit.conversation(name)).id, document)


@router.get("/conversations/{name}/documents/{document}/watch", **_STREAM)
async def watch_document(visit: Visiting, name: Name, document: Name) -> Response:
    chat = await visit.conversation(name)
    return visit.streams.of_frames(chat.watch_document(document), visit.still_reads(chat))


@router.get("/documents/{document}")
async def read_harness_document(visit: Visiting, document: Name) -> dict[str, Any]:
    await visit.require("read")
    return await stored_document(visit.harness, None, document)


@router.get("/documents/{document}/watch", **_STREAM)
async def watch_harness_document(visit: Visiting, document: Name) -> Response:
    await visit.require("read")
    return visit.streams.of_frames(visit.harness.watch_document(document), visit.still_reads(None))
