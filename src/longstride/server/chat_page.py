"""The chat page at the server's root."""

from pathlib import Path

from fastapi import FastAPI, Request, Response

_FOLDER = Path(__file__).with_name("page")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_ASSETS = ("answer.js", "api.js", "chat.js", "scroll.js", "settings.js", "storage.js", "style.css", "icon.svg")
PAGE_FILES = {"/": "index.html"} | {f"/page/{name}": name for name in _ASSETS}

# The browser then loads nothing from elsewhere, and refuses to parse any string as markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {"content-security-policy": _POLICY, "x-content-type-options": "nosniff", "cache-control": "no-cache"}


def add_routes(app: FastAPI) -> None:
    for path, name in PAGE_FILES.items():
        _add_file(app, path, _FOLDER / name)


def _add_file(app: FastAPI, path: str, file: Path) -> None:
    content = file.read_bytes()

    async def send(_: Request) -> Response:
        return Response(content, headers=_HEADERS, media_type=_TYPES[file.suffix])

    app.add_route(path, send, include_in_schema=False)
