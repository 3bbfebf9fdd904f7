import json
import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import IncompleteRead

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longstride.errors import RequestError
from longstride.server import body_limits as intake
from longstride.server import output_queue as mailbox
from longstride.server.common import client
from tests.server.running import PATIENCE, Brake, wait_until

ROUTE = "/v1/completions"
JSON = {"content-type": "application/json"}
SHORT = {"prompt": [5], "max_tokens": 2, "ignore_eos": True}
WORDY = {"prompt": [5], "max_tokens": 500, "ignore_eos": True, "logprobs": 20, "seed": 0}


@pytest.fixture
def served(one_slot):
    """Whatever a test does to it, it is left empty and working."""
    one_slot.wait_for_places(0)
    yield one_slot
    one_slot.wait_for_places(0)
    assert one_slot.http.post(ROUTE, json=SHORT).status_code == 200


def refusal(response):
    return response.status_code, response.json()["error"]["message"]


def test_a_declared_size_is_refused_before_the_body_is_sent(served):
    with closing(served.connect()) as connection:
        connection.request("POST", ROUTE, headers=JSON | {"content-length": intake.MAX_BODY_BYTES + 1})
        response = connection.getresponse()
        assert response.status == 413 and "16 MiB" in json.load(response)["error"]["message"]


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(("excess", "status"), [(0, 200), (1, 413)])
def test_the_size_limit_is_exact(served, chunked, excess, status):
    body = json.dumps(SHORT).encode().ljust(intake.MAX_BODY_BYTES + excess)
    assert served.http.post(ROUTE, content=iter([body]) if chunked else body, headers=JSON).status_code == status


def test_nesting_and_the_number_of_values_are_limited(served):
    def post(extra):
        return served.http.post(ROUTE, content=f'{{"prompt": [5], "extra": {extra}}}', headers=JSON)

    assert post("[" * (intake.MAX_DEPTH - 1) + "]" * (intake.MAX_DEPTH - 1)).status_code == 200
    assert post(json.dumps('\\"[,' * 1000)).status_code == 200
    for deep in ("[" * intake.MAX_DEPTH + "]" * intake.MAX_DEPTH, '{"a":' * 100_000):
        assert refusal(post(deep)) == (400, "the body is nested more than 128 levels deep; flatten it")
    assert post(json.dumps([0] * intake.MAX_VALUES)).status_code == 413
    assert post(json.dumps([[]] * intake.MAX_CONTAINERS)).status_code == 413
    assert post("1" * 10_000).status_code == 400


def depth(value):
    children = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth, children), default=0) if isinstance(value, dict | list) else 0


TRICKY = st.text('"\\[]{},é', max_size=5)


@settings(max_examples=100)
@given(
    st.recursive(TRICKY, lambda inner: st.lists(inner) | st.dictionaries(TRICKY, inner), max_leaves=8),
    st.integers(1, 9),
)
def test_depth_is_measured_as_the_parser_would(value, slice_bytes):
    def wrapped(levels):
        return b"[" * levels + json.dumps(value, ensure_ascii=False).encode() + b"]" * levels

    room = intake.MAX_DEPTH - depth(value)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(intake, "_SLICE_BYTES", slice_bytes)
        assert intake._parse(wrapped(room)) == json.loads(wrapped(room))
        with pytest.raises(RequestError, match="nested"):
            intake._parse(wrapped(room + 1))


def test_endless_headers_are_cut_off(served):
    with closing(served.connect()) as connection:
        connection.connect()
        connection.sock.sendall(b"GET /health HTTP/1.1\r\nx: " + b"a" * 17_000)
        assert connection.sock.recv(12) == b"HTTP/1.1 400"


def test_a_body_needs_its_content_type(served):
    status, message = refusal(served.http.post(ROUTE, content=json.dumps(SHORT)))
    assert status == 400 and "application/json" in message


def test_a_body_that_stops_coming_gives_up_its_place(served, monkeypatch):
    monkeypatch.setattr(intake, "CLIENT_TIMEOUT_SECONDS", 0.05)
    with closing(served.connect()) as connection:
        connection.request("POST", ROUTE, "{", JSON | {"content-length": 2})
        assert connection.getresponse().status == 408
    monkeypatch.undo()


