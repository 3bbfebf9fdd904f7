"""Answers a request for an unknown route with the route that was probably meant."""

import difflib
from collections.abc import Collection

from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

_MAX_PATH_CHARACTERS = 100
_MIN_SIMILARITY = 0.75

# Routes of llama-server, Ollama and SageMaker, and FastAPI's own, with the nearest one here.
_EQUIVALENTS = {
    "/api/chat": "/v1/chat/completions",
    "/api/generate": "/v1/completions",
    "/api/tags": "/v1/models",
    "/completion": "/v1/completions",
    "/docs": "/openapi.json",
    "/healthz": "/health",
    "/invocations": "/v1/chat/completions",
    "/livez": "/liveness",
    "/props": "/server_info",
    "/readyz": "/health",
    "/v1": "/v1/models",
}


class NotFound:
    """The router's default route."""

    def __init__(self, paths: Collection[str]) -> None:
        self._paths = [path for path in paths if path != "/" and "{" not in path]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"][:_MAX_PATH_CHARACTERS]
        raise HTTPException(404, f"there is no route {path!r}; {self._advise(path.rstrip('/'))}")

    def _advise(self, path: str) -> str:
        if f"/v1{path}" in self._paths:
            return f"did you mean /v1{path}? An OpenAI client's base URL ends in /v1"

        endings = [known for known in self._paths if path.endswith(known)]
        if endings:
            meant = max(endings, key=len)
            return f"did you mean {meant}? {_explain_prefix(path.removesuffix(meant))}".rstrip()

        if _EQUIVALENTS.get(path) in self._paths:
            return f"did you mean {_EQUIVALENTS[path]}?"

        similar = difflib.get_close_matches(path, self._paths, n=1, cutoff=_MIN_SIMILARITY)
        if similar:
            return f"did you mean {similar[0]}?"
        return "the APIs are at /v1/chat/completions, /v1/completions, /v1/responses and /v1/messages"


def _explain_prefix(prefix: str) -> str:
    """Says how the extra start of a path may have got there."""
    if not prefix.strip("/"):
        return ""
    if prefix.startswith("/v1"):
        return f"Remove {prefix!r} from the client's base URL"
    return f"If a proxy adds {prefix!r}, give that as --root-path"
