"""The mixture-of-experts layer."""

from collections.abc import Sequence

from torch import Tensor

from longstride.kernels.ops.moe import MoEWeights
from longstride.kernels.weights import RMSNorm, Weight
from longstride.models.layers import SWIGLU, ForwardContext, Layer, ModelBuilder, load_swiglu


class MoE(Layer):
    """Each rank holds a slice of every expert, so that all have the same work whatever the routing."""

    def __init__(
        self, build: ModelBuilder, layer: str, mixture: MoEWeights, norm: str = "post_attention_layernorm"
    ) -> None:
        self.norm = build.norm(f"{layer}.{norm}")
        self.mixture, self.shard = mixture, build.parallel

    def apply(self, x: Tensor, step: ForwardContext, norm: RMSNorm | None, residual: Tensor | None) -> Tensor:
        kernels, live, ids = step.kernels, step.layout.num_tokens, step.layout.input_ids
        if self.shard.tp_size == 1:
            return kernels.fused_moe(x, self.mixture, live, norm=norm, residual=residual, ids=ids)
        return self.shard.all_reduce(
            kernels, kernels.fused_moe(x, self.mixture, live, norm=norm, ids=ids), live, residual
        )


def load_moe_weights(
    build: ModelBuilder,
    name: str,
    width: int,
    *,
    renormalize: bool = True,
    shared_width: int = 0,
    router: str = "gate",
    fused: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj"),
    matrices: Sequence[str] = SWIGLU,
    shared: tuple[str, ...] = ("shared_expert", "shared_expert_gate"),
) -> MoEWeights:
    """All names lie under `name`. Where the `fused` tensors are not stored, each expert has its own `matrices`."""
    config = build.config
    count = config.size(
        next((key for key in ("n_routed_experts", "num_local_experts") if key in config.values), "num_experts")
    )
    top = config.size("num_experts_per_tok")
    if top > count:
        raise config.refuse("num_experts_per_tok", f"at most the {count} experts")
    scores = {f"{name}.{router}": count} | {f"{name}.{gate}": 1 for gate in shared[1:] if shared_width}
    common = load_swiglu(build, f"{name}.{shared[0]}", shared_width, matrices) if shared_width else None
    up, down = _load_experts(build, name, count, width, fused, matrices)
    return MoEWeights(build.loader.router(scores, build.hidden_size), up, down, top, renormalize, common)


def _load_experts(
    build: ModelBuilder, name: str, count: int, width: int, fused: tuple[str, str], matrices: Sequence[str]
) -> tuple[Weight, Weight]:
    loader, own = build.loader, build.parallel.split_channels(width)
    up, down = ([f"{name}.{tensor}"] for tensor in fused)
    if not any(map(loader.checkpoint.has, up + down)):
        up = [f"{name}.experts.{expert}.{matrix}.weight" for expert in range(count) for matrix in matrices[:2]]
        down = [f"{name}.experts.{expert}.{matrices[2]}.weight" for expert in range(count)]
    return (
        loader.experts(up, count, own.concat(own) if len(up) == 1 else own, build.hidden_size, gated=True),
        loader.experts(down, count, build.hidden_size, own),
    )
