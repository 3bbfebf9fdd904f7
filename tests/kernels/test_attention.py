import pytest
import torch
import torch.nn.functional as F

from longstride.kernels.layout import Row
from longstride.kernels.ops.attention import CAUSAL, AttentionMask
from longstride.kernels.weights import RMSNorm
from tests.backends import ALL, ISAS, TRITON_ON_GPU, shared_kernels
from tests.kernels.harness import DTYPES, Stage, assert_near, dtype_name, rows_of, same_bits


class Attention:
    def __init__(self, kernels, heads, kv_heads, size, turned, qwen, slots=4, context=256, mask=CAUSAL, fp8=None):
        self.mask, self.fp8 = mask, fp8
        self.stage = stage = Stage(kernels, slots, context)
        self.inputs = [stage.random(slots, context, count, size) for count in (heads, kv_heads, kv_heads, heads)]
        self.frequencies = 1e4 ** -(torch.arange(0, turned, 2) / turned)
        self.scales = [1 + 0.3 * torch.randn(size) for _ in range(2)] if qwen else None

    def run(self, steps, tier=None):
        kernels = self.stage.kernels
        kv_heads, size = self.inputs[1].shape[2:]
        self.cache = cache = kernels.new_kv_cache(self.stage.pages, kv_heads, size, self.fp8)
        for part in (cache.keys, cache.values):
            part.view(torch.uint8).fill_(255)  # NaN in every type
        norms = self.norms()

        def operation(layout, q, k, v, gate):
            rotary = kernels.rope_cos_sin(self.frequencies.to(kernels.device), 1.1, layout)
            q = kernels.rope_and_cache(q, k, v, norms, rotary, cache, layout)
            return kernels.paged_attention(q, cache, size**-0.5, layout, gate if norms else None, self.mask)

        return self.stage.run(steps, operation, self.inputs, tier)

    def norms(self):
        return self.scales and tuple(RMSNorm(scale.to(self.stage.kernels.device), 1e-6) for scale in self.scales)

    def expected(self, slot, length, visible=None):
        """Complex multiplication and PyTorch's attention, over the whole sequence in float64."""
        q, k, v, gate = (x[slot, :length].double().transpose(0, 1) for x in self.inputs)
        if self.scales:
            q, k = (F.rms_norm(x, x.shape[-1:], w.double(), 1e-6) for x, w in zip((q, k), self.scales, strict=True))
        half = len(self.frequencies)
        turn = 1.1 * torch.exp(1j * torch.outer(torch.arange(length).float(), self.frequencies).double())
        for x in (q, k):
            turned = torch.complex(x[..., :half], x[..., half : 2 * half]) * turn
            x[..., : 2 * half] = torch.cat([turned.real, turned.imag], dim=-1)
        if self.fp8:
            k, v = (
                (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).double() * scale
                for x, scale in zip((k, v), self.fp8, strict=True)
            )
        result = F.scaled_dot_product_attention(
            q[None], k[None], v[None], visible, is_causal=visible is None, enable_gqa=True
        )[0]
        return (result * gate.sigmoid() if self.scales else result).transpose(0, 1)


MIXED = [
    [Row(2, 0, 67, 130, 0), Row(0, 0, 1, 1, 0)],
    [Row(0, 1, 1, 1, 0), Row(3, 0, 3, 3, 0), Row(2, 67, 62, 130, 0)],
    [Row(2, 129, 1, 130, 0), Row(0, 2, 6, 1, 0), Row(3, 3, 1, 3, 0)],
    [Row(3, 4, 2, 3, 0), Row(2, 130, 1, 130, 0)],
]


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (torch.float32, (3, 1, 16, 16, False)),
        (torch.float32, (2, 2, 80, 20, True)),
        (torch.bfloat16, (6, 2, 64, 64, False)),
        (torch.bfloat16, (4, 1, 256, 64, True)),
        (torch.float16, (5, 1, 128, 128, True)),
    ],
    ids=dtype_name,
)
def test_mixed_rows_match_pytorch(backend, dtype, shape):
    attention = Attention(shared_kernels(backend, dtype), *shape)
    for slot, result in attention.run(MIXED).items():
        assert_near(result, attention.expected(slot, len(result)), dtype)
    unused = attention.stage.sequences.page_table[1].long()
    assert attention.cache.keys[unused].isnan().all() and attention.cache.values[unused].isnan().all()


