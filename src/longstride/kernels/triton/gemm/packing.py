"""Packs weights into the memory layout that the GEMM kernels read, and unpacks them again.

Each expert's rows are padded to whole panels of 16. Row 8h + r of a panel is row r of its half h. In a gated matrix
half 0 holds 8 gate rows and half 1 their 8 up rows, so that one thread gets both a gate and its up projection.

Row-major layout
    Tensor cores take float and FP8_W8A8 weights as they are, so these stay row-major. The scales of FP8_W8A8 are
    [panels, groups, 16].

Fragment layout
    All other formats are dequantized in registers (see `dequantize`). As in Marlin (Frantar et al., 2024), they are
    stored in the order in which a warp feeds them to a tensor core, so that no value has to move between threads.

    - The data is int32 [panels, fragments, words]. A fragment is 16 rows by 32 columns.
    - Row 8h + r and column 8p + 2c + e of a fragment belong to thread 4r + c, as element e of its pair 4h + p.
    - A thread's 8 pairs fill its words from the low bits up. The two elements of a pair lie 16 bits apart.
    - Signed integer codes are offset to be unsigned. Codebook indices already are.
    - Indices that are looked up (see `codebook`) have another order: element e of pair p is nibble 2p + e of word h.
    - MXFP4's word h holds its codes as `mxfp4_words` describes.
    - A grid format keeps its words (see `grids`), as [panels, fragments, words of a row, r, h].
    - Codes of 3, 5 or 6 bits are stored as two `planes`, one after the other. In a plane of one bit for each code, two
      threads share a word, and row half h lies at bit 8h + 4 * (c % 2).
    - Scales, zero points and sub-block scales are [panels, groups, r, h]. Where a K-quant has two numbers for a group,
      they lie side by side.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from longstride.kernels.triton.gemm import mxfp4_words
from longstride.kernels.triton.gemm.planes import Plane, planes_of
from longstride.kernels.weights import Weight, WeightFormat, dequantize

PANEL_ROWS = 16
FRAGMENT_COLUMNS = 32
_HALF_PANEL_ROWS = PANEL_ROWS // 2


class _RowIndex(NamedTuple):
    """Indexes some rows of a tensor whose first axes are [panels, h, r]."""

    panel: Tensor
    h: Tensor
    r: Tensor


def uses_fragment_layout(format: WeightFormat) -> bool:
    return format.quantized and format is not WeightFormat.FP8_W8A8


def needs_lookup(format: WeightFormat) -> bool:
    """The entries of the other codebooks are plain integers or small floats."""
    return format.has_grid or format in (WeightFormat.IQ4, WeightFormat.IQ4_NL)


def new_weight(
    out_features: int,
    in_features: int,
    format: WeightFormat,
    *,
    gated: bool,
    group_size: int,
    num_experts: int,
    device: torch.device,
) -> Weight:
    """Allocates a weight of zeros for `pack` to fill."""
    num_panels = num_experts * triton.cdiv(out_features, PANEL_ROWS)
    if uses_fragment_layout(format):
        num_fragments = in_features // FRAGMENT_COLUMNS
        words_per_fragment = PANEL_ROWS * format.bits
        data = torch.zeros(num_panels, num_fragments, words_per_fragment, dtype=torch.int32, device=device)
    else:
        dtype = torch.uint8 if format.quantized else format.dtype
        data = torch.zeros(num_panels * PANEL_ROWS, in_features, dtype=dtype, device=device)

    def new_group_params(unpacked_shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        _, num_groups, *pair = unpacked_shape
        return data.new_zeros((num_panels, num_groups, PANEL_ROWS, *pair), dtype=dtype)

    shapes = format.shapes(1, in_features, group_size)  # the values, any scales, and any zeros or sub-block scales
    scales = new_group_params(shapes[1], format.scale_dtype) if len(shapes) > 1 else None
    zeros = new_group_params(shapes[2], torch.int8) if len(shapes) > 2 else None
    return Weight(out_features, in_features, format, gated, data, scales, zeros, group_size, num_experts)


def pack(weight: Weight, start_row: int, values: Tensor, scales: Tensor | None, zeros: Tensor | None) -> None:
    """Stores consecutive rows, which are counted across all experts."""
    rows = _index_rows(weight, start_row, len(values))
    if weight.scales is not None and scales is not None:
        _group_params_by_row(weight, weight.scales)[rows] = scales
    if weight.zeros is not None and zeros is not None:
        _group_params_by_row(weight, weight.zeros)[rows] = zeros

    if weight.format.has_grid:
        _grid_words_by_row(weight)[rows] = values
    elif uses_fragment_layout(weight.format):
        _pack_fragments(weight, rows, values)
    else:
        _row_major_data_by_row(weight)[rows] = values.view(weight.data.dtype)


def unpack(weight: Weight) -> Tensor:
    """Returns all experts' rows, dequantized to float32."""
    rows = _index_rows(weight, 0, weight.num_experts * weight.out_features)
    if weight.format.has_grid:
        values = _grid_words_by_row(weight)[rows]
    elif uses_fragment_layout(weight.format):
        values = _unpack_fragments(weight, rows)
    else:
        values = _row_major_data_by_row(weight)[rows]
    values = values.view(weight.format.dtype)
    if weight.scales is None:
        return values.float()

    scales = _group_params_by_row(weight, weight.scales)[rows]
    zeros = None if weight.zeros is None else _group_params_by_row(weight, weight.zeros)[rows]
    return dequantize(values, scales, zeros, weight.format)


