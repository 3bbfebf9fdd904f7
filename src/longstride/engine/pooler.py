"""The pooling head, which takes the sampler's place in the step of an embedding model."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from longstride.engine.step_results import StepResults
from longstride.kernels.layout import Layout
from longstride.kernels.ops.core import Kernels
from longstride.kernels.sampling import SAMPLE_RECORD
from longstride.models.decoder import Decoder


class Pooler:
    """Gives each output's final hidden state. A prompt's only output is its last token, so that is its embedding."""

    def __init__(self, kernels: Kernels, model: Decoder, max_outputs: int) -> None:
        self._kernels = kernels
        self._norm = model.norm
        self._embeddings = torch.zeros(max_outputs, model.builder.hidden_size, device=kernels.device)

    def pool(self, hidden_states: Tensor, _samples: Tensor, layout: Layout) -> None:
        """The part that is captured."""
        self._kernels.rms_norm(hidden_states, self._norm, layout.num_outputs, self._embeddings[: layout.max_outputs])

    def download(self, num_outputs: int) -> Callable[[], StepResults]:
        """Starts to copy the latest step's embeddings to the host."""
        wait = self._kernels.download(self._embeddings[: max(1, num_outputs)].view(torch.int32))

        def results() -> StepResults:
            embeddings = wait().view(np.float32)[:num_outputs]
            is_non_finite = ~np.isfinite(embeddings).all(axis=1)
            return StepResults(
                samples=np.empty(0, SAMPLE_RECORD),
                token_ids=[],
                non_finite=is_non_finite.astype(int).tolist(),
                draft_samples=[],
                embeddings=embeddings,
            )

        return results
