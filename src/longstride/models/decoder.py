"""The one forward pass: embedding, layers, head."""

from collections.abc import Callable

from torch import Tensor

from longstride.cache.storage import Cache
from longstride.kernels.interface import Kernels
from longstride.kernels.layout import Layout
from longstride.models.layers import Builder, FeedForward, Layer, Step
from longstride.models.rope import Rope

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"

# Stored tensors that may go unused: the vision tower, the draft layer, and frequencies that the config also gives.
SKIPPED = ("model.visual.", "mtp.", ".rotary_emb.inv_freq")

Tap = Callable[[int, Tensor, Step], None]  # sees the stream that leaves each layer, and as layer -1 the embedding
NewFeedForward = Callable[[Builder, int, str], Layer]


def dense(build: Builder, index: int, layer: str) -> Layer:
    return FeedForward(build, layer)


class Decoder:
    """A stack in which each `mixer(index, name)` is followed by a `feed_forward(build, index, name)`."""

    def __init__(
        self, build: Builder, rope: Rope, mixer: Callable[[int, str], Layer], feed_forward: NewFeedForward = dense
    ) -> None:
        config, loader, checkpoint = build.config, build.loader, build.loader.checkpoint
        self.new_feed_forward = feed_forward
        self.vocabulary_size = config.size("vocab_size")
        self.max_context = max(config.size("max_position_embeddings"), rope.context)
        self.build = build
        self.cache_spec = build.cache
        self.depth = config.size("num_hidden_layers")

        # Some tied checkpoints store the head again. If that copy differs, it is the head, as in transformers.
        copies = (f"{HEAD}.weight", checkpoint, f"{EMBEDDING}.weight")
        tied = config.flag("tie_word_embeddings") and not checkpoint.differs(*copies)
        checkpoint.skip(*SKIPPED, *([f"{HEAD}.weight"] if tied else []))
        self.head_name = EMBEDDING if tied else HEAD
        rows = build.shard.tokens(self.vocabulary_size)
        self.embedding = loader.table(EMBEDDING, rows, build.hidden, head=tied)
        self.head = self.embedding if tied else loader.matrix({HEAD: rows}, build.hidden, head=True)
        self.norm = build.norm("model.norm")
        self.rope = rope.to(self.norm.weight.device)

        names = [f"model.layers.{index}" for index in range(self.depth)]
        self.layers = [(mixer(index, name), feed_forward(build, index, name)) for index, name in enumerate(names)]

    def __call__(self, kernels: Kernels, layout: Layout, cache: Cache, tap: Tap | None = None) -> Tensor:
        """The logits of the layout's outputs."""
        tap = tap or (lambda *_: None)
        step = self.rope.begin(kernels, layout, cache)
        stream = self.build.shard.embed(kernels, self.embedding, layout.token_id, layout.live_tokens)
        tap(-1, stream, step)
        for index, (mixer, feed_forward) in enumerate(self.layers):
            mixer(stream, step)
            feed_forward(stream, step)
            tap(index, stream, step)
        outputs = kernels.select(stream, layout.output_token, layout.live_outputs)
        return self.build.shard.logits(
            kernels, outputs, self.head, layout.live_outputs, self.norm, self.vocabulary_size
        )
