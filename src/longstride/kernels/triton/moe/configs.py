"""Chooses the tile sizes and launch options of an MoE layer's grouped GEMMs.

The tables were measured as those of `gemm.configs` were, and keep the same limits. No choice here affects a bit.
"""

from typing import NamedTuple

import torch

from longstride.kernels.triton.gemm.configs import UNLIMITED, GemmConfig, fallback_config, fit_to_weight
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import INTERPRETED
from longstride.kernels.weights import Weight


class _Rule(NamedTuple):
    """A line of a table. A layer takes the first line that allows the rows of its average expert."""

    max_rows_per_expert: int  # a step of up to _SMALL_M tokens counts as 0
    gate_up: GemmConfig
    down: GemmConfig


_SMALL_M = 16
_LARGE_EXPERT_SIZE = 2**23  # weights in one expert's matrix; a small step takes too few such experts to fill the GPU

_FOUR_BIT_RULES = [
    _Rule(
        max_rows_per_expert=0,
        gate_up=GemmConfig(16, 64, 128, 4, 5, programs_per_sm=5),
        down=GemmConfig(16, 128, 128, 4, 4, programs_per_sm=4),
    ),
    _Rule(
        max_rows_per_expert=16,
        gate_up=GemmConfig(32, 128, 128, 4, 3, programs_per_sm=4, tail_block_m=16),
        down=GemmConfig(32, 128, 128, 4, 3, programs_per_sm=4, tail_block_m=16),
    ),
    _Rule(
        max_rows_per_expert=UNLIMITED,
        gate_up=GemmConfig(64, 128, 64, 4, 4, programs_per_sm=3, tail_block_m=32),
        down=GemmConfig(64, 128, 64, 4, 4, programs_per_sm=3, tail_block_m=32),
    ),
]
_LARGE_FOUR_BIT_RULES = [
    _Rule(
        max_rows_per_expert=0,
        gate_up=GemmConfig(16, 64, 256, 4, 3, programs_per_sm=4),
        down=GemmConfig(16, 64, 256, 4, 3, programs_per_sm=4),
    ),
    _FOUR_BIT_RULES[1],
    _Rule(
        max_rows_per_expert=UNLIMITED,
        gate_up=GemmConfig(64, 128, 128, 4, 3, programs_per_sm=3, tail_block_m=16),
        down=GemmConfig(64, 128, 128, 4, 3, programs_per_sm=3, tail_block_m=16),
    ),
]
_OTHER_FORMAT_RULES = [  # their tiles take more shared memory or more registers
    _Rule(
        max_rows_per_expert=0,
        gate_up=GemmConfig(16, 64, 128, 4, 5, programs_per_sm=4),
        down=GemmConfig(16, 128, 128, 4, 4, programs_per_sm=3),
    ),
    _Rule(
        max_rows_per_expert=16,
        gate_up=GemmConfig(32, 128, 128, 4, 3, programs_per_sm=3, tail_block_m=16),
        down=GemmConfig(32, 128, 128, 4, 3, programs_per_sm=3, tail_block_m=16),
    ),
    _Rule(
        max_rows_per_expert=UNLIMITED,
        gate_up=GemmConfig(64, 128, 128, 4, 3, programs_per_sm=2, tail_block_m=16),
        down=GemmConfig(64, 128, 128, 4, 3, programs_per_sm=2, tail_block_m=16),
    ),
]


def choose_routed_config(gpu: Gpu, M: int, num_pairs: int, weight: Weight, dtype: torch.dtype) -> GemmConfig:
    """Returns the routed experts' config for M tokens that make `num_pairs` token-expert pairs."""
    config = fallback_config(gpu, M, weight, dtype) or _tuned_config(M, num_pairs, weight)
    return fit_to_weight(config, weight)


def choose_shared_config(routed_config: GemmConfig, M: int, routed: Weight, shared: Weight) -> GemmConfig:
    """Returns the shared expert's config, which takes about as much shared memory as the routed ones in its launch."""
    if INTERPRETED or shared.format is routed.format:
        config = routed_config
    elif 4 < M <= _SMALL_M and shared.has_activation and shared.format.bits == 16:
        config = routed_config._replace(block_n=16, block_k=128)  # narrow, as its programs also take routed tiles
    else:
        config = routed_config._replace(block_n=64, block_k=64)
    return fit_to_weight(config, shared)


def _tuned_config(M: int, num_pairs: int, weight: Weight) -> GemmConfig:
    rows_per_expert = 0 if M <= _SMALL_M else num_pairs / weight.num_experts
    rule = next(rule for rule in _rules_for(weight) if rows_per_expert <= rule.max_rows_per_expert)
    config = rule.gate_up if weight.has_activation else rule.down
    if weight.format.bits == 16:
        return config._replace(block_k=64)
    return config


def _rules_for(weight: Weight) -> list[_Rule]:
    if weight.format.bits > 4 or weight.format.has_super_groups or weight.format.codebook or weight.format.has_mins:
        return _OTHER_FORMAT_RULES
    if weight.out_features * weight.in_features >= _LARGE_EXPERT_SIZE:
        return _LARGE_FOUR_BIT_RULES
    return _FOUR_BIT_RULES
