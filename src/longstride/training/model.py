"""The drafter in PyTorch, under its published tensor names. It computes what `speculation/dspark.py` does."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from longstride.training.batches import Batch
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
        self.fc = nn.Linear(len(recipe.taps) * hidden, hidden, bias=False)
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
        """Each draft's features: its normalised state, and then the Markov row of the token before it."""
        recipe, (items, length, _), device = self.recipe, batch.states.shape, embedding.device
        tapped = batch.states.view(items, length, -1, self.hidden)[:, :, :-1]
        context = self.hidden_norm(self.fc((tapped * self.tap_scales[:, None]).flatten(2)))

        masks = self.mask_token.expand(*batch.anchors.shape, recipe.block - 1)
        stream = F.embedding(torch.cat([batch.anchor_tokens[..., None], masks], dim=2).flatten(1), embedding).float()
        earlier = torch.arange(length, device=device).expand(items, -1)
        within = (batch.anchors[..., None] + torch.arange(recipe.block, device=device)).flatten(1)
        turns = _turns(torch.cat([earlier, within], dim=1), recipe.head_size)
        visible = _visible(batch.anchors, length, recipe.block)
        for layer in self.layers:
            stream = layer(stream, context, turns, visible)

        predicting = stream.view(-1, recipe.block, self.hidden)[:, -recipe.drafts :].flatten(0, 1)
        states: Tensor = self.norm(predicting.index_select(0, batch.rows))
        return torch.cat([states, self.markov_head.markov_w1(batch.previous)], dim=1) if recipe.markov_rank else states

    def logits(self, features: Tensor, head: Tensor) -> Tensor:
        """`head` has the target's rows for the draft vocabulary."""
        logits = F.linear(features[:, : self.hidden], head)
        if self.recipe.markov_rank:
            return torch.addmm(logits, features[:, self.hidden :], self.markov_head.markov_w2.weight.T)
        return logits

    def odds(self, features: Tensor) -> Tensor:
        """DSpark's log-odds that each draft is accepted if those before it are."""
        odds: Tensor = self.confidence_head["proj"](features)
        return odds[:, 0].float()


class _Norm(nn.RMSNorm):
    def __init__(self, size: int) -> None:
        super().__init__(size, EPS)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.float())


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
        self.mlp = nn.ModuleDict({name: nn.Linear(*size, bias=False) for name, size in sizes.items()})

    def forward(self, stream: Tensor, context: Tensor, turns: Tensor, visible: Tensor) -> Tensor:
        attended: Tensor = self.self_attn(self.input_layernorm(stream), context, turns, visible)
        stream = stream + attended
        x, mlp = self.post_attention_layernorm(stream), self.mlp
        added: Tensor = mlp["down_proj"](F.silu(mlp["gate_proj"](x)) * mlp["up_proj"](x))
        return stream + added


class _Attention(nn.Module):
    def __init__(self, recipe: Recipe, hidden: int) -> None:
        super().__init__()
        self.size, self.group = recipe.head_size, recipe.heads // recipe.kv_heads
        self.q_proj = nn.Linear(hidden, recipe.heads * self.size, bias=False)
        self.k_proj = nn.Linear(hidden, recipe.kv_heads * self.size, bias=False)
        self.v_proj = nn.Linear(hidden, recipe.kv_heads * self.size, bias=False)
        self.o_proj = nn.Linear(recipe.heads * self.size, hidden, bias=False)
        self.q_norm, self.k_norm = _Norm(self.size), _Norm(self.size)

    def forward(self, x: Tensor, context: Tensor, turns: Tensor, visible: Tensor) -> Tensor:
        both = torch.cat([context, x], dim=1)
        q, k, v = (y.unflatten(2, (-1, self.size)) for y in (self.q_proj(x), self.k_proj(both), self.v_proj(both)))
        q, k = _rotate(self.q_norm(q), turns[:, :, context.shape[1] :]), _rotate(self.k_norm(k), turns)
        # The fused GPU kernel that takes a mask takes no grouped heads.
        k, v = (y[:, :, :, None].expand(-1, -1, -1, self.group, -1).flatten(2, 3) for y in (k, v))
        with sdpa_kernel(ATTENTION):
            read = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), visible)
        out: Tensor = self.o_proj(read.transpose(1, 2).flatten(2))
        return out


def _visible(anchors: Tensor, length: int, block: int) -> Tensor:
    """[items, 1, block rows, positions + block rows]: a row sees the context before its anchor, and its own block."""
    owners = torch.arange(anchors.shape[1] * block, device=anchors.device) // block
    context = torch.arange(length, device=anchors.device) < anchors[:, owners, None]
    return torch.cat([context, (owners[:, None] == owners).expand(len(anchors), -1, -1)], dim=2)[:, None]


def _turns(positions: Tensor, size: int) -> Tensor:
    angles = positions[..., None, None] * THETA ** (torch.arange(0, size, 2, device=positions.device) / -size)
    return torch.stack([angles.cos(), angles.sin()])


def _rotate(x: Tensor, turns: Tensor) -> Tensor:
    (first, second), (cos, sin) = x.chunk(2, dim=-1), turns
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
