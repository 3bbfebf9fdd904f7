"""The sampler, against transformers' logits processors."""

import numpy as np
import pytest
import torch
from transformers import generation

from longstride.kernels.layout import Row
from longstride.kernels.sampling import SAMPLE_RECORD, SAMPLE_RECORD_WORDS, SAMPLING_RECORD, gumbel_noise
from tests.backends import ALL, ISAS, TRITON_ON_GPU, shared_kernels
from tests.kernels.harness import OpHarness

NEUTRAL_PARAMS = {"temperature": 1, "top_p": 1, "repetition_penalty": 1, "logprobs": -1}
PROMPT_LENGTH = 12

WARPERS = {
    "temperature": generation.TemperatureLogitsWarper,
    "top_k": generation.TopKLogitsWarper,
    "top_p": generation.TopPLogitsWarper,
    "min_p": generation.MinPLogitsWarper,
}

PARAM_SETS = [
    {"temperature": 0},
    {"temperature": 0.7},
    {"top_k": 1},
    {"top_k": 5, "temperature": 3.0},
    {"top_k": 200, "temperature": 9.0},
    {"top_p": 0.3},
    {"top_p": 0.8, "temperature": 2.5},
    {"min_p": 0.4, "temperature": 2.0},
    {"top_k": 20, "top_p": 0.6, "min_p": 0.05, "temperature": 1.5},
    {"temperature": 0, "repetition_penalty": 1.6},
    {"temperature": 0, "presence_penalty": -1.5, "frequency_penalty": 0.9},
    {"top_k": 9, "repetition_penalty": 0.8, "presence_penalty": 1.0, "frequency_penalty": 0.3},
    {"temperature": 0, "penalty_window": 5, "repetition_penalty": 0.3},
    {"temperature": 0, "penalty_window": 38, "presence_penalty": 2.0, "frequency_penalty": 0.5},
    {"temperature": 0, "penalty_window": 64, "repetition_penalty": 1.2, "frequency_penalty": -2.0},
]
SLOTS = range(len(PARAM_SETS))


def sample(stage, logits, rows, params_by_slot, token_ids=None):
    """Runs the sampler and returns its records. With `token_ids`, the logits are those of that subset."""
    kernels = stage.kernels
    layout = stage.layout(rows)

    records = np.zeros(stage.sequences.num_slots, SAMPLING_RECORD)
    for slot, params in params_by_slot.items():
        for name, value in (NEUTRAL_PARAMS | params).items():
            records[name][slot] = value
    sampling_records = torch.from_numpy(records.view(np.int32)).view(len(records), -1).to(kernels.device)

    strided_logits = stage.poisoned(layout.max_outputs, 2, logits.shape[1])[:, 1]
    strided_logits[: len(logits)] = logits
    samples = torch.zeros(layout.max_outputs, SAMPLE_RECORD_WORDS, dtype=torch.int32, device=kernels.device)

    if token_ids is None:
        kernels.sample(strided_logits, sampling_records, samples, layout)
    else:
        vocab_size = int(token_ids[-1]) + 1
        token_ids = token_ids.to(kernels.device, torch.int32)
        kernels.sample_from_subset(strided_logits, token_ids, vocab_size, sampling_records, samples, layout)

    wait = kernels.download(samples)
    return wait().view(SAMPLE_RECORD)[: len(logits), 0]


def expected_scores(logits, history, params):
    """Applies transformers' logits processors."""
    if "penalty_window" in params:  # as in llama.cpp, whose window holds the prompt too
        repeated = history[-params["penalty_window"] :]
        counted = repeated.tolist()
    else:
        repeated = history
        counted = history[PROMPT_LENGTH:].tolist()

    penalize_repeats = generation.RepetitionPenaltyLogitsProcessor(float(params.get("repetition_penalty", 1)))
    scores = penalize_repeats(repeated[None].long(), logits[None].clone())
    for token in set(counted):
        frequency_penalty = counted.count(token) * params.get("frequency_penalty", 0)
        scores[0, token] -= frequency_penalty + params.get("presence_penalty", 0)
    if params.get("temperature") == 0:
        return scores[0]

    for name, warper in WARPERS.items():
        if name in params:
            scores = warper(params[name])(None, scores)
    return scores[0]


def expected_token(logits, history, params):
    """Returns the token with the best sum of score and noise."""
    scores = expected_scores(logits, history, params)
    if params.get("temperature") == 0:
        return int(scores.argmax())
    noise = gumbel_noise(params.get("seed_low", 0), params.get("seed_high", 0), len(history), len(logits))
    return int((scores + torch.from_numpy(noise)).argmax())


