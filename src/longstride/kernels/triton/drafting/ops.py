"""The drafting ops of the Triton back end."""

from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.drafting import DraftingOps, ElementwiseOp
from longstride.kernels.triton.base import TritonBase
from longstride.kernels.triton.drafting.accept import accept_drafts, prepare_draft_rows, prepare_verify_rows
from longstride.kernels.triton.drafting.elementwise import dynamic_conv1d, elementwise, scatter_logits


class TritonDraftingOps(TritonBase, DraftingOps):
    """Implements the ops of speculative decoding."""

    def prepare_verify_rows(self, draft_sources: Tensor, samples: Tensor, layout: Layout) -> None:
        prepare_verify_rows(self.gpu, draft_sources, samples, layout)

    def accept_drafts(self, samples: Tensor, max_accepted: Tensor, layout: Layout) -> None:
        accept_drafts(self.gpu, samples, max_accepted, layout)

    def prepare_draft_rows(
        self, rows: Tensor, layout: Layout, offset: int, length: int, num_outputs: int, fill_token: int = -1
    ) -> None:
        prepare_draft_rows(self.gpu, rows, layout, offset, length, num_outputs, fill_token)

    def elementwise(self, op: ElementwiseOp, inputs: tuple[Tensor, ...], num_tokens: Tensor, out: Tensor) -> None:
        elementwise(self.gpu, op, inputs, num_tokens, out)

    def dynamic_conv1d(
        self, x: Tensor, base_weight: Tensor, dynamic_weight: Tensor, layout: Layout, out: Tensor, accumulate: bool
    ) -> None:
        dynamic_conv1d(self.gpu, x, base_weight, dynamic_weight, layout, out, accumulate=accumulate)

    def scatter_logits(self, scores: Tensor, token_ids: Tensor, num_rows: Tensor, vocab_size: int) -> Tensor:
        return scatter_logits(self.gpu, scores, token_ids, num_rows, vocab_size)
