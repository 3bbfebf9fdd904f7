"""Hyper-connections: each layer reads a mix of several residual streams, and writes to all of them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from longstride.kernels.ops.hyper_connections import MAX_STREAMS, HyperConnection
from longstride.models.decoder import Decoder, HiddenStateHook, NewFeedForward, no_hook
from longstride.models.deepseek.attention import LatentAttention
from longstride.models.deepseek.names import NAMES
from longstride.models.layers import ForwardContext, Layer, ModelBuilder
from longstride.models.rope import Rope

# Is given the step as it begins, and returns what changes the streams before one layer.
Feeder = Callable[[ForwardContext], Callable[[Tensor], Tensor]]


class Streams:
    """Runs the named pairs of layers. The tensors of `merge` join the streams at the end.

    Without them, every layer reads by the gates of the one before it, and the end by those of the last.
    """

    def __init__(
        self,
        build: ModelBuilder,
        pairs: Mapping[str, Sequence[Layer]],
        merge: str | None,
        feeders: Mapping[int, Feeder] | None = None,
    ) -> None:
        self.count = count = stream_count(build)
        widths = [count, count, count * count]
        self.pairs = [
            [(_mixer(build, f"{name}.hc_{part}", widths), x) for part, x in zip(("attn", "ffn"), pair, strict=True)]
            for name, pair in pairs.items()
        ]
        self.merge, self.feeders = _mixer(build, merge, [count]) if merge else None, feeders or {}
        self.first, self.mean = (
            x.to(build.loader.kernels.device) for x in (torch.eye(1, count), torch.full((1, count), 1 / count))
        )

    def __call__(self, embedded: Tensor, step: ForwardContext, tap: HiddenStateHook = no_hook) -> Tensor:
        """A tap sees the mean of the streams."""
        kernels, live, tokens = step.kernels, step.layout.num_tokens, len(embedded)
        feeds = {index: feeder(step) for index, feeder in self.feeders.items()}
        streams, mean = embedded[:, None].expand(-1, self.count, -1), self.mean.expand(tokens, -1)
        reads = self.first.expand(tokens, -1)
        for index, pair in enumerate(self.pairs):
            if index in feeds:
                streams = feeds.pop(index)(streams)
            tap(index - 1, partial(kernels.mhc_reduce, streams, mean, live), step)
            for mixer, layer in pair:
                x, gates = kernels.mhc_pre(streams, mixer, live, None if self.merge else reads)
                streams = kernels.mhc_post(streams, layer.apply(x, step, layer.norm, None), gates, live)
                reads = gates[:, : self.count]
        tap(len(self.pairs) - 1, partial(kernels.mhc_reduce, streams, mean, live), step)
        if self.merge:
            return kernels.mhc_pre(streams, self.merge, live)[0]
        return kernels.mhc_reduce(streams, reads, live)


class StreamDecoder(Decoder):
    def __init__(
        self,
        build: ModelBuilder,
        rope: Rope,
        mixer: Callable[[int, str], Layer],
        feed_forward: NewFeedForward,
        merge: str | None,
        feeders: Mapping[int, Feeder] | None = None,
    ) -> None:
        super().__init__(build, rope, mixer, feed_forward, NAMES)
        pairs = {f"{NAMES.layers}.{index}": pair for index, pair in enumerate(self.layers)}
        self.streams = Streams(build, pairs, merge, feeders)

    def run(self, stream: Tensor, step: ForwardContext, tap: HiddenStateHook) -> Tensor:
        return self.streams(stream, step, tap)

    def cache_traffic(self, context: int) -> int:
        """The windows, the entries that are attended, and the keys that indexers score."""
        return sum(mixer.traffic(context) for mixer, _ in self.layers if isinstance(mixer, LatentAttention))


def stream_count(build: ModelBuilder) -> int:
    if (count := build.config.size("hc_mult", 4)) > MAX_STREAMS:
        raise build.config.refuse("hc_mult", f"at most {MAX_STREAMS}")
    return count


def _mixer(build: ModelBuilder, name: str, widths: list[int]) -> HyperConnection:
    """Each kind of gate has that many, and one scale."""
    config, small, gates = build.config, build.loader.float_tensor, sum(widths)
    scales = torch.cat([x.expand(n) for x, n in zip(small(f"{name}_scale", len(widths)), widths, strict=True)])
    weight, biases = small(f"{name}_fn", gates, widths[0] * build.hidden_size), small(f"{name}_base", gates)
    return HyperConnection(
        weight, scales, biases, build.eps, config.number("hc_eps", 1e-6), config.size("hc_sinkhorn_iters", 20)
    )
