"""The routes that slime and prime-rl call."""

import base64
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from longstride import LLM, SamplingParams
from tests.checkpoints import write_checkpoint
from tests.rollouts.test_weight_updates import retrain
from tests.server.running import server_thread, wait_until

PROMPT = [5, 17, 3, 40, 41]
SAMPLING = {"max_tokens": 6, "ignore_eos": True, "seed": 1}
SMALL = {"speculative_algorithm": "NONE", "cudagraph_capture_sizes": [4], "context_length": 2048}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    write_checkpoint(root / "old", "qwen3_moe", max_position_embeddings=2048)
    retrain(root / "old", root / "new")
    (root / "escape").symlink_to(tmp_path_factory.mktemp("elsewhere"))

    # Its index names a shard that would load, but that lies outside.
    outside = shutil.copy(root / "old" / "model.safetensors", (root / "escape").resolve())
    (root / "indexed").mkdir()
    (root / "indexed" / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"any": str(outside)}}))
    return root


@pytest.fixture(scope="module")
def expected(root):
    """The tokens and logprobs of a fresh engine, by checkpoint."""
    outputs = {}
    for name in ("old", "new"):
        with LLM(root / name, threads=1, **SMALL) as llm:
            [output] = llm.generate(PROMPT, SamplingParams(logprobs=0, **SAMPLING))[0].outputs
        outputs[name] = [[entry.logprob, entry.token, None] for entry in output.logprobs]
    return outputs


def generate(client, **sampling):
    body = {"input_ids": PROMPT, "sampling_params": SAMPLING | sampling, "return_logprob": True}
    return client.post("/generate", json=body | {"return_routed_experts": True}).json()["meta_info"]


@pytest.mark.parametrize("own_process", [False, True])
def test_a_trainer_pauses_updates_and_scores(root, expected, own_process):
    options = {"allowed_weights_path": str(root), "enable_sleep_mode": True, "enable_return_routed_experts": True}
    with (
        server_thread(root / "old", own_process=own_process, **options, **SMALL) as served,
        ThreadPoolExecutor() as pool,
    ):
        client = served.http

        def post(path, **body):
            response = client.post(path, json=body)
            assert response.status_code == 200, response.text
            return response.json()

        # slime aborts what is running, and keeps the partial outputs.
        for path, body in [("/abort_request", {"abort_all": True}), ("/pause_generation", {})]:
            request = {"input_ids": PROMPT, "sampling_params": SAMPLING | {"max_tokens": 2000}, "stream": True}
            with client.stream("POST", "/generate", json=request) as stream:
                lines = stream.iter_lines()
                next(lines)
                post(path, **body)
                last = json.loads([line for line in lines if "{" in line][-1].removeprefix("data: "))
            assert last["meta_info"]["finish_reason"]["type"] == "abort"
            assert last["output_ids"][0] == expected["old"][0][1]

        waiting = pool.submit(generate, client)
        wait_until(lambda: served.front_end.client.stats().num_waiting)
        post("/release_memory_occupation")
        post("/resume_memory_occupation", tags=["weights"])
        post("/update_weights_from_disk", model_path="new", weight_version="7")
        post("/resume_memory_occupation", tags=["kv_cache", "cuda_graph"])
        assert client.get("/health_generate").status_code == 200
        assert not waiting.done()
        post("/continue_generation")
        assert waiting.result()["output_token_logprobs"] == expected["new"]
        assert len(base64.b64decode(waiting.result()["routed_experts"])) % (4 * 2 * (len(PROMPT) + 5)) == 0

        for path in ("escape", "indexed", "..", "absent", str(root)):
            assert client.post("/update_weights_from_disk", json={"model_path": path}).status_code == 400
        assert client.get("/get_weight_version").json() == {"weight_version": "7"}
        scored = generate(client, seed=9, forced_token_ids=[token for _, token, _ in expected["new"]])
        assert scored["output_token_logprobs"] == expected["new"]
        assert scored["routed_experts"] == waiting.result()["routed_experts"]

        # prime-rl.
        post("/pause?mode=keep&clear_cache=false")
        post("/update_weights", weight_dir=str(root / "old"))
        post("/resume")
        sampling = SAMPLING | {"logprobs": 1, "prompt_logprobs": 1}
        response = post("/inference/v1/generate", token_ids=PROMPT, sampling_params=sampling)
        [choice] = response["choices"]
        pairs = zip(choice["logprobs"]["content"], choice["token_ids"], strict=True)
        assert [[entry["logprob"], token, None] for entry, token in pairs] == expected["old"]
        assert [int(next(iter(entry))) for entry in response["prompt_logprobs"][1:]] == PROMPT[1:]


def test_the_routes_are_closed_by_default(root):
    with server_thread(root / "old", **SMALL) as served:
        for path in ("/pause", "/pause_generation", "/update_weights", "/update_weights_from_disk", "/sleep"):
            assert served.http.post(path, json={}).status_code == 404
        refused = served.http.post("/generate", json={"input_ids": PROMPT, "return_routed_experts": True})
        assert "--enable-return-routed-experts" in refused.text


@pytest.mark.parametrize("stream", [False, True])
def test_every_api_answers_a_request_that_is_aborted_before_its_first_token(folder, stream):
    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 4}
    requests = [
        ("/v1/chat/completions", chat | {"logprobs": True}, "abort"),
        ("/v1/completions", {"prompt": "the dog", "echo": True, "logprobs": 1, "max_tokens": 4}, "abort"),
        ("/v1/messages", chat, "pause_turn"),
        ("/v1/responses", {"input": "a"}, "incomplete"),
        ("/generate", {"text": "the dog", "return_logprob": True, "logprob_start_len": 0}, "abort"),
        ("/inference/v1/generate", {"token_ids": PROMPT, "sampling_params": {"prompt_logprobs": 0}}, "abort"),
    ]
    with server_thread(folder, enable_sleep_mode=True, cudagraph_capture_sizes=[4]) as served:
        served.http.post("/pause")
        connections = [served.start(route, body | {"stream": stream}) for route, body, _ in requests]
        served.http.post("/abort_request", json={"abort_all": True})

        for connection, (route, _, reason) in zip(connections, requests, strict=True):
            with closing(connection):
                assert f'"{reason}"' in connection.getresponse().read().decode(), route
