"""The drafting ops of the Triton back end."""

from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.drafting import DraftingOps, ElementwiseOp
from longstride.kernels.triton.base import TritonBase
from longstride.kernels.triton.drafting import accept as drafts
from longstride.kernels.triton.drafting import elementwise as rowwise
from longstride.kernels.triton.rms_norm import rms_norm
from longstride.kernels.weights import RMSNorm


class TritonDraftingOps(TritonBase, DraftingOps):
    def accept_drafts(self, samples: Tensor, layout: Layout) -> None:
        drafts.accept(self.gpu, samples, layout)

    def prepare_draft_rows(
        self, rows: Tensor, layout: Layout, shift: int, length: int, outputs: int, fill: int = -1
    ) -> None:
        drafts.follow(self.gpu, rows, layout, shift, length, outputs, fill)

    def rms_norm(self, x: Tensor, norm: RMSNorm, live: Tensor, out: Tensor) -> None:
        rms_norm(self.gpu, x, norm, out)

    def elementwise(self, formula: ElementwiseOp, inputs: tuple[Tensor, ...], live: Tensor, out: Tensor) -> None:
        rowwise.pointwise(self.gpu, formula, inputs, live, out)

    def dynamic_conv1d(self, x: Tensor, base: Tensor, dynamic: Tensor, layout: Layout, out: Tensor, add: bool) -> None:
        rowwise.dynamic_conv1d(self.gpu, x, base, dynamic, layout, out, add)

    def scatter_logits(self, scores: Tensor, ids: Tensor, live: Tensor, width: int) -> Tensor:
        return rowwise.scatter(self.gpu, scores, ids, live, width)
