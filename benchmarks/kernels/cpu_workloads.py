"""Builds the calls that cpu_kernels.py times. Most span a model's layers, so that their data comes from memory."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from longstride.kernels.cpu import CpuKernels
from longstride.kernels.cpu.allocation import Arena
from longstride.kernels.layout import Layout, Row, Sequences
from longstride.kernels.ops.deepseek_v4 import CandidateBlocks, CompressedKV, Queries, SlidingWindow
from longstride.kernels.ops.gdn import GdnParams
from longstride.kernels.ops.hyper_connections import HyperConnection
from longstride.kernels.ops.moe import MoEWeights, Router
from longstride.kernels.sampling import SAMPLE_RECORD_WORDS, SAMPLING_RECORD
from longstride.kernels.weights import GROUP_SIZE, RMSNorm, Weight, WeightFormat

_MIB = 2**20
_EPS = 1e-6
_MOE_TOP_K = 8
_NUM_PREFILL_LAYERS = 4  # a prefill is bound by arithmetic, so it needs no more

# DeepSeek-V4's sizes.
_MLA_HEAD_DIM = 512
_MLA_WINDOW = 128
_NUM_ROPE_PAIRS = 32
_INDEXER_HEAD_DIM = 128
_INDEXER_TOP_K = 512


class Workload(NamedTuple):
    calls: list[Callable[[], object]]
    num_bytes: int  # that the calls must read
    num_macs: int

    def run(self) -> None:
        for call in self.calls:
            call()  # each result is dropped, so that the next call reuses its memory as in a real step


class Format(NamedTuple):
    weight_format: WeightFormat
    group_size: int | None = GROUP_SIZE  # None is the whole row


class GemmShape(NamedTuple):
    out_features: int
    in_features: int
    gated: bool = False


class MoeShape(NamedTuple):
    num_experts: int
    hidden_size: int
    intermediate_size: int


class AttentionShape(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_dim: int


class Batch(NamedTuple):
    """Equal rows that end at `context_length`. They are decodes if they have one token, and otherwise prefills."""

    num_requests: int
    row_length: int
    context_length: int = 1024

    @property
    def num_tokens(self) -> int:
        return self.num_requests * self.row_length

    @property
    def is_decode(self) -> bool:
        return self.row_length == 1


def linear(kernels: CpuKernels, shapes: list[GemmShape], num_layers: int, format: Format, num_rows: int) -> Workload:
    """A GEMM that widens its input also applies RMSNorm to it, as in a model."""
    num_tokens = _count(num_rows)
    inputs = [torch.randn(num_rows, shape.in_features) for shape in shapes]
    weights_by_shape = [_random_weights(kernels, format, shape, num_layers) for shape in shapes]

    calls: list[Callable[[], object]] = []
    num_bytes = 0
    for layer in range(num_layers):
        for x, weights in zip(inputs, weights_by_shape, strict=True):
            weight = weights[layer]
            norm = _norm(weight.in_features) if weight.out_features > weight.in_features else None
            calls.append(partial(kernels.linear, x, weight, num_tokens, norm=norm))
            num_bytes += weight.nbytes

    layer_macs = sum(shape.out_features * shape.in_features for shape in shapes)
    return Workload(calls, num_bytes, num_rows * num_layers * layer_macs)


def fused_moe(kernels: CpuKernels, shape: MoeShape, format: Format, num_rows: int, routing: str) -> Workload:
    """The router copies its input's first numbers, which set the routing. Only used experts' bytes count."""
    num_experts, hidden_size, intermediate_size = shape
    layer_bytes = num_experts * format.weight_format.nbytes(3 * intermediate_size, hidden_size)
    num_layers = math.ceil(512 * _MIB / layer_bytes)

    router = kernels.new_weight(num_experts, hidden_size, WeightFormat.BFLOAT16)
    kernels.pack(router, 0, torch.eye(num_experts, hidden_size, dtype=torch.bfloat16))
    gate_up_shape = GemmShape(2 * intermediate_size, hidden_size, gated=True)
    down_shape = GemmShape(hidden_size, intermediate_size)
    gate_ups = _random_weights(kernels, format, gate_up_shape, num_layers, num_experts)
    downs = _random_weights(kernels, format, down_shape, num_layers, num_experts)
    expert_bytes = (gate_ups[0].nbytes + downs[0].nbytes) // num_experts

    num_calls = max(4, 64 // num_rows)
    if num_rows < 256:
        num_calls = max(num_calls, num_layers)
    num_tokens = _count(num_rows)
    norm = _norm(hidden_size)
    residual = torch.zeros(num_rows, hidden_size)

    calls: list[Callable[[], object]] = []
    num_bytes = 0
    for index in range(num_calls):
        popularity = _expert_popularity(routing, num_experts)
        expert_ids = torch.multinomial(popularity.expand(num_rows, -1), _MOE_TOP_K)
        x = torch.randn(num_rows, hidden_size).scatter(1, expert_ids, 9)

        layer = index % num_layers
        moe = MoEWeights(Router(router, _MOE_TOP_K), gate_ups[layer], downs[layer])
        calls.append(partial(kernels.fused_moe, x, moe, num_tokens, norm=norm, residual=residual))
        num_bytes += len(torch.unique(expert_ids)) * expert_bytes

    token_macs = _MOE_TOP_K * 3 * hidden_size * intermediate_size
    return Workload(calls, num_bytes, num_calls * num_rows * token_macs)


def paged_attention(kernels: CpuKernels, shape: AttentionShape, batch: Batch, *, fp8_cache: bool) -> Workload:
    num_heads, num_kv_heads, head_dim = shape
    layout = _new_layout(kernels, batch)
    dtype = torch.float8_e4m3fn if fp8_cache else kernels.dtype
    scales = (1.0, 1.0) if fp8_cache else None

    layer_values = 2 * batch.num_requests * batch.context_length * num_kv_heads * head_dim
    num_layers = _NUM_PREFILL_LAYERS
    if batch.is_decode:
        num_layers = 400 * _MIB // (layer_values * torch.bfloat16.itemsize)

    num_pages = layout.sequences.page_table.numel()
    caches = [kernels.new_kv_cache(num_pages, num_kv_heads, head_dim, scales) for _ in range(num_layers)]
    first_keys = caches[0].keys
    noise = torch.randn(first_keys.shape).to(dtype).view(first_keys.dtype)
    q = torch.randn(batch.num_tokens, num_heads, head_dim)

    calls: list[Callable[[], object]] = []
    for cache in caches:
        cache.keys.copy_(noise)
        cache.values.copy_(noise)
        calls.append(partial(kernels.paged_attention, q, cache, head_dim**-0.5, layout))

    twice_mean_num_keys = 2 * batch.context_length - batch.row_length + 1
    return Workload(
        calls,
        num_bytes=num_layers * layer_values * dtype.itemsize,
        num_macs=num_layers * q.numel() * twice_mean_num_keys,
    )


def gated_delta_rule(kernels: CpuKernels, num_heads: int, head_dim: int, batch: Batch) -> Workload:
    layout = _new_layout(kernels, batch)
    num_layers = 200 // batch.num_requests if batch.is_decode else _NUM_PREFILL_LAYERS
    ssm_states = torch.zeros(num_layers, batch.num_requests, num_heads, head_dim, head_dim)
    update_width = kernels.buffered_update_width(num_heads, num_heads, head_dim, head_dim)
    buffered_updates = torch.empty(batch.num_requests, 0, update_width)

    q, k, v, z = torch.randn(4, batch.num_tokens, num_heads, head_dim)
    a, b = torch.randn(2, batch.num_tokens, num_heads)
    params = GdnParams(decay_rate=torch.rand(num_heads), dt_bias=torch.rand(num_heads), norm=_norm(head_dim))

    calls: list[Callable[[], object]] = []
    for ssm_state in ssm_states:
        calls.append(partial(kernels.gated_delta_rule, q, k, v, z, a, b, params, ssm_state, buffered_updates, layout))
    return Workload(calls, ssm_states.nbytes, num_macs=3 * batch.row_length * ssm_states.numel())


def sparse_mla(kernels: CpuKernels, batch: Batch, *, num_heads: int, ratio: int, top_k: int | None) -> Workload:
    """Attends to the window, and to `top_k` compressed KV entries or else all. Each call chooses other entries."""
    layout = _new_layout(kernels, batch)
    compressed_kv = _random_compressed_kv(kernels, layout, ratio, _MLA_HEAD_DIM)
    num_visible = (batch.context_length - batch.row_length) // ratio

    q = Queries(torch.randn(batch.num_tokens, num_heads, _MLA_HEAD_DIM), _EPS)
    kv = torch.randn(batch.num_tokens, _MLA_HEAD_DIM)
    sinks = torch.randn(num_heads)
    cos_sin = kernels.rope_cos_sin(torch.rand(_NUM_ROPE_PAIRS), 1, layout)
    window = SlidingWindow(torch.randn(batch.num_requests, _MLA_WINDOW, _MLA_HEAD_DIM), _MLA_WINDOW)

    calls: list[Callable[[], object]] = []
    for _ in range(math.ceil(64 / batch.num_tokens)):
        indices = None
        if top_k:
            unsorted = torch.randint(num_visible, (batch.num_tokens, top_k), dtype=torch.int32)
            indices = unsorted.sort().values
        calls.append(partial(kernels.sparse_mla, q, cos_sin, kv, window, sinks, layout, compressed_kv, indices))

    num_entries = top_k or num_visible
    token_bytes = (torch.float32.itemsize * _MLA_WINDOW + kernels.dtype.itemsize * num_entries) * _MLA_HEAD_DIM
    token_macs = 2 * num_heads * _MLA_HEAD_DIM * (_MLA_WINDOW + num_entries)
    num_tokens = len(calls) * batch.num_tokens
    return Workload(calls, num_tokens * token_bytes, num_tokens * token_macs)


def indexer_top_k(kernels: CpuKernels, batch: Batch, *, num_heads: int, ratio: int, has_candidates: bool) -> Workload:
    layout = _new_layout(kernels, batch)
    keys = _random_compressed_kv(kernels, layout, ratio, _INDEXER_HEAD_DIM)
    q = torch.randn(batch.num_tokens, num_heads, _INDEXER_HEAD_DIM)
    head_weights = torch.randn(batch.num_tokens, num_heads)
    cos_sin = kernels.rope_cos_sin(torch.rand(_NUM_ROPE_PAIRS), 1, layout)
    candidates = CandidateBlocks(8, 2048) if has_candidates else None

    queries = Queries(q, norm_eps=None)
    call = partial(kernels.indexer_top_k, queries, head_weights, cos_sin, keys, _INDEXER_TOP_K, layout, candidates)
    mean_num_visible = (batch.context_length - batch.row_length // 2) // ratio
    num_bytes = mean_num_visible * _INDEXER_HEAD_DIM * kernels.dtype.itemsize
    return Workload([call], num_bytes, num_macs=mean_num_visible * q.numel())


def hyper_connections(kernels: CpuKernels, num_rows: int) -> Workload:
    """Runs mHC around each of V4-Flash's sublayers. The weights' bytes count, and the streams' once each way."""
    num_sublayers = 86
    num_streams = 4
    hidden_size = 4096
    num_gates = 2 * num_streams + num_streams**2
    sinkhorn_iterations = 20

    streams = torch.randn(num_rows, num_streams, hidden_size)
    num_tokens = _count(num_rows)
    weights = Arena().tensor([num_sublayers, num_gates, num_streams * hidden_size], torch.float32)
    weights.normal_(std=0.01)

    def run_sublayer(connection: HyperConnection) -> None:
        layer_input, gates = kernels.mhc_pre(streams, connection, num_tokens)
        kernels.mhc_post(streams, layer_input, gates, num_tokens)

    calls: list[Callable[[], object]] = []
    for weight in weights:
        scales = torch.ones(num_gates)
        biases = torch.zeros(num_gates)
        connection = HyperConnection(weight, scales, biases, _EPS, _EPS, sinkhorn_iterations)
        calls.append(partial(run_sublayer, connection))

    mixing_macs_per_value = 7
    return Workload(
        calls,
        num_bytes=weights.nbytes + 2 * num_sublayers * streams.nbytes,
        num_macs=num_sublayers * streams.numel() * (num_gates + mixing_macs_per_value),
    )


