"""The decoder-only transformer that every family builds: an embedding, a stack of layers and an LM head."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from longstride.cache.storage import Cache
from longstride.checkpoint.checkpoint import Checkpoint
from longstride.checkpoint.config import ModelConfig
from longstride.kernels.layout import Layout
from longstride.kernels.ops.all_reduce import AllReduceOps, NextNorm
from longstride.kernels.ops.core import Kernels
from longstride.kernels.ops.multimodal import MultimodalOps
from longstride.kernels.weights import RMSNorm, Weight
from longstride.models.layers.attention import Attention
from longstride.models.layers.base import ForwardContext, Layer
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.mlp import MLP
from longstride.models.layers.rope import Rope


class DecoderNames(NamedTuple):
    """The names of a decoder's outer modules in a checkpoint."""

    embedding: str = "model.embed_tokens"
    head: str = "lm_head"
    norm: str = "model.norm"
    layers: str = "model.layers"


HF_DECODER_NAMES = DecoderNames()

# Stored tensors that may go unused: the vision tower, which has its own loader, the MTP layer, and frequencies that
# the config also gives.
_OPTIONAL_TENSORS = ("model.visual.", "mtp.", ".rotary_emb.inv_freq")

# Is called with a layer's index and a function that returns the hidden states which leave that layer. Index -1 is the
# embedding, and index num_layers is what the final norm reads. With hyper-connections the function launches a kernel,
# so a hook calls it only for the layers that it wants.
HiddenStateHook = Callable[[int, Callable[[], Tensor], ForwardContext], None]


def no_hook(layer_index: int, get_hidden_states: Callable[[], Tensor], ctx: ForwardContext) -> None:
    """The `HiddenStateHook` that does nothing."""


class DecoderLayer(NamedTuple):
    """One numbered layer of a checkpoint: any number of sublayers, each of which adds to the residual stream."""

    sublayers: Sequence[Layer]
    rope: Rope | None = None  # if it is not the decoder's own


# These are given a layer's index and its prefix in the checkpoint.
LayerFactory = Callable[[int, str], DecoderLayer]
SublayerFactory = Callable[[int, str], Layer]


def pair_layers(
    builder: ModelBuilder, build_mixer: SublayerFactory, build_mlp: SublayerFactory | None = None
) -> LayerFactory:
    """Builds the usual layers: a token mixer, and then a feed-forward network, by default a dense SwiGLU."""

    def build_layer(layer_index: int, prefix: str) -> DecoderLayer:
        mixer = build_mixer(layer_index, prefix)
        mlp = build_mlp(layer_index, prefix) if build_mlp else MLP(builder, prefix)
        return DecoderLayer([mixer, mlp])

    return build_layer


class MtpSpec(NamedTuple):
    """A family's multi-token prediction (MTP) layer: how to build its sublayers, and the names of its other modules."""

    build_sublayers: Callable[[ModelBuilder], tuple[Attention, Layer]]  # it is given the drafter's own builder
    embedding_norm: str = "mtp.pre_fc_norm_embedding"
    hidden_norm: str = "mtp.pre_fc_norm_hidden"
    fc: str = "mtp.fc"
    norm: str = "mtp.norm"


