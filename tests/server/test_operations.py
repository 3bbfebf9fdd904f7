"""API keys, model names, metrics, and the routes that control the server."""

import json
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import load_file

from longstride.server import stats_logger
from tests.frontend.vocabularies import write_model
from tests.server.running import StepLimiter, server_thread, wait_until
from tests.speculation.drafters import add_tensors, replace_proposals

VERIFY_WIDTH = 4
NUM_DECODE_STEPS = 2
NUM_OUTPUT_TOKENS = 1 + NUM_DECODE_STEPS * VERIFY_WIDTH
KEY = {"authorization": "Bearer first"}
PROMPT = list(range(3, 203))
BODY = {"prompt": PROMPT, "max_tokens": NUM_OUTPUT_TOKENS, "seed": 0, "ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def keyed(folder):
    """A server with two keys, two names and a quick stats logger. All its draft tokens for BODY are right."""
    options = {"context_length": 256, "speculative_num_draft_tokens": VERIFY_WIDTH, "speculative_verify": "fixed"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stats_logger, "LOG_INTERVAL_SECONDS", 0.5)
        with server_thread(folder, api_keys=["first", "sécond"], model_names=["one", "two"], **options) as served:
            output = complete(served)["choices"][0]["token_ids"]
            replace_proposals(served.engine, [PROMPT + output], accuracy=1)
            yield served


def complete(served):
    response = served.http.post("/v1/completions", json=BODY, headers=KEY)
    return response.raise_for_status().json()


def generate(served, prompt, max_tokens):
    body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": max_tokens, "ignore_eos": True}}
    return served.http.post("/generate", json=body).json()


def scrape(served):
    """Returns a function that sums the samples of one name and some labels, as a dashboard does."""
    samples = []
    for family in text_string_to_metric_families(served.http.get("/metrics").text):
        samples += family.samples

    def total(name, **labels):
        named = [sample for sample in samples if sample.name == name]
        values = [sample.value for sample in named if labels.items() <= sample.labels.items()]
        assert values, name
        return sum(values)

    return total


# Keys and names.


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (KEY, 200),
        ({"authorization": "bearer sécond".encode()}, 200),
        ({"x-api-key": "first"}, 200),
        ({"x-api-key": "first", "authorization": "Bearer other"}, 200),
        ({}, 401),
        ({"authorization": "first"}, 401),
        ({"authorization": "Basic first"}, 401),
        ({"authorization": "Bearer firs"}, 401),
        ({"x-api-key": b"\xff"}, 401),
        ({"x-api-key": ""}, 401),
    ],
)
def test_either_key_is_taken_in_either_header(keyed, headers, status):
    assert keyed.http.get("/v1/models", headers=headers).status_code == status


def test_only_health_load_and_metrics_are_public_and_the_spec_says_so(keyed):
    spec = keyed.http.get("/openapi.json", headers=KEY).json()
    public_in_fact = set()
    public_in_spec = set()
    for path, operations in spec["paths"].items():
        for method, operation in operations.items():
            if keyed.http.request(method, path).status_code != 401:
                public_in_fact.add(path)
            if operation.get("security") == []:
                public_in_spec.add(path)

    health_paths = {"/health", "/health_generate", "/liveness", "/ping"}
    assert public_in_fact == public_in_spec == health_paths | {"/metrics", "/v1/loads", "/get_load", "/load"}


def test_the_key_is_checked_before_the_body_is_read(keyed):
    with closing(keyed.connect()) as connection:
        connection.request("POST", "/v1/completions", headers={"content-length": 1000})
        response = connection.getresponse()
        assert response.status == 401
        assert "API key" in json.load(response)["error"]["message"]


def test_every_model_name_is_listed_and_responses_carry_the_first(keyed):
    model_cards = keyed.http.get("/v1/models", headers=KEY).json()["data"]
    assert [card["id"] for card in model_cards] == ["one", "two"]
    assert keyed.http.get("/v1/models/two", headers=KEY).json()["id"] == "two"
    assert complete(keyed)["model"] == "one"


# Metrics.


