"""The step's metadata and its small ops on the CPU (csrc/kernels/step)."""

import torch
from torch import Tensor

from longstride.kernels.cpu.base import CpuBase
from longstride.kernels.layout import Layout
from longstride.kernels.weights import RMSNorm


class CpuStepOps(CpuBase):
    def prepare_metadata(self, layout: Layout) -> None:
        with self._record() as rec:
            rec.program.prepare_metadata(rec.layout(layout))

    def gather_rows(self, x: Tensor, indices: Tensor, num_rows: Tensor) -> Tensor:
        max_rows = len(indices)
        num_source_rows, width = x.shape
        with self._record() as rec:
            out = rec.new_output(max_rows, width)
            rec.program.gather_rows(
                x=rec.tensor(x, num_source_rows, width),
                num_source_rows=num_source_rows,
                indices=rec.address(indices, torch.int32, max_rows),
                num_rows=rec.row_count(num_rows, max_rows),
                out=rec.output(out),
            )
        return out

    def rms_norm(self, x: Tensor, norm: RMSNorm, num_tokens: Tensor, out: Tensor) -> None:
        max_tokens, width = x.shape
        with self._record() as rec:
            rec.program.rms_norm(
                x=rec.tensor(x, max_tokens, width),
                norm=rec.norm(norm, width),
                num_tokens=rec.row_count(num_tokens, max_tokens),
                out=rec.tensor(out, max_tokens, width),
            )

    def add_rms_norm(
        self, x: Tensor, norm: RMSNorm, num_tokens: Tensor, residual: Tensor, scale: Tensor | None = None
    ) -> None:
        max_tokens, width = x.shape
        with self._record() as rec:
            rec.program.add_rms_norm(
                x=rec.tensor(x, max_tokens, width),
                norm=rec.norm(norm, width),
                scale=rec.optional_address(scale, torch.float32, 1),
                num_tokens=rec.row_count(num_tokens, max_tokens),
                residual=rec.tensor(residual, max_tokens, width),
            )

    def soft_cap(self, logits: Tensor, cap: float, num_rows: Tensor) -> None:
        with self._record() as rec:
            rec.program.soft_cap(
                logits=rec.tensor(logits, *logits.shape), cap=cap, num_rows=rec.row_count(num_rows, len(logits))
            )
