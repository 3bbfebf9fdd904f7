"""Stand-ins for other people's servers, on loopback."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class OpenAiMock(BaseHTTPRequestHandler):
    """A subclass has `answer(body)`. There is no /server_info."""

    def do_GET(self):
        if self.path in self.server.files:
            self.server.seen.append((self.path, None))
            self.reply(200, self.server.files[self.path])
        elif self.path != "/v1/models":
            self.reply(404, "nothing here")
        elif self.headers["authorization"] != self.server.authorization:
            self.reply(401, "{}")
        else:
            self.reply(200, '{"data": [{"id": "mock"}]}')

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.seen.append((self.path, body))
        self.server.on_request()
        self.answer(body)

    def stream(self, chunks):
        events = [chunk if isinstance(chunk, str) else json.dumps(chunk, ensure_ascii=False) for chunk in chunks]
        self.reply(200, ": ping\r\n\r\n" + "".join(f"data: {each}\r\n\r\n" for each in events), "text/event-stream")

    def reply(self, status, text, kind="application/json"):
        self.send_response(status)
        self.send_header("content-type", kind)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.url, server.seen, server.files = f"http://127.0.0.1:{server.server_port}", [], {}
        server.authorization, server.on_request = None, lambda: None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
