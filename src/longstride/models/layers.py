"""The layers that families share. Each normalises the residual stream, and adds its result to it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from longstride.cache.storage import Cache, CacheSpec
from longstride.checkpoint.config import Config
from longstride.checkpoint.loader import Loader, Parts
from longstride.kernels.interface import DeltaRule, Kernels
from longstride.kernels.layout import Layout
from longstride.kernels.weights import Norm, Weight

SWIGLU = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Step:
    """What every layer of one forward pass shares."""

    kernels: Kernels
    layout: Layout
    cache: Cache
    rotary: Tensor
    shared: dict[str, Any] = field(default_factory=dict)  # what a layer leaves for later ones


class Layer(ABC):
    norm: Norm

    def __call__(self, stream: Tensor, step: Step) -> None:
        self.apply(stream, step, self.norm, stream)

    @abstractmethod
    def apply(self, x: Tensor, step: Step, norm: Norm | None, add_to: Tensor | None) -> Tensor:
        """The layer alone, in float32, with `norm` and `add_to` as in `Kernels.linear`."""


class Builder:
    """What layers are built from. A family whose norms scale by 1 + weight sets `norm_offset` to 1.

    `eps` is the family's default for rms_norm_eps.
    """

    def __init__(
        self, config: Config, loader: Loader, norm_offset: float = 0, cache: CacheSpec | None = None, eps: float = 1e-6
    ) -> None:
        config.expect("hidden_act", "silu", "swish")
        self.config = config
        self.loader = loader
        self.shard = loader.shard
        self.cache = cache or CacheSpec()
        self.hidden = config.size("hidden_size")
        self.eps = config.number("rms_norm_eps", eps)
        self._norm_offset = norm_offset

    def norm(self, name: str, size: int | None = None) -> Norm:
        return Norm(self.loader.small(f"{name}.weight", size or self.hidden) + self._norm_offset, self.eps)

    def head_size(self, key: str, default: int | None = None, most: int = 256) -> int:
        size = self.config.size(key, default, multiple_of=16)
        if size > most:
            raise self.config.refuse(key, f"at most {most}")
        return size


class Projection:
    """Linear layers that read the same input. Neighbours that are stored alike run as one product."""

    def __init__(self, build: Builder, parts: Parts, bias: bool = False, inputs: int | None = None) -> None:
        self.runs = build.loader.runs(parts, inputs or build.hidden, bias=bias)

    def __call__(self, x: Tensor, step: Step, norm: Norm | None, float32: bool = False) -> list[Tensor]:
        kernels, live = step.kernels, step.layout.live_tokens
        return [
            part
            for weight, widths in self.runs
            for part in kernels.linear(x, weight, live, norm=norm, logits=float32).split_with_sizes(widths, 1)
        ]


def load_swiglu(build: Builder, name: str, width: int, matrices: Sequence[str] = SWIGLU) -> tuple[Weight, Weight]:
    build.config.expect("mlp_bias", False)
    own, fused = build.shard.channels(width), f"{name}.gate_up_proj"
    parts = {f"{name}.{matrix}": own for matrix in matrices[:2]}
    if build.loader.checkpoint.has(f"{fused}.weight"):
        parts = {fused: own.then(own)}
    up = build.loader.matrix(parts, build.hidden, gated=True)
    return up, build.loader.matrix({f"{name}.{matrices[2]}": build.hidden}, own)


class FeedForward(Layer):
    def __init__(self, build: Builder, layer: str) -> None:
        self.norm = build.norm(f"{layer}.post_attention_layernorm")
        self.shard = build.shard
        self.up, self.down = load_swiglu(build, f"{layer}.mlp", build.config.size("intermediate_size"))

    def apply(self, x: Tensor, step: Step, norm: Norm | None, add_to: Tensor | None) -> Tensor:
        kernels, live = step.kernels, step.layout.live_tokens
        return self.shard.linear(kernels, kernels.linear(x, self.up, live, norm=norm), self.down, live, add_to)


class GatedDeltaNet(Layer):
    def __init__(self, build: Builder, layer: str) -> None:
        config, loader, name = build.config, build.loader, f"{layer}.linear_attn"
        config.expect("linear_conv_kernel_dim", 4)
        key_total = config.size("linear_num_key_heads")
        heads, keys = build.shard.heads(config.size("linear_num_value_heads", multiple_of=key_total), key_total)
        key_size, value_size = build.head_size("linear_key_head_dim"), build.head_size("linear_value_head_dim")
        self.shard, self.key_size, self.value_size = build.shard, key_size, value_size
        k, v = keys.times(key_size), heads.times(value_size)
        self.qkv_widths, channels = [k.size, k.size, v.size], k.then(k).then(v)
        widths = {"qkv": channels, "z": v, "a": heads, "b": heads}

        self.norm = build.norm(f"{layer}.input_layernorm")
        self.project = Projection(build, {f"{name}.in_proj_{part}": width for part, width in widths.items()})
        self.taps = loader.small(f"{name}.conv1d.weight", channels, 1, 4)[:, 0].T.contiguous()
        self.rule = DeltaRule(
            decay_rate=loader.small(f"{name}.A_log", heads).exp(),
            decay_bias=loader.small(f"{name}.dt_bias", heads),
            norm=Norm(loader.small(f"{name}.norm.weight", value_size), build.eps),  # never offset
        )
        self.out = loader.matrix({f"{name}.out_proj": build.hidden}, v)
        self.window = build.cache.add_state(3, channels.size, per_draft=1)
        self.memory = build.cache.add_state(heads.size, key_size, value_size)
        held_width = loader.kernels.held_width(keys.size, heads.size, key_size, value_size)
        self.held = build.cache.add_state(0, held_width, per_draft=1, for_answers=loader.kernels.state_window - 1)

    def apply(self, x: Tensor, step: Step, norm: Norm | None, add_to: Tensor | None) -> Tensor:
        kernels, layout, states = step.kernels, step.layout, step.cache.states
        qkv, z, a, b = self.project(x, step, norm)
        q, k, v = kernels.convolve(qkv, self.taps, states[self.window], layout).split_with_sizes(self.qkv_widths, 1)
        q, k = by_head(q, self.key_size), by_head(k, self.key_size)
        v, z = by_head(v, self.value_size), by_head(z, self.value_size)
        read = kernels.delta_rule(q, k, v, z, a, b, self.rule, states[self.memory], states[self.held], layout)
        return self.shard.linear(kernels, read, self.out, layout.live_tokens, add_to)


def by_head(x: Tensor, size: int) -> Tensor:
    return x.view(*x.shape[:-1], -1, size)
