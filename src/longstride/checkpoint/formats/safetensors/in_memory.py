"""Presents tensors of this process as the tensors of a safetensors file."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from longstride.checkpoint.formats.safetensors.files import SafetensorsIndex
from longstride.checkpoint.tensors import TORCH_DTYPES, TensorEntry
from longstride.errors import LongstrideError

_DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}
_NO_FILE = Path("the given tensors")


class InMemoryIndex(SafetensorsIndex):
    """Lists a state dict, whose tensors may be on any device. They are only read."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__(files=[])
        self._tensors = tensors
        for name, tensor in tensors.items():
            if not isinstance(name, str) or not isinstance(tensor, Tensor) or tensor.is_meta:
                raise LongstrideError(f"{name!r} does not name a tensor with data; give a model's state_dict()")
            dtype = _DTYPE_NAMES.get(tensor.dtype, str(tensor.dtype))
            self._add(TensorEntry(_NO_FILE, 0, name, tuple(tensor.shape), dtype))

    def view(self, name: str) -> Tensor:
        return self._tensors[self.entries[name].name].detach().contiguous()
