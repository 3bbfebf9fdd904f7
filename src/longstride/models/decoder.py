"""The decoder-only transformer that every family builds: an embedding, a stack of layers and an LM head."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from longstride.cache.storage import Cache
from longstride.checkpoint.checkpoint import Checkpoint
from longstride.checkpoint.config import ModelConfig
from longstride.kernels.layout import Layout
from longstride.kernels.ops.core import Kernels
from longstride.kernels.ops.multimodal import MultimodalOps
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

# These build one half of a decoder layer, from the layer's index and its prefix in the checkpoint. An MLP factory is
# also given the builder, because an MTP drafter calls it again with its own.
MixerFactory = Callable[[int, str], Layer]
MlpFactory = Callable[[ModelBuilder, int, str], Layer]


def no_hook(layer_index: int, get_hidden_states: Callable[[], Tensor], ctx: ForwardContext) -> None:
    """The `HiddenStateHook` that does nothing."""


def build_dense_mlp(builder: ModelBuilder, layer_index: int, prefix: str) -> Layer:
    return MLP(builder, prefix)


class DecoderLayer(NamedTuple):
    """A token mixer (attention or Gated DeltaNet), followed by a feed-forward network (dense or MoE)."""

    mixer: Layer
    mlp: Layer

    def __call__(self, residual: Tensor, ctx: ForwardContext) -> None:
        self.mixer(residual, ctx)
        self.mlp(residual, ctx)


class Decoder:
    """A causal language model. Prefill, decode and verify rows all go through its one forward pass."""

    def __init__(
        self,
        builder: ModelBuilder,
        rope: Rope,
        build_mixer: MixerFactory,
        build_mlp: MlpFactory = build_dense_mlp,
        names: DecoderNames = HF_DECODER_NAMES,
    ) -> None:
        config = builder.config
        self.builder = builder
        self.build_mlp = build_mlp
        self.parallel = builder.parallel
        self.cache_spec = builder.cache_spec
        self.vocab_size = config.get_size("vocab_size")
        self.max_model_len = max(config.get_size("max_position_embeddings"), rope.scaled_max_len)
        self.num_layers = config.get_size("num_hidden_layers")

        loader = builder.loader
        is_tied = _has_tied_embeddings(config, loader.checkpoint, names)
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
        for index in range(self.num_layers):
            prefix = f"{names.layers}.{index}"
            mixer = build_mixer(index, prefix)
            mlp = build_mlp(builder, index, prefix)
            self.layers.append(DecoderLayer(mixer, mlp))

    def __call__(self, kernels: Kernels, layout: Layout, cache: Cache, hook: HiddenStateHook = no_hook) -> Tensor:
        """Runs the forward pass, and returns the logits of the layout's outputs."""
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
            return self.parallel.vocab_parallel_logits(
                kernels, outputs, self.lm_head, layout.num_outputs, self.norm, self.vocab_size
            )

    def forward_layers(self, embeddings: Tensor, ctx: ForwardContext, hook: HiddenStateHook) -> Tensor:
        """Runs every layer, and returns the hidden states that the final norm reads. It may overwrite `embeddings`."""
        residual = embeddings
        hook(-1, lambda: residual, ctx)
        for index, layer in enumerate(self.layers):
            with ctx.kernels.trace_range(f"layers.{index}"):
                layer(residual, ctx)
            hook(index, lambda: residual, ctx)
        return residual

    def cache_traffic(self, context_length: int) -> int:
        """Returns the bytes of cache that one decode token must move.

        It reads its keys, values and recurrent states once, and pays its share of the states' writes.
        """
        kernels = self.builder.loader.kernels
        kv_bytes = context_length * self.cache_spec.token_bytes(kernels.dtype)
        state_passes = 1 + 1 / kernels.state_write_interval
        return kv_bytes + round(self.cache_spec.snapshot_bytes() * state_passes)


def _has_tied_embeddings(config: ModelConfig, checkpoint: Checkpoint, names: DecoderNames) -> bool:
    """Some tied checkpoints store the LM head as well. If that copy differs, it is the head, as in transformers."""
    if not config.get_bool("tie_word_embeddings"):
        return False
    return not checkpoint.differs(f"{names.head}.weight", checkpoint, f"{names.embedding}.weight")
