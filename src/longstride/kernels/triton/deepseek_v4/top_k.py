"""The highest of many integer keys, exactly and without sorting: a bisection finds the bar, and a scan lists them."""

import triton.language as tl

from longstride.kernels.triton.primitives import MIN_SORT_KEY, device_function, max_over_items, sum_per_item


@device_function
def list_best(keys, blocks, names, length, out, TOP: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr):
    """Writes the rising indices of the TOP best among `length` keys, and returns how many. Ties go to the lowest.

    MIN_SORT_KEY is never listed. With `blocks`, the keys are those of these rising runs of SIZE. With `names`, run r is
    written as run names[r]. The first tile of keys stays in registers.
    """
    index, held = _load_keys(keys, blocks, 0, length, SIZE, TILE)
    bar = (
        length * 0 + MIN_SORT_KEY
    )  # `reaching` keys are at least this, and `beyond` are higher than any bar still possible
    reaching, beyond, bit = length, length * 0, tl.full((), 31, tl.int32)
    while (max_over_items(reaching) > TOP) & (bit >= 0):
        trial = bar ^ (1 << bit)
        marks = (held >= trial).to(tl.int32)
        for first in range(TILE, max_over_items(length), TILE):
            marks += (_load_keys(keys, blocks, first, length, SIZE, TILE)[1] >= trial).to(tl.int32)
        found = sum_per_item(marks)
        bar, reaching = tl.where(found >= TOP, trial, bar), tl.where(found >= TOP, found, reaching)
        beyond, bit = tl.where(found >= TOP, beyond, found), bit - 1

    ties = tl.where(bar == MIN_SORT_KEY, 0, tl.where(reaching > TOP, TOP - beyond, TOP))  # that there is room for
    written = length * 0
    for first in range(0, max_over_items(length), TILE):
        if first > 0:
            index, held = _load_keys(keys, blocks, first, length, SIZE, TILE)
        marks = tl.where(held > bar, 1, tl.where(held == bar, 1 << 16, 0))  # two counts in one scan
        upto, total = tl.cumsum(marks, -1), sum_per_item(marks)
        taken = (held > bar) | ((held == bar) & (upto >> 16 <= ties))
        name = index if names is None else tl.load(names + index // SIZE, taken, 0) * SIZE + index % SIZE
        tl.store(out + written + (upto & 0xFFFF) + tl.minimum(upto >> 16, ties) - 1, name, taken)
        tied = tl.minimum(total >> 16, ties)
        written, ties = written + (total & 0xFFFF) + tied, ties - tied
    return written


@device_function
def pad_list(out, length, last, ROOM: tl.constexpr, TILE: tl.constexpr):
    """Ends a list with `last`, and then -1."""
    for first in range(0, ROOM, TILE):
        index = first + tl.arange(0, TILE)[None, :]
        tl.store(out + index, tl.where(index == length, last, -1), (index >= length) & (index < ROOM))


@device_function
def _load_keys(keys, blocks, first, length, SIZE: tl.constexpr, TILE: tl.constexpr):
    index = first + tl.arange(0, TILE)[None, :]
    inside = index < length
    if blocks is not None:
        index = tl.load(blocks + index // SIZE, inside, 0) * SIZE + index % SIZE
    return index, tl.load(keys + index, inside, MIN_SORT_KEY)
