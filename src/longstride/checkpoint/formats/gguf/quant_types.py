"""Unpacks GGUF's quantized blocks into what `Kernels.pack` takes. No weight changes.

Each `_unpack_*` function takes bytes of [rows, blocks, block_bytes]. Its docstring lists a block's fields in order,
with ggml's names for them and their sizes in bytes.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

import torch
from gguf.quants import IQ4_NL
from torch import Tensor

from longstride.checkpoint.weights.pack_spec import RowBlock
from longstride.kernels.weights import WeightFormat

SUPPORTED_TYPES_ADVICE = "use a Q4_K_M, Q5_K_M, Q6_K, Q8_0, Q4_0, MXFP4, F16 or BF16 file"
# Files that are named for one of these types hold tensors that `QUANT_TYPES` lacks, so they are not downloaded.
UNSUPPORTED_FILE_TYPES = re.compile(r"(UD-)?(IQ(?!4_NL)\d|TQ\d|Q[12]_|NVFP4)\w*", re.IGNORECASE)


class QuantType(NamedTuple):
    format: WeightFormat  # in which Longstride holds it
    block_size: int  # the weights in a block, which becomes one group of the format
    block_bytes: int
    unpack_blocks: Callable[[Tensor], RowBlock]

    @property
    def size_ratio(self) -> float:
        """The bytes in memory for each byte in the file."""
        return self.format.nbytes(1, self.block_size, self.block_size) / self.block_bytes

    def unpack(self, stored: Tensor) -> RowBlock:
        """Unpacks bytes of [rows, row_bytes]."""
        num_rows = len(stored)
        values, scales, factors = self.unpack_blocks(stored.view(num_rows, -1, self.block_bytes))
        assert scales is not None

        values = values.view(self.format.dtype).reshape(num_rows, -1)
        if factors is not None:
            factors = factors.view(torch.int8).reshape(num_rows, -1, 2)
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


def _spread_to_fifth_bits(byte: int) -> int:
    """Returns an int64 in which byte i is 16 if bit i of the given byte is set, and 0 if not."""
    return sum(16 << (8 * bit) for bit in range(8) if byte & (1 << bit))


_FIFTH_BITS = torch.tensor([_spread_to_fifth_bits(byte) for byte in range(256)])


def _unpack_4_bits(qs: Tensor) -> Tensor:
    return _unpack_bits(qs, bits=4, chunk_bytes=16)


def _unpack_5_bits(qh: Tensor, qs: Tensor) -> Tensor:
    codes = _unpack_4_bits(qs)
    fifth_bits = _FIFTH_BITS.to(codes.device).index_select(0, qh.int().flatten())
    return codes.bitwise_or_(fifth_bits.view(torch.uint8).view_as(codes))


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
    """d and m (4), qs (16). It is a K format whose factors are all 1."""
    dm, qs = _split_fields(blocks, 4, 16)
    factors = torch.ones_like(blocks[..., :2])
    return RowBlock(_unpack_4_bits(qs), _as_float16(dm), factors)


def _unpack_q5_1(blocks: Tensor) -> RowBlock:
    """d and m (4), qh (4), qs (16). It is a K format whose factors are all 1."""
    dm, qh, qs = _split_fields(blocks, 4, 4, 16)
    factors = torch.ones_like(blocks[..., :2])
    return RowBlock(_unpack_5_bits(qh, qs), _as_float16(dm), factors)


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
    return RowBlock(codes.sub_(4), _as_float16(d), factors.sub_(32))


def _unpack_mxfp4(blocks: Tensor) -> RowBlock:
    """e (1), qs (16)."""
    e, qs = _split_fields(blocks, 1, 16)
    return RowBlock(_unpack_4_bits(qs), e)


def _unpack_iq4_nl(blocks: Tensor) -> RowBlock:
    """d (2), qs (16). Each code indexes a table of int8."""
    d, qs = _split_fields(blocks, 2, 16)
    codes = _unpack_4_bits(qs)
    table = blocks.new_tensor(IQ4_NL.kvalues, dtype=torch.int8)
    values = table.index_select(0, codes.int().flatten()).view_as(codes)
    return RowBlock(values, _as_float16(d))


QUANT_TYPES = {
    "Q8_0": QuantType(WeightFormat.INT8, 32, 34, _unpack_q8_0),
    "Q4_0": QuantType(WeightFormat.INT4, 32, 18, _unpack_q4_0),
    "Q5_0": QuantType(WeightFormat.INT6, 32, 22, _unpack_q5_0),
    "Q4_1": QuantType(WeightFormat.INT4_K, 32, 20, _unpack_q4_1),
    "Q5_1": QuantType(WeightFormat.INT5_K, 32, 24, _unpack_q5_1),
    "Q3_K": QuantType(WeightFormat.INT6_K, 256, 110, _unpack_q3_k),
    "Q4_K": QuantType(WeightFormat.INT4_K, 256, 144, _unpack_q4_k),
    "Q5_K": QuantType(WeightFormat.INT5_K, 256, 176, _unpack_q5_k),
    "Q6_K": QuantType(WeightFormat.INT6_K, 256, 210, _unpack_q6_k),
    "MXFP4": QuantType(WeightFormat.MXFP4, 32, 17, _unpack_mxfp4),
    "IQ4_NL": QuantType(WeightFormat.INT8, 32, 18, _unpack_iq4_nl),
}
