// The floating-point product under dense weights, attention and the delta rule.
//
// Lanes are columns of the result and every sum runs along the depth in order, so no element's bits depend on how the
// rows and columns are cut into tiles.
#pragma once

#include "kernels/prefetch.h"

namespace longstride::ISA {

constexpr Size PANEL = 2 * LANES;  // the columns of a tile

// Element types. Each can widen and narrow LANES consecutive elements, and read one vector of a stored panel row, in
// which column c has the index place(c).
struct Float32 {
  using Bits = float;
  static INLINE F widen(const Bits* from) { return load(from); }
  static INLINE F narrow(F x) { return x; }
  static INLINE Size place(Size column) { return column; }
  static INLINE F read(const Bits* row, int vector) { return widen(row + vector * LANES); }
};

struct Float16 {
  using Bits = std::uint16_t;
  static INLINE F widen(const Bits* from) { return from_halves(load<Vector<Bits, LANES>>(from)); }
  static INLINE auto narrow(F x) { return to_halves(x); }
  static INLINE Size place(Size column) { return column; }
  static INLINE F read(const Bits* row, int vector) { return widen(row + vector * LANES); }
};

// The two vectors of a panel row are interleaved, so that each widens with a shift or a mask.
struct BFloat16 {
  using Bits = std::uint16_t;
  static INLINE F widen(const Bits* from) {
    return F(__builtin_convertvector(load<Vector<Bits, LANES>>(from), U) << 16);
  }
  static INLINE auto narrow(F x) {
    const U rounded = x == x ? U(x) + 0x7fff + (U(x) >> 16 & 1) : U(x) | 0x400000;
    return __builtin_convertvector(rounded >> 16, Vector<Bits, LANES>);
  }
  static INLINE Size place(Size column) { return column % LANES * 2 + column / LANES; }
  static INLINE F read(const Bits* row, int vector) {
    return F(vector ? load<U>(row) & 0xffff0000 : load<U>(row) << 16);
  }
};

INLINE void with_element(Format format, auto visit) {
  if (format == Format::FLOAT32) return visit(Float32{});
  if (format == Format::FLOAT16) return visit(Float16{});
  visit(BFloat16{});
}

template <class T>
struct Strided {
  T* data;
  Size row, column = 1;
};

// c = keep * c + a @ b, for `Rows` rows and `Vectors` vectors of columns. With `keep` 0, c is not read.
// `prefetcher` advances by `pace` bytes a stream for every 8 steps of the depth.
template <class Element, int Rows, int Vectors = 2>
INLINE void multiply_tile(Strided<const float> a, Strided<const typename Element::Bits> b, Size depth, float keep,
                          Strided<float> c, Prefetcher* prefetcher = nullptr, Size pace = 0) {
  F sums[Rows][Vectors];
  UNROLL for (int r = 0; r < Rows; ++r) { UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = F{}; }
  const auto step = [&](Size k) INLINED {
    F columns[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) columns[v] = Element::read(b.data + k * b.row, v);
    UNROLL for (int r = 0; r < Rows; ++r) {
      const F x = splat(a.data[r * a.row + k * a.column]);
      UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = fma(x, columns[v], sums[r][v]);
    }
  };
  const Size whole = depth / 8 * 8;
  for (Size k = 0; k < whole; k += 8) {
    if (prefetcher) prefetcher->advance(pace);
    if constexpr (Rows <= 4) {
      UNROLL for (Size i = 0; i < 8; ++i) step(k + i);
    } else {
      _Pragma("GCC unroll 2") for (Size i = 0; i < 8; ++i) step(k + i);
    }
  }
  for (Size k = whole; k < depth; ++k) step(k);
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vectors; ++v) {
      float* to = c.data + r * c.row + v * LANES;
      store(to, keep == 0 ? sums[r][v] : keep == 1 ? load(to) + sums[r][v] : fma(splat(keep), load(to), sums[r][v]));
    }
  }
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
  for (; r + Most <= rows; r += Most) visit(r, Constant<Most>{});
  if constexpr (Most > 8) {
    if (r + 8 <= rows) visit(r, Constant<8>{}), r += 8;
  }
  for (; r < rows; r += 4)
    with_constant<min(4, Most - 1)>(min(rows - r, 4), [&](auto height) INLINED { visit(r, height); });
}

}  // namespace longstride::ISA
