"""Adapters, sliding windows, draft tokens, scoring, updates and sleep, all in one engine."""

from dataclasses import replace

import pytest

from longstride import SamplingParams
from longstride.engine.protocol import Sleep, UpdateWeights, WakeUp
from tests.adapters import AdaptedPrompt, random_adapter
from tests.checkpoints import write_checkpoint
from tests.engines import completions, new_engine, random_prompt
from tests.rollouts.test_weight_updates import SMALL, control, retrain

PARAMS = SamplingParams(seed=1, max_tokens=40, ignore_eos=True, logprobs=1, temperature=0)


@pytest.mark.parametrize("family", ["gemma4", "gemma4_moe", "granitemoehybrid", "qwen3_next", "qwen4"])
def test_adapters_and_scores_outlast_an_update_and_a_sleep(tmp_path, family):
    write_checkpoint(tmp_path / "old", family)
    new = retrain(tmp_path / "old", tmp_path / "new")
    lora = {"enable_lora": True, "max_loras": 1}
    drafts = {"speculative_algorithm": "NGRAM", "speculative_verify": "fixed", "in_flight": 2}
    engine = new_engine(tmp_path / "old", **SMALL, **lora, **drafts)
    adapters = [random_adapter(engine, 4), None, random_adapter(engine, 2)]
    jobs = [(AdaptedPrompt(random_prompt(20) * 4, adapter), PARAMS) for adapter in adapters]
    before = completions(engine, jobs)

    for command in [UpdateWeights(path=str(new)), Sleep(), WakeUp()]:
        assert control(engine, command) is None

    plain = new_engine(new, disable_radix_cache=True, **SMALL, **lora)
    expected = [completions(plain, [job])[0] for job in jobs]
    assert completions(engine, jobs) == expected != before

    forced = []
    for (prompt, params), (_, updates) in zip(jobs, expected, strict=True):
        forced.append((prompt, replace(params, forced_token_ids=[token for token, _, _ in updates])))
    assert completions(engine, forced) == expected
