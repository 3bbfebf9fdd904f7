"""Counts the experts that a step on the Triton back end really uses."""

import math
import statistics

from torch import Tensor

from benchmarks.common.patching import replace_function
from longstride.engine.engine import Engine
from longstride.kernels.ops.moe import MoEWeights
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.moe import fused_moe
from longstride.kernels.triton.moe.routing import Routing, route


def count_used_experts(engine: Engine, tier: int) -> float:
    """Runs a tier's last step again, and returns how many experts a layer uses on average. On a CPU it is NaN."""
    counts = []

    def route_and_count(
        gpu: Gpu, logits: Tensor, moe: MoEWeights, num_tokens: Tensor, token_ids: Tensor | None = None
    ) -> Routing:
        routing = route(gpu, logits, moe, num_tokens, token_ids)
        expert_ids = routing.topk_ids[: int(num_tokens) * moe.router.top_k]
        counts.append(len(set(expert_ids.tolist())))
        return routing

    with replace_function(fused_moe, route, route_and_count):
        engine.runner.tiers[tier].step()
    return statistics.fmean(counts) if counts else math.nan


def expected_used_experts(moe: MoEWeights, num_tokens: int) -> float:
    """Returns how many experts some tokens use between them on average, if routing is uniform."""
    num_experts = moe.gate_up.num_experts
    unused_share = (1 - moe.router.top_k / num_experts) ** num_tokens
    return num_experts * (1 - unused_share)


def bytes_per_expert(moe: MoEWeights) -> int:
    return (moe.gate_up.nbytes + moe.down.nbytes) // moe.gate_up.num_experts
