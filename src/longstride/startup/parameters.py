"""Lists all that a constructor has made of a checkpoint, so that one build of a model can be copied into another.

Models are plain objects, and derive some tensors as they load, such as a norm's 1 + weight. Building the model again
and copying every tensor therefore needs no code in any family.
"""

from collections.abc import Iterator, Mapping
from enum import Enum

from torch import Tensor

from longstride.cache.storage import CacheSpec
from longstride.errors import LongstrideError
from longstride.kernels.offload import HostWeight
from longstride.kernels.ops.core import Kernels
from longstride.kernels.weights import Weight
from longstride.models.layers.builder import ModelBuilder

# Tensors, packed weights, and the settings that captured steps hold as constants, by their attribute paths.
Parameters = dict[str, object]

_MODULES = ("longstride.models.", "longstride.speculation.drafters.", "longstride.kernels.", "longstride.cache.")
_CONSTANTS = (bool, int, float, Enum, type(None))


class ParameterLister:
    """Lists each object once, under the first path that reaches it, over all calls."""

    def __init__(self) -> None:
        self._seen: dict[int, object] = {}  # it keeps them alive, so that no id is used twice

    def list(self, name: str, root: object) -> Parameters:
        return {} if root is None else dict(self._walk(name, root))

    def _walk(self, path: str, value: object) -> Iterator[tuple[str, object]]:
        if isinstance(value, _CONSTANTS):
            yield path, value
            return
        if id(value) in self._seen or isinstance(value, Kernels | ModelBuilder):
            return
        if not isinstance(value, tuple):  # equal constant tuples may or may not be one object
            self._seen[id(value)] = value

        if isinstance(value, Tensor | Weight):
            yield path, value
        for name, member in _members(value).items():
            yield from self._walk(f"{path}.{name}", member)


def _members(value: object) -> Mapping[object, object] | Mapping[str, object]:
    if isinstance(value, CacheSpec):
        return {"kv": value.kv, "compressed_kv": value.compressed_kv}  # their scales come from the weights
    if isinstance(value, Mapping):
        return {str(index): member for index, member in enumerate(value.values())}
    if isinstance(value, list | tuple):
        names = getattr(value, "_fields", range(len(value)))
        return dict(zip(names, value, strict=True))
    if type(value).__module__.startswith(_MODULES):
        members: dict[str, object] = getattr(value, "__dict__", {})
        return members
    return {}


def pair_tensors(kernels: Kernels, live: Parameters, staged: Parameters) -> list[tuple[Tensor, Tensor]]:
    """Returns each live tensor with its new value. Raises if the two builds differ in anything but those values."""
    pairs = []
    for path in live | staged:
        if path not in live or path not in staged:
            raise _mismatch(path, "is in only one of the two models")
        old = live[path]
        new = staged[path]
        if _describe(old) != _describe(new):
            raise _mismatch(path, f"would change from {_describe(old)} to {_describe(new)}")

        if isinstance(old, Tensor) and isinstance(new, Tensor):
            pairs.append((old, new))
        elif isinstance(old, Weight) and isinstance(new, Weight):
            packed_by = old.kernels if isinstance(old, HostWeight) else kernels
            old_derived = packed_by.derived_tensors(old)
            new_derived = packed_by.derived_tensors(new)
            if len(old_derived) != len(new_derived):
                raise _mismatch(path, "is scaled in other blocks")
            pairs += zip(old_derived, new_derived, strict=True)
    return pairs


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} {list(value.shape)}"
    if isinstance(value, Weight):
        return f"{value.format.value} {[value.out_features, value.in_features]}"
    return repr(value)


def _mismatch(path: str, problem: str) -> LongstrideError:
    return LongstrideError(
        f"the new weights do not fit the running model: {path} {problem}; start a new engine for them"
    )
