"""The part of `Kernels` on the CPU that is not a step: the team of threads, captures, weights and caches."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from longstride.errors import LongstrideError
from longstride.kernels.cpu import _native
from longstride.kernels.cpu.allocation import Arena, Pool, transient
from longstride.kernels.cpu.recording import (
    ELEMENTS,
    FORMATS,
    Recording,
    packed_bytes,
    page_shapes,
    require,
    require_heads,
)
from longstride.kernels.ops.attention import KVCache
from longstride.kernels.ops.core import Kernels
from longstride.kernels.weights import GROUP, Weight, WeightFormat
from longstride.platform.cores import allowed_cpus, usable_cores


class CpuBase(Kernels):
    device = torch.device("cpu")
    activation_dtype = torch.float32
    page_size = _native.PAGE
    gdn_chunk_size = _native.SCAN_CHUNK
    default_max_batch_tokens = 256
    prefill_matches_decode = True

    def __init__(self, dtype: torch.dtype, threads: int | None = None, isa: str | None = None) -> None:
        sets = {each.name: each for each in _native.instruction_sets()}
        self.isa = next(iter(sets)) if isa is None else isa
        if self.isa not in sets:
            raise LongstrideError(f"this machine cannot run the instruction set {isa}; choose from {', '.join(sets)}")
        self.threads = usable_cores() if threads is None else threads
        require(self.threads > 0, "at least one thread")
        require(dtype in ELEMENTS, "float32, bfloat16 or float16")
        self.dtype = dtype
        self.target = self.isa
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
        self, outputs: int, inputs: int, format: WeightFormat, gated: bool = False, group: int = GROUP, experts: int = 1
    ) -> Weight:
        require(outputs > 0 and inputs > 0 and not (gated and outputs % 2), "a matrix, of even height if gated")
        require(experts > 0, "at least one expert")
        group = group if format.quantized else GROUP
        shape = Weight(outputs, inputs, format, gated, torch.empty(0), group_size=group, num_experts=experts)
        return replace(shape, data=self._arena.tensor([packed_bytes(self._set, shape)], torch.uint8))

    def quantize(self, rows: Tensor, format: WeightFormat) -> tuple[Tensor, Tensor]:
        count, inputs = rows.shape
        require(
            format in (WeightFormat.INT8, WeightFormat.INT6, WeightFormat.INT4, WeightFormat.FP8),
            "a format that has a quantising rule",
        )
        require(rows.dtype in ELEMENTS and inputs % GROUP == 0, f"floats in groups of {GROUP}")
        codes = transient((count, inputs), format.dtype)
        scales = transient((count, 1 if format is WeightFormat.FP8 else inputs // GROUP), format.scale_dtype)
        with self._record(in_step=False) as r:
            values = r.dense(rows.contiguous(), rows.dtype, count, inputs)
            r.program.quantize(
                values, ELEMENTS[rows.dtype], count, inputs, FORMATS[format], codes.data_ptr(), scales.data_ptr()
            )
        return codes, scales

    def pack(
        self, weight: Weight, start: int, values: Tensor, scales: Tensor | None = None, zeros: Tensor | None = None
    ) -> None:
        count, format = len(values), weight.format
        require(0 <= start <= weight.num_experts * weight.out_features - count, "rows inside the matrix")
        require((scales is not None) == format.quantized, "scales with a quantised format, and only then")
        wanted = format.has_zeros or format.has_factors
        require((zeros is not None) == wanted, "zeros or factors with a format that has them, and only then")
        shapes = format.shapes(count, weight.in_features, weight.group_size)
        with self._record(in_step=False) as r:
            r.program.pack(
                r.packed(weight),
                start,
                count,
                r.dense(values.contiguous(), format.dtype, *shapes[0]),
                0 if scales is None else r.dense(scales.contiguous(), format.scale_dtype, *shapes[1]),
                0 if zeros is None else r.dense(zeros.contiguous(), format.dtype, *shapes[2]),
            )

    def unpack(self, weight: Weight) -> Tensor:
        with self._record(in_step=False) as r:
            out = r.result(weight.num_experts * weight.out_features, weight.in_features)
            r.program.unpack(r.packed(weight), r.tensor(out, *out.shape))
        return out

    def new_kv_cache(
        self, pages: int, heads: int, head_size: int, scales: tuple[float, float] | None = None
    ) -> KVCache:
        require_heads(heads, heads, head_size)
        require(scales is None or all(0 < scale < math.inf for scale in scales), "positive scales for a KV cache")
        dtype = torch.uint8 if scales else self.dtype
        keys, values = (
            self._arena.tensor([pages, *shape], dtype) for shape in page_shapes(self._set, heads, head_size)
        )
        return KVCache(keys, values, heads, scales)
