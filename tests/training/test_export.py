"""The files that a run writes compute, in the engine and in a peer, what the model that trained computes."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from longstride.checkpoint.loader import Loader
from longstride.config.sampling_params import SamplingParams
from longstride.errors import LongstrideError
from longstride.kernels.sampling import SAMPLING_RECORD
from longstride.kernels.weights import WeightFormat, dequantize, quantize
from longstride.parallel.state import ParallelState
from longstride.training import run
from longstride.training.answers import Answer
from longstride.training.batches import Item, collate
from longstride.training.rounding import round_to_int4
from longstride.training.target import Target
from tests.checkpoints import edit_json
from tests.engines import generate, new_engine, random_prompt
from tests.speculation import references
from tests.training.runs import train, with_drafter, write_target


@pytest.fixture
def trained(monkeypatch, tmp_path):
    """Trains, and returns the drafts' logits over the target's tokens, and their odds, for blocks of one sequence."""
    made, new = [], run.Trainer
    monkeypatch.setattr(run, "Trainer", lambda *parts: made.append(parts) or new(*parts))

    @torch.no_grad()
    def blocks(tokens, anchors):
        (model, target, *_), answer = made[0], Answer(-1, False, 1, np.array(tokens, np.int32))
        target = Target(target._kernels, target._model, model.recipe.taps, slots=2, longest=100, room=0)
        target.states = target.compute  # not rounded to bfloat16
        other = Answer(-2, False, 1, np.arange(90, dtype=np.int32))  # which the first must not see
        items = [Item(answer, np.array(anchors)), Item(other, np.arange(1, 9))]
        features = model(collate(items, target, 4, model.recipe.block), target.embedding)[: 4 * len(anchors)]
        logits = torch.full((len(features), model.vocabulary), -torch.inf)
        logits[:, model.target_ids] = model.logits(features, target.head[model.target_ids])
        return logits, model.odds(features) if model.recipe.dspark else None

    return lambda **flags: train(tmp_path, tmp_path / "drafter", epochs=2, learning_rate=0.05, **flags) or blocks


def rounds(engine):
    """The tokens, draft records and chain of each round of one request."""
    runner, upload, seen = engine.runner, engine.runner.kernels.upload, []
    propose = engine.speculator.drafter.proposer()

    def listing_the_likeliest(target, values):
        if any(target.data_ptr() == row.data_ptr() for row in runner.draft_settings):
            values.view(SAMPLING_RECORD)["logprobs"] = 8
        upload(target, values)

    def watched(tokens, records):
        if records is not None:
            seen.append((list(tokens), records.copy(), propose(tokens, records)))
        return propose(tokens, records)

    runner.kernels.upload, engine.speculator.drafter.proposer = listing_the_likeliest, lambda: watched
    generate(engine, [(random_prompt(66), SamplingParams(max_tokens=8, temperature=0))])
    assert seen
    return seen


@pytest.mark.parametrize(
    ("family", "flags", "tolerance"),
    [
        ("qwen3_5", {"layers": 2}, 2e-3),
        ("qwen3_5", {"algorithm": "dflash"}, 2e-3),
        ("v41", {}, 2e-3),
        ("qwen3_5", {"markov_rank": 0, "draft_vocab_size": 90}, 0.03),  # its copy of the head is rounded
        ("granitemoe", {"draft_vocab_size": 90, "weight_format": "int8"}, 0.05),  # so are these products' inputs
        ("qwen3_5", {"draft_vocab_size": 90, "weight_format": "int4", "quantization": "int4"}, 0.1),
    ],
)
def test_the_engine_drafts_what_was_trained(tmp_path, trained, family, flags, tolerance):
    write_target(tmp_path, family, **({"num_hidden_layers": 4} if family == "granitemoe" else {}))
    blocks, drafter = trained(**flags), tmp_path / "drafter"
    calibration = np.array(json.loads((drafter / "config.json").read_text())["longstride"]["calibration"])
    for tokens, records, chain in rounds(with_drafter(tmp_path, drafter, quantization=flags.get("quantization"))):
        logits, odds = blocks(tokens + chain.tokens, [len(tokens) - 1, 5])
        logprobs = logits[:4].log_softmax(1)
        listed = logprobs.gather(1, torch.tensor(records["top_tokens"][:, :8].tolist()))
        np.testing.assert_allclose(records["top_logprobs"][:, :8], listed, atol=tolerance)
        odds = logprobs.exp().amax(1).logit() if odds is None else odds[:4]
        np.testing.assert_allclose(
            chain.log_odds, odds.numpy() * calibration[:, 0] + calibration[:, 1], atol=2 * tolerance
        )
    stores_head = "lm_head.weight" in load_file(drafter / "model.safetensors")
    assert stores_head == ("draft_vocab_size" in flags and "weight_format" not in flags)


def test_error_feedback_beats_plain_rounding_on_new_inputs_like_its_samples():
    torch.manual_seed(0)
    weight, inputs = torch.randn(40, 96), torch.randn(2000, 96) / torch.arange(1, 97) @ torch.randn(96, 96)
    weight[0], inputs[:, 5] = 0, 0
    seen, new = inputs.chunk(2)
    ours, plain = dequantize(*round_to_int4(weight, seen.T @ seen)), dequantize(*quantize(weight, WeightFormat.INT4))
    assert (new @ (ours - weight).T).norm() < 0.5 * (new @ (plain - weight).T).norm() and not ours[0].any()


def test_dflash_runs_in_its_authors_package(tmp_path, trained):
    dflash = pytest.importorskip("dflash.model")
    target = write_target(tmp_path, layer_types=["linear_attention", "full_attention"] * 2)
    blocks, tokens, anchors = trained(algorithm="dflash", layers=2), random_prompt(40), [30, 3, 4]
    peer, report = dflash.DFlashDraftModel.from_pretrained(
        tmp_path / "drafter", dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"] and peer.target_layer_ids == [1, 2]
    for anchor, logits in zip(anchors, blocks(tokens, anchors)[0].chunk(3), strict=True):
        block = torch.tensor([[tokens[anchor]] + [peer.mask_token_id] * (peer.block_size - 1)])
        states = peer(
            position_ids=torch.arange(anchor + peer.block_size)[None],
            noise_embedding=target.model.embed_tokens(block),
            target_hidden=references.tapped(target, tokens[: anchor + 1], peer.target_layer_ids),
        )[0, 1:]
        torch.testing.assert_close(peer.compute_logits(states, target.lm_head), logits, atol=2e-3, rtol=0)


def test_additions_are_optional_and_a_newer_version_is_refused_by_name(tmp_path, trained):
    write_target(tmp_path)
    trained()
    for additions, complaint in [
        ({"format_version": 2}, "format_version 2, and this release reads up to 1; upgrade"),
        ({"format_version": 1, "calibration": [[1]]}, r"calibration = \[\[1\]\]"),
    ]:
        edit_json(tmp_path / "drafter/config.json", longstride=additions)
        with pytest.raises(LongstrideError, match=complaint):
            new_engine(tmp_path, speculative_algorithm="auto", speculative_draft_model_path=tmp_path / "drafter")
    edit_json(tmp_path / "drafter/config.json", longstride=None)
    for _, records, chain in rounds(with_drafter(tmp_path, tmp_path / "drafter")):
        assert chain.log_odds == records["logprob"].tolist()


def test_rows_of_a_quantised_head_are_picked_alike_on_one_rank_and_on_two(tmp_path):
    write_target(tmp_path)
    head = (stored := load_file(tmp_path / "model.safetensors")).pop("lm_head.weight")
    codes, scales = quantize(head, WeightFormat.INT8)
    save_file(stored | {"lm_head.weight": codes, "lm_head.weight_scale": scales}, tmp_path / "model.safetensors")
    weights = {"type": "int", "num_bits": 8, "strategy": "group", "group_size": 32}
    scheme = {"quant_method": "compressed-tensors", "format": "int-quantized"}
    edit_json(tmp_path / "config.json", quantization_config=scheme | {"config_groups": {"head": {"weights": weights}}})
    train(tmp_path, drafter := tmp_path / "drafter", draft_vocab_size=90, weight_format="int8")
    kept = load_file(drafter / "model.safetensors")["t2d"]
    expected = dequantize(codes, scales)[kept]

    alone = with_drafter(tmp_path, drafter)
    assert torch.equal(alone.runner.kernels.unpack(alone.speculator.drafter.head), expected)
    for rank, rows in enumerate([expected[:48], expected[48:]]):
        loader = Loader(alone.runner.kernels, alone.model.build.loader.checkpoint, parallel=ParallelState(rank, 2))
        share = loader.head_rows(loader.checkpoint, "lm_head", 203, 64, kept.nonzero()[:, 0])
        assert share.out_features == 48 and torch.equal(loader.kernels.unpack(share)[: len(rows)], rows)


def test_the_window_covers_all_but_the_longest_sequences(tmp_path):
    write_target(tmp_path, "llama", max_position_embeddings=512)
    lines = [json.dumps({"prompt": random_prompt(length, seed)}) for seed, length in enumerate([450] + [270] * 110)]
    (tmp_path / "prompts.jsonl").write_text("\n".join(lines))
    train(tmp_path, tmp_path / "drafter", max_tokens=3, epochs=0.1, held_out=2)
    assert json.loads((tmp_path / "drafter/config.json").read_text())["sliding_window"] == 320
