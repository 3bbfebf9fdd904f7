"""DeepSeek-V4's sparse attention, step by step, against formulas over whole sequences in float64."""

import math

import pytest
import torch
import torch.nn.functional as F

from longstride.kernels.layout import Row, Sequences
from longstride.kernels.ops.deepseek_v4 import CandidateBlocks, SlidingWindow
from longstride.kernels.weights import RMSNorm
from tests.backends import ALL, ISAS, TRITON_ON_GPU, shared_kernels
from tests.kernels.harness import (
    EXTRA_COLUMNS,
    OpHarness,
    SlotOutputs,
    assert_near,
    device_count,
    dtype_name,
    fill_with_nan,
    interleave,
    one_row_per_step,
    rows_of,
    same_bits,
)

MAX_DRAFTS = 3
NO_COMPRESSED_KV = None
ALL_ENTRIES = 0

# Slot 0 has draft tokens, of which one is accepted. Slot 3 is never used.
MIXED_STEPS = [
    [Row(2, 0, 21, 35, 0), Row(0, 0, 1, 1, 0)],
    [Row(0, 1, 4, 1, 0, MAX_DRAFTS), Row(1, 0, 3, 3, 0), Row(2, 21, 14, 35, 0)],
    [Row(2, 35, 1, 35, 0), Row(0, 3, 2, 1, 0), Row(1, 3, 1, 3, 0)],
]
# Four requests whose drafts are rejected at every place in a group of four, and on both sides of position 32.
REJECTING_STEPS = [
    [Row(slot, 0, 29 + slot, 29 + slot, 0) for slot in range(4)],
    [Row(slot, 29 + slot, 4, 29 + slot, 0, MAX_DRAFTS) for slot in range(4)],
    [Row(slot, 30 + slot, 4, 29 + slot, 0, MAX_DRAFTS) for slot in range(4)],
    [Row(slot, 32 + slot, 3, 29 + slot, 0) for slot in range(4)],
]
LONG_STEPS = one_row_per_step(rows_of(0, 127, [70, 127, 128, 131]))


