"""Turns requests' guides, token limits and logit biases into the tables that `Kernels.apply_bias_and_bitmask` reads."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from longstride.config.sampling_params import MAX_BIASES
from longstride.engine.batch import Batch
from longstride.engine.capacity import Capacity
from longstride.engine.input_broadcast import InputBroadcast
from longstride.engine.protocol import EngineError, ErrorCode, TokenBitmask
from longstride.engine.request import Request
from longstride.errors import RequestError
from longstride.kernels.layout import Row
from longstride.kernels.ops.core import Kernels
from longstride.kernels.ops.sampling import BiasAndBitmask

Drafts = Callable[[Request], list[int]]


class Steerer:
    def __init__(self, kernels: Kernels, mirror: InputBroadcast, capacity: Capacity, vocabulary: int) -> None:
        def table(*shape: int) -> torch.Tensor:
            return torch.empty(shape, dtype=torch.int32, device=kernels.device)

        outputs, biases = capacity.max_batch_outputs, (capacity.num_slots, min(MAX_BIASES, vocabulary))
        self.tables = BiasAndBitmask(
            table(2, outputs).fill_(-1),
            table(outputs, -(-vocabulary // 32)),
            table(*biases),
            table(*biases).view(torch.float32),
        )
        mirror.add(*vars(self.tables).values())
        self._upload = mirror.upload
        self._active = False  # whether the device's table steers any output

    def stage(self, batch: Batch, drafts: Drafts) -> None:
        """Also cuts each row at the first draft that its guide or its token limits forbid."""
        for request in batch.admitted:
            if request.params.logit_bias:
                self._stage_biases(request)
        steered = bool([r for r in batch.rows if r.guide or r.params.logit_bias or (r.limits and _is_limited(r))])
        if steered or self._active:
            self._stage_outputs(batch, drafts)
        self._active = steered

    def reset(self) -> None:
        """Forgets what the device's tables hold."""
        self._active = True

    def _stage_biases(self, request: Request) -> None:
        biases, width = request.params.logit_bias or {}, self.tables.bias_token_ids.shape[1]
        ids, amounts = np.full(width, -1, np.int32), np.zeros(width, np.float32)
        ids[: len(biases)], amounts[: len(biases)] = list(biases), list(biases.values())
        self._upload(self.tables.bias_token_ids[request.slot], ids)
        self._upload(self.tables.biases[request.slot].view(torch.int32), amounts.view(np.int32))

    def _stage_outputs(self, batch: Batch, drafts: Drafts) -> None:
        outputs, end = np.full(self.tables.indices.shape, -1, np.int32), 0
        masks: list[NDArray[np.int32]] = []
        mask_rows: dict[int, int] = {}  # by the mask's id, since many outputs may share one
        for request, row in batch.rows.items():
            allowed: list[TokenBitmask] = []
            if row.num_outputs and row.position + row.length >= request.prompt_length:
                allowed = _allowed(request, row, drafts(request)[: row.num_drafts] if row.num_drafts else [], batch)
                batch.rows[request] = row = row.with_drafts(len(allowed) - 1)
            end += row.num_outputs
            for output, mask in enumerate(allowed, end - len(allowed)):  # outputs that score the prompt come before
                if request.params.logit_bias:
                    outputs[1, output] = request.slot
                if mask is not None:
                    if id(mask) not in mask_rows:
                        mask_rows[id(mask)] = len(masks)
                        masks.append(mask)
                    outputs[0, output] = mask_rows[id(mask)]
        self._upload(self.tables.indices, outputs)
        if masks:
            self._upload(self.tables.bitmasks[: len(masks)], np.stack(masks))


def _is_limited(request: Request) -> bool:
    return request.limits is not None and request.limits.applies(len(request.tokens) - request.prompt_length)


def _allowed(request: Request, row: Row, drafts: list[int], batch: Batch) -> list[TokenBitmask]:
    """The masks of a row's sampled outputs. Those that depend on the position alone do not wait for tokens."""
    guide = request.guide
    limits = request.limits
    if guide or (limits and limits.lookback):
        batch.awaited = True  # the host must see this step's tokens before it can limit the next
    try:
        masks: list[TokenBitmask] = guide.allowed(drafts) if guide else [None] * (len(drafts) + 1)
        if limits is None:
            return masks
        position = row.position + row.length - row.num_drafts  # of the first token that the row samples
        latest = request.tokens[max(request.prompt_length, position - limits.lookback) : position]
        return limits.narrow(masks, position - request.prompt_length, latest, drafts)
    except RequestError as error:
        request.failure = EngineError(ErrorCode.CONSTRAINT, str(error))
        return [None]
