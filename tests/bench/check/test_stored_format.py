"""`longstride check` compares our decoding of quantized weights with the format's own package."""

import sys

import pytest
import torch

from longstride.bench.check.stored_format import check_stored_format
from longstride.checkpoint.formats.gguf.quant_types import QuantType
from longstride.checkpoint.quantization.scheme import BitPacking
from longstride.checkpoint.source import ModelSource
from tests.checkpoint.formats.gguf.cases import QUANTIZED_MODELS
from tests.checkpoint.formats.gguf.converter import write_pair
from tests.checkpoint.quantization.single_weights import FP8_PER_TENSOR, INT4_ASYM, MXFP4, MXFP4_BLOCKS, store_weights
from tests.checkpoint.quantization.writers import (
    auto_round,
    awq,
    compressed_tensors,
    fp8_blocks,
    gptq,
    modelopt_fp8,
    modelopt_nvfp4,
    nvfp4,
)

FP8_BLOCKS = compressed_tensors("float-quantized", "FP8_BLOCK")


def as_in_deepseek(tensors):
    return {"weight": tensors["weight_packed"].view(torch.int8), "scale": tensors["weight_scale"]}


OTHER_METHODS = [
    modelopt_nvfp4(),
    modelopt_fp8(),
    fp8_blocks(32),
    FP8_PER_TENSOR.with_config({"quant_method": "fp8"}),
    MXFP4_BLOCKS,
    MXFP4.with_tensors(as_in_deepseek).with_config(fp8_blocks().config | {"expert_dtype": "fp4"}),
]


@pytest.mark.parametrize("writer", [INT4_ASYM, FP8_PER_TENSOR, FP8_BLOCKS, MXFP4, nvfp4(), *OTHER_METHODS])
def test_each_scheme_matches_compressed_tensors(tmp_path, writer):
    checkpoint, _ = store_weights(tmp_path, {"a": writer, "b": writer, "c": None})

    finding = check_stored_format(checkpoint)

    assert finding.status == "ok"
    assert finding.detail == "2 matrices are decoded as by compressed-tensors"


@pytest.mark.parametrize(
    "writer",
    [
        gptq(4, 256, desc_act=True),
        gptq(8, -1, v1=False),
        gptq(sym=True, v1=False, checkpoint_format=None),
        awq(),
        auto_round("auto_round:auto_gptq", bits=2),
        auto_round("auto_round"),
        auto_round("auto_round:auto_awq"),
    ],
)
def test_each_integer_layout_matches_auto_round_until_it_is_decoded_wrongly(tmp_path, monkeypatch, writer):
    checkpoint, _ = store_weights(tmp_path, {"a": writer, "b": None})
    assert check_stored_format(checkpoint).detail == "1 matrices are decoded as by auto-round"

    unpack = BitPacking.unpack
    monkeypatch.setattr(BitPacking, "unpack", lambda self, packed: unpack(self, packed.flip(1)))
    assert check_stored_format(checkpoint).status == "FAILED"


def test_swapped_nibbles_are_caught_among_mixed_schemes(tmp_path, monkeypatch):
    writers = {"a": FP8_PER_TENSOR, "b": nvfp4()}
    groups = {
        module: writer.config["config_groups"]["group_0"] | {"format": writer.config["format"]}
        for module, writer in writers.items()
    }
    config = {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups}
    checkpoint, _ = store_weights(tmp_path, writers, config=config)
    assert check_stored_format(checkpoint).status == "ok"

    unpack = BitPacking.unpack
    monkeypatch.setattr(BitPacking, "unpack", lambda self, packed: unpack(self, packed << 4 | packed >> 4))
    finding = check_stored_format(checkpoint)

    assert finding.status == "FAILED"
    assert "1 of 2" in finding.detail
    assert "b.weight" in finding.detail


def test_without_compressed_tensors_the_check_is_skipped(tmp_path, monkeypatch):
    checkpoint, _ = store_weights(tmp_path, {"a": MXFP4})
    monkeypatch.setitem(sys.modules, "compressed_tensors", None)

    assert "pip install compressed-tensors" in check_stored_format(checkpoint).detail


@pytest.mark.parametrize("name", ["llama", "qwen3.5-small-blocks"])
def test_a_gguf_file_matches_the_gguf_package_until_it_is_decoded_wrongly(tmp_path, monkeypatch, name):
    case = QUANTIZED_MODELS[name]
    _, file = write_pair(tmp_path, case.family, case.types, sizes=case.sizes)
    checkpoint = ModelSource(file).gguf.open_checkpoint()
    assert check_stored_format(checkpoint).status == "ok"

    unpack = QuantType.unpack

    def unpack_wrongly(quant_type, stored):
        block = unpack(quant_type, stored)
        return block._replace(scales=block.scales * 1.002)

    monkeypatch.setattr(QuantType, "unpack", unpack_wrongly)
    assert check_stored_format(checkpoint).status == "FAILED"
