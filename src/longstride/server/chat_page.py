"""Serves the chat page at the server's root."""

from pathlib import Path

from fastapi import FastAPI, Request, Response

# The file behind each path. These need no API key.
PAGE_FILES = {
    "/": "index.html",
    "/page/api.js": "api.js",
    "/page/assistant_message.js": "assistant_message.js",
    "/page/chat.js": "chat.js",
    "/page/composer.js": "composer.js",
    "/page/errors.js": "errors.js",
    "/page/scroll.js": "scroll.js",
    "/page/settings.js": "settings.js",
    "/page/storage.js": "storage.js",
    "/page/transcript.js": "transcript.js",
    "/page/style.css": "style.css",
    "/page/icon.svg": "icon.svg",
}

_FOLDER = Path(__file__).with_name("page")
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}

# Under this policy the browser loads nothing from elsewhere, and refuses to parse any string as markup.
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "content-security-policy": _CONTENT_SECURITY_POLICY,
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def add_routes(app: FastAPI) -> None:
    for path, file_name in PAGE_FILES.items():
        _add_file_route(app, path, _FOLDER / file_name)


def _add_file_route(app: FastAPI, path: str, file: Path) -> None:
    content = file.read_bytes()
    media_type = _MEDIA_TYPES[file.suffix]

    async def send_file(_: Request) -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    app.add_route(path, send_file, include_in_schema=False)
