"""Chooses the tiles of the Hopper GEMMs. A tile decides a GEMM's speed and never its bits.

With few tokens a GEMM is bound by memory, and its tile was measured on an H200 in whole layers. With more,
the tile is the one that loses least to wave quantization.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from triton import cdiv

from longstride.kernels.hopper.driver import K_BLOCK_BYTES
from longstride.kernels.hopper.wgmma import WGMMA_M
from longstride.kernels.triton.gemm.configs import choose_split_k
from longstride.kernels.triton.gemm.packing import PANEL_ROWS
from longstride.kernels.weights import Weight

FEW_TOKENS = 16
MAX_PARALLEL_SPLIT_TOKENS = 128
MIN_SPLIT_FEATURES = 1024  # above FEW_TOKENS, a narrower weight whose K is split has too few tiles
MAX_FEATURES = 256  # of a tile of 16-bit or FP8 weights
_MIN_TOKENS = 8
_MAX_TOKENS = 128  # of a tile with two consumers
_MIN_FEATURES = 32
_MAX_PANEL_FEATURES = 320
_MAX_NARROW_FEATURES = 128
_MAX_SHORT_ROW_BYTES = 4096
_NARROW_RING_BYTES = 40 * 1024
_GATED_RING_BYTES = 80 * 1024
_LORA_GATED_RING_BYTES = 112 * 1024  # it has one more kernel to wait for
_HALF_SM_BYTES = 112 * 1024
_DEEP_RING_BYTES = 176 * 1024
_TILE_OVERHEAD = 30  # what starting and storing a tile costs, in rows of its varying side
_FEW_TOKEN_OVERHEAD = 8
_MIN_DECODE_BITS = 4  # no format decodes faster than memory delivers this many bits a weight
_GRID_DECODE_BITS = 7


@dataclass(frozen=True)
class GemmTile:
    tokens: int
    features: int
    stage_k_blocks: int  # a k-block is 128 bytes of a row of activations
    max_stages: int = 8  # it gets fewer if shared memory runs out
    blocks_per_sm: int = 1
    cluster_size: int = 1  # its blocks share the weights, or in the dequantizing GEMM the activations
    parallel_split_k: bool = False  # whether the blocks of that GEMM's cluster take a part of K each instead
    matrix_features: int = 0  # in a grouped GEMM, the rows of each of the weight's matrices


def few_token_tile(num_sms: int, max_tokens: int, weight: Weight, split_k: int, *, has_lora: bool = False) -> GemmTile:
    """Chooses the tile for 16-bit or FP8 weights, up to FEW_TOKENS, or somewhat more with LoRA adapters."""
    tokens = tile_tokens(max_tokens)
    split_bytes = weight.in_features * weight.data.itemsize // split_k  # of one row
    features = _even_features(num_sms, weight, split_k, 16 if weight.gated else 8, WGMMA_M)
    features = max(features, _MIN_FEATURES)

    if tokens > FEW_TOKENS:  # activations take half of the ring, which is therefore as deep as it can be
        stage_k_blocks = 4 if features == _MIN_FEATURES and split_k == 1 else 2
        return GemmTile(tokens, features, stage_k_blocks, cluster_size=split_k, parallel_split_k=split_k > 1)

    # A short GEMM leaves room for the next to load ahead. A long one has its SM alone, and loads ahead for itself.
    is_short = split_k > 1 or split_bytes <= _MAX_SHORT_ROW_BYTES
    if split_k > 1:  # the ring should hold all that a block reads
        num_rows = _HALF_SM_BYTES // split_bytes - tokens
        features = min(features, max(num_rows // 16 * 16, _MIN_FEATURES))

    has_long_splits = split_k > 1 and split_bytes > _MAX_SHORT_ROW_BYTES
    if weight.out_features <= _MAX_NARROW_FEATURES and not has_long_splits:  # it runs beside a wide GEMM
        ring_bytes = _NARROW_RING_BYTES
        stage_k_blocks = 4
    elif is_short:
        ring_bytes = _HALF_SM_BYTES
        stage_k_blocks = 2
    elif weight.gated:  # the loads of a deep ring would delay the norm before it
        ring_bytes = _LORA_GATED_RING_BYTES if has_lora else _GATED_RING_BYTES
        stage_k_blocks = 2
    else:
        ring_bytes = _DEEP_RING_BYTES
        stage_k_blocks = 4
    stage_bytes = stage_k_blocks * (features + tokens) * K_BLOCK_BYTES
    return GemmTile(
        tokens,
        features,
        stage_k_blocks,
        max_stages=max(ring_bytes // stage_bytes, 2),
        blocks_per_sm=2 if is_short else 1,
        cluster_size=split_k,
        parallel_split_k=split_k > 1,
    )


def dequantizing_tile(num_sms: int, max_tokens: int, weight: Weight) -> GemmTile:
    """Chooses the tile for weights that are dequantised in registers."""
    split_k = choose_split_k(weight)
    tokens = tile_tokens(max_tokens)
    if max_tokens <= FEW_TOKENS:
        features = max(_even_features(num_sms, weight, split_k, 16, _MAX_PANEL_FEATURES), WGMMA_M)
        return GemmTile(tokens, features, 4, max_stages=4, cluster_size=split_k, parallel_split_k=split_k > 1)
    if max_tokens <= _MAX_TOKENS:
        widths = (64, 128, 192) if tokens == _MAX_TOKENS else (64, 128, 192, 256, _MAX_PANEL_FEATURES)
        features = _cheapest_side(widths, weight.out_features, split_k, num_sms)
        return GemmTile(tokens, features, 2, max_stages=5, cluster_size=split_k, parallel_split_k=split_k > 1)

    heights = (128, 160, 176) if split_k > 1 else (128, 256)  # a split needs a second set of accumulators
    overhead = 0 if split_k > 1 else _TILE_OVERHEAD
    tokens = _cheapest_side(heights, max_tokens, cdiv(weight.out_features, 128), num_sms, overhead)
    return GemmTile(tokens, 128, 2, cluster_size=2)


def side_by_side_tiles(num_sms: int, max_tokens: int, weights: Sequence[Weight]) -> list[GemmTile]:
    """Chooses tiles for dequantizing GEMMs of the same input.

    With few tokens they divide the SMs by their work, and run as one wave. One after another, each would pay for
    starting and draining its pipeline. Two blocks on one SM are slower still.
    """
    widths = [_MAX_PANEL_FEATURES] * len(weights)

    def count_blocks() -> int:
        return sum(cdiv(weight.out_features, width) for weight, width in zip(weights, widths, strict=True))

    if max_tokens > FEW_TOKENS or len(weights) < 2 or count_blocks() > num_sms:
        return [dequantizing_tile(num_sms, max_tokens, weight) for weight in weights]

    narrowable = list(range(len(weights)))
    while narrowable:
        slowest = max(narrowable, key=lambda index: widths[index] * _cost_in_bits(weights[index]))
        widths[slowest] -= PANEL_ROWS
        if widths[slowest] < WGMMA_M or count_blocks() > num_sms:
            widths[slowest] += PANEL_ROWS
            narrowable.remove(slowest)
    return [GemmTile(tile_tokens(max_tokens), width, 4, max_stages=4) for width in widths]


def _cost_in_bits(weight: Weight) -> int:
    """Returns how long a weight takes, as the bits that memory would deliver meanwhile."""
    return _GRID_DECODE_BITS if weight.format.has_grid else max(weight.format.bits, _MIN_DECODE_BITS)


def split_tile(max_tokens: int, split_k: int) -> GemmTile:
    """Chooses the tile for 16-bit weights whose splits of K run side by side, above FEW_TOKENS."""
    return GemmTile(tile_tokens(max_tokens), WGMMA_M, 2, blocks_per_sm=2, cluster_size=split_k, parallel_split_k=True)


def many_token_tile(num_sms: int, max_tokens: int, weight: Weight) -> GemmTile:
    """Chooses the tile for 16-bit or FP8 weights, above FEW_TOKENS."""
    tokens = tile_tokens(max_tokens)
    num_m_tiles = cdiv(max_tokens, tokens)
    widths = [64, 96, 128, 160, 192, 256] if tokens == _MAX_TOKENS else [32, 64, 96, 128]
    if not weight.format.quantized and choose_split_k(weight) > 1:  # a split needs a second set of accumulators
        widths = [width for width in widths if width < MAX_FEATURES]
    features = _cheapest_side(widths, weight.out_features, num_m_tiles, num_sms)
    stage_k_blocks = {32: 4, 64: 2, 96: 2}.get(features, 1)
    return GemmTile(tokens, features, stage_k_blocks, cluster_size=min(num_m_tiles, 2))


def _even_features(num_sms: int, weight: Weight, split_k: int, alignment: int, max_features: int) -> int:
    """Returns the features of a tile with which all SMs get about as many, in as few waves as possible."""
    num_clusters = num_sms // split_k
    if split_k > 2:  # a cluster lies within one of the GPU's groups of 16 or 18 SMs, so some SMs get none
        num_clusters = num_clusters * 7 // 8
    if split_k > 1:  # such a cluster takes only one tile
        return min(int(cdiv(weight.out_features, num_clusters * alignment)) * alignment, max_features)
    widths = range(_MIN_FEATURES, max_features + 1, alignment)
    return _cheapest_side(widths, weight.out_features, 1, num_sms, overhead=_FEW_TOKEN_OVERHEAD)


def within_matrices(tile: GemmTile, matrix_features: int) -> GemmTile:
    """Narrows a tile to a power of two, for a grouped GEMM whose matrices have a multiple of MAX_FEATURES rows."""
    features = 1 << (tile.features.bit_length() - 1)
    return replace(tile, features=features, matrix_features=matrix_features)


def tile_tokens(max_tokens: int) -> int:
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
