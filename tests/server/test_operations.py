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
from tests.server.running import Brake, server_thread, wait_until
from tests.speculation.drafters import add_tensors, steer

WIDTH = 4
KEY = {"authorization": "Bearer first"}
PROMPT = list(range(3, 203))
BODY = {"prompt": PROMPT, "max_tokens": 1 + 2 * WIDTH, "seed": 0, "ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def keyed(folder):
    """It has two keys, two names, a quick stats_logger, and drafts for BODY that are all right."""
    options = {"context_length": 256, "speculative_num_draft_tokens": WIDTH, "speculative_verify": "fixed"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stats_logger, "PERIOD_SECONDS", 0.5)
        with server_thread(folder, ["first", "sécond"], ["one", "two"], **options) as served:
            steer(served.front_end.client.engine, [PROMPT + complete(served)["choices"][0]["token_ids"]], 1)
            yield served


def complete(served):
    return served.http.post("/v1/completions", json=BODY, headers=KEY).raise_for_status().json()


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


def test_only_health_and_metrics_are_open_and_the_spec_says_so(keyed):
    paths = keyed.http.get("/openapi.json", headers=KEY).json()["paths"]
    operations = [(method, path) for path in paths for method in paths[path]]
    let_in = {path for method, path in operations if keyed.http.request(method, path).status_code != 401}
    assert let_in == {path for method, path in operations if paths[path][method].get("security") == []}
    assert let_in == {"/health", "/health_generate", "/metrics"}


def test_the_key_is_checked_before_the_body_is_read(keyed):
    with closing(keyed.connect()) as connection:
        connection.request("POST", "/v1/completions", headers={"content-length": 1000})
        response = connection.getresponse()
        assert response.status == 401 and "API key" in json.load(response)["error"]["message"]


def test_every_name_is_listed_and_replies_carry_the_first(keyed):
    assert [card["id"] for card in keyed.http.get("/v1/models", headers=KEY).json()["data"]] == ["one", "two"]
    assert keyed.http.get("/v1/models/two", headers=KEY).json()["id"] == "two"
    assert complete(keyed)["model"] == "one"


def scrape(served):
    """Gives a function that sums the samples of one name and some labels, as a dashboard does."""
    families = text_string_to_metric_families(served.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]

    def total(name, **labels):
        found = [s.value for s in samples if s.name == name and s.labels.items() >= labels.items()]
        assert found, name
        return sum(found)

    return total


def test_metrics_count_and_time_requests_under_both_peers_names(keyed):
    keyed.http.post("/flush_cache", headers=KEY)
    before, began = scrape(keyed), time.monotonic()
    complete(keyed)
    keyed.http.post("/v1/completions", json=BODY | {"stream": True}, headers=KEY)
    took, after = time.monotonic() - began, scrape(keyed)

    def grew(name, **labels):
        return after(name, model_name="one", **labels) - before(name, model_name="one", **labels)

    for peer in ("sglang", "vllm"):
        assert grew(f"{peer}:prompt_tokens_total") == 2 * len(PROMPT)
        assert grew(f"{peer}:generation_tokens_total") == 2 * BODY["max_tokens"]
        first, gaps, whole = (
            f"{peer}:{name}_seconds" for name in ("time_to_first_token", "inter_token_latency", "e2e_request_latency")
        )
        assert grew(f"{first}_count") == grew(f"{whole}_count") == grew(f"{whole}_bucket", le="+Inf") == 2
        assert 0 < grew(f"{first}_sum") < grew(f"{whole}_sum") < took
        assert grew(f"{first}_sum") + grew(f"{gaps}_sum") == pytest.approx(grew(f"{whole}_sum"))
    assert grew("sglang:inter_token_latency_seconds_count") == 4 * WIDTH
    assert grew("vllm:inter_token_latency_seconds_count") == 4
    assert grew("sglang:num_requests_total", is_streaming="true") == 1
    assert grew("vllm:request_success_total", finished_reason="length", engine="0") == 2
    assert [grew("vllm:request_generation_tokens_bucket", le=bound) for bound in ("5.0", "10.0", "20.0")] == [0, 2, 2]

    assert grew("vllm:prefix_cache_queries_total") == 2 * len(PROMPT)
    assert 0 < grew("vllm:prefix_cache_hits_total") == grew("sglang:cached_tokens_total") < len(PROMPT)

    assert grew("vllm:spec_decode_num_drafts_total") == grew("sglang:spec_verify_calls_total") == 4
    assert grew("vllm:spec_decode_num_draft_tokens_total") == 4 * (WIDTH - 1)
    assert grew("vllm:spec_decode_num_accepted_tokens_total") == 4 * (WIDTH - 1)
    assert grew("vllm:spec_decode_num_accepted_tokens_per_pos_total", position=str(WIDTH - 2)) == 4


def test_non_finite_logits_give_a_500_and_are_counted(tmp_path):
    tensors = load_file(write_model(tmp_path) / "model.safetensors")
    (name,) = (name for name in tensors if "embed_tokens" in name)
    tensors[name][7] = 1e6  # past float16's range
    add_tensors(tmp_path, {name: tensors[name]})
    with server_thread(tmp_path, dtype="float16", context_length=64) as served:
        response = served.http.post("/v1/completions", json={"prompt": [7]})
        assert response.status_code == 500 and "NaN or infinite" in response.json()["error"]["message"]
        events = served.http.post("/v1/completions", json={"prompt": [7], "stream": True}).text
        assert "NaN or infinite" in events and "server_error" in events
        assert served.http.post("/v1/completions", json={"prompt": [5], "max_tokens": 1}).status_code == 200
        assert scrape(served)("vllm:corrupted_requests_total") == 2


def test_recent_rates_are_logged_and_exported_only_while_there_is_work(keyed, caplog):
    def rates():
        total = scrape(keyed)
        names = ("gen_throughput", "cache_hit_rate", "spec_accept_rate", "spec_accept_length")
        return [total(f"sglang:{name}") for name in names]

    def quiet():
        time.sleep(0.1)
        return not any(rates())

    caplog.set_level(logging.INFO, "longstride")
    wait_until(lambda: complete(keyed) and all(rates()) and f"accept length {WIDTH}.00" in caplog.text)
    assert "tokens/s" in caplog.messages[-1]
    wait_until(quiet)
    caplog.clear()
    time.sleep(stats_logger.PERIOD_SECONDS)
    assert not caplog.text


@pytest.mark.parametrize("route", ["/flush_cache?timeout=5", "/reset_prefix_cache"])
def test_flushing_empties_the_prefix_cache(one_slot, route):
    def cached_tokens():
        body = {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 1}}
        return one_slot.http.post("/generate", json=body).json()["meta_info"]["cached_tokens"]

    cached_tokens()
    assert cached_tokens() > 0
    one_slot.http.post(route).raise_for_status()
    assert cached_tokens() == 0


