"""A KV cache split by position, and the other operations of a step on several ranks."""

import pytest
import torch

from longstride.kernels.layout import Layout, Row, Sequences
from longstride.kernels.ops.attention import CAUSAL, AttentionMask
from longstride.kernels.ops.drafting import ElementwiseOp
from longstride.kernels.weights import WeightFormat
from tests.backends import ALL, GPU, ISAS, TRITON_ON_GPU, new_kernels, shared_kernels
from tests.kernels.harness import assert_near, dtype_name, rows_of, same_bits
from tests.kernels.matrices import random_weight
from tests.kernels.test_attention import MIXED, Attention, check_mask
from tests.ranks import new_group, on_each


class Sharded(Attention):
    """Every rank's shard on one device. One capture a tier stores, attends and merges for them all."""

    shards = 2

    def run(self, steps, tier=None):
        kernels, stage, (kv_heads, size) = self.stage.kernels, self.stage, self.inputs[1].shape[2:]
        slots, context = stage.sequences.tokens.shape
        tier = tier or max(sum(row.length for row in rows) for rows in steps) + 3
        ranks = []
        for shard in range(self.shards):
            sequences = Sequences(slots, context, kernels.page_size, kernels.device, shard, self.shards)
            sequences.tokens.zero_()
            sequences.page_table.copy_(torch.arange(sequences.page_table.numel()).view_as(sequences.page_table).flip(1))
            cache = kernels.new_kv_cache(sequences.page_table.numel(), kv_heads, size, self.fp8)
            for part in (cache.keys, cache.values):
                part.view(torch.uint8).fill_(255)
            ranks.append((Layout(tier, 32, sequences), cache))
        q, k, v, gate = inputs = [stage.gather(x, steps[0], ranks[0][0]) for x in self.inputs]
        heads, frequencies, norms = q.shape[1], self.frequencies.to(kernels.device), self.norms()
        parts, sums = stage.poisoned(self.shards, tier, heads, size), stage.poisoned(self.shards, tier, heads)
        result = stage.poisoned(tier, heads * size)

        def step():
            for shard, (layout, cache) in enumerate(ranks):
                kernels.prepare_metadata(layout)
                turned = kernels.rope_and_cache(
                    q, k, v, norms, kernels.rope_cos_sin(frequencies, 1.1, layout), cache, layout
                )
                part, log_sum = kernels.partial_attention(turned, cache, size**-0.5, layout, self.mask)
                for source, target in ((part.flatten(1), parts[shard].flatten(1)), (log_sum, sums[shard])):
                    kernels.elementwise(ElementwiseOp.COPY, (source,), layout.num_tokens, target)
            by_token = (parts.transpose(0, 1), sums.transpose(0, 1))
            merged = kernels.merge_attention_states(*by_token, layout.num_tokens, gate if norms else None)
            kernels.elementwise(ElementwiseOp.COPY, (merged,), layout.num_tokens, result)

        for layout, _ in ranks:
            kernels.upload(layout.rows, layout.encode([]))
        replay, results, self.cells = kernels.capture(step), {}, []
        for rows in steps:
            for layout, _ in ranks:
                kernels.upload(layout.rows, layout.encode(rows))
            for buffer, x in zip(inputs, self.inputs, strict=True):
                buffer.copy_(stage.gather(x, rows, layout))
            replay()
            lengths = [row.length for row in rows]
            self.cells.append([layout.slot_mapping[: sum(lengths)].tolist() for layout, _ in ranks])
            for row, part in zip(rows, result[: sum(lengths)].cpu().clone().split(lengths), strict=True):
                results.setdefault(row.slot, []).append(part)
        return {slot: torch.cat(parts) for slot, parts in results.items()}