class Case:
    """Random inputs for every position of every slot. A draft token that is later rejected gets other inputs."""

    def __init__(self, kernels, num_slots=4, max_model_len=160, head_dim=32, num_frequencies=4, ratio=4):
        self.stage = OpHarness(kernels, num_slots, max_model_len)
        self.num_slots = num_slots
        self.max_model_len = max_model_len
        self.head_dim = head_dim
        self.ratio = ratio
        self.inv_freq = 100 ** -(torch.arange(num_frequencies) / num_frequencies)
        self.norm = RMSNorm(1 + 0.3 * torch.randn(head_dim), 1e-6)
        self.pooled = self.random(head_dim)  # the input of `store_compressed_kv`
        self.fp8_scale = None
        self.interleave = 1

    def become_dcp_rank(self, rank, dcp_size):
        kernels = self.kernels
        sequences = Sequences(self.num_slots, self.max_model_len, kernels.page_size, kernels.device, rank, dcp_size)
        page_table = sequences.page_table
        page_table.copy_(torch.randperm(page_table.numel()).view_as(page_table))
        self.stage.sequences = sequences

    @property
    def kernels(self):
        return self.stage.kernels

    def random(self, *shape):
        return self.stage.random(self.num_slots, self.max_model_len, *shape)

    def device_norm(self):
        return RMSNorm(self.norm.weight.to(self.kernels.device), self.norm.eps)

    def new_window_cache(self, window_size, width, dtype):
        return self.stage.poisoned(self.num_slots, window_size + MAX_DRAFTS, width).to(dtype)

    def new_compressed_kv(self):
        compressed_kv = self.kernels.new_compressed_kv(
            self.stage.num_pages, self.ratio, self.head_dim, self.fp8_scale, self.interleave
        )
        fill_with_nan(compressed_kv.data)
        return compressed_kv

    def run_steps(self, steps, op, inputs, tier):
        """Calls op(layout, *step_inputs) for each step, and returns each slot's outputs without rejected drafts'."""
        outputs = SlotOutputs()
        for index, rows in enumerate(steps):
            layout = self.stage.layout(rows, tier)
            kept_lengths = [_kept_length(row, later_steps=steps[index + 1 :]) for row in rows]
            step_inputs = [self._gather(x, rows, kept_lengths, layout.max_tokens) for x in inputs]
            outputs.add(rows, op(layout, *step_inputs), kept_lengths)
        return outputs.by_slot()

    def _gather(self, x, rows, kept_lengths, max_tokens):
        """Returns a step's tokens. Indices are padded with a huge one; floats are a strided view padded with NaN."""
        device = self.kernels.device
        chunks = [x[row.slot, row.position : row.position + row.length].clone() for row in rows]
        if not x.is_floating_point():
            padding = x.new_full((max_tokens, *x.shape[2:]), 1 << 30)
            return torch.cat([*chunks, padding])[:max_tokens].to(device)

        for chunk, kept_length in zip(chunks, kept_lengths, strict=True):
            chunk[kept_length:] = -chunk[kept_length:].flip(-1)
        tokens = torch.cat(chunks)
        *middle, width = tokens.shape[1:]
        padded = x.new_full((max_tokens, *middle, width + EXTRA_COLUMNS), torch.nan)
        padded[: len(tokens), ..., :width] = tokens
        return padded.to(device)[..., :width]

    def rotate(self, x, positions):
        """Applies RoPE to [positions, ..., head_dim] by complex multiplication."""
        angles = torch.outer(positions.float(), self.inv_freq).double()
        pairs = x.double().unflatten(-1, (-1, 2)).clone(memory_format=torch.contiguous_format)
        pairs = torch.view_as_complex(pairs)
        pairs.movedim(0, -2)[..., -len(self.inv_freq) :] *= torch.exp(1j * angles)
        return torch.view_as_real(pairs).flatten(-2)

    def normalize(self, x):
        return F.rms_norm(x.double(), [self.head_dim], self.norm.weight.double(), self.norm.eps)

    def expected_entries(self, slot, length):
        """Returns a slot's compressed KV, and the [token, entry] mask of the entries that each token sees."""
        positions = torch.arange(length)
        group_ends = positions[self.ratio - 1 :: self.ratio]
        group_starts = group_ends + 1 - self.ratio
        entries = self.rotate(self.normalize(self.pooled[slot, group_ends]), group_starts)
        if self.fp8_scale:
            entries = (entries / self.fp8_scale).to(torch.float8_e4m3fn).double() * self.fp8_scale
        return entries, group_ends <= positions[:, None]


def _kept_length(row, later_steps):
    """Returns how many of a row's tokens the slot's next row does not overwrite."""
    for rows in later_steps:
        for later_row in rows:
            if later_row.slot == row.slot:
                return later_row.position - row.position
    return row.length


