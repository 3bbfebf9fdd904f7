"""Describes a weight's format to block_decoder.cuh."""

from functools import cache
from typing import NamedTuple

import torch

from longstride.kernels.grids import point_ranks
from longstride.kernels.triton.gemm.packing import needs_lookup
from longstride.kernels.triton.gemm.planes import plane_constants
from longstride.kernels.weights import Weight, WeightFormat

_EXPONENT_BITS = {WeightFormat.FP8: 4, WeightFormat.NVFP4: 2}
_PLAIN_FORMATS = (WeightFormat.INT8, WeightFormat.INT6, WeightFormat.INT5, WeightFormat.INT4_AFFINE, WeightFormat.FP8)
_PAIR_BYTES = 4
_NUM_BANKS = 32
VARIANTS = {"TABLE_HALVES": 1, "TABLE_KIB": 32, "TABLE_TOKENS": 64, "FENCES": 1}


def has_decoder(format: WeightFormat) -> bool:
    return format in _PLAIN_FORMATS or format.has_sub_scales or format.has_mins or bool(format.codebook)


def decoder_constants(weight: Weight, tile_tokens: int) -> dict[str, int | str]:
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
        **_table_constants(format, tile_tokens),
    }


def _table_constants(format: WeightFormat, tile_tokens: int) -> dict[str, int | str]:
    """Describes the table of pair_table.cuh. Many tokens need the shared memory, and decode each weight less often."""
    has_few_tokens = tile_tokens <= VARIANTS["TABLE_TOKENS"]
    if not (format.has_grid or (needs_lookup(format) and has_few_tokens and VARIANTS["TABLE_HALVES"])):
        return {"TABLE_HALVES": 0, "TABLE_BYTES": 0, "TABLE_PAIRS": "0", "ENTRY_PAIRS": 1, "ROW_PAIRS": 1}

    num_entries, entry_pairs, pairs = _pair_table(format)
    row_pairs = VARIANTS["TABLE_KIB"] * 1024 // (num_entries * _PAIR_BYTES) if has_few_tokens else 0
    row_pairs = min(max(row_pairs, entry_pairs), _NUM_BANKS)
    return {
        "TABLE_HALVES": 2 if format.has_grid else VARIANTS["TABLE_HALVES"],
        "TABLE_BYTES": num_entries * row_pairs * _PAIR_BYTES,
        "TABLE_PAIRS": pairs,
        "ENTRY_PAIRS": entry_pairs,
        "ROW_PAIRS": row_pairs,
    }


class _PairTable(NamedTuple):
    num_entries: int
    entry_pairs: int
    source: str  # the pairs, as an initializer


@cache
def _pair_table(format: WeightFormat) -> _PairTable:
    """An entry is a grid's point with all its signs negative, or else a byte of two indices."""
    if format.has_grid:
        index_bytes = point_ranks(format.grid(torch.device("cpu")), format.bits).tolist()
    else:
        index_bytes = [[byte] for byte in range(256)]

    codes = [abs(entry) | (entry < 0) << 15 for entry in format.integer_codebook]
    pairs = [codes[byte & 15] | codes[byte >> 4] << 16 for entry in index_bytes for byte in entry]
    return _PairTable(len(index_bytes), len(index_bytes[0]), ",".join(map(hex, pairs)))
