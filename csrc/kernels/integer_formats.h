// The weight formats that multiply in integers.
#pragma once

#include "kernels/block.h"
#include "kernels/codes.h"
#include "simd/functions.h"

namespace longstride::ISA {

// A *quad* is a 32-bit word with one code in each byte: quad i of a group has inputs i, i + 8, i + 16 and i + 24, so
// that neither side needs a shuffle. An output's eight quads are squeezed into BITS words. A block is [BITS][PANEL]
// words, and then any factors: [2][PANEL] bytes.
template <class Codes>
struct Quantized : Codes {
  using Codes::BITS, Codes::OFFSET, Codes::ZEROS, Codes::FACTORS, Codes::MINIMA, Codes::SECTIONS;
  using Value = std::uint8_t;
  static constexpr Size CODE_BYTES = BITS * PANEL * 4, BYTES = CODE_BYTES + FACTORS * 2 * PANEL;
  using Shorts = Vector<std::uint16_t, 2 * LANES>;
  static constexpr Size PART = min(LANES, 8);  // how many of a group's eight quads are worked on at once
  using Floats = Vector<float, PART>;
  using Ints = Vector<std::int32_t, PART>;
  using Words = Vector<std::uint32_t, PART>;
  using FourWords = Vector<std::uint32_t, 4>;

#ifdef ISA_BYTE_DOT
  static constexpr bool WIDE = false, SHORT_SUMS = false;
#else
  // Two products of full bytes overflow 16 bits, so int8 multiplies 16-bit activations, which costs no more than a
  // work-around would. Sixteen products of up to 5 bits fit in 16 bits, and so do eight of 6.
  static constexpr bool WIDE = BITS == 8, SHORT_SUMS = BITS <= 4 + SECTIONS;
#endif
  static constexpr int STEPS = WIDE ? 16 : 8, ROWS = INTEGER_TILE_ROWS;
  // Winograd's inner product halves the multiplications: a x + b y = (a + y) (b + x) - a b - x y, where a b is found
  // once for a block and x y once for a row. In integers it is exact.
  static constexpr bool WINOGRAD = WIDE && SUMS_BEAT_PRODUCTS;

  // Quad i of one output, or of a vector of outputs.
  template <class Word>
  static INLINE Word quad(const std::byte* words, int i) {
    const auto word = [&](int j) INLINED { return load<Word>(words + j * PANEL * 4); };
    if (BITS == 8) return word(i);
    if (BITS == 4) return word(i / 2) >> (i % 2 * 4) & 0x0f0f0f0f;
    if (BITS == 5)
      return (word(i / 2) >> (i % 2 * 4) & 0x0f0f0f0f) |
             ((i < 4 ? word(4) << (4 - i) : word(4) >> (i - 4)) & 0x10101010);
    if (i < 6) return word(i) & 0x3f3f3f3f;
    const int j = (i - 6) * 3;  // the last two quads lie in the top bits of three words each
    return (word(j) >> 6 & 0x03030303) | (word(j + 1) >> 4 & 0x0c0c0c0c) | (word(j + 2) >> 2 & 0x30303030);
  }

  // With two sections, trades bytes so that four quads hold the first 16 inputs and four the others; or trades back.
  static INLINE void regroup(void* quads) {
    if (SECTIONS == 1) return;
    auto* halves = static_cast<FourWords*>(quads);
    const FourWords low = load<FourWords>(halves), high = load<FourWords>(halves + 1);
    store(halves, (low & 0xffff) | high << 16), store(halves + 1, low >> 16 | (high & 0xffff0000));
  }

