// How each weight format is packed and multiplied.
//
// A matrix is a run of panels of PANEL outputs, and a panel a run of blocks of GROUP inputs. In a gated matrix a
// panel's first vector is the gate and its second the up projection. Padding is zero. A format gives:
//
//   Value, BYTES      what `pack` takes, and the size of a block
//   write, read       one output's part of a block
//   Input, encode     one row's group of activations, in the form that `tile` multiplies
//   Packed, Expanded  views of a block: as it is, and decoded once for many rows
//   ROWS, tile        adds the product of a block and up to ROWS rows to their sums, which are [rows][PANEL];
//                     meanwhile it advances a prefetcher, if it has one, by `pace`
#pragma once

#include "kernels/tile.h"
#include "simd/functions.h"

namespace longstride::ISA {

struct NothingToDecode {
  static constexpr int ROWS = TILE_ROWS;
  using Packed = const std::byte*;
  using Expanded = Packed;
};

template <class Element>
struct Dense : NothingToDecode {
  using Value = typename Element::Bits;
  static constexpr Size BYTES = GROUP * PANEL * sizeof(Value);

  static INLINE void write(std::byte* block, Size column, const Value* values, std::uint16_t) {
    Value* to = reinterpret_cast<Value*>(block) + Element::place(column);
    UNROLL for (Size k = 0; k < GROUP; ++k) to[k * PANEL] = values[k];
  }

  static INLINE void read(const std::byte* block, Size column, float* out) {
    Value values[GROUP];
    for (Size k = 0; k < GROUP; ++k)
      values[k] = reinterpret_cast<const Value*>(block)[k * PANEL + Element::place(column)];
    for (Size k = 0; k < GROUP; k += LANES) store(out + k, Element::widen(values + k));
  }

  struct Input {
    float values[GROUP];
  };

  static INLINE void encode(const float* x, Input& input) { __builtin_memcpy(&input, x, sizeof input); }

  template <int Rows>
  static INLINE void tile(const std::byte* block, const Input* x, float* sums, Prefetcher* prefetcher = nullptr,
                          Size pace = 0) {
    const auto* weights = reinterpret_cast<const Value*>(block);
    multiply_tile<Element, Rows>({x->values, GROUP}, {weights, PANEL}, GROUP, 1, {sums, PANEL}, prefetcher,
                                 pace / (GROUP / 8));
  }
};

#ifdef ISA_BFLOAT_DOT
// Each lane holds two consecutive inputs' weights, and activations are rounded to bfloat16.
struct PairedBFloat16 : NothingToDecode {
  using Value = std::uint16_t;
  static constexpr Size BYTES = GROUP * PANEL * sizeof(Value);

  static INLINE void write(std::byte* block, Size column, const Value* values, std::uint16_t) {
    for (Size k = 0; k < GROUP / 2; ++k) store(block + 4 * (k * PANEL + column), load<std::uint32_t>(values + 2 * k));
  }

  static INLINE void read(const std::byte* block, Size column, float* out) {
    Value values[GROUP];
    for (Size k = 0; k < GROUP / 2; ++k) store(values + 2 * k, load<std::uint32_t>(block + 4 * (k * PANEL + column)));
    for (Size k = 0; k < GROUP; k += LANES) store(out + k, BFloat16::widen(values + k));
  }

  struct Input {
    std::int32_t pairs[GROUP / 2];
  };

  static INLINE void encode(const float* x, Input& input) {
    for (Size k = 0; k < GROUP; k += LANES) store(input.pairs + k / 2, BFloat16::narrow(load(x + k)));
  }

  template <int Rows>
  static INLINE void tile(const std::byte* block, const Input* x, float* sums, Prefetcher* prefetcher = nullptr,
                          Size pace = 0) {
    if (prefetcher) prefetcher->advance(pace);
    F dots[Rows][2] = {};
    for (Size k = 0; k < GROUP / 2; ++k) {
      const I weights[] = {load<I>(block + 4 * k * PANEL), load<I>(block + 4 * (k * PANEL + LANES))};
      UNROLL for (int r = 0; r < Rows; ++r) {
        UNROLL for (int v = 0; v < 2; ++v) dots[r][v] = dot_bfloats(dots[r][v], weights[v], splat(x[r].pairs[k]));
      }
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < 2; ++v)
          store(sums + r * PANEL + v * LANES, load(sums + r * PANEL + v * LANES) + dots[r][v]);
    }
  }
};
#else
using PairedBFloat16 = Dense<BFloat16>;
#endif

