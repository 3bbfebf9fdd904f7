"""The layers that families share. Each normalises the residual stream, and adds its result to it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from longstride.cache.storage import Cache, CacheSpec
from longstride.checkpoint.config import Config
from longstride.checkpoint.loader import Loader, Parts
from longstride.kernels.interface import CAUSAL, DeltaRule, Kernels, Mask, Norm
from longstride.kernels.layout import Layout
from longstride.kernels.weights import Weight


@dataclass(frozen=True)
class Step:
    """What every layer of one forward pass shares."""

    kernels: Kernels
    layout: Layout
    cache: Cache
    rotary: Tensor


class Layer(ABC):
    norm: Norm

    def __call__(self, stream: Tensor, step: Step) -> None:
        self.apply(stream, step, self.norm, stream)

    @abstractmethod
    def apply(self, x: Tensor, step: Step, norm: Norm | None, add_to: Tensor | None) -> Tensor:
        """The layer alone, with `norm` and `add_to` as in `Kernels.linear`."""


class Builder:
    """What layers are built from. A family whose norms scale by 1 + weight sets `norm_offset` to 1."""

    def __init__(self, config: Config, loader: Loader, norm_offset: float = 0, cache: CacheSpec | None = None) -> None:
        config.expect("hidden_act", "silu", "swish")
        self.config = config
        self.loader = loader
        self.cache = cache or CacheSpec()
        self.hidden = config.size("hidden_size")
        self.eps = config.number("rms_norm_eps", 1e-6)
        self._norm_offset = norm_offset

    def norm(self, name: str, size: int | None = None) -> Norm:
        return Norm(self.loader.small(f"{name}.weight", size or self.hidden) + self._norm_offset, self.eps)

    def head_size(self, key: str, default: int | None = None) -> int:
        size = self.config.size(key, default, multiple_of=16)
        if size > 256:
            raise self.config.refuse(key, "at most 256")
        return size


class Projection:
    """Linear layers that read the same input. Neighbours that are stored alike run as one product."""

    def __init__(self, build: Builder, parts: Parts, bias: bool = False) -> None:
        self.runs = build.loader.runs(parts, build.hidden, bias=bias)

    def __call__(self, x: Tensor, step: Step, norm: Norm | None) -> list[Tensor]:
        return [
            part
            for weight, widths in self.runs
            for part in step.kernels.linear(x, weight, step.layout.live_tokens, norm=norm).split_with_sizes(widths, 1)
        ]


def load_swiglu(build: Builder, name: str, width: int) -> tuple[Weight, Weight]:
    build.config.expect("mlp_bias", False)
    up = build.loader.matrix({f"{name}.gate_proj": width, f"{name}.up_proj": width}, build.hidden, gated=True)
    return up, build.loader.matrix({f"{name}.down_proj": build.hidden}, width)


class FeedForward(Layer):
    def __init__(self, build: Builder, layer: str) -> None:
        self.norm = build.norm(f"{layer}.post_attention_layernorm")
        self.up, self.down = load_swiglu(build, f"{layer}.mlp", build.config.size("intermediate_size"))

    def apply(self, x: Tensor, step: Step, norm: Norm | None, add_to: Tensor | None) -> Tensor:
        kernels, live = step.kernels, step.layout.live_tokens
        return kernels.linear(kernels.linear(x, self.up, live, norm=norm), self.down, live, add_to=add_to)


class Attention(Layer):
    """Grouped-query attention. In a `gated` one, each head's query is followed by the gate of its output."""

    def __init__(
        self, build: Builder, layer: str, size: int, *, qk_norm: bool = False, gated: bool = False, mask: Mask = CAUSAL
    ) -> None:
        config, name = build.config, f"{layer}.self_attn"
        kv_heads = config.size("num_key_value_heads", config.size("num_attention_heads"))
        heads = config.size("num_attention_heads", multiple_of=kv_heads)
        bias = config.flag("attention_bias")
        self.name, self.size, self.heads, self.gated, self.mask = name, size, heads, gated, mask
        self.scale = size**-0.5
        self.widths = [heads * size * (2 if gated else 1), kv_heads * size, kv_heads * size]
        parts = {f"{name}.{part}_proj": width for part, width in zip("qkv", self.widths, strict=True)}

        self.norm = build.norm(f"{layer}.input_layernorm")
        self.qkv = Projection(build, parts, bias)
        self.qk_norms = (build.norm(f"{name}.q_norm", size), build.norm(f"{name}.k_norm", size)) if qk_norm else None
        self.out = build.loader.matrix({f"{name}.o_proj": build.hidden}, heads * size, bias=bias)
        self.kv = build.cache.add_kv(kv_heads, size, build.loader.kv_scales(name))

    def apply(self, x: Tensor, step: Step, norm: Norm | None, add_to: Tensor | None) -> Tensor:
        kernels, layout, cache = step.kernels, step.layout, step.cache.kv[self.kv]
        q, k, v = self.qkv(x, step, norm)
        q, k, v = _heads(q, self.heads), _heads(k, cache.heads), _heads(v, cache.heads)
        gate = q[..., self.size :] if self.gated else None
        q = kernels.rotate_and_store(q[..., : self.size], k, v, self.qk_norms, step.rotary, cache, layout)
        attended = kernels.attend(q, cache, self.scale, layout, gate, self.mask)
        return kernels.linear(attended, self.out, layout.live_tokens, add_to=add_to)


