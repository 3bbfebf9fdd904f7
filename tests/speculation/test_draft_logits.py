"""A miswired drafter still gives the right text, so its own logits are checked, over rounds of partial acceptance."""

import numpy as np
import pytest
import torch

from longstride.config.sampling_params import SamplingParams
from longstride.kernels.sampling import SAMPLING_RECORD, gumbel_noise
from longstride.speculation.drafters.base import COOLING
from tests.backends import ISAS, TRITON_ON_GPU
from tests.checkpoints import write_checkpoint
from tests.engines import generate, new_engine, random_prompt
from tests.speculation import references
from tests.speculation.drafters import MASK, add_moe_mtp, add_tensors, steer, write_pair

pytestmark = pytest.mark.parametrize("backend", ["reference", *ISAS[:1], TRITON_ON_GPU])

SEED = 11
JOBS = [(random_prompt(n, n), SamplingParams(max_tokens=12, seed=SEED, temperature=0.8)) for n in (70, 1, 14)]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def rounds(folder, backend, options):
    """The tokens and the draft records of each round of three requests that run together."""
    engine = new_engine(folder, backend, speculative_verify="fixed", chunked_prefill_size=64, **options)
    truths = [request.tokens for request, _ in generate(engine, JOBS)]
    runner, upload, seen = engine.runner, engine.runner.kernels.upload, []

    def listing_the_likeliest(target, values):
        if any(target.data_ptr() == row.data_ptr() for row in runner.draft_settings):
            values.view(SAMPLING_RECORD)["logprobs"] = 8
        upload(target, values)

    runner.kernels.upload = listing_the_likeliest
    steer(engine, truths, accuracy=0.6, seen=seen)
    generate(engine, JOBS, [0, 0, 2])
    assert 9 <= len(seen) < 28  # some drafts were accepted, and some were not
    return seen


def assert_drafted_from(logits, tokens, records, odds=None):
    logprobs = logits.log_softmax(-1)
    np.testing.assert_allclose(records["top_logprobs"][:, :8], logprobs.topk(8).values, atol=2e-3)
    noise = np.stack([gumbel_noise(SEED, 0, len(tokens) + place, logits.shape[1]) for place in range(len(logits))])
    assert records["token"].tolist() == (logits.numpy() / (0.8 * COOLING) + noise).argmax(1).tolist()
    confidence = logprobs[range(len(logits)), records["token"].tolist()] if odds is None else odds
    np.testing.assert_allclose(records["logprob"], confidence, atol=2e-3)


@pytest.mark.parametrize("experts", [None, "fused", "apart"])
def test_nextn(tmp_path, backend, experts):
    if experts:  # the target's experts are apart in both
        target, tensors = write_checkpoint(tmp_path, "qwen3_5_moe"), add_moe_mtp(tmp_path, experts == "fused")
    else:
        target, tensors, _ = write_pair(tmp_path, "nextn")
    for tokens, records in rounds(tmp_path, backend, {"speculative_algorithm": "auto"}):
        assert len(records) == 3
        assert_drafted_from(
            references.nextn_logits(target, tensors, tokens, records["token"].tolist()), tokens, records
        )


@pytest.mark.parametrize(
    ("name", "taps", "block", "window"),
    [
        ("dflash-early", [1, 0], 6, None),
        ("speculators-dflash", [1, 0], 6, 9),
        ("speculators-dspark", [1, 0], 6, None),
        ("dspark-rank-0", [1, 0], 5, None),
        ("dspark-vanilla", [-1, 1], 5, None),
        ("dspark-gated", [1, 0], 5, None),
        ("dspark-rnn", [1, 0], 5, None),
        ("dspark-community", [1, 0], 5, None),
    ],
)
def test_block_drafters_against_a_reference_without_a_cache(tmp_path, backend, name, taps, block, window):
    target, tensors, options = write_pair(tmp_path, name)
    for tokens, records in rounds(tmp_path, backend, options):
        states = references.block_states(target, tensors, tokens, taps, block, window)[-5:]
        logits, odds = references.block_logits(target, tensors, states, [tokens[-1], *records["token"][:-1].tolist()])
        assert_drafted_from(logits, tokens, records, odds)


@pytest.mark.parametrize("name", ["dflash-early", "dflash-sliding", "dflash-causal", "dflash2"])
def test_dflash_against_its_authors_package(tmp_path, backend, name):
    dflash = pytest.importorskip("dflash.model")
    target, _, options = write_pair(tmp_path, name)
    kind = dflash.DFlash2DraftModel if name == "dflash2" else dflash.DFlashDraftModel
    peer, report = kind.from_pretrained(tmp_path / "drafter", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]

    for tokens, records in rounds(tmp_path, backend, options):
        states = peer(
            position_ids=torch.arange(len(tokens) + 5)[None],
            noise_embedding=target.model.embed_tokens(torch.tensor([[tokens[-1]] + [MASK] * 5])),
            target_hidden=references.tapped(target, tokens, peer.target_layer_ids),
        )[0, 1:]
        logits = peer.compute_logits(states, target.lm_head)
        if name == "dflash2":  # each position as a block of its own, after the token that was drafted before it
            previous = torch.tensor([tokens[-1], *records["token"][:-1].tolist()])
            _, candidates, chances = peer.propose(states[:, None], previous, target.lm_head, temperature=1.0)
            logits = torch.full_like(logits, -torch.inf).scatter(1, candidates[:, 0], chances[:, 0].log())
        assert_drafted_from(logits, tokens, records)


def test_a_reduced_vocabulary_may_be_in_any_order(tmp_path, backend):
    target, tensors, options = write_pair(tmp_path, "speculators-dflash")
    places = torch.arange(len(tensors["d2t"]))
    backwards = {"d2t": (tensors["d2t"] + places).flip(0) - places, "lm_head.weight": tensors["lm_head.weight"].flip(0)}
    add_tensors(tmp_path / "drafter", backwards)
    for tokens, records in rounds(tmp_path, backend, options):
        states = references.block_states(target, tensors, tokens, [1, 0], 6, 9)[-5:]
        logits, _ = references.block_logits(target, tensors, states, [tokens[-1], *records["token"][:-1].tolist()])
        assert_drafted_from(logits, tokens, records)
