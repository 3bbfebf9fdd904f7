"""Streams whose first token is long in coming."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from longstride.bench.client import Client, Exchange
from longstride.server.common import client, reply
from tests.server.running import PATIENCE, Brake, wait_until

MESSAGES = [{"role": "user", "content": "a"}]
# Each route's body, the first line of its opening, and the first line of its keep-alive.
STREAMS = {
    "/v1/completions": ({"prompt": "a", "max_tokens": 2}, None, ""),
    "/generate": ({"text": "a", "sampling_params": {"max_new_tokens": 2}}, None, ""),
    "/v1/chat/completions": ({"messages": MESSAGES, "max_tokens": 2}, '"role":"assistant"', ""),
    "/v1/messages": ({"messages": MESSAGES, "max_tokens": 2}, "event: message_start", "event: ping"),
    "/v1/responses": ({"input": "a", "max_output_tokens": 2}, "event: response.created", "event: response.in_progress"),
}


@pytest.fixture
def brake(one_slot, monkeypatch):
    one_slot.wait_for_places(0)
    return Brake(one_slot.front_end.client.engine, monkeypatch)


@pytest.mark.parametrize("route", [route for route, (_, opening, _) in STREAMS.items() if opening])
def test_the_opening_does_not_wait_for_the_engine(one_slot, brake, monkeypatch, route):
    body, opening, _ = STREAMS[route]
    monkeypatch.setattr(reply, "KEEP_ALIVE_SECONDS", 2 * PATIENCE)
    with one_slot.http.stream("POST", route, json=body | {"stream": True}) as response:
        assert opening in next(response.iter_lines())
        assert brake.steps == 0


@pytest.mark.parametrize("route", STREAMS)
def test_a_waiting_stream_gets_keep_alives_and_then_its_output(one_slot, brake, monkeypatch, route):
    body, _, keep_alive = STREAMS[route]
    monkeypatch.setattr(reply, "KEEP_ALIVE_SECONDS", 0.005)
    with one_slot.http.stream("POST", route, json=body | {"stream": True}) as response:
        lines = response.iter_lines()
        for _ in range(4):
            assert keep_alive in lines
        brake.release()
        events = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]
    assert events and not any(event.get("error") for event in events)


def test_the_benchmark_times_neither_the_opening_nor_a_keep_alive(one_slot, brake, monkeypatch):
    writes, steps_at_arrivals = [], []
    write, add = client.Client.write, Exchange.add

    def counted_write(self, data, **options):
        writes.append(data)
        return write(self, data, **options)

    def add_with_steps(self, chunk, now):
        steps_at_arrivals.append(brake.steps)
        add(self, chunk, brake.steps)

    monkeypatch.setattr(reply, "KEEP_ALIVE_SECONDS", 0.005)
    monkeypatch.setattr(client.Client, "write", counted_write)
    monkeypatch.setattr(Exchange, "add", add_with_steps)
    body = {"messages": MESSAGES, "max_tokens": 2, "ignore_eos": True, "return_token_ids": True}
    with ThreadPoolExecutor(1) as pool:
        asked = pool.submit(Client(one_slot.url, None, PATIENCE).ask, body)
        wait_until(lambda: len(writes) > 3 and steps_at_arrivals)
        brake.release()
        exchange = asked.result()
    assert (exchange.error, exchange.tokens) == (None, 2)
    assert steps_at_arrivals[0] == 0 < min(exchange.arrivals)