// Codes are stored unsigned, with OFFSET added. A *quad* is a 32-bit word with one code in each byte: quad i of a group
// has inputs i, i + 8, i + 16 and i + 24, so that neither side needs a shuffle. An output's eight quads are squeezed
// into Bits words. A block is [Bits][PANEL] words, then PANEL float16 scales.
template <int Bits>
struct Quantized {
  using Value = std::int8_t;
  static constexpr Size SCALES = Bits * PANEL * 4, BYTES = SCALES + PANEL * 2;
  static constexpr int OFFSET = 1 << (Bits - 1);
  using Shorts = Vector<std::uint16_t, 2 * LANES>;
  using Floats = Vector<float, 8>;
  using Ints = Vector<std::int32_t, 8>;
  using Words = Vector<std::uint32_t, 8>;

#ifdef ISA_BYTE_DOT
  static constexpr bool WIDE = false, SHORT_SUMS = false;
#else
  // Two products of full bytes overflow 16 bits, so int8 multiplies 16-bit activations, which costs no more than a
  // work-around would. A whole group of 4-bit products fits in 16 bits.
  static constexpr bool WIDE = Bits == 8, SHORT_SUMS = Bits == 4;
#endif
  static constexpr int STEPS = WIDE ? 16 : 8, ROWS = INTEGER_TILE_ROWS;
  // Winograd's inner product halves the multiplications: a x + b y = (a + y) (b + x) - a b - x y, where a b is found
  // once for a block and x y once for a row. In integers it is exact.
  static constexpr bool WINOGRAD = WIDE && SUMS_BEAT_PRODUCTS;

  // Quad i of one output, or of a vector of outputs.
  template <class Word>
  static INLINE Word quad(const std::byte* words, int i) {
    const auto word = [&](int j) INLINED { return load<Word>(words + j * PANEL * 4); };
    if (Bits == 8) return word(i);
    if (Bits == 4) return word(i / 2) >> (i % 2 * 4) & 0x0f0f0f0f;
    if (i < 6) return word(i) & 0x3f3f3f3f;
    const int j = (i - 6) * 3;  // the last two quads lie in the top bits of three words each
    return (word(j) >> 6 & 0x03030303) | (word(j + 1) >> 4 & 0x0c0c0c0c) | (word(j + 2) >> 2 & 0x30303030);
  }

  static INLINE void write(std::byte* block, Size column, const Value* codes, std::uint16_t scale) {
    using Bytes = Vector<std::uint8_t, 32>;
    const Bytes c = (load<Bytes>(codes) + std::uint8_t(OFFSET)) & std::uint8_t(2 * OFFSET - 1);
    const Words quads = Words(Bytes{c[0],  c[8],  c[16], c[24], c[1],  c[9],  c[17], c[25], c[2],  c[10], c[18],
                                    c[26], c[3],  c[11], c[19], c[27], c[4],  c[12], c[20], c[28], c[5],  c[13],
                                    c[21], c[29], c[6],  c[14], c[22], c[30], c[7],  c[15], c[23], c[31]});
    UNROLL for (int j = 0; j < Bits; ++j) {
      std::uint32_t word = quads[j];
      if (Bits == 4) word = quads[2 * j] | quads[2 * j + 1] << 4;
      if (Bits == 6) word |= quads[6 + j / 3] << (6 - j % 3 * 2) & 0xc0c0c0c0;
      store(block + (j * PANEL + column) * 4, word);
    }
    store(block + SCALES + column * 2, scale);
  }

  struct Packed {
    const std::byte* block;

    INLINE F scales(int vector) const {
      return Float16::read(reinterpret_cast<const std::uint16_t*>(block + SCALES), vector);
    }
    INLINE I codes(int step, int vector) const {
      const U bytes = quad<U>(block + vector * LANES * 4, step % 8);
      return !WIDE ? I(bytes) : I(step < 8 ? Shorts(bytes) & 0xff : Shorts(bytes) >> 8);
    }
  };

  struct Expanded {
    I all_codes[STEPS][2], cross[2] = {};
    F all_scales[2];

    INLINE explicit Expanded(const std::byte* block) {
      UNROLL for (int v = 0; v < 2; ++v) {
        all_scales[v] = Packed{block}.scales(v);
        UNROLL for (int step = 0; step < STEPS; ++step) {
          all_codes[step][v] = Packed{block}.codes(step, v);
          if (WINOGRAD && step >= 8) cross[v] += multiply_shorts(all_codes[step - 8][v], all_codes[step][v]);
        }
      }
    }
    INLINE F scales(int vector) const { return all_scales[vector]; }
    INLINE I codes(int step, int vector) const { return all_codes[step][vector]; }
  };

  static INLINE void read(const std::byte* block, Size column, float* out) {
    const float scale = Packed{block}.scales(column / LANES)[column % LANES];
    Words quads{};
    UNROLL for (int i = 0; i < 8; ++i) quads[i] = quad<std::uint32_t>(block + column * 4, i);
    UNROLL for (int j = 0; j < 4; ++j) {
      store(out + 8 * j, __builtin_convertvector(Ints(quads >> 8 * j & 0xff) - OFFSET, Floats) * scale);
    }
  }

  struct Input {
    std::int32_t words[STEPS];         // quads; or, if WIDE, the even bytes' partners and then the odd bytes'
    std::int32_t start[1 + WINOGRAD];  // what cancels OFFSET; then what also cancels x y
    float scale;
  };