def _pack_fragments(weight: Weight, rows: _RowIndex, values: Tensor) -> None:
    codes = values.view(torch.uint8) + _code_offset(weight.format)
    codes = torch.unflatten(codes, 1, (-1, 4, 4, 2))  # [rows, fragments, p, c, e]
    codes = codes.movedim(2, 4)  # [rows, fragments, c, e, p]
    if weight.format is WeightFormat.MXFP4:
        _mxfp4_words_by_row(weight)[rows] = mxfp4_words.pack_words(codes)
        return
    if needs_lookup(weight.format):
        codes = codes.mT.reshape(codes.shape)

    for plane, data in _view_planes(weight):
        bits = codes.new_zeros(codes.shape[:4], dtype=torch.int32)
        for code, shift, mask in zip(codes.unbind(4), plane.shifts, plane.masks, strict=True):
            bits |= (code & mask).int() << shift
        if plane.bits_per_code == 1:
            bits = bits[:, :, 0::2] | bits[:, :, 1::2] << 4

        num_words, num_bytes = data.shape[-2:]
        low_bytes = bits.contiguous().unsqueeze(4).view(torch.uint8)[..., : num_words * num_bytes]
        data[rows] = torch.unflatten(low_bytes, 4, (num_words, num_bytes))


def _unpack_fragments(weight: Weight, rows: _RowIndex) -> Tensor:
    if weight.format is WeightFormat.MXFP4:
        return mxfp4_words.unpack_words(_mxfp4_words_by_row(weight)[rows]).movedim(4, 2).flatten(1)

    codes = torch.zeros((), dtype=torch.uint8, device=weight.data.device)
    for plane, data in _view_planes(weight):
        low_bytes = data[rows].flatten(4)
        bits = F.pad(low_bytes, (0, 4 - low_bytes.shape[4])).contiguous().view(torch.int32).squeeze(4)
        if plane.bits_per_code == 1:
            bits = torch.stack([bits, bits >> 4], 3).flatten(2, 3)

        parts = [(bits >> shift).byte() & mask for shift, mask in zip(plane.shifts, plane.masks, strict=True)]
        codes = codes | torch.stack(parts, 4)  # [rows, fragments, c, e, p]

    if needs_lookup(weight.format):
        codes = codes.reshape(codes.mT.shape).mT
    values = codes - _code_offset(weight.format)
    return values.movedim(4, 2).flatten(1)


