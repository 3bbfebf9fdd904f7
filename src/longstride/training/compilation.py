"""Applies torch.compile to the few functions whose passes over memory would take a fifth of a GPU's step."""

from collections.abc import Callable
from functools import cache, wraps
from typing import TypeVar

import torch
from torch import Tensor, nn

Result = TypeVar("Result")


def compile_on_gpu(function: Callable[..., Result]) -> Callable[..., Result]:
    """Decorates a function of tensors. All but parameters may vary in their number of rows.

    Pass whole tensors: a view would be compiled anew for each size.
    """

    @cache
    def get_compiled() -> Callable[..., Result]:  # deferred, since importing the compiler takes seconds
        return torch.compile(function, dynamic=False)

    @wraps(function)
    def call(*tensors: Tensor) -> Result:
        if not _should_compile(tensors[0].device):
            return function(*tensors)
        for tensor in tensors:
            if not isinstance(tensor, nn.Parameter):
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return get_compiled()(*tensors)

    return call


def _should_compile(device: torch.device) -> bool:
    """A CPU spends its time on the GEMMs, and evaluations are too few to repay a second compile."""
    return device.type != "cpu" and torch.is_grad_enabled()
