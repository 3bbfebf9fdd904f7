"""What a layer sees beyond its window: entries that each sum up a group of tokens, and the choice among them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from longstride.kernels.ops.deepseek_v4 import MAX_SIZE, CandidateBlocks
from longstride.models.layers import ForwardContext, ModelBuilder, by_head
from longstride.models.rope import Rope

PICKS, BLOCKS = "picks", "blocks"  # in `ForwardContext.shared`: the latest indexer's, and the shortlist


class Compressor:
    """Stores an entry for every `ratio` tokens. Its layer projects `parts` for it.

    With `overlap`, an entry also draws on the preceding group. A `placed` one favours some places in a group.
    """

    def __init__(
        self,
        build: ModelBuilder,
        name: str,
        rope: Rope,
        ratio: int,
        size: int,
        overlap: bool = False,
        placed: bool = True,
    ) -> None:
        kernels, width = build.loader.kernels, size * (1 + overlap)
        self.frequencies, self.ratio, self.size = rope.frequencies.to(kernels.device), ratio, size
        self.norm = build.norm(f"{name}.norm", size)
        self.entries = build.cache_spec.add_compressed_kv(ratio, size, kernels.page_size)
        self.parts, self.ring = {f"{name}.wkv": width}, None
        if ratio > 1 or placed:
            self.parts[f"{name}.wgate"] = width
            bias = build.loader.float_tensor(f"{name}.ape", ratio, width) if placed else torch.zeros(ratio, width)
            self.bias = bias.to(kernels.device)
            self.ring = build.cache_spec.add_window_cache(ratio * (1 + overlap), 2 * width, torch.float32)

    def __call__(self, x: Tensor, step: ForwardContext) -> None:
        if self.ring is None:
            return self.store(x, step)
        ring = step.cache.states[self.ring]
        self.store(step.kernels.compress_kv(x, ring, self.bias, self.size, step.layout), step)
        step.kernels.write_window_cache(x, ring, step.layout)

    def store(self, pooled: Tensor, step: ForwardContext) -> None:
        step.kernels.store_compressed_kv(
            pooled, self.norm, self.frequencies, step.cache.compressed_kv[self.entries], step.layout
        )


class Indexer:
    """Picks each token's entries by their `keys`. Every rank runs all of it, so that all agree without an exchange.

    One with a `shortlist` also lists the blocks to which later indexers keep.
    """

    def __init__(self, build: ModelBuilder, name: str, keys: int, shortlist: CandidateBlocks | None = None) -> None:
        heads, self.size = build.config.size("index_n_heads"), index_size(build)
        self.keys, self.shortlist, self.top = keys, shortlist, build.config.size("index_topk")
        self.parts, self.query_parts = {f"{name}.weights_proj": heads}, {f"{name}.wq_b": heads * self.size}

    def __call__(self, q: Tensor, weights: Tensor, rotary: Tensor, step: ForwardContext) -> None:
        keys, blocks = step.cache.compressed_kv[self.keys], self.shortlist or step.shared.get(BLOCKS)
        step.shared[PICKS], step.shared[BLOCKS] = step.kernels.indexer_top_k(
            by_head(q, self.size), weights, rotary, keys, self.top, step.layout, blocks
        )


@dataclass(frozen=True)
class Recall:
    """A layer's way to its entries, which it or an earlier layer stores and picks."""

    rope: Rope
    entries: int
    picked: bool
    compressors: tuple[Compressor, ...] = ()
    indexer: Indexer | None = None


def index_size(build: ModelBuilder) -> int:
    return build.head_size("index_head_dim", most=MAX_SIZE)