class CompressorCase(Case):
    def __init__(self, kernels, overlap, **options):
        super().__init__(kernels, **options)
        self.overlap = overlap
        self.groups_per_entry = 2 if overlap else 1
        num_values = self.groups_per_entry * self.head_dim
        self.x = 2 * self.random(2 * num_values)
        self.position_bias = torch.randn(self.ratio, num_values)

    def run(self, steps, tier=None):
        kernels = self.kernels
        num_earlier_tokens = self.groups_per_entry * self.ratio - 1
        window_cache = self.new_window_cache(num_earlier_tokens, self.x.shape[2], torch.float32)
        position_bias = self.position_bias.to(kernels.device)

        def compress(layout, x):
            pooled = kernels.compress_kv(x, window_cache, position_bias, self.head_dim, layout)
            kernels.write_window_cache(x, window_cache, layout)
            return pooled

        return self.run_steps(steps, compress, [self.x], tier)

    def check(self, slot, output):
        length = len(output)
        groups = self.x[slot, : length - length % self.ratio].double().unflatten(0, (-1, self.ratio))
        values, scores = groups.chunk(2, dim=2)
        scores = scores + self.position_bias
        if self.overlap:
            values = self._with_previous_group(values, fill=0)
            scores = self._with_previous_group(scores, fill=-torch.inf)

        expected = torch.zeros(length, self.head_dim, dtype=torch.float64)
        expected[self.ratio - 1 :: self.ratio] = (values * scores.softmax(1)).sum(1)
        assert_near(output, expected, torch.float32)

    def _with_previous_group(self, groups, fill):
        """Gives each group the first halves of the group before it, followed by its own second halves."""
        first_halves, second_halves = groups.chunk(2, dim=2)
        shifted = F.pad(first_halves, (0, 0, 0, 0, 1, 0), value=fill)[:-1]
        return torch.cat([shifted, second_halves], dim=1)


class SparseMlaCase(Case):
    """Inputs of `sparse_mla`. `top_k` is a number of random entries for each token, ALL_ENTRIES or NO_COMPRESSED_KV."""

    def __init__(self, kernels, num_heads, top_k, q_norm_eps=1e-6, window_size=8, bidirectional=False, **options):
        super().__init__(kernels, **options)
        self.has_compressed_kv = top_k is not NO_COMPRESSED_KV
        self.is_sparse = self.has_compressed_kv and top_k != ALL_ENTRIES
        self.q_norm_eps = q_norm_eps
        self.window_size = window_size
        self.bidirectional = bidirectional
        self.q = self.random(num_heads, self.head_dim)
        self.kv = self.random(self.head_dim)
        self.sinks = 2 * torch.randn(num_heads)
        self.topk_indices = self._random_topk_indices(top_k or 0)

    def _random_topk_indices(self, top_k):
        num_entries = self.max_model_len // self.ratio + top_k
        num_visible = (torch.arange(self.max_model_len)[:, None] + 1) // self.ratio
        is_visible = torch.arange(num_entries) < num_visible
        priorities = torch.rand(self.num_slots, self.max_model_len, num_entries) + is_visible
        indices = priorities.topk(max(top_k, 1)).indices.sort().values
        return indices.where(indices < num_visible, -1).int()

    def run(self, steps, tier=None):
        kernels = self.kernels
        norm = self.device_norm()
        inv_freq = self.inv_freq.to(kernels.device)
        sinks = self.sinks.to(kernels.device)
        window_cache = self.new_window_cache(self.window_size, self.head_dim, kernels.activation_dtype)
        window = SlidingWindow(window_cache, self.window_size, self.bidirectional)
        self.compressed_kv = self.new_compressed_kv() if self.has_compressed_kv else None

        def attend(layout, q, kv, pooled, topk_indices):
            cos_sin = kernels.rope_cos_sin(inv_freq, 1.0, layout)
            kv = kernels.rms_norm_rope(kv, norm, cos_sin, layout.num_tokens)
            if self.has_compressed_kv:
                kernels.store_compressed_kv(pooled, norm, inv_freq, self.compressed_kv, layout)

            topk_indices = topk_indices if self.is_sparse else None
            queries = kernels.prepare_queries(q, self.q_norm_eps, cos_sin, layout.num_tokens)
            arguments = (queries, cos_sin, kv, window, sinks, layout, self.compressed_kv, topk_indices)
            if layout.sequences.dcp_size == 1:
                output = kernels.sparse_mla(*arguments)
            else:
                partial, lse = kernels.partial_sparse_mla(*arguments)
                output = torch.cat([partial, lse[..., None]], dim=2)
            kernels.write_window_cache(kv, window_cache, layout)
            return output

        inputs = [self.q.to(kernels.activation_dtype), self.kv, self.pooled, self.topk_indices]
        return self.run_steps(steps, attend, inputs, tier)

    def check(self, slot, output, visible=None):
        """`visible` is the [query, key] mask of the window, by default the causal one."""
        length = len(output)
        positions = torch.arange(length)
        q = self.q[slot, :length].double()
        if self.q_norm_eps is not None:
            q = F.rms_norm(q, [self.head_dim], eps=self.q_norm_eps)
        q = self.rotate(q, positions)
        kv = self.rotate(self.normalize(self.kv[slot, :length]), positions)
        if visible is None:
            visible = torch.ones(length, length).tril().triu(1 - self.window_size).bool()

        if self.has_compressed_kv:
            entries, visible_entries = self.expected_entries(slot, length)
            if self.is_sparse:
                visible_entries = (self.topk_indices[slot, :length, :, None] == torch.arange(len(entries))).any(1)
            kv = torch.cat([kv, entries])
            visible = torch.cat([visible, visible_entries], dim=1)

        weights = (q @ kv.T / self.head_dim**0.5).exp() * visible[:, None]
        weights /= weights.sum(2, keepdim=True) + self.sinks.double().exp()[:, None]
        assert_near(output, self.rotate(weights @ kv, -positions), self.kernels.dtype)


