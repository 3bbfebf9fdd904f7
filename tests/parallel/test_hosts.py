"""Ranks on hosts of their own: NCCL ranks that share one GPU, or gloo ranks on the CPU.

The GPU ranks still find that they can map one another's memory, so their small steps go through that.
"""

import re
import signal
from functools import partial

import pytest
import torch

from tests.backends import GPU, ISAS
from tests.checkpoints import write_checkpoint
from tests.deepseek import in_transformers, write_deepseek
from tests.parallel.host_scenarios import (
    ENGINE_OPTIONS,
    MIN_CACHED,
    PROMPTS,
    generate_and_kill_the_worker,
    kill_rank_1_in_a_request,
    run_every_feature,
    stop_rank_1_in_a_request,
)
from tests.parallel.hosts import read_result, run_on_hosts, run_with_the_launcher
from tests.parallel.threads import SHARDABLE_GDN
from tests.speculation.drafters import add_moe_mtp, write_target_and_drafter

GPU_DEVICE = GPU.device_type if GPU else None
GPU_MARKS = [pytest.mark.gpu, pytest.mark.needs_gpu]
needs_cpu_kernels = pytest.mark.skipif(not ISAS, reason="host experts need the CPU kernels")

FLOAT32 = {"dtype": "float32"}
BFLOAT16 = {"dtype": "bfloat16"}
FP8_CACHE = {"dtype": "bfloat16", "kv_cache_dtype": "fp8_e4m3"}
ONLY_NCCL = {"disable_custom_all_reduce": True}
AG_RS = {"dcp_comm_backend": "ag_rs"}

TP2_EP2 = {"tp_size": 2, "ep_size": 2} | FLOAT32
TP2_HOST_EXPERTS = {"tp_size": 2, "cpu_moe_layers": 2} | BFLOAT16
TP2_DCP2 = {"tp_size": 2, "dcp_size": 2} | AG_RS | BFLOAT16
TP4 = {"tp_size": 4} | BFLOAT16
TP4_DCP2 = {"tp_size": 4, "dcp_size": 2} | FP8_CACHE
TP4_DCP4 = {"tp_size": 4, "dcp_size": 4} | FP8_CACHE | ONLY_NCCL


def write_models(folder, drafter):
    """Returns the target as a transformers model, and the options that select the drafter."""
    if drafter == "moe-nextn":
        model = write_checkpoint(folder, "qwen3_5_moe", **SHARDABLE_GDN)
        add_moe_mtp(folder, fused=True)
        return model, {"speculative_algorithm": "NEXTN"}
    model, _, options = write_target_and_drafter(folder, drafter, heads=(8, 8), **SHARDABLE_GDN)
    return model, options


def logprob_errors(model, prompt, output):
    """Returns how far each reported log-probability is from that of a transformers model."""
    token_ids = [token for token, _, _ in output]
    with torch.no_grad():
        logits = model(torch.tensor([prompt + token_ids[:-1]]), logits_to_keep=len(output)).logits[0]

    errors = []
    for expected, (_, entry, _) in zip(logits.log_softmax(-1), output, strict=True):
        for token, logprob in [(entry.token, entry.logprob), *entry.top]:
            errors.append(abs(expected[token].item() - logprob))
    return torch.tensor(errors)


