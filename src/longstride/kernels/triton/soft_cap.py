"""The soft cap on logits (Gemma Team, "Gemma 2", 2024). Persistent programs take rows, and a block of each."""

import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import pdl_begin, sigmoid

_BLOCK_N = 2048


def soft_cap(gpu: Gpu, logits: Tensor, cap: float, num_rows: Tensor) -> None:
    max_rows, vocab_size = logits.shape
    num_blocks = triton.cdiv(vocab_size, _BLOCK_N)
    (num_programs,) = gpu.persistent_grid(max_rows, programs_per_sm=16, second_axis=num_blocks)
    grid = (num_programs, num_blocks)
    gpu.launch(soft_cap_kernel, grid, logits, logits.stride(0), float(cap), num_rows, vocab_size, BLOCK_N=_BLOCK_N)


@triton.jit
def soft_cap_kernel(logits_ptr, row_stride, cap, num_rows_ptr, vocab_size, BLOCK_N: tl.constexpr):
    pdl_begin()
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = offs_n < vocab_size

    for row in range(tl.program_id(0), tl.load(num_rows_ptr), tl.num_programs(0)):
        ptrs = logits_ptr + tl.cast(row, tl.int64) * row_stride + offs_n
        x = tl.load(ptrs, mask)
        tanh = 2 * sigmoid(x * (2 / cap)) - 1
        tl.store(ptrs, tl.where(tl.abs(x) < float("inf"), cap * tanh, float("nan")), mask)
