"""Weight formats, and the rule that quantises a matrix."""

from dataclasses import dataclass
from enum import Enum

import torch
from torch import Tensor

GROUP = 32  # consecutive inputs that share one float16 scale
STRETCHES = (-1.0, -0.5, 0.0, 0.5, 1.0)  # how far past the lowest code a group's largest weight is tried


class Format(Enum):
    """How a matrix is stored. An integer format holds signed codes, and a weight is its code times its scale."""

    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    INT8 = "int8"  # codes -127 to 127
    INT6 = "int6"  # codes -32 to 31; the head of an int4 model
    INT4 = "int4"  # codes -8 to 7

    @property
    def quantized(self) -> bool:
        return self.value.startswith("int")

    @property
    def dtype(self) -> torch.dtype:
        """The type of the values that `Kernels.pack` takes."""
        dtype: torch.dtype = torch.int8 if self.quantized else getattr(torch, self.value)
        return dtype

    @property
    def bits(self) -> int:
        """Bits a weight, without the scales."""
        return int(self.value[3:]) if self.quantized else 8 * self.dtype.itemsize

    def nbytes(self, outputs: int, inputs: int) -> int:
        return outputs * (inputs * self.bits // 8 + (2 * inputs // GROUP if self.quantized else 0))


@dataclass
class Weight:
    """A matrix of [outputs, inputs], packed as its back end likes. In an integer format GROUP divides `inputs`.

    The first half of a `gated` matrix's rows is the gate and the second the up projection: its product is
    silu(gate) * up, half as wide.
    """

    outputs: int
    inputs: int
    format: Format
    gated: bool
    data: Tensor
    scales: Tensor | None = None
    bias: Tensor | None = None  # float32 [outputs], not packed; never on a gated matrix

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.data, self.scales, self.bias) if part is not None)


def quantize(rows: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """Codes (int8, the shape of `rows`) and scales (float16, one a group) for an integer format."""
    groups = torch.unflatten(rows.float(), 1, (-1, GROUP))
    if format is Format.INT8:
        scales = (groups.abs().amax(2, keepdim=True) / 127).half()
        codes = (groups / scales).nan_to_num(0, 0, 0).round().clamp(-127, 127)
    else:
        codes, scales = _search(groups, 2 ** (format.bits - 1))
    return codes.to(torch.int8).flatten(1), scales.half().squeeze(2)


def _search(groups: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """Tries several codes for a group's largest weight, fits the scale to each rounding, and keeps the best fit.

    An error counts for more on a large weight. Plain least squares clips those, and on real models does no better than
    no search.
    """
    peak = groups.gather(2, groups.abs().argmax(2, keepdim=True))
    squares = groups.square()
    importance = (squares + squares.mean(2, keepdim=True)).sqrt()
    weighted = importance * groups
    relative = (groups / peak).nan_to_num(0, 0, 0)
    best_codes, best_scales, best_fit = torch.zeros_like(groups), torch.zeros_like(peak), torch.zeros_like(peak)
    for stretch in STRETCHES:
        codes = (relative * -(limit + stretch)).round_().clamp_(-limit, limit - 1)
        match = (weighted * codes).sum(2, keepdim=True)
        scales = match / (importance * codes * codes).sum(2, keepdim=True)
        fit = match * scales  # what the weighted squared error falls by; NaN, and so never better, for a group of zeros
        better = fit > best_fit
        best_codes, best_scales = codes.where(better, best_codes), scales.where(better, best_scales)
        best_fit = fit.where(better, best_fit)
    return best_codes, best_scales


def dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    return (torch.unflatten(codes.float(), 1, (-1, GROUP)) * scales.float()[..., None]).flatten(1)
