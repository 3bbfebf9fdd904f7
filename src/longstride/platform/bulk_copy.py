"""Copies large tensors between ordinary host memory and a GPU.

The driver passes such memory through a pinned buffer on one thread, which is several times slower than the bus. Here
torch's threads do that, a piece at a time, and an upload's next piece is filled while the GPU fetches the one before.
"""

import torch
from torch import Tensor

_PIECE_BYTES = 8 * 2**20
_PIECES_IN_FLIGHT = 8  # each holds pinned memory, which torch keeps for reuse


def bulk_to(source: Tensor, device: torch.device) -> Tensor:
    """Does what `source.to(device)` does."""
    if not _needs_staging(source, device):
        return source.to(device)
    target = torch.empty(source.shape, dtype=source.dtype, device=device)
    bulk_copy(target, source)
    return target


def bulk_copy(target: Tensor, source: Tensor) -> None:
    """Copies a tensor of the same shape and type, in stream order. The source may change once this returns."""
    if not (_needs_staging(source, target.device) and target.is_contiguous()):
        target.copy_(source)
        return

    gpu = source.device if target.is_cpu else target.device
    piece_numel = _PIECE_BYTES // source.itemsize
    pieces = zip(torch.split(target.view(-1), piece_numel), torch.split(source.reshape(-1), piece_numel), strict=True)
    for count, (target_piece, source_piece) in enumerate(pieces, start=1):
        pinned = torch.empty(len(source_piece), dtype=source.dtype, pin_memory=True)
        pinned.copy_(source_piece)
        target_piece.copy_(pinned, non_blocking=True)
        if count % _PIECES_IN_FLIGHT == 0:
            torch.accelerator.current_stream(gpu.index).synchronize()


def _needs_staging(source: Tensor, device: torch.device) -> bool:
    crosses_bus = source.is_cpu != (device.type == "cpu")
    return crosses_bus and source.nbytes >= _PIECE_BYTES and not source.is_pinned()
