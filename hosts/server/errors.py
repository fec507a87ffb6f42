"""Every error leaves the server as `{"error": {"type", "message"}}`."""

import json
import logging
import secrets
from typing import Any, Final

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...actors import (
    ConversationBusy,
    DefinitionError,
    Harness,
    HarnessClosed,
    HarnessPoisoned,
    InboxStalled,
    InvalidInput,
    LimitExceeded,
    NotFound,
    NotStorable,
    RequestConflict,
    StorageRejected,
    Superseded,
)
from ...actors.hosting import conceal
from ..wire import BodyTooLarge, Forbidden, TooManyWatchers, Unauthorized

log = logging.getLogger("repertory")

_STATUS: Final[dict[type, int]] = {
    Unauthorized: 401,
    Forbidden: 403,
    NotFound: 404,
    **dict.fromkeys((ConversationBusy, RequestConflict, InboxStalled, Superseded), 409),
    BodyTooLarge: 413,
    **dict.fromkeys((InvalidInput, DefinitionError, NotStorable, LimitExceeded), 422),
    TooManyWatchers: 429,
    **dict.fromkeys((HarnessClosed, HarnessPoisoned, StorageRejected), 503),
}
_HEADERS: Final = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "5"},
    503: {"Retry-After": "1", "Connection": "close"},  # A new connection may reach this server's successor.
}


class HookFailed(Exception):
    """`authenticate` or `authorize` raised its cause."""


def reported(harness: Harness[Any], error: BaseException) -> str:
    """Logs the error, whose text may hold a secret, and gives what a caller may know of it."""
    reference = secrets.token_hex(6)
    log.error("A request failed (reference %s).", reference, exc_info=error)
    return f"The server met {conceal(harness, error, reference)}. Its log has the details."


def status_and_body(harness: Harness[Any], error: Exception) -> tuple[int, str]:
    """Only the errors that are written for callers keep their text."""
    cause = error.__cause__ if isinstance(error, HookFailed) and error.__cause__ else error
    status = next((_STATUS[each] for each in type(cause).__mro__ if each in _STATUS), 500)
    if cause is not error and status < 500:
        status = 500
    is_for_callers = status < 500 or isinstance(error, HarnessClosed)
    message = str(error) if is_for_callers else reported(harness, cause)
    return status, json.dumps({"error": {"type": type(cause).__name__, "message": message}})


def error_response(harness: Harness[Any], error: Exception, status: int | None = None) -> Response:
    usual, body = status_and_body(harness, error)
    return Response(body, status or usual, _HEADERS.get(status or usual), "application/json")


def answering_errors(app: ASGIApp, harness: Harness[Any]) -> ASGIApp:
    """No exception gets past this to a framework, which might show it."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        begun = False

        async def send_noted(message: Message) -> None:
            nonlocal begun
            begun = True
            await send(message)

        if scope["type"] != "http":
            return await app(scope, receive, send)
        try:
            await app(scope, receive, send_noted)
        except ClientDisconnect:
            pass
        except Exception as error:
            response = error_response(harness, error)
            if not begun:
                await response(scope, receive, send)

    return guarded


async def handle(harness: Harness[Any], request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        return error_response(harness, InvalidInput(" ".join(dict.fromkeys(map(_explain, error.errors()[:5])))))
    if not isinstance(error, HTTPException):
        return error_response(harness, error)
    if error.status_code == 400:
        return error_response(harness, InvalidInput("The body cannot be read as JSON in UTF-8."), 400)
    message = f"There is no route {request.method} {request.url.path:.200}. /openapi.json lists them all."
    response = error_response(harness, NotFound(message), error.status_code)
    response.headers.update(error.headers or {})
    return response


def _explain(problem: dict[str, object]) -> str:
    place, context = problem["loc"], problem.get("ctx")
    assert isinstance(place, tuple)
    if problem["type"] == "json_invalid" and isinstance(context, dict) and place[0] == "body":
        return f"The body is not JSON: {context['error']}, at character {place[-1]}."
    if place[:2] == ("body", "content") and len(place) > 2:
        # pydantic complains once for each branch of the union, under names that mean nothing to a caller.
        if problem["type"] == "base64_decode":
            return f"A file's data: {problem['msg']}."
        return 'body.content is a string, or a list of strings and files, each {"data": BASE64, "media_type": TYPE}.'
    return f"{'.'.join(map(str, place)):.200}: {problem['msg']}."
