"""Turns tensors into the arguments of native calls. Kernels trust these, so every type and extent is checked here."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from longstride.kernels.cpu import _native
from longstride.kernels.cpu.allocation import Pool
from longstride.kernels.layout import Layout
from longstride.kernels.ops.attention import KVCache
from longstride.kernels.ops.moe import MoEWeights
from longstride.kernels.ops.sampling import BiasAndBitmask
from longstride.kernels.sampling import SAMPLE_RECORD_WORDS
from longstride.kernels.weights import GROUP, GROUPS, K_GROUPS, RMSNorm, Weight, WeightFormat

FORMATS = {format: _native.Format[format.name] for format in WeightFormat.__members__.values()}
ELEMENTS = {format.dtype: FORMATS[format] for format in WeightFormat if not format.quantized}
ABSENT = _native.Tensor(0, 0, 0, 0, 0)
NO_WEIGHT = _native.Weight(0, 0, 0, GROUP, 0, _native.Format.FLOAT32, False, 0, 0, 1.0, 0.0)
NO_INDICES = _native.Indices(0, 0, 0, 0)


def require(condition: bool, wanted: str) -> None:
    if not condition:
        raise ValueError(f"the CPU kernels need {wanted}")


def require_heads(heads: int, shared_heads: int, *sizes: int) -> None:
    require(0 < shared_heads <= heads and heads % shared_heads == 0, "heads in groups of equal size")
    fit = all(0 < size <= _native.MAX_HEAD and size % 16 == 0 for size in sizes)
    require(fit, f"head sizes that are multiples of 16, up to {_native.MAX_HEAD}")


def check(tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    if not tensor.is_cpu or tensor.dtype != dtype or tensor.shape != shape:
        found = f"{tensor.dtype} {tuple(tensor.shape)} on {tensor.device}"
        raise ValueError(f"the CPU kernels need {dtype} {shape} here, not {found}")


def page_shapes(isa: _native.InstructionSet, heads: int, size: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """The shapes of one page's keys and values. csrc/kernels/cache.h has the order within a head."""
    return (heads, _native.PAGE * size), (heads, _native.PAGE * -(-size // isa.panel) * isa.panel)


def _native_weight(weight: Weight, data: int = 0, bias: int = 0, order: int = 0) -> _native.Weight:
    shape = weight.out_features, weight.in_features, weight.group_size, weight.num_experts
    return _native.Weight(
        data, *shape, FORMATS[weight.format], weight.gated, bias, order, weight.output_scale, weight.swiglu_limit
    )


def packed_bytes(isa: _native.InstructionSet, weight: Weight) -> int:
    format, group, inputs = weight.format, weight.group_size, weight.in_features
    if format.quantized:
        groups = {WeightFormat.MXFP4: (GROUP,), WeightFormat.FP8: (*GROUPS, inputs)}.get(format, GROUPS)
        groups = K_GROUPS if format.has_factors else groups
        require(group in groups, f"groups of one of {groups} inputs in {format.value}")
        require(inputs % GROUP == inputs % group == 0, f"a multiple of {GROUP} inputs, in whole groups, to quantise")
    return isa.weight_bytes(_native_weight(weight))


class Recording:
    """A native program, and the memory that its calls point to. With a `pool`, results come from there."""

    def __init__(self, isa: _native.InstructionSet, pool: Pool | None = None) -> None:
        self.program = _native.Program(isa)
        self._earlier: list[tuple[_native.Program, Callable[[], None]]] = []
        self._isa = isa
        self._pool = pool
        self._storages: dict[int, Any] = {}
        self._layouts: dict[Layout, _native.Layout] = {}

    def run(self, team: _native.Team) -> None:
        for program, call in self._earlier:
            team.run(program)
            call()
        team.run(self.program)

    def call(self, function: Callable[..., None], *tensors: Tensor) -> None:
        """Cuts the program here for a call of Python."""
        aliases = [self._pool.alias(tensor) if self._pool else tensor for tensor in tensors]
        self._earlier.append((self.program, lambda: function(*aliases)))
        self.program = _native.Program(self._isa)

    def result(self, *shape: int) -> Tensor:
        return self._pool.tensor(shape) if self._pool else torch.empty(shape, dtype=torch.float32, device="cpu")

    def _address(self, tensor: Tensor) -> int:
        storage = tensor.untyped_storage()
        if not (self._pool and storage.data_ptr() in self._pool.buffers):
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

    def indices(self, ids: Tensor, rows: int, size: int) -> _native.Indices:
        check(ids, torch.int32, (rows, size))
        require(ids.stride(1) == 1 or size == 1, "ids whose last dimension is dense")
        return _native.Indices(self._address(ids), rows, size, ids.stride(0))

    def norm(self, norm: RMSNorm | None, size: int) -> _native.Norm:
        return _native.Norm(self.dense(norm.weight, torch.float32, size), norm.eps) if norm else _native.Norm(0, 0.0)

    def packed(self, weight: Weight, bias: int = 0, order: int = 0) -> _native.Weight:
        data = self.dense(weight.data, torch.uint8, packed_bytes(self._isa, weight))
        return _native_weight(weight, data, bias, order)

    def weight(self, weight: Weight) -> _native.Weight:
        """With its bias and order."""
        bias = order = 0
        if weight.bias is not None:
            bias = self.dense(weight.bias, torch.float32, weight.num_experts * weight.out_features)
        if weight.input_permutation is not None:
            order = self.dense(weight.input_permutation, torch.int32, weight.num_experts, weight.in_features)
            require(
                weight.input_permutation.numpy().view("uint32").max() < weight.in_features,
                "an order made of the matrix's inputs",
            )
        return self.packed(weight, bias, order)

    def mixture(self, mixture: MoEWeights, width: int) -> _native.Mixture:
        def pair(up: Weight, down: Weight, experts: int) -> tuple[_native.Weight, _native.Weight]:
            require(up.gated and not down.gated, "an expert's first matrix to be gated, and not its second")
            fit = up.in_features == down.out_features == width and up.out_features == 2 * down.in_features
            require(
                fit and up.num_experts == down.num_experts == experts,
                "experts whose matrices fit each other and the input",
            )
            return self.weight(up), self.weight(down)

        require(0 < mixture.top_k <= mixture.up.num_experts, "a token to take from one to all of the experts")
        routed = pair(mixture.up, mixture.down, mixture.up.num_experts)
        shared = pair(*mixture.shared, 1) if mixture.shared else (NO_WEIGHT, NO_WEIGHT)
        require(
            mixture.softplus or mixture.correction_bias is mixture.hash_table is None,
            "softplus scores under a favour or table",
        )
        favour = (
            0
            if mixture.correction_bias is None
            else self.dense(mixture.correction_bias, torch.float32, mixture.up.num_experts)
        )
        table = (
            NO_INDICES
            if mixture.hash_table is None
            else self.indices(mixture.hash_table, len(mixture.hash_table), mixture.top_k)
        )
        return _native.Mixture(*routed, *shared, mixture.top_k, mixture.renormalize, mixture.softplus, favour, table)

    def cache(self, cache: KVCache, size: int) -> _native.Cache:
        pages, dtype = len(cache.keys), cache.keys.dtype
        require(dtype == torch.uint8 if cache.scales else dtype in ELEMENTS, "a KV cache from new_kv_cache")
        key_shape, value_shape = page_shapes(self._isa, cache.heads, size)
        keys = self.dense(cache.keys, dtype, pages, *key_shape)
        values = self.dense(cache.values, dtype, pages, *value_shape)
        format = FORMATS[WeightFormat.FP8] if cache.scales else ELEMENTS[dtype]
        return _native.Cache(keys, values, pages, cache.heads, format, *cache.scales or (1.0, 1.0))

    def steering(self, steering: BiasAndBitmask, vocabulary: int) -> _native.Steering:
        outputs, masks, ids = steering.indices, steering.bitmasks, steering.bias_token_ids
        rows, width = ids.shape
        check(outputs, torch.int32, (2, outputs.shape[-1]))
        mask_of, biases_of = (self.dense(row, torch.int32, len(row)) for row in outputs)
        return _native.Steering(
            mask_of,
            biases_of,
            self.dense(masks, torch.int32, len(masks), -(-vocabulary // 32)),
            self.dense(ids, torch.int32, rows, width),
            self.dense(steering.biases, torch.float32, rows, width),
            len(masks),
            rows,
            width,
        )

    def samples(self, samples: Tensor, layout: Layout) -> int:
        return self.dense(samples, torch.int32, max(len(samples), layout.max_outputs), SAMPLE_RECORD_WORDS)

    def layout(self, layout: Layout) -> _native.Layout:
        if layout not in self._layouts:
            self._layouts[layout] = self._convert(layout)
        return self._layouts[layout]

    def _convert(self, layout: Layout) -> _native.Layout:
        def buffers(length: int, *tensors: Tensor) -> list[int]:
            return [self.dense(tensor, torch.int32, length) for tensor in tensors]

        sequences = layout.sequences
        require(sequences.page_size == _native.PAGE, f"pages of {_native.PAGE} tokens")
        slots, context, shard, shards = sequences.slots, sequences.max_model_len, sequences.dcp_rank, sequences.dcp_size
        require(0 <= shard < shards, "a shard that is one of the shards")
        pages = -(-context // (_native.PAGE * shards))
        tokens = self.dense(sequences.tokens, torch.int32, slots, context)
        anchors = self.dense(sequences.anchors, torch.int32, slots, 2)
        table = self.dense(sequences.page_table, torch.int32, slots, pages)
        return _native.Layout(
            _native.Sequences(tokens, anchors, table, slots, context, pages, shard, shards),
            layout.max_tokens,
            layout.max_rows,
            layout.max_outputs,
            *buffers(layout.max_rows, *layout.rows),
            *buffers(1, layout.num_rows, layout.num_tokens, layout.num_outputs),
            *buffers(layout.max_rows, layout.query_start_loc, layout.anchor_indices),
            *buffers(layout.max_tokens, layout.token_row, layout.positions, layout.input_ids, layout.slot_mapping),
            *buffers(layout.max_tokens, layout.next_token_ids),
            *buffers(layout.max_outputs, layout.logits_indices),
        )