  static INLINE void write(std::byte* block, Size column, const Value* codes) {
    using Bytes = Vector<std::uint8_t, 32>;
    const Bytes c = (load<Bytes>(codes) + Codes::BIAS) & std::uint8_t((1 << BITS) - 1);
    auto quads = Vector<std::uint32_t, 8>(Bytes{
        c[0], c[8],  c[16], c[24], c[1], c[9],  c[17], c[25], c[2], c[10], c[18], c[26], c[3], c[11], c[19], c[27],
        c[4], c[12], c[20], c[28], c[5], c[13], c[21], c[29], c[6], c[14], c[22], c[30], c[7], c[15], c[23], c[31]});
    regroup(&quads);
    UNROLL for (int j = 0; j < BITS; ++j) {
      std::uint32_t word = quads[j];
      if (BITS <= 5 && j < 4) word = (quads[2 * j] & 0x0f0f0f0f) | (quads[2 * j + 1] & 0x0f0f0f0f) << 4;
      if (BITS == 5 && j == 4) word = sum_of((quads >> 4 & 0x01010101) << decltype(quads){0, 1, 2, 3, 4, 5, 6, 7});
      if (BITS == 6) word |= quads[6 + j / 3] << (6 - j % 3 * 2) & 0xc0c0c0c0;
      store(block + (j * PANEL + column) * 4, word);
    }
  }

  static INLINE void write_factors(std::byte* block, Size column, const std::int8_t* factors) {
    for (Size i = 0; i < 2; ++i) store(block + CODE_BYTES + i * PANEL + column, std::uint8_t(factors[i] + 128));
  }

  struct Packed {
    Stored block;

    INLINE F factors(int i, int vector) const {
      return to_float(from_bytes(block.values + CODE_BYTES + i * PANEL + vector * LANES) - 128);
    }
    INLINE F scales(int section, int vector) const {
      const F shared = Codes::scales(block.header, vector);
      return FACTORS ? shared * factors(section, vector) : shared;
    }
    INLINE F minima(int vector) const { return Codes::minima(block.header, vector) * factors(1, vector); }
    // What multiplies `Input::total`: the zeros; or with MINIMA, the weight that OFFSET stands for.
    INLINE F shifts(int vector) const {
      if constexpr (ZEROS) return Codes::zeros(block.header, vector);
      if constexpr (MINIMA) return fma(scales(0, vector), splat(float(OFFSET)), minima(vector));
      return F{};
    }
    INLINE I codes(int step, int vector) const {
      const U bytes = Codes::numbers(quad<U>(block.values + vector * LANES * 4, step % 8));
      return !WIDE ? I(bytes) : I(step < 8 ? Shorts(bytes) & 0xff : Shorts(bytes) >> 8);
    }
  };

  struct Decoded {
    I all_codes[STEPS][2], cross[2] = {};
    F all_scales[SECTIONS][2], all_shifts[2];

    INLINE explicit Decoded(Stored block) {
      UNROLL for (int v = 0; v < 2; ++v) {
        UNROLL for (int s = 0; s < SECTIONS; ++s) all_scales[s][v] = Packed{block}.scales(s, v);
        if constexpr (ZEROS || MINIMA) all_shifts[v] = Packed{block}.shifts(v);
        UNROLL for (int step = 0; step < STEPS; ++step) {
          all_codes[step][v] = Packed{block}.codes(step, v);
          if (WINOGRAD && step >= 8) cross[v] += multiply_shorts(all_codes[step - 8][v], all_codes[step][v]);
        }
      }
    }
    INLINE F scales(int section, int vector) const { return all_scales[section][vector]; }
    INLINE F shifts(int vector) const { return ZEROS || MINIMA ? all_shifts[vector] : F{}; }
    INLINE I codes(int step, int vector) const { return all_codes[step][vector]; }
  };
  using Expanded = std::conditional_t<BITS == 8 && !WIDE, Packed, Decoded>;  // full bytes need no decoding

