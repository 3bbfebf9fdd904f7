// The floating-point GEMM microkernel under dense weights, attention and the delta rule.
//
// It keeps a tile of C in registers and adds one outer product for each step along K, as in Goto and van de Geijn,
// "Anatomy of High-Performance Matrix Multiplication" (2008). Lanes are columns of C and every sum runs along K in
// order, so no element's bits depend on how the rows and columns are cut into tiles.
#pragma once

#include "kernels/common/dtypes.h"
#include "kernels/common/prefetch.h"

namespace longstride::ISA {

template <class T>
struct MatrixView {
  T* data;
  Size row_stride;
  Size column_stride = 1;
};

// The right operand: one panel, or two for a tile of four vectors.
template <class Dtype>
struct PanelView {
  const typename Dtype::Storage* data;
  Size row_stride;
  Size panel_stride = 0;

  INLINE VecF load_vector(Size k, int vector) const {
    return Dtype::load_panel(data + k * row_stride + vector / 2 * panel_stride, vector % 2);
  }
};

template <int Rows, int Vectors>
INLINE void zero_accumulators(VecF (&acc)[Rows][Vectors]) {
  UNROLL
  for (int r = 0; r < Rows; ++r) {
    UNROLL
    for (int v = 0; v < Vectors; ++v) acc[r][v] = VecF{};
  }
}

// Adds column k of a times row k of b. The tile's shorter side is held in registers while the longer passes.
template <class Dtype, int Rows, int Vectors>
INLINE void add_outer_product(MatrixView<const float> a, PanelView<Dtype> b, Size k, VecF (&acc)[Rows][Vectors]) {
  const auto load_a = [&](int r) INLINE_LAMBDA { return splat(a.data[r * a.row_stride + k * a.column_stride]); };

  if constexpr (Rows >= Vectors) {
    VecF b_vectors[Vectors];
    UNROLL
    for (int v = 0; v < Vectors; ++v) b_vectors[v] = b.load_vector(k, v);
    UNROLL
    for (int r = 0; r < Rows; ++r) {
      const VecF a_value = load_a(r);
      UNROLL
      for (int v = 0; v < Vectors; ++v) acc[r][v] = fma(a_value, b_vectors[v], acc[r][v]);
    }
  } else {
    constexpr bool MAY_SPILL = Rows * Vectors > 8;
    VecF a_values[Rows];
    UNROLL
    for (int r = 0; r < Rows; ++r) a_values[r] = load_a(r);
    UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const VecF b_vector = b.load_vector(k, v);
      UNROLL
      for (int r = 0; r < Rows; ++r) {
        acc[r][v] = fma(b_vector, a_values[r], acc[r][v]);
        if (MAY_SPILL) keep_in_register(acc[r][v]);
      }
      if (MAY_SPILL) compiler_barrier();
    }
  }
}

// Adds the outer products of `Steps` steps along K, from step k on.
template <int Steps, class Dtype, int Rows, int Vectors>
INLINE void add_outer_products(MatrixView<const float> a, PanelView<Dtype> b, Size k, VecF (&acc)[Rows][Vectors]) {
#ifdef ISA_BY_LANE
  // One load serves LANES steps of a row of a.
  if (a.column_stride == 1) {
    UNROLL
    for (Size i = 0; i < Steps; i += LANES) {
      VecF a_vectors[Rows];
      UNROLL
      for (int r = 0; r < Rows; ++r) a_vectors[r] = load(a.data + r * a.row_stride + k + i);
      UNROLL
      for (int lane = 0; lane < LANES; ++lane) {
        UNROLL
        for (int v = 0; v < Vectors; ++v) {
          const VecF b_vector = b.load_vector(k + i + lane, v);
          UNROLL
          for (int r = 0; r < Rows; ++r) acc[r][v] = fma(b_vector, a_vectors[r], lane, acc[r][v]);
        }
      }
    }
    return;
  }
#endif
  if constexpr (Rows * Vectors <= 8) {
    UNROLL
    for (Size i = 0; i < Steps; ++i) add_outer_product(a, b, k + i, acc);
  } else {
    UNROLL_BY(2)
    for (Size i = 0; i < Steps; ++i) add_outer_product(a, b, k + i, acc);
  }
}

