"""Each drafter as one function of the whole sequence, with no cache, on transformers' modules."""

import torch
import torch.nn.functional as F
import transformers
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from tests.speculation.drafters import MASK, QWEN3, RANK, THETA, VOCABULARY


def part(tensors, prefix):
    return {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}


def norm(x, weight, eps):
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def mtp_states(target, tensors, states, following):
    """The MTP layer's normalised output at every position, from [batch, positions] of states and next tokens."""
    config = target.config
    with torch.device("meta"):
        layer = type(target.model.layers[0])(config, config.layer_types.index("full_attention"))
    embedded = norm(target.model.embed_tokens(following), 1 + tensors["mtp.pre_fc_norm_embedding.weight"], 1e-6)
    states = norm(states, 1 + tensors["mtp.pre_fc_norm_hidden.weight"], 1e-6)
    x = F.linear(torch.cat([embedded, states], dim=-1), tensors["mtp.fc.weight"])
    length = x.shape[1]
    options = {
        "position_embeddings": target.model.rotary_emb(x, torch.arange(length).expand(3, 1, -1)),
        "attention_mask": torch.full((1, 1, length, length), -torch.inf).triu(1),
    }
    x = torch.func.functional_call(layer, part(tensors, "mtp.layers.0."), (x,), options, strict=True)
    return norm(x, 1 + tensors["mtp.norm.weight"], 1e-6)


def nextn_logits(target, tensors, tokens, chain):
    """`tokens` ends with the anchor. Each draft is fed back with the state that drafted it."""
    states, logits = target.model(torch.tensor([tokens[:-1]])).last_hidden_state, []
    for place in range(len(chain)):
        newest = mtp_states(target, tensors, states, torch.tensor([tokens[1:] + chain[:place]]))[:, -1:]
        states = torch.cat([states, newest], dim=1)
        logits.append(target.lm_head(newest)[0, 0])
    return torch.stack(logits)


def tapped(target, tokens, taps):
    hidden = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
    return torch.cat([hidden[tap + 1] for tap in taps], dim=-1)


def block_states(target, tensors, tokens, taps, block, window=None):
    """Context and block as one sequence through plain Qwen3 attention, whose context rows never change."""
    config = transformers.Qwen3Config(**QWEN3 | THETA, attn_implementation="eager")
    context = norm(tapped(target, tokens, taps) @ tensors["fc.weight"].T, tensors["hidden_norm.weight"], 1e-5)
    table = tensors.get("embed_tokens.weight", target.model.embed_tokens.weight)
    x = table[torch.tensor([[tokens[-1]] + [MASK] * (block - 1)])]
    positions = torch.arange(context.shape[1] + block)
    turns = qwen3.Qwen3RotaryEmbedding(config)(x, positions[None])
    far = (positions[:, None] - positions).abs() >= (window or len(positions))
    for index, mask in enumerate([torch.where(far, -torch.inf, 0.0), None]):
        weights = part(tensors, f"layers.{index}.")
        attention, mlp = qwen3.Qwen3Attention(config, index), qwen3.Qwen3MLP(config)
        attention.load_state_dict(part(weights, "self_attn."))
        mlp.load_state_dict(part(weights, "mlp."))
        whole = torch.cat([context, norm(x, weights["input_layernorm.weight"], 1e-5)], dim=1)
        x = x + attention(whole, turns, mask)[0][:, -block:]
        x = x + mlp(norm(x, weights["post_attention_layernorm.weight"], 1e-5))
    return norm(x[0], tensors["norm.weight"], 1e-5)


def block_logits(target, tensors, states, previous):
    """The logits over the target's vocabulary, and the confidence head's log-odds if there is one."""
    logits = states @ tensors.get("lm_head.weight", target.lm_head.weight).T
    head, features = part(tensors, "markov_head."), states
    if head:
        latent = embedded = head["markov_w1.weight"][previous]
        features = torch.cat([states, embedded], dim=1)
        if "gate_proj.weight" in head:
            latent = embedded * F.linear(features, head["gate_proj.weight"], head["gate_proj.bias"]).sigmoid()
        if "joint_proj.weight" in head:
            memory, latent = torch.zeros(RANK), torch.zeros_like(embedded)
            for place, inputs in enumerate(torch.cat([embedded, states], dim=1)):
                joint = head["joint_proj.weight"] @ torch.cat([memory, inputs]) + head["joint_proj.bias"]
                keep, candidate, output = joint.view(3, RANK)
                memory, latent[place] = candidate.tanh().lerp(memory, keep.sigmoid()), output.tanh()
        logits = logits + latent @ head["markov_w2.weight"].T
    if "t2d" in tensors:
        logits = torch.full((len(logits), VOCABULARY), -torch.inf).masked_scatter(tensors["t2d"], logits)
    rater = part(tensors, "confidence_head.proj.")
    return logits, F.linear(features[:, : rater["weight"].shape[1]], rater["weight"], rater["bias"])[
        :, 0
    ] if rater else None
