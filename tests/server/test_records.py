"""What each request leaves behind: its id, a log line, a count and a span."""

import json
import logging
import os
import shlex
import threading
from contextlib import closing, contextmanager
from datetime import datetime
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from longstride.platform.logs import JsonFormatter
from tests.server.running import StepLimiter, server_thread, wait_until
from tests.server.test_operations import scrape

BODY = {"prompt": list(range(3, 203)), "max_tokens": 4, "ignore_eos": True}
TRACE_ID = "0af7651916cd43dd8448eb211c80319c"
PARENT_ID = "b7ad6b7169203331"


@pytest.fixture
def logged(caplog):
    """Returns a function that waits for the log record of one request id. It is written just after the response."""
    caplog.set_level(logging.INFO, "longstride")

    def find_all(request_id):
        return [record for record in caplog.records if getattr(record, "fields", {}).get("request_id") == request_id]

    def find(request_id):
        wait_until(lambda: find_all(request_id))
        (record,) = find_all(request_id)
        return record

    return find


def parse_line(record):
    return dict(pair.split("=", 1) for pair in shlex.split(record.getMessage()))


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_gets_one_line_with_its_tokens_and_times(one_slot, logged, stream):
    usage = [one_slot.http.post("/v1/completions", json=BODY).json()["usage"] for _ in range(2)][-1]
    response = one_slot.http.post("/v1/completions?key=secret", json=BODY | {"stream": stream})
    line = parse_line(logged(response.headers["x-request-id"]))

    assert datetime.fromisoformat(line.pop("time")).tzinfo
    assert 0 < float(line.pop("ttft_ms")) <= float(line.pop("duration_ms"))
    assert line["cached_tokens"] != "0"
    assert line == {
        "request_id": response.headers["x-request-id"],
        "method": "POST",
        "path": "/v1/completions",
        "status": "200",
        "prompt_tokens": "200",
        "cached_tokens": str(usage["prompt_tokens_details"]["cached_tokens"]),
        "output_tokens": "4",
        "finish_reason": "length",
    }


def test_a_client_that_leaves_is_logged_as_499(one_slot, logged, monkeypatch):
    brake = StepLimiter(one_slot.engine, monkeypatch)
    with closing(one_slot.connect()) as connection:
        headers = {"content-type": "application/json", "x-request-id": "leaver"}
        connection.request("POST", "/v1/completions", json.dumps(BODY), headers)
        wait_until(lambda: one_slot.output_queues)

    line = parse_line(logged("leaver"))
    assert (line["status"], line["finish_reason"]) == ("499", "abort")
    assert "ttft_ms" not in line
    brake.release()
    wait_until(lambda: not one_slot.engine.busy)


def test_an_id_and_a_path_stay_text_in_both_formats(one_slot, logged):
    request_id = 'a" status=200 %s'
    response = one_slot.http.get("/a%0Astatus=200%20%1B[2J%E2%80%A8", headers={"x-request-id": request_id})
    assert response.headers["x-request-id"] == request_id

    record = logged(request_id)
    assert record.getMessage().isprintable()
    assert parse_line(record)["request_id"] == request_id
    assert parse_line(record)["status"] == "404"

    json_line = JsonFormatter().format(record)
    assert json_line.isprintable()
    entry = json.loads(json_line)
    assert (entry["level"], entry["status"], entry["path"]) == ("info", 404, "/a\nstatus=200 \x1b[2J\u2028")


@pytest.mark.parametrize("unusable_id", [b"", b"a" * 201, b"\xff", b"a\tb"])
def test_an_unusable_id_is_replaced_by_a_new_one(one_slot, unusable_id):
    responses = [one_slot.http.get("/version", headers={"x-request-id": unusable_id}) for _ in range(2)]
    first_id, second_id = [bytes.fromhex(response.headers["x-request-id"]) for response in responses]
    assert first_id != second_id
    assert len(first_id) == 16


def test_probes_are_counted_but_not_logged_and_clients_cannot_add_labels(one_slot, logged, caplog):
    one_slot.http.get("/health")
    one_slot.http.get("/v1/models/absent")
    one_slot.http.request("BREW", "/coffee")
    one_slot.http.post("/generate", headers={"host": "other.example", "x-request-id": "last"})
    logged("last")
    assert "/health" not in caplog.text

    total = scrape(one_slot)
    name = "sglang:http_responses_total"
    assert total(name, endpoint="/health", method="GET", status_code="200") >= 1
    assert total(name, endpoint="/v1/models/{name:path}", status_code="404") >= 1
    assert total(name, endpoint="other", method="other", status_code="404") == 1
    assert total(name, endpoint="/generate", status_code="403") >= 1


@contextmanager
def mock_collector():
    """Yields the address of an OTLP/HTTP collector on loopback, and the bodies that it gets at /v1/traces."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            if self.path == "/v1/traces":
                bodies.append(body)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", bodies
        finally:
            server.shutdown()


def test_a_span_joins_the_clients_trace_and_is_sent_before_the_server_exits(folder, monkeypatch):
    otlp = pytest.importorskip("opentelemetry.proto.collector.trace.v1.trace_service_pb2")
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    headers = {"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-01", "x-request-id": "traced"}
    with mock_collector() as (address, bodies):
        settings = {"otlp_traces_endpoint": address}
        with server_thread(folder, settings=settings, context_length=256, speculative_algorithm="NONE") as served:
            served.http.get("/health")
            served.http.post("/v1/completions", json=BODY, headers=headers).raise_for_status()
            served.http.post("/v1/completions", json={"prompt": {}}, headers={"traceparent": "nonsense"})

    spans = []
    for body in bodies:
        (batch,) = otlp.ExportTraceServiceRequest.FromString(body).resource_spans
        assert read_attributes(batch.resource)["service.name"] == "longstride"
        spans += batch.scope_spans[0].spans

    span, refused_span = spans
    assert (span.name, span.trace_id.hex(), span.parent_span_id.hex()) == ("POST /v1/completions", TRACE_ID, PARENT_ID)
    attributes = read_attributes(span)
    assert attributes["gen_ai.request.id"] == "traced"
    assert attributes["gen_ai.usage.input_tokens"] == 200
    assert attributes["gen_ai.usage.output_tokens"] == 4

    seconds = (span.end_time_unix_nano - span.start_time_unix_nano) / 1e9
    assert 0 < attributes["gen_ai.latency.time_to_first_token"] < seconds
    assert read_attributes(refused_span)["http.response.status_code"] == 400
    assert not refused_span.parent_span_id


def read_attributes(message):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in message.attributes}
