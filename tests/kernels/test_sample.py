import numpy as np
import pytest
import torch
from transformers import generation

from longstride.kernels.layout import Row
from longstride.kernels.sampling import SAMPLE_RECORD, SAMPLE_RECORD_WORDS, SAMPLING_RECORD, gumbel_noise
from tests.backends import ALL, ISAS, TRITON_ON_GPU, shared_kernels
from tests.kernels.harness import Stage

OFF = {"temperature": 1, "top_p": 1, "repetition_penalty": 1, "logprobs": -1}


def sample(stage, logits, rows, settings, ids=None):
    """`settings` holds the fields that are not off, by slot."""
    kernels, layout = stage.kernels, stage.layout(rows)
    table = np.zeros(stage.sequences.slots, SAMPLING_RECORD)
    for slot, fields in settings.items():
        for name, value in (OFF | fields).items():
            table[name][slot] = value
    padded = stage.poisoned(layout.max_outputs, 2, logits.shape[1])[:, 1]
    padded[: len(logits)] = logits
    samples = torch.zeros(layout.max_outputs, SAMPLE_RECORD_WORDS, dtype=torch.int32, device=kernels.device)
    table = torch.from_numpy(table.view(np.int32)).view(len(table), -1).to(kernels.device)
    if ids is None:
        kernels.sample(padded, table, samples, layout)
    else:
        kernels.sample_from_subset(
            padded, ids.to(kernels.device, torch.int32), int(ids[-1]) + 1, table, samples, layout
        )
    return kernels.download(samples)().view(SAMPLE_RECORD)[: len(logits), 0]


def expected_token(logits, tokens, prompt_length, fields):
    """transformers' logits processors, then the best score plus noise."""
    if "penalty_window" in fields:  # as in llama.cpp, whose window holds the prompt too
        recent, prompt_length = tokens[-fields["penalty_window"] :], 0
    else:
        recent = tokens
    scores = generation.RepetitionPenaltyLogitsProcessor(float(fields.get("repetition_penalty", 1)))(
        recent[None].long(), logits[None].clone()
    )
    answer = recent[prompt_length:].tolist()
    for token in set(answer):
        scores[0, token] -= answer.count(token) * fields.get("frequency_penalty", 0) + fields.get("presence_penalty", 0)
    if fields.get("temperature") == 0:
        return int(scores.argmax())
    for name, warper in [
        ("temperature", generation.TemperatureLogitsWarper),
        ("top_k", generation.TopKLogitsWarper),
        ("top_p", generation.TopPLogitsWarper),
        ("min_p", generation.MinPLogitsWarper),
    ]:
        if name in fields:
            scores = warper(fields[name])(None, scores)
    noise = gumbel_noise(fields.get("seed_low", 0), fields.get("seed_high", 0), len(tokens), len(logits))
    return int((scores[0] + torch.from_numpy(noise)).argmax())


