"""Mixtures of experts."""

from dataclasses import dataclass

from torch import Tensor

from longstride.kernels.weights import Weight


@dataclass(frozen=True)
class MoEWeights:
    """A mixture-of-experts layer. An expert computes down(up(x)), with `up` gated."""

    router: Weight  # a score for each expert, and perhaps one more: the gate of the `shared` one
    up: Weight
    down: Weight
    top_k: int  # the experts that a token takes
    renormalize: bool
    shared: tuple[Weight, Weight] | None = None  # up and down of an expert that all tokens take, in formats of its own
    softplus: bool = False  # whether a score s counts as sqrt(softplus(s)), in place of a softmax
    correction_bias: Tensor | None = None  # float32 [experts], with `softplus`: added to those for the choice alone
    hash_table: Tensor | None = None  # int32 [vocabulary, top], with `softplus`: the choice by token id; it may repeat
