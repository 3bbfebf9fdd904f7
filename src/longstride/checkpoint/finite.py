"""Finds weights that are NaN or infinite. Quantising, routing or an FP8 cache could hide them from the sampler."""

import torch
from torch import Tensor

_FP8_NAN = 0x7F  # with either sign; e4m3 has no infinity


def first_non_finite_row(values: Tensor) -> int | None:
    """The index of the first row that holds such a value. Finite values cost about one quick pass."""
    if values.dtype == torch.float8_e4m3fn:
        bad = (values.view(torch.uint8) | 0x80).amax(1) == 0x80 | _FP8_NAN
    elif not values.is_floating_point() or values.sum().isfinite():
        return None
    else:  # the sum alone may have overflowed
        bad = ~values.isfinite().all(1)
    return int(bad.byte().argmax()) if bad.any() else None
