"""Experts against an oracle that rounds activations as the CPU does, and on any number of threads."""

from dataclasses import replace
from itertools import product

import pytest
import torch

from longstride.kernels.cpu import CpuKernels, available_isas
from longstride.kernels.weights import Format
from tests.backends import shared_kernels
from tests.kernels.harness import assert_near, same_bits
from tests.kernels.matrices import KINDS, Kind
from tests.kernels.test_experts import Layer, popularities

pytestmark = pytest.mark.parametrize("isa", available_isas())


class Rounding(Layer):
    def _times(self, x, weight, expert):
        if weight.format.bits < 8 or self.kernels.isa not in ("portable", "avx2", "avx512"):
            groups = x.double().unflatten(1, (-1, 32))
            step = groups.abs().amax(2, keepdim=True) / 127
            x = ((groups / step).round() * step).flatten(1)
        return super()._times(x, weight, expert)


@pytest.mark.parametrize("kind", [k for k in KINDS if k.format.dtype in (torch.int8, torch.uint8)], ids=str)
def test_integer_experts_lose_only_the_rounding_of_their_activations(isa, kind):
    layer = Rounding(shared_kernels(isa), kind, extras=("bias", "gain"))
    for rows in (1, 4, 16, 300):
        x = layer.rows(rows)
        result, expected = layer.run(x), layer.expected(x)
        assert (result - expected).norm() < 1e-3 * expected.norm()
        assert_near(result, expected, 1e-2)


@pytest.mark.parametrize("extras", [(), ("shared", "order", "bias")], ids=["plain", "full"])
def test_any_number_of_threads_mixes_to_the_same_bits(isa, extras):
    def results(threads):
        torch.manual_seed(0)
        layer = Layer(CpuKernels(torch.float32, threads, isa), Kind(Format.INT4), 12, 3, 160, 96, extras=extras)
        return [layer.run(layer.rows(rows, popularities(12, 3)["long-tailed"])) for rows in (1, 2, 9, 150)]

    alone = results(1)
    for threads in (3, 13):
        assert all(same_bits(a, b) for a, b in zip(alone, results(threads), strict=True))


@pytest.mark.parametrize("count", [-5, 0, 3, 2**30])
def test_awaiting_takes_any_guesses_and_ends_with_or_without_the_flag(isa, count):
    layer = Layer(kernels := CpuKernels(torch.float32, 3, isa), Kind(Format.INT4))
    x, live = layer.rows(3), torch.tensor([count], dtype=torch.int32)
    before, table = layer.run(x), torch.randint(6, (9, 2), dtype=torch.int32)
    noise = torch.randint(-(2**31), 2**31, (3, 6), dtype=torch.int32)
    for mixture in (layer.mixture, replace(layer.mixture, softplus=True, table=table)):
        for guesses, flag in product((noise.view(torch.float32), torch.full((3, 6), torch.nan)), (0, 1)):
            kernels.await_experts(guesses, mixture, live, noise[0, :3], torch.tensor([flag], dtype=torch.int32))
    assert same_bits(layer.run(x), before)


@pytest.mark.parametrize("threads", [2, 3, 13])
def test_awaited_experts_mix_to_the_same_bits(isa, threads):
    layer = Layer(kernels := CpuKernels(torch.float32, threads, isa), Kind(Format.INT4), 12, 3, 160, 224)
    for rows in (1, 2, 4, 5):
        x, live = layer.rows(rows), torch.tensor([rows], dtype=torch.int32)
        kernels.mix_scored(x, x[:, :12], layer.mixture, live, out := torch.empty_like(x), awaited=True)
        assert same_bits(out, layer.run(x))
