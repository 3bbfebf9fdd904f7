"""DSpark's loss, computed a chunk of rows at a time, since whole logits would outweigh all other memory.

Each draft token's loss is a weighted sum of its cross-entropy, its L1 distance from the target's probabilities, and
the confidence head's binary cross-entropy against the acceptance rate 1 - L1 / 2. DFlash has no confidence term.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from longstride.training.batches import Batch
from longstride.training.compilation import compile_on_gpu
from longstride.training.model import DraftModel
from longstride.training.target import FrozenTarget

CROSS_ENTROPY_WEIGHT = 0.1
L1_WEIGHT = 0.9
CONFIDENCE_WEIGHT = 1.0
POSITION_DECAY = 4  # a draft token this many positions later counts 1/e as much
MIN_CHUNK_ROWS = 128


def logits_per_chunk(device: torch.device) -> int:
    return 2**22 if device.type == "cpu" else 2**28  # a GPU would spend a small chunk's time on launches


class DraftLoss:
    """Computes the loss's gradients, and the draft model's greedy predictions.

    Over a reduced vocabulary, the target's probabilities are renormalized, and a label outside it is a miss.
    """

    def __init__(self, model: DraftModel, target: FrozenTarget, temperature: float = 1) -> None:
        self._model = model
        self._target = target
        self._temperature = temperature

        target_ids = model.target_ids
        self._lm_head = target.lm_head
        self._soft_cap = target.model.logit_soft_cap
        if len(target_ids) < len(target.lm_head) and self._soft_cap:
            self._lm_head = target.lm_head[target_ids]  # under a cap, the shift below would change the probabilities
        elif len(target_ids) < len(target.lm_head):
            rows = target.lm_head[target_ids]
            self._lm_head = rows - rows.mean(0)  # a shift changes no probability, and small logits are rounded less

        # The draft vocabulary's id for each of the target's, or -1.
        self._draft_ids = torch.full((model.vocab_size,), -1, device=target_ids.device)
        self._draft_ids[target_ids] = torch.arange(len(target_ids), device=target_ids.device)

    def backward(self, batch: Batch, scale: float) -> Tensor:
        """Accumulates the gradients of `scale` times the weighted sum of the draft tokens' losses.

        Returns two numbers in one tensor: that sum before scaling, and the sum of the weights.
        """
        features = self._model(batch, self._target.embedding)
        weights = torch.exp(batch.draft_positions / -POSITION_DECAY)
        labels = self._draft_ids[batch.labels]
        final_states = batch.hidden_states[:, -self._model.hidden_size :]
        final_states = final_states.to(features.dtype) / self._temperature

        # Each chunk is differentiated back to its features, and the layers once, from all of those gradients.
        total_loss = weights.new_zeros(())
        feature_grads = torch.empty_like(features)
        for rows in self._chunks(len(features)):
            chunk = features[rows].detach().requires_grad_()
            target_states = final_states[batch.context_indices[rows]]
            losses = self._backward_chunk(chunk, target_states, labels[rows], weights[rows] * scale)
            assert chunk.grad is not None
            feature_grads[rows] = chunk.grad
            total_loss = total_loss + losses @ weights[rows]
        torch.autograd.backward(features, feature_grads)
        return torch.stack([total_loss, weights.sum()])

    @torch.no_grad()
    def predict(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns whether each greedy draft token is its label, and the log-odds that the engine would give it."""
        model = self._model
        features = model(batch, self._target.embedding)
        draft_ids = []
        log_odds = []
        for rows in self._chunks(len(features)):
            probs = model.logits(features[rows], self._lm_head).float().softmax(1)
            best = probs.max(1)
            draft_ids.append(best.indices)
            log_odds.append(model.confidence(features[rows]) if model.recipe.is_dspark else best.values.logit(1e-4))

        is_right = model.target_ids[torch.cat(draft_ids)] == batch.labels
        return is_right, torch.cat(log_odds)

    def _backward_chunk(self, features: Tensor, target_states: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        """Accumulates the gradients of the heads and of `features`. Returns each draft token's loss."""
        model = self._model
        in_vocab = labels >= 0
        logits = model.logits(features / self._temperature, self._lm_head)
        target_logits = F.linear(target_states, self._lm_head)
        if self._soft_cap:
            cap = self._soft_cap / self._temperature  # the states are divided by the temperature already
            target_logits = cap * torch.tanh(target_logits / cap)
        l1_distance, cross_entropy, logit_grads = _losses_and_gradient(
            logits.detach(), target_logits, labels.clamp_min(0), weights * in_vocab
        )
        losses = (CROSS_ENTROPY_WEIGHT * cross_entropy + L1_WEIGHT * l1_distance) * in_vocab
        if not model.recipe.is_dspark:
            torch.autograd.backward(logits, logit_grads)
            return losses

        accept_rate = (1 - l1_distance / 2).clamp_min(0) * in_vocab
        log_odds = model.confidence(features)
        confidence_losses = F.binary_cross_entropy_with_logits(log_odds, accept_rate, reduction="none")
        confidence_losses = CONFIDENCE_WEIGHT * confidence_losses
        torch.autograd.backward((logits, confidence_losses), (logit_grads, weights))
        return losses + confidence_losses.detach()

    def _chunks(self, num_rows: int) -> Iterator[slice]:
        chunk_rows = max(MIN_CHUNK_ROWS, logits_per_chunk(self._lm_head.device) // len(self._lm_head))
        for start in range(0, num_rows, chunk_rows):
            yield slice(start, start + chunk_rows)


@compile_on_gpu
def _losses_and_gradient(
    logits: Tensor, target_logits: Tensor, labels: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the L1 distance, the cross-entropy, and the weighted loss's gradient with respect to the logits.

    The gradient is written out because autograd would not fuse it with the losses.
    """
    probs = logits.float().softmax(1)
    one_hot = torch.arange(logits.shape[1], device=labels.device) == labels[:, None]
    difference = probs - target_logits.float().softmax(1)

    signed_probs = difference.sign() * probs
    probs_factor = CROSS_ENTROPY_WEIGHT - L1_WEIGHT * signed_probs.sum(1, keepdim=True)
    gradient = L1_WEIGHT * signed_probs + probs * probs_factor - CROSS_ENTROPY_WEIGHT * one_hot

    cross_entropy = -(probs * one_hot).sum(1).clamp_min(1e-30).log()
    l1_distance = difference.abs().sum(1)
    return l1_distance, cross_entropy, (gradient * weights[:, None]).to(logits.dtype)
