"""Each family with many features at once: random traffic equals solo runs on an engine that has them switched off."""

import random
from typing import NamedTuple

import pytest

from tests.adapters import AdaptedPrompt, random_adapter
from tests.checkpoint.formats.gguf.converter import add_mtp
from tests.checkpoints import edit_json, write_checkpoint
from tests.engine.test_scheduler import MODEL, SoloRun, limit_windows, random_jobs, run_traffic
from tests.engines import assert_all_free, generate, without_ids
from tests.models.test_mamba2 import add_nemotron_mtp
from tests.models.test_qwen4 import add_qwen4_mtp
from tests.parallel.threads import SHARDABLE_GDN, threaded_engine
from tests.speculation.drafters import replace_proposals, write_drafter


class Case(NamedTuple):
    settings: dict
    options: dict
    add_mtp: object = None  # without it, a DFlash drafter with a sliding layer drafts


FP8_KV = {"kv_cache_dtype": "fp8_e4m3"}
CASES = {
    "mistral": Case({"sliding_window": 70}, {"tp": 2, "dcp": 2, "quantization": "int4"}),
    "ministral3": Case({}, {"tp": 1, "quantization": "fp8"}),
    "gpt_oss": Case({"sliding_window": 100}, {"tp": 2, "ep_size": 2, "quantization": "int8"} | FP8_KV),
    "gemma4_moe": Case({"sliding_window": 65}, {"tp": 1, "quantization": "int4"} | FP8_KV),
    "granitemoehybrid": Case({}, {"tp": 1, "quantization": "int8"} | FP8_KV),
    "nemotron_h": Case({"num_nextn_predict_layers": 1}, {"tp": 2, "quantization": "int4"}, add_nemotron_mtp),
    "qwen3_next": Case(SHARDABLE_GDN, {"tp": 1, "quantization": "int8"}, add_mtp),
    "qwen4_exp": Case({}, {"tp": 1, "quantization": "int4"} | FP8_KV, add_qwen4_mtp),
}


def write_model(folder, family):
    """Returns the options that choose its drafter."""
    case = CASES[family]
    write_checkpoint(folder, family, **case.settings)
    if case.add_mtp:
        case.add_mtp(folder)
        return {"speculative_algorithm": "NEXTN"}

    write_drafter(folder / "drafter", "dflash-sliding", heads=(4, 2))
    edit_json(folder / "drafter" / "config.json", num_target_layers=2)
    return {"speculative_algorithm": "DFLASH", "speculative_draft_model_path": folder / "drafter"}


def with_adapter(solo_engine, solo_run, adapter):
    prompt, *rest = solo_run.job
    job = (AdaptedPrompt(prompt, adapter), *rest)
    [(request, updates)] = generate(solo_engine, [job])
    return SoloRun(job, request, without_ids(updates))


@pytest.mark.parametrize("family", CASES)
def test_drafts_adapters_shared_windows_offload_and_a_restart_change_no_bit(tmp_path, monkeypatch, family):
    rng = random.Random(3)
    folder = tmp_path / "model"
    drafter = write_model(folder, family)
    model = MODEL | CASES[family].options | {"enable_lora": True, "max_loras": 1}
    with threaded_engine(folder, disable_radix_cache=True, **model) as solo_engine:
        solo_runs = random_jobs(rng, solo_engine, 5)
        solo_runs.append(with_adapter(solo_engine, solo_runs[0], random_adapter(solo_engine, 4)))

    limit_windows(monkeypatch, 2)
    caches = {"max_total_tokens": 640, "prefix_cache_host_gb": 0.01, "prefix_cache_dir": tmp_path / "cache"}
    for chunked_prefill_size in (40, 128):
        steps = {"chunked_prefill_size": chunked_prefill_size, "speculative_verify": "fixed"}
        with threaded_engine(folder, **model, **drafter, **caches, **steps) as engine:
            replace_proposals(engine, [solo.request.tokens.tolist() for solo in solo_runs], accuracy=0.8)
            run_traffic(engine, solo_runs, rng, flush_rate=0)
            assert_all_free(engine)
            stats = engine.stats()

    assert stats.num_disk_hit_tokens > 0
    assert sum(stats.num_accepted_by_position) > 0