  static INLINE void encode(const float* x, Input& input) {
    constexpr float LIMIT = WIDE ? 32767 - 255 : 127;  // a code can be added without overflow
    const auto larger = [](Ints a, Ints b) INLINED { return a > b ? a : b; };
    Ints magnitude{};  // compared as integers, so that a NaN wins and reaches the result
    UNROLL for (int j = 0; j < 4; ++j) magnitude = larger(magnitude, load<Ints>(x + 8 * j) & 0x7fffffff);
    const float peak = Floats(reduce(magnitude, larger))[0], inverse = peak > 1e-30f ? LIMIT / peak : 0;
    Words q[4];
    UNROLL for (int j = 0; j < 4; ++j) q[j] =
        Words(load<Floats>(x + 8 * j) * inverse + ROUNDER) - Words(Floats{} + ROUNDER);
    if constexpr (WIDE) {
      store(input.words, (q[0] & 0xffff) | q[2] << 16);
      store(input.words + 8, (q[1] & 0xffff) | q[3] << 16);
    } else {
      store(input.words, (q[0] & 0xff) | (q[1] & 0xff) << 8 | (q[2] & 0xff) << 16 | q[3] << 24);
    }
    input.start[0] = sum_of(q[0] + q[1] + q[2] + q[3]) * -OFFSET & (SHORT_SUMS ? 0xffff : ~0u);
    if constexpr (WINOGRAD) input.start[1] = input.start[0] - sum_of(q[0] * q[1] + q[2] * q[3]);
    input.scale = peak * (1 / LIMIT);
  }

  static INLINE I accumulate(I sum, I codes, I x) {
#ifdef ISA_BYTE_DOT
    return dot_bytes(sum, codes, x);
#else
    if (WIDE) return sum + multiply_shorts(codes, x);
    if (SHORT_SUMS) return I(Shorts(sum) + Shorts(multiply_bytes(codes, x)));
    return sum + multiply_shorts(multiply_bytes(codes, x), splat(0x10001));
#endif
  }

  template <int Rows>
  static INLINE void dot(const auto& block, const Input* x, I (&dots)[Rows][2]) {
    UNROLL for (int r = 0; r < Rows; ++r) dots[r][0] = dots[r][1] = splat(x[r].start[0]);
    UNROLL for (int step = 0; step < STEPS; ++step) {
      const I codes[] = {block.codes(step, 0), block.codes(step, 1)};
      if (Rows > 2 && step == 7) forget_loads();  // loading a word again is cheaper than keeping it
      UNROLL for (int r = 0; r < Rows; ++r) {
        UNROLL for (int v = 0; v < 2; ++v) {
          dots[r][v] = accumulate(dots[r][v], codes[v], splat(x[r].words[step]));
          pin(dots[r][v]);
        }
      }
    }
  }

  template <int Rows>
  static INLINE void dot(const Expanded& block, const Input* x, I (&dots)[Rows][2])
    requires WINOGRAD
  {
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < 2; ++v) dots[r][v] = I(U(splat(x[r].start[1])) - U(block.cross[v]));
    }
    UNROLL for (int step = 0; step < 8; ++step) {
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Shorts even = Shorts(splat(x[r].words[step])), odd = Shorts(splat(x[r].words[step + 8]));
        UNROLL for (int v = 0; v < 2; ++v) {
          const I product =
              multiply_shorts(I(Shorts(block.codes(step, v)) + odd), I(Shorts(block.codes(step + 8, v)) + even));
          dots[r][v] = I(U(dots[r][v]) + U(product));  // may wrap, and wraps back
          pin(dots[r][v]);
        }
      }
    }
  }

  template <int Rows>
  static INLINE void tile(const auto& block, const Input* x, float* sums, Prefetcher* prefetcher = nullptr,
                          Size pace = 0) {
    if (prefetcher) prefetcher->advance(pace);
    I dots[Rows][2];
    dot<Rows>(block, x, dots);
    const F scales[] = {block.scales(0), block.scales(1)};
    UNROLL for (int r = 0; r < Rows; ++r) {
      const F scale = splat(x[r].scale);
      UNROLL for (int v = 0; v < 2; ++v) {
        const I total = SHORT_SUMS ? multiply_shorts(dots[r][v], splat(0x10001)) : dots[r][v];
        float* sum = sums + r * PANEL + v * LANES;
        store(sum, fma(to_float(total), scales[v] * scale, load(sum)));
      }
    }
  }
};

INLINE void with_format(Format format, auto visit) {
  switch (format) {
    case Format::FLOAT32:
      return visit(Dense<Float32>{});
    case Format::BFLOAT16:
      return visit(PairedBFloat16{});
    case Format::FLOAT16:
      return visit(Dense<Float16>{});
    case Format::INT8:
      return visit(Quantized<8>{});
    case Format::INT6:
      return visit(Quantized<6>{});
    case Format::INT4:
      return visit(Quantized<4>{});
  }
}

INLINE Size panels_of(const Weight& weight) { return ceil_div(weight.outputs, PANEL); }
INLINE Size groups_of(const Weight& weight) { return ceil_div(weight.inputs, GROUP); }

}  // namespace longstride::ISA
