"""`Kernels` on a GPU: the way from each operation to its kernels."""

import torch
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.offload import HostWeight
from longstride.kernels.ops.attention import CAUSAL, AttentionMask, KVCache
from longstride.kernels.ops.drafting import DraftingOps, ElementwiseOp
from longstride.kernels.ops.gdn import GdnOps, GdnParams
from longstride.kernels.ops.moe import MoEWeights
from longstride.kernels.ops.sampling import BiasAndBitmask
from longstride.kernels.triton.attention.paged import attend
from longstride.kernels.triton.attention.rope import rope_and_cache, rotary
from longstride.kernels.triton.collectives import merge_attention_states, sum_ranks
from longstride.kernels.triton.deepseek_v4.mhc import TritonStreams
from longstride.kernels.triton.deepseek_v4.ops import TritonLatent
from longstride.kernels.triton.drafting import accept as drafts
from longstride.kernels.triton.drafting import elementwise as rowwise
from longstride.kernels.triton.gdn.chunked import scan
from longstride.kernels.triton.gdn.conv1d import convolve
from longstride.kernels.triton.gdn.inputs import delta_inputs
from longstride.kernels.triton.gdn.recurrent import WINDOW, note_width, recur
from longstride.kernels.triton.gemm import packing
from longstride.kernels.triton.gemm.embedding import embed, gather
from longstride.kernels.triton.gemm.linear import linear
from longstride.kernels.triton.metadata import locate
from longstride.kernels.triton.moe.fused_moe import fused_moe
from longstride.kernels.triton.rms_norm import normalize
from longstride.kernels.triton.sampling.bias_and_bitmask import steer
from longstride.kernels.triton.sampling.sample import sample
from longstride.kernels.triton.tensors import new_rows
from longstride.kernels.weights import GROUP, RMSNorm, Weight, WeightFormat