def check_every_param_set(backend, vocab_size, row_length):
    stage = OpHarness(shared_kernels(backend), len(SLOTS), max_model_len=96, vocab_size=30)
    tokens = stage.sequences.tokens.cpu().clone()
    params = {slot: PARAM_SETS[slot] | {"seed_low": 2**32 - 1 - slot, "seed_high": slot} for slot in SLOTS}
    rows = [Row(slot, 30 + slot, row_length, PROMPT_LENGTH, row_length) for slot in reversed(SLOTS)]
    logits = torch.randn(len(rows), row_length, vocab_size) * 2
    logits[..., :30] += 4  # so that the tokens which the penalties touch are among the likeliest

    sampled = sample(stage, logits.flatten(0, 1), rows, params)["token"].reshape(len(rows), row_length)

    for row, row_logits, row_sampled in zip(rows, logits, sampled, strict=True):
        expected = []
        for offset in range(row_length):
            history = tokens[row.slot, : row.position + offset + 1]
            expected.append(expected_token(row_logits[offset], history, params[row.slot]))
        assert row_sampled.tolist() == expected, PARAM_SETS[row.slot]
        tokens[row.slot, row.position + row_length] = expected[-1]
    assert torch.equal(stage.sequences.tokens.cpu(), tokens)


@pytest.mark.parametrize("backend", ALL)
def test_every_sampling_parameter_matches_transformers(backend):
    check_every_param_set(backend, vocab_size=1003, row_length=3)


@pytest.mark.parametrize("backend", ALL)
def test_processed_logprobs_of_forced_tokens_match_transformers(backend):
    slots = [0, 1, 3, 6, 7, 8, 11]
    stage = OpHarness(shared_kernels(backend), len(SLOTS), max_model_len=96, vocab_size=30)
    tokens = stage.sequences.tokens.cpu().clone()
    extra = {"logprobs": 8, "processed_logprobs": 1, "forced_length": 32}
    params = {slot: PARAM_SETS[slot] | extra for slot in slots}
    logits = torch.randn(len(slots), 301) * 2
    logits[:, :30] += 4

    records = sample(stage, logits, [Row(slot, 30, 1, PROMPT_LENGTH, 1) for slot in slots], params)

    assert torch.equal(stage.sequences.tokens.cpu(), tokens)
    for slot, row_logits, record in zip(slots, logits, records, strict=True):
        expected = expected_scores(row_logits, tokens[slot, :31], params[slot]).log_softmax(0)
        assert record["token"] == tokens[slot, 31]
        assert not record["non_finite"]
        np.testing.assert_allclose(record["logprob"], expected[tokens[slot, 31]], atol=1e-5)
        np.testing.assert_allclose(record["top_logprobs"][:8], expected.topk(8).values, atol=1e-5)


@pytest.mark.parametrize("backend", [*ISAS, TRITON_ON_GPU])
@pytest.mark.parametrize(("vocab_size", "row_length"), [(301, 20), (248_320, 2)])
def test_long_rows_and_a_real_vocabulary_match_transformers(backend, vocab_size, row_length):
    check_every_param_set(backend, vocab_size, row_length)


@pytest.mark.parametrize("backend", ALL)
def test_a_subset_of_the_vocabulary_keeps_the_noise_and_penalties_of_its_ids(backend):
    stage = OpHarness(shared_kernels(backend), len(SLOTS), max_model_len=64, vocab_size=30)
    tokens = stage.sequences.tokens.cpu().clone()
    subset = (torch.arange(203) * 2.6).long() + 1
    params = {slot: PARAM_SETS[slot] | {"seed_low": slot, "logprobs": 3} for slot in SLOTS}
    logits = torch.full((len(SLOTS), 600), -torch.inf)
    logits[:, subset] = torch.randn(len(SLOTS), len(subset)) + 3 * (subset < 30)
    rows = [Row(slot, 30, 1, PROMPT_LENGTH, 1) for slot in SLOTS]

    samples = sample(stage, logits[:, subset], rows, params, subset)

    expected = [expected_token(logits[slot], tokens[slot, :31], params[slot]) for slot in SLOTS]
    assert samples["token"].tolist() == expected
    assert stage.sequences.tokens[:, 31].tolist() == expected
    np.testing.assert_array_equal(samples["top_tokens"][:, :3], logits.topk(3).indices)
    np.testing.assert_allclose(samples["logprob"], logits.log_softmax(1)[SLOTS, expected], atol=1e-5)


@pytest.mark.parametrize("backend", ALL)
def test_logprobs_ignore_the_sampling_parameters_and_score_the_prompt(backend):
    stage = OpHarness(shared_kernels(backend), vocab_size=5000)
    tokens = stage.sequences.tokens.cpu().clone()
    logits = torch.randn(5, 5000) * 3
    params = {2: {"temperature": 0.3, "top_k": 2, "repetition_penalty": 2, "logprobs": 20}, 0: {"logprobs": 0}}

    samples = sample(stage, logits, [Row(2, 0, 3, 3, 3), Row(0, 4, 2, 9, 2)], params)

    # Only the third output reaches the end of its prompt.
    sampled = samples["token"].tolist()
    assert sampled[:2] == tokens[2, 1:3].tolist()
    assert sampled[3:] == tokens[0, 5:7].tolist()
    tokens[2, 3] = sampled[2]
    assert torch.equal(stage.sequences.tokens.cpu(), tokens)

    logprobs = logits.double().log_softmax(1)
    top = logprobs[:3].topk(20)
    np.testing.assert_allclose(samples["logprob"], logprobs[range(5), sampled], atol=1e-5)
    np.testing.assert_array_equal(samples["top_tokens"][:3], top.indices)
    np.testing.assert_allclose(samples["top_logprobs"][:3], top.values, atol=1e-5)


