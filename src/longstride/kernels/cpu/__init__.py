"""The CPU back end: C++ kernels, run by one persistent team of threads."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from longstride.kernels.cpu.backend import CpuKernels, available_isas

__all__ = ["CpuKernels", "available_isas"]


def __getattr__(name: str) -> Any:
    """Loads the extension on first use, so that `cores` can be imported without it."""
    if name not in __all__:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"{__name__}.backend"), name)
