"""The tables of tiles for matrix products, measured on an H200 or an H100, and for few rows inside whole steps.

Only `splits` affects a result's bits, and it never depends on the number of rows. A tile of quantised weights has at
least 16 rows and 64 outputs: a smaller one takes other instructions, which sum in another order.
"""

from typing import NamedTuple

import torch

from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import INTERPRETED
from longstride.kernels.weights import GROUPS, Weight, WeightFormat


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    bulk: bool = False  # load through tensor descriptors, on a card that has a copy engine for them
    spread: bool = False  # give each split a program of its own, and add them up in a second kernel
    ahead: int = 0  # inputs whose weights it asks the L2 cache for, while the kernel before it ends
    programs: int = 2  # of experts, to a processor
    short: int = 0  # the rows of a cheaper tile, for an expert that has no more than that left


_NARROW = 6144  # outputs that are too few to fill the card with the tiles of a wide matrix
_MIDDLING = 16384  # and those whose tiles leave room for deeper pipelines
_ANY = 2**31

# A product takes the first line that allows its rows and its outputs.
_Table = list[tuple[int, int, Tile]]
_FLOAT: _Table = [
    (16, _NARROW, Tile(16, 64, 256, 4, 5, bulk=True)),
    (16, _MIDDLING, Tile(16, 64, 128, 4, 5, bulk=True, ahead=128)),
    (16, 2 * _MIDDLING, Tile(16, 64, 128, 4, 3, bulk=True, ahead=128)),
    (16, _ANY, Tile(16, 64, 128, 4, 3)),
    (128, _NARROW, Tile(32, 64, 256, 4, 4, bulk=True)),
    (_ANY, 512, Tile(32, 64, 256, 4, 4, bulk=True)),
    (64, _MIDDLING, Tile(64, 64, 128, 4, 3, bulk=True)),
    (128, _ANY, Tile(64, 64, 64, 4, 4, bulk=True)),
    (256, _NARROW, Tile(128, 64, 128, 4, 4, bulk=True)),
    (_ANY, _ANY, Tile(256, 128, 64, 8, 4, bulk=True)),
]
_SPLIT_FLOAT: _Table = [
    (16, _ANY, Tile(16, 64, 256, 4, 3, bulk=True, spread=True, ahead=1024)),
    (128, _ANY, Tile(64, 64, 128, 4, 3, bulk=True, spread=True)),
    (1024, 512, Tile(64, 64, 128, 4, 3, bulk=True, spread=True)),
    (512, _ANY, Tile(64, 64, 128, 4, 3, bulk=True)),
    (_ANY, 512, Tile(64, 64, 128, 4, 3, bulk=True)),
    (_ANY, _ANY, Tile(128, 128, 64, 8, 5, bulk=True)),
]
_QUANTIZED: _Table = [
    (16, _ANY, Tile(16, 64, 256, 4, 4, spread=True)),
    (128, _NARROW, Tile(64, 64, 128, 4, 4, spread=True)),
    (_ANY, 512, Tile(64, 64, 128, 4, 4, spread=True)),
    (128, _ANY, Tile(64, 128, 128, 4, 3, spread=True)),
    (512, _NARROW, Tile(128, 128, 128, 8, 3, bulk=True, spread=True)),
    (_ANY, _NARROW, Tile(256, 128, 64, 8, 3, bulk=True)),
    (_ANY, _ANY, Tile(128, 128, 128, 8, 2, bulk=True)),
]
_FOUR_BITS: _Table = [(16, 4096, Tile(16, 64, 256, 4, 5, spread=True)), *_QUANTIZED]
_W8A8: _Table = [
    (16, _ANY, Tile(16, 128, 128, 4, 4, spread=True)),
    (128, _NARROW, Tile(64, 64, 128, 4, 4, spread=True)),
    (_ANY, 512, Tile(64, 64, 128, 4, 4, spread=True)),
    (128, _ANY, Tile(64, 128, 128, 4, 4, spread=True)),
    (_ANY, _ANY, Tile(64, 128, 128, 4, 3, bulk=True)),
]

