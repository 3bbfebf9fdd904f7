"""DSpark's loss and the drafts that it rates, a chunk of rows at a time: whole logits would outweigh all else."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from longstride.training.batches import Batch
from longstride.training.model import DraftModel
from longstride.training.target import Target

CROSS_ENTROPY, DISTANCE, CONFIDENCE = 0.1, 0.9, 1.0
DECAY = 4  # a draft this many places later counts 1/e as much


def chunk_logits(device: torch.device) -> int:
    return 2**22 if device.type == "cpu" else 2**27  # a GPU spends a small chunk on launches


class Objective:
    """Over a reduced vocabulary the target's probabilities are renormalised, and a true token outside it is a miss."""

    def __init__(self, model: DraftModel, target: Target) -> None:
        self._model, self._target, ids = model, target, model.target_ids
        self._head = target.head if len(ids) == len(target.head) else target.head[ids]
        self._draft_ids = torch.full((model.vocabulary,), -1, device=ids.device)
        self._draft_ids[ids] = torch.arange(len(ids), device=ids.device)

    def backward(self, batch: Batch, scale: float) -> Tensor:
        """Adds the gradients of `scale` times the weighted sum of the drafts' losses. Returns it and the weights'."""
        with self._autocast():
            features = self._model(batch, self._target.embedding)
        weights, labels = torch.exp(batch.places / -DECAY), self._draft_ids[batch.labels]
        finals = batch.states.flatten(0, 1)[:, -self._model.hidden :]
        total, gradients = weights.new_zeros(()), torch.empty_like(features)
        for rows in self._chunks(len(features)):
            part = features[rows].detach().requires_grad_()
            with self._autocast():
                loss = (self._losses(part, finals[batch.sources[rows]], labels[rows]) * weights[rows]).sum()
            torch.autograd.backward(loss * scale)
            assert part.grad is not None
            total, gradients[rows] = total + loss.detach(), part.grad
        torch.autograd.backward(features, gradients)
        return torch.stack([total, weights.sum()])

    @torch.no_grad()
    def rate(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Whether each greedy draft is the true token, and the log-odds that the engine would give it."""
        model, chosen, odds = self._model, [], []
        with self._autocast():
            features = model(batch, self._target.embedding)
            for rows in self._chunks(len(features)):
                best = model.logits(features[rows], self._head).float().softmax(1).max(1)
                chosen.append(best.indices)
                odds.append(model.odds(features[rows]) if model.recipe.dspark else best.values.logit(1e-4))
        return model.target_ids[torch.cat(chosen)] == batch.labels, torch.cat(odds)

    def _losses(self, features: Tensor, finals: Tensor, labels: Tensor) -> Tensor:
        model, possible = self._model, labels >= 0
        logprobs = model.logits(features, self._head).log_softmax(1, dtype=torch.float32)
        wanted = F.linear(finals.to(self._head.dtype), self._head).softmax(1, dtype=torch.float32)
        distance = (logprobs.exp() - wanted).abs().sum(1)
        surprise = F.nll_loss(logprobs, labels, ignore_index=-1, reduction="none")
        losses = CROSS_ENTROPY * surprise + DISTANCE * distance * possible
        if not model.recipe.dspark:
            return losses
        accepted = (1 - distance.detach() / 2) * possible
        return losses + CONFIDENCE * F.binary_cross_entropy_with_logits(
            model.odds(features), accepted, reduction="none"
        )

    def _chunks(self, count: int) -> Iterator[slice]:
        rows = max(128, chunk_logits(self._head.device) // len(self._head))
        return (slice(start, start + rows) for start in range(0, count, rows))

    def _autocast(self) -> torch.autocast:
        target = self._target
        return torch.autocast(target.device.type, torch.bfloat16, enabled=target.dtype == torch.bfloat16)
