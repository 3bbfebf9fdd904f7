"""What a step gives back to the host."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from longstride.engine.protocol import TokenLogprobs


class StepResults(NamedTuple):
    """The sampler's records. Outputs are in the order of the batch's rows."""

    samples: NDArray[np.void]  # a `SAMPLE_RECORD` for each output
    token_ids: list[int]  # the token of each
    non_finite: list[int]  # 1 for each whose logits were unusable
    draft_samples: list[NDArray[np.void]]  # the draft model's records, for each request of `Batch.drafting`
    routed_experts: NDArray[np.int32] | None = None  # [layers, tokens, top_k], if a request wants them
    embeddings: NDArray[np.float32] | None = None  # of an embedding model, which has no samples: [outputs, size]

    def logprobs(self, start: int, count: int, num_top: int) -> list[TokenLogprobs]:
        """Reads `count` outputs, each with its `num_top` likeliest tokens."""
        entries = []
        for index in range(start, start + count):
            record = self.samples[index]
            top_tokens = record["top_tokens"][:num_top].tolist()
            top_logprobs = record["top_logprobs"][:num_top].tolist()
            top = tuple(zip(top_tokens, top_logprobs, strict=True))
            entries.append(TokenLogprobs(int(record["token"]), float(record["logprob"]), top))
        return entries
