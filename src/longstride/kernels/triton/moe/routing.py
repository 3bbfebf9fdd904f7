"""Chooses each token's experts, and lists each expert's tokens.

A token-expert pair is one of a token's `top_k` choices. Its id is token * top_k + the rank of the choice.

1. `moe_route_kernel` adds up the router's partial sums, chooses the experts by top-k or from a hash table, and computes
   their weights. It writes each pair's id at [token, expert] of a matrix that is otherwise -1, so that a column of the
   matrix lists one expert's pairs, with gaps.
2. For more than MAX_UNCOMPACTED_TOKENS tokens, `moe_compact_kernel` closes those gaps and counts each expert's pairs.

Nothing is sorted, and there are no atomics.

A hash table may name an expert twice for one token. The first pair then takes both weights, while the second has a
weight of 0 and is in no list. So is a pair whose expert another rank holds. Experts are numbered as the weights hold
them. Where they hold only some, a pair that is in no list names the first.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.ops.moe import MoEWeights
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import (
    MIN_SORT_KEY,
    device_function,
    pdl_begin,
    sigmoid,
    softplus,
    to_sort_key,
)

MAX_UNCOMPACTED_TOKENS = tl.constexpr(16)  # so many rows fit in any one GEMM tile, gaps included
_COMPACT_BLOCK_M = 512


class Routing(NamedTuple):
    """The experts that a step's tokens have chosen."""

    topk_ids: Tensor  # int32 [pairs]: the expert of each pair
    topk_weights: Tensor  # float32 [pairs]
    shared_weights: Tensor | None  # float32 [tokens]: the shared expert's weight
    expert_pairs: Tensor  # int32 [tokens, experts]: a column lists one expert's pairs in order, without padding tokens'
    counters: Tensor  # int32 zeros, for the `Counters` of hopper/moe_tiles.cuh
    expert_counts: Tensor | None  # the lists' lengths; without them a pair stays in its token's row, and gaps are -1

    @classmethod
    def empty(cls, moe: MoEWeights, max_tokens: int, device: torch.device) -> "Routing":
        num_pairs = max_tokens * moe.router.top_k
        return cls(
            topk_ids=torch.empty(num_pairs, dtype=torch.int32, device=device),
            topk_weights=torch.empty(num_pairs, dtype=torch.float32, device=device),
            shared_weights=torch.empty(max_tokens, dtype=torch.float32, device=device) if moe.shared_expert else None,
            expert_pairs=torch.empty(max_tokens, moe.gate_up.num_experts, dtype=torch.int32, device=device),
            counters=torch.empty(2 + moe.gate_up.num_experts, dtype=torch.int32, device=device),
            expert_counts=None,
        )


def route(gpu: Gpu, logits: Tensor, moe: MoEWeights, num_tokens: Tensor, token_ids: Tensor | None = None) -> Routing:
    """Routes by `logits`, which holds the router's partial sums as [splits, tokens, outputs]."""
    split_k, M, _ = logits.shape
    router = moe.router
    num_experts = moe.num_experts
    routing = Routing.empty(moe, M, logits.device)

    block_m = gpu.block_size(1, interpreted=128)
    gpu.launch(
        moe_route_kernel,
        (triton.cdiv(M, block_m),),
        logits_ptr=logits,
        stride_lm=logits.stride(1),
        num_tokens_ptr=num_tokens,
        M=M,
        topk_ids_ptr=routing.topk_ids,
        topk_weights_ptr=routing.topk_weights,
        shared_weights_ptr=routing.shared_weights,
        expert_pairs_ptr=routing.expert_pairs,
        counters_ptr=routing.counters,
        expert_scales_ptr=router.expert_scales,
        correction_bias_ptr=router.correction_bias,
        hash_table_ptr=router.hash_table,
        token_ids_ptr=None if router.hash_table is None else token_ids,
        log_ptr=router.log.experts if router.shard else None,
        SPLIT_K=split_k,
        NUM_EXPERTS=num_experts,
        FIRST_HELD=moe.held_experts.start,
        NUM_HELD=len(moe.held_experts),
        NUM_COUNTERS=len(routing.counters),
        TOP_K=router.top_k,
        RENORMALIZE=router.renormalize,
        SCORING=router.scoring.value,
        HAS_SHARED_GATE=router.weight.out_features > num_experts,
        BLOCK_M=block_m,
        BLOCK_E=triton.next_power_of_2(num_experts),
        num_warps=1,
    )
    return compact(gpu, routing, num_tokens)


