"""The compressor, which pools each group of tokens into one entry of the compressed KV."""

import math

import torch
from torch import Tensor

from longstride.kernels.ops.deepseek_v4 import SparseMlaOps
from longstride.kernels.weights import FP8_MAX, RMSNorm
from longstride.models.deepseek.config import has_fp8_cache
from longstride.models.layers.base import ForwardContext
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.rope import Rope


class Compressor:
    """Stores one compressed KV entry for every `ratio` tokens. Its attention layer runs its `projections` for it.

    With `overlap`, an entry also draws on the preceding group. With `has_position_bias`, the pooling has a learned
    bias for each place in a group. With DCP, each rank stores `interleave` consecutive entries in turn.
    """

    def __init__(
        self,
        builder: ModelBuilder,
        prefix: str,
        rope: Rope,
        ratio: int,
        head_dim: int,
        *,
        overlap: bool = False,
        has_position_bias: bool = True,
        interleave: int = 1,
    ) -> None:
        kernels = builder.loader.kernels
        groups_per_entry = 2 if overlap else 1
        width = groups_per_entry * head_dim
        self.inv_freq = rope.inv_freq.to(kernels.device)
        self.ratio = ratio
        self.head_dim = head_dim
        self.norm = builder.load_norm(f"{prefix}.norm", head_dim)
        self.compressed_kv_index = add_compressed_kv(builder, ratio, self.norm, interleave)
        self.projections = {f"{prefix}.wkv": width}

        # A group of one token has nothing to pool, so it needs no scores and no cache of earlier tokens.
        self.needs_pooling = ratio > 1 or has_position_bias
        if not self.needs_pooling:
            return

        self.projections[f"{prefix}.wgate"] = width
        if has_position_bias:
            position_bias = builder.loader.float_tensor(f"{prefix}.ape", ratio, width)
        else:
            position_bias = torch.zeros(ratio, width)
        self.position_bias = position_bias.to(kernels.device)
        num_pooled_tokens = groups_per_entry * ratio
        self.window_cache_index = builder.cache_spec.add_window_cache(num_pooled_tokens, 2 * width, torch.float32)

    def __call__(self, projected: Tensor, ctx: ForwardContext) -> None:
        """Stores an entry for each token that ends a group. `projected` is the float32 output of `projections`."""
        if not self.needs_pooling:
            self.store(projected, ctx)
            return

        ops = ctx.kernels.require(SparseMlaOps)
        window_cache = ctx.cache.states[self.window_cache_index]
        pooled = ops.compress_kv(projected, window_cache, self.position_bias, self.head_dim, ctx.layout)
        self.store(pooled, ctx)
        ops.write_window_cache(projected, window_cache, ctx.layout)

    def store(self, pooled: Tensor, ctx: ForwardContext) -> None:
        ops = ctx.kernels.require(SparseMlaOps)
        compressed_kv = ctx.cache.compressed_kv[self.compressed_kv_index]
        ops.store_compressed_kv(pooled, self.norm, self.inv_freq, compressed_kv, ctx.layout)


def add_compressed_kv(builder: ModelBuilder, ratio: int, norm: RMSNorm, interleave: int) -> int:
    """Adds the cache for the entries that leave a norm, and returns its index.

    An FP8 cache needs no calibration. Its scale is the power of two with which the norm's largest possible output fits.
    """
    head_dim = len(norm.weight)
    scale = None
    if has_fp8_cache(builder.loader):
        max_magnitude = math.sqrt(head_dim) * float(norm.weight.abs().max())
        _, exponent = math.frexp(max_magnitude / FP8_MAX)
        scale = 2.0**exponent
    return builder.cache_spec.add_compressed_kv(ratio, head_dim, builder.loader.kernels.page_size, scale, interleave)
