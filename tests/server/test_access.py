"""Who may reach the server, what one key can do to another, and what is logged."""

import asyncio
import json
import logging
from contextlib import closing

import httpx
import pytest

from longstride.errors import LongstrideError
from longstride.server.app import App
from longstride.server.settings import ServerSettings
from tests.server.running import StepLimiter, server_thread, wait_until

PROMPT = list(range(3, 203))
ALLOWED_ORIGIN = "https://app.example"


@pytest.fixture(scope="module")
def shared(folder):
    """A server with two API keys, one allowed origin, and a log of requests and outputs."""
    settings = {"allowed_origins": (ALLOWED_ORIGIN,), "enable_log_outputs": True, "max_log_len": 40}
    with server_thread(folder, ["red", "blue"], settings=settings, context_length=256) as served:
        yield served


def post(served, key, route, body=None):
    response = served.http.post(route, json=body, headers={"x-api-key": key})
    return response.raise_for_status().json()


def assert_forbidden(response, flag):
    """Checks for a 403 whose message names the flag that would allow the request."""
    assert response.status_code == 403
    assert flag in response.json()["error"]["message"]


def app_with(served, *, on_loopback=True, **settings):
    """Returns a function that makes requests to another app on the same engine, with no socket."""
    settings = ServerSettings(model_names=("tiny",), **settings)
    server = served.server
    app = App(
        served.front_end, server.engine, server.stats_logger, settings, on_loopback=on_loopback, response_counts={}
    )
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")

    def request(method, path, headers=None):
        return asyncio.run(client.request(method, path, headers=headers))

    return request


def hits_prefix_cache(served, key, cache_salt):
    body = {"prompt": PROMPT, "max_tokens": 1, "cache_salt": cache_salt}
    usage = post(served, key, "/v1/completions", body)["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"] > 0


# API keys.


def test_each_key_and_each_salt_has_its_own_prefixes_and_a_flush_is_the_callers(shared):
    callers = [("red", None), ("blue", None), ("red", "a"), ("red", "b"), ("blue", "a")]

    def hits():
        return [hits_prefix_cache(shared, key, salt) for key, salt in callers]

    assert not any(hits())
    assert all(hits())

    post(shared, "red", "/flush_cache")
    assert hits() == [key == "blue" for key, _ in callers]


def test_a_keys_prefixes_outlast_a_restart_unless_it_has_flushed_them(folder, tmp_path):
    keys = ["red", "blue", "green"]
    with server_thread(folder, keys, context_length=256, prefix_cache_dir=tmp_path) as served:
        assert not any(hits_prefix_cache(served, key, None) for key in keys[:2])
        post(served, "red", "/flush_cache")

    with server_thread(folder, keys, context_length=256, prefix_cache_dir=tmp_path) as served:
        assert [hits_prefix_cache(served, key, None) for key in keys] == [False, True, False]
        [from_disk] = [line for line in served.http.get("/metrics").text.splitlines() if '"storage"' in line]
        assert from_disk.endswith(" 192.0")


@pytest.mark.parametrize("body", [{"rid": "same"}, {"abort_all": True}])
def test_a_key_aborts_only_its_own_requests(shared, monkeypatch, body):
    brake = StepLimiter(shared.engine, monkeypatch)
    request = {"input_ids": [5], "rid": "same", "sampling_params": {"max_new_tokens": 2}}
    with (
        closing(shared.start("/generate", request, key="red")) as red,
        closing(shared.start("/generate", request, key="blue")) as blue,
    ):
        post(shared, "red", "/abort_request", body)
        brake.release()
        assert "aborted" in json.load(red.getresponse())["error"]["message"]
        assert blue.getresponse().status == 200


def test_no_route_shows_a_key_or_anothers_request(shared):
    post(shared, "red", "/generate", {"text": "tides", "rid": "tides", "sampling_params": {"max_new_tokens": 1}})
    headers = {"x-api-key": "blue"}
    paths = shared.http.get("/openapi.json", headers=headers).json()["paths"]
    for path in paths:
        text = shared.http.get(path, headers=headers).text
        assert "tides" not in text
        assert '"red"' not in text


# The request log.


def test_requests_are_logged_on_one_line_each_without_their_secrets(shared, caplog):
    caplog.set_level(logging.INFO, "longstride")
    body = {"prompt": "a\nerror: \x1b[2J\u2028%s" + "b" * 60, "max_tokens": 2, "ignore_eos": True, "cache_salt": "x"}
    post(shared, "red", "/v1/completions", body | {"stop": "\r\n"})
    wait_until(lambda: " ended " in caplog.text)

    received, ended = [message for message in caplog.messages if message.startswith("Request ")]
    assert received.isprintable()
    assert ended.isprintable()
    assert received.endswith(repr(f"<s>{body['prompt']}"[:40]))
    assert "'max_tokens': 2" in received
    assert "cache_salt" not in received
    assert "ended (length), 2 tokens: " in ended


def test_by_default_no_request_is_logged(one_slot, caplog):
    caplog.set_level(logging.DEBUG, "longstride")
    post(one_slot, "", "/v1/completions", {"prompt": "tides", "max_tokens": 1})
    assert "tides" not in caplog.text


