"""The GEMM of a linear layer, or of several matrices side by side, in every weight format and for any M.

`gemm_kernel` gives each program one [BLOCK_M, BLOCK_N] tile of the output. The program
1. asks the L2 cache for its first weights, while the kernel before it finishes (PDL),
2. runs the main loop (see `mainloop`), and
3. runs the fused epilogue (see `epilogue`).

Split-K is deterministic: K is cut into equal parts, each part is summed alone, and the partial sums are added in order.
Either one program does all of that, or each split has a program of its own and `split_k_reduce_kernel` adds them. The
bits are the same both ways, so the choice may depend on M.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from longstride.kernels.triton.gemm.configs import choose_gemm_config, choose_split_k
from longstride.kernels.triton.gemm.epilogue import OutputArg, gemm_epilogue, store_accumulator
from longstride.kernels.triton.gemm.input_arg import prepare_input
from longstride.kernels.triton.gemm.mainloop import gemm_mainloop
from longstride.kernels.triton.gemm.packing import PANEL_ROWS, uses_fragment_layout
from longstride.kernels.triton.gemm.tile_rows import TileRows
from longstride.kernels.triton.gemm.weight_arg import PANEL_N, weight_arg
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import (
    cdiv,
    device_function,
    pdl_begin,
    pdl_launch_dependents,
    pdl_wait,
    prefetch_l2,
)
from longstride.kernels.triton.tensors import empty_aligned
from longstride.kernels.weights import Weight

_GROUP_SIZE_M = 8  # tiles along M that run side by side, and so share each tile of weights in the L2 cache
_REDUCE_BLOCK_N = 512


def linear(gpu: Gpu, x: Tensor, weight: Weight, num_tokens: Tensor, out: Tensor, *, add_residual: bool) -> Tensor:
    """Writes x @ weight^T to `out`, or adds it to the residual there."""
    partials = _launch_gemm(gpu, x, weight, num_tokens, out, add_residual=add_residual)
    if partials is None:
        return out

    split_k, M, _ = partials.shape
    block_m = gpu.block_size(1 if M <= 16 else 4, interpreted=32)
    grid = (triton.cdiv(M, block_m), triton.cdiv(weight.out_features, _REDUCE_BLOCK_N), weight.num_experts)
    gpu.launch(
        split_k_reduce_kernel,
        grid,
        partials_ptr=partials,
        M=M,
        w=weight_arg(gpu, weight),
        num_tokens_ptr=num_tokens,
        out=OutputArg(out, out.stride(0)),
        ADD_RESIDUAL=add_residual,
        SPLIT_K=split_k,
        NUM_MATRICES=weight.num_experts,
        BLOCK_M=block_m,
        BLOCK_N=_REDUCE_BLOCK_N,
        enable_fp_fusion=False,
    )
    return out


def linear_partial_sums(gpu: Gpu, x: Tensor, weight: Weight, num_tokens: Tensor) -> Tensor:
    """Returns x @ weight^T as float32 [splits, M, at least N]. A caller that adds the splits itself saves a launch."""
    out = empty_aligned(len(x), weight.out_features, torch.float32, x.device)
    needs_epilogue = weight.bias is not None or weight.output_scale != 1
    if needs_epilogue:
        return linear(gpu, x, weight, num_tokens, out, add_residual=False).unsqueeze(0)

    partials = _launch_gemm(gpu, x, weight, num_tokens, out, add_residual=False)
    return out.unsqueeze(0) if partials is None else partials


def _launch_gemm(
    gpu: Gpu, x: Tensor, weight: Weight, num_tokens: Tensor, out: Tensor, *, add_residual: bool
) -> Tensor | None:
    """Launches `gemm_kernel`. If the splits run in parallel, it leaves `out` alone and returns their partial sums."""
    M = len(x)
    config = choose_gemm_config(gpu, M, weight, x.dtype)
    split_k = choose_split_k(weight)
    num_parallel_splits = split_k if config.parallel_split_k else 1

    partials = None
    if num_parallel_splits > 1:
        padded_n = triton.cdiv(weight.out_features, PANEL_ROWS) * PANEL_ROWS
        partials = x.new_empty(num_parallel_splits, M, weight.num_experts * padded_n, dtype=torch.float32)

    x_arg = prepare_input(gpu, x, weight)
    w_arg = weight_arg(gpu, weight)
    use_tma = config.use_tma and gpu.has_tma and weight.in_features % 16 == 0
    x_desc = None
    w_desc = None
    if use_tma:
        x_desc = TensorDescriptor.from_tensor(x_arg.data, [config.block_m, config.block_k])
        if not uses_fragment_layout(weight.format):
            w_desc = TensorDescriptor.from_tensor(w_arg.data, [config.block_n, config.block_k])

    num_pid_m = triton.cdiv(M, config.block_m)
    num_pid_n = triton.cdiv(weight.out_features, config.block_n)
    grid = (
        min(num_pid_m, _GROUP_SIZE_M),
        weight.num_experts * num_pid_n,
        triton.cdiv(num_pid_m, _GROUP_SIZE_M) * num_parallel_splits,
    )
    gpu.launch(
        gemm_kernel,
        grid,
        x=x_arg,
        w=w_arg,
        x_desc=x_desc,
        w_desc=w_desc,
        num_tokens_ptr=num_tokens,
        out=OutputArg(out, out.stride(0)),
        partials_ptr=partials,
        M=M,
        ADD_RESIDUAL=add_residual,
        SPLIT_K=split_k,
        NUM_MATRICES=weight.num_experts,
        EVEN_K=weight.in_features % config.block_k == 0,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
        PREFETCH_K=config.prefetch_k if use_tma else 0,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        enable_fp_fusion=False,
    )
    return partials


@triton.jit(do_not_specialize=["M"])
def gemm_kernel(
    x,
    w,
    x_desc,
    w_desc,
    num_tokens_ptr,
    out,
    partials_ptr,  # [SPLIT_K, M, NUM_MATRICES, padded N], or None if each program adds up all its splits
    M,
    ADD_RESIDUAL: tl.constexpr,
    SPLIT_K: tl.constexpr,
    NUM_MATRICES: tl.constexpr,
    EVEN_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PREFETCH_K: tl.constexpr,
):
    """The grid is [tiles of one group along M, matrices * tiles along N, groups along M * parallel splits]."""
    PARALLEL_SPLITS: tl.constexpr = 1 if partials_ptr is None else SPLIT_K
    pid_m = tl.program_id(2) // PARALLEL_SPLITS * tl.num_programs(0) + tl.program_id(0)
    m_start = pid_m * BLOCK_M

    matrix = tl.program_id(1) // cdiv(w.out_features, BLOCK_N) if NUM_MATRICES > 1 else 0
    pid_n = tl.program_id(1) - matrix * cdiv(w.out_features, BLOCK_N)
    n_start = pid_n * BLOCK_N
    padded_n = cdiv(w.out_features, PANEL_N) * PANEL_N

    pid_k = tl.program_id(2) % PARALLEL_SPLITS
    # Written as a multiple of BLOCK_K, which tells the compiler the alignment of each split's start.
    split_size = w.in_features if SPLIT_K == 1 else w.in_features // (SPLIT_K * BLOCK_K) * BLOCK_K

    if PREFETCH_K:
        _prefetch_weights(w, matrix * padded_n, n_start, pid_k * split_size, split_size, BLOCK_N, PREFETCH_K)
    pdl_wait()
    if not ADD_RESIDUAL and w.ACTIVATION == "identity":  # the next kernel is no GEMM, and can load its state meanwhile
        pdl_launch_dependents()
    num_tokens = tl.load(num_tokens_ptr)
    if BLOCK_M > 16 and m_start >= num_tokens:  # a smaller tile starts without waiting for that load
        return

    acc = tl.full((BLOCK_N, BLOCK_M), 0, tl.float32)
    for split in range(SPLIT_K // PARALLEL_SPLITS):
        partial = gemm_mainloop(
            x,
            w,
            rows=TileRows(m_start, M),
            expert=matrix,
            n_start=n_start,
            k_start=(pid_k + split) * split_size,
            k_size=split_size,
            BLOCK_M=BLOCK_M,
            BLOCK_N=BLOCK_N,
            BLOCK_K=BLOCK_K,
            EVEN_K=EVEN_K,
            NUM_MATRICES=NUM_MATRICES,
            x_desc=x_desc,
            w_desc=w_desc,
        )
        acc = partial if SPLIT_K == PARALLEL_SPLITS else acc + partial
    pdl_launch_dependents()  # any sooner, and the next GEMM's programs would crowd onto the few SMs that have room

    if partials_ptr is None:
        matrix_out = OutputArg(out.data + matrix * w.out_features, out.stride)
        store_accumulator(acc, w, 0, TileRows(m_start, num_tokens), n_start, matrix_out, ADD_RESIDUAL)
    else:
        offs_m = m_start + tl.arange(0, BLOCK_M)[:, None]
        offs_n = n_start + tl.arange(0, BLOCK_N)[None, :]
        partial_rows = (pid_k * M + offs_m) * NUM_MATRICES + matrix
        partial_ptrs = partials_ptr + partial_rows * padded_n + offs_n
        tl.store(partial_ptrs, tl.trans(acc), (offs_m < num_tokens) & (offs_n < padded_n))


@device_function
def _prefetch_weights(w, matrix_n_start, n_start, k_start, k_size, BLOCK_N: tl.constexpr, PREFETCH_K: tl.constexpr):
    """Asks the L2 cache for the start of a tile's weight rows. Each row is two requests, so every thread makes one."""
    request = tl.arange(0, 2 * BLOCK_N)
    request_size = tl.minimum(k_size, PREFETCH_K) // 16 * 8  # half of the inputs, in whole 16 bytes
    offs_n = tl.minimum(n_start + request // 2, w.out_features - 1).to(tl.int64)
    row_ptrs = w.data + (matrix_n_start + offs_n) * w.in_features
    prefetch_l2(row_ptrs + k_start + request % 2 * request_size, request_size)


@triton.jit(do_not_specialize=["M"])
def split_k_reduce_kernel(
    partials_ptr,
    M,
    w,
    num_tokens_ptr,
    out,
    ADD_RESIDUAL: tl.constexpr,
    SPLIT_K: tl.constexpr,
    NUM_MATRICES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Adds the partial sums of `gemm_kernel` in order, and runs the epilogue."""
    pdl_begin()
    matrix = tl.program_id(2) if NUM_MATRICES > 1 else 0
    m_start = tl.program_id(0) * BLOCK_M
    n_start = tl.program_id(1) * BLOCK_N
    offs_m = m_start + tl.arange(0, BLOCK_M)[:, None]
    offs_n = n_start + tl.arange(0, BLOCK_N)[None, :]
    padded_n = cdiv(w.out_features, PANEL_N) * PANEL_N
    num_tokens = tl.load(num_tokens_ptr)

    acc = tl.full((BLOCK_M, BLOCK_N), 0, tl.float32)
    for split in tl.static_range(SPLIT_K):
        partial_rows = (split * M + offs_m) * NUM_MATRICES + matrix
        partial_ptrs = partials_ptr + partial_rows * padded_n + offs_n
        acc += tl.load(partial_ptrs, (offs_m < M) & (offs_n < padded_n))

    matrix_out = OutputArg(out.data + matrix * w.out_features, out.stride)
    gemm_epilogue(acc, w, 0, TileRows(m_start, num_tokens), n_start, matrix_out, ADD_RESIDUAL)
