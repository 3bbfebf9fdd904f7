"""Ranks on hosts of their own: NCCL ranks that share one GPU, or gloo ranks on the CPU."""

import signal
from functools import partial

import pytest
import torch

from tests.backends import GPU
from tests.checkpoints import write_checkpoint
from tests.parallel.host_scenarios import (
    ENGINE_OPTIONS,
    MIN_CACHED,
    PROMPTS,
    kill_rank_1_in_a_request,
    run_every_feature,
)
from tests.parallel.hosts import read_result, run_on_hosts
from tests.parallel.threads import SHARDABLE_GDN
from tests.speculation.drafters import add_moe_mtp, write_target_and_drafter

ON_GPU = pytest.param(GPU.device_type if GPU else None, marks=[pytest.mark.gpu, pytest.mark.needs_gpu], id="gpu")
devices = pytest.mark.parametrize("device", ["cpu", ON_GPU])

FLOAT32 = {"dtype": "float32"}
BFLOAT16 = {"dtype": "bfloat16"}
FP8_CACHE = {"dtype": "bfloat16", "kv_cache_dtype": "fp8_e4m3"}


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


@devices
@pytest.mark.parametrize(
    ("layout", "drafter", "precision", "max_mean_error"),
    [
        pytest.param({"tp_size": 2, "ep_size": 2}, "moe-nextn", FLOAT32, 2e-4, id="tp2-ep2"),
        pytest.param(
            {"tp_size": 2, "dcp_size": 2, "dcp_comm_backend": "ag_rs"}, "dflash-early", BFLOAT16, 0.06, id="dcp2"
        ),
        pytest.param({"tp_size": 4, "dcp_size": 2}, "dspark-vanilla", FP8_CACHE, 0.06, id="tp4-dcp2"),
        pytest.param({"tp_size": 4, "dcp_size": 4}, "nextn", FP8_CACHE, 0.06, id="tp4-dcp4"),
    ],
)
def test_drafts_batches_and_caches_keep_the_bits(tmp_path, device, layout, drafter, precision, max_mean_error):
    model, drafter_options = write_models(tmp_path, drafter)
    options = ENGINE_OPTIONS | layout | precision | drafter_options | {"device": device}

    exit_codes = run_on_hosts(tmp_path, options, run_every_feature)

    assert exit_codes == [0] * layout["tp_size"]
    outputs = read_result(tmp_path)
    for prompt, output in zip(PROMPTS, outputs.plain, strict=True):
        assert logprob_errors(model, prompt, output).mean() < max_mean_error

    expected = outputs.plain[0]
    assert outputs.drafted == [expected, expected]
    assert outputs.without_logprobs == [[(token, None, finish_reason) for token, _, finish_reason in expected]]
    assert sum(outputs.stats.num_accepted_by_position) > 0
    assert outputs.stats.num_host_hit_tokens > 0
    assert outputs.stats.num_prefix_hit_tokens >= 3 * MIN_CACHED


@devices
def test_a_killed_rank_is_named_and_the_other_stops(tmp_path, device):
    write_target_and_drafter(tmp_path, "ngram", **SHARDABLE_GDN)
    options = ENGINE_OPTIONS | BFLOAT16 | {"tp_size": 2, "dcp_size": 2, "dcp_comm_backend": "ag_rs", "device": device}

    exit_codes = run_on_hosts(tmp_path, options, partial(kill_rank_1_in_a_request, tmp_path))

    assert exit_codes == [1, -signal.SIGKILL]
    assert "rank 1 has died or lost its connection; all ranks have stopped" in (tmp_path / "rank0.log").read_text()
