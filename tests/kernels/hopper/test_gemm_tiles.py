"""How GEMMs of one input divide a GPU's SMs."""

import pytest
import torch

from longstride.kernels.weights import Weight, WeightFormat

pytest.importorskip("cuda.bindings")

NUM_SMS = 132


def choose_tiles(max_tokens, *parts):
    from longstride.kernels.hopper.gemm_tiles import side_by_side_tiles

    weights = [Weight(size, 5120, format, False, torch.empty(0)) for format, size in parts]
    return side_by_side_tiles(NUM_SMS, max_tokens, weights)


def test_projections_fit_in_one_wave_and_a_slow_format_gets_more_of_it():
    parts = [(WeightFormat.IQ4, 10_240), (WeightFormat.IQ3_S, 10_240), (WeightFormat.INT8, 96)]
    tiles = choose_tiles(4, *parts)

    fast, slow, narrow = (-(-size // tile.features) for (_, size), tile in zip(parts, tiles, strict=True))
    assert 0.9 * NUM_SMS < fast + slow + narrow <= NUM_SMS
    assert slow > 1.5 * fast
    assert {tile.cluster_size for tile in tiles} == {1}


@pytest.mark.parametrize(("max_tokens", "size"), [(32, 8192), (1, 32_768)])
def test_many_tokens_or_weights_too_wide_for_one_wave_take_their_own_tiles(max_tokens, size):
    part = (WeightFormat.INT4_K, size)
    assert choose_tiles(max_tokens, part, part) == 2 * choose_tiles(max_tokens, part)
