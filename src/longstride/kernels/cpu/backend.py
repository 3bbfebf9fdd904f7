"""`Kernels` on the CPU. Each operation appends a native call to a program, which runs at once unless it is captured."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from longstride.errors import LongstrideError
from longstride.kernels.cpu import _native
from longstride.kernels.cpu.allocation import Arena, Pool
from longstride.kernels.cpu.cores import allowed_cpus, usable_cores
from longstride.kernels.cpu.exchange import record_exchange
from longstride.kernels.cpu.recording import (
    ABSENT,
    ELEMENTS,
    FORMATS,
    Recording,
    check,
    packed_bytes,
    page_shapes,
    require,
)
from longstride.kernels.interface import CAUSAL, DeltaRule, Formula, Kernels, KVCache, Mask, Mixture, Norm, Steering
from longstride.kernels.layout import Layout, Row
from longstride.kernels.peers import Peers
from longstride.kernels.sampling import SETTINGS_WORDS
from longstride.kernels.weights import GROUP, Format, Weight


def available_isas() -> list[str]:
    """The instruction sets that this machine can run, best first."""
    return [isa.name for isa in _native.instruction_sets()]


def _require_heads(heads: int, shared_heads: int, *sizes: int) -> None:
    require(0 < shared_heads <= heads and heads % shared_heads == 0, "heads in groups of equal size")
    fit = all(0 < size <= _native.MAX_HEAD and size % 16 == 0 for size in sizes)
    require(fit, f"head sizes that are multiples of 16, up to {_native.MAX_HEAD}")


def _attend(
    r: Recording,
    q: Tensor,
    cache: KVCache,
    scale: float,
    layout: Layout,
    mask: Mask,
    gate: _native.Tensor,
    log_sums: _native.Tensor,
) -> Tensor:
    _, heads, size = q.shape
    _require_heads(heads, cache.heads, size)
    out, seen = r.result(layout.max_tokens, heads, size), _native.Mask(mask.causal, mask.window)
    queries, results = r.tensor(q, *out.shape), r.tensor(out, *out.shape)
    r.program.attend(queries, gate, r.cache(cache, size), scale, seen, r.layout(layout), results, log_sums)
    return out


class CpuKernels(Kernels):
    device = torch.device("cpu")
    activations = torch.float32
    page_size = _native.PAGE
    scan_chunk = _native.SCAN_CHUNK
    step_tokens = 256
    one_attention = True

    def __init__(self, dtype: torch.dtype, threads: int | None = None, isa: str | None = None) -> None:
        sets = {each.name: each for each in _native.instruction_sets()}
        self.isa = next(iter(sets)) if isa is None else isa
        if self.isa not in sets:
            raise LongstrideError(f"this machine cannot run the instruction set {isa}; choose from {', '.join(sets)}")
        self.threads = usable_cores() if threads is None else threads
        require(self.threads > 0, "at least one thread")
        require(dtype in ELEMENTS, "float32, bfloat16 or float16")
        self.dtype = dtype
        self.name = f"cpu ({self.isa}, {self.threads} thread{'s' * (self.threads > 1)})"
        try:
            self._team = _native.Team(self.threads, self.threads > allowed_cpus())
        except RuntimeError as error:
            raise LongstrideError(f"cannot start {self.threads} threads ({error}); lower --threads") from error
        self._set = sets[self.isa]
        self._arena = Arena()
        self._pool = Pool(self._arena)
        self._capturing = threading.Lock()
        self._local = threading.local()  # holds the capture that this Python thread is recording

    @contextmanager
    def _record(self, in_step: bool = True) -> Iterator[Recording]:
        captured = getattr(self._local, "recording", None) if in_step else None
        recording = captured or Recording(self._set)
        yield recording
        if not captured:
            recording.run(self._team)

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        require(not getattr(self._local, "recording", None), "one capture at a time")
        recording, team = Recording(self._set, self._pool), self._team
        with self._capturing:
            self._local.recording = recording
            try:
                step()
            finally:
                self._local.recording = None
        return lambda: recording.run(team)

    # Weights

    def new_weight(
        self, outputs: int, inputs: int, format: Format, gated: bool = False, group: int = GROUP, experts: int = 1
    ) -> Weight:
        require(outputs > 0 and inputs > 0 and not (gated and outputs % 2), "a matrix, of even height if gated")
        require(experts > 0, "at least one expert")
        group = group if format.quantized else GROUP
        shape = Weight(outputs, inputs, format, gated, torch.empty(0), group=group, experts=experts)
        return replace(shape, data=self._arena.tensor([packed_bytes(self._set, shape)], torch.uint8))

    def quantize(self, rows: Tensor, format: Format) -> tuple[Tensor, Tensor]:
        count, inputs = rows.shape
        require(format in (Format.INT8, Format.INT6, Format.INT4, Format.FP8), "a format that has a quantising rule")
        require(rows.dtype in ELEMENTS and inputs % GROUP == 0, f"floats in groups of {GROUP}")
        codes = rows.new_empty((count, inputs), dtype=format.dtype)
        scales = rows.new_empty((count, 1 if format is Format.FP8 else inputs // GROUP), dtype=format.scale_dtype)
        with self._record(in_step=False) as r:
            values = r.dense(rows.contiguous(), rows.dtype, count, inputs)
            r.program.quantize(
                values, ELEMENTS[rows.dtype], count, inputs, FORMATS[format], codes.data_ptr(), scales.data_ptr()
            )
        return codes, scales

    def pack(
        self, weight: Weight, start: int, values: Tensor, scales: Tensor | None = None, zeros: Tensor | None = None
    ) -> None:
        count, format, groups = len(values), weight.format, weight.inputs // weight.group
        require(0 <= start <= weight.experts * weight.outputs - count, "rows inside the matrix")
        require((scales is not None) == format.quantized, "scales with a quantised format, and only then")
        require((zeros is not None) == format.has_zeros, "zeros with a format that has them, and only then")
        with self._record(in_step=False) as r:
            r.program.pack(
                r.packed(weight),
                start,
                count,
                r.dense(values.contiguous(), format.dtype, count, weight.inputs),
                0 if scales is None else r.dense(scales.contiguous(), format.scale_dtype, count, groups),
                0 if zeros is None else r.dense(zeros.contiguous(), format.dtype, count, groups),
            )

    def unpack(self, weight: Weight) -> Tensor:
        with self._record(in_step=False) as r:
            out = r.result(weight.experts * weight.outputs, weight.inputs)
            r.program.unpack(r.packed(weight), r.tensor(out, *out.shape))
        return out

    def new_kv_cache(
        self, pages: int, heads: int, head_size: int, scales: tuple[float, float] | None = None
    ) -> KVCache:
        _require_heads(heads, heads, head_size)
        require(scales is None or all(0 < scale < math.inf for scale in scales), "positive scales for a KV cache")
        dtype = torch.uint8 if scales else self.dtype
        keys, values = (
            self._arena.tensor([pages, *shape], dtype) for shape in page_shapes(self._set, heads, head_size)
        )
        return KVCache(keys, values, heads, scales)

    # The step

    def locate(self, layout: Layout) -> None:
        with self._record() as r:
            r.program.locate(r.layout(layout))

    def embed(self, table: Weight, ids: Tensor, live: Tensor, first: int | None = None) -> Tensor:
        rows = len(ids)
        with self._record() as r:
            out = r.result(rows, table.inputs)
            r.program.embed(
                r.weight(table),
                r.dense(ids, torch.int32, rows),
                first is not None,
                first or 0,
                r.live(live, rows),
                r.tensor(out, *out.shape),
            )
        return out

    def select(self, stream: Tensor, index: Tensor, live: Tensor) -> Tensor:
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
        norm: Norm | None = None,
        add_to: Tensor | None = None,
        logits: bool = False,
    ) -> Tensor:
        rows, width = len(x), weight.outputs // 2 if weight.gated else weight.outputs
        require(weight.experts == 1, "one matrix in a dense layer")
        with self._record() as r:
            out = r.result(rows, width) if add_to is None else add_to
            r.program.linear(
                r.tensor(x, rows, weight.inputs),
                r.norm(norm, weight.inputs),
                r.weight(weight),
                r.live(live, rows),
                add_to is not None,
                r.tensor(out, rows, width),
            )
        return out

    def mix_experts(
        self, x: Tensor, mixture: Mixture, live: Tensor, *, norm: Norm | None = None, add_to: Tensor | None = None
    ) -> Tensor:
        rows, width = x.shape
        with self._record() as r:
            experts = r.mixture(mixture, width)
            scores = self.linear(x, mixture.router, live, norm=norm)
            out = r.result(rows, width) if add_to is None else add_to
            r.program.mix_experts(
                r.tensor(x, rows, width),
                r.norm(norm, width),
                r.tensor(scores, rows, mixture.up.experts + bool(mixture.shared)),
                experts,
                r.live(live, rows),
                add_to is not None,
                r.tensor(out, rows, width),
            )
        return out

    def rotary(self, frequencies: Tensor, scale: float, layout: Layout) -> Tensor:
        with self._record() as r:
            out = r.result(layout.max_tokens, 2, len(frequencies))
            address = r.dense(frequencies, torch.float32, len(frequencies))
            r.program.rotary(address, scale, r.layout(layout), r.tensor(out, *out.shape))
        return out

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
        tokens, (_, heads, size), frequencies = layout.max_tokens, q.shape, rotary.shape[-1]
        _require_heads(heads, cache.heads, size)
        require(2 * frequencies <= size, "at most one frequency for two dimensions of a head")
        q_norm, k_norm = norms or (None, None)
        with self._record() as r:
            out = r.result(tokens, heads, size)
            r.program.rotate_and_store(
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

    def attend(
        self, q: Tensor, cache: KVCache, scale: float, layout: Layout, gate: Tensor | None = None, mask: Mask = CAUSAL
    ) -> Tensor:
        with self._record() as r:
            require(layout.sequences.shards == 1, "attend_shard on a split cache")
            gates = ABSENT if gate is None else r.tensor(gate, layout.max_tokens, *q.shape[1:])
            return _attend(r, q, cache, scale, layout, mask, gates, ABSENT).flatten(1)

    def convolve(self, x: Tensor, taps: Tensor, state: Tensor, layout: Layout) -> Tensor:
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
        tokens, (_, key_heads, key_size), (_, heads, size) = layout.max_tokens, k.shape, v.shape
        _require_heads(heads, key_heads, key_size, size)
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
                r.dense(rule.decay_bias, torch.float32, heads),
                r.norm(rule.norm, size),
                r.tensor(state.flatten(2), slots, heads, key_size * size),
                r.tensor(held, slots, held.shape[1], self.held_width(key_heads, heads, key_size, size)),
                r.layout(layout),
                r.tensor(out, *out.shape),
            )
        return out.flatten(1)

    def steer(self, logits: Tensor, steering: Steering, live: Tensor) -> None:
        rows, width = logits.shape
        with self._record() as r:
            capacity = min(rows, steering.outputs.shape[1])
            r.program.steer(r.tensor(logits, rows, width), r.steering(steering, width), r.live(live, capacity))

    def sample(self, logits: Tensor, settings: Tensor, samples: Tensor, layout: Layout) -> None:
        require(logits.shape[-1] > 0, "a vocabulary")
        with self._record() as r:
            r.program.sample(
                r.tensor(logits, max(len(logits), layout.max_outputs), logits.shape[-1]),
                r.dense(settings, torch.int32, max(len(settings), layout.sequences.slots), SETTINGS_WORDS),
                r.layout(layout),
                r.samples(samples, layout),
            )

    # Ranks

    def exchange(self, parts: Sequence[Tensor], peers: Peers, live: Tensor) -> list[Tensor]:
        with self._record() as r:
            return record_exchange(r, parts, peers, live)

    def add_ranks(self, parts: Tensor, live: Tensor, add_to: Tensor | None = None) -> Tensor:
        rows, ranks, width = parts.shape
        require(ranks > 0, "at least one rank")
        with self._record() as r:
            out = r.result(rows, width) if add_to is None else add_to
            source = r.tensor(parts, *parts.shape)
            r.program.add_ranks(source, r.live(live, rows), add_to is not None, r.tensor(out, rows, width))
        return out

    def attend_shard(
        self, q: Tensor, cache: KVCache, scale: float, layout: Layout, mask: Mask = CAUSAL
    ) -> tuple[Tensor, Tensor]:
        with self._record() as r:
            log_sums = r.result(layout.max_tokens, q.shape[1], 1)
            return _attend(r, q, cache, scale, layout, mask, ABSENT, r.tensor(log_sums, *log_sums.shape)), log_sums[
                ..., 0
            ]

    def merge_shards(self, parts: Tensor, log_sums: Tensor, live: Tensor, gate: Tensor | None = None) -> Tensor:
        tokens, ranks, heads, size = parts.shape
        _require_heads(heads, heads, size)
        require(heads == 1 or parts.stride(2) == size, "a shard's heads side by side")
        with self._record() as r:
            out = r.result(tokens, heads, size)
            r.program.merge_shards(
                r.tensor(parts.flatten(2), tokens, ranks, heads * size),
                r.tensor(log_sums, tokens, ranks, heads),
                ABSENT if gate is None else r.tensor(gate, *out.shape),
                r.live(live, tokens),
                r.tensor(out, *out.shape),
            )
        return out.flatten(1)

    # Drafting

    def accept(self, samples: Tensor, layout: Layout) -> None:
        with self._record() as r:
            r.program.accept(r.samples(samples, layout), r.layout(layout))

    def follow(self, rows: Tensor, layout: Layout, shift: int, length: int, outputs: int, fill: int = -1) -> None:
        count = rows.shape[1]
        require(count <= layout.max_rows, "a layout with room for the rows")
        with self._record() as r:
            slots, prompts = (
                r.dense(rows[Row._fields.index(f)], torch.int32, count) for f in ("slot", "prompt_length")
            )
            r.program.follow(slots, prompts, count, r.layout(layout), shift, length, outputs, fill)

    def normalize(self, x: Tensor, norm: Norm, live: Tensor, out: Tensor) -> None:
        rows, width = x.shape
        with self._record() as r:
            r.program.normalize(
                r.tensor(x, rows, width), r.norm(norm, width), r.live(live, rows), r.tensor(out, rows, width)
            )

    def pointwise(self, formula: Formula, inputs: tuple[Tensor, ...], live: Tensor, out: Tensor) -> None:
        with self._record() as r:
            a, b, c, *_ = *(r.tensor(x, *out.shape) for x in inputs), ABSENT, ABSENT
            r.program.pointwise(
                _native.Formula[formula.name], a, b, c, r.live(live, len(out)), r.tensor(out, *out.shape)
            )

    def convolve_rows(self, x: Tensor, base: Tensor, dynamic: Tensor, layout: Layout, out: Tensor, add: bool) -> None:
        tokens, (taps, channels) = layout.max_tokens, base.shape
        dynamic = dynamic.view(len(dynamic), taps, -1)
        require(channels % dynamic.shape[2] == 0, "channels in groups of equal size")
        with self._record() as r:
            r.program.convolve_rows(
                r.tensor(x, tokens, channels),
                r.dense(base, torch.float32, taps, channels),
                r.tensor(dynamic, tokens, *dynamic.shape[1:]),
                r.layout(layout),
                add,
                r.tensor(out, tokens, channels),
            )

    def scatter(self, scores: Tensor, ids: Tensor, live: Tensor, width: int) -> Tensor:
        rows, count = scores.shape
        with self._record() as r:
            out = r.result(rows, width)
            source, (places, stride) = r.tensor(scores, rows, count), r.rows_of_ids(ids, rows, count)
            r.program.scatter(source, places, stride, r.live(live, rows), r.tensor(out, rows, width))
        return out
