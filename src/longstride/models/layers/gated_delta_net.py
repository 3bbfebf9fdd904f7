"""The Gated DeltaNet (GDN) layer: linear attention with a fixed-size recurrent state for each request."""

from torch import Tensor

from longstride.kernels.ops.gdn import GdnOps, GdnParams
from longstride.kernels.ops.recurrent import CONV_KERNEL_SIZE
from longstride.kernels.weights import RMSNorm
from longstride.models.layers.base import ForwardContext, Layer, split_heads
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.gdn_projection import GdnInputProjection, GdnShards
from longstride.models.layers.linear import RowParallelLinear
from longstride.models.layers.recurrent_state import CausalConv1d, SsmCache


class GatedDeltaNet(Layer):
    """Projects q, k and v, convolves them, and runs the gated delta rule. Ranks split the heads.

    `by_key_head` is as in `GdnInputProjection`.
    """

    fuses_norms = True

    def __init__(
        self,
        builder: ModelBuilder,
        prefix: str,
        *,
        by_key_head: bool = False,
        sigmoid_gate: bool = False,
        norm_name: str = "input_layernorm",
    ) -> None:
        config = builder.config
        loader = builder.loader
        loader.kernels.require(GdnOps)
        name = f"{prefix}.linear_attn"

        config.expect("linear_conv_kernel_dim", CONV_KERNEL_SIZE)
        total_k_heads = config.get_size("linear_num_key_heads")
        total_v_heads = config.get_size("linear_num_value_heads", multiple_of=total_k_heads)
        v_heads, k_heads = builder.parallel.split_heads(total_v_heads, total_k_heads)
        self.head_k_dim = builder.read_head_dim("linear_key_head_dim")
        self.head_v_dim = builder.read_head_dim("linear_value_head_dim")

        k_channels = k_heads.scaled(self.head_k_dim)
        v_channels = v_heads.scaled(self.head_v_dim)
        self.qkv_sizes = [k_channels.size, k_channels.size, v_channels.size]

        self.norm = builder.load_norm(f"{prefix}.{norm_name}")
        shards = GdnShards(k_heads, v_heads, k_channels, v_channels)
        self.in_proj = GdnInputProjection(builder, name, shards, by_key_head=by_key_head)
        self.conv1d = CausalConv1d(builder, f"{name}.conv1d", shards.qkv_channels)

        decay_rate = loader.float_tensor(f"{name}.A_log", v_heads).exp()
        dt_bias = loader.float_tensor(f"{name}.dt_bias", v_heads)
        # This norm scales by its plain weight, even in a family whose other norms scale by 1 + weight.
        output_norm = RMSNorm(loader.float_tensor(f"{name}.norm.weight", self.head_v_dim), builder.eps)
        self.params = GdnParams(decay_rate, dt_bias, output_norm, sigmoid_gate)
        self.out_proj = RowParallelLinear(builder, f"{name}.out_proj", v_channels)
        self.ssm_cache = SsmCache(builder, k_heads.size, v_heads.size, self.head_k_dim, self.head_v_dim)

    def forward(
        self, hidden_states: Tensor, ctx: ForwardContext, norm: RMSNorm | None, residual: Tensor | None
    ) -> Tensor:
        ops = ctx.kernels.require(GdnOps)
        ssm_state, buffered_updates = self.ssm_cache.tensors(ctx)

        qkv, z, a, b = self.in_proj(hidden_states, ctx, norm)
        qkv = self.conv1d(qkv, ctx)

        q, k, v = qkv.split_with_sizes(self.qkv_sizes, 1)
        q = split_heads(q, self.head_k_dim)
        k = split_heads(k, self.head_k_dim)
        v = split_heads(v, self.head_v_dim)
        z = split_heads(z, self.head_v_dim)

        output = ops.gated_delta_rule(q, k, v, z, a, b, self.params, ssm_state, buffered_updates, ctx.layout)
        return self.out_proj(output, ctx, residual)