# The most rows for the average expert, with 0 for a step of up to 16, and the up and down products' tiles.
_Experts = list[tuple[int, Tile, Tile]]
_FOUR_BIT_EXPERTS: _Experts = [
    (0, Tile(16, 64, 128, 4, 5, programs=5), Tile(16, 128, 128, 4, 4, programs=4)),
    (16, Tile(32, 128, 128, 4, 3, programs=4, short=16), Tile(32, 128, 128, 4, 3, programs=4, short=16)),
    (_ANY, Tile(64, 128, 64, 4, 4, programs=3, short=32), Tile(64, 128, 64, 4, 4, programs=3, short=32)),
]
_LARGE = 2**23  # weights in a matrix of one expert, of which a small step takes too few to fill the card
_LARGE_FOUR_BIT_EXPERTS: _Experts = [
    (0, Tile(16, 64, 256, 4, 3, programs=4), Tile(16, 64, 256, 4, 3, programs=4)),
    _FOUR_BIT_EXPERTS[1],
    (_ANY, Tile(64, 128, 128, 4, 3, programs=3, short=16), Tile(64, 128, 128, 4, 3, programs=3, short=16)),
]
_OTHER_EXPERTS: _Experts = [  # their tiles take more shared memory, or more registers
    (0, Tile(16, 64, 128, 4, 5, programs=4), Tile(16, 128, 128, 4, 4, programs=3)),
    (16, Tile(32, 128, 128, 4, 3, programs=3, short=16), Tile(32, 128, 128, 4, 3, programs=3, short=16)),
    (_ANY, Tile(64, 128, 128, 4, 3, programs=2, short=16), Tile(64, 128, 128, 4, 3, programs=2, short=16)),
]


def splits(weight: Weight) -> int:
    """Into how many equal runs the inputs are cut. Each is summed alone, and the sums are added in order.

    Dequantising needs more warps than a matrix's outputs alone would occupy, and so does a float matrix with few.
    """
    outputs = weight.num_experts * weight.out_features
    for count, most_outputs in ((4, _NARROW), (2, _MIDDLING)) if weight.format.quantized else ((4, 2048),):
        if outputs <= most_outputs and weight.in_features % (256 * count) == 0 and weight.in_features >= 512 * count:
            return count
    return 1


def choose(gpu: Gpu, rows: int, weight: Weight, dtype: torch.dtype) -> Tile:
    if weight.format.quantized:
        table = (
            _W8A8 if weight.format is WeightFormat.FP8_W8A8 else _FOUR_BITS if weight.format.bits == 4 else _QUANTIZED
        )
    else:
        table = _SPLIT_FLOAT if splits(weight) > 1 else _FLOAT
    tile = next(
        tile
        for most_rows, most, tile in table
        if rows <= most_rows and weight.num_experts * weight.out_features <= most
    )
    return _fit(_untuned(gpu, rows, weight, dtype) or tile, weight)


def for_experts(gpu: Gpu, rows: int, pairs: int, weight: Weight, dtype: torch.dtype) -> Tile:
    if weight.format.bits > 4 or weight.format.has_factors:
        table = _OTHER_EXPERTS
    else:
        table = _LARGE_FOUR_BIT_EXPERTS if weight.out_features * weight.in_features >= _LARGE else _FOUR_BIT_EXPERTS
    size = 0 if rows <= 16 else pairs / weight.num_experts
    tile = next(up if weight.gated else down for most, up, down in table if size <= most)
    if weight.format.bits == 16:
        tile = tile._replace(inputs=64)
    return _fit(_untuned(gpu, rows, weight, dtype) or tile, weight)


def beside(tile: Tile, rows: int, routed: Weight, shared: Weight) -> Tile:
    """The shared expert's tile, which takes about as much shared memory as the routed experts' in the same launch."""
    if not INTERPRETED and shared.format is not routed.format:
        slim = 4 < rows <= 16 and shared.gated and shared.format.bits == 16  # its programs also take routed tiles
        tile = tile._replace(outputs=16, inputs=128) if slim else tile._replace(outputs=64, inputs=64)
    return _fit(tile, shared)


def _untuned(gpu: Gpu, rows: int, weight: Weight, dtype: torch.dtype) -> Tile | None:
    if INTERPRETED:  # one shape, on which NumPy's order of summation depends
        return Tile(32, 256, 256, 4, 1, spread=rows <= 32)
    if torch.float32 in (dtype, weight.format.dtype):
        return Tile(16 if rows <= 16 else 64, 64, 32, 4, 2, spread=rows <= 16)
    if not gpu.fits_hopper_tiles and rows > 16 and weight.format is WeightFormat.FP8_W8A8:
        return Tile(64, 64, 64, 4, 3)  # it holds two sums
    if not gpu.fits_hopper_tiles:
        return Tile(16, 64, 128, 4, 4, spread=True) if rows <= 16 else Tile(64, 128, 64, 4, 3)
    return None


def _fit(tile: Tile, weight: Weight) -> Tile:
    """With 8-bit activations, scales multiply the sums of their groups, so a step is one group."""
    return (
        tile._replace(inputs=weight.group_size)
        if weight.format is WeightFormat.FP8_W8A8 and weight.group_size in GROUPS
        else tile
    )
