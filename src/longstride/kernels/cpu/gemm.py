"""Quantizing, packing and multiplying weights on the CPU (csrc/kernels/gemm and csrc/kernels/quantization)."""

from dataclasses import replace

import torch
from torch import Tensor

from longstride.kernels.cpu.allocation import temporary_tensor
from longstride.kernels.cpu.base import CpuBase
from longstride.kernels.cpu.checks import require
from longstride.kernels.cpu.recording import FLOAT_FORMATS, NULL
from longstride.kernels.cpu.weights import convert_packed_data, convert_weight, native_format, packed_bytes
from longstride.kernels.weights import GROUP_SIZE, RMSNorm, Weight, WeightFormat

_QUANTIZABLE_FORMATS = (
    WeightFormat.INT8,
    WeightFormat.INT6,
    WeightFormat.INT4,
    WeightFormat.INT4_AFFINE,
    WeightFormat.FP8,
)


class CpuGemmOps(CpuBase):
    def new_weight(
        self,
        out_features: int,
        in_features: int,
        format: WeightFormat,
        gated: bool = False,
        group_size: int = GROUP_SIZE,
        num_experts: int = 1,
    ) -> Weight:
        require(out_features > 0 and in_features > 0, "a matrix that is not empty")
        require(not gated or out_features % 2 == 0, "an even number of output features in a gated matrix")
        require(num_experts > 0, "at least one expert")

        unallocated = Weight(
            out_features,
            in_features,
            format,
            gated,
            data=torch.empty(0),
            group_size=group_size if format.quantized else GROUP_SIZE,
            num_experts=num_experts,
        )
        num_bytes = packed_bytes(self._native_isa, unallocated)
        return replace(unallocated, data=self._arena.tensor([num_bytes], torch.uint8))

    def activation_bits(self, format: WeightFormat) -> int:
        return self._native_isa.activation_bits(native_format(format))

    def quantize(self, rows: Tensor, format: WeightFormat, importance: Tensor | None = None) -> tuple[Tensor, Tensor]:
        num_rows, in_features = rows.shape
        require(format in _QUANTIZABLE_FORMATS, "a format that has a quantizing rule")
        require(rows.dtype in FLOAT_FORMATS and in_features % GROUP_SIZE == 0, f"floats in groups of {GROUP_SIZE}")

        num_matrices = 1 if importance is None else len(importance)
        require((importance is not None) == (format is WeightFormat.INT4_AFFINE), "importance for int4-affine alone")
        require(num_matrices > 0 and num_rows % num_matrices == 0, "matrices of equal height")

        scales_per_row = 1 if format is WeightFormat.FP8 else in_features // GROUP_SIZE
        codes = temporary_tensor((num_rows, in_features), format.dtype)
        scales = temporary_tensor((num_rows, scales_per_row), format.scale_dtype)
        with self._run_now() as rec:
            rec.program.quantize(
                values=rec.address(rows.contiguous(), rows.dtype, num_rows, in_features),
                source_format=FLOAT_FORMATS[rows.dtype],
                num_rows=num_rows,
                in_features=in_features,
                target_format=native_format(format),
                importance=rec.optional_address(importance, torch.float32, num_matrices, in_features),
                rows_per_matrix=num_rows // num_matrices,
                codes=codes.data_ptr(),
                scales=scales.data_ptr(),
            )
        return codes, scales

    def pack(
        self,
        weight: Weight,
        start_row: int,
        values: Tensor,
        scales: Tensor | None = None,
        zeros: Tensor | None = None,
    ) -> None:
        format = weight.format
        num_rows = len(values)
        total_rows = weight.num_experts * weight.out_features
        needs_zeros = format.has_zeros or format.has_sub_scales
        require(0 <= start_row <= total_rows - num_rows, "rows inside the matrix")
        require((scales is not None) == format.quantized, "scales with a quantized format, and only then")
        require((zeros is not None) == needs_zeros, "zeros or sub-scales with a format that has them, and only then")

        shapes = format.shapes(num_rows, weight.in_features, weight.group_size)
        with self._run_now() as rec:
            scales_address = NULL
            if scales is not None:
                scales_address = rec.address(scales.contiguous(), format.scale_dtype, *shapes[1])
            zeros_address = NULL
            if zeros is not None:
                zeros_address = rec.address(zeros.contiguous(), torch.int8, *shapes[2])

            rec.program.pack(
                weight=convert_packed_data(rec, weight),
                start_row=start_row,
                num_rows=num_rows,
                values=rec.address(values.contiguous(), format.dtype, *shapes[0]),
                scales=scales_address,
                zeros=zeros_address,
            )

    def unpack(self, weight: Weight) -> Tensor:
        with self._run_now() as rec:
            out = rec.new_output(weight.num_experts * weight.out_features, weight.in_features)
            rec.program.unpack(weight=convert_packed_data(rec, weight), out=rec.output(out))
        return out

    def embed(self, weight: Weight, token_ids: Tensor, num_tokens: Tensor, vocab_start: int | None = None) -> Tensor:
        max_tokens = len(token_ids)
        with self._record() as rec:
            out = rec.new_output(max_tokens, weight.in_features)
            rec.program.embed(
                weight=convert_weight(rec, weight),
                token_ids=rec.address(token_ids, torch.int32, max_tokens),
                is_shard=vocab_start is not None,
                vocab_start=vocab_start or 0,
                num_tokens=rec.row_count(num_tokens, max_tokens),
                out=rec.output(out),
            )
        return out

    def linear(
        self,
        x: Tensor,
        weight: Weight,
        num_tokens: Tensor,
        *,
        norm: RMSNorm | None = None,
        residual: Tensor | None = None,
        out_dtype: torch.dtype | None = None,  # the output is always float32
    ) -> Tensor:
        if weight.num_experts != 1:
            is_plain = not weight.gated and weight.bias is None and weight.input_permutation is None
            require(is_plain and norm is None, "a batch of matrices to have no gate, bias, input permutation or norm")
        require(norm is None or weight.num_padding_columns == 0, "a weight without padding columns after a norm")

        max_tokens = len(x)
        in_width = weight.num_experts * weight.num_inputs
        out_width = weight.num_experts * weight.out_features
        if weight.gated:
            out_width //= 2

        with self._record() as rec:
            out = rec.new_output(max_tokens, out_width) if residual is None else residual
            rec.program.linear(
                x=rec.tensor(x, max_tokens, in_width),
                norm=rec.norm(norm, weight.in_features),
                weight=convert_weight(rec, weight),
                num_tokens=rec.row_count(num_tokens, max_tokens),
                accumulate=residual is not None,
                out=rec.tensor(out, max_tokens, out_width),
            )
        return out
