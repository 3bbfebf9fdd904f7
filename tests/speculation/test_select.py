"""Which drafter the options lead to, and which drafters and options are refused."""

import dataclasses
import json
from types import SimpleNamespace

import pytest
import torch

from benchmarks.shapes import SHAPES
from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.formats.dummy import DummyCheckpoint
from longstride.checkpoint.loader import Loader
from longstride.checkpoint.quantization import Quantization
from longstride.config.options import EngineOptions
from longstride.errors import LongstrideError
from longstride.kernels.ops.attention import AttentionMask
from longstride.kernels.weights import WeightFormat
from longstride.models import qwen3_5
from longstride.startup.rank_agreement import shared_settings
from tests.backends import ISAS, TRITON, new_kernels
from tests.checkpoints import edit_json, write_checkpoint
from tests.engines import new_engine
from tests.speculation.drafters import (
    BLOCK,
    SLIDING,
    TARGET_SETTINGS,
    add_tensors,
    write_drafter,
    write_target_and_drafter,
)


def build_speculator(folder, **options):
    return new_engine(folder, "reference", **{"speculative_algorithm": "auto"} | options).speculator


def chosen(folder, **options):
    """Returns the algorithm and the number of draft tokens that the options lead to."""
    drafter = build_speculator(folder, **options).drafter
    return drafter.algorithm, drafter.num_drafts


def test_without_a_draft_model_auto_takes_ngram(tmp_path):
    write_checkpoint(tmp_path, **TARGET_SETTINGS)
    assert chosen(tmp_path) == ("NGRAM", 15)
    assert chosen(tmp_path, speculative_algorithm="NEXTN", load_format="dummy") == ("NEXTN", 3)
    with pytest.raises(LongstrideError, match="no MTP layer"):
        chosen(tmp_path, speculative_algorithm="NEXTN")
    with pytest.raises(LongstrideError, match="needs a drafter"):
        chosen(tmp_path, speculative_algorithm="DFLASH")


def test_auto_prefers_the_mtp_layer_to_ngram(tmp_path):
    write_target_and_drafter(tmp_path, "nextn")
    vllm_config = '{"method": "qwen3_next_mtp", "num_speculative_tokens": 2}'
    assert chosen(tmp_path) == ("NEXTN", 3)
    assert chosen(tmp_path, speculative_config=vllm_config) == ("NEXTN", 2)
    assert chosen(tmp_path, speculative_algorithm="ngram", speculative_num_draft_tokens=4) == ("NGRAM", 3)
    assert build_speculator(tmp_path, speculative_algorithm="None") is None


def test_auto_prefers_a_given_drafter_to_the_mtp_layer(tmp_path):
    write_target_and_drafter(tmp_path, "nextn")
    drafter = tmp_path / "drafter"
    write_drafter(drafter, "dspark-rnn")
    vllm_config = {"method": "dspark", "model": str(drafter)}
    assert chosen(tmp_path, speculative_draft_model_path=drafter) == ("DSPARK", 5)
    assert chosen(tmp_path, speculative_config=vllm_config, speculative_num_steps=3) == ("DSPARK", 3)
    with pytest.raises(LongstrideError, match="NGRAM takes no drafter"):
        chosen(tmp_path, speculative_draft_model_path=drafter, speculative_algorithm="NGRAM")


def test_a_drafter_is_quantized_like_the_target_and_borrows_what_it_only_copies(tmp_path):
    target, _, options = write_target_and_drafter(tmp_path, "dspark-rnn")
    copies = {"embed_tokens.weight": target.model.embed_tokens.weight, "lm_head.weight": target.lm_head.weight}
    add_tensors(tmp_path / "drafter", copies)
    engine = new_engine(tmp_path, "reference", quantization="int8", speculative_draft_head="target", **options)
    drafter = engine.speculator.drafter.draft_model
    assert drafter.lm_head is engine.model.lm_head
    assert drafter.embedding is engine.model.embedding
    o_proj = drafter.layers[0].o_proj.weight
    assert drafter.fc.format is o_proj.format is drafter.markov_w2.format is WeightFormat.INT8

    copies["embed_tokens.weight"].data[BLOCK["mask_token_id"]] += 1  # a drafter may train only its mask
    add_tensors(tmp_path / "drafter", copies)
    engine = new_engine(tmp_path, "reference", **options)
    assert engine.speculator.drafter.draft_model.embedding is not engine.model.embedding