  static INLINE void read(Stored block, Size column, float* out) {
    const Packed packed{block};
    const Size vector = column / LANES, lane = column % LANES;
    const float zero = MINIMA ? 0 : OFFSET + packed.shifts(vector)[lane];
    std::uint32_t words[max(LANES, 8)] = {};
    UNROLL for (int i = 0; i < 8; ++i) words[i] = quad<std::uint32_t>(block.values + column * 4, i);
    regroup(words);
    for (Size i = 0; i < 8; i += LANES) store(words + i, Codes::numbers(load<U>(words + i)));
    UNROLL for (int k = 0; k < GROUP; k += PART) {
      const Words quads = load<Words>(words + k % 8);
      const Ints numbers = OFFSET ? Ints(quads >> k / 8 * 8 & 0xff) : Ints(quads << (24 - k / 8 * 8)) >> 24;
      Floats weights =
          (__builtin_convertvector(numbers, Floats) - zero) * packed.scales(k * SECTIONS / GROUP, vector)[lane];
      if constexpr (MINIMA) weights += packed.minima(vector)[lane];
      store(out + k, weights);
    }
  }

  struct Nothing {};
  struct Input {
    std::int32_t words[STEPS];                // quads; or, if WIDE, the even bytes' partners and then the odd bytes'
    std::int32_t start[SECTIONS + WINOGRAD];  // what cancels OFFSET; then what also cancels x y
    float scale;
    [[no_unique_address]] std::conditional_t<ZEROS || MINIMA, float, Nothing>
        total;  // minus the sum; with MINIMA, the scaled sum
  };

  // What cancels OFFSET, from the sums of some inputs' first two bytes and last two. Short sums are two to a word, and
  // each cancels its own half. Adding the low one's sign undoes what it borrowed.
  static INLINE std::uint32_t start_for(auto low, auto high) {
    const std::uint32_t start = sum_of(low + (high << (SHORT_SUMS ? 16 : 0))) * -OFFSET;
    return start + (SHORT_SUMS ? (start & 0x8000) << 1 : 0);
  }

  static INLINE void encode(const float* x, Input& input) {
    constexpr float LIMIT = WIDE ? 32767 - 255 : 127;  // a code can be added without overflow
    const auto larger = [](Ints a, Ints b) INLINED { return a > b ? a : b; };
    Ints magnitude{};  // compared as integers, so that a NaN wins and reaches the result
    UNROLL for (int k = 0; k < GROUP; k += PART) magnitude = larger(magnitude, load<Ints>(x + k) & 0x7fffffff);
    const float peak = Floats(reduce(magnitude, larger))[0], inverse = peak > 1e-30f ? LIMIT / peak : 0;
    Words low{}, high{}, products{};
    UNROLL for (int i = 0; i < 8; i += PART) {
      Words q[4];
      UNROLL for (int j = 0; j < 4; ++j) q[j] =
          Words(load<Floats>(x + 8 * j + i) * inverse + ROUNDER) - Words(Floats{} + ROUNDER);
      if constexpr (WIDE) {
        store(input.words + i, (q[0] & 0xffff) | q[2] << 16);
        store(input.words + i + 8, (q[1] & 0xffff) | q[3] << 16);
      } else {
        store(input.words + i, (q[0] & 0xff) | (q[1] & 0xff) << 8 | (q[2] & 0xff) << 16 | q[3] << 24);
      }
      low += q[0] + q[1], high += q[2] + q[3], products += q[0] * q[1] + q[2] * q[3];
    }
    input.scale = peak * (1 / LIMIT);
    if constexpr (SECTIONS == 1) input.start[0] = start_for(low, high);
    regroup(input.words);
    UNROLL for (int s = 0; SECTIONS > 1 && s < SECTIONS; ++s) {
      const auto byte = [&](int j) INLINED {
        return FourWords(Vector<std::int32_t, 4>(load<FourWords>(input.words + 4 * s) << (24 - 8 * j)) >> 24);
      };
      input.start[s] = start_for(byte(0) + byte(1), byte(2) + byte(3));
    }
    if constexpr (ZEROS || MINIMA) input.total = std::int32_t(sum_of(low + high)) * (ZEROS ? -1 : input.scale);
    if constexpr (WINOGRAD) input.start[1] = input.start[0] - sum_of(products);
  }

