"""`longstride serve --dp-size 2`, against one engine. The tests share one server, and the last ends it."""

import json
import os
import socket
import subprocess
from contextlib import ExitStack, closing
from types import SimpleNamespace

import httpx
import psutil
import pytest
from msgspec import structs
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoModelForCausalLM

from longstride.config.options import EngineOptions
from longstride.engine.protocol import Stats, UpdateWeights
from longstride.engine_process import messages
from longstride.engine_process.channel import Channel
from longstride.engine_process.replica_totals import merge_info
from longstride.engine_process.replicas import ReplicaClient
from longstride.errors import LongstrideError
from longstride.parallel.launch import RankPlacement
from longstride.parallel.ranks import RankCoordinator
from longstride.parallel.state import ParallelState
from longstride.platform.memory import host_memory
from longstride.platform.replica import Replica
from tests.adapters import write_adapter
from tests.engine.test_kv_events import replay
from tests.engines import random_prompt
from tests.frontend.test_request_builder import INFO
from tests.server.running import LONGSTRIDE, TIMEOUT_SECONDS, server_process, server_thread, wait_until

OPTIONS = {"context_length": 1024, "max_running_requests": 4, "chunked_prefill_size": 128}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]


@pytest.fixture(scope="module")
def uploads(folder, tmp_path_factory):
    """A folder with an adapter, and with a model whose weights are those of the served one plus that adapter."""
    uploads = tmp_path_factory.mktemp("uploads")
    adapted = write_adapter(AutoModelForCausalLM.from_pretrained(folder), uploads / "adapter", std=0.5)
    adapted.merge_and_unload().save_pretrained(uploads / "updated")
    return uploads


@pytest.fixture(scope="module")
def server(folder, uploads, tmp_path_factory):
    endpoint = f"ipc://{tmp_path_factory.mktemp('kv')}/events"
    command = [*LONGSTRIDE, "serve", folder, "--device=cpu", "-dp", "2", "--disable-access-log", *FLAGS]
    command += ["--enable-lora", f"--allowed-lora-path={uploads}", f"--allowed-weights-path={uploads}"]
    command += ["--kv-events-config", json.dumps({"endpoint": endpoint, "replay_endpoint": f"{endpoint}_replay"})]
    with server_process(command) as (process, url, log), httpx.Client(base_url=url, timeout=TIMEOUT_SECONDS) as http:
        children = psutil.Process(process.pid).children()
        replicas = sorted(children, key=lambda child: child.environ()["LONGSTRIDE_REPLICA"])
        yield SimpleNamespace(process=process, http=http, log=log, replicas=replicas, endpoint=endpoint)


def body_for(prompt, max_new_tokens=8, **fields):
    params = {"max_new_tokens": max_new_tokens, "seed": 1, "ignore_eos": True}
    return {"input_ids": prompt, "sampling_params": params, "return_logprob": True, **fields}


def generate(http, prompt):
    return http.post("/generate", json=body_for(prompt)).raise_for_status().json()


def converse(http):
    """Returns the log-probabilities and the cached tokens of each turn of three conversations."""
    prompts = [random_prompt(100, seed) for seed in range(3)]
    turns = []
    for turn in range(3):
        for prompt in prompts:
            reply = generate(http, prompt)
            prompt += reply["output_ids"] + random_prompt(70, seed=turn)
            turns.append((reply["meta_info"]["output_token_logprobs"], reply["meta_info"]["cached_tokens"]))
    return turns


def read_metric(http, name):
    families = text_string_to_metric_families(http.get("/metrics").text)
    return [sample for family in families for sample in family.samples if sample.name == name]


def test_conversations_get_the_bits_and_the_cache_hits_of_one_engine(server, folder):
    with server_thread(folder, **OPTIONS) as single:
        expected = converse(single.http)
    assert all(cached_tokens for _, cached_tokens in expected[3:])
    assert converse(server.http) == expected

    (hits,) = read_metric(server.http, "vllm:prefix_cache_hits_total")
    assert hits.value == sum(cached_tokens for _, cached_tokens in expected)


def test_each_replica_has_its_own_cores_and_the_server_reports_their_sum(server):
    first, second = (set(replica.cpu_affinity()) for replica in server.replicas)
    assert first | second == os.sched_getaffinity(0)
    assert first.isdisjoint(second) or first == second  # on a single core
    assert "replica 0: start-up" in server.log
    assert "replica 1: start-up" in server.log

    info = server.http.get("/server_info").json()
    assert (info["dp_size"], info["max_running_requests"]) == (2, 8)
    (config,) = read_metric(server.http, "vllm:cache_config_info")
    assert int(config.labels["block_size"]) * int(config.labels["num_gpu_blocks"]) == info["max_total_num_tokens"]


def test_each_replica_publishes_its_own_kv_events(server):
    for dp_rank, suffix in enumerate(["", "_dp1"]):
        batches = [batch for _, batch in replay(f"{server.endpoint}_replay{suffix}", 0)]
        assert {rank for _, _, rank in batches} == {dp_rank}


def test_a_flush_reaches_every_replica(server):
    prompts = [random_prompt(200, seed) for seed in range(10, 14)]

    def cached_tokens():
        return [reply["meta_info"]["cached_tokens"] for reply in generate(server.http, prompts)]

    cached_tokens()
    assert all(cached_tokens())
    assert read_metric(server.http, "sglang:kv_evictable_tokens")[0].value > 0
    server.http.post("/flush_cache").raise_for_status()
    assert read_metric(server.http, "sglang:kv_evictable_tokens")[0].value == 0
    assert not any(cached_tokens())


