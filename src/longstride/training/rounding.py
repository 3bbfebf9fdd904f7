"""Rounds to 4 bits with error feedback, as GPTQ does: later inputs' weights make up for the errors of earlier ones."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, nn

from longstride.kernels.weights import GROUP, WeightFormat, quantize
from longstride.training.batches import Batch
from longstride.training.folder import Tensors
from longstride.training.model import DraftModel

DAMPING = 0.01


@torch.no_grad()
def input_products(model: DraftModel, batches: Iterable[Batch], embedding: Tensor) -> Tensors:
    """For each matrix but `fc`, the sum of its inputs' outer products, which says what each error costs."""
    products: Tensors = {}

    def add(name: str, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        products[name] = products.get(name, 0) + inputs[0].float().T @ inputs[0].float()

    linear = {name: each for name, each in model.layers.named_modules(prefix="layers") if isinstance(each, nn.Linear)}
    hooks = [each.register_forward_pre_hook(partial(add, f"{name}.weight")) for name, each in linear.items()]
    for batch in batches:
        add("markov_head.markov_w2.weight", model, (model(batch, embedding)[:, model.hidden :],))
    for hook in hooks:
        hook.remove()
    if model.recipe.markov_rank:  # a row of this table is seen only through the other matrix
        add("markov_head.markov_w1.weight", model, (model.markov_head.markov_w2.weight,))
    return products


def round_to_int4(weight: Tensor, product: Tensor) -> tuple[Tensor, Tensor]:
    """Codes and scales, as from `quantize`. The largest inputs go first."""
    _, scales = quantize(weight, WeightFormat.INT4)
    order = product.diag().argsort(descending=True, stable=True)
    product = product[order][:, order].double()
    product.diagonal().add_(DAMPING * product.diag().mean() + 1e-12)
    feedback = torch.linalg.cholesky(torch.linalg.inv(product), upper=True)
    feedback = (feedback / feedback.diag()[:, None]).T.float().contiguous()

    columns, steps = weight.T[order].float(), scales.T.float()[order // GROUP]
    codes, errors = torch.empty_like(columns), torch.empty_like(columns)
    for index, step in enumerate(steps):
        wanted = columns[index] - feedback[index, :index] @ errors[:index]
        codes[index] = (wanted / step).nan_to_num(0, 0, 0).round().clamp(-8, 7)
        errors[index] = wanted - codes[index] * step
    return codes[order.argsort()].T.to(torch.int8).contiguous(), scales
