"""How one head's recurrent state lies in memory: as a tensor core holds it, so that no value moves between threads.

It is [strips of 16 values, tiles of 8 keys, 128]. Value 8h + r and key 2c + e of a tile lie at 16r + 4c + 2h + e.
"""

import triton.language as tl

from longstride.kernels.triton.primitives import device_function, load_before_wait


@device_function
def load_state(head, first, wanted, SIZES, KEYS: tl.constexpr, VALUES: tl.constexpr):
    """[VALUES, KEYS] from value `first` on, and zeros unless `wanted`. SIZES holds the real key and value sizes."""
    place, inside = _places(head, first, SIZES, KEYS, VALUES)
    tiles = tl.reshape(
        load_before_wait(place, tl.where(wanted, inside, False), 0.0), (VALUES // 16, KEYS // 8, 8, 4, 2, 2)
    )
    return tl.reshape(tl.permute(tiles, (0, 4, 2, 1, 3, 5)), (VALUES, KEYS))


@device_function
def store_state(head, first, state, SIZES):
    VALUES: tl.constexpr = state.shape[0]
    KEYS: tl.constexpr = state.shape[1]
    place, inside = _places(head, first, SIZES, KEYS, VALUES)
    tiles = tl.permute(tl.reshape(state, (VALUES // 16, 2, 8, KEYS // 8, 4, 2)), (0, 3, 2, 4, 1, 5))
    tl.store(place, tl.reshape(tiles, (VALUES // 16, KEYS // 8, 128)), inside)


@device_function
def _places(head, first, SIZES, KEYS: tl.constexpr, VALUES: tl.constexpr):
    strip, tile = first // 16 + tl.arange(0, VALUES // 16)[:, None, None], tl.arange(0, KEYS // 8)[None, :, None]
    place = head + (strip * (16 * SIZES[0]) + tl.arange(0, 128)[None, None, :]) + tile * 128
    return place, (tile < SIZES[0] // 8) & (strip < SIZES[1] // 16)
