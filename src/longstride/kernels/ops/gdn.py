"""Gated DeltaNet."""

from dataclasses import dataclass

from torch import Tensor

from longstride.kernels.weights import RMSNorm


@dataclass(frozen=True)
class GdnParams:
    """The small parameters of a Gated DeltaNet layer."""

    decay_rate: Tensor  # float32 [value heads]: exp(A_log)
    dt_bias: Tensor  # float32 [value heads]: dt_bias
    norm: RMSNorm  # over one value head


class GdnOps:
    """The op set of Gated DeltaNet layers."""
