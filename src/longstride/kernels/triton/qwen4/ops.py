"""The Qwen4 ops of the Triton back end."""

from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.attention import CAUSAL, KVCache
from longstride.kernels.ops.deepseek_v4 import CompressedKV
from longstride.kernels.ops.qwen4 import Qwen4Ops, RecentTokens
from longstride.kernels.triton.attention.arguments import AttentionArgs, attention_args
from longstride.kernels.triton.base import TritonBase
from longstride.kernels.triton.qwen4.block_sparse_attention import (
    ChosenBlocks,
    block_sparse_decode,
    block_sparse_prefill,
)
from longstride.kernels.triton.qwen4.dilated_conv1d import add_dilated_conv1d
from longstride.kernels.triton.qwen4.gated_residual import inject_and_norm, mix_streams
from longstride.kernels.triton.qwen4.index_keys import store_index_keys
from longstride.kernels.triton.qwen4.partial_attention import partial_block_attention
from longstride.kernels.weights import RMSNorm


class TritonQwen4Ops(TritonBase, Qwen4Ops):
    """Implements gated residual streams, the PLE convolution and Qwen Sparse Attention."""

    def mix_streams(self, x: Tensor, gate_logits: Tensor, num_tokens: Tensor) -> Tensor:
        return mix_streams(self.gpu, x, gate_logits, num_tokens)

    def inject_and_norm(
        self, streams: Tensor, layer_output: Tensor, gate_logits: Tensor, norm: RMSNorm, num_tokens: Tensor
    ) -> tuple[Tensor, Tensor]:
        return inject_and_norm(self.gpu, streams, layer_output, gate_logits, norm, num_tokens, self.dtype)

    def add_dilated_conv1d(
        self, streams: Tensor, values: Tensor, x: RecentTokens, weight: Tensor, dilation: int, layout: Layout
    ) -> Tensor:
        return add_dilated_conv1d(self.gpu, streams, values, x, weight, dilation, layout)

    def store_index_keys(
        self, k: RecentTokens, cos_sin: RecentTokens, norm: RMSNorm, compressed_k: CompressedKV, layout: Layout
    ) -> None:
        store_index_keys(self.gpu, k, cos_sin, norm, compressed_k, layout)

    def block_sparse_attention(
        self, q: Tensor, kv_cache: KVCache, scale: float, blocks: Tensor, block_size: int, layout: Layout, gate: Tensor
    ) -> Tensor:
        args = attention_args(self.gpu, q, kv_cache, scale, layout, gate, CAUSAL, sinks=None)
        chosen = ChosenBlocks(blocks, block_size)
        out = q.new_empty(q.shape)
        if not layout.is_decode_only:
            self._block_sparse_prefill(args, chosen, layout, out)
        block_sparse_decode(self.gpu, args, chosen, layout, out)
        return out.flatten(1)

    def partial_block_sparse_attention(
        self, q: Tensor, kv_cache: KVCache, scale: float, blocks: Tensor, block_size: int, layout: Layout
    ) -> tuple[Tensor, Tensor]:
        args = attention_args(self.gpu, q, kv_cache, scale, layout, gate=None, mask=CAUSAL, sinks=None)
        return partial_block_attention(self.gpu, args, ChosenBlocks(blocks, block_size), layout)

    def _block_sparse_prefill(self, args: AttentionArgs, blocks: ChosenBlocks, layout: Layout, out: Tensor) -> None:
        block_sparse_prefill(self.gpu, args, blocks, layout, out)
