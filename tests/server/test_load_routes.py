"""The load that routers read."""

from longstride.server.settings import ServerSettings
from tests.engines import random_prompt
from tests.frontend.vocabularies import write_model
from tests.server.running import StepLimiter, server_thread, serving, wait_until


def test_the_load_counts_running_and_waiting_requests_and_needs_no_key(tmp_path, monkeypatch):
    with server_thread(write_model(tmp_path), api_keys=["key"], max_running_requests=1) as server:
        http = server.http
        idle = [{"dp_rank": 0, "num_reqs": 0, "num_waiting_reqs": 0, "num_tokens": 0}]
        assert http.get("/get_load").json() == idle

        limiter = StepLimiter(server.engine, monkeypatch)
        params = {"max_new_tokens": 50, "ignore_eos": True}
        body = {"input_ids": [random_prompt(10), random_prompt(30, seed=1)], "sampling_params": params}
        connection = server.start("/generate", body, key="key")
        limiter.max_steps = 3
        wait_until(lambda: limiter.num_steps == 3)

        page_size = server.front_end.info.page_size
        busy = [{"dp_rank": 0, "num_reqs": 2, "num_waiting_reqs": 1, "num_tokens": page_size + 30}]
        assert http.get("/get_load").json() == busy
        assert http.get("/load").json() == {"server_load": 2}
        (load,) = http.get("/v1/loads?include=core").json()["loads"]
        assert (load["num_running_reqs"], load["num_waiting_reqs"], load["num_waiting_uncached_tokens"]) == (1, 1, 30)
        assert load["token_usage"] == page_size / load["max_total_num_tokens"]

        limiter.release()
        assert connection.getresponse().status == 200
        assert http.get("/get_load").json() == idle

        with serving(server.front_end, ServerSettings(model_names=("m",), get_load_format="vllm-router")) as other:
            assert other.http.get("/get_load").json() == {"load": 0}
