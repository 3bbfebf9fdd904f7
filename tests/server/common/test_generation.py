"""Every route that generates keeps a waiting stream alive, and reports a failure in its API's own form."""

from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from longstride.bench.client import OpenAIClient, RequestResult
from longstride.engine.protocol import EngineError, EngineOutput, ErrorCode
from longstride.server.common import generation
from longstride.server.common.client import ClientConnection
from tests.server.raw_requests import GENERATION_BODIES, parse_events, post, post_for_json
from tests.server.running import TIMEOUT_SECONDS, StepLimiter, wait_until

MESSAGES = [{"role": "user", "content": "a"}]
SHORT_STREAMS = {
    "/v1/completions": {"prompt": "a", "max_tokens": 2, "stream": True},
    "/generate": {"text": "a", "sampling_params": {"max_new_tokens": 2}, "stream": True},
    "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": 2, "stream": True},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 2, "stream": True},
    "/v1/responses": {"input": "a", "max_output_tokens": 2, "stream": True},
}

# What the first line of a stream holds, in the APIs that have start events.
START_MARKERS = {
    "/v1/chat/completions": '"role":"assistant"',
    "/v1/messages": "event: message_start",
    "/v1/responses": "event: response.created",
}
# A line of each keep-alive. In the other APIs it is a blank one.
KEEP_ALIVE_LINES = {
    "/v1/messages": "event: ping",
    "/v1/responses": "event: response.in_progress",
}


@pytest.fixture
def brake(one_slot, monkeypatch):
    one_slot.wait_for_admitted(0)
    return StepLimiter(one_slot.engine, monkeypatch)


@pytest.fixture
def failing_server(agent, monkeypatch):
    """A server whose engine fails each request at its first token, as it does one whose logits are not finite."""
    engine_client = agent.front_end.client
    real_outputs = engine_client.outputs
    error = EngineError(ErrorCode.NON_FINITE_LOGITS, "the logits are NaN")

    def failed_outputs():
        outputs = []
        for output in real_outputs():
            engine_client.abort(output.request_id)
            outputs.append(EngineOutput(output.request_id, [], finish_reason="error", error=error))
        return outputs

    monkeypatch.setattr(engine_client, "outputs", failed_outputs)
    agent.director.set_output("12")
    return agent


@pytest.mark.parametrize("route", START_MARKERS)
def test_the_start_events_do_not_wait_for_the_engine(one_slot, brake, monkeypatch, route):
    monkeypatch.setattr(generation, "KEEP_ALIVE_SECONDS", 2 * TIMEOUT_SECONDS)
    with one_slot.http.stream("POST", route, json=SHORT_STREAMS[route]) as response:
        first_line = next(response.iter_lines())
        assert START_MARKERS[route] in first_line
        assert brake.num_steps == 0


@pytest.mark.parametrize("route", SHORT_STREAMS)
def test_a_waiting_stream_gets_keep_alives_and_then_its_output(one_slot, brake, monkeypatch, route):
    monkeypatch.setattr(generation, "KEEP_ALIVE_SECONDS", 0.005)
    keep_alive_line = KEEP_ALIVE_LINES.get(route, "")
    with one_slot.http.stream("POST", route, json=SHORT_STREAMS[route]) as response:
        lines = response.iter_lines()
        for _ in range(4):
            assert keep_alive_line in lines  # this reads as far as the next one
        brake.release()
        events = parse_events(lines)

    assert events
    assert not any(event.get("error") for event in events)


def test_the_benchmark_times_neither_a_start_event_nor_a_keep_alive(one_slot, brake, monkeypatch):
    sent_bodies = []
    steps_at_arrival = []
    real_send_body = ClientConnection.send_body
    real_add = RequestResult.add

    def record_send_body(self, data, **options):
        sent_bodies.append(data)
        return real_send_body(self, data, **options)

    def add_with_steps_as_time(self, chunk, now):
        steps_at_arrival.append(brake.num_steps)
        real_add(self, chunk, brake.num_steps)

    monkeypatch.setattr(generation, "KEEP_ALIVE_SECONDS", 0.005)
    monkeypatch.setattr(ClientConnection, "send_body", record_send_body)
    monkeypatch.setattr(RequestResult, "add", add_with_steps_as_time)

    body = {"messages": MESSAGES, "max_tokens": 2, "ignore_eos": True, "return_token_ids": True}
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(OpenAIClient(one_slot.url, None, TIMEOUT_SECONDS).complete, body)
        wait_until(lambda: len(sent_bodies) > 3 and steps_at_arrival)
        brake.release()
        exchange = future.result()

    assert exchange.error is None
    assert exchange.num_output_tokens == 2
    assert steps_at_arrival[0] == 0
    assert min(exchange.chunk_times) > 0


@pytest.mark.parametrize("route", GENERATION_BODIES)
def test_an_engine_failure_is_a_server_error_whole_or_streamed(failing_server, route):
    error_type = "api_error" if route == "/v1/messages" else "server_error"
    response = post(failing_server, route, "12")
    error = response.json()["error"]
    assert response.status_code == 500
    assert error["type"] == error_type
    assert "NaN" in error["message"]

    last_event = post_for_json(failing_server, route, "12", stream=True)[-1]
    if route == "/v1/responses":
        assert last_event["type"] == "response.failed"
        assert last_event["response"]["error"]["code"] == error_type
    else:
        assert last_event["error"] == error


def test_the_sdks_raise_for_a_failed_stream(failing_server):
    request = {"model": "any", "max_tokens": 9, "messages": MESSAGES, "stream": True}
    with pytest.raises(openai.APIError, match="NaN"):
        list(failing_server.client.chat.completions.create(**request))

    client = anthropic.Anthropic(base_url=failing_server.url, api_key="unused", max_retries=0)
    with client, pytest.raises(anthropic.APIError, match="NaN"):
        list(client.messages.create(**request))
