"""The Gated DeltaNet (GDN) layer: linear attention with a fixed-size recurrent state for each request."""

from torch import Tensor

from longstride.kernels.ops.gdn import GdnOps, GdnParams
from longstride.kernels.ops.recurrent import CONV_KERNEL_SIZE
from longstride.kernels.weights import RMSNorm
from longstride.models.layers.base import ForwardContext, Layer, split_heads
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.linear import MergedLinear, RowParallelLinear


class GatedDeltaNet(Layer):
    """Projects q, k and v, convolves them, and runs the gated delta rule. Ranks split the heads."""

    def __init__(self, builder: ModelBuilder, prefix: str) -> None:
        config = builder.config
        loader = builder.loader
        ops = loader.kernels.require(GdnOps)
        name = f"{prefix}.linear_attn"

        config.expect("linear_conv_kernel_dim", CONV_KERNEL_SIZE)
        total_k_heads = config.get_size("linear_num_key_heads")
        total_v_heads = config.get_size("linear_num_value_heads", multiple_of=total_k_heads)
        v_heads, k_heads = builder.parallel.split_heads(total_v_heads, total_k_heads)
        self.head_k_dim = builder.read_head_dim("linear_key_head_dim")
        self.head_v_dim = builder.read_head_dim("linear_value_head_dim")

        k_channels = k_heads.scaled(self.head_k_dim)
        v_channels = v_heads.scaled(self.head_v_dim)
        conv_channels = k_channels.concat(k_channels).concat(v_channels)
        self.qkv_sizes = [k_channels.size, k_channels.size, v_channels.size]

        self.norm = builder.load_norm(f"{prefix}.input_layernorm")
        projections = {
            f"{name}.in_proj_qkv": conv_channels,
            f"{name}.in_proj_z": v_channels,
            f"{name}.in_proj_a": v_heads,
            f"{name}.in_proj_b": v_heads,
        }
        self.in_proj = MergedLinear(builder, projections)

        conv_weight = loader.float_tensor(f"{name}.conv1d.weight", conv_channels, 1, CONV_KERNEL_SIZE)
        self.conv_weight = conv_weight[:, 0].T.contiguous()

        decay_rate = loader.float_tensor(f"{name}.A_log", v_heads).exp()
        dt_bias = loader.float_tensor(f"{name}.dt_bias", v_heads)
        # This norm scales by its plain weight, even in a family whose other norms scale by 1 + weight.
        output_norm = RMSNorm(loader.float_tensor(f"{name}.norm.weight", self.head_v_dim), builder.eps)
        self.params = GdnParams(decay_rate, dt_bias, output_norm)
        self.out_proj = RowParallelLinear(builder, f"{name}.out_proj", v_channels)

        cache_spec = builder.cache_spec
        self.conv_state_index = cache_spec.add_state(CONV_KERNEL_SIZE - 1, conv_channels.size, rows_per_draft=1)
        self.ssm_state_index = cache_spec.add_state(v_heads.size, self.head_k_dim, self.head_v_dim)
        update_width = ops.buffered_update_width(k_heads.size, v_heads.size, self.head_k_dim, self.head_v_dim)
        self.buffered_updates_index = cache_spec.add_state(
            0, update_width, rows_per_draft=1, num_decode_rows=ops.state_write_interval - 1
        )

    def forward(
        self, hidden_states: Tensor, ctx: ForwardContext, norm: RMSNorm | None, residual: Tensor | None
    ) -> Tensor:
        ops = ctx.kernels.require(GdnOps)
        conv_state = ctx.cache.states[self.conv_state_index]
        ssm_state = ctx.cache.states[self.ssm_state_index]
        buffered_updates = ctx.cache.states[self.buffered_updates_index]

        qkv, z, a, b = self.in_proj(hidden_states, ctx, norm)
        qkv = ops.causal_conv1d(qkv, self.conv_weight, conv_state, ctx.layout)

        q, k, v = qkv.split_with_sizes(self.qkv_sizes, 1)
        q = split_heads(q, self.head_k_dim)
        k = split_heads(k, self.head_k_dim)
        v = split_heads(v, self.head_v_dim)
        z = split_heads(z, self.head_v_dim)

        output = ops.gated_delta_rule(q, k, v, z, a, b, self.params, ssm_state, buffered_updates, ctx.layout)
        return self.out_proj(output, ctx, residual)
