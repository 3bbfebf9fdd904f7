"""The ops of speculative decoding."""

from collections.abc import Callable

import torch
from torch import Tensor

from longstride.kernels.layout import PADDING, UNKNOWN_ACCEPTED, Layout, Row
from longstride.kernels.ops.drafting import DraftingOps, ElementwiseOp
from longstride.kernels.reference.common import iterate_rows

_FUNCTIONS: dict[ElementwiseOp, Callable[..., Tensor]] = {
    ElementwiseOp.COPY: torch.clone,
    ElementwiseOp.TANH: torch.tanh,
    ElementwiseOp.PRODUCT: torch.mul,
    ElementwiseOp.GATE: lambda a, b: a.sigmoid() * b,
    ElementwiseOp.BLEND: lambda a, b, c: torch.lerp(c.tanh(), b, a.sigmoid()),
    ElementwiseOp.SWIGLU: lambda a, b: a * a.sigmoid() * b,
}


class ReferenceDraftingOps(DraftingOps):
    def prepare_verify_rows(self, draft_sources: Tensor, samples: Tensor, layout: Layout) -> None:
        sequences = layout.sequences
        for index, fields in enumerate(layout.rows.T.tolist()):
            row = Row(*fields)
            shift = 0
            if row.num_accepted == UNKNOWN_ACCEPTED:
                shift = int(sequences.anchors[row.slot, 0]) - row.position
                layout.rows[:, index] = torch.tensor(row._replace(position=row.position + shift, num_accepted=shift))
            if not row.num_drafts:
                continue

            num_model_drafts, first_sample, sample_stride, *lookahead = draft_sources[index].tolist()
            token_ids = sequences.tokens[row.slot, row.position + row.length - row.num_drafts - 1 :]
            draft_ids = lookahead[shift + 1 :]
            if token_ids[: shift + 1].tolist() != lookahead[: shift + 1] and num_model_drafts > 0:
                draft_ids[:num_model_drafts] = samples[first_sample::sample_stride, 0][:num_model_drafts].tolist()
            for offset, draft_id in enumerate(draft_ids[: row.num_drafts], shift + 1):
                if draft_id >= 0:
                    token_ids[offset] = draft_id

    def accept_drafts(self, samples: Tensor, max_accepted: Tensor, layout: Layout) -> None:
        sequences = layout.sequences
        outputs_end = 0
        for index, (row, tokens) in enumerate(iterate_rows(layout)):
            token_ids = sequences.tokens[row.slot]
            end = row.position + row.length
            outputs_end += row.num_outputs

            if row.num_outputs and end >= row.prompt_length:
                # These were sampled for each draft token's position, and for the one after the row.
                sampled = samples[outputs_end - row.num_drafts - 1 : outputs_end, 0]
                drafts = token_ids[end - row.num_drafts : end]
                num_right = int((sampled[:-1] == drafts).cumprod(0).sum())
                num_accepted = min(num_right, int(max_accepted[index]))
                num_rejected = row.num_drafts - num_accepted

                anchor_position = end - num_rejected
                token_ids[anchor_position] = sampled[num_accepted]
                sequences.anchors[row.slot, 0] = anchor_position
                sequences.anchors[row.slot, 1] = tokens.stop - 1 - num_rejected

            layout.next_token_ids[tokens] = token_ids[row.position + 1 : end + 1]

    def prepare_draft_rows(
        self, rows: Tensor, layout: Layout, offset: int, length: int, num_outputs: int, fill_token: int = -1
    ) -> None:
        sequences = layout.sequences
        layout.rows.T[:] = torch.tensor(PADDING)
        for index, fields in enumerate(rows.T.tolist()):
            request = Row(*fields)
            if request.slot < 0:
                continue

            anchor_position, anchor_index = sequences.anchors[request.slot].tolist()
            start = anchor_position + offset
            row = Row(request.slot, start, length, request.prompt_length, num_outputs)
            layout.rows[:, index] = torch.tensor(row)
            layout.anchor_indices[index] = anchor_index
            if fill_token >= 0:
                sequences.tokens[request.slot, start + 1 : start + length] = fill_token

    def elementwise(self, op: ElementwiseOp, inputs: tuple[Tensor, ...], num_tokens: Tensor, out: Tensor) -> None:
        tokens = slice(int(num_tokens))
        operands = [x[tokens] for x in inputs]
        out[tokens] = _FUNCTIONS[op](*operands)

    def dynamic_conv1d(
        self, x: Tensor, base_weight: Tensor, dynamic_weight: Tensor, layout: Layout, out: Tensor, accumulate: bool
    ) -> None:
        kernel_size, num_channels = base_weight.shape
        by_group = torch.unflatten(dynamic_weight, 1, (kernel_size, -1))
        group_size = num_channels // by_group.shape[2]
        weight = base_weight + by_group.repeat_interleave(group_size, dim=2)

        for _, tokens in iterate_rows(layout):
            for token in range(tokens.start, tokens.stop):
                oldest = max(tokens.start, token + 1 - kernel_size)
                newest_first = x[oldest : token + 1].flip(0)
                output = (weight[token, : len(newest_first)] * newest_first).sum(0)
                out[token] = output + out[token] if accumulate else output

    def scatter_logits(self, scores: Tensor, token_ids: Tensor, num_rows: Tensor, vocab_size: int) -> Tensor:
        rows = slice(int(num_rows))
        logits = torch.full((len(scores), vocab_size), -torch.inf)
        logits[rows].scatter_(1, token_ids[rows].long(), scores[rows])
        return logits
