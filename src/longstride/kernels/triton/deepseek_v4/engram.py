"""Engram: hashing each token's n-grams into embedding tables, and gating what they hold into the residual streams."""

import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.hyper_connections import NgramHash
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import pdl_begin, sigmoid, to_float32
from longstride.kernels.triton.rms_norm import inverse_rms
from longstride.kernels.triton.tensors import head_ptr, heads_arg
from longstride.kernels.triton.work_lists import load_num_spans, load_span, work_lists


def hash_ngrams(gpu: Gpu, ngram_hash: NgramHash, layout: Layout) -> Tensor:
    """Returns int32 [tokens, hashes]: each token's indices into the embedding table."""
    num_hashes = len(ngram_hash.primes)
    out = layout.rows.new_empty(layout.max_tokens, num_hashes)
    block_t = gpu.block_size(4, interpreted=256)
    gpu.launch(
        hash_ngrams_kernel,
        (triton.cdiv(layout.max_tokens, block_t),),
        ngram_hash.token_map,
        ngram_hash.pad_id,
        ngram_hash.multipliers,
        ngram_hash.primes,
        ngram_hash.offsets,
        out,
        layout.sequences.tokens,
        layout.sequences.max_model_len,
        work_lists(layout).tokens,
        MAX_NGRAM_SIZE=len(ngram_hash.multipliers),
        NUM_HASHES=num_hashes,
        STOPS_AT_PAD=ngram_hash.stops_at_pad,
        BLOCK_T=block_t,
        BLOCK_H=triton.next_power_of_2(num_hashes),
    )
    return out


@triton.jit(do_not_specialize=["pad_id", "max_model_len"])
def hash_ngrams_kernel(
    token_map_ptr,
    pad_id,
    multipliers_ptr,
    primes_ptr,
    offsets_ptr,
    out_ptr,
    tokens_ptr,
    max_model_len,
    work_list,
    MAX_NGRAM_SIZE: tl.constexpr,
    NUM_HASHES: tl.constexpr,
    STOPS_AT_PAD: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_H: tl.constexpr,
):
    """Hashes the n-grams that end at a block of tokens. Each size from 2 on has the same number of hashes."""
    HASHES_PER_SIZE: tl.constexpr = NUM_HASHES // (MAX_NGRAM_SIZE - 1)
    token = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    offs_h = tl.arange(0, BLOCK_H)[None, :]
    is_token = token < load_num_spans(work_list)
    span = load_span(work_list, tl.where(is_token, token, 0))
    pdl_begin()

    hashes = tl.full((BLOCK_T, BLOCK_H), 0, tl.int64)
    exists = is_token
    for distance in tl.static_range(MAX_NGRAM_SIZE):
        exists = exists & (span.position >= distance)
        token_id = tl.load(tokens_ptr + span.slot.to(tl.int64) * max_model_len + span.position - distance, exists, 0)
        mapped_id = tl.where(exists, tl.load(token_map_ptr + token_id), pad_id)
        term = mapped_id.to(tl.int64) * tl.load(multipliers_ptr + distance)
        is_in_ngram = distance <= 1 + offs_h // HASHES_PER_SIZE
        hashes ^= tl.where(is_in_ngram, term, 0)
        if STOPS_AT_PAD and distance > 0:
            exists = exists & (mapped_id != pad_id)

    is_hash = offs_h < NUM_HASHES
    buckets = hashes % tl.load(primes_ptr + offs_h, is_hash, 1)
    indices = buckets.to(tl.int32) + tl.load(offsets_ptr + offs_h, is_hash)
    tl.store(out_ptr + token * NUM_HASHES + offs_h, indices, is_token & is_hash)


def engram_gate(
    gpu: Gpu, streams: Tensor, kv: Tensor, weight: Tensor, eps: float, num_tokens: Tensor, *, add_streams: bool
) -> Tensor:
    """Returns the streams, each with the value added as far as the stream agrees with its own key."""
    max_tokens, num_streams, hidden_size = streams.shape
    out = streams.new_empty(streams.shape)
    num_vectors = max_tokens * num_streams
    block_d = triton.next_power_of_2(hidden_size)
    block_m = gpu.items_per_program(num_vectors, block_d)
    gpu.launch(
        engram_gate_kernel,
        (triton.cdiv(num_vectors, block_m),),
        heads_arg(streams),
        heads_arg(kv),
        weight,
        float(eps),
        out,
        num_tokens,
        ADD_STREAMS=add_streams,
        NUM_STREAMS=num_streams,
        HIDDEN_SIZE=hidden_size,
        BLOCK_M=block_m,
        BLOCK_D=block_d,
        num_warps=min(16, max(4, block_d // 512)),
    )
    return out


@triton.jit
def engram_gate_kernel(
    streams,
    kv,
    weight_ptr,
    eps,
    out_ptr,
    num_tokens_ptr,
    ADD_STREAMS: tl.constexpr,
    NUM_STREAMS: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Updates BLOCK_M (token, stream) pairs. A token's `kv` holds each stream's key, and then the value."""
    pdl_begin()
    offs_m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    token = offs_m // NUM_STREAMS
    stream = offs_m % NUM_STREAMS
    mask = (token < tl.load(num_tokens_ptr)) & (offs_d < HIDDEN_SIZE)
    x = tl.load(head_ptr(streams, token, stream) + offs_d, mask, 0.0)
    k = to_float32(tl.load(head_ptr(kv, token, stream) + offs_d, mask, 0.0))
    v = to_float32(tl.load(head_ptr(kv, token, NUM_STREAMS) + offs_d, mask))

    products = x * k * tl.load(weight_ptr + stream * HIDDEN_SIZE + offs_d, mask, 0.0)
    score = tl.sum(products, 1, keep_dims=True)
    score *= inverse_rms(x, HIDDEN_SIZE, eps) * inverse_rms(k, HIDDEN_SIZE, eps) * HIDDEN_SIZE**-0.5
    root = tl.sqrt(tl.maximum(tl.abs(score), 1e-6))

    out_ptrs = out_ptr + offs_m.to(tl.int64) * HIDDEN_SIZE + offs_d
    gate = sigmoid(tl.where(score < 0, -root, root))
    tl.store(out_ptrs, x + gate * v if ADD_STREAMS else gate * v, mask)
