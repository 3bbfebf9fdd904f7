"""Counts the experts that a step on the Triton back end really uses."""

import math
import statistics
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from longstride.engine.engine import Engine
from longstride.kernels.ops.moe import MoEWeights
from longstride.kernels.triton import TritonKernels
from longstride.kernels.triton.moe.routing import route


def count_used_experts(engine: Engine, tier: int) -> float:
    """Runs a tier's last step again, and returns how many experts a layer uses on average. On a CPU it is NaN."""
    kernels = engine.runner.kernels
    if not isinstance(kernels, TritonKernels):
        return math.nan
    fused_moe = kernels.fused_moe
    counts = []

    def count_and_run(x: Tensor, moe: MoEWeights, num_tokens: Tensor, **options: Any) -> Tensor:
        logits = options.get("router_logits")
        if logits is None:
            logits = kernels.linear(x, moe.router.weight, num_tokens, norm=options.get("norm"), out_dtype=torch.float32)
        routing = route(kernels.gpu, logits.unsqueeze(0), moe, num_tokens, options.get("token_ids"))
        expert_ids = routing.topk_ids[: int(num_tokens) * moe.router.top_k]
        counts.append(len(set(expert_ids.tolist())))
        return fused_moe(x, moe, num_tokens, **options)

    with patch.object(kernels, "fused_moe", count_and_run):
        engine.runner.tiers[tier].step()
    return statistics.fmean(counts) if counts else math.nan


def expected_used_experts(moe: MoEWeights, num_tokens: int) -> float:
    """Returns how many experts some tokens use between them on average, if routing is uniform."""
    num_experts = moe.gate_up.num_experts
    unused_share = (1 - moe.router.top_k / num_experts) ** num_tokens
    return num_experts * (1 - unused_share)


def bytes_per_expert(moe: MoEWeights) -> int:
    return (moe.gate_up.nbytes + moe.down.nbytes) // moe.gate_up.num_experts
