"""How a drafter does on held-out answers, and the calibration of its confidence."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from longstride.speculation.drafters.base import Floats
from longstride.training.answers import Answer
from longstride.training.batches import collate, every_anchor
from longstride.training.objective import Objective
from longstride.training.recipe import Effort, Recipe
from longstride.training.target import Target


class Scores(NamedTuple):
    """The greedy chain at every anchor, [anchors, drafts], of answers that follow each other.

    A draft counts only if those before it are right, and the Markov head then saw the true tokens, as it does here.
    """

    lengths: list[int]  # the anchors of each answer
    hits: NDArray[np.bool_]
    odds: Floats  # NaN past an answer's end

    @classmethod
    def joined(cls, parts: Sequence["Scores"]) -> "Scores":
        lengths, hits, odds = zip(*parts, strict=True)
        return cls([length for part in lengths for length in part], np.concatenate(hits), np.concatenate(odds))

    @property
    def first_hit_rate(self) -> float:
        return float(self.hits[:, 0].mean())

    @property
    def accept_length(self) -> float:
        """Tokens a round when every draft is verified. Rounds begin where the engine's would, mostly after a miss."""
        accepted, rounds, start = self.hits.cumprod(1).sum(1).tolist(), 0, 0
        for length in self.lengths:
            anchor = 0
            while anchor < length:
                anchor, rounds = anchor + 1 + accepted[start + anchor], rounds + 1
            start += length
        return start / rounds

    def calibration(self) -> tuple[tuple[float, float], ...]:
        """For each place, the scale and shift that make the log-odds true of the chains that get that far."""
        reached, pairs = np.ones(len(self.hits), bool), []
        for hits, odds in zip(self.hits.T, self.odds.T, strict=True):
            reached &= ~np.isnan(odds)
            pairs.append(_logistic_fit(odds[reached], hits[reached]))
            reached &= hits
        return tuple(pairs)


def score(objective: Objective, target: Target, answers: Sequence[Answer], recipe: Recipe, effort: Effort) -> Scores:
    """In batches of the shape of training's, which is known to fit."""
    items, lengths = list(every_anchor(answers, effort.anchors)), [len(each.anchors) for each in answers]
    size, drafts = effort.batch_size, recipe.drafts
    batches = (
        collate(items[start : start + size], target, drafts, recipe.block) for start in range(0, len(items), size)
    )
    rated = [objective.rate(batch) for batch in batches]
    hits, odds = np.zeros((sum(lengths), drafts), bool), np.full((sum(lengths), drafts), np.nan)
    if rated:
        known = np.concatenate([np.arange(length, 0, -1) for length in lengths])[:, None] > np.arange(drafts)
        hits[known], odds[known] = (torch.cat(part).cpu().numpy() for part in zip(*rated, strict=True))
    return Scores(lengths, hits, odds)


def _logistic_fit(odds: Floats, hits: NDArray[np.bool_]) -> tuple[float, float]:
    """Newton's method with short steps. A weak pull towards changing nothing keeps few chains from misleading it."""
    inputs, neutral = np.stack([odds, np.ones_like(odds)], axis=1), np.array([1.0, 0.0])
    fit = neutral
    for _ in range(50):
        chances = (1 + np.tanh(inputs @ fit / 2)) / 2
        curvature = (inputs.T * chances * (1 - chances)) @ inputs + np.eye(2)
        step = np.linalg.solve(curvature, inputs.T @ (chances - hits) + fit - neutral)
        fit = fit - step / max(1, 4 * np.abs(step).max())
    return round(float(fit[0]), 4), round(float(fit[1]), 4)