RULES = [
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


def check_rules(backend, vocabulary, length):
    stage = Stage(shared_kernels(backend), len(RULES), context=96, vocabulary=30)
    before = stage.sequences.tokens.cpu().clone()
    settings = {slot: rule | {"seed_low": 2**32 - 1 - slot, "seed_high": slot} for slot, rule in enumerate(RULES)}
    rows = [Row(slot, 30 + slot, length, 12, length) for slot in reversed(settings)]
    logits = torch.randn(len(rows), length, vocabulary) * 2
    logits[..., :30] += 4  # the tokens that the penalties touch are among the likeliest

    chosen = sample(stage, logits.flatten(0, 1), rows, settings)["token"].reshape(len(rows), length)
    for row, scores, tokens in zip(rows, logits, chosen, strict=True):
        history = [before[row.slot, : row.position + i + 1] for i in range(length)]
        expected = [expected_token(s, h, 12, settings[row.slot]) for s, h in zip(scores, history, strict=True)]
        assert tokens.tolist() == expected, RULES[row.slot]
        before[row.slot, row.position + length] = expected[-1]
    assert torch.equal(stage.sequences.tokens.cpu(), before)


@pytest.mark.parametrize("backend", ALL)
def test_every_rule_matches_transformers(backend):
    check_rules(backend, vocabulary=1003, length=3)


@pytest.mark.parametrize("backend", [*ISAS, TRITON_ON_GPU])
@pytest.mark.parametrize(("vocabulary", "length"), [(301, 20), (248_320, 2)])
def test_every_rule_at_length(backend, vocabulary, length):
    check_rules(backend, vocabulary, length)


@pytest.mark.parametrize("backend", ALL)
def test_a_reduced_vocabulary_keeps_the_noise_and_penalties_of_its_ids(backend):
    stage = Stage(shared_kernels(backend), len(RULES), context=64, vocabulary=30)
    tokens, ids = stage.sequences.tokens.cpu().clone(), (torch.arange(203) * 2.6).long() + 1
    settings = {slot: rule | {"seed_low": slot, "logprobs": 3} for slot, rule in enumerate(RULES)}
    whole = torch.full((len(RULES), 600), -torch.inf)
    whole[:, ids] = torch.randn(len(RULES), len(ids)) + 3 * (ids < 30)
    samples = sample(stage, whole[:, ids], [Row(slot, 30, 1, 12, 1) for slot in settings], settings, ids)

    expected = [expected_token(whole[slot], tokens[slot, :31], 12, settings[slot]) for slot in settings]
    assert samples["token"].tolist() == stage.sequences.tokens[:, 31].tolist() == expected
    np.testing.assert_array_equal(samples["top_tokens"][:, :3], whole.topk(3).indices)
    np.testing.assert_allclose(samples["logprob"], whole.log_softmax(1)[range(len(whole)), expected], atol=1e-5)


@pytest.mark.parametrize("backend", ALL)
def test_logprobs_ignore_the_settings_and_score_the_prompt(backend):
    stage = Stage(shared_kernels(backend), vocabulary=5000)
    before = stage.sequences.tokens.cpu().clone()
    logits = torch.randn(5, 5000) * 3
    settings = {2: {"temperature": 0.3, "top_k": 2, "repetition_penalty": 2, "logprobs": 20}, 0: {"logprobs": 0}}
    samples = sample(stage, logits, [Row(2, 0, 3, 3, 3), Row(0, 4, 2, 9, 2)], settings)

    assert samples["token"][[0, 1, 3, 4]].tolist() == [*before[2, 1:3].tolist(), *before[0, 5:7].tolist()]
    before[2, 3] = int(samples["token"][2])
    assert torch.equal(stage.sequences.tokens.cpu(), before)
    logprobs = logits.double().log_softmax(1)
    np.testing.assert_allclose(samples["logprob"], logprobs[range(5), samples["token"].tolist()], atol=1e-5)
    np.testing.assert_array_equal(samples["top_tokens"][:3], logprobs[:3].topk(20).indices)
    np.testing.assert_allclose(samples["top_logprobs"][:3], logprobs[:3].topk(20).values, atol=1e-5)


@pytest.mark.parametrize("backend", ALL)
def test_ties_and_broken_logits(backend):
    stage = Stage(shared_kernels(backend), slots=6)
    logits = torch.zeros(6, 4100)
    logits[:3, [4099, 77, 2050]] = 5
    logits[3:] = torch.nan
    filtered = {"top_k": 7, "top_p": 0.5, "min_p": 0.1, "logprobs": 3}
    rules = [{"temperature": 0, "logprobs": 5}, {"top_k": 1}, {"top_p": 0}, {"temperature": 0}, {}, filtered]
    samples = sample(stage, logits, [Row(slot, 3, 1, 2, 1) for slot in range(6)], dict(enumerate(rules)))

    assert samples["token"][0] == 77
    assert samples["top_tokens"][0, :5].tolist() == [77, 2050, 4099, 0, 1]
    tied = [77, 2050, 4099]
    assert samples["token"][1] == samples["token"][2] == tied[gumbel_noise(0, 0, 4, 4100)[tied].argmax()]
    assert all(0 <= token < 4100 for token in [*samples["token"][3:], *samples["top_tokens"][5, :3]])


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize(
    "rule", [{"temperature": 0}, {"top_k": 7, "top_p": 0.5, "min_p": 0.1, "presence_penalty": 1}, None]
)
def test_non_finite_logits_are_reported_and_masked_ones_are_not(backend, rule):
    """Without a rule, the outputs score the prompt."""
    stage = Stage(shared_kernels(backend), slots=7)
    logits = torch.randn(7, 1003)
    logits[1, 60:] = -torch.inf
    logits[2, 1002] = torch.nan
    logits[3, 500] = torch.inf
    logits[4] = -torch.inf
    logits[5] = torch.nan
    logits[6, :50] = -torch.inf  # every token of the prompt
    rows = [Row(slot, 3, 1, 2 if rule else 9, 1) for slot in range(7)]
    samples = sample(stage, logits, rows, dict.fromkeys(range(7), rule or {"logprobs": 0}))
    assert samples["non_finite"].tolist() == [0, 0, 1, 1, 1, 1, rule is None]
    assert all(0 <= token < 1003 for token in samples["token"])


@pytest.mark.parametrize("backend", ALL)
def test_tokens_of_no_probability_are_never_chosen(backend):
    stage = Stage(shared_kernels(backend), len(RULES), context=64, vocabulary=30)
    logits = torch.full((len(RULES), 9000), -torch.inf)
    logits[:, [7, 8500, 8501]] = torch.randn(len(RULES), 3)
    settings = {slot: rule | {"logprobs": 0} for slot, rule in enumerate(RULES)}
    samples = sample(stage, logits, [Row(slot, 40, 1, 12, 1) for slot in settings], settings)
    history = stage.sequences.tokens[:, :41].cpu()
    assert samples["token"].tolist() == [expected_token(logits[s], history[s], 12, RULES[s]) for s in settings]
    expected = logits.log_softmax(1)[range(len(RULES)), samples["token"].tolist()]
    np.testing.assert_allclose(samples["logprob"], expected, atol=1e-5)


@pytest.mark.parametrize("varied", ["seed_low", "seed_high", "position"])
def test_noise_samples_the_softmax_and_successive_draws_are_independent(varied):
    logits, draws = np.linspace(0, 2, 6), 6000
    keys = [{"seed_low": 1, "seed_high": 0, "position": 5, varied: i} for i in range(2 * draws)]
    tokens = np.array([(logits + gumbel_noise(**key, vocabulary=6)).argmax() for key in keys])
    probabilities = np.exp(logits) / np.exp(logits).sum()
    expected = np.outer(probabilities, probabilities).ravel() * draws
    pairs = np.bincount(tokens[::2] * 6 + tokens[1::2], minlength=36)
    assert ((pairs - expected) ** 2 / expected).sum() < 66.6  # chi-squared with 35 degrees of freedom, p = 0.001
