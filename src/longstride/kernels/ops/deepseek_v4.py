"""The optional op set of DeepSeek-V4's sparse multi-head latent attention (MLA).

One latent vector for each token is both key and value for all heads. A token attends to a sliding window of recent
tokens and to the *compressed KV*, each entry of which pools a group of `ratio` tokens.

A *window cache* is a ring buffer [slots, length, width], which holds a slot's token at position p at index p % length.
It is longer than the window by the most draft tokens in a row, so a rejected draft overwrites nothing that is still
needed. An op takes its own row's tokens from its inputs and earlier tokens from the window cache, so
`write_window_cache` comes after it.

`cos_sin` comes from `Kernels.rope_cos_sin`. With F frequencies, RoPE here rotates the adjacent pairs of a vector's last
2F numbers. `head_dim` is a multiple of 16, up to this module's MAX_HEAD_DIM.

With decode context parallelism (DCP) every rank has the whole window caches, and a shard of each compressed KV. An op
then stores, scores and attends to this rank's entries alone, and its indices number those entries from 0.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.core import Kernels
from longstride.kernels.weights import RMSNorm

MAX_HEAD_DIM = 512


@dataclass(frozen=True)
class CompressedKV:
    """One layer's compressed KV, of `Kernels.dtype` or FP8. It is paged like a KV cache, in the back end's own order.

    Entry e lies in the page of its group's last token, (e + 1) * ratio - 1, so a shared page depends on no later token.
    The token at position p sees the first (p + 1) // ratio entries.

    With DCP, rank e // interleave % dcp_size holds entry e. An `interleave` above 1 divides page_size / ratio.
    If `num_replicas` is dcp_size, every rank holds all entries instead, and ops treat them as they do without DCP.
    """

    data: Tensor  # its first dimension is the page
    ratio: int
    head_dim: int
    scale: float | None = None  # in FP8, a power of two by which each number is divided before it is rounded to e4m3
    interleave: int = 1
    num_replicas: int = 1


@dataclass(frozen=True)
class SlidingWindow:
    """A window cache, and how much of it a token sees.

    A token sees `size` positions, ending with its own. If `bidirectional`, it sees its whole row and the `size`
    positions before that row.
    """

    cache: Tensor  # of the activations' type
    size: int
    bidirectional: bool = False


@dataclass(frozen=True)
class CandidateBlocks:
    """The aligned blocks of compressed KV entries to which an indexer limits its search.

    With DCP, `block_size` is the cache's `interleave`, so that one rank holds a whole block.
    """

    block_size: int
    num_blocks: int
    # int32 [tokens, num_blocks]: ascending block numbers, padded with -1. None asks the indexer to choose them.
    indices: Tensor | None = None


class Queries(NamedTuple):
    """The result of `prepare_queries`. Only the back end knows whether its norm and RoPE are still to be applied."""

    heads: Tensor  # [tokens, heads, head_dim]
    norm_eps: float | None


class SparseMlaOps(Kernels):
    """A back end that can run DeepSeek-V4's attention."""

    def new_compressed_kv(
        self,
        num_pages: int,
        ratio: int,
        head_dim: int,
        scale: float | None = None,
        interleave: int = 1,
        num_replicas: int = 1,
    ) -> CompressedKV:
        """Allocates unwritten pages, each with room for ceil(num_replicas * page_size / ratio) entries."""
        shape = (num_pages, math.ceil(num_replicas * self.page_size / ratio), head_dim)
        data = self._new_pages(shape, self.dtype if scale is None else torch.float8_e4m3fn)
        return CompressedKV(data, ratio, head_dim, scale, interleave, num_replicas)

    def _new_pages(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    @abstractmethod
    def rms_norm_rope(self, x: Tensor, norm: RMSNorm, cos_sin: Tensor, num_tokens: Tensor) -> Tensor:
        """Applies RMSNorm and RoPE to float32 [tokens, head_dim]. The result has the activations' type."""

    def prepare_queries(self, q: Tensor, norm_eps: float | None, cos_sin: Tensor, num_tokens: Tensor) -> Queries:
        """Applies RoPE to [tokens, heads, head_dim], and with `norm_eps` first an RMSNorm without a weight.

        By default that is left to the one op that takes the result, which may overwrite it. Contiguous queries that
        need neither may skip this op, if the one that takes them gets a `cos_sin` of no frequencies.
        """
        return Queries(q, norm_eps)

    @abstractmethod
    def write_window_cache(self, x: Tensor, window_cache: Tensor, layout: Layout) -> None:
        """Copies each row's last tokens, as many as fit, to a window cache of the same type and width."""

    @abstractmethod
    def compress_kv(
        self, x: Tensor, window_cache: Tensor, position_bias: Tensor, head_dim: int, layout: Layout
    ) -> Tensor:
        """Returns [tokens, head_dim]: a group's weighted mean for the token that ends it, and zeros for other tokens.

        Everything is float32. A row of `x` holds a token's values and then as many scores. `position_bias` is [ratio,
        values], and its row for the token's place in the group is added to the scores. Each channel has its own softmax
        over the tokens. With 2 * head_dim values the groups overlap: a group pools the second half of its own tokens'
        values and the first half of the preceding group's, if there is one.
        """

    @abstractmethod
    def store_compressed_kv(
        self, x: Tensor, norm: RMSNorm, inv_freq: Tensor, compressed_kv: CompressedKV, layout: Layout
    ) -> None:
        """Stores each row of float32 `x` that ends a group, after RMSNorm and RoPE at the group's first position."""

    @abstractmethod
    def indexer_top_k(
        self,
        queries: Queries,
        head_weights: Tensor,
        cos_sin: Tensor,
        compressed_k: CompressedKV,
        top_k: int,
        layout: Layout,
        candidates: CandidateBlocks | None = None,
    ) -> tuple[Tensor, CandidateBlocks | None]:
        """Selects the `top_k` best entries that each token sees: int32 [tokens, top_k], ascending, padded with -1.

        The queries have no norm. An entry's score is the sum over heads of float32 `head_weights` [tokens, heads] times
        relu(q . k). A tie goes to the lowest entry, and even NaN scores give valid indices.

        If `candidates` has indices, only the entries of those blocks count. If it has none, all entries count, and it
        is returned with indices: the block of the token's newest entry, and the other blocks that hold the best scores.
        Ties again go to the lowest. Scratch memory is bounded, however many the tokens and however long the context.

        With DCP, each list that it selects is this rank's best, for `merge_top_k`. A row is then twice as wide: the
        indices, and then their scores as int32 keys of the same order.
        """

    @abstractmethod
    def merge_top_k(self, best: Tensor, rank: int, interleave: int, num_tokens: Tensor) -> Tensor:
        """Keeps those of this rank's indices that are among the best k of all ranks: ascending, padded with -1.

        `best` is int32 [tokens, ranks, 2 * k], each rank's list from `indexer_top_k`. Ranks hold `interleave`
        consecutive items in turn, and a tie goes to the first item in that order, so one rank would choose the same.
        """

    @abstractmethod
    def sparse_mla(
        self,
        queries: Queries,
        cos_sin: Tensor,
        kv: Tensor,
        window: SlidingWindow,
        sinks: Tensor,
        layout: Layout,
        compressed_kv: CompressedKV | None = None,
        topk_indices: Tensor | None = None,
    ) -> Tensor:
        """Attends with one softmax to a token's window and compressed KV, then undoes RoPE: [tokens, heads * head_dim].

        `kv` holds this step's own latents, from `rms_norm_rope`. Scores are divided by sqrt(head_dim). Each head's
        float32 attention sink is one more score, whose value is zero. Without `topk_indices`, a token attends to every
        entry that it sees.
        """

    @abstractmethod
    def partial_sparse_mla(
        self,
        queries: Queries,
        cos_sin: Tensor,
        kv: Tensor,
        window: SlidingWindow,
        sinks: Tensor,
        layout: Layout,
        compressed_kv: CompressedKV,
        topk_indices: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Computes `sparse_mla` over this rank's keys, and returns it as `Kernels.partial_attention` does.

        A token's window and sinks count on rank position % dcp_size.
        """
