"""The core ops. On their own they make a complete back end for attention models, dense or MoE."""

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

from longstride.kernels.layout import Layout, Row
from longstride.kernels.ops.attention import CAUSAL, AttentionMask, KVCache, QueryScaling
from longstride.kernels.ops.core import Kernels
from longstride.kernels.ops.moe import MoEWeights
from longstride.kernels.ops.sampling import BiasAndBitmask
from longstride.kernels.reference import attention, gemm, sampling
from longstride.kernels.reference.common import iterate_rows, rms_norm, zero_padding
from longstride.kernels.weights import GROUP_SIZE, RMSNorm, Weight, WeightFormat


class ReferenceCoreOps(Kernels):
    """The reference back end without any optional op set."""

    name = "reference"
    device = torch.device("cpu")
    activation_dtype = torch.float32
    page_size = 16
    gdn_chunk_size = 16  # prefill also runs the recurrence here, so any size would do
    default_max_batch_tokens = 256

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        return step

    # Weights and the KV cache

    def new_weight(
        self,
        out_features: int,
        in_features: int,
        format: WeightFormat,
        gated: bool = False,
        group_size: int = GROUP_SIZE,
        num_experts: int = 1,
    ) -> Weight:
        shapes = format.shapes(num_experts * out_features, in_features, group_size)
        values = torch.empty(shapes[0], dtype=format.dtype)
        weight = Weight(
            out_features, in_features, format, gated, values, group_size=group_size, num_experts=num_experts
        )
        if format.quantized:
            weight.scales = torch.empty(shapes[1], dtype=format.scale_dtype)
        if format.has_zeros or format.has_sub_scales:
            weight.zeros = torch.empty(shapes[2], dtype=torch.int8)
        return weight

    def pack(
        self, weight: Weight, start_row: int, values: Tensor, scales: Tensor | None = None, zeros: Tensor | None = None
    ) -> None:
        rows = slice(start_row, start_row + len(values))
        weight.data[rows] = values
        if weight.scales is not None and scales is not None:
            weight.scales[rows] = scales
        if weight.zeros is not None and zeros is not None:
            weight.zeros[rows] = zeros

    def unpack(self, weight: Weight) -> Tensor:
        return gemm.dequantize_rows(weight, slice(None))

    def new_kv_cache(
        self, num_pages: int, num_kv_heads: int, head_dim: int, scales: tuple[float, float] | None = None
    ) -> KVCache:
        dtype = torch.float8_e4m3fn if scales else self.dtype
        keys = torch.empty(num_pages, self.page_size, num_kv_heads, head_dim, dtype=dtype)
        values = torch.empty_like(keys)
        return KVCache(keys, values, num_kv_heads, scales)

    # Metadata, embeddings and GEMMs

    def prepare_metadata(self, layout: Layout) -> None:
        lengths = layout.rows[Row._fields.index("length")]
        layout.query_start_loc[:] = lengths.cumsum(0) - lengths
        layout.num_rows[0] = (lengths > 0).sum()
        layout.num_tokens[0] = lengths.sum()

        # Everything starts as padding.
        layout.token_row.fill_(-1)
        layout.slot_mapping.fill_(-1)
        layout.logits_indices.fill_(-1)
        layout.positions.zero_()
        layout.input_ids.zero_()

        logits_indices: list[int] = []
        for index, (row, tokens) in enumerate(iterate_rows(layout)):
            positions = torch.arange(row.position, row.position + row.length)
            layout.token_row[tokens] = index
            layout.positions[tokens] = positions
            layout.input_ids[tokens] = layout.sequences.tokens[row.slot, positions]
            layout.slot_mapping[tokens] = attention.compute_slot_mapping(layout.sequences, row.slot, positions)
            logits_indices += range(tokens.stop - row.num_outputs, tokens.stop)

        layout.logits_indices[: len(logits_indices)] = torch.tensor(logits_indices)
        layout.num_outputs[0] = len(logits_indices)

    def embed(self, weight: Weight, token_ids: Tensor, num_tokens: Tensor, vocab_start: int | None = None) -> Tensor:
        rows = token_ids - (vocab_start or 0)
        is_in_shard = (rows >= 0) & (rows < weight.out_features)
        embeddings = self.gather_rows(self.unpack(weight), rows.where(is_in_shard, 0), num_tokens)
        return embeddings * weight.output_scale * is_in_shard[:, None]

    def gather_rows(self, x: Tensor, indices: Tensor, num_rows: Tensor) -> Tensor:
        return x[zero_padding(indices, num_rows)]

    def rms_norm(self, x: Tensor, norm: RMSNorm, num_tokens: Tensor, out: Tensor) -> None:
        tokens = slice(int(num_tokens))
        out[tokens] = rms_norm(x[tokens], norm)

    def add_rms_norm(
        self, x: Tensor, norm: RMSNorm, num_tokens: Tensor, residual: Tensor, scale: Tensor | None = None
    ) -> None:
        tokens = slice(int(num_tokens))
        residual[tokens] += rms_norm(x[tokens], norm)
        if scale is not None:
            residual[tokens] *= scale

    def soft_cap(self, logits: Tensor, cap: float, num_rows: Tensor) -> None:
        rows = logits[: int(num_rows)]
        capped = cap * torch.tanh(rows / cap)
        rows[:] = capped.where(rows.isfinite(), torch.nan)

    def linear(
        self,
        x: Tensor,
        weight: Weight,
        num_tokens: Tensor,
        *,
        norm: RMSNorm | None = None,
        residual: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        inputs = _gemm_input(x, num_tokens, norm)
        groups = inputs.chunk(weight.num_experts, dim=1)
        outputs = [gemm.gemm(group, weight, index) for index, group in enumerate(groups)]
        output = torch.cat(outputs, dim=1)

        out = torch.zeros(len(x), output.shape[1]) if residual is None else residual
        out[: len(output)] += output
        return out

    def fused_moe(
        self,
        x: Tensor,
        moe: MoEWeights,
        num_tokens: Tensor,
        *,
        norm: RMSNorm | None = None,
        residual: Tensor | None = None,
        token_ids: Tensor | None = None,
        router_logits: Tensor | None = None,
    ) -> Tensor:
        inputs = _gemm_input(x, num_tokens, norm)
        out = torch.zeros(len(x), moe.down.out_features) if residual is None else residual
        gemm.add_experts(inputs, moe, token_ids, router_logits, out[: len(inputs)])
        return out

    # Attention

    def rope_cos_sin(self, inv_freq: Tensor, scale: float, layout: Layout) -> Tensor:
        angles = layout.positions.float()[:, None] * inv_freq
        return torch.stack([angles.cos(), angles.sin()], dim=1) * scale

    def rope(self, q: Tensor, norm: RMSNorm | None, cos_sin: Tensor, layout: Layout) -> Tensor:
        if norm is not None:
            q = rms_norm(q, norm)
        return attention.apply_rope(q, cos_sin)

    def rope_and_cache(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        qk_norms: tuple[RMSNorm, RMSNorm] | None,
        cos_sin: Tensor,
        kv_cache: KVCache,
        layout: Layout,
        v_norm: RMSNorm | None = None,
        query_scaling: QueryScaling | None = None,
    ) -> Tensor:
        q_norm, k_norm = qk_norms or (None, None)
        if v_norm is not None:
            v = rms_norm(v, v_norm)

        k = self.rope(k, k_norm, cos_sin, layout)
        attention.write_kv_cache(k, v, kv_cache, layout)
        q = self.rope(q, q_norm, cos_sin, layout)
        if query_scaling is None:
            return q
        num_periods = layout.positions[:, None, None] // query_scaling.period
        return q * (1 + query_scaling.beta * num_periods.log1p())

    def paged_attention(
        self,
        q: Tensor,
        kv_cache: KVCache,
        scale: float,
        layout: Layout,
        gate: Tensor | None = None,
        mask: AttentionMask = CAUSAL,
        sinks: Tensor | None = None,
    ) -> Tensor:
        output, _ = attention.attend(q, kv_cache, scale, layout, mask, sinks)
        return attention.apply_output_gate(output, gate)

    # Sampling

    def apply_bias_and_bitmask(self, logits: Tensor, bias_and_bitmask: BiasAndBitmask, num_rows: Tensor) -> None:
        sampling.apply_bias_and_bitmask(logits[: int(num_rows)], bias_and_bitmask)

    def sample(self, logits: Tensor, sampling_records: Tensor, samples: Tensor, layout: Layout) -> None:
        sampling.sample(logits, sampling_records, samples, layout)

    # Tensor and context parallelism

    def sum_ranks(
        self,
        partials: Tensor,
        num_tokens: Tensor,
        residual: Tensor | None = None,
        out_dtype: torch.dtype = torch.float32,
    ) -> Tensor:
        tokens = slice(int(num_tokens))
        out = torch.zeros(partials[:, 0].shape, dtype=out_dtype) if residual is None else residual
        total = reduce(torch.add, partials[tokens].float().unbind(1))  # torch's sum has an order of its own
        out[tokens] += total.to(partials.dtype)
        return out

    def partial_attention(
        self,
        q: Tensor,
        kv_cache: KVCache,
        scale: float,
        layout: Layout,
        mask: AttentionMask = CAUSAL,
        sinks: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        return attention.attend(q, kv_cache, scale, layout, mask, sinks)

    def merge_attention_states(
        self, partials: Tensor, lse: Tensor, num_tokens: Tensor, gate: Tensor | None = None
    ) -> Tensor:
        weights = lse.softmax(1)[..., None]
        partials = partials.where(weights > 0, 0)  # a rank that holds no key may have left NaN
        output = (partials * weights).sum(1)
        return attention.apply_output_gate(output, gate)


def _gemm_input(x: Tensor, num_tokens: Tensor, norm: RMSNorm | None) -> Tensor:
    """Drops the padding, and applies the norm if there is one."""
    x = x[: int(num_tokens)]
    return x if norm is None else rms_norm(x, norm)
