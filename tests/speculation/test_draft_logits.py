"""A miswired drafter still gives the right text, so its own logits are checked, over steps of partial acceptance."""

import pytest
import torch

from tests.backends import ISAS, TRITON_ON_GPU
from tests.checkpoints import write_checkpoint
from tests.speculation import references
from tests.speculation.draft_checks import assert_sampled_from, collect_draft_steps, previous_token_ids
from tests.speculation.drafters import MASK_TOKEN_ID, add_moe_mtp, add_tensors, write_target_and_drafter

pytestmark = pytest.mark.parametrize("backend", ["reference", *ISAS[:1], TRITON_ON_GPU])

NUM_DRAFTS = 5  # of every block drafter here


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("experts", [None, "fused", "separate"])
def test_mtp_matches_a_reference_without_a_cache(tmp_path, backend, experts):
    if experts:  # the target's experts are separate in both cases
        target = write_checkpoint(tmp_path, "qwen3_5_moe")
        tensors = add_moe_mtp(tmp_path, fused=experts == "fused")
    else:
        target, tensors, _ = write_target_and_drafter(tmp_path, "nextn")

    for tokens, samples in collect_draft_steps(tmp_path, backend, {"speculative_algorithm": "auto"}):
        assert len(samples) == 3
        logits = references.mtp_logits(target, tensors, tokens, samples["token"].tolist())
        assert_sampled_from(logits, tokens, samples)


@pytest.mark.parametrize(
    ("name", "layer_ids", "block_size", "window"),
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
def test_block_drafters_match_a_reference_without_a_cache(tmp_path, backend, name, layer_ids, block_size, window):
    target, tensors, options = write_target_and_drafter(tmp_path, name)
    for tokens, samples in collect_draft_steps(tmp_path, backend, options):
        hidden_states = references.block_hidden_states(target, tensors, tokens, layer_ids, block_size, window)
        previous_ids = previous_token_ids(tokens, samples)
        logits, log_odds = references.block_logits(target, tensors, hidden_states[-NUM_DRAFTS:], previous_ids)
        assert_sampled_from(logits, tokens, samples, log_odds)


@pytest.mark.parametrize("name", ["dflash-early", "dflash-sliding", "dflash-causal", "dflash2"])
def test_dflash_matches_its_authors_package(tmp_path, backend, name):
    dflash = pytest.importorskip("dflash.model")
    target, _, options = write_target_and_drafter(tmp_path, name)
    model_class = dflash.DFlash2DraftModel if name == "dflash2" else dflash.DFlashDraftModel
    oracle, loading_info = model_class.from_pretrained(tmp_path / "drafter", output_loading_info=True)
    assert not loading_info["missing_keys"]
    assert not loading_info["unexpected_keys"]

    for tokens, samples in collect_draft_steps(tmp_path, backend, options):
        block = torch.tensor([[tokens[-1]] + [MASK_TOKEN_ID] * NUM_DRAFTS])
        hidden_states = oracle(
            position_ids=torch.arange(len(tokens) + NUM_DRAFTS)[None],
            noise_embedding=target.model.embed_tokens(block),
            target_hidden=references.target_hidden_states(target, tokens, oracle.target_layer_ids),
        )[0, 1:]
        logits = oracle.compute_logits(hidden_states, target.lm_head)
        if name == "dflash2":  # each position as a block of its own, after the token that was drafted before it
            previous_ids = torch.tensor(previous_token_ids(tokens, samples))
            _, top_ids, probs = oracle.propose(hidden_states[:, None], previous_ids, target.lm_head, temperature=1.0)
            logits = torch.full_like(logits, -torch.inf).scatter(1, top_ids[:, 0], probs[:, 0].log())
        assert_sampled_from(logits, tokens, samples)


def test_mtp_matches_while_the_host_runs_ahead(tmp_path, backend):
    target, tensors, _ = write_target_and_drafter(tmp_path, "nextn")
    for tokens, samples in collect_draft_steps(tmp_path, backend, {"speculative_algorithm": "auto", "in_flight": 2}):
        logits = references.mtp_logits(target, tensors, tokens, samples["token"].tolist())
        assert_sampled_from(logits, tokens, samples)


def test_a_reduced_vocabulary_may_be_in_any_order(tmp_path, backend):
    target, tensors, options = write_target_and_drafter(tmp_path, "speculators-dflash")
    draft_ids = torch.arange(len(tensors["d2t"]))
    target_ids = tensors["d2t"] + draft_ids
    reversed_vocab = {"d2t": target_ids.flip(0) - draft_ids, "lm_head.weight": tensors["lm_head.weight"].flip(0)}
    add_tensors(tmp_path / "drafter", reversed_vocab)

    for tokens, samples in collect_draft_steps(tmp_path, backend, options):
        hidden_states = references.block_hidden_states(target, tensors, tokens, [1, 0], block_size=6, window=9)
        previous_ids = previous_token_ids(tokens, samples)
        logits, _ = references.block_logits(target, tensors, hidden_states[-NUM_DRAFTS:], previous_ids)
        assert_sampled_from(logits, tokens, samples)
