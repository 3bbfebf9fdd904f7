"""The pooling head of an embedding model."""

import numpy as np
import pytest

from longstride.config.sampling_params import SamplingParams
from longstride.engine.protocol import ErrorCode
from longstride.frontend.request_builder import RequestBuilder
from tests.backends import TRITON_ON_GPU
from tests.engines import assert_all_free, new_engine, random_prompt
from tests.pooling_models import last_hidden_state, write_embedding_model


def embed(engine, prompts):
    """Returns each prompt's only output."""
    builder = RequestBuilder(engine.info)
    requests = [builder.build(prompt, SamplingParams(max_tokens=1), may_embed=True) for prompt in prompts]
    for request in requests:
        engine.add(request)

    outputs = {}
    while engine.busy:
        outputs |= {output.request_id: output for output in engine.step()}
    return [outputs[request.request_id] for request in requests]


@pytest.mark.parametrize(
    ("family", "backend"),
    [("qwen3", "cpu"), ("qwen3_5", "cpu"), pytest.param("qwen3", "triton", marks=TRITON_ON_GPU.marks)],
)
def test_embeddings_match_transformers_with_the_same_bits_in_any_batch(tmp_path, family, backend):
    model = write_embedding_model(tmp_path, family)
    engine = new_engine(tmp_path, backend, in_flight=2, chunked_prefill_size=128, max_running_requests=3)
    prompts = [random_prompt(length, seed=length) for length in (1, 37, 200, 64, 129, 5)]

    alone = [embed(engine, [prompt])[0].embedding for prompt in prompts]
    warm = embed(engine, prompts)
    engine.flush_cache()
    cold = embed(engine, prompts)

    assert [output.embedding for output in warm] == [output.embedding for output in cold] == alone
    assert warm[2].prefill.num_cached_tokens > 0 == cold[2].prefill.num_cached_tokens
    assert_all_free(engine)
    for prompt, embedding in zip(prompts, alone, strict=True):
        expected = last_hidden_state(model, prompt).numpy()
        errors = (np.frombuffer(embedding, np.float32) - expected) / np.linalg.norm(expected)
        assert np.abs(errors).max() < 1e-4


def test_an_embedding_that_is_not_finite_fails_its_request(tmp_path):
    write_embedding_model(tmp_path)
    engine = new_engine(tmp_path)
    engine.model.norm.weight[0] = float("nan")

    [output] = embed(engine, [[5, 6, 7]])
    assert output.error.code is ErrorCode.NON_FINITE_LOGITS
    assert not output.embedding
