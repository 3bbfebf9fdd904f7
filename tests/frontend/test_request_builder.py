"""A request is validated against `EngineInfo`, and becomes a message that can be sent."""

import numpy as np
import pytest
from msgspec import msgpack

from longstride.config.sampling_params import SamplingParams
from longstride.engine.protocol import EngineInfo, EngineRequest
from longstride.errors import RequestError
from longstride.frontend.request_builder import RequestBuilder
from longstride.startup.sampling_defaults import NEUTRAL_SAMPLING

INFO = EngineInfo(
    vocab_size=203,
    max_model_len=100,
    sampling_defaults=NEUTRAL_SAMPLING,
    eos_token_ids=frozenset([2]),
    max_running_requests=8,
    max_batch_tokens=64,
    kv_cache_tokens=800,
    page_size=16,
    has_recurrent_state=False,
    device_type="cpu",
    num_cpu_threads=1,
    speculative_algorithm=None,
    max_drafts=0,
)


@pytest.mark.parametrize(
    ("prompt", "fields", "cause"),
    [
        ([], {}, "empty"),
        ([1] * 100, {}, "100 tokens.*--context-length"),
        ([1, 203], {}, "203.*0 to 202"),
        ([-1], {}, "-1"),
        ([1.5], {}, "1.5"),
        ([True], {}, "True"),
        ([1], {"stop_token_ids": [999]}, "stop_token_ids.*999"),
        ([1], {"stop_token_ids": "2"}, "stop_token_ids"),
        ([1], {"allowed_token_ids": [203]}, "allowed_token_ids.*203"),
        ([1], {"max_tokens": 0}, "max_tokens"),
        ([1], {"max_tokens": 2.5}, "max_tokens must be an integer"),
        ([1], {"temperature": float("nan")}, "temperature"),
        ([1], {"temperature": "hot"}, "temperature"),
        ([1], {"top_p": 1.1}, "top_p"),
        ([1], {"repetition_penalty": 0}, "repetition_penalty"),
        ([1], {"seed": 2**64}, "seed"),
        ([1], {"logprobs": 21}, "logprobs.*20"),
        ([1], {"stop": ["a", ""]}, "stop"),
        ([1], {"stop": 7}, "stop"),
    ],
)
def test_a_bad_request_is_refused_by_name(prompt, fields, cause):
    with pytest.raises(RequestError, match=cause):
        RequestBuilder(INFO).build(prompt, SamplingParams(**fields))


@pytest.mark.parametrize("logit_bias", [{203: 1}, {-1: 1}, {"5": 1}, {5: 101}, {5: float("nan")}, [5]], ids=str)
def test_a_bad_bias_is_refused(logit_bias):
    with pytest.raises(RequestError, match="logit_bias"):
        RequestBuilder(INFO).build([1], SamplingParams(logit_bias=logit_bias))


def test_a_prompt_that_is_too_long_has_openais_code():
    with pytest.raises(RequestError) as raised:
        RequestBuilder(INFO).build([1] * 100, SamplingParams())
    assert raised.value.code == "context_length_exceeded"


def test_numpy_numbers_and_huge_integers_become_a_message_that_can_be_sent():
    params = SamplingParams(
        max_tokens=10**30,
        min_tokens=10**30,
        top_k=10**30,
        repeat_last_n=10**30,
        seed=-1,
        temperature=np.float32(0.5),
        logprobs=np.int64(2),
        logit_bias={np.int32(7): np.float32(1)},
        stop_token_ids=[np.int64(9)],
        allowed_token_ids=range(4),
        bad_words=["no"],
    )
    request = RequestBuilder(INFO, extra_eos_token_ids=[3]).build(np.arange(10), params)

    assert msgpack.decode(msgpack.encode(request), type=EngineRequest) == request
    assert request.max_tokens == 90
    assert request.stop_token_ids == {2, 3, 9}