def compact(gpu: Gpu, routing: Routing, num_tokens: Tensor) -> Routing:
    """Closes the gaps in the experts' lists and counts their pairs, unless the tokens are few."""
    expert_pairs = routing.expert_pairs
    max_tokens, num_experts = expert_pairs.shape
    if max_tokens <= MAX_UNCOMPACTED_TOKENS.value:
        return routing

    compacted = torch.empty_like(expert_pairs)
    expert_counts = num_tokens.new_empty(num_experts)
    block_e = gpu.block_size(1, interpreted=triton.next_power_of_2(num_experts))
    gpu.launch(
        moe_compact_kernel,
        (triton.cdiv(num_experts, block_e),),
        expert_pairs_ptr=expert_pairs,
        num_tokens_ptr=num_tokens,
        compacted_ptr=compacted,
        expert_counts_ptr=expert_counts,
        NUM_EXPERTS=num_experts,
        BLOCK_E=block_e,
        BLOCK_M=_COMPACT_BLOCK_M,
    )
    return routing._replace(expert_pairs=compacted, expert_counts=expert_counts)


@triton.jit(do_not_specialize=["M"])
def moe_route_kernel(
    logits_ptr,
    stride_lm,
    num_tokens_ptr,
    M,
    topk_ids_ptr,
    topk_weights_ptr,
    shared_weights_ptr,
    expert_pairs_ptr,
    counters_ptr,
    expert_scales_ptr,
    correction_bias_ptr,
    hash_table_ptr,
    token_ids_ptr,
    log_ptr,  # gets the pairs' experts as the whole layer numbers them
    SPLIT_K: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    FIRST_HELD: tl.constexpr,  # these two say which experts the weights hold
    NUM_HELD: tl.constexpr,
    NUM_COUNTERS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    SCORING: tl.constexpr,  # the value of a `Scoring`
    HAS_SHARED_GATE: tl.constexpr,  # whether the router has one more output, which gates the shared expert
    BLOCK_M: tl.constexpr,
    BLOCK_E: tl.constexpr,
):
    offs_m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_e = tl.arange(0, BLOCK_E)[None, :]
    if correction_bias_ptr is not None:  # no kernel writes it, so it can be loaded before the wait
        correction_bias = tl.load(correction_bias_ptr + offs_e, offs_e < NUM_EXPERTS, 0.0)
    pdl_begin()
    mask_m = offs_m < M
    mask_e = offs_e < NUM_EXPERTS
    mask = mask_m & mask_e
    num_tokens = tl.load(num_tokens_ptr)

    scores = tl.full((BLOCK_M, BLOCK_E), 0, tl.float32)
    shared_logit = tl.full((BLOCK_M, 1), 0, tl.float32)
    for split in tl.static_range(SPLIT_K):
        row_ptrs = logits_ptr + (split * M + offs_m) * stride_lm
        scores += tl.load(row_ptrs + offs_e, mask, -float("inf"))
        if HAS_SHARED_GATE:
            shared_logit += tl.load(row_ptrs + NUM_EXPERTS, mask_m)
    scores = tl.where(scores == scores, scores, -float("inf"))  # a NaN ranks last
    if SCORING == "sigmoid":
        scores = sigmoid(scores)
    elif SCORING == "sqrtsoftplus":
        scores = tl.sqrt(softplus(scores))

    if hash_table_ptr is None:
        biased_scores = scores if correction_bias_ptr is None else scores + correction_bias
        pair_ids = _choose_top_k(biased_scores, offs_m, offs_e, mask_e, TOP_K)
    else:
        token_ids = tl.load(token_ids_ptr + offs_m, offs_m < num_tokens, 0)
        table_ptrs = hash_table_ptr + token_ids * TOP_K
        pair_ids, times_named = _choose_by_table(
            table_ptrs, topk_ids_ptr, topk_weights_ptr, log_ptr, offs_m, offs_e, mask_m, TOP_K, NUM_HELD == NUM_EXPERTS
        )
        scores = tl.where(pair_ids >= 0, scores * times_named, 0)
    offs_held = offs_e - FIRST_HELD
    is_held = (offs_held >= 0) & (offs_held < NUM_HELD)
    pair_ptrs = expert_pairs_ptr + offs_m * NUM_HELD + offs_held
    tl.store(pair_ptrs, tl.where(offs_m < num_tokens, pair_ids, -1), mask_m & is_held)

    weights = _routing_weights(scores, pair_ids, RENORMALIZE, SOFTMAX=SCORING == "softmax")
    if expert_scales_ptr is not None:
        weights *= tl.load(expert_scales_ptr + offs_e, mask_e, 0.0)
    is_chosen = mask & (pair_ids >= 0)
    tl.store(topk_weights_ptr + pair_ids, tl.where(is_held, weights, 0), is_chosen)
    tl.store(topk_ids_ptr + pair_ids, tl.where(is_held, offs_held, 0), is_chosen)
    if log_ptr is not None:
        tl.store(log_ptr + pair_ids, offs_e, is_chosen)
    if shared_weights_ptr is not None:
        tl.store(shared_weights_ptr + offs_m, sigmoid(shared_logit) if HAS_SHARED_GATE else 1.0, mask_m)
    if tl.program_id(0) == 0:
        offs_counter = tl.arange(0, 4 * BLOCK_E)
        tl.store(counters_ptr + offs_counter, 0, offs_counter < NUM_COUNTERS)


