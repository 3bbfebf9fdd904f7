"""A weight in any published scheme reaches a back end exactly."""

import copy
import json
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import save_file

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import open_checkpoint
from longstride.checkpoint.source import ModelSource
from tests.checkpoint.quantization.single_weights import MXFP4_BLOCKS

pytest.importorskip("compressed_tensors")  # `-m gpu` runs where only the engine's own packages are installed

from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32

from longstride.checkpoint.formats.safetensors import reader
from tests.backends import TRITON
from tests.checkpoint.quantization.single_weights import (
    FP8_PER_TENSOR,
    IN_FEATURES,
    INT4_ASYM,
    INT4_IN_BYTES,
    INT4_SYM,
    MXFP4,
    OUT_FEATURES,
    load_linear,
    load_three_experts,
    new_loader,
    store_weights,
    unpack,
)
from tests.checkpoint.quantization.writers import (
    Writer,
    auto_round,
    awq,
    compressed_tensors,
    fp8_blocks,
    gptq,
    modelopt_fp8,
)


class Case(NamedTuple):
    """A scheme, and the format and group size in which it must be held."""

    writer: Writer
    format: str
    group_size: int


def with_actorder(writer):
    """Writes as compressed-tensors did until it dropped the option: each column keeps its place and names its group."""

    def write(weight):
        tensors, floats = writer.write(weight)
        permutation = torch.randperm(weight.shape[1])
        codes = unpack_from_int32(tensors["weight_packed"], 4, weight.shape)
        tensors["weight_packed"] = pack_to_int32(codes[:, permutation], 4)
        tensors["weight_g_idx"] = (permutation // 128).int()
        return tensors, floats[:, permutation]

    config = copy.deepcopy(writer.config)
    config["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    return Writer(config, write)


def subtract_ones_from_whole_words(tensors):
    """Converts v2 zero points to v1 as GPTQModel does."""
    return tensors | {"qzeros": tensors["qzeros"] - 0x11111111}


def to_scalar_scale(tensors):
    return tensors | {"weight_scale": tensors["weight_scale"][0]}


GPTQ_WITH_BORROWS = gptq(v1=False).with_tensors(subtract_ones_from_whole_words).with_config(gptq().config)
AWQ_WITH_OLD_KEYS = awq(96).with_config({"w_bit": 4, "q_group_size": 96, "zero_point": True})
INT8_PER_TENSOR_ASYM = compressed_tensors("int-quantized", "W8A8", strategy="tensor", symmetric=False)
FP8_SCALAR_SCALE = FP8_PER_TENSOR.with_tensors(to_scalar_scale).with_config({"quant_method": "fp8"})

SCHEMES = {
    "gptq": Case(gptq(), "int4-zeros", 32),
    "gptq-v2": Case(gptq(4, 64, v1=False), "int4-zeros", 64),
    "gptq-zeros-that-borrow": Case(GPTQ_WITH_BORROWS, "int4-zeros", 32),
    "gptq-sym": Case(gptq(4, 128, sym=True), "int4", 128),
    "gptq-sym-as-qwen-stores-it": Case(gptq(sym=True, v1=False, checkpoint_format=None), "int4", 32),
    "gptq-2-bits": Case(gptq(2), "int4-zeros", 32),
    "gptq-8-bits": Case(gptq(8, 128), "int8-zeros", 128),
    "gptq-8-bits-sym-per-channel": Case(gptq(8, -1, sym=True), "int8", 128),
    "gptq-last-group-short": Case(gptq(4, 256), "int4-zeros", 128),
    "gptq-desc-act": Case(gptq(4, 64, desc_act=True), "int4-zeros", 64),
    "gptq-desc-act-last-group-short": Case(gptq(4, 256, sym=True, desc_act=True), "int4", 128),
    "awq": Case(awq(128), "int4-zeros", 128),
    "awq-old-keys": Case(AWQ_WITH_OLD_KEYS, "int4-zeros", 32),
    "auto-round": Case(auto_round("auto_round"), "int4-zeros", 32),
    "auto-round-gptq": Case(auto_round("auto_round:auto_gptq"), "int4-zeros", 32),
    "auto-round-gptq-sym": Case(auto_round("auto_round:auto_gptq", 8, sym=True), "int8", 32),
    "auto-round-gptqmodel": Case(auto_round("auto_round:gptqmodel", 8), "int8-zeros", 32),
    "auto-round-awq": Case(auto_round("auto_round:auto_awq", group_size=64), "int4-zeros", 64),
    "auto-round-awq-sym": Case(auto_round("auto_round:auto_awq", sym=True), "int4", 32),
    "packed": Case(INT4_SYM, "int4", 128),
    "packed-asym": Case(compressed_tensors("pack-quantized", "W4A16_ASYM", group_size=32), "int4-zeros", 32),
    "packed-actorder": Case(with_actorder(INT4_ASYM), "int4-zeros", 128),
    "packed-8-bits-asym": Case(compressed_tensors("pack-quantized", "W8A16", symmetric=False), "int8-zeros", 128),
    "int-per-channel": Case(compressed_tensors("int-quantized", "W8A8"), "int8", 128),
    "int-per-tensor-asym": Case(INT8_PER_TENSOR_ASYM, "int8-zeros", 128),
    "int-4-bits-in-bytes": Case(INT4_IN_BYTES, "int4", 128),
    "float-per-tensor": Case(FP8_PER_TENSOR, "fp8", IN_FEATURES),
    "float-per-channel": Case(compressed_tensors("float-quantized", "FP8_DYNAMIC", torch.float32), "fp8", IN_FEATURES),
    "float-blocks": Case(compressed_tensors("float-quantized", "FP8_BLOCK"), "fp8-w8a8", 128),
    "fp8-per-tensor": Case(FP8_SCALAR_SCALE, "fp8", IN_FEATURES),
    "fp8-blocks": Case(fp8_blocks(), "fp8-w8a8", 128),
    "fp8-blocks-float32": Case(fp8_blocks(256, torch.float32), "fp8-w8a8", 128),
    "fp8-blocks-e8m0": Case(fp8_blocks(32, torch.float8_e8m0fnu), "fp8-w8a8", 32),
    "modelopt-fp8": Case(modelopt_fp8(), "fp8", IN_FEATURES),
    "mxfp4-packed": Case(MXFP4, "mxfp4", 32),
    "mxfp4-blocks": Case(MXFP4_BLOCKS, "mxfp4", 32),
}


@pytest.fixture
def uneven_blocks(monkeypatch):
    """Reads rows in blocks that begin inside packed words and inside the blocks that share a scale."""
    blocks = [slice(0, 13), slice(13, 130), slice(130, OUT_FEATURES)]
    monkeypatch.setattr(reader, "split_rows", lambda *args: blocks)
    monkeypatch.setattr(reader._SafetensorsReader, "_count_matrices_per_block", lambda self, block_numel: 1)


@pytest.mark.parametrize("backend", ["reference", "cpu", TRITON])
@pytest.mark.parametrize("case", SCHEMES.values(), ids=SCHEMES)
def test_a_matrix_is_repacked_exactly(tmp_path, uneven_blocks, backend, case):
    checkpoint, [floats] = store_weights(tmp_path, {"a": case.writer})
    loader = new_loader(checkpoint, backend, quantization="int8")

    weight = load_linear(loader)
    loader.checkpoint.check_all_used()

    assert weight.format.value == case.format
    assert weight.group_size == case.group_size
    assert torch.equal(unpack(loader, weight), floats)
    assert torch.equal(checkpoint.read_dequantized("a.weight", floats.shape), floats)

    dry_loader = new_loader(checkpoint, backend, quantization="int8", is_dry_run=True)
    load_linear(dry_loader)
    if backend != "reference":  # which does not pack its weights
        assert dry_loader.nbytes == pytest.approx(weight.nbytes, rel=0.02)


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("case", SCHEMES.values(), ids=SCHEMES)
def test_experts_are_repacked_exactly(tmp_path, case, is_fused):
    modules = ["all"] if is_fused else ["0", "1", "2"]
    shape = (3, 32, IN_FEATURES) if is_fused else (32, IN_FEATURES)
    checkpoint, floats = store_weights(tmp_path, dict.fromkeys(modules, case.writer), shape=shape)
    loader = new_loader(checkpoint)

    weight = loader.experts([f"{module}.weight" for module in modules], 3, 32, IN_FEATURES)
    loader.checkpoint.check_all_used()

    assert weight.format.value == case.format
    assert torch.equal(unpack(loader, weight), torch.cat(floats).view(-1, IN_FEATURES))


def test_block_fp8_does_not_round_the_activations_of_a_float32_model(tmp_path):
    checkpoint, _ = store_weights(tmp_path, {"a": fp8_blocks()})
    weight = load_linear(new_loader(checkpoint, dtype=torch.float32))
    assert weight.format.value == "fp8"


def mixed_gptq_config(*writers):
    overrides = {f"+:{index}": writer.config for index, writer in enumerate(writers)}
    return writers[0].config | {"dynamic": overrides}


def test_only_neighbours_that_are_stored_alike_are_merged(tmp_path):
    first_order = gptq(desc_act=True, seed=1)
    second_order = gptq(desc_act=True, seed=2)
    int8 = gptq(8, 128, sym=True)
    writers = {"a": first_order, "b": first_order, "c": second_order, "d": int8, "e": None, "f": None}
    checkpoint, floats = store_weights(tmp_path, writers, config=mixed_gptq_config(first_order, int8))
    loader = new_loader(checkpoint)

    merged = loader.merged_linears(dict.fromkeys(writers, OUT_FEATURES), IN_FEATURES)

    weights = [weight for weight, _ in merged]
    assert [weight.format.value for weight in weights] == ["int4-zeros", "int4-zeros", "int8", "bfloat16"]
    assert [len(output_sizes) for _, output_sizes in merged] == [2, 1, 1, 2]
    assert torch.equal(torch.cat([unpack(loader, weight) for weight in weights]), torch.cat(floats))


def test_experts_in_different_formats_are_widened_to_a_common_one_without_loss(tmp_path, caplog):
    writers = {"a": gptq(4, 64), "b": gptq(4, 128, sym=True), "c": None}
    checkpoint, floats = store_weights(tmp_path, writers, config=mixed_gptq_config(writers["a"], writers["b"]))
    loader = new_loader(checkpoint, quantization="int8")

    weight = load_three_experts(loader)

    assert weight.format.value == "int8-zeros"
    assert weight.group_size == 32
    assert not caplog.text
    first, second, rounded_while_loading = unpack(loader, weight).chunk(3)
    assert torch.equal(first, floats[0])
    assert torch.equal(second, floats[1])
    assert torch.allclose(rounded_while_loading, floats[2], atol=0.002)


@pytest.mark.parametrize(
    "writers",
    [
        {"a": gptq(desc_act=True), "b": gptq(desc_act=True)},
        {"a": gptq(group_size=16), "b": gptq(group_size=16)},
    ],
)
def test_parts_with_no_common_format_are_dequantized_with_a_warning(tmp_path, caplog, writers):
    checkpoint, floats = store_weights(tmp_path, writers)
    loader = new_loader(checkpoint, dtype=torch.float32, quantization="int4")

    weight = loader.linear(dict.fromkeys(writers, OUT_FEATURES), IN_FEATURES, gated=True)

    assert weight.format.value == "float32"
    assert torch.equal(unpack(loader, weight), torch.cat(floats))
    assert "a.weight" in caplog.text
    assert "float32" in caplog.text


def test_experts_with_no_common_format_are_planned_as_the_floats_that_they_become(tmp_path, caplog):
    checkpoint, floats = store_weights(tmp_path, {"0": gptq(), "1": None, "2": gptq()})
    loaders = [new_loader(checkpoint, "cpu", dtype=torch.float32, is_dry_run=is_dry) for is_dry in (True, False)]

    _, weight = (loader.experts([f"{i}.weight" for i in range(3)], 3, OUT_FEATURES, IN_FEATURES) for loader in loaders)

    assert torch.equal(unpack(loaders[1], weight), torch.cat(floats))
    assert loaders[0].nbytes == weight.nbytes
    assert "0.weight has parts that share no packed format" in caplog.text


def test_int4_rounds_with_care_the_columns_that_a_sibling_keeps_small(tmp_path):
    tensors = {f"{module}.weight": torch.randn(160, 64) for module in ("q_proj", "k_proj", "v_proj", "o_proj")}
    tensors["v_proj.weight"][:, 5::32] /= 10
    save_file(tensors, tmp_path / "model.safetensors")
    loader = new_loader(open_checkpoint(ModelSource(tmp_path), ModelConfig({}), "auto"), quantization="int4")

    def relative_error(module):
        errors = unpack(loader, loader.linear({module: 160}, 64)) - tensors[f"{module}.weight"]
        return errors[:, 5::32].std() / errors.std()

    assert relative_error("k_proj") < 0.5
    assert relative_error("o_proj") > 0.8


def test_a_gate_and_an_up_projection_of_two_formats_each_keep_their_own(tmp_path):
    checkpoint, _ = store_weights(tmp_path, {"a": fp8_blocks(), "b": None})
    loader = new_loader(checkpoint, dtype=torch.float32, quantization="int4")

    weight = loader.linear(dict.fromkeys("ab", OUT_FEATURES), IN_FEATURES, gated=True)

    assert [half.format.value for half in weight.halves] == ["fp8", "int4-affine"]


@pytest.mark.parametrize(("file", "writer"), [("quantize_config.json", gptq()), ("quant_config.json", awq())])
def test_the_settings_may_be_in_a_file_of_their_own_without_a_quant_method(tmp_path, file, writer):
    settings = dict(writer.config)
    del settings["quant_method"]
    (tmp_path / file).write_text(json.dumps(settings))

    checkpoint, [floats] = store_weights(tmp_path, {"a": writer}, config={})

    assert torch.equal(checkpoint.read_dequantized("a.weight", floats.shape), floats)


def test_a_bias_of_zeros_beside_gptq_tensors_may_go_unused(tmp_path):
    def add_bias(tensors):
        tensors["a.bias"] = torch.zeros(OUT_FEATURES)

    checkpoint, [floats] = store_weights(tmp_path, {"a": gptq()}, edit=add_bias)

    assert torch.equal(checkpoint.read_dequantized("a.weight", floats.shape), floats)
    checkpoint.check_all_used()
