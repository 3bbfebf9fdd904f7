"""INT4_AFFINE, the format of `--quantization int4`: a scale and a fractional zero point in 16 bits for each 32 weights.

A group's *word* is a float16 scale whose five lowest bits give way to the zero point. That covers only the upper half
of the values. A group that needs the lower half is stored mirrored, with a negative scale.

Rounding needs no calibration data. Training leaves small weights in the columns that meet large activations (Müller et
al., "SINQ", 2025), so an error counts for more in a column of small variance. Two free numbers a group can then place
those few weights almost exactly. The effect is strong in value and up projections, and weak in the queries, keys and
gates that read the same activations. So a column is judged by several samples of rows, and the lowest variance counts.
"""

import itertools

import torch
from torch import Tensor

ZERO_POINT_MASK = 31
ZERO_POINT_STEP = 0.25
LOWEST_ZERO_POINT = -0.5  # the middle of the values, which run from -8 to 7
RANGE_OFFSETS = (-0.4, 0.0, 0.4)  # how many steps past the last value each end of a group's range is tried
IMPORTANCE_ROWS = 128  # in each sample that gives the columns' variances

_GROUP_SIZE = 32
_VARIANCE_FLOOR = 0.02  # of the group's mean, which is added so that a column of zeros does not outweigh all others


def split_words(words: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the float16 scales and the float32 zero points."""
    scales = (words & ~ZERO_POINT_MASK).view(torch.float16)
    return scales, (words & ZERO_POINT_MASK) * ZERO_POINT_STEP + LOWEST_ZERO_POINT


def column_importance(sums_of_squares: Tensor) -> Tensor:
    """Returns what an error counts for in each column, as [matrices, in_features].

    The sums are [samples, matrices, in_features]. On real models an activation's mean square goes about as the inverse
    square of its column's lowest variance.
    """
    groups = torch.unflatten(sums_of_squares, 2, (-1, _GROUP_SIZE))
    relative = (groups / groups.mean(3, keepdim=True)).nan_to_num(1, 1, 1)
    return (relative.amin(0) + _VARIANCE_FLOOR).square().reciprocal().flatten(1).float()


def quantize_affine(rows: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
    """Returns values and words. `importance` has a row for each of the equal matrices that make up `rows`.

    It rounds each group with several ranges, fits a scale and a zero point to each rounding by weighted least squares,
    and keeps the best pair.
    """
    num_rows, in_features = rows.shape
    num_matrices = len(importance)
    x = rows.float().reshape(num_matrices, -1, in_features // _GROUP_SIZE, _GROUP_SIZE)
    importance = importance.view(num_matrices, 1, -1, _GROUP_SIZE)

    lowest = x.amin(3, keepdim=True).clamp_max(0)
    span = x.amax(3, keepdim=True).clamp_min(0) - lowest
    relative = (x - lowest) / span
    sum_1 = importance.sum(3, keepdim=True)
    sum_x = (importance * x).sum(3, keepdim=True)

    best_scale = _round_scale(span / 15)
    best_zero = _round_zero_point((-lowest / span * 15 - 8).nan_to_num(0))
    best_error = torch.full_like(span, torch.inf)
    for low_offset, high_offset in itertools.product(RANGE_OFFSETS, repeat=2):
        values = (relative * (15 + low_offset + high_offset)).sub_(8 + low_offset).round_().clamp_(-8, 7)
        weighted = importance * values
        sum_v = weighted.sum(3, keepdim=True)
        sum_vv = (weighted * values).sum(3, keepdim=True)
        sum_vx = (weighted * x).sum(3, keepdim=True)

        scale = _round_scale((sum_1 * sum_vx - sum_v * sum_x) / (sum_1 * sum_vv - sum_v * sum_v))
        zero = _round_zero_point((sum_v - sum_x / scale) / sum_1)

        # The weighted squared error, less a constant.
        error = scale * (scale * (sum_vv - zero * (2 * sum_v - zero * sum_1)) - 2 * (sum_vx - zero * sum_x))
        is_better = (error < best_error) & (scale > 0)
        best_scale = scale.where(is_better, best_scale)
        best_zero = zero.where(is_better, best_zero)
        best_error = error.where(is_better, best_error)

    zero_steps = (best_zero - LOWEST_ZERO_POINT) / ZERO_POINT_STEP
    words = best_scale.where(zero_steps >= 0, -best_scale).half().view(torch.int16) | zero_steps.abs().short()
    scales, zeros = split_words(words)
    values = ((x / scales).nan_to_num_(0, 0, 0) + zeros).round_().clamp_(-8, 7)
    return values.to(torch.int8).view(num_rows, in_features), words.view(num_rows, -1)


def _round_scale(scales: Tensor) -> Tensor:
    bits = scales.half().view(torch.int16) + (ZERO_POINT_MASK + 1) // 2
    rounded = (bits & ~ZERO_POINT_MASK).view(torch.float16).float()
    return rounded.where(scales.isfinite(), scales)


def _round_zero_point(zeros: Tensor) -> Tensor:
    steps = ((zeros - LOWEST_ZERO_POINT) / ZERO_POINT_STEP).round().clamp(-ZERO_POINT_MASK, ZERO_POINT_MASK)
    return steps * ZERO_POINT_STEP + LOWEST_ZERO_POINT
