"""Sampling from shards of the vocabulary."""

import torch
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.sharded_sampling import WINNER_WIDTH, ShardedSamplingOps
from longstride.kernels.reference.sampling import apply_penalties, locate_output
from longstride.kernels.sampling import SAMPLE_RECORD, SAMPLING_RECORD, gumbel_noise, sample_field_offset


class ReferenceShardedSamplingOps(ShardedSamplingOps):
    def pad_logits(self, shard: Tensor, vocab_start: int, vocab_size: int, num_rows: Tensor) -> Tensor:
        logits = torch.full((len(shard), vocab_size), -torch.inf)
        own = logits[:, vocab_start : vocab_start + shard.shape[1]]
        own.copy_(shard[:, : own.shape[1]])
        return logits

    def find_winners(self, logits: Tensor, sampling_records: Tensor, layout: Layout) -> Tensor:
        params_by_slot = sampling_records.numpy().view(SAMPLING_RECORD)[:, 0]
        winners = torch.zeros(len(logits), WINNER_WIDTH)
        for output in range(int(layout.num_outputs)):
            row, next_position = locate_output(layout, output)
            params = params_by_slot[row.slot]
            history = layout.sequences.tokens[row.slot, :next_position]

            scores = apply_penalties(logits[output], params, history, row.prompt_length)
            temperature = float(params["temperature"])
            if temperature > 0:
                noise = gumbel_noise(int(params["seed_low"]), int(params["seed_high"]), next_position, len(scores))
                scores = scores / temperature + torch.from_numpy(noise)
            scores = scores.where(~scores.isnan(), torch.inf)

            token_id = scores.argmax()
            winners[output] = torch.stack([scores[token_id], token_id.float(), logits[output, token_id]])
        return winners

    def merge_winners(self, winners: Tensor, samples: Tensor, layout: Layout) -> None:
        records = samples.numpy().view(SAMPLE_RECORD)[:, 0]
        for output in range(int(layout.num_outputs)):
            best_rank = winners[output, :, 0].argmax()  # the first of equals, which has the lowest ids
            _, token_id, logit = winners[output, best_rank]
            records[output]["token"] = int(token_id)
            records[output]["non_finite"] = not logit.isfinite()
            _append_token(layout, output, int(token_id))

    def place_own_logits(self, shards: Tensor, first_output: int, vocab_size: int, layout: Layout) -> Tensor:
        logits = torch.full((layout.max_outputs, vocab_size), -torch.inf)
        own = logits[first_output : first_output + len(shards)]
        own.copy_(shards.flatten(1)[: len(own), :vocab_size])
        return logits

    def adopt_samples(self, records: Tensor, samples: Tensor, layout: Layout) -> None:
        by_output = records.transpose(0, 1).flatten(0, 1)
        for output in range(int(layout.num_outputs)):
            samples[output] = by_output[output]
            _append_token(layout, output, int(samples[output, sample_field_offset("token")]))


def _append_token(layout: Layout, output: int, token_id: int) -> None:
    row, next_position = locate_output(layout, output)
    if next_position == row.position + row.length:
        layout.sequences.tokens[row.slot, next_position] = token_id
