"""A small step for the tests of captures and of the thread pool."""

import torch

from longstride.kernels.weights import WeightFormat
from tests.kernels.harness import device_count
from tests.kernels.matrices import random_weight

CHAIN_LENGTH = 19


class GemmChain:
    """A chain of GEMMs, each of which reads a view of the one before. The first and the last are summed in `total`."""

    def __init__(self, kernels, num_tokens=5):
        self.kernels = kernels
        self.weight, self.exact = random_weight(kernels, 96, 64, WeightFormat.FLOAT32)
        self.x = torch.randn(num_tokens, 64)
        self.total = torch.zeros(num_tokens, 96)
        self.num_tokens = device_count(kernels, num_tokens)
        self.addresses = set()  # of all the activations but the first

    def step(self):
        first = self.kernels.linear(self.x, self.weight, self.num_tokens)[:, 32:]
        last = first
        for _ in range(CHAIN_LENGTH - 1):
            last = self.kernels.linear(last, self.weight, self.num_tokens)[:, 32:]
            self.addresses.add(last.data_ptr())

        for hidden_states in (last, first):
            self.kernels.linear(hidden_states, self.weight, self.num_tokens, residual=self.total)

    def check(self, run_step):
        self.total.zero_()
        run_step()

        one_link = self.exact[32:].T
        whole_chain = torch.linalg.matrix_power(one_link, CHAIN_LENGTH)
        expected = self.x.double() @ (one_link + whole_chain) @ self.exact.T
        assert torch.allclose(self.total.double(), expected, atol=1e-4 * expected.abs().max())
