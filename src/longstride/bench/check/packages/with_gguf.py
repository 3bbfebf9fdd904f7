"""Decodes a GGUF file's matrices with the gguf package."""

from collections.abc import Iterator

import gguf
import torch

from longstride.bench.check.packages.sample import NUM_ROWS, Sample, one_of_each_kind
from longstride.checkpoint.checkpoint import Checkpoint
from longstride.checkpoint.formats.gguf.checkpoint import GgufCheckpoint


def decode(checkpoint: Checkpoint) -> Iterator[Sample]:
    assert isinstance(checkpoint, GgufCheckpoint)
    tensors = checkpoint.tensors
    types = {name: entry.dtype for name, entry in tensors.weights.items() if checkpoint.is_quantized(name)}
    for name in one_of_each_kind(types):
        stored = tensors.view(name)
        row_order = tensors.row_order(name)
        stored_rows = stored[:NUM_ROWS] if row_order is None else stored[row_order[:NUM_ROWS]]
        rows = torch.from_numpy(gguf.dequantize(stored_rows.numpy(), gguf.GGMLQuantizationType[types[name]]))

        column_order = tensors.column_order(name)
        if column_order is not None:
            rows = rows[:, column_order]
        yield Sample(name, (len(stored), rows.shape[1]), rows * tensors.matrix_scale(name))
