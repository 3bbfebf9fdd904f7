"""`Kernels` on a GPU: the way from each operation to its kernels."""

import torch
from torch import Tensor

from longstride.kernels.host import HostWeight
from longstride.kernels.interface import CAUSAL, DeltaRule, Formula, KVCache, Mask, Mixture, Steering
from longstride.kernels.layout import Layout
from longstride.kernels.triton import drafts, packing, rowwise
from longstride.kernels.triton.attention import attend
from longstride.kernels.triton.base import TritonBase
from longstride.kernels.triton.convolve import convolve
from longstride.kernels.triton.delta_inputs import delta_inputs
from longstride.kernels.triton.experts import mix_experts
from longstride.kernels.triton.gather import embed, gather
from longstride.kernels.triton.latent import TritonLatent
from longstride.kernels.triton.linear import linear
from longstride.kernels.triton.locate import locate
from longstride.kernels.triton.norm import normalize
from longstride.kernels.triton.ranks import add_ranks, merge_shards
from longstride.kernels.triton.recurrence import WINDOW, note_width, recur
from longstride.kernels.triton.rotary import rotary, rotate_and_store
from longstride.kernels.triton.sample import sample
from longstride.kernels.triton.scan import scan
from longstride.kernels.triton.steer import steer
from longstride.kernels.triton.streams import TritonStreams
from longstride.kernels.triton.tensors import new_rows
from longstride.kernels.weights import GROUP, Format, Norm, Weight


class TritonKernels(TritonLatent, TritonStreams, TritonBase):
    page_size = 64
    state_window = WINDOW.value
    step_tokens = 2048
    steps_in_flight = 2

    def new_weight(
        self, outputs: int, inputs: int, format: Format, gated: bool = False, group: int = GROUP, experts: int = 1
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

    def held_width(self, key_heads: int, value_heads: int, key_size: int, value_size: int) -> int:
        return value_heads * note_width(key_size, value_size, self.dtype)

    def locate(self, layout: Layout) -> None:
        if self._gpus:
            self._gpus.api.set_device(self.device)  # Triton launches on the calling thread's device
        locate(self.card, layout, self.scan_chunk)

    def embed(self, table: Weight, ids: Tensor, live: Tensor, first: int | None = None) -> Tensor:
        return embed(self.card, table, ids, live, first or 0)

    def select(self, stream: Tensor, index: Tensor, live: Tensor) -> Tensor:
        return gather(self.card, stream, index, live)

    def linear(
        self,
        x: Tensor,
        weight: Weight,
        live: Tensor,
        *,
        norm: Norm | None = None,
        add_to: Tensor | None = None,
        logits: bool = False,
    ) -> Tensor:
        width = weight.outputs // 2 if weight.gated else weight.experts * weight.outputs
        out = (
            new_rows(len(x), width, torch.float32 if logits else self.dtype, self.device) if add_to is None else add_to
        )
        return linear(self.card, self._input(x, norm), weight, live, out, add=add_to is not None)

    def mix_experts(
        self,
        x: Tensor,
        mixture: Mixture,
        live: Tensor,
        *,
        norm: Norm | None = None,
        add_to: Tensor | None = None,
        ids: Tensor | None = None,
    ) -> Tensor:
        out = new_rows(len(x), mixture.down.outputs, torch.float32, self.device) if add_to is None else add_to
        if isinstance(mixture.up, HostWeight):
            return self._host_experts.mix(self, x, norm, mixture, live, ids, out, add_to is not None)
        return mix_experts(self.card, self._input(x, norm), mixture, live, out, add_to is not None, ids)

    def rotary(self, frequencies: Tensor, scale: float, layout: Layout) -> Tensor:
        return rotary(self.card, frequencies, scale, layout)

    def rotate_and_store(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        norms: tuple[Norm, Norm] | None,
        rotary: Tensor,
        cache: KVCache,
        layout: Layout,
    ) -> Tensor:
        return rotate_and_store(self.card, q, k, v, norms, rotary, cache, layout)

    def attend(
        self, q: Tensor, cache: KVCache, scale: float, layout: Layout, gate: Tensor | None = None, mask: Mask = CAUSAL
    ) -> Tensor:
        return attend(self.card, q, cache, scale, layout, gate, mask, self.scan_chunk, q.new_empty(q.shape)).flatten(1)

    def convolve(self, x: Tensor, taps: Tensor, state: Tensor, layout: Layout) -> Tensor:
        return convolve(self.card, x, taps, state, layout)

    def delta_rule(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        z: Tensor,
        a: Tensor,
        b: Tensor,
        rule: DeltaRule,
        state: Tensor,
        held: Tensor,
        layout: Layout,
    ) -> Tensor:
        inputs, shape = delta_inputs(q, k, v, a, b, rule)
        scanned = scan(self.card, inputs, shape, state, layout, self.scan_chunk)
        return recur(self.card, inputs, shape, z, rule.norm, state, held, scanned, layout, self.scan_chunk)

    def steer(self, logits: Tensor, steering: Steering, live: Tensor) -> None:
        steer(self.card, logits, steering, live)

    def sample(self, logits: Tensor, settings: Tensor, samples: Tensor, layout: Layout) -> None:
        sample(self.card, logits, settings, samples, layout)

    def add_ranks(self, parts: Tensor, live: Tensor, add_to: Tensor | None = None) -> Tensor:
        return add_ranks(self.card, parts, live, add_to)

    def attend_shard(
        self, q: Tensor, cache: KVCache, scale: float, layout: Layout, mask: Mask = CAUSAL
    ) -> tuple[Tensor, Tensor]:
        out, log_sums = (q.new_empty(shape, dtype=torch.float32) for shape in (q.shape, q.shape[:2]))
        return attend(self.card, q, cache, scale, layout, None, mask, self.scan_chunk, out, log_sums), log_sums

    def merge_shards(self, parts: Tensor, log_sums: Tensor, live: Tensor, gate: Tensor | None = None) -> Tensor:
        out = parts.new_empty(len(parts), parts.shape[2:].numel(), dtype=self.dtype)
        return merge_shards(self.card, parts, log_sums, live, gate, out)

    def accept(self, samples: Tensor, layout: Layout) -> None:
        drafts.accept(self.card, samples, layout)

    def follow(self, rows: Tensor, layout: Layout, shift: int, length: int, outputs: int, fill: int = -1) -> None:
        drafts.follow(self.card, rows, layout, shift, length, outputs, fill)

    def normalize(self, x: Tensor, norm: Norm, live: Tensor, out: Tensor) -> None:
        normalize(self.card, x, norm, out)

    def pointwise(self, formula: Formula, inputs: tuple[Tensor, ...], live: Tensor, out: Tensor) -> None:
        rowwise.pointwise(self.card, formula, inputs, live, out)

    def convolve_rows(self, x: Tensor, base: Tensor, dynamic: Tensor, layout: Layout, out: Tensor, add: bool) -> None:
        rowwise.convolve_rows(self.card, x, base, dynamic, layout, out, add)

    def scatter(self, scores: Tensor, ids: Tensor, live: Tensor, width: int) -> Tensor:
        return rowwise.scatter(self.card, scores, ids, live, width)

    def _input(self, x: Tensor, norm: Norm | None) -> Tensor:
        return normalize(self.card, x, norm, new_rows(len(x), x.shape[1], self.dtype, self.device)) if norm else x