def sample(kernels: CpuKernels, vocab_size: int, settings: dict[str, float]) -> Workload:
    """Samples greedily and without logprobs, unless `settings` changes those fields of the sampling record."""
    layout = _new_layout(kernels, Batch(num_requests=1, row_length=1))
    logits = 3 * torch.randn(1, vocab_size)
    samples = torch.empty(1, SAMPLE_RECORD_WORDS, dtype=torch.int32)

    record = np.zeros(1, SAMPLING_RECORD)
    defaults = {"top_p": 1, "repetition_penalty": 1, "logprobs": -1}
    for name, value in (defaults | settings).items():
        record[name] = value
    records = torch.from_numpy(record.view(np.int32)).unsqueeze(0)

    call = partial(kernels.sample, logits, records, samples, layout)
    return Workload([call], logits.nbytes, num_macs=0)


def _count(value: int) -> Tensor:
    return torch.tensor([value], dtype=torch.int32)


def _norm(width: int) -> RMSNorm:
    return RMSNorm(torch.ones(width), _EPS)


def _expert_popularity(routing: str, num_experts: int) -> Tensor:
    ranks = torch.randperm(num_experts)
    if routing == "long-tailed":
        return (1.0 + ranks) ** -1.2
    if routing == "same":
        return (ranks < _MOE_TOP_K).float()
    return torch.ones(num_experts)


