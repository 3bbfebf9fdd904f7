"""GGUF's quantised blocks, taken apart into what `Kernels.pack` takes. No weight changes."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from gguf.quants import IQ4_NL
from torch import Tensor

from longstride.checkpoint.kinds import Rows
from longstride.kernels.weights import WeightFormat

TYPES_ADVICE = "use a Q4_K_M, Q5_K_M, Q6_K, Q8_0, Q4_0, MXFP4, F16 or BF16 file"

# For each byte, a word whose eight bytes are its bits, times 16.
_FIFTH_BITS = torch.tensor([sum((byte >> bit & 1) << 8 * bit + 4 for bit in range(8)) for byte in range(256)])


class Packing(NamedTuple):
    format: WeightFormat
    weights: int  # in a block, which is one group of the format
    nbytes: int
    split: Callable[[Tensor], Rows]  # takes bytes of [rows, blocks, nbytes]

    @property
    def growth(self) -> float:
        """The bytes in memory for each in the file."""
        return self.format.nbytes(1, self.weights, self.weights) / self.nbytes

    def rows(self, stored: Tensor) -> Rows:
        values, scales, factors = self.split(stored.view(len(stored), -1, self.nbytes))
        assert scales is not None
        return Rows(
            values.view(self.format.dtype).reshape(len(stored), -1),
            scales.squeeze(2),
            None if factors is None else factors.view(torch.int8).reshape(len(stored), -1, 2),
        )


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes hold that many weights in their lowest bits, as many more in the next bits, and so on."""
    words = packed.clone(memory_format=torch.contiguous_format).view(torch.int32)  # far quicker than bytes
    fields = [(words >> shift).bitwise_and_((2**bits - 1) * 0x01010101) for shift in range(0, 8, bits)]
    return (
        torch.stack([field.view(*packed.shape[:2], -1, run // 4) for field in fields], 3).flatten(2).view(torch.uint8)
    )


def _halves(packed: Tensor) -> Tensor:
    return packed.contiguous().view(torch.float16)


def _q8_0(blocks: Tensor) -> Rows:
    return Rows(blocks[..., 2:], _halves(blocks[..., :2]))


def _mxfp4(blocks: Tensor) -> Rows:
    return Rows(_fields(blocks[..., 1:], 4, 16), blocks[..., :1])


def _small_codes(packed: Tensor) -> Tensor:
    """32 codes: perhaps four bytes of fifth bits, and then the low bits."""
    low = _fields(packed[..., -16:], 4, 16)
    if packed.shape[2] == 16:
        return low
    fifth = _FIFTH_BITS.to(low.device).index_select(0, packed[..., :4].int().flatten())
    return low.bitwise_or_(fifth.view(torch.uint8).view_as(low))


def _centred(middle: int, blocks: Tensor) -> Rows:
    return Rows(_small_codes(blocks[..., 2:]).sub_(middle), _halves(blocks[..., :2]))


def _with_minimum(blocks: Tensor) -> Rows:
    return Rows(_small_codes(blocks[..., 4:]), _halves(blocks[..., :4]), torch.ones_like(blocks[..., :2]))


def _two_levels(blocks: Tensor) -> Rows:
    """Twelve bytes hold eight pairs of 6-bit factors. The last four pairs have their high bits above the first four."""
    codes = _fields(blocks[..., -128:], 4, 32)
    if blocks.shape[2] > 144:
        codes.add_(_fields(blocks[..., 16:48], 1, 32), alpha=16)
    first = blocks[..., 4:12]
    last = _fields(blocks[..., 12:16], 4, 4) | (first >> 6 << 4)
    factors = torch.cat([torch.unflatten(half, 2, (2, 4)).mT for half in (first & 63, last)], 2)
    scales = _halves(blocks[..., :4])
    return Rows(codes, scales * scales.new_tensor([1, -1]), factors)


def _q6_k(blocks: Tensor) -> Rows:
    codes = _fields(blocks[..., :128], 4, 64).add_(_fields(blocks[..., 128:192], 2, 32), alpha=16)
    return Rows(codes.sub_(32), _halves(blocks[..., 208:]), blocks[..., 192:208])


def _q3_k(blocks: Tensor) -> Rows:
    codes = _fields(blocks[..., 32:96], 2, 32).add_(_fields(blocks[..., :32], 1, 32), alpha=4)
    factors = _fields(blocks[..., 96:104], 4, 8).add_(_fields(blocks[..., 104:108], 2, 4), alpha=16)
    return Rows(codes.sub_(4), _halves(blocks[..., 108:]), factors.sub_(32))


def _iq4_nl(blocks: Tensor) -> Rows:
    codes, table = _fields(blocks[..., 2:], 4, 16), blocks.new_tensor(IQ4_NL.kvalues, dtype=torch.int8)
    return Rows(table.index_select(0, codes.int().flatten()).view_as(codes), _halves(blocks[..., :2]))


PACKINGS = {
    "Q8_0": Packing(WeightFormat.INT8, 32, 34, _q8_0),
    "Q4_0": Packing(WeightFormat.INT4, 32, 18, partial(_centred, 8)),
    "Q5_0": Packing(WeightFormat.INT6, 32, 22, partial(_centred, 16)),
    "Q4_1": Packing(WeightFormat.INT4_K, 32, 20, _with_minimum),
    "Q5_1": Packing(WeightFormat.INT5_K, 32, 24, _with_minimum),
    "Q4_K": Packing(WeightFormat.INT4_K, 256, 144, _two_levels),
    "Q5_K": Packing(WeightFormat.INT5_K, 256, 176, _two_levels),
    "Q6_K": Packing(WeightFormat.INT6_K, 256, 210, _q6_k),
    "MXFP4": Packing(WeightFormat.MXFP4, 32, 17, _mxfp4),
    "Q3_K": Packing(WeightFormat.INT6_K, 256, 110, _q3_k),
    "IQ4_NL": Packing(WeightFormat.INT8, 32, 18, _iq4_nl),
}
