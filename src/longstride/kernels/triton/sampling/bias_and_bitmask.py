"""Applies logit biases and token bitmasks, in place, to the logits of the outputs that have them."""

import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.ops.sampling import BiasAndBitmask
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import pdl_begin

_BLOCK_VOCAB = 4096
_BLOCK_BIASES = 512


def apply_bias_and_bitmask(gpu: Gpu, logits: Tensor, bias_and_bitmask: BiasAndBitmask, num_rows: Tensor) -> None:
    max_outputs, vocab_size = logits.shape
    num_blocks = triton.cdiv(vocab_size, _BLOCK_VOCAB)
    (num_programs,) = gpu.persistent_grid(max_outputs, programs_per_sm=8, second_axis=num_blocks)
    gpu.launch(
        apply_bias_and_bitmask_kernel,
        (num_programs, num_blocks),
        logits,
        logits.stride(0),
        vocab_size,
        num_rows,
        bias_and_bitmask.indices,
        bias_and_bitmask.indices.shape[1],
        bias_and_bitmask.bitmasks,
        bias_and_bitmask.bitmasks.shape[1],
        bias_and_bitmask.bias_token_ids,
        bias_and_bitmask.biases,
        bias_and_bitmask.bias_token_ids.shape[1],
        BLOCK_VOCAB=_BLOCK_VOCAB,
        BLOCK_BIASES=_BLOCK_BIASES,
    )


@triton.jit(do_not_specialize=["indices_stride", "bitmask_stride", "max_biases"])
def apply_bias_and_bitmask_kernel(
    logits_ptr,
    logits_stride,
    vocab_size,
    num_outputs_ptr,
    indices_ptr,
    indices_stride,
    bitmasks_ptr,
    bitmask_stride,
    bias_token_ids_ptr,
    biases_ptr,
    max_biases,
    BLOCK_VOCAB: tl.constexpr,
    BLOCK_BIASES: tl.constexpr,
):
    """Updates one block of the vocabulary. An item is an output, of whose biases it skips those of other blocks."""
    pdl_begin()
    token_ids = tl.program_id(1) * BLOCK_VOCAB + tl.arange(0, BLOCK_VOCAB)

    for output in range(tl.program_id(0), tl.load(num_outputs_ptr), tl.num_programs(0)):
        output_logits_ptr = logits_ptr + tl.cast(output, tl.int64) * logits_stride
        bitmask_index = tl.load(indices_ptr + output).to(tl.int64)
        bias_index = tl.load(indices_ptr + indices_stride + output).to(tl.int64)

        if bias_index >= 0:
            for start in range(0, max_biases, BLOCK_BIASES):
                offs_bias = start + tl.arange(0, BLOCK_BIASES)
                ids_ptrs = bias_token_ids_ptr + bias_index * max_biases + offs_bias
                biased_ids = tl.load(ids_ptrs, offs_bias < max_biases, -1)
                is_in_block = (biased_ids >= 0) & (biased_ids // BLOCK_VOCAB == tl.program_id(1))
                biases = tl.load(biases_ptr + bias_index * max_biases + offs_bias, is_in_block)
                logits_ptrs = output_logits_ptr + biased_ids
                tl.store(logits_ptrs, tl.load(logits_ptrs, is_in_block) + biases, is_in_block)
            tl.debug_barrier()  # the bitmask overwrites biased logits

        if bitmask_index >= 0:
            words_ptrs = bitmasks_ptr + bitmask_index * bitmask_stride + token_ids // 32
            words = tl.load(words_ptrs, token_ids < vocab_size, -1)
            block_logits_ptrs = output_logits_ptr + token_ids
            is_forbidden = (words >> token_ids % 32) & 1 == 0
            tl.store(block_logits_ptrs, -float("inf"), is_forbidden)