class Decoder:
    """A causal language model. Prefill, decode and verify rows all go through its one forward pass.

    `rope` serves the layers that have none of their own, and any drafter that shares the model's positions.
    """

    def __init__(
        self,
        builder: ModelBuilder,
        rope: Rope,
        build_layer: LayerFactory,
        names: DecoderNames = HF_DECODER_NAMES,
        mtp: MtpSpec | None = None,
    ) -> None:
        config = builder.config
        self.builder = builder
        self.mtp = mtp
        self.logit_soft_cap: float | None = None
        self.parallel = builder.parallel
        self.cache_spec = builder.cache_spec
        self.vocab_size = config.get_size("vocab_size")
        self.max_model_len = max(config.get_size("max_position_embeddings"), rope.scaled_max_len)
        self.num_layers = config.get_size("num_hidden_layers")
        self.is_embedding_model = config.is_embedding_model  # it then loads no LM head, and computes no logits

        loader = builder.loader
        is_tied = self.is_embedding_model or _has_tied_embeddings(config, loader.checkpoint, names)
        loader.checkpoint.skip(*_OPTIONAL_TENSORS)
        vocab_shard = self.parallel.split_vocab(self.vocab_size)
        self.embedding_name = names.embedding
        self.embedding = loader.embedding(names.embedding, vocab_shard, builder.hidden_size, is_lm_head=is_tied)
        if is_tied:
            loader.checkpoint.skip(f"{names.head}.weight")
            self.lm_head_name = names.embedding
            self.lm_head = self.embedding
        else:
            self.lm_head_name = names.head
            self.lm_head = loader.linear({names.head: vocab_shard}, builder.hidden_size, is_lm_head=True)

        self.norm = builder.load_norm(names.norm)
        self.rope = rope.to(self.norm.weight.device)

        self.layers: list[DecoderLayer] = []
        self.other_ropes: dict[Rope, Rope] = {}  # each one's copy on the device
        for index in range(self.num_layers):
            layer = build_layer(index, f"{names.layers}.{index}")
            self.layers.append(layer)
            if layer.rope is not None:
                self.other_ropes[layer.rope] = layer.rope.to(self.norm.weight.device)
        self.routers = list(builder.routers)  # a drafter may add its own to the builder's

    @property
    def sublayers(self) -> list[Layer]:
        """The sublayers of all layers, in the order in which they run."""
        return [sublayer for layer in self.layers for sublayer in layer.sublayers]

    def __call__(self, kernels: Kernels, layout: Layout, cache: Cache, hook: HiddenStateHook = no_hook) -> Tensor:
        """Runs the forward pass, and returns this rank's shard of the logits of the layout's outputs.

        An embedding model returns the outputs' hidden states, before the final norm.
        """
        ctx = self.rope.forward_context(kernels, layout, cache)
        with kernels.trace_range("embedding"):
            embeddings = self.parallel.vocab_parallel_embed(
                kernels, self.embedding, layout.input_ids, layout.num_tokens
            )
            if layout.images:
                ops = kernels.require(MultimodalOps)
                ops.overlay_embeddings(embeddings, layout.images.overlay, layout.images.indices, layout.num_tokens)

        hidden_states = self.forward_layers(embeddings, ctx, hook)
        hook(self.num_layers, lambda: hidden_states, ctx)

        with kernels.trace_range("lm_head"):
            outputs = kernels.gather_rows(hidden_states, layout.logits_indices, layout.num_outputs)
            if self.is_embedding_model:
                return outputs
            return self.compute_logits(kernels, outputs, layout.num_outputs)

    def compute_logits(self, kernels: Kernels, hidden_states: Tensor, num_rows: Tensor) -> Tensor:
        """Applies the final norm and this rank's shard of the LM head, and any soft cap."""
        logits = kernels.linear(hidden_states, self.lm_head, num_rows, norm=self.norm, out_dtype=torch.float32)
        if self.logit_soft_cap:
            kernels.soft_cap(logits, self.logit_soft_cap, num_rows)
        return logits

    def write_lm_head_input(self, kernels: Kernels, hidden_states: Tensor, num_rows: Tensor, out: Tensor) -> None:
        """Writes what `compute_logits` would give the LM head."""
        kernels.rms_norm(hidden_states, self.norm, num_rows, out)

    def forward_layers(self, embeddings: Tensor, ctx: ForwardContext, hook: HiddenStateHook) -> Tensor:
        """Runs every layer, and returns the hidden states that the final norm reads. It may overwrite `embeddings`."""
        contexts: dict[Rope | None, ForwardContext] = {None: ctx}
        for rope, on_device in self.other_ropes.items():
            cos_sin = on_device.forward_context(ctx.kernels, ctx.layout, ctx.cache).cos_sin
            contexts[rope] = replace(ctx, cos_sin=cos_sin)

        residual = embeddings
        normalized = None
        fused_norms = self._find_fused_norms(ctx.kernels)
        hook(-1, lambda: residual, ctx)
        for index, layer in enumerate(self.layers):
            with ctx.kernels.trace_range(f"layers.{index}"):
                for sublayer in layer.sublayers:
                    sublayer_ctx = _with_next_norm(contexts[layer.rope], fused_norms.get(sublayer), residual)
                    sublayer(residual, sublayer_ctx, normalized)
                    normalized = sublayer_ctx.next_norm.out if sublayer_ctx.next_norm else None
            hook(index, lambda: residual, ctx)
        return residual

    def _find_fused_norms(self, kernels: Kernels) -> dict[Layer, RMSNorm]:
        """Returns the next sublayer's norm, for each sublayer whose all-reduce computes that."""
        if self.parallel.tp_size == 1 or not isinstance(kernels, AllReduceOps):
            return {}
        neighbours = pairwise(self.sublayers)
        return {first: second.norm for first, second in neighbours if first.fuses_norms and second.fuses_norms}

    def embedding_tables(self) -> list[Weight]:
        """Returns the weights of which a token looks up one row."""
        return [self.embedding]

    def cache_traffic(self, context_length: int) -> int:
        """Returns the bytes of cache that one decode token must move.

        It reads its keys, values and recurrent states once, and pays its share of the states' writes.
        """
        kernels = self.builder.loader.kernels
        kv_bytes = context_length * self.cache_spec.token_bytes(kernels.dtype)
        for window, page_bytes in self.cache_spec.window_page_bytes.items():
            kv_bytes += min(context_length, window.size) * page_bytes // kernels.page_size
        state_passes = 1 + 1 / kernels.state_write_interval
        return kv_bytes + round(self.cache_spec.state_bytes() * state_passes)


def _with_next_norm(ctx: ForwardContext, norm: RMSNorm | None, residual: Tensor) -> ForwardContext:
    if norm is None:
        return ctx
    out = ctx.kernels.require(AllReduceOps).new_matrix(*residual.shape)
    return replace(ctx, next_norm=NextNorm(norm, out))


def _has_tied_embeddings(config: ModelConfig, checkpoint: Checkpoint, names: DecoderNames) -> bool:
    """Some tied checkpoints store the LM head as well. If that copy differs, it is the head, as in transformers."""
    if not config.get_bool("tie_word_embeddings"):
        return False
    return not checkpoint.differs(f"{names.head}.weight", checkpoint, f"{names.embedding}.weight")
