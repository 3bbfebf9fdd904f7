"""The Mamba-2 layer: a selective state space model with a fixed-size recurrent state for each request."""

from typing import NamedTuple

from torch import Tensor

from longstride.checkpoint.config import ModelConfig
from longstride.errors import LongstrideError
from longstride.kernels.ops.mamba2 import Mamba2Ops, Mamba2Params
from longstride.kernels.weights import RMSNorm
from longstride.models.layers.base import ForwardContext, Layer, split_heads
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.linear import MergedLinear, RowParallelLinear
from longstride.models.layers.recurrent_state import CausalConv1d, SsmCache

_MIN_ENDLESS_LIMIT = 1e30  # JSON has no infinity, so configs write null, an object or some huge number


class Mamba2Config(NamedTuple):
    """A layer's sizes and options, which each family spells in its own way."""

    num_heads: int
    head_dim: int
    num_groups: int  # the heads of a group share B, C and the output's RMSNorm
    state_size: int
    conv_bias: bool
    proj_bias: bool


class Mamba2(Layer):
    """Projects z, x, B, C and dt, convolves x, B and C, and runs the scan. Ranks split the heads."""

    fuses_norms = True

    def __init__(self, builder: ModelBuilder, name: str, norm_name: str, mamba: Mamba2Config) -> None:
        loader = builder.loader
        loader.kernels.require(Mamba2Ops)
        _refuse_step_limits(builder.config)
        self.parallel = builder.parallel
        self.head_dim = mamba.head_dim
        self.state_size = mamba.state_size

        _check_shards(mamba, self.parallel.tp_size)
        heads, groups = self.parallel.split_heads(mamba.num_heads, mamba.num_groups)
        channels = heads.scaled(mamba.head_dim)
        state_channels = groups.scaled(mamba.state_size)
        conv_channels = channels.concat(state_channels).concat(state_channels)
        self.input_sizes = [channels.size, conv_channels.size, heads.size]
        self.conv_sizes = [channels.size, state_channels.size, state_channels.size]

        self.norm = builder.load_norm(norm_name)
        projection = {f"{name}.in_proj": channels.concat(conv_channels).concat(heads)}
        self.in_proj = MergedLinear(builder, projection, bias=mamba.proj_bias)
        self.conv1d = CausalConv1d(builder, f"{name}.conv1d", conv_channels, bias=mamba.conv_bias)
        self.params = Mamba2Params(
            decay_rate=loader.float_tensor(f"{name}.A_log", heads).exp(),
            dt_bias=loader.float_tensor(f"{name}.dt_bias", heads),
            skip=loader.float_tensor(f"{name}.D", heads),
        )
        self.ssm_cache = SsmCache(builder, groups.size, heads.size, mamba.state_size, mamba.head_dim)

        self.group_size = channels.total // mamba.num_groups
        group_channels = groups.scaled(self.group_size)
        self.output_norm = RMSNorm(loader.float_tensor(f"{name}.norm.weight", group_channels), builder.eps)
        [self.own_channels] = channels.ranges
        [self.group_channels] = group_channels.ranges
        self.out_proj = RowParallelLinear(builder, f"{name}.out_proj", channels, bias=mamba.proj_bias)

    def forward(
        self, hidden_states: Tensor, ctx: ForwardContext, norm: RMSNorm | None, residual: Tensor | None
    ) -> Tensor:
        ops = ctx.kernels.require(Mamba2Ops)
        ssm_state, buffered_updates = self.ssm_cache.tensors(ctx)

        [projected] = self.in_proj(hidden_states, ctx, norm)
        z, xbc, dt = projected.split_with_sizes(self.input_sizes, 1)
        x, b, c = self.conv1d(xbc, ctx).split_with_sizes(self.conv_sizes, 1)
        x = split_heads(x, self.head_dim)
        z = split_heads(z, self.head_dim)
        b = split_heads(b, self.state_size)
        c = split_heads(c, self.state_size)

        output = ops.mamba2_scan(x, b, c, z, dt, self.params, ssm_state, buffered_updates, ctx.layout)
        return self.out_proj(self._normalize(ops, output, ctx.num_tokens), ctx, residual)

    def _normalize(self, ops: Mamba2Ops, output: Tensor, num_tokens: Tensor) -> Tensor:
        """Applies the output's RMSNorm. Ranks that share a group first gather its channels."""
        own = self.own_channels
        group = self.group_channels
        if own != group:
            assert self.parallel.tp_group
            [gathered] = ops.all_gather([output], self.parallel.tp_group, num_tokens)
            output = gathered.flatten(1)[:, group.start : group.stop]

        normalized = ops.group_rms_norm(split_heads(output, self.group_size), self.output_norm, num_tokens)
        return normalized[:, own.start - group.start : own.stop - group.start]


def _refuse_step_limits(config: ModelConfig) -> None:
    match config.get("time_step_limit"):
        case None | [0, None | {"__float__": "Infinity"}]:
            return
        case [0, int(upper) | float(upper)] if upper >= _MIN_ENDLESS_LIMIT:
            return
    raise config.error_for("time_step_limit", "0 to infinity")


def _check_shards(mamba: Mamba2Config, tp_size: int) -> None:
    """Ranks that share a group gather its output, for which their shards must be equal."""
    has_equal_shards = tp_size % mamba.num_groups == 0 and mamba.num_heads % tp_size == 0
    if tp_size > mamba.num_groups and not has_equal_shards:
        raise LongstrideError(
            f"--tp-size {tp_size} cannot split Mamba-2's {mamba.num_heads} heads; use at most the number of "
            f"their groups, {mamba.num_groups}, or a multiple of that which divides {mamba.num_heads}"
        )
