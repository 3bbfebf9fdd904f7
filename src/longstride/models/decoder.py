"""The one forward pass: embedding, layers, head."""

from collections.abc import Callable

from torch import Tensor

from longstride.cache.storage import Cache
from longstride.kernels.interface import Kernels
from longstride.kernels.layout import Layout
from longstride.models.layers import Builder, FeedForward, Layer, Step
from longstride.models.rope import Rope

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


class Decoder:
    """A stack in which each `mixer(index, name)` is followed by a feed-forward layer."""

    def __init__(self, build: Builder, rope: Rope, mixer: Callable[[int, str], Layer]) -> None:
        config, loader = build.config, build.loader
        self.vocabulary_size = config.size("vocab_size")
        self.max_context = max(config.size("max_position_embeddings"), rope.context)
        self.cache_spec = build.cache

        # Some tied checkpoints store the head again. If that copy differs, it is the head, as in transformers.
        tied = config.flag("tie_word_embeddings") and not loader.tensors.differ(f"{HEAD}.weight", f"{EMBEDDING}.weight")
        self.skipped = (f"{HEAD}.weight",) if tied else ()
        self.embedding = loader.matrix({EMBEDDING: self.vocabulary_size}, build.hidden, head=tied)
        self.head = self.embedding if tied else loader.matrix({HEAD: self.vocabulary_size}, build.hidden, head=True)
        self.norm = build.norm("model.norm")
        self.frequencies, self.rope_scale = rope.frequencies.to(self.norm.weight.device), rope.scale

        self.layers: list[Layer] = []
        for index in range(config.size("num_hidden_layers")):
            name = f"model.layers.{index}"
            self.layers += [mixer(index, name), FeedForward(build, name)]

    def __call__(self, kernels: Kernels, layout: Layout, cache: Cache) -> Tensor:
        """The logits of the layout's outputs."""
        step = Step(kernels, layout, cache, kernels.rotary(self.frequencies, self.rope_scale, layout))
        stream = kernels.embed(self.embedding, layout)
        for layer in self.layers:
            layer(stream, step)
        return kernels.linear(
            kernels.select(stream, layout), self.head, layout.live_outputs, norm=self.norm, logits=True
        )
