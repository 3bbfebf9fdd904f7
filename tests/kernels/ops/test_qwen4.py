"""Qwen4's ops, and the options that it adds to Engram's, against plain formulas over whole sequences."""

import gguf
import pytest
import torch
import torch.nn.functional as F

from longstride.checkpoint.formats.gguf.checkpoint import TABLE_LEVELS
from longstride.kernels.layout import Row
from longstride.kernels.ops.deepseek_v4 import Queries
from longstride.kernels.ops.hyper_connections import BlockEncoding, HostTable, NgramHash
from longstride.kernels.ops.qwen4 import RecentTokens
from longstride.kernels.weights import RMSNorm
from tests.backends import ALL, shared_kernels
from tests.checkpoint.formats.gguf.converter import quantize
from tests.kernels.harness import (
    OpHarness,
    assert_near,
    device_count,
    dtype_name,
    fill_with_nan,
    interleave,
    one_row_per_step,
    rows_of,
    same_bits,
)

EPS = 1e-6
PROMPT_LENGTH = 19
WHOLE = one_row_per_step(rows_of(0, PROMPT_LENGTH, [PROMPT_LENGTH, 23]))
IN_PIECES = interleave(rows_of(0, PROMPT_LENGTH, [1, 6, 19, 20, 23]), rows_of(1, 2, [2, 3, 4, 6, 7]))

pytestmark = pytest.mark.parametrize("backend", ALL)
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=dtype_name)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def assert_same_result(backend, actual, expected):
    if backend == "reference":
        assert_near(actual, expected, torch.float32)
    else:
        assert same_bits(actual, expected)


def new_window_cache(kernels, length, width, dtype):
    return torch.full((4, length, width), torch.nan, dtype=dtype, device=kernels.device)


@dtypes
def test_streams_are_updated_normalized_and_mixed(backend, dtype):
    kernels = shared_kernels(backend, dtype)
    harness = OpHarness(kernels)
    streams = torch.randn(6, 3, 272)
    output = torch.randn(6, 272)
    weight = torch.randn(3, 272)
    inject_logits = harness.random(6, 3)
    mix_logits = harness.random(6, 3, 272)
    num_tokens = device_count(kernels, 5)

    def activation(x):
        return x.to(kernels.device, kernels.activation_dtype)

    norm = RMSNorm(weight.flatten().to(kernels.device), EPS)
    new_streams, normalized = kernels.inject_and_norm(
        streams.to(kernels.device), output.to(kernels.device), activation(inject_logits), norm, num_tokens
    )
    mixed = kernels.mix_streams(normalized.view(streams.shape), activation(mix_logits), num_tokens)

    expected_streams = streams + torch.einsum("ts,th->tsh", 2 * inject_logits.sigmoid(), output)
    expected_norm = F.rms_norm(expected_streams, [272], eps=EPS) * weight
    assert_near(new_streams[:5], expected_streams[:5], torch.float32)
    assert_near(normalized[:5], expected_norm[:5], dtype)
    assert_near(mixed[:5], (expected_norm * mix_logits.sigmoid()).sum(1)[:5], dtype)


@dtypes
def test_the_dilated_convolution_matches_torch_however_it_is_split(backend, dtype):
    kernels = shared_kernels(backend, dtype)
    harness = OpHarness(kernels)
    streams, values, x = harness.random(3, 2, 23, 96)
    weight = torch.randn(4, 96)

    def run(steps):
        window_cache = new_window_cache(kernels, 10, 96, kernels.activation_dtype)

        def op(layout, streams, values, x):
            streams, values = (tensor.float().unflatten(1, (2, 48)) for tensor in (streams, values))
            recent = RecentTokens(x, window_cache)
            output = kernels.add_dilated_conv1d(streams, values, recent, weight.to(kernels.device), 3, layout)
            kernels.write_window_cache(x, window_cache, layout)
            return output

        return harness.run(steps, op, [streams, values, x])[0]

    sums = F.conv1d(F.pad(x[0].T, (9, 0)), weight.T[:, None], dilation=3, groups=96).T
    output = run(WHOLE)
    assert_near(output, streams[0] + values[0] + F.silu(sums), torch.float32)
    assert_same_result(backend, run(IN_PIECES), output)


