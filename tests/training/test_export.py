"""The files that a run writes compute what the trained model computes, in the engine and in DFlash's own package."""

from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from longstride.checkpoint.loader import Loader
from longstride.config.sampling_params import SamplingParams
from longstride.errors import LongstrideError
from longstride.kernels.weights import WeightFormat, dequantize, quantize
from longstride.parallel.state import ParallelState
from longstride.speculation.drafters.base import Proposal
from longstride.training import run
from longstride.training.batches import Example, collate
from longstride.training.completions import Completion
from longstride.training.target import FrozenTarget
from tests.checkpoints import edit_json
from tests.engines import generate, random_prompt
from tests.speculation import references
from tests.speculation.drafters import report_draft_top_logprobs
from tests.training.runs import NUM_DRAFTS, new_drafting_engine, read_config, train, write_prompts, write_target

NUM_LOGPROBS = 8


class TrainedDrafter:
    """Trains a drafter in `folder`/drafter, and keeps the PyTorch model that was exported."""

    def __init__(self, folder, **flags):
        self.folder = folder / "drafter"
        with patch.object(run, "Trainer", wraps=run.Trainer) as trainer_class:
            train(folder, self.folder, epochs=2, learning_rate=0.05, **flags)
        self.model, target, *_ = trainer_class.call_args.args
        self.target = FrozenTarget(
            target.kernels, target.model, self.model.recipe.taps, batch_size=2, max_seq_len=100, cache_bytes=0
        )
        self.target.hidden_states = self.target.prefill  # not rounded to bfloat16

    @torch.no_grad()
    def predict(self, tokens, anchors):
        """Returns the logits over the target's vocabulary for the blocks at `anchors`, and DSpark's log-odds."""
        model = self.model
        completion = Completion(-1, is_held_out=False, prompt_len=1, token_ids=np.array(tokens, np.int32))
        unrelated = Completion(-2, is_held_out=False, prompt_len=1, token_ids=np.arange(90, dtype=np.int32))
        examples = [Example(completion, np.array(anchors)), Example(unrelated, np.arange(1, 9))]
        features = model(collate(examples, self.target, model.recipe), self.target.embedding)
        features = features[: NUM_DRAFTS * len(anchors)]

        logits = torch.full((len(features), model.vocab_size), -torch.inf)
        logits[:, model.target_ids] = model.logits(features, self.target.lm_head[model.target_ids])
        return logits, model.confidence(features) if model.recipe.is_dspark else None


class DraftStepRecord(NamedTuple):
    tokens: list[int]
    samples: np.ndarray
    proposal: Proposal


def record_draft_steps(engine):
    """Runs one request, and returns what the drafter saw and proposed in each step."""
    drafter = engine.speculator.drafter
    propose = drafter.new_proposer()
    records = []

    def recording_propose(token_ids, samples):
        proposal = propose(token_ids, samples)
        if samples is not None:
            records.append(DraftStepRecord(list(token_ids), samples.copy(), proposal))
        return proposal

    drafter.new_proposer = lambda: recording_propose
    report_draft_top_logprobs(engine, NUM_LOGPROBS)
    generate(engine, [(random_prompt(66), SamplingParams(max_tokens=8, temperature=0))])
    assert records
    return records


@pytest.mark.parametrize(
    ("family", "flags", "tolerance"),
    [
        ("qwen3_5", {"layers": 2}, 2e-3),
        ("qwen3_5", {"algorithm": "dflash"}, 2e-3),
        ("v41", {}, 2e-3),
        ("qwen3_5", {"markov_rank": 0, "draft_vocab_size": 90}, 0.03),  # its copy of the LM head is rounded
        ("granitemoe", {"draft_vocab_size": 90, "weight_format": "int8"}, 0.05),  # so are these GEMMs' inputs
        ("qwen3_5", {"draft_vocab_size": 90, "weight_format": "int4", "quantization": "int4"}, 0.1),
    ],
)
def test_the_engine_drafts_what_was_trained(tmp_path, family, flags, tolerance):
    settings = {"num_hidden_layers": 4} if family == "granitemoe" else {}
    write_target(tmp_path, family, **settings)
    drafter = TrainedDrafter(tmp_path, **flags)
    scales, shifts = np.array(read_config(drafter.folder)["longstride"]["calibration"]).T
    engine = new_drafting_engine(tmp_path, drafter.folder, quantization=flags.get("quantization"))

    for tokens, samples, proposal in record_draft_steps(engine):
        logits, log_odds = drafter.predict(tokens + proposal.token_ids, anchors=[len(tokens) - 1, 5])
        logprobs = logits[:NUM_DRAFTS].log_softmax(1)
        top_ids = torch.tensor(samples["top_tokens"][:, :NUM_LOGPROBS].tolist())
        top_logprobs = samples["top_logprobs"][:, :NUM_LOGPROBS]
        np.testing.assert_allclose(top_logprobs, logprobs.gather(1, top_ids), atol=tolerance)

        log_odds = logprobs.exp().amax(1).logit() if log_odds is None else log_odds[:NUM_DRAFTS]
        np.testing.assert_allclose(proposal.log_odds, log_odds.numpy() * scales + shifts, atol=2 * tolerance)

    stores_lm_head = "lm_head.weight" in load_file(drafter.folder / "model.safetensors")
    assert stores_lm_head == ("draft_vocab_size" in flags and "weight_format" not in flags)


