"""RMSNorm over each of several groups of a token's channels. A program holds a whole group."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import pdl_begin, store_rounded
from longstride.kernels.triton.rms_norm import inverse_rms
from longstride.kernels.triton.tensors import head_ptr, heads_arg
from longstride.kernels.weights import RMSNorm


def group_rms_norm(gpu: Gpu, x: Tensor, norm: RMSNorm, dtype: torch.dtype) -> Tensor:
    M, num_groups, group_size = x.shape
    out = x.new_empty(M, num_groups * group_size, dtype=dtype)
    block_m = gpu.block_size(1, interpreted=64)
    block_n = triton.next_power_of_2(group_size)
    gpu.launch(
        group_rms_norm_kernel,
        (triton.cdiv(M, block_m), num_groups),
        x=heads_arg(x),
        weight_ptr=norm.weight,
        eps=norm.eps,
        out_ptr=out,
        stride_om=out.stride(0),
        M=M,
        GROUP_SIZE=group_size,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        num_warps=min(max(block_n // 512, 1), 8),
    )
    return out


@triton.jit(do_not_specialize=["M"])
def group_rms_norm_kernel(
    x, weight_ptr, eps, out_ptr, stride_om, M, GROUP_SIZE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
):
    token = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    group = tl.program_id(1)
    offs_n = tl.arange(0, BLOCK_N)[None, :]
    channel = group * GROUP_SIZE + offs_n
    weight = tl.load(weight_ptr + channel, offs_n < GROUP_SIZE)  # no kernel writes it
    pdl_begin()

    mask = (token < M) & (offs_n < GROUP_SIZE)
    values = tl.load(head_ptr(x, token, group) + offs_n, mask, 0.0)
    normalized = values * inverse_rms(values, GROUP_SIZE, eps)
    store_rounded(out_ptr + token.to(tl.int64) * stride_om + channel, normalized * weight, mask)
