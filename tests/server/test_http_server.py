"""The server while its model loads, behind a prefix and over TLS, and its answer to an unknown route."""

import asyncio
import json
import shutil
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from longstride import LongstrideError
from longstride.server import loading
from longstride.server.common.encoding import json_response
from longstride.server.http_server import open_http_server
from longstride.server.listener import listen
from longstride.server.settings import ServerSettings
from tests.server.running import TIMEOUT_SECONDS, server_thread, wait_until

BODY = {"prompt": [5], "max_tokens": 1}


@contextmanager
def loading_server(**settings):
    """Yields an HTTP server that has no model yet."""
    settings = ServerSettings(model_names=("tiny",), **settings)
    with listen("127.0.0.1", 0) as listener, open_http_server(listener, settings) as server:
        yield server


def post(server):
    return httpx.post(f"{server.url}/v1/completions", json=BODY, timeout=TIMEOUT_SECONDS)


def test_while_loading_the_server_is_live_and_not_ready_and_has_its_page():
    with loading_server() as server, httpx.Client(base_url=server.url) as client:
        for method, path in [("GET", "/health"), ("HEAD", "/health"), ("GET", "/ping"), ("POST", "/ping")]:
            response = client.request(method, path)
            assert (response.status_code, response.headers["retry-after"]) == (503, "1")
        assert client.get("/health").json()["error"]["code"] == "model_loading"

        for path in ("/liveness", "/", "/page/chat.js", "/liveness"):
            response = client.get(path)
            assert response.status_code == 200
            assert len(response.headers.get_list("x-request-id")) == 1


def test_a_request_that_comes_while_loading_is_served_afterwards():
    async def echo(scope, receive, send):
        message = await receive()
        await json_response(json.loads(message["body"]))(scope, receive, send)

    with ThreadPoolExecutor(1) as pool, loading_server() as server:
        early = pool.submit(post, server)
        wait_until(lambda: server.gate.num_waiting)

        async def serve_it():
            server.gate.open(echo)
            return await asyncio.wrap_future(early)

        assert server.take_event_loop().run(serve_it()).json() == BODY


def test_waiting_requests_are_limited_and_are_told_if_loading_fails(monkeypatch):
    monkeypatch.setattr(loading, "MAX_WAITING_REQUESTS", 1)
    with ThreadPoolExecutor(1) as pool, loading_server() as server:
        early = pool.submit(post, server)
        wait_until(lambda: server.gate.num_waiting)
        assert "too many requests" in post(server).text

    assert early.result().status_code == 503
    assert "stopped before" in early.result().text


@pytest.mark.parametrize("path", ["/health", "/ping", "/liveness"])
def test_a_ready_server_answers_probes_by_get_and_head(one_slot, path):
    assert one_slot.http.get(path).json() == {"status": "ok"}
    assert one_slot.http.head(path).status_code == 200


def test_a_root_path_may_be_sent_or_not_and_every_check_still_holds(folder):
    options = {"context_length": 64, "speculative_algorithm": "NONE"}
    key = {"x-api-key": "key"}
    with server_thread(folder, api_keys=["key"], settings={"root_path": "/llm/"}, **options) as served:
        for prefix in ("", "/llm"):
            assert served.http.get(f"{prefix}/health").status_code == 200
            assert served.http.get(f"{prefix}/").status_code == 200
            assert served.http.post(f"{prefix}/v1/completions", json=BODY).status_code == 401
            assert served.http.post(f"{prefix}/v1/completions", json=BODY, headers=key).status_code == 200
            assert served.http.post(f"{prefix}/v1/messages").json()["type"] == "error"

        assert served.http.get("/llm").headers["location"] == "/llm/"
        assert served.http.get("/llm/llm/health", headers=key).status_code == 404
        assert served.http.get("/llm/openapi.json", headers=key).json()["servers"] == [{"url": "/llm"}]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl on the PATH")
def test_tls_is_served_and_a_wrong_password_is_named_at_the_start(tmp_path):
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1 -passout pass:sesame -keyout key.pem -out cert.pem"
    )
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    files = {"ssl_certfile": str(tmp_path / "cert.pem"), "ssl_keyfile": str(tmp_path / "key.pem")}

    with loading_server(**files, ssl_keyfile_password="sesame") as server:
        assert server.url.startswith("https://")
        trust = ssl.create_default_context(cafile=files["ssl_certfile"])
        assert httpx.get(f"{server.url}/liveness", verify=trust).status_code == 200

    with (
        pytest.raises(LongstrideError, match="ssl-keyfile-password"),
        loading_server(**files, ssl_keyfile_password="x"),
    ):
        pass


@pytest.mark.parametrize(
    ("settings", "flag"),
    [
        ({"ssl_certfile": ""}, "--ssl-certfile"),
        ({"ssl_keyfile": "key.pem"}, "--ssl-certfile"),
        ({"root_path": "llm"}, "--root-path"),
        ({"root_path": "//other.example"}, "--root-path"),
        ({"root_path": "/v1"}, "--root-path"),
        ({"otlp_traces_endpoint": "grpc://localhost:4317"}, "--otlp-traces-endpoint"),
        ({"otlp_traces_endpoint": ""}, "--otlp-traces-endpoint"),
    ],
)
def test_a_setting_that_could_never_work_is_refused(settings, flag):
    with pytest.raises(LongstrideError, match=flag):
        ServerSettings(model_names=("tiny",), **settings)


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ("/chat/completions", "mean /v1/chat/completions? An OpenAI client's base URL ends in /v1"),
        ("/v1/v1/messages", "mean /v1/messages? Remove '/v1' from the client's base URL"),
        ("/llm/v1/models", "mean /v1/models? If a proxy adds '/llm', give that as --root-path"),
        ("/v1/chat/completion", "mean /v1/chat/completions?"),
        ("/api/tags", "mean /v1/models?"),
        ("/" + "x" * 5000, "the APIs are at /v1/chat/completions"),
    ],
    ids=lambda value: value[:20],
)
def test_an_unknown_route_says_what_was_probably_meant(one_slot, path, advice):
    response = one_slot.http.post(path)
    assert response.status_code == 404
    assert advice in response.json()["error"]["message"]
    assert len(response.content) < 400
