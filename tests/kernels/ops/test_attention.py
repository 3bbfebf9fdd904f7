"""RoPE, the KV cache and paged attention, step by step, against PyTorch's attention over whole sequences."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from longstride.kernels.layout import Row
from longstride.kernels.ops.attention import CAUSAL, AttentionMask, QueryScaling
from longstride.kernels.weights import RMSNorm
from tests.backends import ALL, ISAS, TRITON_ON_GPU, shared_kernels
from tests.kernels.harness import (
    DTYPES,
    OpHarness,
    assert_near,
    dtype_name,
    fill_with_nan,
    interleave,
    one_row_per_step,
    rows_of,
    same_bits,
)

ROPE_SCALE = 1.1
EPS = 1e-6

# Prefill chunks, decode tokens and verify rows, in changing order. Slot 1 is never used.
MIXED_STEPS = [
    [Row(2, 0, 67, 130, 0), Row(0, 0, 1, 1, 0)],
    [Row(0, 1, 1, 1, 0), Row(3, 0, 3, 3, 0), Row(2, 67, 62, 130, 0)],
    [Row(2, 129, 1, 130, 0), Row(0, 2, 6, 1, 0), Row(3, 3, 1, 3, 0)],
    [Row(3, 4, 2, 3, 0), Row(2, 130, 1, 130, 0)],
]

# Two ways to run one long request: where each of its rows ends.
LONG_PROMPT = 1015
WHOLE_THEN_TOKEN_BY_TOKEN = range(LONG_PROMPT, 1036)
UNEVEN_CHUNKS = [1, 333, 512, 1014, LONG_PROMPT, 1018, 1034, 1035]


class AttentionCase:
    """Random inputs of one attention layer. With `gated` it has an output gate and QK norms, as Qwen3.5's does."""

    def __init__(
        self,
        kernels,
        num_heads,
        num_kv_heads,
        head_dim,
        rotary_dim,
        gated=False,
        num_slots=4,
        max_model_len=256,
        mask=CAUSAL,
        kv_scales=None,
        has_sinks=False,
        has_v_norm=False,
        query_scaling=None,
    ):
        self.stage = OpHarness(kernels, num_slots, max_model_len)
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads
        self.head_dim = head_dim
        self.gated = gated
        self.mask = mask
        self.kv_scales = kv_scales
        self.query_scaling = query_scaling

        q = self.stage.random(num_slots, max_model_len, num_heads, head_dim)
        k = self.stage.random(num_slots, max_model_len, num_kv_heads, head_dim)
        v = self.stage.random(num_slots, max_model_len, num_kv_heads, head_dim)
        gate = self.stage.random(num_slots, max_model_len, num_heads, head_dim)
        self.inputs = [q, k, v, gate]
        self.inv_freq = 1e4 ** -(torch.arange(0, rotary_dim, 2) / rotary_dim)
        self.sinks = 1 + 2 * torch.randn(num_heads) if has_sinks else None
        self.v_norm_weight = 1 + 0.3 * torch.randn(head_dim) if has_v_norm else None
        if gated:
            self.q_norm_weight = 1 + 0.3 * torch.randn(head_dim)
            self.k_norm_weight = 1 + 0.3 * torch.randn(head_dim)

    def new_kv_cache(self, num_pages):
        kv_cache = self.stage.kernels.new_kv_cache(num_pages, self.num_kv_heads, self.head_dim, self.kv_scales)
        fill_with_nan(kv_cache.keys, kv_cache.values)
        return kv_cache

    def qk_norms(self):
        if not self.gated:
            return None
        device = self.stage.kernels.device
        return RMSNorm(self.q_norm_weight.to(device), EPS), RMSNorm(self.k_norm_weight.to(device), EPS)

    def device_sinks(self):
        return None if self.sinks is None else self.sinks.to(self.stage.kernels.device)

    def before_step(self, layout):
        """A subclass may change the KV cache here."""

    def run(self, steps, tier=None):
        """Runs the steps on a new KV cache, and returns each slot's outputs."""
        kernels = self.stage.kernels
        self.kv_cache = self.new_kv_cache(self.stage.num_pages)
        inv_freq = self.inv_freq.to(kernels.device)
        qk_norms = self.qk_norms()
        sinks = self.device_sinks()
        v_norm = None if self.v_norm_weight is None else RMSNorm(self.v_norm_weight.to(kernels.device), EPS)

        def attend(layout, q, k, v, gate):
            self.before_step(layout)
            cos_sin = kernels.rope_cos_sin(inv_freq, ROPE_SCALE, layout)
            q = kernels.rope_and_cache(q, k, v, qk_norms, cos_sin, self.kv_cache, layout, v_norm, self.query_scaling)
            gate = gate if self.gated else None
            return kernels.paged_attention(q, self.kv_cache, self.head_dim**-0.5, layout, gate, self.mask, sinks)

        return self.stage.run(steps, attend, self.inputs, tier)

    def expected(self, slot, length, visible=None):
        """Computes a slot's outputs in float64. `visible` is a [query, key] mask, by default the causal one."""
        q, k, v, gate = (x[slot, :length].double().transpose(0, 1) for x in self.inputs)
        if self.gated:
            q = F.rms_norm(q, [self.head_dim], self.q_norm_weight.double(), EPS)
            k = F.rms_norm(k, [self.head_dim], self.k_norm_weight.double(), EPS)
        if self.v_norm_weight is not None:
            v = F.rms_norm(v, [self.head_dim], self.v_norm_weight.double(), EPS)
        q = self._rotate(q)
        k = self._rotate(k)
        if self.query_scaling:
            num_periods = (torch.arange(length).double() / self.query_scaling.period).floor()
            q = q + q * self.query_scaling.beta * torch.log(1 + num_periods)[:, None]
        if self.kv_scales:
            k = _through_fp8(k, self.kv_scales[0])
            v = _through_fp8(v, self.kv_scales[1])

        if self.sinks is not None:  # a key of zeros, whose score is all in the additive mask
            k, v = (F.pad(x, (0, 0, 0, 1)) for x in (k, v))
            scores = torch.where(visible, 0.0, -torch.inf).expand(self.num_heads, -1, -1)
            visible = torch.cat([scores, self.sinks[:, None, None].expand(-1, length, 1)], dim=2).double()

        is_causal = visible is None
        [output] = F.scaled_dot_product_attention(
            q[None], k[None], v[None], visible, is_causal=is_causal, enable_gqa=True
        )
        if self.gated:
            output = output * gate.sigmoid()
        return output.transpose(0, 1)

    def _rotate(self, x):
        """Applies RoPE to [heads, positions, head_dim] by complex multiplication."""
        half = len(self.inv_freq)
        angles = torch.outer(torch.arange(x.shape[1]).float(), self.inv_freq).double()
        pairs = torch.complex(x[..., :half], x[..., half : 2 * half])
        rotated = pairs * (ROPE_SCALE * torch.exp(1j * angles))
        return torch.cat([rotated.real, rotated.imag, x[..., 2 * half :]], dim=-1)