def sharded(shards, *arguments, **keywords):
    attention = Sharded(*arguments, **keywords)
    attention.shards = shards
    return attention


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize(
    ("shards", "dtype", "shape", "fp8"),
    [
        (2, torch.float32, (3, 1, 16, 16, False), None),
        (4, torch.bfloat16, (32, 2, 64, 16, True), None),
        (3, torch.float16, (6, 3, 32, 32, False), (0.5, 2.0)),
    ],
    ids=dtype_name,
)
def test_merged_shards_match_full_attention(backend, shards, dtype, shape, fp8):
    if backend == "triton" and not GPU and shape[0] > 16:  # the interpreter's time goes by the head
        shape = (shape[0] // shape[1], 1, *shape[2:])
    attention = sharded(shards, shared_kernels(backend, dtype), *shape, fp8=fp8)
    for slot, result in attention.run(MIXED).items():
        assert_near(result, attention.expected(slot, len(result)), dtype)


@pytest.mark.parametrize("backend", ALL)
def test_prompts_shorter_than_the_ranks_and_a_live_token_in_cell_0(backend):
    kernels = shared_kernels(backend)
    attention = sharded(4, kernels, 2, 1, 16, 16, False, context=4 * kernels.page_size)
    prompts = [Row(slot, 0, slot + 1, slot + 1, 0) for slot in range(3)]
    answers = [Row(slot, slot + 1, 1, slot + 1, 0) for slot in range(3)]
    for slot, result in attention.run([prompts, answers]).items():
        assert_near(result, attention.expected(slot, slot + 2), torch.float32)
    page = kernels.page_size
    assert attention.cells[1] == [[-1, -1, -1], [0, -1, -1], [-1, page, -1], [-1, -1, 2 * page]]


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize(
    "mask", [AttentionMask(True, 2), AttentionMask(True, 37), AttentionMask(False), AttentionMask(False, 4)], ids=str
)
def test_windows_and_rows_that_see_both_ways(backend, mask):
    check_mask(sharded(3, shared_kernels(backend), 4, 2, 32, 32, False, mask=mask), MIXED)


@pytest.mark.parametrize("backend", [*ISAS, TRITON_ON_GPU])
@pytest.mark.parametrize("shards", [2, 4])
@pytest.mark.parametrize("mask", [CAUSAL, AttentionMask(True, 600)], ids=str)
def test_a_long_request_is_right_and_keeps_its_bits(backend, shards, mask):
    attention = sharded(shards, shared_kernels(backend, torch.bfloat16), 16, 2, 256, 64, True, 1, 1100, mask)
    whole = [[row] for row in rows_of(0, 1015, [1015, *range(1016, 1046)])]
    checked = check_mask(attention, whole)
    cut = rows_of(0, 1015, [1, 2, 333, 512, 1014, 1015, 1018, 1034, 1039, 1045])  # blocks start at every offset
    assert same_bits(attention.run([[row] for row in cut], tier=512)[0], checked[0])


@pytest.mark.parametrize("backend", ALL)
def test_parts_are_added_in_the_order_of_their_ranks(backend):
    kernels = shared_kernels(backend)
    parts, stream = torch.randn(3, 9, 1100) * torch.tensor([1e4, 1, 1e-4])[:, None, None], torch.randn(9, 1100)
    live, total = torch.tensor([7], dtype=torch.int32, device=kernels.device), stream.to(kernels.device, copy=True)
    by_token, expected = parts.to(kernels.device).transpose(0, 1), (parts[0] + parts[1] + parts[2])[:7]
    assert torch.equal(kernels.sum_ranks(by_token, live)[:7].cpu(), expected)
    assert kernels.sum_ranks(by_token, live, total) is total
    assert torch.equal(total.cpu(), torch.cat([stream[:7] + expected, stream[7:]]))


@pytest.mark.parametrize("backend", ALL)
def test_a_share_of_a_table_gives_zeros_for_other_ids(backend):
    kernels = shared_kernels(backend, torch.bfloat16)
    table, exact = random_weight(kernels, 20, 64, WeightFormat.INT4)
    ids, live = (torch.tensor(x, dtype=torch.int32, device=kernels.device) for x in ([0, 47, 48, 67, 68, 5000], [6]))
    expected = torch.zeros(6, 64)
    expected[2:4] = exact[[0, 19]]
    assert torch.equal(kernels.embed(table, ids, live, 48).cpu(), expected)


@pytest.mark.parametrize(
    ("backend", "mailbox"), [("reference", 0), *((isa, size) for isa in ISAS[:1] for size in (0, 1 << 20, 1 << 14))]
)
def test_a_captured_exchange_moves_the_live_rows(backend, mailbox):
    """The smallest mailbox holds a few rows, so it takes many rounds."""
    sent = torch.randn(20, 3, 40, 3, 50)  # replay, sender, row, receiver, column
    counts = [40, 0, 1, *torch.randint(41, (17,)).tolist()]

    def rank(peers):
        kernels, x, live = (
            new_kernels(backend, threads=1 + peers.rank % 2),
            torch.zeros(40, 3, 50),
            torch.zeros(1).int(),
        )
        gathered, dealt = torch.zeros(40, 3 * 50), torch.zeros(40, 3 * 50)

        def step():
            for parts, out in (((x[:, 0, :7], x[:, 0, 7:]), gathered), ((x[..., :7], x[..., 7:]), dealt)):
                collective = kernels.all_gather if out is gathered else kernels.all_to_all
                for part, target in zip(collective(parts, peers, live), out.split([21, 129], 1), strict=True):
                    kernels.elementwise(ElementwiseOp.COPY, (part.flatten(1),), live, target)

        replay = kernels.capture(step)
        for turn, count in zip(sent, counts, strict=True):
            x.copy_(turn[peers.rank])
            live.fill_(count)
            replay()
            for out, receiver in ((gathered, 0), (dealt, peers.rank)):
                expected = turn[:, :count, receiver].transpose(0, 1)
                assert torch.equal(
                    out[:count], torch.cat([expected[..., :7].flatten(1), expected[..., 7:].flatten(1)], 1)
                )

    on_each(rank, new_group(3, mailbox))
