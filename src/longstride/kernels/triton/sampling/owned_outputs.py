"""The two ends of sampling in which each rank owns some of the outputs, and gets only their logits.

Between the two, the whole sampler runs as on one rank. It has little to do for the others' outputs, which are -inf.
"""

import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.sampling import SAMPLE_RECORD_WORDS
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import pdl_begin
from longstride.kernels.triton.sampling.records import SAMPLE_TOKEN, SAMPLE_WORDS, append_token
from longstride.kernels.triton.sampling.segments import NEG_INF
from longstride.kernels.triton.tensors import empty_aligned
from longstride.kernels.triton.work_lists import load_num_spans, load_span, work_lists

_BLOCK_VOCAB = 4096


def place_own_logits(gpu: Gpu, shards: Tensor, first_output: int, vocab_size: int, layout: Layout) -> Tensor:
    num_owned, _, shard_size = shards.shape
    logits = empty_aligned(layout.max_outputs, vocab_size, shards.dtype, shards.device)
    num_blocks = triton.cdiv(vocab_size, _BLOCK_VOCAB)
    (num_programs,) = gpu.persistent_grid(layout.max_outputs, programs_per_sm=8, second_axis=num_blocks)
    gpu.launch(
        place_own_logits_kernel,
        (num_programs, num_blocks),
        shards_ptr=shards,
        output_stride=shards.stride(0),
        rank_stride=shards.stride(1),
        first_output=first_output,
        num_owned=num_owned,
        num_outputs_ptr=layout.num_outputs,
        logits_ptr=logits,
        logits_stride=logits.stride(0),
        vocab_size=vocab_size,
        SHARD_SIZE=shard_size,
        BLOCK_VOCAB=_BLOCK_VOCAB,
    )
    return logits


def adopt_samples(gpu: Gpu, records: Tensor, samples: Tensor, layout: Layout) -> None:
    gpu.launch(
        adopt_samples_kernel,
        gpu.persistent_grid(layout.max_outputs, programs_per_sm=2),
        records_ptr=records,
        output_stride=records.stride(0),
        rank_stride=records.stride(1),
        num_owned=len(records),
        samples_ptr=samples,
        tokens_ptr=layout.sequences.tokens,
        max_model_len=layout.sequences.max_model_len,
        outputs=work_lists(layout).outputs,
        BLOCK_WORDS=triton.next_power_of_2(SAMPLE_RECORD_WORDS),
        num_warps=1,
    )


@triton.jit(do_not_specialize=["first_output", "num_owned"])
def place_own_logits_kernel(
    shards_ptr,
    output_stride,
    rank_stride,
    first_output,
    num_owned,
    num_outputs_ptr,
    logits_ptr,
    logits_stride,
    vocab_size,
    SHARD_SIZE: tl.constexpr,
    BLOCK_VOCAB: tl.constexpr,
):
    """Writes one block of the vocabulary. An item is an output."""
    pdl_begin()
    token_ids = tl.program_id(1) * BLOCK_VOCAB + tl.arange(0, BLOCK_VOCAB)
    is_token = token_ids < vocab_size
    shards_ptr += token_ids // SHARD_SIZE * rank_stride + token_ids % SHARD_SIZE

    for item in range(tl.program_id(0), tl.load(num_outputs_ptr), tl.num_programs(0)):
        output = tl.cast(item, tl.int64)
        index = output - first_output
        is_owned = (index >= 0) & (index < num_owned)
        logits = tl.load(shards_ptr + index * output_stride, is_token & is_owned, NEG_INF)
        tl.store(logits_ptr + output * logits_stride + token_ids, logits, is_token)


@triton.jit(do_not_specialize=["output_stride", "rank_stride", "num_owned", "max_model_len"])
def adopt_samples_kernel(
    records_ptr,
    output_stride,
    rank_stride,
    num_owned,
    samples_ptr,
    tokens_ptr,
    max_model_len,
    outputs,
    BLOCK_WORDS: tl.constexpr,
):
    """Copies each output's record from its owner, and appends the token. An item is an output."""
    pdl_begin()
    word = tl.arange(0, BLOCK_WORDS)
    is_word = word < SAMPLE_WORDS

    for item in range(tl.program_id(0), load_num_spans(outputs), tl.num_programs(0)):
        output = tl.cast(item, tl.int64)
        record_ptr = records_ptr + output % num_owned * output_stride + output // num_owned * rank_stride
        tl.store(samples_ptr + output * SAMPLE_WORDS + word, tl.load(record_ptr + word, is_word), is_word)
        append_token(tokens_ptr, max_model_len, load_span(outputs, item), tl.load(record_ptr + SAMPLE_TOKEN))