def test_a_body_that_trickles_and_headers_that_never_end_are_cut_off(served, monkeypatch):
    monkeypatch.setattr(intake, "CLIENT_TIMEOUT_SECONDS", 0.3)
    monkeypatch.setattr("longstride.server.connection.CLIENT_TIMEOUT_SECONDS", 0.3)
    address = ("127.0.0.1", httpx.URL(served.url).port)
    head = b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: 99999\r\n"
    for opening, reply in ((b"", b""), (head, b""), (head + b"\r\n", b"HTTP/1.1 408")):
        with socket.create_connection(address, PATIENCE) as connection:
            connection.sendall(opening)
            while reply and not select.select([connection], [], [], 0.02)[0]:
                connection.sendall(b" ")
            assert connection.recv(12) == reply


def test_large_bodies_and_many_choices_of_long_prompts_have_a_limit_together(served, monkeypatch):
    monkeypatch.setattr(intake, "MAX_OPEN_BYTES", 2**16)
    monkeypatch.setattr("longstride.frontend.front_end.MAX_PROMPT_ENTRIES", 100)

    def status(path="/v1/completions", **body):
        return httpx.post(served.url + path, json={"max_tokens": 1} | body, timeout=PATIENCE).status_code

    assert [status(prompt=[1], user="x" * size) for size in (70_000, 60_000, 60_000)] == [503, 200, 200]
    assert [status(prompt=[[1] * 30] * 2, n=n) for n in (1, 2)] == [200, 400]
    assert status(prompt=[1] * 30, echo=True, logprobs=5) == 400
    assert status("/generate", input_ids=[[1], [2]], sampling_params={"n": 10**4300 - 1}) == 400


@pytest.mark.parametrize(("mebibytes", "width"), [(0.95, 1), (0.24, 2)])
def test_large_bodies_take_turns_and_hold_up_nothing_smaller(served, monkeypatch, mebibytes, width):
    entered, release = [], threading.Event()

    def encode(text, **_):
        entered.append(text)
        assert release.wait(PATIENCE)
        return [5]

    monkeypatch.setattr(served.front_end.tokenizer, "encode", encode)
    monkeypatch.setattr(served.server.engine, "places", 100)
    body = json.dumps(SHORT | {"prompt": "text"}).ljust(int(mebibytes * 2**20))
    connections = [served.connect() for _ in range(45)]  # more than the pool has threads
    for index, connection in enumerate(connections):
        connection.request("POST", (ROUTE, "/tokenize")[index % 2], body, JSON)
    wait_until(lambda: len(entered) == width and list(intake._open.values()) == [len(body)] * len(connections))
    assert served.http.get("/metrics").status_code == 200
    assert served.http.post(ROUTE, json=SHORT).status_code == 200
    assert len(entered) == width

    last = connections.pop()
    for connection in connections:
        connection.close()
    served.http.get("/health")  # by its reply the server has seen them leave
    release.set()
    with closing(last):
        assert last.getresponse().status == 200
    assert len(entered) <= width + 1


def test_a_full_queue_refuses_at_once_and_counts_requests_that_are_being_tokenised(served, monkeypatch):
    brake, tokenised = Brake(served.front_end.client.engine, monkeypatch), threading.Event()
    monkeypatch.setattr(served.front_end.tokenizer, "encode", lambda *_, **__: tokenised.wait(PATIENCE) * [5])
    with ThreadPoolExecutor(2) as pool:
        admitted = [pool.submit(served.http.post, ROUTE, json=SHORT | {"prompt": "text"})]
        served.wait_for_places(1)
        assert served.http.post(ROUTE, json=SHORT | {"prompt": [[5]] * 3}).status_code == 503
        served.wait_for_places(1)
        admitted.append(pool.submit(served.http.post, ROUTE, json=SHORT | {"prompt": [[5]] * 2}))
        served.wait_for_places(3)
        response = served.http.post(ROUTE, json=SHORT | {"stream": True})
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")
        assert served.http.get("/health").status_code == 200
        assert served.http.post("/abort_request", json={"rid": "nobody"}).status_code == 200
        tokenised.set()
        brake.release()
        assert [request.result().status_code for request in admitted] == [200, 200]


def test_a_batch_that_could_never_fit_is_not_told_to_retry(served):
    status, message = refusal(served.http.post(ROUTE, json=SHORT | {"prompt": [[5]] * 4}))
    assert status == 400 and "--max-queued-requests" in message


