"""A mixture-of-experts layer whose routed experts run on the host. The card has the router and the shared expert.

The two take turns. So that the host's memory is not idle in the card's turn, the card also gives each layer's input to
the next one's router, and the host fetches the experts of that *guess* into its caches. No result depends on it.
"""

from dataclasses import dataclass, field, replace
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.offload import HostWeight
from longstride.kernels.ops.core import Kernels
from longstride.kernels.ops.moe import MoEWeights
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.offload.host_callback import Crossings, Run, from_host
from longstride.kernels.triton.primitives import pdl_begin, sigmoid
from longstride.kernels.triton.rms_norm import rms_norm
from longstride.kernels.triton.tensors import empty_aligned
from longstride.kernels.weights import RMSNorm

_GUESSING_ROWS = 32  # a larger step takes far more experts than the caches hold


@dataclass
class _Layer:
    whole: MoEWeights  # held so that no other takes its id
    norm: RMSNorm | None
    routed: MoEWeights
    next: "_Layer | None" = None  # the one that first ran after it
    runs: dict[int, Run] = field(default_factory=dict)  # the host's work for each number of rows


class HostExperts:
    def __init__(self, gpu: Gpu, crossings: Crossings) -> None:
        self._card, self._crossings = gpu, crossings
        self._layers: dict[int, _Layer] = {}

    def mix(
        self,
        kernels: Kernels,
        stream: Tensor,
        norm: RMSNorm | None,
        mixture: MoEWeights,
        live: Tensor,
        ids: Tensor | None,
        out: Tensor,
        add: bool,
    ) -> Tensor:
        (rows, width), experts, crossings = stream.shape, mixture.up.num_experts, self._crossings
        wide, narrow = (width, torch.float32), (experts, torch.float32)
        buffers = crossings.buffers(rows, wide, narrow, (1, torch.int32), narrow, wide)
        layer = self._layer(mixture, norm)
        x = (
            rms_norm(self._card, stream, norm, empty_aligned(rows, width, kernels.dtype, out.device))
            if norm
            else stream
        )
        scores = kernels.linear(x, mixture.router, live, out_dtype=torch.float32)
        by_id = [ids[:, None]] if ids is not None and mixture.hash_table is not None else []
        crossings.send([live, x, scores[:, :experts], *by_id], buffers)
        if mixture.shared:  # it is added first, since that brings the guess's input nearer to the real one
            up, down = mixture.shared
            shared = kernels.linear(kernels.linear(x, up, live), down, live, out_dtype=torch.float32)
            self._add(shared, scores[:, experts] if mixture.router.out_features > experts else None, live, out, add)
        if layer.next and rows <= _GUESSING_ROWS:
            guesses = kernels.linear(
                stream, layer.next.whole.router, live, norm=layer.next.norm, out_dtype=torch.float32
            )
            crossings.send([live, guesses[:, :experts]], [buffers[0], buffers[-2]], asking=False)
        crossings.answer(self._run(layer, buffers), watching=True, brief=rows <= _GUESSING_ROWS)
        self._add(buffers[-1], None, live, out, add or bool(mixture.shared))
        return out

    def _add(self, part: Tensor, gates: Tensor | None, live: Tensor, out: Tensor, add: bool) -> None:
        rows, width = out.shape
        tile, block = self._card.block_size(1, interpreted=128), self._card.block_size(512, interpreted=128)
        self._card.launch(
            _add_part, (triton.cdiv(rows, tile), triton.cdiv(width, block)),
            part, part.stride(0), None if gates is None else (gates, gates.stride(0)),
            live, rows, out, out.stride(0), width, add, tile, block,
        )  # fmt: skip

    def _layer(self, mixture: MoEWeights, norm: RMSNorm | None) -> _Layer:
        if id(mixture) not in self._layers:
            favour, table = (x if x is None else x.cpu() for x in (mixture.correction_bias, mixture.hash_table))
            layer = _Layer(mixture, norm, replace(mixture, shared=None, correction_bias=favour, hash_table=table))
            if last := next(reversed(self._layers.values()), None):
                alike = (last.whole.up.num_experts, last.whole.up.in_features) == (
                    mixture.up.num_experts,
                    mixture.up.in_features,
                )
                last.next = layer if alike else None
            self._layers[id(mixture)] = layer
        return self._layers[id(mixture)]

    def _run(self, layer: _Layer, buffers: list[Tensor]) -> Run:
        assert isinstance(layer.routed.up, HostWeight)
        host, routed, (count, x, scores, ids, guesses, out) = layer.routed.up.kernels, layer.routed, buffers
        if len(x) not in layer.runs:
            guessed = len(x) <= _GUESSING_ROWS and any(other.next is layer for other in self._layers.values())
            mix = partial(host.mix_scored, x, scores, routed, count, out, ids=ids[:, 0], flag=self._crossings.flag)
            layer.runs[len(x)] = host.capture(lambda: mix(guesses=guesses if guessed else None))
        return layer.runs[len(x)]


@triton.jit(do_not_specialize=["rows"])
def _add_part(
    part, part_stride, gates, live, rows, out, stride, width, ADD: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    pdl_begin()
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    counted = row < tl.load(live)
    mask = counted & (column < width)
    total = from_host(part + row * part_stride + column, mask)
    if gates is not None:
        total *= sigmoid(tl.load(gates[0] + row * gates[1], counted, 0.0))
    out += row * stride + column
    if ADD:
        tl.store(out, tl.load(out, mask) + total, mask)
    else:
        tl.store(out, total, (row < rows) & (column < width))
