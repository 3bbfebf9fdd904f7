"""The files of the chat page, which are served even while the model loads."""

from pathlib import Path

from starlette.responses import Response

from longstride.server.paths import PAGE_PREFIX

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


def _find_files() -> dict[str, Path]:
    files = {"/": _FOLDER / "index.html"}
    for pattern in ("*.css", "*.js", "*.svg"):
        for file in _FOLDER.glob(pattern):
            files[PAGE_PREFIX + file.name] = file
    return files


PAGE_FILES = _find_files()  # the file behind each path; these need no API key


def read_page_file(path: str) -> Response:
    file = PAGE_FILES[path]
    return Response(file.read_bytes(), headers=_HEADERS, media_type=_MEDIA_TYPES[file.suffix])
