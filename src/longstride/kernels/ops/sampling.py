"""The arguments of the op that applies logit biases and grammar bitmasks."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class BiasAndBitmask:
    """What `Kernels.apply_bias_and_bitmask` reads. All tensors are contiguous, and all but `biases` are int32."""

    indices: Tensor  # [2, at least num_outputs]: each output's row in `bitmasks`, and in `biases`; -1 means none
    bitmasks: Tensor  # [rows, ceil(vocab_size / 32)]: token t is allowed if bit t % 32 of word t // 32 is set
    bias_token_ids: Tensor  # [rows, width]: distinct token ids, padded with -1
    biases: Tensor  # float32, shaped like `bias_token_ids`
