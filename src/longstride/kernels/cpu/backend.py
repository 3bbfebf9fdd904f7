"""`Kernels` on the CPU. Each operation appends a native call to a program, which runs at once unless it is captured."""

from collections.abc import Sequence

import torch
from torch import Tensor

from longstride.kernels.communicator import Communicator
from longstride.kernels.cpu import _native
from longstride.kernels.cpu.exchange import record_exchange
from longstride.kernels.cpu.latent import CpuLatent
from longstride.kernels.cpu.recording import ABSENT, Recording, check, require, require_heads
from longstride.kernels.cpu.streams import CpuStreams
from longstride.kernels.layout import Layout, Row
from longstride.kernels.ops.attention import CAUSAL, AttentionMask, KVCache
from longstride.kernels.ops.drafting import DraftingOps, ElementwiseOp
from longstride.kernels.ops.gdn import GdnOps, GdnParams
from longstride.kernels.ops.moe import MoEWeights
from longstride.kernels.ops.sampling import BiasAndBitmask
from longstride.kernels.sampling import SAMPLING_RECORD_WORDS
from longstride.kernels.weights import RMSNorm, Weight


def available_isas() -> list[str]:
    """The instruction sets that this machine can run, best first."""
    return [isa.name for isa in _native.instruction_sets()]


def _attend(
    r: Recording,
    q: Tensor,
    cache: KVCache,
    scale: float,
    layout: Layout,
    mask: AttentionMask,
    gate: _native.Tensor,
    lse: _native.Tensor,
) -> Tensor:
    _, heads, size = q.shape
    require_heads(heads, cache.heads, size)
    out, seen = r.result(layout.max_tokens, heads, size), _native.Mask(mask.causal, mask.sliding_window)
    queries, results = r.tensor(q, *out.shape), r.tensor(out, *out.shape)
    r.program.attend(queries, gate, r.cache(cache, size), scale, seen, r.layout(layout), results, lse)
    return out


