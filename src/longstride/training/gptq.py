"""Rounds to int4 with error feedback: the weights of later inputs make up for the rounding errors of earlier ones.

This is GPTQ (Frantar et al., 2022), with inputs taken in order of their size, and scales fixed beforehand.
"""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, nn

from longstride.kernels.weights import GROUP_SIZE, WeightFormat, quantize
from longstride.training.batches import Batch
from longstride.training.model import DraftModel
from longstride.training.run_folder import Tensors

DAMPING = 0.01  # of the Hessian's mean diagonal


@torch.no_grad()
def collect_hessians(model: DraftModel, batches: Iterable[Batch], embedding: Tensor) -> Tensors:
    """Returns the sum of its inputs' outer products for each matrix but `fc`. That says what each error costs."""
    hessians: Tensors = {}

    def accumulate(weight_name: str, inputs: Tensor) -> None:
        hessians[weight_name] = hessians.get(weight_name, 0) + inputs.float().T @ inputs.float()

    def on_forward(weight_name: str, module: nn.Module, args: tuple[Tensor, ...]) -> None:
        accumulate(weight_name, args[0])

    hooks = []
    for name, module in model.layers.named_modules(prefix="layers"):
        if isinstance(module, nn.Linear):
            hooks.append(module.register_forward_pre_hook(partial(on_forward, f"{name}.weight")))
    for batch in batches:
        features = model(batch, embedding)
        accumulate("markov_head.markov_w2.weight", features[:, model.hidden_size :])
    for hook in hooks:
        hook.remove()

    if model.recipe.markov_rank:  # a row of this embedding is seen only through the other matrix
        accumulate("markov_head.markov_w1.weight", model.markov_head.markov_w2.weight)
    return hessians


def gptq_int4(weight: Tensor, hessian: Tensor) -> tuple[Tensor, Tensor]:
    """Returns codes and scales, as `quantize` does."""
    _, scales = quantize(weight, WeightFormat.INT4)
    order = hessian.diag().argsort(descending=True, stable=True)
    feedback = _error_feedback(hessian[order][:, order])

    columns = weight.T[order].float()
    column_scales = scales.T.float()[order // GROUP_SIZE]
    codes = torch.empty_like(columns)
    errors = torch.empty_like(columns)
    for index, scale in enumerate(column_scales):
        corrected = columns[index] - feedback[index, :index] @ errors[:index]
        codes[index] = (corrected / scale).nan_to_num(0, 0, 0).round().clamp(-8, 7)
        errors[index] = corrected - codes[index] * scale
    return codes[order.argsort()].T.to(torch.int8).contiguous(), scales


def _error_feedback(hessian: Tensor) -> Tensor:
    """Returns the lower triangular matrix whose [i, j] is the fraction of column j's error that column i offsets."""
    hessian = hessian.double()
    hessian.diagonal().add_(DAMPING * hessian.diag().mean() + 1e-12)
    cholesky = torch.linalg.cholesky(torch.linalg.inv(hessian), upper=True)
    feedback: Tensor = cholesky / cholesky.diag()[:, None]
    return feedback.T.float().contiguous()
