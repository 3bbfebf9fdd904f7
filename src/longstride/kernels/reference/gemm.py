"""GEMM and MoE on dequantized weights."""

import torch
import torch.nn.functional as F
from torch import Tensor

from longstride.kernels.ops.moe import MoEWeights
from longstride.kernels.weights import Weight, WeightFormat, dequantize, round_to_fp8


def dequantize_rows(weight: Weight, rows: slice) -> Tensor:
    if weight.scales is None:
        return weight.data[rows].float()
    zeros = None if weight.zeros is None else weight.zeros[rows]
    return dequantize(weight.data[rows], weight.scales[rows], zeros, weight.format)


def gemm(x: Tensor, weight: Weight, expert: int = 0) -> Tensor:
    """Multiplies by one expert's matrix, with its bias, output scale and SwiGLU."""
    if weight.input_permutation is not None:
        x = x[:, weight.input_permutation[expert]]
    if weight.format is WeightFormat.FP8_W8A8:
        values, scales = round_to_fp8(x, weight.group_size)
        x = dequantize(values, scales)

    start = expert * weight.out_features
    rows = slice(start, start + weight.out_features)
    bias = None if weight.bias is None else weight.bias[rows]
    output = F.linear(x, dequantize_rows(weight, rows), bias) * weight.output_scale
    if not weight.gated:
        return output

    gate, up = output.chunk(2, dim=1)
    limit = weight.swiglu_limit
    return F.silu(gate.clamp_max(limit)) * up.clamp(-limit, limit)


def add_experts(x: Tensor, moe: MoEWeights, token_ids: Tensor | None, out: Tensor) -> None:
    """Adds the weighted outputs of each token's experts to `out`."""
    num_experts = moe.gate_up.num_experts
    router_logits = gemm(x, moe.router)
    topk_weights, topk_ids = _select_experts(router_logits[:, :num_experts], moe, token_ids)

    for expert in torch.unique(topk_ids).tolist():
        tokens, choices = torch.where(topk_ids == expert)
        hidden_states = gemm(x[tokens], moe.gate_up, expert)
        output = gemm(hidden_states, moe.down, expert)
        out.index_add_(0, tokens, topk_weights[tokens, choices, None] * output)

    if moe.shared_expert:
        gate_up, down = moe.shared_expert
        output = gemm(gemm(x, gate_up), down)
        has_gate = router_logits.shape[1] > num_experts
        if has_gate:
            output = router_logits[:, num_experts:].sigmoid() * output
        out += output


def _select_experts(router_logits: Tensor, moe: MoEWeights, token_ids: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns the routing weights and the experts of each token, both [tokens, top_k]."""
    if moe.softplus:
        weights = F.softplus(router_logits).sqrt()
        scores = weights
    else:
        weights = router_logits.softmax(1)
        scores = router_logits
    if moe.correction_bias is not None:
        scores = scores + moe.correction_bias

    if moe.hash_table is None:
        ranked = scores.argsort(dim=1, descending=True, stable=True)
        topk_ids = ranked[:, : moe.top_k]
    else:
        assert token_ids is not None
        topk_ids = moe.hash_table[token_ids[: len(scores)]].long()

    topk_weights = weights.gather(1, topk_ids)
    if moe.renormalize:
        topk_weights /= topk_weights.sum(1, keepdim=True) + 1e-20
    return topk_weights, topk_ids
