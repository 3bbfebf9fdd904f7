"""The mixture-of-experts layer."""

from torch import Tensor

from longstride.kernels.interface import Mixture, Norm
from longstride.kernels.weights import Weight
from longstride.models.layers import Builder, Layer, Step, load_swiglu


class Experts(Layer):
    def __init__(self, build: Builder, layer: str, mixture: Mixture) -> None:
        self.norm = build.norm(f"{layer}.post_attention_layernorm")
        self.mixture = mixture

    def apply(self, x: Tensor, step: Step, norm: Norm | None, add_to: Tensor | None) -> Tensor:
        return step.kernels.mix_experts(x, self.mixture, step.layout.live_tokens, norm=norm, add_to=add_to)


def load_mixture(
    build: Builder,
    name: str,
    width: int,
    *,
    renormalize: bool = True,
    shared_width: int = 0,
    router: str = "gate",
    fused: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj"),
) -> Mixture:
    """`router` and `fused` lie under `name`. Where the fused tensors are not stored, each expert has its own."""
    config = build.config
    count = config.size("num_local_experts" if "num_local_experts" in config.values else "num_experts")
    top = config.size("num_experts_per_tok")
    if top > count:
        raise config.refuse("num_experts_per_tok", f"at most the {count} experts")
    scores = {f"{name}.{router}": count} | ({f"{name}.shared_expert_gate": 1} if shared_width else {})
    shared = load_swiglu(build, f"{name}.shared_expert", shared_width) if shared_width else None
    up, down = _load_experts(build, name, count, width, fused)
    return Mixture(build.loader.router(scores, build.hidden), up, down, top, renormalize, shared)


def _load_experts(build: Builder, name: str, count: int, width: int, fused: tuple[str, str]) -> tuple[Weight, Weight]:
    loader = build.loader
    up, down = ([f"{name}.{tensor}"] for tensor in fused)
    if not any(map(loader.checkpoint.has, up + down)):
        up = [f"{name}.experts.{expert}.{part}_proj.weight" for expert in range(count) for part in ("gate", "up")]
        down = [f"{name}.experts.{expert}.down_proj.weight" for expert in range(count)]
    return (
        loader.experts(up, count, 2 * width, build.hidden, gated=True),
        loader.experts(down, count, build.hidden, width),
    )
