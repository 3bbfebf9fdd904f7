"""`repeat_last_n`, as a request's field and as a default. The sampler's own tests have the arithmetic."""

import pytest

from longstride.config.sampling_params import SamplingParams
from tests.checkpoints import edit_json, write_checkpoint
from tests.engines import generate, new_engine

FAVOURITES = range(100, 108)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_checkpoint(folder, "llama")
    edit_json(folder / "generation_config.json", repeat_last_n=2)
    return new_engine(folder, threads=1, speculative_algorithm="NGRAM", speculative_verify="fixed")


def output(engine, prompt, **fields):
    """Returns the rank of each greedy token among the favourites. Each beats the next, unless it is penalized."""
    biases = {token: 100 - 10 * rank for rank, token in enumerate(FAVOURITES)}
    params = SamplingParams(max_tokens=8, temperature=0, logit_bias=biases, repetition_penalty=1000, **fields)
    [(request, _)] = generate(engine, [(prompt, params)])
    return [token - FAVOURITES[0] for token in request.tokens.tolist()[len(prompt) :]]


@pytest.mark.parametrize(
    ("window", "expected"),
    [
        (None, [0, 1, 2, 0, 1, 2, 0, 1]),  # the default of 2
        (0, [0] * 8),
        (1, [0, 1] * 4),
        (3, [0, 1, 2, 3] * 2),
        (-1, list(range(8))),
        (10**30, list(range(8))),
    ],
)
def test_a_token_returns_once_it_has_left_the_window(engine, window, expected):
    assert output(engine, [1, 2, 3], repeat_last_n=window) == expected


def test_the_window_holds_the_end_of_the_prompt(engine):
    assert output(engine, [101, 1, 2, 100], repeat_last_n=3) == [1, 2, 3, 0] * 2
