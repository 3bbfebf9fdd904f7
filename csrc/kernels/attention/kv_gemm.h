// Attention's two GEMMs, Q @ K^T and P @ V, whose right operands are panels of the KV cache.
#pragma once

#include "kernels/common/microkernel.h"

namespace longstride::ISA {

// Attention multiplies two panels at a time: that many keys, or that many dimensions of the values.
constexpr Size STRIP_WIDTH = 2 * PANEL_WIDTH;

// Up to this height, one panel has too few accumulators to hide the FMA's latency, and two panels' fit in registers.
constexpr int MAX_TWO_PANEL_ROWS = TILE_ROWS / 2;

// One panel or two. Their K dimension lies in one page for keys, and runs through several pages for values.
template <class Dtype>
struct KVStrip {
  const typename Dtype::Storage* const* pages;
  Size num_pages;
  Size depth, last_depth;            // the extent along K in each page, and in the last
  Size first_offset, second_offset;  // of each panel in a page
  bool has_second;
};

template <int Rows, int Vectors, Size AStride, class Dtype>
NOINLINE void kv_gemm_tile(const float* a, const KVStrip<Dtype>& b, Size panel_offset, const MatrixView<float>& c,
                           Prefetcher& prefetcher, Size prefetch_bytes) {
  Prefetcher local_prefetcher = prefetcher;  // a copy stays in registers
  VecF acc[Rows][Vectors];
  zero_accumulators(acc);
  for (Size page = 0; page < b.num_pages; ++page) {
    const PanelView<Dtype> panels{b.pages[page] + panel_offset, PANEL_WIDTH, b.second_offset - b.first_offset};
    const Size depth = page + 1 < b.num_pages ? b.depth : b.last_depth;
    accumulate_tile({a, AStride}, panels, depth, acc, &local_prefetcher, prefetch_bytes);
    a += b.depth;
  }
  store_accumulators(acc, /*beta=*/0, c);
  prefetcher = local_prefetcher;
}

// c = a @ b. Meanwhile it advances the prefetcher by `prefetch_bytes` for each panel and K_UNROLL steps along K.
template <Size AStride, class Dtype>
INLINE void kv_gemm(const float* a, Size num_rows, const KVStrip<Dtype>& b, MatrixView<float> c, Prefetcher& prefetcher,
                    Size prefetch_bytes) {
  const bool has_second = b.has_second;
  const Size tile_bytes = ceil_div(prefetch_bytes, ceil_div(num_rows, TILE_ROWS));
  for_each_row_tile(num_rows, [&](Size row, auto height) INLINE_LAMBDA {
    constexpr int ROWS = height.value;
    const float* a_tile = a + row * AStride;
    float* c_tile = c.data + row * c.row_stride;
    if constexpr (ROWS <= MAX_TWO_PANEL_ROWS) {
      if (has_second) {
        kv_gemm_tile<ROWS, 4, AStride>(a_tile, b, b.first_offset, {c_tile, c.row_stride}, prefetcher, 2 * tile_bytes);
        return;
      }
    }
    kv_gemm_tile<ROWS, 2, AStride>(a_tile, b, b.first_offset, {c_tile, c.row_stride}, prefetcher, tile_bytes);
    if (has_second) {
      float* second_c_tile = c_tile + PANEL_WIDTH;
      kv_gemm_tile<ROWS, 2, AStride>(a_tile, b, b.second_offset, {second_c_tile, c.row_stride}, prefetcher, tile_bytes);
    }
  });
}

// An FP8 strip is first expanded to float16 in the L1 cache. Its whole depth is at most MAX_ATTENTION_HEAD_DIM.
template <Size AStride>
INLINE void kv_gemm(const float* a, Size num_rows, const KVStrip<Float8>& b, MatrixView<float> c,
                    Prefetcher& prefetcher, Size prefetch_bytes) {
  const bool has_second = b.has_second;
  const Size depth = (b.num_pages - 1) * b.depth + b.last_depth;
  const Size second_offset = round_up(depth, 8) * PANEL_WIDTH;
  alignas(CACHE_LINE) Float16::Storage halves[MAX_ATTENTION_HEAD_DIM * STRIP_WIDTH];
  for (Size page = 0; page < b.num_pages; ++page) {
    const Size count = round_up(min(b.depth, depth - page * b.depth), 8) * PANEL_WIDTH;
    Float16::Storage* to = halves + page * b.depth * PANEL_WIDTH;
    Float8::expand_to_float16(b.pages[page] + b.first_offset, count, to);
    if (has_second) Float8::expand_to_float16(b.pages[page] + b.second_offset, count, to + second_offset);
  }

  const Float16::Storage* only_page = halves;
  const KVStrip<Float16> expanded{.pages = &only_page,
                                  .num_pages = 1,
                                  .depth = depth,
                                  .last_depth = depth,
                                  .first_offset = 0,
                                  .second_offset = second_offset,
                                  .has_second = has_second};
  kv_gemm<AStride>(a, num_rows, expanded, c, prefetcher, prefetch_bytes);
}

}  // namespace longstride::ISA