  // Adds one step of one row.
  static INLINE void accumulate(I (&sums)[2], const I (&codes)[2], const std::int32_t* words, int step) {
#ifdef ISA_BY_LANE
    const I x = load<I>(words + step / LANES * LANES);
    UNROLL for (int v = 0; v < 2; ++v) sums[v] = dot_bytes(sums[v], codes[v], x, step % LANES), pin(sums[v]);
#elif defined(ISA_BYTE_DOT)
    UNROLL for (int v = 0; v < 2; ++v) sums[v] = dot_bytes(sums[v], codes[v], splat(words[step])), pin(sums[v]);
#else
    I products[2];  // both come before either sum, which loads Zen 3's pipes more evenly
    UNROLL for (int v = 0; v < 2; ++v) {
      products[v] = WIDE ? multiply_shorts(codes[v], splat(words[step])) : multiply_bytes(codes[v], splat(words[step]));
      if (!WIDE && !SHORT_SUMS) products[v] = multiply_shorts(products[v], splat(0x10001));
      pin(products[v]);
    }
    UNROLL for (int v = 0; v < 2; ++v) {
      sums[v] = SHORT_SUMS ? I(Shorts(sums[v]) + Shorts(products[v])) : sums[v] + products[v];
      pin(sums[v]);
    }
#endif
  }

  template <int Rows>
  static INLINE void dot(const auto& block, int section, const Input* x, I (&dots)[Rows][2], auto prefetch) {
    UNROLL for (int r = 0; r < Rows; ++r) dots[r][0] = dots[r][1] = splat(OFFSET ? x[r].start[section] : 0);
    UNROLL for (int i = 0; i < STEPS / SECTIONS; ++i) {
      const int step = section * STEPS / SECTIONS + i;
      prefetch(step);
      const I codes[] = {block.codes(step, 0), block.codes(step, 1)};
      if (Rows > 2 && step == 7 && !BY_LANE) forget_loads();  // loading a word again is cheaper than keeping it
      UNROLL for (int r = 0; r < Rows; ++r) accumulate(dots[r], codes, x[r].words, step);
    }
  }

  template <int Rows>
  static INLINE void dot(const Expanded& block, int, const Input* x, I (&dots)[Rows][2], auto)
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

  // Adds one row's integer products with a section to its sums.
  static INLINE void add_scaled(const I (&dots)[2], const F (&scales)[2], const F (&shifts)[2], const Input& x,
                                float* sums) {
    const F scale = splat(x.scale);
    UNROLL for (int v = 0; v < 2; ++v) {
      F total = to_float(SHORT_SUMS ? multiply_shorts(dots[v], splat(0x10001)) : dots[v]);
      F sum = load(sums + v * LANES);
      if constexpr (ZEROS) total = fma(shifts[v], splat(x.total), total);
      if constexpr (MINIMA) sum = fma(shifts[v], splat(x.total), sum);
      store(sums + v * LANES, fma(total, scales[v] * scale, sum));
    }
  }

  template <int Rows, class P = Prefetcher>
  static INLINE void tile(const auto& block, const Input* x, float* sums, P* prefetcher = nullptr, Size pace = 0) {
    constexpr int PARTS = LANES == 16 ? 8 : 1;  // a block that wide has too many lines to ask for at once
    const auto prefetch = [&](int step) INLINED {
      if (prefetcher && step % (STEPS / PARTS) == 0) prefetcher->advance((pace + step / (STEPS / PARTS)) / PARTS);
    };
    UNROLL for (int s = 0; s < SECTIONS; ++s) {
      I dots[Rows][2];
      if (s && Rows > 2) forget_loads();
      dot<Rows>(block, s, x, dots, prefetch);
      const F scales[] = {block.scales(s, 0), block.scales(s, 1)}, shifts[] = {block.shifts(0), block.shifts(1)};
      UNROLL for (int r = 0; r < Rows; ++r) add_scaled(dots[r], scales, shifts, x[r], sums + r * PANEL);
    }
  }
};

}  // namespace longstride::ISA
