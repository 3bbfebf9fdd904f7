"""min_tokens, bad_words and allowed_token_ids in the engine."""

import itertools
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from longstride.config.sampling_params import SamplingParams
from longstride.engine.token_limits import TokenLimits
from longstride.errors import RequestError
from longstride.frontend.grammar.bad_words import BadWordMatcher
from tests.backends import ISAS, TRITON_ON_GPU
from tests.checkpoints import write_checkpoint
from tests.engine.guides import Residues
from tests.engines import new_engine, random_prompt, record_batches
from tests.frontend.agents import permits
from tests.speculation.drafters import steer

EOS = 3
TOKENS = st.integers(0, 4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_checkpoint(folder, eos_token_id=EOS)
    return folder


def matcher(words):
    """For a vocabulary of single bytes."""
    tokenizer = SimpleNamespace(token_bytes=lambda token: bytes([token]))
    tokens_of = {bytes([token]): [token] for token in range(256)}
    return BadWordMatcher(tokenizer, [bytes(word) for word in words], tokens_of) if words else None


def run(engine, jobs):
    """Each job is a prompt, its parameters, its bad words and whether it has a guide."""
    updates = {}
    for prompt, params, bad_words, guided in jobs:
        request = engine.new_request(prompt, params, matcher(bad_words))
        request.guide = Residues() if guided else None
        updates[request] = []
        engine.submit(request)
    while engine.busy:
        for update in engine.step():
            updates[update.request].append(update[1:])
    return [(request.tokens, seen) for request, seen in updates.items()]


@given(
    allowed=st.sets(TOKENS),
    bad_words=st.lists(st.lists(TOKENS, min_size=1, max_size=3).map(tuple), max_size=8),
    min_tokens=st.integers(0, 5),
    output=st.lists(TOKENS, max_size=4),
    drafts=st.lists(TOKENS, max_size=3),
)
def test_masks_follow_the_definitions(allowed, bad_words, min_tokens, output, drafts):
    def next_tokens(tokens):
        chosen = set(allowed or range(5))
        chosen -= {token for token in chosen for word in bad_words if (*tokens, token)[-len(word) :] == word}
        return chosen - {EOS} if len(tokens) < min_tokens else chosen

    expected = [next_tokens(output)]
    for index, draft in enumerate(drafts):
        after = next_tokens(output + drafts[: index + 1])
        if draft not in expected[-1] or not after:
            break
        expected.append(after)

    limits = TokenLimits(
        vocab_size=5,
        allowed_token_ids=tuple(allowed),
        bad_words=matcher(bad_words),
        min_tokens=min_tokens,
        eos_tokens=frozenset([EOS]),
        stop_tokens=frozenset([EOS]),
    )
    latest = output[max(0, len(output) - limits.lookback) :]
    arguments = ([None] * (len(drafts) + 1), len(output), latest, drafts)
    if expected[0]:
        masks = limits.narrow_drafts(*arguments)
        assert [{token for token in range(5) if permits(mask, token)} for mask in masks] == expected
    else:
        with pytest.raises(RequestError, match="no token is allowed"):
            limits.narrow_drafts(*arguments)


@pytest.mark.parametrize("backend", [*ISAS[:1], TRITON_ON_GPU])
def test_limits_keep_their_bits_under_speculation_overlap_and_preemption(folder, backend):
    bad_words = ((9,), (4, 5), (6, 6, 7), (8, 8))
    jobs = []
    for seed, (words, allowed, guided) in enumerate(itertools.product([(), bad_words], [None, range(10)], [0, 1])):
        params = SamplingParams(
            seed=seed,
            max_tokens=90,
            min_tokens=70 + seed,
            allowed_token_ids=allowed,
            logit_bias={EOS: 100, 4: 3, 5: 3, 6: 3, 7: 3, 8: 3, 9: 3},
            logprobs=2,
            prompt_logprobs=seed % 3 or None,
        )
        jobs.append((random_prompt(20 + seed, seed), params, words, guided))
    plain = new_engine(folder, backend, threads=1, in_flight=1)
    expected = [run(plain, [job])[0] for job in jobs]
    for (prompt, params, words, guided), (tokens, _) in zip(jobs, expected, strict=True):
        output = tokens[len(prompt) :]
        assert output.index(EOS) - params.min_tokens in ((0, 1) if guided else (0,))
        assert (max(output) < 10) == bool(params.allowed_token_ids)
        runs = {tuple(output[at : at + length]) for at in range(len(output)) for length in (1, 2, 3)}
        assert runs.isdisjoint(bad_words) == bool(words)

    crowded = {"threads": 1, "in_flight": 2, "context_length": 128, "max_total_tokens": 512}
    overlapping = new_engine(folder, backend, **crowded)
    speculating = new_engine(folder, backend, speculative_algorithm="NGRAM", speculative_verify="fixed", **crowded)
    steer(speculating, [tokens for tokens, _ in expected], accuracy=0.8)
    for engine in (overlapping, speculating):
        assert run(engine, jobs) == expected
        assert engine.stats().preemptions
    assert speculating.stats().accepted.total() > 100

    batches = record_batches(overlapping)
    assert run(overlapping, [jobs[0], jobs[2]]) == [expected[0], expected[2]]
    assert not any(batch.awaited for batch in batches)  # masks that depend on the position alone