class IndexerCase(Case):
    """Inputs of `indexer_top_k`.

    With `integer_scores`, inputs are small integers, so scores are exact and often tie, at zeros of both signs too.
    With `candidates`, an output row holds the top-k indices, the chosen blocks, and the top-k indices within those
    blocks for the negated queries.
    """

    def __init__(self, kernels, num_heads, top_k, candidates=None, integer_scores=True, **options):
        super().__init__(kernels, **options)
        self.top_k = top_k
        self.candidates = candidates
        self.q = self.random(num_heads, self.head_dim)
        self.head_weights = self.random(num_heads)
        if integer_scores:
            self.q = (self.q / 2).round()
            self.head_weights = self.head_weights.round()
            self.pooled = self.pooled.sign()
            self.norm = RMSNorm(torch.ones(self.head_dim), 0.0)
            self.inv_freq = torch.zeros_like(self.inv_freq)

    def run(self, steps, tier=None):
        kernels = self.kernels
        compressed_k = self.new_compressed_kv()
        norm = self.device_norm()
        inv_freq = self.inv_freq.to(kernels.device)

        def select(layout, q, head_weights, pooled):
            cos_sin = kernels.rope_cos_sin(inv_freq, 1.0, layout)
            kernels.store_compressed_kv(pooled, norm, inv_freq, compressed_k, layout)
            arguments = (head_weights, cos_sin, compressed_k, self.top_k, layout)
            queries = kernels.prepare_queries(q, None, cos_sin, layout.num_tokens)
            indices, chosen = kernels.indexer_top_k(queries, *arguments, self.candidates)
            if chosen is None:
                return indices
            if layout.sequences.dcp_size > 1:
                return torch.cat([indices, chosen.indices], dim=1)

            negated_queries = kernels.prepare_queries(-q, None, cos_sin, layout.num_tokens)
            indices_within, passed_on = kernels.indexer_top_k(negated_queries, *arguments, chosen)
            return torch.cat([indices, passed_on.indices, indices_within], dim=1)

        inputs = [self.q.to(kernels.activation_dtype), self.head_weights, self.pooled]
        return self.run_steps(steps, select, inputs, tier)

    def check(self, slot, output):
        q = self.q[slot, : len(output)]
        expected = []
        for scores, negated_scores in zip(self._scores(slot, q), self._scores(slot, -q), strict=True):
            row = _top_k_keys(dict(enumerate(scores)), self.top_k)
            if self.candidates:
                blocks = self._expected_blocks(scores)
                is_chosen = set(blocks)
                block_size = self.candidates.block_size
                within = {
                    entry: score for entry, score in enumerate(negated_scores) if entry // block_size in is_chosen
                }
                row += blocks + _top_k_keys(within, self.top_k)
            expected.append(row)
        assert torch.equal(output, torch.tensor(expected, dtype=torch.int32))

    def _scores(self, slot, q):
        """Returns, for each token, the scores of the entries that it sees."""
        length = len(q)
        k, visible = self.expected_entries(slot, length)
        logits = self.rotate(q, torch.arange(length)) @ k.T
        scores = torch.einsum("th,the->te", self.head_weights[slot, :length].double(), logits.clamp_min(0))
        return [row[mask].tolist() for row, mask in zip(scores, visible, strict=True)]

    def _expected_blocks(self, scores):
        block_size = self.candidates.block_size
        block_scores = [max(scores[start : start + block_size]) for start in range(0, len(scores), block_size)]
        if block_scores:
            block_scores[-1] = math.inf
        return _top_k_keys(dict(enumerate(block_scores)), self.candidates.num_blocks)


