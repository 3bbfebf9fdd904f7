"""The drafter in PyTorch, under its published tensor names. It computes what `speculation/drafters/dspark.py` does."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from longstride.training.batches import BUNDLE, Batch
from longstride.training.fusion import fused
from longstride.training.recipe import Recipe

THETA, EPS = 1e6, 1e-6
# cuDNN's would be planned again for each new shape.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class DraftModel(nn.Module):
    tap_scales: Tensor  # bring the tapped layers' outputs to one size; the export folds them into `fc`
    mask_token: Tensor
    target_ids: Tensor  # of the draft vocabulary, rising

    def __init__(self, recipe: Recipe, hidden: int, vocabulary: int) -> None:
        super().__init__()
        self.recipe, self.hidden, self.vocabulary = recipe, hidden, vocabulary
        self.fc = _Linear(len(recipe.taps) * hidden, hidden)
        self.hidden_norm, self.norm = _Norm(hidden), _Norm(hidden)
        self.layers = nn.ModuleList(_Layer(recipe, hidden) for _ in range(recipe.layers))
        if rank := recipe.markov_rank:
            self.markov_head = _Markov(vocabulary, rank, recipe.draft_vocab_size)
        if recipe.dspark:
            self.confidence_head = nn.ModuleDict({"proj": nn.Linear(hidden + rank, 1)})
        self.register_buffer("tap_scales", torch.ones(len(recipe.taps)))
        self.register_buffer("mask_token", torch.zeros(1, dtype=torch.int64))
        self.register_buffer("target_ids", torch.arange(recipe.draft_vocab_size))

    def forward(self, batch: Batch, embedding: Tensor) -> Tensor:
        """Each draft's features: its normalised state, and then the Markov row of the token before it.

        The arithmetic is in the embedding's type.
        """
        recipe, dtype = self.recipe, embedding.dtype
        fuse = self.fc.weight.view(self.hidden, -1, self.hidden) * self.tap_scales[:, None]
        context = self.hidden_norm(F.linear(batch.states[:, : -self.hidden].to(dtype), fuse.flatten(1).to(dtype)))

        masks = self.mask_token.expand(*batch.anchors.shape, recipe.block - 1)
        stream = F.embedding(torch.cat([batch.anchor_tokens[..., None], masks], dim=2).flatten(), embedding)
        turns = _turns(batch.positions, recipe.head_size)
        sight = _Sight(context, turns[len(context) :].clone(), turns, batch.keys, _bias(batch, recipe, dtype))
        for layer in self.layers:
            stream = layer(stream, sight)

        predicting = stream.view(-1, recipe.block, self.hidden)[:, -recipe.drafts :].flatten(0, 1)
        states: Tensor = self.norm(predicting.index_select(0, batch.rows))
        if not recipe.markov_rank:
            return states
        return torch.cat([states, self.markov_head.markov_w1.weight.index_select(0, batch.previous).to(dtype)], dim=1)

    def logits(self, features: Tensor, head: Tensor) -> Tensor:
        """`head` has the target's rows for the draft vocabulary."""
        logits = F.linear(features[:, : self.hidden], head)
        if self.recipe.markov_rank:
            logits.addmm_(features[:, self.hidden :], self.markov_head.markov_w2.weight.T.to(head.dtype))
        return logits

    def odds(self, features: Tensor) -> Tensor:
        """DSpark's log-odds that each draft is accepted if those before it are."""
        odds: Tensor = self.confidence_head["proj"](features.float())
        return odds[:, 0]


class _Sight(NamedTuple):
    """What every layer's attention is given."""

    context: Tensor
    query_turns: Tensor
    key_turns: Tensor
    keys: Tensor
    bias: Tensor


class _Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype))


class _Norm(nn.RMSNorm):
    def __init__(self, size: int) -> None:
        super().__init__(size, EPS)

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), EPS)


class _Markov(nn.Module):
    def __init__(self, vocabulary: int, rank: int, outputs: int) -> None:
        super().__init__()
        self.markov_w1, self.markov_w2 = nn.Embedding(vocabulary, rank), nn.Linear(rank, outputs, bias=False)