def _new_layout(kernels: CpuKernels, batch: Batch) -> Layout:
    sequences = Sequences(batch.num_requests, batch.context_length + 1, kernels.page_size, kernels.device)
    page_table = sequences.page_table.view(-1)
    page_table.copy_(torch.arange(len(page_table)))
    sequences.tokens.random_(1000)

    position = batch.context_length - batch.row_length
    prompt_length = 1 if batch.is_decode else batch.context_length
    rows = [Row(slot, position, batch.row_length, prompt_length, num_outputs=1) for slot in range(batch.num_requests)]

    layout = Layout(batch.num_tokens, batch.num_requests, sequences)
    kernels.upload(layout.rows, layout.encode(rows))
    kernels.prepare_metadata(layout)
    return layout


def _random_weights(
    kernels: CpuKernels, format: Format, shape: GemmShape, num_copies: int, num_experts: int = 1
) -> list[Weight]:
    """Returns equal random matrices, each in memory of its own."""
    weight_format = format.weight_format
    out_features, in_features, gated = shape
    group_size = format.group_size or in_features

    values_shape, *other_shapes = weight_format.shapes(out_features, in_features, group_size)
    values = 4 * torch.rand(values_shape)
    tensors = [values.to(weight_format.dtype)]
    if weight_format.quantized:
        scales_shape, *zeros_shapes = other_shapes
        scale = 120 if weight_format is WeightFormat.MXFP4 else 0.01  # MXFP4's is a biased exponent
        tensors.append(torch.full(scales_shape, scale, dtype=weight_format.scale_dtype))
        tensors += [torch.ones(zeros_shape, dtype=weight_format.dtype) for zeros_shape in zeros_shapes]

    original = kernels.new_weight(out_features, in_features, weight_format, gated, group_size)
    kernels.pack(original, 0, *tensors)

    copies = []
    for _ in range(num_copies):
        copy = kernels.new_weight(out_features, in_features, weight_format, gated, original.group_size, num_experts)
        copy.data.view(num_experts, -1).copy_(original.data)
        copies.append(copy)
    return copies


def _random_compressed_kv(kernels: CpuKernels, layout: Layout, ratio: int, head_dim: int) -> CompressedKV:
    num_pages = layout.sequences.page_table.numel()
    compressed_kv = kernels.new_compressed_kv(num_pages, ratio, head_dim)
    compressed_kv.data.normal_()
    return compressed_kv
