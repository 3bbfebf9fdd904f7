"""Evaluates a draft model on held-out completions, and calibrates its confidence."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from longstride.speculation.drafters.base import Floats
from longstride.speculation.drafters.extensions import Calibration
from longstride.training.batches import batched, evaluation_examples
from longstride.training.completions import Completion
from longstride.training.loss import DraftLoss
from longstride.training.recipe import Recipe, TrainingOptions
from longstride.training.target import FrozenTarget

NEWTON_STEPS = 50
MAX_NEWTON_STEP = 0.25


class Evaluation(NamedTuple):
    """The greedy draft tokens at every anchor of some completions, one completion after another.

    The Markov head sees the true previous tokens here. That is as in the engine, where a draft token counts only if
    those before it are right.
    """

    anchor_counts: list[int]  # of each completion
    hits: NDArray[np.bool_]  # [anchors, num_drafts]
    log_odds: Floats  # [anchors, num_drafts]; NaN past a completion's end

    @classmethod
    def concatenate(cls, parts: Sequence["Evaluation"]) -> "Evaluation":
        return cls(
            anchor_counts=[count for part in parts for count in part.anchor_counts],
            hits=np.concatenate([part.hits for part in parts]),
            log_odds=np.concatenate([part.log_odds for part in parts]),
        )

    @property
    def first_hit_rate(self) -> float:
        return float(self.hits[:, 0].mean())

    @property
    def accept_length(self) -> float:
        """The tokens a step if every draft token is verified, with steps that begin where the engine's would."""
        num_accepted = self.hits.cumprod(1).sum(1).tolist()
        num_steps = 0
        end = 0
        for count in self.anchor_counts:
            anchor = end
            end += count
            while anchor < end:
                anchor += 1 + num_accepted[anchor]
                num_steps += 1
        return end / num_steps

    def calibration(self) -> Calibration:
        """Fits each position's log-odds to its hits, over the blocks whose earlier draft tokens are all right."""
        is_reached = np.ones(len(self.hits), bool)
        pairs = []
        for hits, log_odds in zip(self.hits.T, self.log_odds.T, strict=True):
            is_reached &= ~np.isnan(log_odds)
            pairs.append(_fit_scale_and_shift(log_odds[is_reached], hits[is_reached]))
            is_reached &= hits
        return tuple(pairs)


def evaluate(
    loss: DraftLoss, target: FrozenTarget, completions: Sequence[Completion], recipe: Recipe, options: TrainingOptions
) -> Evaluation:
    """Predicts at every anchor, in batches of the same shape as training's, which is known to fit."""
    examples = evaluation_examples(completions, options.anchors)
    batch_hits = []
    batch_log_odds = []
    for batch in batched(examples, options.batch_size, target, recipe):
        is_right, confidence = loss.predict(batch)
        batch_hits.append(is_right)
        batch_log_odds.append(confidence)

    anchor_counts = [len(completion.anchors) for completion in completions]
    shape = (sum(anchor_counts), recipe.drafts)
    hits = np.zeros(shape, bool)
    log_odds = np.full(shape, np.nan)
    if examples:
        tokens_left = np.concatenate([np.arange(count, 0, -1) for count in anchor_counts])
        has_label = tokens_left[:, None] > np.arange(recipe.drafts)
        hits[has_label] = torch.cat(batch_hits).cpu().numpy()
        log_odds[has_label] = torch.cat(batch_log_odds).cpu().numpy()
    return Evaluation(anchor_counts, hits, log_odds)


def _fit_scale_and_shift(log_odds: Floats, hits: NDArray[np.bool_]) -> tuple[float, float]:
    """Platt scaling, by damped Newton steps. A weak prior of no change guards against too few samples."""
    inputs = np.stack([log_odds, np.ones_like(log_odds)], axis=1)
    prior = np.array([1.0, 0.0])
    fit = prior
    for _ in range(NEWTON_STEPS):
        probs = (1 + np.tanh(inputs @ fit / 2)) / 2  # a sigmoid that cannot overflow
        gradient = inputs.T @ (probs - hits) + fit - prior
        hessian = (inputs.T * probs * (1 - probs)) @ inputs + np.eye(2)
        step = np.linalg.solve(hessian, gradient)
        fit = fit - step / max(1, np.abs(step).max() / MAX_NEWTON_STEP)

    scale, shift = fit.tolist()
    return round(scale, 4), round(shift, 4)
