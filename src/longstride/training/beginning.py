"""A new drafter's weights, mask token and vocabulary."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from longstride.training.answers import Answer
from longstride.training.model import DraftModel
from longstride.training.target import Target

SAMPLED_ROWS, SAMPLED_ANSWERS = 8192, 4


@torch.no_grad()
def initialize(model: DraftModel, target: Target, answers: Sequence[Answer]) -> None:
    recipe, embedding = model.recipe, target.embedding
    generator = torch.Generator().manual_seed(recipe.seed)
    # Layers begin by adding about as much to the stream as the embedding put there.
    size = float(embedding[:SAMPLED_ROWS].float().square().mean().sqrt())
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear):
            gain = min(1, size) if name.endswith(("o_proj", "down_proj")) else 0 if "_head." in name else 1
            module.weight.copy_(torch.randn(module.weight.shape, generator=generator) * gain / module.in_features**0.5)
    # Random signs, or a tied head would begin all but certain of each row's own input token, where L1 has no slope.
    signs = torch.randn(model.hidden, generator=generator).sign().to(target.device)
    model.norm.weight.copy_(target.norm.weight * signs / 2)
    if recipe.dspark:
        nn.init.zeros_(model.confidence_head["proj"].get_parameter("bias"))

    answered = _counts([each.tokens[each.prompt_length :] for each in answers], model.vocabulary)
    seen = _counts([each.tokens for each in answers], model.vocabulary)
    # Of tokens that no answer has, those of the prompts come first, and then the lowest: BPE numbers by frequency.
    model.target_ids.copy_(torch.from_numpy(np.sort(np.lexsort((-seen, -answered))[: recipe.draft_vocab_size])))
    rarest = torch.from_numpy(seen == seen.min()).to(target.device)
    model.mask_token.copy_(torch.linalg.vector_norm(embedding, dim=1).where(rarest, -1).argmax())
    if recipe.markov_rank:
        model.markov_head.markov_w1.weight.copy_(_main_components(embedding, recipe.markov_rank))

    # The median, since a model's first token has states thousands of times the usual size.
    tapped = torch.cat(target.states(answers[:SAMPLED_ANSWERS])).float()[:, : model.fc.in_features]
    sizes = tapped.view(len(tapped), -1, model.hidden).square().mean(2).sqrt().quantile(0.5, dim=0)
    model.tap_scales.copy_(1 / sizes.clamp_min(1e-6))


def _counts(tokens: list[np.ndarray], vocabulary: int) -> np.ndarray:
    return np.bincount(np.concatenate(tokens), minlength=vocabulary)


def _main_components(embedding: Tensor, count: int) -> Tensor:
    """Rows of size 1 in which like tokens lie close, so that what is learnt carries over to rare ones."""
    sample = embedding[:SAMPLED_ROWS].float()
    axes = torch.linalg.eigh(sample.T.cov()).eigenvectors.flip(1)
    axes = axes[:, torch.arange(count) % len(axes)]
    rows = (embedding @ axes.to(embedding.dtype)).float() - sample.mean(0) @ axes
    return nn.functional.rms_norm(rows, (count,))