class CpuKernels(CpuLatent, CpuStreams, GdnOps, DraftingOps):
    # The step

    def prepare_metadata(self, layout: Layout) -> None:
        with self._record() as r:
            r.program.locate(r.layout(layout))

    def embed(self, table: Weight, ids: Tensor, live: Tensor, first: int | None = None) -> Tensor:
        rows = len(ids)
        with self._record() as r:
            out = r.result(rows, table.in_features)
            r.program.embed(
                r.weight(table),
                r.dense(ids, torch.int32, rows),
                first is not None,
                first or 0,
                r.live(live, rows),
                r.tensor(out, *out.shape),
            )
        return out

    def gather_rows(self, stream: Tensor, index: Tensor, live: Tensor) -> Tensor:
        rows, (height, width) = len(index), stream.shape
        with self._record() as r:
            out = r.result(rows, width)
            source, places = r.tensor(stream, height, width), r.dense(index, torch.int32, rows)
            r.program.select(source, height, places, r.live(live, rows), r.tensor(out, rows, width))
        return out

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
        rows, width = len(x), weight.num_experts * weight.out_features // (1 + weight.gated)
        plain = not weight.gated and weight.bias is weight.input_permutation is None and not norm
        require(weight.num_experts == 1 or plain, "several matrices to have no gate, bias, order or norm")
        with self._record() as r:
            out = r.result(rows, width) if residual is None else residual
            r.program.linear(
                r.tensor(x, rows, weight.num_experts * weight.in_features),
                r.norm(norm, weight.in_features),
                r.weight(weight),
                r.live(live, rows),
                residual is not None,
                r.tensor(out, rows, width),
            )
        return out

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
        with self._record() as r:
            scores = self.linear(x, mixture.router, live, norm=norm)
            out = r.result(*x.shape) if residual is None else residual
            self.mix_scored(x, scores, mixture, live, out, norm=norm, add=residual is not None, ids=ids)
        return out

    def mix_scored(
        self,
        x: Tensor,
        scores: Tensor,
        mixture: MoEWeights,
        live: Tensor,
        out: Tensor,
        *,
        norm: RMSNorm | None = None,
        add: bool = False,
        ids: Tensor | None = None,
        flag: Tensor | None = None,
        guesses: Tensor | None = None,
    ) -> None:
        """`fused_moe` from the router's float32 scores on. The router itself may be another back end's.

        With a `flag`, it first waits for a device to set that to 1, and raises it to 2. If that takes more than a few
        milliseconds it does nothing. Meanwhile it fetches into the caches the experts that `guesses` would choose.
        """
        (rows, width), experts = x.shape, mixture.up.num_experts
        require(mixture.hash_table is None or ids is not None, "token ids for a table of experts")
        with self._record() as r:
            r.program.fused_moe(
                r.tensor(x, rows, width),
                r.norm(norm, width),
                r.tensor(scores, rows, experts + (bool(mixture.shared) and scores.shape[-1] > experts)),
                0 if ids is None else r.dense(ids, torch.int32, rows),
                r.mixture(mixture, width),
                r.live(live, rows),
                0 if flag is None else r.dense(flag, torch.int32, 1),
                ABSENT if guesses is None else r.tensor(guesses, rows, experts),
                add,
                r.tensor(out, rows, width),
            )

    def rope_cos_sin(self, frequencies: Tensor, scale: float, layout: Layout) -> Tensor:
        with self._record() as r:
            out = r.result(layout.max_tokens, 2, len(frequencies))
            address = r.dense(frequencies, torch.float32, len(frequencies))
            r.program.rotary(address, scale, r.layout(layout), r.tensor(out, *out.shape))
        return out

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
        tokens, (_, heads, size), frequencies = layout.max_tokens, q.shape, rotary.shape[-1]
        require_heads(heads, cache.heads, size)
        require(2 * frequencies <= size, "at most one frequency for two dimensions of a head")
        q_norm, k_norm = norms or (None, None)
        with self._record() as r:
            out = r.result(tokens, heads, size)
            r.program.rope_and_cache(
                r.tensor(q, tokens, heads, size),
                r.tensor(k, tokens, cache.heads, size),
                r.tensor(v, tokens, cache.heads, size),
                r.norm(q_norm, size),
                r.norm(k_norm, size),
                r.tensor(rotary, tokens, 2, frequencies),
                r.cache(cache, size),
                r.layout(layout),
                r.tensor(out, *out.shape),
            )
        return out

    def paged_attention(
        self,
        q: Tensor,
        cache: KVCache,
        scale: float,
        layout: Layout,
        gate: Tensor | None = None,
        mask: AttentionMask = CAUSAL,
    ) -> Tensor:
        with self._record() as r:
            require(layout.sequences.dcp_size == 1, "partial_attention on a split cache")
            gates = ABSENT if gate is None else r.tensor(gate, layout.max_tokens, *q.shape[1:])
            return _attend(r, q, cache, scale, layout, mask, gates, ABSENT).flatten(1)

    def causal_conv1d(self, x: Tensor, taps: Tensor, state: Tensor, layout: Layout) -> Tensor:
        channels = x.shape[-1]
        with self._record() as r:
            out = r.result(layout.max_tokens, channels)
            r.program.convolve(
                r.tensor(x, *out.shape),
                r.dense(taps, torch.float32, 4, channels),
                r.tensor(state, max(len(state), layout.sequences.slots), max(state.shape[1], 3), channels),
                r.layout(layout),
                r.tensor(out, *out.shape),
            )
        return out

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
        tokens, (_, key_heads, key_size), (_, heads, size) = layout.max_tokens, k.shape, v.shape
        require_heads(heads, key_heads, key_size, size)
        slots = max(len(state), layout.sequences.slots)
        check(state, torch.float32, (slots, heads, key_size, size))
        require(state.stride()[2:] == (size, 1), "each head's state to be contiguous")
        with self._record() as r:
            out = r.result(tokens, heads, size)
            r.program.delta_rule(
                r.tensor(q, tokens, key_heads, key_size),
                r.tensor(k, tokens, key_heads, key_size),
                r.tensor(v, *out.shape),
                r.tensor(z, *out.shape),
                r.tensor(a[..., None], tokens, heads, 1),
                r.tensor(b[..., None], tokens, heads, 1),
                r.dense(rule.decay_rate, torch.float32, heads),
                r.dense(rule.dt_bias, torch.float32, heads),
                r.norm(rule.norm, size),
                r.tensor(state.flatten(2), slots, heads, key_size * size),
                r.tensor(held, slots, held.shape[1], self.buffered_update_width(key_heads, heads, key_size, size)),
                r.layout(layout),
                r.tensor(out, *out.shape),
            )
        return out.flatten(1)

    def apply_bias_and_bitmask(self, logits: Tensor, steering: BiasAndBitmask, live: Tensor) -> None:
        rows, width = logits.shape
        with self._record() as r:
            capacity = min(rows, steering.indices.shape[1])
            r.program.steer(r.tensor(logits, rows, width), r.steering(steering, width), r.live(live, capacity))

    def sample(self, logits: Tensor, settings: Tensor, samples: Tensor, layout: Layout) -> None:
        self.sample_from_subset(logits, None, logits.shape[-1], settings, samples, layout)

    def sample_from_subset(
        self, logits: Tensor, ids: Tensor | None, vocabulary: int, settings: Tensor, samples: Tensor, layout: Layout
    ) -> None:
        require(logits.shape[-1] > 0, "a vocabulary")
        with self._record() as r:
            r.program.sample(
                r.tensor(logits, max(len(logits), layout.max_outputs), logits.shape[-1]),
                0 if ids is None else r.dense(ids, torch.int32, logits.shape[-1]),
                r.dense(settings, torch.int32, max(len(settings), layout.sequences.slots), SAMPLING_RECORD_WORDS),
                r.layout(layout),
                r.samples(samples, layout),
            )

    # Ranks

    def all_gather(self, tensors: Sequence[Tensor], group: Communicator, num_tokens: Tensor) -> list[Tensor]:
        with self._record() as r:
            return record_exchange(r, tensors, group, num_tokens)

    def all_to_all(self, tensors: Sequence[Tensor], group: Communicator, num_tokens: Tensor) -> list[Tensor]:
        with self._record() as r:
            return record_exchange(r, tensors, group, num_tokens)

    def sum_ranks(self, parts: Tensor, live: Tensor, residual: Tensor | None = None) -> Tensor:
        rows, ranks, width = parts.shape
        require(ranks > 0, "at least one rank")
        with self._record() as r:
            out = r.result(rows, width) if residual is None else residual
            source = r.tensor(parts, *parts.shape)
            r.program.sum_ranks(source, r.live(live, rows), residual is not None, r.tensor(out, rows, width))
        return out

    def partial_attention(
        self, q: Tensor, cache: KVCache, scale: float, layout: Layout, mask: AttentionMask = CAUSAL
    ) -> tuple[Tensor, Tensor]:
        with self._record() as r:
            lse = r.result(layout.max_tokens, q.shape[1], 1)
            return _attend(r, q, cache, scale, layout, mask, ABSENT, r.tensor(lse, *lse.shape)), lse[..., 0]

    def merge_attention_states(self, parts: Tensor, lse: Tensor, live: Tensor, gate: Tensor | None = None) -> Tensor:
        tokens, ranks, heads, size = parts.shape
        require_heads(heads, heads, size)
        require(heads == 1 or parts.stride(2) == size, "a shard's heads side by side")
        with self._record() as r:
            out = r.result(tokens, heads, size)
            r.program.merge_attention_states(
                r.tensor(parts.flatten(2), tokens, ranks, heads * size),
                r.tensor(lse, tokens, ranks, heads),
                ABSENT if gate is None else r.tensor(gate, *out.shape),
                r.live(live, tokens),
                r.tensor(out, *out.shape),
            )
        return out.flatten(1)

    # Drafting

    def accept_drafts(self, samples: Tensor, layout: Layout) -> None:
        with self._record() as r:
            r.program.accept(r.samples(samples, layout), r.layout(layout))

    def prepare_draft_rows(
        self, rows: Tensor, layout: Layout, shift: int, length: int, outputs: int, fill: int = -1
    ) -> None:
        count = rows.shape[1]
        require(count <= layout.max_rows, "a layout with room for the rows")
        with self._record() as r:
            slots, prompts = (
                r.dense(rows[Row._fields.index(f)], torch.int32, count) for f in ("slot", "prompt_length")
            )
            r.program.follow(slots, prompts, count, r.layout(layout), shift, length, outputs, fill)

    def rms_norm(self, x: Tensor, norm: RMSNorm, live: Tensor, out: Tensor) -> None:
        rows, width = x.shape
        with self._record() as r:
            r.program.normalize(
                r.tensor(x, rows, width), r.norm(norm, width), r.live(live, rows), r.tensor(out, rows, width)
            )

    def elementwise(self, formula: ElementwiseOp, inputs: tuple[Tensor, ...], live: Tensor, out: Tensor) -> None:
        with self._record() as r:
            a, b, c, *_ = *(r.tensor(x, *out.shape) for x in inputs), ABSENT, ABSENT
            r.program.pointwise(
                _native.Formula[formula.name], a, b, c, r.live(live, len(out)), r.tensor(out, *out.shape)
            )

    def dynamic_conv1d(self, x: Tensor, base: Tensor, dynamic: Tensor, layout: Layout, out: Tensor, add: bool) -> None:
        tokens, (taps, channels) = layout.max_tokens, base.shape
        dynamic = dynamic.view(len(dynamic), taps, -1)
        require(channels % dynamic.shape[2] == 0, "channels in groups of equal size")
        with self._record() as r:
            r.program.dynamic_conv1d(
                r.tensor(x, tokens, channels),
                r.dense(base, torch.float32, taps, channels),
                r.tensor(dynamic, tokens, *dynamic.shape[1:]),
                r.layout(layout),
                add,
                r.tensor(out, tokens, channels),
            )

    def scatter_logits(self, scores: Tensor, ids: Tensor, live: Tensor, width: int) -> Tensor:
        rows, count = scores.shape
        with self._record() as r:
            out = r.result(rows, width)
            source, places = r.tensor(scores, rows, count), r.indices(ids, rows, count)
            r.program.scatter(source, places, r.live(live, rows), r.tensor(out, rows, width))
        return out
