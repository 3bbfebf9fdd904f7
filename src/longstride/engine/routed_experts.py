"""Carries the experts that each token was routed to from the routers to its request's outputs."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from longstride.kernels.ops.moe import Router


def allocate_routing_logs(routers: Sequence[Router], max_tokens: int, device: torch.device) -> Tensor:
    """Has steps that are captured from now on write their experts to the result: int32 [layers, tokens, top_k]."""
    experts = torch.zeros(len(routers), max_tokens, routers[0].top_k, dtype=torch.int32, device=device)
    for router, layer_experts in zip(routers, experts, strict=True):
        router.log.experts = layer_experts
    return experts


class RoutedExperts:
    """One request's experts, by position. A later row overwrites those of rejected draft tokens."""

    def __init__(self) -> None:
        self.num_tokens = 0
        self._packed = bytearray()
        self._token_bytes = 0
        self._num_taken = 0

    def record(self, position: int, experts: NDArray[np.int32]) -> None:
        """Takes a row's [tokens, layers, top_k]. It starts at `num_tokens` or earlier."""
        self._token_bytes = experts[0].nbytes
        end = position + len(experts)
        self._packed[position * self._token_bytes : end * self._token_bytes] = experts.tobytes()
        self.num_tokens = max(self.num_tokens, end)

    def take(self, end: int) -> bytes:
        """Returns those of the tokens before position `end` that no earlier call has returned."""
        start = self._num_taken
        self._num_taken = end
        return bytes(self._packed[start * self._token_bytes : end * self._token_bytes])
