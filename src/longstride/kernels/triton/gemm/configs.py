"""Chooses the tile sizes and launch options of dense GEMMs. Nothing is tuned at run time.

The tables were measured on an H200 or an H100; for small M, inside whole steps.

Only `choose_split_k` affects a result's bits, and it never looks at M. For quantized weights a tile needs BLOCK_M of at
least 16 and BLOCK_N of at least 64: a smaller one takes other instructions, which sum in another order.
"""

from typing import NamedTuple

import torch

from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import INTERPRETED
from longstride.kernels.weights import GROUP_SIZES, Weight, WeightFormat


class GemmConfig(NamedTuple):
    """The tile sizes and launch options of one GEMM."""

    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int

    # For dense GEMMs.
    use_tma: bool = False  # on a GPU that has it
    parallel_split_k: bool = False  # give each split a program of its own, and add them up in a second kernel
    prefetch_k: int = 0  # with TMA: inputs whose weights are prefetched into L2 while the kernel before it ends

    # For the grouped GEMMs of MoE layers.
    programs_per_sm: int = 2
    tail_block_m: int = 0  # the height of a cheaper tile, for an expert that has no more rows than that left


class _Rule(NamedTuple):
    """A line of a table. A GEMM takes the first line that allows its M and its N."""

    max_m: int
    max_n: int
    config: GemmConfig


UNLIMITED = 2**31
_SMALL_N = 6144  # too few outputs to fill the GPU with the tiles of a wide matrix
_MEDIUM_N = 16384  # few enough tiles to leave room for deeper pipelines

_FLOAT_RULES = [
    _Rule(16, _SMALL_N, GemmConfig(16, 64, 256, 4, 5, use_tma=True)),
    _Rule(16, _MEDIUM_N, GemmConfig(16, 64, 128, 4, 5, use_tma=True, prefetch_k=128)),
    _Rule(16, 2 * _MEDIUM_N, GemmConfig(16, 64, 128, 4, 3, use_tma=True, prefetch_k=128)),
    _Rule(16, UNLIMITED, GemmConfig(16, 64, 128, 4, 3)),
    _Rule(128, _SMALL_N, GemmConfig(32, 64, 256, 4, 4, use_tma=True)),
    _Rule(UNLIMITED, 512, GemmConfig(32, 64, 256, 4, 4, use_tma=True)),
    _Rule(64, _MEDIUM_N, GemmConfig(64, 64, 128, 4, 3, use_tma=True)),
    _Rule(128, UNLIMITED, GemmConfig(64, 64, 64, 4, 4, use_tma=True)),
    _Rule(256, _SMALL_N, GemmConfig(128, 64, 128, 4, 4, use_tma=True)),
    _Rule(UNLIMITED, UNLIMITED, GemmConfig(256, 128, 64, 8, 4, use_tma=True)),
]
_FLOAT_SPLIT_K_RULES = [
    _Rule(16, UNLIMITED, GemmConfig(16, 64, 256, 4, 3, use_tma=True, parallel_split_k=True, prefetch_k=1024)),
    _Rule(128, UNLIMITED, GemmConfig(64, 64, 128, 4, 3, use_tma=True, parallel_split_k=True)),
    _Rule(1024, 512, GemmConfig(64, 64, 128, 4, 3, use_tma=True, parallel_split_k=True)),
    _Rule(UNLIMITED, 16, GemmConfig(64, 64, 128, 4, 3, use_tma=True, parallel_split_k=True)),
    _Rule(512, UNLIMITED, GemmConfig(64, 64, 128, 4, 3, use_tma=True)),
    _Rule(UNLIMITED, 512, GemmConfig(64, 64, 128, 4, 3, use_tma=True)),
    _Rule(UNLIMITED, UNLIMITED, GemmConfig(128, 128, 64, 8, 5, use_tma=True)),
]
_QUANTIZED_RULES = [
    _Rule(16, UNLIMITED, GemmConfig(16, 64, 256, 4, 4, parallel_split_k=True)),
    _Rule(128, _SMALL_N, GemmConfig(64, 64, 128, 4, 4, parallel_split_k=True)),
    _Rule(UNLIMITED, 512, GemmConfig(64, 64, 128, 4, 4, parallel_split_k=True)),
    _Rule(128, UNLIMITED, GemmConfig(64, 128, 128, 4, 3, parallel_split_k=True)),
    _Rule(512, _SMALL_N, GemmConfig(128, 128, 128, 8, 3, use_tma=True, parallel_split_k=True)),
    _Rule(UNLIMITED, _SMALL_N, GemmConfig(256, 128, 64, 8, 3, use_tma=True)),
    _Rule(UNLIMITED, UNLIMITED, GemmConfig(128, 128, 128, 8, 2, use_tma=True)),
]
_FOUR_BIT_RULES = [
    _Rule(16, 4096, GemmConfig(16, 64, 256, 4, 5, parallel_split_k=True)),
    *_QUANTIZED_RULES,
]
_W8A8_RULES = [
    _Rule(16, UNLIMITED, GemmConfig(16, 128, 128, 4, 4, parallel_split_k=True)),
    _Rule(128, _SMALL_N, GemmConfig(64, 64, 128, 4, 4, parallel_split_k=True)),
    _Rule(UNLIMITED, 512, GemmConfig(64, 64, 128, 4, 4, parallel_split_k=True)),
    _Rule(128, UNLIMITED, GemmConfig(64, 128, 128, 4, 4, parallel_split_k=True)),
    _Rule(UNLIMITED, UNLIMITED, GemmConfig(64, 128, 128, 4, 3, use_tma=True)),
]

