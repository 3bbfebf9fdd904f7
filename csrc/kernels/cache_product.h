// The product of attention's queries, or its weights, with panels of the KV cache.
#pragma once

#include "kernels/tile.h"

namespace longstride::ISA {

// Up to here, a panel's sums are too few to hide the latency of each, and two panels' fit in registers.
constexpr int SHORT_TILE_ROWS = TILE_ROWS / 3;

template <class Element, int Rows, int Vectors, Size AStride>
__attribute__((noinline)) void cached_tile(const float* a, const typename Element::Bits* b, Size second, Size depth,
                                           bool add, const Strided<float>& c, Prefetcher& prefetcher, Size pace) {
  Prefetcher local = prefetcher;
  multiply_tile<Element, Rows, Vectors>({a, AStride}, {b, PANEL, second}, depth, add, c, &local, pace);
  prefetcher.due = local.due, prefetcher.fetched = local.fetched;
}

// Writes, or adds to c, the product of `rows` of a with one panel, or with two if `second` is not null.
// Meanwhile it prefetches as many bytes as those take in the cache, where an element has the type `Cached`.
template <class Element, Size AStride, class Cached = Element>
INLINE void multiply_cached(const float* a, Size rows, const typename Element::Bits* first,
                            const typename Element::Bits* second, Size depth, bool add, Strided<float> c,
                            Prefetcher& prefetcher) {
  if constexpr (std::is_same_v<Element, Float8>) {
    alignas(LINE) Float16::Bits halves[2 * MAX_HEAD * PANEL];
    const Size count = round_up(depth, 8) * PANEL;
    Float8::expand(first, count, halves);
    if (second) Float8::expand(second, count, halves + count);
    multiply_cached<Float16, AStride, Float8>(a, rows, halves, second ? halves + count : nullptr, depth, add, c,
                                              prefetcher);
  } else {
    const Size pace = ceil_div(8 * PANEL * sizeof(typename Cached::Bits) / STREAMS, ceil_div(rows, TILE_ROWS));
    for_tiles(rows, [&](Size r, auto height) INLINED {
      constexpr int ROWS = height.value;
      const float* from = a + r * AStride;
      float* to = c.data + r * c.row;
      if constexpr (ROWS <= SHORT_TILE_ROWS) {
        if (second)
          return cached_tile<Element, ROWS, 4, AStride>(from, first, second - first, depth, add, {to, c.row},
                                                        prefetcher, 2 * pace);
      }
      cached_tile<Element, ROWS, 2, AStride>(from, first, 0, depth, add, {to, c.row}, prefetcher, pace);
      if (second)
        cached_tile<Element, ROWS, 2, AStride>(from, second, 0, depth, add, {to + PANEL, c.row}, prefetcher, pace);
    });
  }
}

}  // namespace longstride::ISA