class RecyclingCase(AttentionCase):
    """A sliding-window layer with a page table of its own. Pages that have left the window are filled with NaN."""

    def new_kv_cache(self, num_pages):
        page_table = self.stage.sequences.page_table.flip(0, 1).contiguous()
        return replace(super().new_kv_cache(num_pages), page_table=page_table)

    def before_step(self, layout):
        kv_cache = self.kv_cache
        for row in map(Row._make, layout.rows.T[: int(layout.num_rows)].tolist()):
            num_recycled = max(row.position + 1 - self.mask.sliding_window, 0) // self.stage.kernels.page_size
            for page in kv_cache.page_table[row.slot, :num_recycled].tolist():
                fill_with_nan(kv_cache.keys[page], kv_cache.values[page])


def _through_fp8(x, scale):
    stored = (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
    return stored.double() * scale


def visible_keys(rows, mask):
    """Returns the [query, key] mask of a request that runs as these rows."""
    length = sum(row.length for row in rows)
    window = mask.sliding_window or length
    visible = torch.zeros(length, length, dtype=torch.bool)
    for row in rows:
        row_end = row.position + row.length
        for query in range(row.position, row_end):
            start = max(0, query + 1 - window)
            end = query + 1 if mask.causal else min(row_end, query + window)
            visible[query, start:end] = True
    return visible


def run_and_check(case, steps):
    """Runs the steps, checks every slot's outputs under the case's mask, and returns them."""
    outputs = case.run(steps)
    all_rows = [row for rows in steps for row in rows]
    for slot, output in outputs.items():
        visible = visible_keys([row for row in all_rows if row.slot == slot], case.mask)
        assert_near(output, case.expected(slot, len(output), visible), case.stage.kernels.dtype)
    return outputs


# A shape is (num_heads, num_kv_heads, head_dim, rotary_dim).
@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize(
    ("dtype", "shape", "gated"),
    [
        (torch.float32, (3, 1, 16, 16), False),
        (torch.float32, (2, 2, 80, 20), True),
        (torch.bfloat16, (6, 2, 64, 64), False),
        (torch.bfloat16, (4, 1, 256, 64), True),
        (torch.float16, (5, 1, 128, 128), True),
    ],
    ids=dtype_name,
)
def test_mixed_prefill_and_decode_rows_match_pytorch(backend, dtype, shape, gated):
    case = AttentionCase(shared_kernels(backend, dtype), *shape, gated)
    for slot, output in case.run(MIXED_STEPS).items():
        assert_near(output, case.expected(slot, len(output)), dtype)

    unused_pages = case.stage.sequences.page_table[1].long()
    assert case.kv_cache.keys[unused_pages].isnan().all()
    assert case.kv_cache.values[unused_pages].isnan().all()


@pytest.mark.parametrize("backend", [*ISAS, TRITON_ON_GPU])
@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize(
    ("shape", "gated"), [((9, 3, 64, 64), False), ((18, 1, 32, 8), True), ((4, 1, 256, 64), True)], ids=str
)
def test_a_long_request_is_right_and_keeps_its_bits_when_chunked_and_batched(backend, dtype, shape, gated):
    case = AttentionCase(shared_kernels(backend, dtype), *shape, gated, num_slots=2, max_model_len=1100)
    alone = case.run(one_row_per_step(rows_of(1, LONG_PROMPT, WHOLE_THEN_TOKEN_BY_TOKEN)))[1]
    assert_near(alone, case.expected(1, 1035), dtype)

    chunked_rows = rows_of(1, LONG_PROMPT, UNEVEN_CHUNKS)
    other_rows = rows_of(0, 40, [7, 40, 41, 42, 50, 51, 52, 53])
    batched = case.run(interleave(chunked_rows, other_rows), tier=512)[1]
    assert same_bits(batched, alone)


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize(
    "mask",
    [
        AttentionMask(sliding_window=1),
        AttentionMask(sliding_window=37),
        AttentionMask(causal=False),
        AttentionMask(causal=False, sliding_window=4),
        AttentionMask(causal=False, sliding_window=70),
    ],
    ids=str,
)
def test_sliding_windows_and_bidirectional_rows(backend, mask):
    case = AttentionCase(shared_kernels(backend), 4, 2, 32, 32, mask=mask)
    run_and_check(case, MIXED_STEPS)


@pytest.mark.parametrize("backend", [*ISAS, TRITON_ON_GPU])
@pytest.mark.parametrize(
    "mask",
    [AttentionMask(sliding_window=300), AttentionMask(causal=False), AttentionMask(causal=False, sliding_window=513)],
    ids=str,
)
def test_masks_hold_where_the_kv_is_split(backend, mask):
    kernels = shared_kernels(backend, torch.bfloat16)
    case = AttentionCase(kernels, 8, 2, 128, 128, gated=True, num_slots=1, max_model_len=1100, mask=mask)
    rows = rows_of(0, LONG_PROMPT, [LONG_PROMPT, 1016, 1032, 1039])
    run_and_check(case, one_row_per_step(rows))


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize(
    ("dtype", "shape", "gated", "kv_scales"),
    [
        (torch.float32, (3, 1, 48, 16), False, (1.0, 1.0)),
        (torch.bfloat16, (4, 1, 256, 64), True, (0.37, 0.005)),  # the largest values are clamped
        (torch.float16, (6, 2, 64, 64), False, (0.02, 40.0)),  # many are subnormal
    ],
    ids=dtype_name,
)
def test_an_fp8_kv_cache_holds_scaled_e4m3(backend, dtype, shape, gated, kv_scales):
    case = AttentionCase(shared_kernels(backend, dtype), *shape, gated, kv_scales=kv_scales)
    for slot, output in case.run(MIXED_STEPS).items():
        assert_near(output, case.expected(slot, len(output)), dtype)

    assert case.kv_cache.keys.element_size() == 1
    assert case.kv_cache.values.element_size() == 1


@pytest.mark.parametrize("backend", [*ISAS, TRITON_ON_GPU])
def test_an_fp8_kv_cache_keeps_its_bits_however_a_request_is_chunked(backend):
    kernels = shared_kernels(backend, torch.bfloat16)
    case = AttentionCase(kernels, 8, 1, 256, 64, gated=True, num_slots=1, max_model_len=1100, kv_scales=(0.5, 2.0))

    whole = case.run(one_row_per_step(rows_of(0, LONG_PROMPT, WHOLE_THEN_TOKEN_BY_TOKEN)))[0]
    chunked = case.run(one_row_per_step(rows_of(0, LONG_PROMPT, UNEVEN_CHUNKS)), tier=512)[0]

    assert same_bits(chunked, whole)


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize(
    ("dtype", "shape", "options"),
    [
        (torch.float32, (2, 1, 272, 272), {"has_sinks": True, "has_v_norm": True, "gated": True}),
        (torch.bfloat16, (2, 1, 64, 64), {"has_sinks": True}),
        (torch.float32, (3, 1, 16, 16), {"query_scaling": QueryScaling(beta=0.3, period=7)}),
    ],
    ids=dtype_name,
)
def test_sinks_a_norm_on_the_values_wide_heads_and_scaled_queries(backend, dtype, shape, options):
    run_and_check(AttentionCase(shared_kernels(backend, dtype), *shape, **options), MIXED_STEPS[:2])


@pytest.mark.parametrize("backend", ["reference", *ISAS, TRITON_ON_GPU])
@pytest.mark.parametrize(("shape", "window"), [((8, 1, 64, 64), 128), ((4, 2, 256, 256), 300), ((8, 1, 512, 512), 65)])
def test_no_page_before_the_window_is_read_and_chunks_change_no_bit(backend, shape, window):
    kernels = shared_kernels(backend, torch.bfloat16)
    mask = AttentionMask(sliding_window=window)
    case = RecyclingCase(kernels, *shape, num_slots=1, max_model_len=640, mask=mask, has_sinks=True, has_v_norm=True)

    whole = run_and_check(case, one_row_per_step(rows_of(0, 505, range(505, 521))))[0]
    chunked = case.run(one_row_per_step(rows_of(0, 505, [1, 333, 448, 504, 505, 508, 519, 520])))[0]

    assert backend == "reference" or same_bits(chunked, whole)


@pytest.mark.parametrize("backend", ALL)
def test_decodes_cross_recycled_pages_of_a_cache_with_its_own_page_table(backend):
    mask = AttentionMask(sliding_window=5)
    case = RecyclingCase(shared_kernels(backend), 2, 1, 16, 16, num_slots=2, max_model_len=320, mask=mask)
    run_and_check(case, one_row_per_step(rows_of(1, 258, [258, 261, 262])))


@pytest.mark.parametrize("backend", ALL)
def test_rope_alone_gives_the_queries_of_rope_and_cache(backend):
    kernels = shared_kernels(backend, torch.bfloat16)
    case = AttentionCase(kernels, 3, 1, 48, 32, gated=True)
    kv_cache = case.new_kv_cache(case.stage.num_pages)
    qk_norms = case.qk_norms()

    def both(layout, q, k, v, gate):
        cos_sin = kernels.rope_cos_sin(case.inv_freq.to(kernels.device), ROPE_SCALE, layout)
        fused = kernels.rope_and_cache(q, k, v, qk_norms, cos_sin, kv_cache, layout)
        return torch.stack([kernels.rope(q, qk_norms[0], cos_sin, layout), fused], dim=1)

    for output in case.stage.run(MIXED_STEPS[:1], both, case.inputs).values():
        assert_near(output[:, 0], output[:, 1], torch.bfloat16)
