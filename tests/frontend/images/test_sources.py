"""Images come only from data URLs, and from the hosts and the folder that the options allow."""

import os
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from longstride.config.options import EngineOptions
from longstride.errors import LongstrideError, RequestError
from longstride.frontend.images import decoding
from longstride.frontend.images.sources import ImageReader, check_allowed_folder

FILE = b"the picture"
LOOPBACK = {"allowed_media_domains": ["127.0.0.1"]}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        redirects = {
            "/moved": "/file",
            "/loop": "/loop",
            "/elsewhere": f"http://localhost:{self.server.server_port}/file",  # this server, under another name
        }
        with suppress(ConnectionError):
            if self.path in redirects:
                self.wfile.write(f"HTTP/1.0 302 Found\r\nlocation: {redirects[self.path]}\r\n\r\n".encode())
            elif self.path == "/file":
                self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + FILE)
            elif self.path == "/declared":
                self.wfile.write(b"HTTP/1.0 200 OK\r\ncontent-length: 999999999\r\n\r\n")
            elif self.path == "/endless":
                self.send_for_ever(b"HTTP/1.0 200 OK\r\n\r\n", bytes(2**16))
            elif self.path == "/slow":
                self.send_for_ever(b"HTTP/1.0 200 OK\r\nx-header: ", b"x")
            else:
                self.wfile.write(b"HTTP/1.0 404 Not Found\r\n\r\n")

    def send_for_ever(self, start, piece):
        self.wfile.write(start)
        while not self.server.stopped.wait(0.01):
            self.wfile.write(piece)


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths = []
        server.stopped = threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.stopped.set()
        server.shutdown()


def read(source, **options):
    return ImageReader(EngineOptions(**options)).read(source)


@pytest.mark.parametrize("url", ["data:image/png;base64,dGhlIHBpY3R1cmU=", "DATA:;BASE64,dGhlIHBp\nY3R1cmU="])
def test_a_data_url_needs_no_flag(url):
    assert read(url) == FILE


@pytest.mark.parametrize("payload", ["+/+/AQ==", "+/+/AQ", "-_-_AQ"])
def test_base64_may_lack_its_padding_or_have_the_alphabet_for_urls(payload):
    assert read(f"data:image/png;base64,{payload}") == b"\xfb\xff\xbf\x01"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("data:image/png,abc", "must look like"),
        ("data:image/png;base64,a", "not valid base64"),
        ("data:image/png;base64,é", "not valid base64"),
        ("http://[", "not valid|allowed-media-domains"),
        ("", "must be a URL"),
        ({"url": 1}, "must be a URL"),
    ],
)
def test_a_malformed_source_is_refused(source, cause):
    with pytest.raises(RequestError, match=cause):
        read(source)


def test_an_allowed_host_is_fetched_through_its_redirects(host):
    assert read(f"{host.url}/moved", **LOOPBACK) == FILE


@pytest.mark.parametrize("options", [{}, {"allowed_media_domains": ["localhost"]}])
@pytest.mark.parametrize("user", ["", "localhost@"])
def test_another_host_gets_no_request(host, options, user):
    with pytest.raises(RequestError, match="--allowed-media-domains"):
        read(f"http://{user}127.0.0.1:{host.server_port}/file", **options)
    assert host.paths == []


def test_a_redirect_to_another_host_is_not_followed(host):
    with pytest.raises(RequestError, match="'localhost' is not in --allowed-media-domains"):
        read(f"{host.url}/elsewhere", **LOOPBACK)
    assert host.paths == ["/elsewhere"]


@pytest.mark.parametrize(
    ("path", "cause"),
    [("/missing", "404"), ("/loop", "more than 5 times"), ("/declared", "larger than"), ("/endless", "larger than")],
)
def test_a_download_that_goes_wrong_names_the_cause(host, monkeypatch, path, cause):
    monkeypatch.setattr(decoding, "MAX_FILE_BYTES", 2**17)
    with pytest.raises(RequestError, match=cause):
        read(host.url + path, **LOOPBACK)


def test_the_downloads_of_a_prompt_share_a_deadline_that_a_trickle_cannot_extend(host):
    reader = ImageReader(EngineOptions(media_url_timeout=0.2, **LOOPBACK))
    for path in ("/slow", "/file"):
        with pytest.raises(RequestError, match="--media-url-timeout"):
            reader.read(host.url + path)
    assert "/file" not in host.paths


@pytest.mark.parametrize("name", ["https://localhost", "localhost:80", "*"])
def test_an_allowed_domain_is_only_a_name(name):
    with pytest.raises(LongstrideError, match="no scheme, port or wildcard"):
        EngineOptions(allowed_media_domains=[name])


@pytest.fixture
def folder(tmp_path):
    """The allowed folder. It lies beside one whose name begins as its own does."""
    for name in ("media", "media-private"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a b.png").write_bytes(FILE)
    (tmp_path / "media/link.png").symlink_to(tmp_path / "media-private/a b.png")
    os.mkfifo(tmp_path / "media/pipe")
    return tmp_path / "media"


def test_a_file_is_read_only_with_the_flag_or_as_a_path_object(folder):
    file = folder / "a b.png"
    assert read(file) == FILE
    for source in (file.as_uri(), str(file), "a b.png", "file://a%20b.png"):
        assert read(source, allowed_local_media_path=folder) == FILE
        with pytest.raises(RequestError, match="--allowed-local-media-path"):
            read(source)


@pytest.mark.parametrize("name", ["/../media-private/a b.png", "-private/a b.png", "-private/no", "/link.png", "/\0"])
def test_a_path_that_leaves_the_folder_is_refused(folder, name):
    with pytest.raises(RequestError, match="--allowed-local-media-path"):
        read(f"{folder}{name}", allowed_local_media_path=folder)


@pytest.mark.parametrize("name", ["pipe", "missing.png", "."])
def test_only_a_regular_file_is_opened(folder, name):
    with pytest.raises(RequestError, match="not that of a file"):
        read(name, allowed_local_media_path=folder)


def test_the_allowed_folder_must_exist(tmp_path):
    with pytest.raises(LongstrideError, match="must be a folder"):
        check_allowed_folder(EngineOptions(allowed_local_media_path=tmp_path / "missing"))
