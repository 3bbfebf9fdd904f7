"""Random weights in every format, with their exact values worked out without the package's own dequantization."""

import math
from typing import NamedTuple

import gguf
import torch

from longstride.checkpoint.formats.gguf.quant_types import QUANT_TYPES
from longstride.kernels.weights import Activation, WeightFormat, join_halves

WHOLE_ROW = 0


class Kind(NamedTuple):
    """A weight format with a group size."""

    format: WeightFormat
    group_size: int = 32  # or WHOLE_ROW

    def __str__(self):
        if self.group_size == 32:
            return self.format.value
        return f"{self.format.value}-{self.group_size or 'row'}"


# These formats share all but a detail with another, so only the GEMM's own tests take them.
VARIANT_KINDS = [
    Kind(WeightFormat.INT5),
    Kind(WeightFormat.INT4_MINS),
    Kind(WeightFormat.IQ4_NL),
    Kind(WeightFormat.INT3_K, 256),
    Kind(WeightFormat.IQ3_XXS, 256),
    Kind(WeightFormat.IQ2_S, 256),
    Kind(WeightFormat.IQ2_XS, 256),
    Kind(WeightFormat.IQ2_XXS, 256),
]
KINDS = [
    Kind(format, 256 if format.has_sub_scales else 32)
    for format in WeightFormat
    if format not in (WeightFormat.FP8_W8A8, WeightFormat.INT5, WeightFormat.INT4_MINS) and not format.codebook
]
KINDS += [
    Kind(WeightFormat.IQ4, 256),
    Kind(WeightFormat.IQ3_S, 256),
    Kind(WeightFormat.INT2_K, 256),
    Kind(WeightFormat.NVFP4, WHOLE_ROW),
    Kind(WeightFormat.INT4, 128),
    Kind(WeightFormat.INT4_ZEROS, 128),
    Kind(WeightFormat.INT8_ZEROS, 64),
    Kind(WeightFormat.FP8, WHOLE_ROW),
    Kind(WeightFormat.FP8_W8A8, 128),
    Kind(WeightFormat.FP8_W8A8, 32),
]


def random_weight(kernels, out_features, in_features, format, gated=False, group_size=32, num_experts=1):
    """Returns a weight, packed in two uneven slices and out of order, and its exact values in float64."""
    if format.has_super_groups:
        group_size = math.gcd(group_size, in_features)  # as the loader does
    if group_size == WHOLE_ROW or format is WeightFormat.NVFP4:
        group_size = in_features

    num_rows = num_experts * out_features
    weight = kernels.new_weight(out_features, in_features, format, gated, group_size, num_experts)
    tensors, exact = random_rows(num_rows, in_features, format, group_size)

    split = num_rows // 3 + 1
    for rows in (slice(split, num_rows), slice(0, split)):
        on_device = [tensor[rows].to(kernels.device) for tensor in tensors]
        kernels.pack(weight, rows.start, *on_device)
    return weight, exact


