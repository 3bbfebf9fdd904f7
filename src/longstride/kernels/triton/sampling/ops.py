"""The sampling ops of the Triton back end."""

from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.sampling import BiasAndBitmask
from longstride.kernels.triton.base import TritonBase
from longstride.kernels.triton.sampling.bias_and_bitmask import steer
from longstride.kernels.triton.sampling.sample import sample


class TritonSamplingOps(TritonBase):
    def apply_bias_and_bitmask(self, logits: Tensor, steering: BiasAndBitmask, live: Tensor) -> None:
        steer(self.gpu, logits, steering, live)

    def sample(self, logits: Tensor, settings: Tensor, samples: Tensor, layout: Layout) -> None:
        sample(self.gpu, logits, settings, samples, layout)