@pytest.mark.parametrize(
    ("device", "layout", "drafter"),
    [
        pytest.param("cpu", TP2_EP2, "moe-nextn", id="cpu-tp2-ep2"),
        pytest.param("cpu", TP4_DCP2, "dspark-vanilla", id="cpu-tp4-dcp2"),
        pytest.param(GPU_DEVICE, TP2_EP2, "moe-nextn", id="tp2-ep2", marks=GPU_MARKS),
        pytest.param(
            GPU_DEVICE, TP2_HOST_EXPERTS, "moe-nextn", id="host-experts", marks=[*GPU_MARKS, needs_cpu_kernels]
        ),
        pytest.param(GPU_DEVICE, TP2_DCP2, "dflash-early", id="tp2-dcp2", marks=GPU_MARKS),
        pytest.param(GPU_DEVICE, TP4, "ngram", id="tp4-dcp1", marks=GPU_MARKS),
        pytest.param(GPU_DEVICE, TP4_DCP2, "dspark-vanilla", id="tp4-dcp2", marks=GPU_MARKS),
        pytest.param(GPU_DEVICE, TP4_DCP4, "nextn", id="tp4-dcp4", marks=GPU_MARKS),
    ],
)
def test_drafts_batches_and_caches_keep_the_bits(tmp_path, device, layout, drafter):
    model, drafter_options = write_models(tmp_path, drafter)
    options = ENGINE_OPTIONS | layout | drafter_options | {"device": device}
    max_mean_error = 2e-4 if layout["dtype"] == "float32" else 0.06

    exit_codes = run_on_hosts(tmp_path, options, run_every_feature)

    assert exit_codes == [0] * layout["tp_size"]
    outputs = read_result(tmp_path)
    for prompt, output in zip(PROMPTS, outputs.plain, strict=True):
        assert logprob_errors(model, prompt, output).mean() < max_mean_error

    expected = outputs.plain[0]
    assert outputs.drafted == [expected, expected]
    assert outputs.without_logprobs == [[(token, None, finish_reason) for token, _, finish_reason in expected]]
    assert outputs.beside_a_prefill == expected
    assert outputs.has_peer_memory == (device == "cuda" and "disable_custom_all_reduce" not in layout)
    assert sum(outputs.stats.num_accepted_by_position) > 0
    assert outputs.stats.num_host_hit_tokens > 0
    assert outputs.stats.num_prefix_hit_tokens >= 3 * MIN_CACHED


@pytest.mark.parametrize("device", ["cpu", pytest.param(GPU_DEVICE, marks=GPU_MARKS, id="gpu")])
def test_a_killed_rank_is_named_and_the_other_stops(tmp_path, device):
    write_target_and_drafter(tmp_path, "ngram", **SHARDABLE_GDN)
    options = ENGINE_OPTIONS | TP2_DCP2 | ONLY_NCCL | {"device": device}

    exit_codes = run_on_hosts(tmp_path, options, partial(kill_rank_1_in_a_request, tmp_path))

    assert exit_codes == [1, -signal.SIGKILL]
    assert "rank 1 has died or lost its connection; all ranks have stopped" in (tmp_path / "rank0.log").read_text()


@pytest.mark.gpu
@pytest.mark.needs_gpu
def test_a_wait_for_a_hung_rank_ends_in_an_error(tmp_path):
    write_target_and_drafter(tmp_path, "ngram", **SHARDABLE_GDN)
    options = ENGINE_OPTIONS | TP2_DCP2 | {"device": GPU_DEVICE, "watchdog_timeout": 20, "disable_radix_cache": True}

    exit_codes = run_on_hosts(tmp_path, options, partial(stop_rank_1_in_a_request, tmp_path))

    assert exit_codes == [0, -signal.SIGKILL]
    assert re.fullmatch("(rank 1|a step) has .* for 20 s; all ranks have stopped", read_result(tmp_path))


@pytest.mark.gpu
@pytest.mark.needs_gpu
def test_the_launcher_serves_deepseek_at_dcp_2_and_names_a_killed_worker(tmp_path):
    config, tensors = write_deepseek(tmp_path, "v4", moe_intermediate_size=128)
    model = in_transformers(config, tensors, tmp_path / "oracle")
    layout = {"tp_size": 2, "dcp_size": 2, "chunked_prefill_size": 128, "speculative_algorithm": "NONE"}
    options = ENGINE_OPTIONS | FLOAT32 | layout | {"device": GPU_DEVICE, "cudagraph_capture_sizes": [128]}

    assert run_with_the_launcher(tmp_path, options, generate_and_kill_the_worker) == 0

    output, error = read_result(tmp_path)
    assert logprob_errors(model, PROMPTS[0], output).max() < 2e-4
    assert error == "rank 1 was ended by SIGKILL; all ranks have stopped"
