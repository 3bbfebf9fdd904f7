"""The draft model in PyTorch. It computes what `speculation/drafters/dspark.py` does.

Modules and buffers are named as their tensors are in the published layout and in a run's checkpoint. Weights are
float32, and are cast to the activations' type where they are used.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from longstride.training.batches import BLOCKS_PER_GROUP, Batch
from longstride.training.compilation import compile_on_gpu
from longstride.training.recipe import Recipe

ROPE_THETA = 1e6
RMS_NORM_EPS = 1e-6
# All but cuDNN's, which would be planned again for each new shape.
SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class DraftModel(nn.Module):
    tap_scales: Tensor  # bring the target's layers' outputs to one size; the export folds them into `fc`
    mask_token: Tensor
    target_ids: Tensor  # the target's id for each token of the draft vocabulary, ascending

    def __init__(self, recipe: Recipe, hidden_size: int, vocab_size: int) -> None:
        super().__init__()
        self.recipe = recipe
        self.hidden_size = hidden_size
        self.vocab_size = vocab_size

        self.fc = _Linear(len(recipe.taps) * hidden_size, hidden_size)
        self.hidden_norm = _RMSNorm(hidden_size)
        self.norm = _RMSNorm(hidden_size)
        self.layers = nn.ModuleList(_DecoderLayer(recipe, hidden_size) for _ in range(recipe.layers))
        if recipe.markov_rank:
            self.markov_head = _MarkovHead(vocab_size, recipe.markov_rank, recipe.draft_vocab_size)
        if recipe.is_dspark:
            self.confidence_head = _ConfidenceHead(hidden_size + recipe.markov_rank)

        self.register_buffer("tap_scales", torch.ones(len(recipe.taps)))
        self.register_buffer("mask_token", torch.zeros(1, dtype=torch.int64))
        self.register_buffer("target_ids", torch.arange(recipe.draft_vocab_size))

    def forward(self, batch: Batch, embedding: Tensor) -> Tensor:
        """Returns each draft token's features: its final hidden state, then the previous token's Markov embedding.

        The arithmetic is in the type of `embedding`, which is the target's.
        """
        recipe = self.recipe
        dtype = embedding.dtype
        context = self._project_context(batch.hidden_states, dtype)

        mask_ids = self.mask_token.expand(*batch.anchors.shape, recipe.block_size - 1)
        block_ids = torch.cat([batch.anchor_token_ids[..., None], mask_ids], dim=2)
        hidden_states = F.embedding(block_ids.flatten(), embedding)

        cos_sin = _rope_cos_sin(batch.positions, recipe.head_size)
        inputs = _AttentionInputs(
            context=context,
            q_cos_sin=cos_sin[len(context) :].clone(),
            k_cos_sin=cos_sin,
            key_indices=batch.key_indices,
            mask=_attention_mask(batch, recipe, dtype),
        )
        for layer in self.layers:
            hidden_states = layer(hidden_states, inputs)

        blocks = hidden_states.view(-1, recipe.block_size, self.hidden_size)
        draft_states = blocks[:, -recipe.drafts :].flatten(0, 1)
        features: Tensor = self.norm(draft_states.index_select(0, batch.draft_indices))
        if not recipe.markov_rank:
            return features
        previous = self.markov_head.markov_w1.weight.index_select(0, batch.previous_ids)
        return torch.cat([features, previous.to(dtype)], dim=1)

    def logits(self, features: Tensor, lm_head: Tensor) -> Tensor:
        """Returns logits over the draft vocabulary. `lm_head` holds the target's rows for it."""
        logits = F.linear(features[:, : self.hidden_size], lm_head)
        if self.recipe.markov_rank:
            markov_w2 = self.markov_head.markov_w2.weight
            logits.addmm_(features[:, self.hidden_size :], markov_w2.T.to(lm_head.dtype))
        return logits

    def confidence(self, features: Tensor) -> Tensor:
        """Returns DSpark's log-odds that each draft token is accepted if those before it are."""
        log_odds: Tensor = self.confidence_head.proj(features.float())
        return log_odds[:, 0]

    def _project_context(self, target_states: Tensor, dtype: torch.dtype) -> Tensor:
        weight_by_layer = self.fc.weight.view(self.hidden_size, -1, self.hidden_size) * self.tap_scales[:, None]
        layer_outputs = target_states[:, : -self.hidden_size]
        context: Tensor = self.hidden_norm(F.linear(layer_outputs.to(dtype), weight_by_layer.flatten(1).to(dtype)))
        return context


class _AttentionInputs(NamedTuple):
    """What the attention of every layer shares."""

    context: Tensor
    q_cos_sin: Tensor  # of the blocks' tokens
    k_cos_sin: Tensor  # of the context's tokens, and then of the blocks'
    key_indices: Tensor
    mask: Tensor


class _Linear(nn.Linear):
    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype))


class _RMSNorm(nn.RMSNorm):
    def __init__(self, size: int) -> None:
        super().__init__(size, RMS_NORM_EPS)

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), RMS_NORM_EPS)


class _MarkovHead(nn.Module):
    def __init__(self, vocab_size: int, rank: int, draft_vocab_size: int) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(vocab_size, rank)
        self.markov_w2 = nn.Linear(rank, draft_vocab_size, bias=False)


