"""All-gather and all-to-all through peer memory. A message holds the same tile of one token's row of each tensor."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.ops.all_reduce import MAX_PEER_TOKENS
from longstride.kernels.peer_memory import NUM_LANES, PeerMemory
from longstride.kernels.triton.collectives.peer_rounds import lane_grid, latest_round, message_ptr, publish_and_wait
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import device_function, pdl_begin

_TILE_BYTES = 4096  # three fit in a message
_MAX_TILES = 4 * NUM_LANES  # a lane's rounds follow one another, so beyond this NCCL is better


class _Transfer(NamedTuple):
    """One tensor of an exchange, as the kernel takes it."""

    source: Tensor
    token_stride: int
    receiver_stride: int  # 0 in an all-gather
    out: Tensor  # dense [tokens, sender, width]
    width: int


def fits_peer_exchange(tensors: Sequence[Tensor]) -> bool:
    max_tokens = len(tensors[0])
    return max_tokens <= MAX_PEER_TOKENS and max_tokens * _count_tiles_per_token(tensors) <= _MAX_TILES


def peer_exchange(gpu: Gpu, tensors: Sequence[Tensor], peers: PeerMemory, num_tokens: Tensor) -> list[Tensor]:
    """Does what `Communicator.exchange` does, for the rows that count."""
    max_tokens = len(tensors[0])
    transfers = []
    for tensor in tensors:
        width = tensor.shape[-1]
        receiver_stride = tensor.stride(1) if tensor.dim() == 3 else 0
        out = tensor.new_empty(max_tokens, len(peers.addresses), width)
        transfers.append(_Transfer(tensor, tensor.stride(0), receiver_stride, out, width))

    tiles_per_token = _count_tiles_per_token(tensors)
    gpu.launch(
        peer_exchange_kernel,
        lane_grid(gpu, max_tokens * tiles_per_token),
        transfers=tuple(transfers),
        num_tokens_ptr=num_tokens,
        tiles_per_token=tiles_per_token,
        buffers=peers.addresses,
        interrupt_flag_ptr=peers.interrupt_flag,
        RANK=peers.rank,
        BLOCK_D=_TILE_BYTES // tensors[0].itemsize,
        num_warps=8,
    )
    return [transfer.out for transfer in transfers]


def _count_tiles_per_token(tensors: Sequence[Tensor]) -> int:
    row_bytes = max(tensor.shape[-1] * tensor.itemsize for tensor in tensors)
    return int(triton.cdiv(row_bytes, _TILE_BYTES))


@triton.jit(do_not_specialize=["tiles_per_token"])
def peer_exchange_kernel(
    transfers, num_tokens_ptr, tiles_per_token, buffers, interrupt_flag_ptr, RANK: tl.constexpr, BLOCK_D: tl.constexpr
):
    offs_in_tile = tl.arange(0, BLOCK_D)
    pdl_begin()

    round = latest_round(buffers, RANK)
    for tile in range(tl.program_id(0), tl.load(num_tokens_ptr) * tiles_per_token, tl.num_programs(0)):
        token = tile // tiles_per_token
        offs_d = tile % tiles_per_token * BLOCK_D + offs_in_tile

        round += 1
        for index in tl.static_range(len(transfers)):
            _send_tile(transfers[index], token, offs_d, buffers, round, index * BLOCK_D + offs_in_tile, RANK)
        publish_and_wait(buffers, interrupt_flag_ptr, round, RANK)
        for index in tl.static_range(len(transfers)):
            _receive_tile(transfers[index], token, offs_d, buffers, round, index * BLOCK_D + offs_in_tile, RANK)


@device_function
def _send_tile(transfer, token, offs_d, buffers, round, offs_in_message, RANK: tl.constexpr):
    """All loads come before the first store, so that they do not wait for one another."""
    NUM_RANKS: tl.constexpr = len(buffers)
    mask = offs_d < transfer.width
    source_ptrs = transfer.source + token * transfer.token_stride + offs_d
    tiles = ()
    for receiver in tl.static_range(NUM_RANKS):
        tiles += (tl.load(source_ptrs + receiver * transfer.receiver_stride, mask),)  # type: ignore[assignment]

    for index in tl.static_range(RANK + 1, RANK + 1 + NUM_RANKS):
        ptr = message_ptr(buffers[index % NUM_RANKS], round, RANK, NUM_RANKS, transfer.source.dtype.element_ty)
        tl.store(ptr + offs_in_message, tiles[index % NUM_RANKS], mask)


@device_function
def _receive_tile(transfer, token, offs_d, buffers, round, offs_in_message, RANK: tl.constexpr):
    NUM_RANKS: tl.constexpr = len(buffers)
    mask = offs_d < transfer.width
    tiles = ()
    for sender in tl.static_range(NUM_RANKS):
        ptr = message_ptr(buffers[RANK], round, sender, NUM_RANKS, transfer.source.dtype.element_ty)
        tiles += (tl.load(ptr + offs_in_message, mask, cache_modifier=".cg"),)  # type: ignore[assignment]

    for sender in tl.static_range(NUM_RANKS):
        tl.store(transfer.out + (token * NUM_RANKS + sender) * transfer.width + offs_d, tiles[sender], mask)
