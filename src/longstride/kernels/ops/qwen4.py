"""The optional op set of Qwen4: gated residual streams, the per-layer embedding (PLE) and Qwen Sparse Attention (QSA).

Streams are as in `hyper_connections`, and window caches and compressed keys are as in `deepseek_v4`. With decode
context parallelism (DCP) every rank holds all index keys, and a block's tokens lie on several ranks.
"""

from abc import abstractmethod
from typing import NamedTuple

from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.attention import KVCache
from longstride.kernels.ops.deepseek_v4 import CompressedKV
from longstride.kernels.ops.group_norm import GroupNormOps
from longstride.kernels.weights import RMSNorm


class RecentTokens(NamedTuple):
    """A vector for each of the step's tokens, and the window cache that holds those of earlier tokens."""

    step: Tensor  # [tokens, width]
    window_cache: Tensor  # of the same type and width


class Qwen4Ops(GroupNormOps):
    """A back end that has what Qwen4 needs beyond Gated DeltaNet, DeepSeek's indexer and Engram."""

    @abstractmethod
    def mix_streams(self, x: Tensor, gate_logits: Tensor, num_tokens: Tensor) -> Tensor:
        """Sums sigmoid(gate_logits) * x over the streams. Both are [tokens, num_streams, hidden_size]."""

    @abstractmethod
    def inject_and_norm(
        self, streams: Tensor, layer_output: Tensor, gate_logits: Tensor, norm: RMSNorm, num_tokens: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns new streams, and their `group_rms_norm`.

        Stream s gains 2 * sigmoid(gate_logits[token, s]) times the float32 `layer_output`.
        """

    @abstractmethod
    def add_dilated_conv1d(
        self, streams: Tensor, values: Tensor, x: RecentTokens, weight: Tensor, dilation: int, layout: Layout
    ) -> Tensor:
        """Returns new streams: streams + values + the SiLU of a depthwise causal convolution of `x`.

        `values` is float32 and shaped like the streams, and `x` has a channel for each of a token's numbers. `weight`
        is contiguous float32 [kernel_size, channels], with the oldest input's first. Inputs lie `dilation` positions
        apart, and those before position 0 are zeros.
        """

    @abstractmethod
    def store_index_keys(
        self, k: RecentTokens, cos_sin: RecentTokens, norm: RMSNorm, compressed_k: CompressedKV, layout: Layout
    ) -> None:
        """Stores an entry for each token that ends a group: the mean of the group's `k`, after RMSNorm and RoPE.

        RoPE is NeoX-style, by the cosines and sines of the group's first token, which `cos_sin` holds flattened. They
        are cached because with M-RoPE a position does not determine them. `compressed_k` is not FP8.
        """

    @abstractmethod
    def block_sparse_attention(
        self, q: Tensor, kv_cache: KVCache, scale: float, blocks: Tensor, block_size: int, layout: Layout, gate: Tensor
    ) -> Tensor:
        """Computes `paged_attention` over each token's own choice of keys.

        Block b holds `block_size` positions from b * block_size on. `blocks` is int32 [tokens, top_k], padded with -1,
        and lists as many as fit of the blocks that end at or before the token. The token also sees what follows the
        last block that has ended, up to itself.
        """

    @abstractmethod
    def partial_block_sparse_attention(
        self, q: Tensor, kv_cache: KVCache, scale: float, blocks: Tensor, block_size: int, layout: Layout
    ) -> tuple[Tensor, Tensor]:
        """Computes `block_sparse_attention` over this rank's keys, and returns it as `partial_attention` does."""