class TritonKernels(TritonLatent, TritonStreams, GdnOps, DraftingOps):
    page_size = 64
    state_write_interval = WINDOW.value
    default_max_batch_tokens = 2048
    max_batches_in_flight = 2

    def new_weight(
        self, outputs: int, inputs: int, format: WeightFormat, gated: bool = False, group: int = GROUP, experts: int = 1
    ) -> Weight:
        return packing.new_weight(outputs, inputs, format, gated, group, experts, self.device)

    def pack(
        self, weight: Weight, start: int, values: Tensor, scales: Tensor | None = None, zeros: Tensor | None = None
    ) -> None:
        packing.pack(weight, start, values, scales, zeros)

    def unpack(self, weight: Weight) -> Tensor:
        return packing.unpack(weight)

    def new_kv_cache(
        self, pages: int, heads: int, head_size: int, scales: tuple[float, float] | None = None
    ) -> KVCache:
        shape = (pages, heads, self.page_size, head_size)
        dtype = torch.float8_e4m3fn if scales else self.dtype
        keys, values = (torch.empty(shape, dtype=dtype, device=self.device) for _ in range(2))
        return KVCache(keys, values, heads, scales)

    def buffered_update_width(self, key_heads: int, value_heads: int, key_size: int, value_size: int) -> int:
        return value_heads * note_width(key_size, value_size, self.dtype)

    def prepare_metadata(self, layout: Layout) -> None:
        if self._gpus:
            self._gpus.api.set_device(self.device)  # Triton launches on the calling thread's device
        locate(self.card, layout, self.gdn_chunk_size)

    def embed(self, table: Weight, ids: Tensor, live: Tensor, first: int | None = None) -> Tensor:
        return embed(self.card, table, ids, live, first or 0)

    def gather_rows(self, stream: Tensor, index: Tensor, live: Tensor) -> Tensor:
        return gather(self.card, stream, index, live)

    def linear(
        self,
        x: Tensor,
        weight: Weight,
        live: Tensor,
        *,
        norm: RMSNorm | None = None,
        residual: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        width = weight.out_features // 2 if weight.gated else weight.num_experts * weight.out_features
        out = new_rows(len(x), width, out_dtype or self.dtype, self.device) if residual is None else residual
        return linear(self.card, self._input(x, norm), weight, live, out, add=residual is not None)

    def fused_moe(
        self,
        x: Tensor,
        mixture: MoEWeights,
        live: Tensor,
        *,
        norm: RMSNorm | None = None,
        residual: Tensor | None = None,
        ids: Tensor | None = None,
    ) -> Tensor:
        out = new_rows(len(x), mixture.down.out_features, torch.float32, self.device) if residual is None else residual
        if isinstance(mixture.up, HostWeight):
            return self._host_experts.mix(self, x, norm, mixture, live, ids, out, residual is not None)
        return fused_moe(self.card, self._input(x, norm), mixture, live, out, residual is not None, ids)

    def rope_cos_sin(self, frequencies: Tensor, scale: float, layout: Layout) -> Tensor:
        return rotary(self.card, frequencies, scale, layout)

    def rope_and_cache(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        norms: tuple[RMSNorm, RMSNorm] | None,
        rotary: Tensor,
        cache: KVCache,
        layout: Layout,
    ) -> Tensor:
        return rope_and_cache(self.card, q, k, v, norms, rotary, cache, layout)

    def paged_attention(
        self,
        q: Tensor,
        cache: KVCache,
        scale: float,
        layout: Layout,
        gate: Tensor | None = None,
        mask: AttentionMask = CAUSAL,
    ) -> Tensor:
        return attend(
            self.card, q, cache, scale, layout, gate, mask, self.gdn_chunk_size, q.new_empty(q.shape)
        ).flatten(1)

    def causal_conv1d(self, x: Tensor, taps: Tensor, state: Tensor, layout: Layout) -> Tensor:
        return convolve(self.card, x, taps, state, layout)

    def gated_delta_rule(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        z: Tensor,
        a: Tensor,
        b: Tensor,
        rule: GdnParams,
        state: Tensor,
        held: Tensor,
        layout: Layout,
    ) -> Tensor:
        inputs, shape = delta_inputs(q, k, v, a, b, rule)
        scanned = scan(self.card, inputs, shape, state, layout, self.gdn_chunk_size)
        return recur(self.card, inputs, shape, z, rule.norm, state, held, scanned, layout, self.gdn_chunk_size)

    def apply_bias_and_bitmask(self, logits: Tensor, steering: BiasAndBitmask, live: Tensor) -> None:
        steer(self.card, logits, steering, live)

    def sample(self, logits: Tensor, settings: Tensor, samples: Tensor, layout: Layout) -> None:
        sample(self.card, logits, settings, samples, layout)

    def sum_ranks(self, parts: Tensor, live: Tensor, residual: Tensor | None = None) -> Tensor:
        return sum_ranks(self.card, parts, live, residual)

    def partial_attention(
        self, q: Tensor, cache: KVCache, scale: float, layout: Layout, mask: AttentionMask = CAUSAL
    ) -> tuple[Tensor, Tensor]:
        out, lse = (q.new_empty(shape, dtype=torch.float32) for shape in (q.shape, q.shape[:2]))
        return attend(self.card, q, cache, scale, layout, None, mask, self.gdn_chunk_size, out, lse), lse

    def merge_attention_states(self, parts: Tensor, lse: Tensor, live: Tensor, gate: Tensor | None = None) -> Tensor:
        out = parts.new_empty(len(parts), parts.shape[2:].numel(), dtype=self.dtype)
        return merge_attention_states(self.card, parts, lse, live, gate, out)

    def accept_drafts(self, samples: Tensor, layout: Layout) -> None:
        drafts.accept(self.card, samples, layout)

    def prepare_draft_rows(
        self, rows: Tensor, layout: Layout, shift: int, length: int, outputs: int, fill: int = -1
    ) -> None:
        drafts.follow(self.card, rows, layout, shift, length, outputs, fill)

    def rms_norm(self, x: Tensor, norm: RMSNorm, live: Tensor, out: Tensor) -> None:
        normalize(self.card, x, norm, out)

    def elementwise(self, formula: ElementwiseOp, inputs: tuple[Tensor, ...], live: Tensor, out: Tensor) -> None:
        rowwise.pointwise(self.card, formula, inputs, live, out)

    def dynamic_conv1d(self, x: Tensor, base: Tensor, dynamic: Tensor, layout: Layout, out: Tensor, add: bool) -> None:
        rowwise.dynamic_conv1d(self.card, x, base, dynamic, layout, out, add)

    def scatter_logits(self, scores: Tensor, ids: Tensor, live: Tensor, width: int) -> Tensor:
        return rowwise.scatter(self.card, scores, ids, live, width)

    def _input(self, x: Tensor, norm: RMSNorm | None) -> Tensor:
        return normalize(self.card, x, norm, new_rows(len(x), x.shape[1], self.dtype, self.device)) if norm else x
