"""Turns tensors into the arguments of native calls. Kernels trust these, so every type and extent is checked here."""

from typing import Any

import torch
from torch import Tensor

from longstride.kernels.cpu import _native
from longstride.kernels.cpu.allocation import Pool
from longstride.kernels.interface import KVCache, Norm
from longstride.kernels.layout import Layout
from longstride.kernels.sampling import SAMPLE_WORDS
from longstride.kernels.weights import Format, Weight

FORMATS = {format: _native.Format[format.name] for format in Format if format.name in _native.Format.__members__}
ELEMENTS = {format.dtype: FORMATS[format] for format in Format if not format.quantized}
ABSENT = _native.Tensor(0, 0, 0, 0, 0)


def require(condition: bool, wanted: str) -> None:
    if not condition:
        raise ValueError(f"the CPU kernels need {wanted}")


def check(tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    if not tensor.is_cpu or tensor.dtype != dtype or tensor.shape != shape:
        found = f"{tensor.dtype} {tuple(tensor.shape)} on {tensor.device}"
        raise ValueError(f"the CPU kernels need {dtype} {shape} here, not {found}")


def page_shapes(isa: _native.InstructionSet, heads: int, size: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """The shapes of one page's keys and values. csrc/kernels/cache.h has the order within a head."""
    return (heads, _native.PAGE * size), (heads, _native.PAGE * -(-size // isa.panel) * isa.panel)


class Recording:
    """A native program, and the memory that its calls point to. With a `pool`, results come from there."""

    def __init__(self, isa: _native.InstructionSet, pool: Pool | None = None) -> None:
        self.program = _native.Program(isa)
        self._isa = isa
        self._pool = pool
        self._storages: dict[int, Any] = {}
        self._layouts: dict[Layout, _native.Layout] = {}

    def result(self, *shape: int) -> Tensor:
        return self._pool.tensor(shape) if self._pool else torch.empty(shape, dtype=torch.float32, device="cpu")

    def _address(self, tensor: Tensor) -> int:
        storage = tensor.untyped_storage()
        if not (self._pool and storage.data_ptr() in self._pool.addresses):
            self._storages[storage.data_ptr()] = storage
        return tensor.data_ptr()

    def dense(self, tensor: Tensor, dtype: torch.dtype, *shape: int) -> int:
        check(tensor, dtype, shape)
        require(tensor.is_contiguous(), "a contiguous tensor here")
        return self._address(tensor)

    def tensor(self, tensor: Tensor, *shape: int) -> _native.Tensor:
        """Float32 [tokens, size] or [tokens, heads, size]."""
        check(tensor, torch.float32, shape)
        require(tensor.stride(-1) == 1 or shape[-1] == 1, "activations whose last dimension is dense")
        heads, head_stride = (shape[1], tensor.stride(1)) if len(shape) == 3 else (1, 0)
        return _native.Tensor(self._address(tensor), heads, shape[-1], tensor.stride(0), head_stride)

    def live(self, count: Tensor, capacity: int) -> _native.Live:
        return _native.Live(self.dense(count, torch.int32, 1), capacity)

    def rows_of_ids(self, ids: Tensor, *shape: int) -> tuple[int, int]:
        """The address and the row stride."""
        check(ids, torch.int32, shape)
        require(ids.stride(1) == 1 or shape[1] == 1, "ids whose last dimension is dense")
        return self._address(ids), ids.stride(0)

    def norm(self, norm: Norm | None, size: int) -> _native.Norm:
        return _native.Norm(self.dense(norm.weight, torch.float32, size), norm.eps) if norm else _native.Norm(0, 0.0)

    def weight(self, weight: Weight) -> _native.Weight:
        geometry = weight.outputs, weight.inputs, FORMATS[weight.format], weight.gated
        nbytes = self._isa.weight_bytes(_native.Weight(0, *geometry))
        return _native.Weight(self.dense(weight.data, torch.uint8, nbytes), *geometry)

    def cache(self, cache: KVCache, size: int) -> _native.Cache:
        pages, dtype = len(cache.keys), cache.keys.dtype
        require(dtype in ELEMENTS, "a KV cache from new_kv_cache")
        key_shape, value_shape = page_shapes(self._isa, cache.heads, size)
        keys = self.dense(cache.keys, dtype, pages, *key_shape)
        values = self.dense(cache.values, dtype, pages, *value_shape)
        return _native.Cache(keys, values, pages, cache.heads, ELEMENTS[dtype])

    def samples(self, samples: Tensor, layout: Layout) -> int:
        return self.dense(samples, torch.int32, max(len(samples), layout.max_outputs), SAMPLE_WORDS)

    def layout(self, layout: Layout) -> _native.Layout:
        if layout not in self._layouts:
            self._layouts[layout] = self._convert(layout)
        return self._layouts[layout]

    def _convert(self, layout: Layout) -> _native.Layout:
        def buffers(length: int, *tensors: Tensor) -> list[int]:
            return [self.dense(tensor, torch.int32, length) for tensor in tensors]

        sequences = layout.sequences
        require(sequences.page_size == _native.PAGE, f"pages of {_native.PAGE} tokens")
        slots, context, pages = sequences.slots, sequences.context, -(-sequences.context // _native.PAGE)
        tokens = self.dense(sequences.tokens, torch.int32, slots, context)
        table = self.dense(sequences.pages, torch.int32, slots, pages)
        return _native.Layout(
            _native.Sequences(
                tokens, self.dense(sequences.anchors, torch.int32, slots, 2), table, slots, context, pages
            ),
            layout.max_tokens,
            layout.max_rows,
            layout.max_outputs,
            *buffers(layout.max_rows, *layout.rows),
            *buffers(1, layout.live_rows, layout.live_tokens, layout.live_outputs),
            *buffers(layout.max_rows, layout.row_start, layout.row_origin),
            *buffers(layout.max_tokens, layout.token_row, layout.token_position, layout.token_id, layout.token_cell),
            *buffers(layout.max_tokens, layout.token_next),
            *buffers(layout.max_outputs, layout.output_token),
        )
