"""The multi-token prediction (MTP) layer inside a target's own checkpoint, which SGLang calls NEXTN."""

from collections.abc import Callable, Sequence
from copy import copy, deepcopy

import torch
from torch import Tensor

from longstride.cache.storage import Cache
from longstride.checkpoint.loader import Loader
from longstride.kernels.layout import ImageBuffers, Layout
from longstride.kernels.ops.core import Kernels
from longstride.kernels.ops.drafting import DraftingOps, ElementwiseOp
from longstride.kernels.ops.multimodal import MultimodalOps
from longstride.models.decoder import HF_DECODER_NAMES, Decoder, MtpSpec
from longstride.models.layers.attention import ContextKV
from longstride.models.layers.base import ForwardContext
from longstride.models.layers.builder import ModelBuilder
from longstride.speculation.drafters.base import (
    NO_PROPOSAL,
    Drafter,
    DraftSamples,
    DraftStep,
    Proposal,
    Proposer,
    sampled_log_odds,
)

DEFAULT_NUM_DRAFTS = 3


class MtpDrafter(Drafter):
    """At position t, the layer reads the hidden state of t and the token at t + 1, and predicts the token at t + 2.

    The first draft token comes from the target's hidden state, and each later one from the layer's own.
    """

    algorithm = "NEXTN"
    has_draft_model = True
    samples_by_position = True

    def __init__(self, target: Decoder, loader: Loader, num_drafts: int | None) -> None:
        spec = target.mtp
        assert spec is not None
        self.ops = loader.kernels.require(DraftingOps)
        self.target = target
        self.parallel = target.builder.parallel
        self.num_drafts = num_drafts or DEFAULT_NUM_DRAFTS
        self.cache_spec = deepcopy(target.cache_spec)

        # The layer is built like one of the target's, but counts its own weights and cache.
        builder = copy(target.builder)
        builder.lora_targets = []  # adapters change the target alone
        builder.loader = loader
        builder.cache_spec = self.cache_spec
        target_root = target.embedding_name.partition(".")[0]
        loader.checkpoint.skip(f"{target_root}.", HF_DECODER_NAMES.head, ".rotary_emb.")
        self._load_layer(builder, spec)
        self.lm_head = target.lm_head

    def _load_layer(self, builder: ModelBuilder, spec: MtpSpec) -> None:
        self.embedding_norm = builder.load_norm(spec.embedding_norm)
        self.hidden_norm = builder.load_norm(spec.hidden_norm)
        self.fc = builder.loader.linear({spec.fc: builder.hidden_size}, 2 * builder.hidden_size)
        self.attention, self.feed_forward = spec.build_sublayers(builder)
        self.context_kv = ContextKV(builder, [self.attention])
        self.norm = builder.load_norm(spec.norm)

    def new_proposer(self) -> Proposer:
        return _propose

    def allocate(self, kernels: Kernels, max_tokens: int) -> None:
        width = self.target.builder.residual_size
        device = kernels.device
        # After the final norm: the target's during its step, and the layer's own during the draft step.
        self.hidden_states = torch.empty(max_tokens, width, dtype=torch.float32, device=device)
        # The layer's input for each token of the target's step, since any of them may precede an anchor.
        self.layer_inputs = torch.empty(max_tokens, width, dtype=torch.float32, device=device)
        self._allocate_fc_buffer(kernels, max_tokens)

    def _allocate_fc_buffer(self, kernels: Kernels, max_tokens: int) -> None:
        width = 2 * self.target.builder.hidden_size
        self.fc_inputs = torch.empty(max_tokens, width, dtype=kernels.activation_dtype, device=kernels.device)

    def on_hidden_state(self, layer: int, get_hidden_states: Callable[[], Tensor], ctx: ForwardContext) -> None:
        if layer == self.target.num_layers:
            out = self.hidden_states[: ctx.layout.max_tokens]
            self.ops.rms_norm(get_hidden_states(), self.target.norm, ctx.layout.num_tokens, out)

    def write_kv_cache(self, kernels: Kernels, layout: Layout, cache: Cache) -> None:
        inputs = self._layer_input(layout.next_token_ids, layout.num_tokens, layout.images)
        ctx = self.target.rope.forward_context(kernels, layout, cache)
        self._store_kv(inputs, ctx)
        self.ops.elementwise(ElementwiseOp.COPY, (inputs,), layout.num_tokens, self.layer_inputs[: len(inputs)])

    def build_draft_step(self, step: DraftStep) -> Callable[[], None]:
        before_anchor = step.new_layout(1)
        before_anchor.is_decode_only = False  # that token may be the prompt's last
        token_layouts = (step.new_layout(1), step.new_layout(1))

        def run() -> None:
            # The layer runs at the hidden state's position, and samples at the token's, which is one further on.
            state_layout = before_anchor
            step.prepare_rows(state_layout, offset=-1)
            for index, samples in enumerate(step.samples.chunk(self.num_drafts)):
                token_layout = token_layouts[index % 2]
                step.prepare_rows(token_layout, offset=index)
                num_tokens = token_layout.num_tokens
                if index == 0:
                    residual = self.ops.gather_rows(self.layer_inputs, state_layout.anchor_indices, num_tokens)
                else:
                    residual = self._layer_input(token_layout.input_ids, num_tokens)

                ctx = self.target.rope.forward_context(self.ops, state_layout, step.cache)
                logits = self._forward(residual, ctx, num_tokens)
                self.ops.sample(logits, step.sampling_records, samples, token_layout)
                state_layout = token_layout

        return run

    def _layer_input(self, token_ids: Tensor, num_tokens: Tensor, images: ImageBuffers | None = None) -> Tensor:
        embeddings = self.parallel.vocab_parallel_embed(self.ops, self.target.embedding, token_ids, num_tokens)
        if images:
            ops = self.ops.require(MultimodalOps)
            ops.overlay_embeddings(embeddings, images.overlay, images.next_indices, num_tokens)
        return self._project(embeddings, num_tokens)

    def _project(self, embeddings: Tensor, num_tokens: Tensor) -> Tensor:
        """Projects each token's embedding together with the hidden state before it."""
        fc_inputs = self.fc_inputs[: len(embeddings)]
        embedding_half, hidden_half = fc_inputs.chunk(2, dim=1)
        self.ops.rms_norm(embeddings, self.embedding_norm, num_tokens, embedding_half)
        self.ops.rms_norm(self.hidden_states[: len(embeddings)], self.hidden_norm, num_tokens, hidden_half)
        return self.ops.linear(fc_inputs, self.fc, num_tokens, out_dtype=torch.float32)

    def _store_kv(self, inputs: Tensor, ctx: ForwardContext) -> None:
        self.context_kv.store(inputs, self.attention.norm, ctx)

    def _forward(self, residual: Tensor, ctx: ForwardContext, num_tokens: Tensor) -> Tensor:
        """Runs the layer and returns its logits. Its hidden states are kept for the next draft token."""
        self.attention(residual, ctx)
        self.feed_forward(residual, ctx)
        self.ops.rms_norm(residual, self.norm, num_tokens, self.hidden_states[: len(residual)])
        return self.parallel.vocab_parallel_logits(
            self.ops, residual, self.lm_head, num_tokens, self.norm, self.target.vocab_size
        )


def _propose(token_ids: Sequence[int], samples: DraftSamples | None) -> Proposal:
    if samples is None:
        return NO_PROPOSAL
    return Proposal(samples["token"].tolist(), sampled_log_odds(samples))
