"""Records native calls, and converts the tensors and structs that many ops take into their arguments."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longstride.kernels.cpu import _native
from longstride.kernels.cpu.allocation import ActivationPool
from longstride.kernels.cpu.checks import check_tensor, require
from longstride.kernels.layout import Layout, Row, Sequences
from longstride.kernels.weights import RMSNorm

NULL = 0  # the address of an absent array
NO_TENSOR = _native.Tensor(data=NULL, num_heads=0, width=0, token_stride=0, head_stride=0)
NO_INDICES = _native.IndexMatrix(data=NULL, num_rows=0, width=0, row_stride=0)
NO_NORM = _native.RMSNorm(weight=NULL, eps=0.0)

FLOAT_FORMATS = {
    torch.float32: _native.Format.FLOAT32,
    torch.bfloat16: _native.Format.BFLOAT16,
    torch.float16: _native.Format.FLOAT16,
}


class _Segment(NamedTuple):
    """A native program, and the Python function that follows it."""

    program: _native.Program
    callback: Callable[[], None]


class Recording:
    """A list of native calls, which keeps alive the memory that they point to.

    An op appends its call to `program`. The methods that convert a tensor also check its type and its shape. During a
    capture, outputs come from the `activations` pool.
    """

    def __init__(self, isa: _native.Isa, activations: ActivationPool | None = None) -> None:
        self.isa = isa
        self.program = _native.Program(isa)
        self._earlier_segments: list[_Segment] = []
        self._activations = activations
        self._storages: dict[int, Any] = {}
        self._native_layouts: dict[Layout, _native.Layout] = {}

    def run(self, thread_pool: _native.ThreadPool) -> None:
        for segment in self._earlier_segments:
            thread_pool.run(segment.program)
            segment.callback()
        thread_pool.run(self.program)

    def add_callback(self, callback: Callable[[], None]) -> None:
        """Ends the native program here, to call Python. The callback must hold its tensors through `weak_alias`."""
        self._earlier_segments.append(_Segment(self.program, callback))
        self.program = _native.Program(self.isa)

    def weak_alias(self, tensor: Tensor) -> Tensor:
        """Returns a tensor of the same memory, which does not keep an activation's buffer from being reused."""
        if self._activations is None:
            return tensor
        return self._activations.weak_alias(tensor)

    def new_output(self, *shape: int) -> Tensor:
        """Allocates an uninitialized float32 tensor."""
        if self._activations is None:
            return torch.empty(shape, dtype=torch.float32, device="cpu")
        return self._activations.tensor(shape)

    # Tensors

    def address(self, tensor: Tensor, dtype: torch.dtype, *shape: int) -> int:
        """Converts a contiguous tensor."""
        check_tensor(tensor, dtype, shape)
        require(tensor.is_contiguous(), "a contiguous tensor here")
        return self._keep_alive(tensor)

    def optional_address(self, tensor: Tensor | None, dtype: torch.dtype, *shape: int) -> int:
        if tensor is None:
            return NULL
        return self.address(tensor, dtype, *shape)

    def tensor(self, tensor: Tensor, *shape: int) -> _native.Tensor:
        """Converts float32 [tokens, width] or [tokens, heads, width]."""
        width = shape[-1]
        check_tensor(tensor, torch.float32, shape)
        require(tensor.stride(-1) == 1 or width == 1, "activations whose last dimension is dense")

        has_heads = len(shape) == 3
        return _native.Tensor(
            data=self._keep_alive(tensor),
            num_heads=shape[1] if has_heads else 1,
            width=width,
            token_stride=tensor.stride(0),
            head_stride=tensor.stride(1) if has_heads else 0,
        )

    def optional_tensor(self, tensor: Tensor | None, *shape: int) -> _native.Tensor:
        if tensor is None:
            return NO_TENSOR
        return self.tensor(tensor, *shape)

    def output(self, tensor: Tensor) -> _native.Tensor:
        """Converts a tensor from `new_output`."""
        return self.tensor(tensor, *tensor.shape)

    def index_matrix(self, indices: Tensor, num_rows: int, width: int) -> _native.IndexMatrix:
        check_tensor(indices, torch.int32, (num_rows, width))
        require(indices.stride(1) == 1 or width == 1, "indices whose last dimension is dense")
        return _native.IndexMatrix(
            data=self._keep_alive(indices),
            num_rows=num_rows,
            width=width,
            row_stride=indices.stride(0),
        )

    def row_count(self, count: Tensor, capacity: int) -> _native.RowCount:
        return _native.RowCount(value=self.address(count, torch.int32, 1), capacity=capacity)

    def norm(self, norm: RMSNorm | None, width: int) -> _native.RMSNorm:
        if norm is None:
            return NO_NORM
        return _native.RMSNorm(weight=self.address(norm.weight, torch.float32, width), eps=norm.eps)

    def _keep_alive(self, tensor: Tensor) -> int:
        """Returns the tensor's address. An activation's buffer is not held, since the pool must be able to reuse it."""
        storage = tensor.untyped_storage()
        storage_address = storage.data_ptr()
        is_pooled = self._activations is not None and self._activations.owns(storage_address)
        if not is_pooled:
            self._storages[storage_address] = storage
        return tensor.data_ptr()

    # The layout

    def rows(self, rows: Tensor, num_rows: int) -> _native.Rows:
        """Converts rows that are encoded like `Layout.rows`. Fields are passed by name, so only `Row` orders them."""
        addresses = {}
        for name, values in zip(Row._fields, rows, strict=True):
            addresses[name] = self.address(values, torch.int32, num_rows)
        return _native.Rows(**addresses)

    def layout(self, layout: Layout) -> _native.Layout:
        if layout not in self._native_layouts:
            self._native_layouts[layout] = self._convert_layout(layout)
        return self._native_layouts[layout]

    def _convert_layout(self, layout: Layout) -> _native.Layout:
        def buffer(tensor: Tensor, length: int) -> int:
            return self.address(tensor, torch.int32, length)

        max_rows = layout.max_rows
        max_tokens = layout.max_tokens
        return _native.Layout(
            sequences=self._convert_sequences(layout.sequences),
            max_tokens=max_tokens,
            max_rows=max_rows,
            max_outputs=layout.max_outputs,
            rows=self.rows(layout.rows, max_rows),
            num_rows=buffer(layout.num_rows, 1),
            num_tokens=buffer(layout.num_tokens, 1),
            num_outputs=buffer(layout.num_outputs, 1),
            query_start_loc=buffer(layout.query_start_loc, max_rows),
            anchor_indices=buffer(layout.anchor_indices, max_rows),
            token_row=buffer(layout.token_row, max_tokens),
            positions=buffer(layout.positions, max_tokens),
            input_ids=buffer(layout.input_ids, max_tokens),
            slot_mapping=buffer(layout.slot_mapping, max_tokens),
            next_token_ids=buffer(layout.next_token_ids, max_tokens),
            logits_indices=buffer(layout.logits_indices, layout.max_outputs),
        )

    def _convert_sequences(self, sequences: Sequences) -> _native.Sequences:
        require(sequences.page_size == _native.KV_PAGE_SIZE, f"pages of {_native.KV_PAGE_SIZE} tokens")
        require(0 <= sequences.dcp_rank < sequences.dcp_size, "a DCP rank below the DCP size")

        num_slots = sequences.num_slots
        max_model_len = sequences.max_model_len
        pages_per_slot = math.ceil(max_model_len / (sequences.page_size * sequences.dcp_size))
        return _native.Sequences(
            tokens=self.address(sequences.tokens, torch.int32, num_slots, max_model_len),
            anchors=self.address(sequences.anchors, torch.int32, num_slots, 2),
            page_table=self.address(sequences.page_table, torch.int32, num_slots, pages_per_slot),
            num_slots=num_slots,
            max_model_len=max_model_len,
            pages_per_slot=pages_per_slot,
            dcp_rank=sequences.dcp_rank,
            dcp_size=sequences.dcp_size,
        )
