"""Collects a draft model's samples from the engine, and compares them with reference logits."""

import numpy as np

from longstride.config.sampling_params import SamplingParams
from longstride.kernels.sampling import gumbel_noise
from longstride.speculation.drafters.base import DRAFT_TEMPERATURE_SCALE
from tests.engines import generate, new_engine, random_prompt
from tests.speculation.drafters import replace_proposals, report_draft_top_logprobs, true_sequences

SEED = 11
TEMPERATURE = 0.8
NUM_LOGPROBS = 8
PARAMS = SamplingParams(max_tokens=12, seed=SEED, temperature=TEMPERATURE)
JOBS = [(random_prompt(length, seed=length), PARAMS) for length in (70, 1, 14)]


def collect_draft_steps(folder, backend, options):
    """Runs three requests together. Returns the tokens and the draft samples of each request in each step."""
    defaults = {"speculative_verify": "fixed", "speculative_draft_head": "target", "chunked_prefill_size": 64}
    engine = new_engine(folder, backend, **defaults | options)
    truths = true_sequences(engine, JOBS)
    report_draft_top_logprobs(engine, NUM_LOGPROBS)
    steps = []
    replace_proposals(engine, truths, accuracy=0.6, seen=steps)
    generate(engine, JOBS, arrivals=[0, 0, 2])
    assert 9 <= len(steps) < 28  # some draft tokens were accepted, and some were not

    # A host that runs ahead may verify past a request's last token. It drops what is drafted from there.
    return [(tokens, samples) for tokens, samples in steps if tokens not in truths]


def previous_token_ids(tokens, samples):
    """Returns the token before each draft token."""
    return [tokens[-1], *samples["token"][:-1].tolist()]


def assert_sampled_from(logits, tokens, samples, log_odds=None):
    """Checks the top log-probabilities, the sampled tokens, and the confidence: `log_odds`, or the tokens' own."""
    num_drafts, vocab_size = logits.shape
    logprobs = logits.log_softmax(-1)
    np.testing.assert_allclose(samples["top_logprobs"][:, :NUM_LOGPROBS], logprobs.topk(NUM_LOGPROBS).values, atol=2e-3)

    draft_ids = samples["token"].tolist()
    noise = np.stack([gumbel_noise(SEED, 0, len(tokens) + index, vocab_size) for index in range(num_drafts)])
    assert draft_ids == (logits.numpy() / (TEMPERATURE * DRAFT_TEMPERATURE_SCALE) + noise).argmax(1).tolist()

    confidence = logprobs[range(num_drafts), draft_ids] if log_odds is None else log_odds
    np.testing.assert_allclose(samples["logprob"], confidence, atol=2e-3)
