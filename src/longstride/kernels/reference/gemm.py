"""GEMM and MoE on dequantized weights."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from longstride.kernels.ops.moe import MoEWeights, Router, Scoring
from longstride.kernels.weights import SWIGLU_OAI_ALPHA, Activation, Weight, WeightFormat, dequantize, round_to_fp8

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.IDENTITY: lambda x: x,
    Activation.SILU: F.silu,
    Activation.GELU_TANH: lambda x: F.gelu(x, approximate="tanh"),
    Activation.RELU2: lambda x: x.relu().square(),
    Activation.SWIGLU_OAI: lambda x: x * torch.sigmoid(SWIGLU_OAI_ALPHA * x),
}


def dequantize_rows(weight: Weight, rows: slice) -> Tensor:
    if weight.halves:  # `rows` are those of one expert
        half_rows = slice(rows.start // 2, rows.stop // 2)
        return torch.cat([dequantize_rows(half, half_rows) for half in weight.halves])
    if weight.scales is None:
        return weight.data[rows].float()
    zeros = None if weight.zeros is None else weight.zeros[rows]
    return dequantize(weight.data[rows], weight.scales[rows], zeros, weight.format)


def gemm(x: Tensor, weight: Weight, expert: int = 0) -> Tensor:
    """Multiplies by one expert's matrix, with its bias, activation and output scale."""
    if weight.input_permutation is not None:
        x = F.pad(x, (0, 1))[:, weight.input_permutation[expert]]  # -1 finds the zeros
    if weight.format is WeightFormat.FP8_W8A8:
        values, scales = round_to_fp8(x, weight.group_size)
        x = dequantize(values, scales)

    start = expert * weight.out_features
    rows = slice(start, start + weight.out_features)
    bias = None if weight.bias is None else weight.bias[rows]
    output = F.linear(x, dequantize_rows(weight, rows), bias)
    activate = _ACTIVATIONS[weight.activation]
    if not weight.gated:
        return activate(output) * weight.output_scale

    gate, up = output.chunk(2, dim=1)
    limit = weight.swiglu_limit
    up = up.clamp(-limit, limit)
    if weight.activation is Activation.SWIGLU_OAI:
        up = up + 1
    return activate(gate.clamp_max(limit)) * up


def add_experts(
    x: Tensor, moe: MoEWeights, token_ids: Tensor | None, router_logits: Tensor | None, out: Tensor
) -> None:
    """Adds the weighted outputs of each token's experts to `out`."""
    num_experts = moe.num_experts
    router_logits = gemm(x, moe.router.weight) if router_logits is None else router_logits[: len(x)]
    topk_weights, topk_ids = _select_experts(router_logits[:, :num_experts], moe.router, token_ids)
    if moe.router.log.experts is not None:
        moe.router.log.experts[: len(x)] = topk_ids

    for expert in torch.unique(topk_ids).tolist():
        if expert not in moe.held_experts:
            continue
        index = moe.held_experts.index(expert)
        tokens, choices = torch.where(topk_ids == expert)
        hidden_states = gemm(x[tokens], moe.gate_up, index)
        output = gemm(hidden_states, moe.down, index)
        out.index_add_(0, tokens, topk_weights[tokens, choices, None] * output)

    if moe.shared_expert:
        gate_up, down = moe.shared_expert
        output = gemm(gemm(x, gate_up), down)
        has_gate = router_logits.shape[1] > num_experts
        if has_gate:
            output = router_logits[:, num_experts:].sigmoid() * output
        out += output


def _select_experts(logits: Tensor, router: Router, token_ids: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns the routing weights and the experts of each token, both [tokens, top_k]."""
    if router.scoring is Scoring.SOFTMAX:
        weights = logits.softmax(1)
        scores = logits
    else:
        weights = logits.sigmoid() if router.scoring is Scoring.SIGMOID else F.softplus(logits).sqrt()
        scores = weights
    if router.correction_bias is not None:
        scores = scores + router.correction_bias

    if router.hash_table is None:
        ranked = scores.argsort(dim=1, descending=True, stable=True)
        topk_ids = ranked[:, : router.top_k]
    else:
        assert token_ids is not None
        topk_ids = router.hash_table[token_ids[: len(scores)]].long()

    topk_weights = weights.gather(1, topk_ids)
    if router.renormalize:
        topk_weights /= topk_weights.sum(1, keepdim=True) + 1e-20
    if router.expert_scales is not None:
        topk_weights *= router.expert_scales[topk_ids]
    return topk_weights, topk_ids
