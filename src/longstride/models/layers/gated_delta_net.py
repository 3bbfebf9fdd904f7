"""The Gated DeltaNet (GDN) layer: linear attention with a fixed-size recurrent state for each request."""

from torch import Tensor

from longstride.kernels.ops.gdn import GdnOps, GdnParams
from longstride.kernels.ops.recurrent import CONV_KERNEL_SIZE
from longstride.kernels.weights import RMSNorm
from longstride.models.layers.base import ForwardContext, Layer, split_heads
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.linear import MergedLinear, RowParallelLinear
from longstride.models.layers.recurrent_state import CausalConv1d, SsmCache
from longstride.parallel.state import ShardRange


class GatedDeltaNet(Layer):
    """Projects q, k and v, convolves them, and runs the gated delta rule. Ranks split the heads.

    With `by_key_head`, the checkpoint stores the input projections as Qwen3-Next does: in two matrices, whose rows hold
    one key head's q, k, v and z, or b and a, and then the next head's.
    """

    def __init__(self, builder: ModelBuilder, prefix: str, *, by_key_head: bool = False) -> None:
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
        conv_channels = k_channels.concat(k_channels).concat(v_channels)
        self.qkv_sizes = [k_channels.size, k_channels.size, v_channels.size]

        self.norm = builder.load_norm(f"{prefix}.input_layernorm")
        self.input_sizes = [conv_channels.size, v_channels.size, v_heads.size, v_heads.size]  # of qkv, z, a and b
        qkvz = {f"{name}.in_proj_qkv": conv_channels, f"{name}.in_proj_z": v_channels}
        gates = {f"{name}.in_proj_a": v_heads, f"{name}.in_proj_b": v_heads}
        if by_key_head:
            b_rows, a_rows = _find_rows_by_key_head([v_heads, v_heads], total_k_heads)
            gates = {f"{name}.in_proj_ba": _join(a_rows, b_rows)}
        if by_key_head and not loader.checkpoint.has(f"{name}.in_proj_qkv.weight"):  # a GGUF file has them apart
            parts = [k_channels, k_channels, v_channels, v_channels]
            qkvz = {f"{name}.in_proj_qkvz": _join(*_find_rows_by_key_head(parts, total_k_heads))}
        self.in_proj = MergedLinear(builder, qkvz | gates)
        self.conv1d = CausalConv1d(builder, f"{name}.conv1d", conv_channels)

        decay_rate = loader.float_tensor(f"{name}.A_log", v_heads).exp()
        dt_bias = loader.float_tensor(f"{name}.dt_bias", v_heads)
        # This norm scales by its plain weight, even in a family whose other norms scale by 1 + weight.
        output_norm = RMSNorm(loader.float_tensor(f"{name}.norm.weight", self.head_v_dim), builder.eps)
        self.params = GdnParams(decay_rate, dt_bias, output_norm)
        self.out_proj = RowParallelLinear(builder, f"{name}.out_proj", v_channels)

        self.ssm_cache = SsmCache(builder, k_heads.size, v_heads.size, self.head_k_dim, self.head_v_dim)

    def forward(
        self, hidden_states: Tensor, ctx: ForwardContext, norm: RMSNorm | None, residual: Tensor | None
    ) -> Tensor:
        ops = ctx.kernels.require(GdnOps)
        ssm_state, buffered_updates = self.ssm_cache.tensors(ctx)

        qkv, z, a, b = _split(self.in_proj(hidden_states, ctx, norm), self.input_sizes)
        qkv = self.conv1d(qkv, ctx)

        q, k, v = qkv.split_with_sizes(self.qkv_sizes, 1)
        q = split_heads(q, self.head_k_dim)
        k = split_heads(k, self.head_k_dim)
        v = split_heads(v, self.head_v_dim)
        z = split_heads(z, self.head_v_dim)

        output = ops.gated_delta_rule(q, k, v, z, a, b, self.params, ssm_state, buffered_updates, ctx.layout)
        return self.out_proj(output, ctx, residual)


def _find_rows_by_key_head(parts: list[ShardRange], num_k_heads: int) -> list[ShardRange]:
    """Returns where each part's shard lies in a matrix that holds a piece of every part for each key head in turn."""
    rows_per_head = sum(part.total for part in parts) // num_k_heads
    found = []
    offset = 0
    for part in parts:
        [own] = part.ranges
        width = part.total // num_k_heads
        ranges = []
        for head in range(own.start // width, (own.stop - 1) // width + 1):
            shift = head * (rows_per_head - width) + offset
            ranges.append(range(max(own.start, head * width) + shift, min(own.stop, (head + 1) * width) + shift))
        found.append(ShardRange(rows_per_head * num_k_heads, tuple(ranges)))
        offset += width
    return found


def _join(*shards: ShardRange) -> ShardRange:
    """Returns several shards of one dimension, one after another."""
    return ShardRange(shards[0].total, tuple(rows for shard in shards for rows in shard.ranges))


def _split(outputs: list[Tensor], sizes: list[int]) -> list[Tensor]:
    """Cuts the projections' outputs into tensors of these widths. An output holds one or more of them."""
    remaining_sizes = iter(sizes)
    pieces = []
    for output in outputs:
        start = 0
        while start < output.shape[1]:
            size = next(remaining_sizes)
            pieces.append(output[:, start : start + size])
            start += size
    return pieces
