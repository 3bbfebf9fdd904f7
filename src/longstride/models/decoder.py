"""The one forward pass: embedding, layers, head."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from longstride.cache.storage import Cache
from longstride.kernels.layout import Layout
from longstride.kernels.ops.core import Kernels
from longstride.models.layers import MLP, ForwardContext, Layer, ModelBuilder
from longstride.models.rope import Rope


class Names(NamedTuple):
    embedding: str = "model.embed_tokens"
    head: str = "lm_head"
    norm: str = "model.norm"
    layers: str = "model.layers"


USUAL = Names()

# Stored tensors that may go unused: the vision tower, the draft layer, and frequencies that the config also gives.
SKIPPED = ("model.visual.", "mtp.", ".rotary_emb.inv_freq")

# Is offered the stream that leaves each layer: as layer -1 the embedding, and after the last what the head reads.
HiddenStateHook = Callable[[int, Callable[[], Tensor], ForwardContext], None]
NewFeedForward = Callable[[ModelBuilder, int, str], Layer]


def no_hook(layer: int, stream: Callable[[], Tensor], step: ForwardContext) -> None:
    pass


def dense(build: ModelBuilder, index: int, layer: str) -> Layer:
    return MLP(build, layer)


class Decoder:
    """A stack in which each `mixer(index, name)` is followed by a `feed_forward(build, index, name)`."""

    def __init__(
        self,
        build: ModelBuilder,
        rope: Rope,
        mixer: Callable[[int, str], Layer],
        feed_forward: NewFeedForward = dense,
        names: Names = USUAL,
    ) -> None:
        config, loader, checkpoint = build.config, build.loader, build.loader.checkpoint
        self.new_feed_forward = feed_forward
        self.vocab_size = config.size("vocab_size")
        self.max_model_len = max(config.size("max_position_embeddings"), rope.context)
        self.build = build
        self.cache_spec = build.cache_spec
        self.num_layers = config.size("num_hidden_layers")

        # Some tied checkpoints store the head again. If that copy differs, it is the head, as in transformers.
        copies = (f"{names.head}.weight", checkpoint, f"{names.embedding}.weight")
        tied = config.flag("tie_word_embeddings") and not checkpoint.differs(*copies)
        checkpoint.skip(*SKIPPED, *([copies[0]] if tied else []))
        self.embedding_name, self.head_name = names.embedding, names.embedding if tied else names.head
        rows = build.parallel.split_vocab(self.vocab_size)
        self.embedding = loader.embedding(names.embedding, rows, build.hidden_size, head=tied)
        self.lm_head = self.embedding if tied else loader.linear({names.head: rows}, build.hidden_size, head=True)
        self.norm = build.norm(names.norm)
        self.rope = rope.to(self.norm.weight.device)

        layers = [f"{names.layers}.{index}" for index in range(self.num_layers)]
        self.layers = [(mixer(index, name), feed_forward(build, index, name)) for index, name in enumerate(layers)]

    def __call__(self, kernels: Kernels, layout: Layout, cache: Cache, tap: HiddenStateHook = no_hook) -> Tensor:
        """The logits of the layout's outputs."""
        step = self.rope.begin(kernels, layout, cache)
        stream = self.build.parallel.vocab_parallel_embed(kernels, self.embedding, layout.input_ids, layout.num_tokens)
        stream = self.run(stream, step, tap)
        tap(self.num_layers, lambda: stream, step)
        outputs = kernels.gather_rows(stream, layout.logits_indices, layout.num_outputs)
        return self.build.parallel.vocab_parallel_logits(
            kernels, outputs, self.lm_head, layout.num_outputs, self.norm, self.vocab_size
        )

    def run(self, stream: Tensor, step: ForwardContext, tap: HiddenStateHook) -> Tensor:
        """From the embedding to what the final norm reads."""
        tap(-1, lambda: stream, step)
        for index, (mixer, feed_forward) in enumerate(self.layers):
            mixer(stream, step)
            feed_forward(stream, step)
            tap(index, lambda: stream, step)
        return stream

    def cache_traffic(self, context: int) -> int:
        """The bytes that a generated token must move: keys, values and states once, and the states' share of writes."""
        spec, kernels = self.cache_spec, self.build.loader.kernels
        return context * spec.token_bytes(kernels.dtype) + round(
            spec.snapshot_bytes() * (1 + 1 / kernels.state_write_interval)
        )
