"""Experts against an oracle that rounds activations as the CPU does, and on any number of threads."""

import threading
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch

from longstride.kernels.cpu import CpuKernels, available_isas
from longstride.kernels.weights import WeightFormat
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
        layer = Layer(CpuKernels(torch.float32, threads, isa), Kind(WeightFormat.INT4), 12, 3, 160, 96, extras=extras)
        return [layer.run(layer.rows(rows, popularities(12, 3)["long-tailed"])) for rows in (1, 2, 9, 150)]

    alone = results(1)
    for threads in (3, 13):
        assert all(same_bits(a, b) for a, b in zip(alone, results(threads), strict=True))


def awaiting(layer, x, guesses, count=None, mixture=None, ids=None):
    """A capture that waits for a flag, and then takes the first inputs for scores; the flag; and the result."""
    mixture, live = mixture or layer.mixture, torch.tensor([len(x) if count is None else count], dtype=torch.int32)
    flag, out, scores = torch.zeros(1, dtype=torch.int32), torch.ones_like(x), x[:, : mixture.router.out_features]
    step = partial(layer.kernels.mix_scored, x, scores, mixture, live, out, ids=ids, flag=flag, guesses=guesses)
    return layer.kernels.capture(step), flag, out


def mix_when_sent(run, flag):
    """The threads have time to fetch first."""
    threading.Timer(0.001, flag.fill_, [1]).start()
    while flag != 2:
        run()


@pytest.mark.parametrize("count", [-5, 0, 3, 2**30])
def test_waiting_takes_any_guesses_and_without_the_flag_does_nothing(isa, count):
    layer = Layer(CpuKernels(torch.float32, 3, isa), Kind(WeightFormat.INT4))
    x, table = layer.rows(3), torch.randint(6, (9, 2), dtype=torch.int32)
    before, noise = layer.run(x), torch.randint(-(2**31), 2**31, (3, 6), dtype=torch.int32)
    mixtures = layer.mixture, replace(layer.mixture, softplus=True, hash_table=table)
    for mixture, guesses in product(mixtures, (noise.view(torch.float32), torch.full((3, 6), torch.nan), None)):
        run, flag, out = awaiting(layer, x, guesses, count, mixture, noise[0, :3])
        run()
        assert flag == 0 and (out == 1).all()
    assert same_bits(layer.run(x), before)


@pytest.mark.parametrize("extras", [(), ("shared", "order", "bias")], ids=["plain", "full"])
@pytest.mark.parametrize("threads", [1, 2, 3, 13])
def test_right_and_wrong_guesses_mix_to_the_same_bits(isa, threads, extras):
    """Four rows of nine experts are more guesses than a thread keeps."""
    layer = Layer(CpuKernels(torch.float32, threads, isa), Kind(WeightFormat.INT4), 90, 9, 160, 224, extras=extras)
    for rows in (1, 2, 4, 5):
        x = layer.rows(rows)
        for guesses in (x[:, :90], x[:, :90] + x.std() * torch.randn(rows, 90), -x[:, :90], None):
            run, flag, out = awaiting(layer, x, guesses)
            mix_when_sent(run, flag)
            assert same_bits(out, layer.run(x))


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_fetched_experts_of_every_format_mix_to_the_same_bits(isa, kind):
    layer = Layer(CpuKernels(torch.float32, 2, isa), kind, hidden=256, width=256, extras=("bias", "limit"))
    run, flag, out = awaiting(layer, x := layer.rows(1), x[:, :6])
    mix_when_sent(run, flag)
    assert same_bits(out, layer.run(x))


def test_threads_agree_on_a_flag_that_comes_as_they_give_up(isa):
    layer = Layer(CpuKernels(torch.float32, 2, isa), Kind(WeightFormat.INT4))
    x = layer.rows(1)
    (run, flag, out), expected = awaiting(layer, x, x[:, :6]), layer.run(x)
    for delay in np.linspace(0, 0.004, 40):
        flag.zero_(), out.fill_(1)
        (device := threading.Timer(delay, flag.fill_, [1])).start()
        run()
        device.join()
        assert same_bits(out, expected) if flag == 2 else (out == 1).all()
