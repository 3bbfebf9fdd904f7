"""Describes a weight's format to block_decoder.cuh."""

from functools import cache

import torch

from longstride.kernels.grids import point_ranks
from longstride.kernels.triton.gemm.packing import needs_lookup
from longstride.kernels.triton.gemm.planes import plane_constants
from longstride.kernels.weights import Weight, WeightFormat

_EXPONENT_BITS = {WeightFormat.FP8: 4, WeightFormat.NVFP4: 2}
_PLAIN_FORMATS = (WeightFormat.INT8, WeightFormat.INT6, WeightFormat.INT5, WeightFormat.INT4_AFFINE, WeightFormat.FP8)
_PAIR_BYTES = 4
_NUM_BANKS = 32
_MAX_TABLE_BYTES = 32 * 1024


def has_decoder(format: WeightFormat) -> bool:
    return format in _PLAIN_FORMATS or format.has_sub_scales or format.has_mins or bool(format.codebook)


def decoder_constants(weight: Weight) -> dict[str, int | str]:
    format = weight.format
    has_row_scales = format in _EXPONENT_BITS and weight.group_size == weight.in_features
    magnitudes = bytes(map(abs, format.integer_codebook)) if needs_lookup(format) else bytes(16)
    return {
        "WEIGHT_BITS": format.bits,
        "EXPONENT_BITS": _EXPONENT_BITS.get(format, 0),
        "GROUP_SIZE": 0 if has_row_scales else weight.group_size,
        "NUM_SUB_SCALES": format.num_sub_scales,
        "HAS_SUB_BLOCKS": format.has_sub_blocks,
        "HAS_MINS": format.has_mins,
        "IS_AFFINE": format is WeightFormat.INT4_AFFINE,
        "HAS_GRID": format.has_grid,
        "IS_LOOKED_UP": needs_lookup(format),
        "CODEBOOK_DIVISOR": round(1 / format.codebook_unit) if needs_lookup(format) else 1,
        **{f"CODEBOOK_{i}": int.from_bytes(magnitudes[4 * i : 4 * i + 4], "little") for i in range(4)},
        **plane_constants(format.bits),
        **_table_constants(format),
    }


@cache
def _table_constants(format: WeightFormat) -> dict[str, int | str]:
    """Describes the table of pair_table.cuh. An entry is a grid's point, all negative, or a byte of two indices."""
    if not needs_lookup(format):
        return {"TABLE_BYTES": 0, "TABLE_PAIRS": "0", "ENTRY_PAIRS": 1, "ROW_PAIRS": 1}

    entries = [[indices] for indices in range(256)]
    if format.has_grid:
        entries = point_ranks(format.grid(torch.device("cpu")), format.bits).tolist()
    codes = [abs(value) | (value < 0) << 15 for value in format.integer_codebook]
    pairs = [codes[indices & 15] | codes[indices >> 4] << 16 for entry in entries for indices in entry]

    row_pairs = min(_MAX_TABLE_BYTES // (len(entries) * _PAIR_BYTES), _NUM_BANKS)
    return {
        "TABLE_BYTES": len(entries) * row_pairs * _PAIR_BYTES,
        "TABLE_PAIRS": ",".join(map(hex, pairs)),
        "ENTRY_PAIRS": len(entries[0]),
        "ROW_PAIRS": row_pairs,
    }
