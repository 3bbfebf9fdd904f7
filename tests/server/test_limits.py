"""The limits on bodies, on the queue, and on clients that send or read slowly."""

import json
import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import IncompleteRead

import httpx
import pytest

from longstride.frontend import input_processor
from longstride.server import body_limits, bursts, connection, output_queue
from longstride.server.body_limits import MAX_BODY_BYTES
from longstride.server.common import client
from longstride.server.json_parser import MAX_CONTAINERS, MAX_DEPTH, MAX_VALUES
from tests.server.running import NO_CERTIFICATES, TIMEOUT_SECONDS, StepLimiter, wait_until

ROUTE = "/v1/completions"
JSON = {"content-type": "application/json"}
SHORT = {"prompt": [5], "max_tokens": 2, "ignore_eos": True}
WORDY = {"prompt": [5], "max_tokens": 500, "ignore_eos": True, "logprobs": 20, "seed": 0}


@pytest.fixture
def served(one_slot):
    """A server that must be left empty and working, whatever a test does to it."""
    one_slot.wait_for_admitted(0)
    yield one_slot
    one_slot.wait_for_admitted(0)
    assert one_slot.http.post(ROUTE, json=SHORT).status_code == 200


@pytest.fixture
def endless_bursts(served, monkeypatch):
    """Makes every delta but an output's first wait for that output's last."""
    monkeypatch.setattr(served.bursts, "is_enabled", True)
    monkeypatch.setattr(served.bursts, "_due_time", 0)
    monkeypatch.setattr(bursts, "BASE_INTERVAL_SECONDS", TIMEOUT_SECONDS)
    monkeypatch.setattr(bursts, "MAX_INTERVAL_SECONDS", TIMEOUT_SECONDS)


def assert_refused(response, status, words):
    assert response.status_code == status
    assert words in response.json()["error"]["message"]


def parse_events(stream):
    """Returns the JSON events of a stream that has ended properly."""
    *events, done = [line.removeprefix(b"data: ") for line in stream.splitlines() if line]
    assert done == b"[DONE]"
    return [json.loads(event) for event in events]


# Bodies and headers.


def test_a_declared_size_is_refused_before_the_body_is_sent(served):
    with closing(served.connect()) as sender:
        sender.request("POST", ROUTE, headers=JSON | {"content-length": MAX_BODY_BYTES + 1})
        response = sender.getresponse()
        assert response.status == 413
        assert "16 MiB" in json.load(response)["error"]["message"]


@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize(("excess", "status"), [(0, 200), (1, 413)])
def test_the_size_limit_is_exact(served, is_chunked, excess, status):
    body = json.dumps(SHORT).encode().ljust(MAX_BODY_BYTES + excess)
    content = iter([body]) if is_chunked else body
    assert served.http.post(ROUTE, content=content, headers=JSON).status_code == status


def test_nesting_and_the_number_of_values_are_limited(served):
    def post(extra):
        return served.http.post(ROUTE, content=f'{{"prompt": [5], "max_tokens": 1, "extra": {extra}}}', headers=JSON)

    def nested_lists(depth):
        return "[" * depth + "]" * depth

    assert post(nested_lists(MAX_DEPTH - 1)).status_code == 200
    assert post(json.dumps('\\"[,' * 1000)).status_code == 200
    for too_deep in (nested_lists(MAX_DEPTH), '{"a":' * 100_000):
        assert_refused(post(too_deep), 400, "the body is nested more than 128 levels deep; flatten it")

    assert post(json.dumps([0] * MAX_VALUES)).status_code == 413
    assert post(json.dumps([[]] * MAX_CONTAINERS)).status_code == 413
    assert post("1" * 10_000).status_code == 400


def test_endless_headers_are_cut_off(served):
    with closing(served.connect()) as sender:
        sender.connect()
        sender.sock.sendall(b"GET /health HTTP/1.1\r\nx: " + b"a" * 17_000)
        assert sender.sock.recv(12) == b"HTTP/1.1 400"


def test_a_body_needs_its_content_type(served):
    response = served.http.post(ROUTE, content=json.dumps(SHORT))
    assert_refused(response, 400, "application/json")


def test_a_body_that_stops_coming_is_dropped(served, monkeypatch):
    with monkeypatch.context() as patch, closing(served.connect()) as sender:
        patch.setattr(body_limits, "CLIENT_TIMEOUT_SECONDS", 0.05)
        sender.request("POST", ROUTE, "{", JSON | {"content-length": 2})
        assert sender.getresponse().status == 408


HEADERS = b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: 99999\r\n"


