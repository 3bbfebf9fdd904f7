"""What a Gated DeltaNet or Mamba-2 layer keeps for each request. `kernels.ops.recurrent` describes the tensors."""

from torch import Tensor

from longstride.kernels.ops.recurrent import CONV_KERNEL_SIZE, RecurrentOps
from longstride.models.layers.base import ForwardContext
from longstride.models.layers.builder import ModelBuilder
from longstride.parallel.state import ShardRange


class CausalConv1d:
    """The short convolution before a layer's scan, with its conv state."""

    def __init__(self, builder: ModelBuilder, name: str, channels: ShardRange, *, bias: bool = False) -> None:
        weight = builder.loader.float_tensor(f"{name}.weight", channels, 1, CONV_KERNEL_SIZE)
        self.weight = weight[:, 0].T.contiguous()
        self.bias = builder.loader.float_tensor(f"{name}.bias", channels) if bias else None
        self.state_index = builder.cache_spec.add_state(CONV_KERNEL_SIZE - 1, channels.size, rows_per_draft=1)

    def __call__(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        conv_state = ctx.cache.states[self.state_index]
        return ctx.kernels.require(RecurrentOps).causal_conv1d(x, self.weight, conv_state, ctx.layout, self.bias)


class SsmCache:
    """The SSM state of this rank's heads, and the updates that it does not hold yet."""

    def __init__(
        self, builder: ModelBuilder, num_k_heads: int, num_v_heads: int, head_k_dim: int, head_v_dim: int
    ) -> None:
        ops = builder.loader.kernels.require(RecurrentOps)
        update_width = ops.buffered_update_width(num_k_heads, num_v_heads, head_k_dim, head_v_dim)
        self.state_index = builder.cache_spec.add_state(num_v_heads, head_k_dim, head_v_dim)
        self.updates_index = builder.cache_spec.add_state(
            0, update_width, rows_per_draft=1, num_decode_rows=ops.state_write_interval - 1
        )

    def tensors(self, ctx: ForwardContext) -> tuple[Tensor, Tensor]:
        """Returns the SSM state and the buffered updates."""
        return ctx.cache.states[self.state_index], ctx.cache.states[self.updates_index]
