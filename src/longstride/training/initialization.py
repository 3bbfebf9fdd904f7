"""Initializes a new draft model's weights, mask token and vocabulary."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from longstride.training.completions import Completion, TokenIds
from longstride.training.model import DraftModel
from longstride.training.target import FrozenTarget

NUM_SAMPLED_EMBEDDINGS = 8192
NUM_SAMPLED_COMPLETIONS = 4


@torch.no_grad()
def initialize(model: DraftModel, target: FrozenTarget, completions: Sequence[Completion]) -> None:
    _init_weights(model, target)
    _choose_vocabulary(model, target, completions)
    _init_layer_scales(model, target, completions[:NUM_SAMPLED_COMPLETIONS])


def _init_weights(model: DraftModel, target: FrozenTarget) -> None:
    recipe = model.recipe
    generator = torch.Generator().manual_seed(recipe.seed)
    embedding_rms = float(target.embedding[:NUM_SAMPLED_EMBEDDINGS].float().square().mean().sqrt())
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear):
            noise = torch.randn(module.weight.shape, generator=generator)
            module.weight.copy_(noise * _gain(name, embedding_rms) / module.in_features**0.5)

    # Without random signs, a tied LM head would begin all but certain of each input token, where L1 has no gradient.
    signs = torch.randn(model.hidden_size, generator=generator).sign().to(target.device)
    norm_weight = target.model.norm.weight.view(-1, model.hidden_size).mean(0)  # there is one for each residual stream
    model.norm.weight.copy_(norm_weight * signs / 2)

    if recipe.is_dspark:
        nn.init.zeros_(model.confidence_head.proj.get_parameter("bias"))
    if recipe.markov_rank:
        model.markov_head.markov_w1.weight.copy_(_principal_components(target.embedding, recipe.markov_rank))


def _gain(module_name: str, embedding_rms: float) -> float:
    if module_name.endswith(("o_proj", "down_proj")):
        return min(1, embedding_rms)  # a layer begins by adding about as much to the residual as the embedding did
    if "_head." in module_name:
        return 0
    return 1


def _choose_vocabulary(model: DraftModel, target: FrozenTarget, completions: Sequence[Completion]) -> None:
    """Takes the commonest tokens as the draft vocabulary, and one of the rarest as the mask token."""
    generated_counts = _count_tokens([each.token_ids[each.prompt_len :] for each in completions], model.vocab_size)
    all_counts = _count_tokens([each.token_ids for each in completions], model.vocab_size)

    # Of the tokens that were never generated, the prompts' come first, and then the lowest: BPE numbers by frequency.
    by_frequency = np.lexsort((-all_counts, -generated_counts))
    model.target_ids.copy_(torch.from_numpy(np.sort(by_frequency[: model.recipe.draft_vocab_size])))

    is_rarest = torch.from_numpy(all_counts == all_counts.min()).to(target.device)
    embedding_norms = torch.linalg.vector_norm(target.embedding, dim=1)
    model.mask_token.copy_(embedding_norms.where(is_rarest, -1).argmax())


def _init_layer_scales(model: DraftModel, target: FrozenTarget, completions: Sequence[Completion]) -> None:
    """Scales each layer's outputs by their median RMS. A first token's are thousands of times the usual size."""
    layer_outputs = torch.cat(target.hidden_states(completions)).float()[:, : model.fc.in_features]
    by_layer = layer_outputs.view(len(layer_outputs), -1, model.hidden_size)
    median_rms = by_layer.square().mean(2).sqrt().quantile(0.5, dim=0)
    model.tap_scales.copy_(1 / median_rms.clamp_min(1e-6))


def _count_tokens(sequences: list[TokenIds], vocab_size: int) -> NDArray[np.intp]:
    return np.bincount(np.concatenate(sequences), minlength=vocab_size)


def _principal_components(embedding: Tensor, rank: int) -> Tensor:
    """Returns a row of RMS 1 for each token. Similar tokens lie close, so what is learnt carries over to rare ones."""
    sample = embedding[:NUM_SAMPLED_EMBEDDINGS].float()
    axes = torch.linalg.eigh(sample.T.cov()).eigenvectors.flip(1)
    axes = axes[:, torch.arange(rank) % len(axes)]
    rows = (embedding @ axes.to(embedding.dtype)).float() - sample.mean(0) @ axes
    return nn.functional.rms_norm(rows, (rank,))
