"""How weights lie in memory.

Each expert's rows are padded to whole *strips* of 16. A gated matrix's strip holds 8 gate rows and then their 8 up
rows, which puts a gate and its up in one thread. A format that tensor cores take as it is, a float or FP8_W8A8, is
then row-major, and its scales are [strips, groups, row].

The other formats, which `dequantize` reads, are [strips, units, words], in the order in which a warp feeds a *unit* of
16 x 32 weights to a tensor core, so that no value moves between threads. Row 8h + r and input 8p + 2c + e belong to
thread 4r + c, as half e of its pair 4h + p. A thread's 8 pairs fill its words from the low bits up, the halves 16 bits
apart. Integer codes are offset to be unsigned. Those of 5 or 6 bits are a plane of their low 4 bits followed by one of
the rest. In a plane of single bits two threads share a word, and a pair lies at bit 8h + 4 * (c % 2) + p.
Scales, zeros and factors are [strips, groups, r, h], with the two numbers of a K format side by side.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from longstride.kernels.weights import Weight, WeightFormat, dequantize

STRIP, UNIT = 16, 32


def in_units(format: WeightFormat) -> bool:
    return format.quantized and format is not WeightFormat.FP8_W8A8


def new_weight(
    outputs: int, inputs: int, format: WeightFormat, gated: bool, group: int, experts: int, device: torch.device
) -> Weight:
    strips = experts * -(-outputs // STRIP)
    if in_units(format):
        data = torch.zeros(strips, inputs // UNIT, STRIP * format.bits, dtype=torch.int32, device=device)
    else:
        data = torch.zeros(
            strips * STRIP, inputs, dtype=torch.uint8 if format.quantized else format.dtype, device=device
        )
    shapes = [(strips, groups, STRIP, *pair) for _, groups, *pair in format.shapes(1, inputs, group)[1:]]
    scales = data.new_zeros(shapes[0], dtype=format.scale_dtype) if shapes else None
    zeros = data.new_zeros(shapes[1], dtype=format.dtype) if len(shapes) > 1 else None
    return Weight(outputs, inputs, format, gated, data, scales, zeros, group, experts)


def pack(weight: Weight, start: int, values: Tensor, scales: Tensor | None, zeros: Tensor | None) -> None:
    place = _places(weight, start, len(values))
    for stored, rows in ((weight.scales, scales), (weight.zeros, zeros)):
        if stored is not None and rows is not None:
            _by_row(weight, stored)[place] = rows
    if not in_units(weight.format):
        weight.data.view(-1, 2, 8, weight.in_features)[place] = values.view(weight.data.dtype)
        return
    codes = (values.view(torch.uint8) + _offset(weight.format)).unflatten(1, (-1, 4, 4, 2)).movedim(2, 4)
    for plane, bits, low in _planes(weight):
        fields = codes if bits == weight.format.bits else codes >> low & 2**bits - 1
        fields = fields.unflatten(2, (plane.shape[4], -1)).transpose(3, 4).flatten(4)
        packed, *rest = fields.unflatten(4, (*plane.shape[-2:], -1)).unbind(-1)
        for index, field in enumerate(rest, 1):
            packed = packed.add(field, alpha=1 << bits * index)
        plane[place] = packed


def unpack(weight: Weight) -> Tensor:
    place = _places(weight, 0, weight.num_experts * weight.out_features)
    if in_units(weight.format):
        codes = torch.zeros((), dtype=torch.uint8, device=weight.data.device)
        for plane, bits, low in _planes(weight):
            shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=plane.device)
            fields = ((plane[place][..., None] >> shifts & 2**bits - 1) << low).flatten(4)
            codes = codes + torch.unflatten(fields, 4, (-1, 4)).transpose(3, 4).flatten(2, 3)
        values = (codes - _offset(weight.format)).movedim(4, 2).flatten(1)
    else:
        values = weight.data.view(-1, 2, 8, weight.in_features)[place]
    values = values.view(weight.format.dtype)
    if weight.scales is None:
        return values.float()
    zeros = None if weight.zeros is None else _by_row(weight, weight.zeros)[place]
    return dequantize(values, _by_row(weight, weight.scales)[place], zeros)


def _places(weight: Weight, start: int, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The strip, h and r of some rows."""
    index = torch.arange(start, start + count, device=weight.data.device)
    first, row = index // weight.out_features * -(-weight.out_features // STRIP), index % weight.out_features
    if not weight.gated:
        return first + row // STRIP, row // 8 % 2, row % 8
    half = weight.out_features // 2
    column = row % half
    return first + column // 8, row // half, column % 8


def _offset(format: WeightFormat) -> int:
    return 1 << format.bits - 1 if format.dtype == torch.int8 and not format.has_minima else 0


def _by_row(weight: Weight, factors: Tensor) -> Tensor:
    """Scales, zeros or factors as [strips, h, r, groups, ...]."""
    if in_units(weight.format):
        return torch.unflatten(factors, 2, (8, 2)).transpose(1, 3)
    return torch.unflatten(factors, 2, (2, 8)).permute(0, 2, 3, 1)


def _planes(weight: Weight) -> Iterator[tuple[Tensor, int, int]]:
    """Each plane's bytes as [strips, h, r, units, c, e, word, byte], its bits, and the lowest of them in a code.

    Where threads share a word, c // 2 takes the place of c.
    """
    data, low = weight.data.view(torch.uint8), 0
    for bits in (4, weight.format.bits - 4) if weight.format.bits in (5, 6) else (weight.format.bits,):
        shape = (len(data), 2, 8, data.shape[1], min(4, 2 * bits), 2, max(1, bits // 4), 1 if bits <= 2 else 2)
        strides = (data.stride(0), 1 if bits <= 2 else bits, 8 * bits, data.stride(1), max(4, 2 * bits), 2, 4, 1)
        yield data.as_strided(shape, strides, 4 * STRIP * low), bits, low
        low += bits
