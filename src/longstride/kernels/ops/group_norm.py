"""The grouped RMSNorm, which the op sets of Mamba-2 and of Qwen4 share."""

from abc import abstractmethod

from torch import Tensor

from longstride.kernels.ops.core import Kernels
from longstride.kernels.weights import RMSNorm


class GroupNormOps(Kernels):
    """A back end that can normalize groups of a token's channels."""

    @abstractmethod
    def group_rms_norm(self, x: Tensor, norm: RMSNorm, num_tokens: Tensor) -> Tensor:
        """Normalizes each group of float32 [tokens, groups, group_size] alone: [tokens, groups * group_size].

        The norm's weight covers all groups, and 16 divides `group_size`.
        """
