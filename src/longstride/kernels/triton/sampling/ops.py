"""The sampling ops of the Triton back end."""

from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.sampling import BiasAndBitmask
from longstride.kernels.triton.base import TritonBase
from longstride.kernels.triton.sampling.bias_and_bitmask import apply_bias_and_bitmask
from longstride.kernels.triton.sampling.sample import sample


class TritonSamplingOps(TritonBase):
    """Implements the ops that turn logits into tokens."""

    def apply_bias_and_bitmask(self, logits: Tensor, bias_and_bitmask: BiasAndBitmask, num_rows: Tensor) -> None:
        apply_bias_and_bitmask(self.gpu, logits, bias_and_bitmask, num_rows)

    def sample(self, logits: Tensor, sampling_records: Tensor, samples: Tensor, layout: Layout) -> None:
        sample(self.gpu, logits, sampling_records, samples, layout)