def start_without_reading(served, body):
    """With socket buffers so small that one answer overflows them."""
    connection = served.connect()
    connection.sock = socket.socket()
    connection.sock.settimeout(PATIENCE)
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.sock.connect((connection.host, connection.port))
    connections, address = served.server.server_state.connections, connection.sock.getsockname()
    wait_until(lambda: any(getattr(other, "client", None) == address for other in set(connections)))
    (far_end,) = (other for other in set(connections) if other.client == address)
    far_end.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    return closing(served.start(ROUTE, body, connection))


def test_a_reader_that_falls_far_behind_loses_its_request_and_holds_up_no_other(served, monkeypatch):
    monkeypatch.setattr(mailbox, "MAX_BACKLOG", 50)
    brake = Brake(served.front_end.client.engine, monkeypatch)
    with start_without_reading(served, WORDY | {"stream": True}) as connection:
        (letters,) = served.server.engine._mailboxes.values()
        while letters._unfinished:  # slowly enough for the server itself to keep up
            brake.allowed += 5
            wait_until(lambda: brake.steps >= brake.allowed or not letters._unfinished)
        brake.release()
        wait_until(lambda: not served.front_end.client.engine.busy)
        assert brake.steps < 400
        assert served.http.post(ROUTE, json=SHORT).status_code == 200
        *_, error, done, _ = connection.getresponse().read().split(b"\n\n")
    assert b"50 events behind" in error and done == b"data: [DONE]"


def test_a_fast_reader_is_not_blamed_for_the_servers_own_backlog(served, monkeypatch):
    monkeypatch.setattr(mailbox, "MAX_BACKLOG", 5)
    monkeypatch.setattr(mailbox, "BACKLOG_PER_OUTPUT", 0)
    monkeypatch.setattr(served.server.engine, "_crowded", True)
    monkeypatch.setattr(served.server.engine, "_due", 0)
    for name in ("_BURST_SECONDS", "_LONGEST_BURST"):
        monkeypatch.setattr(f"longstride.server.engine_thread.{name}", PATIENCE)
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = SHORT | {"prompt": [[5]] * 3, "max_tokens": 20, "stream": True, "stream_options": options}
    *_, usage, _, _ = served.http.post(ROUTE, json=body).text.split("\n\n")
    assert json.loads(usage.removeprefix("data: "))["usage"]["completion_tokens"] == 60


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_stops_reading_is_dropped(served, monkeypatch, stream):
    monkeypatch.setattr(client, "CLIENT_TIMEOUT_SECONDS", 0.05)
    with start_without_reading(served, WORDY | {"stream": stream}) as connection:
        served.wait_for_places(0)
        with pytest.raises(IncompleteRead):
            connection.getresponse().read()


def test_a_long_reply_that_is_read_late_is_whole(served):
    with start_without_reading(served, WORDY | {"stream": True}) as connection:
        (whole,) = served.http.post(ROUTE, json=WORDY).json()["choices"]
        *events, _, _ = connection.getresponse().read().split(b"\n\n")
    scores = [json.loads(event.removeprefix(b"data: "))["choices"][0]["logprobs"] for event in events]
    assert [top for score in scores for top in score["top_logprobs"]] == whole["logprobs"]["top_logprobs"]
    assert len(whole["logprobs"]["tokens"]) == WORDY["max_tokens"]


def test_without_a_spare_cpu_events_leave_in_bursts_and_all_arrive(served, monkeypatch):
    engine, bursts = served.server.engine, []
    deliver = engine._deliver
    monkeypatch.setattr(engine, "_crowded", True)
    for name in ("_BURST_SECONDS", "_LONGEST_BURST"):
        monkeypatch.setattr(f"longstride.server.engine_thread.{name}", PATIENCE)
    monkeypatch.setattr(engine, "_due", 0)
    monkeypatch.setattr(engine, "_deliver", lambda pieces: bursts.append(len(pieces)) or deliver(pieces))
    body = {"prompt": [1, 2], "max_tokens": 40, "ignore_eos": True, "stream": True, "return_token_ids": True}
    lines = httpx.post(f"{served.url}/v1/completions", json=body, timeout=PATIENCE).text.split("data: ")[1:-1]
    assert sum(len(json.loads(line)["choices"][0]["token_ids"]) for line in lines) == 40
    assert bursts == [1, len(lines) - 1]
