"""The table of tiles for matrix products. Those for few rows were measured inside whole steps on an H200.

Only `splits` affects a result's bits, and it never depends on the number of rows.
"""

from typing import NamedTuple

import torch

from longstride.kernels.triton.launch import Card
from longstride.kernels.triton.primitives import INTERPRETED
from longstride.kernels.weights import Weight


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    bulk: bool = False  # load through tensor descriptors, on a card that has a copy engine for them
    spread: bool = False  # give each split a program of its own, and add them up in a second kernel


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
_INTEGER: _Table = [
    (16, Tile(16, 64, 256, 4, 4, spread=True), Tile(16, 64, 256, 4, 4, spread=True)),
    (128, Tile(64, 64, 128, 4, 4, spread=True), Tile(64, 64, 128, 4, 4, spread=True)),
    (_ANY, Tile(128, 128, 64, 8, 4), Tile(128, 128, 64, 8, 4)),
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
    if INTERPRETED:  # one shape, on which NumPy's order of summation depends
        return Tile(32, 256, 256, 4, 1, spread=rows <= 32)
    if torch.float32 in (dtype, weight.format.dtype):
        return Tile(16 if rows <= 16 else 64, 64, 32, 4, 2, spread=rows <= 16)
    if not card.roomy:
        return Tile(16, 64, 128, 4, 4, spread=True) if rows <= 16 else Tile(64, 128, 64, 4, 3)
    table = _INTEGER if weight.format.quantized else _FLOAT
    return next(narrow if weight.outputs <= _NARROW else wide for most, narrow, wide in table if rows <= most)
