"""A mixture-of-experts layer: the router, then one launch for all up products, one for all down, and their sum.

A product's tiles form one flat list: the shared expert's, then each chosen expert's. Program g of G takes tiles g,
g + G, g + 2G and so on, and finds a tile's expert from the running sum of the lists' lengths. Each pair has a row of
its own in the results, so no two tiles write to one place.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.ops.moe import MoEWeights
from longstride.kernels.triton.gemm import tiles
from longstride.kernels.triton.gemm.linear import linear_in_parts
from longstride.kernels.triton.gemm.mainloop import finish, multiply
from longstride.kernels.triton.gemm.matrix import as_matrix
from longstride.kernels.triton.gemm.operands import as_operand
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.moe.routing import FEW, Routing, route
from longstride.kernels.triton.primitives import (
    cdiv,
    device_function,
    load_before_wait,
    pdl_begin,
    pdl_exit,
    pdl_launch_dependents,
    pdl_wait,
    to_float32,
)
from longstride.kernels.triton.tensors import empty_aligned
from longstride.kernels.weights import Weight


class Job(NamedTuple):
    """The product of the routed experts, with a row of `out` for each pair, or that of the shared one."""

    x: Tensor
    weight: Weight
    out: Tensor


class _Target(NamedTuple):
    """A job's result and its tile, as one argument."""

    data: Tensor
    stride: int
    OUTPUTS: Any
    INPUTS: Any
    EVEN: Any


