"""Unpacks GGUF's quantized blocks into what `Kernels.pack` takes. No weight changes.

Each `_unpack_*` function takes bytes of [rows, blocks, block_bytes]. Its docstring lists a block's fields in order,
with ggml's names for them and their sizes in bytes.
"""

import re
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from longstride.checkpoint.weights.pack_spec import RowBlock
from longstride.kernels.weights import WeightFormat

SUPPORTED_TYPES_ADVICE = "use a Q4_K_M, Q5_K_M, Q6_K, Q8_0, IQ4_XS, MXFP4, F16 or BF16 file"
# Files that are named for one of these types hold tensors that `QUANT_TYPES` lacks, so they are not downloaded.
UNSUPPORTED_FILE_TYPES = re.compile(r"(UD-)?(IQ1|TQ\d|Q1_|Q2_0)\w*", re.IGNORECASE)
_E4M3_NAN = 0x7F


class QuantType(NamedTuple):
    format: WeightFormat  # in which Longstride holds it
    block_size: int  # the weights in a block, which becomes one group of the format unless that is a whole row
    block_bytes: int
    unpack_blocks: Callable[[Tensor], RowBlock]

    def group_size(self, in_features: int) -> int:
        return in_features if self.format is WeightFormat.NVFP4 else self.block_size

    def unpack(self, stored: Tensor) -> RowBlock:
        """Unpacks bytes of [rows, row_bytes]."""
        num_rows = len(stored)
        values, scales, factors = self.unpack_blocks(stored.view(num_rows, -1, self.block_bytes))
        assert scales is not None

        in_features = stored.shape[1] // self.block_bytes * self.block_size
        shapes = self.format.shapes(num_rows, in_features, self.group_size(in_features))
        values = values.view(self.format.dtype).reshape(shapes[0])
        if factors is not None:
            factors = factors.view(torch.int8).reshape(shapes[2])
        return RowBlock(values, scales.squeeze(2), factors)


