"""Every operation but sampling, one row of the step at a time, in float32."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from longstride.kernels.layout import PADDING, Layout, Row
from longstride.kernels.ops.attention import CAUSAL, AttentionMask, KVCache
from longstride.kernels.ops.drafting import DraftingOps, ElementwiseOp
from longstride.kernels.ops.gdn import GdnOps, GdnParams
from longstride.kernels.ops.moe import MoEWeights
from longstride.kernels.ops.sampling import BiasAndBitmask
from longstride.kernels.reference.latent import ReferenceLatent
from longstride.kernels.reference.rows import live_rows, normalize
from longstride.kernels.reference.sampler import sample
from longstride.kernels.reference.streams import ReferenceStreams
from longstride.kernels.weights import FP8_MAX, GROUP, RMSNorm, Weight, WeightFormat, dequantize, round_to_fp8

_FORMULAS: dict[ElementwiseOp, Callable[..., Tensor]] = {
    ElementwiseOp.COPY: torch.clone,
    ElementwiseOp.TANH: torch.tanh,
    ElementwiseOp.PRODUCT: torch.mul,
    ElementwiseOp.GATE: lambda a, b: a.sigmoid() * b,
    ElementwiseOp.BLEND: lambda a, b, c: torch.lerp(c.tanh(), b, a.sigmoid()),
}


class ReferenceKernels(ReferenceLatent, ReferenceStreams, GdnOps, DraftingOps):
    """Its sums are PyTorch's, so unlike the other back ends it may change a last bit with the batch."""

    name = "reference"
    device = torch.device("cpu")
    activation_dtype = torch.float32
    page_size = 16
    gdn_chunk_size = 16  # it steps the recurrence through prompts too, so any grid would do
    default_max_batch_tokens = 256

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        return step

    def new_weight(
        self, outputs: int, inputs: int, format: WeightFormat, gated: bool = False, group: int = GROUP, experts: int = 1
    ) -> Weight:
        data, *rest = format.shapes(experts * outputs, inputs, group)
        scales = torch.empty(rest[0], dtype=format.scale_dtype) if rest else None
        zeros = torch.empty(rest[1], dtype=format.dtype) if rest[1:] else None
        return Weight(
            outputs, inputs, format, gated, torch.empty(data, dtype=format.dtype), scales, zeros, group, experts
        )

    def pack(
        self, weight: Weight, start: int, values: Tensor, scales: Tensor | None = None, zeros: Tensor | None = None
    ) -> None:
        for stored, rows in ((weight.data, values), (weight.scales, scales), (weight.zeros, zeros)):
            if stored is not None and rows is not None:
                stored[start : start + len(rows)] = rows

    def unpack(self, weight: Weight) -> Tensor:
        return _matrix(weight, slice(None))

    def new_kv_cache(
        self, pages: int, heads: int, head_size: int, scales: tuple[float, float] | None = None
    ) -> KVCache:
        keys = torch.empty(pages, self.page_size, heads, head_size, dtype=torch.float8_e4m3fn if scales else self.dtype)
        return KVCache(keys, torch.empty_like(keys), heads, scales)

    def prepare_metadata(self, layout: Layout) -> None:
        lengths = layout.rows[Row._fields.index("length")]
        layout.query_start_loc[:] = lengths.cumsum(0) - lengths
        layout.num_rows[0] = (lengths > 0).sum()
        layout.num_tokens[0] = lengths.sum()
        for buffer in (layout.token_row, layout.slot_mapping, layout.logits_indices):
            buffer.fill_(-1)
        layout.positions.zero_()
        layout.input_ids.zero_()
        outputs: list[int] = []
        for index, (row, span) in enumerate(live_rows(layout)):
            positions = torch.arange(row.position, row.position + row.length)
            layout.token_row[span] = index
            layout.positions[span] = positions
            layout.input_ids[span] = layout.sequences.tokens[row.slot, positions]
            layout.slot_mapping[span] = self._cells(layout, row.slot, positions)
            outputs += range(span.stop - row.num_outputs, span.stop)
        layout.logits_indices[: len(outputs)] = torch.tensor(outputs)
        layout.num_outputs[0] = len(outputs)

    def embed(self, table: Weight, ids: Tensor, live: Tensor, first: int | None = None) -> Tensor:
        rows = ids - (first or 0)
        inside = (rows >= 0) & (rows < table.out_features)
        return self.gather_rows(self.unpack(table), rows * inside, live) * table.output_scale * inside[:, None]

    def gather_rows(self, stream: Tensor, index: Tensor, live: Tensor) -> Tensor:
        return stream[index.where(torch.arange(len(index)) < live, 0)]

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
        rows = int(live)
        parts = (x[:rows] if norm is None else normalize(x[:rows], norm)).chunk(weight.num_experts, dim=1)
        product = torch.cat([_product(part, weight, index) for index, part in enumerate(parts)], dim=1)
        result = torch.zeros(len(x), product.shape[1]) if residual is None else residual
        result[:rows] += product
        return result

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
        result = torch.zeros(len(x), mixture.down.out_features) if residual is None else residual
        x = x[: int(live)] if norm is None else normalize(x[: int(live)], norm)
        scores, experts = _product(x, mixture.router), mixture.up.num_experts
        ranked, shares = scores[:, :experts], scores[:, :experts].softmax(1)
        if mixture.softplus:
            ranked = shares = F.softplus(ranked).sqrt()
        if mixture.hash_table is None:
            ranked = ranked if mixture.correction_bias is None else ranked + mixture.correction_bias
            taken = ranked.argsort(dim=1, descending=True, stable=True)[:, : mixture.top_k]
        else:
            assert ids is not None
            taken = mixture.hash_table[ids[: len(x)]].long()
        weights = shares.gather(1, taken)
        if mixture.renormalize:
            weights /= weights.sum(1, keepdim=True) + 1e-20
        for expert in torch.unique(taken).tolist():
            rows, places = torch.where(taken == expert)
            hidden = _product(x[rows], mixture.up, expert)
            result.index_add_(0, rows, weights[rows, places, None] * _product(hidden, mixture.down, expert))
        if mixture.shared:
            up, down = mixture.shared
            gate = scores[:, experts:].sigmoid() if scores.shape[1] > experts else 1
            result[: len(x)] += gate * _product(_product(x, up), down)
        return result

    def rope_cos_sin(self, frequencies: Tensor, scale: float, layout: Layout) -> Tensor:
        angles = layout.positions.float()[:, None] * frequencies
        return torch.stack([angles.cos(), angles.sin()], dim=1) * scale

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
        if norms is not None:
            q, k = normalize(q, norms[0]), normalize(k, norms[1])
        stored = layout.slot_mapping >= 0
        for index, (part, new) in enumerate(((cache.keys, _rotate(k, rotary)), (cache.values, v))):
            if cache.scales:
                new = (new / cache.scales[index]).clamp(-FP8_MAX, FP8_MAX)
            part.flatten(0, 1)[layout.slot_mapping[stored]] = new[stored].to(part.dtype)
        return _rotate(q, rotary)

    def paged_attention(
        self,
        q: Tensor,
        cache: KVCache,
        scale: float,
        layout: Layout,
        gate: Tensor | None = None,
        mask: AttentionMask = CAUSAL,
    ) -> Tensor:
        result, _ = self.partial_attention(q, cache, scale, layout, mask)
        return (result if gate is None else result * gate.sigmoid()).flatten(1)

    def partial_attention(
        self, q: Tensor, cache: KVCache, scale: float, layout: Layout, mask: AttentionMask = CAUSAL
    ) -> tuple[Tensor, Tensor]:
        result, lse, sequences = torch.zeros(q.shape), torch.zeros(q.shape[:2]), layout.sequences
        for row, span in live_rows(layout):
            positions = torch.arange(row.position + row.length)
            held = positions[sequences.dcp_rank :: sequences.dcp_size]
            keys, values = (
                part.flatten(0, 1)[self._cells(layout, row.slot, held)]
                .float()
                .repeat_interleave(q.shape[1] // cache.heads, dim=1)
                * factor
                for part, factor in zip((cache.keys, cache.values), cache.scales or (1, 1), strict=True)
            )
            scores = torch.einsum("qhd,khd->hqk", q[span], keys) * scale
            behind = positions[row.position :, None] - held
            if mask.causal:
                scores.masked_fill_(behind < 0, -torch.inf)
            if mask.sliding_window:
                scores.masked_fill_(behind.abs() >= mask.sliding_window, -torch.inf)
            result[span] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)
            lse[span] = scores.logsumexp(-1).T
        return result, lse

    def merge_attention_states(self, parts: Tensor, lse: Tensor, live: Tensor, gate: Tensor | None = None) -> Tensor:
        weights = lse.softmax(1)[..., None]
        result = (parts.where(weights > 0, 0) * weights).sum(1)
        return (result if gate is None else result * gate.sigmoid()).flatten(1)

    def sum_ranks(self, parts: Tensor, live: Tensor, residual: Tensor | None = None) -> Tensor:
        result = torch.zeros(parts[:, 0].shape) if residual is None else residual
        result[: int(live)] += sum(parts[: int(live)].unbind(1))
        return result

    def causal_conv1d(self, x: Tensor, taps: Tensor, state: Tensor, layout: Layout) -> Tensor:
        result = torch.zeros(x.shape)
        for row, span in live_rows(layout):
            inputs = torch.cat([_resume(state, row)[row.num_accepted : row.num_accepted + 3], x[span]])
            result[span] = F.silu((inputs.unfold(0, len(taps), 1) * taps.T).sum(-1))
            state[row.slot, : 3 + row.num_drafts] = inputs[row.length - row.num_drafts :]
        return result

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
        ratio = v.shape[1] // k.shape[1]
        q, k = ((x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()).repeat_interleave(ratio, dim=1) for x in (q, k))
        q = q / q.shape[2] ** 0.5
        decay = torch.exp(-rule.decay_rate * F.softplus(a + rule.dt_bias))
        result = torch.zeros(v.shape)
        for row, span in live_rows(layout):
            memory = _resume(state, row)
            notes = torch.unflatten(held[row.slot], 1, (v.shape[1], -1))
            for note in notes[: row.num_accepted]:
                key, correction, fade = note.split_with_sizes([k.shape[2], v.shape[2], 1], 1)
                memory = memory * fade[:, None] + key[:, :, None] * correction[:, None]
            first_draft = span.stop - row.num_drafts
            for t in range(span.start, span.stop):
                memory = memory * decay[t, :, None, None]
                correction = b[t].sigmoid()[:, None] * (v[t] - torch.einsum("hk,hkv->hv", k[t], memory))
                memory = memory + k[t, :, :, None] * correction[:, None]
                result[t] = torch.einsum("hk,hkv->hv", q[t], memory)
                if t < first_draft:
                    state[row.slot] = memory
                else:
                    notes[t - first_draft] = torch.cat([k[t], correction, decay[t, :, None]], dim=1)
        return (normalize(result, rule.norm) * F.silu(z)).flatten(1)

    def apply_bias_and_bitmask(self, logits: Tensor, steering: BiasAndBitmask, live: Tensor) -> None:
        tokens = torch.arange(logits.shape[1])
        for row, (mask, bias) in zip(logits[: int(live)], steering.indices.T.tolist(), strict=False):
            if bias >= 0:
                listed = steering.bias_token_ids[bias] >= 0
                row[steering.bias_token_ids[bias, listed]] += steering.biases[bias, listed]
            if mask >= 0:
                row[(steering.bitmasks[mask, tokens // 32] >> tokens % 32) & 1 == 0] = -torch.inf

    def sample(self, logits: Tensor, settings: Tensor, samples: Tensor, layout: Layout) -> None:
        sample(logits, settings, samples, layout)

    def accept_drafts(self, samples: Tensor, layout: Layout) -> None:
        choices = samples[: int(layout.num_outputs), 0].split_with_sizes(
            [row.num_outputs for row, _ in live_rows(layout)]
        )
        for (row, span), chosen in zip(live_rows(layout), choices, strict=False):
            tokens, end = layout.sequences.tokens[row.slot], row.position + row.length
            if row.num_outputs and end >= row.prompt_length:
                right = chosen[row.num_outputs - 1 - row.num_drafts : -1] == tokens[end - row.num_drafts : end]
                rejected = row.num_drafts - int(right.cumprod(0).sum())
                tokens[end - rejected] = chosen[-1 - rejected]
                layout.sequences.anchors[row.slot] = torch.tensor([end - rejected, span.stop - 1 - rejected])
            layout.next_token_ids[span] = tokens[row.position + 1 : end + 1]

    def prepare_draft_rows(
        self, rows: Tensor, layout: Layout, shift: int, length: int, outputs: int, fill: int = -1
    ) -> None:
        layout.rows.T[:] = torch.tensor(PADDING)
        for index, row in enumerate(Row(*fields) for fields in rows.T.tolist()):
            if row.slot >= 0:
                anchor, layout.anchor_indices[index] = layout.sequences.anchors[row.slot].tolist()
                layout.rows[:, index] = torch.tensor(Row(row.slot, anchor + shift, length, row.prompt_length, outputs))
                if fill >= 0:
                    layout.sequences.tokens[row.slot, anchor + shift + 1 : anchor + shift + length] = fill

    def rms_norm(self, x: Tensor, norm: RMSNorm, live: Tensor, out: Tensor) -> None:
        out[: int(live)] = normalize(x[: int(live)], norm)

    def elementwise(self, formula: ElementwiseOp, inputs: tuple[Tensor, ...], live: Tensor, out: Tensor) -> None:
        out[: int(live)] = _FORMULAS[formula](*(x[: int(live)] for x in inputs))

    def dynamic_conv1d(self, x: Tensor, base: Tensor, dynamic: Tensor, layout: Layout, out: Tensor, add: bool) -> None:
        taps = torch.unflatten(dynamic, 1, (len(base), -1))
        taps = base + taps.repeat_interleave(x.shape[1] // taps.shape[2], dim=2)
        for _, span in live_rows(layout):
            for t in range(span.start, span.stop):
                recent = x[max(span.start, t + 1 - len(base)) : t + 1].flip(0)
                out[t] = (taps[t, : len(recent)] * recent).sum(0) + (out[t] if add else 0)

    def scatter_logits(self, scores: Tensor, ids: Tensor, live: Tensor, width: int) -> Tensor:
        logits = torch.full((len(scores), width), -torch.inf)
        logits[: int(live)].scatter_(1, ids[: int(live)].long(), scores[: int(live)])
        return logits

    def _cells(self, layout: Layout, slot: int, positions: Tensor) -> Tensor:
        sequences, size = layout.sequences, self.page_size
        places, owners = positions // sequences.dcp_size, positions % sequences.dcp_size
        return (sequences.page_table[slot, places // size] * size + places % size).where(
            owners == sequences.dcp_rank, -1
        )


def _matrix(weight: Weight, rows: slice) -> Tensor:
    if weight.scales is None:
        return weight.data[rows].float()
    return dequantize(weight.data[rows], weight.scales[rows], None if weight.zeros is None else weight.zeros[rows])


def _product(x: Tensor, weight: Weight, expert: int = 0) -> Tensor:
    rows = slice(expert * weight.out_features, (expert + 1) * weight.out_features)
    if weight.input_permutation is not None:
        x = x[:, weight.input_permutation[expert]]
    if weight.format is WeightFormat.FP8_W8A8:
        x = dequantize(*round_to_fp8(x, weight.group_size))
    product = (
        F.linear(x, _matrix(weight, rows), None if weight.bias is None else weight.bias[rows]) * weight.output_scale
    )
    if weight.gated:
        gate, up = product.chunk(2, dim=1)
        product = F.silu(gate.clamp_max(weight.swiglu_limit)) * up.clamp(-weight.swiglu_limit, weight.swiglu_limit)
    return product


def _resume(state: Tensor, row: Row) -> Tensor:
    return state[row.slot] if row.position else torch.zeros_like(state[row.slot])


def _rotate(x: Tensor, rotary: Tensor) -> Tensor:
    cos, sin = rotary[:, None].unbind(2)
    half = cos.shape[-1]
    first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)