@pytest.fixture(scope="module")
def two_requests(keyed):
    """Sends BODY whole and then streamed. Returns how much each metric grew, as a function, and the time taken."""
    keyed.http.post("/flush_cache", headers=KEY)
    before = scrape(keyed)
    start_time = time.monotonic()
    complete(keyed)
    keyed.http.post("/v1/completions", json=BODY | {"stream": True}, headers=KEY)
    seconds = time.monotonic() - start_time
    after = scrape(keyed)

    def growth(name, **labels):
        return after(name, model_name="one", **labels) - before(name, model_name="one", **labels)

    return growth, seconds


@pytest.mark.parametrize("prefix", ["sglang", "vllm"])
def test_tokens_and_latencies_are_exported_under_both_prefixes(two_requests, prefix):
    growth, seconds = two_requests
    assert growth(f"{prefix}:prompt_tokens_total") == 2 * len(PROMPT)
    assert growth(f"{prefix}:generation_tokens_total") == 2 * NUM_OUTPUT_TOKENS

    first_token = f"{prefix}:time_to_first_token_seconds"
    end_to_end = f"{prefix}:e2e_request_latency_seconds"
    assert growth(f"{first_token}_count") == 2
    assert growth(f"{end_to_end}_count") == 2
    assert growth(f"{end_to_end}_bucket", le="+Inf") == 2

    first_token_seconds = growth(f"{first_token}_sum")
    end_to_end_seconds = growth(f"{end_to_end}_sum")
    decode_seconds = growth(f"{prefix}:inter_token_latency_seconds_sum")
    assert 0 < first_token_seconds < end_to_end_seconds < seconds
    assert first_token_seconds + decode_seconds == pytest.approx(end_to_end_seconds)


def test_sglangs_inter_token_latency_counts_tokens_and_vllms_counts_steps(two_requests):
    growth, _ = two_requests
    assert growth("sglang:inter_token_latency_seconds_count") == 2 * NUM_DECODE_STEPS * VERIFY_WIDTH
    assert growth("vllm:inter_token_latency_seconds_count") == 2 * NUM_DECODE_STEPS


def test_finished_requests_are_counted_by_their_labels(two_requests):
    growth, _ = two_requests
    assert growth("sglang:num_requests_total", is_streaming="true") == 1
    assert growth("vllm:request_success_total", finished_reason="length", engine="0") == 2

    counts = [growth("vllm:request_generation_tokens_bucket", le=bound) for bound in ("5.0", "10.0", "20.0")]
    assert counts == [0, 2, 2]


def test_prefix_cache_hits_are_counted(two_requests):
    growth, _ = two_requests
    num_hits = growth("vllm:prefix_cache_hits_total")
    assert 0 < num_hits < len(PROMPT)
    assert growth("sglang:cached_tokens_total") == num_hits
    assert growth("vllm:prefix_cache_queries_total") == 2 * len(PROMPT)


def test_draft_tokens_are_counted(two_requests):
    growth, _ = two_requests
    num_verifies = 2 * NUM_DECODE_STEPS
    num_drafts = VERIFY_WIDTH - 1
    assert growth("vllm:spec_decode_num_drafts_total") == num_verifies
    assert growth("sglang:spec_verify_calls_total") == num_verifies
    assert growth("vllm:spec_decode_num_draft_tokens_total") == num_verifies * num_drafts
    assert growth("vllm:spec_decode_num_accepted_tokens_total") == num_verifies * num_drafts
    assert growth("vllm:spec_decode_num_accepted_tokens_per_pos_total", position=str(num_drafts - 1)) == num_verifies


def test_non_finite_logits_give_a_500_and_are_counted(tmp_path):
    overflowing_token = 7
    tensors = load_file(write_model(tmp_path) / "model.safetensors")
    (name,) = [name for name in tensors if "embed_tokens" in name]
    tensors[name][overflowing_token] = 1e6  # past float16's range
    add_tensors(tmp_path, {name: tensors[name]})

    with server_thread(tmp_path, dtype="float16", context_length=64) as served:
        response = served.http.post("/v1/completions", json={"prompt": [overflowing_token]})
        assert response.status_code == 500
        assert "NaN or infinite" in response.json()["error"]["message"]

        events = served.http.post("/v1/completions", json={"prompt": [overflowing_token], "stream": True}).text
        assert "NaN or infinite" in events
        assert "server_error" in events

        assert served.http.post("/v1/completions", json={"prompt": [5], "max_tokens": 1}).status_code == 200
        assert scrape(served)("vllm:corrupted_requests_total") == 2


