"""Dummy weights."""

import pytest

from tests.checkpoint.helpers import SHORT_JOBS, assert_refused, short_outputs
from tests.engines import completions, generate, new_engine


@pytest.fixture
def config_only(model_copy):
    (model_copy / "model.safetensors").unlink()
    return model_copy


def test_a_model_without_weights_is_told_of_dummy_weights(config_only):
    assert_refused(config_only, r"no model\.safetensors.*--load-format dummy")


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_dummy_weights_are_repeatable_and_give_logits_of_a_usual_size(config_only, quantization):
    options = {"load_format": "dummy", "quantization": quantization}
    engine = new_engine(config_only, **options)
    assert completions(engine, SHORT_JOBS) == short_outputs(config_only, **options)

    [(_, updates)] = generate(engine, SHORT_JOBS)
    for update in updates:
        best, second_best = (logprob for _, logprob in update.logprobs.top)
        assert 0 > best > second_best > -10
