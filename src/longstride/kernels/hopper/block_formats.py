"""Describes a weight's format to block_decoder.cuh."""

import torch

from longstride.kernels.triton.gemm.packing import needs_lookup
from longstride.kernels.weights import Weight, WeightFormat

_EXPONENT_BITS = {WeightFormat.FP8: 4, WeightFormat.NVFP4: 2}
_PLAIN_FORMATS = (WeightFormat.INT8, WeightFormat.INT6, WeightFormat.INT5, WeightFormat.INT4_AFFINE, WeightFormat.FP8)


def has_decoder(format: WeightFormat) -> bool:
    return format in _PLAIN_FORMATS or format.has_sub_scales or format.has_mins or bool(format.codebook)


def decoder_constants(weight: Weight) -> dict[str, int | str]:
    format = weight.format
    has_row_scales = format in _EXPONENT_BITS and weight.group_size == weight.in_features
    magnitudes = bytes(map(abs, format.integer_codebook)) if needs_lookup(format) else bytes(16)
    grid = format.grid(torch.device("cpu")).flatten().tolist() if format.has_grid else [0]
    return {
        "WEIGHT_BITS": format.bits,
        "EXPONENT_BITS": _EXPONENT_BITS.get(format, 0),
        "GROUP_SIZE": 0 if has_row_scales else weight.group_size,
        "NUM_SUB_SCALES": format.num_sub_scales,
        "HAS_SUB_BLOCKS": format.has_sub_blocks,
        "HAS_MINS": format.has_mins,
        "IS_AFFINE": format is WeightFormat.INT4_AFFINE,
        "HAS_GRID": format.has_grid,
        "GRID_BYTES": ",".join(map(str, grid)),
        "CODEBOOK_DIVISOR": round(1 / format.codebook_unit) if needs_lookup(format) else 1,
        **{f"CODEBOOK_{i}": int.from_bytes(magnitudes[4 * i : 4 * i + 4], "little") for i in range(4)},
    }
