"""How weights lie in memory. `dequantize` reads the integer formats.

Rows are padded to whole *strips* of 16. A gated matrix's strip holds 8 gate rows and then their 8 up rows, which puts
a gate and its up in one thread. A float format is then row-major.

An integer format is [strips, groups, words], in the order in which a warp feeds 16 x 32 weights to a tensor core, so
that no value moves between threads. Row 8h + r and input 8p + 2c + e belong to thread 4r + c, as half e of its pair
4h + p. A thread's 8 pairs fill its words from the low bits up, the halves 16 bits apart. Codes are offset to be
unsigned, and int6 is a plane of their low 4 bits followed by one of their high 2. Scales are [strips, groups, r, h].
"""

from typing import TypeVar

import torch
from torch import Tensor

from longstride.kernels.weights import GROUP, Format, Weight, dequantize

STRIP = 16
_PLANES = {Format.INT8: (8,), Format.INT6: (4, 2), Format.INT4: (4,)}
_Rows = TypeVar("_Rows", int, Tensor)


def new_weight(outputs: int, inputs: int, format: Format, gated: bool, device: torch.device) -> Weight:
    strips = -(-outputs // STRIP)
    if not format.quantized:
        data = torch.zeros(strips * STRIP, inputs, dtype=format.dtype, device=device)
        return Weight(outputs, inputs, format, gated, data)
    data = torch.zeros(strips, inputs // GROUP, STRIP * format.bits, dtype=torch.int32, device=device)
    scales = torch.zeros(strips, inputs // GROUP, 8, 2, dtype=torch.float16, device=device)
    return Weight(outputs, inputs, format, gated, data, scales)


def pack(weight: Weight, start: int, values: Tensor, scales: Tensor | None) -> None:
    stop, half = start + len(values), weight.outputs // 2
    if weight.gated and start < half < stop:
        for part in (slice(0, half - start), slice(half - start, None)):
            pack(weight, start + part.start, values[part], None if scales is None else scales[part])
        return
    places = _place(weight, torch.arange(start, stop, device=values.device))
    if weight.scales is None or scales is None:
        weight.data[places] = values
    elif start < stop:
        weight.scales[places // STRIP, :, places % 8, places % STRIP // 8] = scales
        first, last = _place(weight, start) // STRIP, _place(weight, stop - 1) // STRIP
        words = weight.data[first : last + 1]
        codes = _decode(words, weight.format)  # rows share words, so their neighbours are rewritten
        codes[places - first * STRIP] = values
        words.copy_(_encode(codes, weight.format))


def unpack(weight: Weight) -> Tensor:
    places = _place(weight, torch.arange(weight.outputs, device=weight.data.device))
    if weight.scales is None:
        return weight.data[places].float()
    return dequantize(_decode(weight.data, weight.format), weight.scales.permute(0, 3, 2, 1).flatten(0, 2))[places]


def _place(weight: Weight, row: _Rows) -> _Rows:
    """Where a row is stored."""
    if not weight.gated:
        return row
    half = weight.outputs // 2
    return row % half // 8 * STRIP + row // half * 8 + row % half % 8


def _shifts(bits: int, device: torch.device) -> Tensor:
    """The position of each [pair, half] in a word."""
    return torch.arange(0, 32, bits, dtype=torch.int32, device=device).view(2, -1).T


def _encode(codes: Tensor, format: Format) -> Tensor:
    strips, groups = len(codes) // STRIP, codes.shape[1] // GROUP
    rest = codes.view(strips, 2, 8, groups, 4, 4, 2).permute(0, 3, 2, 5, 1, 4, 6).int() + 2 ** (format.bits - 1)
    planes = []
    for bits in _PLANES[format]:
        fields = (rest & (2**bits - 1)).reshape(strips, groups, -1, 16 // bits, 2)
        planes.append((fields << _shifts(bits, codes.device)).sum((3, 4), dtype=torch.int32))
        rest = rest >> bits
    return torch.cat(planes, 2)


def _decode(words: Tensor, format: Format) -> Tensor:
    strips, groups, _ = words.shape
    codes = torch.full(
        (strips, groups, STRIP * GROUP), -(2 ** (format.bits - 1)), device=words.device, dtype=torch.int32
    )
    done = 0
    for bits in _PLANES[format]:
        plane = words[:, :, STRIP * done : STRIP * (done + bits), None, None]
        codes += ((plane >> _shifts(bits, words.device)) & (2**bits - 1)).flatten(2) << done
        done += bits
    by_row = codes.to(torch.int8).view(strips, groups, 8, 4, 2, 4, 2).permute(0, 4, 2, 1, 5, 3, 6)
    return by_row.reshape(strips * STRIP, groups * GROUP)
