"""Scoring a rollout gives the bits that sampling it gave, and its routed experts are those of transformers."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from longstride import SamplingParams
from longstride.engine.protocol import ErrorCode
from tests.backends import TRITON_ON_GPU
from tests.checkpoints import write_checkpoint
from tests.engines import completions, new_engine, random_prompt, record_batches, record_errors, submit

SMALL = {"context_length": 128, "chunked_prefill_size": 64, "cudagraph_capture_sizes": [4], "threads": 1}
SAMPLED = SamplingParams(seed=1, max_tokens=50, ignore_eos=True, logprobs=2, presence_penalty=0.5)


def forcing(params, updates):
    return replace(params, seed=2, forced_token_ids=[token for token, _, _ in updates])


@pytest.mark.parametrize(
    ("family", "backend", "options"),
    [
        ("qwen3_5", "cpu", {"speculative_algorithm": "NGRAM", "in_flight": 2, "max_total_tokens": 160}),
        ("gpt_oss", "cpu", {}),
        pytest.param("qwen3_5", "triton", {"speculative_algorithm": "NGRAM"}, marks=TRITON_ON_GPU.marks),
    ],
)
def test_a_forced_output_has_the_bits_of_the_sampled_one(tmp_path, family, backend, options):
    write_checkpoint(tmp_path, family)
    engine = new_engine(tmp_path, backend, **SMALL, **options)
    jobs = [
        (random_prompt(78), SAMPLED),  # it fills the context
        (random_prompt(3, seed=1), replace(SAMPLED, min_tokens=5, prompt_logprobs=0)),
        (random_prompt(9, seed=2), replace(SAMPLED, max_tokens=4, logit_bias={7: 3})),
    ]
    sampled = completions(engine, jobs)
    forced = [(prompt, forcing(params, updates)) for (prompt, params), (_, updates) in zip(jobs, sampled, strict=True)]
    batches = record_batches(engine)

    assert completions(engine, forced + jobs[:1]) == sampled + sampled[:1]
    assert any(row.num_outputs > 10 and row.position >= row.prompt_length for b in batches for row in b.rows.values())


def test_a_forced_token_that_is_banned_fails_its_request(tmp_path, monkeypatch):
    write_checkpoint(tmp_path, "llama")
    engine = new_engine(tmp_path, **SMALL)
    errors = record_errors(engine, monkeypatch)

    completions(engine, [([1, 2], SamplingParams(forced_token_ids=[5, 9], allowed_token_ids=[5, 6]))])

    assert [error.code for error in errors.values()] == [ErrorCode.CONSTRAINT]


@pytest.mark.parametrize("backend", ["cpu", TRITON_ON_GPU])
def test_routed_experts_are_those_of_transformers(tmp_path, backend):
    model = write_checkpoint(tmp_path, "qwen3_moe")
    options = {"speculative_algorithm": "NGRAM", "speculative_verify": "fixed", "in_flight": 2}
    if backend == "cpu":
        options["cpu_moe_layers"] = 1  # it is ignored there, and so is no obstacle
    engine = new_engine(tmp_path, backend, enable_return_routed_experts=True, **SMALL, **options)
    params = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True, return_routed_experts=True)
    prompt = random_prompt(10) * 7
    completions(engine, [(prompt, replace(params, return_routed_experts=False))])  # the prompt is then cached

    submit(engine, [4, 5], replace(params, return_routed_experts=False))
    request = submit(engine, prompt, params)
    packed = b""
    while engine.busy:
        packed += b"".join(output.routed_experts for output in engine.step())

    with torch.no_grad():
        logits = model(torch.tensor([request.tokens.tolist()[:-1]]), output_router_logits=True).router_logits
    experts = np.frombuffer(packed, np.int32).reshape(-1, *engine.info.routed_experts_shape)
    expected = torch.stack(logits, 1).topk(experts.shape[2]).indices
    assert np.sort(experts).tolist() == expected.sort().values.tolist()
    assert engine.stats().num_draft_tokens > 0
