"""The ops of speculative decoding on the CPU (csrc/kernels/drafting)."""

import torch
from torch import Tensor

from longstride.kernels.cpu import _native
from longstride.kernels.cpu.base import CpuBase
from longstride.kernels.cpu.checks import require
from longstride.kernels.cpu.sampling import convert_samples, record_sample
from longstride.kernels.layout import Layout
from longstride.kernels.ops.drafting import DraftingOps, ElementwiseOp
from longstride.kernels.sampling import sample_field


class CpuDraftingOps(CpuBase, DraftingOps):
    def prepare_verify_rows(self, draft_sources: Tensor, samples: Tensor, layout: Layout) -> None:
        max_rows = layout.max_rows
        with self._record() as rec:
            rec.program.prepare_verify_rows(
                draft_sources=rec.index_matrix(draft_sources[:max_rows], max_rows, draft_sources.shape[1]),
                sampled_ids=rec.index_matrix(sample_field(samples, "token"), len(samples), 1),
                layout=rec.layout(layout),
            )

    def accept_drafts(self, samples: Tensor, max_accepted: Tensor, layout: Layout) -> None:
        with self._record() as rec:
            rec.program.accept_drafts(
                samples=convert_samples(rec, samples, layout),
                max_accepted=rec.address(max_accepted[: layout.max_rows], torch.int32, layout.max_rows),
                layout=rec.layout(layout),
            )

    def prepare_draft_rows(
        self,
        rows: Tensor,
        layout: Layout,
        offset: int,
        length: int,
        num_outputs: int,
        fill_token: int = -1,
    ) -> None:
        num_rows = rows.shape[1]
        require(num_rows <= layout.max_rows, "a layout with room for the rows")
        with self._record() as rec:
            rec.program.prepare_draft_rows(
                source_rows=rec.rows(rows, num_rows),
                num_source_rows=num_rows,
                layout=rec.layout(layout),
                offset=offset,
                length=length,
                num_outputs=num_outputs,
                fill_token=fill_token,
            )

    def elementwise(self, op: ElementwiseOp, inputs: tuple[Tensor, ...], num_tokens: Tensor, out: Tensor) -> None:
        b = inputs[1] if len(inputs) > 1 else None
        c = inputs[2] if len(inputs) > 2 else None
        with self._record() as rec:
            rec.program.elementwise(
                op=_native.ElementwiseOp[op.name],
                a=rec.tensor(inputs[0], *out.shape),
                b=rec.optional_tensor(b, *out.shape),
                c=rec.optional_tensor(c, *out.shape),
                num_tokens=rec.row_count(num_tokens, len(out)),
                out=rec.tensor(out, *out.shape),
            )

    def dynamic_conv1d(
        self,
        x: Tensor,
        base_weight: Tensor,
        dynamic_weight: Tensor,
        layout: Layout,
        out: Tensor,
        accumulate: bool,
    ) -> None:
        max_tokens = layout.max_tokens
        kernel_size, num_channels = base_weight.shape
        dynamic_weight = dynamic_weight.view(len(dynamic_weight), kernel_size, -1)
        num_groups = dynamic_weight.shape[2]
        require(num_channels % num_groups == 0, "channels in groups of equal size")

        with self._record() as rec:
            rec.program.dynamic_conv1d(
                x=rec.tensor(x, max_tokens, num_channels),
                base_weight=rec.address(base_weight, torch.float32, kernel_size, num_channels),
                dynamic_weight=rec.tensor(dynamic_weight, max_tokens, kernel_size, num_groups),
                layout=rec.layout(layout),
                accumulate=accumulate,
                out=rec.tensor(out, max_tokens, num_channels),
            )

    def scatter_logits(self, scores: Tensor, token_ids: Tensor, num_rows: Tensor, vocab_size: int) -> Tensor:
        max_rows, num_scores = scores.shape
        with self._record() as rec:
            out = rec.new_output(max_rows, vocab_size)
            rec.program.scatter_logits(
                scores=rec.tensor(scores, max_rows, num_scores),
                token_ids=rec.index_matrix(token_ids, max_rows, num_scores),
                num_rows=rec.row_count(num_rows, max_rows),
                out=rec.output(out),
            )
        return out

    def sample_from_subset(
        self,
        logits: Tensor,
        token_ids: Tensor | None,
        vocab_size: int,
        sampling_records: Tensor,
        samples: Tensor,
        layout: Layout,
    ) -> None:
        """Samples from the subset directly, without scattering its logits over the vocabulary."""
        with self._record() as rec:
            record_sample(rec, logits, sampling_records, samples, layout, token_ids)