def test_an_idle_server_caches_a_finished_answer_for_the_next_turn(one_slot):
    def generate(prompt, tokens):
        body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": tokens, "ignore_eos": True}}
        return one_slot.http.post("/generate", json=body).json()

    one_slot.http.post("/flush_cache")
    answer = generate([5], 200)["output_ids"]
    wait_until(lambda: one_slot.front_end.client.engine.stats().num_evictable_tokens > 100)
    assert generate([5, *answer, 6], 1)["meta_info"]["cached_tokens"] > 100


def test_load_is_reported_and_requests_are_aborted_by_name_or_all_at_once(one_slot, monkeypatch):
    one_slot.http.post("/flush_cache")
    brake, before = Brake(one_slot.front_end.client.engine, monkeypatch), scrape(one_slot)
    kept, named = (one_slot.start("/generate", {"input_ids": PROMPT, "rid": name}) for name in ("kept", "named"))
    brake.allowed = 2
    wait_until(lambda: brake.steps == 2)
    total = scrape(one_slot)
    assert total("sglang:num_running_reqs") == total("vllm:num_requests_running") == total("sglang:mamba_usage") == 1
    assert total("sglang:num_queue_reqs") == total("vllm:num_requests_waiting") == 1
    assert len(PROMPT) / 512 <= total("sglang:token_usage") == total("vllm:kv_cache_usage_perc") < 1

    for connection, body, left in ((named, {"rid": "named"}, 1), (kept, {"abort_all": True}, 0)):
        one_slot.http.post("/abort_request", json=body).raise_for_status()
        with closing(connection):
            assert "aborted" in json.load(connection.getresponse())["error"]["message"]
        one_slot.wait_for_places(left)
    brake.release()
    wait_until(lambda: not one_slot.front_end.client.engine.busy)
    assert scrape(one_slot)("sglang:num_aborted_requests_total") - before("sglang:num_aborted_requests_total") == 2


@pytest.mark.parametrize("busy", [False, True])
def test_health_generate_waits_for_a_step(one_slot, monkeypatch, busy):
    brake = Brake(one_slot.front_end.client.engine, monkeypatch)
    with ThreadPoolExecutor(1) as pool, closing(one_slot.connect()) as connection:
        if busy:
            one_slot.start("/generate", {"input_ids": PROMPT}, connection)
            wait_until(lambda: one_slot.front_end.client.engine.busy)
        probe = pool.submit(one_slot.http.get, "/health_generate")
        with pytest.raises(TimeoutError):
            probe.result(0.1)
        brake.release()
        assert probe.result().status_code == 200
    one_slot.wait_for_places(0)
