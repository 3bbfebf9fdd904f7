"""Turns each kind of error into a response, in the form of the API that was called."""

from collections.abc import Mapping
from typing import NamedTuple

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from longstride.errors import GenerationError, ModelNotFoundError, RequestError
from longstride.server.apis import error_body_for
from longstride.server.common.encoding import json_response
from longstride.server.errors import EngineStoppedError, QueueFullError

# Any other exception is a bug, which gets a 500 and a traceback in the log.
EXPECTED_ERRORS = (
    RequestError,
    GenerationError,
    ValidationError,
    RequestValidationError,
    HTTPException,
    EngineStoppedError,
    QueueFullError,
)


class _ErrorDetails(NamedTuple):
    status: int
    message: str
    param: str | None = None  # the field at fault
    code: str | None = None  # OpenAI's name for the kind of error
    headers: Mapping[str, str] | None = None


async def error_response(request: Request, error: Exception) -> Response:
    """The application's exception handler."""
    details = _describe(error)
    body = error_body_for(request.scope["path"], details.message, details.status, details.param, details.code)
    response = json_response(body, details.status)
    response.headers.update(details.headers or {})
    return response


async def send_error(error: Exception, scope: Scope, receive: Receive, send: Send) -> None:
    """Sends the response for an error from middleware, which is outside the exception handler's reach."""
    response = await error_response(Request(scope), error)
    await response(scope, receive, send)


def _describe(error: Exception) -> _ErrorDetails:
    match error:
        case ModelNotFoundError():
            return _ErrorDetails(404, str(error), code=error.code)
        case RequestError():
            return _ErrorDetails(400, str(error), code=error.code)
        case ValidationError():
            return _describe_first_bad_field(error)
        case RequestValidationError():  # `JsonRoute` leaves FastAPI nothing else to find
            return _ErrorDetails(400, "the body must be sent with Content-Type: application/json")
        case HTTPException():
            return _ErrorDetails(error.status_code, error.detail, headers=error.headers)
        case GenerationError():
            return _ErrorDetails(500, str(error))
        case EngineStoppedError():
            return _ErrorDetails(503, str(error))
        case QueueFullError():
            return _ErrorDetails(503, str(error), headers={"retry-after": "1"})
        case _:
            return _ErrorDetails(500, "the server failed; its log has the cause")


def _describe_first_bad_field(error: ValidationError) -> _ErrorDetails:
    """Names the field and what it should have been. A field of several types fails once for each."""
    faults = error.errors(include_url=False, include_context=False, include_input=False)
    first_fault = faults[0]
    location = first_fault["loc"][:1]
    field = str(location[0]) if location else None

    reasons: dict[str, None] = {}  # an ordered set
    for fault in faults:
        # After a value error, that the field might also have been a list is beside the point.
        is_irrelevant = first_fault["type"] == "value_error" and fault["type"] == "list_type"
        if fault["loc"][:1] == location and not is_irrelevant:
            reasons[fault["msg"].removeprefix("Value error, ")] = None

    message = f"{field or 'the body'}: {'; or '.join(reasons)}"
    return _ErrorDetails(400, message, param=field)