def _top_k_keys(scores, k):
    """Returns the keys of the k best scores, ascending and padded with -1. A tie goes to the lowest key."""
    ranked = sorted(scores, key=lambda key: (-scores[key], key))
    best = sorted(ranked[:k])
    return best + [-1] * (k - len(best))


def run_and_check(case, steps):
    """Runs the steps, checks every slot's outputs, and returns them."""
    outputs = case.run(steps)
    for slot, output in outputs.items():
        case.check(slot, output)
    return outputs


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize(
    ("ratio", "overlap", "head_dim", "steps"),
    [
        (4, True, 48, MIXED_STEPS),
        (4, True, 16, REJECTING_STEPS),
        (32, False, 16, REJECTING_STEPS),
        (128, False, 32, LONG_STEPS),
        (2, False, 32, MIXED_STEPS),
    ],
)
def test_compress_kv_pools_each_group_channel_by_channel(backend, ratio, overlap, head_dim, steps):
    run_and_check(CompressorCase(shared_kernels(backend), overlap, ratio=ratio, head_dim=head_dim), steps)


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize(
    ("dtype", "num_heads", "top_k", "options", "steps"),
    [
        (torch.float32, 3, NO_COMPRESSED_KV, {"head_dim": 16, "num_frequencies": 8}, MIXED_STEPS),
        (torch.float32, 2, 4, {}, REJECTING_STEPS),
        (torch.float32, 1, ALL_ENTRIES, {"ratio": 128, "head_dim": 16}, LONG_STEPS),
        (
            torch.bfloat16,
            5,
            ALL_ENTRIES,
            {"ratio": 1, "q_norm_eps": None, "head_dim": 80, "num_frequencies": 10},
            MIXED_STEPS,
        ),
        (torch.float16, 18, 7, {"ratio": 3, "window_size": 20}, MIXED_STEPS),
    ],
    ids=dtype_name,
)
def test_attention_covers_the_window_the_compressed_kv_and_the_sink(backend, dtype, num_heads, top_k, options, steps):
    case = SparseMlaCase(shared_kernels(backend, dtype), num_heads, top_k, **options)
    run_and_check(case, steps)

    if case.has_compressed_kv and steps is not REJECTING_STEPS:
        unused_pages = case.stage.sequences.page_table[3].long()
        assert case.compressed_kv.data[unused_pages].isnan().all()


