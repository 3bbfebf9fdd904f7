"""Stages a batch into its token tier and launches that tier's capture."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from longstride.cache.storage import Cache
from longstride.engine.capacity import Capacity
from longstride.engine.scheduler import Batch
from longstride.kernels.interface import Kernels
from longstride.kernels.layout import Layout, Row, Sequences
from longstride.kernels.sampling import SAMPLE_WORDS, SETTINGS_WORDS
from longstride.models.decoder import Decoder

Samples = Callable[[], NDArray[np.int32]]  # waits for a step, and returns a `sampling.SAMPLE` record for each output


class Runner:
    def __init__(self, kernels: Kernels, model: Decoder, capacity: Capacity, eager: bool) -> None:
        self.kernels = kernels
        self.tiers = capacity.tiers
        self.cache = Cache(model.cache_spec, kernels, capacity.pages, capacity.slots)
        self.sequences = Sequences(capacity.slots, capacity.context, capacity.page_size, kernels.device)
        self.settings = torch.zeros(capacity.slots, SETTINGS_WORDS, dtype=torch.int32, device=kernels.device)
        self.samples = torch.zeros(capacity.step_outputs, SAMPLE_WORDS, dtype=torch.int32, device=kernels.device)

        self._steps: dict[int, tuple[Layout, Callable[[], None]]] = {}
        self._model = model  # captures hold only addresses
        for tier in reversed(self.tiers):
            layout = Layout(tier, capacity.step_outputs, self.sequences)
            kernels.upload(layout.rows, layout.encode([]))
            step = partial(_step, kernels, model, layout, self.cache, self.settings, self.samples[: layout.max_outputs])
            launch = step if eager else kernels.capture(step)
            launch()  # an empty step, so that no request is the first to compile or load a kernel
            self._steps[tier] = layout, launch
        kernels.download(self.samples)()

    def launch(self, batch: Batch) -> Samples | None:
        upload = self.kernels.upload
        for request in batch.admitted:
            upload(self.sequences.tokens[request.slot, : len(request.tokens)], np.array(request.tokens, np.int32))
            upload(self.settings[request.slot], request.settings)
        for request in batch.grown:
            upload(self.sequences.pages[request.slot, : len(request.pages)], np.array(request.pages, np.int32))
        return self.run(list(batch.rows.values())) if batch.rows else None

    def run(self, rows: list[Row]) -> Samples:
        layout, launch = self._steps[self.tiers[bisect_left(self.tiers, sum(row.length for row in rows))]]
        self.kernels.upload(layout.rows, layout.encode(rows))
        launch()
        return self.kernels.download(self.samples[: max(1, sum(row.outputs for row in rows))])


def _step(
    kernels: Kernels, model: Decoder, layout: Layout, cache: Cache, settings: torch.Tensor, samples: torch.Tensor
) -> None:
    kernels.locate(layout)
    kernels.sample(model(kernels, layout, cache), settings, samples, layout)
