// The floating-point product under dense weights, attention and the delta rule.
//
// Lanes are columns of the result and every sum runs along the depth in order, so no element's bits depend on how the
// rows and columns are cut into tiles.
#pragma once

#include "kernels/elements.h"
#include "kernels/prefetch.h"

namespace longstride::ISA {

template <class T>
struct Strided {
  T* data;
  Size row, column = 1;
};

// Adds column k of a times row k of b. A second panel of b lies `b.column` after the first.
template <class Element, int Rows, int Vectors>
INLINE void add_step(Strided<const float> a, Strided<const typename Element::Bits> b, Size k,
                     F (&sums)[Rows][Vectors]) {
  const auto x = [&](int r) INLINED { return splat(a.data[r * a.row + k * a.column]); };
  const auto column = [&](int v) INLINED { return Element::read(b.data + k * b.row + v / 2 * b.column, v % 2); };
  constexpr bool TALL = Rows >= Vectors;  // the shorter side is held in registers
  constexpr int FEWER = TALL ? Vectors : Rows;
  F held[FEWER];
  UNROLL for (int i = 0; i < FEWER; ++i) held[i] = TALL ? column(i) : x(i);
  UNROLL for (int j = 0; j < Rows * Vectors / FEWER; ++j) {
    const F passing = TALL ? x(j) : column(j);
    UNROLL for (int i = 0; i < FEWER; ++i) {
      F& sum = TALL ? sums[j][i] : sums[i][j];
      sum = fma(passing, held[i], sum);
      if (!TALL && Rows * Vectors > 8) pin(sum);
    }
    if (!TALL && Rows * Vectors > 8) forget_loads();
  }
}

// The same for `Steps` columns from k on.
template <class Element, int Steps, int Rows, int Vectors>
INLINE void add_steps(Strided<const float> a, Strided<const typename Element::Bits> b, Size k,
                      F (&sums)[Rows][Vectors]) {
#ifdef ISA_BY_LANE
  if (a.column == 1) {
    UNROLL for (Size i = 0; i < Steps; i += LANES) {
      F x[Rows];
      UNROLL for (int r = 0; r < Rows; ++r) x[r] = load(a.data + r * a.row + k + i);
      UNROLL for (int lane = 0; lane < LANES; ++lane) {
        UNROLL for (int v = 0; v < Vectors; ++v) {
          const F column = Element::read(b.data + (k + i + lane) * b.row + v / 2 * b.column, v % 2);
          UNROLL for (int r = 0; r < Rows; ++r) sums[r][v] = fma(column, x[r], lane, sums[r][v]);
        }
      }
    }
    return;
  }
#endif
  if constexpr (Rows * Vectors <= 8) {
    UNROLL for (Size i = 0; i < Steps; ++i) add_step<Element>(a, b, k + i, sums);
  } else {
    _Pragma("GCC unroll 2") for (Size i = 0; i < Steps; ++i) add_step<Element>(a, b, k + i, sums);
  }
}

// sums += a @ b. `prefetcher`, if there is one, advances by `pace` bytes a stream for every 8 steps of the depth.
template <class Element, int Rows, int Vectors, class P = Prefetcher>
INLINE void add_products(Strided<const float> a, Strided<const typename Element::Bits> b, Size depth,
                         F (&sums)[Rows][Vectors], P* prefetcher = nullptr, Size pace = 0) {
  const Size whole = depth / 8 * 8;
  for (Size k = 0; k < whole; k += 8) {
    if (prefetcher) prefetcher->advance(pace);
    add_steps<Element, 8>(a, b, k, sums);
  }
  for (Size k = whole; k < depth; ++k) add_step<Element>(a, b, k, sums);
}

// c = keep * c + sums. With `keep` 0, c is not read.
template <int Rows, int Vectors>
INLINE void write_tile(const F (&sums)[Rows][Vectors], float keep, Strided<float> c) {
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vectors; ++v) {
      float* to = c.data + r * c.row + v * LANES;
      store(to, keep == 0 ? sums[r][v] : keep == 1 ? load(to) + sums[r][v] : fma(splat(keep), load(to), sums[r][v]));
    }
  }
}

// c = keep * c + a @ b, for `Rows` rows and `Vectors` vectors of columns.
template <class Element, int Rows, int Vectors = 2, class P = Prefetcher>
INLINE void multiply_tile(Strided<const float> a, Strided<const typename Element::Bits> b, Size depth, float keep,
                          Strided<float> c, P* prefetcher = nullptr, Size pace = 0) {
  F sums[Rows][Vectors];
  UNROLL for (int r = 0; r < Rows; ++r) { UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = F{}; }
  add_products<Element>(a, b, depth, sums, prefetcher, pace);
  write_tile(sums, keep, c);
}

template <int N>
using Constant = std::integral_constant<int, N>;

// Calls `visit` with `count`, from 1 to Most, as a compile-time constant.
template <int Most>
INLINE void with_constant(Size count, auto visit) {
  if (count == Most) return visit(Constant<Most>{});
  if constexpr (Most > 1) with_constant<Most - 1>(count, visit);
}

// Cuts rows into tiles and calls visit(first row, constant height). Most heights above 4 are left out: they would add
// more to the build than to the speed.
template <int Most = TILE_ROWS>
INLINE void for_tiles(Size rows, auto visit) {
  Size r = 0;
  // Tiles of 4 and 3 do better than one of 6 and those that it would leave.
  const auto uneven = [](Size left) INLINED { return Most == 6 && (left == 7 || left == 8 || left == 11); };
  for (; r + Most <= rows && !uneven(rows - r); r += Most) visit(r, Constant<Most>{});
  if constexpr (Most > 8) {
    if (r + 8 <= rows) visit(r, Constant<8>{}), r += 8;
  }
  for (; r < rows; r += 4)
    with_constant<min(4, Most - 1)>(min(rows - r, 4), [&](auto height) INLINED { visit(r, height); });
}

}  // namespace longstride::ISA