@pytest.mark.parametrize("sent", [b"", HEADERS], ids=["nothing", "some headers"])
def test_headers_that_never_end_are_cut_off(served, monkeypatch, sent):
    monkeypatch.setattr(connection, "CLIENT_TIMEOUT_SECONDS", 0.3)
    with closing(served.connect()) as sender:
        sender.connect()
        sender.sock.sendall(sent)
        assert sender.sock.recv(12) == b""


def test_a_body_that_trickles_is_cut_off(served, monkeypatch):
    monkeypatch.setattr(body_limits, "CLIENT_TIMEOUT_SECONDS", 0.3)
    monkeypatch.setattr(connection, "CLIENT_TIMEOUT_SECONDS", 0.3)

    def has_response(sock):
        readable, _, _ = select.select([sock], [], [], 0.02)
        return bool(readable)

    with closing(served.connect()) as sender:
        sender.connect()
        sender.sock.sendall(HEADERS + b"\r\n")
        while not has_response(sender.sock):
            sender.sock.sendall(b" ")
        assert sender.sock.recv(12) == b"HTTP/1.1 408"


def status_of(served, route=ROUTE, **fields):
    """Posts on a connection of its own, since the server may close it."""
    body = {"max_tokens": 1} | fields
    return httpx.post(served.url + route, json=body, timeout=TIMEOUT_SECONDS, verify=NO_CERTIFICATES).status_code


def test_large_bodies_have_a_limit_together_and_give_their_share_back(served, monkeypatch):
    monkeypatch.setattr(body_limits, "MAX_BUFFERED_BYTES", 2**16)
    statuses = [status_of(served, prompt=[1], user="x" * size) for size in (70_000, 60_000, 60_000)]
    assert statuses == [503, 200, 200]


def test_the_choices_of_a_requests_prompts_have_a_limit_together(served, monkeypatch):
    monkeypatch.setattr(input_processor, "MAX_PROMPT_ENTRIES", 100)
    prompt = [1] * 30
    assert status_of(served, prompt=[prompt, prompt], n=1) == 200
    assert status_of(served, prompt=[prompt, prompt], n=2) == 400
    assert status_of(served, prompt=prompt, echo=True, logprobs=5) == 400
    assert status_of(served, "/generate", input_ids=[[1], [2]], sampling_params={"n": 10**4300 - 1}) == 400


@pytest.mark.parametrize(("mebibytes", "concurrency"), [(0.95, 1), (0.24, 2)])
def test_large_bodies_take_turns_and_hold_up_nothing_smaller(served, monkeypatch, mebibytes, concurrency):
    encoded_texts = []
    may_return = threading.Event()

    def slow_encode(text, **_):
        encoded_texts.append(text)
        assert may_return.wait(TIMEOUT_SECONDS)
        return [5]

    monkeypatch.setattr(served.front_end.tokenizer, "encode", slow_encode)
    monkeypatch.setattr(served.server.engine.admission, "capacity", 100)
    body = json.dumps(SHORT | {"prompt": "text"}).ljust(int(mebibytes * 2**20))
    senders = [served.connect() for _ in range(45)]  # more than the pool has threads
    for index, sender in enumerate(senders):
        route = "/tokenize" if index % 2 else ROUTE
        sender.request("POST", route, body, JSON)

    buffered_sizes = served.server.app.state.body_limiter.buffered_sizes
    wait_until(lambda: list(buffered_sizes.values()) == [len(body)] * len(senders))
    wait_until(lambda: len(encoded_texts) == concurrency)
    assert served.http.get("/metrics").status_code == 200
    assert served.http.post(ROUTE, json=SHORT).status_code == 200
    assert len(encoded_texts) == concurrency

    # The bodies of clients that have left are never tokenized.
    *leaving, last = senders
    for sender in leaving:
        sender.close()
    served.http.get("/health")  # by its response the server has seen them leave
    may_return.set()
    with closing(last):
        assert last.getresponse().status == 200
    assert len(encoded_texts) <= concurrency + 1


# Admission.


def test_a_full_queue_refuses_at_once_and_counts_requests_that_are_being_tokenized(served, monkeypatch):
    brake = StepLimiter(served.engine, monkeypatch)
    may_return = threading.Event()

    def slow_encode(text, **_):
        assert may_return.wait(TIMEOUT_SECONDS)
        return [5]

    def post(**fields):
        return served.http.post(ROUTE, json=SHORT | fields)

    monkeypatch.setattr(served.front_end.tokenizer, "encode", slow_encode)
    with ThreadPoolExecutor(2) as pool:
        tokenizing = pool.submit(post, prompt="text")
        served.wait_for_admitted(1)
        assert post(prompt=[[5]] * 3).status_code == 503
        served.wait_for_admitted(1)

        waiting = pool.submit(post, prompt=[[5]] * 2)
        served.wait_for_admitted(3)
        refused = post(stream=True)
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert served.http.get("/health").status_code == 200
        assert served.http.post("/abort_request", json={"rid": "nobody"}).status_code == 200

        may_return.set()
        brake.release()
        assert tokenizing.result().status_code == 200
        assert waiting.result().status_code == 200


