// The scores of multi-query attention, in which all of a token's heads share their keys.
//
// It computes K @ Q^T: the keys are the microkernel's rows, and the queries its panels, so each lane is a head.
#pragma once

#include "kernels/common/microkernel.h"
#include "kernels/deepseek_v4/rope.h"

namespace longstride::ISA {

// The stride of the keys, once they are widened to float32 in scratch.
constexpr Size KEY_STRIDE = MAX_MLA_HEAD_DIM + ROW_PADDING;

// Some of one token's query heads, as [panel][head_dim][PANEL_WIDTH heads]. Lanes past the last head repeat it.
struct QueryPanels {
  static constexpr Size VECTORS_PER_ROW = PANEL_WIDTH / LANES;

  float* data;
  Size num_heads, head_dim;

  static Size num_floats(Size num_heads, Size head_dim) { return round_up(num_heads, PANEL_WIDTH) * head_dim; }

  // Transposes the heads from `first_head` on, scales them, and applies RoPE. scale_for(the heads' sums of squares)
  // gives the scale of each vector of heads.
  void load_heads(const Tensor& q, const Tensor& cos_sin, Size token, Size first_head, auto scale_for) const {
    for (Size head = 0; head < num_heads; head += LANES) {
      float* panel = data + head / PANEL_WIDTH * PANEL_WIDTH * head_dim;
      VecF* column = reinterpret_cast<VecF*>(panel + head % PANEL_WIDTH);

      VecF sum_of_squares{};
      for (Size d = 0; d < head_dim; d += LANES) {
        VecF tile[LANES];
        UNROLL
        for (Size i = 0; i < LANES; ++i) tile[i] = load(at(q, token, first_head + min(head + i, num_heads - 1)) + d);
        transpose(tile);
        VecF tile_squares{};
        UNROLL
        for (Size i = 0; i < LANES; ++i) {
          column[VECTORS_PER_ROW * (d + i)] = tile[i];
          tile_squares = fma(tile[i], tile[i], tile_squares);
        }
        sum_of_squares += tile_squares;
      }

      const VecF scale = scale_for(sum_of_squares);
      for (Size d = 0; d < head_dim; ++d) column[VECTORS_PER_ROW * d] *= scale;
      rope_interleaved(column + VECTORS_PER_ROW * head_dim, at(cos_sin, token, 0), at(cos_sin, token, 1), cos_sin.width,
                       Rotation::FORWARD, VECTORS_PER_ROW);
    }
  }
};

// Prefetches scattered rows, a cache line at a time, while a GEMM runs.
struct GatherPrefetcher {
  const std::byte* const* row;
  const std::byte* const* rows_end;
  Size row_bytes;
  Size offset = 0;

  INLINE void advance() {
    if (row == rows_end) return;
    __builtin_prefetch(*row + offset);
    offset += CACHE_LINE;
    if (offset >= row_bytes) {
      offset = 0;
      ++row;
    }
  }
};

template <int Rows, int Vectors>
NOINLINE void mqa_scores_tile(const float* keys, const float* query_panel, Size head_dim, MatrixView<float> scores,
                              GatherPrefetcher& prefetcher) {
  constexpr int STEPS_PER_PREFETCH = 4;
  GatherPrefetcher local_prefetcher = prefetcher;  // a copy stays in registers
  VecF acc[Rows][Vectors] = {};
  for (Size d = 0; d < head_dim; d += STEPS_PER_PREFETCH) {
    local_prefetcher.advance();
    add_outer_products<STEPS_PER_PREFETCH>({keys, KEY_STRIDE}, PanelView<Float32>{query_panel, PANEL_WIDTH}, d, acc);
  }
  store_accumulators(acc, /*beta=*/0, scores);
  prefetcher = local_prefetcher;
}

// Writes a row of scores for each key, in whole vectors.
inline void mqa_scores(const QueryPanels& queries, const float* keys, Size num_keys, MatrixView<float> scores,
                       GatherPrefetcher& prefetcher) {
  for (Size head = 0; head < queries.num_heads; head += PANEL_WIDTH) {
    const bool fills_two_vectors = queries.num_heads - head > LANES;
    for_each_row_tile(num_keys, [&](Size key, auto height) INLINE_LAMBDA {
      const auto run_tile = fills_two_vectors ? mqa_scores_tile<height.value, 2> : mqa_scores_tile<height.value, 1>;
      const MatrixView<float> tile_scores{scores.data + key * scores.row_stride + head, scores.row_stride};
      run_tile(keys + key * KEY_STRIDE, queries.data + head * queries.head_dim, queries.head_dim, tile_scores,
               prefetcher);
    });
  }
}

}  // namespace longstride::ISA