class Context:
    """Gives attention layers keys and values that come from another input than their own."""

    def __init__(self, build: Builder, layers: list[Attention]) -> None:
        self.layers = layers
        parts = {f"{layer.name}.{part}_proj": layer.widths[1] for layer in layers for part in "kv"}
        self.project = Projection(build, parts, build.config.flag("attention_bias"))

    def store(self, x: Tensor, norm: Norm, step: Step) -> None:
        kernels, layout = step.kernels, step.layout
        projected = self.project(x, step, norm)
        for layer, k, v in zip(self.layers, projected[::2], projected[1::2], strict=True):
            cache = step.cache.kv[layer.kv]
            k, v = _heads(k, cache.heads), _heads(v, cache.heads)
            kernels.rotate_and_store(k, k, v, layer.qk_norms, step.rotary, cache, layout)  # it has no queries


class GatedDeltaNet(Layer):
    def __init__(self, build: Builder, layer: str) -> None:
        config, loader, name = build.config, build.loader, f"{layer}.linear_attn"
        config.expect("linear_conv_kernel_dim", 4)
        self.key_heads = config.size("linear_num_key_heads")
        self.value_heads = heads = config.size("linear_num_value_heads", multiple_of=self.key_heads)
        key_size, value_size = build.head_size("linear_key_head_dim"), build.head_size("linear_value_head_dim")
        self.qkv_widths = [self.key_heads * key_size, self.key_heads * key_size, heads * value_size]
        channels = sum(self.qkv_widths)
        widths = {"qkv": channels, "z": heads * value_size, "a": heads, "b": heads}

        self.norm = build.norm(f"{layer}.input_layernorm")
        self.project = Projection(build, {f"{name}.in_proj_{part}": width for part, width in widths.items()})
        self.taps = loader.small(f"{name}.conv1d.weight", channels, 1, 4)[:, 0].T.contiguous()
        self.rule = DeltaRule(
            decay_rate=loader.small(f"{name}.A_log", heads).exp(),
            decay_bias=loader.small(f"{name}.dt_bias", heads),
            norm=Norm(loader.small(f"{name}.norm.weight", value_size), build.eps),  # never offset
        )
        self.out = loader.matrix({f"{name}.out_proj": build.hidden}, heads * value_size)
        self.window = build.cache.add_state(3, channels, per_draft=1)
        self.memory = build.cache.add_state(heads, key_size, value_size)
        held_width = loader.kernels.held_width(self.key_heads, heads, key_size, value_size)
        self.held = build.cache.add_state(0, held_width, per_draft=1)

    def apply(self, x: Tensor, step: Step, norm: Norm | None, add_to: Tensor | None) -> Tensor:
        kernels, layout, states = step.kernels, step.layout, step.cache.states
        qkv, z, a, b = self.project(x, step, norm)
        q, k, v = kernels.convolve(qkv, self.taps, states[self.window], layout).split_with_sizes(self.qkv_widths, 1)
        q, k = _heads(q, self.key_heads), _heads(k, self.key_heads)
        v, z = _heads(v, self.value_heads), _heads(z, self.value_heads)
        read = kernels.delta_rule(q, k, v, z, a, b, self.rule, states[self.memory], states[self.held], layout)
        return kernels.linear(read, self.out, layout.live_tokens, add_to=add_to)


def _heads(x: Tensor, count: int) -> Tensor:
    return x.view(len(x), count, -1)