def random_halves(kernels, out_features, in_features, kinds, num_experts=1):
    """Returns a gated weight whose gate and up projections are of these two kinds, and its exact values."""
    halves = [
        random_weight(kernels, out_features // 2, in_features, format, False, group_size, num_experts)
        for format, group_size in kinds
    ]
    exact = torch.cat([values.view(num_experts, -1, in_features) for _, values in halves], 1)
    return join_halves(*(weight for weight, _ in halves)), exact.flatten(0, 1)


def random_rows(num_rows, in_features, format, group_size):
    """Returns the tensors that `pack` takes, and the values that they stand for in float64."""
    shape = (num_rows, in_features)
    std = in_features**-0.5
    if not format.quantized:
        values = (torch.randn(shape) * std).to(format.dtype)
        return [values], values.double()
    if format is WeightFormat.MXFP4:
        return _random_mxfp4(shape, group_size, std)
    if format is WeightFormat.NVFP4:
        return _random_nvfp4(shape, std)
    if format is WeightFormat.INT2_K:
        return _random_int2_k(shape, group_size, std)
    if format.has_grid:
        return _random_grid(shape, format, group_size, std)
    if format is WeightFormat.INT4_AFFINE:
        return _random_affine(shape, std)
    if format.codebook:
        return _random_codebook(shape, format, group_size, std)
    if format is WeightFormat.INT6_K:
        return _random_int6_k(shape, group_size, std)
    if format.has_mins:
        return _random_k_quant_with_mins(shape, format, group_size, std)
    if format.dtype == torch.int8:
        return _random_integers(shape, format, group_size, std)
    return _random_fp8(shape, group_size, std)


def as_multiplied(x, weight):
    """Returns, in float64, the input that a GEMM with this weight really multiplies."""
    if weight.format is not WeightFormat.FP8_W8A8:
        return x.double()

    groups = x.float().reshape(len(x), -1, weight.group_size)
    scales = groups.abs().amax(2, keepdim=True) / 448
    rounded = (groups / scales).to(torch.float8_e4m3fn)
    return (rounded.double() * scales).flatten(1)


def _per_group(shape, group_size):
    num_rows, in_features = shape
    return num_rows, in_features // group_size


def _per_input(per_group, group_size):
    return per_group.double().repeat_interleave(group_size, dim=1)


def _random_integers(shape, format, group_size, std):
    limit = 2 ** (format.bits - 1)
    values = torch.randint(-limit, limit, shape, dtype=torch.int8)
    scales = (torch.randn(_per_group(shape, group_size)) / limit * std).half()
    if not format.has_zeros:
        return [values, scales], values.double() * _per_input(scales, group_size)

    zeros = torch.randint(-limit, limit, scales.shape, dtype=torch.int8)
    exact = (values.double() - _per_input(zeros, group_size)) * _per_input(scales, group_size)
    return [values, scales, zeros], exact


def _random_fp8(shape, group_size, std):
    normal = torch.randn(shape)
    magnitudes = 5 ** (4 * torch.rand(shape) ** 0.2 - 1)
    values = (normal * magnitudes).clamp(-448, 448)
    values[:, ::13] /= 3000  # subnormal numbers and zeros
    values = values.to(torch.float8_e4m3fn)

    scales = (0.5 + torch.rand(_per_group(shape, group_size))) / 64 * std
    return [values, scales], values.double() * _per_input(scales, group_size)


def _random_mxfp4(shape, group_size, std):
    codes = torch.randint(16, shape, dtype=torch.uint8)
    powers = torch.randint(-3, 0, _per_group(shape, group_size)) + torch.tensor(std).log2().round().long()
    exact = _decode_e2m1(codes) * 2.0 ** _per_input(powers, group_size)
    return [codes, (powers + 127).byte()], exact


def _decode_e2m1(codes):
    """A code is a sign, two exponent bits and one mantissa bit."""
    sign = (-1.0) ** (codes >> 3)
    exponent = (codes >> 1 & 3).double()
    fraction = (codes & 1).double() / 2
    magnitude = torch.where(exponent == 0, fraction, 2 ** (exponent - 1) * (1 + fraction))
    return magnitude * sign


def _random_nvfp4(shape, std):
    codes = torch.randint(16, shape, dtype=torch.int8)
    sub_scales = torch.randint(96, 127, (*_per_group(shape, 32), 2), dtype=torch.int8)
    sub_scales[:, 1::5, 0] -= 96  # some of these are subnormal or zero

    # With so few bits in the scale, a weight is exact in float32.
    scales = ((0.5 + torch.rand(shape[0], 1)) * std).half().float() / 512
    steps = scales.double() * _per_input(sub_scales.view(torch.float8_e4m3fn).flatten(1), 16)
    return [codes, scales, sub_scales], _decode_e2m1(codes) * steps


def _random_codebook(shape, format, group_size, std):
    codebook = torch.tensor(format.codebook, dtype=torch.float64)
    codes = torch.randint(len(codebook), shape, dtype=torch.int8)
    scales = (torch.randn(_per_group(shape, group_size)) / 16 / codebook.std() * std).half()
    if not format.has_sub_scales:
        return [codes, scales * 16], codebook[codes.long()] * _per_input(scales * 16, group_size)

    sub_scales = torch.randint(-32, 32, (*_per_group(shape, 32), format.num_sub_scales), dtype=torch.int8)

    steps = _per_input(scales, group_size) * _per_input(sub_scales.flatten(1), 32 // format.num_sub_scales)
    return [codes, scales, sub_scales], codebook[codes.long()] * steps


def _random_grid(shape, format, group_size, std):
    """Draws GGUF's blocks with a scale of 1, which the gguf package decodes."""
    num_rows, in_features = shape
    quant_type = QUANT_TYPES[format.name]
    num_blocks = -(-in_features // quant_type.block_size)
    blocks = torch.randint(256, (num_rows, num_blocks, quant_type.block_bytes), dtype=torch.uint8)
    blocks[..., :2] = torch.ones(1).half().view(torch.uint8)

    stored = blocks.flatten(1)
    unscaled = torch.from_numpy(gguf.dequantize(stored.numpy(), gguf.GGMLQuantizationType[format.name]))
    words, _, sub_scales = quant_type.unpack(stored)
    scales = (torch.randn(_per_group(shape, group_size)) / unscaled.std() * std).half()

    tensors = [words[:, : in_features // 32], scales]
    if sub_scales is not None:
        tensors.append(sub_scales[:, : in_features // 32])
    return tensors, unscaled[:, :in_features] * _per_input(scales, group_size)


def _random_affine(shape, std):
    values = torch.randint(-8, 8, shape, dtype=torch.int8)
    scale_bits = (torch.randn(_per_group(shape, 32)) / 8 * std).half().view(torch.int16) // 32 * 32
    zero_bits = torch.randint(32, scale_bits.shape, dtype=torch.int16)
    exact = (values - _per_input(zero_bits / 4 - 0.5, 32)) * _per_input(scale_bits.view(torch.float16), 32)
    return [values, scale_bits + zero_bits], exact


def _random_int2_k(shape, group_size, std):
    groups = _per_group(shape, group_size)
    codes = torch.randint(4, shape, dtype=torch.int8)
    magnitudes = (0.5 + torch.rand(*groups, 2)) * torch.randn(*groups, 1).sign() / 8 * std
    scales = (magnitudes * torch.tensor([2 / 3, -1])).half()
    nibbles = torch.randint(16, (*_per_group(shape, 16), 2))
    sub_scales = (nibbles[..., 0] + 16 * nibbles[..., 1]).to(torch.int8).unflatten(1, (-1, 2))

    steps, mins = (_per_input(scales, group_size) * _per_input(nibbles, 16)).unbind(2)
    return [codes, scales, sub_scales], codes * steps + mins


def _random_int6_k(shape, group_size, std):
    values = torch.randint(-32, 32, shape, dtype=torch.int8)
    scales = (torch.randn(_per_group(shape, group_size)) / 2048 * std).half()
    sub_scales = torch.randint(-128, 128, (*_per_group(shape, 32), 2), dtype=torch.int8)

    steps = _per_input(scales, group_size) * _per_input(sub_scales.flatten(1), 16)
    return [values, scales, sub_scales], values * steps


def _random_k_quant_with_mins(shape, format, group_size, std):
    num_levels = 2**format.bits
    groups = _per_group(shape, group_size)
    values = torch.randint(num_levels, shape, dtype=torch.int8)
    magnitudes = (0.5 + torch.rand(*groups, 2)) * torch.randn(*groups, 1) / 32 * std
    scales = (magnitudes * torch.tensor([2 / num_levels, -1])).half()
    if not format.has_sub_scales:
        steps, mins = _per_input(scales * 32, group_size).unbind(2)
        return [values, scales * 32], values * steps + mins

    sub_scales = torch.randint(64, (*_per_group(shape, 32), 2), dtype=torch.int8)

    steps, mins = (_per_input(scales, group_size) * _per_input(sub_scales, 32)).unbind(2)
    return [values, scales, sub_scales], values * steps + mins


def activated(sums, weight):
    """Applies a weight's activation to its GEMM's sums, and with a gate also its limit and the product."""
    if not weight.gated:
        return _activate(sums, weight.activation)
    gate, up = sums.chunk(2, 1)
    limit = weight.swiglu_limit
    up_offset = 1 if weight.activation is Activation.SWIGLU_OAI else 0
    return _activate(gate.clamp(max=limit), weight.activation) * (up.clamp(-limit, limit) + up_offset)


def _activate(x, activation):
    factors = {
        Activation.SILU: 1 / (1 + torch.exp(-x)),
        Activation.GELU_TANH: (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
        Activation.RELU2: x.clamp(min=0),
        Activation.SWIGLU_OAI: 1 / (1 + torch.exp(-1.702 * x)),
    }
    return x * factors[activation]
