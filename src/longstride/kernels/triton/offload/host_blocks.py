"""Decodes the rows of a quantized GGUF table, which a host callback has gathered into pinned memory."""

import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.ops.hyper_connections import BlockEncoding
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.offload.host_callback import load_from_host
from longstride.kernels.triton.primitives import device_function, pdl_begin, store_rounded
from longstride.kernels.weights import GROUP_SIZE

_BLOCK_SIZE = tl.constexpr(GROUP_SIZE)
_HALF_BLOCK = tl.constexpr(GROUP_SIZE // 2)


def decode_host_blocks(gpu: Gpu, stored: Tensor, encoding: BlockEncoding, num_tokens: Tensor, out: Tensor) -> None:
    """`stored` is dense uint8, and has a row for each row of `out`."""
    max_tokens, width = out.shape
    blocks_per_token = width // GROUP_SIZE
    tile_blocks = gpu.block_size(8, interpreted=256)
    gpu.launch(
        decode_host_blocks_kernel,
        (triton.cdiv(max_tokens * blocks_per_token, tile_blocks),),
        stored,
        encoding.levels,
        num_tokens,
        out,
        out.stride(0),
        BITS=encoding.bits,
        HAS_MINIMUM=encoding.has_minimum,
        BLOCK_BYTES=encoding.block_bytes,
        BLOCKS_PER_TOKEN=blocks_per_token,
        TILE_BLOCKS=tile_blocks,
    )


@triton.jit
def decode_host_blocks_kernel(
    stored_ptr,
    levels_ptr,
    num_tokens_ptr,
    out_ptr,
    out_stride,
    BITS: tl.constexpr,
    HAS_MINIMUM: tl.constexpr,
    BLOCK_BYTES: tl.constexpr,
    BLOCKS_PER_TOKEN: tl.constexpr,
    TILE_BLOCKS: tl.constexpr,
):
    """Decodes some consecutive blocks, which may belong to several tokens."""
    pdl_begin()
    block = tl.program_id(0).to(tl.int64) * TILE_BLOCKS + tl.arange(0, TILE_BLOCKS)[:, None]
    index = tl.arange(0, _BLOCK_SIZE)[None, :]
    token = block // BLOCKS_PER_TOKEN
    is_real = token < tl.load(num_tokens_ptr)
    block_ptr = stored_ptr + block * BLOCK_BYTES

    end_ptr = block_ptr + BLOCK_BYTES
    if BITS == 8:
        codes = _load_byte(end_ptr - _BLOCK_SIZE + index, is_real)
    else:
        nibbles_ptr = end_ptr - _HALF_BLOCK
        pairs = _load_byte(nibbles_ptr + index % _HALF_BLOCK, is_real)
        codes = (pairs >> (index // _HALF_BLOCK * 4)) & 15
        if BITS == 5:
            high_bits = _load_byte(nibbles_ptr - 4 + index // 8, is_real)
            codes += 16 * ((high_bits >> (index % 8)) & 1)

    values = tl.load(levels_ptr + codes) * _load_float16(block_ptr, is_real)
    if HAS_MINIMUM:
        values += _load_float16(block_ptr + 2, is_real)
    column = block % BLOCKS_PER_TOKEN * _BLOCK_SIZE + index
    store_rounded(out_ptr + token * out_stride + column, values, is_real)


@device_function
def _load_byte(ptr, mask):
    return load_from_host(ptr, mask).to(tl.int32)


@device_function
def _load_float16(ptr, mask):
    return load_from_host(ptr.to(tl.pointer_type(tl.float16)), mask).to(tl.float32)
