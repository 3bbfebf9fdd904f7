"""Loads a model with some layers of routed experts on the host."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from longstride.checkpoint.loader import Loader
from longstride.kernels.offload import HostWeight
from longstride.kernels.weights import Weight

if TYPE_CHECKING:
    from longstride.kernels.cpu import CpuKernels


class SplitLoader(Loader):
    """A drafter's loader, which comes from `like`, keeps everything on the device."""

    def __init__(
        self, *loading: Any, dry: bool = False, host: "CpuKernels | None" = None, layers: Collection[int] = ()
    ) -> None:
        super().__init__(*loading, dry=dry)  # type: ignore[misc]
        self.routed: list[int] = []  # the bytes of each layer's routed experts, which `nbytes` includes
        self._host, self._layers = host, layers

    def experts(self, *arguments: Any, gated: bool = False) -> Weight:
        self.routed += [0] * gated  # a layer's gated matrices come first
        device, before = self.kernels, self.nbytes
        host = self._host if len(self.routed) - 1 in self._layers else None
        self.kernels = host or device
        try:
            weight = super().experts(*arguments, gated=gated)
        finally:
            self.kernels = device
        self.routed[-1] += self.nbytes - before
        return HostWeight(**vars(weight), kernels=host) if host else weight