def test_a_batch_that_could_never_fit_is_not_told_to_retry(served):
    response = served.http.post(ROUTE, json=SHORT | {"prompt": [[5]] * 4})
    assert_refused(response, 400, "--max-queued-requests")


# Slow readers.


def start_without_reading(served, body):
    """Starts a request on a connection whose buffers are so small that one output overflows them."""
    reader = served.connect()
    reader.sock = socket.socket()
    reader.sock.settimeout(TIMEOUT_SECONDS)
    reader.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    reader.sock.connect((reader.host, reader.port))

    def find_server_end():
        for server_end in set(served.server.http_server.server_state.connections):
            if getattr(server_end, "client", None) == reader.sock.getsockname():
                return server_end
        return None

    wait_until(find_server_end)
    server_socket = find_server_end().transport.get_extra_info("socket")
    server_socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    return closing(served.start(ROUTE, body, reader))


def test_a_reader_that_falls_far_behind_loses_its_request_and_holds_up_no_other(served, monkeypatch):
    monkeypatch.setattr(output_queue, "MAX_BACKLOG", 50)
    brake = StepLimiter(served.engine, monkeypatch)

    with start_without_reading(served, WORDY | {"stream": True}) as reader:
        (queue,) = served.output_queues.values()
        while queue.num_unfinished:  # slowly enough for the server itself to keep up
            brake.max_steps += 5
            wait_until(lambda: brake.num_steps >= brake.max_steps or not queue.num_unfinished)
        brake.release()
        wait_until(lambda: not served.engine.busy)

        assert brake.num_steps < 400
        assert served.http.post(ROUTE, json=SHORT).status_code == 200
        events = parse_events(reader.getresponse().read())
    assert "50 events behind" in events[-1]["error"]["message"]


def test_a_fast_reader_is_not_blamed_for_the_servers_own_backlog(served, endless_bursts, monkeypatch):
    monkeypatch.setattr(output_queue, "MAX_BACKLOG", 5)
    monkeypatch.setattr(output_queue, "BACKLOG_PER_OUTPUT", 0)
    stream_options = {"include_usage": True, "continuous_usage_stats": True}
    body = SHORT | {"prompt": [[5]] * 3, "max_tokens": 20, "stream": True, "stream_options": stream_options}

    events = parse_events(served.http.post(ROUTE, json=body).content)
    assert events[-1]["usage"]["completion_tokens"] == 60


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_stops_reading_is_dropped(served, monkeypatch, stream):
    monkeypatch.setattr(client, "CLIENT_TIMEOUT_SECONDS", 0.05)
    with start_without_reading(served, WORDY | {"stream": stream}) as reader:
        served.wait_for_admitted(0)
        with pytest.raises(IncompleteRead):
            reader.getresponse().read()


def test_a_long_stream_that_is_read_late_is_whole(served):
    with start_without_reading(served, WORDY | {"stream": True}) as reader:
        (expected,) = served.http.post(ROUTE, json=WORDY).json()["choices"]
        events = parse_events(reader.getresponse().read())

    top_logprobs = []
    for event in events:
        top_logprobs += event["choices"][0]["logprobs"]["top_logprobs"]
    assert top_logprobs == expected["logprobs"]["top_logprobs"]
    assert len(top_logprobs) == WORDY["max_tokens"]


def test_without_a_spare_cpu_events_leave_in_bursts_and_all_arrive(served, endless_bursts, monkeypatch):
    burst_sizes = []
    flush = served.bursts.flush

    def recording_flush():
        deltas = flush()
        if deltas:
            burst_sizes.append(len(deltas))
        return deltas

    monkeypatch.setattr(served.bursts, "flush", recording_flush)
    body = {"prompt": [1, 2], "max_tokens": 40, "ignore_eos": True, "stream": True, "return_token_ids": True}
    events = parse_events(served.http.post(ROUTE, json=body).content)

    assert sum(len(event["choices"][0]["token_ids"]) for event in events) == 40
    assert burst_sizes == [1, len(events) - 1]
