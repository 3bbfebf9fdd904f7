"""Finds weights that are NaN or infinite. Quantization, routing or an FP8 KV cache could hide them from the sampler."""

import torch
from torch import Tensor

_SIGN_BIT = 0x80
_NEGATIVE_E4M3_NAN = 0xFF  # e4m3 has one NaN of each sign, and no infinity


def first_non_finite_row(matrix: Tensor) -> int | None:
    """Returns the index of the first row with a NaN or an infinity. A finite matrix costs about one quick pass."""
    if matrix.dtype == torch.float8_e4m3fn:
        negative_codes = matrix.view(torch.uint8) | _SIGN_BIT
        is_bad_row = negative_codes.amax(1) == _NEGATIVE_E4M3_NAN
    elif not matrix.is_floating_point() or matrix.sum().isfinite():
        return None
    else:  # the sum may have overflowed although every element is finite
        is_bad_row = ~matrix.isfinite().all(1)

    if not is_bad_row.any():
        return None
    return int(is_bad_row.byte().argmax())
