"""Sampling."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class BiasAndBitmask:
    """What `Kernels.apply_bias_and_bitmask` reads. All are dense, and all but `biases` int32."""

    indices: Tensor  # [2, at least the outputs]: each one's row in `masks`, and its row in `ids`; -1 is none
    bitmasks: Tensor  # [rows, ceil(vocabulary / 32)]: token t is allowed if bit t % 32 of word t // 32 is set
    bias_token_ids: Tensor  # [rows, width]: distinct token ids, then -1
    biases: Tensor  # float32, shaped as `ids`
