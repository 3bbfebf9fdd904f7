"""The layers that families share. Each normalises the residual stream, and adds its result to it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from longstride.cache.storage import Cache, CacheSpec
from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader, Parts
from longstride.kernels.layout import Layout
from longstride.kernels.ops.core import Kernels
from longstride.kernels.ops.gdn import GdnParams
from longstride.kernels.weights import RMSNorm, Weight

SWIGLU = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class ForwardContext:
    """What every layer of one forward pass shares."""

    kernels: Kernels
    layout: Layout
    cache: Cache
    cos_sin: Tensor
    shared: dict[str, Any] = field(default_factory=dict)  # what a layer leaves for later ones


class Layer(ABC):
    norm: RMSNorm

    def __call__(self, stream: Tensor, step: ForwardContext) -> None:
        self.apply(stream, step, self.norm, stream)

    @abstractmethod
    def apply(self, x: Tensor, step: ForwardContext, norm: RMSNorm | None, residual: Tensor | None) -> Tensor:
        """The layer alone, in float32, with `norm` and `residual` as in `Kernels.linear`."""


class ModelBuilder:
    """What layers are built from. A family whose norms scale by 1 + weight sets `norm_offset` to 1.

    `eps` is the family's default for rms_norm_eps.
    """

    def __init__(
        self,
        config: ModelConfig,
        loader: Loader,
        norm_offset: float = 0,
        cache: CacheSpec | None = None,
        eps: float = 1e-6,
    ) -> None:
        config.expect("hidden_act", "silu", "swish")
        self.config = config
        self.loader = loader
        self.parallel = loader.parallel
        self.cache_spec = cache or CacheSpec()
        self.hidden_size = config.size("hidden_size")
        self.eps = config.number("rms_norm_eps", eps)
        self._norm_offset = norm_offset

    def norm(self, name: str, size: int | None = None) -> RMSNorm:
        return RMSNorm(
            self.loader.float_tensor(f"{name}.weight", size or self.hidden_size) + self._norm_offset, self.eps
        )

    def head_size(self, key: str, default: int | None = None, most: int = 256) -> int:
        size = self.config.size(key, default, multiple_of=16)
        if size > most:
            raise self.config.refuse(key, f"at most {most}")
        return size


class MergedLinear:
    """Linear layers that read the same input. Neighbours that are stored alike run as one product."""

    def __init__(self, build: ModelBuilder, parts: Parts, bias: bool = False, inputs: int | None = None) -> None:
        self.runs = build.loader.merged_linears(parts, inputs or build.hidden_size, bias=bias)

    def __call__(
        self, x: Tensor, step: ForwardContext, norm: RMSNorm | None, out_dtype: torch.dtype | None = None
    ) -> list[Tensor]:
        kernels, live = step.kernels, step.layout.num_tokens
        return [
            part
            for weight, widths in self.runs
            for part in kernels.linear(x, weight, live, norm=norm, out_dtype=out_dtype).split_with_sizes(widths, 1)
        ]


def load_swiglu(build: ModelBuilder, name: str, width: int, matrices: Sequence[str] = SWIGLU) -> tuple[Weight, Weight]:
    build.config.expect("mlp_bias", False)
    own, fused = build.parallel.split_channels(width), f"{name}.gate_up_proj"
    parts = {f"{name}.{matrix}": own for matrix in matrices[:2]}
    if build.loader.checkpoint.has(f"{fused}.weight"):
        parts = {fused: own.concat(own)}
    up = build.loader.linear(parts, build.hidden_size, gated=True)
    return up, build.loader.linear({f"{name}.{matrices[2]}": build.hidden_size}, own)


class MLP(Layer):
    def __init__(self, build: ModelBuilder, layer: str) -> None:
        self.norm = build.norm(f"{layer}.post_attention_layernorm")
        self.shard = build.parallel
        self.up, self.down = load_swiglu(build, f"{layer}.mlp", build.config.size("intermediate_size"))

    def apply(self, x: Tensor, step: ForwardContext, norm: RMSNorm | None, residual: Tensor | None) -> Tensor:
        kernels, live = step.kernels, step.layout.num_tokens
        return self.shard.row_parallel_linear(
            kernels, kernels.linear(x, self.up, live, norm=norm), self.down, live, residual
        )


class GatedDeltaNet(Layer):
    def __init__(self, build: ModelBuilder, layer: str) -> None:
        config, loader, name = build.config, build.loader, f"{layer}.linear_attn"
        config.expect("linear_conv_kernel_dim", 4)
        key_total = config.size("linear_num_key_heads")
        heads, keys = build.parallel.split_heads(
            config.size("linear_num_value_heads", multiple_of=key_total), key_total
        )
        key_size, value_size = build.head_size("linear_key_head_dim"), build.head_size("linear_value_head_dim")
        self.shard, self.key_size, self.value_size = build.parallel, key_size, value_size
        k, v = keys.times(key_size), heads.times(value_size)
        self.qkv_widths, channels = [k.size, k.size, v.size], k.concat(k).concat(v)
        widths = {"qkv": channels, "z": v, "a": heads, "b": heads}

        self.norm = build.norm(f"{layer}.input_layernorm")
        self.project = MergedLinear(build, {f"{name}.in_proj_{part}": width for part, width in widths.items()})
        self.taps = loader.float_tensor(f"{name}.conv1d.weight", channels, 1, 4)[:, 0].T.contiguous()
        self.rule = GdnParams(
            decay_rate=loader.float_tensor(f"{name}.A_log", heads).exp(),
            dt_bias=loader.float_tensor(f"{name}.dt_bias", heads),
            norm=RMSNorm(loader.float_tensor(f"{name}.norm.weight", value_size), build.eps),  # never offset
        )
        self.out = loader.linear({f"{name}.out_proj": build.hidden_size}, v)
        self.window = build.cache_spec.add_state(3, channels.size, per_draft=1)
        self.memory = build.cache_spec.add_state(heads.size, key_size, value_size)
        buffered_update_width = loader.kernels.buffered_update_width(keys.size, heads.size, key_size, value_size)
        self.held = build.cache_spec.add_state(
            0, buffered_update_width, per_draft=1, for_answers=loader.kernels.state_write_interval - 1
        )

    def apply(self, x: Tensor, step: ForwardContext, norm: RMSNorm | None, residual: Tensor | None) -> Tensor:
        kernels, layout, states = step.kernels, step.layout, step.cache.states
        qkv, z, a, b = self.project(x, step, norm)
        q, k, v = kernels.causal_conv1d(qkv, self.taps, states[self.window], layout).split_with_sizes(
            self.qkv_widths, 1
        )
        q, k = by_head(q, self.key_size), by_head(k, self.key_size)
        v, z = by_head(v, self.value_size), by_head(z, self.value_size)
        read = kernels.gated_delta_rule(q, k, v, z, a, b, self.rule, states[self.memory], states[self.held], layout)
        return self.shard.row_parallel_linear(kernels, read, self.out, layout.num_tokens, residual)


def by_head(x: Tensor, size: int) -> Tensor:
    return x.view(*x.shape[:-1], -1, size)
