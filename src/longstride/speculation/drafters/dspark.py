"""DSpark: DFlash's block, then small heads that see each token before they choose and rate the next."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader
from longstride.kernels.ops.core import Kernels
from longstride.kernels.ops.drafting import ElementwiseOp
from longstride.kernels.sampling import sample_field
from longstride.models.decoder import Decoder
from longstride.speculation.drafters.base import DraftStep
from longstride.speculation.drafters.dflash import Chooser, DFlash


class DSpark(DFlash):
    algorithm = "DSPARK"
    by_position = True
    heads = ""  # what the names of its heads begin with
    confidence_bias = True

    def __init__(self, target: Decoder, config: ModelConfig, loader: Loader, drafts: int | None) -> None:
        super().__init__(target, config, loader, drafts)
        hidden = self.build.hidden_size
        self.rank = rank = config.size("markov_rank") if config.values.get("markov_rank") else 0
        self.kind = str(config.values.get("markov_head_type", "vanilla")).lower() if rank else "none"
        if self.kind not in ("none", "vanilla", "gated", "rnn"):
            raise config.refuse("markov_head_type", "vanilla, gated or rnn")
        if rank:
            self.markov_in = loader.embedding(f"{self.heads}markov_head.markov_w1", self.vocab_size, rank)
            self.markov_out = loader.linear(
                {f"{self.heads}markov_head.markov_w2": self.draft_vocabulary}, rank, head=True
            )
        if self.kind == "gated":
            self.gate = loader.linear({"markov_head.gate_proj": rank}, hidden + rank, bias=True)
        if self.kind == "rnn":
            self.joint = loader.linear({"markov_head.joint_proj": 3 * rank}, 2 * rank + hidden, bias=True)
        self.confidence = None
        if config.flag("enable_confidence_head"):
            inputs = hidden + rank * config.flag("confidence_head_with_markov")
            self.confidence = loader.linear({f"{self.heads}confidence_head.proj": 1}, inputs, bias=self.confidence_bias)

    def odds(self, records: NDArray[np.void]) -> list[float]:
        return super().odds(records) if self.confidence is None else records["logprob"].tolist()

    def describe(self, kernels: Kernels, states: Tensor, live: Tensor, out: Tensor) -> None:
        """Writes the block's final states as the heads read them."""
        kernels.rms_norm(states, self.norm, live, out)

    def plan_choice(self, work: DraftStep) -> Chooser:
        kernels, single, hidden = work.kernels, work.new_layout(1), self.build.hidden_size

        def buffer(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=kernels.activation_dtype, device=kernels.device)

        features = buffer(len(work.samples), hidden + self.rank)  # a position's state, then the token before it
        latent = self._plan_latent(kernels, lambda width: buffer(single.max_rows, width))

        def choose(states: Tensor, logits: Tensor, live: Tensor) -> None:
            self.describe(kernels, states, live, features[:, :hidden])
            for place, samples in enumerate(work.samples.chunk(self.num_drafts)):
                work.stage(single, place)
                live, seen, scores = (
                    single.num_tokens,
                    features[place :: self.num_drafts],
                    logits[place :: self.num_drafts],
                )
                if self.rank:
                    previous = kernels.embed(self.markov_in, single.input_ids, live)
                    kernels.elementwise(ElementwiseOp.COPY, (previous,), live, seen[:, hidden:])
                    kernels.linear(latent(seen, place, live), self.markov_out, live, residual=scores)
                self.sample(work, scores, samples, single)
                if self.confidence is not None:  # its log-odds take the place of the log-probability
                    odds = kernels.linear(
                        seen[:, : self.confidence.in_features], self.confidence, live, out_dtype=torch.float32
                    )
                    kernels.elementwise(ElementwiseOp.COPY, (odds,), live, sample_field(samples, "logprob"))

        return choose

    def _plan_latent(
        self, kernels: Kernels, buffer: Callable[[int], Tensor]
    ) -> Callable[[Tensor, int, Tensor], Tensor]:
        """What the Markov head projects onto the vocabulary, given a position's features."""
        hidden, rank = self.build.hidden_size, self.rank
        out = buffer(rank)
        # The recurrent head's input at each position. The first one's memory is never written, and so stays zero.
        joints = [buffer(2 * rank + hidden) for _ in range(self.num_drafts + 1)] if self.kind == "rnn" else []

        def latent(features: Tensor, place: int, live: Tensor) -> Tensor:
            state, token = features[:, :hidden], features[:, hidden:]
            if self.kind == "vanilla":
                return token
            if self.kind == "gated":
                kernels.elementwise(ElementwiseOp.GATE, (kernels.linear(features, self.gate, live), token), live, out)
                return out
            joint = joints[place]
            kernels.elementwise(ElementwiseOp.COPY, (token,), live, joint[:, rank : 2 * rank])
            kernels.elementwise(ElementwiseOp.COPY, (state,), live, joint[:, 2 * rank :])
            keep, candidate, output = kernels.linear(joint, self.joint, live).chunk(3, dim=1)
            kernels.elementwise(
                ElementwiseOp.BLEND, (keep, joint[:, :rank], candidate), live, joints[place + 1][:, :rank]
            )
            kernels.elementwise(ElementwiseOp.TANH, (output,), live, out)
            return out

        return latent
