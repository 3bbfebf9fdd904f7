"""The grouped GEMM of an MoE layer: one projection of the shared expert and of all chosen experts, in one launch.

`fused_moe_kernel` is persistent. The tiles form one flat list, first the shared expert's and then each chosen expert's,
and program p of P takes tiles p, p + P, p + 2P and so on. It finds a tile's expert from a prefix sum over the experts'
numbers of tiles, so the grid is fixed for a tier, the host reads nothing back, and no counter is shared.

A tile gathers its rows through the expert's list of token-expert pairs (see `routing`), and then runs the main loop and
the epilogue of the dense GEMM. Each pair has an output row of its own, so no two tiles write to the same place.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.triton.gemm.configs import GemmConfig
from longstride.kernels.triton.gemm.epilogue import OutputArg, store_accumulator
from longstride.kernels.triton.gemm.input_arg import InputArg, prepare_input
from longstride.kernels.triton.gemm.mainloop import gemm_mainloop
from longstride.kernels.triton.gemm.tile_rows import TileRows
from longstride.kernels.triton.gemm.weight_arg import WeightArg, weight_arg
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.moe.configs import choose_routed_config, choose_shared_config
from longstride.kernels.triton.moe.routing import MAX_UNCOMPACTED_TOKENS, Routing
from longstride.kernels.triton.primitives import (
    cdiv,
    device_function,
    load_before_wait,
    pdl_exit,
    pdl_launch_dependents,
    pdl_wait,
)
from longstride.kernels.weights import Weight


class ExpertGemm(NamedTuple):
    """One projection. For the routed experts `out` has a row for each pair, and for the shared one for each token."""

    x: Tensor
    weight: Weight
    out: Tensor


class _GemmArg(NamedTuple):
    """An `ExpertGemm` and its tile sizes, as one kernel argument."""

    x: InputArg
    w: WeightArg
    out: OutputArg
    BLOCK_N: tl.constexpr
    BLOCK_K: tl.constexpr
    EVEN_K: tl.constexpr


def grouped_gemm(
    gpu: Gpu,
    routing: Routing,
    num_tokens: Tensor,
    routed: ExpertGemm,
    shared: ExpertGemm | None = None,
    *,
    follows_grouped_gemm: bool = False,
) -> None:
    """Computes the routed experts' GEMM, and the shared expert's if there is one.

    `follows_grouped_gemm` promises that another grouped GEMM was launched since the routing. The routing is then
    complete when this kernel starts, and with few tokens a program finds its tile before it waits for its input.
    """
    M, num_experts = routing.expert_pairs.shape
    num_pairs = len(routed.out)
    config = choose_routed_config(gpu, M, num_pairs, routed.weight, routed.x.dtype)
    routed_arg = _gemm_arg(gpu, routed, config, routing.topk_ids)
    max_tiles_m = min(num_pairs, num_experts + num_pairs // config.block_m)
    max_tiles = max_tiles_m * triton.cdiv(routed.weight.out_features, config.block_n)

    shared_arg = None
    if shared is not None:
        shared_config = choose_shared_config(config, M, routed.weight, shared.weight)
        shared_arg = _gemm_arg(gpu, shared, shared_config, expert_ids=None)
        max_tiles += triton.cdiv(M, config.block_m) * triton.cdiv(shared.weight.out_features, shared_config.block_n)

    gpu.launch(
        fused_moe_kernel,
        gpu.persistent_grid(max_tiles, config.programs_per_sm),
        routed=routed_arg,
        shared=shared_arg,
        expert_pairs_ptr=routing.expert_pairs,
        expert_counts_ptr=routing.expert_counts,
        num_tokens_ptr=num_tokens,
        M=M,
        HAS_SHARED=shared is not None,
        WAIT_LATE=follows_grouped_gemm and routing.expert_counts is None,
        NUM_EXPERTS=num_experts,
        BLOCK_E=triton.next_power_of_2(num_experts),
        BLOCK_M=config.block_m,
        TAIL_BLOCK_M=config.tail_block_m,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        enable_fp_fusion=False,
        **gpu.register_limit(config.num_warps * config.programs_per_sm),
    )


def _gemm_arg(gpu: Gpu, gemm: ExpertGemm, config: GemmConfig, expert_ids: Tensor | None) -> _GemmArg:
    repeat = len(gemm.out) // len(gemm.x)
    return _GemmArg(
        x=prepare_input(gpu, gemm.x, gemm.weight, repeat, expert_ids),
        w=weight_arg(gpu, gemm.weight),
        out=OutputArg(gemm.out, gemm.out.stride(0)),
        BLOCK_N=tl.constexpr(config.block_n),
        BLOCK_K=tl.constexpr(config.block_k),
        EVEN_K=tl.constexpr(gemm.weight.in_features % config.block_k == 0),
    )


@triton.jit(do_not_specialize=["M"])
def fused_moe_kernel(
    routed,
    shared,
    expert_pairs_ptr,
    expert_counts_ptr,
    num_tokens_ptr,
    M,
    HAS_SHARED: tl.constexpr,  # Triton 3.6 cannot compare `shared` with None, as it is a tuple that holds one
    WAIT_LATE: tl.constexpr,  # wait for the previous kernel before each tile, and not at the start
    NUM_EXPERTS: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    TAIL_BLOCK_M: tl.constexpr,  # 0 if all tiles are BLOCK_M high
):
    if not WAIT_LATE:
        pdl_wait()
        if expert_counts_ptr is None:  # few tokens leave room for the programs of the next grouped GEMM
            pdl_launch_dependents()
    pid = tl.program_id(0)
    num_programs = tl.num_programs(0)

    first_tile = pid
    if HAS_SHARED:
        num_shared_tiles = _compute_shared_tiles(shared, num_tokens_ptr, WAIT_LATE, BLOCK_M)
        first_tile = (pid + num_programs - num_shared_tiles % num_programs) % num_programs

    # Each expert takes `tiles_m` consecutive places along M in the flat list, up to its entry of `ends`.
    offs_e = tl.arange(0, BLOCK_E)
    if expert_counts_ptr is None:
        tiles_m = _find_chosen_experts(expert_pairs_ptr, M, offs_e, NUM_EXPERTS)
    else:
        counts = tl.load(expert_counts_ptr + offs_e, offs_e < NUM_EXPERTS, 0)
        tiles_m = cdiv(counts, BLOCK_M)
    ends = tl.cumsum(tiles_m, 0)
    num_pid_n = cdiv(routed.w.out_features, routed.BLOCK_N)
    if TAIL_BLOCK_M > 0:
        ends = _move_small_experts_last(ends, tiles_m, counts <= TAIL_BLOCK_M)
    num_tiles = tl.sum(tiles_m) * num_pid_n

    for index in range(first_tile, num_tiles, num_programs):
        # Rotating the list makes the programs that have one tile more than the others start with a cheap one.
        tile = (index + num_tiles - num_tiles % num_programs) % num_tiles if TAIL_BLOCK_M > 0 else index
        expert, pid_m = _find_expert(tile // num_pid_n, ends, tiles_m, offs_e)
        m_start = pid_m * BLOCK_M
        m_end = M if expert_counts_ptr is None else tl.load(expert_counts_ptr + expert)
        if WAIT_LATE:
            pdl_wait()

        rows = TileRows(m_start, m_end, indices=expert_pairs_ptr + expert, indices_stride=NUM_EXPERTS)
        if TAIL_BLOCK_M > 0 and m_end - m_start <= TAIL_BLOCK_M:
            _compute_tile(routed, expert, rows, tile % num_pid_n, TAIL_BLOCK_M)
        else:
            _compute_tile(routed, expert, rows, tile % num_pid_n, BLOCK_M)

    pdl_launch_dependents()
    if WAIT_LATE:
        pdl_exit()


@device_function
def _compute_shared_tiles(shared, num_tokens_ptr, WAIT_LATE: tl.constexpr, BLOCK_M: tl.constexpr):
    """Computes this program's tiles of the shared expert, and returns how many all programs have together."""
    num_tokens = load_before_wait(num_tokens_ptr)
    num_pid_n = cdiv(shared.w.out_features, shared.BLOCK_N)
    num_tiles = cdiv(num_tokens, BLOCK_M) * num_pid_n
    for tile in range(tl.program_id(0), num_tiles, tl.num_programs(0)):
        if WAIT_LATE:
            pdl_wait()
        rows = TileRows(tile // num_pid_n * BLOCK_M, num_tokens)
        _compute_tile(shared, 0, rows, tile % num_pid_n, BLOCK_M)
    return num_tiles


@device_function
def _find_chosen_experts(expert_pairs_ptr, M, offs_e, NUM_EXPERTS: tl.constexpr):
    """Returns 1 for each expert whose uncompacted list holds a pair, and 0 for the others."""
    is_chosen = tl.full(offs_e.shape, 0, tl.int32)
    for token in tl.static_range(MAX_UNCOMPACTED_TOKENS):
        pair_ptrs = expert_pairs_ptr + token * NUM_EXPERTS + offs_e
        pair_ids = load_before_wait(pair_ptrs, (offs_e < NUM_EXPERTS) & (token < M), -1)
        is_chosen |= (pair_ids >= 0).to(tl.int32)
    return is_chosen


@device_function
def _move_small_experts_last(ends, tiles_m, is_small):
    """Puts the experts that have only a cheap tile at the list's end, so that all programs get as many of each kind."""
    large_tiles_m = tl.where(is_small, 0, tiles_m)
    large_ends = tl.cumsum(large_tiles_m, 0)
    small_ends = tl.sum(large_tiles_m) + ends - large_ends
    return tl.where(is_small, small_ends, large_ends)


@device_function
def _find_expert(tile_m, ends, tiles_m, offs_e):
    """Returns the expert that has place `tile_m` of the flat list, and which of the expert's own places that is."""
    BLOCK_E: tl.constexpr = offs_e.shape[0]
    pid_m = tile_m - (ends - tiles_m)
    is_owner = (pid_m >= 0) & (pid_m < tiles_m)
    both = tl.sum(tl.where(is_owner, pid_m * BLOCK_E + offs_e, 0))  # one reduction carries both numbers
    return both % BLOCK_E, both // BLOCK_E


@device_function
def _compute_tile(gemm, expert, rows, pid_n, BLOCK_M: tl.constexpr):
    n_start = pid_n * gemm.BLOCK_N
    acc = gemm_mainloop(
        gemm.x,
        gemm.w,
        rows=rows,
        expert=expert,
        n_start=n_start,
        k_start=0,
        k_size=gemm.w.in_features,
        BLOCK_M=BLOCK_M,
        BLOCK_N=gemm.BLOCK_N,
        BLOCK_K=gemm.BLOCK_K,
        EVEN_K=gemm.EVEN_K,
    )
    store_accumulator(acc, gemm.w, expert, rows, n_start, gemm.out, ADD_RESIDUAL=False)
