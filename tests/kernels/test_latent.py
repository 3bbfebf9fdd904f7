"""Latent attention, step by step, against formulas over whole sequences in float64."""

import pytest
import torch
import torch.nn.functional as F

from longstride.kernels.layout import Row
from longstride.kernels.ops.deepseek_v4 import CandidateBlocks, SlidingWindow
from longstride.kernels.weights import RMSNorm
from tests.backends import ALL, ISAS, TRITON_ON_GPU, shared_kernels
from tests.kernels.harness import DTYPES, Stage, assert_near, dtype_name, rows_of, same_bits

DRAFTS = 3
MIXED = [
    [Row(2, 0, 21, 35, 0), Row(0, 0, 1, 1, 0)],
    [Row(0, 1, 4, 1, 0, DRAFTS), Row(1, 0, 3, 3, 0), Row(2, 21, 14, 35, 0)],
    [Row(2, 35, 1, 35, 0), Row(0, 3, 2, 1, 0), Row(1, 3, 1, 3, 0)],
]
# Four requests whose drafts are rejected at every place in a group of four, and on both sides of position 32.
REJECTED = [
    [Row(slot, 0, 29 + slot, 29 + slot, 0) for slot in range(4)],
    [Row(slot, 29 + slot, 4, 29 + slot, 0, DRAFTS) for slot in range(4)],
    [Row(slot, 30 + slot, 4, 29 + slot, 0, DRAFTS) for slot in range(4)],
    [Row(slot, 32 + slot, 3, 29 + slot, 0) for slot in range(4)],
]
LONG = [[row] for row in rows_of(0, 127, [70, 127, 128, 131])]


class Case:
    """Inputs for every position of every slot. A draft that the slot's next row overwrites gets other inputs."""

    def __init__(self, kernels, slots=4, context=160, size=32, turned=4, ratio=4):
        self.kernels, self.size, self.ratio = kernels, size, ratio
        self.stage = Stage(kernels, slots, context)
        self.frequencies = 100 ** -(torch.arange(turned) / turned)
        self.norm = RMSNorm(1 + 0.3 * torch.randn(size), 1e-6)
        self.groups = self.random(size)  # what `store_compressed_kv` takes

    def random(self, *shape):
        return self.stage.random(self.stage.sequences.slots, self.stage.sequences.max_model_len, *shape)

    def put(self, x):
        return RMSNorm(self.put(x.weight), x.eps) if isinstance(x, RMSNorm) else x.to(self.kernels.device)

    def ring(self, reach, width, dtype):
        return self.stage.poisoned(self.stage.sequences.slots, reach + DRAFTS, width).to(dtype)

    def new_compressed_kv(self):
        entries = self.kernels.new_compressed_kv(self.stage.pages, self.ratio, self.size)
        entries.data.view(torch.uint8).fill_(255)  # NaN in every type
        return entries

    def play(self, steps, operation, inputs, tier=None):
        """Calls operation(layout, *step_inputs) for each step, and returns each slot's lasting results."""
        results = {}
        for index, rows in enumerate(steps):
            layout, kept = self.stage.layout(rows, tier), []
            for row in rows:
                later = [other.position for step in steps[index + 1 :] for other in step if other.slot == row.slot]
                kept.append(later[0] - row.position if later else row.length)
            result = operation(layout, *(self.gather(x, rows, kept, layout.max_tokens) for x in inputs))
            parts = result.cpu()[: int(layout.num_tokens)].split([row.length for row in rows])
            for row, part, count in zip(rows, parts, kept, strict=True):
                results.setdefault(row.slot, []).append(part[:count])
        return {slot: torch.cat(parts) for slot, parts in results.items()}

    def gather(self, x, rows, kept, tokens):
        """Floats come as a strided view."""
        parts = [x[row.slot, row.position : row.position + row.length].clone() for row in rows]
        if not x.is_floating_point():
            return self.put(torch.cat([*parts, x.new_full((tokens, *x.shape[2:]), 1 << 30)])[:tokens])
        for part, count in zip(parts, kept, strict=True):
            part[count:] = -part[count:].flip(-1)
        step = x.new_full((tokens, *x.shape[2:-1], x.shape[-1] + 16), torch.nan)
        step[: sum(map(len, parts)), ..., :-16] = torch.cat(parts)
        return self.put(step)[..., :-16]

    def turned(self, x, positions, sign=1):
        """[positions, ..., size], by complex multiplication."""
        angles = torch.outer(positions.float(), self.frequencies).double()
        pairs = torch.view_as_complex(x.double().unflatten(-1, (-1, 2)).clone(memory_format=torch.contiguous_format))
        pairs.movedim(0, -2)[..., -len(self.frequencies) :] *= torch.exp(sign * 1j * angles)
        return torch.view_as_real(pairs).flatten(-2)

    def normalized(self, x):
        return F.rms_norm(x.double(), x.shape[-1:], self.norm.weight.double(), self.norm.eps)

    def entries_of(self, slot, length):
        """The entries, and which of them each token sees."""
        ends = torch.arange(length)[self.ratio - 1 :: self.ratio]
        entries = self.turned(self.normalized(self.groups[slot, :length])[ends], ends + 1 - self.ratio)
        return entries, ends <= torch.arange(length)[:, None]


