"""AdamW, with Muon for the backbone's matrices when a step is large enough to repay it."""

from collections import defaultdict

import torch
from torch import Tensor

from longstride.training.model import DraftModel
from longstride.training.run_folder import Tensors

MOMENT_NAMES = ("exp_avg", "exp_avg_sq")
ADAM_BETA1 = 0.9
ADAM_BETA2 = 0.95

MUON_MIN_ROWS_PER_HIDDEN = 8  # with fewer tokens in a step, orthogonalizing costs nearly as much as the gradient
MUON_MOMENTUM = 0.95
MUON_WEIGHT_DECAY = 0.1
MUON_UPDATE_RMS = 0.2  # that of AdamW's usual updates, so that one learning rate serves both
NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)


class Optimizer:
    """AdamW keeps the moments of every weight, Muon's too, so that a run may be resumed with either rule.

    torch's own Muon would launch each GEMM once for every matrix, which takes a GPU's host longer than the step. Here
    the matrices of one shape are batched.
    """

    def __init__(self, model: DraftModel, tokens_per_step: int, dtype: torch.dtype) -> None:
        self._parameters = dict(model.named_parameters())
        self._dtype = dtype

        use_muon = tokens_per_step >= MUON_MIN_ROWS_PER_HIDDEN * model.hidden_size
        self._muon_by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
        adam_weights = []
        for name, weight in self._parameters.items():
            is_backbone_matrix = weight.dim() == 2 and "_head." not in name
            if use_muon and is_backbone_matrix:
                self._muon_by_shape[weight.shape].append(weight)
            else:
                adam_weights.append(weight)

        self._adam = torch.optim.AdamW(adam_weights, betas=(ADAM_BETA1, ADAM_BETA2), weight_decay=0, fused=True)
        # At a learning rate of 0, AdamW only updates the moments. The first is Muon's momentum.
        muon_weights = [weight for weights in self._muon_by_shape.values() for weight in weights]
        self._adam.add_param_group({"params": muon_weights, "lr": 0.0, "betas": (MUON_MOMENTUM, ADAM_BETA2)})

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        self._adam.param_groups[0]["lr"] = learning_rate
        self._adam.step()
        for weights in self._muon_by_shape.values():
            self._muon_step(weights, learning_rate)

    def moments(self) -> Tensors:
        """Returns the optimizer's state, under its names in a run's checkpoint."""
        tensors = {}
        for name, weight in self._parameters.items():
            for moment in MOMENT_NAMES:
                tensors[f"{moment}.{name}"] = self._adam.state[weight][moment]
        return tensors

    def load_moments(self, tensors: Tensors, num_steps: int) -> None:
        for name, weight in self._parameters.items():
            state = {moment: tensors[f"{moment}.{name}"].to(weight.device) for moment in MOMENT_NAMES}
            state["step"] = torch.tensor(float(num_steps), device=weight.device)
            self._adam.state[weight] = state

    def _muon_step(self, weights: list[Tensor], learning_rate: float) -> None:
        gradients = torch.stack([weight.grad for weight in weights if weight.grad is not None])
        momenta = torch.stack([self._adam.state[weight]["exp_avg"] for weight in weights])
        nesterov = gradients.lerp_(momenta, MUON_MOMENTUM)
        updates = _orthogonalize(nesterov.to(self._dtype)).float().contiguous()

        step_size = learning_rate * MUON_UPDATE_RMS * max(weights[0].shape) ** 0.5
        torch._foreach_mul_(weights, 1 - learning_rate * MUON_WEIGHT_DECAY)
        torch._foreach_add_(weights, updates.unbind(), alpha=-step_size)


def _orthogonalize(x: Tensor) -> Tensor:
    """Brings the singular values of each matrix in a batch near 1, by Newton-Schulz iteration."""
    if x.shape[1] > x.shape[2]:
        return _orthogonalize(x.mT).mT
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, polynomial, x, beta=a)
    return x