def test_an_mtp_layer_that_cannot_be_used_stops_only_those_who_asked_for_it(tmp_path, caplog):
    write_target_and_drafter(tmp_path, "nextn")
    add_tensors(tmp_path, {"mtp.fc.bias": torch.zeros(64)})
    engine = new_engine(tmp_path, "reference", speculative_algorithm="auto")
    assert engine.speculator.drafter.algorithm == "NGRAM"
    assert len(engine.runner.cache.kv) == 1
    assert "mtp.fc.bias is not used" in caplog.text
    with pytest.raises(LongstrideError, match=r"mtp\.fc\.bias is not used"):
        chosen(tmp_path, speculative_algorithm="NEXTN")


def test_sliding_layers_default_as_in_qwen3_and_an_unknown_key_is_reported(tmp_path, caplog):
    _, _, options = write_target_and_drafter(tmp_path, "dflash-early")
    sliding = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
    edit_json(tmp_path / "drafter" / "config.json", **sliding, dflash_config=BLOCK | {"novelty": 3})
    layers = new_engine(tmp_path, "reference", **options).speculator.drafter.draft_model.layers
    assert [layer.mask for layer in layers[::2]] == [
        AttentionMask(causal=False),
        AttentionMask(causal=True, sliding_window=9),
    ]
    assert "dflash_config.novelty" in caplog.text


