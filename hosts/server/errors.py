"""Every error leaves the server as `{"error": {"type", "message"}}`."""

import json
from typing import Final

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from ...actors import (
    ConversationBusy,
    DefinitionError,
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
from ..wire import BodyTooLarge, Forbidden, TooManyWatchers, Unauthorized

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
_HEADERS: Final = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "5"}, 503: {"Retry-After": "1"}}


def error_json(error: Exception) -> str:
    return json.dumps({"error": {"type": type(error).__name__, "message": str(error)}})


def error_response(error: Exception, status: int | None = None) -> Response:
    status = status or next((_STATUS[each] for each in type(error).__mro__ if each in _STATUS), 500)
    return Response(error_json(error), status, _HEADERS.get(status), "application/json")


async def handle(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        return error_response(InvalidInput(" ".join(dict.fromkeys(map(_explain, error.errors()[:5])))))
    if not isinstance(error, HTTPException):
        return error_response(error)
    if error.status_code == 400:
        return error_response(InvalidInput("The body cannot be read as JSON in UTF-8."), 400)
    message = f"There is no route {request.method} {request.url.path:.200}. /openapi.json lists them all."
    response = error_response(NotFound(message), error.status_code)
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
            return f"An image's data: {problem['msg']}."
        return 'body.content is a string, or a list of strings and images, each {"data": BASE64, "media_type": TYPE}.'
    return f"{'.'.join(map(str, place)):.200}: {problem['msg']}."
