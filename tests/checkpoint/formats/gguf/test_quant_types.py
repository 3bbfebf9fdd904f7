"""Unpacking GGUF's blocks, compared with the gguf package's own dequantization."""

import gguf
import numpy as np
import pytest
import torch

from longstride.checkpoint.formats.gguf.quant_types import QUANT_TYPES
from longstride.kernels.weights import dequantize
from tests.checkpoint.formats.gguf.converter import quantize

# The bytes in memory for each byte in the file, where that is not 1.
SIZE_RATIOS = {"Q5_0": 1.18, "Q4_1": 1.1, "Q5_1": 1.083, "Q4_K": 1.028, "Q5_K": 1.023, "Q3_K": 1.036}
SIZE_RATIOS |= {"IQ4_NL": 1.056, "IQ4_XS": 1.015, "IQ3_S": 1.255, "IQ3_XXS": 1.408}
SIZE_RATIOS |= {"IQ2_S": 1.39, "IQ2_XS": 1.541, "IQ2_XXS": 1.727}


@pytest.mark.parametrize("name", QUANT_TYPES)
def test_blocks_are_unpacked_without_loss(name):
    ggml_type = gguf.GGMLQuantizationType[name]
    quant_type = QUANT_TYPES[name]
    format = quant_type.format
    stored = quantize(torch.randn(5, 512).numpy() / 50, ggml_type)

    rows = quant_type.unpack(torch.from_numpy(stored))

    assert np.array_equal(dequantize(*rows, format).numpy(), gguf.dequantize(stored, ggml_type))
    assert [tensor.shape for tensor in rows if tensor is not None] == format.shapes(5, 512, quant_type.block_size)
    size_ratio = format.nbytes(5, 512, quant_type.block_size) / stored.nbytes
    assert size_ratio == pytest.approx(SIZE_RATIOS.get(name, 1), abs=0.005)

    single_block = quant_type.unpack(torch.from_numpy(stored[:1, : quant_type.block_bytes]))
    assert torch.equal(single_block.values, rows.values[:1, : quant_type.block_size])
