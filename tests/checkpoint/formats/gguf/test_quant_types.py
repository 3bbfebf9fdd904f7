"""Unpacking GGUF's blocks, compared with the gguf package's own dequantization."""

import gguf
import numpy as np
import pytest
import torch

from longstride.checkpoint.formats.gguf.quant_types import QUANT_TYPES
from longstride.kernels.weights import dequantize
from tests.checkpoint.formats.gguf.converter import quantize


@pytest.mark.parametrize("name", QUANT_TYPES)
def test_blocks_are_unpacked_without_loss(name):
    ggml_type = gguf.GGMLQuantizationType[name]
    quant_type = QUANT_TYPES[name]
    format = quant_type.format
    stored = quantize(torch.randn(5, 512).numpy() / 50, ggml_type)

    rows = quant_type.unpack(torch.from_numpy(stored))

    assert np.array_equal(dequantize(*rows, format).numpy(), gguf.dequantize(stored, ggml_type))
    assert [tensor.shape for tensor in rows if tensor is not None] == format.shapes(5, 512, quant_type.group_size(512))
    size_ratio = format.nbytes(5, 512, quant_type.group_size(512)) / stored.nbytes
    assert 1 <= size_ratio < 1.04

    single_block = quant_type.unpack(torch.from_numpy(stored[:1, : quant_type.block_bytes]))
    assert torch.equal(single_block.values, rows.values[:1, : quant_type.block_size // format.inputs_per_value])
