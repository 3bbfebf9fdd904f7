"""MoE on the CPU: its rounding of activations, its threads, and its wait for a GPU's tokens."""

import itertools
import threading

import numpy as np
import pytest
import torch

from longstride.kernels.cpu import CpuKernels, available_isas
from longstride.kernels.ops.moe import Scoring
from longstride.kernels.weights import WeightFormat
from tests.backends import shared_kernels
from tests.kernels.harness import assert_near, device_count, same_bits
from tests.kernels.matrices import KINDS, Kind
from tests.kernels.ops.test_moe import MoECase, popularities, with_router

pytestmark = pytest.mark.parametrize("isa", available_isas())

INT4 = Kind(WeightFormat.INT4)
INTEGER_KINDS = [kind for kind in KINDS if kind.format.dtype in (torch.int8, torch.uint8, torch.int32)]
ISAS_WITHOUT_INT8_DOT = ("portable", "avx2", "avx512")  # these give byte-wide weights 16-bit activations
ALL_EXTRAS = ("shared", "order", "bias")

FLAG_READY = 1
FLAG_TAKEN = 2


class Int8InputMoECase(MoECase):
    """Its oracle first rounds each GEMM's input as the CPU does: to 8 bits, in groups of 32."""

    def expected_gemm(self, x, projection, expert):
        groups = x.double().unflatten(1, (-1, 32))
        scales = groups.abs().amax(2, keepdim=True) / 127
        rounded = (groups / scales).round() * scales
        return super().expected_gemm(rounded.flatten(1), projection, expert)


@pytest.mark.parametrize("kind", INTEGER_KINDS, ids=str)
def test_integer_experts_lose_only_the_rounding_of_their_activations(isa, kind):
    is_byte_wide = kind.format.bits == 8 or kind.format is WeightFormat.IQ4
    has_int8_inputs = not is_byte_wide or isa not in ISAS_WITHOUT_INT8_DOT
    case_class = Int8InputMoECase if has_int8_inputs else MoECase
    layer = case_class(shared_kernels(isa), kind, extras=("bias", "gain"))

    for num_tokens in (1, 4, 16, 300):
        x = layer.random_tokens(num_tokens)
        output = layer.run(x)
        expected = layer.expected(x)
        assert (output - expected).norm() < 1e-3 * expected.norm()
        assert_near(output, expected, 1e-2)


@pytest.mark.parametrize("extras", [(), ALL_EXTRAS], ids=["plain", "full"])
def test_any_number_of_threads_gives_the_same_bits(isa, extras):
    def run_with(num_threads):
        torch.manual_seed(0)
        kernels = CpuKernels(torch.float32, num_threads, isa)
        layer = MoECase(kernels, INT4, num_experts=12, top_k=3, hidden_size=160, intermediate_size=96, extras=extras)
        popularity = popularities(12, 3)["long-tailed"]
        outputs = [layer.run(layer.random_tokens(num_tokens, popularity)) for num_tokens in (1, 2, 9, 150)]
        return torch.cat(outputs)

    expected = run_with(num_threads=1)
    for num_threads in (3, 13):
        assert same_bits(run_with(num_threads), expected)


class OffloadedExperts:
    """A capture of `fused_experts` that waits for a GPU. As in `MoECase`, the first inputs are the router logits."""

    def __init__(self, layer, x, predicted_logits, num_tokens=None, moe=None, token_ids=None):
        kernels = layer.kernels
        moe = moe or layer.moe
        count = device_count(kernels, len(x) if num_tokens is None else num_tokens)
        self.flag = torch.zeros(1, dtype=torch.int32)
        self.out = torch.ones_like(x)

        def step():
            kernels.fused_experts(
                x,
                x[:, : moe.router.weight.out_features],
                moe,
                count,
                self.out,
                token_ids=token_ids,
                ready_flag=self.flag,
                predicted_logits=predicted_logits,
            )

        self.replay = kernels.capture(step)

    def set_flag_after(self, seconds):
        timer = threading.Timer(seconds, self.flag.fill_, [FLAG_READY])
        timer.start()
        return timer

    def run_after_prefetching(self):
        self.set_flag_after(0.001)
        while self.flag != FLAG_TAKEN:
            self.replay()
        return self.out

    def is_untouched(self):
        return (self.out == 1).all()


@pytest.mark.parametrize("num_tokens", [-5, 0, 3, 2**30])
def test_without_the_flag_any_prediction_is_safe_and_nothing_is_written(isa, num_tokens):
    layer = MoECase(CpuKernels(torch.float32, 3, isa), INT4)
    x = layer.random_tokens(3)
    expected = layer.run(x)

    hash_table = torch.randint(6, (9, 2), dtype=torch.int32)
    hash_routed = with_router(layer.moe, scoring=Scoring.SQRT_SOFTPLUS, hash_table=hash_table)
    random_bits = torch.randint(-(2**31), 2**31, (3, 6), dtype=torch.int32)
    predictions = [random_bits.view(torch.float32), torch.full((3, 6), torch.nan), None]

    for moe, predicted_logits in itertools.product([layer.moe, hash_routed], predictions):
        experts = OffloadedExperts(layer, x, predicted_logits, num_tokens, moe, token_ids=random_bits[0, :3])
        experts.replay()
        assert experts.flag == 0
        assert experts.is_untouched()
    assert same_bits(layer.run(x), expected)


@pytest.mark.parametrize(
    ("num_threads", "extras"),
    [(1, ()), (2, ALL_EXTRAS), (3, ()), (13, ALL_EXTRAS)],
    ids=["1", "2-full", "3", "13-full"],
)
def test_right_and_wrong_predictions_give_the_same_bits(isa, num_threads, extras):
    """Four tokens of nine experts each are more slices than a thread keeps track of."""
    kernels = CpuKernels(torch.float32, num_threads, isa)
    layer = MoECase(kernels, INT4, num_experts=90, top_k=9, hidden_size=160, intermediate_size=224, extras=extras)

    for num_tokens in (1, 2, 4, 5):
        x = layer.random_tokens(num_tokens)
        expected = layer.run(x)
        logits = x[:, :90]
        noisy_logits = logits + x.std() * torch.randn(num_tokens, 90)
        for predicted_logits in (logits, noisy_logits, -logits, None):
            experts = OffloadedExperts(layer, x, predicted_logits)
            assert same_bits(experts.run_after_prefetching(), expected)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_prefetched_experts_of_every_format_give_the_same_bits(isa, kind):
    layer = MoECase(
        CpuKernels(torch.float32, 2, isa), kind, hidden_size=256, intermediate_size=256, extras=("bias", "limit")
    )
    x = layer.random_tokens(1)
    experts = OffloadedExperts(layer, x, predicted_logits=x[:, :6])
    assert same_bits(experts.run_after_prefetching(), layer.run(x))


def test_threads_agree_on_a_flag_that_comes_as_they_give_up(isa):
    layer = MoECase(CpuKernels(torch.float32, 2, isa), INT4)
    x = layer.random_tokens(1)
    experts = OffloadedExperts(layer, x, predicted_logits=x[:, :6])
    expected = layer.run(x)

    for delay in np.linspace(0, 0.004, 40):
        experts.flag.zero_()
        experts.out.fill_(1)
        timer = experts.set_flag_after(delay)
        experts.replay()
        timer.join()

        if experts.flag == FLAG_TAKEN:
            assert same_bits(experts.out, expected)
        else:
            assert experts.is_untouched()