@pytest.mark.parametrize("backend", ALL)
def test_ties_go_to_the_lowest_id_and_nan_gives_valid_ids(backend):
    stage = OpHarness(shared_kernels(backend), num_slots=6)
    vocab_size = 4100
    tied = [77, 2050, 4099]
    logits = torch.zeros(6, vocab_size)
    logits[:3, tied] = 5
    logits[3:] = torch.nan
    params = {
        0: {"temperature": 0, "logprobs": 5},
        1: {"top_k": 1},
        2: {"top_p": 0},
        3: {"temperature": 0},
        4: {},
        5: {"top_k": 7, "top_p": 0.5, "min_p": 0.1, "logprobs": 3},
    }

    samples = sample(stage, logits, [Row(slot, 3, 1, 2, 1) for slot in params], params)

    assert samples["token"][0] == 77
    assert samples["top_tokens"][0, :5].tolist() == [*tied, 0, 1]

    # Filters keep all tied tokens, so the noise decides.
    noisiest = tied[gumbel_noise(0, 0, 4, vocab_size)[tied].argmax()]
    assert samples["token"][1:3].tolist() == [noisiest, noisiest]

    for token in [*samples["token"][3:], *samples["top_tokens"][5, :3]]:
        assert 0 <= token < vocab_size


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize(
    ("params", "scores_prompt"),
    [
        ({"temperature": 0}, False),
        ({"top_k": 7, "top_p": 0.5, "min_p": 0.1, "presence_penalty": 1}, False),
        ({"logprobs": 0}, True),
    ],
)
def test_non_finite_logits_are_reported_and_masked_ones_are_not(backend, params, scores_prompt):
    stage = OpHarness(shared_kernels(backend), num_slots=7)
    logits = torch.randn(7, 1003)
    logits[1, 60:] = -torch.inf
    logits[2, 1002] = torch.nan
    logits[3, 500] = torch.inf
    logits[4] = -torch.inf
    logits[5] = torch.nan
    logits[6, :50] = -torch.inf  # every token of the prompt
    prompt_length = 9 if scores_prompt else 2
    rows = [Row(slot, 3, 1, prompt_length, 1) for slot in range(7)]

    samples = sample(stage, logits, rows, dict.fromkeys(range(7), params))

    assert samples["non_finite"].tolist() == [0, 0, 1, 1, 1, 1, int(scores_prompt)]
    assert all(0 <= token < 1003 for token in samples["token"])


@pytest.mark.parametrize("backend", ALL)
def test_tokens_of_zero_probability_are_never_sampled(backend):
    stage = OpHarness(shared_kernels(backend), len(SLOTS), max_model_len=64, vocab_size=30)
    logits = torch.full((len(SLOTS), 9000), -torch.inf)
    logits[:, [7, 8500, 8501]] = torch.randn(len(SLOTS), 3)
    params = {slot: PARAM_SETS[slot] | {"logprobs": 0} for slot in SLOTS}
    rows = [Row(slot, 40, 1, PROMPT_LENGTH, 1) for slot in SLOTS]

    samples = sample(stage, logits, rows, params)

    history = stage.sequences.tokens[:, :41].cpu()
    expected = [expected_token(logits[slot], history[slot], params[slot]) for slot in SLOTS]
    assert samples["token"].tolist() == expected
    np.testing.assert_allclose(samples["logprob"], logits.log_softmax(1)[SLOTS, expected], atol=1e-5)


@pytest.mark.parametrize("varied", ["seed_low", "seed_high", "position"])
def test_the_noise_samples_the_softmax_and_successive_draws_are_independent(varied):
    vocab_size = 6
    num_pairs = 6000
    logits = np.linspace(0, 2, vocab_size)

    def draw(index):
        key = {"seed_low": 1, "seed_high": 0, "position": 5, varied: index}
        return (logits + gumbel_noise(**key, vocab_size=vocab_size)).argmax()

    tokens = np.array([draw(index) for index in range(2 * num_pairs)])
    observed = np.bincount(tokens[::2] * vocab_size + tokens[1::2], minlength=vocab_size**2)

    probs = np.exp(logits) / np.exp(logits).sum()
    expected = np.outer(probs, probs).ravel() * num_pairs
    chi_squared = ((observed - expected) ** 2 / expected).sum()
    assert chi_squared < 66.6  # p = 0.001 with 35 degrees of freedom
