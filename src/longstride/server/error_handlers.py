"""The status and words that each kind of error gets."""

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from longstride.errors import GenerationError, RequestError
from longstride.server.apis import error_body_for
from longstride.server.common.encoding import json_response
from longstride.server.engine_thread import EngineStopped, QueueFull

EXPECTED = (
    RequestError,
    GenerationError,
    ValidationError,
    RequestValidationError,
    HTTPException,
    EngineStopped,
    QueueFull,
)


async def refusal(request: Request, error: Exception) -> Response:
    param, headers = None, None
    match error:
        case RequestError():
            status, message = 400, str(error)
        case ValidationError():
            status, (param, message) = 400, _first_fault(error)
        case RequestValidationError():  # all that intake.py leaves FastAPI to find
            status, message = 400, "the body must be sent with Content-Type: application/json"
        case HTTPException():
            status, message, headers = error.status_code, error.detail, error.headers
        case GenerationError():
            status, message = 500, str(error)
        case EngineStopped():
            status, message = 503, str(error)
        case QueueFull():
            status, message, headers = 503, str(error), {"retry-after": "1"}
        case _:
            status, message = 500, "the server failed; its log has the cause"
    code = error.code if isinstance(error, RequestError) else None
    response = json_response(error_body_for(request.scope["path"], message, status, param, code), status)
    response.headers.update(headers or {})
    return response


def _first_fault(error: ValidationError) -> tuple[str | None, str]:
    """The first field at fault and what it should have been. A field of several types fails once for each."""
    faults = error.errors(include_url=False, include_context=False, include_input=False)
    place = faults[0]["loc"][:1]
    field = str(place[0]) if place else None
    if faults[0]["type"] == "value_error":  # that it might also have been a list is then beside the point
        faults = [fault for fault in faults if fault["type"] != "list_type"]
    reasons = [fault["msg"].removeprefix("Value error, ") for fault in faults if fault["loc"][:1] == place]
    return field, f"{field or 'the body'}: {'; or '.join(dict.fromkeys(reasons))}"