def fused_moe(
    gpu: Gpu, x: Tensor, mixture: MoEWeights, live: Tensor, out: Tensor, add: bool, ids: Tensor | None
) -> Tensor:
    def job(x: Tensor, weight: Weight, rows: int) -> Job:
        return Job(
            x,
            weight,
            empty_aligned(rows, weight.out_features // 2 if weight.gated else weight.out_features, x.dtype, x.device),
        )

    rows, width = out.shape
    routing = route(gpu, linear_in_parts(gpu, x, mixture.router, live), mixture, live, ids)
    routed = shared = x
    for index, weight in enumerate((mixture.up, mixture.down)):
        jobs = [job(routed, weight, rows * mixture.top_k)]
        jobs += [job(shared, mixture.shared[index], rows)] if mixture.shared else []
        multiply_experts(gpu, routing, live, *jobs, second=index == 1)
        routed, shared = jobs[0].out, jobs[-1].out
    tile, block = gpu.block_size(1, interpreted=128), gpu.block_size(512, interpreted=128)
    gpu.launch(
        _mix, (triton.cdiv(rows, tile), triton.cdiv(width, block)),
        routed, routed.stride(0), routing.weights, shared, routing.gates,
        live, rows, out, out.stride(0), width, mixture.top_k, mixture.hash_table is not None, add, tile, block,
    )  # fmt: skip
    return out


def multiply_experts(
    gpu: Gpu, routing: Routing, live: Tensor, routed: Job, shared: Job | None = None, *, second: bool = False
) -> None:
    """With few rows the `second` product starts once the routing is settled, and finds a tile before it waits."""
    (rows, experts), pairs = routing.lists.shape, len(routed.out)
    tile = tiles.for_experts(gpu, rows, pairs, routed.weight, routed.x.dtype)
    arguments = _arguments(gpu, routed, tile, routing.experts)
    most = min(pairs, experts + pairs // tile.rows) * triton.cdiv(routed.weight.out_features, tile.outputs)
    shared_arguments: tuple[Any, ...] = (None, None, None)
    if shared:
        beside = tiles.beside(tile, rows, routed.weight, shared.weight)
        shared_arguments = _arguments(gpu, shared, beside, None)
        most += triton.cdiv(rows, tile.rows) * triton.cdiv(shared.weight.out_features, beside.outputs)
    gpu.launch(
        _multiply_experts, gpu.persistent_grid(most, tile.programs),
        *arguments, *shared_arguments, routing.lists, routing.counts, live, rows,
        second and routing.counts is None, shared is not None, experts, triton.next_power_of_2(experts),
        tile.rows, tile.short,
        num_warps=tile.warps, num_stages=tile.stages, **gpu.register_limit(tile.warps * tile.programs),
        enable_fp_fusion=False,
    )  # fmt: skip


def _arguments(gpu: Gpu, job: Job, tile: tiles.Tile, experts: Tensor | None) -> tuple[Any, ...]:
    x, weight, out = job
    constants = map(tl.constexpr, (tile.outputs, tile.inputs, weight.in_features % tile.inputs == 0))
    operand = as_operand(gpu, x, weight, len(out) // len(x), experts)
    return operand, as_matrix(gpu, weight), _Target(out, out.stride(0), *constants)


@triton.jit(do_not_specialize=["rows"])
def _multiply_experts(
    x, w, out, shared_x, shared_w, shared_out, lists, counts, live, rows,
    EARLY: tl.constexpr, SHARED: tl.constexpr, EXPERTS: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr, SHORT: tl.constexpr,
):  # fmt: skip
    if not EARLY:
        pdl_wait()
        if counts is None:  # few rows leave room for the second product's programs
            pdl_launch_dependents()
    program, programs = tl.program_id(0), tl.num_programs(0)
    first = program
    if SHARED:
        count, across = load_before_wait(live), cdiv(shared_w.outputs, shared_out.OUTPUTS)
        shared_tiles = cdiv(count, ROWS) * across
        for tile in range(program, shared_tiles, programs):
            if EARLY:
                pdl_wait()
            _compute(shared_x, shared_w, shared_out, 0, (None, 1, tile // across * ROWS, count), tile % across, ROWS)
        first = (program + programs - shared_tiles % programs) % programs

    every = tl.arange(0, BLOCK)
    if counts is None:
        heights = tl.full((BLOCK,), 0, tl.int32)  # in tiles
        for row in tl.static_range(FEW):
            heights |= (load_before_wait(lists + row * EXPERTS + every, (every < EXPERTS) & (row < rows), -1) >= 0).to(
                tl.int32
            )
    else:
        lengths = tl.load(counts + every, every < EXPERTS, 0)
        heights = cdiv(lengths, ROWS)
    ends, across = tl.cumsum(heights, 0), cdiv(w.outputs, out.OUTPUTS)
    if SHORT > 0:  # experts with one short tile come last, so that all programs get as many of each kind
        tall = tl.where(lengths <= SHORT, 0, heights)
        tall_ends = tl.cumsum(tall, 0)
        ends = tl.where(lengths <= SHORT, tl.sum(tall) + ends - tall_ends, tall_ends)
    total = tl.sum(heights) * across
    for index in range(first, total, programs):
        tile = (index + total - total % programs) % total if SHORT > 0 else index  # the busiest programs start short
        place = tile // across - (ends - heights)
        found = tl.sum(tl.where((place >= 0) & (place < heights), place * BLOCK + every, 0))
        expert, start = found % BLOCK, found // BLOCK * ROWS
        length = rows if counts is None else tl.load(counts + expert)
        if EARLY:
            pdl_wait()
        if SHORT > 0 and length - start <= SHORT:
            _compute(x, w, out, expert, (lists + expert, EXPERTS, start, length), tile % across, SHORT)
        else:
            _compute(x, w, out, expert, (lists + expert, EXPERTS, start, length), tile % across, ROWS)
    pdl_launch_dependents()
    if EARLY:
        pdl_exit()


@device_function
def _compute(x, w, out, expert, rows, column, ROWS: tl.constexpr):
    first_output = column * out.OUTPUTS
    total = multiply(
        x, w, (None, None), rows, expert, first_output, 0, w.inputs, ROWS, out.OUTPUTS, out.INPUTS, out.EVEN
    )
    finish(total, w, expert, rows, first_output, out, False)


@triton.jit(do_not_specialize=["rows"])
def _mix(
    routed, stride, weights, shared, gates, live, rows, out, out_stride, width,
    TOP: tl.constexpr, REPEATS: tl.constexpr, ADD: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    pdl_begin()
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask, counted = (row < rows) & (column < width), row < tl.load(live)
    out += row * out_stride + column
    total = tl.load(out, mask) if ADD else tl.full((ROWS, BLOCK), 0, tl.float32)
    for rank in tl.static_range(TOP):
        pair = row * TOP + rank
        result, weight = to_float32(tl.load(routed + pair * stride + column, mask)), tl.load(weights + pair, row < rows)
        total = tl.fma(tl.where(weight == 0, 0, result) if REPEATS else result, weight, total)
    if gates is not None:
        gate = tl.load(gates + row, row < rows)
        total = tl.fma(to_float32(tl.load(shared + row * stride + column, mask)), gate, total)
    tl.store(out, tl.where(counted, total, 0), mask & counted if ADD else mask)
