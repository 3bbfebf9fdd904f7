"""Prepares the activations of a GEMM as one kernel argument.

Most weights take their input as it is. Two kinds need one more launch: a weight with an input permutation (GPTQ's
`desc_act`) needs the columns in its own order, and an FP8_W8A8 weight needs them quantized to FP8 group by group.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.triton.fp8 import E4M3_MAX, store_fp8, view_as_fp8
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import device_function, pdl_begin, store_rounded, to_float32
from longstride.kernels.triton.tensors import empty_aligned, ensure_aligned
from longstride.kernels.weights import Weight, WeightFormat


class InputArg(NamedTuple):
    """The [M, K] activations of a GEMM as kernels take them."""

    data: Tensor
    stride: int
    scales: Tensor | None  # float32 [rows, groups], if the data is FP8
    REPEAT: tl.constexpr  # row m of the GEMM reads row m // REPEAT of the data


def prepare_input(gpu: Gpu, x: Tensor, weight: Weight, repeat: int = 1, expert_ids: Tensor | None = None) -> InputArg:
    """Permutes and quantizes `x` as far as `weight` needs it.

    In an MoE layer each row of `x` feeds `repeat` rows of the GEMM, and `expert_ids` holds the expert of each of those.
    """
    needs_fp8 = weight.format is WeightFormat.FP8_W8A8
    needs_permutation = weight.input_permutation is not None
    if not needs_fp8 and not needs_permutation:
        x = ensure_aligned(x)
        return InputArg(x, x.stride(0), scales=None, REPEAT=tl.constexpr(repeat))

    num_copies = repeat if needs_permutation else 1  # each expert has a permutation of its own
    num_rows = len(x) * num_copies
    in_features = weight.in_features if needs_permutation else x.shape[1]
    num_groups = in_features // weight.group_size
    if needs_fp8:
        out = view_as_fp8(gpu, empty_aligned(num_rows, in_features, torch.uint8, x.device))
        scales = x.new_empty(num_rows, num_groups, dtype=torch.float32)
    else:
        out = empty_aligned(num_rows, in_features, x.dtype, x.device)
        scales = None

    block_k = triton.next_power_of_2(weight.group_size)
    block_groups = max(1, gpu.block_size(1024, interpreted=16384) // block_k)
    gpu.launch(
        quantize_fp8_kernel if needs_fp8 else permute_columns_kernel,
        (triton.cdiv(num_rows * num_groups, block_groups),),
        source=_Source(x, x.stride(0), weight.input_permutation, expert_ids),
        out=_Destination(out, out.stride(0), scales),
        num_rows=num_rows,
        num_groups=num_groups,
        num_copies=num_copies,
        GROUP_SIZE=weight.group_size,
        BLOCK_GROUPS=block_groups,
        BLOCK_K=block_k,
    )
    return InputArg(out, out.stride(0), scales, REPEAT=tl.constexpr(repeat // num_copies))


class _Source(NamedTuple):
    data: Tensor
    stride: int
    permutation: Tensor | None  # [experts, in_features]
    expert_ids: Tensor | None  # whose permutation each row of the destination takes


class _Destination(NamedTuple):
    data: Tensor
    stride: int
    scales: Tensor | None


@triton.jit(do_not_specialize=["num_rows", "num_groups", "num_copies"])
def quantize_fp8_kernel(
    source,
    out,
    num_rows,
    num_groups,
    num_copies,
    GROUP_SIZE: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Quantizes each group with the scale that takes its largest magnitude to FP8's. It also permutes, if asked."""
    pdl_begin()
    offs_group, offs_m, offs_k, mask = _group_offsets(num_rows, num_groups, GROUP_SIZE, BLOCK_GROUPS, BLOCK_K)
    x = _load_permuted(source, offs_m, offs_k, mask, num_rows, num_groups, num_copies, GROUP_SIZE)

    amax = tl.max(tl.abs(x), 1, keep_dims=True)
    scale = tl.div_rn(tl.maximum(amax, 1e-30), E4M3_MAX)
    tl.store(out.scales + offs_group, scale, offs_m < num_rows)
    store_fp8(out.data + offs_m * out.stride + offs_k, x, scale, mask)


@triton.jit(do_not_specialize=["num_rows", "num_groups", "num_copies"])
def permute_columns_kernel(
    source,
    out,
    num_rows,
    num_groups,
    num_copies,
    GROUP_SIZE: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Copies the activations with their columns in the weight's order."""
    pdl_begin()
    _, offs_m, offs_k, mask = _group_offsets(num_rows, num_groups, GROUP_SIZE, BLOCK_GROUPS, BLOCK_K)
    x = _load_permuted(source, offs_m, offs_k, mask, num_rows, num_groups, num_copies, GROUP_SIZE)
    store_rounded(out.data + offs_m * out.stride + offs_k, x, mask)


@device_function
def _group_offsets(num_rows, num_groups, GROUP_SIZE: tl.constexpr, BLOCK_GROUPS: tl.constexpr, BLOCK_K: tl.constexpr):
    """Returns this program's groups, counted across all rows, with their rows, columns and mask in the destination."""
    offs_group = tl.program_id(0) * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)[:, None]
    offs_in_group = tl.arange(0, BLOCK_K)[None, :]
    offs_m = (offs_group // num_groups).to(tl.int64)
    offs_k = offs_group % num_groups * GROUP_SIZE + offs_in_group
    mask = (offs_m < num_rows) & (offs_in_group < GROUP_SIZE)
    return offs_group, offs_m, offs_k, mask


@device_function
def _load_permuted(source, offs_m, offs_k, mask, num_rows, num_groups, num_copies, GROUP_SIZE: tl.constexpr):
    """Loads the values that belong at these places of the destination, as float32."""
    source_k = offs_k
    if source.permutation is not None:
        permutation_ptr = source.permutation
        if source.expert_ids is not None:
            expert = tl.load(source.expert_ids + offs_m, offs_m < num_rows, 0)
            permutation_ptr += expert * num_groups * GROUP_SIZE
        source_k = tl.load(permutation_ptr + offs_k, mask, 0)
        mask &= source_k >= 0

    source_m = offs_m // num_copies
    return to_float32(tl.load(source.data + source_m * source.stride + source_k, mask, 0.0))