def _index_rows(weight: Weight, start_row: int, num_rows: int) -> _RowIndex:
    index = torch.arange(start_row, start_row + num_rows, device=weight.data.device)
    expert = index // weight.out_features
    row = index % weight.out_features
    first_panel = expert * triton.cdiv(weight.out_features, PANEL_ROWS)

    if not weight.gated:
        h = row // _HALF_PANEL_ROWS % 2
        return _RowIndex(first_panel + row // PANEL_ROWS, h, row % _HALF_PANEL_ROWS)

    intermediate_size = weight.out_features // 2
    h = row // intermediate_size  # 0 for a gate row and 1 for an up row
    feature = row % intermediate_size
    return _RowIndex(first_panel + feature // _HALF_PANEL_ROWS, h, feature % _HALF_PANEL_ROWS)


def _code_offset(format: WeightFormat) -> int:
    """Returns what is added to a value to make its code unsigned."""
    is_signed = format.dtype == torch.int8 and not format.has_mins and not format.codebook
    return 1 << (format.bits - 1) if is_signed else 0


def _row_major_data_by_row(weight: Weight) -> Tensor:
    """Views row-major data as [panels, h, r, in_features]."""
    return weight.data.view(-1, 2, _HALF_PANEL_ROWS, weight.in_features)


def _grid_words_by_row(weight: Weight) -> Tensor:
    """Views a grid format's data as [panels, h, r, fragments, words of a row]."""
    words = torch.unflatten(weight.data, 2, (-1, _HALF_PANEL_ROWS, 2))
    return words.permute(0, 4, 3, 1, 2)


def _mxfp4_words_by_row(weight: Weight) -> Tensor:
    """Views MXFP4 data as [panels, h, r, fragments, c]."""
    words = torch.unflatten(weight.data, 2, (_HALF_PANEL_ROWS, 4, 2))
    return words.permute(0, 4, 2, 1, 3)


def _group_params_by_row(weight: Weight, params: Tensor) -> Tensor:
    """Views scales, zero points or sub-block scales as [panels, h, r, groups, ...]."""
    if uses_fragment_layout(weight.format):
        return torch.unflatten(params, 2, (_HALF_PANEL_ROWS, 2)).transpose(1, 3)
    return torch.unflatten(params, 2, (2, _HALF_PANEL_ROWS)).permute(0, 2, 3, 1)


def _view_planes(weight: Weight) -> list[tuple[Plane, Tensor]]:
    views = []
    num_bits_before = 0
    for plane in planes_of(weight.format.bits):
        views.append((plane, _view_plane(weight, plane.bits_per_code, num_bits_before)))
        num_bits_before += plane.bits_per_code
    return views


def _view_plane(weight: Weight, num_bits: int, num_bits_before: int) -> Tensor:
    """Returns uint8 [panels, h, r, fragments, c, e, word, byte]. Where threads share a word, c // 2 replaces c."""
    data = weight.data.view(torch.uint8)
    num_panels, num_fragments, _ = data.shape
    h_shares_a_word = num_bits <= 2  # then one byte holds a thread's four values of p

    sizes_and_strides = [
        (num_panels, data.stride(0)),
        (2, 1 if h_shares_a_word else num_bits),  # h
        (_HALF_PANEL_ROWS, 8 * num_bits),  # r
        (num_fragments, data.stride(1)),
        (min(4, 2 * num_bits), max(4, 2 * num_bits)),  # c
        (2, 2),  # e
        (max(1, num_bits // 4), 4),  # word
        (1 if h_shares_a_word else 2, 1),  # byte
    ]
    sizes, strides = zip(*sizes_and_strides, strict=True)
    bytes_per_bit = PANEL_ROWS * FRAGMENT_COLUMNS // 8  # what one bit of every code takes in a fragment
    return data.as_strided(sizes, strides, num_bits_before * bytes_per_bit)