def test_recent_rates_are_logged_and_exported_only_while_there_is_work(keyed, caplog):
    def read_rates():
        total = scrape(keyed)
        names = ("gen_throughput", "cache_hit_rate", "spec_accept_rate", "spec_accept_length")
        return [total(f"sglang:{name}") for name in names]

    def shows_work():
        complete(keyed)
        return all(read_rates()) and f"accept length {VERIFY_WIDTH}.00" in caplog.text

    def shows_no_work():
        time.sleep(0.1)
        return not any(read_rates())

    caplog.set_level(logging.INFO, "longstride")
    wait_until(shows_work)
    lines_of_work = [line for line in caplog.records if f"accept length {VERIFY_WIDTH}.00" in line.message]
    server_thread = lines_of_work[-1].thread
    assert "tokens/s" in caplog.text

    wait_until(shows_no_work)
    caplog.clear()
    time.sleep(stats_logger.LOG_INTERVAL_SECONDS)
    assert not [line for line in caplog.records if line.thread == server_thread]  # other tests' servers may log


# Control.


@pytest.mark.parametrize("route", ["/flush_cache?timeout=5", "/reset_prefix_cache"])
def test_flushing_empties_the_prefix_cache(one_slot, route):
    def count_cached_tokens():
        return generate(one_slot, PROMPT, max_tokens=1)["meta_info"]["cached_tokens"]

    count_cached_tokens()
    assert count_cached_tokens() > 0

    one_slot.http.post(route).raise_for_status()
    assert count_cached_tokens() == 0


def test_an_idle_server_caches_a_finished_output_for_the_next_turn(one_slot):
    one_slot.http.post("/flush_cache")
    output = generate(one_slot, [5], max_tokens=200)["output_ids"]
    wait_until(lambda: one_slot.engine.stats().num_evictable_tokens > 100)

    next_turn = generate(one_slot, [5, *output, 6], max_tokens=1)
    assert next_turn["meta_info"]["cached_tokens"] > 100


def test_load_is_reported_and_requests_are_aborted_by_id_or_all_at_once(one_slot, monkeypatch):
    def abort(connection, body):
        one_slot.http.post("/abort_request", json=body).raise_for_status()
        with closing(connection):
            assert "aborted" in json.load(connection.getresponse())["error"]["message"]

    one_slot.http.post("/flush_cache")
    num_aborted_before = scrape(one_slot)("sglang:num_aborted_requests_total")
    brake = StepLimiter(one_slot.engine, monkeypatch)
    running = one_slot.start("/generate", {"input_ids": PROMPT, "rid": "running"})
    waiting = one_slot.start("/generate", {"input_ids": PROMPT, "rid": "waiting"})
    brake.max_steps = 2
    wait_until(lambda: brake.num_steps == 2)

    total = scrape(one_slot)
    assert total("sglang:num_running_reqs") == total("vllm:num_requests_running") == 1
    assert total("sglang:num_queue_reqs") == total("vllm:num_requests_waiting") == 1
    assert total("sglang:mamba_usage") == 1
    assert len(PROMPT) / 512 <= total("sglang:token_usage") == total("vllm:kv_cache_usage_perc") < 1

    abort(waiting, {"rid": "waiting"})
    one_slot.wait_for_admitted(1)
    abort(running, {"abort_all": True})
    one_slot.wait_for_admitted(0)

    brake.release()
    wait_until(lambda: not one_slot.engine.busy)
    assert scrape(one_slot)("sglang:num_aborted_requests_total") == num_aborted_before + 2


@pytest.mark.parametrize("is_busy", [False, True])
def test_health_generate_waits_for_a_step(one_slot, monkeypatch, is_busy):
    brake = StepLimiter(one_slot.engine, monkeypatch)
    with ThreadPoolExecutor(1) as pool, closing(one_slot.connect()) as connection:
        if is_busy:
            one_slot.start("/generate", {"input_ids": PROMPT}, connection)
            wait_until(lambda: one_slot.engine.busy)

        probe = pool.submit(one_slot.http.get, "/health_generate")
        with pytest.raises(TimeoutError):
            probe.result(0.1)
        brake.release()
        assert probe.result().status_code == 200
    one_slot.wait_for_admitted(0)