@pytest.mark.parametrize("backend", [*ISAS[:1], TRITON])
def test_verifying_a_block_of_16_at_the_9b_shape_takes_under_32_mb_a_request(backend):
    kernels = new_kernels(backend, torch.bfloat16)
    loader = Loader(kernels, DummyCheckpoint(Quantization()), is_dry_run=True)
    spec = qwen3_5.build(ModelConfig(SHAPES["Qwen3.5-9B"]), loader).cache_spec
    plain_bytes = spec.slot_bytes()
    drafting_bytes = dataclasses.replace(spec, max_drafts=15).slot_bytes()
    assert 0 < drafting_bytes - plain_bytes < 32e6 < plain_bytes


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_size": 128}, "hidden_size is 128 and the target's 64"),
        ({"vocab_size": 151_936}, "vocab_size is 151936 and the target's 203"),
        ({"num_target_layers": 32}, "num_target_layers is 32 and the target's 3"),
        ({"dflash_config": BLOCK | {"target_layer_ids": [1, 3]}}, r"layers \[1, 3\] and the target has 3"),
        (
            {"dflash_config": BLOCK | {"target_layer_ids": [1]}},
            r"drafter's tensor fc.weight is \[64, 128\]",
        ),
        ({"dflash_config": BLOCK | {"mask_token_id": 203}}, "mask_token_id is 203 and the target has 203"),
        ({"dflash_config": {"target_layer_ids": [0, 1]}}, "drafter's config.json lacks mask_token_id"),
        ({"dflash_config": BLOCK | {"output_multiplier": 0.5}}, "output_multiplier = 0.5, where Longstride needs 1"),
        ({"dflash_config": BLOCK | {"attention_sink_bias": True}}, "attention_sink_bias = True"),
        ({"dflash_config": BLOCK | {"projector_type": "domino"}}, "projector_type = 'domino'"),
        ({"dflash_config": BLOCK | {"attention_value_scale": 0.5}}, "attention_value_scale = 0.5"),
        ({"block_size": 300}, "block_size = 300.*from 2 to 64"),
        (SLIDING | {"use_sliding_window": False}, "use_sliding_window = False"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping = 30.0"),
        ({"architectures": ["Eagle3DraftModel"]}, "Eagle3DraftModel.*DFlashDraftModel"),
        ({"speculators_model_type": "eagle3"}, "speculators_model_type = 'eagle3'"),
        ({"layer_types": ["sliding_attention"] * 2}, "lacks sliding_window"),
        ({"num_hidden_layers": 1}, r"layers\.1\..* is not used"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused_with_both_values(tmp_path, changes, cause):
    _, _, options = write_target_and_drafter(tmp_path, "dflash-early")
    edit_json(tmp_path / "drafter" / "config.json", **changes)
    with pytest.raises(LongstrideError, match=cause):
        chosen(tmp_path, **options)


def test_a_side_file_or_a_vocabulary_map_that_would_be_misread_is_refused(tmp_path):
    _, tensors, options = write_target_and_drafter(tmp_path, "speculators-dflash")
    add_tensors(tmp_path / "drafter", {"d2t": tensors["d2t"] + 200})
    with pytest.raises(LongstrideError, match="d2t"):
        chosen(tmp_path, **options)
    torch.save(torch.zeros(64), tmp_path / "drafter" / "mask_embedding.pt")
    with pytest.raises(LongstrideError, match=r"mask_embedding\.pt"):
        chosen(tmp_path, **options)


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"speculative_eagle_topk": 4}, "--speculative-eagle-topk 4 asks for a tree"),
        ({"speculative_num_steps": 5, "speculative_num_draft_tokens": 8}, "describe no chain"),
        ({"speculative_num_draft_tokens": 1}, "from 2 to 64"),
        ({"speculative_dflash_block_size": 65}, "from 2 to 64"),
        ({"speculative_num_steps": 64}, "--speculative-num-steps must be below 64"),
        ({"speculative_config": {"model": {"a": 1}}}, "--speculative-draft-model-path must be a string"),
        ({"speculative_algorithm": "EAGLE3"}, "NEXTN, not 'EAGLE3'"),
        ({"speculative_config": "{method: mtp}"}, "not JSON"),
        ({"speculative_config": {"method": "mtp"}, "speculative_algorithm": "NGRAM"}, "contradicts --speculative-algo"),
        ({"speculative_config": json.dumps({"speculative_token_tree": "[(0,)]"})}, "speculative_token_tree"),
    ],
)
def test_a_setting_that_is_no_chain_is_refused_by_name(keywords, cause):
    with pytest.raises(LongstrideError, match=cause):
        EngineOptions.from_keywords(keywords)


def test_sglangs_launch_line_for_mtp_is_a_chain():
    line = {"speculative_algo": "NEXTN", "speculative_num_steps": 3, "speculative_eagle_topk": 1}
    assert EngineOptions.from_keywords(line | {"speculative_num_draft_tokens": 4}).num_drafts == 3


def test_mixed_proposals_are_as_long_as_matches_unless_a_width_is_given(tmp_path):
    _, _, options = write_target_and_drafter(tmp_path, "nextn")
    for flags, max_drafts in [({}, 15), ({"speculative_num_steps": 2}, 2), ({"speculative_mix": "none"}, 3)]:
        engine = new_engine(tmp_path, "reference", max_running_requests=24, **options, **flags)
        assert engine.model.cache_spec.max_drafts == max_drafts
        assert engine.capacity.draft_tiers[-1] == 24


def test_ranks_compare_both_widths_of_a_drafter():
    options = EngineOptions()
    kernels = new_kernels("reference", torch.float32)
    descriptions = set()
    for num_drafts, max_drafts in [(3, 15), (15, 15), (3, 3)]:
        drafter = SimpleNamespace(algorithm="NEXTN", num_drafts=num_drafts, max_drafts=max_drafts)
        descriptions.add(shared_settings(options, kernels, SimpleNamespace(values={}), drafter)["drafter"])
    assert len(descriptions) == 3