# Hosts and origins.


def test_an_allowed_origin_gets_cors_headers_even_with_an_error(shared):
    preflight_headers = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    preflight = shared.http.options("/v1/completions", headers={"origin": ALLOWED_ORIGIN} | preflight_headers)
    assert (preflight.status_code, preflight.headers["access-control-allow-origin"]) == (200, ALLOWED_ORIGIN)

    refused = shared.http.get("/v1/models", headers={"origin": ALLOWED_ORIGIN})
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, ALLOWED_ORIGIN)

    other = shared.http.options("/v1/completions", headers={"origin": "https://other.example"} | preflight_headers)
    assert "access-control-allow-origin" not in other.headers


@pytest.mark.parametrize("host", ["localhost", "LocalHost.:80", "a.localhost", "127.0.0.2:1", "[::1]:1", "0.0.0.0:1"])
def test_a_keyless_loopback_server_takes_its_own_names(one_slot, host):
    assert one_slot.http.get("/v1/models", headers={"host": host}).status_code == 200


@pytest.mark.parametrize("host", ["other.example", "localhost.other.example", "127.0.0.1.other.example:1", "[", "*"])
@pytest.mark.parametrize("route", ["/", "/metrics", "/v1/models"])
def test_a_keyless_loopback_server_refuses_a_foreign_host(one_slot, host, route):
    response = one_slot.http.get(route, headers={"host": host})
    assert_forbidden(response, "--allowed-hosts")


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://other.example"},
        {"origin": "http://127.0.0.1:1"},
        {"origin": "null"},
        {"origin": "http://["},
        {"referer": "https://other.example/page"},
        {"sec-fetch-site": "cross-site"},
        {"sec-fetch-site": "same-site"},
    ],
)
def test_another_origin_changes_nothing_and_may_link_to_the_page(one_slot, headers):
    for method, route in [("GET", "/flush_cache"), ("GET", "/health_generate"), ("POST", "/reset_prefix_cache")]:
        response = one_slot.http.request(method, route, headers=headers)
        assert_forbidden(response, "--allowed-origins")

    page = one_slot.http.get("/", headers=headers)
    assert page.status_code == 200
    assert "access-control-allow-origin" not in page.headers


def test_the_servers_own_origin_is_let_in_also_through_a_proxy(one_slot):
    own_headers = [
        {"origin": one_slot.url},
        {"referer": one_slot.url + "/"},
        {"sec-fetch-site": "none"},
        {"origin": "https://llm.example", "sec-fetch-site": "same-origin"},
    ]
    for headers in own_headers:
        assert one_slot.http.get("/flush_cache", headers=headers).status_code == 200


@pytest.mark.parametrize(
    ("settings", "on_loopback", "headers", "is_refused"),
    [
        ({"allowed_hosts": (" LLM.example:8443 ",)}, True, {"host": "llm.example"}, False),
        ({"allowed_hosts": ("*.example",)}, True, {"host": "llm.example:1"}, False),
        ({"allowed_hosts": ("*",)}, True, {"host": "llm.example"}, False),
        ({"allowed_hosts": ("llm.example",), "api_keys": ("k",)}, False, {"host": "other.example"}, True),
        ({"host": "MyBox"}, True, {"host": "mybox:30000"}, False),
        ({"api_keys": ("k",)}, True, {"host": "llm.example", "origin": "app://notes"}, False),
        ({}, False, {"host": "llm.example"}, False),
        ({}, False, {"origin": ALLOWED_ORIGIN}, True),
        ({"allowed_origins": ("HTTPS://App.example:443/",)}, True, {"origin": ALLOWED_ORIGIN}, False),
        ({"allowed_origins": (ALLOWED_ORIGIN,)}, True, {"origin": ALLOWED_ORIGIN + ".other.example"}, True),
        ({"allowed_origins": ("*",)}, True, {"origin": ALLOWED_ORIGIN}, False),
    ],
)
def test_the_settings_choose_the_hosts_and_origins(one_slot, settings, on_loopback, headers, is_refused):
    request = app_with(one_slot, on_loopback=on_loopback, **settings)
    response = request("DELETE", "/health", headers=headers)
    assert response.status_code == (403 if is_refused else 405)  # the route has no such method


# Other settings.


def test_the_page_and_the_spec_can_be_left_out(one_slot):
    request = app_with(one_slot, webui=False, disable_fastapi_docs=True)
    responses = [request("GET", path) for path in ("/", "/page/chat.js", "/openapi.json", "/health")]
    assert [response.status_code for response in responses] == [404, 404, 404, 200]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("allowed_hosts", "https://llm.example"),
        ("allowed_hosts", ""),
        ("allowed_hosts", "a.example b.example"),
        ("allowed_origins", "app.example"),
        ("allowed_origins", "https://app.example/chat"),
        ("allowed_origins", "https://*.example"),
    ],
)
def test_a_host_or_origin_that_could_never_match_is_refused_at_the_start(field, value):
    flag = "--" + field.replace("_", "-")
    with pytest.raises(LongstrideError, match=flag):
        ServerSettings(model_names=("tiny",), **{field: (value,)})