@pytest.mark.parametrize("backend", ALL)
def test_a_bidirectional_window_sees_all_of_its_row(backend):
    case = SparseMlaCase(shared_kernels(backend), 2, NO_COMPRESSED_KV, bidirectional=True)
    outputs = case.run(MIXED_STEPS)
    all_rows = [row for rows in MIXED_STEPS for row in rows]

    for slot in (1, 2):  # slot 0's tokens see draft tokens that are later replaced
        length = len(outputs[slot])
        visible = torch.zeros(length, length, dtype=torch.bool)
        for row in all_rows:
            if row.slot == slot:
                end = row.position + row.length
                visible[row.position : end, max(0, row.position - case.window_size) : end] = True
        case.check(slot, outputs[slot], visible)


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize(
    ("dtype", "options", "steps"),
    [
        (torch.float32, {"num_heads": 1, "top_k": 4, "head_dim": 16}, REJECTING_STEPS),
        (torch.bfloat16, {"num_heads": 3, "top_k": 5, "ratio": 1, "candidates": CandidateBlocks(4, 3)}, MIXED_STEPS),
        (torch.float16, {"num_heads": 17, "top_k": 8, "ratio": 2, "candidates": CandidateBlocks(2, 3)}, MIXED_STEPS),
    ],
    ids=dtype_name,
)
def test_the_indexer_selects_the_best_entries_and_a_tie_goes_to_the_lowest(backend, dtype, options, steps):
    run_and_check(IndexerCase(shared_kernels(backend, dtype), **options), steps)


@pytest.mark.parametrize("backend", ALL)
def test_the_indexer_applies_rope_to_queries_and_keys(backend):
    case = IndexerCase(shared_kernels(backend), num_heads=4, top_k=4, integer_scores=False, ratio=2, num_frequencies=12)
    run_and_check(case, MIXED_STEPS)


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=dtype_name)
def test_attention_and_the_indexer_read_an_fp8_cache(backend, dtype):
    kernels = shared_kernels(backend, dtype)
    for case in (SparseMlaCase(kernels, num_heads=2, top_k=4, ratio=2), IndexerCase(kernels, num_heads=2, top_k=4)):
        case.fp8_scale = 2.0**-5
        run_and_check(case, MIXED_STEPS[:2])


