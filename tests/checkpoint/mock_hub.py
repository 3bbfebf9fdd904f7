"""A hub on loopback, with commits, listings and faults."""

import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

from huggingface_hub import constants
from huggingface_hub.utils import _http

DROP = 0  # in place of a status: the connection is closed without an answer
_FILE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")
_API = re.compile(r"/api/models/([^/]+/[^/]+)/(tree|revision)/([^/?]+).*")


class Hub(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits = {}  # the files of each repository and commit
        self.main = {}
        self.faults = {}  # a status by file name, or under "*" for every request
        self.absent = 404
        self.lists = True
        self.asked = []

    def publish(self, repo, folder):
        commit = self.main[repo] = f"{len(self.asked):020}{len(self.commits):020}"
        files = filter(lambda path: path.is_file(), folder.rglob("*"))
        self.commits[repo, commit] = {str(path.relative_to(folder)): path.read_bytes() for path in files}
        return commit

    def answer(self, path):
        """The status, the commit and the body. Like a mirror's, its errors have no headers that explain them."""
        self.asked.append(path)
        if api := _API.fullmatch(path):
            repo, name, revision = api.groups()
        else:
            repo, revision, name = _FILE.fullmatch(path).groups()
        commit = self.main.get(repo) if revision == "main" else revision
        files = self.commits.get((repo, commit))
        if (status := self.faults.get(name, self.faults.get("*"))) is not None:
            return status, None, b""
        if files is None or (api and not self.lists):
            return 404, None, b""
        if api:
            tree = [{"type": "file", "path": name, "size": len(body), "oid": "0"} for name, body in files.items()]
            return 200, commit, json.dumps(tree if name == "tree" else {"id": repo, "sha": commit}).encode()
        return (200, commit, files[name]) if name in files else (self.absent, None, b"")


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, commit, body = self.server.answer(self.path)
        if status != DROP:
            self.send_response(status)
            self.send_header("Content-Length", len(body))
            if commit:
                self.send_header("X-Repo-Commit", commit)
                self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@contextmanager
def mock_hub(cache, monkeypatch):
    with Hub() as server:
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        changes = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        for name, value in (changes | {"HF_HUB_CACHE": str(cache)}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))  # between retries
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
