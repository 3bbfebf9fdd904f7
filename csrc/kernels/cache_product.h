// The product of attention's queries, or its weights, with panels of the KV cache.
#pragma once

#include "kernels/tile.h"

namespace longstride::ISA {

// Up to here, a panel's sums are too few to hide the latency of each, and two panels' fit in registers.
constexpr int SHORT_TILE_ROWS = TILE_ROWS / 2;

// One panel or two, whose depth comes in `count` slices: one for keys, and one in each page for values.
template <class Element>
struct Slices {
  const typename Element::Bits* const* starts;
  Size count, depth, last_depth;  // of a slice
  Size first, second;             // each panel's offset in a slice
  bool two;
};

template <class Element, int Rows, int Vectors, Size AStride>
__attribute__((noinline)) void cached_tile(const float* a, const Slices<Element>& b, Size panel,
                                           const Strided<float>& c, Prefetcher& prefetcher, Size pace) {
  Prefetcher local = prefetcher;
  F sums[Rows][Vectors];
  UNROLL for (int r = 0; r < Rows; ++r) { UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = F{}; }
  for (Size s = 0; s < b.count; ++s, a += b.depth) {
    add_products<Element>({a, AStride}, {b.starts[s] + panel, PANEL, b.second - b.first},
                          s + 1 < b.count ? b.depth : b.last_depth, sums, &local, pace);
  }
  write_tile(sums, 0, c);
  prefetcher = local;
}

// Writes to c the product of `rows` of a with b. Meanwhile it prefetches `pace` bytes a stream for each panel and 8
// steps of the depth.
template <Size AStride, class Element>
INLINE void multiply_cached(const float* a, Size rows, const Slices<Element>& b, Strided<float> c,
                            Prefetcher& prefetcher, Size pace) {
  const bool two = b.two;
  if constexpr (std::is_same_v<Element, Float8>) {
    static_assert(STREAMS * PAGE <= MAX_HEAD);
    alignas(LINE) Float16::Bits halves[2 * MAX_HEAD * PANEL];
    const Float16::Bits* start = halves;
    const Size depth = (b.count - 1) * b.depth + b.last_depth, second = round_up(depth, 8) * PANEL;
    for (Size s = 0; s < b.count; ++s) {
      const Size count = round_up(min(b.depth, depth - s * b.depth), 8) * PANEL;
      Float8::expand(b.starts[s] + b.first, count, halves + s * b.depth * PANEL);
      if (two) Float8::expand(b.starts[s] + b.second, count, halves + second + s * b.depth * PANEL);
    }
    multiply_cached<AStride>(a, rows, Slices<Float16>{&start, 1, depth, depth, 0, second, two}, c, prefetcher, pace);
  } else {
    pace = ceil_div(pace, ceil_div(rows, TILE_ROWS));
    for_tiles(rows, [&](Size r, auto height) INLINED {
      constexpr int ROWS = height.value;
      const float* from = a + r * AStride;
      float* to = c.data + r * c.row;
      if constexpr (ROWS <= SHORT_TILE_ROWS) {
        if (two) return cached_tile<Element, ROWS, 4, AStride>(from, b, b.first, {to, c.row}, prefetcher, 2 * pace);
      }
      cached_tile<Element, ROWS, 2, AStride>(from, b, b.first, {to, c.row}, prefetcher, pace);
      if (two) cached_tile<Element, ROWS, 2, AStride>(from, b, b.second, {to + PANEL, c.row}, prefetcher, pace);
    });
  }
}

}  // namespace longstride::ISA
