"""Fills the tables that `Kernels.apply_bias_and_bitmask` reads."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from longstride.config.sampling_params import MAX_BIASES
from longstride.engine.batch import Batch
from longstride.engine.capacity import Capacity
from longstride.engine.input_broadcast import InputBroadcast
from longstride.kernels.ops.sampling import BiasAndBitmask

NONE = -1  # in place of a row's index or a token id
_SUPPRESSING_BIAS = -1e4  # finite, so that such a token in a prompt still has a logprob


def build_suppression(
    token_ids: Sequence[int], max_outputs: int, vocab_size: int, device: torch.device
) -> BiasAndBitmask:
    """Returns constant tables that keep every output from sampling these tokens, and need nothing from the host."""
    indices = [[NONE] * max_outputs, [0] * max_outputs]
    return BiasAndBitmask(
        indices=torch.tensor(indices, dtype=torch.int32, device=device),
        bitmasks=torch.zeros(1, _count_bitmask_words(vocab_size), dtype=torch.int32, device=device),
        bias_token_ids=torch.tensor([token_ids], dtype=torch.int32, device=device),
        biases=torch.full((1, len(token_ids)), _SUPPRESSING_BIAS, dtype=torch.float32, device=device),
    )


def _count_bitmask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


class BiasAndBitmaskStager:
    """Uploads each slot's logit biases, and each step's token bitmasks."""

    def __init__(self, device: torch.device, broadcast: InputBroadcast, capacity: Capacity, vocab_size: int) -> None:
        def new_table(*shape: int) -> Tensor:
            return torch.empty(shape, dtype=torch.int32, device=device)

        self._max_outputs = capacity.max_batch_outputs
        self._max_biases = min(MAX_BIASES, vocab_size)
        self.tables = BiasAndBitmask(
            indices=new_table(2, self._max_outputs).fill_(NONE),
            bitmasks=new_table(self._max_outputs, _count_bitmask_words(vocab_size)),
            bias_token_ids=new_table(capacity.num_slots, self._max_biases),
            biases=new_table(capacity.num_slots, self._max_biases).view(torch.float32),
        )

        self._broadcast = broadcast
        self._indices = broadcast.register(self.tables.indices)
        self._bitmasks = broadcast.register(self.tables.bitmasks)
        self._bias_token_ids = broadcast.register(self.tables.bias_token_ids)
        self._biases = broadcast.register(self.tables.biases)
        self._are_indices_clear = True  # on the device, so that a step without bitmasks or biases uploads nothing

    def stage_outputs(self, batch: Batch) -> None:
        if batch.bitmasks or not self._are_indices_clear:
            self._upload_bitmasks(batch)
        self._are_indices_clear = not batch.bitmasks

    def reset(self) -> None:
        """Forgets what the device's tables hold."""
        self._are_indices_clear = False

    def stage_biases(self, slot: int, logit_bias: Mapping[int, float]) -> None:
        token_ids = np.full(self._max_biases, NONE, np.int32)
        biases = np.zeros(self._max_biases, np.float32)
        token_ids[: len(logit_bias)] = list(logit_bias)
        biases[: len(logit_bias)] = list(logit_bias.values())
        self._broadcast.upload_row(self._bias_token_ids, slot, token_ids)
        self._broadcast.upload_row(self._biases, slot, biases.view(np.int32))

    def _upload_bitmasks(self, batch: Batch) -> None:
        indices = np.full((2, self._max_outputs), NONE, np.int32)
        bitmask_indices, bias_indices = indices
        to_upload: list[NDArray[np.int32]] = []

        end = 0
        for request, row in batch.rows.items():
            end += row.num_outputs
            bitmasks = batch.bitmasks.get(request)
            if bitmasks is None:
                continue
            start = end - 1 - row.num_drafts  # any outputs before these score the prompt
            if request.sampling.logit_bias:
                bias_indices[start:end] = row.slot

            for output, bitmask in enumerate(bitmasks, start):
                if bitmask is None:
                    continue
                # Requests with the same limits share one bitmask, and a run of it is uploaded once.
                if not to_upload or bitmask is not to_upload[-1]:
                    to_upload.append(bitmask)
                bitmask_indices[output] = len(to_upload) - 1

        self._broadcast.upload(self._indices, indices)
        if to_upload:
            self._broadcast.upload_row(self._bitmasks, 0, np.concatenate(to_upload))
