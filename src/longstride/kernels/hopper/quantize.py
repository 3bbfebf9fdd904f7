"""The two inputs of the block-FP8 GEMM that the Triton kernels lay out otherwise: activations, and weights' scales."""

import struct
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from longstride.kernels.hopper.compiler import KernelSpec
from longstride.kernels.hopper.driver import launch
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.tensors import empty_aligned, ensure_aligned
from longstride.kernels.weights import RMSNorm, Weight

BLOCK_SIZE = 128  # a block of weights has this many rows and columns, and a group of activations this many columns
_VALUES_PER_THREAD = 8
_MAX_NORM_THREADS = 384


class Fp8Activations(NamedTuple):
    values: Tensor  # e4m3 [tokens, inputs]
    scales: Tensor  # float32 [groups, tokens]
    dtype: torch.dtype  # the activations' usual type

    @classmethod
    def empty(cls, max_tokens: int, width: int, dtype: torch.dtype, device: torch.device) -> "Fp8Activations":
        values = torch.empty(max_tokens, width, dtype=torch.float8_e4m3fn, device=device)
        scales = empty_aligned(width // BLOCK_SIZE, max_tokens, torch.float32, device)
        return cls(values, scales, dtype)


def block_scale_bytes(out_features: int, in_features: int) -> int:
    """Returns the size of what `find_block_scales` returns."""
    return out_features // 8 * (in_features // BLOCK_SIZE) * torch.float32.itemsize


def find_block_scales(weight: Weight) -> Tensor | None:
    """Returns a W8A8 weight's scales as [groups, rows / 8], or None unless they are the same within each block.

    Panels of a gated weight hold 8 gate rows and then 8 up rows, so a block of stored rows has a scale for each kind.
    """
    assert weight.scales is not None
    scales = torch.unflatten(weight.scales, 2, (2, 8)).transpose(0, 1)  # [groups, panels, half of the panel, row]
    panels_per_block = BLOCK_SIZE // 16
    first_panels = torch.arange(scales.shape[1], device=scales.device) // panels_per_block * panels_per_block
    block_scales = scales[:, first_panels, :, 0]
    if not torch.equal(scales, block_scales[..., None].expand_as(scales)):
        return None
    return block_scales.flatten(1).contiguous()


def quantize_activations(
    gpu: Gpu, x: Tensor, norm: RMSNorm | None, num_tokens: Tensor, dtype: torch.dtype, normalized: Tensor | None = None
) -> Fp8Activations:
    """Rounds each group of `x`, or of its RMSNorm, to FP8 with a scale of its own.

    The dense `normalized` gets the RMSNorm too, in `dtype`.
    """
    x = ensure_aligned(x)
    max_tokens, width = x.shape
    out = Fp8Activations.empty(max_tokens, width, dtype, x.device)

    if norm:  # its blocks decide the order of a sum, so they must not depend on the tier
        num_passes = cdiv(width, _VALUES_PER_THREAD * _MAX_NORM_THREADS)
        num_threads = 32 * cdiv(width, 32 * _VALUES_PER_THREAD * num_passes)
    else:
        num_passes = 1 if max_tokens <= 64 else 3
        num_threads = 128
    constants = {
        "IS_BFLOAT16": dtype == torch.bfloat16,
        "HAS_NORM": norm is not None,
        "WIDTH": width,
        "NUM_PASSES": num_passes,
    }
    spec = KernelSpec(
        name="rms_norm_quantize_fp8_kernel" if norm else "quantize_fp8_kernel",
        file="quantize.cu",
        constants=tuple(constants.items()),
        wgmmas=(),
        num_threads=num_threads,
        shared_bytes=0,
    )
    arguments = struct.pack(
        "PPPPPPiif0P",
        x.data_ptr(),
        norm.weight.data_ptr() if norm else 0,
        num_tokens.data_ptr(),
        out.values.data_ptr(),
        out.scales.data_ptr(),
        0 if normalized is None else normalized.data_ptr(),
        x.stride(0),
        out.scales.stride(0),
        norm.eps if norm else 0,
    )
    blocks_per_token = cdiv(width, _VALUES_PER_THREAD * num_threads * num_passes)
    launch(gpu, spec, max_tokens * blocks_per_token, [arguments])
    return out
