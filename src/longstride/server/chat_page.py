"""The routes of the chat page, which is at the server's root."""

from fastapi import FastAPI, Request, Response
from pydantic import Field

from longstride.server.common.encoding import json_response
from longstride.server.common.request_model import RequestModel
from longstride.server.markdown import parse_markdown
from longstride.server.page_files import PAGE_FILES, read_page_file
from longstride.server.paths import MARKDOWN_PATH

MAX_MARKDOWN_CHARACTERS = 50_000  # the parser is pure Python, and shares the GIL with every stream


class MarkdownBody(RequestModel):
    """A message that the page is to show."""

    text: str = Field(max_length=MAX_MARKDOWN_CHARACTERS)


def add_routes(app: FastAPI) -> None:
    for path in PAGE_FILES:
        _add_file_route(app, path)

    @app.post(MARKDOWN_PATH, include_in_schema=False)
    def markdown(body: MarkdownBody) -> Response:
        return json_response({"blocks": parse_markdown(body.text)})


def _add_file_route(app: FastAPI, path: str) -> None:
    file = read_page_file(path)

    async def send_file(_: Request) -> Response:
        return Response(file.body, headers=file.headers)  # a new one, since middleware may edit its headers

    app.add_route(path, send_file, include_in_schema=False)
