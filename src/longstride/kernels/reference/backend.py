"""Every operation but sampling, one row of the step at a time, in float32."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from longstride.kernels.interface import DeltaRule, Kernels, KVCache, Norm
from longstride.kernels.layout import Layout, Row
from longstride.kernels.reference.sampler import sample
from longstride.kernels.weights import GROUP, Format, Weight, dequantize


class ReferenceKernels(Kernels):
    """Its sums are PyTorch's, so unlike the other back ends it may change a last bit with the batch."""

    name = "reference"
    device = torch.device("cpu")
    activations = torch.float32
    page_size = 16
    scan_chunk = 16  # it steps the recurrence through prompts too, so any grid would do
    step_tokens = 256

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        return step

    def new_weight(self, outputs: int, inputs: int, format: Format, gated: bool = False) -> Weight:
        scales = torch.empty(outputs, inputs // GROUP, dtype=torch.float16) if format.quantized else None
        return Weight(outputs, inputs, format, gated, torch.empty(outputs, inputs, dtype=format.dtype), scales)

    def pack(self, weight: Weight, start: int, values: Tensor, scales: Tensor | None = None) -> None:
        weight.data[start : start + len(values)] = values
        if weight.scales is not None and scales is not None:
            weight.scales[start : start + len(values)] = scales

    def unpack(self, weight: Weight) -> Tensor:
        return weight.data.float() if weight.scales is None else dequantize(weight.data, weight.scales)

    def new_kv_cache(self, pages: int, heads: int, head_size: int) -> KVCache:
        keys = torch.empty(pages, self.page_size, heads, head_size, dtype=self.dtype)
        return KVCache(keys, torch.empty_like(keys), heads)

    def locate(self, layout: Layout) -> None:
        layout.row_start[:] = layout.row_length.cumsum(0) - layout.row_length
        layout.live_rows[0] = (layout.row_length > 0).sum()
        layout.live_tokens[0] = layout.row_length.sum()
        for buffer in (layout.token_row, layout.token_cell, layout.output_token):
            buffer.fill_(-1)
        layout.token_position.zero_()
        layout.token_id.zero_()
        outputs: list[int] = []
        for index, (row, span) in enumerate(_rows(layout)):
            positions = torch.arange(row.position, row.position + row.length)
            layout.token_row[span] = index
            layout.token_position[span] = positions
            layout.token_id[span] = layout.sequences.tokens[row.slot, positions]
            layout.token_cell[span] = self._cells(layout, row.slot, positions)
            outputs += range(span.stop - row.outputs, span.stop)
        layout.output_token[: len(outputs)] = torch.tensor(outputs)
        layout.live_outputs[0] = len(outputs)

    def embed(self, table: Weight, layout: Layout) -> Tensor:
        return self.unpack(table)[layout.token_id]

    def select(self, stream: Tensor, layout: Layout) -> Tensor:
        return stream[layout.output_token]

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
        rows = int(live)
        product = F.linear(x[:rows] if norm is None else _normalize(x[:rows], norm), self.unpack(weight), weight.bias)
        if weight.gated:
            gate, up = product.chunk(2, dim=1)
            product = F.silu(gate) * up
        result = torch.zeros(len(x), product.shape[1]) if add_to is None else add_to
        result[:rows] += product
        return result

    def rotary(self, frequencies: Tensor, scale: float, layout: Layout) -> Tensor:
        angles = layout.token_position.float()[:, None] * frequencies
        return torch.stack([angles.cos(), angles.sin()], dim=1) * scale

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
        if norms is not None:
            q, k = _normalize(q, norms[0]), _normalize(k, norms[1])
        stored = layout.token_cell >= 0
        cache.keys.flatten(0, 1)[layout.token_cell[stored]] = _rotate(k, rotary)[stored].to(self.dtype)
        cache.values.flatten(0, 1)[layout.token_cell[stored]] = v[stored].to(self.dtype)
        return _rotate(q, rotary)

    def attend(self, q: Tensor, cache: KVCache, scale: float, layout: Layout, gate: Tensor | None = None) -> Tensor:
        result = torch.zeros(q.shape)
        for row, span in _rows(layout):
            positions = torch.arange(row.position + row.length)
            keys, values = (
                part.flatten(0, 1)[self._cells(layout, row.slot, positions)]
                .float()
                .repeat_interleave(q.shape[1] // cache.heads, dim=1)
                for part in (cache.keys, cache.values)
            )
            scores = torch.einsum("qhd,khd->hqk", q[span], keys) * scale
            scores.masked_fill_(positions > positions[row.position :, None], -torch.inf)
            result[span] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)
        return (result if gate is None else result * gate.sigmoid()).flatten(1)

    def convolve(self, x: Tensor, taps: Tensor, state: Tensor, layout: Layout) -> Tensor:
        result = torch.zeros(x.shape)
        for row, span in _rows(layout):
            inputs = torch.cat([_resume(state, row), x[span]])
            result[span] = F.silu((inputs.unfold(0, len(taps), 1) * taps.T).sum(-1))
            state[row.slot] = inputs[row.length :]
        return result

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
        layout: Layout,
    ) -> Tensor:
        ratio = v.shape[1] // k.shape[1]
        q, k = ((x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()).repeat_interleave(ratio, dim=1) for x in (q, k))
        q = q / q.shape[2] ** 0.5
        decay = torch.exp(-rule.decay_rate * F.softplus(a + rule.decay_bias))
        result = torch.zeros(v.shape)
        for row, span in _rows(layout):
            memory = _resume(state, row)
            for t in range(span.start, span.stop):
                memory = memory * decay[t, :, None, None]
                error = v[t] - torch.einsum("hk,hkv->hv", k[t], memory)
                memory = memory + torch.einsum("hk,h,hv->hkv", k[t], b[t].sigmoid(), error)
                result[t] = torch.einsum("hk,hkv->hv", q[t], memory)
            state[row.slot] = memory
        return (_normalize(result, rule.norm) * F.silu(z)).flatten(1)

    def sample(self, logits: Tensor, settings: Tensor, samples: Tensor, layout: Layout) -> None:
        sample(logits, settings, samples, layout)

    def _cells(self, layout: Layout, slot: int, positions: Tensor) -> Tensor:
        return layout.sequences.pages[slot, positions // self.page_size] * self.page_size + positions % self.page_size


def _rows(layout: Layout) -> Iterator[tuple[Row, slice]]:
    for fields, start in zip(layout.rows.T[: int(layout.live_rows)].tolist(), layout.row_start.tolist(), strict=False):
        row = Row(*fields)
        yield row, slice(start, start + row.length)


def _resume(state: Tensor, row: Row) -> Tensor:
    return state[row.slot] if row.position else torch.zeros_like(state[row.slot])


def _normalize(x: Tensor, norm: Norm) -> Tensor:
    return x / (x.square().mean(-1, keepdim=True) + norm.eps).sqrt() * norm.weight


def _rotate(x: Tensor, rotary: Tensor) -> Tensor:
    cos, sin = rotary[:, None].unbind(2)
    half = cos.shape[-1]
    first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)