def test_dflash_runs_in_its_authors_package(tmp_path):
    dflash = pytest.importorskip("dflash.model")
    target = write_target(tmp_path, layer_types=["linear_attention", "full_attention"] * 2)
    drafter = TrainedDrafter(tmp_path, algorithm="dflash", layers=2)
    oracle, loading_info = dflash.DFlashDraftModel.from_pretrained(
        drafter.folder, dtype=torch.float32, output_loading_info=True
    )
    assert not loading_info["missing_keys"]
    assert not loading_info["unexpected_keys"]
    assert oracle.target_layer_ids == [1, 2]

    tokens = random_prompt(40)
    anchors = [30, 3, 4]
    all_logits, _ = drafter.predict(tokens, anchors)
    for anchor, logits in zip(anchors, all_logits.chunk(len(anchors)), strict=True):
        block = torch.tensor([[tokens[anchor]] + [oracle.mask_token_id] * (oracle.block_size - 1)])
        hidden_states = oracle(
            position_ids=torch.arange(anchor + oracle.block_size)[None],
            noise_embedding=target.model.embed_tokens(block),
            target_hidden=references.target_hidden_states(target, tokens[: anchor + 1], oracle.target_layer_ids),
        )[0, 1:]
        torch.testing.assert_close(oracle.compute_logits(hidden_states, target.lm_head), logits, atol=2e-3, rtol=0)


def test_the_config_extensions_are_optional_and_a_newer_version_is_refused_by_name(tmp_path):
    write_target(tmp_path)
    drafter = TrainedDrafter(tmp_path).folder
    for extensions, message in [
        ({"format_version": 2}, "format_version 2, and this release reads up to 1; upgrade"),
        ({"format_version": 1, "calibration": [[1]]}, r"calibration = \[\[1\]\]"),
    ]:
        edit_json(drafter / "config.json", longstride=extensions)
        with pytest.raises(LongstrideError, match=message):
            new_drafting_engine(tmp_path, drafter)

    edit_json(drafter / "config.json", longstride=None)
    for record in record_draft_steps(new_drafting_engine(tmp_path, drafter)):
        assert record.proposal.log_odds == record.samples["logprob"].tolist()


def quantize_lm_head(folder):
    """Stores a checkpoint's LM head in int8, and returns the values that it then has."""
    tensors = load_file(folder / "model.safetensors")
    codes, scales = quantize(tensors["lm_head.weight"], WeightFormat.INT8)
    save_file(tensors | {"lm_head.weight": codes, "lm_head.weight_scale": scales}, folder / "model.safetensors")
    weights = {"type": "int", "num_bits": 8, "strategy": "group", "group_size": 32}
    scheme = {"quant_method": "compressed-tensors", "format": "int-quantized"}
    edit_json(folder / "config.json", quantization_config=scheme | {"config_groups": {"head": {"weights": weights}}})
    return dequantize(codes, scales)


def test_rows_of_a_quantized_lm_head_are_picked_alike_on_one_rank_and_on_two(tmp_path):
    write_target(tmp_path)
    lm_head = quantize_lm_head(tmp_path)
    drafter = tmp_path / "drafter"
    train(tmp_path, drafter, draft_vocab_size=90, weight_format="int8")
    target_ids = load_file(drafter / "model.safetensors")["t2d"].nonzero()[:, 0]
    expected = lm_head[target_ids]

    engine = new_drafting_engine(tmp_path, drafter)
    kernels = engine.runner.kernels
    assert torch.equal(kernels.unpack(engine.speculator.drafter.lm_head), expected)

    checkpoint = engine.model.builder.loader.checkpoint
    for rank, rows in enumerate([expected[:48], expected[48:]]):
        loader = Loader(kernels, checkpoint, parallel=ParallelState(rank, 2))
        shard = loader.lm_head_rows(checkpoint, "lm_head", 203, 64, target_ids)
        assert shard.out_features == 48
        assert torch.equal(kernels.unpack(shard)[: len(rows)], rows)


def test_the_sliding_window_covers_all_but_the_longest_sequences(tmp_path):
    write_target(tmp_path, "llama", max_position_embeddings=512)
    prompt_lens = [450] + [270] * 110
    write_prompts(tmp_path, [random_prompt(length, seed) for seed, length in enumerate(prompt_lens)])
    train(tmp_path, tmp_path / "drafter", max_tokens=3, epochs=0.1, held_out=2)
    assert read_config(tmp_path / "drafter")["sliding_window"] == 320