class Pooling(Case):
    def __init__(self, kernels, halves, **options):
        super().__init__(kernels, **options)
        self.x, self.bias = 2 * self.random(2 * halves * self.size), torch.randn(self.ratio, halves * self.size)

    def run(self, steps, tier=None):
        ring = self.ring(self.bias.numel() // self.size - 1, self.x.shape[2], torch.float32)

        def operation(layout, x):
            result = self.kernels.compress_kv(x, ring, self.put(self.bias), self.size, layout)
            self.kernels.write_window_cache(x, ring, layout)
            return result

        return self.play(steps, operation, [self.x], tier)

    def expected(self, slot, length):
        whole = self.x[slot, : length - length % self.ratio].double()
        values, scores = whole.unflatten(0, (-1, self.ratio)).chunk(2, dim=2)
        scores = scores + self.bias
        if values.shape[2] > self.size:
            values, scores = (
                torch.cat([F.pad(x[..., : self.size], (0, 0, 0, 0, 1, 0), value=fill)[:-1], x[..., self.size :]], dim=1)
                for x, fill in ((values, 0), (scores, -torch.inf))
            )
        result = torch.zeros(length, self.size, dtype=torch.float64)
        result[self.ratio - 1 :: self.ratio] = (values * scores.softmax(1)).sum(1)
        return result


class Attention(Case):
    """`top` is None without entries, and 0 for all of them."""

    def __init__(self, kernels, heads, top, eps=1e-6, span=8, block=False, **options):
        super().__init__(kernels, **options)
        self.top, self.eps, self.span, self.block = top, eps, span, block
        self.q, self.x, self.sinks = self.random(heads, self.size), self.random(self.size), 2 * torch.randn(heads)
        context = self.x.shape[1]
        luck = torch.rand(len(self.x), context, context // self.ratio + (top or 0))
        seen = (torch.arange(context)[:, None] + 1) // self.ratio
        picks = (luck + (torch.arange(luck.shape[2]) < seen)).topk(top or 1).indices.sort().values
        self.picks = picks.where(picks < seen, -1).int()

    def run(self, steps, tier=None):
        kernels, norm, frequencies = self.kernels, self.put(self.norm), self.put(self.frequencies)
        window = SlidingWindow(self.ring(self.span, self.size, kernels.activation_dtype), self.span, self.block)
        self.entries = entries = None if self.top is None else self.new_compressed_kv()

        def operation(layout, q, x, groups, picks):
            rotary = kernels.rope_cos_sin(frequencies, 1.0, layout)
            keys = kernels.rms_norm_rope(x, norm, rotary, layout.num_tokens)
            if entries:
                kernels.store_compressed_kv(groups, norm, frequencies, entries, layout)
            sinks, picks = self.put(self.sinks), picks if self.top else None
            result = kernels.sparse_mla(q, self.eps, rotary, keys, window, sinks, layout, entries, picks)
            kernels.write_window_cache(keys, window.cache, layout)
            return result

        return self.play(steps, operation, [self.q.to(kernels.activation_dtype), self.x, self.groups, self.picks], tier)

    def expected(self, slot, length, visible=None):
        positions, q = torch.arange(length), self.q[slot, :length].double()
        q = self.turned(q if self.eps is None else F.rms_norm(q, q.shape[-1:], eps=self.eps), positions)
        keys = self.turned(self.normalized(self.x[slot, :length]), positions)
        if visible is None:
            visible = torch.ones(length, length).tril().triu(1 - self.span).bool()
        if self.top is not None:
            entries, seen = self.entries_of(slot, length)
            if self.top:
                seen = (self.picks[slot, :length, :, None] == torch.arange(len(entries))).any(1)
            keys, visible = torch.cat([keys, entries]), torch.cat([visible, seen], dim=1)
        shares = (q @ keys.T / self.size**0.5).exp() * visible[:, None]
        shares /= shares.sum(2, keepdim=True) + self.sinks.double().exp()[:, None]
        return self.turned(shares @ keys, positions, -1)


class Indexer(Case):
    """With `whole`, all numbers are small integers, so that scores are exact and often tie, at zeros of both signs too.

    With `blocks`, a result holds the picks, the listed blocks, and the picks among those by the opposite queries.
    """

    def __init__(self, kernels, heads, top, blocks=None, whole=True, **options):
        super().__init__(kernels, **options)
        self.top, self.blocks = top, blocks
        self.q, self.weights = self.random(heads, self.size), self.random(heads)
        if whole:
            self.q, self.weights, self.groups = (self.q / 2).round(), self.weights.round(), self.groups.sign()
            self.norm, self.frequencies = RMSNorm(torch.ones(self.size), 0.0), 0 * self.frequencies

    def run(self, steps, tier=None):
        kernels, keys, frequencies = self.kernels, self.new_compressed_kv(), self.put(self.frequencies)

        def operation(layout, q, weights, groups):
            rotary = kernels.rope_cos_sin(frequencies, 1.0, layout)
            kernels.store_compressed_kv(groups, self.put(self.norm), frequencies, keys, layout)
            picks, blocks = kernels.indexer_top_k(q, weights, rotary, keys, self.top, layout, self.blocks)
            if blocks is None:
                return picks
            among, again = kernels.indexer_top_k(-q, weights, rotary, keys, self.top, layout, blocks)
            return torch.cat([picks, again.listed, among], dim=1)

        return self.play(steps, operation, [self.q.to(kernels.activation_dtype), self.weights, self.groups], tier)

    def scores(self, slot, length, sign=1):
        """For each token, a list."""
        keys, seen = self.entries_of(slot, length)
        products = self.turned(sign * self.q[slot, :length], torch.arange(length)) @ keys.T
        scores = torch.einsum("th,the->te", self.weights[slot, :length].double(), products.clamp_min(0))
        return [row[mask].tolist() for row, mask in zip(scores, seen, strict=True)]

    def expected(self, slot, length):
        def best(scores, count):
            return [*sorted(sorted(scores, key=lambda i: (-scores[i], i))[:count]), *[-1] * count][:count]

        rows = []
        for scores, opposite in zip(self.scores(slot, length), self.scores(slot, length, -1), strict=True):
            rows.append(best(dict(enumerate(scores)), self.top))
            if self.blocks:
                size = self.blocks.size
                peaks = {i // size: max(scores[i : i + size]) for i in range(0, len(scores), size)}
                listed = best(peaks | {max(peaks): torch.inf} if peaks else {}, self.blocks.count)
                inside = set(listed)
                rows[-1] += listed + best({i: s for i, s in enumerate(opposite) if i // size in inside}, self.top)
        return torch.tensor(rows, dtype=torch.int32)


def check(case, steps):
    results = case.run(steps)
    for slot, result in results.items():
        expected = case.expected(slot, len(result))
        if isinstance(case, Indexer):
            assert torch.equal(result, expected)
        else:
            assert_near(result, expected, torch.float32 if isinstance(case, Pooling) else case.kernels.dtype)
    return results


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize(
    ("ratio", "halves", "size", "steps"),
    [(4, 2, 48, MIXED), (4, 2, 16, REJECTED), (32, 1, 16, REJECTED), (128, 1, 32, LONG), (2, 1, 32, MIXED)],
)
def test_a_group_is_pooled_channel_by_channel(backend, ratio, halves, size, steps):
    check(Pooling(shared_kernels(backend), halves, ratio=ratio, size=size), steps)


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize(
    ("dtype", "options", "steps"),
    [
        (torch.float32, {"heads": 3, "top": None, "size": 16, "turned": 8}, MIXED),
        (torch.float32, {"heads": 2, "top": 4}, REJECTED),
        (torch.float32, {"heads": 1, "top": 0, "ratio": 128, "size": 16}, LONG),
        (torch.bfloat16, {"heads": 5, "top": 0, "ratio": 1, "eps": None, "size": 80, "turned": 10}, MIXED),
        (torch.float16, {"heads": 18, "top": 7, "ratio": 3, "span": 20}, MIXED),
    ],
    ids=dtype_name,
)
def test_attention_covers_the_window_the_entries_and_the_sink(backend, dtype, options, steps):
    attention = Attention(shared_kernels(backend, dtype), **options)
    check(attention, steps)
    if attention.entries and steps is not REJECTED:
        assert attention.entries.data[attention.stage.sequences.page_table[3].long()].isnan().all()


@pytest.mark.parametrize("backend", ALL)
def test_a_block_sees_all_of_its_row(backend):
    attention = Attention(shared_kernels(backend), 2, None, block=True)
    for slot, result in attention.run(MIXED).items():
        visible = torch.zeros(len(result), len(result), dtype=torch.bool)
        for row in (row for rows in MIXED for row in rows if row.slot == slot):
            visible[row.position :] = False
            visible[row.position :, max(0, row.position - attention.span) : row.position + row.length] = True
        if slot:  # the other's drafts are seen, and then replaced
            assert_near(result, attention.expected(slot, len(result), visible), torch.float32)


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize(
    ("dtype", "options", "steps"),
    [
        (torch.float32, {"heads": 1, "top": 4, "size": 16}, REJECTED),
        (torch.bfloat16, {"heads": 3, "top": 5, "ratio": 1, "blocks": CandidateBlocks(4, 3)}, MIXED),
        (torch.float16, {"heads": 17, "top": 8, "ratio": 2, "blocks": CandidateBlocks(2, 3)}, MIXED),
    ],
    ids=dtype_name,
)
def test_the_best_entries_are_picked_and_a_tie_goes_to_the_lowest(backend, dtype, options, steps):
    check(Indexer(shared_kernels(backend, dtype), **options), steps)


@pytest.mark.parametrize("backend", ALL)
def test_the_indexer_turns_queries_and_keys(backend):
    indexer = Indexer(shared_kernels(backend), 4, 4, whole=False, ratio=2, turned=12)
    check(indexer, MIXED)


@pytest.mark.parametrize("backend", ALL)
def test_picks_are_valid_even_from_nan(backend):
    indexer = Indexer(shared_kernels(backend), 2, 4, CandidateBlocks(2, 3), ratio=1)
    indexer.q[:, ::2], indexer.weights[:, ::3], indexer.groups[:, 5::4] = torch.nan, -torch.nan, torch.nan
    indexer.weights[:, 1::6] = -torch.inf
    for seen, row in enumerate(indexer.run([[Row(0, 0, 20, 20, 0)]])[0].tolist(), 1):
        inside = [entry for entry in range(seen) if entry // 2 in row[4:7]]
        for found, allowed in ((row[:4], range(seen)), (row[4:7], range(-(-seen // 2))), (row[7:], inside)):
            valid = sorted(set(found) & set(allowed))
            assert len(valid) == min(len(found), len(allowed)) and found == valid + [-1] * (len(found) - len(valid))


WIDE = {"size": 512, "turned": 32, "span": 128}
CASES = {
    "pooling": (Pooling, {"halves": 2, "size": 128}),
    "picks": (Attention, {"heads": 35, "top": 150, "ratio": 2, **WIDE}),
    "few heads": (Attention, {"heads": 2, "top": 0, "ratio": 1, "size": 48}),
    "indexer": (Indexer, {"heads": 32, "top": 100, "ratio": 1, "blocks": CandidateBlocks(8, 20), "size": 128}),
    "rounded indexer": (Indexer, {"heads": 5, "top": 70, "ratio": 2, "whole": False, "blocks": CandidateBlocks(3, 40)}),
}


@pytest.mark.parametrize("backend", [*ISAS, TRITON_ON_GPU])
@pytest.mark.parametrize(("name", "dtype"), list(zip(CASES, 2 * DTYPES, strict=False)), ids=dtype_name)
def test_a_long_request_is_right_and_keeps_its_bits(backend, name, dtype):
    kind, options = CASES[name]
    case = kind(shared_kernels(backend, dtype), slots=2, context=420, **options)
    steps = [[row] for row in rows_of(1, 390, [390, *range(391, 401)])]
    alone = (check(case, steps) if options.get("whole", True) else case.run(steps))[1]

    ours = rows_of(1, 400 if case.kernels.prefill_matches_decode else 390, [1, 133, 256, 389, 390, 393, 399, 400])
    others = rows_of(0, 40, [7, 40, 41, 42, 50, 51, 52, 53])
    steps = [[a, b][:: (-1) ** i] for i, (a, b) in enumerate(zip(ours, others, strict=True))]
    if backend in ISAS:
        case.kernels = case.stage.kernels = shared_kernels(backend, dtype, 3)
    assert same_bits(case.run(steps, tier=256)[1], alone)
