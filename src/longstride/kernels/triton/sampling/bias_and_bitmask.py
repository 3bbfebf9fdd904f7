"""Biases and token masks, applied to the logits of the outputs that have them."""

import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.ops.sampling import BiasAndBitmask
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import pdl_begin

_BLOCK = 4096


def steer(gpu: Gpu, logits: Tensor, steering: BiasAndBitmask, live: Tensor) -> None:
    outputs, vocabulary = logits.shape
    blocks = triton.cdiv(vocabulary, _BLOCK)
    gpu.launch(
        _steer, (*gpu.persistent_grid(outputs, 8, second_axis=blocks), blocks),
        logits, logits.stride(0), vocabulary, live, steering.indices, steering.indices.shape[1],
        steering.bitmasks, steering.bitmasks.shape[1], steering.bias_token_ids, steering.biases,
        steering.bias_token_ids.shape[1], _BLOCK,
    )  # fmt: skip


@triton.jit(do_not_specialize=["outputs", "words", "width"])
def _steer(logits, stride, vocabulary, live, choices, outputs, masks, words, ids, biases, width, BLOCK: tl.constexpr):
    """A program owns BLOCK tokens of an output, and passes over the biases of the others."""
    pdl_begin()
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    for output in range(tl.program_id(0), tl.load(live), tl.num_programs(0)):
        row = logits + tl.cast(output, tl.int64) * stride
        mask, listed = tl.load(choices + output).to(tl.int64), tl.load(choices + outputs + output).to(tl.int64)
        if listed >= 0:
            for first in range(0, width, 512):
                place = first + tl.arange(0, 512)
                biased = tl.load(ids + listed * width + place, place < width, -1)
                ours = (biased >= 0) & (biased // BLOCK == tl.program_id(1))
                bias = tl.load(biases + listed * width + place, ours)
                tl.store(row + biased, tl.load(row + biased, ours) + bias, ours)
            tl.debug_barrier()
        if mask >= 0:
            word = tl.load(masks + mask * words + token // 32, token < vocabulary, -1)
            tl.store(row + token, -float("inf"), (word >> token % 32) & 1 == 0)