# For each number of splits, from the most down, the largest N that takes it.
_QUANTIZED_SPLIT_K_MAX_N = {4: _SMALL_N, 2: _MEDIUM_N}
_FLOAT_SPLIT_K_MAX_N = {4: 2048}
_MAX_BLOCK_K = 256  # a split is a whole number of steps under every config
_MIN_SPLIT_SIZE = 512
_MIN_BLOCK_N = 64


def choose_split_k(weight: Weight) -> int:
    """Returns into how many equal parts K is split.

    Dequantizing needs more warps than the tiles along N alone would occupy, and so does a float matrix with a small N.
    """
    N = weight.num_experts * weight.out_features
    K = weight.in_features
    limits = _QUANTIZED_SPLIT_K_MAX_N if weight.format.quantized else _FLOAT_SPLIT_K_MAX_N
    for split_k, max_n in limits.items():
        splits_evenly = K % (split_k * _MAX_BLOCK_K) == 0
        if max_n >= N and splits_evenly and split_k * _MIN_SPLIT_SIZE <= K:
            return split_k
    return 1


def choose_gemm_config(gpu: Gpu, M: int, weight: Weight, dtype: torch.dtype) -> GemmConfig:
    config = fallback_config(gpu, M, weight, dtype) or _tuned_config(M, weight)
    return fit_to_weight(config, weight)


def fallback_config(gpu: Gpu, M: int, weight: Weight, dtype: torch.dtype) -> GemmConfig | None:
    """Returns the config for a case that the tuned tables do not cover, and None for one that they do."""
    if INTERPRETED:  # NumPy's order of summation depends on the tile's shape, so there is only one
        return GemmConfig(32, 256, 256, 4, 1, parallel_split_k=M <= 32)

    is_small = M <= 16
    if torch.float32 in (dtype, weight.format.dtype):
        return GemmConfig(16 if is_small else 64, 64, 32, 4, 2, parallel_split_k=is_small)
    if gpu.fits_hopper_tiles:
        return None
    if is_small:
        return GemmConfig(16, 64, 128, 4, 4, parallel_split_k=True)
    if weight.format is WeightFormat.FP8_W8A8:
        return GemmConfig(64, 64, 64, 4, 3)  # it holds two accumulators
    return GemmConfig(64, 128, 64, 4, 3)


def fit_to_weight(config: GemmConfig, weight: Weight) -> GemmConfig:
    """Changes a table's config as far as the weight's kind requires."""
    if weight.halves:  # each half needs a tile of its own, and may be of floats
        block_n = max(config.block_n, 2 * _MIN_BLOCK_N)
        return config._replace(block_n=block_n, block_k=min(config.block_k, 128), use_tma=False)

    # With FP8 activations a step of the main loop is one group, as scales then multiply each group's sum.
    if weight.format is WeightFormat.FP8_W8A8 and weight.group_size in GROUP_SIZES:
        return config._replace(block_k=weight.group_size)
    return config


def _tuned_config(M: int, weight: Weight) -> GemmConfig:
    N = weight.num_experts * weight.out_features
    return next(rule.config for rule in _rules_for(weight) if rule.max_m >= M and rule.max_n >= N)


def _rules_for(weight: Weight) -> list[_Rule]:
    if weight.format is WeightFormat.FP8_W8A8:
        return _W8A8_RULES
    if weight.format.quantized:
        return _FOUR_BIT_RULES if weight.format.bits == 4 else _QUANTIZED_RULES
    return _FLOAT_SPLIT_K_RULES if choose_split_k(weight) > 1 else _FLOAT_RULES
