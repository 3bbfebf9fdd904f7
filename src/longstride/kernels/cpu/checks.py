"""Checks of the ops' arguments. The C++ kernels trust these, so a mistake that passed here could corrupt memory."""

import torch
from torch import Tensor

from longstride.kernels.cpu import _native

DIM_MULTIPLE = 16  # head sizes and the like are whole vectors on every instruction set


def require(condition: bool, requirement: str) -> None:
    if not condition:
        raise ValueError(f"the CPU kernels need {requirement}")


def check_tensor(tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    if not tensor.is_cpu or tensor.dtype != dtype or tensor.shape != shape:
        found = f"{tensor.dtype} {tuple(tensor.shape)} on {tensor.device}"
        raise ValueError(f"the CPU kernels need {dtype} {shape} here, not {found}")


def check_head_groups(num_heads: int, num_kv_heads: int) -> None:
    has_equal_groups = 0 < num_kv_heads <= num_heads and num_heads % num_kv_heads == 0
    require(has_equal_groups, "heads in groups of equal size")


def check_head_dim(head_dim: int, max_head_dim: int = _native.MAX_HEAD_DIM) -> None:
    is_supported = 0 < head_dim <= max_head_dim and head_dim % DIM_MULTIPLE == 0
    require(is_supported, f"a head_dim that is a multiple of {DIM_MULTIPLE}, up to {max_head_dim}")


def check_rope_freqs(num_freqs: int, head_dim: int) -> None:
    require(2 * num_freqs <= head_dim, "at most one RoPE frequency for each two dimensions of a head")


def check_recurrent_heads(keys: Tensor, values: Tensor, ssm_state: Tensor, min_slots: int) -> None:
    """Checks a recurrent layer's [tokens, heads, head_dim] keys and values, and its state of a matrix for each head."""
    _, num_key_heads, key_dim = keys.shape
    _, num_heads, value_dim = values.shape
    check_head_groups(num_heads, num_key_heads)
    check_head_dim(key_dim)
    check_head_dim(value_dim)

    check_tensor(ssm_state, torch.float32, (max(len(ssm_state), min_slots), num_heads, key_dim, value_dim))
    require(ssm_state.stride()[2:] == (value_dim, 1), "each head's SSM state to be contiguous")
