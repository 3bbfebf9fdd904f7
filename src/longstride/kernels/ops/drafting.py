"""The operations of drafters."""

from enum import IntEnum


class ElementwiseOp(IntEnum):
    """What `Kernels.elementwise` computes."""

    COPY = 0  # a
    TANH = 1  # tanh(a)
    PRODUCT = 2  # a * b
    GATE = 3  # sigmoid(a) * b
    BLEND = 4  # sigmoid(a) * b + (1 - sigmoid(a)) * tanh(c)


class DraftingOps:
    """The op set of speculative decoding."""
