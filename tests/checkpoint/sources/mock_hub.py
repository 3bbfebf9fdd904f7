"""A mock of the Hugging Face Hub on loopback, with commits, listings and injected faults."""

import hashlib
import json
import re
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace
from typing import NamedTuple

from huggingface_hub import constants
from huggingface_hub.utils import _http

DROP_CONNECTION = 0  # in place of a status: the connection is closed without a response

_FILE_PATH = re.compile(r"/(?P<repo>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<name>.+)")
_API_PATH = re.compile(r"/api/models/(?P<repo>[^/]+/[^/]+)/(?P<name>tree|revision)/(?P<revision>[^/?]+).*")
_RANGE = re.compile(r"bytes=(?P<first>\d+)-(?P<last>\d+)")


class Response(NamedTuple):
    status: int
    commit: str | None = None
    body: bytes = b""


class MockHub(HTTPServer):
    """Like a mirror's, its errors have no headers that explain them."""

    request_queue_size = 32

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.faults = {}  # a status for each file name, or under "*" for every request
        self.absent_status = HTTPStatus.NOT_FOUND
        self.serves_listings = True
        self.serves_ranges = True
        self.requested_paths = []
        self.bytes_served = Counter()  # by file name
        self._files = {}  # by repository and commit
        self._main_commits = {}  # by repository

    def publish(self, repo, folder):
        """Makes a folder's files the repository's new commit on main, and returns its hash."""
        commit = f"{len(self._files):040}"
        paths = [path for path in folder.rglob("*") if path.is_file()]
        self._files[repo, commit] = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        self._main_commits[repo] = commit
        return commit

    def respond(self, path):
        self.requested_paths.append(path)
        api_request = _API_PATH.fullmatch(path)
        request = api_request or _FILE_PATH.fullmatch(path)
        repo, revision, name = request.group("repo", "revision", "name")

        fault = self.faults.get(name, self.faults.get("*"))
        if fault is not None:
            return Response(fault)

        commit = self._main_commits.get(repo) if revision == "main" else revision
        files = self._files.get((repo, commit))
        if files is None or (api_request and not self.serves_listings):
            return Response(HTTPStatus.NOT_FOUND)
        if api_request:
            content = _list_files(files) if name == "tree" else {"id": repo, "sha": commit}
            return Response(HTTPStatus.OK, commit, json.dumps(content).encode())
        if name in files:
            return Response(HTTPStatus.OK, commit, files[name])
        return Response(self.absent_status)


def _list_files(files):
    return [{"type": "file", "path": name, "size": len(body), "oid": "0"} for name, body in files.items()]


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self._send_headers(self.server.respond(self.path))

    def do_GET(self):
        response = self.server.respond(self.path)
        byte_range = _RANGE.fullmatch(self.headers.get("Range", ""))
        if byte_range and response.status == HTTPStatus.OK and self.server.serves_ranges:
            body = response.body[int(byte_range["first"]) : int(byte_range["last"]) + 1]
            response = Response(HTTPStatus.PARTIAL_CONTENT, response.commit, body)

        file_request = _FILE_PATH.fullmatch(self.path)
        if file_request:
            self.server.bytes_served[file_request["name"]] += len(response.body)
        self._send_headers(response)
        with suppress(ConnectionError):  # a client may need only the beginning
            self.wfile.write(response.body)

    def log_message(self, *args):
        pass

    def _send_headers(self, response):
        if response.status == DROP_CONNECTION:
            return
        self.send_response(response.status)
        self.send_header("Content-Length", len(response.body))
        if response.commit:
            self.send_header("X-Repo-Commit", response.commit)
            self.send_header("ETag", hashlib.sha1(response.body).hexdigest())
        self.end_headers()


@contextmanager
def mock_hub(cache_dir, monkeypatch):
    """Serves a mock hub, and points huggingface_hub at it and at `cache_dir`."""
    with MockHub() as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        url_template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache_dir))

        # The client would sleep between its retries.
        sleepless_time = SimpleNamespace(**vars(time))
        sleepless_time.sleep = lambda seconds: None
        monkeypatch.setattr(_http, "time", sleepless_time)

        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        try:
            yield server
        finally:
            server.shutdown()
