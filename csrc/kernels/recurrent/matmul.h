// The small float32 matrix products of a chunked scan.
#pragma once

#include "kernels/common/microkernel.h"

namespace longstride::ISA {

constexpr Size HEAD_DIM_MULTIPLE = 16;  // divides every head_dim

// c = beta * c + lhs @ rhs, of [num_rows, depth] by [depth, num_columns]. It calls prefetch() before each tile.
template <Size LhsRowStride, Size LhsColumnStride>
INLINE void matmul(const float* lhs, MatrixView<const float> rhs, Size num_rows, Size depth, Size num_columns,
                   float beta, MatrixView<float> c, auto prefetch) {
  for_each_row_tile(num_rows, [&](Size row, auto height) INLINE_LAMBDA {
    const auto run_tile = [&](Size column, auto vectors) INLINE_LAMBDA {
      prefetch();
      compiler_barrier();
      gemm_tile<height.value, vectors.value>({lhs + row * LhsRowStride, LhsRowStride, LhsColumnStride},
                                             PanelView<Float32>{rhs.data + column, rhs.row_stride}, depth, beta,
                                             {c.data + row * c.row_stride + column, c.row_stride});
    };
    Size column = 0;
    for (; column + PANEL_WIDTH <= num_columns; column += PANEL_WIDTH) run_tile(column, Constant<2>{});
    if (PANEL_WIDTH > HEAD_DIM_MULTIPLE && column < num_columns) run_tile(column, Constant<1>{});
  });
}

}  // namespace longstride::ISA