@device_function
def _choose_top_k(scores, offs_m, offs_e, mask_e, TOP_K: tl.constexpr):
    """Returns the pair id of each chosen [token, expert], and -1 elsewhere. A tie goes to the lowest expert.

    Scores are compared as integers, whose maximum over a warp is one instruction.
    """
    BLOCK_E: tl.constexpr = scores.shape[1]
    pair_ids = tl.full(scores.shape, -1, tl.int32)
    keys = tl.where(mask_e, to_sort_key(scores), MIN_SORT_KEY)
    for rank in range(TOP_K):
        is_best = keys == tl.max(keys, 1, keep_dims=True)
        expert = tl.min(tl.where(is_best, offs_e, BLOCK_E), 1, keep_dims=True)
        is_chosen = offs_e == expert
        pair_ids = tl.where(is_chosen, offs_m * TOP_K + rank, pair_ids)
        keys = tl.where(is_chosen, MIN_SORT_KEY, keys)
    return pair_ids


@device_function
def _choose_by_table(
    table_ptrs,
    topk_ids_ptr,
    topk_weights_ptr,
    log_ptr,
    offs_m,
    offs_e,
    mask_m,
    TOP_K: tl.constexpr,
    HOLDS_ALL: tl.constexpr,
):
    """Returns pair ids as `_choose_top_k` does, and how often the token's row of the table names each expert.

    A pair that repeats an expert gets no place among those ids, so its expert and its weight of 0 are stored here.
    """
    BLOCK_M: tl.constexpr = offs_m.shape[0]
    BLOCK_E: tl.constexpr = offs_e.shape[1]
    pair_ids = tl.full((BLOCK_M, BLOCK_E), -1, tl.int32)
    times_named = tl.full((BLOCK_M, BLOCK_E), 0, tl.float32)
    offs_rank = tl.arange(0, triton.next_power_of_2(TOP_K))[None, :]
    named_experts = tl.load(table_ptrs + offs_rank, offs_rank < TOP_K, 0)

    for rank in range(TOP_K):
        expert = tl.sum(tl.where(offs_rank == rank, named_experts, 0), 1, keep_dims=True)
        is_chosen = offs_e == expert
        earlier_pair = tl.max(tl.where(is_chosen, pair_ids, -1), 1, keep_dims=True)
        is_repeat = (earlier_pair >= 0) & mask_m
        tl.store(topk_weights_ptr + offs_m * TOP_K + rank, 0.0, is_repeat)
        tl.store(topk_ids_ptr + offs_m * TOP_K + rank, expert if HOLDS_ALL else 0, is_repeat)
        if log_ptr is not None:
            tl.store(log_ptr + offs_m * TOP_K + rank, expert, is_repeat)

        pair_ids = tl.where(is_chosen & (pair_ids < 0), offs_m * TOP_K + rank, pair_ids)
        times_named += is_chosen
    return pair_ids, times_named


@device_function
def _routing_weights(scores, pair_ids, RENORMALIZE: tl.constexpr, SOFTMAX: tl.constexpr):
    """Returns the scores, or their softmax. RENORMALIZE makes the chosen ones sum to 1."""
    weights = tl.exp(scores - tl.max(scores, 1, keep_dims=True)) if SOFTMAX else scores
    if RENORMALIZE:
        weights = tl.where(pair_ids >= 0, weights, 0)

    if SOFTMAX:
        weights /= tl.sum(weights, 1, keep_dims=True)
    elif RENORMALIZE:
        weights /= tl.sum(weights, 1, keep_dims=True) + 1e-20
    return weights


@triton.jit
def moe_compact_kernel(
    expert_pairs_ptr,
    num_tokens_ptr,
    compacted_ptr,
    expert_counts_ptr,
    NUM_EXPERTS: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
):
    """Moves each expert's pairs to the top of its column, in order, by a prefix sum."""
    pdl_begin()
    offs_e = tl.program_id(0) * BLOCK_E + tl.arange(0, BLOCK_E)[:, None]
    num_tokens = tl.load(num_tokens_ptr)

    counts = tl.full((BLOCK_E, 1), 0, tl.int32)
    for m_start in range(0, num_tokens, BLOCK_M):
        offs_m = m_start + tl.arange(0, BLOCK_M)[None, :]
        pair_ptrs = expert_pairs_ptr + offs_m * NUM_EXPERTS + offs_e
        pair_ids = tl.load(pair_ptrs, (offs_m < num_tokens) & (offs_e < NUM_EXPERTS), -1)

        is_listed = (pair_ids >= 0).to(tl.int32)
        positions = counts + tl.cumsum(is_listed, 1) - 1
        tl.store(compacted_ptr + positions * NUM_EXPERTS + offs_e, pair_ids, pair_ids >= 0)
        counts += tl.sum(is_listed, 1, keep_dims=True)
    tl.store(expert_counts_ptr + offs_e, counts, offs_e < NUM_EXPERTS)
