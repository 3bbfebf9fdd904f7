"""The routes of the chat page, which is at the server's root."""

from fastapi import FastAPI, Request, Response

from longstride.server.page_files import PAGE_FILES, read_page_file


def add_routes(app: FastAPI) -> None:
    for path in PAGE_FILES:
        _add_file_route(app, path)


def _add_file_route(app: FastAPI, path: str) -> None:
    file = read_page_file(path)

    async def send_file(_: Request) -> Response:
        return Response(file.body, headers=file.headers)  # a new one, since middleware may edit its headers

    app.add_route(path, send_file, include_in_schema=False)
