"""Each draft model as one function of the whole sequence, with no cache, built from transformers' modules.

`tokens` always ends with the anchor.
"""

import torch
import torch.nn.functional as F
import transformers
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from tests.speculation.drafters import HEAD_RANK, MASK_TOKEN_ID, QWEN3, ROPE, VOCAB_SIZE

MTP_EPS = 1e-6
BLOCK_EPS = QWEN3["rms_norm_eps"]


def with_prefix(tensors, prefix):
    """Returns the tensors whose names begin with `prefix`, under the rest of their names."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def rms_norm(x, weight, eps):
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def mtp_hidden_states(target, tensors, hidden_states, next_token_ids):
    """Returns the MTP layer's normalized output at each of [batch, positions]."""
    embeddings = target.model.embed_tokens(next_token_ids)
    embeddings = rms_norm(embeddings, 1 + tensors["mtp.pre_fc_norm_embedding.weight"], MTP_EPS)
    hidden_states = rms_norm(hidden_states, 1 + tensors["mtp.pre_fc_norm_hidden.weight"], MTP_EPS)
    x = F.linear(torch.cat([embeddings, hidden_states], dim=-1), tensors["mtp.fc.weight"])

    layer_class = type(target.model.layers[0])
    with torch.device("meta"):
        layer = layer_class(target.config, target.config.layer_types.index("full_attention"))
    seq_len = x.shape[1]
    keywords = {
        "position_embeddings": target.model.rotary_emb(x, torch.arange(seq_len).expand(3, 1, -1)),
        "attention_mask": torch.full((1, 1, seq_len, seq_len), -torch.inf).triu(1),
    }
    x = torch.func.functional_call(layer, with_prefix(tensors, "mtp.layers.0."), (x,), keywords, strict=True)
    return rms_norm(x, 1 + tensors["mtp.norm.weight"], MTP_EPS)


def mtp_logits(target, tensors, tokens, draft_ids):
    """Returns each draft token's logits. Each is fed back together with the hidden state that drafted it."""
    hidden_states = target.model(torch.tensor([tokens[:-1]])).last_hidden_state
    logits = []
    for index in range(len(draft_ids)):
        next_token_ids = torch.tensor([tokens[1:] + draft_ids[:index]])
        newest = mtp_hidden_states(target, tensors, hidden_states, next_token_ids)[:, -1:]
        hidden_states = torch.cat([hidden_states, newest], dim=1)
        logits.append(target.lm_head(newest)[0, 0])
    return torch.stack(logits)


def target_hidden_states(target, tokens, layer_ids):
    """Returns the outputs of those layers side by side, for every token before the anchor."""
    hidden_states = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
    return torch.cat([hidden_states[layer_id + 1] for layer_id in layer_ids], dim=-1)


def block_hidden_states(target, tensors, tokens, layer_ids, block_size, window=None):
    """Runs the context and the block as one sequence through plain Qwen3 attention. The context's rows never change.

    Only the first of the two layers has the sliding `window`.
    """
    config = transformers.Qwen3Config(**QWEN3 | ROPE, attn_implementation="eager")
    context = target_hidden_states(target, tokens, layer_ids) @ tensors["fc.weight"].T
    context = rms_norm(context, tensors["hidden_norm.weight"], BLOCK_EPS)
    embedding = tensors.get("embed_tokens.weight", target.model.embed_tokens.weight)
    x = embedding[torch.tensor([[tokens[-1]] + [MASK_TOKEN_ID] * (block_size - 1)])]

    positions = torch.arange(context.shape[1] + block_size)
    cos_sin = qwen3.Qwen3RotaryEmbedding(config)(x, positions[None])
    is_outside_window = (positions[:, None] - positions).abs() >= (window or len(positions))
    masks = [torch.where(is_outside_window, -torch.inf, 0.0), None]

    for index, mask in enumerate(masks):
        weights = with_prefix(tensors, f"layers.{index}.")
        attention = qwen3.Qwen3Attention(config, index)
        attention.load_state_dict(with_prefix(weights, "self_attn."))
        mlp = qwen3.Qwen3MLP(config)
        mlp.load_state_dict(with_prefix(weights, "mlp."))

        sequence = torch.cat([context, rms_norm(x, weights["input_layernorm.weight"], BLOCK_EPS)], dim=1)
        attended, _ = attention(sequence, cos_sin, mask)
        x = x + attended[:, -block_size:]
        x = x + mlp(rms_norm(x, weights["post_attention_layernorm.weight"], BLOCK_EPS))
    return rms_norm(x[0], tensors["norm.weight"], BLOCK_EPS)


def markov_latent(head, hidden_states, embeddings):
    """Returns what a Markov head projects onto the vocabulary, from the embeddings of the previous tokens."""
    if "gate_proj.weight" in head:
        features = torch.cat([hidden_states, embeddings], dim=1)
        return embeddings * F.linear(features, head["gate_proj.weight"], head["gate_proj.bias"]).sigmoid()
    if "joint_proj.weight" not in head:
        return embeddings

    state = torch.zeros(HEAD_RANK)
    outputs = []
    for inputs in torch.cat([embeddings, hidden_states], dim=1):
        joint = head["joint_proj.weight"] @ torch.cat([state, inputs]) + head["joint_proj.bias"]
        keep, candidate, output = joint.view(3, HEAD_RANK)
        state = candidate.tanh().lerp(state, keep.sigmoid())
        outputs.append(output.tanh())
    return torch.stack(outputs)


def block_logits(target, tensors, hidden_states, previous_ids):
    """Returns the logits over the target's vocabulary, and the confidence head's log-odds or None."""
    logits = hidden_states @ tensors.get("lm_head.weight", target.lm_head.weight).T
    features = hidden_states
    markov_head = with_prefix(tensors, "markov_head.")
    if markov_head:
        embeddings = markov_head["markov_w1.weight"][previous_ids]
        features = torch.cat([hidden_states, embeddings], dim=1)
        logits = logits + markov_latent(markov_head, hidden_states, embeddings) @ markov_head["markov_w2.weight"].T
    if "t2d" in tensors:
        logits = torch.full((len(logits), VOCAB_SIZE), -torch.inf).masked_scatter(tensors["t2d"], logits)

    confidence_head = with_prefix(tensors, "confidence_head.proj.")
    if not confidence_head:
        return logits, None
    in_features = confidence_head["weight"].shape[1]
    log_odds = F.linear(features[:, :in_features], confidence_head["weight"], confidence_head["bias"])
    return logits, log_odds[:, 0]
