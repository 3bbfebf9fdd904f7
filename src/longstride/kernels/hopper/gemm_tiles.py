"""Chooses the tiles of the Hopper GEMMs. A tile decides a GEMM's speed and never its bits.

With few tokens a GEMM is bound by memory, and its tile was measured on an H200 in a chain of whole layers. With more,
the tile is the one that loses least to wave quantization.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from triton import cdiv

from longstride.kernels.triton.gemm.configs import choose_split_k
from longstride.kernels.weights import Weight

FEW_TOKENS = 16
_MIN_TOKENS = 8
_WGMMA_M = 64
_MAX_TOKENS = 128  # of a tile with two consumers
_TILE_OVERHEAD = 30  # what starting and storing a tile costs, in rows of its varying side


@dataclass(frozen=True)
class GemmTile:
    tokens: int
    features: int
    stage_k_blocks: int  # a k-block is 128 bytes of a row of activations
    max_stages: int = 8  # it gets fewer if shared memory runs out
    blocks_per_sm: int = 1
    cluster_size: int = 1  # its blocks share the weights, or in the int4 GEMM the activations
    parallel_split_k: bool = False  # whether the blocks of an int4 cluster take a part of K each instead
    launch_lead: int = 4  # the next kernel may start this many stages before the last load


def few_token_tile(num_sms: int, max_tokens: int, weight: Weight, split_k: int) -> GemmTile:
    """Chooses the tile for 16-bit or FP8 weights, up to FEW_TOKENS. Each SM gets about as many features."""
    alignment = 16 if weight.gated else 8
    num_clusters = num_sms // split_k
    features_per_cluster = cdiv(weight.out_features, num_clusters)
    num_waves = cdiv(features_per_cluster, _WGMMA_M)
    features = max(cdiv(features_per_cluster, num_waves * alignment) * alignment, 16)
    return GemmTile(
        _tile_tokens(max_tokens),
        features,
        stage_k_blocks=4,
        max_stages=min(8, 100_000 // (4 * 128 * (features + 8)) + 1),
        blocks_per_sm=2,
        cluster_size=split_k,
        parallel_split_k=split_k > 1,
        launch_lead=99,
    )


def int4_tile(num_sms: int, max_tokens: int, weight: Weight) -> GemmTile:
    split_k = choose_split_k(weight)
    if max_tokens <= _MAX_TOKENS:
        tokens = _tile_tokens(max_tokens)
        if tokens <= FEW_TOKENS and split_k == 4:
            return GemmTile(tokens, 64, 4, max_stages=5, blocks_per_sm=3, cluster_size=split_k, parallel_split_k=True)
        widths = (64, 128, 192) if tokens == _MAX_TOKENS else (64, 128, 192, 256, 320)
        features = _cheapest_side(widths, weight.out_features, split_k, num_sms)
        stage_k_blocks = 4 if tokens <= FEW_TOKENS else 2
        max_stages = 3 if tokens <= FEW_TOKENS else 5
        return GemmTile(
            tokens, features, stage_k_blocks, max_stages, cluster_size=split_k, parallel_split_k=split_k > 1
        )

    heights = (128, 160, 176) if split_k > 1 else (128, 256)  # a split needs a second set of accumulators
    overhead = 0 if split_k > 1 else _TILE_OVERHEAD
    tokens = _cheapest_side(heights, max_tokens, cdiv(weight.out_features, 128), num_sms, overhead)
    return GemmTile(tokens, 128, 2, cluster_size=2)


def many_token_tile(num_sms: int, max_tokens: int, weight: Weight) -> GemmTile:
    """Chooses the tile for 16-bit or FP8 weights, above FEW_TOKENS."""
    tokens = _tile_tokens(max_tokens)
    num_m_tiles = cdiv(max_tokens, tokens)
    widths = (64, 96, 128, 160, 192, 256) if tokens == _MAX_TOKENS else (32, 64, 96, 128)
    features = _cheapest_side(widths, weight.out_features, num_m_tiles, num_sms)
    stage_k_blocks = {32: 4, 64: 2, 96: 2}.get(features, 1)
    return GemmTile(tokens, features, stage_k_blocks, cluster_size=min(num_m_tiles, 2))


def _tile_tokens(max_tokens: int) -> int:
    power_of_two = 1 << (max_tokens - 1).bit_length()
    return min(max(power_of_two, _MIN_TOKENS), _MAX_TOKENS)


def _cheapest_side(
    sides: Iterable[int], extent: int, num_other_tiles: int, num_sms: int, overhead: int = _TILE_OVERHEAD
) -> int:
    """Chooses one side of a tile, along a dimension of that extent, given the tiles along the other."""

    def cost(side: int) -> int:
        num_waves = cdiv(cdiv(extent, side) * num_other_tiles, num_sms)
        return int(num_waves * (side + overhead))

    return min(sides, key=cost)