def _unpack_bits(packed: Tensor, bits: int, chunk_bytes: int) -> Tensor:
    """Unpacks to one byte a weight.

    A chunk of n bytes holds n weights in its bytes' lowest `bits`, the next n in the bits above those, and so on.
    """
    num_rows, num_blocks, _ = packed.shape
    words = packed.clone(memory_format=torch.contiguous_format).view(torch.int32)  # far quicker than bytes
    mask = (2**bits - 1) * 0x01010101

    planes = []
    for shift in range(0, 8, bits):
        plane = (words >> shift).bitwise_and_(mask)
        planes.append(plane.view(num_rows, num_blocks, -1, chunk_bytes // 4))
    return torch.stack(planes, 3).flatten(2).view(torch.uint8)


def _as_float16(packed: Tensor) -> Tensor:
    return packed.contiguous().view(torch.float16)


def _unpack_in_order(packed: Tensor, bits: int) -> Tensor:
    """Unpacks to one byte a field, where each byte holds consecutive fields from its lowest bits up."""
    return _look_up(_byte_fields(bits), packed)


@cache
def _byte_fields(bits: int) -> Tensor:
    shifts = torch.arange(0, 8, bits, device="cpu")
    fields: Tensor = torch.arange(256, device="cpu")[:, None] >> shifts & (2**bits - 1)
    return fields.byte()


def _look_up(table: Tensor, indices: Tensor) -> Tensor:
    """Replaces each index of [rows, blocks, n] by that row of a table, which has 1, 2, 4 or 8 bytes."""
    word_dtype = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[table.shape[1]]
    words = table.to(indices.device).view(word_dtype).flatten()  # far quicker than rows of bytes
    return words.index_select(0, indices.int().flatten()).view(torch.uint8).view(*indices.shape[:2], -1)


def _unpack_4_bits(qs: Tensor) -> Tensor:
    return _unpack_bits(qs, bits=4, chunk_bytes=16)


def _unpack_5_bits(qh: Tensor, qs: Tensor) -> Tensor:
    return _unpack_4_bits(qs).add_(_unpack_in_order(qh, bits=1), alpha=16)


def _split_fields(blocks: Tensor, *field_bytes: int) -> tuple[Tensor, ...]:
    return blocks.split_with_sizes(field_bytes, dim=2)


def _unpack_q8_0(blocks: Tensor) -> RowBlock:
    """d (2), qs (32)."""
    d, qs = _split_fields(blocks, 2, 32)
    return RowBlock(qs, _as_float16(d))


def _unpack_q4_0(blocks: Tensor) -> RowBlock:
    """d (2), qs (16)."""
    d, qs = _split_fields(blocks, 2, 16)
    return RowBlock(_unpack_4_bits(qs).sub_(8), _as_float16(d))


def _unpack_q5_0(blocks: Tensor) -> RowBlock:
    """d (2), qh (4), qs (16)."""
    d, qh, qs = _split_fields(blocks, 2, 4, 16)
    return RowBlock(_unpack_5_bits(qh, qs).sub_(16), _as_float16(d))


def _unpack_q4_1(blocks: Tensor) -> RowBlock:
    """d and m (4), qs (16)."""
    dm, qs = _split_fields(blocks, 4, 16)
    return RowBlock(_unpack_4_bits(qs), _as_float16(dm))


def _unpack_q5_1(blocks: Tensor) -> RowBlock:
    """d and m (4), qh (4), qs (16)."""
    dm, qh, qs = _split_fields(blocks, 4, 4, 16)
    return RowBlock(_unpack_5_bits(qh, qs), _as_float16(dm))


def _unpack_q4_k(blocks: Tensor) -> RowBlock:
    """d and dmin (4), scales (12), qs (128)."""
    dm, scales, qs = _split_fields(blocks, 4, 12, 128)
    codes = _unpack_bits(qs, bits=4, chunk_bytes=32)
    return RowBlock(codes, _unpack_k_scales(dm), _unpack_k_factors(scales))


def _unpack_q5_k(blocks: Tensor) -> RowBlock:
    """d and dmin (4), scales (12), qh (32), qs (128)."""
    dm, scales, qh, qs = _split_fields(blocks, 4, 12, 32, 128)
    codes = _unpack_bits(qs, bits=4, chunk_bytes=32)
    codes.add_(_unpack_bits(qh, bits=1, chunk_bytes=32), alpha=16)
    return RowBlock(codes, _unpack_k_scales(dm), _unpack_k_factors(scales))


def _unpack_k_scales(dm: Tensor) -> Tensor:
    """ggml subtracts the minimum, and our formats add it, so its scale changes sign."""
    scales = _as_float16(dm)
    return scales * scales.new_tensor([1, -1])


def _unpack_k_factors(packed: Tensor) -> Tensor:
    """Unpacks eight pairs of 6-bit factors from twelve bytes.

    The first eight bytes hold the first four pairs. The last four pairs have their low bits in the other four bytes,
    and their two high bits above the first pairs.
    """
    first_bytes, last_bytes = _split_fields(packed, 8, 4)
    first_factors = first_bytes & 0x3F
    high_bits = first_bytes >> 6
    last_factors = _unpack_bits(last_bytes, bits=4, chunk_bytes=4) | (high_bits << 4)

    # Each half holds four scales and then four minima.
    pairs = [torch.unflatten(half, 2, (2, 4)).mT for half in (first_factors, last_factors)]
    return torch.cat(pairs, 2)


def _unpack_q6_k(blocks: Tensor) -> RowBlock:
    """ql (128), qh (64), scales (16), d (2)."""
    ql, qh, scales, d = _split_fields(blocks, 128, 64, 16, 2)
    codes = _unpack_bits(ql, bits=4, chunk_bytes=64)
    codes.add_(_unpack_bits(qh, bits=2, chunk_bytes=32), alpha=16)
    return RowBlock(codes.sub_(32), _as_float16(d), scales)


def _unpack_q3_k(blocks: Tensor) -> RowBlock:
    """hmask (32), qs (64), scales (8 of low bits and 4 of high bits), d (2)."""
    hmask, qs, scales_low, scales_high, d = _split_fields(blocks, 32, 64, 8, 4, 2)
    codes = _unpack_bits(qs, bits=2, chunk_bytes=32)
    codes.add_(_unpack_bits(hmask, bits=1, chunk_bytes=32), alpha=4)

    factors = _unpack_bits(scales_low, bits=4, chunk_bytes=8)
    factors.add_(_unpack_bits(scales_high, bits=2, chunk_bytes=4), alpha=16)
    return RowBlock(codes, _as_float16(d), factors.sub_(32))


def _unpack_mxfp4(blocks: Tensor) -> RowBlock:
    """e (1), qs (16)."""
    e, qs = _split_fields(blocks, 1, 16)
    return RowBlock(_unpack_4_bits(qs), e)


def _unpack_nvfp4(blocks: Tensor) -> RowBlock:
    """d (4), qs (32). Its one scale for the whole matrix is a tensor of its own, so here that is 1."""
    d, qs = _split_fields(blocks, 4, 32)
    factors = (d & _E4M3_NAN) % _E4M3_NAN  # ggml ignores the sign, and reads a NaN as 0
    return RowBlock(_unpack_bits(qs, bits=4, chunk_bytes=8), d.new_ones(len(d), 1, 1, dtype=torch.float32), factors)


def _unpack_q2_k(blocks: Tensor) -> RowBlock:
    """scales (16), qs (64), d and dmin (4)."""
    scales, qs, dm = _split_fields(blocks, 16, 64, 4)
    return RowBlock(_unpack_bits(qs, bits=2, chunk_bytes=32), _unpack_k_scales(dm), scales)


def _unpack_iq4_nl(blocks: Tensor) -> RowBlock:
    """d (2), qs (16)."""
    d, qs = _split_fields(blocks, 2, 16)
    return RowBlock(_unpack_4_bits(qs), _as_float16(d))


def _unpack_iq4_xs(blocks: Tensor) -> RowBlock:
    """d (2), scales_h (2), scales_l (4), qs (128)."""
    d, scales_h, scales_l, qs = _split_fields(blocks, 2, 2, 4, 128)
    factors = _unpack_in_order(scales_l, bits=4).add_(_unpack_in_order(scales_h, bits=2), alpha=16)
    return RowBlock(_unpack_4_bits(qs), _as_float16(d), factors.sub_(32))


# The IQ2 and IQ3 types keep their points, signs and scales, in the order that `kernels.grids` describes.


def _join_words(points: Tensor, signs: Tensor) -> Tensor:
    """Takes the low bytes of the points' indices, and for each 8 weights a byte whose bit i is set if i is negative."""
    num_rows, num_blocks, num_octets = signs.shape
    points = points.reshape(num_rows, num_blocks, num_octets, -1).byte()
    octets = torch.cat([points, _look_up(_sign_bytes(), signs)[..., None]], 3)
    return torch.unflatten(octets, 2, (-1, 4)).mT.contiguous()


@cache
def _sign_bytes() -> Tensor:
    """For each of GGUF's bytes of signs, ours."""
    is_positive = 1 - _byte_fields(bits=1)
    places = torch.tensor([0, 4, 1, 5, 2, 6, 3, 7], device="cpu")
    return (is_positive << places).sum(1, keepdim=True).byte()


def _with_parity(seven_signs: Tensor, parities: Tensor) -> Tensor:
    """Adds the eighth bit that gives each byte that parity."""
    own_parities = _look_up(_byte_fields(bits=1).sum(1, keepdim=True).byte(), seven_signs) & 1
    return seven_signs | (own_parities ^ parities) << 7


def _unpack_signs_and_scales(packed: Tensor) -> Tensor:
    """Each four bytes hold four times seven signs, and then a scale, which goes into the signs' parities."""
    words = packed.clone(memory_format=torch.contiguous_format).view(torch.int32)[..., None]
    seven_signs = words >> words.new_tensor([0, 7, 14, 21]) & 127
    scale_bits = words >> words.new_tensor([28, 29, 30, 31]) & 1
    return _with_parity(seven_signs.flatten(2), scale_bits.flatten(2))


def _unpack_iq3_s(blocks: Tensor) -> RowBlock:
    """d (2), qs (64), qh (8), signs (32), scales (4)."""
    d, qs, qh, signs, scales = _split_fields(blocks, 2, 64, 8, 32, 4)
    scale_bytes = _unpack_in_order(scales, bits=4) * 0x11
    return RowBlock(_join_words(qs, signs), _as_float16(d), torch.stack([scale_bytes, qh], 3))


def _unpack_iq3_xxs(blocks: Tensor) -> RowBlock:
    """d (2), qs (64 of points and 32 of signs and scales)."""
    d, points, signs_and_scales = _split_fields(blocks, 2, 64, 32)
    return RowBlock(_join_words(points, _unpack_signs_and_scales(signs_and_scales)), _as_float16(d))


def _unpack_iq2_s(blocks: Tensor) -> RowBlock:
    """d (2), qs (32 of points and 32 of signs), qh (8), scales (8)."""
    d, points, signs, qh, scales = _split_fields(blocks, 2, 32, 32, 8, 8)
    return RowBlock(_join_words(points, signs), _as_float16(d), torch.stack([scales, qh], 3))


def _unpack_iq2_xs(blocks: Tensor) -> RowBlock:
    """d (2), qs (64), scales (8). Each two bytes of qs are a point of nine bits, and seven signs."""
    d, qs, scales = _split_fields(blocks, 2, 64, 8)
    points, high_bytes = torch.unflatten(qs, 2, (-1, 2)).unbind(3)
    signs = _with_parity(high_bytes >> 1, parities=high_bytes & 1)
    return RowBlock(_join_words(points, signs), _as_float16(d), scales)


def _unpack_iq2_xxs(blocks: Tensor) -> RowBlock:
    """d (2), qs (64). Each eight bytes of qs are four points, and then their signs and their one scale."""
    d, qs = _split_fields(blocks, 2, 64)
    points, signs_and_scales = torch.unflatten(qs, 2, (8, 2, 4)).unbind(3)
    signs = _unpack_signs_and_scales(signs_and_scales.flatten(2))
    return RowBlock(_join_words(points, signs), _as_float16(d))


QUANT_TYPES = {
    "Q8_0": QuantType(WeightFormat.INT8, 32, 34, _unpack_q8_0),
    "Q4_0": QuantType(WeightFormat.INT4, 32, 18, _unpack_q4_0),
    "Q5_0": QuantType(WeightFormat.INT5, 32, 22, _unpack_q5_0),
    "Q4_1": QuantType(WeightFormat.INT4_MINS, 32, 20, _unpack_q4_1),
    "Q5_1": QuantType(WeightFormat.INT5_MINS, 32, 24, _unpack_q5_1),
    "Q2_K": QuantType(WeightFormat.INT2_K, 256, 84, _unpack_q2_k),
    "Q3_K": QuantType(WeightFormat.INT3_K, 256, 110, _unpack_q3_k),
    "Q4_K": QuantType(WeightFormat.INT4_K, 256, 144, _unpack_q4_k),
    "Q5_K": QuantType(WeightFormat.INT5_K, 256, 176, _unpack_q5_k),
    "Q6_K": QuantType(WeightFormat.INT6_K, 256, 210, _unpack_q6_k),
    "MXFP4": QuantType(WeightFormat.MXFP4, 32, 17, _unpack_mxfp4),
    "NVFP4": QuantType(WeightFormat.NVFP4, 64, 36, _unpack_nvfp4),
    "IQ4_NL": QuantType(WeightFormat.IQ4_NL, 32, 18, _unpack_iq4_nl),
    "IQ4_XS": QuantType(WeightFormat.IQ4, 256, 136, _unpack_iq4_xs),
    "IQ3_S": QuantType(WeightFormat.IQ3_S, 256, 110, _unpack_iq3_s),
    "IQ3_XXS": QuantType(WeightFormat.IQ3_XXS, 256, 98, _unpack_iq3_xxs),
    "IQ2_S": QuantType(WeightFormat.IQ2_S, 256, 82, _unpack_iq2_s),
    "IQ2_XS": QuantType(WeightFormat.IQ2_XS, 256, 74, _unpack_iq2_xs),
    "IQ2_XXS": QuantType(WeightFormat.IQ2_XXS, 256, 66, _unpack_iq2_xxs),
}