class _Layer(nn.Module):
    def __init__(self, recipe: Recipe, hidden: int) -> None:
        super().__init__()
        self.input_layernorm, self.post_attention_layernorm = _Norm(hidden), _Norm(hidden)
        self.self_attn = _Attention(recipe, hidden)
        wide = recipe.intermediate_size
        sizes = {"gate_proj": (hidden, wide), "up_proj": (hidden, wide), "down_proj": (wide, hidden)}
        self.mlp = nn.ModuleDict({name: _Linear(*size) for name, size in sizes.items()})

    def forward(self, stream: Tensor, sight: _Sight) -> Tensor:
        attended: Tensor = self.self_attn(self.input_layernorm(stream), sight)
        stream = stream + attended
        x, mlp = self.post_attention_layernorm(stream), self.mlp
        added: Tensor = mlp["down_proj"](F.silu(mlp["gate_proj"](x)) * mlp["up_proj"](x))
        return stream + added


class _Attention(nn.Module):
    def __init__(self, recipe: Recipe, hidden: int) -> None:
        super().__init__()
        self.size, self.kv_heads = recipe.head_size, recipe.kv_heads
        self.q_proj = _Linear(hidden, recipe.heads * self.size)
        self.k_proj = _Linear(hidden, recipe.kv_heads * self.size)
        self.v_proj = _Linear(hidden, recipe.kv_heads * self.size)
        self.o_proj = _Linear(recipe.heads * self.size, hidden)
        self.q_norm, self.k_norm = _Norm(self.size), _Norm(self.size)

    def forward(self, x: Tensor, sight: _Sight) -> Tensor:
        both, bundles, heads = torch.cat([sight.context, x]), len(sight.keys), (self.kv_heads, self.size)
        q = _normalize_and_rotate(self.q_proj(x), self.q_norm.weight, sight.query_turns)
        k = _normalize_and_rotate(self.k_proj(both), self.k_norm.weight, sight.key_turns)
        k, v = (y.index_select(0, sight.keys.flatten()).view(bundles, -1, *heads) for y in (k, self.v_proj(both)))
        # The fused GPU kernel that takes a mask takes no grouped heads, so a group's heads become rows.
        q = q.view(len(x), self.kv_heads, -1, self.size).transpose(1, 2).reshape(bundles, -1, *heads)
        with sdpa_kernel(ATTENTION):
            read = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), sight.bias)
        out: Tensor = self.o_proj(torch.unflatten(read, 2, (len(x) // bundles, -1)).transpose(1, 2).reshape(len(x), -1))
        return out


def _bias(batch: Batch, recipe: Recipe, dtype: torch.dtype) -> Tensor:
    """[bundles, 1, rows * heads of a group, keys]: a row sees its own block, and the context before its anchor."""
    (bundles, keys), device = batch.keys.shape, batch.keys.device
    blocks = torch.eye(BUNDLE, dtype=torch.bool, device=device).repeat_interleave(recipe.block, dim=1)
    context = torch.arange(keys - blocks.shape[1], device=device) < batch.anchors[..., None]
    bias = torch.cat([blocks.expand(bundles, -1, -1), context], dim=2).to(dtype).log()
    return bias[:, :, None].expand(-1, -1, recipe.block * recipe.heads // recipe.kv_heads, -1).flatten(1, 2)[:, None]


def _turns(positions: Tensor, size: int) -> Tensor:
    angles = positions[:, None, None] * THETA ** (torch.arange(0, size, 2, device=positions.device) / -size)
    angles = torch.cat([-angles, angles], dim=2)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


@fused
def _normalize_and_rotate(x: Tensor, weight: Tensor, turns: Tensor) -> Tensor:
    heads = F.rms_norm(torch.unflatten(x, 1, (-1, len(weight))).float(), weight.shape, weight, EPS)
    return (heads * turns[:, :1] + heads.roll(len(weight) // 2, 2) * turns[:, 1:]).flatten(1).to(x.dtype)
