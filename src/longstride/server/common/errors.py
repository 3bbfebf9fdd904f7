"""OpenAI's error body, which every API but Anthropic's uses."""

from longstride.server.common.encoding import Json


def format_openai_error(message: str, status: int, param: str | None = None, code: str | None = None) -> Json:
    error_type = "invalid_request_error" if status < 500 else "server_error"
    if status == 401:
        code = "invalid_api_key"

    error = {
        "message": message,
        "type": error_type,
        "param": param,
        "code": code,
    }
    return {"error": error}