class _ConfidenceHead(nn.Module):
    def __init__(self, in_features: int) -> None:
        super().__init__()
        self.proj = nn.Linear(in_features, 1)


class _MLP(nn.Module):
    def __init__(self, hidden_size: int, intermediate_size: int) -> None:
        super().__init__()
        self.gate_proj = _Linear(hidden_size, intermediate_size)
        self.up_proj = _Linear(hidden_size, intermediate_size)
        self.down_proj = _Linear(intermediate_size, hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))
        return output


class _DecoderLayer(nn.Module):
    def __init__(self, recipe: Recipe, hidden_size: int) -> None:
        super().__init__()
        self.input_layernorm = _RMSNorm(hidden_size)
        self.post_attention_layernorm = _RMSNorm(hidden_size)
        self.self_attn = _Attention(recipe, hidden_size)
        self.mlp = _MLP(hidden_size, recipe.intermediate_size)

    def forward(self, hidden_states: Tensor, inputs: _AttentionInputs) -> Tensor:
        attention_output: Tensor = self.self_attn(self.input_layernorm(hidden_states), inputs)
        hidden_states = hidden_states + attention_output
        mlp_output: Tensor = self.mlp(self.post_attention_layernorm(hidden_states))
        return hidden_states + mlp_output


class _Attention(nn.Module):
    def __init__(self, recipe: Recipe, hidden_size: int) -> None:
        super().__init__()
        self.head_dim = recipe.head_size
        self.num_kv_heads = recipe.kv_heads
        q_size = recipe.heads * self.head_dim
        kv_size = self.num_kv_heads * self.head_dim

        self.q_proj = _Linear(hidden_size, q_size)
        self.k_proj = _Linear(hidden_size, kv_size)
        self.v_proj = _Linear(hidden_size, kv_size)
        self.o_proj = _Linear(q_size, hidden_size)
        self.q_norm = _RMSNorm(self.head_dim)
        self.k_norm = _RMSNorm(self.head_dim)

    def forward(self, x: Tensor, inputs: _AttentionInputs) -> Tensor:
        num_tokens = len(x)
        num_groups = len(inputs.key_indices)
        grouped_shape = (num_groups, -1, self.num_kv_heads, self.head_dim)

        context_and_blocks = torch.cat([inputs.context, x])
        q = _rms_norm_rope(self.q_proj(x), self.q_norm.weight, inputs.q_cos_sin)
        k = _rms_norm_rope(self.k_proj(context_and_blocks), self.k_norm.weight, inputs.k_cos_sin)
        v = self.v_proj(context_and_blocks)
        key_indices = inputs.key_indices.flatten()
        k = k.index_select(0, key_indices).view(grouped_shape)
        v = v.index_select(0, key_indices).view(grouped_shape)

        # The fused GPU kernel that takes a mask does not take GQA, so the query heads of a KV head become query rows.
        q = q.view(num_tokens, self.num_kv_heads, -1, self.head_dim)
        q = q.transpose(1, 2).reshape(grouped_shape)
        with sdpa_kernel(SDPA_BACKENDS):
            out = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), inputs.mask)

        out = torch.unflatten(out, 2, (num_tokens // num_groups, -1))
        output: Tensor = self.o_proj(out.transpose(1, 2).reshape(num_tokens, -1))
        return output


def _attention_mask(batch: Batch, recipe: Recipe, dtype: torch.dtype) -> Tensor:
    """Returns an additive [groups, 1, queries, keys] mask: a block sees itself and the context before its anchor."""
    num_groups, num_keys = batch.key_indices.shape
    device = batch.key_indices.device
    num_context_keys = num_keys - BLOCKS_PER_GROUP * recipe.block_size

    sees_block = torch.eye(BLOCKS_PER_GROUP, dtype=torch.bool, device=device)
    sees_block = sees_block.repeat_interleave(recipe.block_size, dim=1).expand(num_groups, -1, -1)
    sees_context = torch.arange(num_context_keys, device=device) < batch.anchors[..., None]
    block_mask = torch.cat([sees_block, sees_context], dim=2).to(dtype).log()

    rows_per_block = recipe.block_size * recipe.heads // recipe.kv_heads
    row_mask = block_mask[:, :, None].expand(-1, -1, rows_per_block, -1).flatten(1, 2)
    return row_mask[:, None]


def _rope_cos_sin(positions: Tensor, head_dim: int) -> Tensor:
    """Returns [tokens, 2, head_dim] cosines and sines. The first half's sines are negated, as rotate-half needs."""
    inv_freq = ROPE_THETA ** (torch.arange(0, head_dim, 2, device=positions.device) / -head_dim)
    angles = positions[:, None, None] * inv_freq
    angles = torch.cat([-angles, angles], dim=2)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


@compile_on_gpu
def _rms_norm_rope(x: Tensor, weight: Tensor, cos_sin: Tensor) -> Tensor:
    head_dim = len(weight)
    heads = torch.unflatten(x, 1, (-1, head_dim)).float()
    heads = F.rms_norm(heads, weight.shape, weight, RMS_NORM_EPS)
    rotated = heads * cos_sin[:, :1] + heads.roll(head_dim // 2, 2) * cos_sin[:, 1:]
    return rotated.flatten(1).to(x.dtype)
