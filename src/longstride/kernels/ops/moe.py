"""The arguments of the fused MoE op."""

from dataclasses import dataclass, field, replace
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

from longstride.kernels.weights import Weight


class Scoring(Enum):
    """How a router turns its logits into scores."""

    SOFTMAX = "softmax"  # over all experts
    SIGMOID = "sigmoid"
    SQRT_SOFTPLUS = "sqrtsoftplus"


@dataclass
class RoutingLog:
    """Where a router writes the experts that it chooses. An engine that reports them sets `experts` before capture."""

    experts: Tensor | None = None  # contiguous int32 [at least the step's tokens, top_k]; padding rows are undefined


class ExpertShard(NamedTuple):
    """Places the consecutive experts that one rank holds among all of a layer's."""

    first_expert: int
    num_experts: int  # of the whole layer


@dataclass(frozen=True)
class Router:
    """How each token chooses its experts, and weighs them.

    A token takes the `top_k` experts with the highest float32 scores. A tie goes to the lowest index, and even NaN
    scores give valid experts. An expert's weight is its score, divided by the sum of those chosen (plus 1e-20) if
    `renormalize`, and then multiplied by its entry of `expert_scales`.
    """

    weight: Weight  # gives a logit for each expert, and perhaps one more, which gates the shared expert
    top_k: int
    scoring: Scoring = Scoring.SOFTMAX
    renormalize: bool = True
    expert_scales: Tensor | None = None  # float32 [num_experts]
    # Not with SOFTMAX. Float32 [num_experts]: it is added to the scores to choose experts, but not to weigh them.
    correction_bias: Tensor | None = None
    # Not with SOFTMAX. Int32 [vocab_size, top_k]: it chooses the experts by token id, and may name one twice.
    hash_table: Tensor | None = None
    log: RoutingLog = field(default_factory=RoutingLog)  # not with experts on the host
    # Set if the weights hold only some experts. A token still chooses among all, and the others add nothing.
    shard: ExpertShard | None = None

    def with_tables_on(self, device: torch.device) -> "Router":
        """Returns a router whose tensors, except for its weight, are on that device."""

        def move(table: Tensor | None) -> Tensor | None:
            return None if table is None else table.to(device)

        return replace(
            self,
            expert_scales=move(self.expert_scales),
            correction_bias=move(self.correction_bias),
            hash_table=move(self.hash_table),
        )

    def tables(self) -> list[Tensor]:
        """Returns the tensors that `with_tables_on` moves."""
        tables = (self.expert_scales, self.correction_bias, self.hash_table)
        return [table for table in tables if table is not None]


@dataclass(frozen=True)
class MoEWeights:
    """The weights of one mixture-of-experts layer. Each expert is an MLP of two projections, which may have biases."""

    router: Router
    gate_up: Weight  # every expert's first projection, gated or not, with its activation
    down: Weight
    # The two projections of an expert that every token takes. They may have formats and a width of their own.
    shared_expert: tuple[Weight, Weight] | None = None

    @property
    def num_experts(self) -> int:
        """The number of routed experts among which a token chooses, on whichever rank they are."""
        return self.router.shard.num_experts if self.router.shard else self.gate_up.num_experts

    @property
    def held_experts(self) -> range:
        """Those of them that `gate_up` and `down` hold."""
        first_expert = self.router.shard.first_expert if self.router.shard else 0
        return range(first_expert, first_expert + self.gate_up.num_experts)
