"""The ops of tensor and context parallelism: a KV cache split by position, sharded embeddings and collectives."""

import pytest
import torch

from longstride.kernels.layout import Layout, Row, Sequences
from longstride.kernels.ops.attention import CAUSAL, AttentionMask
from longstride.kernels.ops.drafting import ElementwiseOp
from longstride.kernels.weights import WeightFormat
from tests.backends import ALL, GPU, ISAS, TRITON, TRITON_ON_GPU, new_kernels, shared_kernels
from tests.kernels.harness import (
    SlotOutputs,
    assert_near,
    device_count,
    dtype_name,
    one_row_per_step,
    rows_of,
    same_bits,
)
from tests.kernels.matrices import random_weight
from tests.kernels.ops.test_attention import LONG_PROMPT, MIXED_STEPS, ROPE_SCALE, AttentionCase, run_and_check
from tests.ranks import map_on_threads, new_thread_communicators


def copy(kernels, source, num_tokens, target):
    """Copies with an op, so that a capture records it."""
    kernels.elementwise(ElementwiseOp.COPY, (source,), num_tokens, target)


class DcpAttentionCase(AttentionCase):
    """Holds every DCP rank's shard on one device. One captured step stores, attends and merges for them all."""

    def __init__(self, dcp_size, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.dcp_size = dcp_size

    def run(self, steps, tier=None):
        kernels = self.stage.kernels
        if tier is None:
            tier = 3 + max(sum(row.length for row in rows) for rows in steps)
        layouts = [self._new_layout(rank, tier) for rank in range(self.dcp_size)]
        buffers = [self.stage.gather(x, steps[0], layouts[0]) for x in self.inputs]
        output = self.stage.poisoned(tier, self.num_heads * self.head_dim)

        step = self._build_step(layouts, buffers, output)  # it keeps alive the tensors that the capture uses
        for layout in layouts:
            kernels.upload(layout.rows, layout.encode([]))
        replay = kernels.capture(step)

        outputs = SlotOutputs()
        self.slot_mappings = []  # by step, then by rank
        for rows in steps:
            for layout in layouts:
                kernels.upload(layout.rows, layout.encode(rows))
            for buffer, x in zip(buffers, self.inputs, strict=True):
                buffer.copy_(self.stage.gather(x, rows, layouts[0]))
            replay()

            num_tokens = sum(row.length for row in rows)
            self.slot_mappings.append([layout.slot_mapping[:num_tokens].tolist() for layout in layouts])
            outputs.add(rows, output)
        return outputs.by_slot()

    def _new_layout(self, rank, tier):
        kernels = self.stage.kernels
        num_slots, max_model_len = self.stage.sequences.tokens.shape
        sequences = Sequences(num_slots, max_model_len, kernels.page_size, kernels.device, rank, self.dcp_size)
        sequences.tokens.zero_()
        pages = torch.arange(sequences.page_table.numel()).view_as(sequences.page_table)
        sequences.page_table.copy_(pages.flip(1))
        return Layout(tier, 32, sequences)

    def _build_step(self, layouts, buffers, output):
        kernels = self.stage.kernels
        q, k, v, gate = buffers
        gate = gate if self.gated else None
        inv_freq = self.inv_freq.to(kernels.device)
        qk_norms = self.qk_norms()
        sinks = self.device_sinks()
        kv_caches = [self.new_kv_cache(layout.sequences.page_table.numel()) for layout in layouts]
        partials = self.stage.poisoned(self.dcp_size, len(q), self.num_heads, self.head_dim)
        lses = self.stage.poisoned(self.dcp_size, len(q), self.num_heads)

        def step():
            for rank, (layout, kv_cache) in enumerate(zip(layouts, kv_caches, strict=True)):
                kernels.prepare_metadata(layout)
                cos_sin = kernels.rope_cos_sin(inv_freq, ROPE_SCALE, layout)
                rotated_q = kernels.rope_and_cache(q, k, v, qk_norms, cos_sin, kv_cache, layout)
                own_sinks = sinks if rank == 0 else None
                partial, lse = kernels.partial_attention(
                    rotated_q, kv_cache, self.head_dim**-0.5, layout, self.mask, own_sinks
                )
                copy(kernels, partial.flatten(1), layout.num_tokens, partials[rank].flatten(1))
                copy(kernels, lse, layout.num_tokens, lses[rank])

            num_tokens = layouts[-1].num_tokens
            merged = kernels.merge_attention_states(partials.transpose(0, 1), lses.transpose(0, 1), num_tokens, gate)
            copy(kernels, merged, num_tokens, output)

        return step


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize(
    ("dcp_size", "dtype", "shape", "options"),
    [
        (2, torch.float32, (3, 1, 16, 16), {}),
        (4, torch.bfloat16, (32, 2, 64, 16), {"gated": True}),
        (3, torch.float16, (6, 3, 32, 32), {"kv_scales": (0.5, 2.0)}),
    ],
    ids=dtype_name,
)
def test_merged_shards_match_full_attention(backend, dcp_size, dtype, shape, options):
    num_heads, num_kv_heads, head_dim, rotary_dim = shape
    if backend == "triton" and not GPU and num_heads > 16:  # the interpreter's time grows with the heads
        num_heads //= num_kv_heads
        num_kv_heads = 1

    kernels = shared_kernels(backend, dtype)
    case = DcpAttentionCase(dcp_size, kernels, num_heads, num_kv_heads, head_dim, rotary_dim, **options)
    for slot, output in case.run(MIXED_STEPS).items():
        assert_near(output, case.expected(slot, len(output)), dtype)


@pytest.mark.parametrize("backend", ALL)
def test_prompts_shorter_than_the_dcp_size_and_a_token_whose_slot_mapping_is_0(backend):
    kernels = shared_kernels(backend)
    page_size = kernels.page_size
    case = DcpAttentionCase(4, kernels, 2, 1, 16, 16, max_model_len=4 * page_size)
    prefill_rows = [Row(slot, 0, slot + 1, slot + 1, 0) for slot in range(3)]
    decode_rows = [Row(slot, slot + 1, 1, slot + 1, 0) for slot in range(3)]

    for slot, output in case.run([prefill_rows, decode_rows]).items():
        assert_near(output, case.expected(slot, slot + 2), torch.float32)
    assert case.slot_mappings[1] == [[-1, -1, -1], [0, -1, -1], [-1, page_size, -1], [-1, -1, 2 * page_size]]


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize(
    "mask",
    [
        AttentionMask(sliding_window=2),
        AttentionMask(sliding_window=37),
        AttentionMask(causal=False),
        AttentionMask(causal=False, sliding_window=4),
    ],
    ids=str,
)
def test_sliding_windows_and_bidirectional_rows_across_shards(backend, mask):
    case = DcpAttentionCase(3, shared_kernels(backend), 4, 2, 32, 32, mask=mask, has_sinks=mask.sliding_window == 2)
    run_and_check(case, MIXED_STEPS)


@pytest.mark.parametrize("backend", [*ISAS, TRITON_ON_GPU])
@pytest.mark.parametrize(("dcp_size", "mask"), [(2, CAUSAL), (4, AttentionMask(sliding_window=600))], ids=str)
def test_a_long_request_is_right_and_keeps_its_bits_when_chunked(backend, dcp_size, mask):
    kernels = shared_kernels(backend, torch.bfloat16)
    case = DcpAttentionCase(dcp_size, kernels, 16, 2, 256, 64, gated=True, num_slots=1, max_model_len=1100, mask=mask)
    whole_rows = rows_of(0, LONG_PROMPT, range(LONG_PROMPT, 1046))
    whole = run_and_check(case, one_row_per_step(whole_rows))[0]

    # The verify rows start on every rank.
    chunked_rows = rows_of(0, LONG_PROMPT, [1, 2, 333, 512, 1014, LONG_PROMPT, 1018, 1034, 1039, 1045])
    chunked = case.run(one_row_per_step(chunked_rows), tier=512)[0]
    assert same_bits(chunked, whole)


@pytest.mark.parametrize("backend", ALL)
def test_partial_sums_are_added_in_rank_order(backend):
    kernels = shared_kernels(backend)
    magnitudes = torch.tensor([1e4, 1, 1e-4])  # so that another order would round differently
    partials = torch.randn(3, 9, 1100) * magnitudes[:, None, None]
    before = torch.randn(9, 1100)
    expected = (partials[0] + partials[1] + partials[2])[:7]

    by_token = partials.to(kernels.device).transpose(0, 1)
    num_tokens = device_count(kernels, 7)
    assert torch.equal(kernels.sum_ranks(by_token, num_tokens)[:7].cpu(), expected)

    residual = before.to(kernels.device, copy=True)
    assert kernels.sum_ranks(by_token, num_tokens, residual) is residual
    assert torch.equal(residual[:7].cpu(), before[:7] + expected)
    assert torch.equal(residual[7:].cpu(), before[7:])


@pytest.mark.parametrize("backend", ["reference", TRITON])
def test_bfloat16_parts_are_summed_in_float32_and_rounded_once(backend):
    kernels = shared_kernels(backend, torch.bfloat16)
    exact = torch.randn(4, 9, 1100)
    before = torch.randn(9, 1100)
    parts = exact.bfloat16().float()
    expected = (parts[0] + parts[1] + parts[2] + parts[3]).bfloat16()[:7]

    num_tokens = device_count(kernels, 7)
    rounded = [kernels.sum_ranks(x[:, None], num_tokens, out_dtype=torch.bfloat16) for x in exact.to(kernels.device)]
    by_token = torch.stack(rounded).transpose(0, 1)
    assert torch.equal(kernels.sum_ranks(by_token, num_tokens, out_dtype=torch.bfloat16)[:7].cpu(), expected)

    residual = kernels.sum_ranks(by_token, num_tokens, before.to(kernels.device, copy=True))
    assert torch.equal(residual[:7].cpu(), before[:7] + expected)


@pytest.mark.parametrize("backend", ALL)
def test_an_embedding_shard_gives_zeros_for_other_token_ids(backend):
    kernels = shared_kernels(backend, torch.bfloat16)
    weight, exact = random_weight(kernels, 20, 64, WeightFormat.INT4)
    vocab_start = 48
    token_ids = torch.tensor([0, 47, 48, 67, 68, 5000], dtype=torch.int32, device=kernels.device)

    embeddings = kernels.embed(weight, token_ids, device_count(kernels, 6), vocab_start)

    expected = torch.zeros(6, 64)
    expected[2:4] = exact[[0, 19]]
    assert torch.equal(embeddings.cpu(), expected)


# Without a shared buffer, ranks go through the communicator. The small one holds a few rows, so it takes many rounds.
TRANSPORTS = [("reference", 0)]
TRANSPORTS += [(isa, buffer_bytes) for isa in ISAS[:1] for buffer_bytes in (0, 1 << 20, 1 << 14)]


@pytest.mark.parametrize(("backend", "buffer_bytes"), TRANSPORTS)
def test_captured_collectives_move_the_rows_that_count(backend, buffer_bytes):
    num_ranks = 3
    max_tokens = 40
    widths = [7, 43]  # of the two tensors in each collective
    messages = torch.randn(20, num_ranks, max_tokens, num_ranks, sum(widths))  # replay, sender, row, receiver, column
    token_counts = [max_tokens, 0, 1, *torch.randint(max_tokens + 1, (17,)).tolist()]

    def run_rank(group):
        kernels = new_kernels(backend, threads=1 + group.rank % 2)
        x = torch.zeros(max_tokens, num_ranks, sum(widths))
        num_tokens = device_count(kernels, 0)
        gathered = [torch.zeros(max_tokens, num_ranks * width) for width in widths]
        scattered = [torch.zeros(max_tokens, num_ranks * width) for width in widths]

        def keep(received, targets):
            for tensor, target in zip(received, targets, strict=True):
                copy(kernels, tensor.flatten(1), num_tokens, target)

        def step():
            keep(kernels.all_gather(x[:, 0].split(widths, 1), group, num_tokens), gathered)
            keep(kernels.all_to_all(x.split(widths, 2), group, num_tokens), scattered)

        replay = kernels.capture(step)
        for message, count in zip(messages, token_counts, strict=True):
            x.copy_(message[group.rank])
            num_tokens.fill_(count)
            replay()

            for targets, receiver in ((gathered, 0), (scattered, group.rank)):
                by_sender = message[:, :count, receiver].transpose(0, 1)
                for target, expected in zip(targets, by_sender.split(widths, 2), strict=True):
                    assert torch.equal(target[:count], expected.flatten(1))

    map_on_threads(run_rank, new_thread_communicators(num_ranks, buffer_bytes))