@pytest.mark.parametrize("backend", [*ISAS, TRITON_ON_GPU])
@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("shape", [(9, 3, 64, 64, False), (18, 1, 32, 8, True), (4, 1, 256, 64, True)], ids=str)
def test_a_long_request_is_right_and_keeps_its_bits(backend, dtype, shape):
    attention = Attention(shared_kernels(backend, dtype), *shape, slots=2, context=1100)
    alone = attention.run([[row] for row in rows_of(1, 1015, [1015, *range(1016, 1036)])])[1]
    assert_near(alone, attention.expected(1, 1035), dtype)

    ours = rows_of(1, 1015, [1, 333, 512, 1014, 1015, 1018, 1034, 1035])
    others = rows_of(0, 40, [7, 40, 41, 42, 50, 51, 52, 53])
    steps = [[a, b][:: (-1) ** i] for i, (a, b) in enumerate(zip(ours, others, strict=True))]
    assert same_bits(attention.run(steps, tier=512)[1], alone)


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize(
    "mask",
    [
        AttentionMask(True, 1),
        AttentionMask(True, 37),
        AttentionMask(False),
        AttentionMask(False, 4),
        AttentionMask(False, 70),
    ],
    ids=str,
)
def test_windows_and_rows_that_see_both_ways(backend, mask):
    check_mask(Attention(shared_kernels(backend), 4, 2, 32, 32, False, mask=mask), MIXED)


@pytest.mark.parametrize("backend", [*ISAS, TRITON_ON_GPU])
@pytest.mark.parametrize("mask", [AttentionMask(True, 300), AttentionMask(False), AttentionMask(False, 513)], ids=str)
def test_masks_where_keys_are_split(backend, mask):
    attention = Attention(shared_kernels(backend, torch.bfloat16), 8, 2, 128, 128, True, 1, 1100, mask)
    check_mask(attention, [[row] for row in rows_of(0, 1015, [1015, 1016, 1032, 1039])])


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize(
    ("dtype", "shape", "scales"),
    [
        (torch.float32, (3, 1, 48, 16, False), (1.0, 1.0)),
        (torch.bfloat16, (4, 1, 256, 64, True), (0.37, 0.005)),  # the largest values are clamped
        (torch.float16, (6, 2, 64, 64, False), (0.02, 40.0)),  # many are subnormal
    ],
    ids=dtype_name,
)
def test_an_8_bit_cache_holds_scaled_e4m3(backend, dtype, shape, scales):
    attention = Attention(shared_kernels(backend, dtype), *shape, fp8=scales)
    for slot, result in attention.run(MIXED).items():
        assert_near(result, attention.expected(slot, len(result)), dtype)
    assert attention.cache.keys.element_size() == attention.cache.values.element_size() == 1


@pytest.mark.parametrize("backend", [*ISAS, TRITON_ON_GPU])
def test_an_8_bit_cache_keeps_its_bits_however_a_request_is_cut(backend):
    attention = Attention(shared_kernels(backend, torch.bfloat16), 8, 1, 256, 64, True, 1, 1100, fp8=(0.5, 2.0))
    alone = attention.run([[row] for row in rows_of(0, 1015, [1015, *range(1016, 1036)])])[0]
    cut = rows_of(0, 1015, [1, 333, 512, 1014, 1015, 1018, 1034, 1035])
    assert same_bits(attention.run([[row] for row in cut], tier=512)[0], alone)


def check_mask(attention, steps):
    results = attention.run(steps)
    for slot, result in results.items():
        ends = [
            row.position + row.length for rows in steps for row in rows if row.slot == slot for _ in range(row.length)
        ]
        visible = torch.zeros(len(ends), len(ends), dtype=torch.bool)
        for query, end in enumerate(ends):
            reach = attention.mask.sliding_window or len(ends)
            visible[
                query, max(0, query + 1 - reach) : query + 1 if attention.mask.causal else min(end, query + reach)
            ] = 1
        assert_near(result, attention.expected(slot, len(result), visible), attention.stage.kernels.dtype)
    return results
