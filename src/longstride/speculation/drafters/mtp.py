"""The multi-token prediction layer inside Qwen3.5 and Qwen3.6 checkpoints."""

from collections.abc import Callable
from copy import copy, deepcopy

import torch
from torch import Tensor

from longstride.cache.storage import Cache
from longstride.checkpoint.loader import Loader
from longstride.kernels.layout import Layout
from longstride.kernels.ops.core import Kernels
from longstride.kernels.ops.drafting import ElementwiseOp
from longstride.models.attention import Attention, ContextKV
from longstride.models.decoder import USUAL, Decoder
from longstride.models.layers import ForwardContext
from longstride.speculation.drafters.base import Drafter, DraftStep, Proposer, propose_sampled

MARK = "mtp.fc.weight"  # a checkpoint with this weight has the layer


class NextN(Drafter):
    """At position t it reads the state at t and the token at t + 1, and predicts the token at t + 2."""

    algorithm = "NEXTN"
    has_draft_model = by_position = True

    def __init__(self, target: Decoder, loader: Loader, drafts: int | None) -> None:
        build, layer = copy(target.build), "mtp.layers.0"
        build.loader = loader
        build.cache_spec = self.cache_spec = deepcopy(target.cache_spec)
        loader.checkpoint.skip("model.", USUAL.head, ".rotary_emb.")
        build.config.expect("mtp_num_hidden_layers", 1)
        build.config.expect("mtp_use_dedicated_embeddings", False)
        self.target, self.shard, self.num_drafts = target, build.parallel, drafts or 3
        self.token_norm, self.state_norm = (build.norm(f"mtp.pre_fc_norm_{part}") for part in ("embedding", "hidden"))
        self.fuse = build.loader.linear({"mtp.fc": build.hidden_size}, 2 * build.hidden_size)
        self.attention = Attention(build, layer, build.head_size("head_dim", 256), qk_norm=True, gated=True)
        self.context = ContextKV(build, [self.attention])
        self.feed_forward = target.new_feed_forward(build, target.num_layers, layer)
        self.norm = build.norm("mtp.norm")

    def proposer(self) -> Proposer:
        return propose_sampled

    def allocate(self, kernels: Kernels, tokens: int) -> None:
        hidden = self.target.build.hidden_size
        self.states, self.inputs = torch.empty(2, tokens, hidden, dtype=torch.float32, device=kernels.device)
        self.pairs = torch.empty(tokens, 2 * hidden, dtype=kernels.activation_dtype, device=kernels.device)

    def on_hidden_state(self, layer: int, stream: Callable[[], Tensor], step: ForwardContext) -> None:
        if layer == self.target.num_layers:
            states = self.states[: step.layout.max_tokens]
            step.kernels.rms_norm(stream(), self.target.norm, step.layout.num_tokens, states)

    def observe(self, kernels: Kernels, layout: Layout, cache: Cache) -> None:
        """Stores every token's key and value, and keeps its input in case a chain starts from it."""
        inputs = self._inputs(kernels, layout.next_token_ids, layout.num_tokens)
        self.context.store(inputs, self.attention.norm, self.target.rope.begin(kernels, layout, cache))
        kernels.elementwise(ElementwiseOp.COPY, (inputs,), layout.num_tokens, self.inputs[: len(inputs)])

    def plan_step(self, work: DraftStep) -> Callable[[], None]:
        kernels, layouts = work.kernels, [work.new_layout(1), work.new_layout(1)]

        def step() -> None:
            behind, ahead = layouts  # the position of the state, and that of the token
            work.stage(behind, -1)
            for place, samples in enumerate(work.samples.chunk(self.num_drafts)):
                work.stage(ahead, place)
                live = ahead.num_tokens
                if place:
                    stream = self._inputs(kernels, ahead.input_ids, live)
                else:
                    stream = kernels.gather_rows(self.inputs, behind.anchor_indices, live)
                at = self.target.rope.begin(kernels, behind, work.cache)
                self.attention(stream, at)
                self.feed_forward(stream, at)
                kernels.rms_norm(stream, self.norm, live, self.states[: len(stream)])
                logits = self.shard.vocab_parallel_logits(
                    kernels, stream, self.target.lm_head, live, self.norm, self.target.vocab_size
                )
                kernels.sample(logits, work.settings, samples, ahead)
                behind, ahead = ahead, behind

        return step

    def _inputs(self, kernels: Kernels, ids: Tensor, live: Tensor) -> Tensor:
        pairs = self.pairs[: len(ids)]
        tokens, states = pairs.chunk(2, dim=1)
        kernels.rms_norm(
            self.shard.vocab_parallel_embed(kernels, self.target.embedding, ids, live), self.token_norm, live, tokens
        )
        kernels.rms_norm(self.states[: len(ids)], self.state_norm, live, states)
        return kernels.linear(pairs, self.fuse, live, out_dtype=torch.float32)