@dtypes
def test_an_index_key_is_the_mean_of_its_block_rotated_as_its_first_token(backend, dtype):
    kernels = shared_kernels(backend, dtype)
    harness = OpHarness(kernels)
    k = harness.random(2, 23, 48)
    cos_sin = harness.random(2, 23, 12)
    weight = torch.randn(48)
    norm = RMSNorm(weight.to(kernels.device), EPS)

    def run(steps):
        cache = kernels.new_compressed_kv(harness.num_pages, 3, 48)
        fill_with_nan(cache.data)
        k_window = new_window_cache(kernels, 3, 48, kernels.activation_dtype)
        cos_sin_window = new_window_cache(kernels, 3, 12, torch.float32)

        def op(layout, k, cos_sin):
            recent = (RecentTokens(k, k_window), RecentTokens(cos_sin.float(), cos_sin_window))
            kernels.store_index_keys(*recent, norm, cache, layout)
            for step, window_cache in recent:
                kernels.write_window_cache(step, window_cache, layout)
            return k

        harness.run(steps, op, [k, cos_sin])
        last_positions = torch.arange(2, 21, 3)
        pages = harness.sequences.page_table[0].cpu()[last_positions // kernels.page_size]
        return cache.data.cpu()[pages, last_positions % kernels.page_size // 3]

    means = F.rms_norm(k[0, :21].view(7, 3, 48).mean(1), [48], weight, EPS)
    rotated = torch.complex(means[:, :6], means[:, 6:12]) * torch.complex(*cos_sin[0, :21:3].chunk(2, dim=1))
    keys = run(WHOLE)
    assert_near(keys, torch.cat([rotated.real, rotated.imag, means[:, 12:]], dim=1), dtype)
    assert_same_result(backend, run(IN_PIECES), keys)


def test_a_rank_that_holds_all_index_keys_chooses_the_blocks_that_one_rank_would(backend):
    kernels = shared_kernels(backend)
    length = 2 * kernels.page_size + 9  # into the second page of two ranks
    k = torch.randn(1, length, 16)
    q = torch.randn(1, length, 2, 16)
    cos_sin = torch.randn(1, length, 4)
    norm = RMSNorm(torch.ones(16, device=kernels.device), EPS)

    def choose_blocks(rank, dcp_size):
        harness = OpHarness(kernels, num_slots=1, shard=(rank, dcp_size))
        cache = kernels.new_compressed_kv(harness.num_pages, 3, 16, num_replicas=dcp_size)
        fill_with_nan(cache.data)

        def store(layout, k, cos_sin):
            recent = [RecentTokens(x, new_window_cache(kernels, 3, x.shape[1], x.dtype)) for x in (k, cos_sin)]
            kernels.store_index_keys(*recent, norm, cache, layout)
            return k

        def choose(layout, q):
            queries = Queries(q.contiguous(), norm_eps=None)
            head_weights = torch.ones(len(q), 2, device=kernels.device)
            no_rope = torch.ones(len(q), 2, 4, device=kernels.device)[..., :0]
            return kernels.indexer_top_k(queries, head_weights, no_rope, cache, 20, layout)[0]

        harness.run([[Row(0, 0, length, length, 0)]], store, [k, cos_sin])
        return harness.run([[Row(0, length - 3, 3, length, 0)]], choose, [q])[0]

    assert torch.equal(choose_blocks(rank=1, dcp_size=2), choose_blocks(rank=0, dcp_size=1))


def fill_kv_cache(harness, k, v, scales):
    """Returns a KV cache that holds this rank's part of slot 0's keys and values, and NaN elsewhere."""
    kernels = harness.kernels
    _, length, num_kv_heads, head_dim = k.shape
    cache = kernels.new_kv_cache(harness.num_pages, num_kv_heads, head_dim, scales)
    fill_with_nan(cache.keys, cache.values)

    def store(layout, q, k, v):
        cos_sin = kernels.rope_cos_sin(torch.zeros(8, device=kernels.device), 1.0, layout)
        return kernels.rope_and_cache(q, k, v, None, cos_sin, cache, layout)

    harness.run([[Row(0, 0, length, length, 0)]], store, [k, k, v])
    return cache


def choose_random_blocks(length, block_size, top_k):
    """Returns each position's blocks, and the mask of the keys that it then sees."""
    blocks = torch.full((length, top_k), -1, dtype=torch.int32)
    is_seen = torch.zeros(length, length, dtype=torch.bool)
    for position in range(length):
        num_ended = (position + 1) // block_size
        chosen = torch.randperm(num_ended)[:top_k].sort().values
        blocks[position, : len(chosen)] = chosen
        is_seen[position, (chosen[:, None] * block_size + torch.arange(block_size)).flatten()] = True
        is_seen[position, num_ended * block_size : position + 1] = True
    return blocks, is_seen


@pytest.mark.parametrize(
    ("dtype", "scales", "head_dim", "block_size", "top_k"),
    [
        pytest.param(torch.float32, None, 48, 3, 2, id="float32"),
        pytest.param(torch.bfloat16, None, 256, 4, 70, id="bfloat16"),
        pytest.param(torch.bfloat16, (0.5, 0.25), 64, 4, 70, id="fp8"),
        # On Hopper these mask the first positions, and gather the later ones.
        pytest.param(torch.bfloat16, None, 256, 4, 2, id="few-blocks", marks=pytest.mark.needs_gpu),
        pytest.param(torch.bfloat16, (0.5, 0.25), 128, 16, 1, id="few-blocks-fp8", marks=pytest.mark.needs_gpu),
    ],
)
def test_block_sparse_attention_sees_its_blocks_and_its_unfinished_one(
    backend, dtype, scales, head_dim, block_size, top_k
):
    kernels = shared_kernels(backend, dtype)
    harness = OpHarness(kernels, num_slots=2)
    length = 306
    q, gate = harness.random(2, 1, length, 6, head_dim)
    k, v = harness.random(2, 1, length, 2, head_dim).to(torch.float8_e4m3fn).float()
    cache = fill_kv_cache(harness, k, v, scales)
    blocks, is_seen = choose_random_blocks(length, block_size, top_k)

    def op(layout, q, gate):
        step_blocks = blocks.to(kernels.device)[layout.positions]
        return kernels.block_sparse_attention(q, cache, head_dim**-0.5, step_blocks, block_size, layout, gate)

    heads_first = [x[0].transpose(0, 1) for x in (q, k, v)]
    expected = F.scaled_dot_product_attention(*heads_first, is_seen, enable_gqa=True).transpose(0, 1)
    first_length = 4 if kernels.device.type == "cpu" else 290  # the interpreter is slow
    rows = [Row(0, 0, first_length, 303, 0), Row(0, 301, 2, 303, 0), Row(0, 303, 3, 303, 0)]
    positions = [*range(first_length), *range(301, length)]
    output = harness.run(one_row_per_step(rows), op, [q, gate])[0]
    assert_near(output, (expected * gate[0].sigmoid())[positions], dtype)

    last_tokens = one_row_per_step([Row(0, 302, 1, 303, 0), Row(0, 303, 1, 303, 0)])
    assert_same_result(backend, harness.run(last_tokens, op, [q, gate], tier=1)[0], output[-4:-2])
    later_start = [[Row(0, 3, first_length - 3, 303, 0)]]
    assert_same_result(backend, harness.run(later_start, op, [q, gate])[0], output[3:first_length])


@pytest.mark.parametrize(
    ("dtype", "scales", "rank", "dcp_size"),
    [
        pytest.param(torch.float32, None, 2, 3, id="uneven-blocks"),
        pytest.param(torch.bfloat16, (0.5, 0.25), 1, 2, id="fp8"),
    ],
)
def test_partial_block_sparse_attention_sees_this_ranks_keys_of_its_blocks(backend, dtype, scales, rank, dcp_size):
    kernels = shared_kernels(backend, dtype)
    harness = OpHarness(kernels, num_slots=2, shard=(rank, dcp_size))
    length = 203
    q = harness.random(1, length, 4, 64)
    k, v = harness.random(2, 1, length, 1, 64).to(torch.float8_e4m3fn).float()
    cache = fill_kv_cache(harness, k, v, scales)
    blocks, is_seen = choose_random_blocks(length, block_size=4, top_k=40)

    def op(layout, q):
        step_blocks = blocks.to(kernels.device)[layout.positions]
        output, lse = kernels.partial_block_sparse_attention(q, cache, 0.125, step_blocks, 4, layout)
        return torch.cat([output, lse[..., None]], dim=-1)

    rows = [Row(0, 0, 4, 200, 0), Row(0, 198, 2, 200, 0), Row(0, 200, 3, 200, 0)]
    positions = [*range(4), *range(198, length)]
    result = harness.run(one_row_per_step(rows), op, [q])[0]

    is_seen &= torch.arange(length) % dcp_size == rank
    scores = (q[0] @ k[0, :, 0].T * 0.125).masked_fill(~is_seen[:, None], -torch.inf)[positions]
    assert result[:rank, :, -1].isneginf().all(), "these tokens come before the rank's first"
    assert_near(result[rank:, :, :-1], scores[rank:].softmax(-1) @ v[0, :, 0], dtype)
    assert_near(result[rank:, :, -1], scores[rank:].logsumexp(-1), dtype)

    last_tokens = one_row_per_step([Row(0, 199, 1, 200, 0), Row(0, 200, 1, 200, 0)])
    assert_same_result(backend, harness.run(last_tokens, op, [q])[0], result[-4:-2])


def test_ngrams_stop_at_the_pad_token(backend):
    kernels = shared_kernels(backend)
    harness = OpHarness(kernels)
    harness.sequences.tokens[0, :6] = torch.tensor([1, 2, 7, 3, 4, 5])
    ngrams = [(1, 7, 7), (2, 1, 7), (7, 2, 1), (3, 7, 7), (4, 3, 7), (5, 4, 3)]

    def on_device(values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=kernels.device)

    multipliers = on_device([1, 8, 64], torch.int64)
    ngram_hash = NgramHash(on_device(range(50)), 7, multipliers, on_device([521, 523]), on_device([0, 0]), True)
    indices = kernels.hash_ngrams(ngram_hash, harness.layout([Row(0, 0, 6, 6, 0)]))

    assert indices[:6].tolist() == [[a + 8 * b, a + 8 * b + 64 * c] for a, b, c in ngrams]


@pytest.mark.parametrize("table_dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=dtype_name)
def test_a_table_may_lie_in_shards(backend, table_dtype):
    kernels = shared_kernels(backend)
    values = torch.randn(23, 20).to(table_dtype)
    table = HostTable(tuple(shard.clone() for shard in values.split(5)))
    indices = torch.randperm(24, dtype=torch.int32).view(6, 4) % 23

    rows = kernels.host_embedding(table, indices.to(kernels.device), device_count(kernels, 6))

    assert torch.equal(rows.cpu(), values.float()[indices].flatten(1))


@pytest.mark.parametrize("type_name", ["Q8_0", "Q5_0", "Q5_1", "Q4_0", "Q4_1", "IQ4_NL"])
def test_a_table_of_gguf_blocks_is_decoded_as_the_gguf_package_does(backend, type_name):
    kernels = shared_kernels(backend)
    ggml_type = gguf.GGMLQuantizationType[type_name]
    blocks = quantize(torch.randn(23, 96).numpy(), ggml_type)
    levels = torch.tensor(TABLE_LEVELS[type_name], dtype=torch.float32, device=kernels.device)
    table = HostTable(torch.from_numpy(blocks), encoding=BlockEncoding(levels, has_minimum=type_name.endswith("_1")))
    indices = torch.randperm(24, dtype=torch.int32).view(6, 4) % 23

    rows = kernels.host_embedding(table, indices.to(kernels.device), device_count(kernels, 5))

    expected = torch.from_numpy(gguf.dequantize(blocks, ggml_type))[indices].flatten(1)
    assert torch.equal(rows[:5].cpu(), expected[:5])
