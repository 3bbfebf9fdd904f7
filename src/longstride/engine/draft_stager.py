"""Fills the tables that `DraftingOps.prepare_verify_rows` and `DraftingOps.accept_drafts` read."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from longstride.engine.batch import Batch
from longstride.engine.input_broadcast import InputBroadcast
from longstride.kernels.ops.drafting import DraftSourceColumn
from longstride.speculation.draft_source import lookahead_length

NO_TOKEN = -1


class DraftTables(NamedTuple):
    """The int32 tables, which have an entry for each row of a step."""

    sources: Tensor  # [rows, columns]: see `DraftSourceColumn`
    max_accepted: Tensor


class DraftStager:
    """Uploads where each row's draft tokens come from, and how many of them it may accept."""

    def __init__(self, device: torch.device, broadcast: InputBroadcast, max_rows: int, max_drafts: int) -> None:
        self._max_drafts = max_drafts
        width = DraftSourceColumn.LOOKAHEAD + lookahead_length(max_drafts)
        self.tables = DraftTables(
            sources=torch.full((max_rows, width), NO_TOKEN, dtype=torch.int32, device=device),
            max_accepted=torch.full((max_rows,), max_drafts, dtype=torch.int32, device=device),
        )

        self._broadcast = broadcast
        self._sources_table = broadcast.register(self.tables.sources)
        self._max_accepted_table = broadcast.register(self.tables.max_accepted)
        self._staged_sources: NDArray[np.int32] = np.empty(0, np.int32)
        self._has_limits = False  # on the device, so that a step without any uploads nothing

    def stage_sources(self, batch: Batch, draft_samples: Mapping[int, range]) -> None:
        """`draft_samples` gives, by slot, the indices of the records that the latest draft step fills."""
        if not batch.drafts:
            return

        sources = np.full((len(batch.rows), self._sources_table.row_words), NO_TOKEN, np.int32)
        for index, (request, row) in enumerate(batch.rows.items()):
            source = batch.drafts.get(request)
            if source is None:
                continue
            samples = draft_samples[row.slot] if source.num_model_drafts else range(0)
            columns = [len(samples), samples.start, samples.step, *source.lookahead]
            sources[index, : len(columns)] = columns

        if not np.array_equal(sources, self._staged_sources):  # a draft model's seldom change
            self._broadcast.upload_row(self._sources_table, 0, sources.ravel())
            self._staged_sources = sources

    def stage_limits(self, batch: Batch) -> None:
        """Lets a constrained row accept only the draft tokens after which it has a bitmask."""
        limits = {}
        for request, bitmasks in batch.bitmasks.items():
            if len(bitmasks) <= batch.rows[request].num_drafts:
                limits[request] = len(bitmasks) - 1

        if limits or self._has_limits:
            max_accepted = np.full(self._max_accepted_table.row_words, self._max_drafts, np.int32)
            max_accepted[: len(batch.rows)] = [limits.get(request, self._max_drafts) for request in batch.rows]
            self._broadcast.upload(self._max_accepted_table, max_accepted)
        self._has_limits = bool(limits)

    def reset(self) -> None:
        """Forgets what the device's tables hold."""
        self._staged_sources = np.empty(0, np.int32)
        self._has_limits = True
