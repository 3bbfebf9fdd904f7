"""The macros through which activation.cuh learns what follows a weight's sums."""

from longstride.kernels.hopper.compiler import float_bits
from longstride.kernels.weights import Weight


def activation_constants(weight: Weight) -> dict[str, int | str]:
    return {
        "GATED": weight.gated,
        "HAS_BIAS": weight.bias is not None,
        "ACTIVATION_NAME": weight.activation.name,
        "SWIGLU_LIMIT_BITS": float_bits(weight.swiglu_limit),
    }
