"""The error body of Anthropic's API."""

from longstride.server.common.encoding import Json

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


def format_anthropic_error(message: str, status: int) -> Json:
    error_type = _ERROR_TYPES.get(status, "invalid_request_error")
    return {
        "type": "error",
        "error": {"type": error_type, "message": message},
    }
