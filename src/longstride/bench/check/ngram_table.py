"""Gives transformers the rows of Qwen4's n-gram table that it asks for. As floats, the whole would take 200 GB."""

import gguf
import torch
from torch import Tensor, nn

from longstride.checkpoint.checkpoint import Checkpoint
from longstride.checkpoint.formats.gguf.checkpoint import GgufCheckpoint


class StoredTable(nn.Module):
    """Stands in for the `nn.Embedding` of this name, and holds no weight."""

    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        super().__init__()
        self._checkpoint = checkpoint
        self._name = name
        self.weight = torch.empty(0)  # transformers asks for its device

    def forward(self, indices: Tensor) -> Tensor:
        rows = [self._read_row(index) for index in indices.flatten().tolist()]
        return torch.stack(rows).view(*indices.shape, -1)

    def _read_row(self, index: int) -> Tensor:
        checkpoint = self._checkpoint
        tensors = checkpoint.tensors
        name = f"{self._name}.weight"
        if name not in tensors.entries:
            first_shard = tensors.entries[f"{self._name}.shard_0.weight"]
            shard, index = divmod(index, first_shard.shape[0])
            name = f"{self._name}.shard_{shard}.weight"

        row = tensors.view_table(name)[index]
        if row.dtype == torch.float8_e4m3fn:
            scale = tensors.view(f"{self._name}.weight_scale")
            return row.float() * scale.float().item()
        if isinstance(checkpoint, GgufCheckpoint) and checkpoint.is_quantized(name):
            ggml_type = gguf.GGMLQuantizationType[checkpoint.tensors.weights[name].dtype]
            return torch.from_numpy(gguf.dequantize(row.numpy(), ggml_type))
        return row.to(torch.float32, copy=True)
