"""Chooses the shape of the attention kernels' blocks. It decides their speed and never their bits."""

from typing import NamedTuple

from longstride.kernels.triton.attention.arguments import AttentionArgs

HEAD_DIMS = (64, 128, 256, 512)
_FEW_TOKENS = 8


class PrefillBlock(NamedTuple):
    num_consumers: int  # warpgroups
    num_stages: int  # tiles of 16-bit keys or values
    num_query_stages: int = 1
    num_fp8_stages: int = 0
    consumer_registers: int = 232
    producer_registers: int = 40


class DecodeBlock(NamedTuple):
    num_consumers: int
    num_stages: int
    blocks_per_sm: int = 1
    num_query_stages: int = 0  # without any, the consumers load their own queries


class MergeBlock(NamedTuple):
    lane_dims: int
    splits_per_pass: int


def prefill_block(args: AttentionArgs) -> PrefillBlock:
    is_narrow = args.head_dim <= 128
    if args.is_fp8_cache:
        block = PrefillBlock(2, num_stages=4, num_fp8_stages=2, consumer_registers=224, producer_registers=56)
        return block._replace(num_stages=6, num_query_stages=2, num_fp8_stages=6) if is_narrow else block
    if not is_narrow:
        return PrefillBlock(2, num_stages=5)

    # A narrow head's softmax takes as long as its wgmmas, and more consumers hide it better.
    block = PrefillBlock(2, num_stages=8, num_query_stages=2)
    if args.head_dim == 64 and args.group_size % 4 == 0:
        return block._replace(num_consumers=4, consumer_registers=112, producer_registers=32)
    if args.group_size % 3 == 0:
        return block._replace(num_consumers=3, consumer_registers=160, producer_registers=32)
    return block


def decode_block(args: AttentionArgs) -> DecodeBlock:
    if args.head_dim == 64:
        return DecodeBlock(1, num_stages=10, blocks_per_sm=2, num_query_stages=3)
    return DecodeBlock(2, num_stages=8 if args.head_dim == 128 else 5)


def merge_block(args: AttentionArgs, max_tokens: int) -> MergeBlock:
    """A few tokens have all their loads in flight at once. More take fewer registers, so that all warps run at once."""
    if max_tokens <= _FEW_TOKENS:
        return MergeBlock(lane_dims=2, splits_per_pass=32)
    return MergeBlock(lane_dims=2 if args.head_dim == 64 else 4, splits_per_pass=12)