def run_on_each_rank(case, steps, dcp_size):
    """Returns each slot's outputs as [tokens, ranks, ...]."""
    outputs_by_rank = []
    for rank in range(dcp_size):
        case.become_dcp_rank(rank, dcp_size)
        outputs_by_rank.append(case.run(steps))
    return {slot: torch.stack([outputs[slot] for outputs in outputs_by_rank], 1) for slot in outputs_by_rank[0]}


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize(
    ("dtype", "ratio", "steps"), [(torch.float32, 3, LONG_STEPS), (torch.bfloat16, 4, MIXED_STEPS)], ids=dtype_name
)
def test_the_ranks_partial_attention_merges_into_the_whole(backend, dtype, ratio, steps):
    kernels = shared_kernels(backend, dtype)
    case = SparseMlaCase(kernels, num_heads=2, top_k=ALL_ENTRIES, ratio=ratio, head_dim=16)

    for slot, output in run_on_each_rank(case, steps, dcp_size=2).items():
        output = output.to(kernels.device)
        partials = output[..., :-1].contiguous()
        lse = output[..., -1].contiguous()
        case.check(slot, kernels.merge_attention_states(partials, lse, device_count(kernels, len(output))))


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize(("dcp_size", "interleave"), [(2, 1), (3, 2)])
def test_the_ranks_select_what_one_rank_would_even_among_ties(backend, dcp_size, interleave):
    kernels = shared_kernels(backend, torch.bfloat16)
    top_k = 5
    num_blocks = 3
    case = IndexerCase(kernels, 2, top_k, CandidateBlocks(interleave, num_blocks), ratio=2, head_dim=16)
    steps = one_row_per_step(rows_of(0, 134, [134, 137]))
    expected = run_and_check(case, steps)[0]

    def merge(best, items_per_turn):
        """Returns the items that all ranks keep, as one rank would list them."""
        best = best.contiguous().to(kernels.device)
        items = []
        for rank in range(dcp_size):
            own = kernels.merge_top_k(best, rank, items_per_turn, device_count(kernels, len(best))).cpu()
            item = (own // items_per_turn * dcp_size + rank) * items_per_turn + own % items_per_turn
            items.append(item.where(own >= 0, -1))
        return [sorted(item for item in row if item >= 0) for row in torch.cat(items, 1).tolist()]

    def without_padding(lists):
        return [row[row >= 0].tolist() for row in lists]

    case.interleave = interleave
    best = run_on_each_rank(case, steps, dcp_size)[0]
    assert merge(best[..., : 2 * top_k], interleave) == without_padding(expected[:, :top_k])
    assert merge(best[..., 2 * top_k :], 1) == without_padding(expected[:, top_k : top_k + num_blocks])


def assert_valid_selection(selected, allowed):
    """Asserts that as many distinct allowed indices as fit were selected, ascending and padded with -1."""
    valid = sorted(set(selected) & set(allowed))
    assert len(valid) == min(len(selected), len(allowed))
    assert selected == valid + [-1] * (len(selected) - len(valid))


@pytest.mark.parametrize("backend", ALL)
def test_the_indexer_gives_valid_indices_even_from_nan(backend):
    case = IndexerCase(shared_kernels(backend), num_heads=2, top_k=4, candidates=CandidateBlocks(2, 3), ratio=1)
    case.q[:, ::2] = torch.nan
    case.head_weights[:, ::3] = -torch.nan
    case.head_weights[:, 1::6] = -torch.inf
    case.pooled[:, 5::4] = torch.nan

    output = case.run([[Row(0, 0, 20, 20, 0)]])[0]

    for num_visible, row in enumerate(output.tolist(), start=1):
        blocks = row[4:7]
        assert_valid_selection(row[:4], range(num_visible))
        assert_valid_selection(blocks, range(math.ceil(num_visible / 2)))
        assert_valid_selection(row[7:], [entry for entry in range(num_visible) if entry // 2 in blocks])


REAL_SIZES = {"head_dim": 512, "num_frequencies": 32, "window_size": 128}
LONG_CASES = {
    "compressor": (CompressorCase, torch.float32, {"overlap": True, "head_dim": 128}),
    "sparse": (SparseMlaCase, torch.bfloat16, dict(num_heads=35, top_k=150, ratio=2, **REAL_SIZES)),
    "few-heads": (SparseMlaCase, torch.float16, {"num_heads": 2, "top_k": ALL_ENTRIES, "ratio": 1, "head_dim": 48}),
    "indexer": (
        IndexerCase,
        torch.float32,
        {"num_heads": 32, "top_k": 100, "ratio": 1, "candidates": CandidateBlocks(8, 20), "head_dim": 128},
    ),
    "rounded-indexer": (
        IndexerCase,
        torch.bfloat16,
        {"num_heads": 5, "top_k": 70, "ratio": 2, "integer_scores": False, "candidates": CandidateBlocks(3, 40)},
    ),
}


@pytest.mark.parametrize("backend", [*ISAS, TRITON_ON_GPU])
@pytest.mark.parametrize("name", LONG_CASES)
def test_a_long_request_is_right_and_keeps_its_bits_when_chunked_and_batched(backend, name):
    case_class, dtype, options = LONG_CASES[name]
    case = case_class(shared_kernels(backend, dtype), num_slots=2, max_model_len=420, **options)
    alone = case.run(one_row_per_step(rows_of(1, 390, range(390, 401))))[1]
    if name != "rounded-indexer":  # whose rounding may order near ties otherwise than float64 does
        case.check(1, alone)

    # Where prefill and decode agree, the second run also takes the decoded tokens as part of the prompt.
    prompt_length = 400 if case.kernels.prefill_matches_decode else 390
    chunked_rows = rows_of(1, prompt_length, [1, 133, 256, 389, 390, 393, 399, 400])
    other_rows = rows_of(0, 40, [7, 40, 41, 42, 50, 51, 52, 53])
    if backend in ISAS:
        case.stage.kernels = shared_kernels(backend, dtype, 3)  # another number of threads
    batched = case.run(interleave(chunked_rows, other_rows), tier=256)[1]
    assert same_bits(batched, alone)