constexpr Size K_UNROLL = 8;

// acc += a @ b. A prefetcher, if there is one, advances by `prefetch_bytes` for every K_UNROLL steps along K.
template <class Dtype, int Rows, int Vectors, class AnyPrefetcher = Prefetcher>
INLINE void accumulate_tile(MatrixView<const float> a, PanelView<Dtype> b, Size depth, VecF (&acc)[Rows][Vectors],
                            AnyPrefetcher* prefetcher = nullptr, Size prefetch_bytes = 0) {
  const Size unrolled_depth = depth / K_UNROLL * K_UNROLL;
  for (Size k = 0; k < unrolled_depth; k += K_UNROLL) {
    if (prefetcher) prefetcher->advance(prefetch_bytes);
    add_outer_products<K_UNROLL>(a, b, k, acc);
  }
  for (Size k = unrolled_depth; k < depth; ++k) add_outer_product(a, b, k, acc);
}

// c = beta * c + acc. If beta is 0, c is not read.
template <int Rows, int Vectors>
INLINE void store_accumulators(const VecF (&acc)[Rows][Vectors], float beta, MatrixView<float> c) {
  UNROLL
  for (int r = 0; r < Rows; ++r) {
    UNROLL
    for (int v = 0; v < Vectors; ++v) {
      float* to = c.data + r * c.row_stride + v * LANES;
      VecF result = acc[r][v];
      if (beta != 0) result = beta == 1 ? load(to) + result : fma(splat(beta), load(to), result);
      store(to, result);
    }
  }
}

// c = beta * c + a @ b, for one tile of `Rows` rows and `Vectors` vectors of columns.
template <int Rows, int Vectors, class Dtype, class AnyPrefetcher = Prefetcher>
INLINE void gemm_tile(MatrixView<const float> a, PanelView<Dtype> b, Size depth, float beta, MatrixView<float> c,
                      AnyPrefetcher* prefetcher = nullptr, Size prefetch_bytes = 0) {
  VecF acc[Rows][Vectors];
  zero_accumulators(acc);
  accumulate_tile(a, b, depth, acc, prefetcher, prefetch_bytes);
  store_accumulators(acc, beta, c);
}

template <int N>
using Constant = std::integral_constant<int, N>;

// Calls `body` with `count` as a compile-time constant, if it is from 1 to Max.
template <int Max>
INLINE void dispatch_constant(Size count, auto body) {
  if (count == Max) return body(Constant<Max>{});
  if constexpr (Max > 1) dispatch_constant<Max - 1>(count, body);
}

// Cuts rows into tiles, and calls body(first row, height as a constant) for each. Most heights above 4 are left out:
// they would add more to the build than to the speed.
template <int MaxHeight = TILE_ROWS>
INLINE void for_each_row_tile(Size num_rows, auto body) {
  // Tiles of 4 and 3 do better than one of 6 and those that it would leave, and two of 8 than 12 and 4.
  const auto prefers_short_tiles = [](Size remaining) INLINE_LAMBDA {
    if (MaxHeight == 12) return remaining == 16;
    return MaxHeight == 6 && (remaining == 7 || remaining == 8 || remaining == 11);
  };

  Size row = 0;
  for (; row + MaxHeight <= num_rows && !prefers_short_tiles(num_rows - row); row += MaxHeight) {
    body(row, Constant<MaxHeight>{});
  }
  if constexpr (MaxHeight > 8) {
    for (; row + 8 <= num_rows; row += 8) body(row, Constant<8>{});
  }
  for (; row < num_rows; row += 4) {
    const auto run_tile = [&](auto height) INLINE_LAMBDA { body(row, height); };
    dispatch_constant<min(4, MaxHeight - 1)>(min(num_rows - row, 4), run_tile);
  }
}

}  // namespace longstride::ISA
