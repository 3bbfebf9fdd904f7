"""The arguments of the fused MoE op."""

from dataclasses import dataclass

from torch import Tensor

from longstride.kernels.weights import Weight


@dataclass(frozen=True)
class MoEWeights:
    """The weights and routing rule of one mixture-of-experts layer. Each expert is a SwiGLU MLP."""

    router: Weight  # gives a score for each expert, and perhaps one more, which gates the shared expert
    gate_up: Weight  # every expert's gate and up projections
    down: Weight
    top_k: int
    renormalize: bool
    # The gate-up and down projections of an expert that every token takes. They may have formats of their own.
    shared_expert: tuple[Weight, Weight] | None = None
    softplus: bool = False  # whether a score s counts as sqrt(softplus(s)), in place of a softmax
    # With `softplus`, float32 [num_experts]. It is added to the scores to choose experts, but not to weigh them.
    correction_bias: Tensor | None = None
    # With `softplus`, int32 [vocab_size, top_k]. It chooses the experts by token id, and may name one twice.
    hash_table: Tensor | None = None
