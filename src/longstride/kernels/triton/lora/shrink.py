"""LoRA's first product: scale * x @ A.T, for each token's own adapter and each part of a weight.

Tokens stay in the step's order. A program takes a block of them, 16 ranks of one part, and one split of K, and passes
over the adapters that those tokens use. The splits depend on K alone, and `expand` adds them in order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.ops.lora import RANK_MULTIPLE, LoraWeights
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.lora.arguments import BLOCK_R, load_adapters, lora_arg
from longstride.kernels.triton.primitives import device_function, dot, pdl_exit, pdl_launch_dependents, pdl_wait

_MIN_SPLIT_SIZE = 1024
_MAX_SPLITS = 8
_SPLIT_MULTIPLE = 128
_MAX_TOKENS_FOR_PARALLEL_ADAPTERS = 256  # a larger step is mostly prefill, where a block of tokens has one adapter


def shrink(gpu: Gpu, x: Tensor, lora: LoraWeights, lora_indices: Tensor) -> Tensor:
    """Returns float32 [splits, tokens, parts, max_rank], written up to the highest rank of each token's adapter."""
    M, K = x.shape
    num_parts = len(lora.part_sizes)
    num_splits = min(triton.cdiv(K, _MIN_SPLIT_SIZE), _MAX_SPLITS)
    low_rank = x.new_empty(num_splits, M, num_parts, lora.max_rank, dtype=torch.float32)

    max_loras = len(lora.a)
    block_m = gpu.block_size(16, interpreted=64)
    lora_step = max_loras if M <= _MAX_TOKENS_FOR_PARALLEL_ADAPTERS else 1
    lora_step = gpu.block_size(lora_step, interpreted=1)
    gpu.launch(
        lora_shrink_kernel,
        (triton.cdiv(M, block_m) * lora_step, num_parts * lora.max_rank // RANK_MULTIPLE, num_splits),
        x_ptr=x,
        stride_xm=x.stride(0),
        lora=lora_arg(lora, lora_indices),
        low_rank_ptr=low_rank,
        M=M,
        K=K,
        split_size=triton.cdiv(K, num_splits * _SPLIT_MULTIPLE) * _SPLIT_MULTIPLE,
        lora_step=lora_step,
        BLOCK_M=block_m,
        BLOCK_K=gpu.block_size(32 if x.dtype == torch.float32 else 128, interpreted=1024),
        num_warps=2,
        num_stages=4,
    )
    return low_rank


@triton.jit(do_not_specialize=["M", "lora_step"])
def lora_shrink_kernel(
    x_ptr,
    stride_xm,
    lora,
    low_rank_ptr,
    M,
    K,
    split_size,
    lora_step,  # this many programs share a block of tokens, and each takes every `lora_step`th adapter
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    pdl_launch_dependents()
    offs_m = tl.program_id(0) // lora_step * BLOCK_M + tl.arange(0, BLOCK_M)
    part = tl.program_id(1) % lora.NUM_PARTS
    rank_start = tl.program_id(1) // lora.NUM_PARTS * BLOCK_R
    offs_r = rank_start + tl.arange(0, BLOCK_R)
    split = tl.program_id(2)
    k_start = split * split_size

    x_ptrs = x_ptr + offs_m[:, None].to(tl.int64) * stride_xm
    out_rows = (split * M + offs_m[:, None].to(tl.int64)) * lora.NUM_PARTS + part
    out_ptrs = low_rank_ptr + out_rows * lora.max_rank + offs_r[None, :]

    indices, ranks = load_adapters(lora, offs_m, M)
    is_own = indices % lora_step == tl.program_id(0) % lora_step
    pending = tl.where(is_own & (ranks > rank_start), indices, -1)
    index = tl.max(pending)
    while index >= 0:
        matrix = index * lora.NUM_PARTS + part
        a_ptrs = lora.a + (matrix * lora.max_rank + offs_r[None, :]).to(tl.int64) * lora.a_width
        scale = tl.load(lora.scales + matrix)
        has_ranks = tl.load(lora.ranks + matrix) > rank_start  # if not, `expand` needs zeros
        k_end = tl.where(has_ranks, tl.minimum(k_start + split_size, K), 0)

        uses_adapter = (pending == index)[:, None]
        pdl_wait()
        acc = _multiply(x_ptrs, uses_adapter, a_ptrs, k_start, k_end, BLOCK_M, BLOCK_K)
        tl.store(out_ptrs, acc * scale, uses_adapter)

        pending = tl.where(pending == index, -1, pending)
        index = tl.max(pending)
    pdl_exit()


@device_function
def _multiply(x_ptrs, mask_m, a_ptrs, k_start, k_end, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr):
    acc = tl.full((BLOCK_M, BLOCK_R), 0, tl.float32)
    for k in range(k_start, k_end, BLOCK_K):
        offs_k = tl.multiple_of(k, 16) + tl.arange(0, BLOCK_K)
        x = tl.load(x_ptrs + offs_k[None, :], mask_m & (offs_k[None, :] < k_end), 0.0)
        a = tl.load(a_ptrs + offs_k[:, None], offs_k[:, None] < k_end, 0.0)
        acc = dot(x, a, acc)
    return acc
