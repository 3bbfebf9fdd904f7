"""An exact top-k of integer sort keys, without sorting.

A bisection over the keys' 32 bits finds the threshold that the k best reach, and a prefix sum then lists their indices
in rising order. The first tile of keys stays in registers throughout.
"""

import triton.language as tl

from longstride.kernels.triton.primitives import MIN_SORT_KEY, device_function, max_over_items, sum_per_item

# One prefix sum makes two counts: of keys above the threshold in a word's low half, and of ties in its high half.
_TIES_SHIFT = tl.constexpr(16)
_ONE_TIE = tl.constexpr(1 << _TIES_SHIFT.value)
_ABOVE_MASK = tl.constexpr(_ONE_TIE.value - 1)


@device_function
def store_top_k(
    keys_ptr,
    num_keys,
    out_ptr,
    top_k,
    TILE_SIZE: tl.constexpr,
    keys_out_ptr=None,
    blocks_ptr=None,
    has_blocks=False,
    block_ids_ptr=None,
    BLOCK_SIZE: tl.constexpr = 1,
):
    """Writes the rising indices of the `top_k` highest keys, and perhaps those keys. Returns how many it wrote.

    A tie goes to the lowest index, and MIN_SORT_KEY is never listed. If it `has_blocks`, the keys are only those of the
    rising blocks of BLOCK_SIZE that `blocks_ptr` lists. With `block_ids_ptr`, an index in block b is written as the
    same place in block `block_ids[b]`.
    """
    index, keys = _load_keys(keys_ptr, blocks_ptr, has_blocks, 0, num_keys, BLOCK_SIZE, TILE_SIZE)
    threshold, num_ties_wanted = _find_threshold(
        keys, keys_ptr, blocks_ptr, has_blocks, num_keys, top_k, BLOCK_SIZE, TILE_SIZE
    )

    num_written = num_keys * 0
    for start in range(0, max_over_items(num_keys), TILE_SIZE):
        if start > 0:
            index, keys = _load_keys(keys_ptr, blocks_ptr, has_blocks, start, num_keys, BLOCK_SIZE, TILE_SIZE)
        is_above = keys > threshold
        is_tie = keys == threshold
        counts = tl.where(is_above, 1, tl.where(is_tie, _ONE_TIE, 0))
        prefix_counts = tl.cumsum(counts, -1)
        tile_counts = sum_per_item(counts)
        ties_so_far = prefix_counts >> _TIES_SHIFT
        is_selected = is_above | (is_tie & (ties_so_far <= num_ties_wanted))

        out_index = index
        if block_ids_ptr is not None:
            block_id = tl.load(block_ids_ptr + index // BLOCK_SIZE, is_selected, 0)
            out_index = block_id * BLOCK_SIZE + index % BLOCK_SIZE
        offs_out = num_written + (prefix_counts & _ABOVE_MASK) + tl.minimum(ties_so_far, num_ties_wanted) - 1
        tl.store(out_ptr + offs_out, out_index, is_selected)
        if keys_out_ptr is not None:
            tl.store(keys_out_ptr + offs_out, keys, is_selected)

        num_ties_taken = tl.minimum(tile_counts >> _TIES_SHIFT, num_ties_wanted)
        num_written = num_written + (tile_counts & _ABOVE_MASK) + num_ties_taken
        num_ties_wanted -= num_ties_taken
    return num_written


@device_function
def _find_threshold(
    first_keys, keys_ptr, blocks_ptr, has_blocks, num_keys, top_k, BLOCK_SIZE: tl.constexpr, TILE_SIZE: tl.constexpr
):
    """Returns a threshold, and how many keys equal to it make up the top k together with all those above it."""
    threshold = num_keys * 0 + MIN_SORT_KEY
    num_reaching = num_keys  # the keys that are at least the threshold
    num_above = num_keys * 0  # the keys that are higher than any threshold still possible
    bit = tl.full((), 31, tl.int32)

    while (max_over_items(num_reaching - top_k) > 0) & (bit >= 0):
        trial = threshold ^ (1 << bit)
        counts = (first_keys >= trial).to(tl.int32)
        for start in range(TILE_SIZE, max_over_items(num_keys), TILE_SIZE):
            _, keys = _load_keys(keys_ptr, blocks_ptr, has_blocks, start, num_keys, BLOCK_SIZE, TILE_SIZE)
            counts += (keys >= trial).to(tl.int32)
        num_reaching_trial = sum_per_item(counts)

        has_enough = num_reaching_trial >= top_k
        threshold = tl.where(has_enough, trial, threshold)
        num_reaching = tl.where(has_enough, num_reaching_trial, num_reaching)
        num_above = tl.where(has_enough, num_above, num_reaching_trial)
        bit -= 1

    takes_all_keys = threshold == MIN_SORT_KEY
    num_ties_wanted = tl.where(num_reaching > top_k, top_k - num_above, top_k)
    return threshold, tl.where(takes_all_keys, 0, num_ties_wanted)


@device_function
def _load_keys(keys_ptr, blocks_ptr, has_blocks, start, num_keys, BLOCK_SIZE: tl.constexpr, TILE_SIZE: tl.constexpr):
    """Loads a tile of keys, and returns their indices and the keys. Those past the end read as MIN_SORT_KEY."""
    index = start + tl.arange(0, TILE_SIZE)[None, :]
    mask = index < num_keys
    if blocks_ptr is not None:
        block = tl.load(blocks_ptr + index // BLOCK_SIZE, mask & has_blocks, 0)
        index = tl.where(has_blocks, block * BLOCK_SIZE + index % BLOCK_SIZE, index)
    return index, tl.load(keys_ptr + index, mask, MIN_SORT_KEY)


@device_function
def pad_indices(out_ptr, length, last_index, CAPACITY: tl.constexpr, TILE_SIZE: tl.constexpr):
    """Appends `last_index` to a list of `length` indices, and fills the rest of it with -1."""
    for start in range(0, CAPACITY, TILE_SIZE):
        offsets = start + tl.arange(0, TILE_SIZE)[None, :]
        out_ptrs = out_ptr + offsets
        padding = tl.where(offsets == length, last_index, -1)
        tl.store(out_ptrs, padding, (offsets >= length) & (offsets < CAPACITY))
