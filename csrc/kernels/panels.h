// A pass over a few panels of a matrix: the order of their blocks, the prefetching, and the writing of the results.
#pragma once

#include "kernels/product.h"

namespace longstride::ISA {

constexpr Size AHEAD = 128;  // bytes by which prefetching leads the next block of several streams
constexpr Size LEAD = 2048;  // and the present block of one
constexpr Size PANELS = ONE_STREAM ? 1 : STREAMS;

// Up to PANELS panels that are read side by side: first, first + stride, ...
struct Panels {
  Size first, stride, count;

  // Cuts a range into long streams, and takes panel i of each.
  static Panels across(Range range, Size i) {
    const Size stride = ceil_div(range.end - range.begin, PANELS);
    return {range.begin + i, stride, ceil_div(range.end - range.begin - i, stride)};
  }
};

INLINE float* result_row(const Product& product, Size row) {
  return at(product.out, product.picks ? product.picks[row].token : row);
}

// `sums` is [panels][rows][PANEL]. Most often there is no bias and every column exists, which is `Plain`.
template <bool Plain>
void write_sums(const Product& product, const Panels& panels, const float* sums) {
  const Size size = product.out.size, rows = product.rows, count = panels.count;
  const float* bias = product.weight.bias;
  const bool gated = product.weight.gated, add = product.add;
  const Size width = gated ? LANES : PANEL, first = panels.first * width, stride = panels.stride * width;
  const F limit = splat(product.weight.limit);
  for (Size r = 0; r < rows; ++r) {
    float* row = result_row(product, r);
    const float gain = product.weight.gain * (product.picks ? product.picks[r].factor : 1);
    const auto write = [&](Size column, F v) INLINED {
      const Size left = Plain ? LANES : size - column;
      store_some(row + column, left, add ? v * gain + load_some(row + column, left) : v * gain);
    };
    for (Size p = 0, column = first; p < count; ++p, column += stride) {
      F low = load(sums + (p * rows + r) * PANEL), high = load(sums + (p * rows + r) * PANEL + LANES);
      if (!Plain && bias) {
        const Size left = size - column;
        low += load_some(bias + column, left);
        high += gated ? load_some(bias + size + column, left) : load_some(bias + column + LANES, left - LANES);
      }
      write(column, gated ? silu(min(limit, low)) * max(-limit, min(limit, high)) : low);
      if (!gated) write(column + LANES, high);
    }
  }
}

INLINE void finish(const Product& product, const Panels& panels, const float* sums) {
  const bool whole = (panels.first + (panels.count - 1) * panels.stride + 1) * PANEL <= product.weight.outputs;
  (whole && !product.weight.bias ? write_sums<true> : write_sums<false>)(product, panels, sums);
}

// Rows of the result are far apart, so `finish` would otherwise wait for each.
INLINE void prefetch_results(const Product& product, const Panels& panels, Size begin_row, Size end_row) {
  const Size width = product.weight.gated ? LANES : PANEL;
  for (Size row = begin_row; row < end_row; ++row) {
    for (Size p = 0; p < panels.count; ++p)
      __builtin_prefetch(result_row(product, row) + (panels.first + p * panels.stride) * width, 1);
  }
}

INLINE Prefetcher prefetcher_of(const Weight& weight, const Panels& panels, Size bytes) {
  Prefetcher prefetcher;
  for (Size s = 0; s < STREAMS; ++s)
    prefetcher.streams[s] = weight.data + (panels.first + min(s, panels.count - 1) * panels.stride) * bytes;
  return prefetcher;
}

// Zeroes `sums`, and calls visit(block, its rows, their sums, prefetcher, pace) for each block of the panels. `Rows` is
// the number of rows, or 0 if that is not a constant. `bytes` is the size of a panel.
template <class Packing, int Rows>
INLINE void for_blocks(const Product& product, const Panels panels, Size bytes, float* sums, auto visit) {
  const Size rows = Rows ? Rows : product.rows, blocks = blocks_of(product.weight),
             pace = bytes / (blocks * panels.count);
  if constexpr (Rows > 0) {
    UNROLL for (Size i = 0; i < PANELS * Rows * PANEL; i += LANES) store(sums + i, F{});
  } else {
    __builtin_memset(sums, 0, panels.count * rows * PANEL * sizeof(float));
  }
  Prefetcher prefetcher = prefetcher_of(product.weight, panels, bytes);
  prefetcher.due = prefetcher.fetched = Packing::HEADER + Packing::BYTES + AHEAD;
  const auto* first = static_cast<const std::byte*>(prefetcher.streams[0]);
  const auto* x = reinterpret_cast<const typename Packing::Input*>(product.x);
  Walk<Packing> walk(product.weight);
  for (Size b = 0; b < blocks; ++b, x += rows, walk.advance()) {
    const std::byte* panel = first;
    float* to = sums;
    if (Rows == 0) prefetch_results(product, panels, b * rows / blocks, (b + 1) * rows / blocks);
    if constexpr (ONE_STREAM) {
      Lookahead lookahead{walk.in(panel).values + LEAD};
      visit(walk.in(panel), x, to, lookahead, Packing::HEADER + Packing::BYTES);
    } else {
      for (Size p = 0; p < panels.count; ++p, panel += panels.stride * bytes, to += rows * PANEL)
        visit(walk.in(panel), x, to, prefetcher, pace);
    }
  }
}

}  // namespace longstride::ISA