def test_an_adapter_and_new_weights_reach_every_replica(server, uploads):
    http = server.http

    def score(**fields):
        """The prompt is too short to be routed by, so its two copies go to the two replicas."""
        first, second = http.post("/generate", json=body_for([[5, 6]] * 2, **fields)).raise_for_status().json()
        assert first["meta_info"]["output_token_logprobs"] == second["meta_info"]["output_token_logprobs"]
        return first["meta_info"]["output_token_logprobs"]

    base = score()
    adapter = {"lora_name": "a", "lora_path": str(uploads / "adapter")}
    http.post("/v1/load_lora_adapter", json=adapter).raise_for_status()
    assert score(lora_path="a") != base

    assert http.post("/update_weights", json={"weight_dir": "adapter"}).status_code == 400
    assert score() == base
    http.post("/update_weights", json={"weight_dir": "updated"}).raise_for_status()
    assert score() != base


def test_a_dead_replica_fails_only_its_own_requests_and_the_last_ends_the_server(server):
    http = server.http
    (hits_before,) = read_metric(http, "vllm:prefix_cache_hits_total")
    for replica in server.replicas:
        replica.suspend()  # so that no request can finish first

    with ExitStack() as stack:
        bodies = [body_for([5], stream=True) for _ in range(4)]
        streams = [stack.enter_context(http.stream("POST", "/generate", json=body)) for body in bodies]
        assert http.get("/load").json() == {"server_load": 4}
        server.replicas[0].kill()
        server.replicas[1].resume()
        last_events = []
        for stream in streams:
            events = [line.removeprefix("data: ") for line in stream.iter_lines() if line.startswith("data: {")]
            last_events.append(json.loads(events[-1]))

    errors = [event["error"]["message"] for event in last_events if "error" in event]
    assert errors == ["the replica that ran the request has failed; send it again"] * 2
    assert [len(event["output_ids"]) for event in last_events if "error" not in event] == [8, 8]

    assert len(generate(http, [[5], [6], [7]])) == 3
    assert http.get("/health_generate").status_code == 200
    assert http.post("/flush_cache").status_code == 200
    assert [sample.value for sample in read_metric(http, "longstride:replica_up")] == [0, 1]
    assert [load["dp_rank"] for load in http.get("/v1/loads").json()["loads"]] == [1]
    assert read_metric(http, "vllm:prefix_cache_hits_total") == [hits_before]
    wait_until(lambda: not server.replicas[0].is_running())

    server.replicas[1].kill()
    log = server.process.stderr.read()
    assert "Replica 0 has failed; serving with the other 1" in log
    assert log.splitlines()[-1].startswith("error: the engine failed (the engine's process was ended by SIGKILL)")
    assert server.process.wait() == 1


def test_a_replica_that_alone_refuses_an_update_gets_no_more_requests(caplog):
    with ExitStack() as stack:
        processes = []
        engines = []
        for _ in range(2):
            front_end_socket, engine_socket = socket.socketpair()
            processes.append(SimpleNamespace(socket=front_end_socket, wait=lambda timeout: 0, kill=lambda: None))
            engines.append(stack.enter_context(closing(Channel(engine_socket, messages.Command))))
            engines[-1].send(messages.Ready(INFO, Stats()))
        source = SimpleNamespace(name="model", commits={})
        client = stack.enter_context(closing(ReplicaClient(processes, source, EngineOptions())))

        client.control(UpdateWeights(path="updated"))
        ping = client.ping()
        for engine, refusal in zip(engines, ["out of memory", None], strict=True):
            engine.send(messages.Report([], Stats(control_error=refusal), ping))
            client.poll_outputs()

        assert client.last_answered_ping == ping
        assert (list(client.stats().by_replica), client.stats().control_error) == ([1], None)
        assert "it refused a command that others have run: out of memory" in caplog.text


def test_replicas_take_consecutive_gpus_and_equal_parts_of_the_memory(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=600, total=1000))
    for name, value in Replica(dp_rank=2, dp_size=3).to_environment().items():
        monkeypatch.setenv(name, value)
    assert host_memory(local_world_size=2).free == 100

    chosen = []
    gpus = SimpleNamespace(api=SimpleNamespace(device_count=lambda: 6, set_device=chosen.append))
    for rank, tp_size in [(0, 1), (0, 2), (1, 2)]:
        RankCoordinator(ParallelState(rank, tp_size), RankPlacement(rank, rank, tp_size), 60).claim_device(gpus)
    assert chosen == [2, 4, 5]
    with pytest.raises(LongstrideError, match="12 ranks need as many GPUs, and this host has 6; lower --dp-size"):
        RankCoordinator(ParallelState(0, 4), RankPlacement(0, 0, 4), 60).claim_device(gpus)


def test_unequal_replicas_take_what_fits_on_each_or_are_refused():
    assert merge_info([INFO, structs.replace(INFO, max_model_len=7)]).max_model_len == 7
    with pytest.raises(LongstrideError, match="replicas 0 and 1 differ in their device_type"):
        merge_info([INFO, structs.replace(INFO, device_type="xpu")])


def test_replicas_are_refused_under_torchrun(folder):
    torchrun = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    command = [*LONGSTRIDE, "serve", folder, "--dp-size=2", "--tp-size=2", "--port=0"]
    result = subprocess.run(command, env=os.environ | torchrun, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert result.returncode == 1
    assert result.stderr.startswith("error: --dp-size runs replicas on one host")
