"""DFlash2: DFlash with convolutions along the block, and a selector that rescores each position's best tokens."""

import numpy as np
import torch
from torch import Tensor

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader
from longstride.config.limits import MAX_TOP_LOGPROBS
from longstride.kernels.ops.core import Kernels
from longstride.kernels.ops.drafting import ElementwiseOp
from longstride.kernels.sampling import greedy_settings, sample_field
from longstride.models.decoder import Decoder
from longstride.models.layers import ForwardContext, Layer
from longstride.speculation.drafters.base import DraftStep
from longstride.speculation.drafters.dflash import Chooser, DFlash


class DFlash2(DFlash):
    by_position = True

    def __init__(self, target: Decoder, config: ModelConfig, loader: Loader, drafts: int | None) -> None:
        super().__init__(target, config, loader, drafts)
        config.expect("draft_vocab_size", self.vocab_size)
        for index, layer in enumerate(self.layers):
            assert isinstance(layer, Layer)
            name = f"layers.{index // 2}.{'mlp' if index % 2 else 'attention'}_conv"
            self.layers[index] = _Convolved(self, layer, name)

        self.candidates, rank = config.size("selector_top_k"), config.size("selector_rank")
        if self.candidates > MAX_TOP_LOGPROBS:
            raise config.refuse("selector_top_k", f"at most {MAX_TOP_LOGPROBS}")
        self.project = loader.linear({"candidate_selector.hidden_projection": rank}, self.build.hidden_size)
        self.predecessors, self.successors = (
            loader.embedding(name, self.vocab_size, rank, suffix=".weight" * loader.checkpoint.has(f"{name}.weight"))
            for name in ("candidate_selector.predecessor_codebook", "candidate_selector.successor_codebook")
        )

    def allocate(self, kernels: Kernels, tokens: int) -> None:
        super().allocate(kernels, tokens)
        self.scratch = torch.empty(
            2, tokens, self.build.hidden_size, dtype=kernels.activation_dtype, device=kernels.device
        )

    def plan_choice(self, work: DraftStep) -> Chooser:
        kernels, requests = work.kernels, work.requests.max_rows
        chains, single = work.new_layout(self.num_drafts), work.new_layout(1)
        listing = torch.from_numpy(np.tile(greedy_settings(self.candidates), (len(work.settings), 1))).to(
            kernels.device
        )
        listed = torch.empty_like(work.samples)
        ids, scores = (sample_field(listed, name)[:, : self.candidates] for name in ("top_tokens", "top_logprobs"))
        query = torch.empty(
            requests, self.successors.in_features, dtype=kernels.activation_dtype, device=kernels.device
        )

        def choose(states: Tensor, logits: Tensor, live: Tensor) -> None:
            work.stage(chains, 0, self.num_drafts, self.num_drafts)
            kernels.sample(logits, listing, listed, chains)
            logits = kernels.scatter_logits(scores, ids, live, self.vocab_size)
            projected = kernels.linear(states, self.project, live, norm=self.norm)
            for place, samples in enumerate(work.samples.chunk(self.num_drafts)):
                work.stage(single, place)
                live = single.num_tokens
                previous = kernels.embed(self.predecessors, single.input_ids, live)
                kernels.elementwise(ElementwiseOp.PRODUCT, (previous, projected[place :: self.num_drafts]), live, query)
                rescored = kernels.linear(query, self.successors, live, residual=logits[place :: self.num_drafts])
                kernels.sample(rescored, work.settings, samples, single)

        return choose


class _Convolved:
    """A layer between two convolutions, both of whose taps come from its input."""

    def __init__(self, drafter: DFlash2, layer: Layer, name: str) -> None:
        build = drafter.build
        taps, group = build.config.size("conv_kernel_size"), build.config.size("conv_group_size")
        build.config.size("hidden_size", multiple_of=group)
        self.drafter, self.layer = drafter, layer
        self.base = build.loader.float_tensor(f"{name}.base_kernel", 2, taps, build.hidden_size)
        self.project = build.loader.linear(
            {f"{name}.kernel_projection": 2 * taps * build.hidden_size // group}, build.hidden_size
        )

    def __call__(self, stream: Tensor, step: ForwardContext) -> None:
        kernels, layout = step.kernels, step.layout
        normed, mixed = self.drafter.scratch[:, : len(stream)]
        kernels.rms_norm(stream, self.layer.norm, layout.num_tokens, normed)
        before, after = kernels.linear(normed, self.project, layout.num_tokens).chunk(2, dim=1)
        kernels.dynamic_conv1d(normed, self.base[0], before, layout, mixed, add=False)
        kernels.dynamic_conv1d(self.layer.apply(mixed, step, None, None), self.base[1], after, layout, stream, add=True)
