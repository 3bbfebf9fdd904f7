"""Copies chosen rows of a matrix to float32: the embeddings of tokens, or the hidden states that need logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.triton.fp8 import from_fp8
from longstride.kernels.triton.gemm.dequantize import load_dequantized
from longstride.kernels.triton.gemm.weight_arg import PANEL_N, weight_arg
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import device_function, pdl_begin, to_float32
from longstride.kernels.triton.tensors import empty_aligned, tile_offsets
from longstride.kernels.weights import Weight

_GATHER_BLOCK_N = 1024
_EMBEDDING_BLOCK_K = 256


def gather_rows(gpu: Gpu, x: Tensor, indices: Tensor, num_rows: Tensor) -> Tensor:
    """Returns x[indices]. Rows past `num_rows[0]`, and those with a negative index, are zeros."""
    M = len(indices)
    N = x.shape[1]
    out = empty_aligned(M, N, torch.float32, x.device)
    block_m = gpu.block_size(1, interpreted=64)
    gpu.launch(
        gather_rows_kernel,
        (triton.cdiv(M, block_m), triton.cdiv(N, _GATHER_BLOCK_N)),
        x_ptr=x,
        stride_xm=x.stride(0),
        indices_ptr=indices,
        num_rows_ptr=num_rows,
        M=M,
        out_ptr=out,
        stride_om=out.stride(0),
        N=N,
        BLOCK_M=block_m,
        BLOCK_N=_GATHER_BLOCK_N,
    )
    return out


def embed(gpu: Gpu, weight: Weight, token_ids: Tensor, num_tokens: Tensor, vocab_start: int) -> Tensor:
    """Looks tokens up in the shard of a vocabulary that begins at `vocab_start`. Other tokens and padding get zeros."""
    M = len(token_ids)
    out = empty_aligned(M, weight.in_features, torch.float32, token_ids.device)
    block_m = gpu.block_size(1, interpreted=32)
    gpu.launch(
        embedding_kernel,
        (triton.cdiv(M, block_m), triton.cdiv(weight.in_features, _EMBEDDING_BLOCK_K)),
        w=weight_arg(gpu, weight),
        token_ids_ptr=token_ids,
        num_tokens_ptr=num_tokens,
        vocab_start=vocab_start,
        M=M,
        out_ptr=out,
        stride_om=out.stride(0),
        BLOCK_M=block_m,
        BLOCK_K=_EMBEDDING_BLOCK_K,
    )
    return out


@triton.jit(do_not_specialize=["M"])
def gather_rows_kernel(
    x_ptr,
    stride_xm,
    indices_ptr,
    num_rows_ptr,
    M,
    out_ptr,
    stride_om,
    N,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    pdl_begin()
    offs_m, offs_n = tile_offsets(BLOCK_M, BLOCK_N)
    is_real = offs_m < tl.load(num_rows_ptr)
    indices = tl.load(indices_ptr + offs_m, offs_m < M)
    indices = tl.where(is_real, indices, -1).to(tl.int64)

    x = tl.load(x_ptr + indices * stride_xm + offs_n, (indices >= 0) & (offs_n < N), 0.0)
    tl.store(out_ptr + offs_m * stride_om + offs_n, to_float32(x), (offs_m < M) & (offs_n < N))


@triton.jit(do_not_specialize=["vocab_start", "M"])
def embedding_kernel(
    w,
    token_ids_ptr,
    num_tokens_ptr,
    vocab_start,
    M,
    out_ptr,
    stride_om,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    pdl_begin()
    offs_m, offs_k = tile_offsets(BLOCK_M, BLOCK_K)
    indices = tl.load(token_ids_ptr + offs_m, offs_m < M, 0) - vocab_start
    is_real = offs_m < tl.load(num_tokens_ptr)
    is_found = is_real & (indices >= 0) & (indices < w.out_features)
    indices = tl.where(is_found, indices, 0).to(tl.int64)

    if w.BITS:
        embeddings = _load_rows_from_fragments(w, indices, tl.program_id(1) * BLOCK_K, BLOCK_M, BLOCK_K)
    else:
        embeddings = _load_row_major_rows(w, indices, offs_k)

    out_ptrs = out_ptr + offs_m * stride_om + offs_k
    embeddings = tl.where(is_found, embeddings * w.output_scale, 0)
    tl.store(out_ptrs, embeddings, (offs_m < M) & (offs_k < w.in_features))


@device_function
def _load_rows_from_fragments(w, indices, k_start, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr):
    """Dequantizes the whole panel around each row, and keeps that row."""
    indices = indices[:, :, None]
    panels = load_dequantized(w, indices // PANEL_N, k_start, BLOCK_K, EVEN_K=False, dtype=tl.float32)
    is_wanted = tl.arange(0, PANEL_N)[None, :, None] == indices % PANEL_N
    panels = tl.reshape(panels, (BLOCK_M, PANEL_N, BLOCK_K))
    return tl.sum(tl.where(is_wanted, panels, 0), 1)


@device_function
def _load_row_major_rows(w, indices, offs_k):
    values = tl.load(w.data + indices * w.in_features + offs_k, offs_k < w.in_features)
    if w.scales is None:
        rows = to_float32(values)
    else:
        group_size = w.GROUP_SIZE if w.GROUP_SIZE else w.in_features
        groups = indices // PANEL_N * (w.in_features // group_size) + offs_k // group_size
        offs_scale = groups * PANEL_N + indices % PANEL_N
        rows = from_fp8(values, tl.float32) * tl.load(w.scales + offs_scale, offs_k < w.in_features)
    return rows
