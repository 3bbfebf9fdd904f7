"""The tables of tiles for matrix products, measured on an H200, and for few rows inside whole steps.

Only `splits` affects a result's bits, and it never depends on the number of rows. A tile of quantised weights has at
least 16 rows and 64 outputs: a smaller one takes other instructions, which sum in another order.
"""

from typing import NamedTuple

import torch

from longstride.kernels.triton.launch import Card
from longstride.kernels.triton.primitives import INTERPRETED
from longstride.kernels.weights import GROUPS, Format, Weight


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    bulk: bool = False  # load through tensor descriptors, on a card that has a copy engine for them
    spread: bool = False  # give each split a program of its own, and add them up in a second kernel
    programs: int = 2  # of experts, to a processor
    short: int = 0  # the rows of a cheaper tile, for an expert that has no more than that left


_NARROW = 6144  # outputs that are too few to fill the card with the tiles of a wide matrix
_ANY = 2**31

# Each line holds the most rows it serves, and its tiles for a narrow and for a wide matrix.
_Table = list[tuple[int, Tile, Tile]]
_FLOAT: _Table = [
    (16, Tile(16, 64, 256, 4, 5, bulk=True), Tile(16, 64, 128, 4, 3)),
    (128, Tile(32, 64, 256, 4, 4, bulk=True), Tile(64, 64, 64, 4, 4, bulk=True)),
    (256, Tile(128, 64, 128, 4, 4, bulk=True), Tile(256, 128, 64, 8, 4, bulk=True)),
    (_ANY, Tile(256, 128, 64, 8, 4, bulk=True), Tile(256, 128, 64, 8, 4, bulk=True)),
]
_QUANTIZED: _Table = [
    (16, Tile(16, 64, 256, 4, 4, spread=True), Tile(16, 64, 256, 4, 4, spread=True)),
    (128, Tile(64, 64, 128, 4, 4, spread=True), Tile(64, 128, 128, 4, 3, spread=True)),
    (512, Tile(128, 128, 128, 8, 3, bulk=True, spread=True), Tile(128, 128, 128, 8, 2, bulk=True)),
    (_ANY, Tile(256, 128, 64, 8, 3, bulk=True), Tile(128, 128, 128, 8, 2, bulk=True)),
]
_W8A8: _Table = [
    (16, Tile(16, 128, 128, 4, 4, spread=True), Tile(16, 128, 128, 4, 4, spread=True)),
    (128, Tile(64, 64, 128, 4, 4, spread=True), Tile(64, 128, 128, 4, 4, spread=True)),
    (_ANY, Tile(64, 128, 128, 4, 3, bulk=True), Tile(64, 128, 128, 4, 3, bulk=True)),
]

# Here it is the most rows for the average expert, with 0 for a step of up to 16, and the up and down products' tiles.
_EXPERTS: _Table = [
    (0, Tile(16, 64, 128, 4, 5, programs=5), Tile(16, 128, 128, 4, 4, programs=4)),
    (16, Tile(32, 128, 128, 4, 3, programs=4, short=16), Tile(32, 128, 128, 4, 3, programs=4, short=16)),
    (_ANY, Tile(64, 128, 128, 4, 3, programs=3, short=16), Tile(64, 128, 128, 4, 3, programs=3, short=16)),
]


def splits(weight: Weight) -> int:
    """Into how many equal runs the inputs are cut. Each is summed alone, and the sums are added in order.

    Dequantising needs more warps than a matrix's outputs alone would occupy.
    """
    if weight.format.quantized:
        for count, most_outputs in ((4, _NARROW), (2, 16384)):
            if weight.outputs <= most_outputs and weight.inputs % (256 * count) == 0 and weight.inputs >= 512 * count:
                return count
    return 1


def choose(card: Card, rows: int, weight: Weight, dtype: torch.dtype) -> Tile:
    table = _W8A8 if weight.format is Format.FP8_W8A8 else _QUANTIZED if weight.format.quantized else _FLOAT
    size = min(rows, 128) if weight.outputs <= 512 else rows  # too few of the large tiles would leave the card idle
    tile = next(narrow if weight.outputs <= _NARROW else wide for most, narrow, wide in table if size <= most)
    return _fit(_untuned(card, rows, weight, dtype) or tile, weight)


def for_experts(card: Card, rows: int, pairs: int, weight: Weight, dtype: torch.dtype) -> Tile:
    size = 0 if rows <= 16 else pairs / weight.experts
    tile = next(up if weight.gated else down for most, up, down in _EXPERTS if size <= most)
    if weight.format.bits > 4:  # their tiles take more shared memory
        tile = tile._replace(inputs=64 if weight.format.bits == 16 else 128, programs=min(tile.programs - 1, 4))
    return _fit(_untuned(card, rows, weight, dtype) or tile, weight)


def beside(tile: Tile, rows: int, routed: Weight, shared: Weight) -> Tile:
    """The shared expert's tile, which takes about as much shared memory as the routed experts' in the same launch."""
    if not INTERPRETED and shared.format is not routed.format:
        slim = 4 < rows <= 16 and shared.gated and shared.format.bits == 16  # its programs also take routed tiles
        tile = tile._replace(outputs=16, inputs=128) if slim else tile._replace(outputs=64, inputs=64)
    return _fit(tile, shared)


def _untuned(card: Card, rows: int, weight: Weight, dtype: torch.dtype) -> Tile | None:
    if INTERPRETED:  # one shape, on which NumPy's order of summation depends
        return Tile(32, 256, 256, 4, 1, spread=rows <= 32)
    if torch.float32 in (dtype, weight.format.dtype):
        return Tile(16 if rows <= 16 else 64, 64, 32, 4, 2, spread=rows <= 16)
    if not card.roomy:
        return Tile(16, 64, 128, 4, 4, spread=True) if rows <= 16 else Tile(64, 128, 64, 4, 3)
    return None


def _fit(tile: Tile, weight: Weight) -> Tile:
    """With 8-bit activations, scales multiply the sums of their groups, so a step is one group."""
    return tile._replace(inputs=weight.group) if weight.format is Format.FP8_W8A8 and weight.group in GROUPS else tile
