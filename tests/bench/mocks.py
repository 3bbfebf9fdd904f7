"""A mock of another OpenAI-compatible server, on loopback."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class SeenRequest(NamedTuple):
    path: str
    body: dict | None = None


class MockServer(ThreadingHTTPServer):
    """Records the requests that it gets. A test may change its public attributes."""

    request_queue_size = 512

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.files = {}  # the text that it serves at each path
        self.authorization = None  # the header that /v1/models asks for
        self.on_request = lambda: None

    @property
    def bodies(self):
        return [request.body for request in self.requests]


class MockHandler(BaseHTTPRequestHandler):
    """Serves /v1/models, the server's files and no /server_info. A subclass defines `complete(body)` for a POST."""

    def do_GET(self):
        if self.path in self.server.files:
            self.server.requests.append(SeenRequest(self.path))
            self.reply(200, self.server.files[self.path])
        elif self.path != "/v1/models":
            self.reply(404, "nothing here")
        elif self.headers["authorization"] != self.server.authorization:
            self.reply(401, "{}")
        else:
            self.reply(200, '{"data": [{"id": "mock"}]}')

    def do_POST(self):
        length = int(self.headers["content-length"])
        body = json.loads(self.rfile.read(length))
        self.server.requests.append(SeenRequest(self.path, body))
        self.server.on_request()
        self.complete(body)

    def stream(self, chunks):
        """Replies with a comment, and then an event for each chunk. A string is sent as it is."""
        text = ": ping\r\n\r\n"
        for chunk in chunks:
            data = chunk if isinstance(chunk, str) else json.dumps(chunk, ensure_ascii=False)
            text += f"data: {data}\r\n\r\n"
        self.reply(200, text, "text/event-stream")

    def reply(self, status, text, content_type="application/json"):
        self.send_response(status)
        self.send_header("content-type", content_type)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *args):
        """Keeps standard error for the command under test."""


@contextmanager
def mock_server(handler):
    with MockServer(handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield server
        server.shutdown()
